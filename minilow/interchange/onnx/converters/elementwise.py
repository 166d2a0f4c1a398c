"""Arithmetic, activations and quantisers in ONNX."""

from __future__ import annotations

import math

import numpy as np

from minilow.inference.graph.nodes import Node
from minilow.interchange.onnx.converters import products, widening
from minilow.interchange.onnx.writer import Converter, OnnxWriter
from minilow.quantizers import stored

_LOGICAL = {"logical_and": "And", "logical_or": "Or", "logical_xor": "Xor"}
_ORDERS = {
    "equal": "Equal",
    "not_equal": "Equal",
    "less": "Less",
    "less_equal": "LessOrEqual",
    "greater": "Greater",
    "greater_equal": "GreaterOrEqual",
}


def _softplus(out: OnnxWriter, node: Node, x: str) -> str:
    beta = float(node.settings["beta"])
    return out.emit("Div", out.emit("Softplus", out.emit("Mul", x, beta)), beta)


def _silu(out: OnnxWriter, node: Node, x: str) -> str:
    return out.emit("Mul", x, out.emit("Sigmoid", x))


def _gelu(out: OnnxWriter, node: Node, x: str) -> str:
    if node.settings["approximate"]:
        cubic = out.emit("Add", x, out.emit("Mul", out.emit("Pow", x, 3.0), 0.044715))
        odd = out.emit("Tanh", out.emit("Mul", cubic, math.sqrt(2 / math.pi)))
    else:
        odd = out.emit("Erf", out.emit("Div", x, math.sqrt(2)))
    return out.emit("Mul", out.emit("Mul", x, 0.5), out.emit("Add", odd, 1.0))


def _clip(out: OnnxWriter, node: Node, x: str) -> str:
    bounds = (node.settings[name] for name in ("x_min", "x_max"))
    dtype = out.input(node).dtype
    return out.emit("Clip", x, *("" if bound is None else np.array(bound, dtype) for bound in bounds))


def _compare(out: OnnxWriter, node: Node, a: str, b: str) -> str:
    relation, dtypes = node.settings["relation"], [out.input(node, i).dtype for i in range(2)]
    if relation in _LOGICAL:
        return out.emit(_LOGICAL[relation], a, b)
    # Runtimes compare operands of one type, and few of the narrow ones.
    common = np.result_type(*dtypes)
    if common.kind == "f":
        operands = [out.cast(x, np.result_type(common, "f4").name) for x in (a, b)]
    else:
        operands = [widening.ordered(out, x, common.name) for x in (a, b)]
    y = out.emit(_ORDERS[relation], *operands)
    return out.emit("Not", y) if relation == "not_equal" else y


def _center(out: OnnxWriter, node: Node, x: str) -> str:
    return out.emit("Sub", x, out.cast(out.emit("ReduceMean", out.cast(x, "float64"), keepdims=0), "float32"))


def _binarize(out: OnnxWriter, node: Node, x: str, scale: str, threshold: str) -> str:
    spread = [-1, *[1] * (out.input(node).ndim - 2)]
    scale = out.emit("Reshape", scale, [1])
    limit = out.emit("Mul", out.emit("Reshape", threshold, spread), scale)
    return out.emit("Where", out.emit("Greater", x, limit), scale, 0.0)


def _quantize(out: OnnxWriter, node: Node, x: str) -> str:
    description, axis = node.settings["quantizer"], node.settings["axis"]
    if axis is None:  # it was called on its own, outside a layer
        axis = -1 if stored.rebuild(description).channels_at == -1 else 1
    return products.quantized(out, description, x, node.inputs[0], axis).floats(out).name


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
    "Mish": lambda out, node, x: out.emit("Mul", x, out.emit("Tanh", out.emit("Softplus", x))),
    "Square": lambda out, node, x: out.emit("Mul", x, x),
    "LeakyReLU": lambda out, node, x: out.emit("LeakyRelu", x, alpha=node.settings["slope"]),
    "Cast": lambda out, node, x: out.cast(x, node.settings["typ"]),
    "Compare": _compare,
    "Clip": _clip,
    "SiLU": _silu,
    "GELU": _gelu,
    "Softplus": _softplus,
    "Center": _center,
    "BinarizeActivation": _binarize,
    "Quantize": _quantize,
}
