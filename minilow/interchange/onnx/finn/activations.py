"""What stands between a layer's sums, or the model's input, and the integers that the next layer multiplies.

Apart from one max pooling, it must be a monotone function of each value. That function is probed with arrays
of (trials, channels), where the channels are the next layer's: for a dense one, those of every pixel.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from minilow.core.specs import Spec
from minilow.inference.graph.operations.simple import StoredQuantize
from minilow.interchange.onnx.finn.chain import ChainNode
from minilow.interchange.onnx.finn.layers import Layer, beyond
from minilow.kernels.number_format import NumberFormat
from minilow.kernels.operand import Span
from minilow.kernels.window import Window
from minilow.utils.lengths import Shape

LIMIT = 2.0**40  # beyond any input or sum, yet far from overflowing in a norm
_POOLINGS = ("MaxPooling2D", "BitPooling")
_BYTES = {"uint8": (0, 255), "int8": (-128, 127)}


class Signs(NamedTuple):
    """±1 for each channel of the sums and of the codes, under which the two rise together."""

    sums: np.ndarray
    codes: np.ndarray


class Activation:
    """The `nodes` from the layer `source`, or from the input if that is None, to the layer `reader`.

    FINN compares first and pools afterwards, and its codes can only rise with its sums. `signs` therefore
    says which sums and codes must be negated.

    Attributes:
        input_span: That of the model's input, if it starts from that and that is bytes; or else None.
        moves: The nodes that cast and rearrange the model's input, which the host runs.
        pool: The max pooling, or None. `window` is its window.
    """

    def __init__(self, source: Layer | None, nodes: list[ChainNode], reader: Layer) -> None:
        self.source, self.reader = source, reader
        self.channels = reader.W.shape[1]
        self.input_span = None if source else _byte_span(nodes)
        self.moves: list[ChainNode] = []
        self.pool: ChainNode | None = None
        self.before_pool: list[ChainNode] = []
        self.after_pool: list[ChainNode] = []
        for node in nodes:
            self._add(node)
        if self.pool:
            self.window: Window = self.pool.window()
            self._fit_pool(self.pool)

    def _add(self, node: ChainNode) -> None:
        if node.op in _POOLINGS:
            node.require(not self.pool, "FINN pools once between two layers. Use one larger window")
            self.pool = node
        elif _is_move(node) and not (self.source or self.pool):
            if self.moves and self.moves[-1].op == node.op == "Reshape":
                self.moves.pop()  # FINN fails on an input that is flattened before a convolution
            self.moves.append(node)
            for earlier in [] if _keeps_channels(node) else self.before_pool:
                earlier.require(
                    _takes(earlier, (1,) * earlier.y.ndim),
                    f"the {node.op} that follows mixes its channels. Change their order",
                )
        elif _is_move(node):
            node.require(
                _keeps_channels(node), "between two layers, FINN can only flatten an image for a dense layer"
            )
        else:
            _require_monotone(node)
            (self.after_pool if self.pool else self.before_pool).append(node)

    def _fit_pool(self, pool: ChainNode) -> None:
        """Check the window, and have the source leave out the pixels that no window covers."""
        window = self.window
        pool.require(
            window.stride == window.ksize and not window.has_empty_window,
            "FINN's windows must lie side by side. Make the stride equal to ksize, and pad less than that",
        )
        is_square = window.ksize[0] == window.ksize[1] and window.out_size[0] == window.out_size[1]
        pool.require(
            is_square or self.pools_a_row,
            f"FINN's hardware pools squares and single rows, but this has windows of {window.ksize} on an "
            f"image of {window.size}. Make both square, or use a strided convolution",
        )
        rows, columns = (axis.size + min(beyond(axis), 0) for axis in (window.vertical, window.horizontal))
        if (rows, columns) != window.size:
            pool.require(self.source, "its windows leave out some of the input. Crop that beforehand")
            assert self.source is not None
            self.source.crop((rows, columns))
            self.window = Window(
                window.vertical._replace(size=rows), window.horizontal._replace(size=columns)
            )

    @property
    def shape(self) -> Shape:
        """That of the values that are compared, with the channels on axis 1."""
        if self.pool:
            return (*self.pool.x.shape[:2], *self.window.size)
        return self.source.node.y.shape if self.source else self.reader.node.x.shape

    @property
    def pools_a_row(self) -> bool:
        """Whether it pools an image of one row or one column."""
        if self.pool is None:
            return False
        return any(k == n == 1 for k, n in zip(self.window.ksize, self.window.out_size))

    def signs(self) -> Signs:
        ends = np.repeat(np.array([[-LIMIT], [LIMIT]]), self.channels, axis=1)
        low, high = self.integers(ends)
        direction = np.sign(high - low)
        if self.pool:  # the greatest sum must be the one that the pooling picks
            low, high = self._unpooled(ends)
            of_sums = np.where(high < low, -1, 1)
            if "minimum" in self.pool.arrays:
                of_sums = np.where(self.spread(self.pool.arrays["minimum"]), -of_sums, of_sums)
            of_sums = np.where(low == high, 1, of_sums)
            self.pool.require(
                self.source or (of_sums > 0).all(), "it pools a falling function of the input. Pool first"
            )
        elif self.source and self.reader.window:  # negated codes would cost a padded layer a bit
            of_sums = np.where(direction < 0, -1, 1)
        else:
            of_sums = np.ones(self.channels, int)
        return Signs(of_sums, np.where(direction * of_sums < 0, -1, 1))

    def integers(self, sums: np.ndarray) -> np.ndarray:
        """Return what the reader multiplies, by the code that the frozen model runs."""
        x = _through(self.after_pool, self._unpooled(sums))
        if described := self.reader.node.settings.get("input"):
            x = StoredQuantize(described, 1).prepare(Spec(x.shape, "float32"))(x) / self.reader.input_scale
        return np.rint(x).astype(np.int64)

    def spread(self, vector: np.ndarray) -> np.ndarray:
        """Repeat each channel's number for the pixels of a flattened image."""
        return vector.repeat(self.channels // len(vector))

    def _unpooled(self, sums: np.ndarray) -> np.ndarray:
        x = sums.astype(np.float32)
        if source := self.source:
            if "threshold" in source.node.arrays:
                x = _bits(source.node, x)
            x = x * source.input_scale
            x = x if source.scale is None else x * self.spread(source.scale)
            x = x if source.bias is None else x + self.spread(source.bias)
        return _through(self.before_pool, x)


def byte_format(nodes: list[ChainNode]) -> NumberFormat | None:
    """Return the format of the model's input, if it is bytes that these first nodes only move or pool."""
    span = _byte_span(nodes)
    if span and all(_is_move(node) or node.op in _POOLINGS for node in nodes):
        return NumberFormat("integers", 8, *span)
    return None


def _byte_span(nodes: list[ChainNode]) -> Span | None:
    return _BYTES.get(nodes[0].x.dtype) if nodes else None


def _is_move(node: ChainNode) -> bool:
    """Return whether a node leaves every value as it is."""
    if node.op == "Cast":
        return node.y.dtype == "float32"
    return node.op in ("Reshape", "Transpose")


def _keeps_channels(node: ChainNode) -> bool:
    """Return whether a move flattens, or adds or drops the one row that 1-D layers work on."""
    if node.op != "Reshape":
        return node.op == "Cast"
    if node.y.shape in (node.x.shape, (1, node.x.size)):
        return True
    short, long = sorted([node.x.shape, node.y.shape], key=len)
    return len(short) == 3 and long == (*short[:2], 1, short[2])


def _specs(node: ChainNode, shape: Shape) -> list[Spec]:
    """Return the specs of the node's inputs, with this shape for the one that is no constant."""
    return [spec if maker else Spec(shape, "float32") for spec, maker in zip(node.inputs, node.makers)]


def _takes(node: ChainNode, shape: Shape) -> bool:
    """Return whether the node's constants are few enough for an input of this shape."""
    try:
        return node.operation.infer(*_specs(node, shape)).shape == shape
    except ValueError:
        return False


def _require_monotone(node: ChainNode) -> None:
    position = node.makers.index(None)
    node.require(
        node.op not in ("AveragePooling2D", "Mean", "Sum"),
        "FINN's default steps cannot average between layers. Use max pooling or a stride, or move it after "
        "the last layer",
    )
    rises = node.op == "PReLU" and (node.vector(1) >= 0).all()
    node.require(
        node.op == "Pack" or rises or position in node.operation.monotone_inputs,
        "all that precedes a layer must become thresholds, and it cannot. Use a monotone function of each "
        "value, such as batch norm, ReLU, clip or tanh",
    )
    node.require(node.op == "Pack" or node.y.dtype == "float32", "its result must be float32. Cast first")
    column = (1, node.y.shape[1], *[1] * (node.y.ndim - 2))
    node.require(
        _takes(node, column) and node.inputs[position].shape == node.y.shape,
        "it treats the pixels of a channel differently, and FINN cannot. Use one number for each channel",
    )


def _through(nodes: list[ChainNode], x: np.ndarray) -> np.ndarray:
    """Apply elementwise nodes to (trials, channels)."""
    for node in nodes:
        if node.op == "Pack":
            x = _bits(node, x)
            continue
        channels = math.gcd(node.y.shape[1], x.shape[1])  # the node's own, unless it treats all alike
        image = x.reshape(len(x), channels, -1, *[1] * (node.y.ndim - 3)) if node.y.ndim > 2 else x
        inputs = [node.constant(i) if maker else image for i, maker in enumerate(node.makers)]
        with np.errstate(all="ignore"):
            x = node.operation.prepare(*_specs(node, image.shape))(*inputs).reshape(x.shape)
        node.require(not np.isnan(x).any(), "it gives NaN for some inputs. Clip them first")
    return x


def _bits(node: ChainNode, x: np.ndarray) -> np.ndarray:
    """Return the ±1, or 0 and 1, that a node's thresholds make of x."""
    threshold, flip = node.arrays["threshold"], node.arrays["flip"]
    is_set = (x.reshape(len(x), len(flip), -1) >= threshold[:, None]) ^ flip[:, None]
    return np.where(is_set, 1, -1 if node.y.dtype == "signs" else 0).reshape(x.shape).astype(np.float32)
