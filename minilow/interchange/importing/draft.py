"""A network while it is being rewritten, and the search for patterns of nodes in it."""

from __future__ import annotations

import collections
import itertools
import math
import re
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping
from typing import Any

import numpy as np

from minilow.core.link import Link
from minilow.core.specs import DTYPES, Spec
from minilow.core.variable import Parameter
from minilow.inference.graph.nodes import LARGE, MAX_CONSTANT, MAX_GROWTH, needed
from minilow.interchange.importing.running import MEMBER, NodeList, evaluate, free_of_data, naming
from minilow.interchange.network import Network, NetworkNode
from minilow.utils.arguments import require

# A rule returns the node that takes the place of the given one, or None to leave it.
Rule = Callable[["Draft", NetworkNode], NetworkNode | None]
# A name stands for any value, a number for that constant, and (op, *patterns) for the result of a node.
Pattern = str | float | tuple[Any, ...]
Found = dict[str, str]


class Draft:
    """The nodes that are left to run, and the constants, links and parameters that came of the others.

    Attributes:
        makers: The node that makes each value. That of a constant has run already.
        specs: The shape and dtype of each value on an example, once there has been one.
        readers: How many nodes and outputs read each value, before the current pass.
        free: The values that come from constants and shapes alone, likewise.
        shared: Values by any key, so that a rule makes one only once.
        limit: The most elements that one value may have.
    """

    def __init__(self, network: Network, reserved: Collection[str]) -> None:
        self.network, self.reserved = network, reserved
        self.nodes = needed(network.nodes, network.outputs)
        self.constants = dict(network.constants)
        self.makers: dict[str, NetworkNode] = {}
        self.specs: dict[str, Spec] = {}
        self.members: dict[str, Link | Parameter] = {}
        self.shared: dict[Hashable, str] = {}
        self.warnings: list[str] = []
        self.has_open_axes = True
        sizes = [x.size for x in self.constants.values()]
        sizes += [math.prod(n or 1 for n in shape[1:]) for shape, _ in network.inputs.values()]
        self.limit = min(max(LARGE, MAX_GROWTH * sum(sizes)), max(MAX_CONSTANT, *sizes))
        self._room = self.limit + 8 * sum(sizes)  # for all the constants that are computed
        self._numbers = itertools.count()

    def rewrite(self, rules: Mapping[str, Rule], unfolded: Collection[str] = ()) -> None:
        """Apply the rules to each node. One that reads only constants then runs, unless `unfolded`."""
        nodes, self.nodes = self.nodes, []
        self.readers = collections.Counter(
            [*self.network.outputs, *(x for node in nodes for x in node.reads)]
        )
        self.free = free_of_data(self.constants, nodes)
        self._rules, self._unfolded = rules, (MEMBER, *unfolded)
        for self._current in nodes:
            with naming(self._current):
                self.add(self._current)
        self.nodes = needed(self.nodes, self.network.outputs)

    def skip_copies(self) -> None:
        """Have the readers of a node that changes nothing read its input, so that it hides no pattern."""
        sources: dict[str, str] = {}
        for i, node in enumerate(self.nodes):
            node = self.nodes[i] = node._replace(reads=[sources.get(name, name) for name in node.reads])
            x, y = node.reads[0], node.outputs[0]
            is_same = (
                x in self.specs and self.specs[x] == self.specs.get(y) and self.specs[x].dtype in DTYPES
            )  # lengths have none
            if node.op in ("Identity", "Dropout", "Cast", "CastLike") and is_same:
                sources[y] = x
        self.nodes = needed(self.nodes, self.network.outputs)

    def add(self, node: NetworkNode) -> None:
        """Add a node before the current one, as the rules leave it."""
        new = self._rules[node.op](self, node) if node.op in self._rules else None
        if new and new.op != node.op:
            return self.add(new)
        node = new or node
        self.makers |= dict.fromkeys(filter(None, node.outputs), node)
        if node.op in self._unfolded or not all(name in self.constants for name in filter(None, node.reads)):
            return self.nodes.append(node)
        results = evaluate(node, [self.constants.get(name) for name in node.reads])
        for name, y in zip(node.outputs, results):
            assert isinstance(y, np.ndarray)
            self.constants[name] = np.array(y.tolist()) if y.dtype == object else y
            self._room -= y.size if y.base is None else 0
        require(self._room >= 0, "the constants that the file computes are far larger than the file")

    def emit(self, op: str, *inputs: Any, **attributes: Any) -> str:
        """`add` a node with one result, and return that. An input may be an array."""
        name = self.new_name()
        self.add(NetworkNode(op, self._current.name, self._names(inputs), [name], attributes))
        return name

    def replace(self, node: NetworkNode, op: str, *inputs: Any, **attributes: Any) -> NetworkNode:
        """Return another node with the same name and outputs."""
        return NetworkNode(op, node.name, self._names(inputs), node.outputs, attributes)

    def new_name(self) -> str:
        return f"{self._current.name}\0{next(self._numbers)}"

    def _names(self, inputs: tuple[Any, ...]) -> list[str]:
        names = []
        for x in inputs:
            names.append(x if isinstance(x, str) else self.new_name())
            if not isinstance(x, str):
                self.constants[names[-1]] = np.asarray(x)
                self.makers[names[-1]] = self._current._replace(op="")  # which only `origin` follows
        return names

    def settings(self, names: list[str]) -> list[Any]:
        """Return the arrays of inputs that have to be constants, with None for any that are left out."""
        for name in filter(None, names):
            require(name in self.constants, f"its input {name!r} must be a constant")
        return [self.constants.get(name) for name in names]

    def shape(self, name: str) -> tuple[int, ...]:
        return self.constants[name].shape if name in self.constants else self.specs[name].shape

    def maker(self, name: str, op: str) -> NetworkNode | None:
        """Return the node that makes a value, if it is of this kind."""
        node = self.makers.get(name)
        return node if node and node.op == op and name == node.outputs[0] else None

    def scalar(self, name: str) -> float | None:
        """Return the value of a constant with one element, or None for any other."""
        x = self.constants.get(name)
        return float(x.item()) if x is not None and x.size == 1 else None

    def match(self, pattern: Pattern, node: NetworkNode) -> Found | None:
        """Return the value of each name in a pattern that ends in this node, or None.

        An op may be written 'name=Op', to name its result as well.
        """
        self.makers[node.outputs[0]] = node
        return next(self._matches(pattern, node.outputs[0], {}), None)

    def _matches(self, pattern: Pattern, value: str, found: Found) -> Iterator[Found]:
        if isinstance(pattern, str):
            if found.get(pattern, value) == value:
                yield found | {pattern: value}
        elif not isinstance(pattern, tuple):
            number = self.scalar(value)
            if (
                number is not None
                and math.isclose(number, pattern, rel_tol=1e-6)
                and not self.constants[value].shape[1:]
            ):
                yield found
        else:
            name, _, op = pattern[0].rpartition("=")
            node = self.maker(value, op)
            if (
                node is None
                or len(node.reads) < len(pattern) - 1
                or (name and found.get(name, value) != value)
            ):
                return
            for reads in (node.reads, node.reads[::-1]) if op in ("Add", "Mul") else (node.reads,):
                partial = [found | {name: value} if name else found]
                for part, read in zip(pattern[1:], reads):
                    partial = [more for each in partial for more in self._matches(part, read, each)]
                yield from partial

    def origin(self, name: str) -> str:
        """Return the constant of the file from which a constant was computed."""
        while name in self.makers and self.makers[name].reads and self.makers[name].op != "Identity":
            name = self.makers[name].reads[0]
        return name

    def hold(self, member: Link | Parameter, node: NetworkNode, weights: Collection[str] = ()) -> str:
        """Give the model a member, and return its name: 'fc' if a weight is 'fc.weight', else the node's."""
        owners = (re.fullmatch(r"(.+)\.(weight|bias)(_quantized)?", self.origin(name)) for name in weights)
        names = [*(owner[1] for owner in owners if owner), node.name, f"{node.name}_{len(self.members)}"]
        if isinstance(member, Parameter):
            names[:0] = map(self.origin, weights)
        for name in itertools.chain(names, map("{}_{}".format, itertools.repeat(node.op), itertools.count())):
            path = re.sub(r"\W+", "_", name.partition("\0")[0]).strip("_")
            if path and path not in self.members and path not in self.reserved:
                break
        self.members[path] = member
        return path

    def warn(self, message: str) -> None:
        self.warnings.append(f"{self._current.op} node {self._current.name!r}: {message}")

    def node_list(self) -> NodeList:
        return NodeList(list(self.network.inputs), self.constants, self.nodes, self.network.outputs)
