"""Max and sum pooling of (B, C, H, W) arrays. Results are channels-last in memory."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from minilow.cuda import Array, get_array_module
from minilow.kernels.bits import BitMatrix, word_count
from minilow.kernels.dispatch import backend
from minilow.kernels.layout import channels_first, channels_last, dense
from minilow.kernels.reference.bits import to_words
from minilow.kernels.window import Window


def _pixels(x: Array) -> Array:
    return dense(channels_last(x)).reshape(len(x), x.shape[2] * x.shape[3], x.shape[1])


def _empty(like: Array, size: tuple[int, int], dtype: np.dtype | type) -> Array:
    return get_array_module(like).empty((len(like), size[0] * size[1], like.shape[2]), dtype)


def _images(pixels: Array, size: tuple[int, int], dtype: np.dtype | type) -> Array:
    return channels_first(pixels.reshape(len(pixels), *size, pixels.shape[2]).astype(dtype, copy=False))


def max_pool(x: Array, window: Window) -> tuple[Array, Array]:
    """Return the maximum of each window, and the int32 tap at which it stands."""
    pixels, size = _pixels(x), window.out_size
    out, which = _empty(pixels, size, pixels.dtype), _empty(pixels, size, np.int32)
    backend(pixels).max_pool(pixels, window.table("taps", x), out, which)
    return _images(out, size, x.dtype), _images(which, size, np.int32)


def max_unpool(g: Array, which: Array, window: Window) -> Array:
    """Send each window's gradient to the pixel that `max_pool` chose."""
    pixels = _pixels(g)
    out = _empty(pixels, window.size, pixels.dtype)
    taps = channels_last(which).astype(np.int32, order="C").reshape(pixels.shape)
    backend(pixels).max_unpool(pixels, taps, window.table("inverse", g), out)
    return _images(out, window.size, g.dtype)


def average_pool(x: Array, window: Window, adjoint: bool = False) -> Array:
    """Return the mean of each window, in which padding counts as 0; or that map's adjoint."""
    pixels = _pixels(x)
    table, size = ("inverse", window.size) if adjoint else ("taps", window.out_size)
    out = _empty(pixels, size, pixels.dtype)
    shape = (*pixels.shape[:2], window.tap_count, pixels.shape[2])
    backend(pixels).fold(
        get_array_module(x).broadcast_to(pixels[:, :, None], shape), window.table(table, x), out
    )
    out /= window.tap_count
    return _images(out, size, x.dtype)


def bit_pooler(window: Window, minimum: np.ndarray) -> Callable[[BitMatrix], BitMatrix]:
    """Return, for channels-last bits on the CPU, each window's OR; or its AND in the `minimum` channels."""
    taps = window.table("taps", minimum)
    # A tap in the padding reads another pixel of its window, which changes neither OR nor AND.
    taps = np.where(taps < 0, taps.max(axis=1, keepdims=True), taps).T.astype(np.intp, order="C")
    pixels, width = window.pixels, word_count(len(minimum))
    unit = np.dtype(np.uint32 if width % 2 else np.uint64)  # NumPy's cost is per element
    others = np.tile(~to_words(minimum).view(unit), (window.out_pixels, 1)) if minimum.any() else None

    def run(x: BitMatrix) -> BitMatrix:
        taint, rows = x._taint, (len(x.words), *window.out_size)
        gathered = x.words.view(unit).reshape(rows[0], pixels, -1).take(taps, axis=1)
        y = np.bitwise_or.reduce(gathered, axis=1)
        if others is not None:
            y &= np.bitwise_and.reduce(gathered, axis=1) | others
        if math.isnan(taint.flat[taint.argmax()]):  # the quickest way to find a NaN
            taint = taint.reshape(rows[0], -1).take(taps, axis=1).max(axis=1).reshape(rows)
        else:
            taint = np.empty(rows, np.float32)
            taint.fill(1)
        return BitMatrix(y.view(np.uint32).reshape(*rows, width), x.length, x.signed, None, taint)

    return run
