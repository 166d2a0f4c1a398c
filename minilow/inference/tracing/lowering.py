"""From two traces of a model, at different sizes and on different data, to a graph."""

import json
from collections.abc import Sequence
from typing import Any

import numpy as np

from minilow.core.operation import OPERATIONS
from minilow.core.specs import Spec
from minilow.inference.graph.nodes import Condition, FrozenStep, Graph, leaves, mapped, needed
from minilow.inference.tracing.constants import following_constant
from minilow.inference.tracing.lengths import Lengths
from minilow.inference.tracing.rules import RULES
from minilow.inference.tracing.tracer import Call, Trace, Value, same
from minilow.quantizers import stored
from minilow.utils.arguments import require

_NO_CODE = "a frozen model holds no code, so it can use only the built-in operations of inference"


def lower(first: Trace, second: Trace, dynamic: Sequence[list[int]] = ()) -> tuple[Graph, list[str]]:
    """Return the graph of two traces that differ in batch size and any `dynamic` axes, and any warnings."""
    require(
        list(map(wiring, first.calls)) == list(map(wiring, second.calls))
        and mapped(bool, first.outputs) == mapped(bool, second.outputs),
        "cannot freeze the model: its Python control flow changes with the data, the batch size or a length",
    )
    builder = Builder(first, second)
    builder.add_calls(first.outputs)
    pairs = zip(leaves(first.outputs), leaves(second.outputs))
    numbers = {y: builder.value(y, other, "cannot freeze the model: an output") for y, other in pairs}
    conditions = builder.lengths.conditions() + builder.conditions
    inputs = [Spec(x.array.shape[1:], x.array.dtype.name) for x in first.inputs]
    graph = Graph(inputs, builder.steps, mapped(numbers.get, first.outputs), list(dynamic))
    graph.conditions = conditions
    graph.prune()
    read = set(leaves([graph.outputs, *(step.reads for step in needed(graph.steps, graph.outputs))]))
    for number in range(len(inputs)):
        require(number in read, f"cannot freeze the model: no Function carries input {number} to an output")
    return graph, list(builder.warnings.values())


def wiring(call: Call) -> tuple[type, list[bool]]:
    """Return what a call has in common with its twin in any other trace."""
    return type(call.function), [x.varies for x in call.inputs]


def _plain(settings: Any) -> Any:
    """Return `settings` as they will come back from a file."""
    return json.loads(json.dumps(settings, default=lambda value: value.tolist()))


class Builder:
    """The graph so far, which the rules add their steps to.

    Attributes:
        constants: The arrays of the values that are constants.
        repeaters: For a value that is ±1, or 0 and 1, a quantiser that leaves it as it is.
        shared: Values by any key, so that a rule adds a step only once.
    """

    def __init__(self, first: Trace, second: Trace) -> None:
        self.calls = first.calls
        for call, twin in zip(first.calls, second.calls):
            call.twin, call.numbers = twin, []
        self.numbers = {x: i for trace in (first, second) for i, x in enumerate(trace.inputs)}
        self.count = len(first.inputs)
        self.current: Call | None = None
        self.warnings: dict[str, str] = {}  # the first of each kind
        self.steps: list[FrozenStep] = []
        self.conditions: list[Condition] = []  # besides those of the model's own Python
        self.constants: dict[int, np.ndarray] = {}
        self.repeaters: dict[int, Any] = {}
        self.shared: dict[Any, int] = {}
        self.lengths = Lengths(first, second, self._number_of)

    def add_calls(self, outputs: Any) -> None:
        """Add the calls that these Values depend on, and that are not yet in the graph."""
        for call in needed(self.calls, outputs):
            if not call.numbers:
                self.add_traced(call)

    def _number_of(self, x: Value) -> int:
        if x not in self.numbers:  # only its shape is read
            self.add_calls([x])
        return self.numbers[x]

    def add(self, op: str, inputs: Any, settings: Any = None, arrays: Any = None, outputs: int = 1) -> int:
        """Append a step and return the number of its first output."""
        numbers = list(range(self.count, self.count + outputs))
        self.count += outputs
        layer = self.current.layer if self.current else ""
        self.steps.append(FrozenStep(op, list(inputs), numbers, _plain(settings or {}), arrays or {}, layer))
        return numbers[0]

    def add_following(self, op: str, inputs: Any, settings: Any, twin: Any, **more: Any) -> int:
        """Append a step whose settings were `twin` in the second trace. They may differ as lengths do."""
        lengths = self.lengths.explain(self.current, _plain(settings), _plain(twin))
        unclear = ", or with a dynamic axis in a way that is no length" if self.lengths else ""
        require(
            lengths is not None, f"its arguments, {settings}, change with the data or the batch size{unclear}"
        )
        y = self.add(op, inputs, settings, **more)
        self.steps[-1].lengths = lengths or []
        return y

    def describe(self, quantizer: Any) -> Any:
        """Return the description of a quantiser, or None, that will run on the model's input."""
        description = stored.describe(quantizer)
        if description and stored.rebuild(description).granularity == "tensor":
            self.mixes_samples(f"{quantizer!r} takes one scale from several samples; give each its own")
        return description

    def mixes_samples(self, reason: str) -> None:
        message = (
            f"the frozen model's output for a sample depends on the rest of its batch: in {self.current}, "
        )
        self.warnings.setdefault("batch", f"{message}{reason}, or always call it on one sample")

    def constant(self, array: Any) -> int:
        number = self.add("Constant", (), arrays={"value": np.array(array, order="C")})
        self.constants[number] = np.asarray(array)
        return number

    def cast(self, x: int, source: Any, target: Any) -> int:
        return x if source == target else self.add("Cast", [x], {"typ": np.dtype(target).name})

    def value(self, x: Value, other: Value, what: str = "an operand") -> int:
        """Return the number of a value that the two traces saw in the same place."""
        if x.varies or other.varies:
            require(self.numbers.get(x, -1) == self.numbers.get(other), f"{what} follows Python control flow")
            return self.numbers[x]
        if same(x.array, other.array):
            if x not in self.numbers:
                self.numbers[x] = self.constant(x.array)
            return self.numbers[x]
        return self.numbers[x] if x in self.numbers else following_constant(self, x, other, what)

    def to_shape(self, op: str, x: int, shape: Any, other: Any, rest: int | None = None) -> int:
        """Add a Reshape or BroadcastTo that gives `shape` in the first trace, and `other` in the second.

        `rest` is an axis that takes whatever is left, at any size.
        """
        require(len(shape) == len(other), f"its shape, {tuple(shape)}, changes its number of axes")
        shape, other, lengths = list(shape), list(other), self.lengths
        differing = [i for i, (m, n) in enumerate(zip(shape, other)) if m != n and i != rest]
        batch_axes = [i for i in differing if lengths.follows_batch(shape[i], other[i])]
        if op == "Reshape" and rest is None:
            rest = self._open_axis(differing, batch_axes, shape, other)
        if rest is not None:
            shape[rest] = other[rest] = -1
        batch_axes = [i for i in batch_axes if i != rest]
        for i in batch_axes:
            shape[i] = other[i] = shape[i] // lengths.batches[0]
        both = ({"shape": each, "batch_axes": batch_axes} for each in (shape, other))
        return self.add_following(op, [x, 0] if batch_axes else [x], *both)

    def _open_axis(self, differing: list[int], batch_axes: list[int], shape: Any, other: Any) -> int | None:
        """Choose the axis of a Reshape that gets -1: one that needs it, or else a lone batch axis."""
        lengths, call = self.lengths, self.current
        if differing == batch_axes:
            is_sure = call is None or not lengths.doubtful.intersection(call.inputs)
            return differing[0] if len(differing) == 1 and is_sure else None
        others = [i for i in differing if i not in batch_axes]
        with_batch = [
            i for i in others if shape[i] % lengths.batches[0] == other[i] % lengths.batches[1] == 0
        ]
        unseen = [i for i in others if lengths.given_to(call, (shape[i], other[i])) is None]
        if len(unseen) > 1:
            unseen = [i for i in unseen if lengths.find(call, (shape[i], other[i])) is None]
        return next(iter(unseen or with_batch), None)

    def add_traced(self, call: Call) -> None:
        """Add the steps of a traced call."""
        outer, self.current = self.current, call
        try:
            self._add_current(call)
        except ValueError as error:
            raise ValueError(f"cannot freeze {call}: {error}" if outer is None else error) from None
        self.current = outer

    def _add_current(self, call: Call) -> None:
        kind = type(call.function)
        require(kind in RULES or kind in OPERATIONS.values(), getattr(kind, "training_only", "") or _NO_CODE)
        inputs = [self.value(*pair) for pair in zip(call.inputs, call.twin.inputs)]
        wide = any(x.varies and x.array.dtype == np.float64 for x in call.inputs)
        if wide and any(x.path and x.array.dtype == np.float32 for x in call.inputs):
            self.warnings.setdefault(
                "float64",
                f"{call} has float32 parameters but gets float64, which makes the frozen model many times "
                "slower: convert the example, and later inputs, with astype(numpy.float32)",
            )
        y = (
            RULES[kind](self, call, inputs)
            if kind in RULES
            else self.add_call(call.function.op_name, call, inputs)
        )
        call.numbers = list(range(y, y + len(call.outputs)))
        for outputs in (call.outputs, call.twin.outputs):
            self.numbers.update(zip(outputs, call.numbers))

    def add_call(self, op: str, call: Call, inputs: list[int]) -> int:
        """Add one step, whose settings are the attributes of the traced Function."""
        both = call.function.settings(), call.twin.function.settings()
        return self.add_following(op, inputs, *both, outputs=len(call.outputs))
