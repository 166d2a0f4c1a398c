"""A convolution and its adjoints on integers, or integers and bits. The kernel unfolds the windows itself."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from minilow import cuda
from minilow.cuda import Array
from minilow.kernels import nan_flags
from minilow.kernels.bits import BitMatrix, transposed_words, word_count
from minilow.kernels.block_matrix import repeated_edges
from minilow.kernels.conv.bits import im2col_bits, unfolded_words
from minilow.kernels.conv.geometry import ConvolutionGeometry
from minilow.kernels.conv.tiles import Tile, Tiles
from minilow.kernels.device import memory
from minilow.kernels.device.dispatch import backend
from minilow.kernels.integers import IntMatrix
from minilow.kernels.layout import assign, dense
from minilow.kernels.matmul.integers import KERNEL, as_bytes, as_integers, has_kernel, multiplier, tables_pay
from minilow.kernels.operand import Engine, Operand, OperandType, Plan, Shape
from minilow.kernels.window import Phase, Window

_FLOAT = np.dtype(np.float32)


Integers = IntMatrix | BitMatrix


def _varies(shape: Shape | None, first_axis: int = 0) -> bool:
    """Return whether a scale or a zero of this shape has several values along the axes from this one on."""
    return shape is not None and math.prod(shape[first_axis:]) != 1


def _has_pixel_scales(x: Integers) -> bool:
    return x.scale is not None and x.scale.shape[1:] != (1, 1)


def _block_scales(x: Integers) -> Array:
    """Return the scales (B, H, W, J) of the blocks of each pixel's channels, or None. A pixel may be one."""
    if _has_pixel_scales(x):
        return cuda.get_array_module(x.scale).broadcast_to(x.scale, x.shape[:3])[..., None]
    return x.block_scale


def _edges(x: OperandType, depth: int) -> tuple[int, ...] | None:
    """Return the edges of those blocks, in a pixel of `depth` channels."""
    return (0, depth) if _varies(x.scale, 1) else x.edges


def _without_pixel_scales(x: IntMatrix) -> IntMatrix:
    """Leave out a scale that `_block_scales` gives."""
    return IntMatrix.unchecked(x.codes, x.span, None, x.zero, x.nan_flags) if _has_pixel_scales(x) else x


def _by_group(codes: Array, conv: ConvolutionGeometry) -> Array:
    """Return bytes (groups, B, H, W, C / groups). Narrow groups are copied, to make longer runs."""
    if conv.groups == 1:
        return as_bytes(codes)[None]
    groups = conv.by_group(as_bytes(codes))
    return groups.copy(order="C") if groups.shape[4] < 16 else groups


def _can_pad(x: OperandType, window: Window) -> bool:
    """Return whether the padding can be read as a code, as the CPU does."""
    return not (x.halfway and window.reads_padding)


def padded_with(x: IntMatrix, code: int) -> IntMatrix:
    """Return x with room in its span for the code that the padding reads."""
    return IntMatrix.unchecked(
        x.codes, (min(x.span[0], code), max(x.span[1], code)), x.scale, x.zero, x.nan_flags
    )


def convolution_suits(x: OperandType, w: OperandType, conv: ConvolutionGeometry, engine: Engine) -> bool:
    """Each tap has its own blocks, if there are any. They must be the same for x and w, in every group."""
    depth = w.shape[3]
    of_x = _edges(x, depth)
    edges = _edges(w, depth) or of_x
    agree = edges is None or (edges[-1] == depth and of_x in (None, edges))
    return agree and not _varies(w.zero, 1) and has_kernel(x, w, edges) and _can_pad(x, conv.window)


def convolution(
    x: Integers, w: Integers, conv: ConvolutionGeometry, engine: Engine, bias: Array = None
) -> Plan:
    w, window = as_integers(w), conv.window
    outputs, _, _, depth = w.shape
    rows = conv.groups, outputs // conv.groups
    edges, w_blocks = None, _block_scales(w)
    if w_blocks is not None or _block_scales(x) is not None:
        of_tap = _edges(w.describe(), depth) or _edges(x.describe(), depth)
        edges = repeated_edges(np.array(of_tap), window.tap_count)
        w_blocks = None if w_blocks is None else w_blocks.reshape(*rows, -1)
    matrix: Any = _without_pixel_scales(w).flattened(*rows)
    multiply = multiplier(matrix, bias, edges, w_blocks)
    # The padding takes no scale, so under one its share is added afterwards.
    plain = x.scale is None and x.zero is None and x.edges is None and x.span[1] < 128
    fill = conv.pad_value if plain else 0

    def run(x: Operand) -> Array:
        codes = as_integers(x)
        return convolved(padded_with(codes, fill) if fill else codes, multiply, window, conv, outputs, fill)

    return Plan(KERNEL, run) if plain else conv.finished(Plan(KERNEL, run), w)


def convolved(
    x: IntMatrix,
    multiply: Callable[..., None],
    window: Window,
    conv: ConvolutionGeometry,
    outputs: int,
    fill: int = 0,
) -> Array:
    """Return the windows of x times the weights that `multiply` holds, as (B, Ho, Wo, outputs)."""
    y = memory.empty((len(x.codes), *window.out_size, outputs), _FLOAT, x.codes)
    if not len(y):
        return y
    scales = _block_scales(x)
    if scales is None:  # then nothing is unfolded in memory, so there are no tiles
        images = _by_group(x.codes, conv), window.axes, False, fill
        multiply(x, images, None, _window_factors(x, window).reshape(1, -1), conv.grouped(y))
        return y
    factor = _window_factors(_without_pixel_scales(x), window)
    blocks_each = window.tap_count * scales.shape[3]
    for windows, pixels, part in Tiles(window, blocks_each, y).of(len(y)):
        out = conv.grouped(y[windows])
        blocks = memory.empty((1, out.shape[1], blocks_each), _FLOAT, y)
        backend(y).im2col(scales[pixels], part.axes, blocks)
        images = _by_group(x.codes[pixels], conv), part.axes, False, fill
        factors = factor if factor.size == 1 else factor[windows]
        multiply(x, images, blocks, factors.reshape(1, -1), out)
    return y


def _window_factors(x: IntMatrix, window: Window) -> Array:
    """Return one factor for all windows, or (B, Ho, Wo): the image's scale, or NaN if a window reads one."""
    xp, flags, shape = cuda.get_array_module(x.nan_flags), x.nan_flags, (len(x.codes), *window.out_size)
    if flags.shape[1:] != (1, 1):
        of_pixels = dense(xp.broadcast_to(flags - 1, x.shape[:3]))
        of_windows = xp.empty((shape[0], window.out_pixels, 1), _FLOAT)
        backend(flags).sum_pool(of_pixels[..., None], window.axes, 1, of_windows)
        flags = of_windows.reshape(shape) + 1
    factor = nan_flags.times(flags, x.scale)
    return factor if factor.size == 1 else xp.broadcast_to(factor, shape)


def input_gradient_suits(g: OperandType, w: OperandType, conv: ConvolutionGeometry, engine: Engine) -> bool:
    g_fits = not _varies(g.scale, 1) and g.edges is None and g.zero is None
    return g_fits and not _varies(w.scale) and w.edges is None and not _varies(w.zero)


def input_gradient(g: IntMatrix, w: Integers, conv: ConvolutionGeometry, engine: Engine) -> Plan:
    """The convolution of g with the weights, whose taps are reversed and whose channels change places."""
    window, channels = conv.window, conv.groups * w.shape[3]

    def of_phase(g: IntMatrix, phase: Phase) -> Array:
        multiply = multiplier(_taps_by_channel(w, conv.groups, phase.taps))
        return convolved(g, multiply, phase.window, conv, channels)

    def run(g: IntMatrix) -> Array:
        if window.stride == (1, 1):
            return of_phase(g, window.phases[0])
        new = memory.empty if window.phases_cover else memory.zeros
        gx = new((len(g.codes), *window.size, channels), _FLOAT, g.codes)
        for phase in window.phases:
            assign(gx[phase.pixels], of_phase(g, phase))
        return gx

    return Plan(KERNEL, run)


def has_few_inputs(g: OperandType, w: OperandType, conv: ConvolutionGeometry, engine: Engine) -> bool:
    """Return whether all the phases of the stride together fill no more than one strip of 16 columns."""
    window = conv.window
    fits = conv.groups == 1 and window.dilate == (1, 1) and w.zero is None and not g.on_gpu
    phases = math.prod(window.stride)
    return fits and phases > 1 and phases * w.shape[3] <= 16 and input_gradient_suits(g, w, conv, engine)


def input_gradient_by_blocks(g: IntMatrix, w: Integers, conv: ConvolutionGeometry, engine: Engine) -> Plan:
    """One convolution gives a block of stride × stride pixels at a time, as in a sub-pixel convolution."""
    w, window = as_integers(w), conv.window
    (top, vertical), (left, horizontal) = window.vertical.in_blocks(), window.horizontal.in_blocks()
    outputs, height, width, channels = w.shape
    down, across = window.stride
    taps = np.zeros((outputs, vertical.ksize * down, horizontal.ksize * across, channels), w.codes.dtype)
    taps[:, top : top + height, left : left + width] = w.codes
    taps = taps.reshape(outputs, vertical.ksize, down, horizontal.ksize, -1)[:, ::-1, :, ::-1]
    matrix = taps.transpose(2, 4, 1, 3, 0).reshape(1, down * across * channels, -1)
    multiply = multiplier(_as_one(w, matrix))

    def run(g: IntMatrix) -> Array:
        blocks = convolved(g, multiply, Window(vertical, horizontal), conv, matrix.shape[1])
        blocks = blocks.reshape(-1, horizontal.count, down, across * channels).swapaxes(1, 2)
        gx = memory.empty(blocks.shape, _FLOAT)
        assign(gx, blocks)
        gx = gx.reshape(len(g.codes), vertical.count * down, horizontal.count * across, channels)
        return gx[:, : window.size[0], : window.size[1]]

    return Plan(KERNEL, run)


def _taps_by_channel(w: Integers, groups: int, taps: tuple[slice, ...]) -> IntMatrix:
    """Return some taps of w as (groups, channels, taps·outputs). Bits are moved before they are widened."""
    rows = w.words if isinstance(w, BitMatrix) else w.codes
    dtype = rows.dtype
    if (
        type(rows) is np.ndarray and rows.flags.c_contiguous
    ):  # NumPy copies one wide element faster than a row
        rows = rows.view(f"V{rows.shape[3] * dtype.itemsize}")
    taps_first = rows.reshape(groups, -1, *rows.shape[1:]).transpose(0, 2, 3, 1, 4)[taps]
    rows = taps_first.reshape(groups, -1, rows.shape[3]).view(dtype)
    if isinstance(w, BitMatrix):
        w = as_integers(BitMatrix(rows, w.length, w.signed, w.scale, w.like))
        rows = w.codes
    return _as_one(w, rows.swapaxes(1, 2))


def _as_one(x: IntMatrix, codes: Array) -> IntMatrix:
    """Return a stack of x's codes, in any order, under its one scale and zero. A NaN spreads to all."""
    scale = None if x.scale is None else x.scale.reshape(1, 1)
    zero = None if x.zero is None else x.zero.reshape(1, 1)
    return IntMatrix.unchecked(codes, x.span, scale, zero, nan_flags.combined(x.nan_flags, 2))


def weight_gradient_suits(g: OperandType, x: OperandType, conv: ConvolutionGeometry, engine: Engine) -> bool:
    """The sum runs over all the windows of the batch, so each operand must have one scale."""
    one_scale = not (_varies(g.scale) or _varies(x.scale)) and g.edges is None and x.edges is None
    zeros_fit = g.zero is None and has_kernel(x, g, None) and _can_pad(x, conv.window)
    return one_scale and zeros_fit and 0 not in g.shape


def weight_gradient(g: IntMatrix, x: Integers, conv: ConvolutionGeometry, engine: Engine) -> Plan:
    x, window, depth = as_integers(x), conv.window, x.shape[3] // conv.groups
    images, factor = (_by_group(x.codes, conv), window.axes, True, 0), x.single_factor()

    def run(g: IntMatrix) -> Array:
        rows = _as_one(g, conv.grouped(g.codes).swapaxes(1, 2))
        groups, outputs, _ = rows.shape
        sums = memory.empty((groups, window.tap_count * depth, outputs), _FLOAT, g.codes)
        multiplier(rows)(x, images, None, factor, sums)
        return sums.swapaxes(1, 2).reshape(groups * outputs, *window.ksize, depth)

    return Plan(KERNEL, run)


def has_few_outputs(g: OperandType, x: OperandType, conv: ConvolutionGeometry, engine: Engine) -> bool:
    """Return whether `convolve_code_sums` takes this layer, and is faster. Both give the same result."""
    (count, _, width, outputs), window = g.shape, conv.window
    fits = conv.groups == 1 and x.zero is None and g.span[1] < 128 and not g.on_gpu
    small = max(*window.ksize, *window.stride, *window.dilate) <= 8 and width <= 512 and x.shape[3] <= 512
    most_outputs = 64 if window.tap_count > 1 else 32  # one tap leaves nothing to unfold
    pays = outputs <= most_outputs and window.out_pixels >= 64 and (count % 4 == 0 or count > 8)
    return fits and small and pays and weight_gradient_suits(g, x, conv, engine)


def direct_weight_gradient(g: IntMatrix, x: Integers, conv: ConvolutionGeometry, engine: Engine) -> Plan:
    x, window = as_integers(x), conv.window
    images, factor = np.ascontiguousarray(x.codes).view(np.uint8), x.single_factor().item()

    def run(g: IntMatrix) -> Array:
        rows = np.ascontiguousarray(g.codes).view(np.uint8)
        gw = memory.empty((rows.shape[3], window.tap_count, images.shape[3]), _FLOAT)
        factors = factor, g.single_factor().item()
        backend(gw).convolve_code_sums(images, x.span, rows, g.span, window.axes, *factors, gw)
        return gw.reshape(len(gw), *window.ksize, -1)

    return Plan(KERNEL, run)


def tables_suit(g: OperandType, x: OperandType, conv: ConvolutionGeometry, engine: Engine) -> bool:
    window, depth = conv.window, x.shape[3] // conv.groups
    fills_words = depth > 24 * word_count(depth)  # the tables also sum the unused bits of each tap
    pays = tables_pay(g, g.shape[3] // conv.groups, window.tap_count * depth, g.shape[0] * window.out_pixels)
    return x.kind == "bits" and fills_words and pays and weight_gradient_suits(g, x, conv, engine)


def weight_gradient_by_tables(g: IntMatrix, x: BitMatrix, conv: ConvolutionGeometry, engine: Engine) -> Plan:
    window, groups = conv.window, conv.groups
    count, _, _, outputs = g.shape
    # float32 holds the sums of 2^16 windows exactly. With this much scratch, no tile has more.
    scratch = max(unfolded_words(x, conv), 16 if window.out_pixels <= 2**16 else 64)
    tiles = list(Tiles(window, scratch, x.words).of(count))
    of_x = nan_flags.combined(x.like, 2)
    of_x = of_x if x.scale is None else of_x * x.scale.reshape(1, 1)

    def sums(g: IntMatrix, tile: Tile, first: Array, second: Array) -> Array:
        """Return a tile's sums times two factors of shape (1, 1)."""
        codes = np.ascontiguousarray(g.codes[tile.windows])
        columns, offset = transposed_words(im2col_bits(x, tile, conv)[0]), None
        if x.signed and tile.window.reads_padding:  # which is read as -1
            offset = conv.border_sums(codes, tile.window, engine).reshape(groups, -1, window.tap_count)
        out = memory.empty((groups, outputs // groups, columns.shape[2]), _FLOAT)
        of_columns = second.repeat(groups * columns.shape[2]).reshape(groups, -1)
        rows = conv.grouped(codes.view(np.uint8)).swapaxes(1, 2)
        backend(out).dot_codes_by_bits(rows, g.span, columns, x.signed, offset, first, of_columns, out)
        return out.reshape(outputs, *window.ksize, -1)[..., : x.length // groups]

    def run(g: IntMatrix) -> Array:
        if len(tiles) == 1:
            return sums(g, tiles[0], of_x, g.single_factor())
        one, dtype = nan_flags.clear_flag(2), _FLOAT if count * window.out_pixels <= 2**16 else np.float64
        total = sums(g, tiles[0], one, one).astype(dtype, copy=False)
        for tile in tiles[1:]:
            total += sums(g, tile, one, one)
        return total.astype(_FLOAT, copy=False) * of_x * g.single_factor()

    return Plan(KERNEL, run)
