"""The pool that the kernels' large results come from.

A training step frees all its activations, and malloc then hands their pages back to the system, which must
clear them again for the next step. That can cost as much as the kernels that fill them. So `empty` places
large arrays in one region that keeps its pages, until `minilow.clear_cache()`. It is in cpu/pool.h.
"""

import math
import tracemalloc

import numpy as np
from numpy.typing import DTypeLike

from minilow.cuda import Array, get_array_module
from minilow.kernels.device import caches
from minilow.kernels.device.dispatch import cpu

SMALLEST = 128 << 10  # bytes; malloc keeps the pages of smaller arrays itself


def clear_cache() -> None:
    """Give back the pooled memory that no array uses, and drop the cached plans, frozen models' too.

    No result changes, and arrays and models stay valid. The next calls are slower, while they plan again.
    """
    caches.clear()
    if native := cpu().native:
        native.release_pool()


def empty(shape: tuple[int, ...], dtype: DTypeLike, like: Array = None) -> Array:
    """Return an uninitialised array in C order, on the device of `like` or else on the CPU."""
    if like is not None and not isinstance(like, np.ndarray):
        return get_array_module(like).empty(shape, dtype)
    dtype = np.dtype(dtype)
    large = math.prod(shape) * dtype.itemsize >= SMALLEST
    if large and (native := cpu().native) and not tracemalloc.is_tracing():  # which would not see the pool
        if (array := native.take_from_pool(shape, dtype)) is not None:
            return array
        native.release_pool()  # so that idle pages do not add to the peak of a job that has outgrown the pool
    return np.empty(shape, dtype)


def zeros(shape: tuple[int, ...], dtype: DTypeLike, like: Array = None) -> Array:
    """Return what `empty` does, filled with zeros."""
    array = empty(shape, dtype, like)
    array.fill(0)
    return array
