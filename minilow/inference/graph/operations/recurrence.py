"""One recurrent layer and direction, as a frozen model holds it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from minilow.core.configuration import using_config
from minilow.core.operation import Operation
from minilow.core.specs import ENCODED, Spec
from minilow.core.variable import as_variable
from minilow.functions.checks import check_bias, check_integers
from minilow.functions.quantized_product import as_arguments, check_operands
from minilow.functions.recurrence import PaddedRecurrence, Recurrence, Side
from minilow.functions.time_steps import Schedule
from minilow.kernels.reference.cells import GATES
from minilow.quantizers import stored
from minilow.quantizers.precision import FORWARD_SLOTS, Precision
from minilow.utils.arguments import choice, floating, require
from minilow.utils.lengths import may_equal, quotient


@dataclass(eq=False)
class RecurrentLayer(Operation, name="Recurrence"):
    """Its inputs are x, the states, W and any b for each of two products, and if `padded` the lengths.

    `precisions` describes those of x's product and of the hidden state's.
    """

    packed_inputs = (ENCODED,)
    rounds_inside = True
    cell: str
    reverse: bool
    biased: bool
    precisions: list[dict[str, Any]]
    padded: bool = False

    def parts(self, inputs: Sequence[Any]) -> tuple[Any, Sequence[Any], list[tuple[Any, Any]]]:
        """Split the inputs into x, the states, and (W, b or None) for each product."""
        first = 3 if self.cell == "lstm" else 2
        per_side = 2 if self.biased else 1
        count = first + 2 * per_side + self.padded
        require(len(inputs) == count, f"it must have {count} inputs")
        sides = [(inputs[at], inputs[at + 1] if self.biased else None) for at in (first, first + per_side)]
        return inputs[0], inputs[1:first], sides

    def rebuilt_precisions(self) -> list[Precision]:
        require(len(self.precisions) == 2, "it must have two precisions")
        for described in self.precisions:
            require(
                set(described) == {*FORWARD_SLOTS, "accumulate"}, f"a precision must have {FORWARD_SLOTS}"
            )
        return [stored.rebuild_precision(**described) for described in self.precisions]

    def infer(self, *inputs: Spec) -> list[Spec]:
        x, states, sides = self.parts(inputs)
        rows, features = x.shape
        batch, size = states[0].shape
        width = GATES[choice("cell", self.cell, GATES)] * size
        floating(h=states[0])
        is_whole = rows == 0 or quotient(rows, batch)
        require(is_whole and states[0] == states[-1], "the states must have a row for each sequence")
        if self.padded:
            check_integers("lengths", inputs[-1])
            require(may_equal(inputs[-1].shape, (batch,)), "there must be a length for each sequence")
        wide = any(spec.dtype == "float64" for spec in inputs)
        for (W, b), depth, precision in zip(sides, (features, size), self.rebuilt_precisions()):
            require(W.shape == (width, depth), f"a weight must have shape {(width, depth)}, got {W.shape}")
            require(not wide or precision.accumulate != "ordered", "the ordered engine takes no float64")
            floating(b=b)
            check_bias(b, W)
            check_operands(precision, x._replace(shape=(rows, depth)), W, (-1, -1))
            stored.check_input(precision.output, Spec((rows, width), x.dtype), -1)
        return [Spec((rows, size), x.dtype), *(Spec(h.shape, x.dtype) for h in states)]

    def prepare(self, *inputs: Spec) -> Callable[..., list[np.ndarray]]:
        precisions = self.rebuilt_precisions()

        def run(*values: Any) -> list[np.ndarray]:
            x, states, weights = self.parts(values)
            if self.padded:
                function: Recurrence = PaddedRecurrence(self.cell, as_variable(values[-1]), self.reverse)
            else:
                batch = len(states[0])
                function = Recurrence(self.cell, Schedule(len(x) // batch, batch), self.reverse)
            sides = []
            for precision, (W, b) in zip(precisions, weights):
                precision, W = as_arguments(precision, W, -1)
                sides.append(Side(precision, as_variable(W), None if b is None else as_variable(b)))
            with using_config("train", False), using_config("enable_backprop", False):
                results = function.apply(as_variable(x), [as_variable(h) for h in states], *sides)
            return [y.array for y in results]

        return run

    def is_separable(self, *inputs: Spec) -> bool:
        return False
