"""Chainer's helpers for writing a convolution Function. They keep the whole unfolded batch, in any dtype."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

from minilow import cuda  # as a module: it is still loading when it imports this package
from minilow.utils.arrays import window_count

__all__ = ["col2im_cpu", "col2im_gpu", "get_conv_outsize", "im2col_cpu", "im2col_gpu"]


def get_conv_outsize(size: int, k: int, s: int, p: int, cover_all: bool = False, d: int = 1) -> int:
    """Return ⌊(size + 2p − d(k − 1) − 1)/s⌋ + 1, rounded up instead under `cover_all`."""
    return window_count(size, k, s, p, d, s - 1 if cover_all else 0)


def _taps(
    shape: tuple[int, ...], sy: int, sx: int, dy: int, dx: int
) -> Iterator[tuple[int, int, tuple[object, ...]]]:
    """Yield each tap of columns of this shape, with the index of the padded pixels that it reads."""
    kh, kw, out_h, out_w = shape[2:]
    for u, v in itertools.product(range(kh), range(kw)):
        rows = slice(u * dy, u * dy + sy * out_h, sy)
        columns = slice(v * dx, v * dx + sx * out_w, sx)
        yield u, v, (..., rows, columns)


def _padded_size(shape: tuple[int, ...], size: int, axis: int, s: int, p: int, d: int) -> int:
    return max(size + p, (shape[2 + axis] - 1) * d + (shape[4 + axis] - 1) * s + 1)


def im2col_cpu(
    img: cuda.Array,
    kh: int,
    kw: int,
    sy: int,
    sx: int,
    ph: int,
    pw: int,
    pval: float = 0,
    cover_all: bool = False,
    dy: int = 1,
    dx: int = 1,
    out_h: int | None = None,
    out_w: int | None = None,
) -> cuda.Array:
    """Unfold img (B, C, H, W) to (B, C, kh, kw, out_h, out_w); the padding reads `pval`."""
    if img.ndim != 4:
        raise ValueError(f"img must have shape (B, C, H, W), got {img.shape}")
    xp = cuda.get_array_module(img)
    h, w = img.shape[2:]
    out_h = get_conv_outsize(h, kh, sy, ph, cover_all, dy) if out_h is None else out_h
    out_w = get_conv_outsize(w, kw, sx, pw, cover_all, dx) if out_w is None else out_w
    if out_h < 1 or out_w < 1:
        raise ValueError(f"img must be at least as large as the {kh}×{kw} window, got shape {img.shape}")
    col = xp.empty((*img.shape[:2], kh, kw, out_h, out_w), img.dtype)
    size = _padded_size(col.shape, h, 0, sy, ph, dy), _padded_size(col.shape, w, 1, sx, pw, dx)
    padded = xp.full((*img.shape[:2], *size), pval, img.dtype)
    padded[..., ph : ph + h, pw : pw + w] = img
    for u, v, pixels in _taps(col.shape, sy, sx, dy, dx):
        col[:, :, u, v] = padded[pixels]
    return col


def im2col_gpu(
    img: cuda.Array,
    kh: int,
    kw: int,
    sy: int,
    sx: int,
    ph: int,
    pw: int,
    cover_all: bool = False,
    dy: int = 1,
    dx: int = 1,
    out_h: int | None = None,
    out_w: int | None = None,
) -> cuda.Array:
    """`im2col_cpu` for a CuPy array, with zero padding."""
    with cuda.using_device(cuda.device_of(img)):
        return im2col_cpu(img, kh, kw, sy, sx, ph, pw, 0, cover_all, dy, dx, out_h, out_w)


def col2im_cpu(
    col: cuda.Array, sy: int, sx: int, ph: int, pw: int, h: int, w: int, dy: int = 1, dx: int = 1
) -> cuda.Array:
    """Sum col (B, C, kh, kw, out_h, out_w) into (B, C, h, w): the adjoint of im2col."""
    if col.ndim != 6:
        raise ValueError(f"col must have shape (B, C, kh, kw, out_h, out_w), got {col.shape}")
    size = _padded_size(col.shape, h, 0, sy, ph, dy), _padded_size(col.shape, w, 1, sx, pw, dx)
    padded = cuda.get_array_module(col).zeros((*col.shape[:2], *size), col.dtype)
    for u, v, pixels in _taps(col.shape, sy, sx, dy, dx):
        padded[pixels] += col[:, :, u, v]
    return padded[..., ph : ph + h, pw : pw + w]


def col2im_gpu(
    col: cuda.Array, sy: int, sx: int, ph: int, pw: int, h: int, w: int, dy: int = 1, dx: int = 1
) -> cuda.Array:
    """`col2im_cpu` for a CuPy array."""
    with cuda.using_device(cuda.device_of(col)):
        return col2im_cpu(col, sy, sx, ph, pw, h, w, dy, dx)
