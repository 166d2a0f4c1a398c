"""Running a graph one operation at a time, to look at what lies between the nodes."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

from minilow.inference.graph.checking import sized
from minilow.inference.graph.nodes import Graph, Node
from minilow.inference.graph.operations import operation_of


def each_node(
    graph: Graph, values: dict[int, Any], call: Callable[..., Any] = lambda run, *inputs: run(*inputs)
) -> Iterator[Node]:
    """Run the graph into `values`, which hold its inputs, and yield each node as it is done."""
    nodes, specs = sized(graph, len(values[0]), [values[i].shape[1:] for i in range(len(graph.inputs))])
    for node in nodes:
        run = operation_of(node).prepare(*(specs[x] for x in node.inputs))
        y = call(run, *(values[x] for x in node.inputs))
        values.update(zip(node.outputs, y if isinstance(y, list) else itertools.repeat(y)))
        yield node
