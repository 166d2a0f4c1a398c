"""The kernels of a convolution and its adjoints that read bits."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from minilow import cuda
from minilow.cuda import Array
from minilow.kernels.bits import BitMatrix, Threshold, compare, word_count
from minilow.kernels.conv.geometry import ConvolutionGeometry
from minilow.kernels.conv.tiles import ALL, Tile, Tiles
from minilow.kernels.device import memory
from minilow.kernels.device.dispatch import backend, cpu
from minilow.kernels.layout import dense
from minilow.kernels.matmul import bits as bit_products
from minilow.kernels.matmul import products
from minilow.kernels.matmul.bits import tables_pay, word_columns
from minilow.kernels.operand import Engine, Operand, Plan
from minilow.kernels.window import Window

MIN_PACKED_CHANNELS = 16  # with fewer, the weight gradient would mostly sum the unused bits of each word
MIN_SCATTER_CHANNELS = 8
_FLOAT, _WORD = np.dtype(np.float32), np.dtype(np.uint32)
_ONE = np.ones(1, _FLOAT)


def popcount(
    x: BitMatrix,
    w: BitMatrix,
    conv: ConvolutionGeometry,
    engine: Engine,
    bias: Array = None,
    threshold: Threshold | None = None,
) -> Plan:
    """Count bits. With an integer `threshold`, the result is bits too."""
    unfolded = functools.cache(lambda: _of_unfolded(x, w, conv, engine, bias, threshold))
    return _direct(x, w, conv, bias, unfolded) if threshold is None and is_narrow(w, conv) else unfolded()


def is_narrow(w: BitMatrix, conv: ConvolutionGeometry) -> bool:
    """Return whether `convolve_bits` takes this layer, and is faster. Both give the same result."""
    window, most = conv.window, 128 if cpu().family == "avx512_vpopcnt" else 32
    fits = conv.groups == 1 and w.signed and not cuda.on_gpu(w.words)
    small = max(*window.ksize, *window.stride, *window.dilate) <= 16 and window.out_size[1] > 4
    return fits and small and w.shape[0] * word_count(w.length) <= most


def _direct(
    x: BitMatrix, w: BitMatrix, conv: ConvolutionGeometry, bias: Array, unfolded: Callable[[], Plan]
) -> Plan:
    """Count the windows' bits where they lie. That kernel knows of no NaN, so those go to `unfolded`."""
    window, outputs = conv.window, w.shape[0]
    weights, factor = w._dense().reshape(outputs, window.tap_count, -1), w.merged(1, outputs)._factor()[0]
    lacking = x.signed + conv.pad_value
    if x.scale is not None and conv.pad_value:  # the padding takes no scale
        return unfolded()

    def run(x: BitMatrix) -> Array:
        if not x._taint.size or x._taint.max() != 1:
            return unfolded().run(x)
        y = memory.empty((len(x.words), *window.out_size, outputs), _FLOAT)
        factors = _ONE if x.scale is None else x.scale.reshape(-1), factor, bias
        backend(y).convolve_bits(x._dense(), x.signed, lacking, weights, w.length, window.axes, *factors, y)
        return y

    bias = None if bias is None else dense(bias)
    return Plan("popcount", run)


def _of_unfolded(
    x: BitMatrix,
    w: BitMatrix,
    conv: ConvolutionGeometry,
    engine: Engine,
    bias: Array,
    threshold: Threshold | None,
) -> Plan:
    window, outputs, xp = conv.window, w.shape[0], cuda.get_array_module(w.words)
    matrix, unfold = w.merged(conv.groups, outputs // conv.groups), _unfolder(conv, x)
    # Unfolding pads with 0 bits, which stand for -1 or 0. The padding takes no scale, so under one its share
    # is added afterwards.
    counts_padding = x.scale is None
    missing = x.signed + (conv.pad_value if counts_padding else 0) if window.reads_padding else 0
    lacking = missing * tap_sums(w) if missing else None
    fused = threshold if conv.groups == 1 else None  # a group's bits need not start a word
    tiles, (height, breadth) = Tiles(window, matrix.words.shape[2], w.words), window.out_size
    at_once, single, width = tiles.at_once if conv.groups == 1 else 0, tiles.single, word_count(outputs)

    def multiplier(part: Window) -> Any:
        return bit_products.popcount(x, matrix, engine, bias, fused, border(lacking, part, conv.groups)).run

    whole: Any = multiplier(window) if tiles.whole else None

    # A single tile skips the loops, because at batch 1 their Python would show.
    def to_floats(x: BitMatrix) -> Array:
        count = len(x.words)
        if 0 < count <= at_once:
            return whole(unfold(x, single)).reshape(count, height, breadth, outputs)
        y = memory.empty((count, height, breadth, outputs), _FLOAT, x.words)
        for tile in tiles.of(count):
            (whole or multiplier(tile.window))(unfold(x, tile), conv.grouped(y[tile.windows]))
        return y

    def to_bits(x: BitMatrix) -> BitMatrix:
        rows = len(x.words), height, breadth
        if 0 < rows[0] <= at_once:
            y = whole(unfold(x, single))
            y.words, y._taint = y.words.reshape(rows[0], height, breadth, width), y._taint.reshape(rows)
            return y
        words, taint = xp.empty((*rows, width), _WORD), xp.empty(rows, _FLOAT)
        for tile in tiles.of(rows[0]):
            y = (whole or multiplier(tile.window))(unfold(x, tile), words[tile.windows].reshape(1, -1, width))
            taint[tile.windows] = y._taint.reshape(-1, *tile.window.out_size)
        return BitMatrix(words, outputs, signed, None, taint)

    if threshold is None:
        return (
            Plan("popcount", to_floats) if counts_padding else conv.finished(Plan("popcount", to_floats), w)
        )
    signed, pack = threshold.signed, threshold.packer(4)
    return Plan("popcount", to_bits if fused else lambda x: pack(to_floats(x)))


def tap_sums(w: BitMatrix) -> Array:
    """Return the sum of the unscaled weights over the channels, as int32 (taps, O)."""
    ones = cuda.get_array_module(w.words).bitwise_count(w.words).sum(axis=3, dtype=np.int32)
    return (2 * ones - w.length if w.signed else ones).reshape(len(ones), -1).T


def border(lacking: Array, window: Window, groups: int) -> tuple[Array, Array]:
    """From what each tap lacks in the padding, return what each kind of window does, and each one's kind."""
    if lacking is None:
        return None, None
    patterns, kind, _ = window.borders(lacking)
    offset = patterns.astype(np.int32) @ lacking
    return offset.reshape(len(offset), groups, -1).swapaxes(0, 1).copy(order="C"), kind


def _unfolder(conv: ConvolutionGeometry, like: BitMatrix) -> Any:
    """Return a function from a tile of images to `merged` bits: (groups, B·windows, taps·channels)."""
    groups, taps = conv.groups, conv.window.tap_count
    kernel, depth = backend(like._taint).unfold_bits, like.length // groups
    length, width = taps * depth, taps * word_count(depth)

    def unfold(x: BitMatrix, tile: Tile) -> BitMatrix:
        words, taint, scale, (_, pixels, window) = x.words, x._taint, x.scale, tile
        if pixels is not ALL:
            words, taint = words[pixels], taint[pixels]
        if groups > 1:
            levels = conv.by_group(BitMatrix(words, x.length, True, None, taint).unpack())
            regrouped = compare(levels.reshape(-1, *window.size, depth), None, False, x.signed)[0]
            words, taint = regrouped.words, regrouped._taint
        rows = len(words) // groups * window.out_pixels
        out = memory.empty((groups, rows, width), _WORD, words)
        out_taint = memory.empty((groups, rows), _FLOAT, words)
        kernel(words, taint, window.axes, out, out_taint)
        if scale is not None:
            scale = (
                scale.reshape(1, 1) if scale.size == 1 else scale[pixels[0]].repeat(window.out_pixels)[None]
            )
        return BitMatrix(out, length, x.signed, scale, out_taint)

    return unfold


def scatters(w: BitMatrix, conv: ConvolutionGeometry) -> bool:
    """Return whether `scattered` pays. A strided layer would waste most of each pixel's tables."""
    dense_use = conv.groups == 1 and conv.window.pixels <= 2 * conv.window.out_pixels
    return dense_use and tables_pay(w, w.shape[0] * conv.window.tap_count, w.length)


def scatter_columns(w: BitMatrix) -> Array:
    """Reversed taps make the convolution the same scatter as its input gradient."""
    return w.words.reshape(w.shape[0], -1, w.words.shape[3])[:, ::-1].transpose(2, 1, 0).copy(order="C")


def scattered(
    x: Operand, w: BitMatrix, conv: ConvolutionGeometry, engine: Engine, bias: Array = None
) -> Plan | None:
    """One table of sums for each pixel serves all its taps."""
    if not scatters(w, conv):
        return None
    window, columns, factor = conv.window, scatter_columns(w), _output_factor(w)

    def run(x: Operand) -> Array:
        y = _scatter(x, columns, w.signed, window.transposed, conv)
        if factor is not None:
            y *= factor
        return y

    return conv.finished(Plan("sum table", run), w, bias)


def input_gradient(g: Operand, w: BitMatrix, conv: ConvolutionGeometry, engine: Engine) -> Plan | None:
    window, (outputs, *_, depth) = conv.window, w.shape
    if (
        conv.groups > 1
        or depth < MIN_SCATTER_CHANNELS
        or not tables_pay(w, depth * window.tap_count, outputs)
    ):
        return None
    columns = word_columns(_whole_words(w.merged(1, outputs)).transposed()[0])
    columns = columns.reshape(columns.shape[1], window.tap_count, -1)[:, :, :depth]
    factor = _output_factor(w)

    def run(g: Operand) -> Array:
        return _scatter(g, columns, w.signed, window, conv, factor)

    return Plan("sum table", run)


def _output_factor(w: BitMatrix) -> Array:
    """Return what multiplies each output channel, or None if that is 1 throughout."""
    factor = w.merged(1, w.shape[0])._factor()[0]
    return factor if w.scale is not None or np.isnan(factor).any() else None


def _scatter(
    x: Operand, columns: Array, signed: bool, window: Window, conv: ConvolutionGeometry, factor: Array = None
) -> Array:
    """Add the products of x·factor, which has a row for each window, to the pixels that the taps read."""
    # Tiles only bound the copy of an input that is not yet channels-last floats.
    ready = x.kind == "floats" and x.like.flags.c_contiguous and factor is None
    count, *_, depth = x.shape
    tiles = Tiles(window, 0 if ready else depth, columns)
    out = (memory.empty if tiles.whole else memory.zeros)((count, *window.size, columns.shape[2]), _FLOAT)
    for windows, pixels, part in tiles.of(count):
        rows = conv.images(x, windows)
        rows = dense(rows if factor is None else rows * factor).reshape(len(rows), -1, depth)
        backend(out).scatter_real(rows, columns, signed, part.axes, not tiles.whole, out[pixels])
    return out


def weight_gradient(g: Operand, x: BitMatrix, conv: ConvolutionGeometry, engine: Engine) -> Plan | None:
    """The product of g with the unfolded bits."""
    if x.length // conv.groups < MIN_PACKED_CHANNELS or cuda.on_gpu(x.words):
        return None

    def run(gradient: Operand) -> Array:
        g = gradient.unpack()
        gw = memory.zeros((g.shape[3], *conv.window.ksize, x.length // conv.groups), g.dtype)
        for tile in Tiles(conv.window, unfolded_words(x, conv), g).of(len(g)):
            part = dense(g[tile.windows])
            if x.scale is not None:
                part = part * (x.scale if x.scale.size == 1 else x.scale[tile.pixels[0]])[..., None]
            if x.signed and tile.window.reads_padding:
                gw += conv.border_sums(part, tile.window, engine)  # the padding is read as -1
            sums = products.matmul(conv.grouped(part).swapaxes(1, 2), unfolded_bits(x, tile, conv), engine)
            gw += sums.reshape(*gw.shape[:3], -1)[..., : gw.shape[3]]
        return gw

    return Plan("sum table", run)


def unfolded_words(x: BitMatrix, conv: ConvolutionGeometry) -> int:
    """Return the scratch memory that `unfolded_bits` and their transpose need for a window."""
    return conv.window.tap_count * conv.groups * 2 * word_count(x.length // conv.groups)


def unfolded_bits(x: BitMatrix, tile: Tile, conv: ConvolutionGeometry) -> BitMatrix:
    """Return a tile's windows without their scale, as (groups, windows, taps·32·words)."""
    return _whole_words(_unfolder(conv, x)(BitMatrix(x.words, x.length, x.signed, None, x._taint), tile))


def _whole_words(bits: BitMatrix) -> BitMatrix:
    """Count the unused bits between taps as elements, so that the matrix can be transposed."""
    return BitMatrix(bits.words, 32 * bits.words.shape[-1], bits.signed, bits.scale, bits._taint)
