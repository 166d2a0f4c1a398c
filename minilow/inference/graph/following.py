"""What a graph says about the lengths of a call: settings that follow them, and conditions on them.

A node keeps the numbers that it had for the example. Each entry of its `lengths` replaces the one that lies
`at` a path within the settings by the `value` of an expression.
"""

import dataclasses
import json
from typing import Any

from minilow.core.specs import Spec
from minilow.inference.graph.expressions import (
    COMPARISONS,
    Expression,
    Number,
    as_text,
    lengths_in,
    substituted,
)
from minilow.inference.graph.nodes import Condition, Graph, Node, makers_of
from minilow.utils.arguments import integer, require


class BrokenCondition(ValueError):
    """The model's Python would take another way at this size than it did when it was frozen."""


def evaluated(expression: Expression, specs: dict[int, Spec]) -> Number:
    """Return an expression's value, where the graph's values have these specs."""

    def length(value: int, axis: int) -> int:
        n = specs[integer("a value", value)].shape[integer("an axis", axis, 0)]
        require(type(n) is int, "a length must not follow the batch")
        return n

    return substituted(expression, length)


def resolved(node: Node, specs: dict[int, Spec]) -> Node:
    """Return the node with the settings that it has where the values before it have these specs."""
    if not node.lengths:
        return node
    require(
        node.inputs and not node.arrays.keys() & {"weight", "threshold"},
        "it has no length that can follow another",
    )
    settings = json.loads(json.dumps(node.settings))
    for length in node.lengths:
        require(sorted(length) == ["at", "value"], "a length must have at and value")
        *path, last = length["at"]
        holder: Any = settings
        for key in path:
            holder = holder[key]
        require(type(holder[last]) in (int, float), "a length must take the place of a number")
        holder[last] = evaluated(length["value"], specs)
    return dataclasses.replace(node, settings=settings)


def check_form(graph: Graph, specs: dict[int, Spec]) -> None:
    """Raise a ValueError unless each condition compares lengths that the graph has."""
    for condition in graph.conditions:
        try:
            require(condition.test[0] in COMPARISONS, "it is no comparison")
            evaluated(condition.test, specs)
        except (TypeError, LookupError, ValueError):
            raise ValueError("a condition must compare lengths of the graph's values") from None


def check_conditions(graph: Graph, specs: dict[int, Spec]) -> None:
    """Raise a ValueError that states the first condition that these specs are known to break."""
    for condition in graph.conditions:
        known = all(value in specs for value, _ in lengths_in(condition.test))
        if known and not evaluated(condition.test, specs):
            shapes = ", ".join(str(specs[value].shape) for value in range(len(graph.inputs)))
            raise BrokenCondition(f"x cannot have shape {shapes}: {statement(graph, condition)}")


def statement(graph: Graph, condition: Condition) -> str:
    """Say what a condition asks, and where it comes from."""

    def length(value: int, axis: int) -> str:
        if value < len(graph.inputs):
            return f"x{value if len(graph.inputs) > 1 else ''}.shape[{axis}]"
        return f"(the result of {makers_of(graph.nodes)[value]}).shape[{axis}]"

    test = as_text(condition.test, length)
    return f"the model was frozen for {test}, since its Python depends on that at {condition.place}"
