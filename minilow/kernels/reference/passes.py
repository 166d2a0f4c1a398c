"""Sums and copies, the passes of batch normalisation, PReLU and Adam, and the counter-based generator."""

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
