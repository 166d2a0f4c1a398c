"""The traced calls that do not become one node with their Function's attributes."""

import functools
import numbers
from collections.abc import Callable
from typing import Any

import numpy as np

from minilow.core import operators
from minilow.core.indexing import GetItem
from minilow.functions import activations, convolution, recurrence, shapes
from minilow.functions.embedding import QuantizedEmbedID
from minilow.functions.products import Linear, MatrixProduct, ScaledProduct
from minilow.functions.scaled_linear import ScaledLinear
from minilow.inference.graph.nodes import Condition
from minilow.inference.tracing import products
from minilow.inference.tracing.builder import Builder
from minilow.inference.tracing.constants import as_range, part_of_whole
from minilow.inference.tracing.tracer import Call, same
from minilow.quantizers.base import Quantize
from minilow.utils.arguments import require


def _clipped_relu(builder: Builder, call: Call, inputs: list[int]) -> int:
    return builder.add_call("Clip", call, inputs)


def _hard_sigmoid(builder: Builder, call: Call, inputs: list[int]) -> int:
    slope, offset = (builder.constant(np.array(n, call.inputs[0].array.dtype)) for n in (0.2, 0.5))
    line = builder.add("Add", [builder.add("Multiply", [inputs[0], slope]), offset])
    return builder.add("Clip", [line], {"x_min": 0.0, "x_max": 1.0})


def _quantize(builder: Builder, call: Call, inputs: list[int]) -> int:
    settings = {"quantizer": builder.describe(call.function.quantizer), "axis": None}
    return builder.add("Quantize", inputs[:1], settings)


def _stored_index(parts: tuple[Any, ...]) -> tuple[list[Any], dict[str, np.ndarray]]:
    """Return an index as a file holds it, and the arrays that it names."""
    index: list[Any] = []
    arrays = {}
    for i, part in enumerate(parts):
        if isinstance(part, (list, tuple, np.ndarray)):
            arrays[f"index{i}"] = np.array(part)
            index.append(f"index{i}")
        elif isinstance(part, slice):
            index.append([part.start, part.stop, part.step])
        else:
            index.append("..." if part is ... else part)
    return index, arrays


def _get_item(builder: Builder, call: Call, inputs: list[int]) -> int:
    index, arrays = _stored_index(call.function.index)
    twin, twin_arrays = _stored_index(call.twin.function.index)
    if builder.lengths and len(arrays) == 1 and arrays.keys() == twin_arrays.keys():
        (name,) = arrays
        spans = [_as_slice(each[name]) for each in (arrays, twin_arrays)]
        alone = not any(isinstance(part, numbers.Integral) for part in index)  # which would pick with it
        if alone and all(spans) and spans[0] != spans[1]:  # as in table[np.arange(n)]
            at, arrays = index.index(name), {}
            index[at], twin[at] = spans
            _limit_to_whole(builder, call, at)
    require(
        (index == twin or builder.lengths)
        and all(same(arrays[name], twin_arrays.get(name)) for name in arrays),
        "its index changes with the data or the batch size",
    )
    symbols = {"index": _stored_index(call.arguments["index"])[0]}
    return builder.add_following("GetItem", inputs, {"index": index}, {"index": twin}, symbols, arrays=arrays)


def _as_slice(picks: np.ndarray) -> list[int | None] | None:
    span = as_range(picks) if picks.ndim == 1 else None
    return [span.start, span.stop, None] if span and span.start >= 0 else None


def _limit_to_whole(builder: Builder, call: Call, at: int) -> None:
    """An index that is sliced from a longer one, as np.arange(512)[:n] is, stops growing at its end."""
    picks, twin = (each.function.index[at] for each in (call, call.twin))
    part = part_of_whole(picks) if isinstance(picks, np.ndarray) else None
    stop = builder.lengths.find(call, (int(picks[-1]) + 1, int(twin[-1]) + 1))
    if part and stop is not None and same(part[0], twin.base):
        builder.conditions.append(Condition(("<=", stop, int(part[0].max()) + 1), str(call)))


def _repeat(builder: Builder, call: Call, inputs: list[int]) -> int:
    function, twin = call.function, call.twin.function
    if builder.lengths:
        is_fixed = same(function.sources(), twin.sources())
    else:
        is_fixed = function.repeats == twin.repeats
    require(is_fixed, "its counts change with the data or the batch size")
    index = [[None, None, None]] * function.axis + ["sources"]
    return builder.add("GetItem", inputs, {"index": index}, {"sources": function.sources()})


def _to_shape(op: str, builder: Builder, call: Call, inputs: list[int]) -> int:
    shape, other = call.outputs[0].array.shape, call.twin.outputs[0].array.shape
    rest = call.function.shape.index(-1) if builder.lengths and -1 in call.function.shape else None
    if rest is not None and shape[rest] == other[rest] and call.inputs[0] not in builder.lengths.doubtful:
        rest = None  # it is fixed, which leaves -1 to another axis
    return builder.to_shape(op, inputs[0], shape, other, rest, call.arguments.get("shape"))


# From (builder, traced call, input values) to the first output value, having added the nodes.
RULES: dict[type, Callable[[Builder, Call, list[int]], int]] = {
    activations.ClippedReLU: _clipped_relu,
    activations.HardSigmoid: _hard_sigmoid,
    Quantize: _quantize,
    GetItem: _get_item,
    shapes.Repeat: _repeat,
    operators.Reshape: functools.partial(_to_shape, "Reshape"),
    shapes.BroadcastTo: functools.partial(_to_shape, "BroadcastTo"),
    Linear: functools.partial(products.product, "Linear"),
    MatrixProduct: functools.partial(products.product, "MatrixProduct"),
    ScaledProduct: functools.partial(products.product, "MatrixProduct"),
    convolution.Convolution2D: functools.partial(products.product, "Convolution2D"),
    convolution.TransposedConvolution2D: functools.partial(products.product, "TransposedConvolution2D"),
    convolution.Convolution1D: functools.partial(products.rearranged, "Convolution2D"),
    convolution.DepthwiseConvolution2D: functools.partial(products.rearranged, "Convolution2D"),
    convolution.Deconvolution2D: functools.partial(products.rearranged, "TransposedConvolution2D"),
    QuantizedEmbedID: products.embedding,
    ScaledLinear: products.scaled_linear,
    recurrence.Recurrence: products.recurrence,
    recurrence.PaddedRecurrence: products.recurrence,
}
