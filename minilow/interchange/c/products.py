"""The sums of a dense or convolutional layer, as calls of the library's kernels, or else as plain loops."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from minilow.inference.graph.operations.weights import pack_codes
from minilow.interchange.c.source import (
    TILE,
    CArray,
    CFile,
    affine,
    block,
    first_pixels,
    has_padding,
    loop,
    over,
)
from minilow.interchange.c.values import Lines, Stream
from minilow.kernels.reference.bits import to_words
from minilow.kernels.window import Window
from minilow.utils.arguments import require

_MOST_TERMS = 2**15  # of a sum of bytes, so that no part of it overflows
_MOST_FLOATS = 256  # of a window that is unfolded, as a first layer's is


class Numbers(NamedTuple):
    """An array whose elements stand for the numbers gain·element + base."""

    array: CArray
    gain: int = 1
    base: int = 0


class ProductLayer(NamedTuple):
    """W is floats or integers, (outputs, taps, a group's channels). With no window, x's pixels are taps."""

    x: Numbers
    W: np.ndarray
    window: Window | None
    groups: int
    pad_value: int

    @property
    def pixels(self) -> int:
        return self.window.out_pixels if self.window else 1

    def stream(
        self, lines: Lines, peak: int = 0, base: int = 0, frame: Callable[[Lines], Lines] | None = None
    ) -> Stream:
        """Return the sums of W with numbers of at most `peak`, each of which lacks `base`; or of floats."""
        passes = {self.x.array: first_pixels(self.window)} if self.window else {}
        stream = Stream("", (len(self.W), self.pixels), lines, frame=frame, passes=passes)
        if not peak:
            return stream
        largest = max(int(abs(self.W).sum(axis=(1, 2)).max()), 1)
        require(largest * (peak + abs(base)) < 2**31 - 1, "its sums must be countable in 32 bits")
        offset = base * self.W.sum(axis=(1, 2), dtype=np.int64)
        return dataclasses.replace(stream, reach=largest * peak, offset=offset)


class Fields(NamedTuple):
    """Each row of some integers as gain·values + least, in the fewest of 1, 2, 4 or 8 `bits`."""

    values: np.ndarray
    bits: int
    gain: int
    least: np.ndarray

    @classmethod
    def of(cls, W: np.ndarray) -> Fields:
        rows = W.reshape(len(W), -1)
        gain = 2 if (W % 2).all() else 1
        bits = next(n for n in (1, 2, 4, 8) if np.ptp(rows, axis=1).max() // gain < 2**n)
        least = rows.min(keepdims=True) if np.ptp(rows) // gain < 2**bits else rows.min(axis=1, keepdims=True)
        return cls((rows - least) // gain, bits, gain, least[:, 0].astype(np.int16))

    def in_pairs(self) -> np.ndarray:
        """Return each row's words as the library reads them. The first of a pair is in the high half."""
        per_word = 32 // self.bits
        values = np.pad(self.values, ((0, 0), (0, -self.values.shape[1] % per_word))).astype(np.uint32)
        quad, place = np.divmod(np.arange(per_word, dtype=np.uint32), 4)
        shifts = 16 * (1 - place // 2) + self.bits * (2 * quad + place % 2)
        return np.bitwise_or.reduce(values.reshape(len(values), -1, per_word) << shifts, axis=2)

    def restored(self, source: CFile, of_fields: str, total: str) -> str:
        """Return the line that sets `sum`, from the fields' sum and the inputs' total."""
        rest = f"{source.per_channel('least', self.least)} * {total}"
        return f"int32_t sum = {affine(of_fields, self.gain, 0)} + {rest};".replace("+ -", "- ")


def sums(
    source: CFile, x: Numbers, W: np.ndarray, window: Window | None, groups: int, pad_value: int
) -> Stream:
    """Return a layer's sums. W has its own shape. With no window, the layer reads all of x."""
    require(W.size < 2**31, "its weights must be countable in 32 bits")
    array = x.array
    W = W.reshape(len(W), array.channels // groups, -1).transpose(0, 2, 1)
    covers_all = window and window.ksize == window.size and window.out_pixels == 1 and not has_padding(window)
    layer = ProductLayer(x, W, None if covers_all and groups == 1 else window, groups, pad_value)
    if array.kind == "floats" or W.dtype.kind == "f":
        if layer.window and groups == 1 and W[0].size <= _MOST_FLOATS:
            return _of_floats(source, layer, layer.window)
        return _in_loops(source, layer)
    if array.kind == "words":
        is_binary = groups == 1 and (np.isin(W, (-1, 1)).all() or np.isin(W, (0, 1)).all())
        return _of_bits(source, layer) if is_binary else _in_loops(source, layer)
    # The kernels read unsigned bytes, so the caller's signed ones are flipped.
    flip = 128 if array.span[0] < 0 else 0
    base = x.base - flip
    fill = pad_value - base
    if W[0].size > _MOST_TERMS or (layer.window and not 0 <= fill <= 255):
        return _in_loops(source, layer)
    if layer.window is None:
        return _dense(source, layer, flip, base)
    is_depthwise = groups == len(W) == array.channels > 1 and W.min() >= -128 and W.max() <= 127
    if is_depthwise:
        return _depthwise(source, layer, layer.window, flip, base)
    return _convolution(source, layer, layer.window, flip, base)


def _window(source: CFile, window: Window, x: CArray, depth: int) -> str:
    steps = (1, x.pixels) if x.channels_first else (x.pixel_size, 1)
    pads = window.vertical.pad, window.horizontal.pad
    shape = *window.ksize, *window.stride, *pads, *window.dilate
    return source.structure("Window", [*window.size, depth, *steps, *shape, window.out_size[1]])


def _in_tiles(layer: ProductLayer, n: int, unfold: Lines, multiply: Lines, lines: Lines) -> Lines:
    """Window p of group g is unfolded to column i, n at a time. Each filter c then passes over them."""
    pixels = layer.pixels
    count = len(layer.W) // layer.groups
    pixel = "tile + i"
    is_left = f"i < {n}"
    if pixels % n:  # the last tile repeats a window, and drops those results
        pixel = f"tile + i < {pixels} ? tile + i : tile"
        is_left += f" && p < {pixels}"
    first = f"g * {count}" if layer.groups > 1 else 0
    results = block(f"for (int32_t i = 0, p = tile; {is_left}; i++, p++)", lines)
    body = loop("i", n, [f"const int32_t p = {pixel};", *unfold])
    body += block(f"for (int32_t c = {first}; c < {affine(str(count), 1, first)}; c++)", multiply + results)
    if layer.groups > 1:
        body = loop("g", layer.groups, body)
    return block(f"for (int32_t tile = 0; tile < {pixels}; tile += {n})", body)


def _convolution(source: CFile, layer: ProductLayer, window: Window, flip: int, base: int) -> Stream:
    x = layer.x.array
    outputs, taps, depth = layer.W.shape
    fields = Fields.of(layer.W)
    words = fields.in_pairs()
    pairs = 2 * math.ceil(taps * depth / 4)
    # Where the columns would outweigh the images, two are only a little slower than four.
    n = 2 if 4 * TILE * pairs > x.nbytes + outputs * layer.pixels or layer.pixels <= 2 else TILE
    columns = source.buffer("words", 32, n * pairs).pointer
    image = x.pointer
    if layer.groups > 1:
        image += f" + g * {depth * (x.pixels if x.channels_first else 1)}"
    arguments = f"{_window(source, window, x, depth)}, {image}, {flip}, {layer.pad_value - base}, p"
    if depth % 4 == 0 and not x.channels_first:
        unfold = f"unfold_quads({arguments}, {columns} + i, {n})"
    else:
        unfold = f"unfold_bytes({arguments}, {source.buffer('bytes', 2 * pairs).pointer}, {columns} + i, {n})"
    filter = f"{source.array('weights', words)} + c * {words.shape[1]}"
    if fields.gain == 1:
        least = source.per_channel("least", fields.least)
        line = "int32_t sum = sums[i];"
    else:
        least = "0"
        line = fields.restored(source, "sums[i]", "totals[i]")
    multiply = f"multiply_windows({columns}, {n}, totals, {filter}, {least}, {pairs}, {fields.bits}, sums);"

    def frame(lines: Lines) -> Lines:
        tiles = _in_tiles(layer, n, [f"totals[i] = {unfold};"], [multiply], lines)
        return [f"int32_t totals[{n}], sums[{n}];", *tiles]

    return layer.stream([line], 128, base + 128, frame)


def _of_floats(source: CFile, layer: ProductLayer, window: Window) -> Stream:
    """The terms have the order and the roundings of `_in_loops`."""
    x, gain, base = layer.x
    W = layer.W.swapaxes(1, 2)
    _, depth, taps = W.shape
    columns = source.buffer("floats", TILE, depth * taps)
    place = columns.item(f"(k * {taps} + ty * {window.ksize[1]} + tx)", "i")
    copy = f"{place} = {affine(x.read('q', 'k'), gain, base)};"
    unfold = loop("k", depth, over(window, [copy], [f"{place} = {layer.pad_value};"]))

    def each(line: str) -> Lines:
        return block(f"UNROLL for (int32_t i = 0; i < {TILE}; i++)", [line])

    term = columns.item("k", "i")
    weight = _weight(source, W, f"c * {depth * taps} + k")
    if W.dtype.kind == "f":
        added = each(f"sums[i] = fmaf({term}, {weight}, sums[i]);")
    elif (abs(W) == 1).all():
        added = block(f"if ({weight} > 0)", each(f"sums[i] += {term};"))
        added += block("else", each(f"sums[i] -= {term};"))
    else:
        added = each(f"sums[i] += {term} * {weight};")
    multiply = [f"float sums[{TILE}] = {{0}};", *loop("k", depth * taps, added)]
    frame = functools.partial(_in_tiles, layer, TILE, unfold, multiply)
    return layer.stream(["float v = sums[i];"], frame=frame)


def _dense(source: CFile, layer: ProductLayer, flip: int, base: int) -> Stream:
    """Four rows pass over the input where it lies."""
    x = layer.x.array
    outputs = len(layer.W)
    count = layer.W[0].size
    fields = Fields.of(layer.W.swapaxes(1, 2) if x.channels_first else layer.W)
    words = np.pad(fields.in_pairs(), ((0, -outputs % 4), (0, 0)))
    interleaved = words.reshape(-1, 4, words.shape[1]).swapaxes(1, 2)
    weights = source.array("weights", interleaved.ravel().astype("<u4").view(np.uint8))

    def frame(lines: Lines) -> Lines:
        rows = f"{weights} + tile * {4 * words.shape[1]}"
        body = [
            f"multiply_rows({x.pointer}, {flip}, {rows}, {count}, {fields.bits}, sums);",
            *block(f"for (int32_t c = tile; c < tile + 4 && c < {outputs}; c++)", lines),
        ]
        start = [f"const int32_t p = 0, total = sum_bytes({x.pointer}, {flip}, {count});", "int32_t sums[4];"]
        return start + block(f"for (int32_t tile = 0; tile < {outputs}; tile += 4)", body)

    return layer.stream([fields.restored(source, "sums[c - tile]", "total")], 128, base + 128, frame=frame)


def _depthwise(source: CFile, layer: ProductLayer, window: Window, flip: int, base: int) -> Stream:
    """The lines under a row of windows are copied with their padding, so results may overwrite the input."""
    x = layer.x.array
    down, across = window.vertical, window.horizontal
    height = (down.ksize - 1) * down.dilate + 1
    width = (across.count - 1) * across.stride + (across.ksize - 1) * across.dilate + 1
    copied = source.buffer("bytes", x.channels, height * width).pointer
    weights = source.array("weights", layer.W.astype(np.int8))
    view = _window(source, window, x, x.channels)

    def frame(lines: Lines) -> Lines:
        pixel = f"const int32_t p = line * {across.count} + place;"
        slide = f"slide_lines({view}, {x.pointer}, {flip}, {layer.pad_value - base}, line, {copied});"
        row = loop("place", across.count, [pixel, *loop("c", x.channels, lines)])
        return loop("line", down.count, [slide, *row])

    corner = f"{copied} + place * {across.stride * x.channels} + c"
    line = f"int32_t sum = depthwise_sum({view}, {corner}, {weights} + c * {window.tap_count});"
    unread = np.maximum(np.arange(down.count) * down.stride - down.pad + height, 0)  # lines, for each row
    passes = {x: np.repeat(unread * across.size, across.count)}
    return dataclasses.replace(layer.stream([line], 255, base, frame), passes=passes)


def _of_bits(source: CFile, layer: ProductLayer) -> Stream:
    """With x = gain·a + base and likewise w from b, a sum follows from the ones of a, of b and of both."""
    x, gain, base = layer.x
    W, window = layer.W, layer.window
    words = to_words(W > 0).reshape(len(W), -1)
    count = words.shape[1]
    weights = source.array("weights", words)
    row = source.buffer("words", 32, count).pointer if window else x.pointer
    common = f"common_ones({row}, {weights} + c * {count}, {count})"
    if W.min() < 0:  # w = 2·b − 1
        start = [f"const int32_t total = common_ones({row}, {row}, {count});"]
        lines = [f"int32_t sum = {2 * gain} * {common} - {gain} * total;"]
    else:
        start = []
        lines = [f"int32_t sum = {gain} * {common};"]
    if window:
        taps = source.buffer("words", 32, window.tap_count).pointer
        unfold = f"unfold_words({_window(source, window, x, x.pixel_size)}, {x.pointer}, p, {row}, {taps});"
        if has_padding(window) and layer.pad_value != base:  # a clear bit has stood for `base` there
            unfold = f"const int32_t padded = {unfold}"
            missing = (layer.pad_value - base) * W.sum(axis=2)
            narrowest = np.min_scalar_type(-abs(missing).max() - 1)
            table = source.row("of_padding", missing.astype(narrowest))
            lines += loop("i", "padded", [f"sum += {table}[({taps})[i]];"])
        start.insert(0, unfold)

    def frame(lines: Lines) -> Lines:
        return loop("p", layer.pixels, [*start, *loop("c", len(W), lines)])

    return layer.stream(lines, gain + abs(layer.pad_value - base), base, frame=frame)


def _in_loops(source: CFile, layer: ProductLayer) -> Stream:
    """Floats are added in the frozen model's order, and with its roundings."""
    (x, gain, base), W, window, groups, pad_value = layer
    outputs, taps, depth = W.shape
    tap, q = (f"ty * {window.ksize[1]} + tx", "q") if window else ("t", "t")
    channel = "i" if groups == 1 else f"(c / {outputs // groups} * {depth} + i)"
    weight = _weight(source, W, f"(c * {taps} + {tap}) * {depth} + i")
    is_whole = x.kind != "floats" and W.dtype.kind != "f"

    def added(number: object) -> Lines:
        if is_whole:
            return [f"sum += (int32_t){number} * {weight};"]
        is_fused = W.dtype.kind == "f" and not (groups > 1 and depth == 1)
        return [f"v = fmaf({number}, {weight}, v);" if is_fused else f"v += {number} * {weight};"]

    term = added(affine(x.read(q, channel), gain, base))
    in_padding = added(pad_value) if pad_value else []
    over_taps = over(window, term, in_padding) if window else loop("t", taps, term)
    loops = loop("i", depth, over_taps)
    if not is_whole:
        return layer.stream(["float v = 0;", *loops])
    peak = max(abs(pad_value), *(abs(gain * end + base) for end in x.span))
    return layer.stream(["int32_t sum = 0;", *loops], peak)


def _weight(source: CFile, W: np.ndarray, index: str) -> str:
    if W.dtype.kind == "f":
        return f"{source.array('weights', W.astype(np.float32))}[{index}]"
    fields = Fields.of(W)
    stream = source.array("weights", pack_codes(fields.values, fields.bits))
    field = f"field({stream}, {index}, {fields.bits})"
    return affine(field, fields.gain, source.per_channel("least", fields.least))
