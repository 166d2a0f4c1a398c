"""The records of products and convolutions, and how a traced one becomes packed steps where it can."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from minilow.core import operators
from minilow.core.configuration import using_config
from minilow.functions import convolution, products
from minilow.functions.convolution import Convolution2D, TransposedConvolution2D
from minilow.functions.scaled_linear import ScaledLinear
from minilow.inference.graph.lengths import Shape, broadcast, may_equal
from minilow.inference.graph.nodes import FrozenStep, Spec, flag, require, spreading_window
from minilow.inference.records import integers
from minilow.inference.records.base import (
    Record,
    Work,
    float_dtype,
    kernel_of,
    only_first_varies,
    precision_of,
    quantizer_of,
)
from minilow.inference.records.packed import GEOMETRY, convolved
from minilow.kernels.operand import Operand
from minilow.quantizers import slots
from minilow.quantizers.precision import Precision

_OPERANDS = ("input", "weight")
_SPREADING = ("stride", "pad", "outsize", "dilate", "groups")


def _product_shape(a: Shape, b: Shape) -> Shape:
    fits = a and b and may_equal(a[-1:], b[-2:][:1])
    require(fits, f"a and b must have shapes (..., M, K) and (..., K, N), got {a} and {b}")
    return (*broadcast(a[:-2], b[:-2]), *a[-2:-1], *b[1:][-1:])


def _matmul_shape(step: FrozenStep, a: Spec, b: Spec) -> Spec:
    return Spec(_product_shape(a.shape, b.shape), float_dtype(a, b))


def _dense_shape(step: FrozenStep, x: Spec, W: Spec, b: Spec | None = None) -> Shape:
    """A Linear step has no `transb`: its weight is always one matrix, transposed."""
    linear, (*stack, rows, columns) = "transb" not in step.settings, W.shape
    require(len(x.shape) > 1 and not (stack if linear else b), f"{x.shape} and {W.shape} do not fit")
    return _product_shape(x.shape, (*stack, columns, rows) if linear or flag(step, "transb") else W.shape)


def _convolution_shape(step: FrozenStep, x: Spec, W: Spec, b: Spec | None = None) -> Shape:
    outputs, depth, height, width = W.shape
    return convolved(step, x, outputs, depth, (height, width))


def _transposed_shape(step: FrozenStep, x: Spec, W: Spec, b: Spec | None = None) -> Shape:
    (outputs, depth, *ksize), groups = W.shape, step.settings["groups"]
    size = spreading_window(step, x, ksize).size
    fits = x.shape[1] == depth * groups and outputs % groups == 0
    require(fits, f"{outputs} filters of depth {depth} in {groups} groups do not fit the shape {x.shape}")
    return (x.shape[0], outputs, *size)


def _product(name: str, function: Any, geometry: tuple[str, ...], shape: Any) -> Record:
    """Return the record of a Product, whose arguments after the precision are `geometry`."""

    def made(step: FrozenStep, precision: Precision | None) -> Any:
        return function(precision, *(step.settings[name] for name in geometry))

    def checked(step: FrozenStep, x: Spec, W: Spec, *bias: Spec) -> Spec:
        axes = made(step, precision_of(step.settings, _OPERANDS, W)).axes
        W = integers.check_weight(W, step.settings["weight"], axes[1])
        for slot, operand, axis in zip(_OPERANDS, (x, W), axes):
            quantizer_of(step.settings[slot], operand, axis)
        for b in bias:
            require(float_dtype(b) and may_equal(b.shape, W.shape[:1]), f"b must have shape {W.shape[:1]}")
        ordered = step.settings["accumulate"] == "ordered"
        require(not ordered or "float64" not in (x.dtype, W.dtype), "the ordered engine takes no float64")
        return Spec(shape(step, x, W, *bias), x.dtype)

    def run(step: FrozenStep, x: Spec, weight: Spec, *bias: Spec) -> Callable[..., Any]:
        precision, axis = precision_of(step.settings, _OPERANDS, weight), made(step, None).axes[1]

        def multiply(x: np.ndarray, W: Any, *bias: np.ndarray) -> np.ndarray:
            given, W = integers.as_arguments(precision, W, axis)
            with using_config("train", False), using_config("enable_backprop", False):
                return made(step, given).apply(x, W, *bias).array

        return multiply

    def run_on_constants(step: FrozenStep, x: Any, w: Any, b: Any = None) -> Any:
        usual = (
            only_first_varies(x, w, b) and x.dtype == "float32" and step.settings["accumulate"] != "ordered"
        )
        if not (usual and isinstance(w, Operand) and (w.ndim == 2 or issubclass(function, Convolution2D))):
            return None
        precision = precision_of(step.settings, _OPERANDS, Spec(w.shape, integers.ENCODED, -1))
        return integers.planned(made(step, precision), w, b)

    def separable(step: FrozenStep, *inputs: Spec) -> bool:
        return all(slots.is_elementwise(quantizer_of(step.settings[slot])) for slot in _OPERANDS)

    return Record(
        *(name, function, (*_OPERANDS, "accumulate", *geometry), checked),
        separable=separable,
        run=run,
        run_on_constants=run_on_constants,
        work=_work,
        reads=[integers.ENCODED],
    )


def _work(call: Any) -> Work:
    function, (x, W, y) = call.function, (value.array for value in (*call.inputs[:2], call.outputs[0]))
    bits = tuple(8 * x.itemsize if q is None else q.bits for q in function.quantizers)
    macs = y.size * x.shape[-1]
    if isinstance(function, Convolution2D):  # each weight is used once at each place of the window
        places = x if isinstance(function, TransposedConvolution2D) else y
        macs = W.size * places.size // places.shape[1]
    return Work(kernel_of(function.product), bits, (1,), macs)


RECORDS = [
    Record("MatMul", operators.MatMul, (), _matmul_shape),
    _product("Linear", products.Linear, (), _dense_shape),
    _product("Convolution2D", Convolution2D, GEOMETRY, _convolution_shape),
    _product(
        "TransposedConvolution2D",
        TransposedConvolution2D,
        _SPREADING,
        _transposed_shape,
    ),
    Record(None, convolution.Convolution1D, work=_work),
    Record(None, convolution.DepthwiseConvolution2D, work=_work),
    Record(None, convolution.Deconvolution2D, work=_work),
    _product("MatrixProduct", products.MatrixProduct, ("transb",), _dense_shape),
    Record(None, products.ScaledProduct, work=_work),
    Record(None, ScaledLinear, work=_work),
]
