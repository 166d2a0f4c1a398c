"""A checked graph as a function of inputs of one shape: native plans, and the other nodes one by one."""

from __future__ import annotations

import collections
import itertools
import threading
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np

from minilow.core.specs import ENCODED
from minilow.functions.quantized_product import Product
from minilow.inference.graph.checking import Sized
from minilow.inference.graph.nodes import PRODUCTS, Graph, Node, leaves, mapped
from minilow.inference.graph.operations import constant_value, operation_of
from minilow.inference.graph.views import NodeView
from minilow.inference.runtime.arena import Arena
from minilow.inference.runtime.fixed_products import with_fixed_weights
from minilow.inference.runtime.lowering import LOWERINGS, lowering_of
from minilow.inference.runtime.planner import Planner
from minilow.inference.runtime.runner import Runner
from minilow.kernels.device import caches
from minilow.kernels.device.dispatch import cpu

Action = tuple[Callable[..., Any], list[int], list[int]]  # a function, its inputs and its outputs
KEPT_SHAPES = 64


class Recent:
    """What `make` gave for the keys that were last asked for. Several threads may ask at once."""

    def __init__(self, count: int) -> None:
        self.count, self.lock = count, threading.Lock()
        self.kept: collections.OrderedDict[Any, Any] = collections.OrderedDict()

    def __call__(self, key: Any, make: Callable[[], Any]) -> Any:
        with self.lock:
            if key in self.kept:
                self.kept.move_to_end(key)
                return self.kept[key]
        value = make()
        with self.lock:
            self.kept[key] = value
            if len(self.kept) > self.count:
                self.kept.popitem(last=False)
        return value


class Compiler:
    """Makes the programs of a graph for the current kernel family. They share its weights and its arenas."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.makers = {value: node for node in graph.nodes for value in node.outputs}
        self.constants = {value for value, node in self.makers.items() if not node.inputs}
        self.last_readers = {x: i for i, node in enumerate(graph.nodes) for x in node.inputs}
        self.last_readers |= dict.fromkeys(leaves(graph.outputs), len(graph.nodes))
        self.weights: dict[Any, Any] = {}
        self.arenas: list[Arena] = []
        # What does not change with the input's size is prepared once, as a transformer's cache grows.
        self.parts: dict[Any, Recent] = collections.defaultdict(lambda: Recent(KEPT_SHAPES))
        caches.register(self, Compiler.clear)

    def clear(self) -> None:
        """Drop the plans, the layouts of weights and the idle arenas."""
        self.parts.clear()
        self.arenas.clear()
        self.weights = {}

    def once(self, key: Any, make: Callable[[], Any]) -> Any:
        weights = self.weights  # which `clear` may replace meanwhile
        return weights[key] if key in weights else weights.setdefault(key, make())

    def runs(self, sized: Sized) -> list[tuple[bool, list[int]]]:
        """Cut the nodes, by number, into runs that are native and runs that are not."""
        lowerings = {i: self._lowering(i, sized) for i, node in enumerate(sized.nodes) if node.inputs}
        runs = (list(run) for _, run in itertools.groupby(lowerings, lambda i: lowerings[i] is None))
        return [(any(lowerings[i] and lowerings[i].computes for i in run), run) for run in runs]

    def _lowering(self, i: int, sized: Sized) -> Any:
        node, specs = sized.nodes[i], sized.specs
        if node.op not in LOWERINGS or cpu().family == "reference":
            return None
        key = tuple(specs[x] for x in (*node.inputs, *node.outputs)), _followed(node)
        return self.parts[i, "lowering"](key, lambda: lowering_of(NodeView(node, specs, self.makers)))

    def program(self, sized: Sized) -> Callable[..., Any]:
        actions: list[Action] = []
        for native, run in self.runs(sized):
            actions += [self._planned(run, sized)] if native else [self._unplanned(i, sized) for i in run]
        return self._function(actions, list(range(len(self.graph.inputs))), self.graph.outputs)

    def by_layers(self, sized: Sized) -> list[tuple[list[int], Action]]:
        """Return the program in pieces, each with the numbers of its nodes. A product starts a new one."""
        pieces: list[tuple[list[int], Action]] = []
        for native, run in self.runs(sized):
            starts = [k for k, i in enumerate(run) if not (k and native) or sized.nodes[i].op in PRODUCTS]
            for part in (run[start:end] for start, end in itertools.pairwise([*starts, None])):
                pieces.append(
                    (part, self._planned(part, sized) if native else self._unplanned(part[0], sized))
                )
        return pieces

    def _constant(self, value: int) -> Any:
        def make() -> Any:
            made = constant_value(self.makers[value])
            if isinstance(made, np.ndarray):
                made.flags.writeable = False
            return made

        return self.once(value, make)

    def _unplanned(self, i: int, sized: Sized) -> Action:
        node, specs = sized.nodes[i], [sized.specs[x] for x in sized.nodes[i].inputs]

        def make() -> Action:
            operation, (x, *others) = operation_of(node), node.inputs
            only_x_varies = x not in self.constants and self.constants.issuperset(others)
            fixed = isinstance(operation, Product) and only_x_varies and specs[1].dtype == ENCODED
            if fixed and (run := with_fixed_weights(operation, specs[0], *map(self._constant, others))):
                return run, [x], node.outputs
            return operation.prepare(*specs), node.inputs, node.outputs

        return self.parts[i]((tuple(x.shape[1:] for x in specs), _followed(node)), make)  # for any batch

    def _planned(self, run: list[int], sized: Sized) -> Action:
        nodes, threads = [sized.nodes[i] for i in run], cpu().threads
        made = [node.outputs[0] for node in nodes]
        read = dict.fromkeys(x for node in nodes for x in node.inputs)
        inputs = sorted(read.keys() - made - self.constants)
        outputs = [y for y in made if self.last_readers.get(y, 0) > run[-1]]
        if not outputs:  # as in a file with nodes that nothing reads
            return lambda: None, [], []

        def make() -> Action:
            specs = {value: sized.specs[value] for value in (*read, *made)}
            lowerings = [
                (NodeView(sized.nodes[i], sized.specs, self.makers), self._lowering(i, sized)) for i in run
            ]
            planner = Planner(lowerings, specs, outputs, range(len(self.graph.inputs)), self.once)
            plan, sources = planner.plan(threads), [inputs.index(x) for x, _ in planner.entries]
            compiler, few = (
                weakref.proxy(self),
                Sized({i: sized.nodes[i] for i in run}, specs),
            )  # with no cycle

            def by_nodes(*values: Any) -> Any:
                actions = [compiler._unplanned(i, few) for i in run]
                results = compiler._function(actions, inputs, outputs, own=False)(*values)
                return results if len(outputs) > 1 else results[0]

            return (
                Runner(plan, self.arenas, sources, [specs[y] for y in outputs], by_nodes),
                inputs,
                outputs,
            )

        shapes = tuple(sized.specs[value] for value in (*inputs, *made))
        return self.parts[run[0], run[-1]]((shapes, threads, *map(_followed, nodes)), make)

    def _function(
        self, actions: list[Action], inputs: list[int], results: Any, own: bool = True
    ) -> Callable[..., Any]:
        if len(actions) == 1 and actions[0][1:] == (inputs, [results]) and isinstance(actions[0][0], Runner):
            return actions[0][0]
        read = (*(x for _, values, _ in actions for x in values), *leaves(results))
        constants = {x: self._constant(x) for x in read if x in self.constants}
        last_reader = {value: i for i, (_, values, _) in enumerate(actions) for value in values}
        last_reader |= dict.fromkeys(leaves(results), -1)
        spent = [{x for x in values if last_reader[x] == i} for i, (_, values, _) in enumerate(actions)]

        def function(*arrays: np.ndarray) -> Any:
            values = constants | dict(zip(inputs, arrays))
            with np.errstate(all="ignore"):  # as the kernels do; a model may take log(0) and then drop it
                for (run, reads, outputs), done in zip(actions, spent):
                    y = run(*[values[value] for value in reads])
                    values.update(zip(outputs, y if len(outputs) > 1 else (y,)))
                    for value in done:
                        del values[value]
            return mapped(lambda value: _own(values[value]) if own else values[value], results)

        return function


def _followed(node: Node) -> str:
    """Return what tells apart the settings that a node has at different sizes."""
    return repr(node.settings) if node.lengths else ""


def _own(y: np.ndarray) -> np.ndarray:
    return y if y.flags.writeable else y.copy()
