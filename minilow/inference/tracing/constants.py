"""Arrays that differ between two traces though no Function made them from the input: they follow its size."""

from __future__ import annotations

from typing import Any

import numpy as np

from minilow.inference.tracing.builder import Builder
from minilow.inference.tracing.tracer import Value, same
from minilow.utils.arguments import require

_UNTRACEABLE = (
    "changes with the data or the batch size, but does not come from a Function; "
    "compute it from Variables with minilow.functions, not from their arrays"
)
_SLICE_IT = (
    "; to follow a dynamic axis, slice an array that is long enough, or use arange, "
    "and compute with the result as a Variable"
)


def following_constant(builder: Builder, x: Value, other: Value, what: str) -> int:
    """Add the nodes that give the array of `x` in the first trace and that of `other` in the second."""
    a, b = x.array, other.array
    require(a.ndim == b.ndim and a.size and b.size, f"{what} {_UNTRACEABLE}")
    parts = [part_of_whole(each.view) for each in (x, other)]
    if parts[0] and parts[1] and same(parts[0][0], parts[1][0]) and same(x.view, a) and same(other.view, b):
        (whole, index), (_, twin) = parts[0], parts[1]
        if builder.lengths.explain(builder.current, index, twin) is not None:
            y = builder.add_following("GetItem", [builder.constant(whole)], {"index": index}, {"index": twin})
            return y if whole.ndim == a.ndim else builder.to_shape("Reshape", y, a.shape, b.shape)
    first = a[(..., *(slice(None if m == n else 1) for m, n in zip(a.shape, b.shape)))]
    if all(same(np.broadcast_to(first, each.shape), each) for each in (a, b)):  # such as a state of zeros
        return builder.to_shape("BroadcastTo", builder.constant(first), a.shape, b.shape)
    counted, twin_counted = as_range(a), as_range(b)
    if (
        x.trace
        and a.ndim == 1
        and counted
        and twin_counted
        and _counts_samples(builder, counted, twin_counted)
    ):
        settings = {
            "start": counted.start,
            "stop": counted.start + len(counted) // builder.lengths.batches[0],
        }
        return builder.add("Range", [builder.constant(a.dtype.type(0)), 0], settings)
    require(builder.lengths, f"{what} {_UNTRACEABLE}")
    if counted is None or twin_counted is None:
        raise ValueError(f"{what} {_UNTRACEABLE}{_SLICE_IT}")
    y = _range(builder, a.dtype, counted, twin_counted)
    return y if a.ndim == 1 else builder.to_shape("Reshape", y, a.shape, b.shape)


def _counts_samples(builder: Builder, first: range, second: range) -> bool:
    """Only a `watched` range is asked, since any other may hold data that rise by chance."""
    per_sample, rest = divmod(len(first), builder.lengths.batches[0])
    return first.start == second.start and not rest and len(second) == per_sample * builder.lengths.batches[1]


def _range(builder: Builder, dtype: np.dtype, first: range, second: range) -> int:
    start = builder.lengths.find(builder.current, (first.start, second.start))
    count = builder.lengths.find(builder.current, (len(first), len(second)))
    zero, settings = builder.constant(dtype.type(0)), {"start": first.start, "stop": first.stop}
    if start is None or count is None:
        return builder.add_following("Range", [zero], settings, {"start": second.start, "stop": second.stop})
    y = builder.add("Range", [zero], settings)
    builder.nodes[-1].lengths = [
        {"at": ["start"], "value": start},
        {"at": ["stop"], "value": ("+", start, count)},
    ]
    return y


def as_range(x: np.ndarray) -> range | None:
    """Return the range that x holds, if it has whole numbers that rise by one."""
    if x.dtype.kind not in "iuf" or not x.size or not np.isfinite(x).all():
        return None
    start = int(x.flat[0])
    counted = (start + np.arange(x.size)).astype(x.dtype)
    return range(start, start + x.size) if same(x.ravel(), counted) else None


def part_of_whole(view: np.ndarray | None) -> tuple[np.ndarray, list[list[int | None]]] | None:
    """Return the array that `view` was sliced from, and each axis's [start, stop, None], if that is so."""
    whole = None if view is None else view.base
    if view is None or not isinstance(whole, np.ndarray) or not whole.flags.c_contiguous or not view.size:
        return None
    offset = (view.ctypes.data - whole.ctypes.data) // whole.itemsize
    if whole.ndim < view.ndim and view.flags.c_contiguous and whole.dtype == view.dtype:  # it was reshaped
        return whole.ravel(), [[offset, offset + view.size, None]]
    starts = np.unravel_index(offset, whole.shape)
    lengths = {stride: n for stride, n in zip(view.strides, view.shape) if n > 1}
    index: list[Any] = [
        [int(start), int(start) + (lengths.get(stride, 1) if n > 1 else 1), None]
        for start, stride, n in zip(starts, whole.strides, whole.shape)
    ]
    part = whole[tuple(slice(*each) for each in index)]
    is_the_part = same(part.ravel(), view.ravel()) and (whole.ndim != view.ndim or part.shape == view.shape)
    return (whole, index) if is_the_part else None
