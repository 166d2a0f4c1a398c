"""The operators that are minilow's functions under other names.

Arguments are named as ONNX's attributes, many of which later opsets turned into inputs.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

import minilow.functions as F
from minilow.core.variable import Variable
from minilow.interchange.importing.levels import Tensor, Value, moved, whole
from minilow.utils.arguments import choice, require

# These are worked out by the onnx library, where their inputs are weights or shapes.
ON_CONSTANTS = {"Constant", "ConstantOfShape", "Range", "Mod", "ReduceProd", "Not", "Tile", "CastLike"}
_DTYPES = {1: "f4", 2: "u1", 3: "i1", 4: "u2", 5: "i2", 6: "i4", 7: "i8", 9: "?", 10: "f2", 11: "f8"}


def _integers(values: Any) -> tuple[int, ...]:
    require(not hasattr(values, "creator"), "its axes, lengths and indices must not depend on the data")
    return tuple(int(n) for n in np.ravel(values))


def _flatten(x: Value, *, axis: int = 1) -> Any:
    return moved(x, lambda x: x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:])))


def _squeeze(x: Value, axes: Any = None) -> Any:
    """With no axes, a batch of one stays."""
    first = not isinstance(getattr(x, "x", x), np.ndarray)
    axes = (
        tuple(i for i, n in enumerate(x.shape) if n == 1 and i >= first) if axes is None else _integers(axes)
    )
    return moved(x, lambda x: x.squeeze(axes))


def _unsqueeze(x: Value, axes: Any) -> Any:
    return moved(x, lambda x: x.reshape(np.expand_dims(np.broadcast_to(0, x.shape), _integers(axes)).shape))


def _dropout(
    x: Value, ratio: Any = None, training_mode: Any = None, *, seed: int = 0, is_test: int = 1
) -> Any:
    require(training_mode is None or not training_mode.any(), "it must be in evaluation mode")
    return x


# These leave a rounding for later.
MOVES: dict[str, Callable[..., Any]] = {
    "Identity": lambda x: x,
    "Dropout": _dropout,
    "Flatten": _flatten,
    "Squeeze": _squeeze,
    "Unsqueeze": _unsqueeze,
    "Transpose": lambda x, perm=None: moved(x, lambda x: x.transpose(perm)),
}


def _reduce(
    function: Callable[..., Variable],
    x: Tensor,
    axes: Any = None,
    *,
    keepdims: int = 1,
    noop_with_empty_axes: int = 0,
) -> Any:
    axes = () if axes is None else _integers(axes)
    return x if noop_with_empty_axes and not axes else function(x, axes or None, keepdims=bool(keepdims))


def _argmax(x: Tensor, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Any:
    require(not select_last_index, "select_last_index must be 0")
    y = F.cast(F.argmax(x, axis), np.int64)
    return F.expand_dims(y, axis) if keepdims else y


def _slice(x: Tensor, starts: Any, ends: Any, axes: Any = None, steps: Any = None) -> Any:
    index = [slice(None)] * x.ndim
    axes = range(len(starts)) if axes is None else axes
    steps = [1] * len(starts) if steps is None else steps
    for axis, start, end, step in zip(*map(_integers, (axes, starts, ends, steps)), strict=True):
        first, last = (None if abs(n) >= 2**31 - 1 else n for n in (start, end))
        index[axis] = slice(first, last, step)
    return x[tuple(index)]


def _gather(x: Tensor, indices: Any, *, axis: int = 0) -> Any:
    if isinstance(indices, np.ndarray):
        return x[(*[slice(None)] * (axis % x.ndim), indices if indices.ndim else indices.item())]
    require(axis == 0 and x.ndim == 2, "indices that depend on the data must pick the rows of a table")
    return F.embed_id(indices, x)


def _pad(x: Tensor, pads: Any, value: Any = None, axes: Any = None, *, mode: str = "constant") -> Any:
    widths, pads = [(0, 0)] * x.ndim, _integers(pads)
    axes = range(x.ndim) if axes is None else _integers(axes)
    for axis, before, after in zip(axes, pads, pads[len(pads) // 2 :]):
        widths[axis] = max(before, 0), max(after, 0)
        leading: list[Any] = [slice(None)] * (axis % x.ndim)
        if min(before, after) < 0:
            x = x[(*leading, slice(max(-before, 0), min(after, 0) or None))]
        if choice("mode", mode, ("constant", "reflect", "edge", "wrap")) != "constant" and any(widths[axis]):
            x = x[(*leading, np.pad(np.arange(x.shape[axis]), widths[axis], mode))]  # type: ignore[call-overload]
    if mode != "constant":
        return x
    return F.pad(x, widths, mode, constant_values=0 if value is None else np.asarray(value).item())


def _depth_to_space(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Any:
    (batch, _, height, width), n = x.shape, blocksize
    if choice("mode", mode, ("DCR", "CRD")) == "DCR":
        y = x.reshape(batch, n, n, -1, height, width).transpose(0, 3, 4, 1, 5, 2)
    else:
        y = x.reshape(batch, -1, n, n, height, width).transpose(0, 1, 4, 2, 5, 3)
    return y.reshape(batch, -1, height * n, width * n)


def _erf(x: Variable) -> Variable:
    """Formula 7.1.26 of Abramowitz and Stegun, whose error is about that of float32."""
    t = 1 / (1 + 0.3275911 * abs(x))
    total: float | Variable = 0.0
    for coefficient in 1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592:
        total = (total + coefficient) * t
    return F.sign(x) * (1 - total * F.exp(-x * x))


def _resize(
    x: Tensor,
    roi: Any = None,
    scales: Any = None,
    sizes: Any = None,
    *,
    mode: str = "nearest",
    coordinate_transformation_mode: str = "half_pixel",
    nearest_mode: str = "round_prefer_floor",
    cubic_coeff_a: float = 0,
    exclude_outside: int = 0,
    extrapolation_value: float = 0,
    antialias: int = 0,
    keep_aspect_ratio_policy: str = "stretch",
) -> Any:
    exact = np.multiply(x.shape, scales) if sizes is None else sizes
    shape, grid = _integers(exact), coordinate_transformation_mode
    usual = not antialias and keep_aspect_ratio_policy == "stretch" and (exact == shape).all()
    require(usual and shape[:-2] == x.shape[:2], "it must stretch the last two of four axes to whole lengths")
    if choice("mode", mode, ("nearest", "linear")) == "linear":
        choice("coordinate_transformation_mode", grid, ("half_pixel", "pytorch_half_pixel", "align_corners"))
        return F.resize_images(x, shape[2:], align_corners=grid == "align_corners")
    repeats = "half_pixel" in grid and "round" in nearest_mode and not np.mod(shape, x.shape).any()
    require(
        repeats or (grid, nearest_mode) == ("asymmetric", "floor"), "'nearest' must be asymmetric, and floor"
    )
    return F.resize_images(x, shape[2:], mode="nearest")


def _upsample(x: Tensor, scales: Any, *, mode: str = "nearest") -> Any:
    grid = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
    return _resize(x, None, scales, mode=mode, **grid)  # type: ignore[arg-type]


def _layer_norm(
    x: Tensor, gamma: Tensor, beta: Any = None, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Any:
    require(axis % x.ndim == x.ndim - 1, f"axis must be the last, got {axis}")
    return F.layer_normalization(x, gamma, np.zeros(gamma.shape, x.dtype) if beta is None else beta, epsilon)


def _prelu(x: Tensor, slope: np.ndarray) -> Any:
    channels = slope.ndim >= x.ndim - 1 and slope.size == slope.shape[1 - x.ndim] == x.shape[1]
    if slope.size == 1 or channels:
        return F.prelu(x, slope.reshape(-1 if channels else ()))
    return F.where(x < 0, x * slope, x)


def _hard_sigmoid(x: Tensor, *, alpha: float = 0.2, beta: float = 0.5) -> Any:
    return F.clip(x * alpha + beta, 0, 1)


def _divide(a: Tensor, b: Tensor) -> Any:
    require(a.dtype.kind == "f", f"it must divide floats, got {a.dtype}")
    return a / b


def _over_pixels(function: Callable[..., Variable]) -> Callable[..., Any]:
    return lambda x: function(x, tuple(range(2, x.ndim)), keepdims=True)


def _of_several(function: Callable[..., Variable]) -> Callable[..., Any]:
    return lambda *inputs: functools.reduce(function, inputs)


CONVERTERS: dict[str, Callable[..., Any]] = {
    "Add": lambda a, b: a + b,
    "Sub": lambda a, b: a - b,
    "Mul": lambda a, b: a * b,
    "Div": _divide,
    "Pow": lambda a, b: a ** (b.item() if isinstance(b, np.ndarray) and b.size == 1 else b),
    "Neg": lambda x: -x,
    "Reciprocal": lambda x: 1 / x,
    "Abs": F.absolute,
    "Sqrt": F.sqrt,
    "Exp": F.exp,
    "Log": F.log,
    "Erf": _erf,
    "Sin": F.sin,
    "Cos": F.cos,
    "Sign": F.sign,
    "Round": lambda x: whole(x, "rne"),
    "Floor": lambda x: whole(x, "down"),
    "Ceil": lambda x: whole(x, "up"),
    "Sum": _of_several(operator.add),
    "Max": _of_several(F.maximum),
    "Min": _of_several(F.minimum),
    "Equal": lambda a, b: a == b,
    "Less": lambda a, b: a < b,
    "LessOrEqual": lambda a, b: a <= b,
    "Greater": lambda a, b: a > b,
    "GreaterOrEqual": lambda a, b: a >= b,
    "Where": F.where,
    "Cast": lambda x, to, saturate=1: F.cast(x, _DTYPES[choice("to", to, _DTYPES)]),
    "Relu": F.relu,
    "LeakyRelu": lambda x, alpha=0.01: F.leaky_relu(x, alpha),
    "PRelu": _prelu,
    "Elu": lambda x, alpha=1.0: F.elu(x, alpha),
    "Sigmoid": F.sigmoid,
    "Tanh": F.tanh,
    "Softplus": F.softplus,
    "HardSigmoid": _hard_sigmoid,
    "HardSwish": lambda x: x * _hard_sigmoid(x, alpha=1 / 6),
    "Gelu": lambda x, approximate="none": F.gelu(x, approximate == "tanh"),
    "LayerNormalization": _layer_norm,
    "InstanceNormalization": lambda x, gamma, beta, epsilon=1e-5: F.group_normalization(
        x, x.shape[1], gamma, beta, epsilon
    ),
    "DepthToSpace": _depth_to_space,
    "ReduceL2": lambda x, *axes, **settings: F.sqrt(_reduce(F.sum, x * x, *axes, **settings)),
    "GlobalAveragePool": _over_pixels(F.mean),
    "GlobalMaxPool": _over_pixels(F.max),
    "ReduceMean": functools.partial(_reduce, F.mean),
    "ReduceSum": functools.partial(_reduce, F.sum),
    "ReduceMax": functools.partial(_reduce, F.max),
    "ReduceMin": functools.partial(_reduce, F.min),
    "ArgMax": _argmax,
    "Concat": lambda *inputs, axis: F.concat(inputs, axis),
    "Expand": lambda x, shape: F.broadcast_to(x, np.broadcast_shapes(x.shape, _integers(shape))),
    "Slice": _slice,
    "Gather": _gather,
    "Pad": _pad,
    "Resize": _resize,
    "Upsample": _upsample,
}
