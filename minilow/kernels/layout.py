"""Views that present an array of any strides in the dense form that a kernel wants."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from minilow.cuda import Array, get_array_module
from minilow.kernels.device import memory
from minilow.kernels.device.caches import cached
from minilow.kernels.device.dispatch import backend

_FLOAT = np.dtype(np.float32)


def working(x: Array) -> Array:
    """Return `x` as aligned native float32, or as float64 if it is that wide."""
    if x.dtype is _FLOAT and type(x) is np.ndarray and x.flags.aligned:  # the usual case, at the least cost
        return x
    dtype = np.float64 if x.dtype.itemsize == 8 else np.float32
    if x.dtype == dtype and (type(x) is not np.ndarray or x.flags.aligned):
        return x
    return x.astype(dtype)


def dense(x: Array) -> Array:
    """Return `working(x)` in C order."""
    if x.dtype is _FLOAT and type(x) is np.ndarray and x.flags.carray:  # the usual case, at the least cost
        return x
    x = working(x)
    if x.flags.c_contiguous:
        return x
    out = memory.empty(x.shape, x.dtype, x)
    if is_large(x) and len(axes := _merged_axes(x)) == 4:
        assign(out.reshape(axes), x.reshape(axes))
    else:
        out[...] = x
    return out


def is_large(x: Array) -> bool:
    """Return whether x is a float32 array on the CPU for which a native pass is worth its Python."""
    return type(x) is np.ndarray and x.size >= 16384 and x.dtype == np.float32


def suits_column_passes(shape: tuple[int, ...]) -> bool:
    """Return whether a dense array fills the vectors, and repays the Python, of passes down its columns."""
    return len(shape) > 1 and shape[-1] >= 16 and math.prod(shape[:-1]) >= max(32, 32768 // shape[-1])


def assign(target: Array, x: Array) -> None:
    """`target[...] = x` for four axes and one shape, on all threads. The target's last axis is contiguous."""
    if is_large(x):
        backend(x).gather(x, target)
    else:
        target[...] = x


def _merged_axes(x: np.ndarray) -> list[int]:
    """Return the shortest shape, of four axes or more, that x takes without a copy."""
    lengths: list[int] = []
    last = None
    for n, stride in zip(x.shape, x.strides):
        if n > 1:
            lengths.append(n * lengths.pop() if last == n * stride else n)
            last = stride
    return [1] * (4 - len(lengths)) + lengths


def channels_last(x: Array) -> Array:
    """View (B, C, ...) as (B, ..., C)."""
    return x.transpose(0, *range(2, x.ndim), 1)


def channels_first(x: Array) -> Array:
    """View (B, ..., C) as (B, C, ...)."""
    return x.transpose(0, x.ndim - 1, *range(1, x.ndim - 1))


class MemoryOrder(NamedTuple):
    """How a kernel sees the arrays of one shape: transposed by `axes` to `shape`, then dense as `seen_as`."""

    axes: tuple[int, ...]
    inverse: tuple[int, ...]  # of `axes`
    shape: tuple[int, ...]
    seen_as: tuple[int, ...]

    def view(self, x: Array) -> Array:
        """Return `x` in this order; it is copied if its own differs."""
        return dense(x.transpose(self.axes)).reshape(self.seen_as)

    def restore(self, y: Array, dtype: np.dtype) -> Array:
        """Undo `view`."""
        return y.astype(dtype, copy=False).reshape(self.shape).transpose(self.inverse)


def _order(shape: tuple[int, ...], axes: tuple[int, ...], cuts: Sequence[int]) -> MemoryOrder:
    """Return the order that joins these axes, except before the positions `cuts`."""
    moved = tuple(shape[axis] for axis in axes)
    seen_as = tuple(math.prod(moved[start:stop]) for start, stop in itertools.pairwise([0, *cuts, None]))
    return MemoryOrder(axes, tuple(axes.index(i) for i in range(len(axes))), moved, seen_as)


@cached
def _in_memory(shape: tuple[int, ...], strides: tuple[int, ...] | None, axis: int | None) -> MemoryOrder:
    axes = tuple(range(len(shape)))
    if strides is not None:
        axes = tuple(sorted(axes, key=lambda i: -abs(strides[i])))
    return _order(shape, axes, () if axis is None else (axes.index(axis), axes.index(axis) + 1))


def memory_order(x: Array, axis: int | None = None) -> MemoryOrder:
    """Return the order that copies nothing of x. With `axis` it is (outer, that axis, inner), else flat."""
    return _in_memory(x.shape, None if x.flags.c_contiguous else x.strides, axis)


@cached
def _as_columns(
    shape: tuple[int, ...], features: tuple[int, ...], axes: tuple[int, ...] | None
) -> MemoryOrder:
    samples = axes or tuple(i for i in range(len(shape)) if i not in features)
    return _order(shape, samples + features, (len(samples),))


def column_order(x: Array, features: Sequence[int]) -> MemoryOrder:
    """Return the order of a (samples, features) matrix, for kernels with a value for each feature."""
    # With no features any order will do, so take that which copies nothing.
    return _as_columns(x.shape, tuple(features), None if features else memory_order(x).axes)


def vector(values: Array | float, length: int, like: Array) -> Array:
    """Return a number, or an array of one or `length` values, as a vector to read beside `like`."""
    if type(values) is np.ndarray and values.shape == (length,) and values.dtype is like.dtype:
        return dense(values)
    out = get_array_module(like).empty(length, like.dtype)
    out[...] = values if isinstance(values, (int, float)) else values.reshape(-1)
    return out


@cached
def moved_axes(ndim: int, source: int, target: int) -> tuple[int, ...]:
    """Return the transposition that moves one axis."""
    axes = list(range(ndim))
    axes.insert(target % ndim, axes.pop(source))
    return tuple(axes)


def move_axis(x: Array, source: int, target: int) -> Array:
    """`numpy.moveaxis` for one axis, at a fraction of its cost."""
    if source == target or (source - target) % x.ndim == 0:
        return x
    return x.transpose(moved_axes(x.ndim, source, target))
