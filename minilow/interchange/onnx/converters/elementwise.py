"""Arithmetic, activations and quantisers in ONNX."""

from __future__ import annotations

import math

import numpy as np

from minilow.inference.graph.nodes import FrozenStep
from minilow.interchange.onnx.converters import products
from minilow.interchange.onnx.writer import Converter, OnnxWriter
from minilow.quantizers import stored

_LOGICAL = {"logical_and": "And", "logical_or": "Or", "logical_xor": "Xor"}


_ORDERS = {"equal": "Equal", "not_equal": "Equal", "less": "Less", "less_equal": "LessOrEqual"}


_ORDERS |= {"greater": "Greater", "greater_equal": "GreaterOrEqual"}


def _softplus(out: OnnxWriter, step: FrozenStep, x: str) -> str:
    beta = float(step.settings["beta"])
    return out.node("Div", out.node("Softplus", out.node("Mul", x, beta)), beta)


def _silu(out: OnnxWriter, step: FrozenStep, x: str) -> str:
    return out.node("Mul", x, out.node("Sigmoid", x))


def _gelu(out: OnnxWriter, step: FrozenStep, x: str) -> str:
    if step.settings["approximate"]:
        cubic = out.node("Add", x, out.node("Mul", out.node("Pow", x, 3.0), 0.044715))
        odd = out.node("Tanh", out.node("Mul", cubic, math.sqrt(2 / math.pi)))
    else:
        odd = out.node("Erf", out.node("Div", x, math.sqrt(2)))
    return out.node("Mul", out.node("Mul", x, 0.5), out.node("Add", odd, 1.0))


def _clip(out: OnnxWriter, step: FrozenStep, x: str) -> str:
    bounds = (step.settings[name] for name in ("x_min", "x_max"))
    return out.node("Clip", x, *("" if bound is None else float(bound) for bound in bounds))


def _compare(out: OnnxWriter, step: FrozenStep, a: str, b: str) -> str:
    relation, dtypes = step.settings["relation"], [out.input(step, i).dtype for i in range(2)]
    if relation in _LOGICAL:
        return out.node(_LOGICAL[relation], a, b)
    # Runtimes compare operands of one type, and few of the narrow ones.
    common = "int64" if np.result_type(*dtypes).kind in "biu" else np.result_type(*dtypes, "f4").name
    y = out.node(_ORDERS[relation], out.cast(a, common), out.cast(b, common))
    return out.node("Not", y) if relation == "not_equal" else y


def _center(out: OnnxWriter, step: FrozenStep, x: str) -> str:
    return out.node("Sub", x, out.cast(out.node("ReduceMean", out.cast(x, "float64"), keepdims=0), "float32"))


def _binarize(out: OnnxWriter, step: FrozenStep, x: str, scale: str, threshold: str) -> str:
    spread = [-1, *[1] * (out.input(step).ndim - 2)]
    scale = out.node("Reshape", scale, [1])
    limit = out.node("Mul", out.node("Reshape", threshold, spread), scale)
    return out.node("Where", out.node("Greater", x, limit), scale, 0.0)


def _quantize(out: OnnxWriter, step: FrozenStep, x: str) -> str:
    description, axis = step.settings["quantizer"], step.settings["axis"]
    if axis is None:  # it was called on its own, outside a layer
        axis = -1 if stored.rebuild(description).channels_at == -1 else 1
    return products.quantized(out, description, x, step.inputs[0], axis).floats(out).name


CONVERTERS: dict[str, Converter] = {
    "Add": "Add",
    "Subtract": "Sub",
    "Multiply": "Mul",
    "Divide": "Div",
    "Power": "Pow",
    "Negative": "Neg",
    "Absolute": "Abs",
    "Maximum": "Max",
    "Minimum": "Min",
    "Where": "Where",
    "Exp": "Exp",
    "Log": "Log",
    "Sqrt": "Sqrt",
    "Sin": "Sin",
    "Cos": "Cos",
    "Sign": "Sign",
    "ReLU": "Relu",
    "Sigmoid": "Sigmoid",
    "Tanh": "Tanh",
    "ELU": "Elu",
    "Mish": lambda out, step, x: out.node("Mul", x, out.node("Tanh", out.node("Softplus", x))),
    "Square": lambda out, step, x: out.node("Mul", x, x),
    "LeakyReLU": lambda out, step, x: out.node("LeakyRelu", x, alpha=step.settings["slope"]),
    "Cast": lambda out, step, x: out.cast(x, step.settings["typ"]),
    "Compare": _compare,
    "Clip": _clip,
    "SiLU": _silu,
    "GELU": _gelu,
    "Softplus": _softplus,
    "Center": _center,
    "BinarizeActivation": _binarize,
    "Quantize": _quantize,
}
