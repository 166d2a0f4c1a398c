"""The operators and methods that a Variable shares with an array. All are Functions, so all are traced."""

from __future__ import annotations

import numbers
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import DTypeLike

from minilow import cuda
from minilow.core import operators, reductions, variable
from minilow.core.function import current_tracer
from minilow.core.indexing import get_item
from minilow.cuda import Array
from minilow.utils.arguments import Ints, axis_index, axis_tuple, unpacked

if TYPE_CHECKING:
    from minilow.core.variable import Variable

_RANKS = {"b": 0, "u": 1, "i": 1, "f": 2, "c": 3}  # of the kinds of dtype
_OF_MASKS: dict[type, str] = {operators.Add: "logical_or", operators.Multiply: "logical_and"}


def _arithmetic(kind: type[operators.Pairwise], reflected: bool = False) -> Callable[..., Variable]:
    def method(self: Variable, other: Variable | Array | float) -> Variable:
        if not (isinstance(other, ArrayMethods) and self.requires_grad and other.requires_grad):
            self, other = _alike(self, other)
            if self.dtype == bool and kind in _OF_MASKS:
                return operators.Compare(_OF_MASKS[kind])(self, other)
        return kind()(other, self) if reflected else kind()(self, other)

    return method


def _alike(x: Variable, other: Variable | Array) -> tuple[Variable, Variable | Array]:
    """Give both operands one dtype: that of the wider kind. Integers promote as in NumPy."""
    if isinstance(other, variable.Variable):
        if x.dtype.kind in "iu" and other.dtype.kind in "iu":
            dtype = np.promote_types(x.dtype, other.dtype)
        elif x.dtype.kind == other.dtype.kind:
            return x, other
        else:
            dtype = max(x.dtype, other.dtype, key=lambda dtype: _RANKS[dtype.kind])
        return x.astype(dtype, copy=False), other.astype(dtype, copy=False)
    is_number = isinstance(other, (numbers.Real, np.bool_))
    if not is_number and not cuda.is_array(other):
        raise TypeError(f"the operand must be a Variable, an array or a number, got {type(other).__name__}")
    if x.dtype.kind != "f":
        x = x.astype(_dtype_beside(x.dtype, other, is_number), copy=False)
    with x._on_its_device():
        if is_number:
            return x, variable.wrap(x.xp.full((), other, x.dtype))
        return x, other.astype(x.dtype, copy=False)


def _dtype_beside(own: np.dtype, constant: Any, is_number: bool) -> np.dtype:
    """Return the dtype in which a mask or integers meet a number or an array."""
    theirs = (np.asarray(constant) if is_number else constant).dtype
    if own.kind == "b":
        return np.dtype(np.float32) if is_number and theirs.kind != "b" else theirs
    # In a trace it may stand for an array, which NumPy would widen.
    if theirs.kind == "f" and not current_tracer():
        raise TypeError(f"a floating-point operand needs a floating-point Variable, got {own}")
    if isinstance(constant, int):  # Python's own takes any dtype that holds it
        return own if np.iinfo(own).min <= constant <= np.iinfo(own).max else np.dtype(np.int64)
    return np.promote_types(own, theirs)


def _comparison(relation: str) -> Any:
    def method(self: Variable, other: Any) -> Any:
        if not isinstance(other, variable.Variable):
            if not (cuda.is_array(other) or isinstance(other, (numbers.Real, np.bool_, list, tuple))):
                return NotImplemented
            if isinstance(other, float) or (isinstance(other, int) and self.dtype.kind == "f"):
                other = np.array(other, np.result_type(self.dtype, other))  # as NumPy reads a Python number
            other = other if cuda.is_array(other) else np.asarray(other)
            if other.dtype.kind not in "biuf" or (self.size and not other.size):
                return NotImplemented
            other = cuda.to_device(cuda.device_of(self._values()), other)
        return operators.Compare(relation)(self, other)

    return method


def _reduction(kind: type[reductions.Reduction], integers: type | None) -> Callable[..., Variable]:
    def method(
        self: Variable,
        axis: Ints | None = None,
        dtype: DTypeLike | None = None,
        out: None = None,
        keepdims: bool = False,
    ) -> Variable:
        if out is not None:
            raise TypeError(f"out must be None for a Variable, got {type(out).__name__}")
        if dtype is None and self.dtype.kind != "f":
            dtype = integers or (np.int32 if self.dtype == bool else None)
        x = self if dtype is None else self.astype(dtype, copy=False)
        y = kind(axis_tuple(axis, x.ndim), bool(keepdims))(x)
        return y if integers else y.astype(self.dtype, copy=False)

    method.__doc__ = f"`F.{kind.__name__.lower()}`, which here also takes masks and integers."
    return method


class ArrayMethods:
    """The part of Variable that reads like NumPy.

    Comparisons give boolean Variables: masks. A mask may be combined with `&`, `|`, `^` and `~`, used in
    arithmetic, tested for its truth, and given to NumPy's functions.
    """

    __array_ufunc__ = None  # makes `array + variable` call __radd__
    __array_priority__ = 200  # the same for CuPy

    requires_grad: bool

    __add__ = _arithmetic(operators.Add)
    __radd__ = _arithmetic(operators.Add, True)
    __sub__ = _arithmetic(operators.Subtract)
    __rsub__ = _arithmetic(operators.Subtract, True)
    __mul__ = _arithmetic(operators.Multiply)
    __rmul__ = _arithmetic(operators.Multiply, True)
    __truediv__ = _arithmetic(operators.Divide)
    __rtruediv__ = _arithmetic(operators.Divide, True)
    __pow__ = _arithmetic(operators.Power)
    __rpow__ = _arithmetic(operators.Power, True)
    __matmul__ = _arithmetic(operators.MatMul)
    __rmatmul__ = _arithmetic(operators.MatMul, True)

    __hash__ = object.__hash__  # no two objects share one, so a dictionary never asks `==`
    __eq__ = _comparison("equal")
    __ne__ = _comparison("not_equal")
    __lt__ = _comparison("less")
    __le__ = _comparison("less_equal")
    __gt__ = _comparison("greater")
    __ge__ = _comparison("greater_equal")
    __and__ = __rand__ = _comparison("logical_and")
    __or__ = __ror__ = _comparison("logical_or")
    __xor__ = __rxor__ = _comparison("logical_xor")

    sum = _reduction(reductions.Sum, np.int64)
    mean = _reduction(reductions.Mean, np.float32)
    max = _reduction(reductions.Max, None)
    min = _reduction(reductions.Min, None)

    def __invert__(self) -> Variable:
        return self ^ True

    def __neg__(self) -> Variable:
        return operators.Negative()(self)

    def __abs__(self) -> Variable:
        return operators.Absolute()(self)

    def __getitem__(self, index: object) -> Variable:
        return get_item(self, index)

    def __iter__(self: Any) -> Iterator[Variable]:
        return (self[i] for i in range(len(self)))

    def __bool__(self: Any) -> bool:
        if self._array is None or self.dtype != bool:
            raise TypeError("a Variable has no truth value: test its array")
        return bool(np.asarray(self))

    def __int__(self: Any) -> int:
        if self._array is None or self.dtype != bool:
            raise TypeError("only a mask converts to a number: use the Variable's item()")
        return int(np.asarray(self).item() if self.size == 1 else bool(self))

    def __float__(self) -> float:
        return float(int(self))

    def __array__(self: Any, dtype: DTypeLike | None = None, copy: bool | None = None) -> Array:
        if self._array is None or self.dtype != bool:
            raise TypeError("expected an array, got a Variable: pass its .array, or use minilow.functions")
        return np.array(cuda.to_cpu(self.array), dtype, copy=copy)

    def __array_function__(
        self, function: Any, types: Collection[type], args: Sequence[Any], kwargs: dict[str, object]
    ) -> Any:
        masks = [isinstance(x, variable.Variable) and x.array is not None and x.dtype == bool for x in args]
        return function.__wrapped__(*(np.asarray(x) if mask else x for x, mask in zip(args, masks)), **kwargs)

    def astype(self: Any, dtype: DTypeLike | None, *, copy: bool = True) -> Variable:
        """Convert to `dtype`, as `F.cast` does. Only floating-point dtypes pass a gradient."""
        if dtype is None or np.dtype(dtype).kind not in "biuf":
            raise TypeError(f"dtype must be a boolean, integer or floating-point dtype, got {dtype!r}")
        return self if not copy and self.dtype == dtype else operators.Cast(np.dtype(dtype).name)(self)

    def copy(self: Any) -> Variable:
        """Return the same values in a new array. The gradient passes."""
        return self.astype(self.dtype)

    def any(self: Any, axis: Ints | None = None, *, keepdims: bool = False) -> Variable:
        """Return whether any element along `axis` is not zero."""
        return (self != 0).max(axis, keepdims=keepdims)

    def all(self: Any, axis: Ints | None = None, *, keepdims: bool = False) -> Variable:
        """Return whether no element along `axis` is zero."""
        return (self != 0).min(axis, keepdims=keepdims)

    def var(self: Any, axis: Ints | None = None, *, ddof: int = 0, keepdims: bool = False) -> Variable:
        """Return the sum of the n squared differences from the mean, divided by n − ddof."""
        mean = self.mean(axis, keepdims=True)
        centred = self - mean
        n = self.size // (mean.size or 1)
        variance = (centred * centred).mean(axis, keepdims=keepdims)
        if not ddof:
            return variance
        return variance * (n / (n - ddof) if n > ddof else np.inf)

    def std(self, axis: Ints | None = None, *, ddof: int = 0, keepdims: bool = False) -> Variable:
        """Return the square root of `var`."""
        return self.var(axis, ddof=ddof, keepdims=keepdims) ** 0.5

    def argmax(self: Any, axis: int | None = None) -> Variable:
        """Return the int32 position of the first largest value along `axis`, or in the flattened array."""
        return reductions.ArgMax(None if axis is None else axis_index(axis, self.ndim))(self)

    def clip(self: Any, min: float | None = None, max: float | None = None) -> Variable:
        """Limit the values to [min, max], as `F.clip` does; None leaves that side open."""
        if self.dtype.kind == "f":
            return operators.clip(self, min, max)
        x = self if min is None else self * (self >= min) + (self < min).astype(self.dtype) * min
        return x if max is None else x * (x <= max) + (x > max).astype(x.dtype) * max

    def reshape(self, *shape: Ints) -> Variable:
        """Return the same elements in another shape."""
        return operators.Reshape(unpacked(shape))(self)

    def ravel(self) -> Variable:
        """Return all the elements along one axis; `flatten` is another name for this."""
        return self.reshape(-1)

    flatten = ravel

    def squeeze(self: Any, axis: Ints | None = None) -> Variable:
        """Remove the given axes, which have length 1; by default, all such axes."""
        shape = (*self._values().shape[:1], *self.shape[1:])  # a frozen model keeps its batch axis
        axes = [i for i, n in enumerate(shape) if n == 1] if axis is None else axis_tuple(axis, self.ndim)
        if any(self.shape[i] != 1 for i in axes):
            raise ValueError(f"axis must name axes of length 1, got {axis} for shape {self.shape}")
        return self.reshape([n for i, n in enumerate(self.shape) if i not in axes])

    def transpose(self, *axes: Ints | None) -> Variable:
        """Permute the axes; with no argument, reverse them."""
        return operators.Transpose(None if axes in ((), (None,)) else unpacked(axes))(self)

    def swapaxes(self: Any, axis1: int, axis2: int) -> Variable:
        """Exchange two axes."""
        axes = list(range(self.ndim))
        i = axis_index(axis1, self.ndim, "axis1")
        j = axis_index(axis2, self.ndim, "axis2")
        axes[i] = j
        axes[j] = i
        return self.transpose(axes)

    @property
    def T(self) -> Variable:
        return self.transpose()
