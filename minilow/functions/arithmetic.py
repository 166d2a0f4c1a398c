"""Elementwise arithmetic. Operands broadcast as in NumPy, the dtype is kept, and NaN gives NaN."""

import functools
import operator
from typing import Any

import numpy as np

from minilow import cuda
from minilow.core import operators
from minilow.core.function import Arrays, Function
from minilow.core.operation import Operation
from minilow.core.operators import Absolute, Elementwise, Pairwise
from minilow.core.variable import Variable, as_variable
from minilow.cuda import Array
from minilow.utils.arrays import sum_to


def add(*xs: Any) -> Variable:
    """Return x₀ + x₁ + ..., added from the left."""
    if not xs:
        raise TypeError("add needs at least one operand, got none")
    return functools.reduce(operator.add, xs[1:], as_variable(xs[0]))


def absolute(x: Any) -> Variable:
    """Return |x|. The gradient at 0 is 0."""
    return Absolute()(x)


class Signum(Operation, name="Sign"):
    monotone_inputs = (0,)

    def forward(self, inputs: Arrays) -> Arrays:
        (x,) = inputs
        if x.dtype.kind not in "fiu":
            raise TypeError(f"x must hold floats or integers, got {x.dtype}")
        self.needs_grad = (False,)
        xp = cuda.get_array_module(x)
        return (xp.where(x == x, xp.sign(x), x),)  # a GPU's sign need not keep NaN


def sign(x: Any) -> Variable:
    """Return −1, 0 or 1, and NaN for NaN. The result is a constant: to train through a sign, use `Q.Sign`."""
    return Signum()(x)


class Exp(Elementwise, name="Exp"):
    uses_output = True

    def compute(self, xp: Any, x: Array) -> Array:
        return xp.exp(x)

    def gradient(self, xp: Any, y: Array, g: Array) -> Array:
        return g * y


def exp(x: Any) -> Variable:
    """Return eˣ; it overflows to infinity."""
    return Exp()(x)


class Log(Elementwise, name="Log"):
    def compute(self, xp: Any, x: Array) -> Array:
        return xp.log(x)

    def gradient(self, xp: Any, x: Array, g: Array) -> Array:
        return g / x


def log(x: Any) -> Variable:
    """Return the natural logarithm: −∞ at 0, and NaN below."""
    return Log()(x)


class Sqrt(Elementwise, name="Sqrt"):
    uses_output = True

    def compute(self, xp: Any, x: Array) -> Array:
        return xp.sqrt(x)

    def gradient(self, xp: Any, y: Array, g: Array) -> Array:
        return g / (2 * y)


def sqrt(x: Any) -> Variable:
    """Return √x, which is NaN below 0. The gradient at 0 is infinite."""
    return Sqrt()(x)


class Square(Elementwise, name="Square"):
    def compute(self, xp: Any, x: Array) -> Array:
        return x * x

    def gradient(self, xp: Any, x: Array, g: Array) -> Array:
        return 2 * g * x


def square(x: Any) -> Variable:
    """Return x²."""
    return Square()(x)


class Sin(Elementwise, name="Sin"):
    def compute(self, xp: Any, x: Array) -> Array:
        return xp.sin(x)

    def gradient(self, xp: Any, x: Array, g: Array) -> Array:
        return g * xp.cos(x)


def sin(x: Any) -> Variable:
    """Return the sine of x radians."""
    return Sin()(x)


class Cos(Elementwise, name="Cos"):
    def compute(self, xp: Any, x: Array) -> Array:
        return xp.cos(x)

    def gradient(self, xp: Any, x: Array, g: Array) -> Array:
        return -g * xp.sin(x)


def cos(x: Any) -> Variable:
    """Return the cosine of x radians."""
    return Cos()(x)


def clip(x: Any, x_min: float | None, x_max: float | None) -> Variable:
    """Limit x to [x_min, x_max]; None leaves that side open. The gradient passes at the bounds too."""
    return operators.clip(x, x_min, x_max)


class Maximum(Pairwise, name="Maximum"):
    monotone_inputs = (0, 1)
    uses = ((0, 1), (0, 1))

    def compute(self, a: Array, b: Array) -> Array:
        return cuda.get_array_module(a).maximum(a, b)

    def gradient(self, index: int, a: Array, b: Array, g: Array) -> Array:
        return g * (a < b if index else a >= b)


def maximum(x1: Any, x2: Any) -> Variable:
    """Return the larger of each pair. At a tie the gradient goes to x1."""
    return Maximum()(x1, x2)


class Minimum(Pairwise, name="Minimum"):
    monotone_inputs = (0, 1)
    uses = ((0, 1), (0, 1))

    def compute(self, a: Array, b: Array) -> Array:
        return cuda.get_array_module(a).minimum(a, b)

    def gradient(self, index: int, a: Array, b: Array, g: Array) -> Array:
        return g * (a > b if index else a <= b)


def minimum(x1: Any, x2: Any) -> Variable:
    """Return the smaller of each pair. At a tie the gradient goes to x1."""
    return Minimum()(x1, x2)


class Where(Operation, name="Where"):
    def forward(self, inputs: Arrays) -> Arrays:
        condition, x, y = inputs
        if condition.dtype != bool:
            raise TypeError(f"condition must be boolean, got {condition.dtype}")
        if x.dtype != y.dtype:
            raise TypeError(f"y must have the dtype of x, {x.dtype}, got {y.dtype}")
        self.retain_inputs((0,))
        self._shapes = x.shape, y.shape
        return (cuda.get_array_module(x).where(condition, x, y),)

    def backward(self, inputs: Arrays, grad_outputs: Arrays) -> Arrays:
        condition, (g,) = inputs[0], grad_outputs
        xp, zero = cuda.get_array_module(g), g.dtype.type(0)
        return (
            None,
            sum_to(xp.where(condition, g, zero), self._shapes[0]) if self.needs_grad[1] else None,
            sum_to(xp.where(condition, zero, g), self._shapes[1]) if self.needs_grad[2] else None,
        )


def where(condition: Any, x: Any, y: Any) -> Variable:
    """Return x where the boolean `condition` holds, and y elsewhere."""
    return Where()(condition, x, y)


def cast(x: Any, typ: Any) -> Variable:
    """Convert x to the dtype `typ`, as `astype` does. Only floating-point dtypes pass a gradient."""
    x, dtype = as_variable(x), np.dtype(typ)
    if typ is None or dtype.kind not in "biuf":
        raise TypeError(f"typ must be a boolean, integer or floating-point dtype, got {typ!r}")
    return x.astype(dtype, copy=False)


class Identity(Function):
    keeps_inputs = False

    def forward(self, inputs: Arrays) -> Arrays:
        return inputs

    def backward(self, inputs: Arrays, grad_outputs: Arrays) -> Arrays:
        return grad_outputs


def identity(*inputs: Any) -> Any:
    """Return a new Variable for each input, holding the same array."""
    return Identity()(*inputs)
