"""Train small networks on MNIST, export them for FINN, and compare FINN's scores with the frozen models'.

FINN's default steps run as far as the dataflow partition, which needs no Xilinx tools.
"""

import argparse
import functools
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

import minilow
import minilow.functions as F
import minilow.links as L
import minilow.quantizers as Q
from examples import mnist_bnn
from minilow import Precision, Sequential, datasets, inference, iterators

BATCHES = 200  # of training
TOLERANCE = 1e-4  # for the host's float32 scale and shift after the last layer
IN_HARDWARE_ONLY = {"MatMul", "XnorPopcountMatMul", "Im2Col", "MaxPoolNHWC"}


def norm(size):
    """Every fourth γ starts negative."""
    return L.BatchNormalization(size, initial_gamma=np.where(np.arange(size) % 4, 1.0, -1.0))


def on_pixels(precision):
    return Precision(Q.Fixed(8, 7), precision.weight)


def mlp(precision):
    return Sequential(
        L.Linear(None, 64, precision=on_pixels(precision())), norm(64),
        L.Linear(None, 64, precision=precision()), norm(64),
        L.Linear(None, 10, precision=precision()), norm(10),
    )  # fmt: skip


def cnn(precision, activation=F.identity, pad=1, pad_value=0, cover_all=True, pools_first=True):
    """Its images come to odd sizes before a pooling."""
    pool = functools.partial(F.max_pooling_2d, ksize=2, cover_all=cover_all)
    model = Sequential()
    for size in 8, 16, 16:
        if len(model):
            model.append(L.Convolution2D(None, size, 3, pad=pad, pad_value=pad_value, precision=precision()))
        else:
            model.append(L.Convolution2D(None, size, 3, pad=pad, precision=on_pixels(precision())))
        model.extend([pool, norm(size), activation] if pools_first else [norm(size), activation, pool])
    model.extend([L.Linear(None, 10, precision=precision()), norm(10)])
    return model


def depthwise(precision):
    return Sequential(
        L.Convolution2D(1, 8, 3, stride=2, pad=1, precision=on_pixels(precision())), norm(8), F.relu,
        L.Convolution2D(8, 8, 3, stride=2, pad=1, groups=8, precision=precision()), norm(8), F.relu,
        L.Convolution2D(8, 16, 1, precision=precision()), norm(16), F.relu,
        L.Convolution2D(16, 10, 3, precision=precision()), lambda x: F.mean(x, axis=(2, 3)),
    )  # fmt: skip


def rows():
    """Reads an image's rows as the channels of a signal."""
    return Sequential(
        lambda x: x.reshape(-1, 28, 28),
        L.Convolution1D(28, 32, 3, pad=1, precision=on_pixels(Precision.binary())), norm(32),
        lambda x: F.max_pooling_1d(x, 2),
        L.Convolution1D(32, 32, 3, precision=Precision.binary()), norm(32),
        lambda x: F.max_pooling_1d(x, 2),
        L.BinaryLinear(None, 10), norm(10),
    )  # fmt: skip


def on_bytes():
    return Sequential(
        lambda x: F.cast(x, np.float32),
        L.BinaryConvolution2D(1, 8, 3, pad=1, binarize_input=False), norm(8), mnist_bnn.pool,
        L.BinaryConvolution2D(8, 16, 3, pad=1, pad_value=-1), norm(16), mnist_bnn.pool,
        L.BinaryLinear(None, 10), norm(10),
    )  # fmt: skip


def integer(bits):
    return functools.partial(Precision.integer, bits, bits)


def ternary():
    return Precision(Q.Fixed(2, 1, signed=False), Q.Ternary())


NETWORKS = {
    "example, pad 0": lambda: mnist_bnn.cnn(gradient_bits=8),
    "example, pad -1": lambda: mnist_bnn.cnn(gradient_bits=8, pad_value=-1),
    "binary, pad 0": lambda: cnn(Precision.binary),
    "binary, pad -1": lambda: cnn(Precision.binary, pad_value=-1),
    "binary, pad -1, norm first": lambda: cnn(Precision.binary, pad_value=-1, pools_first=False),
    "binary, unpadded": lambda: cnn(Precision.binary, pad=0, cover_all=False),
    "binary, uint8": on_bytes,
    "binary, 1-D": rows,
    "xnor": lambda: cnn(Precision.xnor),
    "ternary": lambda: cnn(ternary, F.relu),
    "depthwise, 4 bits": lambda: depthwise(integer(4)),
    **{f"CNN, {bits} bits": functools.partial(cnn, integer(bits), F.relu) for bits in (2, 3, 4, 8)},
    "MLP, binary": lambda: mlp(Precision.binary),
    **{f"MLP, {bits} bits": functools.partial(mlp, integer(bits)) for bits in (2, 3, 4, 8)},
}


def as_input(images, name):
    if "uint8" in name:
        return np.rint(255 * images).astype(np.uint8)
    return 2 * images - 1


def loaded(path, images):
    """Return a frozen model from its file, and the images in its range of pixels."""
    frozen = inference.load(path)
    black, white = frozen.pixels
    return frozen, black + (white - black) * images


def trained(name, train):
    minilow.random.seed(0)
    model = L.Classifier(NETWORKS[name]())
    optimizer = minilow.optimizers.Adam(3e-3).setup(model)
    batches = iterators.SerialIterator(train, 64)
    for _ in range(BATCHES):
        images, labels = iterators.concat_examples(next(batches))
        optimizer.update(model, as_input(images, name), labels)
    return inference.freeze(model.predictor, as_input(images, name))


def compare(name, frozen, x, labels, args):
    """Print how FINN's scores compare, and return whether all agree with every layer in the partition."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.onnx")
        inference.export_onnx(frozen, None, path, format=args.format)
        np.save(path.with_suffix(".npy"), x)
        subprocess.run([args.python, Path(__file__).with_name("finn_steps.py"), args.finn, path], check=True)
        result = dict(np.load(path.with_suffix(".npz")))
    if "error" in result:
        print(f"{name}: FINN fails with {result['error']}", flush=True)
        return False
    scores = frozen(x)
    errors = abs(result["outputs"] - scores).max(1)
    left = sorted(IN_HARDWARE_ONLY.intersection(result["host"].tolist()))
    print(
        f"{name}: the same scores on {(errors < TOLERANCE).sum()} of {len(x)}, at most {errors.max():.1e} "
        f"apart; {(scores.argmax(1) == labels).sum()} correct; {len(result['hardware'])} nodes in the "
        f"partition, and {', '.join(left) or 'no layer'} outside it",
        flush=True,
    )
    return bool((errors < TOLERANCE).all()) and not left


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="folder with MNIST")
    parser.add_argument("finn", help="a checkout of Xilinx/finn")
    parser.add_argument("--python", default=sys.executable, help="an interpreter with FINN's requirements")
    parser.add_argument("--images", type=int, default=100)
    parser.add_argument("--format", choices=("finn", "qonnx"), default="finn")
    parser.add_argument("--networks", nargs="*", choices=NETWORKS, default=list(NETWORKS), metavar="NAME")
    parser.add_argument("--frozen", nargs="+", default=[], help="files such as mnist_bnn.py's model.npz")
    parser.add_argument("--imported", nargs="+", default=[], help="QONNX files that take pixels in [0, 1]")
    args = parser.parse_args()
    train, test = datasets.get_mnist(ndim=3, root=args.data, download=False)
    images, labels = iterators.concat_examples(test[: args.images])
    passed = []
    for name in args.networks:
        passed.append(compare(name, trained(name, train), as_input(images, name), labels, args))
    for path in args.frozen:
        frozen, x = loaded(path, images)
        passed.append(compare(Path(path).name, frozen, x, labels, args))
    for path in args.imported:
        passed.append(compare(Path(path).name, inference.import_onnx(path), images, labels, args))
    if not all(passed):
        sys.exit(f"FINN changed or could not place {passed.count(False)} of {len(passed)} networks")


if __name__ == "__main__":
    main()
