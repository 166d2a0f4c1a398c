"""How a traced product or recurrent layer becomes nodes, with its weights at their own width."""

from typing import Any

import numpy as np

from minilow.functions import convolution
from minilow.functions.convolution import Convolution2D, TransposedConvolution2D
from minilow.functions.quantized_product import QuantizedProduct
from minilow.functions.recurrence import PaddedRecurrence
from minilow.functions.scaled_linear import divisor, mean
from minilow.inference.graph.operations.bits import store_bits
from minilow.inference.tracing.builder import Builder, Settings
from minilow.inference.tracing.tracer import Call
from minilow.inference.tracing.weights import integer_weight, stored_weight, weight_operand
from minilow.kernels.matmul.integers import KERNEL as INTEGER_KERNEL
from minilow.kernels.operand import Operand
from minilow.kernels.reference.bits import to_bits
from minilow.kernels.reference.cells import CELLS
from minilow.quantizers import slots, stored
from minilow.quantizers.base import Quantizer, active
from minilow.quantizers.precision import FORWARD_SLOTS
from minilow.utils.arguments import require


def product(op: str, builder: Builder, call: Call, inputs: list[int]) -> int:
    traced, x = call.function, call.inputs[0].array
    settings = {setting: getattr(traced, setting) for setting in traced.geometry}
    return _lower(builder, op, settings, traced, inputs[: 3 if traced.has_bias else 2], x)


def rearranged(op: str, builder: Builder, call: Call, inputs: list[int]) -> int:
    """Add a convolution that is `op`, once its operands are filters and images."""
    traced = call.function
    x, W = call.inputs[0].array, call.inputs[1].array
    images, _ = traced.arranged(x, W)
    twin, _ = traced.arranged(call.twin.inputs[0].array, W)
    source = inputs[0]
    if x.ndim == 3:
        source = builder.to_shape("Reshape", source, images.shape, twin.shape)
    filters = _filters(builder, inputs[1], traced.layout(W.shape))
    operands = [source, filters, *inputs[2 : 2 + traced.has_bias]]
    settings = {setting: getattr(traced, setting) for setting in traced.geometry}
    y = _lower(builder, op, settings, traced, operands, images)
    shapes = (each.outputs[0].array.shape for each in (call, call.twin))
    return builder.to_shape("Reshape", y, *shapes) if x.ndim == 3 else y


def _filters(builder: Builder, W: int, layout: convolution.Layout) -> int:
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


def _lower(
    builder: Builder, op: str, settings: Settings, function: Any, inputs: list[int], x: np.ndarray
) -> int:
    """Add a product; `x` stands for its input's shape and dtype."""
    input_quantizer, weight_quantizer = function.quantizers
    product, axis = function.product, function.axes[1]
    result = dtype = x.dtype
    if product.packed and x.itemsize == 8:  # as under `grad_sums`
        dtype = np.dtype("f4")
        inputs = [builder.cast(inputs[0], result, dtype), *inputs[1:]]
        x = np.broadcast_to(np.float32(0), x.shape)
    W = builder.constants.get(inputs[1])
    w = None
    if W is not None and weight_quantizer is not None:
        w = weight_operand(product, weight_quantizer, W, axis)
    if w and w.kind == "bits" and _fits_bit_operations(builder, function, inputs, x, w):
        geometry = settings if isinstance(function, Convolution2D) else {}
        y = _packed(builder, function, inputs, x, w, geometry)
        dtype = np.dtype("f4")
    else:
        if w:
            takes_tokens = op == "Linear" and getattr(input_quantizer, "channels_at", None) == -1
            value = integer_weight(builder, inputs[1], weight_quantizer, w, axis, in_strips=takes_tokens)
            value = stored_weight(builder, inputs[1], weight_quantizer, axis) if value is None else value
            inputs = [inputs[0], value, *inputs[2:]]
            weight_quantizer = None
        described = {"input": builder.describe(input_quantizer), "weight": builder.describe(weight_quantizer)}
        described["accumulate"] = stored.describe_accumulate(function.precision)
        assert builder.current is not None
        twin = {name: getattr(builder.current.twin.function, name) for name in settings}
        y = builder.add_following(op, inputs, settings | described, twin | described)
    if getattr(function, "alpha", 1) != 1:
        y = builder.add("Multiply", [y, builder.constant(np.array(function.alpha, dtype))])
    return builder.cast(y, dtype, result)


def _fits_bit_operations(
    builder: Builder, function: Any, inputs: list[int], x: np.ndarray, w: Operand
) -> bool:
    """Return whether constant bits are multiplied by floats, or by bits that a threshold can make."""
    quantizer = function.quantizers[0]
    one_bank = w.ndim == 2 or isinstance(function, Convolution2D)
    if not (one_bank and all(b in builder.constants for b in inputs[2:])):
        return False
    if isinstance(function, TransposedConvolution2D):  # its own operation takes bits
        return False
    if stored.format_of(quantizer).threshold is not None:
        return not function.product.kernel.startswith(INTEGER_KERNEL)
    return slots.encoded(quantizer, np.empty((0, *x.shape[1:]), x.dtype), function.axes[0]).kind == "floats"


def _packed(
    builder: Builder, function: Any, inputs: list[int], x: np.ndarray, w: Any, geometry: Settings
) -> int:
    """Add a product with the weight bits `w`, and a Pack if the input's quantiser is one comparison."""
    source, quantizer = inputs[0], function.quantizers[0]
    axis = function.axes[0] % x.ndim
    arrays = {"bias": builder.constants[inputs[2]].astype(np.float32)} if inputs[2:] else {}
    if w.scale is not None:
        arrays["scale"] = np.broadcast_to(w.scale.ravel(), w.shape[:1]).copy()
    elif quantizer is None:
        quantizer = builder.repeater(source)  # sums of signs are the same integers on every kernel
    format = stored.format_of(quantizer, x.dtype)
    if format.threshold is not None:
        if format.steps:
            arrays["input_scale"] = np.array(format.step, np.float32)
        threshold = np.broadcast_to(format.least_high(), x.shape[axis]).copy()
        if (key := (source, axis, format.low, threshold.tobytes())) not in builder.shared:
            test = {"threshold": threshold, "flip": np.zeros(len(threshold), bool)}
            builder.shared[key] = builder.add(
                "Pack", [source], {"axis": axis, "signed": format.low < 0}, test
            )
        source = builder.shared[key]
    elif quantizer is not None:
        source = builder.add("Quantize", [source], {"quantizer": builder.describe(quantizer), "axis": axis})
    settings = geometry | {"signed": bool(w.signed), "output": "float32"}
    y = builder.add("BitConvolution" if geometry else "BitLinear", [source], settings, arrays)
    store_bits(builder.nodes[-1], to_bits(w.words)[..., : w.length])
    return y


def embedding(builder: Builder, call: Call, inputs: list[int]) -> int:
    """Add an EmbedID of a quantised table, which a dense layer with the same quantiser shares."""
    function, (x, W) = call.function, inputs[:2]
    require(W in builder.constants, "its table must be a constant")
    table, quantizer = builder.constants[W], function.quantizer
    value = None
    if table.dtype == np.float32:
        value = integer_weight(builder, W, quantizer, function.table(table, False).value, -1, in_strips=True)
    value = stored_weight(builder, W, quantizer, -1) if value is None else value
    return builder.add("EmbedID", [x, value], {"ignore_label": function.ignore_label})


def scaled_linear(builder: Builder, call: Call, inputs: list[int]) -> int:
    """Spell the layer out, rounding for rounding, around a plain binary product."""
    function, x, constant = call.function, call.inputs[0].array, builder.constant
    require(all(value in builder.constants for value in inputs[1:]), "its parameters must be constants")
    dtype = np.dtype(function.product.dtype)
    W, sa, sw, za, zw, _, *bias = (builder.constants[value].astype(dtype) for value in inputs[1:])
    q = builder.cast(inputs[0], x.dtype, dtype)
    if function.elastic:
        builder.mixes_samples("the input is centred on the whole batch; use BiRealLinear")
        q = builder.add("Divide", [builder.add("Center", [q]), constant(divisor(sa))])
        w = W - mean(W)
    else:
        q = builder.add("Subtract", [q, constant(za)])
        w = W - zw
    inside, outside = (bias, []) if function.bias_inside else ([], bias)
    operands = [q, *map(constant, (w, *inside))]
    y = _lower(builder, "Linear", {}, function, operands, np.broadcast_to(dtype.type(0), x.shape))
    y = builder.add("Multiply", [y, constant(sw * sa)])
    for b in outside:
        y = builder.add("Add", [y, constant(b)])
    return builder.cast(y, dtype, x.dtype)


def _stored_weight(
    builder: Builder, product: QuantizedProduct, W: int, quantizer: Quantizer
) -> tuple[int, Quantizer | None]:
    """Return the value of a constant weight, and the quantiser that is left to apply."""
    repeater = stored.repeater(quantizer)  # taking the signs again keeps the layer on the bit kernels
    if repeater is None or product.kernel.startswith(INTEGER_KERNEL):
        w = weight_operand(product, quantizer, builder.constants[W], -1)
        if (value := integer_weight(builder, W, quantizer, w, -1)) is not None:
            return value, None
    return stored_weight(builder, W, quantizer, -1), repeater


def recurrence(builder: Builder, call: Call, inputs: list[int]) -> int:
    function, dtype = call.function, call.inputs[0].array.dtype
    is_narrowed = function.products[0].packed and dtype.itemsize == 8  # as under `grad_sums`
    sums = np.dtype("f4") if is_narrowed else dtype
    operands = [builder.cast(x, dtype, sums) for x in inputs[: function.sides[0].weight]]
    precisions = []
    for product, (precision, weight, bias) in zip(function.products, function.sides):
        W = inputs[weight]
        quantizers = {slot: active(getattr(precision, slot)) for slot in FORWARD_SLOTS}
        if quantizers["weight"] is not None and W in builder.constants:
            W, quantizers["weight"] = _stored_weight(builder, product, W, quantizers["weight"])
        operands += [W] if bias is None else [W, inputs[bias]]
        described = {slot: builder.describe(quantizer) for slot, quantizer in quantizers.items()}
        precisions.append(described | {"accumulate": stored.describe_accumulate(precision)})
    settings = {"cell": CELLS[function.cell], "reverse": function.reverse, "biased": bias is not None}
    settings["padded"] = isinstance(function, PaddedRecurrence)
    if settings["padded"]:
        operands.append(inputs[-1])
    count = len(call.outputs)
    first = builder.add("Recurrence", operands, settings | {"precisions": precisions}, outputs=count)
    return min(builder.cast(y, sums, dtype) for y in range(first, first + count))
