"""The records of arithmetic, activations and quantisers."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from minilow.core import operators
from minilow.core.configuration import using_config
from minilow.functions import activations, arithmetic
from minilow.functions.binarization import BinarizeActivation
from minilow.functions.scaled_linear import mean
from minilow.inference.graph.lengths import Shape, broadcast
from minilow.inference.graph.nodes import DTYPES, FrozenStep, Spec, flag, require
from minilow.inference.records import onnx_products
from minilow.inference.records.base import (
    Record,
    float_dtype,
    in_first_input,
    never,
    quantizer_of,
    same_floats,
)
from minilow.quantizers import slots, stored
from minilow.quantizers.base import Quantize, value_of
from minilow.utils.arguments import choice, integer

_LOGICAL = {"logical_and": "And", "logical_or": "Or", "logical_xor": "Xor"}
_ORDERS = {"equal": "Equal", "not_equal": "Equal", "less": "Less", "less_equal": "LessOrEqual"}
_ORDERS |= {"greater": "Greater", "greater_equal": "GreaterOrEqual"}


def _softplus_onnx(out: Any, step: FrozenStep, x: str) -> str:
    beta = float(step.settings["beta"])
    return out.node("Div", out.node("Softplus", out.node("Mul", x, beta)), beta)


def _silu_onnx(out: Any, step: FrozenStep, x: str) -> str:
    return out.node("Mul", x, out.node("Sigmoid", x))


def _gelu_shape(step: FrozenStep, x: Spec) -> Spec:
    flag(step, "approximate")
    return same_floats(step, x)


def _gelu_onnx(out: Any, step: FrozenStep, x: str) -> str:
    if step.settings["approximate"]:
        cubic = out.node("Add", x, out.node("Mul", out.node("Pow", x, 3.0), 0.044715))
        odd = out.node("Tanh", out.node("Mul", cubic, math.sqrt(2 / math.pi)))
    else:
        odd = out.node("Erf", out.node("Div", x, math.sqrt(2)))
    return out.node("Mul", out.node("Mul", x, 0.5), out.node("Add", odd, 1.0))


def _clip_onnx(out: Any, step: FrozenStep, x: str) -> str:
    bounds = (step.settings[name] for name in ("x_min", "x_max"))
    return out.node("Clip", x, *("" if bound is None else float(bound) for bound in bounds))


def _compare_shape(step: FrozenStep, a: Spec, b: Spec) -> Shape:
    return broadcast(a.shape, b.shape)


def _compare_onnx(out: Any, step: FrozenStep, a: str, b: str) -> str:
    relation, dtypes = step.settings["relation"], [out.input(step, i).dtype for i in range(2)]
    if relation in _LOGICAL:
        return out.node(_LOGICAL[relation], a, b)
    # Runtimes compare operands of one type, and few of the narrow ones.
    common = "int64" if np.result_type(*dtypes).kind in "biu" else np.result_type(*dtypes, "f4").name
    y = out.node(_ORDERS[relation], out.cast(a, common), out.cast(b, common))
    return out.node("Not", y) if relation == "not_equal" else y


def _center_onnx(out: Any, step: FrozenStep, x: str) -> str:
    return out.node("Sub", x, out.cast(out.node("ReduceMean", out.cast(x, "float64"), keepdims=0), "float32"))


def _binarize_shape(step: FrozenStep, x: Spec, scale: Spec, threshold: Spec) -> Spec:
    channels = (x.shape[1], *[1] * (len(x.shape) - 2))
    fits = math.prod(threshold.shape) == 1 or threshold.shape in (channels[:1], channels, (1, *channels))
    require(fits and math.prod(scale.shape) == 1, "there must be one scale, and a threshold for each channel")
    return Spec(x.shape, float_dtype(x, scale, threshold))


def _binarize_onnx(out: Any, step: FrozenStep, x: str, scale: str, threshold: str) -> str:
    spread = [-1, *[1] * (len(out.input(step).shape) - 2)]
    scale = out.node("Reshape", scale, [1])
    limit = out.node("Mul", out.node("Reshape", threshold, spread), scale)
    return out.node("Where", out.node("Greater", x, limit), scale, 0.0)


def _channel_axis(step: FrozenStep) -> int:
    """A quantiser that was called on its own has no axis, and any channels of its own are on axis 1."""
    return 1 if step.settings["axis"] is None else step.settings["axis"]


def _quantize_shape(step: FrozenStep, x: Spec) -> Spec:
    require(step.settings["quantizer"], "the quantiser is missing")
    if step.settings["axis"] is not None:
        integer("axis", step.settings["axis"], -len(x.shape), len(x.shape) - 1)
    quantizer_of(step.settings["quantizer"], x, _channel_axis(step))
    return x


def _quantize_run(step: FrozenStep, x: Spec) -> Callable[..., Any]:
    quantizer, axis = quantizer_of(step.settings["quantizer"]), step.settings["axis"]

    def run(x: np.ndarray) -> np.ndarray:
        with using_config("train", False):
            return np.asarray(value_of(quantizer, x) if axis is None else slots.rounded(quantizer, x, axis))

    return run


def _quantize_onnx(out: Any, step: FrozenStep, x: str) -> str:
    description, axis = step.settings["quantizer"], _channel_axis(step)
    if step.settings["axis"] is None and quantizer_of(description).channels_at == -1:
        axis = -1
    return onnx_products.quantized(out, description, x, step.inputs[0], axis).floats(out).name


def _reads_no_scale(step: FrozenStep, *ignored: Any) -> bool:
    return slots.is_elementwise(quantizer_of(step.settings["quantizer"]))


def _keeps_order(step: FrozenStep, position: int) -> bool:
    grid = stored.grid(quantizer_of(step.settings["quantizer"]))
    return _reads_no_scale(step) and not (grid and grid.levels.wraps)


RECORDS = [
    Record("Add", operators.Add, onnx="Add", monotone=True),
    Record("Subtract", operators.Subtract, onnx="Sub", monotone=True),
    Record("Multiply", operators.Multiply, onnx="Mul", monotone=True),
    Record("Divide", operators.Divide, onnx="Div", monotone=in_first_input),
    Record("Power", operators.Power, onnx="Pow"),
    Record("Negative", operators.Negative, onnx="Neg", monotone=True),
    Record("Absolute", operators.Absolute, onnx="Abs"),
    Record("Maximum", arithmetic.Maximum, onnx="Max", monotone=True),
    Record("Minimum", arithmetic.Minimum, onnx="Min", monotone=True),
    Record("Where", arithmetic.Where, onnx="Where"),
    Record("Compare", operators.Compare, ("relation",), _compare_shape, _compare_onnx),
    Record("Exp", arithmetic.Exp, onnx="Exp"),
    Record("Log", arithmetic.Log, onnx="Log"),
    Record("Sqrt", arithmetic.Sqrt, onnx="Sqrt"),
    Record("Square", arithmetic.Square, onnx=lambda out, step, x: out.node("Mul", x, x)),
    Record("Sin", arithmetic.Sin, onnx="Sin"),
    Record("Cos", arithmetic.Cos, onnx="Cos"),
    Record("Sign", arithmetic.Signum, onnx="Sign", monotone=True),
    Record("Clip", operators.Clip, ("x_min", "x_max"), onnx=_clip_onnx, monotone=True),
    Record("ReLU", activations.ReLU, shape=same_floats, onnx="Relu", monotone=True),
    Record("Sigmoid", activations.Sigmoid, onnx="Sigmoid", monotone=True),
    Record("Tanh", activations.Tanh, onnx="Tanh", monotone=True),
    Record("SiLU", activations.SiLU, shape=same_floats, onnx=_silu_onnx),
    Record("GELU", activations.GELU, ("approximate",), _gelu_shape, _gelu_onnx),
    Record("Softplus", activations.Softplus, ("beta",), onnx=_softplus_onnx),
    Record(
        "ELU", activations.ELU, ("alpha",), onnx="Elu", monotone=lambda step, _: step.settings["alpha"] >= 0
    ),
    Record(
        "LeakyReLU",
        activations.LeakyReLU,
        ("slope",),
        onnx=lambda out, step, x: out.node("LeakyRelu", x, alpha=step.settings["slope"]),
        monotone=lambda step, _: step.settings["slope"] >= 0,
    ),
    Record(
        "Cast",
        operators.Cast,
        ("typ",),
        lambda step, x: Spec(x.shape, choice("typ", step.settings["typ"], DTYPES)),
        lambda out, step, x: out.cast(x, step.settings["typ"]),
        monotone=lambda step, _: step.settings["typ"] != "bool",
    ),
    Record(
        "Center",
        shape=same_floats,
        onnx=_center_onnx,
        separable=never,
        run=lambda step, x: lambda x: np.asarray(x - mean(x)),
    ),
    Record(
        "BinarizeActivation", BinarizeActivation, (), _binarize_shape, _binarize_onnx, monotone=in_first_input
    ),
    Record(
        "Quantize",
        Quantize,
        ("quantizer", "axis"),
        _quantize_shape,
        _quantize_onnx,
        monotone=_keeps_order,
        separable=_reads_no_scale,
        run=_quantize_run,
    ),
]
