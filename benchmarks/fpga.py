"""Train small 1- and 2-bit networks on MNIST, and compare their QONNX files with the frozen models.

qonnx's executor runs the test images. With --hls4ml, so does hls4ml's C simulation, on the dense 2-bit one.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
from qonnx.core.modelwrapper import ModelWrapper
from qonnx.core.onnx_exec import execute_onnx
from qonnx.util.cleanup import cleanup_model

import minilow
import minilow.functions as F
import minilow.links as L
import minilow.quantizers as Q
from minilow import Precision, datasets, inference, iterators

BATCH = 500


def layer(make, bits, first=False):
    """Steps that are powers of two suit an FPGA, where they cost no multiplier."""
    if bits == 1:
        return make(Precision(Q.Fixed(8, 8, signed=False) if first else Q.Sign(), Q.Sign()))
    weights = Q.LearnedInteger(bits, narrow=True, signed=True, power_of_two=True)
    inputs = Q.Fixed(8, 8, signed=False) if first else Q.LearnedInteger(bits, signed=False, power_of_two=True)
    return make(Precision(inputs, weights))


def network(kind, bits):
    def dense(size):
        return lambda precision: L.Linear(None, size, nobias=True, precision=precision)

    def convolution(size):
        return lambda precision: L.Convolution2D(None, size, 3, nobias=True, precision=precision)

    model = minilow.Sequential()
    for make in (dense(64), dense(64)) if kind == "dense" else (convolution(16), convolution(32)):
        model.extend([layer(make, bits, first=not len(model)), L.BatchNormalization()])
        model.extend(
            [F.relu] * (bits > 1) + [lambda x: F.max_pooling_2d(x, 2, cover_all=False)] * (kind != "dense")
        )
    model.extend([layer(dense(10), bits), L.BatchNormalization()])
    return model


def by_qonnx(path, x):
    model = cleanup_model(ModelWrapper(str(path)), override_inpsize=BATCH)
    parts = np.split(x, len(x) // BATCH)
    return np.concatenate([execute_onnx(model, {"global_in": part})["global_out"] for part in parts])


def by_hls4ml(path, x):
    import hls4ml

    model = cleanup_model(ModelWrapper(str(path)))
    config = hls4ml.utils.config_from_onnx_model(
        model, granularity="name", backend="Vitis", default_precision="fixed<32,16>"
    )
    project = hls4ml.converters.convert_from_onnx_model(
        model, output_dir=str(path.with_suffix("")), backend="Vitis", hls_config=config
    )
    project.compile()
    return project.predict(x)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="folder with MNIST")
    parser.add_argument("--hls4ml", action="store_true")
    args = parser.parse_args()
    for kind, bits in ("dense", 2), ("dense", 1), ("convolutional", 2), ("convolutional", 1):
        minilow.random.seed(0)
        train, test = datasets.get_mnist(ndim=1 if kind == "dense" else 3, root=args.data, download=False)
        model = L.Classifier(network(kind, bits))
        optimizer = minilow.optimizers.Adam(3e-3).setup(model)
        for batch in iterators.SerialIterator(train, 100, repeat=False):
            optimizer.update(model, *iterators.concat_examples(batch))
        x, t = iterators.concat_examples(test[:])
        frozen = inference.freeze(model.predictor, x[:1])
        labels = frozen(x).argmax(1)
        print(f"{kind}, {bits} bit(s): {(labels == t).sum()} of {len(t)} correct")
        with tempfile.TemporaryDirectory() as folder:
            inference.export_onnx(frozen, None, path := Path(folder, "model.onnx"), format="qonnx")
            for run in (by_qonnx, *[by_hls4ml] * (args.hls4ml and (kind, bits) == ("dense", 2))):
                print(
                    f"  {run.__name__[3:]}: the same label on {(run(path, x).argmax(1) == labels).sum()}",
                    flush=True,
                )


if __name__ == "__main__":
    main()
