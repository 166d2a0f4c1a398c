"""From two traces of a model, at different batch sizes and on different data, to a graph.

A model's own Python sees the batch size as a plain int, as in `x.reshape(len(x), -1)`. The second trace shows
which of its numbers follow the batch or a dynamic axis, and whether any depend on the data.
"""

import json
from collections.abc import Sequence
from typing import Any

import numpy as np

from minilow.core.operation import OPERATIONS
from minilow.core.specs import Spec
from minilow.inference.graph.following import Lengths
from minilow.inference.graph.nodes import FrozenStep, Graph, leaves, mapped, needed
from minilow.inference.tracing.rules import RULES
from minilow.inference.tracing.tracer import Call, Trace, Value, same
from minilow.quantizers import stored
from minilow.utils.arguments import require

_NO_CODE = "a frozen model holds no code, so it can use only the built-in operations of inference"
_UNTRACEABLE = (
    "changes with the data or the batch size, but does not come from a Function; "
    "compute it from Variables with minilow.functions, not from their arrays"
)
_SLICE_IT = "; to follow a dynamic axis, slice a Variable that is long enough, or use arange"


def lower(first: Trace, second: Trace, dynamic: Sequence[list[int]] = ()) -> tuple[Graph, list[str]]:
    """Return the graph of two traces that differ in batch size and any `dynamic` axes, and any warnings."""
    calls, others = needed(first.calls, first.outputs), needed(second.calls, second.outputs)
    require(
        list(map(wiring, calls)) == list(map(wiring, others))
        and mapped(bool, first.outputs) == mapped(bool, second.outputs),
        "cannot freeze the model: its Python control flow changes with the data or the batch size",
    )
    for path in first.escapes + second.escapes:
        raise ValueError(
            f"cannot freeze the model: in {path}, Python control flow or NumPy reads a comparison of the "
            "data; multiply by the mask, or use F.where"
        )
    builder = Builder(first, second)
    for call, other in zip(calls, others):
        builder.current, call.twin = call, other
        try:
            builder.call(call)
        except ValueError as error:
            raise ValueError(f"cannot freeze {call}: {error}") from None
    builder.current = None
    pairs = zip(leaves(first.outputs), leaves(second.outputs))
    numbers = {y: builder.value(y, other, "cannot freeze the model: an output") for y, other in pairs}
    inputs = [Spec(x.array.shape[1:], x.array.dtype.name) for x in first.inputs]
    graph = Graph(inputs, builder.steps, mapped(numbers.get, first.outputs), list(dynamic))
    graph.prune()
    read = set(leaves([graph.outputs, *(step.inputs for step in graph.steps)]))
    for number in range(len(inputs)):
        require(number in read, f"cannot freeze the model: no Function carries input {number} to an output")
    return graph, list(builder.warnings.values())


def wiring(call: Call) -> tuple[type, list[bool]]:
    """Return what a call has in common with its twin in any other trace."""
    return type(call.function), [x.varies for x in call.inputs]


def _counts(x: np.ndarray) -> bool:
    """Return whether x holds whole numbers that rise by one, as `arange` gives them."""
    return (
        x.dtype.kind in "iuf"
        and bool(np.isfinite(x).all())
        and same(x.ravel(), (int(x.flat[0]) + np.arange(x.size)).astype(x.dtype))
    )


def _plain(settings: Any) -> Any:
    """Return `settings` as they will come back from a file."""
    return json.loads(json.dumps(settings, default=lambda value: value.tolist()))


class Builder:
    """The graph so far, which records add their steps to.

    Attributes:
        constants: The arrays of the values that are constants.
        repeaters: For a value that is ±1, or 0 and 1, a quantiser that leaves it as it is.
        shared: Values by any key, so that a record adds a step only once.
    """

    def __init__(self, first: Trace, second: Trace) -> None:
        self.batches = len(first.inputs[0].array), len(second.inputs[0].array)
        self.numbers = {x: i for trace in (first, second) for i, x in enumerate(trace.inputs)}
        self.count = len(first.inputs)
        self.current: Call | None = None
        self.warnings: dict[str, str] = {}  # the first of each kind
        self.steps: list[FrozenStep] = []
        self.constants: dict[int, np.ndarray] = {}
        self.repeaters: dict[int, Any] = {}
        self.shared: dict[Any, int] = {}
        self.lengths = Lengths(self.batches)
        for number, (x, other) in enumerate(zip(first.inputs, second.inputs)):
            self.lengths.note(number, x.array.shape, other.array.shape, is_input=True)

    def add(self, op: str, inputs: Any, settings: Any = None, arrays: Any = None, outputs: int = 1) -> int:
        """Append a step and return the number of its first output."""
        numbers = list(range(self.count, self.count + outputs))
        self.count += outputs
        layer = self.current.layer if self.current else ""
        self.steps.append(FrozenStep(op, list(inputs), numbers, _plain(settings or {}), arrays or {}, layer))
        return numbers[0]

    def add_following(self, op: str, inputs: Any, settings: Any, twin: Any, **more: Any) -> int:
        """Append a step whose settings were `twin` in the second trace. They may differ as lengths do."""
        lengths = self.lengths.explain(_plain(settings), _plain(twin), inputs)
        size = (
            "the batch size, or with a dynamic axis in a way that is no length"
            if self.lengths
            else "the batch size"
        )
        require(lengths is not None, f"its arguments, {settings}, change with the data or {size}")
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
        a, b = x.array, other.array
        if same(a, b):
            if x not in self.numbers:
                self.numbers[x] = self.constant(a)
            return self.numbers[x]
        if x in self.numbers:
            return self.numbers[x]
        require(a.ndim == b.ndim and a.size and b.size, f"{what} {_UNTRACEABLE}")
        one = a[(..., *(slice(None if m == n else 1) for m, n in zip(a.shape, b.shape)))]
        if all(same(np.broadcast_to(one, c.shape), c) for c in (a, b)):  # such as an initial state of zeros
            return self.to_shape("BroadcastTo", self.constant(one), a.shape, b.shape)
        if x.maker and other.maker and wiring(x.maker) == wiring(other.maker):  # such as a table's first rows
            outer, self.current, x.maker.twin = self.current, x.maker, other.maker
            self.call(x.maker)
            self.current = outer
            return self.numbers[x]
        ranges = [{"start": int(c.flat[0]), "stop": int(c.flat[0]) + c.size} for c in (a, b) if _counts(c)]
        require(
            self.lengths and len(ranges) == 2, f"{what} {_UNTRACEABLE}{_SLICE_IT if self.lengths else ''}"
        )
        y = self.add_following("Range", [self.constant(a.dtype.type(0))], *ranges)
        return y if a.ndim == 1 else self.to_shape("Reshape", y, a.shape, b.shape)

    def to_shape(self, op: str, x: int, shape: Any, other: Any) -> int:
        """Add a step that gives `shape` in the first trace, and `other` in the second."""
        require(len(shape) == len(other), f"its shape, {tuple(shape)}, {_UNTRACEABLE}")
        shape, other, differing = (
            list(shape),
            list(other),
            [i for i, (m, n) in enumerate(zip(shape, other)) if m != n],
        )
        axes = [i for i in differing if self.lengths.follows_batch(shape[i], other[i])]
        unclear = [i for i in differing if i not in axes]
        if op != "Reshape" or len(unclear) > 1:  # else the one that is left needs no guess
            unclear = [i for i in unclear if not self.lengths.find(shape[i], other[i], [x], plain=True)]
        if op == "Reshape" and (unclear or differing == axes and len(axes) == 1):
            rest = (unclear or axes).pop()
            shape[rest] = other[rest] = -1
        require(self.lengths or not unclear, f"its shape, {tuple(shape)}, {_UNTRACEABLE}")
        for i in axes:
            shape[i] = other[i] = shape[i] // self.batches[0]
        both = ({"shape": lengths, "batch_axes": axes} for lengths in (shape, other))
        return self.add_following(op, [x, 0] if axes else [x], *both)

    def call(self, call: Call) -> None:
        """Add the steps of a traced call."""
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
        for number, result, other in zip(call.numbers, call.outputs, call.twin.outputs):
            self.lengths.note(number, result.array.shape, other.array.shape)

    def add_call(self, op: str, call: Call, inputs: list[int]) -> int:
        """Add one step, whose settings are the attributes of the traced Function."""
        both = call.function.settings(), call.twin.function.settings()
        return self.add_following(op, inputs, *both, outputs=len(call.outputs))
