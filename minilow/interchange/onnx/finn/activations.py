"""What stands between a layer's sums, or the model's input, and the integers that the next layer multiplies.

Apart from one max pooling, it must be a monotone function of each value. That function is probed with arrays
of (trials, channels), where the channels are the next layer's: for a dense one, those of every pixel.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from minilow.core.specs import Spec
from minilow.inference.graph.operations.simple import StoredQuantize
from minilow.interchange.onnx.finn import elementwise
from minilow.interchange.onnx.finn.chain import ChainNode
from minilow.interchange.onnx.finn.layers import FinnLayer
from minilow.interchange.onnx.finn.moves import is_move, keeps_channels
from minilow.interchange.onnx.finn.pooling import POOLINGS, Pooling
from minilow.kernels.number_format import NumberFormat
from minilow.kernels.operand import Span
from minilow.utils.lengths import Shape

LIMIT = 2.0**40  # beyond any input or sum, yet far from overflowing in a norm
_BYTE_SPANS = {"uint8": (0, 255), "int8": (-128, 127)}


class Signs(NamedTuple):
    """±1 for each channel of the sums and of the codes, under which the two rise together."""

    sums: np.ndarray
    codes: np.ndarray


class Activation:
    """The `nodes` from the layer `source`, or from the input if that is None, to the layer `reader`.

    Attributes:
        input_span: The range of the model's input, if it starts from that and that is bytes; or else None.
        moves: The nodes that cast and rearrange the model's input, which the host runs.
        before_pooling, after_pooling: The elementwise nodes. With no `pooling`, all are before it.
    """

    def __init__(self, source: FinnLayer | None, nodes: list[ChainNode], reader: FinnLayer) -> None:
        self.source = source
        self.reader = reader
        self.channels = reader.W.shape[1]
        self.input_span = None if source else _byte_span(nodes)
        self.moves: list[ChainNode] = []
        self.pooling: Pooling | None = None
        self.before_pooling: list[ChainNode] = []
        self.after_pooling: list[ChainNode] = []
        for node in nodes:
            if node.op in POOLINGS:
                node.require(not self.pooling, "FINN pools once between two layers. Use one larger window")
                self.pooling = Pooling(node, source)
            elif is_move(node):
                self._add_move(node)
            else:
                self._add_elementwise(node)

    def _add_move(self, node: ChainNode) -> None:
        if self.source or self.pooling:  # inside the hardware
            node.require(
                keeps_channels(node),
                "between two layers, FINN can only flatten an image for a dense layer. Leave it out",
            )
            return
        if self.moves and self.moves[-1].op == node.op == "Reshape":
            self.moves.pop()  # FINN fails on an input that is flattened before a convolution
        self.moves.append(node)
        if not keeps_channels(node):
            # The host moves first and the thresholds come after, so these must treat all values alike.
            for earlier in self.before_pooling:
                earlier.require(
                    elementwise.fits(earlier, (1,) * earlier.y.ndim),
                    f"the {node.op} that follows mixes its channels. Change their order",
                )

    def _add_elementwise(self, node: ChainNode) -> None:
        elementwise.require_monotone(node)
        if self.pooling:
            self.after_pooling.append(node)
        else:
            self.before_pooling.append(node)

    @property
    def shape(self) -> Shape:
        """The shape of the values that are compared, with the channels on axis 1."""
        if self.pooling:
            return (*self.pooling.node.x.shape[:2], *self.pooling.window.size)
        if self.source:
            return self.source.node.y.shape
        return self.reader.node.x.shape

    def signs(self) -> Signs:
        """Say which sums and codes to negate, since FINN's codes can only rise with its sums."""
        extremes = np.repeat(np.array([[-LIMIT], [LIMIT]]), self.channels, axis=1)
        at_least, at_greatest = self.integers(extremes)
        direction = np.sign(at_greatest - at_least)
        if self.pooling:
            of_sums = self._signs_for_pooling(self.pooling.node, extremes)
        elif self.source and self.reader.window:  # negated codes would cost a padded layer a bit
            of_sums = np.where(direction < 0, -1, 1)
        else:
            of_sums = np.ones(self.channels, int)
        return Signs(of_sums, np.where(direction * of_sums < 0, -1, 1))

    def _signs_for_pooling(self, pooling: ChainNode, extremes: np.ndarray) -> np.ndarray:
        """FINN compares first and then keeps the greatest code. That must be the sum that the model keeps."""
        at_least, at_greatest = self._up_to_pooling(extremes)
        keeps_least = at_greatest < at_least
        if "minimum" in pooling.arrays:  # freezing has moved a falling function to before the pooling
            keeps_least ^= self.spread(pooling.arrays["minimum"])
        keeps_least &= at_least != at_greatest
        pooling.require(
            self.source or not keeps_least.any(), "it pools a falling function of the input. Pool first"
        )
        return np.where(keeps_least, -1, 1)

    def integers(self, sums: np.ndarray) -> np.ndarray:
        """Return what the reader multiplies, by the code that the frozen model runs."""
        x = elementwise.apply(self.after_pooling, self._up_to_pooling(sums))
        if quantizer := self.reader.node.settings.get("input"):
            quantize = StoredQuantize(quantizer, 1).prepare(Spec(x.shape, "float32"))
            x = quantize(x) / self.reader.input_scale
        return np.rint(x).astype(np.int64)

    def spread(self, vector: np.ndarray) -> np.ndarray:
        """Repeat each channel's number for the pixels of a flattened image."""
        return vector.repeat(self.channels // len(vector))

    def _up_to_pooling(self, sums: np.ndarray) -> np.ndarray:
        x = sums.astype(np.float32)
        if source := self.source:  # in the kernels' order, so that the roundings are the same
            if "threshold" in source.node.arrays:
                x = elementwise.bits_of(source.node, x)
            x = x * source.input_scale
            if source.scale is not None:
                x = x * self.spread(source.scale)
            if source.bias is not None:
                x = x + self.spread(source.bias)
        return elementwise.apply(self.before_pooling, x)


def byte_format(nodes: list[ChainNode]) -> NumberFormat | None:
    """Return the format of the model's input, if it is bytes that these first nodes only move or pool."""
    span = _byte_span(nodes)
    if span and all(is_move(node) or node.op in POOLINGS for node in nodes):
        return NumberFormat("integers", 8, *span)
    return None


def _byte_span(nodes: list[ChainNode]) -> Span | None:
    return _BYTE_SPANS.get(nodes[0].x.dtype) if nodes else None
