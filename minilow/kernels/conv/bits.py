"""The kernels of a convolution and its adjoints that read bits."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from minilow import cuda
from minilow.cuda import Array
from minilow.kernels import nan_flags
from minilow.kernels.bits import BitMatrix, transposed_words, word_count
from minilow.kernels.conv.geometry import ConvolutionGeometry
from minilow.kernels.conv.tiles import ALL, Tile, Tiles
from minilow.kernels.device import memory
from minilow.kernels.device.dispatch import backend
from minilow.kernels.layout import dense, vector
from minilow.kernels.matmul import bits as bit_products
from minilow.kernels.matmul import products
from minilow.kernels.matmul.bits import tables_pay
from minilow.kernels.operand import Engine, Operand, OperandType, Plan
from minilow.kernels.window import Window

MIN_PACKED_CHANNELS = 16  # with fewer, the weight gradient would mostly sum the unused bits of each word
MIN_SCATTER_CHANNELS = 8
FEW_PRODUCTS = 25_000_000  # so many take `convolve_bits` less time than `unfolded` needs to get ready
_FLOAT, _WORD = np.dtype(np.float32), np.dtype(np.uint32)
_ONE = np.ones(1, _FLOAT)


def is_narrow(x: OperandType, w: OperandType, conv: ConvolutionGeometry, engine: Engine) -> bool:
    """Return whether `convolve_bits` takes this layer, and is faster. Both give the same result."""
    window, most = conv.window, 128 if w.family in ("avx512_amx", "avx512_vpopcnt") else 32
    scales_padding = x.scale is not None and conv.pad_value
    fits = conv.groups == 1 and w.span == (-1, 1) and not w.on_gpu and not scales_padding
    small = max(*window.ksize, *window.stride, *window.dilate) <= 16 and window.out_size[1] > 4
    windows = x.shape[0] * window.out_pixels + 128  # laying out the weights costs about so many more
    few = windows * math.prod(w.shape) <= FEW_PRODUCTS
    return fits and small and (few or w.shape[0] * word_count(w.shape[3]) <= most)


def direct(x: BitMatrix, w: BitMatrix, conv: ConvolutionGeometry, engine: Engine, bias: Array = None) -> Plan:
    """Count the windows' bits where they lie. That kernel knows of no NaN."""
    window, outputs = conv.window, len(w.words)
    weights, of_filters = w._dense().reshape(outputs, window.tap_count, -1), _filter_factors(w)
    lacking, bias = x.signed + conv.pad_value, None if bias is None else dense(bias)

    def run(x: BitMatrix) -> Array:
        if not nan_flags.none_set(x.nan_flags):
            return unfolded(x, w, conv, engine, bias).run(x)
        y = memory.empty((len(x.words), *window.out_size, outputs), _FLOAT)
        factors = _ONE if x.scale is None else x.scale.reshape(-1), of_filters, bias
        backend(y).convolve_bits(x._dense(), x.signed, lacking, weights, w.length, window.axes, *factors, y)
        return y

    return Plan("popcount", run)


def _filter_factors(w: BitMatrix) -> Array:
    """Return what multiplies each output channel: its scale, or NaN."""
    if not nan_flags.none_set(w.nan_flags):
        return w.merged(1, len(w.words)).factor()[0]
    return vector(1 if w.scale is None else w.scale.reshape(-1), len(w.words), w.nan_flags)


def unfolded(
    x: BitMatrix, w: BitMatrix, conv: ConvolutionGeometry, engine: Engine, bias: Array = None
) -> Plan:
    """Unfold the windows' bits, a tile at a time, and count them."""
    window, outputs = conv.window, len(w.words)
    matrix = w.merged(conv.groups, outputs // conv.groups)
    # Unfolding pads with 0 bits, which stand for -1 or 0. The padding takes no scale, so under one its share
    # is added afterwards.
    counts_padding = x.scale is None
    missing = x.signed + (conv.pad_value if counts_padding else 0)
    lacking = missing * tap_sums(w) if missing and window.reads_padding else None
    tiles = Tiles(window, matrix.words.shape[2], w.words)

    def multiplier(part: Window) -> Callable[..., Array]:
        return bit_products.popcount(x, matrix, engine, bias, border(lacking, part, conv.groups)).run

    of_whole_images = multiplier(window) if tiles.whole else None

    def run(x: BitMatrix) -> Array:
        y = memory.empty((len(x.words), *window.out_size, outputs), _FLOAT, x.words)
        for tile in tiles.of(len(y)):
            multiply = of_whole_images or multiplier(tile.window)
            multiply(_windows(x, tile, conv), conv.grouped(y[tile.windows]))
        return y

    plan = Plan("popcount", run)
    return plan if counts_padding else conv.finished(plan, w)


def tap_sums(w: BitMatrix) -> Array:
    """Return the sum of the unscaled weights over the channels, as int32 (taps, O)."""
    counts = cuda.get_array_module(w.words).bitwise_count(w.words)
    # With the few words of a tap on the first axis, the sum runs over long rows.
    ones = counts.transpose(3, 1, 2, 0).astype(np.int32, order="C").sum(axis=0, dtype=np.int32)
    return (2 * ones - w.length if w.signed else ones).reshape(-1, len(counts))


def border(lacking: Array, window: Window, groups: int) -> tuple[Array, Array]:
    """From what each tap lacks in the padding, return what each kind of window does, and each one's kind."""
    if lacking is None:
        return None, None
    patterns, kind = window.borders(lacking)
    offset = patterns.astype(np.int32) @ lacking
    return offset.reshape(len(offset), groups, -1).swapaxes(0, 1).copy(order="C"), kind


def _regrouped(words: Array, flags: Array, groups: int, depth: int) -> tuple[Array, Array]:
    """Repack images so that each group's channels are images of their own, one group after the other."""
    kernels, xp, pixels = backend(words), cuda.get_array_module(words), flags.size
    signs = memory.empty((pixels, groups * depth), _FLOAT, words)
    kernels.unpack(xp.ascontiguousarray(words).reshape(pixels, words.shape[3]), True, flags.ravel(), signs)
    shape, width = (groups * len(flags), *flags.shape[1:]), word_count(depth)
    words, flags = xp.empty((groups, pixels, width), _WORD), xp.empty((groups, pixels), _FLOAT)
    kernels.pack(signs.reshape(pixels, groups, depth).swapaxes(0, 1), None, False, words, flags, None)
    return words.reshape(*shape, width), flags.reshape(shape)


def im2col_bits(x: BitMatrix, tile: Tile, conv: ConvolutionGeometry) -> tuple[Array, Array]:
    """Return the words (groups, B·windows, taps·words) of a tile's windows, and their NaN flags."""
    words, flags, window = x.words, x.nan_flags, tile.window
    groups, depth = conv.groups, x.length // conv.groups
    if tile.pixels is not ALL:
        words, flags = words[tile.pixels], flags[tile.pixels]
    if groups > 1:
        words, flags = _regrouped(words, flags, groups, depth)
    rows = len(words) // groups * window.out_pixels
    out = memory.empty((groups, rows, window.tap_count * words.shape[3]), _WORD, words)
    out_flags = memory.empty((groups, rows), _FLOAT, words)
    backend(words).im2col_bits(words, flags, window.axes, out, out_flags)
    return out, out_flags


def _windows(x: BitMatrix, tile: Tile, conv: ConvolutionGeometry) -> BitMatrix:
    """Return those words as `merged` bits, under the scales of their images."""
    words, flags = im2col_bits(x, tile, conv)
    scale = x.scale
    if scale is not None and scale.size == 1:
        scale = scale.reshape(1, 1)
    elif scale is not None:
        scale = scale[tile.pixels[0]].repeat(tile.window.out_pixels)[None]
    return BitMatrix(words, tile.window.tap_count * x.length // conv.groups, x.signed, scale, flags)


def scattering_suits(x: OperandType, w: OperandType, conv: ConvolutionGeometry, engine: Engine) -> bool:
    """Return whether `scattered` pays. A strided layer would waste most of each pixel's tables."""
    dense_use = conv.groups == 1 and conv.window.pixels <= 2 * conv.window.out_pixels
    return dense_use and tables_pay(w, w.shape[0] * conv.window.tap_count, w.shape[3])


def scatter_columns(w: BitMatrix) -> Array:
    """Reversed taps make the convolution the same scatter as its input gradient."""
    return w.words.reshape(w.shape[0], -1, w.words.shape[3])[:, ::-1].transpose(2, 1, 0).copy(order="C")


def scattered(
    x: Operand, w: BitMatrix, conv: ConvolutionGeometry, engine: Engine, bias: Array = None
) -> Plan:
    """One table of sums for each pixel serves all its taps."""
    window, columns, factor = conv.window, scatter_columns(w), _output_factor(w)

    def run(x: Operand) -> Array:
        y = _scatter(x, columns, w.signed, window.transposed, conv)
        if factor is not None:
            y *= factor
        return y

    return conv.finished(Plan("sum table", run), w, bias)


def input_gradient_suits(g: OperandType, w: OperandType, conv: ConvolutionGeometry, engine: Engine) -> bool:
    outputs, _, _, depth = w.shape
    fits = conv.groups == 1 and depth >= MIN_SCATTER_CHANNELS
    return fits and tables_pay(w, depth * conv.window.tap_count, outputs)


def input_gradient(g: Operand, w: BitMatrix, conv: ConvolutionGeometry, engine: Engine) -> Plan:
    window, (outputs, *_, depth) = conv.window, w.shape
    columns = transposed_words(w._dense().reshape(1, outputs, -1))
    columns = columns.reshape(columns.shape[1], window.tap_count, -1)[:, :, :depth]
    factor = _output_factor(w)

    def run(g: Operand) -> Array:
        return _scatter(g, columns, w.signed, window, conv, factor)

    return Plan("sum table", run)


def _output_factor(w: BitMatrix) -> Array:
    """Return what multiplies each output channel, or None if that is 1 throughout."""
    return None if w.scale is None and nan_flags.none_set(w.nan_flags) else _filter_factors(w)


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


def weight_gradient_suits(g: OperandType, x: OperandType, conv: ConvolutionGeometry, engine: Engine) -> bool:
    return x.shape[3] // conv.groups >= MIN_PACKED_CHANNELS and not x.on_gpu


def weight_gradient(g: Operand, x: BitMatrix, conv: ConvolutionGeometry, engine: Engine) -> Plan:
    """The product of g with the unfolded bits."""

    def run(gradient: Operand) -> Array:
        g = gradient.unpack()
        gw = memory.zeros((g.shape[3], *conv.window.ksize, x.length // conv.groups), g.dtype)
        for tile in Tiles(conv.window, unfolded_words(x, conv), g).of(len(g)):
            part = dense(g[tile.windows])
            if x.scale is not None:
                part = part * (x.scale if x.scale.size == 1 else x.scale[tile.pixels[0]])[..., None]
            if x.signed and tile.window.reads_padding:
                gw += conv.border_sums(part, tile.window, engine)  # the padding is read as -1
            words, flags = im2col_bits(x, tile, conv)
            # The unused bits between taps count as elements, so that the matrix can be transposed.
            windows = BitMatrix(words, 32 * words.shape[2], x.signed, None, flags)
            sums = products.matmul(conv.grouped(part).swapaxes(1, 2), windows, engine)
            gw += sums.reshape(*gw.shape[:3], -1)[..., : gw.shape[3]]
        return gw

    return Plan("sum table", run)


def unfolded_words(x: BitMatrix, conv: ConvolutionGeometry) -> int:
    """Return the scratch memory that `im2col_bits` and their transpose need for a window."""
    return conv.window.tap_count * conv.groups * 2 * word_count(x.length // conv.groups)
