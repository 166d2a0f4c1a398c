"""The loops that store values: only where a later loop needs all of one, and then as narrow as it can be.

So a layer's sums go through its norm, a shortcut and its activation, and into the next layer's bits or
bytes, one by one.
"""

from __future__ import annotations

import collections
import dataclasses
import math

import numpy as np

from minilow.core.specs import Spec
from minilow.inference.graph.nodes import Node, makers_of
from minilow.interchange.c import rounding, stages
from minilow.interchange.c.products import Numbers
from minilow.interchange.c.source import CArray, CFile, block, first_pixels, loop, over
from minilow.interchange.c.values import Lines, Size, Stream
from minilow.kernels.number_format import NumberFormat
from minilow.kernels.reference.bits import to_words
from minilow.kernels.reference.epilogues import ADD, AT_LEAST, AT_MOST, MULTIPLY
from minilow.kernels.window import Window

SPANS = {"float32": (0, 0), "uint8": (0, 255), "int8": (-128, 127)}  # of the caller's arrays


class Loops:
    """Takes a graph at batch 1, whose value 0 is the input.

    Attributes:
        requested: The format to which all the readers of a value round it, if they do.
        waiting: The values that have one reader, and are not stored.
        stored: The others, as streams that read an array and treat its channels alike.
    """

    def __init__(
        self,
        nodes: list[Node],
        specs: dict[int, Spec],
        output: int,
        requested: dict[int, NumberFormat],
        source: CFile,
    ) -> None:
        self.specs = specs
        self.output = output
        self.requested = requested
        self.source = source
        self.makers = makers_of(nodes)
        self.readers = collections.Counter(x for node in nodes for x in self._operands(node))
        self.readers[output] += 1
        self.waiting: dict[int, Stream] = {}
        self.stored = {0: Stream.of(self._callers("input", 0, self.size(0), True))}
        self.output_is_channels_last = False

    def _operands(self, node: Node) -> list[int]:
        if node.op in ("Reshape", "BroadcastTo"):
            return node.inputs[:1]  # the other only gives the batch size
        return node.inputs

    def _callers(self, name: str, value: int, size: Size, channels_first: bool) -> CArray:
        dtype = self.specs[value].dtype
        return CArray(name, "floats" if dtype == "float32" else "bytes", *size, SPANS[dtype], channels_first)

    def size(self, value: int) -> Size:
        shape = self.specs[value].shape
        return math.prod(shape[1:2]), math.prod(shape[2:])

    def keep(self, value: int, result: Stream | None) -> None:
        """None says that the value is its input in another shape or dtype."""
        if result:
            self.waiting[value] = result
            if self.readers[value] > 1:
                self.held(value)

    def write_output(self) -> None:
        stream = self.stream(self.output)
        y = self._callers("output", self.output, stream.final_size, not self.output_is_channels_last)
        if y.kind == "floats":
            stream = self.settled(stream)
            self._emit(stream, stream.floats(self.source), y, "v")
            return
        low, high = y.span
        if not stages.give_whole_numbers(stream.stages):
            stream = stream.then([("rtz", 0)])
        self.write_codes(stream.then([(AT_LEAST, low), (AT_MOST, high), (ADD, -low)]), high - low, y)

    def origin(self, value: int) -> int:
        """Return the value of which this one is only another shape or dtype."""
        while value not in self.stored and value not in self.waiting:
            value = self.makers[value].inputs[0]
        return value

    def held(self, value: int) -> Stream:
        """Return a stream that reads a value from an array, which may have another shape."""
        origin = self.origin(value)
        if origin in self.waiting:
            self.stored[origin] = self._narrowest(self.waiting.pop(origin), self.requested.get(origin))
        return self.stored[origin]

    def shaped(self, value: int) -> Stream:
        """Return a stream that reads a value from an array with the value's own channels and pixels."""
        stream = self._resized(self.held(value), self.size(value))
        return stream if stream.source else self._narrowest(stream, None)

    def _resized(self, held: Stream, size: Size) -> Stream:
        x = held.array
        if (x.channels, x.pixels) == size:
            return held
        if x.channels_first:
            return Stream.of(dataclasses.replace(x, channels=size[0], pixels=size[1])).then(held.stages)
        return held.reading(x.read_flat(f"c * {size[1]} + p"), size)

    def stream(self, value: int, exact: bool = False) -> Stream:
        """With `exact`, it has the value's own channels and pixels, and not those from before a reshape."""
        origin = self.origin(value)
        size = self.size(value)
        chain = value
        while chain != origin and self.readers[chain] == 1:
            chain = self.makers[chain].inputs[0]
        is_only_reader = chain == origin and origin in self.waiting
        if is_only_reader and (not exact or self.waiting[origin].final_size == size):
            return self.waiting.pop(origin)
        held = self.held(value)
        return self._resized(held, size) if exact else held

    def _narrowest(self, stream: Stream, format: NumberFormat | None) -> Stream:
        """Store a stream, unless it only reads an array."""
        if format:
            return self.in_format(stream, format)
        if stream.source and not stream.pools and stages.are_uniform(stream.stages):
            return stream
        if stream.is_level and stages.are_monotone(stream.stages) and not self._has_empty_window(stream):
            return self._as_levels(stream)
        return Stream.of(self.in_floats(stream))

    def _as_levels(self, stream: Stream) -> Stream:
        """Store the integers of a stream that `is_level`, and leave its stages for later."""
        assert stream.span is not None
        low, high = stream.span
        x = stream.source
        if x is None:
            x = self.source.buffer("bytes", *stream.size, high - low, stream.passes)
            self._emit(stream, stream.lines, x, f"(sum - {low})".replace("- -", "+ ") if low else "sum")
        after = [*stages.made([(ADD, low - x.span[0])]), *stream.stages]
        for window, at in stream.pools:
            y = self.pooled(x, window, stages.falling(stream.stages[:at]))
            after = [*stages.made([(ADD, x.span[0])]), *after]
            x = y
        return Stream.of(x, after)

    def in_floats(self, stream: Stream) -> CArray:
        """Return an array of a stream's floats."""
        stream = self.settled(stream)
        if stream.source and not (stream.reach or stream.stages):
            return stream.source
        y = self.source.buffer("floats", *stream.size, passes=stream.passes)
        self._emit(stream, stream.floats(self.source), y, "v")
        return y

    def in_format(self, stream: Stream, format: NumberFormat) -> Stream:
        """Return a stream that reads a stream's integers under a uniform format, and gives their values."""
        x, _, base = self.operand(stream, format)
        return Stream.of(x, stages.from_codes(format._replace(low=base + format.zero)))

    def operand(self, stream: Stream, format: NumberFormat) -> Numbers:
        """Return a stream's integers under a uniform format, less the zero point. Bytes that are so stay."""
        stream = stream.then(stages.to_codes(format))
        base = format.low - format.zero
        if stream.source and stream.source.kind == "bytes" and stream.is_level and not stream.pools:
            codes = stream.levels()
            if (np.diff(codes) == 1).all():
                return Numbers(stream.source, 1, base + int(codes[0]) - stream.source.span[0])
        return Numbers(self.write_codes(stream, format.high - format.low), 1, base)

    def as_bits(self, stream: Stream, threshold: np.ndarray, flip: np.ndarray | bool, signed: bool) -> Stream:
        compared = stream.then([(stages.COMPARE, threshold), (stages.FLIP, flip)])
        bits = Stream.of(self.write_codes(compared, 1, kind="words"))
        return bits.then([(MULTIPLY, 2), (ADD, -1)]) if signed else bits

    def _has_empty_window(self, stream: Stream) -> bool:
        return any(window.has_empty_window for window, _ in stream.pools)

    def write_codes(
        self, stream: Stream, top: int, into: CArray | None = None, kind: str = "bytes"
    ) -> CArray:
        """Store a stream whose stages give the codes 0 to `top`.

        If the stages after a max pooling keep or reverse the order, it is done last, on the codes.
        """
        first_pooling = stream.pools[0][1] if stream.pools else 0
        if not stages.are_monotone(stream.stages[first_pooling:]) or self._has_empty_window(stream):
            stream = self.settled(stream)
        y = into if into and not stream.pools else self.source.buffer(kind, *stream.size, top, stream.passes)
        self._emit(stream, self._code_lines(stream, top), y, "code")
        for number, (window, at) in enumerate(stream.pools, 1):
            is_last = number == len(stream.pools)
            y = self.pooled(y, window, stages.falling(stream.stages[at:]), into if is_last else None)
        return y

    def _code_lines(self, stream: Stream, top: int) -> Lines:
        if stream.span and stream.is_level and top > 1:
            return stream.lines + rounding.of_level(self.source, stream.stages, stream.span)
        if stream.reach and stages.are_monotone(stream.stages):
            rounded = rounding.of_sum(self.source, stream.stages, top, stream.reach, stream.offset)
            return stream.lines + rounded
        lines = stream.shortcut(stream.stages) if stream.shortcut and top > 1 else None
        return lines or [*stream.floats(self.source), "const int32_t code = (int32_t)v;"]

    def rounded(self, stream: Stream, format: NumberFormat) -> Stream:
        """Return a stream of a format's integers, which are not stored unless a pooling waits."""
        if stream.pools or (stream.source and stream.is_level):
            return self.in_format(stream, format)
        top = format.high - format.low
        level = self.source.name("level")
        inner = self._code_lines(stream.then(stages.to_codes(format)), top)
        lines = [f"int32_t {level};", *block("", [*inner, f"{level} = code;"]), f"int32_t sum = {level};"]
        after = tuple(stages.from_codes(format))
        return Stream(
            stream.title,
            stream.size,
            lines,
            top,
            after,
            span=(0, top),
            frame=stream.frame,
            passes=stream.passes,
        )

    def _emit(self, stream: Stream, lines: Lines, y: CArray, value: str) -> None:
        body = [*lines, *y.write(value)]
        kind = "bits" if y.kind == "words" else y.kind
        title = f"{stream.title}, to {y.name}: {y.channels} channels of {y.pixels} pixels, as {kind}"
        loops = stream.frame(body) if stream.frame else loop("p", y.pixels, loop("c", y.channels, body))
        self.source.function(title, loops)

    def settled(self, stream: Stream) -> Stream:
        """Do its poolings: on its bytes if it has such, or else in floats."""
        while stream.pools:
            (window, at), *later = stream.pools
            before = dataclasses.replace(stream, stages=stream.stages[:at], pools=((window, at),))
            if before.is_level and stages.are_monotone(before.stages) and not window.has_empty_window:
                pooled = self._as_levels(before)
            else:
                x = self.in_floats(dataclasses.replace(before, pools=()))
                item = x.read("q", "c")
                lines = ["float v = -INFINITY;", *over(window, [f"if ({item} > v) v = {item};"])]
                size = x.channels, window.out_pixels
                pooled = Stream("max pooling", size, lines, passes={x: first_pixels(window)})
            pools = tuple((each, place - at + len(pooled.stages)) for each, place in later)
            stream = dataclasses.replace(pooled, stages=(*pooled.stages, *stream.stages[at:]), pools=pools)
        return stream

    def pooled(self, x: CArray, window: Window, minimum: np.ndarray, into: CArray | None = None) -> CArray:
        """Return each window's greatest code, or its least in the channels of `minimum`."""
        passes = {x: first_pixels(window)}
        y = into or self.source.buffer(x.kind, x.channels, window.out_pixels, x.span[1] - x.span[0], passes)
        if x.kind == "words":  # the AND of some bits is the opposite of their opposites' OR
            flips = self.source.per_channel("minimum", to_words(np.broadcast_to(minimum, x.channels)))
            body = ["uint32_t any = 0;", *over(window, [f"any |= {x.item('q', 'c')} ^ {flips};"])]
            body.append(f"{y.item('p', 'c')} = any ^ {flips};")
            loops = loop("p", y.pixels, loop("c", x.pixel_size, body))
            self.source.function(f"max pooling of bits, to {y.name}", loops)
            return y
        sign = self.source.per_channel("signs", np.where(minimum, -1, 1).astype(np.int8))
        item = f"({x.read('q', 'c')} + {-x.span[0]}) * {sign}"
        lines = ["int32_t best = -255;", *over(window, [f"if ({item} > best) best = {item};"])]
        self._emit(Stream("max pooling", (0, 0), []), lines, y, f"(best * {sign})")
        return y
