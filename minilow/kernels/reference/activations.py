"""The activations x·gate(x): SiLU, GELU, GELU's tanh form, and ReLU, whose gate is one bit."""

import functools
import math

import numpy as np

from minilow.cuda import Array, get_array_module

SILU, GELU, TANH_GELU = range(3)
_REACH = 1000  # beyond it every gate is shut or open; stopping there keeps infinity from meeting 0


def self_gate(gate: int, x: Array, g: Array, out: Array) -> None:
    """Flat out = x·gate(x); or, unless g is None, g times its derivative."""
    xp = get_array_module(x)
    low = xp.maximum(x, -_REACH)
    near = xp.minimum(low, _REACH)
    value, slope = (_logistic, _normal, _nearly_normal)[gate](near)
    out[...] = low * value if g is None else g * (value + near * slope)


def relu(x: Array, top: float, out: Array, mask: Array) -> None:
    """Flat out = min(max(x, 0), top), where NaN stays. top may be infinite, and then limits nothing.

    Unless it is None, `mask` gets the words of 0 < x < top.
    """
    xp = get_array_module(x)
    out[...] = xp.minimum(xp.maximum(x, 0), top)
    if mask is not None:
        bits = xp.zeros((len(mask), 32), np.uint32)
        bits.reshape(-1)[: len(x)] = (x > 0) & ((x < top) | (top == np.inf))
        mask[...] = (bits << xp.arange(32, dtype=np.uint32)).sum(axis=1, dtype=np.uint32)


def relu_gradient(mask: Array, g: Array, out: Array) -> None:
    """Flat out = g where `mask` has a bit, else 0."""
    bits = mask[:, None] >> get_array_module(g).arange(32, dtype=np.uint32) & 1
    out[...] = get_array_module(g).where(bits.reshape(-1)[: len(g)].astype(bool), g, 0)


def _logistic(z: Array) -> tuple[Array, Array]:
    xp = get_array_module(z)
    small = xp.exp(-abs(z))
    return xp.where(z < 0, small, 1) / (1 + small), small / (1 + small) ** 2


def _nearly_normal(x: Array) -> tuple[Array, Array]:
    linear, cubic = math.sqrt(8 / math.pi), math.sqrt(8 / math.pi) * 0.044715
    value, slope = _logistic(x * (linear + cubic * x * x))  # (1 + tanh u)/2 is the logistic of 2u
    return value, slope * (linear + 3 * cubic * x * x)


def _normal(x: Array) -> tuple[Array, Array]:
    xp = get_array_module(x)
    bell, t = xp.exp(-0.5 * x * x), 4 / (4 + abs(x))
    tail = bell * t * functools.reduce(lambda total, c: total * (2 * t - 1.1) + c, _tail_polynomial())
    return xp.where(x < 0, tail, 1 - tail), bell / math.sqrt(2 * math.pi)


@functools.cache
def _tail_polynomial() -> list[float]:
    """NumPy has no erfc, so the tail over bell·t is interpolated in 2t − 1.1, to 13 digits."""

    def ratio(u: float) -> float:
        t = (u + 1.1) / 2
        x = 4 / t - 4
        return math.erfc(x / math.sqrt(2)) / 2 / (math.exp(-0.5 * x * x) * t)

    series = np.polynomial.Chebyshev.interpolate(np.vectorize(ratio), 20, (-0.9, 0.9))
    return series.convert(kind=np.polynomial.Polynomial).coef[::-1].tolist()
