"""Count the MNIST test images on which each deployed form of a trained network gives evaluation's label."""

import argparse
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.frozen import NETWORKS, evaluate
from benchmarks.peers import session
from minilow import datasets, inference, iterators, serializers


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
    for name, y in results.items():
        labels, scores = (y.argmax(1) == expected.argmax(1)).sum(), (y == expected).all(axis=1).sum()
        print(f"{name}: the same label on {labels}, and the same scores bit for bit on {scores}")


if __name__ == "__main__":
    main()
