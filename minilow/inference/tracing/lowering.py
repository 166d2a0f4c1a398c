"""From two traces of a model, at different sizes and on different data, to a graph."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from minilow.core.operation import OPERATIONS
from minilow.core.specs import Spec
from minilow.inference.graph.nodes import Graph, leaves, mapped, needed
from minilow.inference.tracing.builder import Builder
from minilow.inference.tracing.constants import following_constant
from minilow.inference.tracing.lengths import Lengths
from minilow.inference.tracing.rules import RULES
from minilow.inference.tracing.tracer import Call, Trace, Value, same
from minilow.utils.arguments import require

_NO_CODE = "a frozen model holds no code, so it can use only the built-in operations of inference"


def lower(first: Trace, second: Trace, dynamic: Sequence[list[int]] = ()) -> tuple[Graph, list[str]]:
    """Return the graph of two traces that differ in batch size and any `dynamic` axes, and any warnings."""
    require(
        list(map(wiring, first.calls)) == list(map(wiring, second.calls))
        and len(first.values) == len(second.values)
        and mapped(bool, first.outputs) == mapped(bool, second.outputs),
        "cannot freeze the model: its Python control flow changes with the data, the batch size or a length",
    )
    lowering = _Lowering(first, second)
    lowering.add_calls(first.outputs)
    builder = lowering.builder
    pairs = zip(leaves(first.outputs), leaves(second.outputs))
    numbers = {y: lowering.value(y, other, "cannot freeze the model: an output") for y, other in pairs}
    conditions = builder.lengths.conditions() + builder.conditions
    inputs = [Spec(x.array.shape[1:], x.array.dtype.name) for x in first.inputs]
    graph = Graph(
        inputs, builder.nodes, mapped(numbers.get, first.outputs), list(dynamic), conditions=conditions
    )
    graph.prune()
    read = set(leaves([graph.outputs, *(node.reads for node in needed(graph.nodes, graph.outputs))]))
    for number in () if first.may_ignore_inputs else range(len(inputs)):
        require(number in read, f"cannot freeze the model: no Function carries input {number} to an output")
    return graph, list(builder.warnings.values())


def wiring(call: Call) -> tuple[type, list[bool]]:
    """Return what a call has in common with its twin in any other trace."""
    return type(call.function), [x.varies for x in call.inputs]


class _Lowering:
    """Goes through the calls of two traces, and knows which value of the graph each traced Value became."""

    def __init__(self, first: Trace, second: Trace) -> None:
        self.calls, self.twins = first.calls, dict(zip(first.values, second.values))
        for call, twin in zip(first.calls, second.calls):
            call.twin, call.numbers = twin, []
        self.numbers = {x: i for trace in (first, second) for i, x in enumerate(trace.inputs)}
        self.builder = Builder(len(first.inputs), Lengths(first, second, self._number_of))

    def add_calls(self, outputs: Any) -> None:
        """Add the calls that these Values depend on, and that are not yet in the graph."""
        for call in needed(self.calls, outputs):
            if not call.numbers:
                self.add_traced(call)

    def _number_of(self, x: Value) -> int:
        if x not in self.numbers:  # only its shape is read
            self.add_calls([x])
        return self.value(x, self.twins[x])

    def value(self, x: Value, other: Value, what: str = "an operand") -> int:
        """Return the number of a value that the two traces saw in the same place."""
        if x.varies or other.varies:
            require(self.numbers.get(x, -1) == self.numbers.get(other), f"{what} follows Python control flow")
        elif same(x.array, other.array) and x not in self.builder.lengths.doubtful:
            if x not in self.numbers:
                self.numbers[x] = self.builder.constant(x.array)
        elif x not in self.numbers:
            if not (x.maker and other.maker and wiring(x.maker) == wiring(other.maker)):
                return following_constant(self.builder, x, other, what)
            x.maker.twin = other.maker  # such as the first rows of a parameter
            self.add_traced(x.maker)
        return self.numbers[x]

    def add_traced(self, call: Call) -> None:
        """Add the nodes of a traced call."""
        outer, self.builder.current = self.builder.current, call
        try:
            first = self._add_nodes(call)
        except ValueError as error:
            raise ValueError(f"cannot freeze {call}: {error}" if outer is None else error) from None
        self.builder.current = outer
        call.numbers = list(range(first, first + len(call.outputs)))
        for outputs in (call.outputs, call.twin.outputs):
            self.numbers.update(zip(outputs, call.numbers))

    def _add_nodes(self, call: Call) -> int:
        kind = type(call.function)
        require(kind in RULES or kind in OPERATIONS.values(), getattr(kind, "training_only", "") or _NO_CODE)
        inputs = [self.value(*pair) for pair in zip(call.inputs, call.twin.inputs)]
        wide = any(x.varies and x.array.dtype == np.float64 for x in call.inputs)
        if wide and any(x.path and x.array.dtype == np.float32 for x in call.inputs):
            self.builder.warnings.setdefault(
                "float64",
                f"{call} has float32 parameters but gets float64, which makes the frozen model many times "
                "slower: convert the example, and later inputs, with astype(numpy.float32)",
            )
        if kind in RULES:
            return RULES[kind](self.builder, call, inputs)
        return self.builder.add_call(call.function.op_name, call, inputs)
