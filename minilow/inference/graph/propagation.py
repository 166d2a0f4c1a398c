"""Moving a rounding up the graph, so that the values between two layers can be integers and not floats."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Literal

from minilow.inference.graph.views import NodeView
from minilow.kernels.number_format import NumberFormat

# How a back end reads a node's inputs: as floats (None), rounded to a format, or in whatever format lets it
# give its output as that is requested ('propagate').
InputFormat = NumberFormat | Literal["propagate"] | None


def format_before(node: NodeView, format: NumberFormat | None) -> NumberFormat | None:
    """Return how to round a node's inputs so that its output comes in the uniform `format`, if one can."""
    op = node.op
    if format is None or op in ("Reshape", "Transpose", "Concat", "GetItem", "Pad"):
        return format
    if format.wraps:  # any other rounding keeps the order of values
        return None
    if op == "Max":
        return format
    if op == "ReLU":
        return format._replace(low=max(format.low, format.zero))
    if op == "Clip" and format.is_plain:
        x_min, x_max = node.settings["x_min"], node.settings["x_max"]
        low = format.low if x_min is None else format.nearest(x_min)
        return format._replace(low=low, high=format.high if x_max is None else format.nearest(x_max))
    return format if op == "MaxPooling2D" and not node.window().has_empty_window else None


def requested_formats(
    nodes: Sequence[tuple[NodeView, InputFormat]], outputs: Iterable[int]
) -> dict[int, NumberFormat]:
    """Return the values that all their readers round alike, each with that format. `outputs` stay floats."""
    requested: dict[int, NumberFormat | None] = dict.fromkeys(outputs)
    for node, format in reversed(nodes):
        if format == "propagate":
            format = format_before(node, requested.get(node.result))
        for value in node.varying:
            if requested.setdefault(value, format) != format:
                requested[value] = None
    return {value: format for value, format in requested.items() if format}
