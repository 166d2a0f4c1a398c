"""How a layer applies the quantiser in a slot of its Precision, to arrays whose channels are on some axis."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from minilow.core.configuration import using_config
from minilow.core.function import Arrays
from minilow.core.link import Link
from minilow.core.variable import Parameter, Variable
from minilow.cuda import Array, get_array_module
from minilow.kernels.layout import dense, move_axis, moved_axes, working
from minilow.kernels.operand import FloatMatrix, Operand
from minilow.kernels.ops import rounding
from minilow.quantizers.base import (
    Quantized,
    Quantizer,
    forward_of,
    holds,
    parameters_of,
    straight_through,
    value_of,
)
from minilow.quantizers.formats import BlockFormat
from minilow.quantizers.learned import LearnedInteger
from minilow.quantizers.levels import MAX_CODE_BITS, current, span_of
from minilow.quantizers.weights import Integer
from minilow.utils.arrays import spans_leading_axes

_ONE = np.ones(1, np.float32)


def is_link(quantizer: Quantizer | None) -> bool:
    """Return whether the quantiser has state, so that each layer needs its own copy."""
    return isinstance(quantizer, Link)


def is_quantizer(value: object) -> bool:
    return isinstance(value, Quantizer)


def quantizers_in(model: Link) -> list[Link]:
    """Return the links in and below `model` that are quantisers."""
    return [link for link in model.links() if is_quantizer(link)]


def assign(quantizer: Quantizer, slot: str, shapes: Iterable[Any]) -> None:
    """Tell a layer's own copy of a quantiser which slot it fills, and the known `shapes` of the weights."""
    if isinstance(quantizer, LearnedInteger):
        if quantizer.scaling == "channel" and slot != "weight":
            raise ValueError(
                f"the {slot} must have scaling='tensor', since its axis 0 is the batch; got {quantizer!r}"
            )
        quantizer.starts_in_evaluation = slot == "weight"
        for shape in shapes:
            if shape and shape[0]:
                quantizer.shape_parameters(np.broadcast_to(False, [n or 1 for n in shape]))


def check_gradient_slot(quantizer: Quantizer | None, slot: str) -> None:
    """Refuse a step that all the layers would share, and that none of them would train or save."""
    if isinstance(quantizer, LearnedInteger):
        raise ValueError(f"a layer's {slot} cannot learn a step, got {quantizer!r}: use Q.Integer or Q.Fixed")


def awaits_data(quantizer: Quantizer | None) -> bool:
    """Return whether it is a learned step that would start from the next values that it sees."""
    return isinstance(quantizer, LearnedInteger) and quantizer._awaits_data()


def follow_sign(quantizer: Quantizer | None, x: Array) -> None:
    """Before the pieces of `x` are quantised one by one, let all of it correct a guessed sign."""
    if isinstance(quantizer, LearnedInteger):
        quantizer._follow_sign(x)


def is_elementwise(quantizer: Quantizer | None) -> bool:
    """Return whether each value and gradient depends on its own element alone."""
    return quantizer is None or (quantizer.granularity == "element" and holds(quantizer, "granularity"))


def is_scale_free(quantizer: Quantizer) -> bool:
    """Return whether multiplying its input by any number changes only the scale of its codes."""
    plain = type(quantizer) is Integer and "encode" not in vars(quantizer) and holds(quantizer, "encode")
    return plain and quantizer.bits <= MAX_CODE_BITS


def product_codes(quantizer: Any, x: Array, outer: Array, inner: Array) -> Operand | None:
    """Return the codes of x·(outer[..., None]·inner) if a kernel makes them at once. None stands for 1."""
    if type(x) is not np.ndarray or x.dtype != np.float32:
        return None
    outer = _ONE if outer is None else outer
    inner = _ONE if inner is None else inner
    if not (x.size and x.ndim > 1 and spans_leading_axes(outer, x) and inner.size == inner.shape[-1]):
        return None
    if not (is_scale_free(quantizer) and quantizer.scaling == "tensor" and quantizer.channels_at is None):
        return None
    levels, key = current(span_of(quantizer.bits, signed=True, narrow=True), quantizer.rounding)
    return rounding.product_codes(x, outer, inner, levels, key)


def stepper(
    quantizer: Quantizer | None, like: Array, dtype: Any, packed: bool
) -> Callable[..., Operand] | None:
    """Return None, or a function `(x, *stack)` that quantises a stack of matrices like `like`, each alone.

    In x they lie one below the other. The result has the stack's axes, and is as `operand` makes it.
    """
    if quantizer is None or not holds(quantizer, "make_rounder"):
        return None
    if packed and isinstance(quantizer, BlockFormat) and (encoder := quantizer._encoder(like)):
        return encoder
    rounder, shape, empty = quantizer.make_rounder(like), like.shape, get_array_module(like).empty

    def rounded(x: Array, *stack: int) -> Operand:
        values = dense(x)
        rounder(values, out := empty(x.shape, values.dtype))  # type: ignore[misc]
        return FloatMatrix(out.astype(x.dtype, copy=False).astype(dtype, copy=False).reshape(stack + shape))

    return None if rounder is None else rounded


def place(quantizer: Quantizer, axis: int) -> int:
    """Return where the quantiser sees the channels that a layer has on `axis`."""
    return axis if quantizer.channels_at is None else quantizer.channels_at


def parameters(quantizer: Quantizer | None, x: Array, axis: int) -> tuple[Parameter, ...]:
    """Return the parameters of an active quantiser, ready for `x`."""
    if quantizer is None:
        return ()
    return parameters_of(
        quantizer, x if quantizer.channels_at is None else move_axis(x, axis, quantizer.channels_at)
    )


def rounded(quantizer: Quantizer, x: Array, axis: int) -> Array:
    """Return the quantised values of `x`, in its own shape."""
    at = place(quantizer, axis)
    return move_axis(value_of(quantizer, move_axis(x, axis, at)), at, axis)


def applied(quantizer: Quantizer, x: Variable, axis: int) -> Variable:
    """Call the quantiser on a layer's output."""
    at = place(quantizer, axis)
    if at % x.ndim == axis % x.ndim:
        return quantizer(x)
    return quantizer(x.transpose(moved_axes(x.ndim, axis, at))).transpose(moved_axes(x.ndim, at, axis))


def operand(
    quantizer: Quantizer | None, x: Array, axis: int, dtype: Any, packed: bool, needs_grad: bool
) -> Quantized:
    """Quantise `x`, contracted along `axis`: encoded if `packed` allows it, else to floats of `dtype`."""
    value, inner, at = x, straight_through, axis
    if quantizer is not None:
        at = place(quantizer, axis)
        value, inner = forward_of(
            quantizer, move_axis(x, axis, at), at % x.ndim if packed else None, needs_grad
        )
    if not isinstance(value, Operand):
        value = FloatMatrix(working(move_axis(value, at, -1)).astype(dtype, copy=False))
    if axis == -1 and (at == -1 or inner is straight_through):
        return Quantized(value, inner)

    def backward(g: Array) -> Arrays:
        gx, *others = inner(move_axis(g, -1, at))
        return (move_axis(gx, at, axis), *others)

    return Quantized(value, backward)


def encoded(quantizer: Quantizer | None, x: Array, axis: int) -> Any:
    """Return the operand that evaluation makes of x in a layer that sums in float32."""
    with using_config("train", False):
        return operand(quantizer, x, axis, np.float32, True, False).value
