"""Running a network's nodes as minilow's functions."""

from __future__ import annotations

import contextlib
import dataclasses
import math
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from minilow.core.function import Arrays, Function
from minilow.core.hooks import FunctionHook
from minilow.core.operation import Operation
from minilow.core.operators import ToShape
from minilow.core.specs import DTYPES, Spec
from minilow.core.variable import Variable, as_variable
from minilow.inference.graph.nodes import leaves
from minilow.interchange.importing.operators import FIRST_SETTING, OPERATORS, lengths
from minilow.interchange.importing.operators.moves import BatchSizes
from minilow.interchange.importing.operators.tools import beside
from minilow.interchange.network import NetworkNode
from minilow.utils.arguments import require

# The node of a link or a parameter. Its `call` takes the member at its `path`, and then the inputs.
MEMBER = "minilow.Member"
OF_SHAPES: dict[str, Callable[..., np.ndarray]] = {"Shape": lengths.shape_of, "Size": lengths.size_of}
_MOVES = "Identity", "Transpose", "Reshape", "Squeeze", "Unsqueeze", "Gather"

Value = Variable | np.ndarray | None  # an array depends on no data, and None is an input that is left out


class NodeError(ValueError):
    """A node cannot be used."""


@contextlib.contextmanager
def naming(node: NetworkNode) -> Iterator[None]:
    """Have any error name the node."""
    try:
        yield
    except NodeError:
        raise
    except Exception as error:  # a file's attributes can be of any type, and fail in as many ways
        reason = re.sub(r".*\(\) got an unexpected keyword argument", "unsupported attribute", str(error))
        kind = node.op.removeprefix("minilow.")
        what = f"the layer /{node.attributes['path']}" if node.op == MEMBER else f"{kind} node {node.name!r}"
        raise NodeError(f"{what}: {reason}") from None


class SizeLimit(FunctionHook):
    """Refuses a result of more than `limit` elements before it is computed."""

    name = "minilow.SizeLimit"

    def __init__(self, limit: int) -> None:
        self.limit = limit

    def forward_preprocess(self, function: Function, in_data: Arrays) -> None:
        shapes = [function.shape] if isinstance(function, ToShape) else []
        if isinstance(function, Operation) and function.op_name:
            # The function itself will say what else is wrong, but only `infer` limits a window's work.
            with contextlib.suppress(TypeError if hasattr(function, "window") else Exception):
                results = function.infer(*(Spec(x.shape, x.dtype.name) for x in in_data))
                shapes += [y.shape for y in (results if isinstance(results, list) else [results])]
        for shape in shapes:
            require(
                math.prod(shape) <= self.limit,
                f"its result, {shape}, passes the limit of {self.limit} elements",
            )


def numbers(array: np.ndarray) -> np.ndarray:
    """Return lengths, or a type that NumPy lacks, in a dtype that holds each of the values."""
    array = lengths.as_numbers(array)
    if array.dtype.name in DTYPES:
        return array
    require(array.dtype.kind not in "cOSU", f"it must hold real numbers, got {array.dtype}")
    return array.astype(np.int8 if "int" in array.dtype.name else np.float32)


def _operand(op: str, position: int, x: Value) -> Variable | None:
    """A type that NumPy lacks, such as int4, can be converted or moved, but not computed in."""
    if not isinstance(x, np.ndarray):
        return x
    converts = op in ("Cast", "DequantizeLinear") or (op in ("CastLike", *_MOVES) and not position)
    is_usual = x.dtype.name in (*DTYPES, "object")
    require(is_usual or converts, f"it cannot compute in {x.dtype}: export the model in float32")
    return as_variable(numbers(x))


def evaluate(
    node: NetworkNode, inputs: Sequence[Value], function: Callable[..., Any] | None = None
) -> list[Value]:
    """Return a node's results. They are arrays if its inputs are constants."""
    if node.op in OF_SHAPES:
        return [OF_SHAPES[node.op](*inputs, **node.attributes)]
    if (result := lengths.computed(node.op, list(inputs), node.attributes)) is not None:
        return [result]
    first_setting = FIRST_SETTING.get(node.op, len(inputs))
    operands = [_operand(node.op, i, x) for i, x in enumerate(inputs[:first_setting])]
    if function:
        results = list(leaves(function(*operands)))
    else:
        results = list(leaves(OPERATORS[node.op](*operands, *inputs[first_setting:], **node.attributes)))
    if function or any(isinstance(x, Variable) or lengths.holds_lengths(x) for x in inputs):
        return results
    arrays = [y.array if isinstance(y, Variable) else y for y in results]
    if node.op in _MOVES and (dtype := np.asarray(inputs[0]).dtype).name not in DTYPES:
        return [np.asarray(y, dtype) for y in arrays]  # the type of a zero point of 4 bits matters
    return arrays


@dataclasses.dataclass
class NodeList:
    """A network that is ready to run.

    Attributes:
        free: The values that come from constants and shapes alone. They are computed on the CPU.
    """

    inputs: list[str]
    constants: dict[str, np.ndarray]
    nodes: list[NetworkNode]
    outputs: list[str]

    def __post_init__(self) -> None:
        self.last_readers = {name: i for i, node in enumerate(self.nodes) for name in node.reads}
        self.last_readers |= dict.fromkeys(self.outputs, len(self.nodes))
        self.constants = {name: x for name, x in self.constants.items() if name in self.last_readers}
        self.free = free_of_data(self.constants, self.nodes)

    def run(
        self,
        inputs: Sequence[Variable],
        member: Callable[[str], Any],
        batch: BatchSizes | None,
        specs: dict[str, Spec] | None = None,
    ) -> list[Variable]:
        """Return the outputs. `member` gives a link or a parameter by name. `specs` gets each value's."""
        values: dict[str, Any] = {"": None, **self.constants, **dict(zip(self.inputs, inputs))}
        for i, node in enumerate(self.nodes):
            # Files compute such things as log(0), and then pick other values.
            with naming(node), np.errstate(all="ignore"):
                results = self._results(node, self._arguments(node, values, inputs[0]), member, batch)
                for name in filter(
                    self.last_readers.__contains__, filter(None, node.outputs[len(results) :])
                ):
                    raise ValueError(f"only its first output is supported, and the file also uses {name!r}")
            for name, y in zip(node.outputs, results):
                if name:
                    values[name] = y
                if name and specs is not None:
                    specs[name] = Spec(y.shape, y.dtype.name)
            for name in node.reads:
                if name and self.last_readers[name] == i:
                    values.pop(name, None)
        return [self._beside(name, values[name], inputs[0]) for name in self.outputs]

    def last_roundings(self, path: str) -> list[str]:
        """Return the paths of the quantisers after the member at `path`, if no layer comes after it."""
        results: set[str] = set()
        later = []
        for node in self.nodes:
            is_later = not results.isdisjoint(node.reads)
            if is_later or node.attributes.get("path") == path:
                results.update(filter(None, node.outputs))
            if is_later and node.op == MEMBER:
                later.append(node.attributes)
        return [each["path"] for each in later] if all("only_rounds" in each for each in later) else []

    def without(self, paths: list[str]) -> NodeList:
        """Return a list in which the members at `paths` pass their inputs on."""
        nodes = [
            node._replace(op="Identity", attributes={}) if node.attributes.get("path") in paths else node
            for node in self.nodes
        ]
        return dataclasses.replace(self, nodes=nodes)

    def _beside(self, name: str, x: Any, like: Variable) -> Variable:
        return beside(numbers(x) if isinstance(x, np.ndarray) else x, like) if name in self.free else x

    def _arguments(self, node: NetworkNode, values: dict[str, Any], like: Variable) -> list[Value]:
        arguments = []
        moves_to_gpu = like.xp is not np and node.outputs[0] not in self.free
        for i, name in enumerate(node.reads):
            x = values[name]
            # Indices that a Function made are data, so that a frozen model makes them too.
            is_setting = i >= FIRST_SETTING.get(node.op, i + 1) and not (
                node.op == "Gather" and isinstance(x, Variable)
            )
            if is_setting and isinstance(x, Variable):
                require(name in self.free, f"its input {name!r} must not depend on the data")
                x = x.array
            elif moves_to_gpu and name and not is_setting:
                x = self._beside(name, x, like)
            arguments.append(x)
        return arguments

    def _results(
        self, node: NetworkNode, inputs: list[Value], member: Callable[[str], Any], batch: BatchSizes | None
    ) -> list[Any]:
        if node.op == MEMBER:
            return evaluate(
                node, inputs, lambda *xs: node.attributes["call"](member(node.attributes["path"]), *xs)
            )
        if node.op in ("Reshape", "Concat") and node.outputs[0] not in self.free:
            node = node._replace(attributes=node.attributes | {"batch": batch})
        return evaluate(node, inputs)


def free_of_data(constants: dict[str, np.ndarray], nodes: list[NetworkNode]) -> set[str]:
    """Return the values that come from constants and shapes alone."""
    names = {"", *constants}
    for node in nodes:
        reads = node.reads[:1] if node.op == "CastLike" else node.reads
        if node.op in OF_SHAPES or (names.issuperset(reads) and node.op != MEMBER):
            names.update(node.outputs)
    return names
