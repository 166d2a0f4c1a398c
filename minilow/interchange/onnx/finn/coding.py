"""The codes that stand for a layer's input in FINN, and the weights that give the layer's sums from them.

FINN pads with the code 0, and its codes can only rise with the sums before them. So a code is the model's
integer shifted, and perhaps negated or halved. The weights and the next thresholds make up for that.
"""

from typing import NamedTuple

import numpy as np

from minilow.interchange.onnx.finn.layers import FinnLayer
from minilow.kernels.operand import Span
from minilow.quantizers.levels import span_of, width_of

BINARY = (0, 1)  # the span that only FINN's XNOR layers take


class Coding(NamedTuple):
    """For each channel, the model's integer is origin + sign·gap·code. `span` is that of the codes' type."""

    origin: np.ndarray
    sign: np.ndarray
    gap: int
    span: Span

    @property
    def is_xnor(self) -> bool:
        return self.span == BINARY

    def codes(self, integers: np.ndarray) -> np.ndarray:
        return self.sign * (integers - self.origin) // self.gap


class Matrix(NamedTuple):
    """Weights (outputs, channels, height, width) for codes. The model's sum is offset + factor·FINN's sum.

    No sum of FINN's is greater in magnitude than `bound`.
    """

    W: np.ndarray
    offset: np.ndarray
    factor: np.ndarray
    bound: int


def coding_of(layer: FinnLayer, sign: np.ndarray) -> Coding:
    """Return codes that rise with the layer's input where `sign` is 1, and fall where it is −1."""
    low = layer.format.low - layer.format.zero
    high = layer.format.high - layer.format.zero
    gap = high - low if layer.format.kind == "bits" else 1
    if layer.is_padded:
        origin = np.full(len(sign), layer.pad_value)
        if (layer.pad_value - low) % gap:  # the padding lies between the two signs, and needs a third code
            gap = 1
    else:
        origin = np.where(sign > 0, low, high)
    coding = Coding(origin, sign, gap, BINARY)
    extremes = coding.codes(np.array([[low], [high]]))
    span = (min(int(extremes.min()), 0), int(extremes.max()))
    if span == BINARY and (abs(layer.W) == 1).all():
        return coding
    return coding._replace(span=type_span(span))


def matrix_of(layer: FinnLayer, coding: Coding, sign: np.ndarray) -> Matrix:
    """Return the weights for these codes, under which FINN's sums fall where `sign` is −1."""
    sign = sign.reshape(len(layer.W), -1)[:, 0]  # it is the same for all of a channel's pixels
    W = layer.W * sign[:, None, None, None] * coding.sign[:, None, None]
    factor = sign * coding.gap
    if np.isin(W, (0, 1)).all() and not coding.is_xnor:  # FINN has no hardware for such weights
        W = 2 * W
        factor = factor / 2
    offset = layer.W.sum((2, 3)) @ coding.origin
    if coding.is_xnor:  # FINN counts the bits that agree, so a weight of −1 adds 1 − code
        offset = offset - factor * (W < 0).sum((1, 2, 3))
    greatest_code = max(abs(end) for end in coding.span)
    bound = int(abs(W).sum((1, 2, 3)).max()) * greatest_code
    return Matrix(W, offset, factor, bound)


def type_span(span: Span) -> Span:
    """Return the span of the narrowest type that holds this one, among those of two bits or more."""
    return span_of(max(width_of(span), 2), signed=span[0] < 0)


def type_name(span: Span) -> str:
    """Return FINN's name for the type with this span."""
    if span == BINARY:
        return "BINARY"
    prefix = "INT" if span[0] < 0 else "UINT"
    return f"{prefix}{width_of(span)}"
