"""A node together with what is known of its values before any call."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from minilow.core.specs import Spec
from minilow.inference.graph.nodes import Node
from minilow.inference.graph.operations import constant_value, operation_of
from minilow.kernels.window import Window
from minilow.utils.lengths import Shape


class NodeView:
    """A node at one input shape.

    Attributes:
        inputs: The specs of all the node's inputs, of which `x` is the first. `y` is the first output's.
        sources: The numbers of its inputs, of which `source` is the first. `results` are its outputs'.
        makers: For each input, the node of the constant that it is, or None.
        varying: The values that it reads and that are no constants.
        follows: The operation that makes x, or None for an input.
        holds_bytes: Whether x was uint8 before a cast.
    """

    def __init__(self, node: Node, specs: dict[int, Spec], makers: dict[int, Node]) -> None:
        self.graph_node = node
        self.op, self.layer = node.op, node.layer
        self.settings, self.arrays = node.settings, node.arrays
        self.sources, self.results = node.inputs, node.outputs
        self.inputs = [specs[x] for x in node.inputs]
        before = [makers.get(x) for x in node.inputs]
        self.makers: list[Any] = [None if maker is None or maker.inputs else maker for maker in before]
        self.varying = [x for x, maker in zip(node.inputs, self.makers) if maker is None]
        first = before[0]
        self.follows = first.op if first else None
        self.holds_bytes = (
            first is not None and first.op == "Cast" and specs[first.inputs[0]].dtype == "uint8"
        )
        self.source, self.result = node.inputs[0], node.outputs[0]
        self.x, self.y = self.inputs[0], specs[self.result]

    @functools.cached_property
    def operation(self) -> Any:
        return operation_of(self.graph_node)

    def window(self, *ksize: Shape) -> Window:
        """Return the window of a pooling or, given `ksize`, of a convolution."""
        return self.operation.window(self.x.shape[2:], *ksize)

    @property
    def only_x_varies(self) -> bool:
        return self.makers[0] is None and None not in self.makers[1:]

    def constant(self, position: int) -> Any:
        """Return the value of a constant input, which is decoded afresh."""
        return constant_value(self.makers[position])

    def vector(self, position: int) -> Any:
        """Return a constant input as a float32 vector, or None if there are not so many inputs."""
        return np.ravel(self.constant(position)).astype(np.float32) if position < len(self.inputs) else None
