"""Frozen binary networks against ONNX Runtime, which runs the same shapes in float32 and in int8."""

import tempfile
from functools import partial
from pathlib import Path

import numpy as np

import minilow
import minilow.functions as F
import minilow.links as L
from benchmarks.common import Workload, check, fastest, normal, sign
from benchmarks.peers import OPENVINO_INT8, ORT_INT8, int8_sessions, openvino_request, qdq_file, session
from examples import mnist_bnn
from minilow import inference

NETWORKS = {"MLP": (mnist_bnn.mlp, (784,)), "CNN": (mnist_bnn.cnn, (1, 28, 28))}
BATCHES = (1, 32)
RESNET = ((56, 64), (28, 128), (14, 256), (7, 512))


def evaluate(model, x):
    with minilow.using_config("train", False), minilow.no_backprop_mode():
        return model(x).array


def float_twin(model):
    """The same shapes as an ordinary network with ReLU, its batch norms folded into weights and biases."""
    layers = []
    for layer in model:
        if isinstance(layer, L.Linear):
            layers += [L.Linear(layer.in_size, layer.out_size, initial_bias=0.1), F.relu]
        elif isinstance(layer, L.Convolution2D):
            layers += [
                L.Convolution2D(layer.in_channels, layer.out_channels, 3, pad=1, initial_bias=0.1),
                F.relu,
            ]
        elif not isinstance(layer, L.BatchNormalization):
            layers.append(layer)
    return minilow.Sequential(*layers[:-1])


def twin_peers(twin, path, calibration, batches):
    inference.export_onnx(twin, calibration, path)
    return runtime_peers(path, calibration, evaluate(twin, calibration), batches)


def runtime_peers(path, calibration, expected, batches):
    """Yield ONNX Runtime's calls for each batch, in float32 and its fastest int8, and OpenVINO's in int8."""
    plain, quantized = session(path), int8_sessions(path, calibration)
    check(plain(calibration), expected)
    for run in quantized:
        check(run(calibration), expected, 0.15)
    for x in batches:
        request = openvino_request(qdq_file(path), x.shape)
        check(request(x)[:1], plain(x)[:1], 0.3)
        yield {
            "ONNX Runtime float32": partial(plain, x),
            ORT_INT8: fastest([partial(run, x) for run in quantized]),
            OPENVINO_INT8: partial(request, x),
        }


def network_workloads(kind, folder):
    make, shape = NETWORKS[kind]
    model, x = make(), np.tanh(normal(max(BATCHES), *shape))
    with minilow.no_backprop_mode():
        for _ in range(20):
            model(x[:16])  # so that the statistics fit the data
    frozen, batches = inference.freeze(model, x), [x[:n] for n in BATCHES]
    check(frozen(x), evaluate(model, x))
    for batch, peers in zip(batches, twin_peers(float_twin(model), folder / f"{kind}.onnx", x[:32], batches)):
        yield Workload(f"frozen {kind}, batch {len(batch)}", partial(frozen, batch), peers)


def convolution_workload(size, channels, folder):
    """From float input to float output, so the packing is timed too."""
    x, W = normal(1, channels, size, size), normal(channels, channels, 3, 3)
    frozen = inference.freeze(L.BinaryConvolution2D(channels, channels, 3, pad=1, initialW=W), x)
    twin = L.Convolution2D(channels, channels, 3, pad=1, nobias=True, initialW=sign(W))
    check(frozen(x), evaluate(twin, sign(x)))
    (peers,) = twin_peers(twin, folder / "convolution.onnx", x, [x])
    return Workload(f"frozen 3×3 convolution, {size}×{size}×{channels}", partial(frozen, x), peers)


def workloads():
    with tempfile.TemporaryDirectory() as folder:
        for kind in NETWORKS:
            yield from network_workloads(kind, Path(folder))
        for size, channels in RESNET:
            yield convolution_workload(size, channels, Path(folder))
