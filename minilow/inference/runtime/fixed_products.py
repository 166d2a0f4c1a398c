"""A product by constant integers or bits that has no lowering, planned once and not at each call."""

from collections.abc import Callable

import numpy as np

from minilow.core.specs import Spec
from minilow.functions.convolution import Convolution2D
from minilow.functions.quantized_product import Product, as_arguments
from minilow.kernels.conv.convolution import Convolution
from minilow.kernels.layout import channels_first, dense, move_axis
from minilow.kernels.matmul import products, table
from minilow.kernels.operand import Operand
from minilow.kernels.ops import rounding
from minilow.quantizers import slots
from minilow.quantizers.accumulator import weights_for
from minilow.quantizers.base import Quantizer
from minilow.quantizers.stored import format_of


def _encoder(quantizer: Quantizer | None, axis: int, convolves: bool) -> Callable[[np.ndarray], Operand]:
    """Return what makes the input channels-last images, or a stack of one matrix.

    A learned step is worked out once.
    """
    format = format_of(quantizer)
    if not (format.is_bytes and format.steps and format.zero_point == "before"):
        if convolves:
            return lambda x: slots.encoded(quantizer, x, axis)
        return lambda x: slots.encoded(quantizer, x, axis).reshape_rows(1, x.size // x.shape[-1])
    zero = np.array(format.zeros, np.float32) if format.zeros else None
    like = np.empty((0,) * (4 if convolves else 3), np.float32)
    encode = rounding.encoder(like, format.levels, np.array(format.steps, np.float32), zero)
    if convolves:
        return lambda x: encode(dense(move_axis(x, axis, -1)), 0)
    return lambda x: encode(dense(x).reshape(1, -1, x.shape[-1]), 0)


def with_fixed_weights(
    function: Product, x: Spec, w: Operand, b: np.ndarray | None = None
) -> Callable[[np.ndarray], np.ndarray] | None:
    """Return the product as a function of x alone, at any batch size; or None if it is an unusual one."""
    precision, (axis, w_axis, _) = function.precision, function.axes
    one_bank = w.ndim == 2 or isinstance(function, Convolution2D)
    if x.dtype != "float32" or precision.accumulate == "ordered" or not one_bank:
        return None
    outputs = w.shape[0]
    b = None if b is None else b.astype(np.float32)
    empty = np.empty((0, *x.shape[1:]), np.float32)
    form = function.form_for(empty, as_arguments(precision, w, w_axis)[1], b)
    encode = _encoder(precision.input, axis, isinstance(form, Convolution))
    example = encode(empty)
    w = form.usable(w)
    engine = products.engine_for(example, w, form=form)
    w = weights_for(precision.accumulator, example, w, form)
    if isinstance(form, Convolution):
        convolve = form.plan(example, w, engine, b).run
        return lambda x: channels_first(convolve(encode(x)))
    multiply = table.plan("product", example, w.reshape_rows(1, outputs), engine, b).run
    return lambda x: multiply(encode(x)).reshape(*x.shape[:-1], outputs)
