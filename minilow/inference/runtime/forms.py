"""Which steps have a native form. The others run through their records."""

from __future__ import annotations

import math
from typing import Any

from minilow.core.specs import ENCODED
from minilow.inference.runtime import bits, floats, integers, layers
from minilow.inference.runtime.nodes import StepView
from minilow.inference.runtime.planner import PIXELS, Native
from minilow.kernels.conv.convolution import Convolution
from minilow.kernels.layout import channels_last
from minilow.quantizers.stored import peak_axes


def _convolution(node: StepView, ksize: tuple[int, ...]) -> Convolution | None:
    if "groups" not in node.settings:
        return None
    return Convolution(node.window(ksize), node.settings["groups"], node.settings["pad_value"])


def _bit_product(node: StepView) -> Native | None:
    shape = node.settings["shape"]
    conv = _convolution(node, shape[1:3])
    if node.x.packed_axis is not None:
        return bits.popcount(node, conv)
    if node.x.dtype != "float32" or (conv and conv.pad_value):
        return None
    # Float sums of bytes are exact too, so the integer kernel changes no result.
    exact = node.holds_bytes and "scale" not in node.arrays and 255 * math.prod(shape[1:]) < 2**24
    if exact and not (conv and conv.groups > 1):
        stages = floats.plus(node.arrays.get("bias"))
        return integers.product(node, conv, PIXELS, node.operation.operand, stages)
    return bits.real(node, conv)


def _product(node: StepView) -> Native | None:
    settings, W = node.settings, node.inputs[1]
    conv = _convolution(node, W.shape[2:])
    plain = node.only_x_varies and settings["accumulate"] == "fast" and not (conv and conv.pad_value)
    if not plain or settings["weight"] or any(x.dtype not in ("float32", ENCODED) for x in node.inputs):
        return None
    bias = node.vector(2)
    if W.dtype != ENCODED:
        weights = (lambda: channels_last(node.constant(1))) if conv else lambda: node.constant(1)
        return None if settings["input"] else floats.product(node, conv, weights, bias, own=False)
    stored = node.makers[1].arrays
    if "exponents" in stored or any(
        x.size not in (1, len(x)) for x in (stored.get("scale"), stored.get("zero")) if x is not None
    ):
        return None
    if settings["input"] is None:
        return floats.product(node, conv, lambda: node.constant(1).unpack(), bias, False) if conv else None
    rounding: Any = layers.grid_of(settings["input"])
    if conv and floats.is_depthwise(node, conv):
        return rounding and integers.depthwise(node, conv, rounding, bias)
    quantizer, ndim = node.operation.precision.input, len(node.x.shape)
    varying = peak_axes(quantizer, ndim, 1 if conv else -1)
    if quantizer.bits <= 8 and (varying == [] or (not conv and varying == list(range(ndim - 1)))):
        rounding = integers.Peaks(2 ** (quantizer.bits - 1) - 1, bool(varying))
    return rounding and integers.product(node, conv, rounding, lambda: node.constant(1), floats.plus(bias))


PRODUCTS = {
    "BitLinear": _bit_product,
    "BitConvolution": _bit_product,
    "Linear": _product,
    "Convolution2D": _product,
}
FORMS = layers.FORMS | PRODUCTS


def native_form(node: StepView) -> Native | None:
    """Return how a plan runs a step of FORMS, if it can. It is cheap to ask: no weight is laid out yet."""
    return FORMS[node.step.op](node) if node.suits_a_plan else None
