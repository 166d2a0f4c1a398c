"""TFLite's elementwise operators and reductions as ONNX nodes. They take images in either layout."""

from __future__ import annotations

import functools
from collections.abc import Callable

import numpy as np

from minilow.interchange.tflite.flatbuffer import Operator
from minilow.interchange.tflite.translator import Translator, axes_in
from minilow.utils.arguments import require

_WITH_ACTIVATION = {"ADD": "Add", "SUB": "Sub", "MUL": "Mul", "DIV": "Div"}
_REDUCTIONS = {"MEAN": "ReduceMean", "SUM": "ReduceSum", "REDUCE_MAX": "ReduceMax", "REDUCE_MIN": "ReduceMin"}


def _squared(out: Translator, x: str) -> str:
    return out.emit("Mul", x, x)


def _cast(out: Translator, op: Operator, x: str) -> str:
    require(op.inputs[0].scale is None and op.outputs[0].scale is None, "it must not cast quantised integers")
    return out.emit("CastLike", x, np.zeros((), op.outputs[0].dtype))


# ONNX's operator, or a function of the translator, the TFLite operator and the names of its inputs.
_ELEMENTWISE: dict[str, str | Callable[..., str]] = {
    **_WITH_ACTIVATION,
    **{kind: kind.title() for kind in ("ABS", "NEG", "EXP", "LOG", "SQRT", "POW", "SIN", "COS", "FLOOR")},
    **{kind: kind.title() for kind in ("CEIL", "ROUND", "RELU", "ELU", "TANH", "EQUAL", "LESS", "GREATER")},
    "QUANTIZE": "Identity",
    "DEQUANTIZE": "Identity",
    "ADD_N": "Sum",
    "MAXIMUM": "Max",
    "MINIMUM": "Min",
    "LOGISTIC": "Sigmoid",
    "HARD_SWISH": "HardSwish",
    "PRELU": "PRelu",
    "SELECT_V2": "Where",
    "CAST": _cast,
    "RELU6": lambda out, op, x: out.emit("Clip", x, 0.0, 6.0),
    "RELU_0_TO_1": lambda out, op, x: out.emit("Clip", x, 0.0, 1.0),
    "RELU_N1_TO_1": lambda out, op, x: out.emit("Clip", x, -1.0, 1.0),
    "LEAKY_RELU": lambda out, op, x: out.emit("LeakyRelu", x, alpha=op.option("Alpha")),
    "GELU": lambda out, op, x: out.emit(
        "Gelu", x, approximate="tanh" if op.option("Approximate") else "none"
    ),
    "RSQRT": lambda out, op, x: out.emit("Reciprocal", out.emit("Sqrt", x)),
    "SQUARE": lambda out, op, x: _squared(out, x),
    "SQUARED_DIFFERENCE": lambda out, op, a, b: _squared(out, out.emit("Sub", a, b)),
}


def _elementwise(out: Translator, op: Operator) -> None:
    first, form = out.has_channels_first(*op.inputs), _ELEMENTWISE[op.kind]
    operands = [out.value(x, first) for x in op.inputs]
    y = form(out, op, *operands) if callable(form) else out.emit(form, *operands)
    if op.kind in _WITH_ACTIVATION:
        out.give_activated(op, y, first)
    else:
        out.give(op.outputs[0], y, first)


def _softmax(operator: str, out: Translator, op: Operator) -> None:
    first = out.has_channels_first(*op.inputs)
    x = out.value(op.inputs[0], first)
    if operator == "Softmax" and op.option("Beta") != 1:
        x = out.emit("Mul", x, float(op.option("Beta")))
    out.give(op.outputs[0], out.emit(operator, x, axis=1 if first else -1), first)


def _l2_normalization(out: Translator, op: Operator) -> None:
    first = out.has_channels_first(*op.inputs)
    x = out.value(op.inputs[0], first)
    norm = out.emit("Clip", out.emit("ReduceL2", x, [1 if first else -1]), 1e-6)
    out.give_activated(op, out.emit("Div", x, norm), first)


def _reduction(out: Translator, op: Operator) -> None:
    x, keeps = op.inputs[0], bool(op.option("KeepDims"))
    axes = sorted({axis % len(x.shape) for axis in np.ravel(out.numbers(op.inputs[1])).tolist()})
    first = out.has_channels_first(x) and (
        keeps or axes in ([1, 2], [3])
    )  # or the rest would be out of order
    inputs = out.value(x, first), np.array(axes_in(axes, first), np.int64)
    y = out.emit(_REDUCTIONS[op.kind], *inputs, keepdims=keeps, noop_with_empty_axes=1)
    out.give(op.outputs[0], y, first and keeps)


def _position(operator: str, out: Translator, op: Operator) -> None:
    x, axis = op.inputs
    y = out.emit(operator, out.value(x), axis=out.numbers(axis).item(), keepdims=0)
    out.give(op.outputs[0], out.emit("CastLike", y, np.zeros((), op.outputs[0].dtype)))


OPERATORS: dict[str, Callable[[Translator, Operator], None]] = {
    **dict.fromkeys(_ELEMENTWISE, _elementwise),
    **dict.fromkeys(_REDUCTIONS, _reduction),
    "SOFTMAX": functools.partial(_softmax, "Softmax"),
    "LOG_SOFTMAX": functools.partial(_softmax, "LogSoftmax"),
    "L2_NORMALIZATION": _l2_normalization,
    "ARG_MAX": functools.partial(_position, "ArgMax"),
    "ARG_MIN": functools.partial(_position, "ArgMin"),
}
