"""Products of integer codes.

Codes come as uint8 arrays with a `span`: the least and the greatest value that may occur, with 0 between
them. If the least is negative, the bytes are two's complement.
"""

from typing import Any

import numpy as np

from minilow.cuda import Array
from minilow.kernels.reference.bits import to_bits
from minilow.kernels.reference.windows import im2col

COLUMN_RUN = 32


def _values(codes: Array, span: tuple[int, int]) -> Array:
    return (codes.view(np.int8) if span[0] < 0 else codes).astype(np.float64)


def _unfolded(a: Array, axes: Any, fill: int, span: tuple[int, int], zero: Array) -> Array:
    groups, images, height, width, channels = a.shape
    x = _values(a, span) - (0 if zero is None else zero)
    rows = np.empty((groups, images * axes[0][5] * axes[1][5], axes[0][1] * axes[1][1] * channels))
    im2col(x.reshape(groups * images, height, width, channels) - fill, axes, rows)
    return rows + fill


def times_both(sums: Array, a: Array, b: Array) -> Array:
    """Return (sums·a)·b, but with b first where the other order overflows on the way."""
    return np.where(np.isinf(sums * a), sums * b * a, sums * a * b)


def _finish(sums: Array, a_factor: Array, b_factor: Array, bias: Array, out: Array) -> None:
    with np.errstate(all="ignore"):
        out[...] = times_both(sums, a_factor[:, :, None], b_factor[:, None, :])
        if bias is not None:
            out += bias[:, None, :]


def widen_bits(words: Array, signed: bool, out: Array) -> None:
    """out (R, K) = the codes of the bits in words (R, W): ±1 if `signed`, else 0 or 1."""
    bits = to_bits(words)[:, : out.shape[1]].view(np.int8)
    out[...] = (2 * bits - 1 if signed else bits).view(np.uint8)


def dequantize(codes: Array, span: tuple[int, int], zero: int, step: float, out: Array) -> None:
    """Flat out = (codes − zero)·step, where zero fits the bytes. CPU only."""
    out[...] = (_values(codes, span) - zero).astype(np.float32) * np.float32(step)


def convolve_code_sums(
    x: Array, x_span: Any, g: Array, g_span: Any, axes: Any, x_factor: float, g_factor: float, out: Array
) -> None:
    """out (O, taps, C) = the exact sum of g (B, Ho, Wo, O) times each tap of x (B, H, W, C). CPU only.

    It is scaled as in `dot_codes`. The codes of g are below 128, and Wo is at most 4096.
    """
    sums = _values(g, g_span).reshape(-1, len(out)).T @ _unfolded(x[None], axes, 0, x_span, None)[0] + 0
    with np.errstate(all="ignore"):
        out[...] = times_both(sums.astype(np.float32), np.float32(x_factor), np.float32(g_factor)).reshape(
            out.shape
        )


def dot_codes_by_bits(
    x: Array,
    span: tuple[int, int],
    columns: Array,
    signed: bool,
    offset: Array,
    a_factor: Array,
    b_factor: Array,
    out: Array,
) -> None:
    """`dot_real` for codes x (B, M, K), contiguous along M or K, with K from 1 to 2²³. CPU only.

    It gives what `dot_codes` does. a_factor broadcasts to (B, M), and out's last axis is contiguous.
    offset is None or (B, M, J), and each of its columns is added to N/J of the sums' in turn.
    """
    bits = to_bits(columns.swapaxes(1, 2))[..., : x.shape[2]].astype(np.float64)
    total = _values(x, span) @ (2 * bits - 1 if signed else bits).swapaxes(1, 2) + 0
    sums = total.astype(np.float32)
    if offset is not None:
        sums += offset.repeat(out.shape[2] // offset.shape[2], axis=2)
    out[...] = sums * a_factor[:, :, None] * b_factor[:, None, :]


def arrange_codes(codes: Array, span: tuple[int, int], edges: Array) -> Array:
    """Return codes (G, N, K), contiguous along N or K, laid out as the second operand of `dot_codes`."""
    return codes


def dot_codes(
    a: Array,
    axes: Any,
    transposed: bool,
    fill: int,
    a_span: tuple[int, int],
    b: Array,
    b_span: tuple[int, int],
    a_zero: Array,
    b_zero: Array,
    wrap: int,
    edges: Array,
    a_blocks: Array,
    b_blocks: Array,
    a_factor: Array,
    b_factor: Array,
    bias: Array,
    out: Array,
) -> None:
    """Multiply G matrices that are unfolded from the images a (G, B, H, W, C) by b, from `arrange_codes`.

    A matrix A has a row of taps·C values, a − a_zero, for each window of each image; the padding reads
    `fill`. If `transposed`, those are its columns. A plain matrix is one image under a 1×1 window. With B for
    b − b_zero, the result is

        out[g, m, n] = (S·a_factor[g, m])·b_factor[g, n] + bias[g, n]      S = Σₖ A[g, m, k]·B[g, n, k]

    S is exact at any length. It is rounded once to float32, and so is each later step. a_zero (1,) and b_zero
    (G, N) hold whole or half numbers, or are None; where there is padding, a_zero + fill is in the span.
    Unless `wrap` is 0, S first wraps to the signed range of that many bits, at most 32.

    With `edges`, int64 (J + 1,) rising from 0 to K, S is instead the float32 sum, from 0 and for j ascending,
    of (Sⱼ·a_blocks[g, m, j])·b_blocks[g, j, n], where Sⱼ has the terms from edges[j] to edges[j + 1].
    Then no zeros or `wrap` are given, b's codes are below 128, and a block has at most 4096 terms.

    In both forms, where a sum times a's scale overflows, it is multiplied by b's first.

    The last axes of a, b_blocks and out are contiguous. Otherwise the float inputs may have any strides, and
    a length of 1 where they broadcast. `bias` may be None.
    """
    x, y = _unfolded(a, axes, fill, a_span, a_zero), _values(b, b_span)
    y = y if b_zero is None else y - b_zero[..., None]
    x, y = x.swapaxes(1, 2) if transposed else x, y.swapaxes(1, 2)
    with np.errstate(all="ignore"):
        if edges is None:
            total, half = x @ y + 0, 2.0 ** (wrap - 1)  # adding 0 turns -0.0 into 0
            total = ((total + half) % (2 * half) - half if wrap else total).astype(np.float32)
        else:
            total = np.zeros(out.shape, np.float32)
            x_scales = np.broadcast_to(a_blocks, (*x.shape[:2], len(edges) - 1))
            y_scales = np.broadcast_to(b_blocks, (len(a), len(edges) - 1, y.shape[2]))
            for j, block in enumerate(map(slice, edges, edges[1:])):
                sums = (x[..., block] @ y[:, block]).astype(np.float32)
                total += times_both(sums, x_scales[:, :, None, j], y_scales[:, None, j])
    _finish(total, a_factor, b_factor, bias, out)


def dot_saturating(
    a: Array,
    axes: Any,
    fill: int,
    a_span: tuple[int, int],
    a_zero: Array,
    b: Array,
    bits: int,
    a_factor: Array,
    b_factor: Array,
    bias: Array,
    out: Array,
) -> None:
    """`dot_codes` with each partial sum clamped to the signed range of `bits`, at most 32. a_zero is whole.

    b is float32 (G, K, N rounded up to COLUMN_RUN), and holds whole numbers within 255 of 0. Its rows, and so
    the terms, go by channel and then by tap.
    """
    x, channels, limit = _unfolded(a, axes, fill, a_span, a_zero), a.shape[4], 2 ** (bits - 1)
    taps, sums = axes[0][1] * axes[1][1], np.zeros(out.shape)
    for k in range(b.shape[1]):
        terms = x[:, :, None, k % taps * channels + k // taps] * b[:, None, k, : out.shape[2]]
        sums = np.clip(sums + terms, -limit, limit - 1)
    _finish(sums.astype(np.float32), a_factor, b_factor, bias, out)
