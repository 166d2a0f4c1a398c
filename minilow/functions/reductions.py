"""Reductions over one axis, a tuple of axes or all of them (None). float16 is summed in float32."""

import math
from typing import Any

import numpy as np

from minilow import cuda
from minilow.cuda import Array
from minilow.function import Arrays, Function
from minilow.functions.checks import axis_index, axis_tuple
from minilow.utils.arguments import floating
from minilow.utils.arrays import widen
from minilow.variable import Variable, as_variable


class Reduction(Function):
    """A reduction over a sorted tuple of non-negative axes."""

    uses_values = True  # whether the gradient depends on x and y

    def __init__(self, axis: tuple[int, ...], keepdims: bool) -> None:
        self.axis = axis
        self.keepdims = keepdims

    def compute(self, xp: Any, x: Array, axes: tuple[int, ...]) -> Array:
        """Return the result with the reduced axes kept."""
        raise NotImplementedError

    def gradient(self, xp: Any, x: Array, y: Array, g: Array) -> Array:
        """Return what broadcasts to the gradient of x, given y and g with the reduced axes kept."""
        raise NotImplementedError

    def forward(self, inputs: Arrays) -> Arrays:
        (x,) = inputs
        floating(x=x)
        axes = tuple(self.axis)
        y = self.compute(cuda.get_array_module(x), x, axes).astype(x.dtype, copy=False)
        self._shape, self._reduced_shape = x.shape, y.shape
        self.retain_inputs((0,) if self.uses_values else ())
        self.retain_outputs((0,) if self.uses_values else ())
        return (y if self.keepdims else y.squeeze(axes),)

    def backward(self, inputs: Arrays, grad_outputs: Arrays) -> Arrays:
        g = grad_outputs[0].reshape(self._reduced_shape)
        y = self.output_data[0].reshape(self._reduced_shape) if self.uses_values else None
        xp = cuda.get_array_module(g)
        gx = xp.empty(self._shape, g.dtype)
        gx[...] = self.gradient(xp, inputs[0], y, g)
        return (gx,)


def _reduce(kind: type[Reduction], x: Any, axis: Any, keepdims: bool) -> Variable:
    x = as_variable(x)
    return kind(axis_tuple(axis, x.ndim), bool(keepdims))(x)


class Sum(Reduction):
    uses_values = False

    def compute(self, xp: Any, x: Array, axes: tuple[int, ...]) -> Array:
        return widen(x).sum(axis=axes, keepdims=True)

    def gradient(self, xp: Any, x: Array, y: Array, g: Array) -> Array:
        return g


def sum(x: Any, axis: Any = None, keepdims: bool = False) -> Variable:
    """Return the sum along `axis`; that of nothing is 0."""
    return _reduce(Sum, x, axis, keepdims)


class Mean(Reduction):
    uses_values = False

    def compute(self, xp: Any, x: Array, axes: tuple[int, ...]) -> Array:
        self._count = math.prod(x.shape[axis] for axis in axes)
        return widen(x).sum(axis=axes, keepdims=True) / self._count

    def gradient(self, xp: Any, x: Array, y: Array, g: Array) -> Array:
        return widen(g) / self._count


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


class Max(Reduction):
    def compute(self, xp: Any, x: Array, axes: tuple[int, ...]) -> Array:
        return x.max(axis=axes, keepdims=True)

    def gradient(self, xp: Any, x: Array, y: Array, g: Array) -> Array:
        return g * (x == y)


def max(x: Any, axis: Any = None, keepdims: bool = False) -> Variable:
    """Return the largest value along `axis`, or NaN if there is one. Each tie gets the whole gradient."""
    return _reduce(Max, x, axis, keepdims)


class Min(Reduction):
    def compute(self, xp: Any, x: Array, axes: tuple[int, ...]) -> Array:
        return x.min(axis=axes, keepdims=True)

    def gradient(self, xp: Any, x: Array, y: Array, g: Array) -> Array:
        return g * (x == y)


def min(x: Any, axis: Any = None, keepdims: bool = False) -> Variable:
    """Return the least value along `axis`, or NaN if there is one. Each tie gets the whole gradient."""
    return _reduce(Min, x, axis, keepdims)


class LogSumExp(Reduction):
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


def logsumexp(x: Any, axis: Any = None) -> Variable:
    """Return log Σ eˣ along `axis`, without overflow."""
    return _reduce(LogSumExp, x, axis, False)


class ArgMax(Function):
    def __init__(self, axis: int | None) -> None:
        self.axis = axis

    def forward(self, inputs: Arrays) -> Arrays:
        return (inputs[0].argmax(axis=self.axis).astype(np.int32),)


def argmax(x: Any, axis: int | None = None) -> Variable:
    """Return the int32 position of the first largest value along `axis`, or in the flattened x."""
    x = as_variable(x)
    return ArgMax(None if axis is None else axis_index(axis, x.ndim))(x)
