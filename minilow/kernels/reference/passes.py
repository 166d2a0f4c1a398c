"""Sums and copies, the passes of batch normalisation, PReLU and Adam, and the counter-based generator."""

from collections.abc import Callable

import numpy as np

from minilow.cuda import Array, get_array_module


def add(a: Array, b: Array, out: Array) -> None:
    """out = a + b, on flat arrays. CPU only."""
    out[...] = a + b


def multiply(a: Array, b: Array, out: Array) -> None:
    """out = a·b, on flat arrays. CPU only."""
    out[...] = a * b


def divide(x: Array, divisor: Array) -> None:
    """Divide each row of x (R, C), in place, by its divisor (R,). CPU only."""
    x /= divisor[:, None]


def gather(x: Array, out: Array) -> None:
    """Copy x, which has four axes and any strides, into out, whose last axis is contiguous. CPU only."""
    out[...] = x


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
    unbiased variance. CPU only: another backend runs this code, on its own `column_sums` and `affine`.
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


def normalize_columns_gradient(
    x: Array,
    g: Array,
    mean: Array,
    factors: Array,
    gx: Array,
    ggamma: Array,
    gbeta: Array,
    column_sums: Callable[..., None] = column_sums,
    affine: Callable[..., None] = affine,
) -> None:
    """The gradients of `normalize_columns`, from its mean and factors. gx may be None. CPU only, likewise."""
    sums = get_array_module(x).empty(factors.shape, np.float64)
    column_sums(x, mean, g, sums)
    inverse, slope = factors
    moment = sums[1] * inverse
    ggamma[...] = moment
    gbeta[...] = sums[0]
    if gx is not None:
        share = slope / -float(len(x))
        of_x, offset, of_g = (v.astype(x.dtype) for v in (share * moment * inverse, share * sums[0], slope))
        affine(x, mean, of_x, offset, g, of_g, gx)


def prelu(x: Array, slope: Array, shift_in: Array, shift_out: Array, out: Array) -> None:
    """out (R, C) = (u if u > 0 else slope·u) + shift_out, for u = x − shift_in. The rest are (C,)."""
    u = x - shift_in
    out[...] = get_array_module(x).where(u > 0, u, slope * u) + shift_out


def prelu_gradient(
    x: Array, g: Array, slope: Array, shift_in: Array, strict: bool, gx: Array, sums: Array
) -> None:
    """The gradients of `prelu`: gx, and in sums (3, C), float64, those of slope, shift_in and shift_out.

    The slope applies at u = 0 if `strict`.
    """
    xp, u = get_array_module(x), x - shift_in
    above = u > 0 if strict else u >= 0
    gx[...] = xp.where(above, g, slope * g)
    for row, terms in zip(sums, (xp.where(above, 0, g * u), -gx, g)):
        row[...] = terms.sum(axis=0, dtype=np.float64)


def adam(
    p: Array,
    g: Array,
    m: Array,
    v: Array,
    step_size: float,
    rate1: float,
    rate2: float,
    eps: float,
    decay: float,
    low: float,
    high: float,
) -> None:
    """One Adam step, in place, on flat arrays; the rates are 1 − β. The clip to [low, high] keeps NaN."""
    xp = get_array_module(p)
    m += rate1 * (g - m)
    v += rate2 * (g * g - v)
    p[...] = xp.clip(p - (step_size * m / (xp.sqrt(v) + eps) + decay * p), low, high)


def uniform(key: int, out: Array) -> None:
    """Fill flat out with multiples of 2⁻²⁴ in [0, 1): element i is a hash of the 64-bit key and i."""
    index = get_array_module(out).arange(out.size, dtype=np.uint64)
    low, high = index.astype(np.uint32), (index >> np.uint64(32)).astype(np.uint32)
    bits = _mix(_mix(low + np.uint32(key & 0xFFFFFFFF)) ^ (high + np.uint32(key >> 32)))
    out[...] = (bits >> np.uint32(8)).astype(np.float32) * np.float32(2**-24)


def _mix(h: Array) -> Array:
    """The finaliser of MurmurHash3 (Austin Appleby)."""
    h = (h ^ (h >> np.uint32(16))) * np.uint32(0x85EBCA6B)
    h = (h ^ (h >> np.uint32(13))) * np.uint32(0xC2B2AE35)
    return h ^ (h >> np.uint32(16))
