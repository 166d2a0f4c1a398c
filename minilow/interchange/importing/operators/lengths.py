"""A file's arithmetic on shapes, done in Python's own numbers, so that tracing sees it.

A shape is an array of objects until an operator that is not listed here needs it as int64 or float64.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from minilow.interchange.importing.operators import moves

_INT64, _DOUBLE = 7, 11  # ONNX's numbers for the dtypes that Python's numbers stand for exactly


def shape_of(x: Any, start: int = 0, end: int | None = None) -> np.ndarray:
    return (
        np.array(x.shape[start:end], np.int64)
        if type(x) is np.ndarray
        else np.fromiter(x.shape[start:end], object)
    )


def size_of(x: Any) -> np.ndarray:
    return _boxed(math.prod(x.shape))


def as_numbers(x: Any) -> Any:
    """Return an array of lengths as one of numbers, and anything else as it is."""
    if not holds_lengths(x):
        return x
    return np.array([np.asarray(n) for n in x.flat] or np.empty(0, np.int64)).reshape(x.shape)


def computed(op: str, inputs: list[Any], attributes: dict[str, Any]) -> np.ndarray | None:
    """Return the result of an operator on lengths and constants, or None if it is no such case."""
    exact = all(
        x is None or (isinstance(x, np.ndarray) and x.dtype in (object, "i8", "f8", bool)) for x in inputs
    )
    if not exact or not any(map(holds_lengths, inputs)):
        return None
    if op in _MOVES and holds_lengths(inputs[0]):
        return _boxed(_MOVES[op](inputs[0], *map(as_numbers, inputs[1:]), **attributes))
    if op == "ReduceProd" and inputs[0].ndim == len(inputs) == 1:
        return _boxed(math.prod(inputs[0])).reshape([1] * attributes.get("keepdims", 1))
    if op == "Concat":
        return np.concatenate([x.astype(object) for x in inputs], **attributes)
    if op == "Cast" and attributes["to"] in (_INT64, _DOUBLE):
        return _each(math.trunc if attributes["to"] == _INT64 else lambda n: n * 1.0, *inputs)
    if op in _COMPARISONS:
        return _each(_COMPARISONS[op], *inputs).astype(bool)
    return _each(_ARITHMETIC[op], *inputs) if op in _ARITHMETIC and not any(attributes.values()) else None


def holds_lengths(x: Any) -> bool:
    return isinstance(x, np.ndarray) and x.dtype == object


def _boxed(result: Any) -> np.ndarray:
    """NumPy gives one element as itself."""
    return result if isinstance(result, np.ndarray) else np.fromiter([result], object).reshape(())


def _each(function: Callable[..., Any], *arrays: np.ndarray | None) -> np.ndarray:
    return _boxed(np.frompyfunc(function, len(arrays), 1)(*(_boxed(x).astype(object) for x in arrays)))


def _divide(a: Any, b: Any) -> Any:
    """Whole numbers are divided towards zero."""
    if not (isinstance(a, int) and isinstance(b, int)):
        return a / b
    return a // b if (a >= 0) == (b > 0) else -(-a // b)


def _clip(n: Any, low: Any = None, high: Any = None) -> Any:
    n = n if low is None else max(n, low)
    return n if high is None else min(n, high)


_MOVES: dict[str, Callable[..., Any]] = {
    "Identity": lambda x: x,
    "Gather": lambda x, indices, axis=0: x.take(indices, axis),
    "Slice": moves.OPERATORS["Slice"],
    "Reshape": lambda x, shape, allowzero=0: x.reshape([n or x.shape[i] for i, n in enumerate(shape)]),
    "Squeeze": lambda x, axes=None: x.squeeze(None if axes is None else tuple(axes)),
    "Unsqueeze": lambda x, axes: np.expand_dims(x, tuple(axes)),
}
_COMPARISONS = {
    "Equal": operator.eq,
    "Less": operator.lt,
    "LessOrEqual": operator.le,
    "Greater": operator.gt,
    "GreaterOrEqual": operator.ge,
}
_ARITHMETIC: dict[str, Callable[..., Any]] = {
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "Div": _divide,
    "Mod": operator.mod,
    "Neg": operator.neg,
    "Abs": abs,
    "Floor": lambda n: math.floor(n) * 1.0,
    "Ceil": lambda n: math.ceil(n) * 1.0,
    "Round": lambda n: round(n) * 1.0,
    "Min": lambda *numbers: min(numbers),
    "Max": lambda *numbers: max(numbers),
    "Clip": _clip,
    "Where": lambda condition, a, b: a if condition else b,
}
