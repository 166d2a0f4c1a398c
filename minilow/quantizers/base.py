"""What a quantiser is, and how a layer's product reads one."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from minilow import cuda
from minilow.cuda import Array
from minilow.function import Arrays, Function
from minilow.kernels import BitMatrix
from minilow.link import Link
from minilow.utils.arguments import floating
from minilow.variable import Parameter, Variable, as_variable

Backward = Callable[[Array], Arrays]


class Quantized(NamedTuple):
    """An operand that is ready to multiply, with its contracted axis last.

    `backward` takes the gradient of `value`, which it may overwrite, and returns the gradient of the operand
    in that same layout, followed by those of the quantiser's parameters. It holds only the arrays that it
    needs.
    """

    value: Any  # a BitMatrix or floats
    backward: Backward


def straight_through(g: Array) -> Arrays:
    return (g,)


def _moved(ndim: int, source: int, target: int) -> list[int]:
    axes = list(range(ndim))
    axes.insert(target % ndim, axes.pop(source))
    return axes


def move_axis(x: Array, source: int, target: int) -> Array:
    """`numpy.moveaxis` for one axis, at a fraction of its cost."""
    return x if (source - target) % x.ndim == 0 else x.transpose(_moved(x.ndim, source, target))


class Quantizer:
    """A number format. Calling it on a Variable or an array returns a Variable.

    A subclass sets `bits` and defines `quantize`; the other methods are optional. One that has parameters
    also derives from Link, after Quantizer, and defines `parameter_gradients`.

    Attributes:
        bits: The width of one value, its sign included.
        bounds: None, or the (low, high) to which a layer's weights are clipped after each update.
    """

    bits: int = 32
    bounds: tuple[float, float] | None = None
    # Where a layer should put its contracted (channel) axis before quantising; None leaves it where it is.
    _channel_axis: int | None = None

    def __init_subclass__(cls) -> None:
        if Link in cls.__mro__[: cls.__mro__.index(Quantizer)]:
            raise TypeError(f"{cls.__name__} must derive from Quantizer before Link")
        # The shortcuts of a parent class would bypass what this one redefines.
        defined = vars(cls)
        if "quantize" in defined and "encode" not in defined:
            cls.encode = Quantizer.encode  # type: ignore[method-assign]
        if {"quantize", "gradient", "encode", "parameter_gradients"} & set(defined):
            for shortcut in {"_operand", "_backward"} - set(defined):
                setattr(cls, shortcut, getattr(Quantizer, shortcut))

    def __setattr__(self, name: str, value: Any) -> None:
        if isinstance(value, Parameter) and not isinstance(self, Link):
            raise TypeError(f"{type(self).__name__} must also derive from Link to have the parameter {name}")
        super().__setattr__(name, value)

    def quantize(self, x: Array) -> Array:
        """Return the values that stand for `x`, with its shape and dtype."""
        raise NotImplementedError(f"{type(self).__name__} must define quantize")

    def gradient(self, x: Array, g: Array) -> Array:
        """Return the gradient of `x`, given that of `quantize(x)`. By default it passes straight through."""
        return g

    def encode(self, x: Array) -> BitMatrix | None:
        """Return `quantize(x)` packed along the last axis, or None (the default) to be multiplied as floats.

        A layer moves its contracted axis to the end first, so a convolution passes channels-last views.
        """
        return None

    def parameter_gradients(self, x: Array, g: Array) -> Arrays:
        """Return the gradient of each of `params()`, which go by name, given that of `quantize(x)`."""
        return ()

    def __call__(self, x: Variable | Array) -> Variable:
        x = as_variable(x)
        if not self._enabled():
            return x
        return Quantize(self)(x, *self._parameters(x.array))

    def _call_along(self, x: Variable, axis: int) -> Variable:
        """Call the quantiser on a layer's output, whose channels are on `axis`."""
        if self._channel_axis is None or self._channel_axis % x.ndim == axis % x.ndim:
            return self(x)
        seen = self(x.transpose(_moved(x.ndim, axis, self._channel_axis)))
        return seen.transpose(_moved(x.ndim, self._channel_axis, axis))

    def _settings(self) -> dict[str, Any]:
        """Return the constructor's arguments."""
        return {k: v for k, v in vars(self).items() if k[0] != "_" and k not in ("bits", "name")}

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(f'{k}={v!r}' for k, v in self._settings().items())})"

    def _enabled(self) -> bool:
        return True

    def _parameters(self, x: Array) -> tuple[Parameter, ...]:
        """Return the parameters, ready for the input `x`."""
        return tuple(self.params()) if isinstance(self, Link) else ()

    def _view(self, x: Array, axis: int) -> Array:
        """Return `x`, whose channels are on `axis`, as this quantiser wants to see it."""
        return x if self._channel_axis is None else move_axis(x, axis, self._channel_axis)

    def _unview(self, x: Array, axis: int) -> Array:
        return x if self._channel_axis is None else move_axis(x, self._channel_axis, axis)

    def _checked(self, x: Array) -> Array:
        return self._like(x, self.quantize(x), "quantize")

    def _like(self, like: Array, y: Array, method: str) -> Array:
        """Check that `method` returned an array of the shape of `like`, and give it that dtype too."""
        if getattr(y, "shape", None) != like.shape or isinstance(y, Variable):
            found = y.shape if cuda.is_array(y) or isinstance(y, np.generic) else type(y).__name__
            raise ValueError(
                f"{type(self).__name__}.{method} must return an array of shape {like.shape}, got {found}"
            )
        return y.astype(like.dtype, copy=False)

    def _along(self, x: Array, axis: int) -> Array:
        """Quantise `x` as a layer does whose channels are on `axis`."""
        return self._unview(self._checked(self._view(x, axis)), axis)

    def _backward(self, x: Array) -> Backward:
        """Return the map from the gradient of `quantize(x)` to those of x and the parameters."""
        if type(self).gradient is Quantizer.gradient and not isinstance(self, Link):
            return straight_through
        return lambda g: (self._like(g, self.gradient(x, g), "gradient"), *self._checked_gradients(x, g))

    def _checked_gradients(self, x: Array, g: Array) -> list[Array]:
        params, found = Quantizer._parameters(self, x), self.parameter_gradients(x, g)
        if not isinstance(found, (tuple, list)) or len(found) != len(params):
            raise ValueError(
                f"{type(self).__name__}.parameter_gradients must return a tuple with one gradient for each "
                f"of {[param.name for param in params]}, got {found!r}"
            )
        return [y if y is None else self._like(p, y, "parameter_gradients") for p, y in zip(params, found)]

    def _operand(self, x: Array, axis: int, packed: bool, needs_grad: bool) -> Quantized:
        """Quantise an operand that is contracted along `axis`, to bits if `packed` allows it."""
        last = move_axis(x, axis, -1)
        value = self.encode(last) if packed else None
        if value is None:
            value = move_axis(self._along(x, axis), axis, -1)
        elif not isinstance(value, BitMatrix) or value.shape != last.shape:
            raise ValueError(
                f"{type(self).__name__}.encode must return a BitMatrix of shape {last.shape}, got {value!r}"
            )
        inner = self._backward(self._view(x, axis)) if needs_grad else straight_through
        if inner is straight_through:
            return Quantized(value, inner)

        def backward(g: Array) -> Arrays:
            gx, *others = inner(self._view(move_axis(g, -1, axis), axis))
            return (move_axis(self._unview(gx, axis), axis, -1), *others)

        return Quantized(value, backward)


class Quantize(Function):
    """A quantiser on its own. Its parameters are the inputs after the first."""

    def __init__(self, quantizer: Quantizer) -> None:
        self.quantizer = quantizer

    def forward(self, inputs: Arrays) -> Arrays:
        floating(x=inputs[0])
        self.retain_inputs(())
        if any(self.needs_grad):
            self._gradients = self.quantizer._backward(inputs[0])
        return (self.quantizer._checked(inputs[0]),)

    def backward(self, inputs: Arrays, grad_outputs: Arrays) -> Arrays:
        return self._gradients(grad_outputs[0])
