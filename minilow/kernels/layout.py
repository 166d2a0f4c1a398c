"""Views that present an array of any strides in the dense form that a kernel wants."""

import math
from collections.abc import Sequence

import numpy as np

from minilow.cuda import Array, get_array_module
from minilow.kernels.device import memory
from minilow.kernels.device.caches import cached
from minilow.kernels.device.dispatch import backend

_FLOAT = np.dtype(np.float32)


def working(x: Array) -> Array:
    """Return `x` as aligned native float32, or as float64 if it is that wide."""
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


@cached
def _inverse(*axes: int) -> tuple[int, ...]:
    return tuple(axes.index(i) for i in range(len(axes)))


@cached
def _slowest_first(strides: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(sorted(range(len(strides)), key=lambda i: -abs(strides[i])))


class MemoryOrder:
    """The axes of an array from slowest to fastest, so that an elementwise pass copies nothing.

    With `axis`, arrays are seen as (outer, that axis, inner); without, as flat.
    """

    def __init__(self, x: Array, axis: int | None = None) -> None:
        self.axes = tuple(range(x.ndim)) if x.flags.c_contiguous else _slowest_first(x.strides)
        self.shape = x.transpose(self.axes).shape
        self.seen_as: tuple[int, ...] = (x.size,)
        if axis is not None:
            at = self.axes.index(axis)
            self.seen_as = (math.prod(self.shape[:at]), self.shape[at], math.prod(self.shape[at + 1 :]))

    def view(self, x: Array) -> Array:
        """Return `x`, which has the first array's shape, in this order; it is copied if its own differs."""
        return dense(x.transpose(self.axes)).reshape(self.seen_as)

    def restore(self, y: Array, dtype: np.dtype) -> Array:
        """Undo `view`."""
        return y.astype(dtype, copy=False).reshape(self.shape).transpose(_inverse(*self.axes))


class Columns:
    """Sees arrays of one shape as dense (samples, features) matrices, for passes with a value per feature.

    Attributes:
        features: The lengths of the feature axes.
    """

    def __init__(self, x: Array, axes: Sequence[int]) -> None:
        # With no features any order will do, so take that which copies nothing.
        self.order = (*[i for i in range(x.ndim) if i not in axes], *axes) if axes else MemoryOrder(x).axes
        self.shape = x.transpose(self.order).shape
        split = x.ndim - len(axes)
        self.features = self.shape[split:]
        self.seen_as = math.prod(self.shape[:split]), math.prod(self.features)

    def view(self, x: Array) -> Array:
        """Return the matrix, which is a copy unless the features are last in memory."""
        return dense(x.transpose(self.order)).reshape(self.seen_as)

    def restore(self, y: Array, dtype: np.dtype) -> Array:
        """Undo `view`."""
        return y.astype(dtype, copy=False).reshape(self.shape).transpose(_inverse(*self.order))

    def gradient(self, sums: Array, like: Array) -> Array:
        """Return a sum for each column as the gradient of the parameter `like`."""
        return sums.astype(like.dtype).reshape(like.shape)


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
