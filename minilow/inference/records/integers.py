"""The record of a weight that stays in integers, and how a product takes such a weight."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from minilow.core.configuration import using_config
from minilow.inference.graph.nodes import (
    MAX_CONSTANT,
    FrozenStep,
    Spec,
    checked_array,
    checked_shape,
    require,
)
from minilow.inference.records.base import Record
from minilow.inference.records.constants import unpack_codes
from minilow.kernels.bits import BitMatrix
from minilow.kernels.block_matrix import BlockMatrix, even_edges
from minilow.kernels.conv.convolution import Convolution
from minilow.kernels.device.dispatch import cpu
from minilow.kernels.integers import IntMatrix
from minilow.kernels.layout import move_axis
from minilow.kernels.matmul import products, table
from minilow.kernels.matmul.bits import sum_table
from minilow.kernels.operand import FloatMatrix, Operand
from minilow.kernels.reference.bits import to_words
from minilow.quantizers import slots, stored
from minilow.quantizers.accumulator import weights_for
from minilow.quantizers.precision import Precision
from minilow.utils.arguments import choice, integer

ENCODED = "integers"  # the dtype in the spec of such a weight, whose value is an Operand
_ALPHABETS = {"signs": (-1, 1), "steps": (0, 1)}
_FLOAT, _BYTE = np.dtype(np.float32), np.dtype(np.uint8)


def encoded(quantizer: Any, x: np.ndarray, axis: int) -> Any:
    """Return the operand that evaluation makes of x in a layer that sums in float32."""
    with using_config("train", False):
        return slots.operand(quantizer, x, axis, np.float32, True, False).value


def span_of_weight(step: FrozenStep) -> tuple[int, int]:
    span = step.settings["span"]
    return _ALPHABETS[choice("span", span, _ALPHABETS)] if isinstance(span, str) else tuple(span)


def stored_codes(step: FrozenStep) -> np.ndarray:
    """Return the codes in the weight's own shape: two's complement if the span has negative ones."""
    span, spare = step.settings["span"], 8 - step.settings["bits"]
    codes = unpack_codes(step.arrays["codes"], step.settings["bits"], step.settings["shape"])
    if span == "signs":
        return 2 * codes.view(np.int8) - 1
    return (codes << spare).view(np.int8) >> spare if span_of_weight(step)[0] else codes


def _spec(step: FrozenStep) -> Spec:
    settings, arrays = step.settings, step.arrays
    shape, bits = checked_shape(settings["shape"], MAX_CONSTANT), integer("bits", settings["bits"], 1, 8)
    require(len(shape) > 1, f"the weight must have two axes or more, got shape {shape}")
    axis, (low, high) = integer("axis", settings["axis"], 0, len(shape) - 1), span_of_weight(step)
    rows, is_bits = shape[:axis] + shape[axis + 1 :], isinstance(settings["span"], str)
    if is_bits:
        require(bits == 1 and arrays.keys() <= {"codes", "scale"}, "bits take one bit each, and only a scale")
    else:
        integer("the span's start", low, -(2 ** (bits - 1)), 0)
        integer("the span's end", high, 0, 2 ** (bits - bool(low)) - 1)
    checked_array(step, "codes", "uint8", (-(-math.prod(shape) * bits // 8),))
    codes = stored_codes(step)
    require(low <= codes.min() and codes.max() <= high, f"the codes must be from {low} to {high}")
    for name in arrays.keys() & {"scale", "zero"}:
        found = arrays[name].shape
        checked_array(step, name, "float32", tuple(1 if m == 1 else n for m, n in zip((*found, *rows), rows)))
        require(np.isfinite(arrays[name]).all(), f"{name} must be finite")
    zero = arrays.get("zero", _FLOAT.type(0))
    fits = (low <= zero) & (zero <= high) & (zero % 0.5 == 0)
    require(fits.all(), f"zero must be whole or half numbers from {low} to {high}")
    if settings["block"] is not None or "exponents" in arrays:
        height, width = checked_shape(settings["block"], math.prod(shape))
        require(arrays.keys() == {"codes", "exponents"}, "blocks take exponents, and no scale or zero")
        tiles = (*rows[:-1], -(-rows[-1] // height), -(-shape[axis] // width))
        checked_array(step, "exponents", "int16", tiles)
        fits = (arrays["exponents"] >= -149) & (arrays["exponents"] <= 127)
        require(fits.all(), "the exponents must be from -149 to 127")
    return Spec(shape, ENCODED, axis)


def operand_of(step: FrozenStep) -> Any:
    codes = np.ascontiguousarray(move_axis(stored_codes(step), step.settings["axis"], -1))
    span, scale, taint = (
        step.settings["span"],
        step.arrays.get("scale"),
        np.ones([1] * (codes.ndim - 1), _FLOAT),
    )
    if isinstance(span, str):
        return BitMatrix(to_words(codes > 0), codes.shape[-1], span == "signs", scale)
    if step.settings["block"] is None:
        return IntMatrix.unchecked(codes, span_of_weight(step), scale, step.arrays.get("zero"), taint)
    (height, width), (rows, length) = step.settings["block"], codes.shape[-2:]
    scales = np.ldexp(_FLOAT.type(1), step.arrays["exponents"]).take(np.arange(rows) // height, axis=-2)
    return BlockMatrix(codes, span_of_weight(step), scales, even_edges(length, width), None, taint)


def check_weight(W: Spec, quantizer: Any, axis: int) -> Spec:
    """Return the spec of a product's weight, as that of floats if it is in integers."""
    if W.dtype != ENCODED:
        return W
    require(quantizer is None, "a weight in integers takes no quantiser")
    require(W.packed_axis == axis % len(W.shape), f"the weight must be summed along axis {axis}")
    return Spec(W.shape, "float32")


def as_arguments(precision: Precision, W: Any, axis: int) -> tuple[Precision, np.ndarray]:
    """Return the precision and the weight for a Function. An operand goes in as the weight's quantiser."""
    if not isinstance(W, Operand):
        return precision, W
    shaped = move_axis(np.broadcast_to(_FLOAT.type(0), W.shape), -1, axis)
    return dataclasses.replace(precision, weight=stored.Encoded(W, axis)), shaped


def _encoder(quantizer: Any, example: Any, axis: int) -> Callable[[np.ndarray], Any]:
    """Return `encoded` as a function of float32 arrays. With a fixed step, it is one call of a kernel."""
    grid = stored.grid(quantizer)
    if grid is None or grid.step.size > 1 or example.kind != "integers":
        return lambda x: encoded(quantizer, x, axis)
    (levels, step, zero), kernel, make = grid, cpu().kernels.round_to_levels, IntMatrix.unchecked
    dtype, ones = example.codes.dtype, np.ones([1] * (example.ndim - 1), _FLOAT)
    attributes = example.span, example.scale, example.zero, ones

    def encode(x: np.ndarray) -> Any:
        last = np.ascontiguousarray(x if axis == -1 else x.transpose(0, 2, 3, 1))
        codes, taint = np.empty((1, last.size), _BYTE), np.empty(1, _FLOAT)
        kernel(last.reshape(1, -1), step, zero, levels, 0, None, codes, taint)
        if taint[0] != 1:  # find the rows that hold the NaN
            return encoded(quantizer, x, axis)
        return make(codes.view(dtype).reshape(last.shape), *attributes)

    return encode


def _one_sample(precision: Precision, w: Any, b: Any) -> Callable[[np.ndarray], np.ndarray] | None:
    """Return None, or the product of one dense row by bits that stay packed, which is twice as fast.

    The row's values are whole multiples of a power of two, so their float32 sums are the exact ones too.
    """
    grid, (outputs, length) = stored.grid(precision.input), w.shape
    if w.kind != "bits" or grid is None or precision.accumulator or length > 2**16 or outputs < 128:
        return None
    (levels, step, zero), kernel = grid, cpu().kernels.round_to_levels
    if levels.high - levels.low > 255 or levels.gain != 1 or np.frexp(step[0])[0] != 0.5 or step[0] > 2**64:
        return None
    plan: Any = sum_table(FloatMatrix(step), w.reshape_rows(1, outputs), "blas", b)

    def run(x: np.ndarray) -> np.ndarray:
        values = np.empty(x.shape, _FLOAT)
        kernel(np.ascontiguousarray(x), step, zero, levels, 0, values, None, np.empty(1, _FLOAT))
        return plan.run(FloatMatrix(values[None]))[0]

    return plan and run


def planned(function: Any, w: Operand, b: np.ndarray | None) -> Callable[[np.ndarray], np.ndarray]:
    """Return a Product with one matrix or filter bank as a function of float32, planned once."""
    precision, (axis, w_axis, _), outputs = function.precision, function.axes, w.shape[0]
    quantizer, W = precision.input, as_arguments(precision, w, w_axis)[1]
    b = None if b is None else b.astype(_FLOAT)

    @functools.lru_cache(1)
    def for_samples(*shape: int) -> Callable[[np.ndarray], np.ndarray]:
        empty = np.empty((0, *shape), _FLOAT)
        form, x = function.form_for(empty, W, b), encoded(quantizer, empty, axis)
        weights = form.usable(w)
        engine, weights = (
            products.engine_for(x, weights, form=form),
            weights_for(precision.accumulator, x, weights, form),
        )
        if isinstance(form, Convolution):
            encode, convolve = _encoder(quantizer, x, axis), form.plan(x, weights, engine, b).run
            return lambda x: convolve(encode(x)).transpose(0, 3, 1, 2)
        x = x.reshape_rows(1, 0)
        multiply = table.plan("product", x, weights.reshape_rows(1, outputs), engine, b).run
        encode, rows, result = _encoder(quantizer, x, axis), (1, -1, shape[-1]), (-1, *shape[:-1], outputs)
        if slots.is_elementwise(quantizer):
            return lambda x: multiply(encode(x.reshape(rows))).reshape(result)
        return lambda x: multiply(encode(x).reshape_rows(1, x.size // shape[-1])).reshape(result)

    alone, row = _one_sample(precision, w, b) if w.ndim == 2 else None, (1, w.shape[1])
    return lambda x: alone(x) if alone and x.shape == row else for_samples(*x.shape[1:])(x)


RECORDS = [
    INTEGER_WEIGHT := Record(
        "IntegerWeight",
        None,
        ("shape", "axis", "bits", "span", "block"),
        _spec,
        run=lambda step: lambda: operand_of(step),
        arrays=("codes", "scale", "zero", "exponents"),
    )
]
