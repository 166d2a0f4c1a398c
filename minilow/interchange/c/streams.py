"""Values and the loops that store them: only where a later loop needs all of one, and then as it is wanted.

So a layer's sums go through its norm and activation, and into the next layer's bits or bytes, one by one.
"""

from __future__ import annotations

import collections
import dataclasses
import math
from collections.abc import Sequence

import numpy as np

from minilow.inference.graph.checking import Sized
from minilow.inference.graph.nodes import Node, makers_of
from minilow.interchange.c import rounding, stages
from minilow.interchange.c.source import CArray, CFile, loop, over
from minilow.interchange.c.stages import LooseStage, Stage
from minilow.kernels.number_format import FLOAT32, NumberFormat
from minilow.kernels.window import Window

Size = tuple[int, int]  # channels and pixels
INPUT_FORMATS = {
    "float32": FLOAT32,
    "uint8": NumberFormat("integers", 8, 0, 255),
    "int8": NumberFormat("integers", 8, -128, 127),
}


@dataclasses.dataclass(frozen=True)
class Stream:
    """A value that is not stored yet.

    Attributes:
        size: That of what `lines` give, for pixel p and channel c: the integer `sum`, or else the float `v`.
        reach: The greatest size of the sum; 0 for floats.
        pools: The max poolings that are yet to come, each with the number of stages before it.
        per_pixel: Lines that run before those of a pixel's channels.
    """

    title: str
    size: Size
    lines: list[str]
    reach: int = 0
    stages: tuple[Stage, ...] = ()
    pools: tuple[tuple[Window, int], ...] = ()
    per_pixel: tuple[str, ...] = ()

    @property
    def final_size(self) -> Size:
        return (self.size[0], self.pools[-1][0].out_pixels) if self.pools else self.size

    def then(self, more: Sequence[LooseStage]) -> Stream:
        return dataclasses.replace(self, stages=(*self.stages, *stages.made(more)))


class Loops:
    """Takes a graph at batch 1, whose value 0 is the input."""

    def __init__(self, sized: Sized, output: int, source: CFile) -> None:
        self.specs, self.output, self.source = sized.specs, output, source
        self.makers = makers_of(sized.nodes)
        self.readers = collections.Counter(x for node in sized.nodes for x in self._operands(node))
        self.readers[output] += 1
        self.waiting: dict[int, Stream] = {}
        self.stored: dict[int, CArray] = {}

    def _operands(self, node: Node) -> list[int]:
        if node.op in ("Reshape", "BroadcastTo"):
            return node.inputs[:1]  # the other only gives the batch size
        return node.inputs

    def size(self, value: int) -> Size:
        shape = self.specs[value].shape
        return math.prod(shape[1:2]), math.prod(shape[2:])

    def keep(self, value: int, result: Stream | CArray | None) -> None:
        """None says that the value is its input in another shape or dtype."""
        if isinstance(result, CArray):
            self.stored[value] = result
        elif result and self.readers[value] > 1:
            self.stored[value] = self.store(result)
        elif result:
            self.waiting[value] = result

    def write_output(self) -> None:
        stream = self.settled(self.stream(self.output))
        self._emit(stream, self.floats(stream), CArray("output", "", *stream.size), "v")

    def origin(self, value: int) -> int:
        """Return the value of which this one is only another shape or dtype."""
        while value not in self.stored and value not in self.waiting and value in self.makers:
            value = self.makers[value].inputs[0]
        return value

    def _load(self, x: CArray, size: Size) -> Stream:
        same = (x.channels, x.pixels) == size
        element = x.read("p", "c") if same else x.read_flat(f"c * {size[1]} + p")
        line = f"int32_t sum = {element};" if x.format.peak else f"float v = {element};"
        return Stream("the input" if not x.kind else x.name, size, [line], x.format.peak)

    def whole(self, value: int) -> CArray:
        """Return the floats of a value, or the input, in a buffer that may have another shape."""
        origin = self.origin(value)
        if origin in self.waiting:
            self.stored[origin] = self.store(self.waiting.pop(origin))
        if origin == 0:
            return CArray("input", "", *self.size(value), INPUT_FORMATS[self.specs[0].dtype])
        return self.stored[origin]

    def stream(self, value: int, exact: bool = False) -> Stream:
        """With `exact`, it has the value's own channels and pixels, and not those from before a reshape."""
        origin, size = self.origin(value), self.size(value)
        chain = value
        while chain != origin and self.readers[chain] == 1:
            chain = self.makers[chain].inputs[0]
        alone = chain == origin
        if alone and origin in self.waiting and not (exact and self.waiting[origin].final_size != size):
            return self.waiting.pop(origin)
        return self._load(self.whole(value), size)

    def floats(self, stream: Stream) -> list[str]:
        converted = ["float v = (float)sum;"] if stream.reach else []
        return [*stream.lines, *converted, *stages.in_c(self.source, stream.stages)]

    def _emit(self, stream: Stream, lines: list[str], y: CArray, value: str) -> CArray:
        body = [*stream.per_pixel, *loop("c", y.channels, [*lines, *y.write(value)])]
        kind = {"words": "bits", "": "floats"}.get(y.kind, y.kind)
        title = f"{stream.title}, to {y.name}: {y.channels} channels of {y.pixels} pixels, as {kind}"
        self.source.function(title, loop("p", y.pixels, body))
        return y

    def settled(self, stream: Stream) -> Stream:
        """Do its poolings in floats."""
        while stream.pools:
            (window, at), *later = stream.pools
            x = self.store(dataclasses.replace(stream, stages=stream.stages[:at], pools=()))
            lines = [
                "float v = -INFINITY;",
                *over(window, [f"if ({x.read('q', 'c')} > v) v = {x.read('q', 'c')};"]),
            ]
            pools = tuple((window, place - at) for window, place in later)
            stream = Stream(
                "max pooling", (x.channels, window.out_pixels), lines, 0, stream.stages[at:], pools
            )
        return stream

    def store(self, stream: Stream, format: NumberFormat = FLOAT32) -> CArray:
        """Bits and integers keep the order, so poolings may wait for them."""
        keeps_order = format is not FLOAT32 and stages.are_monotone(stream.stages)
        if not keeps_order or any(window.has_empty_window for window, _ in stream.pools):
            stream = self.settled(stream)
        y = self.source.buffer(*stream.size, format)
        if format is FLOAT32:
            return self._emit(stream, self.floats(stream), y, "v")
        stream = stream.then(stages.to_codes(format))
        if stream.reach and keeps_order:
            count = 1 if format.kind == "bits" else format.high - format.low
            lines = stream.lines + rounding.exactly(self.source, stream.stages, count, stream.reach)
        else:
            lines = [*self.floats(stream), "const int32_t code = (int32_t)v;"]
        self._emit(stream, lines, y, "code")
        for window, at in stream.pools:
            y = self.pooled(y, window, stages.falling(stream.stages[at:]))
        return y

    def pooled(self, x: CArray, window: Window, minimum: np.ndarray) -> CArray:
        y = self.source.buffer(x.channels, window.out_pixels, x.format)
        better = "code < 0 || n > code"
        if minimum.any():
            better = f"code < 0 || ({self.source.per_channel('minimum', minimum)} ? n < code : n > code)"
        lines = over(window, [f"const int32_t n = {x.read('q', 'c')};", f"if ({better}) code = n;"])
        return self._emit(Stream("max pooling", (0, 0), []), ["int32_t code = -1;", *lines], y, "code")

    def as_bits(self, value: int, threshold: np.ndarray, flip: np.ndarray | bool, signed: bool) -> CArray:
        test = stages.made([(stages.COMPARE, threshold), (stages.FLIP, flip)])
        uniform = all(term.size == 1 for _, term in test) and self.specs[value].ndim == 2
        bits = NumberFormat("bits", 1, -1 if signed else 0, 1)
        return self.store(self.stream(value, exact=not uniform).then(test), bits)

    def as_floats(self, value: int) -> CArray:
        """Return a buffer with the value's own channels and pixels."""
        x, size = self.whole(value), self.size(value)
        return x if (x.channels, x.pixels) == size else self.store(self._load(x, size))
