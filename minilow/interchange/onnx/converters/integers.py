"""Products of integers under fixed steps, in ONNX's integer operators."""

from __future__ import annotations

import numpy as np

from minilow.core.specs import ENCODED
from minilow.inference.graph.layer_weights import LayerWeights, weights_of
from minilow.inference.graph.nodes import PRODUCTS, FrozenStep
from minilow.inference.graph.operations import operation_of
from minilow.inference.graph.views import StepView
from minilow.interchange.onnx.writer import OnnxWriter
from minilow.quantizers import stored

_MIDDLE = 128  # both operands go as uint8, since AVX2's products of uint8 by int8 saturate


def _weights(node: StepView) -> LayerWeights | None:
    """Return the layer's integer weights, if they fit a byte and their sums fit int32."""
    if node.inputs[1].dtype != ENCODED or not node.only_x_varies:
        return None
    if not operation_of(node.makers[1]).scales_by_output:
        return None
    weights = weights_of(node)
    W = weights.W
    return weights if -_MIDDLE <= W.min() <= W.max() < _MIDDLE and W[0].size * 255**2 < 2**31 else None


def product(out: OnnxWriter, step: FrozenStep, x: str) -> str | None:
    """Return None unless QuantizeLinear can round the input, and the integer operators take the weights."""
    node, settings = StepView(step, out.specs, out.makers), step.settings
    format = stored.format_of(node.operation.precision.input)
    usual = step.op in PRODUCTS and settings["accumulate"] == "fast" and not settings.get("pad_value")
    rounds = format.is_bytes and format.is_plain and format.gain == 1
    if not (usual and rounds and (weights := _weights(node))):
        return None
    low, high, *_ = format.levels
    shift = _MIDDLE if low < 0 else 0
    step_size, zero = np.float32(format.step), np.uint8(shift + format.zero)
    codes = out.node("QuantizeLinear", x, step_size, zero)
    if high - low < 255:
        codes = out.node("Clip", codes, np.uint8(low + shift), np.uint8(high + shift))
    W = (weights.W + _MIDDLE).astype(np.uint8)
    zeros = zero, np.uint8(_MIDDLE)
    if W.ndim == 4:
        codes, geometry = out.padded(step, codes, zero, True, W.shape[2:])
        sums = out.node("ConvInteger", codes, W, *zeros, group=settings["groups"], **geometry)
    else:
        sums = out.node("MatMulInteger", codes, W.T, *zeros)
    return out.affine(out.node("DequantizeLinear", sums, step_size), step, weights.scale, weights.bias)
