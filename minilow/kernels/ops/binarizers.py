"""Binarisers that return floats, and their gradients, for arrays of any layout and float dtype."""

import numpy as np

from minilow.cuda import Array, get_array_module
from minilow.kernels.device import memory
from minilow.kernels.device.dispatch import backend
from minilow.kernels.layout import MemoryOrder, column_order, dense, memory_order, vector
from minilow.kernels.reference.binarizers import CHUNK, SURROGATES

Level = Array  # a number, or an array with one value or one per channel


def _channels(x: Array, axis: int | None) -> tuple[MemoryOrder, Array]:
    order = memory_order(x, axis)
    seen = order.view(x)
    return order, seen.reshape(1, 1, x.size) if axis is None else seen


def binarize(
    x: Array, threshold: Level, strict: bool, low: Level, high: Level, axis: int | None = None
) -> Array:
    """Return high where x > threshold (≥ unless `strict`), else low. Channels run along `axis`."""
    order, seen = _channels(x, axis)
    out = memory.empty(seen.shape, seen.dtype, x)
    threshold, low, high = (vector(level, seen.shape[1], seen) for level in (threshold, low, high))
    backend(seen).binarize(seen, threshold, strict, low, high, out)
    return order.restore(out, x.dtype)


def mean_magnitude(x: Array, per_row: bool) -> Array:
    """Return mean |x| over each slice along axis 0, or (with shape (1,)) over everything."""
    rows = _channels(x, 0 if per_row else None)[1]
    if len(rows) == 1:
        rows = rows[0]
    else:
        rows = rows.swapaxes(0, 1).copy(order="C").reshape(rows.shape[1], rows.shape[0] * rows.shape[2])
    sums = get_array_module(x).empty((len(rows), -(-rows.shape[1] // CHUNK)), rows.dtype)
    backend(rows).abs_sums(rows, sums)
    if sums.shape[1] == 1 and type(x) is np.ndarray and x.dtype == sums.dtype:
        return sums.ravel() / float(rows.shape[1])  # which rounds as a division in float64 does
    return (sums.sum(axis=1, dtype=np.float64) / max(rows.shape[1], 1)).astype(x.dtype)


def surrogate(x: Array, g: Array, name: str, clip: float, factor: float, overwrite: bool = False) -> Array:
    """Return g·factor·D(x) for the surrogate `name`. It may `overwrite` g."""
    return _surrogate(column_order(x, ()), x, g, None, name, clip, factor, overwrite)[0]


def shifted_surrogate(
    x: Array, g: Array, threshold: Array, name: str, clip: float, overwrite: bool
) -> tuple[Array, Array]:
    """Return g·D(x − threshold), with channels on axis 1, and in float64 its sum in each channel."""
    return _surrogate(column_order(x, (1,)), x, g, dense(threshold), name, clip, 1, overwrite)


def _surrogate(
    columns: MemoryOrder,
    x: Array,
    g: Array,
    threshold: Array,
    name: str,
    clip: float,
    factor: float,
    over: bool,
) -> tuple[Array, Array]:
    rows, xp = columns.view(x), get_array_module(x)
    weights = columns.view(g).astype(rows.dtype, copy=False)
    out = weights if over else memory.empty(rows.shape, rows.dtype, x)
    sums = None if threshold is None else xp.empty((1, rows.shape[1]), np.float64)
    settings = SURROGATES.index(name), float(clip), float(factor)
    backend(rows).surrogate(rows, weights, threshold, *settings, out, sums)
    return columns.restore(out, g.dtype), None if sums is None else sums[0]


def threshold_gradient(x: Array, g: Array, threshold: Array, scale: Array) -> tuple[Array, Array, Array]:
    """Return gx, gs and gt of y = s·[x > threshold], with channels on axis 1; gs and gt are float64."""
    xp = get_array_module(x)
    order, seen = _channels(x, 1)
    gx, sums = memory.empty(seen.shape, seen.dtype, x), xp.empty((2, seen.shape[1]), np.float64)
    levels = vector(threshold, seen.shape[1], seen), vector(scale, 1, seen)
    backend(seen).threshold_gradient(seen, order.view(g).astype(seen.dtype, copy=False), *levels, gx, sums)
    return order.restore(gx, g.dtype), sums[0].sum(), sums[1]
