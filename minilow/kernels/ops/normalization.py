"""The passes of normalisation: down the columns of dense (samples, features) matrices, or along rows."""

import math

import numpy as np

from minilow.cuda import Array, get_array_module
from minilow.kernels.device import memory
from minilow.kernels.device.dispatch import backend
from minilow.kernels.layout import dense


def column_sums(x: Array, center: Array, g: Array = None) -> Array:
    """Return Σ g and Σ g·(x − center) per column, in float64; g is x − center by default."""
    out = get_array_module(x).empty((2, x.shape[1]), np.float64)
    backend(x).column_sums(x, center, g, out)
    return out


def column_totals(g: Array) -> Array:
    """Return the sum of `g` over every axis but the last, in float64."""
    rows = _rows(g)
    return column_sums(rows, get_array_module(g).zeros(g.shape[-1], rows.dtype))[0]


def moments(x: Array) -> tuple[Array, Array]:
    """Return each column's mean and biased variance, in float64, from one pass."""
    # Summing about a rough mean keeps the variance from cancelling when the mean is large.
    sample = x[:: -(-len(x) // 31)]
    center = sample.sum(axis=0) / float(len(sample))
    sums = column_sums(x, center)
    sums /= float(len(x))
    mean, variance = sums[0], sums[1]  # about the center, so far
    variance -= mean * mean
    mean += center
    return mean, get_array_module(x).maximum(variance, 0.0)


def blend(
    x: Array, center: Array, slope: Array, offset: Array, g: Array = None, g_slope: Array = None
) -> Array:
    """Return (x − center)·slope + offset + g·g_slope, with one coefficient per column.

    center is dense, and has the dtype of x.
    """
    out = memory.empty(x.shape, x.dtype, x)
    slope, offset = slope.astype(x.dtype, "C"), offset.astype(x.dtype, "C")
    g_slope = None if g is None else g_slope.astype(x.dtype, "C")
    backend(x).blend(x, center, slope, offset, g, g_slope, out)
    return out


def _rows(x: Array) -> Array:
    return dense(x).reshape(math.prod(x.shape[:-1]), x.shape[-1])


def normalize_rows(eps: float, x: Array, gamma: Array, beta: Array = None) -> tuple[Array, Array]:
    """Return the layer norm over the last axis, or without beta the RMS norm, and each row's statistics."""
    xp, rows = get_array_module(x), _rows(x)
    out, statistics = memory.empty(rows.shape, rows.dtype, x), xp.zeros((len(rows), 2), rows.dtype)
    if out.size:
        backend(rows).normalize_rows(
            rows, dense(gamma), beta if beta is None else dense(beta), eps, out, statistics
        )
    return out.reshape(x.shape).astype(x.dtype, copy=False), statistics


def normalize_rows_gradients(
    x: Array, g: Array, gamma: Array, statistics: Array, centred: bool
) -> list[Array]:
    """Return the gradient of x, and in float64 those of gamma and beta."""
    xp, rows = get_array_module(x), _rows(x)
    gx, sums = memory.empty(rows.shape, rows.dtype, x), xp.zeros((2, rows.shape[1]), np.float64)
    if gx.size:
        backend(rows).normalize_rows_gradient(rows, _rows(g), dense(gamma), statistics, centred, gx, sums)
    return [gx.reshape(x.shape), sums[1], sums[0]]
