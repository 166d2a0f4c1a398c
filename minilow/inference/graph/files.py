"""The file of a frozen model: an .npz archive of a version, the graph as JSON, and the nodes' arrays."""

import contextlib
import itertools
import json
import os
import zipfile
from collections.abc import Iterator
from typing import IO, Any

import numpy as np

from minilow.core.specs import DTYPES, Spec
from minilow.datasets.tokenizer import Tokenizer
from minilow.inference.graph.expressions import AXIS, Expression
from minilow.inference.graph.nodes import Condition, Graph, Node
from minilow.utils.arguments import require
from minilow.utils.files import is_path, read_npz, write_npz

VERSION = 4
MAX_BYTES = 2**31  # of all the arrays
MAX_GRAPH_BYTES = 2**24
MAX_NODES = 50_000
MAX_EXPANSION = 100  # of a file that was compressed afterwards
_NODE_FIELDS = {
    "op": str,
    "layer": str,
    "inputs": list,
    "outputs": list,
    "settings": dict,
    "arrays": list,
    "lengths": list,
}
_INPUT_FIELDS = {"shape": list, "dtype": str, "dynamic": list}
_GRAPH_FIELDS = {
    "inputs": list,
    "steps": list,
    "outputs": (int, list),
    "pixels": (list, type(None)),
    "classes": (list, type(None)),
    "conditions": list,
}
# The version that added a field.
_SINCE = {"lengths": 2, "dynamic": 2, "pixels": 3, "classes": 3, "conditions": 4}
_FOREIGN = (
    "it is another kind of file. Export a model of PyTorch, Keras or another framework to ONNX there, "
    "and open the .onnx file with the minilow command or inference.import_onnx"
)


def write(file: Any, graph: Graph) -> None:
    """Write a graph to a file object, or atomically to a path."""
    dynamic = graph.dynamic or [[]] * len(graph.inputs)
    inputs = [{"shape": x.shape, "dtype": x.dtype, "dynamic": axes} for x, axes in zip(graph.inputs, dynamic)]
    nodes = [vars(node) | {"arrays": list(node.arrays)} for node in graph.nodes]
    content = {
        "inputs": inputs,
        "steps": nodes,
        "outputs": graph.outputs,
        "pixels": graph.pixels,
        "classes": graph.classes,
        "conditions": [condition._asdict() for condition in graph.conditions],
    }
    text = json.dumps(content).encode()
    arrays = {
        f"{i}.{name}": array for i, node in enumerate(graph.nodes) for name, array in node.arrays.items()
    }
    if graph.tokenizer:
        about = graph.tokenizer.fields()
        arrays["tokenizer"] = np.frombuffer(about.pop("definition").encode(), np.uint8)
        arrays["tokenizer_settings"] = np.frombuffer(json.dumps(about).encode(), np.uint8)
    size = len(text) + sum(array.nbytes + 256 for array in arrays.values()) + 512
    _check_sizes(size, len(text) + 256, len(nodes))
    header = {"minilow_frozen": np.array(VERSION, np.int32), "graph": np.frombuffer(text, np.uint8)}
    write_npz(file, header | arrays, compression=False)


def _check_sizes(size: int, graph_size: int, nodes: int) -> None:
    require(size <= MAX_BYTES, f"the arrays take {size} bytes, and the limit is {MAX_BYTES}")
    require(
        graph_size <= MAX_GRAPH_BYTES,
        f"the graph takes {graph_size} bytes, and the limit is {MAX_GRAPH_BYTES}",
    )
    require(nodes <= MAX_NODES, f"there are {nodes} nodes, and the limit is {MAX_NODES}")


def _check_directory(stream: IO[bytes]) -> None:
    """Check the sizes that the archive states, before anything is read."""
    actual = stream.seek(0, os.SEEK_END)
    try:
        with zipfile.ZipFile(stream) as archive:
            members = archive.infolist()
    except Exception as error:  # zipfile lets many kinds through
        stream.seek(0)
        require(b"PK".startswith(stream.read(2)), _FOREIGN)  # how every zip archive begins
        raise ValueError(f"it is truncated, damaged or not an .npz file ({error})") from None
    sizes = {member.filename: member.file_size for member in members}
    if not {"minilow_frozen.npy", "graph.npy"} <= set(sizes):
        require(any(name.endswith(".npy") for name in sizes), _FOREIGN)
        raise ValueError(
            "it has arrays but no graph. Load weights or a snapshot with serializers.load_npz, "
            "and save the result of inference.freeze"
        )
    require(len(sizes) == len(members), "it names an array twice")
    _check_sizes(sum(sizes.values()), sizes["graph.npy"], 0)
    require(
        sum(sizes.values()) <= MAX_EXPANSION * actual,
        f"it states {sum(sizes.values())} bytes of arrays, past the limit for a file of {actual} bytes",
    )
    methods = {member.compress_type for member in members}
    require(methods <= {zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED}, "it uses an unknown kind of compression")


def read(file: Any) -> Graph:
    """Return the graph of a file. Its structure is checked here, and its meaning by `check`."""
    with open(file, "rb") if is_path(file, "read") else contextlib.nullcontext(file) as stream:
        _check_directory(stream)
        arrays = read_npz(stream)
    version, text = arrays.pop("minilow_frozen"), arrays.pop("graph")
    require(version.shape == () and version.dtype.kind in "iu" and version > 0, "its version is damaged")
    require(version <= VERSION, f"it has format version {version}, newer than {VERSION}: upgrade minilow")
    try:
        content = json.loads(text.tobytes())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"its graph is not JSON ({error})") from None
    _check_fields("the graph", content, _GRAPH_FIELDS, int(version))
    _check_sizes(0, 0, len(content["steps"]))
    require(content["inputs"], "it has no input")
    for x in content["inputs"]:
        _check_fields("an input", x, _INPUT_FIELDS, int(version))
        fit = all(type(axis) is int and 0 < axis <= len(x["shape"]) for axis in x.get("dynamic", ()))
        require(fit, "an input's dynamic axes must be among those after its batch axis")
    nodes = [_node(number, entry, int(version), arrays) for number, entry in enumerate(content["steps"])]
    if version < 3:
        for node in nodes:
            _keep_result(node)
    for condition in content.get("conditions", ()):
        _check_fields("a condition", condition, {"test": list, "place": str}, int(version))
    conditions = [Condition(**condition) for condition in content.get("conditions", ())]
    if version < 4:
        for node in nodes:
            node.lengths = [_as_expression(length) for length in node.lengths]
            conditions += _slices_within(node)
    tokenizer = _tokenizer(arrays) if "tokenizer" in arrays else None
    require(not arrays, f"no node uses its array {next(iter(arrays), '')!r}")
    dynamic = [x.get("dynamic", []) for x in content["inputs"]]
    return Graph(
        inputs=[Spec(tuple(x["shape"]), x["dtype"]) for x in content["inputs"]],
        nodes=nodes,
        outputs=content["outputs"],
        dynamic=dynamic if any(dynamic) else [],
        pixels=content.get("pixels"),
        classes=content.get("classes"),
        conditions=conditions,
        tokenizer=tokenizer,
    )


def _tokenizer(arrays: dict[str, np.ndarray]) -> Tokenizer:
    try:
        settings = json.loads(arrays.pop("tokenizer_settings").tobytes())
        return Tokenizer(arrays.pop("tokenizer").tobytes().decode(), **settings)
    except (KeyError, TypeError, ValueError) as error:
        raise ValueError(f"its tokenizer is damaged ({error})") from None


def _keep_result(node: Node) -> None:
    """Give a node from before version 3 the settings under which it computes what it did."""
    if node.op in ("MaxPooling2D", "AveragePooling2D"):
        node.settings["empty_windows"] = True
    elif node.op == "ResizeImages" and node.settings.get("mode") == "nearest":
        node.settings["mode"] = "nearest_in_floats"


def _as_expression(length: Any) -> dict[str, Any]:
    """Rewrite a length from before version 4: the sum `of` some lengths, `times`, `over` and `plus`."""
    _check_fields("a length", length, {"at": list, "of": list, "times": int, "over": int, "plus": int}, 2)
    total: Expression = 0
    for place in length["of"]:
        require(isinstance(place, list) and len(place) == 2, "a length must be of (value, axis) pairs")
        total = ["+", total, [AXIS, *place]]
    scaled = ["//", ["*", total, length["times"]], length["over"]]
    return {"at": length["at"], "value": ["+", scaled, length["plus"]]}


def _slices_within(node: Node) -> Iterator[Condition]:
    """Before version 4, a model's own check of a length was not kept, but no slice could be cut short."""
    index = node.settings.get("index")
    if node.op == "GetItem" and node.inputs and isinstance(index, list) and "..." not in index:
        axes = [i for i, part in enumerate(index) if part is not None]
        for (axis, i), length in itertools.product(enumerate(axes), node.lengths):
            if length["at"] == ["index", i, 1]:
                yield Condition(["<=", length["value"], [AXIS, node.inputs[0], axis]], "a slice")


def _check_fields(what: str, entry: Any, fields: dict[str, Any], version: int) -> None:
    fields = {name: kind for name, kind in fields.items() if _SINCE.get(name, 1) <= version}
    require(isinstance(entry, dict) and set(entry) == set(fields), f"{what} must have {', '.join(fields)}")
    for name, kind in fields.items():
        require(isinstance(entry[name], kind), f"{what} has the wrong type of {name}")


def _node(number: int, entry: Any, version: int, arrays: dict[str, np.ndarray]) -> Node:
    _check_fields(f"node {number}", entry, _NODE_FIELDS, version)
    own = {}
    for name in entry["arrays"]:
        array = arrays.pop(f"{number}.{name}", None)
        if array is None or not isinstance(name, str):
            raise ValueError(f"the array {number}.{name} is missing")
        require(array.dtype.name in DTYPES, f"the array {number}.{name} must hold numbers, got {array.dtype}")
        # A byte other than 0 and 1 would be neither true nor false.
        own[name] = np.asarray(array.view(np.uint8) != 0 if array.dtype == bool else array, order="C")
    return Node(**entry | {"arrays": own})
