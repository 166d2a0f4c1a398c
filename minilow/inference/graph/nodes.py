"""A frozen model as data: a list of nodes that read and write numbered values."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from minilow.core.specs import Spec
from minilow.datasets.tokenizer import Tokenizer
from minilow.inference.graph.expressions import Expression, lengths_in

# A value above LARGE elements may be at most MAX_GROWTH times the inputs, outputs and constants together.
LARGE, MAX_GROWTH = 2**26, 256
MAX_CONSTANT = 2**28  # elements of one weight
# The dense and convolutional layers, whose weights are their second input or one of their arrays.
PRODUCTS = ("BitLinear", "BitConvolution", "Linear", "Convolution2D")

Shade = float | tuple[float, ...]  # one value for all the channels, or one for each
Pixels = tuple[Shade, Shade]  # black and white


@dataclass(eq=False)
class Node:
    """One use of the operation named `op`. `settings` holds what JSON can, and `layer` is its link's path.

    `lengths` names the numbers among the settings that follow the inputs' sizes; see `following.py`.
    """

    op: str
    inputs: list[int]
    outputs: list[int]
    settings: dict[str, Any] = field(default_factory=dict)
    arrays: dict[str, np.ndarray] = field(default_factory=dict)
    layer: str = ""
    lengths: list[dict[str, Any]] = field(default_factory=list)

    def __str__(self) -> str:
        return f"{self.op} {self.layer}".strip()

    @property
    def reads(self) -> list[int]:
        """The values that it needs, or needs the lengths of."""
        return [*self.inputs, *(value for length in self.lengths for value, _ in lengths_in(length["value"]))]


class Condition(NamedTuple):
    """A comparison of lengths that must hold at every call, and the 'file.py:line' that it comes from."""

    test: Expression
    place: str


@dataclass
class Graph:
    """The inputs, whose shapes leave out the batch axis, are the values 0, 1, ...

    `outputs` is the number of a value, or a list of such outputs. `dynamic` is empty, or has for each input
    the axes that may take other lengths than these. `pixels` and `classes` are those of `freeze`.
    """

    inputs: list[Spec]
    nodes: list[Node]
    outputs: Any
    dynamic: list[list[int]] = field(default_factory=list)
    pixels: Pixels | None = None
    classes: list[str] | None = None
    conditions: list[Condition] = field(default_factory=list)
    tokenizer: Tokenizer | None = None

    @property
    def roots(self) -> list[int]:
        """The values that must stay: the outputs, and those whose lengths a condition reads."""
        read = (value for condition in self.conditions for value, _ in lengths_in(condition.test))
        return [*leaves(self.outputs), *read]

    @property
    def constants(self) -> dict[int, Node]:
        """The nodes with no inputs, by the value that each gives."""
        return makers_of(node for node in self.nodes if not node.inputs)

    def prune(self) -> None:
        """Drop the nodes that no output depends on."""
        self.nodes = needed(self.nodes, self.roots)


def makers_of(nodes: Iterable[Node]) -> dict[int, Node]:
    """Return the node that makes each value."""
    return {value: node for node in nodes for value in node.outputs}


def leaves(tree: Any) -> Iterator[Any]:
    """Yield what nested lists and tuples hold."""
    if isinstance(tree, (list, tuple)):
        for branch in tree:
            yield from leaves(branch)
    else:
        yield tree


def mapped(change: Callable[[Any], Any], tree: Any) -> Any:
    """Return nested lists and tuples as tuples, with `change` applied to what they hold."""
    if isinstance(tree, (list, tuple)):
        return tuple(mapped(change, branch) for branch in tree)
    return change(tree)


def needed(nodes: list[Any], outputs: Any) -> list[Any]:
    """Return, in order, the nodes or traced calls that `outputs` depend on."""
    values, kept = set(leaves(outputs)), []
    for node in reversed(nodes):
        if values.intersection(node.outputs):
            values.update(node.reads)
            kept.append(node)
    return kept[::-1]
