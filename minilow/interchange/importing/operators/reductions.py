"""The operators that combine the values along some axes."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

import minilow.functions as F
from minilow.core.variable import Variable
from minilow.functions.reductions import LogSumExp
from minilow.interchange.importing.operators.tools import beside, counted, listed, peek
from minilow.utils.arguments import axis_index, axis_tuple, require

Axes = tuple[int, ...]


def _product(x: Variable, axes: Axes) -> Variable:
    for axis in axes:
        x = functools.reduce(operator.mul, F.split_axis(x, len(range(x.shape[axis])), axis))
    return x


def _sum(x: Variable, axes: Axes) -> Variable:
    return x.sum(axes, keepdims=True)


def _floats(x: Variable) -> Variable:
    return x if x.dtype.kind == "f" else x.astype(np.float64)


# Each keeps the axes that it reduces.
OVER_AXES: dict[str, Callable[[Variable, Axes], Variable]] = {
    "ReduceSum": _sum,
    "ReduceMean": lambda x, axes: _floats(x).mean(axes, keepdims=True),
    "ReduceMax": lambda x, axes: x.max(axes, keepdims=True),
    "ReduceMin": lambda x, axes: x.min(axes, keepdims=True),
    "ReduceProd": _product,
    "ReduceSumSquare": lambda x, axes: _sum(x * x, axes),
    "ReduceL1": lambda x, axes: _sum(abs(x), axes),
    "ReduceLogSumExp": lambda x, axes: LogSumExp(axes, True)(_floats(x)),
    "ReduceL2": lambda x, axes: F.sqrt(_floats(_sum(x * x, axes))),
}


def _reduce(
    op: str, x: Variable, axes: Any = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0
) -> Variable:
    axes = axis_tuple([] if axes is None else listed(axes), x.ndim)
    if not axes and not noop_with_empty_axes:
        axes = tuple(range(x.ndim))
    is_empty = not all(peek(x.shape[axis]) for axis in axes)
    require(
        not (is_empty and op in ("ReduceMax", "ReduceMin", "ReduceProd", "ReduceLogSumExp")),
        "it reduces an empty axis",
    )
    if op in ("ReduceSum", "ReduceMean") and x.dtype.kind == "f":  # as one operation, which plans can fuse
        return (F.sum if op == "ReduceSum" else F.mean)(x, axes, keepdims=bool(keepdims))
    y = F.cast(OVER_AXES[op](x, axes), x.dtype)
    return y if keepdims else y.squeeze(axes)


def _argmax(x: Variable, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Variable:
    require(not select_last_index, "select_last_index must be 0")
    y = F.cast(F.argmax(x, axis), np.int64)
    return F.expand_dims(y, axis) if keepdims else y


def _cumulative_sum(x: Variable, axis: np.ndarray, *, exclusive: int = 0, reverse: int = 0) -> Variable:
    """It is a product with a triangle of ones, which suits the masks of tokens that files use it for."""
    at = axis_index(axis.item(), x.ndim)
    y = x.swapaxes(at, -1)
    places = beside(counted(0, y.shape[-1]), x)
    lead = places - places[:, None]
    counts = (-lead if reverse else lead) >= exclusive
    return F.cast(_floats(y) @ F.cast(counts, _floats(y).dtype), x.dtype).swapaxes(at, -1)


def _softmax(
    function: Callable[..., Variable], x: Variable, *, axis: int = -1, flattens: bool = False
) -> Variable:
    """Before opset 13 it `flattens` all the axes from `axis` on into one."""
    if not flattens or axis_index(axis, x.ndim) == x.ndim - 1:
        return function(x, axis)
    return function(x.reshape(*x.shape[:axis], -1), -1).reshape(x.shape)


def _over_pixels(op: str) -> Callable[[Variable], Variable]:
    return lambda x: OVER_AXES[op](x, tuple(range(2, x.ndim)))


OPERATORS: dict[str, Callable[..., Any]] = {
    **{op: functools.partial(_reduce, op) for op in OVER_AXES},
    "GlobalAveragePool": _over_pixels("ReduceMean"),
    "GlobalMaxPool": _over_pixels("ReduceMax"),
    "ArgMax": _argmax,
    "ArgMin": lambda x, **settings: _argmax(
        -x if x.dtype.kind == "f" else -1 - x.astype(np.int64), **settings
    ),
    "CumSum": _cumulative_sum,
    "Softmax": functools.partial(_softmax, F.softmax),
    "LogSoftmax": functools.partial(_softmax, F.log_softmax),
}
