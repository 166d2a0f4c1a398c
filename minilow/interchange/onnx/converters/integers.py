"""Products of integers under fixed steps, in ONNX's integer operators."""

from __future__ import annotations

import numpy as np

from minilow.core.specs import ENCODED
from minilow.inference.graph.layer_weights import LayerWeights, weights_of
from minilow.inference.graph.nodes import PRODUCTS, Node
from minilow.inference.graph.operations import operation_of
from minilow.inference.graph.views import NodeView
from minilow.interchange.onnx.writer import OnnxWriter
from minilow.quantizers import stored

_MIDDLE = 128  # both operands go as uint8, since AVX2's products of uint8 by int8 saturate


def _weights(node: NodeView) -> LayerWeights | None:
    """Return the layer's integer weights, if they fit a byte and their sums fit int32."""
    if node.inputs[1].dtype != ENCODED or not node.only_x_varies:
        return None
    if not operation_of(node.makers[1]).scales_by_output:
        return None
    weights = weights_of(node)
    W = weights.W
    return weights if -_MIDDLE <= W.min() <= W.max() < _MIDDLE and W[0].size * 255**2 < 2**31 else None


def product(out: OnnxWriter, node: Node, x: str) -> str | None:
    """Return None unless QuantizeLinear can round the input, and the integer operators take the weights."""
    view, settings = NodeView(node, out.specs, out.makers), node.settings
    format = stored.format_of(view.operation.precision.input)
    usual = node.op in PRODUCTS and settings["accumulate"] == "fast" and not settings.get("pad_value")
    rounds = format.is_bytes and format.is_plain and format.gain == 1
    if not (usual and rounds and (weights := _weights(view))):
        return None
    low, high, *_ = format.levels
    shift = _MIDDLE if low < 0 else 0
    step_size, zero = np.float32(format.step), np.uint8(shift + format.zero)
    if format.zero and format.zero_point == "before":  # QuantizeLinear adds its own after the rounding
        places = out.emit("Add", out.emit("Div", x, step_size), float(format.zero))
        codes = out.emit("QuantizeLinear", places, 1.0, np.uint8(shift))
    else:
        codes = out.emit("QuantizeLinear", x, step_size, zero)
    if high - low < 255:
        codes = out.emit("Clip", codes, np.uint8(low + shift), np.uint8(high + shift))
    W = (weights.W + _MIDDLE).astype(np.uint8)
    zeros = zero, np.uint8(_MIDDLE)
    if W.ndim == 4:
        codes, geometry = out.padded(node, codes, zero, True, W.shape[2:])
        sums = out.emit("ConvInteger", codes, W, *zeros, group=settings["groups"], **geometry)
    else:
        sums = out.emit("MatMulInteger", codes, W.T, *zeros)
    return out.affine(out.emit("DequantizeLinear", sums, step_size), node, weights.scale, weights.bias)
