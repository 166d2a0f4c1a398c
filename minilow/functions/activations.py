"""Activation functions. None of them overflows on finite input, and NaN gives NaN."""

import functools
import math
from typing import Any

import numpy as np

from minilow.core.function import Arrays
from minilow.core.operation import Operation
from minilow.core.operators import Clip, Elementwise
from minilow.core.specs import Spec
from minilow.core.variable import Variable
from minilow.cuda import Array
from minilow.kernels.deferred import computed
from minilow.kernels.layout import memory_order
from minilow.kernels.ops import activations
from minilow.kernels.ops.fused_norm import Normalized
from minilow.kernels.reference import activations as kinds
from minilow.utils.arguments import axis_index, flag, floating, integer, real
from minilow.utils.arrays import widen

_SATURATED = 1000  # e⁻ˣ is 0 from here on, and a finite factor keeps ∞·0 out


def sigmoid_array(xp: Any, x: Array) -> Array:
    """Return 1/(1 + e⁻ˣ), accurate in both tails."""
    small = xp.exp(-abs(x))
    return xp.maximum(small, x >= 0) / (1 + small)  # the numerator is 1, or eˣ below 0


def softplus_array(xp: Any, x: Array) -> Array:
    """Return log(1 + eˣ), accurate in both tails."""
    return xp.maximum(x, 0) + xp.log1p(xp.exp(-abs(x)))


def log_softmax_array(xp: Any, x: Array, axis: int) -> Array:
    """Return the log-probabilities along `axis`, in at least float32."""
    return activations.softmax(widen(x), axis, logarithm=True)


class _Rectifier(Elementwise):
    """min(max(x, 0), x_max). Backward keeps one bit for each element, or after a deferred norm nothing."""

    x_max: float | None = None
    monotone_inputs = (0,)
    keeps_inputs = False
    _takes_deferred_input = _takes_deferred_gradient = True

    def forward(self, inputs: Arrays) -> Arrays:
        (x,) = inputs
        floating(x=x)
        top = math.inf if self.x_max is None else _in_dtype(self.x_max, x.dtype)
        self._deferred = x.clamped(0, top) if isinstance(x, Normalized) and not x.is_clamped else None
        if self._deferred is not None:
            return (self._deferred,)
        x = computed(x)
        self._order = memory_order(x)
        y, self._mask = activations.relu(x, top, self._order, any(self.needs_grad))
        return (y,)

    def backward(self, inputs: Arrays, grad_outputs: Arrays) -> Arrays:
        (g,) = grad_outputs
        if self._deferred is not None:
            return (self._deferred.through_limits(g),)
        return (activations.relu_gradient(computed(g), self._order, self._mask),)


@functools.lru_cache(256)
def _in_dtype(number: float, dtype: np.dtype) -> float:
    with np.errstate(over="ignore"):
        return float(dtype.type(number))


class ReLU(_Rectifier, name="ReLU"):
    pass


def relu(x: Any) -> Variable:
    """Return max(x, 0). The gradient at 0 is 0."""
    return ReLU()(x)


class ClippedReLU(_Rectifier, Clip):
    """A file holds it as a Clip."""


def clipped_relu(x: Any, z: float = 20.0) -> Variable:
    """Return min(max(x, 0), z), for z > 0. The gradient at 0 and at z is 0."""
    if real("z", z) <= 0:
        raise ValueError(f"z must be positive, got {z}")
    return ClippedReLU(0.0, float(z))(x)


class LeakyReLU(Elementwise, name="LeakyReLU"):
    def __init__(self, slope: float) -> None:
        self.slope = slope
        self.monotone_inputs = (0,) if slope >= 0 else ()

    def compute(self, xp: Any, x: Array) -> Array:
        return self.gradient(xp, x, x)

    def gradient(self, xp: Any, x: Array, g: Array) -> Array:
        return xp.where(x > 0, g, g * self.slope)


def leaky_relu(x: Any, slope: float = 0.2) -> Variable:
    """Return x above 0 and slope·x below. The gradient at 0 is `slope`."""
    return LeakyReLU(real("slope", slope))(x)


class ELU(Elementwise, name="ELU"):
    def __init__(self, alpha: float) -> None:
        self.alpha = alpha
        self.monotone_inputs = (0,) if alpha >= 0 else ()

    def compute(self, xp: Any, x: Array) -> Array:
        return xp.maximum(x, 0) + self.alpha * xp.expm1(xp.minimum(x, 0))

    def gradient(self, xp: Any, x: Array, g: Array) -> Array:
        return xp.where(x > 0, g, g * self.alpha * xp.exp(xp.minimum(x, 0)))


def elu(x: Any, alpha: float = 1.0) -> Variable:
    """Return x above 0 and alpha·(eˣ − 1) below. The gradient at 0 is `alpha`."""
    return ELU(real("alpha", alpha))(x)


class Softplus(Elementwise, name="Softplus"):
    def __init__(self, beta: float) -> None:
        self.beta = beta

    def compute(self, xp: Any, x: Array) -> Array:
        return (softplus_array(xp, widen(x) * self.beta) / self.beta).astype(x.dtype, copy=False)

    def gradient(self, xp: Any, x: Array, g: Array) -> Array:
        return g * sigmoid_array(xp, widen(x) * self.beta).astype(x.dtype, copy=False)


def softplus(x: Any, beta: float = 1.0) -> Variable:
    """Return log(1 + exp(beta·x)) / beta."""
    if real("beta", beta) == 0:
        raise ValueError("beta must not be 0")
    return Softplus(float(beta))(x)


class Sigmoid(Elementwise, name="Sigmoid"):
    monotone_inputs = (0,)
    uses_output = True

    def compute(self, xp: Any, x: Array) -> Array:
        return sigmoid_array(xp, x)

    def gradient(self, xp: Any, y: Array, g: Array) -> Array:
        return g * y * (1 - y)


def sigmoid(x: Any) -> Variable:
    """Return 1/(1 + e⁻ˣ)."""
    return Sigmoid()(x)


class HardSigmoid(Elementwise):
    def compute(self, xp: Any, x: Array) -> Array:
        return xp.minimum(xp.maximum(x * 0.2 + 0.5, 0), 1)

    def gradient(self, xp: Any, x: Array, g: Array) -> Array:
        return g * 0.2 * (abs(x) < 2.5)


def hard_sigmoid(x: Any) -> Variable:
    """Return 0.2·x + 0.5, clipped to [0, 1]. The gradient at ±2.5 is 0. (PyTorch's has the slope 1/6.)"""
    return HardSigmoid()(x)


class Tanh(Elementwise, name="Tanh"):
    monotone_inputs = (0,)
    uses_output = True

    def compute(self, xp: Any, x: Array) -> Array:
        return xp.tanh(x)

    def gradient(self, xp: Any, y: Array, g: Array) -> Array:
        return g * (1 - y * y)


def tanh(x: Any) -> Variable:
    """Return the hyperbolic tangent."""
    return Tanh()(x)


class SiLU(Elementwise, name="SiLU"):
    def _gate(self) -> int:
        return kinds.SILU

    def compute(self, xp: Any, x: Array) -> Array:
        return activations.self_gate(self._gate(), x)

    def gradient(self, xp: Any, x: Array, g: Array) -> Array:
        return activations.self_gate(self._gate(), x, g)


def silu(x: Any) -> Variable:
    """Return x·sigmoid(x). It is 0 at −∞, and the gradient at 0 is ½."""
    return SiLU()(x)


class Mish(Elementwise, name="Mish"):
    def compute(self, xp: Any, x: Array) -> Array:
        wide = xp.maximum(widen(x), -_SATURATED)
        return (wide * xp.tanh(softplus_array(xp, wide))).astype(x.dtype, copy=False)

    def gradient(self, xp: Any, x: Array, g: Array) -> Array:
        wide = xp.minimum(xp.maximum(widen(x), -_SATURATED), _SATURATED)
        gate = xp.tanh(softplus_array(xp, wide))
        slope = gate + wide * sigmoid_array(xp, wide) * (1 - gate * gate)
        return g * slope.astype(x.dtype, copy=False)


def mish(x: Any) -> Variable:
    """Return x·tanh(softplus(x)) (Misra 2019). It is 0 at −∞, and the gradient at 0 is 0.6."""
    return Mish()(x)


class GELU(SiLU, name="GELU"):
    def __init__(self, approximate: bool) -> None:
        self.approximate = approximate

    def _gate(self) -> int:
        return kinds.TANH_GELU if self.approximate else kinds.GELU


def gelu(x: Any, approximate: bool = False) -> Variable:
    """Return x·Φ(x), where Φ is the standard normal distribution function.

    With `approximate`, Φ(x) is (1 + tanh(√(2/π)·(x + 0.044715·x³)))/2. Either is 0 at −∞, and the gradient at
    0 is ½.
    """
    return GELU(flag("approximate", approximate))(x)  # PyTorch's 'none' would count as true


class Softmax(Operation, name="Softmax"):
    keeps_inputs = False
    logarithm = False

    def __init__(self, axis: int) -> None:
        self.axis = axis

    def forward(self, inputs: Arrays) -> Arrays:
        (x,) = inputs
        floating(x=x)
        self.retain_outputs((0,))
        return (activations.softmax(x, axis_index(self.axis, x.ndim), self.logarithm),)

    def backward(self, inputs: Arrays, grad_outputs: Arrays) -> Arrays:
        (y,), (g,) = self.output_data, grad_outputs
        return (activations.softmax(y, self.axis % y.ndim, self.logarithm, g),)

    def infer(self, x: Spec) -> Spec:
        floating(x=x)
        axis_index(self.axis, x.ndim)
        return x

    def is_separable(self, *inputs: Spec) -> bool:
        return self.axis % inputs[0].ndim != 0


def softmax(x: Any, axis: int = 1) -> Variable:
    """Return eˣ / Σ eˣ along `axis`. An entry of −∞ gets probability 0."""
    return Softmax(integer("axis", axis))(x)


class LogSoftmax(Softmax, name="LogSoftmax"):
    logarithm = True


def log_softmax(x: Any, axis: int = 1) -> Variable:
    """Return x − log Σ eˣ along `axis`."""
    return LogSoftmax(integer("axis", axis))(x)
