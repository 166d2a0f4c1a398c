"""What every low-precision layer does: quantise the operands, multiply, pass surrogate gradients."""

from __future__ import annotations

from typing import Any

import numpy as np

from minilow.cuda import Array
from minilow.function import Arrays, Function
from minilow.kernels import BitMatrix
from minilow.kernels.layout import working
from minilow.kernels.products import Engine, Operand, bias_gradient, engine_for
from minilow.quantizers.base import Quantized, Quantizer, move_axis, straight_through
from minilow.quantizers.precision import Precision, checked
from minilow.utils.arguments import floating
from minilow.variable import Variable, as_variable

FULL = Precision()


def active(quantizer: Quantizer | None) -> Quantizer | None:
    return quantizer if quantizer is not None and quantizer._enabled() else None


def operand(
    quantizer: Quantizer | None, x: Array, axis: int, dtype: Any, packed: bool, needs_grad: bool
) -> Quantized:
    """Return `x` quantised, with `axis` last, as bits (if `packed` allows) or as floats of `dtype`."""
    value, backward = (
        (move_axis(x, axis, -1), straight_through)
        if quantizer is None
        else quantizer._operand(x, axis, packed, needs_grad)
    )
    return Quantized(
        value if isinstance(value, BitMatrix) else working(value).astype(dtype, copy=False), backward
    )


def sum_dtype(precision: Precision, *arrays: Array) -> type:
    """Return the dtype in which these operands are multiplied."""
    if all(x.dtype.itemsize < 8 for x in arrays):
        return np.float32
    if precision.accumulate == "ordered":
        raise TypeError("accumulate='ordered' is a float32 engine: the operands must not be float64")
    return np.float64


class Product(Function):
    """A product of x and W, plus an optional b, under a Precision.

    Its inputs are x, W, b if there is one, and the parameters of the input's and the weight's quantisers.
    Subclasses see operands and gradients with the axes named in `_axes` moved to the end.
    """

    names = ("x", "W", "b")
    _axes = (-1, -1, -1)  # the contracted axis of x and of W, and the channel axis of y
    _kernel = ""  # what ran forward

    def __init__(self, precision: Precision | None) -> None:
        self.precision = checked(precision)

    def check(self, x: Array, W: Array, b: Array) -> None:
        """Raise unless the shapes fit."""
        raise NotImplementedError

    def multiply(self, x: Operand, w: Operand, b: Array, engine: Engine) -> Array:
        raise NotImplementedError

    def input_gradient(self, g: Array, w: Operand) -> Array:
        raise NotImplementedError

    def weight_gradient(self, g: Array, x: Operand) -> Array:
        raise NotImplementedError

    def usable(self, value: Operand) -> Operand:
        """Return a quantised operand in a form that this product can multiply."""
        return value

    def apply(self, x: Any, W: Any, b: Any = None) -> Variable:
        """Check the operands, add the quantisers' parameters to them, and quantise the result."""
        inputs = [as_variable(v) for v in (x, W, b) if v is not None]
        arrays = [v._values() for v in inputs]
        for name, array in zip(self.names, arrays):
            floating(**{name: array})
        self.check(*arrays, *[None] * (b is None))
        precision = self.precision or FULL
        self._biased = b is not None
        self._quantizers = active(precision.input), active(precision.weight)
        parameters = [
            q._parameters(q._view(array, axis)) if q else ()
            for q, array, axis in zip(self._quantizers, arrays, self._axes)
        ]
        self._parameter_counts = len(parameters[0]), len(parameters[1])
        y = self(*inputs, *parameters[0], *parameters[1])
        return y if precision.output is None else precision.output._call_along(y, self._axes[2])

    def forward(self, inputs: Arrays) -> Arrays:
        self.retain_inputs(())
        precision = self.precision or FULL
        ordered = precision.accumulate == "ordered"
        self._dtypes = [x.dtype for x in inputs]
        self._sum_dtype = dtype = sum_dtype(precision, *inputs[:2])
        # An operand's gradient is also needed when only its quantiser's parameters are trained.
        needs, first = self.needs_grad, 2 + self._biased
        split = first + self._parameter_counts[0]
        self._wanted = needs[0] or any(needs[first:split]), needs[1] or any(needs[split:])
        x, w = (
            operand(quantizer, array, axis, dtype, dtype is np.float32 and not ordered, wanted)
            for quantizer, array, axis, wanted in zip(self._quantizers, inputs, self._axes, self._wanted)
        )
        x_value, w_value = self.usable(x.value), self.usable(w.value)
        self._backwards = x.backward, w.backward
        self._partners = w_value if self._wanted[0] else None, x_value if self._wanted[1] else None
        self._engine = engine_for(x_value, w_value, ordered)
        b = inputs[2].astype(dtype, copy=False) if self._biased else None
        y = self.multiply(x_value, w_value, b, self._engine)
        return (move_axis(y, -1, self._axes[2]).astype(inputs[0].dtype, copy=False),)

    def backward(self, inputs: Arrays, grad_outputs: Arrays) -> Arrays:
        precision, axis = self.precision or FULL, self._axes[2]
        incoming = g = grad_outputs[0]
        if precision.grad_output is not None and any(self._wanted):
            g = precision.grad_output._along(g, axis)
        g = working(move_axis(g, axis, -1)).astype(self._sum_dtype, copy=False)
        gx, *x_others = self._gradients(0, self.input_gradient, g, precision.grad_input)
        gW, *w_others = self._gradients(1, self.weight_gradient, g, precision.grad_weight)
        if not self._biased:
            return (gx, gW, *x_others, *w_others)
        gb = None
        if self.needs_grad[2]:
            gb = bias_gradient(move_axis(incoming, axis, -1), self._engine).astype(self._dtypes[2])
        return (gx, gW, gb, *x_others, *w_others)

    def _gradients(self, index: int, product: Any, g: Array, quantizer: Quantizer | None) -> Arrays:
        """Return the gradient of operand `index`, and those of its quantiser's parameters."""
        if not self._wanted[index]:
            return (None,) * (1 + self._parameter_counts[index])
        axis = self._axes[index]
        gradient, *others = self._backwards[index](product(g, self._partners[index]))
        gradient = move_axis(gradient, -1, axis).astype(self._dtypes[index], copy=False)
        return (gradient if quantizer is None else quantizer._along(gradient, axis), *others)
