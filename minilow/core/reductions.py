"""The Functions behind a Variable's reducing methods. float16 is summed in float32."""

import math
from types import ModuleType

import numpy as np

from minilow import cuda
from minilow.core.function import Arrays
from minilow.core.operation import Operation
from minilow.core.specs import Spec
from minilow.cuda import Array
from minilow.kernels.device import memory
from minilow.utils.arguments import integer, require
from minilow.utils.arrays import widen


class Reduction(Operation):
    """A reduction over a sorted tuple of non-negative axes. If it `keeps_inputs`, it keeps y too."""

    def __init__(self, axis: tuple[int, ...], keepdims: bool) -> None:
        self.axis = axis
        self.keepdims = keepdims

    def compute(self, xp: ModuleType, x: Array, axes: tuple[int, ...]) -> Array:
        """Return the result with the reduced axes kept."""
        raise NotImplementedError

    def gradient(self, xp: ModuleType, x: Array, y: Array, g: Array) -> Array:
        """Return what broadcasts to the gradient of x, given y and g with the reduced axes kept."""
        raise NotImplementedError

    def forward(self, inputs: Arrays) -> Arrays:
        (x,) = inputs
        axes = tuple(self.axis)
        y = self.compute(cuda.get_array_module(x), x, axes).astype(x.dtype, copy=False)
        self._shape = x.shape
        self._reduced_shape = y.shape
        self._strides = x.strides
        self.retain_outputs((0,) if self.keeps_inputs else ())
        return (y if self.keepdims else y.squeeze(axes),)

    def backward(self, inputs: Arrays, grad_outputs: Arrays) -> Arrays:
        g = grad_outputs[0].reshape(self._reduced_shape)
        y = self.output_data[0].reshape(self._reduced_shape) if self.keeps_inputs else None
        xp = cuda.get_array_module(g)
        # gx gets the layout of x, as the function that made x will want it.
        order = sorted(range(g.ndim), key=lambda axis: -abs(self._strides[axis]))
        gx = memory.empty(tuple([self._shape[axis] for axis in order]), g.dtype, g)
        gx = gx.transpose([order.index(axis) for axis in range(g.ndim)])
        gx[...] = self.gradient(xp, inputs[0], y, g)
        return (gx,)

    def infer(self, x: Spec) -> Spec:
        axes = [integer("axis", axis, 0) for axis in self.axis]
        shape = [1 if i in axes else n for i, n in enumerate(x.shape) if self.keepdims or i not in axes]
        return Spec(tuple(shape), self.dtype_by_trial(x))


class Sum(Reduction, name="Sum"):
    keeps_inputs = False

    def compute(self, xp: ModuleType, x: Array, axes: tuple[int, ...]) -> Array:
        return widen(x).sum(axis=axes, keepdims=True)

    def gradient(self, xp: ModuleType, x: Array, y: Array, g: Array) -> Array:
        return g


class Mean(Reduction, name="Mean"):
    keeps_inputs = False

    def compute(self, xp: ModuleType, x: Array, axes: tuple[int, ...]) -> Array:
        self._count = math.prod(x.shape[axis] for axis in axes)
        return widen(x).sum(axis=axes, keepdims=True) / self._count

    def gradient(self, xp: ModuleType, x: Array, y: Array, g: Array) -> Array:
        return widen(g) / self._count


class _Extreme(Reduction):
    def gradient(self, xp: ModuleType, x: Array, y: Array, g: Array) -> Array:
        return g * (x == y)

    def infer(self, x: Spec) -> Spec:
        y = super().infer(x)
        require(all(x.shape[axis] != 0 for axis in self.axis), f"it reduces an empty axis of {x.shape}")
        return y


class Max(_Extreme, name="Max"):
    def compute(self, xp: ModuleType, x: Array, axes: tuple[int, ...]) -> Array:
        return x.max(axis=axes, keepdims=True)


class Min(_Extreme, name="Min"):
    def compute(self, xp: ModuleType, x: Array, axes: tuple[int, ...]) -> Array:
        return x.min(axis=axes, keepdims=True)


class ArgMax(Operation, name="ArgMax"):
    def __init__(self, axis: int | None) -> None:
        self.axis = axis

    def forward(self, inputs: Arrays) -> Arrays:
        return (inputs[0].argmax(axis=self.axis).astype(np.int32),)

    def infer(self, x: Spec) -> Spec:
        if self.axis is None:
            return Spec((), "int32")
        axis = integer("axis", self.axis, 0, x.ndim - 1)
        return Spec(x.shape[:axis] + x.shape[axis + 1 :], "int32")
