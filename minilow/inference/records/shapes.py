"""The records of operations that rearrange, join, pick and reduce."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from minilow.core import operators, reductions
from minilow.functions import shapes
from minilow.functions.reductions import LogSumExp
from minilow.inference.graph.lengths import Length, Shape, broadcast, may_equal, quotient, sliced
from minilow.inference.graph.nodes import MAX_ELEMENTS, FrozenStep, Spec, checked_shape, flag, require
from minilow.inference.records.base import Record, off_batch_axis
from minilow.utils.arguments import integer


def _reduction(name: str, function: type) -> Record:
    def shape(step: FrozenStep, x: Spec) -> Shape:
        axes, keep = [integer("axis", i, 0) for i in step.settings["axis"]], flag(step, "keepdims")
        return tuple(1 if i in axes else n for i, n in enumerate(x.shape) if keep or i not in axes)

    return Record(name, function, ("axis", "keepdims"), shape)


def _argmax_shape(step: FrozenStep, x: Spec) -> Shape:
    axis = step.settings["axis"]
    return () if axis is None else x.shape[: integer("axis", axis, 0)] + x.shape[axis + 1 :]


def _transpose_shape(step: FrozenStep, x: Spec) -> Shape:
    axes = step.settings["axes"]
    return x.shape[::-1] if axes is None else tuple(x.shape[integer("axes", i)] for i in axes)


def _split_shape(step: FrozenStep, x: Spec) -> list[Spec]:
    axis = integer("axis", step.settings["axis"], 0, len(x.shape) - 1)
    require(len(step.settings["indices"]) == len(step.outputs) - 1, "there must be an output for each piece")
    cuts = itertools.pairwise([0, *step.settings["indices"], None])
    lengths = [sliced(x.shape[axis], slice(*cut)) for cut in cuts]
    return [Spec((*x.shape[:axis], n, *x.shape[axis + 1 :]), x.dtype) for n in lengths]


def _concat_shape(step: FrozenStep, *inputs: Spec) -> Shape:
    axis = integer("axis", step.settings["axis"], 0)
    first, *others = [x.shape[:axis] + x.shape[axis + 1 :] for x in inputs]
    require(all(may_equal(first, other) for other in others), f"the inputs may differ along axis {axis} only")
    return (*first[:axis], sum(x.shape[axis] for x in inputs), *first[axis:])


def _pad_shape(step: FrozenStep, x: Spec) -> Spec:
    widths = [integer("pad_width", a, 0) + integer("pad_width", b, 0) for a, b in step.settings["pad_width"]]
    values = np.asarray(step.settings["constant_values"])
    require(values.dtype.kind in "biuf", "constant_values must be numbers")
    np.pad(np.zeros((1,) * len(x.shape), x.dtype), 0, constant_values=values)
    return Spec(tuple(n + width for n, width in zip(x.shape, widths, strict=True)), x.dtype)


# The lengths at a Reshape's or BroadcastTo's `batch_axes` are per sample. A second input gives the batch.


def _target(step: FrozenStep, like: Any) -> Shape:
    axes = step.settings["batch_axes"]
    return tuple(n * like.shape[0] if i in axes else n for i, n in enumerate(step.settings["shape"]))


def _checked_target(step: FrozenStep, like: Spec | None) -> Shape:
    shape, axes = step.settings["shape"], step.settings["batch_axes"]
    checked_shape([1 if type(n) is int and n == -1 else n for n in shape], MAX_ELEMENTS)
    require(all(shape[integer("batch_axes", i, 0)] > 0 for i in axes), "batch_axes must name given lengths")
    require(bool(axes) == (like is not None), "batch_axes and a second input must come together")
    return _target(step, like)


def _reshape_shape(step: FrozenStep, x: Spec, like: Spec | None = None) -> Spec:
    shape = _checked_target(step, like)
    rest = quotient(math.prod(x.shape), math.prod(n for n in shape if n != -1))
    require(
        shape.count(-1) == 1 or may_equal((shape.count(-1), rest), (0, 1)), f"{x.shape} does not fit {shape}"
    )
    return Spec(tuple(rest if n == -1 else n for n in shape), x.dtype)


def _broadcast_shape(step: FrozenStep, x: Spec, like: Spec | None = None) -> Spec:
    shape = _checked_target(step, like)
    require(may_equal(broadcast(x.shape, shape), shape), f"{x.shape} does not broadcast to {shape}")
    return Spec(shape, x.dtype)


def _to_shape(name: str, function: type, shape: Any, change: Callable[..., Any]) -> Record:
    def run(step: FrozenStep, *inputs: Spec) -> Callable[..., Any]:
        fixed = tuple(step.settings["shape"])
        return lambda x, like=None: change(x, fixed if like is None else _target(step, like))

    return Record(name, function, ("shape", "batch_axes"), shape, run=run)


def index_of(step: FrozenStep) -> tuple[Any, ...]:
    """Return GetItem's index: a list stands for a slice, and a string for '...' or an array of the step."""
    named = {"...": ..., **step.arrays}
    return tuple(
        slice(*part) if isinstance(part, list) else named[part] if isinstance(part, str) else part
        for part in step.settings["index"]
    )


def axes_taken(part: Any) -> int:
    """Return how many axes a part of an index reads. A mask reads as many as it has."""
    if part is None or part is ...:
        return 0
    return np.ndim(part) if np.asarray(part).dtype == bool else 1


def _get_item_shape(step: FrozenStep, x: Spec) -> Spec:
    """NumPy's rule: integers and arrays pick elements together."""
    index, lengths = index_of(step), list(x.shape)
    spare = len(lengths) - sum(map(axes_taken, index))
    require(
        spare >= 0 and sum(part is ... for part in index) < 2, f"the index does not fit the shape {x.shape}"
    )
    kept: list[Any] = []
    picks, places = [], []
    for place, part in enumerate(index):
        taken = tuple(lengths.pop(0) for _ in range(spare if part is ... else axes_taken(part)))
        if step.lengths and isinstance(part, slice) and type(part.stop) is type(taken[0]) is int:
            # The model's own check of a length is not traced, and a slice that is cut short may broadcast.
            require(part.stop <= taken[0], f"it takes the first {part.stop} of only {taken[0]}")
        if part is None or part is ... or isinstance(part, slice):
            kept += [1] if part is None else taken if part is ... else [sliced(taken[0], part)]
        else:
            picks.append(_picked(np.asarray(part), taken))
            places.append((place, len(kept)))
    # The picks stand where their indices did; or first, if something else parts those.
    together = places and places[-1][0] - places[0][0] == len(places) - 1
    at = places[0][1] if together else 0
    return Spec((*kept[:at], *broadcast(*picks), *kept[at:], *lengths), x.dtype)


def _picked(part: np.ndarray, lengths: Shape) -> Shape:
    if part.dtype == bool:
        require(may_equal(part.shape, lengths), f"a mask must have shape {lengths}, got {part.shape}")
        return (int(part.sum()),)
    require(part.dtype.kind in "iu", f"an index must be whole numbers, got {part.dtype}")
    (n,) = lengths
    require(
        isinstance(n, Length) or ((-n <= part) & (part < n)).all(), f"an index lies outside a length of {n}"
    )
    return part.shape


def _get_item_run(step: FrozenStep, x: Spec) -> Callable[..., Any]:
    index = index_of(step)
    return lambda x: np.asarray(x[index])


def _select_shape(step: FrozenStep, x: Spec, t: Spec) -> Shape:
    fits = len(x.shape) == 2 and may_equal(x.shape[:1], t.shape)
    require(fits, f"x and t must have shapes (N, classes) and (N,), got {x.shape} and {t.shape}")
    return t.shape


def _range_shape(step: FrozenStep, zero: Spec) -> Spec:
    start = integer("start", step.settings["start"], -MAX_ELEMENTS, MAX_ELEMENTS)
    require(zero.shape == () and zero.dtype != "bool", "its input must be one number, which gives the dtype")
    return Spec((integer("stop", step.settings["stop"], start) - start,), zero.dtype)


def _range_run(step: FrozenStep, zero: Spec) -> Callable[..., Any]:
    return lambda zero: np.arange(step.settings["start"], step.settings["stop"]).astype(zero.dtype)


RECORDS = [
    Record("Range", None, ("start", "stop"), _range_shape, run=_range_run),
    Record("SelectItem", shapes.SelectItem, (), _select_shape),
    _reduction("Sum", reductions.Sum),
    _reduction("Mean", reductions.Mean),
    _reduction("Max", reductions.Max),
    _reduction("Min", reductions.Min),
    _reduction("LogSumExp", LogSumExp),
    Record("ArgMax", reductions.ArgMax, ("axis",), _argmax_shape),
    Record("Transpose", operators.Transpose, ("axes",), _transpose_shape),
    Record(
        "SplitAxis",
        shapes.SplitAxis,
        ("indices", "axis"),
        _split_shape,
        separable=off_batch_axis,
    ),
    Record("Concat", shapes.Concat, ("axis",), _concat_shape, separable=off_batch_axis),
    Record("Pad", shapes.Pad, ("pad_width", "constant_values"), _pad_shape),
    RESHAPE := _to_shape("Reshape", operators.Reshape, _reshape_shape, np.ndarray.reshape),
    _to_shape("BroadcastTo", shapes.BroadcastTo, _broadcast_shape, np.broadcast_to),
    Record(
        "GetItem",
        operators.GetItem,
        ("index",),
        _get_item_shape,
        separable=lambda step, x: step.settings["index"][:1] == [[None, None, None]],
        run=_get_item_run,
        arrays=None,
    ),
]
