"""Train a binary network on MNIST: every weight, and every activation after the input, is ±1."""

import argparse
import functools
import glob
import io
import os
import sys

import minilow
import minilow.functions as F
import minilow.links as L
import minilow.quantizers as Q
from minilow import datasets, distributed, iterators, optimizers, serializers, training
from minilow.training import extensions
from minilow.utils.files import refuse_to_overwrite

PIXELS = (-1, 1)  # black and white, as the models get them
DIGITS = list("0123456789")


def reading_pixels(layer):
    """With integer gradients, give the first layer 8-bit pixels, so that it multiplies integers too."""
    if layer.precision.grad_sums is not None:
        layer.input_quantizer = Q.Fixed(8, 7)
    return layer


def mlp(unit=1024, gradient_bits=None):
    linear = functools.partial(L.BinaryLinear, gradient_bits=gradient_bits)
    # Each binary layer takes the sign of its input, so batch norm is all that stands between two of them.
    return minilow.Sequential(
        reading_pixels(linear(784, unit, binarize_input=False)), L.BatchNormalization(unit),
        linear(unit, unit), L.BatchNormalization(unit),
        linear(unit, unit), L.BatchNormalization(unit),
        linear(unit, 10), L.BatchNormalization(10),
    )  # fmt: skip


def pool(x):
    return F.max_pooling_2d(x, 2)


def cnn(gradient_bits=None, pad_value=0):
    padded = functools.partial(L.BinaryConvolution2D, ksize=3, pad=1, gradient_bits=gradient_bits)
    convolution = functools.partial(padded, pad_value=pad_value)
    return minilow.Sequential(
        reading_pixels(padded(1, 64, binarize_input=False)), L.BatchNormalization(64),
        convolution(64, 64), pool, L.BatchNormalization(64),
        convolution(64, 128), L.BatchNormalization(128),
        convolution(128, 128), pool, L.BatchNormalization(128),
        L.BinaryLinear(128 * 7 * 7, 10, gradient_bits=gradient_bits), L.BatchNormalization(10),
    )  # fmt: skip


def positive(text):
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, got {text}")
    return int(text)


def make_parser(description, epoch, batchsize):
    """The options that all the MNIST examples share."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--data", metavar="DIR", help="folder with MNIST (default: MINILOW_DATA or a cache)")
    parser.add_argument("--download", action="store_true", help="fetch MNIST if it is not there")
    parser.add_argument("--epoch", type=positive, default=epoch)
    parser.add_argument("--batchsize", type=positive, default=batchsize)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--gpu", type=int, default=-1, help="GPU number; -1 is the CPU")
    parser.add_argument("--out", metavar="DIR", default="result", help="folder for logs, plots and models")
    return parser


def load_digits(args, ndim, say=print):
    """Return the training and test sets, with pixels in [-1, 1]."""
    try:
        sets = datasets.get_mnist(ndim=ndim, scale=2, root=args.data, download=args.download)
        say(f"data: {len(sets[0])} training and {len(sets[1])} test images")
    except FileNotFoundError:
        if args.data and (not os.path.isdir(args.data) or os.listdir(args.data)):
            raise  # a mistyped or incomplete folder must not pass for the full set
        sets = datasets.get_mnist_sample(ndim=ndim, scale=2)
        say("data: the 5,000 digits shipped with minilow (--download or --data DIR gives the full set)")
    arrays = (iterators.concat_examples(examples[:]) for examples in sets)
    return [datasets.TupleDataset(images - 1, labels) for images, labels in arrays]


def keep_inputs(inputs, folder, *patterns):
    """Refuse an input that is among the files that the run writes in `folder`."""
    names = [name for pattern in patterns for name in glob.glob(pattern, root_dir=folder)]
    refuse_to_overwrite(inputs, [os.path.join(folder, name) for name in names])


def in_a_quantizer(name):
    """As `ignore_names`, this loads a file's weights whatever precision they were trained in."""
    return "quantizer" in name


def make_trainer(args, optimizer, train, test, subfolder=""):
    """Train for `args.epoch` epochs with a cosine decay of Adam's rate, testing and logging after each."""
    model = optimizer.target
    batches = iterators.SerialIterator(train, args.batchsize)
    updater = training.updaters.StandardUpdater(batches, optimizer, device=args.gpu)
    trainer = training.Trainer(updater, (args.epoch, "epoch"), out=os.path.join(args.out, subfolder))
    keep_inputs([args.data], trainer.out, "log", "*.png")
    test_batches = iterators.SerialIterator(test, args.batchsize, repeat=False, shuffle=False)
    trainer.extend(extensions.Evaluator(test_batches, model, device=args.gpu))
    trainer.extend(extensions.CosineShift("alpha"))
    trainer.extend(extensions.LogReport())
    columns = ["epoch", "main/loss", "main/accuracy", "validation/main/accuracy", "elapsed_time"]
    trainer.extend(extensions.PrintReport(columns))
    trainer.extend(extensions.ProgressBar(update_interval=5))
    for name in ("loss", "accuracy") if extensions.PlotReport.available() else ():
        keys = [f"main/{name}", f"validation/main/{name}"]
        trainer.extend(extensions.PlotReport(keys, "epoch", filename=f"{name}.png"))
    return trainer


def last_accuracy(trainer):
    return trainer.get_extension("LogReport").log[-1]["validation/main/accuracy"]


def main():
    parser = make_parser(__doc__, epoch=10, batchsize=None)
    parser.add_argument("--model", choices=("mlp", "cnn"), default="mlp")
    parser.add_argument("--unit", type=positive, default=1024, help="width of the MLP")
    parser.add_argument(
        "--gradient-bits", type=int, default=8, help="32 keeps gradients and pixels in floats"
    )
    parser.add_argument(
        "--pad-value", type=int, choices=(0, -1), default=0, help="of the CNN's signs; -1 suits FINN"
    )
    parser.add_argument("--resume", metavar="FILE", help="a snapshot to go on from")
    parser.add_argument("--mpi", action="store_true", help="train on all the processes of mpiexec")
    args = parser.parse_args()
    args.batchsize = args.batchsize or {"mlp": 256, "cnn": 64}[args.model]
    keep_inputs([args.data, args.resume], args.out, "model.npz", "log", "*.png")

    minilow.random.seed(args.seed)
    if args.model == "mlp":
        network = mlp(args.unit, args.gradient_bits)
    else:
        network = cnn(args.gradient_bits, args.pad_value)
    model = L.Classifier(network).to_device(args.gpu)
    optimizer = optimizers.Adam(alpha=3e-3)
    if args.mpi:
        optimizer = distributed.DataParallel(optimizer)
    optimizer.setup(model)
    leader = not args.mpi or optimizer.comm.rank == 0

    train, test = load_digits(args, 1 if args.model == "mlp" else 3, print if leader else str)
    example = test[0][0][None]
    if args.mpi:
        train, test = distributed.scatter_dataset(train), distributed.scatter_dataset(test)

    trainer = make_trainer(args, optimizer, train, test)
    trainer.extend(extensions.snapshot())
    if args.resume:
        serializers.load_npz(args.resume, trainer)
    trainer.run()

    if leader:
        frozen = minilow.inference.freeze(network.to_cpu(), example, pixels=PIXELS, classes=DIGITS)
        file = io.BytesIO()
        frozen.save(file)
        trainer.write_files({"model.npz": file.getvalue()})  # which moves another run's aside
        print(f"test accuracy: {last_accuracy(trainer):.4f}")


def run(main):
    """Turn a bad file, folder or device into one line, not a traceback."""
    try:
        main()
    except (OSError, ValueError, RuntimeError, ImportError) as error:
        if "mpi4py.MPI" in sys.modules:
            raise  # minilow ends the other ranks on an uncaught exception
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    run(main)
