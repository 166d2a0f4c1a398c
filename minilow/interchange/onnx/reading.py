"""An ONNX file as plain nodes and arrays."""

from __future__ import annotations

import os
from types import ModuleType
from typing import Any

import numpy as np

from minilow.core.specs import DTYPES
from minilow.interchange.network import Network, NetworkNode
from minilow.utils.arguments import import_extra, require

# QONNX's operators have had three homes, and ONNX Runtime has its own QuantizeLinear for 4 and 16 bits.
_DOMAINS = (
    "",
    "ai.onnx",
    "qonnx.custom_op.general",
    "onnx.brevitas",
    "finn.custom_op.general",
    "com.microsoft",
)


def _parse(onnx: ModuleType, path: str) -> Any:
    require(
        os.path.getsize(path) < 2**31, "it passes ONNX's limit of 2 GiB: save its weights as external data"
    )
    with open(path, "rb") as file:
        content = file.read()
    try:
        return onnx.load_model_from_string(content)
    except Exception as error:  # protobuf's errors have no common class that onnx names
        raise ValueError(f"it is truncated, damaged or no ONNX file ({error})") from None


def data_files(path: str) -> list[str]:
    """Return the paths of the files that hold a model's external data."""
    graph = _parse(import_extra("onnx", "onnx", "reading ONNX"), path).graph
    tensors = [*graph.initializer, *(attribute.t for node in graph.node for attribute in node.attribute)]
    places = {place for tensor in tensors for place in _locations(tensor)}
    return [os.path.join(os.path.dirname(path), place) for place in sorted(places)]


def _locations(tensor: Any) -> list[str]:
    return [entry.value for entry in tensor.external_data if entry.key == "location"]


def read(path: str) -> Network:
    onnx = import_extra("onnx", "onnx", "reading ONNX")
    model = _parse(onnx, path)
    graph, folder = model.graph, os.path.dirname(os.path.abspath(path))
    require(graph.node and graph.output, "it holds no ONNX graph with nodes and outputs")
    opset = max((each.version for each in model.opset_import if each.domain in _DOMAINS[:2]), default=1)
    constants = {tensor.name: _array(onnx, tensor, folder) for tensor in graph.initializer}
    inputs = {x.name: _signature(onnx, x) for x in graph.input if x.name not in constants}
    nodes = []
    for number, each in enumerate(graph.node):
        node = _node(onnx, each, number, folder)
        nodes += _squeeze_if_one(onnx, node, folder) or [node]
    properties = {entry.key: entry.value for entry in model.metadata_props}
    return Network(opset, inputs, constants, nodes, [y.name for y in graph.output], properties)


def _array(onnx: ModuleType, tensor: Any, folder: str) -> np.ndarray:
    for place in _locations(tensor):
        target, home = os.path.realpath(os.path.join(folder, place)), os.path.realpath(folder)
        require(
            os.path.commonpath([target, home]) == home and os.path.isfile(target),
            f"the data of {tensor.name!r} must be a file in the model's own folder, got {place!r}. "
            "If that is a link, as in Hugging Face's cache, copy the model and its data to one folder",
        )
    try:
        array = onnx.numpy_helper.to_array(tensor, folder)
    except Exception as error:  # onnx raises many kinds
        raise ValueError(f"the tensor {tensor.name!r} is damaged ({error})") from None
    # Earlier versions give int4 as int8, and the narrow floats as their bits.
    is_known = tensor.data_type < onnx.TensorProto.BFLOAT16 or array.dtype.type.__module__ != "numpy"
    require(is_known, f"the type of the tensor {tensor.name!r} needs onnx 1.19 or later")
    return array


def _signature(onnx: ModuleType, x: Any) -> tuple[list[int | None], np.dtype]:
    kind, names = x.type.tensor_type, {onnx.helper.np_dtype_to_tensor_dtype(np.dtype(t)): t for t in DTYPES}
    require(
        kind.elem_type in names and kind.shape.dim,
        f"the input {x.name!r} must be a tensor of real numbers with a shape, whose first axis is the batch",
    )
    return [n.dim_value if n.dim_value > 0 else None for n in kind.shape.dim], np.dtype(names[kind.elem_type])


def _node(onnx: ModuleType, node: Any, number: int, folder: str) -> NetworkNode:
    attributes = {}
    for attribute in node.attribute:
        value = onnx.helper.get_attribute_value(attribute)
        if isinstance(value, onnx.TensorProto):
            value = _array(onnx, value, folder)
        attributes[attribute.name] = value.decode(errors="replace") if isinstance(value, bytes) else value

    op = node.op_type if node.domain in _DOMAINS else f"{node.domain}.{node.op_type}"
    return NetworkNode(op, node.name or f"{op}_{number}", list(node.input), list(node.output), attributes)


def _squeeze_if_one(onnx: ModuleType, node: NetworkNode, folder: str) -> list[NetworkNode] | None:
    """PyTorch writes `x.squeeze(axis)` as an If where it does not know the length. Return it without one."""
    branches: list[Any] = [node.attributes.get(name) for name in ("then_branch", "else_branch")]
    if (
        node.op != "If"
        or not node.outputs
        or not all(isinstance(branch, onnx.GraphProto) for branch in branches)
    ):
        return None
    then, otherwise = ([_node(onnx, each, 0, folder) for each in branch.node] for branch in branches)
    ops = [each.op for each in then + otherwise]
    if ops not in (["Constant", "Squeeze", "Identity"], ["Squeeze", "Identity"]) or len(otherwise) != 1:
        return None
    squeeze, x = then[-1], otherwise[0].reads
    axes: Any = then[0].attributes.get("value" if then[1:] else "axes")
    returns_last = all(
        [y.name for y in branch.output] == nodes[-1].outputs
        for branch, nodes in zip(branches, (then, otherwise))
    )
    if (
        not returns_last
        or np.shape(axes) != (1,)
        or squeeze.reads != x + (then[0].outputs if then[1:] else [])
    ):
        return None
    axis, start, count, chosen = (f"{node.outputs[0]}\0if{i}" for i in range(4))
    steps: list[tuple[str, list[str], list[str], dict[str, Any]]] = [
        ("Constant", [], [axis], {"value_ints": axes}),
        ("Constant", [], [start], {"value_ints": [0]}),
        ("Cast", node.reads, [count], {"to": onnx.TensorProto.INT64}),
        ("Slice", [axis, start, count], [chosen], {}),  # the one axis if the condition holds, and else none
        ("Squeeze", [*x, chosen], node.outputs, {}),
    ]
    return [NetworkNode(op, node.name, reads, outputs, settings) for op, reads, outputs, settings in steps]
