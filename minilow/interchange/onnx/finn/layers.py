"""A dense or convolutional layer as FINN builds it: a sliding window, and a matrix of integers."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from minilow.inference.graph.layer_weights import LayerWeights, weights_of
from minilow.inference.graph.operations import operation_of
from minilow.interchange.onnx.finn.chain import ChainNode
from minilow.kernels.number_format import NumberFormat
from minilow.kernels.operand import Span
from minilow.kernels.window import Axis, Pair, Window
from minilow.quantizers import stored
from minilow.quantizers.levels import span_of, width_of

_CURE = "such as Q.Sign() or Q.LearnedInteger(8)"


class Coding(NamedTuple):
    """How codes stand for a layer's input: an integer is origin + sign·gap·code, for each channel.

    `span` is that of the codes' type. Only FINN's XNOR layers take (0, 1).
    """

    origin: np.ndarray
    sign: np.ndarray
    gap: int
    span: Span

    @property
    def is_xnor(self) -> bool:
        return self.span == (0, 1)

    def codes(self, integers: np.ndarray) -> np.ndarray:
        return self.sign * (integers - self.origin) // self.gap


class Matrix(NamedTuple):
    """Weights (outputs, channels, height, width) for codes. A layer's sum is offset + factor·FINN's sum.

    `reach` bounds the size of FINN's sums.
    """

    W: np.ndarray
    offset: np.ndarray
    factor: np.ndarray
    reach: int


class Layer:
    """One of PRODUCTS. A dense layer is a convolution of one pixel.

    Attributes:
        W: The weights as (outputs, channels, height, width), with zeros between any groups.
        window: That of a convolution, or None.
        format: That of the input. `given` is that of the model's bytes, if it reads them unchanged.
    """

    def __init__(self, node: ChainNode, given: NumberFormat | None = None) -> None:
        self.node = node
        self.format = _input_format(node, given)
        self.input_scale = node.arrays.get("input_scale", self.format.scales[0])
        self.pad_value = node.settings.get("pad_value", 0)
        node.require(
            node.settings.get("accumulate", "fast") == "fast",
            "FINN's sums are exact integers. Leave `accumulate` out of its precision",
        )
        W, self.scale, self.bias = _integer_weights(node)
        self.window: Window | None = None
        if "groups" in node.settings:
            self.W = _ungrouped(W, node.settings["groups"])
            self.window = node.window(W.shape[2:])
            _check_window(node, self.window)
        else:
            node.require(node.y.ndim == 2, "it must read one vector for each sample. Use a convolution")
            self.W = W[:, :, None, None]
        node.require(
            not (self.is_padded and self.pad_value) or self.input_scale == 1,
            "its input has a scale, which the padding lacks. Use pad_value=0",
        )

    @property
    def is_padded(self) -> bool:
        return self.window is not None and any(pads_of(self.window))

    def crop(self, size: Pair) -> None:
        """Compute only so many rows and columns. Where no padding can go, taps of 0 widen the window."""
        assert self.window is not None
        axes = []
        for axis, count in zip((self.window.vertical, self.window.horizontal), size):
            axis = axis._replace(count=count)
            while beyond(axis) <= -axis.stride:  # another window would fit
                axis = axis._replace(ksize=axis.ksize + 1)
            axes.append(axis)
        added = [(0, axis.ksize - k) for axis, k in zip(axes, self.window.ksize)]
        self.W = np.pad(self.W, [(0, 0), (0, 0), *added])
        self.window = Window(axes[0], axes[1])

    def coding(self, sign: np.ndarray) -> Coding:
        """Return codes that rise with the input where `sign` is 1, and fall where it is −1."""
        low = self.format.low - self.format.zero
        high = self.format.high - self.format.zero
        gap = high - low if self.format.kind == "bits" else 1
        if self.is_padded:  # FINN pads with the code 0
            origin = np.full(len(sign), self.pad_value)
            gap = gap if (self.pad_value - low) % gap == 0 else 1
        else:
            origin = np.where(sign > 0, low, high)
        coding = Coding(origin, sign, gap, (0, 1))
        ends = coding.codes(np.array([[low], [high]]))
        span = min(int(ends.min()), 0), int(ends.max())
        if span == (0, 1) and (abs(self.W) == 1).all():
            return coding
        return coding._replace(span=type_span(span))

    def matrix(self, coding: Coding, sign: np.ndarray) -> Matrix:
        """Return the weights for these codes, under which FINN's sums fall where `sign` is −1."""
        sign = sign.reshape(len(self.W), -1)[:, 0]  # it is the same for all of a channel's pixels
        W = self.W * sign[:, None, None, None] * coding.sign[:, None, None]
        factor = sign * coding.gap
        if np.isin(W, (0, 1)).all() and not coding.is_xnor:  # FINN has no hardware for such weights
            W = 2 * W
            factor = factor / 2
        offset = self.W.sum((2, 3)) @ coding.origin
        reach = int(abs(W).sum((1, 2, 3)).max()) * max(map(abs, coding.span))
        if coding.is_xnor:  # FINN counts the bits that agree, so a weight of −1 adds 1 − code
            offset = offset - factor * (W < 0).sum((1, 2, 3))
        return Matrix(W, offset, factor, reach)


def type_span(span: Span) -> Span:
    """Return the span of the narrowest type that holds this one, among those of two bits or more."""
    return span_of(max(width_of(span), 2), signed=span[0] < 0)


def beyond(axis: Axis) -> int:
    """Return by how many pixels the last window passes the image; less than 0 if it stops short."""
    return axis.ends(0, axis.count)[1] + 1 - axis.size


def pads_of(window: Window) -> list[int]:
    """Return the padding at the top, left, bottom and right."""
    return [*window.pad, max(beyond(window.vertical), 0), max(beyond(window.horizontal), 0)]


def _input_format(node: ChainNode, given: NumberFormat | None) -> NumberFormat:
    if node.x.packed_axis is not None:
        return NumberFormat("bits", 1, -1 if node.x.dtype == "signs" else 0, 1)
    has_plain_bits = node.op in ("BitLinear", "BitConvolution") and "scale" not in node.arrays
    if given and has_plain_bits:  # the frozen model's sums are floats, but whole ones
        return given
    node.require(
        node.settings.get("input"),
        "it multiplies floats, and FINN's hardware only integers. Give the layer an input quantiser of at "
        "most 8 bits, such as Q.Sign(), Q.LearnedInteger(8), or Q.Fixed(8, 7) for pixels within ±1",
    )
    quantizer = stored.rebuild(node.settings["input"])
    format = stored.format_of(quantizer)
    is_sign = format.threshold is not None or format.rounding == "outwards"
    node.require(
        is_sign or (format.is_bytes and not format.wraps),
        f"its input must be bits, or integers of at most 8 bits that saturate under one fixed step; got "
        f"{quantizer!r}. Use an input quantiser {_CURE}",
    )
    return format


def _integer_weights(node: ChainNode) -> LayerWeights:
    node.require(
        all(
            maker.op == "IntegerWeight" and operation_of(maker).scales_by_output for maker in node.makers[1:2]
        ),
        "its weights must be integers of at most 8 bits, with at most one scale for each output. Use a "
        f"weight quantiser {_CURE}",
    )
    return weights_of(node)


def _check_window(node: ChainNode, window: Window) -> None:
    for axis in window.vertical, window.horizontal:
        node.require(
            axis.size > 1 or axis.ksize == axis.stride == axis.count == 1,
            f"FINN moves no window along an axis of one pixel, and its image is {window.size}. Use a ksize "
            "and a stride of 1 there, with no padding",
        )
    if window.ksize == (1, 1) and window.stride != (1, 1) and 1 not in window.size:
        top, left, bottom, right = pads_of(window)
        is_square = top + window.size[0] + bottom == left + window.size[1] + right
        node.require(
            is_square and window.stride[0] == window.stride[1],
            "FINN strides a 1×1 window only evenly, over a square. Use a larger window",
        )


def _ungrouped(W: np.ndarray, groups: int) -> np.ndarray:
    """FINN's default steps have no grouped layer."""
    outputs, depth, *ksize = W.shape
    full = np.zeros((outputs, groups, depth, *ksize), W.dtype)
    full[np.arange(outputs), np.arange(outputs) // (outputs // groups)] = W
    return full.reshape(outputs, groups * depth, *ksize)
