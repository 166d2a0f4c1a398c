"""Checks of axes, labels and ids that several functions share."""

from typing import Any

import numpy as np

from minilow import cuda
from minilow.cuda import Array
from minilow.utils.arguments import integer


def axis_index(axis: Any, ndim: int, name: str = "axis") -> int:
    """Return one of `ndim` axes, counted from the front."""
    if not -ndim <= integer(name, axis) < ndim:
        raise ValueError(f"{name} must name one of {ndim} axes, got {axis}")
    return int(axis) % ndim


def axis_tuple(axis: Any, ndim: int) -> tuple[int, ...]:
    """Return one axis, several, or all (None), sorted and counted from the front."""
    if axis is None:
        return tuple(range(ndim))
    axes = [axis_index(a, ndim) for a in (axis if isinstance(axis, (tuple, list)) else (axis,))]
    if len(set(axes)) < len(axes):
        raise ValueError(f"axis must not name an axis twice, got {axis}")
    return tuple(sorted(axes))


def integers(name: str, array: Array) -> Array:
    """Return an integer array as int64, which any label can be compared with."""
    if array.dtype.kind not in "iu":
        raise TypeError(f"{name} must hold integers, got {array.dtype}")
    return array.astype(np.int64, copy=False)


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
