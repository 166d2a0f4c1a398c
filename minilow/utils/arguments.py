"""Argument checks whose errors name the argument, what was expected and what came."""

import importlib
import math
import numbers
from collections.abc import Collection
from types import ModuleType
from typing import Any, TypeVar

T = TypeVar("T")


def integer(name: str, value: Any, low: int | None = None, high: int | None = None) -> int:
    """Return `value` as an int within the closed range from `low` to `high`."""
    if type(value) is not int and (isinstance(value, bool) or not isinstance(value, numbers.Integral)):
        raise TypeError(f"{name} must be an integer, got {value!r}")
    _check_range(name, int(value), low, high)
    return int(value)


def count(name: str, value: Any) -> int:
    """Return a number of steps or epochs, up to 2⁴⁰: a thousand a second for 35 years."""
    return integer(name, value, 0, 2**40)


def real(name: str, value: Any, low: float | None = None, high: float | None = None) -> float:
    """Return `value` as a finite float within the closed range from `low` to `high`."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number, got {value!r}")
    if not math.isfinite(value):
        raise ValueError(f"{name} must be finite, got {value!r}")
    _check_range(name, float(value), low, high)
    return float(value)


def _check_range(name: str, value: float, low: float | None, high: float | None) -> None:
    if low is not None and value < low:
        raise ValueError(f"{name} must be at least {low}, got {value}")
    if high is not None and value > high:
        raise ValueError(f"{name} must be at most {high}, got {value}")


def pair(name: str, value: Any, low: int) -> tuple[int, int]:
    """Return one integer or two as (vertical, horizontal)."""
    values = tuple(value) if isinstance(value, (tuple, list)) else (value, value)
    if len(values) != 2:
        raise ValueError(f"{name} must be an integer or a pair of integers, got {value!r}")
    return integer(name, values[0], low), integer(name, values[1], low)


def choice(name: str, value: T, options: Collection[Any]) -> T:
    """Return `value` if it is one of `options`."""
    if value not in list(options):
        raise ValueError(f"{name} must be one of {', '.join(map(repr, options))}; got {value!r}")
    return value


def floating(**arrays: Any) -> None:
    """Check that the named arrays share one floating-point dtype. None is passed over."""
    first = None
    for name, array in arrays.items():
        if array is None:
            continue
        if array.dtype.kind != "f" or array.dtype.itemsize > 8:
            raise TypeError(f"{name} must be float16, float32 or float64, got {array.dtype}")
        first = first or name
        if array.dtype != arrays[first].dtype:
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
