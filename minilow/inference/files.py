"""The file of a frozen model: an .npz archive of a version, the graph as JSON, and the steps' arrays."""

import contextlib
import json
import os
import zipfile
from typing import IO, Any

import numpy as np

from minilow.inference.graph import DTYPES, FrozenStep, Graph, Spec, require
from minilow.utils.files import is_path, read_npz, write_npz

VERSION = 2  # a model with no dynamic axis is written as version 1
MAX_BYTES = 2**31  # of all the arrays
MAX_GRAPH_BYTES = 2**24
MAX_STEPS = 50_000
MAX_EXPANSION = 100  # of a file that was compressed afterwards
_FIELDS = {"op": str, "layer": str, "inputs": list, "outputs": list, "settings": dict, "arrays": list}


def write(file: Any, graph: Graph) -> None:
    version = 2 if graph.dynamic else 1
    fields = (*_FIELDS, "lengths") if graph.dynamic else _FIELDS
    steps = [{name: x for name, x in vars(step).items() if name in fields} for step in graph.steps]
    steps = [step | {"arrays": list(step["arrays"])} for step in steps]
    inputs = [{"shape": x.shape, "dtype": x.dtype} for x in graph.inputs]
    for x, axes in zip(inputs, graph.dynamic):
        x["dynamic"] = axes
    text = json.dumps({"inputs": inputs, "steps": steps, "outputs": graph.outputs}).encode()
    arrays = {
        f"{i}.{name}": array for i, step in enumerate(graph.steps) for name, array in step.arrays.items()
    }
    size = len(text) + sum(array.nbytes + 256 for array in arrays.values()) + 512
    _check_sizes(size, len(text) + 256, len(steps))
    header = {"minilow_frozen": np.array(version, np.int32), "graph": np.frombuffer(text, np.uint8)}
    write_npz(file, header | arrays, compression=False)


def _check_sizes(size: int, graph_size: int, steps: int) -> None:
    require(size <= MAX_BYTES, f"the arrays take {size} bytes, and the limit is {MAX_BYTES}")
    require(
        graph_size <= MAX_GRAPH_BYTES,
        f"the graph takes {graph_size} bytes, and the limit is {MAX_GRAPH_BYTES}",
    )
    require(steps <= MAX_STEPS, f"there are {steps} steps, and the limit is {MAX_STEPS}")


def _check_directory(stream: IO[bytes]) -> None:
    """Check the sizes that the archive states, before anything is read."""
    actual = stream.seek(0, os.SEEK_END)
    try:
        with zipfile.ZipFile(stream) as archive:
            members = archive.infolist()
    except Exception as error:  # zipfile lets many kinds through
        raise ValueError(f"it is truncated, damaged or not an .npz file ({error})") from None
    sizes = {member.filename: member.file_size for member in members}
    require(
        {"minilow_frozen.npy", "graph.npy"} <= set(sizes),
        "it has no graph; weights and snapshots are read by serializers.load_npz",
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
    _check_fields("the graph", content, {"inputs": list, "steps": list, "outputs": (int, list)})
    _check_sizes(0, 0, len(content["steps"]))
    require(content["inputs"], "it has no input")
    for x in content["inputs"]:
        _check_fields(
            "an input", x, {"shape": list, "dtype": str} | ({"dynamic": list} if version > 1 else {})
        )
        fit = all(type(axis) is int and 0 < axis <= len(x["shape"]) for axis in x.get("dynamic", ()))
        require(fit, "an input's dynamic axes must be among those after its batch axis")
    fields = _FIELDS | ({"lengths": list} if version > 1 else {})
    steps = [_step(number, entry, fields, arrays) for number, entry in enumerate(content["steps"])]
    require(not arrays, f"no step uses its array {next(iter(arrays), '')!r}")
    inputs = [Spec(tuple(x["shape"]), x["dtype"]) for x in content["inputs"]]
    return Graph(inputs, steps, content["outputs"], [x["dynamic"] for x in content["inputs"] if version > 1])


def _check_fields(what: str, entry: Any, fields: dict[str, Any]) -> None:
    require(isinstance(entry, dict) and set(entry) == set(fields), f"{what} must have {', '.join(fields)}")
    for name, kind in fields.items():
        require(isinstance(entry[name], kind), f"{what} has the wrong type of {name}")


def _step(number: int, entry: Any, fields: dict[str, Any], arrays: dict[str, np.ndarray]) -> FrozenStep:
    _check_fields(f"step {number}", entry, fields)
    own = {}
    for name in entry["arrays"]:
        array = arrays.pop(f"{number}.{name}", None)
        if array is None or not isinstance(name, str):
            raise ValueError(f"the array {number}.{name} is missing")
        require(array.dtype.name in DTYPES, f"the array {number}.{name} must hold numbers, got {array.dtype}")
        # A byte other than 0 and 1 would be neither true nor false.
        own[name] = np.asarray(array.view(np.uint8) != 0 if array.dtype == bool else array, order="C")
    return FrozenStep(**entry | {"arrays": own})
