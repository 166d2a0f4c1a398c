"""Packing, and products of packed bits. A bit stands for ±1 if `signed`, else for 0 or 1."""

import math
from typing import Any

import numpy as np

from minilow.cuda import Array
from minilow.kernels.reference.windows import each_tap, grid, im2col


def to_words(bits: Array) -> Array:
    """(..., K) booleans to (..., ⌈K/32⌉) words. Only the CPU comes here: the GPU has every bit kernel."""
    padded = np.zeros((*bits.shape[:-1], -(-bits.shape[-1] // 32) * 32), bool)
    padded[..., : bits.shape[-1]] = bits
    return np.packbits(padded, axis=-1, bitorder="little").view("<u4")


def to_bits(words: Array) -> Array:
    """(..., W) words to (..., 32·W) zeros and ones."""
    return np.unpackbits(np.ascontiguousarray(words, "<u4").view(np.uint8), axis=-1, bitorder="little")


def _to_values(words: Array, signed: bool, length: int) -> Array:
    bits = to_bits(words)[..., :length].astype(np.float32)
    return 2 * bits - 1 if signed else bits


def pack(x: Array, threshold: Array, strict: bool, words: Array, nan_flags: Array, mask: Array) -> None:
    """Pack x (B, R, K), of any strides, into words (B, R, W).

    A bit is x > threshold if `strict`, else x ≥ threshold; threshold is (K,), or None for 0. nan_flags (B, R)
    becomes NaN for a row that holds one, else 1. mask, like words or None, gets the bits of |x| ≤ 1.
    """
    threshold = 0 if threshold is None else threshold
    words[...] = to_words(x > threshold if strict else x >= threshold)
    nan_flags[...] = np.where(np.isnan(x).any(axis=-1), np.nan, 1)
    if mask is not None:
        mask[...] = to_words(abs(x) <= 1)


def unpack(words: Array, signed: bool, factor: Array, out: Array) -> None:
    """out (R, K) = the values of words (R, W), times factor (R,)."""
    out[...] = _to_values(words, signed, out.shape[1]) * factor[:, None]


def mask_gradient(mask: Array, g: Array) -> None:
    """Zero, in place, the elements of g (R, K) whose bit in mask (R, W) is 0."""
    g[to_bits(mask)[:, : g.shape[1]] == 0] = 0


def transpose_bits(words: Array, out: Array) -> None:
    """Repack words (B, R, W) along R: out is (B, ⌈R/32⌉, 32·W), with word j of column k at [j, k]."""
    out[...] = to_words(to_bits(words).swapaxes(1, 2)).swapaxes(1, 2)


def arrange(words: Array) -> Array:
    """Return words (B, N, W) in whatever layout this backend's `dot_bits` wants for its second operand."""
    return words


def dot_bits(
    a: Array,
    b: Array,
    length: int,
    a_signed: bool,
    b_signed: bool,
    a_factor: Array,
    b_factor: Array,
    offset: Array,
    offset_row: Array,
    bias: Array,
    out: Array,
) -> None:
    """Multiply words a (B, M, W) by b, which `arrange` made of (B, N, W). Each row holds `length` real bits.

    y[i, m, n] = ((a[i, m]·b[i, n] + offset[i, offset_row[m % P], n])·a_factor[i, m])·b_factor[i, n] + bias[i,
    n]

    The sum in the inner brackets is an exact int32, and each later step rounds to float32. offset (B, C, N)
    and offset_row (P,) are int32 or both None; bias may be None. y goes to out (B, M, N), whose last axis is
    contiguous. Unused bits, which are 0, may stand anywhere in a row.
    """
    x, y = to_bits(a).astype(np.float64), to_bits(b).astype(np.float64)
    # A signed value is 2·bit − 1.
    total = (1 + a_signed) * (1 + b_signed) * (x @ y.swapaxes(1, 2)) + a_signed * b_signed * length
    total -= (1 + a_signed) * b_signed * x.sum(axis=2)[:, :, None]
    total -= (1 + b_signed) * a_signed * y.sum(axis=2)[:, None, :]
    if offset is not None:
        total += offset[:, offset_row[np.arange(a.shape[1]) % len(offset_row)]]
    result = total.astype(np.float32) * a_factor[:, :, None] * b_factor[:, None, :]
    if bias is not None:
        result += bias[:, None, :]
    out[...] = result


def convolve_bits(
    x: Array,
    signed: bool,
    lacking: int,
    weights: Array,
    depth: int,
    axes: Any,
    x_factor: Array,
    w_factor: Array,
    bias: Array,
    out: Array,
) -> None:
    """out (B, Ho, Wo, O) = the exact sums·x_factor·w_factor + bias, for words of `depth` bits. CPU only.

    x (B, H, W, words) is `signed` or not, and its padding is `lacking` above its lower value. weights (O,
    taps, words) are ±1. x_factor is (B,) or (1,), w_factor (O,), and bias (O,) or None.
    """
    padding, w = lacking - signed, 2.0 * to_bits(weights)[..., :depth].reshape(len(weights), -1) - 1
    windows = np.empty((1, math.prod(out.shape[:3]), w.shape[1]))
    im2col((1.0 + signed) * to_bits(x)[..., :depth] - lacking, axes, windows)
    sums = ((windows[0] + padding) @ w.T + 0).astype(np.float32).reshape(out.shape)
    out[...] = sums * x_factor[:, None, None, None] * w_factor + (-0.0 if bias is None else bias)


def dot_real(x: Array, columns: Array, signed: bool, factor: Array, out: Array) -> None:
    """out (B, M, N) = (x (B, M, K) times the bits' transpose) · factor (B, N). CPU only.

    columns (B, W, N) holds word j of bit row n at [j, n]. x and out may have any strides.
    """
    values = _to_values(columns.swapaxes(1, 2), signed, x.shape[2])
    out[...] = x @ values.swapaxes(1, 2) * factor[:, None, :]


def scatter_real(x: Array, columns: Array, signed: bool, axes: Any, accumulate: bool, out: Array) -> None:
    """`col2im` the products of x (B, P, K) with the bit rows in columns (W, T, C) into out. CPU only.

    The sums start from out if `accumulate`, else from 0.
    """
    if not accumulate:
        out[...] = 0
    for t, windows, pixels in each_tap(axes):
        out[pixels] += grid(x, axes)[windows] @ _to_values(columns[:, t].T, signed, x.shape[2]).T
