"""Convolutions that unfold nothing in memory. Images are channels-last, as in `reference.windows`."""

from typing import Any

import numpy as np

from minilow.cuda import Array, get_array_module
from minilow.kernels.reference.ordered import dot_ordered
from minilow.kernels.reference.windows import each_tap, im2col


def depthwise(
    x: Array,
    weights: Array,
    axes: Any,
    start: Array,
    image_scale: Array,
    scale: Array,
    bias: Array,
    out: Array,
) -> None:
    """out (B, Ho, Wo, C) = (S·image_scale (B,))·scale (C,) + bias (C,), for dense x and weights (T, C).

    S is start (C,) plus the rounded product of each tap that is in the image, column by column. Where
    S·image_scale overflows, `scale` comes first. The axes may be transposed. `start`, `bias`, and both scales
    together may be None. Here and in `depthwise_sums`, a kernel may also multiply the padding's zeros, which
    shows only beside infinity or NaN.
    """
    xp = get_array_module(x)
    out[...] = 0 if start is None else start
    with np.errstate(all="ignore"):
        for t, windows, pixels in sorted(each_tap(axes), key=lambda tap: tap[0] % axes[1][1]):
            out[windows] += x[pixels] * weights[t]
        if scale is not None:
            first = image_scale[:, None, None, None]
            out[...] = xp.where(xp.isinf(out * first), out * scale * first, out * first * scale)
        if bias is not None:
            out += bias


def depthwise_sums(x: Array, g: Array, axes: Any, out: Array) -> None:
    """out (T, C), in float64 = Σ g·x over the windows, for dense x and g (B, Ho, Wo, C).

    It is exact if g holds whole numbers and x whole or half ones, all within 255 of 0.
    """
    out[...] = 0
    with np.errstate(all="ignore"):
        for t, windows, pixels in each_tap(axes):
            out[t] = (g[windows] * x[pixels]).sum(axis=(0, 1, 2), dtype=np.float64)


def _columns(x: Array, axes: Any, groups: int) -> Array:
    """Return the windows as (groups, B·P, channels·T), with the taps innermost."""
    rows, taps, depth = len(x) * axes[0][5] * axes[1][5], axes[0][1] * axes[1][1], x.shape[3] // groups
    columns = np.empty((1, rows, taps * x.shape[3]), x.dtype)
    im2col(x, axes, columns)
    return (
        columns.reshape(rows, taps, groups, depth).transpose(2, 0, 3, 1).reshape(groups, rows, depth * taps)
    )


def _centered(codes: Array, span: tuple[int, int], zero: int) -> Array:
    return (codes.view(np.int8) if span[0] < 0 else codes).astype(np.float32) - zero


def depthwise_codes(x: Array, span: tuple[int, int], zero: int, *arguments: Any) -> None:
    """`depthwise` for x − zero, where x is bytes as in `reference.integers` and zero fits one. CPU only.

    The weights and `start` must be such that float32 holds every partial sum.
    """
    depthwise(_centered(x, span, zero), *arguments)


def depthwise_code_sums(
    x: Array, x_span: tuple[int, int], zero: int, g: Array, g_span: tuple[int, int], axes: Any, out: Array
) -> None:
    """`depthwise_sums` for the bytes x − zero and g, likewise. CPU only."""
    depthwise_sums(_centered(x, x_span, zero), _centered(g, g_span, 0), axes, out)


def convolve(x: Array, filters: Array, axes: Any, bias: Array, out: Array) -> None:
    """out (B, Ho, Wo, G·N) = the `dot_ordered` of x's windows by filters (G, N, C, kh, kw), plus any bias.

    The terms go by channel and then by tap. The axes may have a negative `dilate`, but no `spread`. x and
    filters may have any strides, and out's last axis is contiguous. CPU only.
    """
    groups, outputs = filters.shape[:2]
    columns = _columns(x, axes, groups)
    sums = np.empty((*columns.shape[:2], outputs), x.dtype)
    dot_ordered(columns, filters.reshape(groups, outputs, -1), False, sums)
    out[...] = sums.swapaxes(0, 1).reshape(out.shape)
    if bias is not None:
        out += bias


def convolve_sums(x: Array, g: Array, axes: Any, out: Array) -> None:
    """out (G, N, C, T) = Σ g·x over the windows, for x and g (B, Ho, Wo, G·N) of any strides. CPU only."""
    rows = g.reshape(-1, *out.shape[:2]).transpose(1, 2, 0)
    out[...] = (rows @ _columns(x, axes, len(out))).reshape(out.shape)
