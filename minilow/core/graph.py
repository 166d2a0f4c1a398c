"""The recorded graph and the backward pass over it.

References point only from outputs to inputs (variable → node → function → input nodes), so a graph has no
cycles and is freed as soon as its last variable is. A node holds no array: functions keep what they need.
"""

from __future__ import annotations

import heapq
import weakref
from collections.abc import Collection, Iterable, Iterator
from typing import TYPE_CHECKING

from minilow.cuda import Array
from minilow.kernels.deferred import computed
from minilow.kernels.ops.arithmetic import add

if TYPE_CHECKING:
    from minilow.core.function import Function
    from minilow.core.variable import Variable


class VariableNode:
    """The place of a variable in the graph. It outlives the variable, and so its array."""

    __slots__ = ("__weakref__", "creator", "dtype", "index", "shape", "variable")

    def __init__(self, variable: Variable, creator: Function | None = None, index: int = 0) -> None:
        self.variable = weakref.ref(variable)
        self.creator = creator
        self.index = index  # which output of the creator this is
        array = variable._deferred or variable._array
        self.shape, self.dtype = array.shape, array.dtype


def backpropagate(
    seeds: dict[VariableNode, Array], keep: Collection[VariableNode] = (), keep_all: bool = False
) -> Iterator[tuple[VariableNode, Array]]:
    """Yield the total gradient of every leaf that the seeds reach, and of the inner nodes asked for.

    Functions run latest first, so each runs once, after all that used its outputs. A gradient is dropped
    as soon as it has been used.
    """
    leaves: dict[VariableNode, Array] = {}
    waiting: dict[Function, dict[VariableNode, Array]] = {}
    queue: list[tuple[int, Function]] = []
    sent: Iterable[tuple[VariableNode, Array]] = seeds.items()
    del seeds  # which would keep the whole graph
    while True:
        for node, gradient in sent:
            creator = node.creator
            totals = leaves if creator is None else waiting.get(creator)
            if totals is None:
                assert creator is not None
                waiting[creator] = {node: gradient}
                heapq.heappush(queue, (-creator._serial, creator))
            else:
                # Never in place: a function may hand one array to several inputs.
                totals[node] = add(totals[node], gradient) if node in totals else gradient
        sent = gradient = ()
        if not queue:
            break
        function = heapq.heappop(queue)[1]
        arrived = waiting.pop(function)
        if keep_all or keep:
            arrived = {node: computed(g) for node, g in arrived.items()}
            yield from [(node, g) for node, g in arrived.items() if keep_all or node in keep]
        sent = function._input_gradients(arrived)
    for node, gradient in leaves.items():
        yield node, computed(gradient)


def unchain(start: VariableNode) -> None:
    """Cut every link of the graph that leads to `start`."""
    nodes = [start]
    seen = set()
    while nodes:
        node = nodes.pop()
        creator, node.creator = node.creator, None
        if creator is not None and creator not in seen:
            seen.add(creator)
            # Its other outputs too, such as a recurrent state that `start` was not computed from.
            nodes.extend(output for reference in creator._output_nodes if (output := reference()))
            nodes.extend(source for source in creator._sources if source is not None)
