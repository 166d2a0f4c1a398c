"""Small array helpers that work on NumPy and CuPy alike."""

from typing import Any

import numpy as np

from minilow.utils.lengths import UNKNOWN


def broadcasts_to(shape: tuple[int, ...], target: tuple[int, ...]) -> bool:
    """Return whether an array of `shape` can be repeated to fill `target`."""
    return len(shape) <= len(target) and all(
        n in (1, m) or UNKNOWN in (n, m) for n, m in zip(shape[::-1], target[::-1])
    )


def spans_leading_axes(values: Any, x: Any) -> bool:
    """Return whether `values` has the lengths of some first axes of x, not the last, and then only ones."""
    count = values.ndim
    while count and values.shape[count - 1] == 1:
        count -= 1
    return count < x.ndim and values.shape[:count] == x.shape[:count]


def batches_fit(a: tuple[int, ...], b: tuple[int, ...]) -> bool:
    """Return whether the leading axes of two stacks of matrices broadcast against each other."""
    return all(m == n or 1 in (m, n) or UNKNOWN in (m, n) for m, n in zip(a[-3::-1], b[-3::-1]))


def check_host_indices(index: tuple[Any, ...], shape: tuple[int, ...]) -> None:
    """Raise IndexError, as NumPy does, if an integer of `index` that is on the host is out of range."""
    parts = [np.asarray(p) if isinstance(p, (int, np.generic, list, tuple, range)) else p for p in index]
    # A mask stands for as many axes as it has, and `...` for all that the other parts leave.
    widths = [
        p.ndim if getattr(p, "dtype", None) == np.bool_ else p is not None and p is not ... for p in parts
    ]
    axis = 0
    left = len(shape) - sum(widths)
    for part, width in zip(parts, widths):
        if left >= 0 and isinstance(part, np.ndarray) and part.dtype.kind in "iu" and part.size:
            for n in (int(part.min()), int(part.max())):
                if axis < len(shape) and not -shape[axis] <= n < shape[axis]:
                    raise IndexError(f"index {n} is out of bounds for axis {axis} with size {shape[axis]}")
        axis += left if part is ... else width


def sum_to(g: Any, shape: tuple[int, ...]) -> Any:
    """Sum `g` over the axes along which an array of `shape` was broadcast to it."""
    if g.shape == shape:
        return g
    lead = g.ndim - len(shape)
    axes = (*range(lead), *(lead + i for i, n in enumerate(shape) if n == 1))
    return widen(g).sum(axis=axes).reshape(shape).astype(g.dtype, copy=False)


def plain(x: Any, writable: bool = False) -> Any:
    """Return `x`, or a copy of a NumPy array that is byte-swapped, unaligned or, on request, read-only."""
    if isinstance(x, np.ndarray) and not (
        x.dtype.isnative and (x.flags.behaved if writable else x.flags.aligned)
    ):
        return x.astype(x.dtype.newbyteorder("="))
    return x


def widen(x: Any) -> Any:
    """Return float16 as float32, in which all its arithmetic is done, and other dtypes as they are."""
    return x.astype(np.float32) if x.dtype == np.float16 else x


def window_count(size: int, k: int, stride: int, pad: int, dilate: int, overhang: int) -> int:
    """Return how many windows fit along one axis, if the last may pass the padding by `overhang` pixels."""
    return (size + 2 * pad - dilate * (k - 1) - 1 + overhang) // stride + 1
