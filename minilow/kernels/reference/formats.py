"""Rounding to floating-point, block floating-point and MX formats."""

import math
from typing import NamedTuple

import numpy as np

from minilow.cuda import Array, get_array_module
from minilow.kernels.reference.passes import uniform

UNSCALED, STRETCHED, BFP_EXPONENT, MX_EXPONENT = range(4)
SATURATE, TO_INFINITY, STAY_FINITE = range(3)  # the last clamps finite values, and keeps infinities
ROUNDINGS = ("rne", "rnaz", "rntz", "rtz", "up", "down", "stochastic")
STOCHASTIC = ROUNDINGS.index("stochastic")


class Format(NamedTuple):
    """A scale times the multiples of 2^least, up to `largest`, with `fraction` bits after the leading one.

    A block's scale comes from its peak, the greatest magnitude in it:

        UNSCALED        1
        STRETCHED       peak/largest
        BFP_EXPONENT    2^⌈log₂(peak + eps)⌉, the sum being rounded to float16 if `half`
        MX_EXPONENT     2^(⌊log₂ peak⌋ − ⌊log₂ largest⌋), the exponent kept within ±127

    Under the last two, a peak that is not finite makes the block NaN.
    """

    scaling: int
    rounding: int  # an index of ROUNDINGS
    fraction: int
    least: int
    largest: float
    overflow: int = SATURATE
    daz: bool = False
    eps: float = 0.0
    half: bool = False


def round_blocks(x: Array, height: int, width: int, format: Format, key: int, out: Array) -> None:
    """out = x (S, R, C) rounded once, in blocks of height × width laid on each matrix from its top left.

    Stochastic rounding takes the draws of `uniform` for `key`, in C order.
    """
    xp = get_array_module(x)
    if not x.size:
        return
    draws = None
    if format.rounding == STOCHASTIC:
        draws = xp.empty(x.shape, np.float32)
        uniform(key, draws.reshape(-1))
    with np.errstate(all="ignore"):
        if format.scaling == UNSCALED:
            out[...] = to_grid(x, 0, format, draws)
            return
        peaks = spread(block_absmax(x, height, width), height, width, x.shape)
        if format.scaling == STRETCHED:
            factors, usable = stretch_factors(peaks, format)
            stretched = to_grid(x * factors, 0, format._replace(overflow=SATURATE), draws)
            out[...] = xp.where(usable, unstretched(stretched, factors), to_grid(x, 0, format, draws))
        else:
            y = to_grid(x, shared_exponents(peaks, format), format, draws)
            out[...] = xp.where(xp.isfinite(peaks), y, np.nan)


def encode_blocks(
    x: Array, height: int, width: int, format: Format, key: int, codes: Array, steps: Array
) -> None:
    """Write what `round_blocks` gives as signed bytes, times each row's `steps` (S, R, ⌈C/width⌉).

    The format is BFP or MX, and has evenly spaced values and at most 127 steps. A block of zeros has a step
    of 0, and one that is lost has NaN and codes of 0. No step is less than float32's least, or float16's if
    `half`.
    """
    if not x.size:
        return
    y, peaks = np.empty_like(x), block_absmax(x, height, width)
    round_blocks(x, height, width, format, key, y)
    with np.errstate(all="ignore"):
        exponents = np.maximum(shared_exponents(peaks, format) + format.least, -24 if format.half else -149)
        each = np.where(np.isfinite(peaks), np.ldexp(1.0, exponents) * (peaks > 0), np.nan)
        steps[...] = spread(each, height, 1, steps.shape)
        codes[...] = np.nan_to_num(np.rint(y / spread(each, height, width, x.shape))).astype(np.int8)


def scale_codes(codes: Array, signed: bool, edges: Array, scales: Array, out: Array) -> None:
    """out (R, K) = the bytes times their blocks' scales (R, J), of any strides. `edges` rise from 0 to K."""
    with np.errstate(all="ignore"):
        out[...] = (codes.view(np.int8) if signed else codes) * scales.repeat(np.diff(edges), axis=1)


def block_absmax(x: Array, height: int, width: int) -> Array:
    """Return the greatest magnitude in each block, with the shape (S, ⌈R/height⌉, ⌈C/width⌉)."""
    stack, rows, columns = x.shape
    height, width = max(min(height, rows), 1), max(min(width, columns), 1)
    down, across = -(-rows // height), -(-columns // width)
    padded = get_array_module(x).zeros((stack, down * height, across * width), x.dtype)
    padded[:, :rows, :columns] = abs(x)
    return padded.reshape(stack, down, height, across, width).max(axis=(2, 4))


def spread(values: Array, height: int, width: int, shape: tuple[int, ...]) -> Array:
    """Give each element of an array of `shape` the value of its block."""
    _, rows, columns = shape
    return values.repeat(min(height, rows), 1)[:, :rows].repeat(min(width, columns), 2)[:, :, :columns]


def stretch_factors(peaks: Array, format: Format) -> tuple[Array, Array]:
    """Return largest/peak where that is positive and finite, else 1; and where it is."""
    xp = get_array_module(peaks)
    factors = format.largest / peaks
    usable = (factors > 0) & xp.isfinite(factors)
    return xp.where(usable, factors, 1).astype(peaks.dtype), usable


def unstretched(values: Array, factors: Array) -> Array:
    top = float(np.finfo(factors.dtype).max)
    return get_array_module(values).clip(values.astype(factors.dtype) / factors, -top, top)


def shared_exponents(peaks: Array, format: Format) -> Array:
    """Return log₂ of the scale of BFP or MX blocks."""
    xp = get_array_module(peaks)
    if format.scaling == MX_EXPONENT:
        exponents = xp.frexp(peaks.astype(np.float64))[1] - math.frexp(format.largest)[1]
        return xp.clip(exponents, -127, 127)
    sums = (peaks + format.eps).astype(np.float64)
    mantissas, exponents = xp.frexp(to_grid(sums, 0, _HALF, None) if format.half else sums)
    return exponents - (mantissas == 0.5)


def step_exponents(sizes: Array, shift: Array | int, format: Format) -> Array:
    """Return log₂ of the spacing of the format's values, scaled by 2^shift, at each float64 magnitude."""
    xp = get_array_module(sizes)
    lowest = format.least + shift
    return xp.maximum(xp.where(sizes > 0, xp.frexp(sizes)[1] - 1 - format.fraction, lowest), lowest)


def to_grid(x: Array, shift: Array | int, format: Format, draws: Array) -> Array:
    """Return x rounded to the format scaled by 2^shift, in float64."""
    xp, mode = get_array_module(x), ROUNDINGS[format.rounding]
    x = x.astype(np.float64)
    sizes, negative = abs(x), xp.signbit(x)
    if format.daz:
        sizes = xp.where(sizes < 2.0 ** (format.least + format.fraction), 0, sizes)
    steps = step_exponents(sizes, shift, format)
    z = xp.ldexp(sizes, -steps)
    whole = xp.floor(z)
    part = z - whole
    if mode == "stochastic":  # floor(z + draw) for the signed z, without rounding the sum
        outwards = xp.where(negative, part > draws, part >= 1 - draws)
    elif mode in ("up", "down"):
        outwards = (part > 0) & (negative == (mode == "down"))
    elif mode == "rne":
        outwards = xp.rint(z) > whole
    else:
        outwards = part >= 0.5 if mode == "rnaz" else part > (0.5 if mode == "rntz" else 1)
    y = xp.ldexp(whole + outwards, steps)
    limit = format.largest if isinstance(shift, int) else xp.ldexp(xp.full((), format.largest), shift)
    clamped = xp.isfinite(x) | (format.overflow == SATURATE)
    if format.overflow == TO_INFINITY and mode != "rtz":
        clamped &= negative == (mode == "up") if mode in ("up", "down") else False
    return xp.copysign(xp.where(y > limit, xp.where(clamped, limit, np.inf), y), x)


_HALF = Format(UNSCALED, 0, 10, -24, math.inf)
