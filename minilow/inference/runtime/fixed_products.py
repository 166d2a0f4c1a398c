"""A product by constant integers or bits that has no native form, planned once and not at each call."""

from collections.abc import Callable

import numpy as np

from minilow.core.specs import Spec
from minilow.functions.convolution import Convolution2D
from minilow.functions.quantized_product import Product, as_arguments
from minilow.kernels.conv.convolution import Convolution
from minilow.kernels.layout import channels_first
from minilow.kernels.matmul import products, table
from minilow.kernels.operand import Operand
from minilow.quantizers import slots
from minilow.quantizers.accumulator import weights_for


def with_fixed_weights(
    function: Product, x: Spec, w: Operand, b: np.ndarray | None = None
) -> Callable[[np.ndarray], np.ndarray] | None:
    """Return the product as a function of x alone, at any batch size; or None if it is an unusual one."""
    precision, (axis, w_axis, _) = function.precision, function.axes
    one_bank = w.ndim == 2 or isinstance(function, Convolution2D)
    if x.dtype != "float32" or precision.accumulate == "ordered" or not one_bank:
        return None
    quantizer, outputs, depth = precision.input, w.shape[0], x.shape[-1]
    b = None if b is None else b.astype(np.float32)
    empty = np.empty((0, *x.shape[1:]), np.float32)
    form = function.form_for(empty, as_arguments(precision, w, w_axis)[1], b)
    example = slots.encoded(quantizer, empty, axis)
    w = form.usable(w)
    engine = products.engine_for(example, w, form=form)
    w = weights_for(precision.accumulator, example, w, form)
    if isinstance(form, Convolution):
        convolve = form.plan(example, w, engine, b).run
        return lambda x: channels_first(convolve(slots.encoded(quantizer, x, axis)))
    multiply = table.plan("product", example.reshape_rows(1, 0), w.reshape_rows(1, outputs), engine, b).run

    def run(x: np.ndarray) -> np.ndarray:
        rows = slots.encoded(quantizer, x, axis).reshape_rows(1, x.size // depth)
        return multiply(rows).reshape(*x.shape[:-1], outputs)

    return run
