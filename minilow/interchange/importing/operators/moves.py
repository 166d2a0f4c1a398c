"""The operators that rearrange, pick or repeat elements."""

import itertools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

import minilow.functions as F
from minilow.core.variable import Variable
from minilow.functions.embedding import Take
from minilow.functions.shapes import BroadcastTo, Pad, SplitAxis
from minilow.interchange.importing.operators.tools import (
    along,
    beside,
    counted,
    listed,
    number_like,
    peek,
)
from minilow.utils.arguments import axis_index, axis_tuple, choice, require

_FAR = 2**31 - 1  # an end of a slice from here on is beyond any axis


class BatchSizes(NamedTuple):
    """The batch size that a file states, and so may repeat as a plain number, and that of a call."""

    stated: int
    actual: int


def _reshape(x: Variable, shape: Any, *, allowzero: int = 0, batch: BatchSizes | None = None) -> Variable:
    lengths = [x.shape[i] if peek(n) == 0 and not allowzero else n for i, n in enumerate(listed(shape))]
    seen = [peek(n) for n in lengths]
    if batch and seen and seen[0] > 0 and seen[0] % batch.stated == 0:
        if -1 in seen:
            repeats_batch = seen[0] == batch.stated and peek(x.shape[0]) % batch.actual == 0
        else:
            repeats_batch = math.prod(seen) != peek(x.size)
        if repeats_batch:
            lengths[0] = seen[0] // batch.stated * batch.actual
    return x.reshape(lengths)


def _concat(*inputs: Variable, axis: int, batch: BatchSizes | None = None) -> Variable:
    """A file for a batch of 1 has one copy of a constant, such as a class token."""
    axis = axis_index(axis, inputs[0].ndim)
    whole = max(inputs, key=lambda x: peek(x.shape[0]))
    if batch and batch.stated == 1 and axis:
        inputs = tuple(
            x if peek(x.shape[0]) > 1 else BroadcastTo((whole.shape[0], *x.shape[1:]))(x) for x in inputs
        )
    return F.concat(inputs, axis)


def _unsqueeze(x: Variable, axes: Any) -> Variable:
    shape = list(x.shape)
    for axis in sorted(axis_tuple(listed(axes), x.ndim + len(listed(axes)))):
        shape.insert(axis, 1)
    return x.reshape(shape)


def _squeeze(x: Variable, axes: Any = None) -> Variable:
    return x.squeeze(tuple(i for i, n in enumerate(x.shape) if n == 1) if axes is None else listed(axes))


def _expand(x: Variable, shape: np.ndarray) -> Variable:
    pairs = itertools.zip_longest(reversed(x.shape), reversed(listed(shape)), fillvalue=1)
    return BroadcastTo(tuple(own if peek(n) == 1 else n for own, n in pairs)[::-1])(x)


def _constant_of_shape(shape: np.ndarray, *, value: np.ndarray | None = None) -> Variable:
    fill = np.zeros((), np.float32) if value is None else value.reshape(())
    return BroadcastTo(tuple(listed(shape)))(fill)


def _constant(**value: Any) -> np.ndarray:
    ((name, numbers),) = value.items()
    dtypes = {"value": None, "value_int": "i8", "value_ints": "i8", "value_float": "f4", "value_floats": "f4"}
    return np.asarray(numbers, dtypes[choice("its attribute", name, dtypes)])


def _range(start: np.ndarray, limit: np.ndarray, delta: np.ndarray, *, stash_type: int = 1) -> Variable:
    first, stop, step = start.item(), limit.item(), delta.item()
    dtype = np.dtype(np.int64) if delta.dtype == object else delta.dtype
    if dtype.kind == "f" or step in (0, 1):
        return counted(first, stop, dtype, step)
    # Tracing follows only a range that rises by one.
    count = -((first - stop) // step)
    return counted(0, count, dtype) * step + counted(first, first + 1, dtype)


def _slice(x: Variable, starts: Any, ends: Any, axes: Any = None, steps: Any = None) -> Variable:
    index = [slice(None)] * x.ndim
    axes = range(len(starts)) if axes is None else axes
    steps = [1] * len(starts) if steps is None else steps
    for axis, start, end, step in zip(*map(listed, (axes, starts, ends, steps)), strict=True):
        if step < 0 and peek(start) < 0:  # ONNX stops at the first element, where Python would take none
            start = max(start, -x.shape[axis])
        start, end = (n if abs(peek(n)) < _FAR else _FAR * (1 if n > 0 else -1) for n in (start, end))
        index[axis] = slice(start, None if peek(end) == (_FAR if step > 0 else -_FAR) else end, step)
    return x[tuple(index)]


def _split(x: Variable, split: Any = None, *, num_outputs: int, axis: int = 0) -> Any:
    axis = axis_index(axis, x.ndim)
    sizes = [-(-x.shape[axis] // num_outputs)] * num_outputs if split is None else listed(split)
    return SplitAxis(tuple(itertools.accumulate(sizes[:-1])), axis)(x)


def _gather(x: Variable, indices: Variable | np.ndarray, *, axis: int = 0) -> Variable:
    if isinstance(indices, Variable):
        return Take(axis_index(axis, x.ndim))(x, indices)
    return along(x, axis, np.asarray(indices, np.int64) if indices.ndim else indices.item())


def _gather_elements(x: Variable, indices: Variable, *, axis: int = 0) -> Variable:
    def places(i: int) -> Variable:
        return beside(counted(0, indices.shape[i]).reshape(-1, *[1] * (x.ndim - 1 - i)), x)

    return Take(0)(x, *(indices if i == axis_index(axis, x.ndim) else places(i) for i in range(x.ndim)))


def _gather_nd(x: Variable, indices: Variable, *, batch_dims: int = 0) -> Variable:
    choice("batch_dims", batch_dims, (0,))
    return Take(0)(x, *(indices[..., i] for i in range(indices.shape[-1])))


def _scatter_nd(x: Variable, indices: Variable, updates: Variable, *, reduction: str = "none") -> Variable:
    """Gather each slice of the result from x, or from the last update that names it."""
    choice("reduction", reduction, ("none",))
    depth = peek(indices.shape[-1])
    rows = indices.reshape(-1, depth)
    targets: Any = 0
    for axis, length in enumerate(x.shape[:depth]):
        targets = targets * length + rows[:, axis] + (rows[:, axis] < 0) * length
    count = math.prod(x.shape[:depth])
    slices = F.concat([y.reshape(-1, *x.shape[depth:]) for y in (x, updates)], 0)
    own = beside(counted(0, count).reshape(-1, 1), x)
    of_updates = beside(counted(count, slices.shape[0]), x)
    sources = F.concat([own, (own == targets) * of_updates], 1).max(axis=1)
    return Take(0)(slices, sources).reshape(x.shape)


def _pad(x: Variable, pads: Any, value: Any = None, axes: Any = None, *, mode: str = "constant") -> Variable:
    """A negative width cuts. Constants are added before that, and copies of x after it."""
    choice("mode", mode, ("constant", "reflect", "edge", "wrap"))
    widths, cuts, pads = [[0, 0]] * x.ndim, [slice(None)] * x.ndim, listed(pads)
    axes = range(x.ndim) if axes is None else listed(axes)
    for axis, before, after in zip(axes, pads[: len(axes)], pads[len(axes) :], strict=True):
        widths[axis] = [n if peek(n) >= 0 else 0 for n in (before, after)]
        cuts[axis] = slice(-before if peek(before) < 0 else None, after if peek(after) < 0 else None)
    if mode == "constant":
        x = Pad(widths, 0 if value is None else np.asarray(value).item())(x)
    if any(peek(n) < 0 for n in pads):
        x = x[tuple(cuts)]
    for axis, (before, after) in enumerate(widths):
        if mode != "constant" and (before or after):
            x = F.concat([_edge(x, axis, before, mode), x, _edge(x, axis, after, mode, at_end=True)], axis)
    return x


def _edge(x: Variable, axis: int, count: int, mode: str, at_end: bool = False) -> Variable:
    """Return the `count` slices of padding that go before x, or after it."""
    if mode == "edge":
        return F.repeat(along(x, axis, slice(-1, None) if at_end else slice(1)), count, axis)
    require(count + (mode == "reflect") <= x.shape[axis], f"its padding of {count} is longer than its input")
    if not count:
        return along(x, axis, slice(0))
    if mode == "wrap":
        return along(x, axis, slice(count) if at_end else slice(-count, None))
    return along(x, axis, slice(-2, -2 - count, -1) if at_end else slice(count, 0, -1))


def _triangle(x: Variable, k: np.ndarray | None = None, *, upper: int = 1) -> Variable:
    offset = 0 if k is None else k.item()
    rows = counted(offset, offset + x.shape[-2])[:, None]
    columns = counted(0, x.shape[-1])
    return F.where(beside(columns >= rows if upper else columns <= rows, x), x, number_like(0, x))


def _depth_to_space(x: Variable, *, blocksize: int, mode: str = "DCR") -> Variable:
    (batch, _, height, width), n = x.shape, blocksize
    if choice("mode", mode, ("DCR", "CRD")) == "DCR":
        y = x.reshape(batch, n, n, -1, height, width).transpose(0, 3, 4, 1, 5, 2)
    else:
        y = x.reshape(batch, -1, n, n, height, width).transpose(0, 1, 4, 2, 5, 3)
    return y.reshape(batch, -1, height * n, width * n)


OPERATORS: dict[str, Callable[..., Any]] = {
    "Reshape": _reshape,
    "Flatten": lambda x, axis=1: x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:])),
    "Squeeze": _squeeze,
    "Unsqueeze": _unsqueeze,
    "Transpose": lambda x, perm=None: x.transpose(perm),
    "Concat": _concat,
    "Split": _split,
    "Slice": _slice,
    "Gather": _gather,
    "GatherElements": _gather_elements,
    "GatherND": _gather_nd,
    "ScatterND": _scatter_nd,
    "Pad": _pad,
    "Expand": _expand,
    "Tile": lambda x, repeats: F.tile(x, listed(repeats)),
    "Trilu": _triangle,
    "DepthToSpace": _depth_to_space,
    "Constant": _constant,
    "ConstantOfShape": _constant_of_shape,
    "Range": _range,
}
