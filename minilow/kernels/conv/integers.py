"""A convolution and its adjoints on integers, or integers and bits. The kernel unfolds the windows itself."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from minilow import cuda
from minilow.cuda import Array
from minilow.kernels.bits import BitMatrix, word_count
from minilow.kernels.block_matrix import repeated_edges
from minilow.kernels.conv.bits import unfolded_bits, unfolded_words
from minilow.kernels.conv.geometry import ConvolutionGeometry
from minilow.kernels.conv.tiles import Tile, Tiles
from minilow.kernels.device import memory
from minilow.kernels.device.dispatch import backend
from minilow.kernels.integers import IntMatrix
from minilow.kernels.layout import assign, dense
from minilow.kernels.matmul.bits import word_columns
from minilow.kernels.matmul.integers import KERNEL, as_bytes, as_integers, has_kernel, multiplier, tables_pay
from minilow.kernels.operand import Engine, Operand, Plan
from minilow.kernels.window import Window

_FLOAT = np.dtype(np.float32)


def _varies(values: Array, first_axis: int = 0) -> bool:
    """Return whether a scale, a zero or a taint has several values along the axes from this one on."""
    return values is not None and math.prod(values.shape[first_axis:]) != 1


def _blocks(x: IntMatrix, depth: int) -> tuple[Any, Array]:
    """Return the edges of the blocks of a pixel's `depth` channels and their scales (B, H, W, J), if any."""
    if x.edges is None and _varies(x.scale, 1):  # a scale for each pixel
        scales = cuda.get_array_module(x.scale).broadcast_to(x.scale, x.shape[:3])
        return np.array([0, depth]), scales[..., None]
    return x.edges, x.block_scale


def _without_pixel_scales(x: IntMatrix) -> IntMatrix:
    """Leave out a scale that `_blocks` gives."""
    return IntMatrix.unchecked(x.codes, x.span, None if _varies(x.scale, 1) else x.scale, x.zero, x.taint)


def _by_group(codes: Array, conv: ConvolutionGeometry) -> Array:
    """Return bytes (groups, B, H, W, C / groups). Narrow groups are copied, to make longer runs."""
    groups = conv.by_group(as_bytes(codes))
    return groups.copy(order="C") if conv.groups > 1 and groups.shape[4] < 16 else groups


def _can_pad(x: IntMatrix, window: Window) -> bool:
    """Return whether the padding can be read as a code, as the CPU does. None lies halfway."""
    return x.zero is None or not window.reads_padding or cuda.on_gpu(x.zero) or not (x.zero % 1).any()


def padded_with(x: IntMatrix, code: int) -> IntMatrix:
    """Return x with room in its span for the code that the padding reads."""
    return IntMatrix.unchecked(
        x.codes, (min(x.span[0], code), max(x.span[1], code)), x.scale, x.zero, x.taint
    )


def convolution(
    x: Operand, w: Operand, conv: ConvolutionGeometry, engine: Engine, bias: Array = None
) -> Plan | None:
    """Each tap has its own blocks, if there are any. They must be the same for x and w, in every group."""
    first, w, window = as_integers(x), as_integers(w), conv.window
    (outputs, *_, depth), taps = w.shape, window.tap_count
    rows = conv.groups, outputs // conv.groups
    (of_x, _), (of_w, w_blocks) = _blocks(first, depth), _blocks(w, depth)
    edges = of_x if of_w is None else of_w
    if edges is not None:
        if edges[-1] != depth or not (of_x is None or np.array_equal(of_x, edges)):
            return None
        edges = repeated_edges(edges, taps)
        w_blocks = None if w_blocks is None else w_blocks.reshape(*rows, -1)
    if _varies(w.zero, 1) or not (has_kernel(first, w, edges) and _can_pad(first, window)):
        return None
    matrix: Any = _without_pixel_scales(w).flattened(*rows)
    multiply = multiplier(matrix, bias, edges, w_blocks)
    # The padding takes no scale, so under one its share is added afterwards.
    plain = first.scale is None and first.zero is None and first.edges is None and first.span[1] < 128
    fill = conv.pad_value if plain else 0

    def run(each: Operand) -> Array:
        codes = first if each is x else as_integers(each)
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
    xp, scales = cuda.get_array_module(x.taint), _blocks(x, 0)[1]
    y = memory.empty((x.shape[0], *window.out_size, outputs), _FLOAT, x.codes)
    x = _without_pixel_scales(x)
    factor = _window_factors(x, window)
    # Only the blocks' scales are unfolded in memory, so without them there is one tile.
    blocks_each = 0 if scales is None else window.tap_count * scales.shape[3]
    for windows, pixels, part in Tiles(window, blocks_each, y).of(len(y)):
        out, blocks = conv.grouped(y[windows]), None
        if scales is not None:
            blocks = xp.empty((1, out.shape[1], blocks_each), _FLOAT)
            backend(y).unfold(scales[pixels], part.axes, blocks)
        factors = factor if factor.size == 1 else factor[windows]
        multiply(
            x, (_by_group(x.codes[pixels], conv), part.axes, False, fill), blocks, factors.reshape(1, -1), out
        )
    return y


def _window_factors(x: IntMatrix, window: Window) -> Array:
    """Return one factor for all windows, or (B, Ho, Wo): the image's scale, or NaN if a window reads one."""
    xp, taint, shape = cuda.get_array_module(x.taint), x.taint, (x.shape[0], *window.out_size)
    if _varies(taint, 1) and taint.size:
        marks = xp.empty((shape[0], window.out_pixels, 1), _FLOAT)
        backend(marks).sum_pool(
            dense(xp.broadcast_to(taint - 1, x.shape[:3]))[..., None], window.axes, 1, marks
        )
        taint = marks.reshape(shape) + 1
    factor = taint if x.scale is None else taint * x.scale
    return factor if factor.size == 1 else xp.broadcast_to(factor, shape) if taint.size else taint


def input_gradient(g: IntMatrix, w: Any, conv: ConvolutionGeometry, engine: Engine) -> Plan | None:
    """The convolution of g with the weights, whose taps are reversed and whose channels change places."""
    if _varies(w.scale) or _varies(g.scale, 1) or g.edges is not None or g.zero is not None:
        return None
    if w.kind == "integers" and (w.edges is not None or _varies(w.zero)):
        return None
    window, groups, depth = conv.window, conv.groups, w.shape[3]
    phases = list(itertools.product(window.vertical.phases(), window.horizontal.phases()))
    make = (
        memory.empty if len(phases) == math.prod(window.stride) else memory.zeros
    )  # some pixels may be in no window

    def run(g: IntMatrix) -> Array:
        gx = (
            None
            if window.stride == (1, 1)
            else make((g.shape[0], *window.size, groups * depth), _FLOAT, g.codes)
        )
        for (lines, down, v), (pixels, across, h) in phases:
            multiply = multiplier(_taps_by_channel(w, groups, down, across))
            part = convolved(g, multiply, Window(v, h), conv, groups * depth)
            if gx is None:
                return part
            assign(gx[:, lines, pixels], part)
        return gx

    return Plan(KERNEL, run)


def _taps_by_channel(w: Any, groups: int, down: slice, across: slice) -> IntMatrix:
    """Return some taps of w as (groups, channels, taps·outputs). Bits are moved before they are widened."""
    rows = w.words if w.kind == "bits" else w.codes
    taps_first = rows.reshape(groups, -1, *rows.shape[1:]).transpose(0, 2, 3, 1, 4)[:, down, across]
    rows = taps_first.reshape(groups, -1, rows.shape[3])
    if w.kind == "bits":
        w = as_integers(BitMatrix(rows, w.length, w.signed, w.scale, w.like))
        rows = w.codes
    return _as_one(w, rows.swapaxes(1, 2))


def _as_one(x: IntMatrix, codes: Array) -> IntMatrix:
    """Return a stack of x's codes, in any order, under its one scale and zero. A NaN spreads to all."""
    scale, zero = (each if each is None else each.reshape(1, 1) for each in (x.scale, x.zero))
    return IntMatrix.unchecked(codes, x.span, scale, zero, x.taint.max().reshape(1, 1))


def weight_gradient(g: IntMatrix, x: Any, conv: ConvolutionGeometry, engine: Engine) -> Plan | None:
    """One sum over all the windows of the batch."""
    if _varies(g.scale) or _varies(x.scale) or g.edges is not None or g.zero is not None or not g.codes.size:
        return None
    window, depth = conv.window, x.shape[3] // conv.groups
    sizes = g.shape[3] // conv.groups, x, window.tap_count * depth, g.shape[0] * window.out_pixels
    fills_words = depth > 24 * word_count(depth)  # the tables also sum the unused bits of each tap
    if x.kind == "bits" and fills_words and tables_pay(g, *sizes):
        return Plan(KERNEL, lambda g: _weight_gradient_by_tables(g, x, conv, engine))
    x = as_integers(x)
    if x.edges is not None or not (has_kernel(x, g, None) and _can_pad(x, window)):
        return None
    if _has_few_outputs(g, x, conv):
        return Plan(KERNEL, lambda g: _direct_weight_gradient(g, x, window))
    images = _by_group(x.codes, conv), window.axes, True, 0

    def run(g: IntMatrix) -> Array:
        rows = _as_one(g, conv.grouped(g.codes).swapaxes(1, 2))
        groups, outputs, _ = rows.shape
        sums = memory.empty((groups, window.tap_count * depth, outputs), _FLOAT, g.codes)
        multiplier(rows)(x, images, None, _as_one(x, x.codes).factor(), sums)
        return sums.swapaxes(1, 2).reshape(groups * outputs, *window.ksize, depth)

    return Plan(KERNEL, run)


def _has_few_outputs(g: IntMatrix, x: IntMatrix, conv: ConvolutionGeometry) -> bool:
    """Return whether `convolve_code_sums` takes this layer, and is faster. Both give the same result."""
    (count, _, width, outputs), window = g.shape, conv.window
    fits = conv.groups == 1 and x.zero is None and g.span[1] < 128 and not cuda.on_gpu(g.codes)
    small = max(*window.ksize, *window.stride, *window.dilate) <= 8 and width <= 512 and x.shape[3] <= 512
    return fits and small and outputs <= 64 and window.out_pixels >= 64 and (count % 4 == 0 or count > 8)


def _direct_weight_gradient(g: IntMatrix, x: IntMatrix, window: Window) -> Array:
    gw = memory.empty((g.shape[3], window.tap_count, x.shape[3]), _FLOAT)
    images, rows = (np.ascontiguousarray(each.codes).view(np.uint8) for each in (x, g))
    factors = x.factor().max(), g.factor().max()  # there is one scale, and a NaN spreads to all
    backend(gw).convolve_code_sums(images, x.span, rows, g.span, window.axes, *factors, gw)
    return gw.reshape(len(gw), *window.ksize, -1)


def _weight_gradient_by_tables(
    g: IntMatrix, x: BitMatrix, conv: ConvolutionGeometry, engine: Engine
) -> Array:
    window, groups, depth = conv.window, conv.groups, x.length // conv.groups
    # float32 holds the sums of 2^16 windows exactly. With this much scratch, no tile has more.
    scratch = max(unfolded_words(x, conv), 16 if window.out_pixels <= 2**16 else 64)
    tiles = list(Tiles(window, scratch, x.like).of(g.shape[0]))
    factors = [1 if x.scale is None else x.scale.item(), _as_one(g, g.codes).factor().item() * x.like.max()]

    def sums(tile: Tile, first: float = 1, second: float = 1) -> Array:
        codes = np.ascontiguousarray(g.codes[tile.windows])
        columns, offset = word_columns(unfolded_bits(x, tile, conv).transposed()[0]), None
        if x.signed and tile.window.reads_padding:  # which is read as -1
            offset = conv.border_sums(codes, tile.window, engine).reshape(groups, -1, window.tap_count)
        out = memory.empty((groups, g.shape[3] // groups, columns.shape[2]), _FLOAT)
        scales = np.full((1, 1), first, _FLOAT), np.full((groups, columns.shape[2]), second, _FLOAT)
        rows = conv.grouped(as_bytes(codes)).swapaxes(1, 2)
        backend(out).dot_codes_by_bits(rows, g.span, columns, x.signed, offset, *scales, out)
        return out.reshape(g.shape[3], *window.ksize, -1)[..., :depth]

    if len(tiles) == 1:
        return sums(tiles[0], *factors)
    total = sums(tiles[0]).astype(_FLOAT if math.prod(g.shape[:3]) <= 2**16 else np.float64, copy=False)
    for tile in tiles[1:]:
        total += sums(tile)
    return total.astype(_FLOAT, copy=False) * np.float32(factors[0]) * np.float32(factors[1])
