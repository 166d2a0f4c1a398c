"""Rounding of arrays of any layout and float dtype to whole multiples of a step, as floats or as codes.

A `step` has one value, or the shape of some leading axes of x. A `zero` is None or has the step's shape.
"""

import math
from collections.abc import Callable

import numpy as np

from minilow.cuda import Array, get_array_module
from minilow.kernels import nan_flags
from minilow.kernels.device import memory
from minilow.kernels.device.dispatch import backend
from minilow.kernels.integers import IntMatrix
from minilow.kernels.layout import (
    MemoryOrder,
    column_order,
    dense,
    is_large,
    memory_order,
    suits_column_passes,
)
from minilow.kernels.reference.binarizers import CHUNK
from minilow.kernels.reference.formats import STOCHASTIC
from minilow.kernels.reference.rounding import Levels

_BYTE = np.dtype(np.uint8)


def _rows(x: Array, count: int) -> Array:
    return x.reshape(count, x.size // (count or 1))


def _flat(values: Array, like: Array) -> Array:
    return None if values is None else values.astype(like.dtype, copy=False).ravel()


def _for_rows(values: Array, ones: tuple[int, ...]) -> Array:
    if values is None:
        return None
    return values.astype(np.float32, copy=False).reshape(values.shape + ones[values.ndim :])


def _order(x: Array, stays: bool) -> MemoryOrder:
    """Return the order of x's memory if the layout `stays`, else C order."""
    return memory_order(x if stays or x.flags.c_contiguous else np.broadcast_to(False, x.shape))


def peaks(x: Array, axes: int) -> Array:
    """Return max|x| over all but the first `axes` axes; with shape (1,) if that is 0."""
    shape = x.shape[:axes] or (1,)
    rows = _rows(dense(x) if axes or x.flags.c_contiguous else memory_order(x).view(x), math.prod(shape))
    out = get_array_module(x).empty(len(rows), rows.dtype)
    backend(rows).row_absmax(rows, out)
    return out.reshape(shape)


def to_values(x: Array, levels: Levels, step: Array, zero: Array = None, key: int = 0) -> Array:
    """Return step·(n − zero) in the dtype of x, where n is the level that x·gain/step + zero rounds to."""
    xp, order = get_array_module(x), _order(x, step.size == 1 and levels.rounding != STOCHASTIC)
    rows = _rows(order.view(x), step.size)
    out, flags = memory.empty(rows.shape, rows.dtype, x), xp.empty(len(rows), rows.dtype)
    backend(rows).round_to_levels(rows, _flat(step, rows), _flat(zero, rows), levels, key, out, None, flags)
    return order.restore(out, x.dtype)


def to_multiples(x: Array, step: Array) -> Array:
    """Return step·round(x/step). A zero point that `to_codes` adds to this comes after the rounding."""
    return to_values(x, Levels(-(2**24), 2**24), step)


def to_codes(x: Array, levels: Levels, step: Array = None, zero: Array = None, key: int = 0) -> IntMatrix:
    """Return those values as an IntMatrix. x has two axes or more, and the levels fit a byte.

    With no step, there is no scale.
    """
    x = dense(x)
    return encoder(x, levels, step, zero)(x, key)


def encoder(like: Array, levels: Levels, step: Array, zero: Array) -> Callable[[Array, int], IntMatrix]:
    """Return `to_codes` as a function of (x, key), for dense x of the device, dtype and ndim of `like`."""
    xp, kernel, single = get_array_module(like), backend(like).round_to_levels, (1,) * (like.ndim - 1)
    steps, zeros = xp.ones(1, like.dtype) if step is None else _flat(step, like), _flat(zero, like)
    scale, zero, span = _for_rows(step, single), _for_rows(zero, single), levels[:2]
    dtype, no_nan = np.dtype(np.int8 if levels.low < 0 else np.uint8), nan_flags.clear_flag(len(single))

    def encode(x: Array, key: int) -> IntMatrix:
        codes = memory.empty(x.shape, _BYTE, x)
        # Long runs are quicker, and seldom hold a NaN. On a GPU, finding that out would mean waiting.
        if xp is np and (count := len(steps)):
            flags, runs = np.empty(count, x.dtype), (count, x.size // count)
            kernel(x.reshape(runs), steps, zeros, levels, key, None, codes.reshape(runs), flags)
            if nan_flags.none_set(flags):
                return IntMatrix.unchecked(codes.view(dtype), span, scale, zero, no_nan)
        flags = xp.empty(math.prod(x.shape[:-1]), x.dtype)
        kernel(_rows(x, len(flags)), steps, zeros, levels, key, None, _rows(codes, len(flags)), flags)
        flags = flags.astype(np.float32, copy=False).reshape(x.shape[:-1])
        return IntMatrix.unchecked(codes.view(dtype), span, scale, zero, flags)

    return encode


def product_codes(
    x: np.ndarray, outer: Array, inner: Array, absmax: Array, levels: Levels, key: int
) -> IntMatrix:
    """Return `to_codes` of x·(outer·inner), whose peak is the highest level, without making that product.

    x is not empty. outer has one value or the shape of some leading axes, and inner one or the last axis's.
    absmax is None, or the greatest magnitude of x for each place on that axis.
    """
    rows, step = dense(x).reshape(-1, x.shape[-1]), np.empty(1, np.float32)
    codes, single = memory.empty(rows.shape, np.uint8), (1,) * (x.ndim - 1)
    factors = outer.ravel(), inner.ravel(), absmax, levels.high, levels.rounding == STOCHASTIC
    backend(rows).round_product(rows, *factors, key, codes, step)
    step, flags = step.reshape(single), nan_flags.clear_flag(len(single))
    return IntMatrix.unchecked(codes.view(np.int8).reshape(x.shape), levels[:2], step, None, flags)


def gradients(
    x: Array, g: Array, levels: Levels, step: Array, zero: Array = None, overwrite: bool = False
) -> tuple[Array, Array]:
    """Return the gradient of x, and in float64 that of the flat step, given that of `to_values`.

    With v = x/step + zero, the first is g where low ≤ v ≤ high, else 0. It may `overwrite` g.
    """
    if step.size == 1 and is_large(x) and x.ndim > 1 and g.dtype == x.dtype:
        axis = memory_order(x).axes[-1]
        if suits_column_passes((x.size // x.shape[axis], x.shape[axis])):
            return _gradients_by_columns(x, g, column_order(x, [axis]), levels, step, zero, overwrite)
    xp, order = get_array_module(x), _order(x, step.size == 1)
    rows = _rows(order.view(x), step.size)
    weights = order.view(g).astype(rows.dtype, copy=False).reshape(rows.shape)
    gx = weights if overwrite else memory.empty(rows.shape, rows.dtype, x)
    sums = xp.empty((len(rows), -(-rows.shape[1] // CHUNK)), rows.dtype)
    backend(rows).levels_gradient(rows, weights, _flat(step, rows), _flat(zero, rows), *levels[:2], gx, sums)
    return order.restore(gx, g.dtype), sums.sum(axis=1, dtype=np.float64)


def _gradients_by_columns(
    x: np.ndarray,
    g: np.ndarray,
    order: MemoryOrder,
    levels: Levels,
    step: Array,
    zero: Array,
    overwrite: bool,
) -> tuple[Array, Array]:
    """These sums are taken in the order of `fused_norm.py`, so that fusing changes no bit."""
    rows, weights = order.view(x), order.view(g)
    gx = weights if overwrite else memory.empty(rows.shape, rows.dtype)
    sums = np.empty((1, rows.shape[1]))
    rounding = step.item(), 0 if zero is None else zero.item(), *levels[:2]
    backend(rows).step_gradient(rows, weights, *rounding, gx, sums)
    return order.restore(gx, g.dtype), sums.sum(axis=1)
