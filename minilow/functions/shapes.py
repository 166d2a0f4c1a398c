"""Functions that rearrange, join and split arrays of any dtype. Results may be views of their input."""

import itertools
import numbers
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from minilow import cuda
from minilow.core.function import Arrays, Function
from minilow.core.indexing import get_item as get_item
from minilow.core.operation import Operation
from minilow.core.operators import Reshape, ToShape, Transpose
from minilow.core.specs import Spec
from minilow.core.variable import Variable, as_variable, held_array
from minilow.cuda import Array
from minilow.functions.checks import check_integers, check_rows_and_labels, checked_ids
from minilow.kernels.ops.sampling import Sampling
from minilow.utils.arguments import axis_index, choice, integer, require
from minilow.utils.arrays import broadcasts_to, sum_to, widen
from minilow.utils.lengths import may_equal, sliced


def _integers(name: str, values: Any, low: int | None = None) -> tuple[int, ...]:
    return tuple(integer(name, n, low) for n in (values if isinstance(values, Iterable) else (values,)))


def reshape(x: Any, shape: Any) -> Variable:
    """Return the elements of x, in row-major order, in another shape. One length may be -1."""
    return Reshape(_integers("shape", shape, -1))(x)


def flatten(x: Any) -> Variable:
    """Return all the elements along one axis; the batch axis is flattened too."""
    return Reshape((-1,))(x)


def expand_dims(x: Any, axis: int) -> Variable:
    """Insert an axis of length 1, which is `axis` of the result."""
    x = as_variable(x)
    shape = list(x.shape)
    shape.insert(axis_index(axis, x.ndim + 1), 1)
    return x.reshape(shape)


def squeeze(x: Any, axis: Any = None) -> Variable:
    """Remove the given axes, which have length 1; by default, all such axes."""
    return as_variable(x).squeeze(axis)


def transpose(x: Any, axes: Sequence[int] | None = None) -> Variable:
    """Permute the axes: axis i of the result is `axes[i]` of x. By default, reverse them."""
    return Transpose(None if axes is None else _integers("axes", axes))(x)


def swapaxes(x: Any, axis1: int, axis2: int) -> Variable:
    """Exchange two axes."""
    return as_variable(x).swapaxes(axis1, axis2)


class BroadcastTo(ToShape, name="BroadcastTo"):
    def forward(self, inputs: Arrays) -> Arrays:
        (x,) = inputs
        shape = tuple(self.shape)
        if not broadcasts_to(x.shape, shape):
            raise ValueError(f"x must broadcast to shape {shape}, got shape {x.shape}")
        self._shape = x.shape
        return (cuda.get_array_module(x).broadcast_to(x, shape),)

    def backward(self, inputs: Arrays, grad_outputs: Arrays) -> Arrays:
        return (sum_to(grad_outputs[0], self._shape),)

    def infer(self, x: Spec, like: Spec | None = None) -> Spec:
        shape = self.checked_target(like)
        require(-1 not in shape and broadcasts_to(x.shape, shape), f"{x.shape} does not broadcast to {shape}")
        return Spec(shape, x.dtype)

    def prepare(self, *inputs: Spec) -> Callable[..., Array]:
        return lambda x, like=None: np.broadcast_to(x, self.target(like))


def broadcast_to(x: Any, shape: Any) -> Variable:
    """Repeat x to fill `shape`, by NumPy's rules and without a copy."""
    return BroadcastTo(_integers("shape", shape, 0))(x)


def _copied(x: Variable, counts: Sequence[int], whole_axes: bool) -> Variable:
    """Repeat each axis so many times: as a whole, or element by element."""
    parts, spread = [], []
    for length, count in zip(x.shape, counts):
        # A traced length is not compared, or a frozen model would refuse the calls in which it is 1.
        copies = [] if type(count) is int and count == 1 else [count]
        parts += [1] * len(copies) + [length] if whole_axes else [length] + [1] * len(copies)
        spread += [*copies, length] if whole_axes else [length, *copies]
    return reshape(broadcast_to(reshape(x, parts), spread), [n * m for n, m in zip(x.shape, counts)])


def tile(x: Any, reps: Any) -> Variable:
    """Lay `reps[i]` copies of x along axis i, as `numpy.tile` does. Missing leading axes count as 1."""
    x, counts = as_variable(x), _integers("reps", reps, 0)
    if len(counts) > x.ndim:
        x = reshape(x, (1,) * (len(counts) - x.ndim) + x.shape)
    return _copied(x, (1,) * (x.ndim - len(counts)) + counts, whole_axes=True)


class Repeat(Function):
    """Repeats each slice along an axis its own number of times."""

    keeps_inputs = False

    def __init__(self, repeats: Sequence[int], axis: int) -> None:
        self.repeats, self.axis = repeats, axis

    def sources(self) -> np.ndarray:
        """Return the slice of x that each slice of the result is."""
        return np.repeat(np.arange(len(self.repeats)), self.repeats)

    def forward(self, inputs: Arrays) -> Arrays:
        self._sampling = Sampling(self.sources()[None], None, len(self.repeats))
        return (self._sampling.apply(inputs[0], self.axis),)

    def backward(self, inputs: Arrays, grad_outputs: Arrays) -> Arrays:
        (g,) = grad_outputs
        return (self._sampling.adjoint(widen(g), self.axis).astype(g.dtype, copy=False),)


def repeat(x: Any, repeats: Any, axis: int | None = None) -> Variable:
    """Repeat each slice along `axis`, as `numpy.repeat` does; with None, each element of the flattened x.

    `repeats` is one count, or one for each slice.
    """
    x, counts = as_variable(x), _integers("repeats", repeats, 0)
    if axis is None or not x.ndim:
        x = flatten(x)
    axis = 0 if axis is None else axis_index(axis, x.ndim)
    if len(counts) == 1:
        return _copied(x, [counts[0] if i == axis else 1 for i in range(x.ndim)], whole_axes=False)
    if len(counts) != x.shape[axis] or not counts:
        raise ValueError(f"repeats must be one count or {x.shape[axis]}, got {len(counts)}")
    return Repeat(counts, axis)(x)


class SelectItem(Operation, name="SelectItem"):
    def forward(self, inputs: Arrays) -> Arrays:
        x, t = inputs
        check_rows_and_labels(x, t)
        self.retain_inputs(())
        t, valid = checked_ids("t", t, x.shape[1], None, x.dtype if x.dtype.kind == "f" else np.float32)
        self._index, self._shape = (cuda.get_array_module(x).arange(len(x)), t), x.shape
        return (x[self._index] * valid if x.dtype.kind == "f" else x[self._index],)

    def backward(self, inputs: Arrays, grad_outputs: Arrays) -> Arrays:
        (g,) = grad_outputs
        gx = cuda.get_array_module(g).zeros(self._shape, g.dtype)
        gx[self._index] = g
        return gx, None

    def infer(self, x: Spec, t: Spec) -> Spec:
        check_rows_and_labels(x, t)
        check_integers("t", t)
        return Spec(t.shape, x.dtype)


def select_item(x: Any, t: Any) -> Variable:
    """Return x[i, t[i]] for each row i of x (N, classes), given integers t (N,).

    An index outside 0 to classes − 1 raises on the CPU. On a GPU it gives NaN, or for integers x[i, 0].
    """
    return SelectItem()(x, t)


def _pieces(array: Any, axis: int, cuts: Sequence[int]) -> Arrays:
    edges = itertools.pairwise([0, *cuts, None])
    return tuple(array[(slice(None),) * axis + (slice(start, stop),)] for start, stop in edges)


class Concat(Operation, name="Concat"):
    keeps_inputs = False

    def __init__(self, axis: int) -> None:
        self.axis = axis

    def forward(self, inputs: Arrays) -> Arrays:
        axis = self.axis
        self.infer(*inputs)
        self._cuts = list(itertools.accumulate(x.shape[axis] for x in inputs[:-1]))
        return (cuda.get_array_module(inputs[0]).concatenate(inputs, axis),)

    def backward(self, inputs: Arrays, grad_outputs: Arrays) -> Arrays:
        return _pieces(grad_outputs[0], self.axis, self._cuts)

    def infer(self, *inputs: Spec) -> Spec:
        first = inputs[0]
        axis = integer("axis", self.axis, 0, first.ndim - 1)
        if len({x.dtype for x in inputs}) > 1:
            raise TypeError(f"xs must have one dtype, got {', '.join(str(x.dtype) for x in inputs)}")
        before, after = first.shape[:axis], first.shape[axis + 1 :]
        for x in inputs:
            if x.ndim != first.ndim or not may_equal(x.shape[:axis] + x.shape[axis + 1 :], before + after):
                raise ValueError(
                    f"xs may differ along axis {axis} only, got shapes {[x.shape for x in inputs]}"
                )
        return Spec((*before, sum(x.shape[axis] for x in inputs), *after), first.dtype)

    def is_separable(self, *inputs: Spec) -> bool:
        return self.axis != 0


def _variables(xs: Iterable[Any]) -> list[Variable]:
    variables = [as_variable(x) for x in xs]
    if not variables:
        raise ValueError("xs must hold at least one array, got none")
    return variables


def concat(xs: Iterable[Any], axis: int = 1) -> Variable:
    """Join arrays of one dtype along an existing axis."""
    variables = _variables(xs)
    return Concat(axis_index(axis, variables[0].ndim))(*variables)


def stack(xs: Iterable[Any], axis: int = 0) -> Variable:
    """Join arrays of one shape and dtype along a new axis."""
    variables = _variables(xs)
    if len({held_array(x).shape for x in variables}) > 1:
        raise ValueError(f"xs must have one shape, got {[x.shape for x in variables]}")
    return concat([expand_dims(x, axis) for x in variables], axis)


class SplitAxis(Operation, name="SplitAxis"):
    keeps_inputs = False

    def __init__(self, indices: tuple[int, ...], axis: int) -> None:
        self.indices = indices
        self.axis = axis

    def forward(self, inputs: Arrays) -> Arrays:
        self._shape, self._dtype = inputs[0].shape, inputs[0].dtype
        return _pieces(inputs[0], self.axis, self.indices)

    def backward(self, inputs: Arrays, grad_outputs: Arrays) -> Arrays:
        gx = cuda.get_array_module(*grad_outputs).zeros(self._shape, self._dtype)
        for piece, g in zip(_pieces(gx, self.axis, self.indices), grad_outputs):
            if g is not None:
                piece[...] = g
        return (gx,)

    def infer(self, x: Spec) -> list[Spec]:
        axis = integer("axis", self.axis, 0, x.ndim - 1)
        lengths = [sliced(x.shape[axis], slice(*cut)) for cut in itertools.pairwise([0, *self.indices, None])]
        return [Spec((*x.shape[:axis], n, *x.shape[axis + 1 :]), x.dtype) for n in lengths]

    def is_separable(self, *inputs: Spec) -> bool:
        return self.axis != 0


def split_axis(x: Any, indices_or_sections: Any, axis: int, force_tuple: bool = True) -> Any:
    """Split x along `axis` into a number of equal pieces, or at a sorted list of positions.

    The result is a tuple; with `force_tuple=False`, a single piece is returned as it is.
    """
    x = as_variable(x)
    axis = axis_index(axis, x.ndim)
    length = x.shape[axis]
    if isinstance(indices_or_sections, numbers.Number):
        count = integer("indices_or_sections", indices_or_sections, 1)
        if length % count:
            raise ValueError(f"indices_or_sections must divide the axis's length, {length}, got {count}")
        cuts = [i * length // count for i in range(1, count)]
    else:
        cuts = [slice(i).indices(length)[1] for i in _integers("indices_or_sections", indices_or_sections)]
        if cuts != sorted(cuts):
            raise ValueError(f"indices_or_sections must be sorted, got {indices_or_sections}")
    pieces = SplitAxis(tuple(cuts), axis)(x)
    return (pieces,) if force_tuple and not cuts else pieces


def separate(x: Any, axis: int = 0) -> tuple[Variable, ...]:
    """Return the slices of x along `axis`, each without that axis: the inverse of `stack`."""
    x = as_variable(x)
    length = x.shape[axis_index(axis, x.ndim)]
    return tuple(squeeze(piece, axis) for piece in split_axis(x, length, axis)) if length else ()


class Pad(Operation, name="Pad"):
    keeps_inputs = False

    def __init__(self, pad_width: list[list[int]], constant_values: Any) -> None:
        self.pad_width = pad_width
        self.constant_values = constant_values

    def forward(self, inputs: Arrays) -> Arrays:
        (x,) = inputs
        self._inside = tuple(slice(before, before + n) for (before, _), n in zip(self.pad_width, x.shape))
        if not x.ndim:
            return (x,)
        return (cuda.get_array_module(x).pad(x, self.pad_width, constant_values=self.constant_values),)

    def backward(self, inputs: Arrays, grad_outputs: Arrays) -> Arrays:
        return (grad_outputs[0][self._inside],)

    def infer(self, x: Spec) -> Spec:
        widths = [integer("pad_width", a, 0) + integer("pad_width", b, 0) for a, b in self.pad_width]
        values = np.asarray(self.constant_values)
        require(values.dtype.kind in "biuf", "constant_values must be numbers")
        np.pad(np.zeros((1,) * x.ndim, x.dtype), 0, constant_values=values)  # which checks their shape
        return Spec(tuple(n + width for n, width in zip(x.shape, widths, strict=True)), x.dtype)


def pad(x: Any, pad_width: Any, mode: str, *, constant_values: Any = 0) -> Variable:
    """Surround x with constants, as `numpy.pad` does. `mode` must be 'constant'.

    `pad_width` is one width, a pair (before, after), or a pair for each axis.
    """
    choice("mode", mode, ("constant",))
    x = as_variable(x)
    pad_width = pad_width.tolist() if isinstance(pad_width, np.ndarray) else pad_width
    is_nested = isinstance(pad_width, Sequence) and all(isinstance(pair, Iterable) for pair in pad_width)
    pairs = [_integers("pad_width", pair, 0) for pair in (pad_width if is_nested else [pad_width])]
    if len(pairs) not in (1, x.ndim) or any(len(pair) not in (1, 2) for pair in pairs):
        raise ValueError(f"pad_width must be a width, a pair or {x.ndim} pairs, got {pad_width!r}")
    widths = [[pair[0], pair[-1]] for pair in (pairs * x.ndim if len(pairs) == 1 else pairs)]
    return Pad(widths, np.asarray(constant_values).tolist())(x)
