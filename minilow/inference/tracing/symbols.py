"""What a model's own Python gets when it asks a traced Variable for its shape or its array."""

from __future__ import annotations

import math
import numbers
import operator
from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np
from numpy.typing import DTypeLike

from minilow.core.function import current_tracer
from minilow.inference.graph.expressions import NEGATIONS, OPERATORS, Expression, Number

_MOST_TERMS = 200  # of one expression, which a loop could otherwise double at every turn
_UFUNCS: dict[np.ufunc, Callable[..., Any]] = {
    np.less: operator.lt,
    np.less_equal: operator.le,
    np.equal: operator.eq,
    np.not_equal: operator.ne,
    np.greater_equal: operator.ge,
    np.greater: operator.gt,
    np.add: operator.add,
    np.subtract: operator.sub,
    np.multiply: operator.mul,
    np.floor_divide: operator.floordiv,
    np.remainder: operator.mod,
    np.minimum: min,
    np.maximum: max,
}


def running_trace(serial: int) -> Any:
    """Return this thread's trace if it has this serial number, else None."""
    trace = current_tracer()
    return trace if trace is not None and trace.serial == serial else None


def _operator(name: str, reflected: bool = False) -> Callable[..., Any]:
    def method(self: Symbol, other: Any, modulus: Any = None) -> Any:
        if modulus is not None:
            return method(self, other) % modulus
        operands = (other, self) if reflected else (self, other)
        return self.apply(name, *operands) if isinstance(other, numbers.Real) else NotImplemented

    return method


class Symbol:
    """A length, or a number computed from lengths. It tells its trace what is done with it.

    Arithmetic gives another Symbol. A comparison gives the example's answer, which becomes a condition.
    Outside its trace, it is the plain number.
    """

    def __init__(self, number: Number, expression: Expression, trace: int, terms: int = 1) -> None:
        self.number, self.expression, self.trace, self.terms = number, expression, trace, terms

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.number)  # as in any proxy, for `isinstance(n, int)`

    def apply(self, name: str, *operands: Any) -> Any:
        """Return the result of an operator on this Symbol, and on any other number."""
        parts = [x if type(x) is Symbol and x.trace == self.trace else _constant(x) for x in operands]
        result = OPERATORS[name](*(x.number for x in parts))
        trace, terms = running_trace(self.trace), sum(x.terms for x in parts) + 1
        if trace is None:
            return result
        if name in NEGATIONS:
            trace.note_condition((name if result else NEGATIONS[name], *(x.expression for x in parts)))
            return result
        symbol = Symbol(result, (name, *(x.expression for x in parts)), self.trace, terms)
        return symbol if terms <= _MOST_TERMS else symbol.plain()

    def plain(self) -> Number:
        """Return the number itself, whose further use the trace cannot see."""
        if trace := running_trace(self.trace):
            trace.note_plain(self.expression)
        return self.number

    __add__, __radd__ = _operator("+"), _operator("+", True)
    __sub__, __rsub__ = _operator("-"), _operator("-", True)
    __mul__, __rmul__ = _operator("*"), _operator("*", True)
    __truediv__, __rtruediv__ = _operator("/"), _operator("/", True)
    __floordiv__, __rfloordiv__ = _operator("//"), _operator("//", True)
    __mod__, __rmod__ = _operator("%"), _operator("%", True)
    __pow__, __rpow__ = _operator("**"), _operator("**", True)
    __and__ = __rand__ = _operator("&")
    __or__ = __ror__ = _operator("|")
    __xor__ = __rxor__ = _operator("^")
    __lt__, __le__ = _operator("<"), _operator("<=")
    __gt__, __ge__ = _operator(">"), _operator(">=")
    __eq__, __ne__ = _operator("=="), _operator("!=")

    def __divmod__(self, other: Any) -> Any:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> Any:
        return other // self, other % self

    def __lshift__(self, bits: int) -> Any:
        return self * 2**bits

    def __rlshift__(self, other: int) -> Any:
        return other * 2**self

    def __rshift__(self, bits: int) -> Any:
        return self // 2**bits

    def __pos__(self) -> Any:
        return self

    def __invert__(self) -> Any:
        return -1 - self

    def __neg__(self) -> Any:
        return 0 - self

    def __abs__(self) -> Any:
        return self if self >= 0 else -self

    def __bool__(self) -> bool:
        return self != 0

    def __floor__(self) -> Any:
        return self if type(self.number) is int else self.apply("floor", self)

    def __ceil__(self) -> Any:
        return -math.floor(-self)

    def __trunc__(self) -> Any:
        return math.floor(self) if type(self.number) is int or self >= 0 else math.ceil(self)

    def __round__(self, digits: int | None = None) -> Any:
        return self.apply("round", self) if digits is None else round(self.plain(), digits)

    def __int__(self) -> int:
        return with_plain_numbers(math.trunc(self))

    def __index__(self) -> int:
        if type(self.number) is not int:
            raise TypeError("'float' object cannot be interpreted as an integer")
        return int(self)

    def __float__(self) -> float:
        return float(self.plain())

    def __hash__(self) -> int:
        return hash(self.plain())

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.plain(), dtype)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        operands = [x[()] if type(x) is np.ndarray else x for x in inputs]  # NumPy wraps its own in arrays
        on_numbers = all(isinstance(x, (int, float, np.integer)) for x in operands)
        if ufunc in _UFUNCS and on_numbers and method == "__call__" and not options:
            return _UFUNCS[ufunc](*(x if type(x) is Symbol else _constant(x).number for x in operands))
        return getattr(ufunc, method)(*with_plain_numbers(inputs), **options)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return type(self.number), (self.plain(),)

    def __getattr__(self, name: str) -> Any:
        getattr(self.number, name)  # so that asking for what no number has notes nothing
        return getattr(self.plain(), name)

    def __format__(self, specification: str) -> str:
        return format(self.number, specification)

    def __repr__(self) -> str:
        return repr(self.number)


def _constant(number: Any) -> Symbol:
    number = int(number) if isinstance(number, numbers.Integral) else float(number)
    return Symbol(number, number, 0)


def with_plain_numbers(argument: Any) -> Any:
    """Return a Function's argument without the Symbols that it is, or that its tuples and slices hold."""
    if type(argument) is Symbol:
        return argument.plain()
    if type(argument) in (tuple, list):
        return type(argument)(map(with_plain_numbers, argument))
    if type(argument) is slice:
        return slice(*map(with_plain_numbers, (argument.start, argument.stop, argument.step)))
    return argument


class HiddenArray:
    """The array of a traced Variable. It shows its shape and dtype, and may be passed to a Function."""

    _OF_SHAPES = (np.shape, np.ndim, np.size, np.zeros_like, np.ones_like, np.full_like, np.empty_like)
    device = "cpu"

    def __init__(self, trace: Any, value: Any, array: np.ndarray) -> None:
        self.trace, self.traced, self.hidden = trace, value, array
        self.dtype = array.dtype
        self.ndim = array.ndim
        self.itemsize = array.itemsize
        self.flags = array.flags

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return np.ndarray

    @property
    def shape(self) -> tuple[int, ...]:
        return self.traced.shape()

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.itemsize

    def __len__(self) -> int:
        return int(self.shape[0])

    def __repr__(self) -> str:
        return f"<traced {self.dtype} array of shape {self.shape}>"

    def astype(self, dtype: DTypeLike, copy: bool = True) -> HiddenArray:
        return self if dtype == self.dtype else self.refuse()

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if function not in self._OF_SHAPES:
            self.refuse()
        return function(np.broadcast_to(np.zeros((), self.dtype), self.shape), *args[1:], **kwargs)

    def __getattr__(self, name: str) -> NoReturn:
        getattr(np.ndarray, name)  # an AttributeError for what no array has
        self.refuse()

    def refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise self.trace.note_reading()


# Python looks these up in the class, and so never asks `__getattr__`.
_PAIRWISE = [
    "add",
    "sub",
    "mul",
    "truediv",
    "floordiv",
    "mod",
    "pow",
    "matmul",
    "and",
    "or",
    "xor",
    "lshift",
    "rshift",
]
_OTHERS = [
    "array",
    "getitem",
    "setitem",
    "iter",
    "bool",
    "int",
    "float",
    "index",
    "neg",
    "pos",
    "abs",
    "invert",
    "lt",
    "le",
    "eq",
    "ne",
    "ge",
    "gt",
]
for _name in (*_PAIRWISE, *(f"r{name}" for name in _PAIRWISE), *_OTHERS):
    setattr(HiddenArray, f"__{_name}__", HiddenArray.refuse)
