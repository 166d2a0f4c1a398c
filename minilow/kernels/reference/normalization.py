"""Batch normalisation of (R, C) matrices, and its gradient fused with those of what follows it."""

import bisect
from collections.abc import Callable

import numpy as np

from minilow.cuda import Array, get_array_module


def column_sums(x: Array, center: Array, g: Array, out: Array) -> None:
    """out (2, C), float64 = Σ g and Σ g·d down the columns of (R, C), with d = x − center; g=None is d."""
    d = x - center
    g = d if g is None else g
    out[0] = g.sum(axis=0, dtype=np.float64)
    out[1] = (g * d).sum(axis=0, dtype=np.float64)


def affine(
    x: Array, center: Array, slope: Array, offset: Array, g: Array, g_slope: Array, out: Array
) -> None:
    """out (R, C) = (x − center)·slope + offset, plus g·g_slope unless both are None. The rest are (C,)."""
    out[...] = (x - center) * slope + offset
    if g is not None:
        out += g * g_slope


def normalize_columns(
    x: Array,
    gamma: Array,
    beta: Array,
    eps: float,
    decay: float,
    running_mean: Array,
    running_var: Array,
    center: Array,
    factors: Array,
    out: Array,
    column_sums: Callable[..., None] = column_sums,
    affine: Callable[..., None] = affine,
) -> None:
    """out (R, C) = gamma·(x − mean)/√(var + eps) + beta, with each column's mean and biased variance.

    center (C,) gets the mean, and factors (2, C), float64, get 1/√(var + eps) and gamma
    times that. If R > 1, the running statistics, each (C,) or None, move towards the mean and the
    unbiased variance. out may be None. CPU only: another backend runs this code, on its own `column_sums`
    and `affine`.
    """
    xp, count = get_array_module(x), float(len(x))
    with np.errstate(over="ignore", invalid="ignore"):  # an overflow shows in the output
        # Summing about a rough mean keeps the variance from cancelling when the mean is large.
        sample = x[:: -(-len(x) // 31)]
        center[...] = sample.sum(axis=0) / float(len(sample))
        column_sums(x, center, None, factors)
        shift, square = factors / count
        mean = shift + center
        variance = xp.maximum(square - shift * shift, 0.0)
        if count > 1:
            _average(decay, (running_mean, mean), (running_var, variance * (count / (count - 1))))
        center[...] = mean
        factors[0] = 1 / xp.sqrt(variance + eps)
        factors[1] = gamma * factors[0]
        if out is not None:
            affine(x, center, factors[1].astype(x.dtype), beta.astype(x.dtype), None, None, out)


def _average(decay: float, *pairs: tuple[Array, Array]) -> None:
    """Move each running statistic towards its value, in the columns where all of them stay finite."""
    xp, updates, finite = get_array_module(pairs[0][1]), [], True
    for old, value in pairs:
        if old is not None:
            new = (decay * old + (1 - decay) * value.reshape(old.shape)).astype(old.dtype)
            finite = xp.isfinite(new) & finite
            updates.append((old, new))
    for old, new in updates:
        old[...] = xp.where(finite, new, old)


def mask_by_norm(
    x: Array, g: Array, center: Array, slope: Array, beta: Array, low: float, high: float, out: Array
) -> None:
    """out (R, C) = g where low ≤ u ≤ high, else 0, with u = (x − center)·slope + beta. CPU only."""
    with np.errstate(all="ignore"):
        u = (x - center) * slope + beta
    out[...] = np.where((u >= low) & (u <= high), g, 0)


def step_gradient(
    x: Array, g: Array, step: float, zero: float, low: int, high: int, gx: Array, sums: Array
) -> None:
    """`levels_gradient` for one step, whose sums (1, C), float64, run down the columns. CPU only."""
    with np.errstate(all="ignore"):
        v = x / step + zero
        inside = (v >= low) & (v <= high)
        terms = g * (np.clip(np.rint(v), low, high) - np.where(inside, v, np.float32(zero)))
        sums[0] = terms.sum(axis=0, dtype=np.float64)
    gx[...] = np.where(inside, g, 0)


def step_gradient_by_norm(
    x: Array,
    g: Array,
    center: Array,
    slope: Array,
    beta: Array,
    floor: float,
    ceiling: float,
    step: float,
    zero: float,
    low: int,
    high: int,
    bounds: Array,
    sums: Array,
) -> None:
    """`step_gradient` at clamp(u, floor, ceiling), with u as in `mask_by_norm`. CPU only.

    In place of gx, bounds (2,) gets the least and the greatest u at which that is g. Row 2 of sums (3, C) is
    the step's. The others are the `column_sums` of the part of gx for which floor < u < ceiling.
    """

    def level(u: np.float32) -> np.float32:
        return np.clip(u, floor, ceiling) / np.float32(step) + np.float32(zero)

    with np.errstate(all="ignore"):
        bounds[0] = _least_where(lambda u: level(u) >= low)
        bounds[1] = -_least_where(lambda u: level(-u) <= high)
        u, gx = (x - center) * slope + beta, np.empty_like(g)
        step_gradient(np.clip(u, floor, ceiling), g, step, zero, low, high, gx, sums[2:])
        column_sums(x, center, np.where((u > floor) & (u < ceiling), gx, 0), sums[:2])


def _least_where(holds: Callable[[np.float32], np.bool_]) -> np.float32:
    """Return the least float32 for which something holds that, further up, stays true."""

    def at(rank: int) -> np.float32:
        return np.uint32(rank if rank >= 0 else 2**31 - rank).view(np.float32)

    infinity = 0x7F800000
    ranks = range(-infinity, infinity)
    return at(bisect.bisect_left(ranks, True, key=lambda rank: bool(holds(at(rank)))) - infinity)


def normalize_columns_gradient(
    x: Array,
    g: Array,
    mean: Array,
    factors: Array,
    beta: Array,
    low: float,
    high: float,
    sums: Array,
    gx: Array,
    absmax: Array,
    ggamma: Array,
    gbeta: Array,
    column_sums: Callable[..., None] = column_sums,
    affine: Callable[..., None] = affine,
) -> None:
    """The gradients of `normalize_columns`, from its mean and factors. CPU only, likewise.

    Unless beta is None, g first goes through `mask_by_norm`. sums is None or the `column_sums` of that. gx
    may be g or None. absmax is None, or gets the greatest magnitude in each column of gx.
    """
    xp, (inverse, slope) = get_array_module(x), factors
    if beta is not None:
        given, g = g, np.empty_like(g)
        mask_by_norm(x, given, mean, slope.astype(x.dtype), beta, low, high, g)
    if sums is None:
        sums = xp.empty(factors.shape, np.float64)
        column_sums(x, mean, g, sums)
    moment = sums[1] * inverse
    ggamma[...] = moment
    gbeta[...] = sums[0]
    if gx is None:
        return
    share = slope / -float(len(x))
    of_x, offset, of_g = (v.astype(x.dtype) for v in (share * moment * inverse, share * sums[0], slope))
    affine(x, mean, of_x, offset, g.copy() if g is gx else g, of_g, gx)
    if absmax is not None:
        absmax[...] = abs(gx).max(axis=0)
