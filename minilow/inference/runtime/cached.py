"""Programs that run a causal transformer's graph on a few more tokens, and keep their keys and values."""

from __future__ import annotations

import dataclasses
import math
import mmap
from collections.abc import Callable
from typing import Any

import numpy as np

from minilow.inference.graph.causal import counts_positions
from minilow.inference.graph.checking import Sized
from minilow.inference.graph.nodes import Graph
from minilow.inference.graph.views import NodeView
from minilow.inference.runtime import tokens
from minilow.inference.runtime.planner import Lowering, Planner
from minilow.inference.runtime.program import Action, Compiler
from minilow.kernels import reference
from minilow.kernels.device.dispatch import cpu
from minilow.kernels.matmul.products import has_pool


class Cache:
    """The state of one sequence, which its programs read and write in place.

    Attributes:
        positions: Those of the tokens that are about to run.
    """

    def __init__(self, room: int, most_at_once: int) -> None:
        self.room = room
        self.positions = np.zeros(most_at_once, np.int64)
        self._arrays: dict[int, list[np.ndarray]] = {}

    def of(self, attention: NodeView) -> list[np.ndarray]:
        """Return an attention's keys and values, each (heads, room, width)."""
        if attention.result not in self._arrays:
            shapes = [(x.shape[1], self.room, x.shape[3]) for x in attention.inputs[1:]]
            # Mapped pages take memory only once they are written. NumPy would ask for huge ones.
            memory = [mmap.mmap(-1, 4 * math.prod(shape), access=mmap.ACCESS_COPY) for shape in shapes]
            self._arrays[attention.result] = [np.ndarray(s, np.float32, m) for s, m in zip(shapes, memory)]
        return self._arrays[attention.result]


class CachingCompiler(Compiler):
    """Runs the graph on `count` tokens that follow those in the cache.

    Three kinds of node differ from the whole sequence's: attention, rotary positions, and the first rows of a
    table of positions. `whole` is the frozen model's compiler, whose layouts of the weights are shared.
    """

    def __init__(self, graph: Graph, whole: Compiler, cache: Cache, count: int) -> None:
        super().__init__(graph)
        self.whole, self.cache = whole, cache
        self.positions = cache.positions[:count]

    def once(self, key: Any, make: Callable[[], Any]) -> Any:
        return self.whole.once(key, make)

    def _view(self, i: int, sized: Sized) -> NodeView:
        return NodeView(sized.nodes[i], sized.specs, self.makers)

    def _lowering(self, i: int, sized: Sized) -> Any:
        node = sized.nodes[i]
        if not (node.op in ("Attention", "RotaryEmbedding") or counts_positions(node, self.constants)):
            return super()._lowering(i, sized)
        if not has_pool(self.positions):
            return None
        view = self._view(i, sized)
        if node.op == "Attention":
            return Lowering(lambda p: self._attend(p, view))
        if node.op == "RotaryEmbedding":
            return Lowering(lambda p: tokens.rotate(p, view, self.positions))
        return Lowering(lambda p: tokens.look_up(p, view.result, self.positions, self._constant(view.source)))

    def _attend(self, p: Planner, node: NodeView) -> None:
        out = tokens.heads_side_by_side(node)
        q, k, v = map(p.floats, node.sources)
        p.call("attend_to_cache", *self._arguments(node, q, k, v, out), may_split=True)
        p.made(node.result, out)

    def _arguments(self, node: NodeView, q: Any, k: Any, v: Any, out: np.ndarray) -> tuple[Any, ...]:
        queries, results = (tokens.in_groups(x[0], k.shape[1]) for x in (q, out))
        return queries, k[0], v[0], self.positions, *self.cache.of(node), results

    def _unplanned(self, i: int, sized: Sized) -> Action:
        node = sized.nodes[i]
        if counts_positions(node, self.constants):
            return lambda table: table[self.positions], node.inputs, node.outputs
        action = super()._unplanned(i, sized)
        if node.op == "RotaryEmbedding":
            return lambda x: action[0](x, self.positions), node.inputs, node.outputs
        if node.op != "Attention":
            return action
        view = self._view(i, sized)

        def attend(q: np.ndarray, k: np.ndarray, v: np.ndarray) -> np.ndarray:
            out = np.empty(view.y.shape, np.float32)
            kernels = cpu().kernels if has_pool(q) else reference
            kernels.attend_to_cache(*self._arguments(view, q, k, v, out))
            return out

        return attend, node.inputs, node.outputs


def until_last_attention(graph: Graph) -> Graph:
    """Return the part of the graph that fills the cache. The nodes keep their numbers."""
    last = max(
        (i for i, node in enumerate(graph.nodes) if node.op == "Attention"), default=len(graph.nodes) - 1
    )
    return dataclasses.replace(
        graph, nodes=graph.nodes[: last + 1], outputs=graph.nodes[last].outputs[0], conditions=[]
    )
