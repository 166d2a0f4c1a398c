"""Checks of labels, ids and images that several functions share."""

from typing import Any

import numpy as np

from minilow import cuda
from minilow.core.specs import MAX_ELEMENTS, Spec
from minilow.cuda import Array
from minilow.kernels.window import Pair, Window
from minilow.utils.arguments import require
from minilow.utils.arrays import window_count
from minilow.utils.lengths import Shape, is_known, least, may_equal

MAX_READS = 2**36  # windows × taps of one convolution or pooling in a frozen model


def check_integers(name: str, array: Array) -> None:
    if np.dtype(array.dtype).kind not in "iu":
        raise TypeError(f"{name} must hold integers, got {array.dtype}")


def integers(name: str, array: Array) -> Array:
    """Return an integer array as int64, which any label can be compared with."""
    check_integers(name, array)
    return array.astype(np.int64, copy=False)


def check_rows_and_labels(x: Array, t: Array) -> None:
    """Raise unless t has one label for each row of the matrix x."""
    if x.ndim != 2 or not x.shape[1] or not may_equal(t.shape, x.shape[:1]):
        raise ValueError(f"x and t must have shapes (N, classes) and (N,), got {x.shape} and {t.shape}")


def checked_ids(name: str, ids: Array, count: int, ignore: int | None, dtype: Any) -> tuple[Array, Array]:
    """Return `ids` made safe for indexing `count` entries, and a weight for each: 1, or 0 if it is `ignore`.

    An id out of range raises on the CPU. On a GPU, where looking would stall the device, its weight is NaN.
    """
    ids = integers(name, ids)
    xp = cuda.get_array_module(ids)
    used = xp.ones(ids.shape, bool) if ignore is None else ids != ignore
    wrong = used & ((ids < 0) | (ids >= count))
    weights = used.astype(dtype)
    if cuda.on_gpu(ids):
        return xp.where(used & ~wrong, ids, 0), xp.where(wrong, weights.dtype.type(np.nan), weights)
    if wrong.any():
        ignored = "" if ignore is None else f", or {ignore} to be ignored"
        raise ValueError(f"{name} must be from 0 to {count - 1}{ignored}; got {ids[wrong][0]}")
    return ids * used, weights


def check_bias(b: Array, W: Array) -> None:
    """Raise unless b is None, or has one value for each output of W."""
    if b is not None and not may_equal(b.shape, W.shape[:1]):
        raise ValueError(f"b must have shape {W.shape[:1]}, got {b.shape}")


def check_images(x: Array) -> None:
    if x.ndim != 4:
        raise ValueError(f"x must have shape (B, C, H, W), got {x.shape}")


def least_size(x: Spec) -> Pair:
    """Return the least height and width that images can have."""
    check_images(x)
    return least(x.shape[2]), least(x.shape[3])


def fixed_size(x: Spec) -> Pair:
    """Return the height and width of images, which must not follow the batch."""
    require(is_known(x.shape[1:]), "its images must keep their size in any batch")
    return least_size(x)


def limited(window: Window) -> Window:
    """Return a window that stays within the limits of a frozen model."""
    numbers = max(window.tap_count, *window.stride, *window.pad, *window.dilate)
    require(numbers <= MAX_ELEMENTS, f"ksize, stride, pad or dilate passes the limit of {MAX_ELEMENTS}")
    require(
        window.out_pixels * window.tap_count <= MAX_READS,
        f"{window.out_size} windows of {window.ksize} pass the limit of {MAX_READS} taps in all",
    )
    return window


def output_size(x: Spec, window: Window) -> Shape:
    """Return how many windows fit down and across x, given the window over its `least_size`."""
    limited(window)
    axes = zip(x.shape[2:], window.ksize, window.stride, window.pad, window.dilate, window.overhang)
    return tuple(window_count(*axis) for axis in axes)
