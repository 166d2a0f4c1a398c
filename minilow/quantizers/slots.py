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
from minilow.kernels.deferred import Deferred
from minilow.kernels.layout import dense, move_axis, moved_axes, working
from minilow.kernels.operand import FloatMatrix, Operand
from minilow.kernels.ops.fused_norm import Normalized
from minilow.quantizers.base import (
    KnownShape,
    Quantized,
    Quantizer,
    forward_of,
    holds,
    parameters_of,
    straight_through,
    value_of,
)


def is_link(quantizer: Quantizer | None) -> bool:
    """Return whether the quantiser has state, so that each layer needs its own copy."""
    return isinstance(quantizer, Link)


def is_quantizer(value: object) -> bool:
    return isinstance(value, Quantizer)


def quantizers_in(model: Link) -> list[Link]:
    """Return the links in and below `model` that are quantisers."""
    return [link for link in model.links() if is_quantizer(link)]


def assign(quantizer: Quantizer, slot: str, shapes: Iterable[KnownShape] = ()) -> None:
    """Tell a quantiser which slot it fills, and the known `shapes` of the weights. It may refuse."""
    quantizer._fill_slot(slot, shapes)


def awaits_data(quantizer: Quantizer | None) -> bool:
    return quantizer is not None and quantizer._awaits_data()


def follow_sign(quantizer: Quantizer | None, x: Array) -> None:
    """Before the pieces of `x` are quantised one by one, let all of it correct a guessed sign."""
    if quantizer is not None:
        quantizer._follow_sign(x)


def is_elementwise(quantizer: Quantizer | None) -> bool:
    """Return whether each value and gradient depends on its own element alone."""
    return quantizer is None or (quantizer.granularity == "element" and holds(quantizer, "granularity"))


def keeps_rows_apart(quantizer: Quantizer | None) -> bool:
    """Return whether a built-in quantiser's values depend only on their own run along the last axis."""
    return quantizer is None or is_elementwise(quantizer) or quantizer.channels_at == -1


def is_scale_free(quantizer: Quantizer) -> bool:
    return quantizer._is_scale_free()


def product_codes(
    quantizer: Quantizer, x: Array, outer: Array, inner: Array, absmax: Array
) -> Operand | None:
    return quantizer._encode_product(x, outer, inner, absmax)


def takes_normalized(quantizer: Quantizer | None, x: Deferred | None, axis: int) -> bool:
    """Return whether x is a norm's deferred output that `normalized_operand` can encode along `axis`."""
    if quantizer is None or not isinstance(x, Normalized) or not x.has_features_on(axis):
        return False
    return (
        quantizer.channels_at is None
        and quantizer._takes_normalized(x)
        and holds(quantizer, "_encode_normalized")
    )


def normalized_operand(quantizer: Quantizer | None, x: Normalized) -> Quantized | None:
    """Return what `operand` would make of the values of x, or None if they may hold a NaN."""
    return None if quantizer is None else quantizer._encode_normalized(x)


def stepper(
    quantizer: Quantizer | None, like: Array, dtype: Any, packed: bool
) -> Callable[..., Operand] | None:
    """Return None, or a function `(x, *stack)` that quantises a stack of matrices like `like`, each alone.

    In x they lie one below the other. The result has the stack's axes, and is as `operand` makes it.
    """
    if quantizer is None or not holds(quantizer, "make_rounder"):
        return None
    if packed and (encoder := quantizer._stack_encoder(like)):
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
    if isinstance(x, Deferred):  # which a quantiser takes only once it needs no look at the values
        return tuple(quantizer.params()) if isinstance(quantizer, Link) else ()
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
