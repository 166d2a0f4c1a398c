"""From an ONNX file to a frozen model. Its nodes run as minilow's functions, and `freeze` traces those."""

from __future__ import annotations

import collections
import functools
import os
import re
from typing import Any

import numpy as np

from minilow.core.containers import Chain
from minilow.core.link import Link
from minilow.core.variable import Parameter, Variable, as_variable
from minilow.inference.freezing import freeze
from minilow.inference.frozen import FrozenModel
from minilow.inference.graph.nodes import leaves, needed
from minilow.inference.metadata import from_properties
from minilow.inference.tracing.tracer import same, watched
from minilow.interchange.importing import layers, lengths, levels, operators
from minilow.interchange.network import Network, NetworkNode
from minilow.interchange.onnx import reading
from minilow.utils import mistakes
from minilow.utils.arguments import require

# Of the axes that the file leaves open. The first that it runs on is taken, since a table may be short.
_EXAMPLE_LENGTHS = 64, 16, 4, 1, 256, 60
_READERS = {".onnx": reading.read, ".qonnx": reading.read}  # by suffix; any other is taken for ONNX
_CONVERTERS = levels.CONVERTERS | operators.MOVES | operators.CONVERTERS | layers.CONVERTERS


def import_onnx(path: str | os.PathLike[str]) -> FrozenModel:
    """Return the frozen model of a QONNX, quantise-dequantise or plain float ONNX file.

    A product whose operands were quantised runs on the bit or integer kernels, with exact sums; a warning
    names one that cannot. Axis 0 of each input is the batch, of any size, and any
    other axis that the file leaves open is dynamic. Layers take their paths from the nodes' names. The
    `pixels` and `classes` that `export_onnx` wrote come back.

    A ValueError lists all the unsupported operators, or names the node that cannot be used. External data
    must lie in the file's own folder. It needs the `onnx` extra.
    """
    model = import_model(path)
    try:
        return model.freeze()
    except ValueError as error:
        raise ValueError(f"cannot import {path}: {error}") from None


def import_model(path: str | os.PathLike[str]) -> ImportedModel:
    """Return the model of a file as a Link. Its `freeze()` needs no arguments."""
    path = os.fspath(path)
    read = _READERS.get(os.path.splitext(path)[1].lower(), reading.read)
    try:
        with mistakes.quiet(), np.errstate(all="ignore"):
            model = ImportedModel(read(path))
            model.example = _working_example(model)
    except ValueError as error:
        raise ValueError(f"cannot import {path}: {error}") from None
    for message in model.warnings:
        mistakes.warn(message)
    return model


def files_of(path: str) -> list[str]:
    """Return the path of a model that `import_model` can read, and those of its external data."""
    is_onnx = _READERS.get(os.path.splitext(path)[1].lower(), reading.read) is reading.read
    return [path, *reading.data_files(path)] if is_onnx else [path]


def _with_properties(frozen: FrozenModel, properties: dict[str, str]) -> FrozenModel:
    try:
        return frozen.with_metadata(**from_properties(properties))
    except (ValueError, TypeError, RecursionError) as error:
        raise ValueError(f"the minilow entries of its metadata_props do not fit it: {error}") from None


def _example(network: Network, length: int) -> tuple[np.ndarray, ...]:
    rng, arrays = np.random.default_rng(0), []
    for (_, *shape), dtype in network.inputs.values():
        x = rng.random((2, *(n or length for n in shape)), np.float32)
        if dtype.kind != "f":
            x *= 256 if dtype == np.uint8 else 2
        arrays.append(x.astype(dtype))
    return tuple(arrays)


def _working_example(model: ImportedModel) -> tuple[np.ndarray, ...]:
    errors = []
    for length in _EXAMPLE_LENGTHS if any(model.dynamic) else _EXAMPLE_LENGTHS[:1]:
        example = _example(model.network, length)
        try:
            _first_runs(model, example)
        except ValueError as error:
            errors.append(error)
        else:
            return example
    raise errors[0]


def _first_runs(model: ImportedModel, example: tuple[np.ndarray, ...]) -> None:
    """Make the layers, and check that a file for one batch size keeps the samples of a larger one apart."""

    def run(samples: list[int]) -> list[np.ndarray]:
        return [as_variable(y).array for y in leaves(model(*(Variable(x[samples]) for x in example)))]

    count = model.declared_batch
    alone = run([0] * (count or 2))
    if count is None:
        return
    try:
        for y, *twice in zip(alone, run([0] * 2 * count), run([0] * count + [1] * count)):
            require(y.ndim and twice[0].shape == (2 * len(y), *y.shape[1:]), "an output loses the batch axis")
            require(same(*(each[: len(y)] for each in twice)), "it mixes the samples")
    except ValueError as error:
        raise ValueError(
            f"its batch size of {count} is built in, so export it with a dynamic batch axis. "
            f"At twice that size: {error}"
        ) from None


def _free_of_data(network: Network) -> set[str]:
    """Return the values that come from weights and shapes alone."""
    names = {"", *network.constants}
    for node in network.nodes:
        if node.op == "Shape" or names.issuperset(node.reads):
            names.update(node.outputs)
    return names


def _check_operators(network: Network, free_of_data: set[str]) -> None:
    unknown = collections.Counter[str]()
    for node in network.nodes:
        by_library = node.op in operators.ON_CONSTANTS and free_of_data.issuperset(node.reads)
        if node.op not in (*_CONVERTERS, "Shape") and not by_library:
            unknown[node.op] += 1
    listed = ", ".join(f"{op} ({count}×)" for op, count in sorted(unknown.items()))
    require(not unknown, f"these operators are not supported: {listed}")


class ImportedModel(Chain):
    """Runs a network's nodes. Those that read only constants run once, as it is made."""

    example: tuple[np.ndarray, ...]

    def __init__(self, network: Network) -> None:
        super().__init__()
        require(network.inputs, "it has no input")
        self.declared_batch = next(iter(network.inputs.values()))[0][0]
        network = network._replace(nodes=needed(network.nodes, network.outputs))
        self.free_of_data = _free_of_data(network)
        _check_operators(network, self.free_of_data)
        self.dynamic = [
            [axis for axis, n in enumerate(shape) if axis and n is None]
            for shape, _ in network.inputs.values()
        ]
        self.network = network
        self.warnings: dict[str, None] = {}
        self.paths: dict[str, str] = {}
        values, nodes = {"": None, **network.constants}, []
        for node in network.nodes:
            if all(name in values for name in node.reads):
                self._run(node, values, 0)
            else:
                nodes.append(node)
        read = {*network.outputs, *(name for node in nodes for name in node.reads)}
        self.network = network._replace(nodes=nodes, constants={x: values[x] for x in read & values.keys()})

    def freeze(self) -> FrozenModel:
        """Return the frozen model, with the file's open axes, pixels and classes."""
        return _with_properties(freeze(self, self.example, self.dynamic), self.network.properties)

    @property
    def inputs(self) -> dict[str, tuple[list[int | None], np.dtype]]:
        """The shape and dtype of each input, by name. None stands for any length."""
        return self.network.inputs

    @property
    def metadata(self) -> dict[str, Any]:
        """The `pixels` and `classes` that the file has, by those names."""
        return from_properties(self.network.properties)

    def forward(self, *inputs: Any) -> Any:
        values = self.network.constants | {
            x: Variable(y) if levels.is_constant(y) else y for x, y in zip(self.network.inputs, inputs)
        }
        for node in self.network.nodes:
            self._run(node, values, len(inputs[0]))
        for name in self.network.outputs:
            require(name in values, f"no node makes its output {name!r}")
        outputs = tuple(levels.plain(lengths.as_numbers(values[name])) for name in self.network.outputs)
        return outputs if len(outputs) > 1 else outputs[0]

    def _run(self, node: NetworkNode, values: dict[str, Any], batch: int) -> None:
        try:
            for name in node.reads:
                require(name in values, f"it reads {name!r}, which has no value by then")
            results = leaves(self._following(node, [values[name] for name in node.reads], batch))
        except Exception as error:  # a file's attributes can be of any type, and fail in as many ways
            reason = re.sub(r".*\(\) got an unexpected keyword argument", "unsupported attribute", str(error))
            raise ValueError(f"{node.op} node {node.name!r}: {reason}") from None
        values.update((name, y) for name, y in zip(node.outputs, results) if name)

    def _following(self, node: NetworkNode, inputs: list[Any], batch: int) -> Any:
        """Run a node. A constant that may follow an open axis is a Variable, so that tracing sees its use."""
        if node.op == "Shape":
            return lengths.shape_of(lengths.with_watched_shape(*inputs), **node.attributes)
        arrays = [
            x.array if name in self.free_of_data and isinstance(x, Variable) else x
            for name, x in zip(node.reads, inputs)
        ]
        if (result := lengths.computed(node.op, arrays, node.attributes)) is not None:
            return result
        if not (batch and any(self.dynamic)):
            return self._results(node, arrays, batch)
        if node.op == "Range":
            return [watched(y) for y in self._results(node, arrays, batch)]
        if node.op in ("Slice", "Gather") and self.free_of_data.issuperset(node.reads):
            inputs[0] = arrays[0] = lengths.with_watched_shape(inputs[0])
        try:
            return self._results(node, inputs, batch)
        except Exception:  # indices, and the operators that only the library has, take no Variables
            return self._results(node, arrays, batch)

    def _results(self, node: NetworkNode, inputs: list[Any], batch: int) -> Any:
        inputs = [lengths.as_numbers(x) for x in inputs]
        constant = all(map(levels.is_constant, inputs))
        if node.op in operators.CONVERTERS or node.op in operators.ON_CONSTANTS:
            inputs = [levels.plain(x) for x in inputs]
            if constant and node.by_reference:
                return node.by_reference(*inputs)
        if node.op in layers.CONVERTERS:
            site = layers.Site(
                opset=self.network.opset,
                batch=batch,
                declared_batch=self.declared_batch,
                has_open_axes=any(self.dynamic),
                outputs=len(node.outputs),
                hold=functools.partial(self._held, node),
                warn=functools.partial(self._warn, node),
            )
            inputs = [site, *inputs]
        results = _CONVERTERS[node.op](*inputs, **node.attributes)
        return [y.array if constant and isinstance(y, Variable) else y for y in leaves(results)]

    def _held(self, node: NetworkNode, name: str, array: Any) -> Any:
        if not isinstance(array, np.ndarray):
            return array
        if node.outputs[0] not in self.paths:
            path = re.sub(r"\W+", "_", node.name).strip("_") or node.op
            while hasattr(self, path):
                path += f"_{len(self.paths)}"
            self.paths[node.outputs[0]] = path
            setattr(self, path, Link())
        link = getattr(self, self.paths[node.outputs[0]])
        if not hasattr(link, name):
            setattr(link, name, Parameter(np.array(array, order="C")))
        return getattr(link, name)

    def _warn(self, node: NetworkNode, message: str) -> None:
        self.warnings[f"{node.op} node {node.name!r}: {message}"] = None
