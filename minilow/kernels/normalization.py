"""The passes of batch normalisation, on dense (samples, features) matrices."""

import math

import numpy as np

from minilow.cuda import Array, get_array_module
from minilow.kernels.dispatch import backend
from minilow.kernels.layout import dense


def column_sums(x: Array, center: Array, g: Array = None) -> Array:
    """Return Σ g and Σ g·(x − center) per column, in float64; g is x − center by default."""
    out = get_array_module(x).empty((2, x.shape[1]), np.float64)
    backend(x).column_sums(x, center, g, out)
    return out


def column_totals(g: Array) -> Array:
    """Return the sum of `g` over every axis but the last, in float64."""
    rows = dense(g).reshape(math.prod(g.shape[:-1]), g.shape[-1])
    return column_sums(rows, get_array_module(g).zeros(g.shape[-1], rows.dtype))[0]


def moments(x: Array) -> tuple[Array, Array]:
    """Return each column's mean and biased variance, in float64, from one pass."""
    # Summing about a rough mean keeps the variance from cancelling when the mean is large.
    center = x[:: -(-len(x) // 31)].mean(axis=0)
    shift, square = column_sums(x, center) / len(x)
    return center + shift, get_array_module(x).maximum(square - shift * shift, 0)


def blend(
    x: Array, center: Array, slope: Array, offset: Array, g: Array = None, g_slope: Array = None
) -> Array:
    """Return (x − center)·slope + offset + g·g_slope, with one coefficient per column."""
    out = get_array_module(x).empty(x.shape, x.dtype)
    center, slope, offset, g_slope = (
        None if v is None else v.astype(x.dtype, order="C", copy=False)
        for v in (center, slope, offset, g_slope)
    )
    backend(x).blend(x, center, slope, offset, g, g_slope, out)
    return out
