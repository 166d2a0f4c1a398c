"""The passes of normalisation: down the columns of dense (samples, features) matrices, or along rows."""

import functools
import math
from collections.abc import Callable, Sequence

import numpy as np

from minilow.cuda import Array, get_array_module
from minilow.kernels import reference
from minilow.kernels.device import memory
from minilow.kernels.device.dispatch import backend, cpu
from minilow.kernels.layout import dense
from minilow.kernels.ops.fused_norm import MaskedGradient


def column_sums(x: Array, center: Array, g: Array = None) -> Array:
    """Return Σ g and Σ g·(x − center) per column, in float64; g is x − center by default."""
    out = get_array_module(x).empty((2, x.shape[1]), np.float64)
    backend(x).column_sums(x, center, g, out)
    return out


def column_totals(g: Array) -> Array:
    """Return the sum of `g` over every axis but the last, in float64."""
    rows = _rows(g)
    return column_sums(rows, get_array_module(g).zeros(g.shape[-1], rows.dtype))[0]


def _fused(name: str, x: Array, vectors: Sequence[Array]) -> Callable[..., None]:
    """Return a native kernel if it takes these vectors, else its reference on the passes that x has."""
    kernels = backend(x)
    native = kernels is cpu().native and x.shape[1] > 1  # NumPy sums a lone column in another order
    for v in vectors:
        native = native and (v is None or (v.dtype is x.dtype and v.ndim == 1 and v.flags.carray))
    if native:
        return getattr(kernels, name)
    return functools.partial(getattr(reference, name), column_sums=kernels.column_sums, affine=kernels.affine)


def normalize_columns(
    x: Array,
    gamma: Array,
    beta: Array,
    eps: float,
    decay: float,
    averages: tuple[Array, Array],
    needs_output: bool,
) -> tuple[Array, Array, Array]:
    """Return the batch norm of x or None, and the mean and the factors for its gradients.

    It updates the running `averages` of the mean and the variance.
    """
    xp, out = get_array_module(x), memory.empty(x.shape, x.dtype, x) if needs_output else None
    mean, factors = xp.empty(x.shape[1], x.dtype), xp.empty((2, x.shape[1]), np.float64)
    kernel = _fused("normalize_columns", x, (gamma, beta, *averages))
    kernel(x, gamma, beta, eps, decay, *averages, mean, factors, out)
    return out, mean, factors


def normalize_columns_gradients(
    x: Array,
    g: Array | MaskedGradient,
    mean: Array,
    factors: Array,
    needs_gx: bool,
    absmax: Array,
    dtypes: Sequence[np.dtype],
) -> tuple[Array, Array, Array]:
    """Return the gradient of x or None, and those of gamma and beta in their `dtypes`.

    Unless it is None, `absmax` gets the greatest magnitude in each column of the first.
    """
    xp, gx = get_array_module(x), None
    mask: tuple[Array, ...] = None, 0, 0, None
    if isinstance(g, MaskedGradient):
        mask = g.norm.beta, *g.bounds, g.sums
        gx = g.g if g.may_overwrite and needs_gx else None
        g = g.g
    if needs_gx and gx is None:
        gx = memory.empty(x.shape, x.dtype, x)
    vectors = xp.empty(len(mean), dtypes[0]), xp.empty(len(mean), dtypes[1])
    _fused("normalize_columns_gradient", x, vectors)(x, g, mean, factors, *mask, gx, absmax, *vectors)
    return gx, *vectors


def affine(x: Array, center: Array, slope: Array, offset: Array) -> Array:
    """Return (x − center)·slope + offset, with one coefficient per column. center has the dtype of x."""
    out = memory.empty(x.shape, x.dtype, x)
    backend(x).affine(x, center, slope.astype(x.dtype, "C"), offset.astype(x.dtype, "C"), None, None, out)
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
