"""A step together with what is known of its values before any call."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from minilow.core.specs import Spec
from minilow.inference.graph.nodes import FrozenStep
from minilow.inference.graph.operations import constant_value, operation_of
from minilow.kernels.window import Window
from minilow.utils.lengths import Shape


class StepView:
    """A step at one input shape.

    Attributes:
        inputs: The specs of all the step's inputs, of which `x` is the first. `y` is the first output's.
        makers: For each input, the step of the constant that it is, or None.
        varying: The values that it reads and that are no constants.
        follows: The operation that makes x, or None for an input.
        holds_bytes: Whether x was uint8 a step ago.
    """

    def __init__(self, step: FrozenStep, specs: dict[int, Spec], makers: dict[int, FrozenStep]) -> None:
        self.step, self.settings, self.arrays = step, step.settings, step.arrays
        self.inputs = [specs[x] for x in step.inputs]
        before = [makers.get(x) for x in step.inputs]
        self.makers: list[Any] = [None if maker is None or maker.inputs else maker for maker in before]
        self.varying = [x for x, maker in zip(step.inputs, self.makers) if maker is None]
        first = before[0]
        self.follows = first.op if first else None
        self.holds_bytes = first and first.op == "Cast" and specs[first.inputs[0]].dtype == "uint8"
        self.source, self.result = step.inputs[0], step.outputs[0]
        self.x, self.y = self.inputs[0], specs[self.result]

    @functools.cached_property
    def operation(self) -> Any:
        return operation_of(self.step)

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
