"""Argument checks whose errors name the argument, what was expected and what came."""

import importlib
import math
import numbers
from collections.abc import Collection, Sequence
from types import ModuleType
from typing import Any, TypeVar

import numpy as np

T = TypeVar("T")
Number = TypeVar("Number", int, float)
Ints = int | Sequence[int]  # one, or one for each axis


def require(condition: object, message: str) -> None:
    """Raise a ValueError unless the condition holds."""
    if not condition:
        raise ValueError(message)


def flag(name: str, value: object) -> bool:
    """Return `value` if it is True or False."""
    if not isinstance(value, (bool, np.bool_)):
        raise TypeError(f"{name} must be True or False, got {value!r}")
    return bool(value)


def integer(name: str, value: Any, low: int | None = None, high: int | None = None) -> int:
    """Return `value` as an int within the closed range from `low` to `high`."""
    if type(value) is not int and (isinstance(value, bool) or not isinstance(value, numbers.Integral)):
        raise TypeError(f"{name} must be an integer, got {value!r}")
    return _within(name, value if isinstance(value, int) else int(value), low, high)  # it may be traced


def count(name: str, value: object) -> int:
    """Return a number of steps or epochs, up to 2⁴⁰: a thousand a second for 35 years."""
    return integer(name, value, 0, 2**40)


def real(name: str, value: Any, low: float | None = None, high: float | None = None) -> float:
    """Return `value` as a finite float within the closed range from `low` to `high`."""
    if type(value) is not float and (isinstance(value, bool) or not isinstance(value, numbers.Real)):
        raise TypeError(f"{name} must be a number, got {value!r}")
    if not math.isfinite(value):
        raise ValueError(f"{name} must be finite, got {value!r}")
    return _within(name, float(value), low, high)


def _within(name: str, value: Number, low: float | None, high: float | None) -> Number:
    if low is not None and value < low:
        raise ValueError(f"{name} must be at least {low}, got {value}")
    if high is not None and value > high:
        raise ValueError(f"{name} must be at most {high}, got {value}")
    return value


def pair(name: str, value: object, low: int) -> tuple[int, int]:
    """Return one integer or two as (vertical, horizontal)."""
    if not isinstance(value, (tuple, list)):
        first = second = value
    elif len(value) == 2:
        first, second = value
    else:
        raise ValueError(f"{name} must be an integer or a pair of integers, got {value!r}")
    if type(first) is int and type(second) is int and first >= low and second >= low:
        return first, second
    return integer(name, first, low), integer(name, second, low)


def single(name: str, value: object, low: int) -> int:
    """Return an integer that may come alone or in a sequence of one."""
    if isinstance(value, (tuple, list)) and len(value) != 1:
        raise ValueError(f"{name} must be an integer or a sequence of one, got {value!r}")
    return integer(name, value[0] if isinstance(value, (tuple, list)) else value, low)


def axis_index(axis: Any, ndim: int, name: str = "axis") -> int:
    """Return one of `ndim` axes, counted from the front."""
    if not -ndim <= integer(name, axis) < ndim:
        raise ValueError(f"{name} must name one of {ndim} axes, got {axis}")
    return int(axis) % ndim


def axis_tuple(axis: object, ndim: int) -> tuple[int, ...]:
    """Return one axis, several, or all (None), sorted and counted from the front."""
    if axis is None:
        return tuple(range(ndim))
    axes = [axis_index(a, ndim) for a in unpacked((axis,))]
    if len(set(axes)) < len(axes):
        raise ValueError(f"axis must not name an axis twice, got {axis}")
    return tuple(sorted(axes))


def unpacked(arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    """Accept both f(2, 3) and f((2, 3))."""
    if len(arguments) == 1 and isinstance(arguments[0], (tuple, list)):
        return tuple(arguments[0])
    return arguments


def shape_of(name: str, value: object) -> tuple[int, ...]:
    """Return one positive length, or several, as a shape."""
    return tuple(integer(name, n, 1) for n in unpacked((value,)))


def choice(name: str, value: T, options: Collection[object]) -> T:
    """Return `value` if it is one of `options`."""
    if value not in list(options):
        raise ValueError(f"{name} must be one of {', '.join(map(repr, options))}; got {value!r}")
    return value


def floating(**arrays: Any) -> None:
    """Check that the named arrays or Specs share one floating-point dtype. None is passed over."""
    first = None
    for name, array in arrays.items():
        if array is None:
            continue
        dtype = np.dtype(array.dtype)  # a Spec holds only its name
        if dtype.kind != "f" or dtype.itemsize > 8:
            raise TypeError(f"{name} must be float16, float32 or float64, got {array.dtype}")
        if first is None:
            first = name
        elif array.dtype != arrays[first].dtype:
            raise TypeError(
                f"{name} must have the dtype of {first}, {arrays[first].dtype}, got {array.dtype}"
            )


def import_extra(module: str, extra: str, purpose: str) -> ModuleType:
    """Import an optional dependency, or say which extra supplies it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(
            f"{purpose} needs {module.partition('.')[0]}: install minilow's '{extra}' extra "
            f"(pip install '.[{extra}]' in the checkout)"
        ) from error
