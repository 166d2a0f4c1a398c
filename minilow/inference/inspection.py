"""A frozen model's weights, and what passes through its layers, as plain integer arrays by layer path."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from minilow.functions.convolution import Convolution2D, TransposedConvolution2D
from minilow.inference.graph.checking import sized
from minilow.inference.graph.nodes import Graph, Node
from minilow.inference.graph.operations import constant_value, operation_of
from minilow.inference.runtime.node_by_node import each_node
from minilow.kernels.integers import IntMatrix
from minilow.kernels.layout import move_axis
from minilow.kernels.matmul import products
from minilow.kernels.matmul.integers import as_integers
from minilow.kernels.operand import Operand
from minilow.quantizers import slots, stored
from minilow.quantizers.accumulator import Accumulator, weights_for

Arrays = dict[str, np.ndarray]
_BIT_PRODUCTS = ("BitLinear", "BitConvolution")
_PRODUCTS = ("Linear", "Convolution2D", "TransposedConvolution2D")
# The other operations with parameters, and the names of their inputs after the first.
_VECTORS: dict[str, tuple[str, ...]] = {
    f"{kind}Normalization": ("gamma", "beta") for kind in ("FixedBatch", "Layer", "Group", "RMS")
}
_VECTORS |= {"PReLU": ("slope", "shift_in", "shift_out"), "EmbedID": ()}


def _file_under(table: Arrays, node: Node, arrays: dict[str, Any]) -> None:
    """A link that runs again gets '#2', '#3' and so on after its path."""
    found = {name: np.array(x) for name, x in arrays.items() if x is not None}
    path = prefix = node.layer.rstrip("/")
    uses = itertools.count(2)
    while any(f"{prefix}/{name}" in table for name in found):
        prefix = f"{path}#{next(uses)}"
    table |= {f"{prefix}/{name}": x for name, x in found.items()}


def tensors(graph: Graph) -> Arrays:
    constants = graph.constants
    table: Arrays = {}
    for node in graph.nodes:
        _file_under(table, node, _held_by(node, [constants.get(x) for x in node.inputs]))
    return table


def _value(maker: Node | None) -> Any:
    return None if maker is None else constant_value(maker)


def _held_by(node: Node, makers: list[Node | None]) -> dict[str, Any]:
    if node.op in _BIT_PRODUCTS:
        return node.arrays | {"weight": operation_of(node).integers()}
    if node.op == "Pack":
        return {f"input_{name}": x for name, x in node.arrays.items()}
    if node.op in _PRODUCTS:
        return _of_product(node.settings["input"], *makers[1:])
    if node.op == "EmbedID":
        return _of_product(None, makers[1])
    if node.op == "Recurrence":
        _, _, weights = operation_of(node).parts(makers)
        return {
            f"{side}_{name}": x
            for side, precision, (W, b) in zip("xh", node.settings["precisions"], weights)
            for name, x in _of_product(precision["input"], W, b).items()
        }
    if node.op == "FixedBatchNormalization" and all(makers[1:]):
        return dict(zip(("mean", "slope", "beta"), operation_of(node).terms(*map(_value, makers[1:]))))
    return dict(zip(_VECTORS.get(node.op, ()), map(_value, makers[1:])))


def _of_product(quantizer: dict[str, Any] | None, W: Node | None, b: Node | None = None) -> dict[str, Any]:
    arrays = {"bias": _value(b)}
    if W is not None and W.op == "IntegerWeight":
        arrays |= {"weight": operation_of(W).integers(), "exponents": W.arrays.get("exponents")}
        arrays["scales"] = W.arrays.get("scales")
        for name in W.arrays.keys() & {"scale", "zero"}:
            x = W.arrays[name]
            if x.size == len(x):
                arrays[name] = np.broadcast_to(x.ravel(), W.settings["shape"][0])
            else:
                arrays[name] = np.expand_dims(x, W.settings["axis"])
    else:
        arrays["weight"] = _value(W)
    format = stored.format_of(stored.rebuild(quantizer))
    if format.is_fixed:
        arrays["input_scale"] = format.scales.squeeze()
        arrays["input_zero"] = np.array(format.zeros, np.int32).squeeze() if format.zeros else None
    return arrays


def trace(graph: Graph, inputs: Sequence[np.ndarray]) -> Arrays:
    values: dict[int, Any] = dict(enumerate(inputs))
    last_readers = {x: node for node in graph.nodes for x in node.inputs}
    sources: dict[int, np.ndarray] = {}  # the integers that a float value was cast from
    specs = sized(graph, len(inputs[0]), [x.shape[1:] for x in inputs]).specs
    table: Arrays = {}
    for original, node in zip(graph.nodes, each_node(graph, values)):
        given, y = [values[x] for x in node.inputs], values[node.outputs[0]]
        if node.op == "Cast" and given[0].dtype.kind in "iu":
            sources[node.outputs[0]] = given[0]
        if node.op in _BIT_PRODUCTS:
            source = sources.get(node.inputs[0], given[0])
            _file_under(table, node, _through_bits(node, source, y, specs[node.outputs[0]].shape))
        elif node.op in _PRODUCTS:
            _file_under(table, node, _through_product(node, *given[:2]) | {"output": y})
        elif node.op in _VECTORS or node.op == "Recurrence":
            _file_under(table, node, {"output": y})
        for x in {x for x in node.inputs if last_readers[x] is original}:
            del values[x]
    return table


def _unpacked(x: np.ndarray | Operand, images: bool) -> np.ndarray:
    """Return an array as it is, and bits as int8 in the layout of the model's own value."""
    if not isinstance(x, Operand):
        return x
    codes = as_integers(x).codes.astype(np.int8)
    return move_axis(codes, -1, 1) if images else codes


def _sums(node: Node, x: np.ndarray, W: np.ndarray, padding: int) -> np.ndarray:
    """float64 holds them all exactly."""
    x, W, settings = x.astype(np.float64), W.astype(np.float64), node.settings
    if "groups" not in settings:
        return x @ W.T
    return _function(node, padding).apply(x, W).array


def _function(node: Node, padding: int) -> Convolution2D:
    kind = TransposedConvolution2D if "outsize" in node.settings else Convolution2D
    settings: dict[str, Any] = node.settings | {"pad_value": padding}
    return kind(None, *(settings[name] for name in kind.geometry))


def _through_bits(
    node: Node, x: np.ndarray | Operand, y: np.ndarray | Operand, shape: tuple[int, ...]
) -> Arrays:
    """`shape` is that of the result."""
    convolves, W = node.op == "BitConvolution", operation_of(node).integers()
    x = _unpacked(x, len(node.settings["shape"]) == 4)
    x = x if convolves else x.reshape(*shape[:-1], -1)
    sums = _sums(node, x, W, 0 if "input_scale" in node.arrays else node.settings.get("pad_value", 0))
    sums = sums if x.dtype.kind == "f" else sums.astype(np.int64)
    return {"input": x, "sums": sums, "output": _unpacked(y, convolves).reshape(shape)}


def _through_product(node: Node, x: np.ndarray, w: np.ndarray | Operand) -> dict[str, Any]:
    axis = 1 if "groups" in node.settings else -1
    a = slots.encoded(stored.rebuild(node.settings["input"]), x, axis)
    if a.kind == "floats":
        return {"input": x}
    a = as_integers(a)
    found = {
        "input": move_axis(a.codes, -1, axis),
        "input_scale": _per_row(a.scale, axis) if a.scale is not None and a.scale.size > 1 else None,
    }
    if not isinstance(w, Operand):
        return found
    w = as_integers(w)
    if a.edges is not None or w.edges is not None:
        return found
    if axis == 1 and any(s is not None and s.size > len(s) for s in (a.scale, w.scale)):
        return found  # the scales change within a sum
    left, right = (move_axis(each.with_scale(None).unpack(), -1, axis) for each in (a, w))
    sums = _sums(node, left, right, node.settings.get("pad_value", 0) if a.scale is None else 0)
    if accumulator := operation_of(node).precision.accumulator:
        sums = _accumulated(node, accumulator, a, w, sums)
    return found | {"sums": sums if (sums % 1).any() else sums.astype(np.int64)}


def _per_row(scale: np.ndarray, axis: int) -> np.ndarray:
    return move_axis(scale[..., None], -1, axis)


def _accumulated(
    node: Node, accumulator: Accumulator, a: IntMatrix, w: IntMatrix, exact: np.ndarray
) -> np.ndarray:
    if accumulator.overflow == "wrap":
        half = 2.0 ** (accumulator.bits - 1)
        return (exact + half) % (2 * half) - half
    a, w, form = a.with_scale(None), w.with_scale(None), products.Form()
    if "groups" in node.settings:
        shaped = (move_axis(np.broadcast_to(np.float32(0), each.shape), -1, 1) for each in (a, w))
        form = _function(node, 0).form_for(*shaped)
    sums = form.forward(a, weights_for(accumulator, a, w, form), "pool")[0]
    return move_axis(sums, -1, 1) if "groups" in node.settings else sums
