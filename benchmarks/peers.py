"""The peers' best ordinary settings: PyTorch under autocast, ONNX Runtime, and OpenVINO."""

import logging
import sys
from functools import partial

import numpy as np

from benchmarks import machine
from benchmarks.common import check, fastest
from minilow import kernels

BFLOAT16 = "PyTorch bfloat16"
ORT_INT8 = "ONNX Runtime int8"
OPENVINO_INT8 = "OpenVINO int8"


def has_bfloat16():
    """Without these instructions bfloat16 is emulated, and nobody would choose it for speed."""
    import torch

    return machine.has("avx512_bf16") and torch.ops.mkldnn._is_mkldnn_bf16_supported()


def autocast(function):
    """Return `function` under PyTorch's bfloat16 autocast."""
    import torch

    return torch.autocast("cpu", torch.bfloat16)(lambda *arguments: function(*arguments))


def runtime_session(model):
    """Return a fully optimised ONNX Runtime session, on as many threads as minilow has."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = kernels.info()["threads"]
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_ALL
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])


def session(model):
    """Return such a session of one input and one output as a function."""
    run = runtime_session(model).run
    return lambda x: run(["output"], {"input": x})[0]


def openvino_request(path, shape):
    """Return an ONNX file as a function, compiled by OpenVINO for latency at this one shape."""
    sys.modules["openvino_telemetry"] = None  # or importing OpenVINO may report that to Intel
    import openvino

    core = openvino.Core()
    model = core.read_model(path)
    model.reshape(list(shape))
    settings = {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_NUM_THREADS": kernels.info()["threads"]}
    settings["ENABLE_CPU_PINNING"] = False  # which would pin the caller's thread, and so the other libraries
    request = core.compile_model(model, "CPU", settings).create_infer_request()
    return lambda x: request.infer([x], share_inputs=True, share_outputs=True)[0]


def qdq_file(path):
    """Return where `int8_sessions` leaves the form with quantise-dequantise nodes, which OpenVINO reads."""
    return path.with_suffix(".qdq.onnx")


def int8_sessions(path, x):
    """Return the model with a scale per channel: calibrated on x in both formats, and with dynamic inputs."""
    from onnxruntime import quantization as q

    class Calibration(q.CalibrationDataReader):
        def __init__(self):
            self.batches = iter([{"input": x}])

        def get_next(self):
            return next(self.batches, None)

    prepared, target, sessions = path.with_suffix(".prepared"), path.with_suffix(".int8"), []
    q.quant_pre_process(path, prepared, skip_symbolic_shape=True)
    # Unsigned activations by signed 7-bit weights is what x86 runs fastest, and it cannot saturate.
    options = {"weight_type": q.QuantType.QInt8, "reduce_range": True, "per_channel": True}
    static = partial(q.quantize_static, prepared, activation_type=q.QuantType.QUInt8, **options)
    logging.disable(logging.WARNING)  # advice on which format to choose
    try:
        for form, file in ((q.QuantFormat.QDQ, qdq_file(path)), (q.QuantFormat.QOperator, target)):
            static(file, Calibration(), quant_format=form)
            sessions.append(session(file))
        q.quantize_dynamic(prepared, target, op_types_to_quantize=["MatMul"], **options)
        sessions.append(session(target))
    finally:
        logging.disable(logging.NOTSET)
    return sessions


def _one_node(operation, shape, result, constants):
    """Return a session for one operation on a uint8 input and these constants, which it packs beforehand."""
    from onnx import TensorProto, helper, numpy_helper

    tensors = [numpy_helper.from_array(np.asarray(value), f"c{i}") for i, value in enumerate(constants)]
    graph = helper.make_graph(
        [helper.make_node(operation, ["input", *(tensor.name for tensor in tensors)], ["output"])],
        operation,
        [helper.make_tensor_value_info("input", TensorProto.UINT8, shape)],
        [helper.make_tensor_value_info("output", getattr(TensorProto, result), None)],
        tensors,
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    return session(model.SerializeToString())


def ort_product(a, b):
    """Return a call for int8 a·bᵀ: the faster of exact sums and of static scales per channel."""
    if not machine.has("avx512_vnni") and (b < -64).any():
        b = b // 2  # as `reduce_range` does, since wider weights saturate there
    codes, weights, middle = a.view(np.uint8) ^ 128, b.T.copy(), np.uint8(128)
    expected = a.astype(np.float32) @ weights.astype(np.float32)
    step, ones = abs(expected).max() / np.float32(127), np.ones(len(b), np.float32)
    exact = _one_node("MatMulInteger", a.shape, "INT32", [weights, middle])
    constants = [np.float32(1), middle, weights, ones, np.zeros(len(b), np.int8), step, middle]
    static = _one_node("QLinearMatMul", a.shape, "UINT8", constants)
    check(exact(codes), expected, 1e-6)
    check((static(codes) - np.float32(128)) * step, expected, 0.005)
    return fastest([partial(exact, codes), partial(static, codes)])
