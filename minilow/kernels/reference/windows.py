"""Sliding windows over channels-last images (B, pixels, C).

The geometry is an int32 table: taps[p, t] is the pixel that tap t of window p reads, or -1 in the padding.
"""

import numpy as np

from minilow.cuda import Array, get_array_module


def _gather(x: Array, taps: Array, fill: float) -> Array:
    xp = get_array_module(x)
    border = xp.full((len(x), 1, *x.shape[2:]), fill, x.dtype)
    return xp.concatenate([border, x], axis=1)[:, taps + 1]


def unfold(x: Array, taps: Array, out: Array) -> None:
    """out (B, P, T, C) = x[:, taps], with 0 in the padding. x may have any strides."""
    out[...] = _gather(x, taps, 0)


def unfold_bits(words: Array, taint: Array, taps: Array, out: Array, out_taint: Array) -> None:
    """`unfold` for words (B, Q, W); out_taint (B, P) is the product of taint (B, Q) over each window."""
    out[...] = _gather(words, taps, 0)
    out_taint[...] = _gather(taint, taps, 1).prod(axis=2)


def fold(columns: Array, taps: Array, out: Array) -> None:
    """out[:, q] = Σ_t columns[:, taps[q, t], t], in the order of t.

    columns (B, P, T, C) has a contiguous last axis and any other strides, 0 included; out is (B, Q, C).
    """
    out[...] = 0
    for t in range(taps.shape[1]):
        out += _gather(columns[:, :, t], taps[:, t], 0)


def max_pool(x: Array, taps: Array, out: Array, which: Array) -> None:
    """out (B, P, C) = the largest of x[:, taps], and which (int32) = its tap. Padding reads -inf.

    The first of equal values wins, and so does the first NaN.
    """
    windows = _gather(x, taps, -np.inf)
    out[...] = windows.max(axis=2)
    which[...] = windows.argmax(axis=2)


def max_unpool(g: Array, which: Array, taps: Array, out: Array) -> None:
    """out[:, q] = Σ_t g[:, p]·[which[:, p] = t] with p = taps[q, t]. g and which are (B, P, C)."""
    xp = get_array_module(g)
    out[...] = 0
    for t in range(taps.shape[1]):
        out += _gather(xp.where(which == t, g, 0), taps[:, t], 0)
