"""Softmax, normalisation and rotation along the rows of a dense matrix, and picking some of them."""

import numpy as np

from minilow.cuda import Array, get_array_module


def softmax(x: Array, logarithm: bool, out: Array) -> None:
    """out = eˣ / Σ eˣ along axis 1, or its logarithm."""
    xp = get_array_module(x)
    shifted = x - x.max(axis=1, keepdims=True)
    powers = xp.exp(shifted)
    total = powers.sum(axis=1, keepdims=True)
    out[...] = shifted - xp.log(total) if logarithm else powers / total


def softmax_gradient(y: Array, g: Array, logarithm: bool, out: Array) -> None:
    """out = the gradient of x, given the result y of `softmax` and its gradient g."""
    if logarithm:
        out[...] = g - get_array_module(y).exp(y) * g.sum(axis=1, keepdims=True)
    else:
        out[...] = y * (g - (g * y).sum(axis=1, keepdims=True))


def normalize_rows(x: Array, gamma: Array, beta: Array, eps: float, out: Array, statistics: Array) -> None:
    """out (R, K) = (x − m)·s·gamma + beta, where m is a row's mean and s = 1/√(mean((x − m)²) + eps).

    If beta is None, m is 0. statistics (R, 2) takes m and s.
    """
    # Summing about the first element makes the mean of a constant row exact.
    mean = 0 if beta is None else x[:, :1] + (x - x[:, :1]).mean(axis=1, keepdims=True)
    centred = x - mean
    scale = 1 / get_array_module(x).sqrt((centred * centred).mean(axis=1, keepdims=True) + eps)
    statistics[:, :1], statistics[:, 1:] = mean, scale
    out[...] = centred * scale * gamma
    if beta is not None:
        out += beta


def normalize_rows_gradient(
    x: Array, g: Array, gamma: Array, statistics: Array, centred: bool, gx: Array, sums: Array
) -> None:
    """Write the gradient of x, and in sums (2, K), float64, those of beta and gamma."""
    scale = statistics[:, 1:]
    normal, inner = (x - statistics[:, :1]) * scale, g * gamma
    level = inner.mean(axis=1, keepdims=True) if centred else 0
    gx[...] = (inner - (level + normal * (inner * normal).mean(axis=1, keepdims=True))) * scale
    sums[0], sums[1] = g.sum(axis=0, dtype=np.float64), (g * normal).sum(axis=0, dtype=np.float64)


def rotate_pairs(x: Array, cos: Array, sin: Array, interleaved: bool, out: Array) -> None:
    """Turn each pair (a, b) of x (B, H, T, D) to (a·cos − b·sin, b·cos + a·sin), with those (B, T, D/2).

    A pair is two neighbours if `interleaved`, and else an element from each half of the last axis.
    """
    half = x.shape[3] // 2
    first, second = (
        (np.s_[..., 0::2], np.s_[..., 1::2]) if interleaved else (np.s_[..., :half], np.s_[..., half:])
    )
    a, b, cos, sin = x[first], x[second], cos[:, None], sin[:, None]
    out[first] = a * cos - b * sin
    out[second] = b * cos + a * sin


def rotary_angles(positions: Array, frequencies: Array, cos: Array, sin: Array) -> None:
    """cos and sin (T, P) of the float64 products of int64 positions (T,) and frequencies (P,). CPU only."""
    angles = positions[:, None] * frequencies
    cos[...], sin[...] = np.cos(angles), np.sin(angles)


def look_up_rows(ids: Array, table: Array, out: Array) -> None:
    """out (M, K) = the rows of table (N, K) that the int64 ids name. CPU only."""
    out[...] = table[ids]
