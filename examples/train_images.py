"""Train an image classifier at a chosen precision, and freeze it. docs/networks.md has recipes."""

import argparse
import dataclasses
import functools
import io
import os
import textwrap
import zipfile
from pathlib import Path

import numpy as np
from mnist_bnn import DIGITS, PIXELS, in_a_quantizer, keep_inputs, positive, run

import minilow
import minilow.functions as F
import minilow.links as L
import minilow.quantizers as Q
from minilow import Precision, datasets, distributed, iterators, models, optimizers, serializers, training
from minilow.training import extensions, triggers

ACCURACY = "validation/main/accuracy"
DEBIAN_FASHION = "/usr/share/datasets/fashion-mnist"
TRAIN_FOLDERS, TEST_FOLDERS = ("train", "training"), ("val", "valid", "validation", "test", "testing")
CLOTHES = ["top", "trouser", "pullover", "dress", "coat", "sandal", "shirt", "sneaker", "bag", "ankle boot"]
BUILT_IN = {
    "mnist": (datasets.get_mnist, DIGITS),
    "fashion-mnist": (datasets.get_fashion_mnist, CLOTHES),
    "cifar10": (datasets.get_cifar10, range(10)),
    "cifar100": (datasets.get_cifar100, range(100)),
}
# These take gradient_bits. The others multiply floats in the backward pass.
INTEGER_PRECISIONS = {
    "binary": Precision.binary,
    "ternary": Precision.bitnet,
    "int4": functools.partial(Precision.integer, 4, 4),
    "int8": Precision.integer,
}
OTHER_PRECISIONS = {
    "float": Precision(),
    "fp8": Precision(Q.Float("e4m3"), Q.Float("e4m3", scaling="channel")),
    "bfp8": Precision(Q.BFP(7, rounding="rne"), Q.BFP(7, rounding="rne")),
}


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)

    add = parser.add_argument_group("data").add_argument
    add("--dataset", choices=[*BUILT_IN, "folder"], default="mnist")
    add("--data", metavar="DIR", help="the data set's folder (default: MINILOW_DATA or a cache)")
    add("--download", action="store_true", help="fetch the data set if it is not there")
    add("--size", type=positive, help="scale a folder's images to this side")
    add("--shift", type=int, default=0, help="move each training image by up to this many pixels")
    add("--flip", action="store_true", help="mirror half of the training images")

    add = parser.add_argument_group("model").add_argument
    add("--model", choices=("react", "bireal", "resnet", "mobilenet", "mlp"), default="react")
    add("--depth", type=positive, default=20, help="of the residual networks; 18 and 34 are for large images")
    add("--width", type=float, default=1, help="multiplies the channels of mobilenet, or mlp's 1024 units")
    add(
        "--precision",
        choices=[*INTEGER_PRECISIONS, *OTHER_PRECISIONS],
        help="default: binary; float for resnet",
    )
    add("--gradient-bits", type=int, help="of binary, ternary and int layers: 8 by default, 32 for floats")
    add("--checkpoint", metavar="FILE", help="start from a .safetensors file, or another run's best.npz")

    add = parser.add_argument_group("training").add_argument
    add("--epoch", type=positive, default=5)
    add("--batchsize", type=positive, default=64, help="for each process")
    add("--lr", type=float, default=5e-3, help="Adam's greatest rate, from which it decays along a cosine")
    add("--warmup", type=int, default=0, help="iterations over which the rate rises")
    add("--label-smoothing", type=float, default=0)
    add("--weight-decay", type=float, default=0, help="a step takes rate × this × W off each weight W")
    add("--keep-best", action="store_true", help="freeze the best epoch's model, not the last")
    add("--patience", type=positive, help="stop after this many epochs without a better test accuracy")
    add("--seed", type=int, default=0)

    add = parser.add_argument_group("running").add_argument
    add("--out", metavar="DIR", default="result", help="folder for the log, snapshots and models")
    add("--resume", metavar="FILE", help="a snapshot to go on from, with the options of its run")
    add("--gpu", type=int, default=-1, help="GPU number; -1 is the CPU")
    add("--mpi", action="store_true", help="train on all the processes of mpiexec")
    args = parser.parse_args()
    for name in ("shift", "width", "lr", "warmup", "weight_decay", "seed"):
        if not getattr(args, name) >= 0:
            raise ValueError(f"--{name.replace('_', '-')} must be at least 0, got {getattr(args, name)}")
    return args


def subfolders(root):
    return [entry.name for entry in os.scandir(root) if entry.is_dir() and entry.name[0] not in "._"]


def load_folder(root, size, say):
    """Read root/train and root/val, or else hold out a tenth of the images in the class folders."""
    if root is None:
        raise ValueError("--dataset folder needs --data DIR")
    folders = {name.lower(): os.path.join(root, name) for name in subfolders(root)}
    train_path = next((folders[name] for name in TRAIN_FOLDERS if name in folders), None)
    others = sorted(folders.keys() - {*TRAIN_FOLDERS, *TEST_FOLDERS})
    if not train_path or (others and not folders.keys() & TEST_FOLDERS):  # "train" may be a class of vehicles
        train_path, folders = root, {}
    train = datasets.ImageFolder(train_path, size)
    say(f"classes in {train_path}: {textwrap.shorten(', '.join(train.classes), 80, placeholder=' ...')}")
    for test_path in (folders[name] for name in TEST_FOLDERS if name in folders):
        if subfolders(test_path):
            say(f"testing on {test_path}")
            return train, datasets.ImageFolder(test_path, train.size, classes=train.classes), train.classes
        say(f"{test_path} has no class folders, so it is not used")
    return *datasets.split_dataset_random(train, len(train) * 9 // 10, seed=0), train.classes


def load_data(args, say):
    """Return the training set, the test set and the classes' names. Pixels run from 0 to 1."""
    if args.dataset == "folder":
        return load_folder(args.data, args.size, say)
    if args.size:
        raise ValueError("--size goes with --dataset folder")
    (get, classes), root = BUILT_IN[args.dataset], args.data
    if args.dataset == "fashion-mnist" and root is None and os.path.isdir(DEBIAN_FASHION):
        root = DEBIAN_FASHION
    try:
        train, test = get(ndim=3, root=root, download=args.download)
    except FileNotFoundError as error:
        if args.dataset != "mnist" or root is not None:
            raise FileNotFoundError(f"{error} (see --data and --download)") from None
        train, test = datasets.get_mnist_sample(ndim=3)
        say("using the digits shipped with minilow (--download or --data DIR gives the full set)")
    return train, test, [str(label) for label in classes]


def choose_precision(args):
    name = args.precision or ("float" if args.model == "resnet" else "binary")
    if args.model == "resnet" and name == "binary":
        raise ValueError("all signs are +1 after resnet's ReLUs: its binary forms are bireal and react")
    if args.model == "bireal" and name != "binary":
        raise ValueError(f"signs are bireal's only activation: for --precision {name}, use resnet or react")
    if name in INTEGER_PRECISIONS:
        return INTEGER_PRECISIONS[name](gradient_bits=8 if args.gradient_bits is None else args.gradient_bits)
    if args.gradient_bits not in (None, 32):
        raise ValueError(f"--gradient-bits goes with {', '.join(INTEGER_PRECISIONS)}, not with {name}")
    return OTHER_PRECISIONS[name]


class MLP(minilow.Chain):
    """Three hidden layers. All four layers have the precision, but a binary first one reads 8-bit pixels."""

    def __init__(self, classes, unit, precision):
        super().__init__()
        binary = precision.input is not None and precision.input.bits == 1
        first = dataclasses.replace(precision, input=Q.Fixed(8, 7)) if binary else precision
        self.hidden = minilow.Sequential()
        for each in (first, precision, precision):
            self.hidden.extend(
                [L.Linear(None, unit, nobias=True, precision=each), L.BatchNormalization(unit)]
            )
            self.hidden.append(F.identity if binary else F.relu)  # the next layer takes signs
        head = L.Linear(unit, classes, nobias=True, precision=precision)
        self.fc = minilow.Sequential(head, L.BatchNormalization(classes))

    def forward(self, x):
        return self.fc(self.hidden(x))


def make_network(args, channels, classes):
    precision = choose_precision(args)
    if args.model == "mlp":
        return MLP(classes, max(1, round(1024 * args.width)), precision)
    if args.model == "mobilenet":
        return models.MobileNet(classes, width=args.width, channels=channels, precision=precision)
    if args.width != 1:
        raise ValueError(f"--width goes with mobilenet and mlp, not with {args.model}")
    if args.model == "resnet":
        return models.ResNet(args.depth, classes, channels=channels, precision=precision)
    options = {"precision": precision}
    if args.precision in (None, "binary"):  # it has signs and scales of its own
        options = {"gradient_bits": precision.grad_sums and precision.grad_sums.bits}
    return models.BiRealNet(args.depth, classes, react=args.model == "react", channels=channels, **options)


def as_imagenet(x):
    """Take pixels from [-1, 1] to the three standardised channels that published weights expect."""
    xp = minilow.cuda.get_array_module(x)
    mean, std = xp.asarray([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]], x.dtype)[..., None, None]
    return x * (0.5 / std) + (0.5 - mean) / std


def wants_colour(path):
    """Return whether a checkpoint's first layer reads three channels, as published ones do."""
    if not zipfile.is_zipfile(path):
        return True
    with np.load(path) as saved:
        if "minilow_frozen" in saved or any(name.startswith("updater/") for name in saved):
            raise ValueError(
                f"--checkpoint takes a best.npz; {path} is a frozen model, or a snapshot for --resume"
            )
        return "conv1/W" in saved and saved["conv1/W"].shape[1] == 3


def may_hide_its_formats(path):
    """Return whether a checkpoint has quantisers' state, but does not say for which formats."""
    with np.load(path) as saved:
        return "__minilow_formats__" not in saved and any("quantizer" in name for name in saved)


def is_head(name):
    return name.startswith("fc")


def start_from(path, network, say):
    """Load as much of a checkpoint as fits. Its quantisers' steps serve only the formats that learnt them."""
    load = serializers.load_state_dict
    attempts = [[], [in_a_quantizer], [is_head], [in_a_quantizer, is_head]]
    if path.lower().endswith(".npz"):
        load = serializers.load_npz
        if zipfile.is_zipfile(path) and may_hide_its_formats(path):
            attempts = [[in_a_quantizer], [in_a_quantizer, is_head]]
    for ignored in attempts:
        try:
            load(path, network, ignore_names=ignored)
            break
        except ValueError:
            if ignored is attempts[-1]:
                raise
    if in_a_quantizer in ignored:
        say(f"{path} does not have this run's formats, so the quantisers start afresh")
    if is_head in ignored:
        say(f"the head in {path} does not fit, so a new one is trained")


def make_optimizer(args, model):
    optimizer = optimizers.AdamW(args.lr, weight_decay_rate=args.lr * args.weight_decay)
    optimizer = (distributed.DataParallel(optimizer) if args.mpi else optimizer).setup(model)
    for param in model.params():
        if param.name != "W":
            param.update_rule.hyperparam.weight_decay_rate = 0
    return optimizer


def make_iterators(args, train, test):
    """Return augmented training batches and plain test batches, with pixels in [-1, 1]."""
    centre = datasets.Normalize(0.5, 0.5)
    augmentation = [datasets.RandomCrop(train[0][0].shape[1:], pad=args.shift)] if args.shift else []
    augmentation += [datasets.RandomFlip()] if args.flip else []
    if args.mpi:
        shuffled = datasets.split_dataset_random(train, len(train), seed=0)[
            0
        ]  # so each rank sees all classes
        train, test = distributed.scatter_dataset(shuffled), distributed.scatter_dataset(test)
    iterator = iterators.MultithreadIterator if args.dataset == "folder" else iterators.SerialIterator
    return (
        iterator(train, args.batchsize, batch_transform=datasets.Compose(*augmentation, centre)),
        iterator(test, args.batchsize, repeat=False, shuffle=False, batch_transform=centre),
    )


def make_trainer(args, optimizer, network, train_batches, test_batches):
    updater = training.updaters.StandardUpdater(train_batches, optimizer, device=args.gpu)
    stop = triggers.EarlyStoppingTrigger(
        monitor=ACCURACY,
        patience=args.patience or args.epoch,
        verbose=True,
        max_trigger=(args.epoch, "epoch"),
    )
    trainer = training.Trainer(updater, stop, args.out)
    trainer.extend(extensions.Evaluator(test_batches, optimizer.target, device=args.gpu))
    trainer.extend(extensions.CosineShift("eta", warmup=args.warmup))  # eta scales the step and the decay
    trainer.extend(extensions.LogReport())
    trainer.extend(extensions.PrintReport(["epoch", "main/loss", "main/accuracy", ACCURACY, "elapsed_time"]))
    trainer.extend(extensions.ProgressBar(update_interval=5))
    trainer.extend(extensions.snapshot(n_retains=2))
    best = extensions.snapshot(target=network, filename="best.npz")
    trainer.extend(best, "best", triggers.MaxValueTrigger(ACCURACY))
    return trainer


def resume(path, trainer, leader, keep_best):
    serializers.load_npz(path, trainer)
    # The best epoch may lie behind us, and its model in another folder.
    earlier, own = (os.path.join(folder, "best.npz") for folder in (os.path.dirname(path), trainer.out))
    if leader and os.path.exists(earlier) and os.path.realpath(earlier) != os.path.realpath(own):
        trainer.write_files({"best.npz": Path(earlier).read_bytes()})
    if keep_best and not (os.path.exists(earlier) or os.path.exists(own)):
        raise FileNotFoundError(f"--keep-best needs the earlier run's {earlier}")


def save(trainer, frozen):
    """Write the model and its classes together, so that neither is left beside an earlier run's other."""
    model = io.BytesIO()
    frozen.save(model)
    names = "".join(f"{name}\n" for name in frozen.classes)
    trainer.write_files({"model.npz": model.getvalue(), "classes.txt": names.encode("utf-8", "replace")})


def main():
    args = parse_arguments()
    inputs = [args.data, args.checkpoint, args.resume]
    keep_inputs(inputs, args.out, "best.npz", "model.npz", "classes.txt", "log")
    minilow.random.seed(args.seed)
    notes = []  # until it is known which process prints
    train, test, classes = load_data(args, notes.append)
    example = 2 * test[0][0][None] - 1
    notes.append(f"data: {len(train)} training and {len(test)} test images of {example.shape[1:]}")

    colour = (args.checkpoint and wants_colour(args.checkpoint)) or example.shape[1] == 3
    standardize = colour and args.model != "mlp"
    network = make_network(args, 3 if standardize else example.shape[1], len(classes))
    if args.checkpoint:
        start_from(args.checkpoint, network, notes.append)
    predictor = minilow.Sequential(as_imagenet, network) if standardize else network
    loss = functools.partial(F.softmax_cross_entropy, label_smoothing=args.label_smoothing)
    optimizer = make_optimizer(args, L.Classifier(predictor, loss).to_device(args.gpu))
    leader = optimizer.process_group.rank == 0
    if leader:
        print(*notes, sep="\n")

    trainer = make_trainer(args, optimizer, network, *make_iterators(args, train, test))
    if args.resume:
        resume(args.resume, trainer, leader, args.keep_best)
    trainer.run()
    if not leader:
        return

    accuracies = [entry[ACCURACY] for entry in trainer.get_extension("LogReport").log]
    if args.keep_best:
        serializers.load_npz(os.path.join(args.out, "best.npz"), network)
    save(trainer, minilow.inference.freeze(predictor.to_cpu(), example, pixels=PIXELS, classes=classes))
    print(f"test accuracy: {max(accuracies) if args.keep_best else accuracies[-1]:.4f}")


if __name__ == "__main__":
    run(main)
