"""Max and sum pooling of (B, C, H, W) arrays. Results are channels-last in memory."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from minilow.cuda import Array
from minilow.kernels.bits import BitMatrix
from minilow.kernels.device import memory
from minilow.kernels.device.dispatch import backend
from minilow.kernels.layout import channels_first, channels_last, dense, working
from minilow.kernels.reference.bits import to_words
from minilow.kernels.reference.windows import chosen_taps
from minilow.kernels.window import Window


def _images(x: Array) -> Array:
    """Return x channels-last. It is copied only where the kernels gain by taking channels as vectors."""
    return (dense if x.shape[1] > 4 else working)(channels_last(x))


def _result(out: Array, size: tuple[int, int], dtype: np.dtype | type) -> Array:
    return channels_first(out.reshape(len(out), *size, out.shape[-1]).astype(dtype, copy=False))


def max_pool(x: Array, window: Window, with_choices: bool) -> tuple[Array, Array]:
    """Return the maximum of each window and, on request, the tap at which it stands, as planes of bytes."""
    images, shape = _images(x), (len(x), window.out_pixels, x.shape[1])
    digits = -(-max(window.tap_count - 1, 1).bit_length() // 8) if with_choices else 0
    out = memory.empty(shape, images.dtype, x)
    choices = memory.empty((digits, *shape), np.uint8, x)
    backend(images).max_pool(images, window.axes, out, choices)
    return _result(out, window.out_size, x.dtype), choices


def indices(choices: Array, window: Window) -> Array:
    """Return the choices of `max_pool` as int32, shaped like its maxima."""
    return _result(chosen_taps(choices), window.out_size, np.int32)


def unpool(g: Array, window: Window, choices: Array = None, divisor: int = 1) -> Array:
    """Send each window's g to the pixel that `max_pool` chose; or to all its pixels, over `divisor`."""
    rows = _images(g).reshape(len(g), window.out_pixels, g.shape[1])
    out = memory.empty((len(g), *window.size, g.shape[1]), rows.dtype, g)
    backend(rows).unpool(rows, choices, window.axes, divisor, out)
    return _result(out, window.size, g.dtype)


def sum_pool(x: Array, window: Window, divisor: int = 1) -> Array:
    """Return the sum of each window over `divisor`. Padding counts as 0."""
    images = _images(x)
    out = memory.empty((len(x), window.out_pixels, x.shape[1]), images.dtype, x)
    backend(out).sum_pool(images, window.axes, divisor, out)
    return _result(out, window.out_size, x.dtype)


def bit_pooler(window: Window, minimum: np.ndarray) -> Callable[[BitMatrix], BitMatrix]:
    """Return, for channels-last bits on the CPU, each window's OR; or its AND in the `minimum` channels."""
    flips, kernel, (height, breadth) = to_words(minimum), backend(minimum).pool_bits, window.out_size

    def run(x: BitMatrix) -> BitMatrix:
        rows = len(x.words), window.out_pixels
        words, nan_flags = np.empty((*rows, len(flips)), np.uint32), np.empty(rows, np.float32)
        kernel(x._dense(), x.nan_flags, flips, window.axes, words, nan_flags)
        images = words.reshape(rows[0], height, breadth, -1)
        return BitMatrix(images, x.length, x.signed, None, nan_flags.reshape(-1, height, breadth))

    return run
