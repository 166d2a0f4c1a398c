"""Rounding to a step times a whole number."""

from typing import NamedTuple

import numpy as np

from minilow.cuda import Array, get_array_module
from minilow.kernels.reference.binarizers import CHUNK
from minilow.kernels.reference.formats import ROUNDINGS, STOCHASTIC, UNSCALED, Format, to_grid
from minilow.kernels.reference.passes import uniform

OUTWARDS = len(ROUNDINGS)  # away from zero, tie or not
DRAW_PERIOD = 1024


class Levels(NamedTuple):
    """The whole numbers from `low` to `high`. What lies beyond is clamped, unless it `wraps` around."""

    low: int
    high: int
    rounding: int = 0  # an index of ROUNDINGS, or OUTWARDS
    wraps: bool = False  # their number is then a power of two
    gain: float = 1.0


def row_absmax(x: Array, out: Array) -> None:
    """out (R,) = the greatest magnitude in each row of x (R, K): NaN if there is one, and 0 if K is 0."""
    out[...] = abs(x).max(axis=1) if x.size else 0


def round_to_levels(
    x: Array,
    step: Array,
    zero: Array,
    levels: Levels,
    key: int,
    values: Array,
    codes: Array,
    nan_flags: Array,
) -> None:
    """Round v = x·gain/step + zero to a level n. Write values = (n − zero)·step, or codes = n as bytes.

    x and the output that is not None are (R, K). step and zero are (S,), and each serves R/S rows in turn. A
    step of 0 divides as 1, and zero may be None. Stochastic rounding takes the `draws` of `key`, in C order.
    nan_flags (R,) becomes NaN for a row in which some n is NaN, whose code is 0, and else 1.
    """
    xp = get_array_module(x)
    if not x.size:
        nan_flags[...] = 1
        return
    step, zero = (0 if a is None else a.repeat(len(x) // len(a))[:, None] for a in (step, zero))
    with np.errstate(all="ignore"):
        n = _whole(x * levels.gain / xp.where(step == 0, 1, step) - (0 - zero), levels.rounding, key)
        if levels.wraps:
            count = levels.high - levels.low + 1
            n = (n.astype(np.float64) % count - levels.low) % count + levels.low
        n = xp.where(n < levels.low, levels.low, xp.where(n > levels.high, levels.high, n)).astype(x.dtype)
        if values is not None:
            values[...] = (n - zero) * step
    if codes is not None:
        codes[...] = xp.where(xp.isnan(n), 0, n).astype(np.int32).astype(np.uint8)
    nan_flags[...] = xp.where(xp.isnan(n).any(axis=1), np.nan, 1)


def round_product(
    x: Array,
    outer: Array,
    inner: Array,
    absmax: Array,
    high: int,
    stochastic: bool,
    key: int,
    codes: Array,
    step: Array,
) -> None:
    """Round h = x·(outer·inner) to the levels within ±high, under step (1,) = max|h|/high. CPU only.

    x and codes are (R, C) and not empty. inner is (C,) or (1,), and each of outer (S,) serves R/S rows in
    turn. absmax is None, or the greatest magnitude in each column of x, which may spare a kernel a pass.
    """
    h = (x * (outer.repeat(len(x) // len(outer))[:, None] * inner)).reshape(1, -1)
    step[...], levels = abs(h).max() / high, Levels(-high, high, STOCHASTIC if stochastic else 0)
    round_to_levels(h, step, None, levels, key, None, codes.reshape(1, -1), step.copy())


def draws(key: int, like: Array) -> Array:
    """Return a multiple of 2⁻²⁴ in [0, 1) for each element, for one hash in every P = DRAW_PERIOD.

    With u from `uniform`, element i gets u[i % P] − u[P + i // P] modulo 1. Each is uniform and any two are
    independent, so a sum of rounded values has the mean and the variance that independent draws give it.
    """
    u = get_array_module(like).empty(DRAW_PERIOD + -(-like.size // DRAW_PERIOD), np.float32)
    uniform(key, u)
    return ((u[:DRAW_PERIOD] - u[DRAW_PERIOD:, None]) % 1).ravel()[: like.size].reshape(like.shape)


def _whole(v: Array, rounding: int, key: int) -> Array:
    xp = get_array_module(v)
    if rounding in (0, OUTWARDS):
        return xp.copysign(xp.ceil(abs(v)), v) if rounding else xp.rint(v)
    if rounding == STOCHASTIC:
        return xp.floor(v) + (v - xp.floor(v) > draws(key, v))
    return to_grid(v, 0, Format(UNSCALED, rounding, 52, 0, np.inf), None)


def levels_gradient(
    x: Array, g: Array, step: Array, zero: Array, low: int, high: int, gx: Array, sums: Array
) -> None:
    """Gradients of step·(n − zero), with n = clamp(rne(v), low, high) and v = x/step + zero.

    x, g and gx, which may be g, are (R, K). step is (R,), and so is zero unless it is None. gx = g where
    low ≤ v ≤ high, else 0. sums (R, ⌈K/CHUNK⌉) = Σ g·(n − v there, else n − zero) over runs of CHUNK columns.
    """
    xp, zero = get_array_module(x), 0 if zero is None else zero[:, None]
    with np.errstate(all="ignore"):
        v = x / step[:, None] + zero
        inside = (v >= low) & (v <= high)
        terms = g * (xp.clip(xp.rint(v), low, high) - xp.where(inside, v, zero))
        for chunk in range(sums.shape[1]):
            sums[:, chunk] = terms[:, chunk * CHUNK : (chunk + 1) * CHUNK].sum(axis=1)
    gx[...] = xp.where(inside, g, 0)
