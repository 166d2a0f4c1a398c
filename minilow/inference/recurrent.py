"""The step of one recurrent layer and direction, over sequences of one length."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from minilow.configuration import using_config
from minilow.functions.recurrence import SLOTS, Recurrence, Side
from minilow.functions.time_steps import Schedule
from minilow.inference import formats
from minilow.inference.graph import FLOATS, Operation, Spec, Step, flag, require
from minilow.kernels.reference.cells import GATES
from minilow.quantizers.precision import Precision
from minilow.utils.arguments import choice
from minilow.variable import as_variable


def _parts(step: Step, inputs: Any) -> tuple[Any, Any, list[Any]]:
    """Split the inputs into x, the states, and (W, b) for the products of x and of the hidden state."""
    first, width = 2 + (step.settings["cell"] == "lstm"), 1 + flag(step, "biased")
    require(len(inputs) == first + 2 * width, f"it must have {first + 2 * width} inputs")
    sides = [(*inputs[at : at + width], None)[:2] for at in (first, first + width)]
    return inputs[0], inputs[1:first], sides


def _precisions(step: Step) -> list[Precision]:
    return [
        Precision(**{slot: formats.rebuild(side[slot]) for slot in SLOTS}, accumulate=side["accumulate"])
        for side in step.settings["precisions"]
    ]


def _infer(step: Step, *inputs: Spec) -> list[Spec]:
    gates, precisions = GATES[choice("cell", step.settings["cell"], GATES)], _precisions(step)
    x, states, sides = _parts(step, inputs)
    flag(step, "reverse")
    dtypes = [choice("the inputs' dtype", spec.dtype, FLOATS) for spec in inputs]
    (rows, features), (batch, size) = x.shape, states[0].shape
    require(rows % batch == 0 and states[0] == states[-1], "the states must have a row for each sequence")
    fast = all(precision.accumulate == "fast" for precision in precisions)
    require(fast or "float64" not in dtypes, "the ordered engine takes no float64")
    require(len(precisions) == 2, "it must have two precisions")
    for (W, b), depth, side in zip(sides, (features, size), step.settings["precisions"]):
        width = gates * size
        require(W.shape == (width, depth), f"a weight must have shape {(width, depth)}, got {W.shape}")
        require(b is None or b.shape == (width,), f"each bias must have shape {(width,)}")
        for slot, shape in zip(SLOTS, ((rows, depth), W.shape, (rows, width))):
            formats.checked_quantizer(side[slot], Spec(shape, x.dtype), -1)
    return [Spec((rows, size), x.dtype), *(Spec(h.shape, x.dtype) for h in states)]


def _prepare(step: Step, *specs: Spec) -> Callable[..., Any]:
    precisions = _precisions(step)

    def run(*arrays: np.ndarray) -> list[np.ndarray]:
        x, states, sides = _parts(step, [as_variable(array) for array in arrays])
        schedule = Schedule(len(x) // len(states[0]), len(states[0]))
        function = Recurrence(step.settings["cell"], schedule, step.settings["reverse"])
        with using_config("train", False), using_config("enable_backprop", False):
            results = function.apply(x, states, *(Side(p, *side) for p, side in zip(precisions, sides)))
        return [y.array for y in results]

    return run


RECURRENT = {
    "Recurrence": Operation(
        ("cell", "reverse", "biased", "precisions"), _infer, _prepare, separable=lambda step, *specs: False
    )
}
