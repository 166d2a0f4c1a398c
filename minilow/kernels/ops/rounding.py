"""Rounding of arrays of any layout and float dtype to whole multiples of a step, as floats or as codes.

A `step` has one value, or the shape of some leading axes of x. A `zero` is None or has the step's shape.
"""

import math

import numpy as np

from minilow.cuda import Array, get_array_module
from minilow.kernels import nan_flags
from minilow.kernels.device import memory
from minilow.kernels.device.dispatch import backend
from minilow.kernels.integers import IntMatrix
from minilow.kernels.layout import MemoryOrder, dense, memory_order
from minilow.kernels.reference.binarizers import CHUNK
from minilow.kernels.reference.formats import STOCHASTIC
from minilow.kernels.reference.rounding import Levels


def _rows(x: Array, count: int) -> Array:
    return x.reshape(count, x.size // (count or 1))


def _flat(values: Array, like: Array) -> Array:
    return None if values is None else values.astype(like.dtype, copy=False).ravel()


def _order(x: Array, stays: bool) -> MemoryOrder:
    """Return the order of x's memory if the layout `stays`, else C order."""
    return memory_order(x if stays or x.flags.c_contiguous else np.broadcast_to(False, x.shape))


def peaks(x: Array, axes: int) -> Array:
    """Return max|x| over all but the first `axes` axes; with shape (1,) if that is 0."""
    shape = x.shape[:axes] or (1,)
    rows = _rows(dense(x) if axes or x.flags.c_contiguous else memory_order(x).view(x), math.prod(shape))
    out = get_array_module(x).empty(len(rows), rows.dtype)
    backend(rows).row_peaks(rows, out)
    return out.reshape(shape)


def to_values(x: Array, levels: Levels, step: Array, zero: Array = None, key: int = 0) -> Array:
    """Return step·(n − zero) in the dtype of x, where n is the level that x·gain/step + zero rounds to."""
    xp, order = get_array_module(x), _order(x, step.size == 1 and levels.rounding != STOCHASTIC)
    rows = _rows(order.view(x), step.size)
    out, taint = memory.empty(rows.shape, rows.dtype, x), xp.empty(len(rows), rows.dtype)
    backend(rows).round_to_levels(rows, _flat(step, rows), _flat(zero, rows), levels, key, out, None, taint)
    return order.restore(out, x.dtype)


def to_codes(x: Array, levels: Levels, step: Array = None, zero: Array = None, key: int = 0) -> IntMatrix:
    """Return those values as an IntMatrix. x has two axes or more, and the levels fit a byte.

    With no step, there is no scale.
    """
    xp, x = get_array_module(x), dense(x)
    steps, zeros = xp.ones(1, x.dtype) if step is None else _flat(step, x), _flat(zero, x)
    codes, single = memory.empty(x.shape, np.uint8, x), (1,) * (x.ndim - 1)

    def run(count: int) -> Array:
        taint = xp.empty(count, x.dtype)
        backend(x).round_to_levels(
            _rows(x, count), steps, zeros, levels, key, None, _rows(codes, count), taint
        )
        return taint.astype(np.float32, copy=False)

    # Long runs are quicker, and seldom hold a NaN. On a GPU, finding that out would mean waiting.
    if xp is np and (taint := run(len(steps))).size and (taint[0] if len(taint) == 1 else taint.min()) == 1:
        taint = taint[:1].reshape(single)
    else:
        taint = run(math.prod(x.shape[:-1])).reshape(x.shape[:-1])
    scale, zero = (
        a if a is None else a.astype(np.float32, copy=False).reshape(a.shape + single[a.ndim :])
        for a in (step, zero)
    )
    return IntMatrix.unchecked(
        codes.view(np.int8) if levels.low < 0 else codes, levels[:2], scale, zero, taint
    )


def product_codes(x: np.ndarray, outer: Array, inner: Array, levels: Levels, key: int) -> IntMatrix:
    """Return `to_codes` of x·(outer·inner), whose peak is the highest level, without making that product.

    x is not empty. outer has one value or the shape of some leading axes, and inner one or the last axis's.
    """
    rows, step = dense(x).reshape(-1, x.shape[-1]), np.empty(1, np.float32)
    codes, single = memory.empty(rows.shape, np.uint8), (1,) * (x.ndim - 1)
    factors = outer.ravel(), inner.ravel(), levels.high, levels.rounding == STOCHASTIC
    backend(rows).round_product(rows, *factors, key, codes, step)
    step, taint = step.reshape(single), nan_flags.clear_flag(len(single))
    return IntMatrix.unchecked(codes.view(np.int8).reshape(x.shape), levels[:2], step, None, taint)


def gradients(
    x: Array, g: Array, levels: Levels, step: Array, zero: Array = None, overwrite: bool = False
) -> tuple[Array, Array]:
    """Return the gradient of x, and in float64 that of the flat step, given that of `to_values`.

    With v = x/step + zero, the first is g where low ≤ v ≤ high, else 0. It may `overwrite` g.
    """
    xp, order = get_array_module(x), _order(x, step.size == 1)
    rows = _rows(order.view(x), step.size)
    weights = _rows(order.view(g).astype(rows.dtype, copy=False), step.size)
    gx = weights if overwrite else memory.empty(rows.shape, rows.dtype, x)
    sums = xp.empty((len(rows), -(-rows.shape[1] // CHUNK)), rows.dtype)
    backend(rows).levels_gradient(rows, weights, _flat(step, rows), _flat(zero, rows), *levels[:2], gx, sums)
    return order.restore(gx, g.dtype), sums.sum(axis=1, dtype=np.float64)
