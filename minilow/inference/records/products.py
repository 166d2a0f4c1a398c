"""The records of products and convolutions, and how a traced one becomes packed steps where it can."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from minilow.core import operators
from minilow.core.configuration import using_config
from minilow.functions import convolution, products
from minilow.functions.convolution import Convolution2D, TransposedConvolution2D
from minilow.functions.scaled_linear import ScaledLinear, divisor, mean
from minilow.inference.graph.lengths import Shape, broadcast, may_equal
from minilow.inference.graph.nodes import FrozenStep, Spec, flag, require, spreading_window
from minilow.inference.records import integers, onnx_integers, onnx_products
from minilow.inference.records.base import (
    Record,
    Work,
    float_dtype,
    kernel_of,
    only_first_varies,
    precision_of,
    quantizer_of,
)
from minilow.inference.records.constants import stored_weight
from minilow.inference.records.packed import GEOMETRY, convolved, store_bits
from minilow.kernels.matmul.integers import KERNEL as INTEGER_KERNEL
from minilow.kernels.operand import Operand
from minilow.kernels.reference.bits import to_bits
from minilow.quantizers import slots, stored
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


def _product(name: str, function: Any, geometry: tuple[str, ...], shape: Any, onnx: Any) -> Record:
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

    def write(out: Any, step: FrozenStep, x: str, W: Any, *bias: str) -> str:
        if y := onnx_integers.product(out, step, x, *bias):
            return y
        given = (step.settings[slot] for slot in _OPERANDS), (x, W), step.inputs, made(step, None).axes
        return onnx(out, step, *(onnx_products.quantized(out, *each) for each in zip(*given)), *bias)

    def separable(step: FrozenStep, *inputs: Spec) -> bool:
        return all(slots.is_elementwise(quantizer_of(step.settings[slot])) for slot in _OPERANDS)

    def lower(builder: Any, call: Any, inputs: list[int]) -> int:
        traced, x = call.function, call.inputs[0].array
        settings = {setting: getattr(traced, setting) for setting in geometry}
        return _lower(builder, name, settings, traced, inputs[: 3 if traced.has_bias else 2], x)

    return Record(
        *(name, function, (*_OPERANDS, "accumulate", *geometry), checked, write),
        separable=separable,
        run=run,
        run_on_constants=run_on_constants,
        lower=lower,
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


def _rearranged(function: type, record: Record, geometry: tuple[str, ...]) -> Record:
    """Return the record of a convolution that is `record`, once its operands are filters and images."""

    def lower(builder: Any, call: Any, inputs: list[int]) -> int:
        traced, (x, W), x_twin = call.function, (v.array for v in call.inputs[:2]), call.twin.inputs[0].array
        images, twin = (traced.arranged(array, W)[0] for array in (x, x_twin))
        source = inputs[0]
        if x.ndim == 3:
            source = builder.to_shape("Reshape", source, images.shape, twin.shape)
            builder.repeaters[source] = builder.repeaters.get(inputs[0])
        operands = [
            source,
            _filters(builder, inputs[1], traced.layout(W.shape)),
            *inputs[2 : 2 + traced.has_bias],
        ]
        settings = {setting: getattr(traced, setting) for setting in geometry}
        y = _lower(builder, str(record.name), settings, traced, operands, images)
        shapes = (each.outputs[0].array.shape for each in (call, call.twin))
        return builder.to_shape("Reshape", y, *shapes) if x.ndim == 3 else y

    return Record(None, function, lower=lower, work=_work)


def _filters(builder: Any, W: int, layout: convolution.Layout) -> int:
    """Return the value that holds the weight W as filters."""
    if (W, layout) not in builder.shared:
        if W in builder.constants:
            filters = builder.constant(layout.to_filters(builder.constants[W]))
        else:
            blocks = builder.to_shape("Reshape", W, layout.blocks, layout.blocks)
            swapped = builder.add("Transpose", [blocks], {"axes": (0, 2, 1, 3)})
            filters = builder.to_shape("Reshape", swapped, layout.filters, layout.filters)
        builder.shared[W, layout] = filters
    return builder.shared[W, layout]


def _lower(builder: Any, op: str, settings: Any, function: Any, inputs: list[int], x: np.ndarray) -> int:
    """Add a product; `x` stands for its input's shape and dtype."""
    (input_quantizer, weight_quantizer), axis = function.quantizers, function.axes[1]
    product, convolves, result = function.product, isinstance(function, Convolution2D), x.dtype
    if product.packed and x.itemsize == 8:  # as under `grad_sums`
        inputs, x = (
            [builder.cast(inputs[0], result, "f4"), *inputs[1:]],
            np.broadcast_to(np.float32(0), x.shape),
        )
    W, w, dtype = builder.constants.get(inputs[1]), None, x.dtype
    if W is not None and weight_quantizer is not None:
        w = integers.weight_operand(product, weight_quantizer, W, axis)
    if w and w.kind == "bits" and _fits_bit_records(builder, function, inputs, x, w):
        y, dtype = _packed(builder, function, inputs, x, w, settings if convolves else {}), np.dtype("f4")
    else:
        if w:
            value = integers.integer_weight(builder, inputs[1], weight_quantizer, w, axis)
            value = stored_weight(builder, inputs[1], weight_quantizer, axis) if value is None else value
            inputs, weight_quantizer = [inputs[0], value, *inputs[2:]], None
        described = {"input": builder.describe(input_quantizer), "weight": builder.describe(weight_quantizer)}
        described["accumulate"] = stored.describe_accumulate(function.precision)
        twin = {name: getattr(builder.current.twin.function, name) for name in settings}
        y = builder.add_following(op, inputs, settings | described, twin | described)
    if getattr(function, "alpha", 1) != 1:
        y = builder.add("Multiply", [y, builder.constant(np.array(function.alpha, dtype))])
    return builder.cast(y, dtype, result)


def _fits_bit_records(builder: Any, function: Any, inputs: list[int], x: np.ndarray, w: Any) -> bool:
    """Return whether constant bits are multiplied by floats, or by bits that a threshold can make."""
    quantizer, one_bank = function.quantizers[0], w.ndim == 2 or isinstance(function, Convolution2D)
    if not (one_bank and all(b in builder.constants for b in inputs[2:])):
        return False
    if isinstance(function, TransposedConvolution2D):  # its own record takes bits
        return False
    if len(stored.comparisons(quantizer)) == 1:
        return not function.product.kernel.startswith(INTEGER_KERNEL)
    return (
        integers.encoded(quantizer, np.empty((0, *x.shape[1:]), x.dtype), function.axes[0]).kind == "floats"
    )


def _packed(builder: Any, function: Any, inputs: list[int], x: np.ndarray, w: Any, geometry: Any) -> int:
    """Add a product with the weight bits `w`, and a Pack if the input's quantiser is one comparison."""
    source, quantizer, axis = inputs[0], function.quantizers[0], function.axes[0] % x.ndim
    arrays = {"bias": builder.constants[inputs[2]].astype(np.float32)} if inputs[2:] else {}
    if w.scale is not None:
        arrays["scale"] = np.broadcast_to(w.scale.ravel(), w.shape[:1]).copy()
    elif quantizer is None:
        quantizer = builder.repeaters.get(source)  # sums of signs are the same integers on every kernel
    tests = stored.comparisons(quantizer, x.dtype)
    if len(tests) == 1:
        (test,) = tests
        if test.scale is not None:
            arrays["input_scale"] = test.scale.astype(np.float32)
        threshold = np.broadcast_to(test.least, x.shape[axis]).copy()
        if (key := (source, axis, test.low, threshold.tobytes())) not in builder.shared:
            levels, signed = {"threshold": threshold, "flip": np.zeros(len(threshold), bool)}, test.low < 0
            builder.shared[key] = builder.add("Pack", [source], {"axis": axis, "signed": signed}, levels)
        source = builder.shared[key]
    elif quantizer is not None:
        source = builder.add("Quantize", [source], {"quantizer": builder.describe(quantizer), "axis": axis})
    settings = geometry | {"signed": bool(w.signed), "output": "float32"}
    y = builder.add("BitConvolution" if geometry else "BitLinear", [source], settings, arrays)
    store_bits(builder.steps[-1], to_bits(w.words)[..., : w.length])
    return y


def _scaled_linear_lower(builder: Any, call: Any, inputs: list[int]) -> int:
    """Spell the layer out, rounding for rounding, around a plain binary product."""
    function, x, constant = call.function, call.inputs[0].array, builder.constant
    require(all(value in builder.constants for value in inputs[1:]), "its parameters must be constants")
    dtype = np.dtype(function.product.dtype)
    W, sa, sw, za, zw, _, *bias = (builder.constants[value].astype(dtype) for value in inputs[1:])
    q = builder.cast(inputs[0], x.dtype, dtype)
    if function.elastic:
        builder.mixes_samples("the input is centred on the whole batch; use BiRealLinear")
        q, w = builder.add("Divide", [builder.add("Center", [q]), constant(divisor(sa))]), W - mean(W)
    else:
        q, w = builder.add("Subtract", [q, constant(za)]), W - zw
    inside, outside = (bias, []) if function.bias_inside else ([], bias)
    y = _lower(
        builder,
        "Linear",
        {},
        function,
        [q, *map(constant, (w, *inside))],
        np.broadcast_to(dtype.type(0), x.shape),
    )
    y = builder.add("Multiply", [y, constant(sw * sa)])
    for b in outside:
        y = builder.add("Add", [y, constant(b)])
    return builder.cast(y, dtype, x.dtype)


RECORDS = [
    Record("MatMul", operators.MatMul, (), _matmul_shape, "MatMul"),
    _product("Linear", products.Linear, (), _dense_shape, onnx_products.dense),
    _PLAIN := _product(
        "Convolution2D", Convolution2D, GEOMETRY, _convolution_shape, onnx_products.convolution
    ),
    _TRANSPOSED := _product(
        "TransposedConvolution2D",
        TransposedConvolution2D,
        _SPREADING,
        _transposed_shape,
        onnx_products.transposed,
    ),
    _rearranged(convolution.Convolution1D, _PLAIN, GEOMETRY),
    _rearranged(convolution.DepthwiseConvolution2D, _PLAIN, GEOMETRY),
    _rearranged(convolution.Deconvolution2D, _TRANSPOSED, _SPREADING),
    _MATRIX := _product(
        "MatrixProduct", products.MatrixProduct, ("transb",), _dense_shape, onnx_products.dense
    ),
    Record(None, products.ScaledProduct, lower=_MATRIX.lower, work=_work),
    Record(None, ScaledLinear, lower=_scaled_linear_lower, work=_work),
]
