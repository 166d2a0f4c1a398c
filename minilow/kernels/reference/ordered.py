"""The matrix product with a fixed order of summation."""

import numpy as np

from minilow.cuda import Array


def dot_ordered(a: Array, b: Array, accumulate: bool, out: Array) -> None:
    """out (B, M, N) = a (B, M, K)·b (B, N, K)ᵀ by one float32 fused multiply-add per term, k ascending.

    The sums start from out if `accumulate`, else from 0. a and b may have any strides; out's last axis is
    contiguous.
    """
    if not accumulate:
        out[...] = 0
    with np.errstate(all="ignore"):
        for k in range(a.shape[2]):
            out[...] = _fma(a[:, :, None, k], b[:, None, :, k], out)


def _fma(a: Array, b: Array, c: Array) -> Array:
    """Return a·b + c in float64, rounded to odd, so that the cast to float32 is the only rounding."""
    product = a.astype(np.float64) * b  # exact
    total = product + c
    part = total - product
    error = (product - (total - part)) + (c - part)  # Knuth's two-sum
    inexact_and_even = np.isfinite(total) & (error != 0) & (total.view(np.int64) & 1 == 0)
    return np.where(inexact_and_even, np.nextafter(total, np.copysign(np.inf, error)), total)
