"""Reductions over one axis, a tuple of axes or all of them (None). float16 is summed in float32."""

from typing import Any

import numpy as np

from minilow.core.reductions import Max, Mean, Min, Reduction, Sum
from minilow.core.specs import Spec
from minilow.core.variable import Variable, as_variable
from minilow.cuda import Array
from minilow.utils.arguments import axis_index, axis_tuple, floating, require
from minilow.utils.arrays import widen


def _reduce(kind: type[Reduction], x: Any, axis: Any, keepdims: bool) -> Variable:
    x = as_variable(x)
    floating(x=x)
    return kind(axis_tuple(axis, x.ndim), bool(keepdims))(x)


def sum(x: Any, axis: Any = None, keepdims: bool = False) -> Variable:
    """Return the sum along `axis`; that of nothing is 0."""
    return _reduce(Sum, x, axis, keepdims)


def mean(x: Any, axis: Any = None, weights: Any = None, keepdims: bool = False) -> Variable:
    """Return the mean along `axis`, or Σ weights·x / Σ weights.

    `weights` has the shape of x if `axis` is None, and else one value for each position along that one axis.
    """
    if weights is None:
        return _reduce(Mean, x, axis, keepdims)
    x, weights = as_variable(x), as_variable(weights)
    shape = x.shape if axis is None else (x.shape[axis_index(axis, x.ndim)],)
    if weights.shape != shape:
        raise ValueError(f"weights must have shape {shape}, got {weights.shape}")
    if axis is not None:
        weights = weights.reshape(-1, *[1] * (x.ndim - 1 - axis % x.ndim))
    return mean(x * weights, axis, keepdims=keepdims) / mean(weights)  # means: float16 sums may overflow


def max(x: Any, axis: Any = None, keepdims: bool = False) -> Variable:
    """Return the largest value along `axis`, or NaN if there is one. Each tie gets the whole gradient."""
    return _reduce(Max, x, axis, keepdims)


def min(x: Any, axis: Any = None, keepdims: bool = False) -> Variable:
    """Return the least value along `axis`, or NaN if there is one. Each tie gets the whole gradient."""
    return _reduce(Min, x, axis, keepdims)


class LogSumExp(Reduction, name="LogSumExp"):
    def compute(self, xp: Any, x: Array, axes: tuple[int, ...]) -> Array:
        x = widen(x)
        top = x.max(axis=axes, keepdims=True)
        with np.errstate(invalid="ignore"):  # ∞ − ∞, where the answer is `top` itself
            rest = xp.log(xp.exp(x - top).sum(axis=axes, keepdims=True))
            return xp.where(xp.isinf(top), top, top + rest)

    def gradient(self, xp: Any, x: Array, y: Array, g: Array) -> Array:
        # Normalised again, because y is rounded more coarsely than the differences that matter here.
        shares = xp.exp(widen(x) - y)
        return shares * (g / shares.sum(axis=tuple(self.axis), keepdims=True))

    def infer(self, x: Spec) -> Spec:
        y = super().infer(x)
        require(all(x.shape[axis] != 0 for axis in self.axis), f"it reduces an empty axis of {x.shape}")
        return y


def logsumexp(x: Any, axis: Any = None) -> Variable:
    """Return log Σ eˣ along `axis`, without overflow."""
    return _reduce(LogSumExp, x, axis, False)


def argmax(x: Any, axis: int | None = None) -> Variable:
    """Return the int32 position of the first largest value along `axis`, or in the flattened x."""
    return as_variable(x).argmax(axis)
