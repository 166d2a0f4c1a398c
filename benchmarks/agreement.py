"""Count the MNIST test images on which each deployed form of a trained network gives evaluation's label."""

import argparse
import ctypes
import shutil
import subprocess
import tempfile
from pathlib import Path

import numpy as np

import minilow.functions as F
from benchmarks.frozen import NETWORKS, evaluate
from benchmarks.peers import session
from minilow import Sequential, datasets, inference, iterators, serializers


def in_c(network, pixels, folder):
    """Return the scores of the network as C, which reads bytes, and of the same as a frozen model."""
    frozen = inference.freeze(Sequential(lambda x: F.cast(x, np.float32) / 127.5 - 1, network), pixels[:1])
    inference.export_c(frozen, None, folder)
    command = ["cc", "-std=c99", "-O2", "-shared", "-fPIC", "model.c", "-o", "model.so", "-lm"]
    subprocess.run(command, cwd=folder, check=True)
    run, y = ctypes.CDLL(f"{folder}/model.so").model_run, np.empty((len(pixels), 10), np.float32)
    for sample, scores in zip(pixels, y):
        run(*(ctypes.c_void_p(each.ctypes.data) for each in (sample, scores)))
    if shutil.which(arm := "arm-none-eabi-gcc"):
        subprocess.run(
            [arm, "-mcpu=cortex-m3", "-mthumb", "-std=c99", "-O2", "-c", "model.c"], cwd=folder, check=True
        )
        subprocess.run(["arm-none-eabi-size", "model.o"], cwd=folder, check=True)
    return y, frozen(pixels)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=("mlp", "cnn"))
    parser.add_argument("snapshot", help="a snapshot_iter_N of examples/mnist_bnn.py")
    parser.add_argument("data", help="folder with MNIST")
    parser.add_argument("--gradient-bits", type=int, default=8, help="as in training; it decides the pixels")
    args = parser.parse_args()

    make, shape = NETWORKS[args.model.upper()]
    network = make(gradient_bits=args.gradient_bits)
    serializers.load_npz(args.snapshot, network, path="updater/model:main/predictor")
    x, t = iterators.concat_examples(datasets.get_mnist(scale=2, root=args.data, download=False)[1][:])
    x = x.reshape(-1, *shape) - 1

    def in_batches(run):
        return np.concatenate([run(x[i : i + 100]) for i in range(0, len(x), 100)])

    expected = in_batches(lambda batch: evaluate(network, batch))
    print(f"evaluation mode: {(expected.argmax(1) == t).sum()} of {len(t)} correct")
    with tempfile.TemporaryDirectory() as folder:
        frozen, saved, exported = (
            inference.freeze(network, x[:1]),
            Path(folder, "m.npz"),
            Path(folder, "m.onnx"),
        )
        frozen.save(saved)
        inference.export_onnx(network, x[:1], exported)
        print(f"frozen file: {saved.stat().st_size} bytes")
        results = {
            "frozen": frozen(x),
            "reloaded": inference.load(saved)(x),
            "ONNX Runtime": in_batches(session(exported)),
        }
        pairs = {name: (y, expected) for name, y in results.items()}
        pairs["C, against its frozen model"] = in_c(
            network, np.rint(127.5 * (x + 1)).astype(np.uint8), folder
        )
    for name, (y, wanted) in pairs.items():
        labels, scores = (y.argmax(1) == wanted.argmax(1)).sum(), (y == wanted).all(axis=1).sum()
        print(f"{name}: the same label on {labels}, and the same scores bit for bit on {scores}")


if __name__ == "__main__":
    main()
