"""A dense or convolutional layer as FINN builds it: a sliding window, and a matrix of integers."""

from __future__ import annotations

import numpy as np

from minilow.inference.graph.layer_weights import LayerWeights, weights_of
from minilow.inference.graph.operations import operation_of
from minilow.interchange.onnx.finn.chain import ChainNode
from minilow.kernels.number_format import NumberFormat
from minilow.kernels.window import Axis, Pair, Window
from minilow.quantizers import stored

_BIT_PRODUCTS = ("BitLinear", "BitConvolution")
_EXAMPLES = "such as Q.Sign() or Q.LearnedInteger(8)"


class FinnLayer:
    """A dense or convolutional layer. A dense one is held as a convolution of one pixel.

    `input_bytes` is the format of the model's input, if that is bytes and the layer reads them unchanged.

    Attributes:
        W: The weights as (outputs, channels, height, width), with zeros between any groups.
        window: That of a convolution, or None.
        format: The number format of the layer's input.
    """

    def __init__(self, node: ChainNode, input_bytes: NumberFormat | None = None) -> None:
        self.node = node
        self.format = _input_format(node, input_bytes)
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
        if self.is_padded and self.pad_value != 0:
            node.require(
                self.input_scale == 1, "its input has a scale, which the padding lacks. Use pad_value=0"
            )

    @property
    def is_padded(self) -> bool:
        return self.window is not None and any(pads_of(self.window))

    def crop(self, size: Pair) -> None:
        """Compute only so many rows and columns: by padding less, or else by adding taps of 0."""
        assert self.window is not None
        axes = []
        for axis, count in zip((self.window.vertical, self.window.horizontal), size):
            axis = axis._replace(count=count)
            while overhang(axis) <= -axis.stride:  # another window would fit
                axis = axis._replace(ksize=axis.ksize + 1)
            axes.append(axis)
        added = [(0, axis.ksize - k) for axis, k in zip(axes, self.window.ksize)]
        self.W = np.pad(self.W, [(0, 0), (0, 0), *added])
        self.window = Window(axes[0], axes[1])


def overhang(axis: Axis) -> int:
    """Return by how many pixels the last window passes the image; less than 0 if it stops short."""
    return axis.ends(0, axis.count)[1] + 1 - axis.size


def pads_of(window: Window) -> list[int]:
    """Return the padding at the top, left, bottom and right."""
    return [*window.pad, max(overhang(window.vertical), 0), max(overhang(window.horizontal), 0)]


def _input_format(node: ChainNode, input_bytes: NumberFormat | None) -> NumberFormat:
    if node.x.packed_axis is not None:
        low = -1 if node.x.dtype == "signs" else 0
        return NumberFormat("bits", 1, low, 1)
    has_plain_bits = node.op in _BIT_PRODUCTS and "scale" not in node.arrays
    if input_bytes and has_plain_bits:  # the frozen model's sums are floats, but whole ones
        return input_bytes
    node.require(
        node.settings.get("input"),
        "it multiplies floats, and FINN's hardware only integers. Give the layer an input quantiser of at "
        "most 8 bits, such as Q.Sign(), Q.LearnedInteger(8), Q.Fixed(8, 7) for pixels within ±1, or "
        "Q.Fixed(8, 0, signed=False) for those from 0 to 255",
    )
    quantizer = stored.rebuild(node.settings["input"])
    format = stored.format_of(quantizer)
    is_sign = format.threshold is not None or format.rounding == "outwards"
    node.require(
        is_sign or (format.is_bytes and not format.wraps),
        f"its input must be bits, or integers of at most 8 bits that saturate under one fixed step; got "
        f"{quantizer!r}. Use an input quantiser {_EXAMPLES}",
    )
    return format


def _integer_weights(node: ChainNode) -> LayerWeights:
    if node.op not in _BIT_PRODUCTS:  # which hold their weights themselves
        weight = node.makers[1]
        node.require(
            weight.op == "IntegerWeight" and operation_of(weight).scales_by_output,
            "its weights must be integers of at most 8 bits, with at most one scale for each output. Use a "
            f"weight quantiser {_EXAMPLES}",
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
    """Fill in zeros between the groups, since FINN's default steps have no grouped layer."""
    outputs, depth, *ksize = W.shape
    full = np.zeros((outputs, groups, depth, *ksize), W.dtype)
    group_of_output = np.arange(outputs) // (outputs // groups)
    full[np.arange(outputs), group_of_output] = W
    return full.reshape(outputs, groups * depth, *ksize)
