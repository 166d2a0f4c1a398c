"""What a quantiser is: the protocol, and the rule for when its shortcuts are used."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from minilow import cuda
from minilow.core import hooks
from minilow.core.function import Arrays, Function
from minilow.core.link import Link
from minilow.core.operation import claim_name
from minilow.core.variable import Parameter, Variable, as_variable, held_array
from minilow.cuda import Array
from minilow.kernels.layout import move_axis
from minilow.kernels.number_format import NumberFormat
from minilow.kernels.operand import Operand
from minilow.kernels.ops.fused_norm import Normalized
from minilow.utils.arguments import floating

Backward = Callable[[Array], Arrays]
KnownShape = tuple[int | None, ...] | None

# The quantisers that a file can hold, by their names there, which never change.
BUILT_IN: dict[str, type[Quantizer]] = {}

_METHODS = "quantize", "encode", "gradient", "parameter_gradients"
# Each shortcut, and the methods whose results it must repeat.
_STANDS_FOR = {
    "encode": ("quantize",),
    "quantize_with_backward": _METHODS,
    "make_rounder": ("quantize", "encode", "quantize_with_backward", "prepare_parameters"),
    "_encode_normalized": (*_METHODS, "quantize_with_backward", "prepare_parameters"),
    "granularity": ("quantize", "gradient", "prepare_parameters"),
}


class Quantized(NamedTuple):
    """An operand that is ready to multiply, with its contracted axis last.

    `backward` takes the gradient of `value`, which it may overwrite. It returns that of the array that was
    quantised, and then those of the quantiser's parameters. It holds only the arrays that it needs.
    """

    value: Operand
    backward: Backward


def straight_through(g: Array, /) -> Arrays:
    return (g,)


class Quantizer:
    """A number format. Calling it on a Variable or an array returns a Variable.

    A subclass sets `bits` and defines `quantize`, and perhaps `gradient`. One that has parameters also
    derives from Link, after Quantizer, and defines `parameter_gradients`.

    `encode`, `quantize_with_backward` and `make_rounder` are shortcuts, which give the same results faster.
    An inherited shortcut is passed over once a method that it stands for is overridden, whether in a
    subclass, a mixin or an instance.

    Attributes:
        bits: The width of one value, its sign included.
        bounds: None, or the (low, high) to which a layer's weights are clipped after each update.
        granularity: What one result depends on: its own 'element', its slice along axis 0 ('channel'), or
            anything in the 'tensor'.
        channels_at: None, or the axis to which a layer moves its contracted (channel) axis before quantising.
        is_identity: While this is true, calls and layers pass the quantiser over.
    """

    bits: int = 32
    bounds: tuple[float, float] | None = None
    granularity: str = "tensor"
    channels_at: int | None = None
    is_identity: Any = False
    _stored: tuple[
        str, ...
    ] = ()  # in a built-in one, the attributes that decide its values and are not learned

    def __init_subclass__(cls, name: str | None = None) -> None:
        if name is not None:
            claim_name(BUILT_IN, name, cls)
        if Link in cls.__mro__[: cls.__mro__.index(Quantizer)]:
            raise TypeError(f"{cls.__name__} must derive from Quantizer before Link")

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

    def parameter_gradients(self, x: Array, g: Array) -> Arrays:
        """Return the gradient of each of `params()`, which go by name, given that of `quantize(x)`."""
        return ()

    def prepare_parameters(self, x: Array) -> None:
        """Shape the parameters, or start them from the data. It runs before each use, on the same `x`.

        A recurrent layer first calls it on an array with no rows.
        """

    def encode(self, x: Array) -> Operand | None:
        """Return `quantize(x)` packed along the last axis, or None (the default) to be multiplied as floats.

        A layer moves its contracted axis to the end first, so a convolution passes channels-last views.
        """
        return None

    def quantize_with_backward(self, x: Array, axis: int | None) -> tuple[Any, Backward]:
        """Return `quantize(x)`, and a function from its gradient to those of x and of the parameters.

        It runs in place of those methods when a gradient is wanted. Override it to share work between them,
        or to keep less than x until backward. If `axis` is not None, the value may be what `encode` gives
        with that axis last, and the function may overwrite its argument. Gradients have the shape of x.
        """
        return value_of(self, x, axis), backward_of(self, x)

    def make_rounder(self, like: Array) -> Callable[[Array, Array], None] | None:
        """Return None, or for a recurrent layer a function `round(x, out)` that writes quantised time steps.

        x and out are dense, and hold one or more matrices of the shape of `like`, one below the other. Each
        is to be quantised as if it were alone.
        """
        return None

    def __call__(self, x: Variable | Array) -> Variable:
        def forward(x: Any) -> Variable:
            x = as_variable(x)
            return x if active(self) is None else Quantize(self)(x, *parameters_of(self, held_array(x)))

        return hooks.call_link(self, forward, (x,), {}) if isinstance(self, Link) else forward(x)

    def _fill_slot(self, slot: str, shapes: Iterable[KnownShape]) -> None:
        """Get ready for a slot of a layer whose weights have these shapes, or raise a ValueError."""

    def _awaits_data(self) -> bool:
        """Return whether its parameters would start from the next values that it sees."""
        return False

    def _follow_sign(self, x: Array) -> None:
        """In training, give up a guess of 'unsigned' that would cut off values of `x`."""

    def _is_scale_free(self) -> bool:
        """Return whether multiplying its input by any number changes only the scale of what it encodes."""
        return False

    def _encode_product(self, x: Array, outer: Array, inner: Array, absmax: Array) -> Operand | None:
        """Return x·(outer[..., None]·inner) encoded, if a kernel does that at once. None stands for 1.

        `absmax` is None, or the greatest magnitude of x for each place on its last axis.
        """
        return None

    def _takes_normalized(self, x: Normalized) -> bool:
        """Return whether `_encode_normalized` takes x, and `prepare_parameters` would have nothing to do."""
        return False

    def _encode_normalized(self, x: Normalized) -> Quantized | None:
        """`quantize_with_backward` for a norm's deferred output, with the features last in the operand and in
        its gradient. Return None if there may be a NaN.
        """
        raise NotImplementedError

    def _stack_encoder(self, like: Array) -> Callable[..., Operand] | None:
        """Return None, or a function `(x, *stack)` that encodes a stack of arrays like `like`, each alone."""
        return None

    def _number_format(self, dtype: DTypeLike) -> NumberFormat:
        """Return what a built-in quantiser gives for inputs of `dtype`. Others ask `stored.format_of`."""
        raise NotImplementedError

    def _describe(self) -> dict[str, Any]:
        """Return the arguments of `_rebuild`, as JSON can hold them."""
        return {name: getattr(self, name) for name in self._stored}

    @classmethod
    def _rebuild(cls, *args: Any, **settings: Any) -> Quantizer:
        return cls(*args, **settings)

    def _settings(self) -> dict[str, Any]:
        """Return what printing the quantiser shows between its brackets."""
        return {
            k: v for k, v in vars(self).items() if k[0] != "_" and k not in ("bits", "name", "granularity")
        }

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(f'{k}={v!r}' for k, v in self._settings().items())})"


class TrainedQuantizer(Quantizer, Link):
    """A built-in quantiser with parameters, whose gradients all come from one kernel."""

    def forward(self, x: Variable | Array) -> Variable:
        return self(x)

    def gradient(self, x: Array, g: Array) -> Array:
        return self._backward(x)(g)[0]

    def parameter_gradients(self, x: Array, g: Array) -> Arrays:
        return self._backward(x)(g)[1:]

    def _backward(self, x: Array) -> Backward:
        raise NotImplementedError


def active(quantizer: Quantizer | None) -> Quantizer | None:
    """Return the quantiser, unless it is switched off."""
    if quantizer is None:
        return None
    off = quantizer.is_identity
    return None if off and not callable(off) else quantizer  # a method would always count as true


def holds(quantizer: Quantizer, shortcut: str) -> bool:
    """Return whether a shortcut was defined after all that it stands for, or together with it."""
    methods = _STANDS_FOR[shortcut]
    kind: Any = type(quantizer)
    for owner in (quantizer, *kind.__mro__):
        names = owner.__dict__
        if shortcut in names:
            break
        for method in methods:
            if method in names:
                return False
    return owner is kind or owner is quantizer or not _sibling_overrides(kind, owner, methods)


@functools.lru_cache(256)
def _sibling_overrides(kind: type, owner: type, methods: tuple[str, ...]) -> bool:
    """Return whether a base that comes after `owner` among those of `kind` changes one of its methods."""
    return any(getattr(owner, name, None) not in (None, getattr(kind, name)) for name in methods)


def may_encode(quantizer: Quantizer) -> bool:
    """In a built-in `encode`, return whether it still gives `quantize`."""
    return holds(quantizer, "encode")


def parameters_of(quantizer: Quantizer, x: Array) -> tuple[Parameter, ...]:
    """Return the quantiser's parameters, ready for the input `x`."""
    quantizer.prepare_parameters(x)
    return tuple(quantizer.params()) if isinstance(quantizer, Link) else ()


def value_of(quantizer: Quantizer, x: Array, axis: int | None = None) -> Any:
    """Return the checked `quantize(x)`; or, given an `axis`, its encoded form if there is one."""
    # A scale that varies along the contracted axis cannot be taken out of the sum.
    if axis is not None and holds(quantizer, "encode") and (axis or quantizer.granularity != "channel"):
        last = move_axis(x, axis, -1)
        value = quantizer.encode(last)
        if isinstance(value, Operand) and value.shape == last.shape:
            return value
        if value is not None:
            raise ValueError(
                f"{type(quantizer).__name__}.encode must return a BitMatrix of shape {last.shape}, "
                f"or such an IntMatrix, got {value!r}"
            )
    return _like(x, quantizer.quantize(x), quantizer, "quantize")


def backward_of(quantizer: Quantizer, x: Array) -> Backward:
    """Return the checked `gradient` and `parameter_gradients` at x, as one function."""
    is_link = isinstance(quantizer, Link)
    if not is_link and getattr(quantizer.gradient, "__func__", None) is Quantizer.gradient:
        return straight_through

    def backward(g: Array) -> Arrays:
        gx = _like(g, quantizer.gradient(x, g), quantizer, "gradient")
        params = list(quantizer.params()) if isinstance(quantizer, Link) else []
        found = quantizer.parameter_gradients(x, g)
        if not isinstance(found, (tuple, list)) or len(found) != len(params):
            raise ValueError(
                f"{type(quantizer).__name__}.parameter_gradients must return a tuple with one gradient for "
                f"each of {[param.name for param in params]}, got {found!r}"
            )
        pairs = zip(params, found)
        return gx, *(y if y is None else _like(p, y, quantizer, "parameter_gradients") for p, y in pairs)

    return backward


def forward_of(quantizer: Quantizer, x: Array, axis: int | None, needs_grad: bool) -> tuple[Any, Backward]:
    """Return what `quantize_with_backward` does, by the quickest way that holds."""
    if not needs_grad:
        return value_of(quantizer, x, axis), straight_through
    if not holds(quantizer, "quantize_with_backward"):
        return Quantizer.quantize_with_backward(quantizer, x, axis)
    value, backward = quantizer.quantize_with_backward(x, axis)
    if axis is None or not isinstance(value, Operand):
        value = _like(x, value, quantizer, "quantize_with_backward")
    return value, backward


def _like(like: Array, y: Array, quantizer: Quantizer, method: str) -> Array:
    """Check that `method` returned an array of the shape of `like`, and give it that dtype too."""
    if getattr(y, "shape", None) != like.shape or isinstance(y, (Variable, Operand)):
        found = y.shape if cuda.is_array(y) or isinstance(y, np.generic) else type(y).__name__
        raise ValueError(
            f"{type(quantizer).__name__}.{method} must return an array of shape {like.shape}, got {found}"
        )
    return y.astype(like.dtype, copy=False)


class Quantize(Function):
    """A quantiser on its own. Its parameters are the inputs after the first."""

    def __init__(self, quantizer: Quantizer) -> None:
        self.quantizer = quantizer

    def forward(self, inputs: Arrays) -> Arrays:
        floating(x=inputs[0])
        self.retain_inputs(())
        y, self._backward = forward_of(self.quantizer, inputs[0], None, any(self.needs_grad))
        return (y,)

    def backward(self, inputs: Arrays, grad_outputs: Arrays) -> Arrays:
        return self._backward(grad_outputs[0])
