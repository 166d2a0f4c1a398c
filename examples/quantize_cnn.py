"""Take a float CNN to integers: calibrate it to 8 bits, then fine-tune it at fewer and freeze it."""

import os

from mnist_bnn import (
    DIGITS,
    PIXELS,
    in_a_quantizer,
    keep_inputs,
    last_accuracy,
    load_digits,
    make_parser,
    make_trainer,
    pool,
    positive,
    run,
)

import minilow
import minilow.functions as F
import minilow.links as L
from minilow import Precision, iterators, optimizers, serializers


def cnn(width):
    # Pooling comes before batch norm, which then has a quarter of the work.
    wide = 2 * width
    return minilow.Sequential(
        L.Convolution2D(1, width, 3, pad=1, nobias=True), pool, L.BatchNormalization(width), F.relu,
        L.Convolution2D(width, wide, 3, pad=1, nobias=True), pool, L.BatchNormalization(wide), F.relu,
        L.Convolution2D(wide, wide, 3, pad=1, nobias=True), L.BatchNormalization(wide), F.relu,
        L.Linear(wide * 7 * 7, 2 * wide, nobias=True), L.BatchNormalization(2 * wide), F.relu,
        L.Linear(2 * wide, 10),
    )  # fmt: skip


def batches(dataset, size):
    return map(
        iterators.concat_examples, iterators.SerialIterator(dataset, size, repeat=False, shuffle=False)
    )


def accuracy(predict, test):
    return sum((predict(x).argmax(axis=1) == t).sum() for x, t in batches(test, 250)) / len(test)


def evaluation(network):
    def predict(x):
        with minilow.using_config("train", False), minilow.no_backprop_mode():
            return minilow.cuda.to_cpu(network(minilow.cuda.to_device(network.device, x)).array)

    return predict


def train(network, args, alpha, sets, subfolder):
    optimizer = optimizers.Adam(alpha=alpha).setup(L.Classifier(network).to_device(args.gpu))
    trainer = make_trainer(args, optimizer, *sets, subfolder)
    trainer.run()
    return last_accuracy(trainer)


def quantize(network, bits, images, gradient_bits=None):
    """Give every weight and every activation `bits` bits. The image keeps its 8."""
    minilow.set_precision(network, Precision.integer(bits, bits, gradient_bits=gradient_bits))
    network[0].precision = Precision.integer(bits, 8, gradient_bits=gradient_bits)
    minilow.calibrate(network, images)
    minilow.error_report(network, images[0])


def main():
    parser = make_parser(__doc__, epoch=5, batchsize=64)
    parser.add_argument("--bits", type=int, choices=range(2, 9), default=4, help="width after fine-tuning")
    parser.add_argument("--gradient-bits", type=int, default=32, help="8 makes backward use integers too")
    parser.add_argument("--tune", type=positive, default=3, help="epochs of fine-tuning")
    parser.add_argument("--width", type=positive, default=32, help="channels of the first layer")
    parser.add_argument("--weights", metavar="FILE", help="the float.npz of an earlier run, to skip training")
    args = parser.parse_args()
    name = f"int{args.bits}"
    keep_inputs([args.data, args.weights], args.out, f"{name}.npz", f"{name}/log", f"{name}/*.png")
    if not args.weights:
        keep_inputs([args.data], args.out, "float.npz")
    sets = train_set, test_set = load_digits(args, 3)
    os.makedirs(args.out, exist_ok=True)

    minilow.random.seed(args.seed)
    network = cnn(args.width).to_device(args.gpu)
    if args.weights:
        serializers.load_npz(args.weights, network, ignore_names=in_a_quantizer)
    else:
        train(network, args, 3e-3, sets, "float")
        serializers.save_npz(os.path.join(args.out, "float.npz"), network)
    results = {"float32": accuracy(evaluation(network), test_set)}

    spread = train_set[:: max(len(train_set) // 1000, 1)]
    images = [x for x, _ in batches(spread, 100)]
    for bits in dict.fromkeys((8, args.bits)):
        print(f"\ncalibrated to {bits} bits:")
        quantize(network, bits, images, args.gradient_bits)
        results[f"int{bits}, calibrated"] = accuracy(evaluation(network), test_set)

    minilow.random.seed(args.seed)  # so that --weights gives the same result
    args.epoch = args.tune
    results[f"{name}, fine-tuned"] = train(network, args, 1e-3, sets, name)

    frozen = minilow.inference.freeze(network, images[0], pixels=PIXELS, classes=DIGITS)
    path = os.path.join(args.out, f"{name}.npz")
    frozen.save(path)
    results[f"{name}, frozen"] = accuracy(frozen, test_set)

    print(f"\n{path} has {os.path.getsize(path):,} bytes")
    for form, value in results.items():
        print(f"{form:18} test accuracy {value:.4f}")


if __name__ == "__main__":
    run(main)
