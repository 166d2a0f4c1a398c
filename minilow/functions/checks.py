"""Checks of labels and ids that several functions share."""

from typing import Any

import numpy as np

from minilow import cuda
from minilow.cuda import Array


def integers(name: str, array: Array) -> Array:
    """Return an integer array as int64, which any label can be compared with."""
    if array.dtype.kind not in "iu":
        raise TypeError(f"{name} must hold integers, got {array.dtype}")
    return array.astype(np.int64, copy=False)


def check_rows_and_labels(x: Array, t: Array) -> None:
    """Raise unless t has one label for each row of the matrix x."""
    if x.ndim != 2 or not x.shape[1] or t.shape != x.shape[:1]:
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
