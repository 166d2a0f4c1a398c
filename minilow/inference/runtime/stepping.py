"""Running a graph one operation at a time, to look at what lies between the steps."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

from minilow.inference.graph.checking import sized
from minilow.inference.graph.nodes import FrozenStep, Graph
from minilow.inference.graph.operations import operation_of


def each_step(
    graph: Graph, values: dict[int, Any], call: Callable[..., Any] = lambda run, *inputs: run(*inputs)
) -> Iterator[FrozenStep]:
    """Run the graph into `values`, which hold its inputs, and yield each step as it is done."""
    steps, specs = sized(graph, len(values[0]), [values[i].shape[1:] for i in range(len(graph.inputs))])
    for step in steps:
        run = operation_of(step).prepare(*(specs[x] for x in step.inputs))
        y = call(run, *(values[x] for x in step.inputs))
        values.update(zip(step.outputs, y if isinstance(y, list) else itertools.repeat(y)))
        yield step
