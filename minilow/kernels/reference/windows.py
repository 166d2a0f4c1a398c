"""Sliding windows over channels-last images (B, H, W, C).

`axes` is the vertical and the horizontal `window.Axis`. The P windows and the T taps are numbered row by row.
Of these kernels, only `im2col` takes transposed axes.
"""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from minilow.cuda import Array, get_array_module


def _along(axis: tuple[int, ...]) -> Iterator[tuple[int, slice, slice]]:
    size, ksize, stride, pad, dilate, count, spread = axis
    for tap in range(ksize):
        pixels, rest = np.divmod(np.arange(count) * stride + tap * dilate - pad, spread)
        if len(windows := np.flatnonzero((rest == 0) & (pixels >= 0) & (pixels < size))):
            yield tap, _run(windows), _run(pixels[windows])


def _run(evenly_spaced: np.ndarray) -> slice:
    first, second, last = map(int, evenly_spaced[[0, 1 % len(evenly_spaced), -1]])
    return slice(first, last + 1, second - first or 1)


def each_tap(axes: Any) -> Iterator[tuple[int, Any, Any]]:
    """Yield each tap, with the index of the windows in which it reads a pixel, and of those pixels."""
    for (u, rows, lines), (t, columns, pixels) in itertools.product(*map(_along, axes)):
        yield u * axes[1][1] + t, np.s_[:, rows, columns], np.s_[:, lines, pixels]


def grid(x: Array, axes: Any) -> Array:
    """View (B, P, ...) as (B, rows of windows, columns of windows, ...)."""
    return x.reshape(len(x), axes[0][5], axes[1][5], *x.shape[2:])


def im2col(x: Array, axes: Any, out: Array) -> None:
    """out (G, B / G·P, T·C) = what each tap reads, with 0 in the padding: a matrix for each run of images.

    x may have any strides.
    """
    out[...] = 0
    rows = out.reshape(len(x), axes[0][5], axes[1][5], axes[0][1] * axes[1][1], x.shape[3])
    for t, windows, pixels in each_tap(axes):
        rows[(*windows, t)] = x[pixels]


def _multiply_flags(nan_flags: Array, axes: Any, out: Array) -> None:
    out[...] = 1
    for _, windows, pixels in each_tap(axes):
        out.reshape(len(nan_flags), axes[0][5], axes[1][5])[windows] *= nan_flags[pixels]


def im2col_bits(words: Array, nan_flags: Array, axes: Any, out: Array, out_flags: Array) -> None:
    """`im2col` for words; out_flags (G, B / G·P) is the product of nan_flags (B, H, W) over each window."""
    im2col(words, axes, out)
    _multiply_flags(nan_flags, axes, out_flags)


def pool_bits(words: Array, nan_flags: Array, flips: Array, axes: Any, out: Array, out_flags: Array) -> None:
    """out (B, P, words) = each window's OR, or its AND at the bits set in flips. CPU only."""
    out[...] = 0
    for _, windows, pixels in each_tap(axes):
        grid(out, axes)[windows] |= words[pixels] ^ flips
    out ^= flips
    _multiply_flags(nan_flags, axes, out_flags)


def col2im(columns: Array, axes: Any, out: Array) -> None:
    """Add columns (B, P, T, C) to the pixels of out that the taps read, in the order of the taps.

    columns may have any strides, 0 included. The last axis of out is contiguous.
    """
    for t, windows, pixels in each_tap(axes):
        out[pixels] += grid(columns[:, :, t], axes)[windows]


def sum_pool(x: Array, axes: Any, divisor: float, out: Array) -> None:
    """out (B, P, C) = the sum of each window, in the order of the taps, over `divisor`. x has any strides."""
    out[...] = 0
    for _, windows, pixels in each_tap(axes):
        grid(out, axes)[windows] += x[pixels]
    out /= divisor


def max_pool(x: Array, axes: Any, out: Array, which: Array) -> None:
    """out (B, P, C) = the largest of each window, and which (D, B, P, C) = the low D bytes of its tap.

    Padding reads -inf. The first of equal values wins, and so does the first NaN. x may have any strides.
    """
    xp, best = get_array_module(x), grid(out, axes)
    winner = xp.empty(best.shape, np.int32)
    best[...], winner[...] = -np.inf, 0
    for t, windows, pixels in each_tap(axes):
        stays = (x[pixels] <= best[windows]) | xp.isnan(best[windows])
        best[windows] = xp.where(stays, best[windows], x[pixels])
        winner[windows] = xp.where(stays, winner[windows], t)
    for digit, plane in enumerate(which):
        plane[...] = (winner >> 8 * digit).astype(np.uint8).reshape(out.shape)


def chosen_taps(which: Array) -> Array:
    """Return as int32 the taps whose bytes `max_pool` wrote."""
    taps = which[-1].astype(np.int32)
    for plane in which[:-1][::-1]:
        taps = taps << 8 | plane
    return taps


def unpool(g: Array, which: Array, axes: Any, divisor: float, out: Array) -> None:
    """out = the `col2im` of g (B, P, C), of any strides, with each element at the tap `which` alone.

    If `which` is None, each element is at every tap, and the sums are divided by `divisor`.
    """
    xp, g, taps = (
        get_array_module(g),
        grid(g, axes),
        None if which is None else grid(chosen_taps(which), axes),
    )
    out[...] = 0
    for t, windows, pixels in each_tap(axes):
        out[pixels] += g[windows] if taps is None else xp.where(taps[windows] == t, g[windows], 0)
    if taps is None:
        out /= divisor
