"""Frozen binary networks against ONNX Runtime, which runs the same shapes in float32 and in int8."""

import logging
import tempfile
from functools import partial
from pathlib import Path

import numpy as np

import minilow
import minilow.functions as F
import minilow.links as L
from benchmarks.common import Workload, check, measure, normal, sign
from examples import mnist_bnn
from minilow import inference, kernels

NETWORKS = {"MLP": (mnist_bnn.mlp, (784,)), "CNN": (mnist_bnn.cnn, (1, 28, 28))}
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


def session(path):
    """Return a fully optimised ONNX Runtime model as a function, on as many threads as minilow has."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = kernels.info()["threads"]
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_ALL
    run = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"]).run
    return lambda x: run(["output"], {"input": x})[0]


def int8_sessions(path, x):
    """Yield the model under each ordinary quantisation: static in both formats, and dynamic."""
    from onnxruntime import quantization as q

    class Calibration(q.CalibrationDataReader):
        def __init__(self):
            self.batches = iter([{"input": x}])

        def get_next(self):
            return next(self.batches, None)

    prepared, target = path.with_suffix(".prepared"), path.with_suffix(".int8")
    q.quant_pre_process(path, prepared, skip_symbolic_shape=True)
    # Unsigned activations by signed 7-bit weights is what x86 runs fastest, and it cannot saturate.
    options = {"weight_type": q.QuantType.QInt8, "reduce_range": True}
    static = partial(q.quantize_static, prepared, target, activation_type=q.QuantType.QUInt8, **options)
    logging.disable(logging.WARNING)  # advice on which format to choose
    try:
        for form in (q.QuantFormat.QDQ, q.QuantFormat.QOperator):
            static(Calibration(), quant_format=form)
            yield session(target)
        q.quantize_dynamic(prepared, target, op_types_to_quantize=["MatMul"], **options)
        yield session(target)
    finally:
        logging.disable(logging.NOTSET)


def network_workloads(kind, folder):
    make, shape = NETWORKS[kind]
    model, x = make(), np.tanh(normal(256, *shape))
    with minilow.no_backprop_mode():
        for _ in range(20):
            model(x[:16])  # so that the statistics fit the data
    frozen, twin, path = inference.freeze(model, x), float_twin(model), folder / f"{kind}.onnx"
    inference.export_onnx(twin, x, path)
    plain, quantized, expected = session(path), list(int8_sessions(path, x[:32])), evaluate(twin, x[:32])
    check(frozen(x), evaluate(model, x))
    check(plain(x[:32]), expected)
    for run in quantized:
        check(run(x[:32]), expected, 0.15)
    for batch in (x[:1], x):
        calls = [partial(run, batch) for run in quantized]
        best = calls[np.median(measure(calls, rounds=3, burst=0.05), axis=1).argmin()]
        peers = {"ONNX Runtime float32": (partial(plain, batch), 4), "ONNX Runtime int8": (best, 2)}
        yield Workload(f"frozen {kind}, batch {len(batch)}", partial(frozen, batch), peers)


def convolution_workload(size, channels, folder):
    """From float input to float output, so the packing is timed too."""
    x, W = normal(1, channels, size, size), normal(channels, channels, 3, 3)
    frozen = inference.freeze(L.BinaryConvolution2D(channels, channels, 3, pad=1, initialW=W), x)
    twin = L.Convolution2D(channels, channels, 3, pad=1, nobias=True, initialW=sign(W))
    inference.export_onnx(twin, x, folder / "convolution.onnx")
    plain = session(folder / "convolution.onnx")
    check(frozen(x), plain(sign(x)))
    peers = {"ONNX Runtime float32": (partial(plain, x), 6)}
    return Workload(f"frozen 3×3 convolution, {size}×{size}×{channels}", partial(frozen, x), peers)


def workloads():
    with tempfile.TemporaryDirectory() as folder:
        for kind in NETWORKS:
            yield from network_workloads(kind, Path(folder))
        for size, channels in RESNET:
            yield convolution_workload(size, channels, Path(folder))
