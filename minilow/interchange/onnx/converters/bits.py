"""Operations on packed bits in ONNX, where bits are floats: ±1, or 0 and 1."""

from __future__ import annotations

import numpy as np

from minilow.inference.graph.nodes import Node
from minilow.inference.graph.operations import operation_of
from minilow.interchange.onnx.converters.layers import max_pooling
from minilow.interchange.onnx.writer import Converter, OnnxWriter


def _pack(out: OnnxWriter, node: Node, x: str) -> str:
    (value,) = node.outputs
    axis = out.specs[value].packed_axis or -1
    threshold = out.along(node.arrays["threshold"], value, axis)
    flip = out.along(node.arrays["flip"], value, axis)
    low = np.float32(-1 if out.specs[value].dtype == "signs" else 0)
    above = out.emit("GreaterOrEqual", x, threshold.astype(np.float32))
    return out.emit("Where", above, np.where(flip, low, 1), np.where(flip, 1, low))


def _product(out: OnnxWriter, node: Node, x: str) -> str:
    layer = operation_of(node)
    W, input_scale = layer.integers(), layer.input_scale
    whole = out.input(node).packed_axis is not None
    if input_scale is not None and node.settings.get("pad_value"):  # the padding takes no scale
        x = out.emit("Mul", x, input_scale)
        input_scale, whole = None, False
    if node.op == "BitConvolution":
        y = out.convolved(node, W.shape[2:], x, out.cast(W, "float32"))
    else:
        x = out.emit("Flatten", x) if len(layer.shape) == 4 else x
        y = out.emit("MatMul", x, out.cast(W.T, "float32"))
    if whole:
        # Rounding changes no integer, but stops a runtime from moving a scale or a norm into the weights,
        # after which a sum of 0 would come out with either sign.
        y = out.emit("Round", y)
    y = out.affine(out.affine(y, node, input_scale, None), node, layer.scale, layer.bias)
    return y if layer.threshold is None else _pack(out, node, y)


def _pooling(out: OnnxWriter, node: Node, x: str) -> str:
    direction = np.where(node.arrays["minimum"], -1, 1).astype(np.float32)[:, None, None]
    return out.emit("Mul", max_pooling(out, node, out.emit("Mul", x, direction)), direction)


CONVERTERS: dict[str, Converter] = {
    "Pack": _pack,
    "BitLinear": _product,
    "BitConvolution": _product,
    "BitPooling": _pooling,
}
