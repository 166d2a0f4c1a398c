"""Small array helpers that work on NumPy and CuPy alike."""

from typing import Any

import numpy as np


def broadcasts_to(shape: tuple[int, ...], target: tuple[int, ...]) -> bool:
    """Return whether an array of `shape` can be repeated to fill `target`."""
    return len(shape) <= len(target) and all(n in (1, m) for n, m in zip(shape[::-1], target[::-1]))


def batches_fit(a: tuple[int, ...], b: tuple[int, ...]) -> bool:
    """Return whether the leading axes of two stacks of matrices broadcast against each other."""
    return all(m == n or 1 in (m, n) for m, n in zip(a[-3::-1], b[-3::-1]))


def open_shape(shape: tuple[int, ...]) -> list[int]:
    """Return the shape with -1 for the batch axis, so that a traced Reshape fits any batch size."""
    return [-1, *shape[1:]] if shape and 0 not in shape else list(shape)


def sum_to(g: Any, shape: tuple[int, ...]) -> Any:
    """Sum `g` over the axes along which an array of `shape` was broadcast to it."""
    if g.shape == shape:
        return g
    lead = g.ndim - len(shape)
    axes = (*range(lead), *(lead + i for i, n in enumerate(shape) if n == 1))
    return widen(g).sum(axis=axes).reshape(shape).astype(g.dtype, copy=False)


def widen(x: Any) -> Any:
    """Return float16 as float32, in which all its arithmetic is done, and other dtypes as they are."""
    return x.astype(np.float32) if x.dtype == np.float16 else x


def window_count(size: int, k: int, stride: int, pad: int, dilate: int, cover_all: bool) -> int:
    """Return how many windows fit along one axis; with `cover_all`, the last may overhang the far edge."""
    return (size + 2 * pad - dilate * (k - 1) - 1 + (stride - 1 if cover_all else 0)) // stride + 1
