"""The record of one recurrent layer and direction, with or without the sequences' lengths."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from minilow.core.configuration import using_config
from minilow.core.variable import as_variable
from minilow.functions.recurrence import PaddedRecurrence, Recurrence, Side
from minilow.functions.time_steps import Schedule
from minilow.inference.graph.lengths import may_equal, quotient
from minilow.inference.graph.nodes import INTEGERS, FrozenStep, Spec, flag, require
from minilow.inference.records import integers
from minilow.inference.records.base import (
    Record,
    Work,
    float_dtype,
    kernel_of,
    never,
    precision_of,
    quantizer_of,
)
from minilow.kernels.reference.cells import GATES
from minilow.quantizers.base import active
from minilow.quantizers.precision import FORWARD_SLOTS, Precision
from minilow.utils.arguments import choice


def has_lengths(step: FrozenStep) -> bool:
    """Return whether its last input is those."""
    return "padded" in step.settings and flag(step, "padded")


def parts(step: FrozenStep, inputs: Any) -> tuple[Any, Any, list[Any]]:
    """Split the inputs into x, the states, and (W, b) for the products of x and of the hidden state."""
    states = 2 if step.settings["cell"] == "lstm" else 1
    per_side = 2 if flag(step, "biased") else 1
    inputs = inputs[:-1] if has_lengths(step) else inputs
    require(len(inputs) == 1 + states + 2 * per_side, f"it must have {1 + states + 2 * per_side} inputs")
    sides = inputs[-2 * per_side : -per_side], inputs[-per_side:]
    return inputs[0], inputs[1 : 1 + states], [side if per_side == 2 else (side[0], None) for side in sides]


def _precisions(step: FrozenStep, inputs: Any) -> list[Precision]:
    sides, described = parts(step, inputs)[2], step.settings["precisions"]
    require(len(described) == 2, "it must have two precisions")
    return [precision_of(settings, FORWARD_SLOTS, W) for settings, (W, _) in zip(described, sides)]


def _shape(step: FrozenStep, *inputs: Spec) -> list[Spec]:
    gates, precisions = GATES[choice("cell", step.settings["cell"], GATES)], _precisions(step, inputs)
    x, states, sides = parts(step, inputs)
    sides = [(integers.check_weight(W, p.weight, -1), b) for p, (W, b) in zip(precisions, sides)]
    flag(step, "reverse")
    dtypes = [float_dtype(spec) for spec in (x, *states, *sides[0], *sides[1]) if spec]
    (rows, features), (batch, size) = x.shape, states[0].shape
    require(quotient(rows, batch) and states[0] == states[-1], "the states must have a row for each sequence")
    lengths = inputs[-1]
    fits = not has_lengths(step) or (lengths.dtype in INTEGERS and may_equal(lengths.shape, (batch,)))
    require(fits, "the lengths must be an integer for each sequence")
    fast = all(precision.accumulate != "ordered" for precision in precisions)
    require(fast or "float64" not in dtypes, "the ordered engine takes no float64")
    for (W, b), depth, side in zip(sides, (features, size), step.settings["precisions"]):
        width = gates * size
        require(W.shape == (width, depth), f"a weight must have shape {(width, depth)}, got {W.shape}")
        require(b is None or b.shape == (width,), f"each bias must have shape {(width,)}")
        for slot, shape in zip(FORWARD_SLOTS, ((rows, depth), W.shape, (rows, width))):
            quantizer_of(side[slot], Spec(shape, x.dtype), -1)
    return [Spec((rows, size), x.dtype), *(Spec(h.shape, x.dtype) for h in states)]


def _run(step: FrozenStep, *specs: Spec) -> Callable[..., Any]:
    precisions = _precisions(step, specs)

    def side(precision: Precision, W: Any, b: Any) -> Side:
        precision, W = integers.as_arguments(precision, W, -1)
        return Side(precision, as_variable(W), None if b is None else as_variable(b))

    def run(*values: Any) -> list[np.ndarray]:
        x, states, weights = parts(step, values)
        cell, reverse, batch = step.settings["cell"], step.settings["reverse"], len(states[0])
        function = Recurrence(cell, Schedule(len(x) // batch, batch), reverse)
        if has_lengths(step):
            function = PaddedRecurrence(cell, as_variable(values[-1]), reverse)
        sides = (side(precision, *pair) for precision, pair in zip(precisions, weights))
        with using_config("train", False), using_config("enable_backprop", False):
            results = function.apply(as_variable(x), [as_variable(h) for h in states], *sides)
        return [y.array for y in results]

    return run


def _work(call: Any) -> Work:
    function, x = call.function, call.inputs[0].array
    precision, weights = function.sides[0].precision, tuple(side.weight for side in function.sides)
    quantizers = map(active, (precision.input, precision.weight))
    bits = tuple(8 * x.itemsize if q is None else q.bits for q in quantizers)
    macs = len(x) * sum(call.inputs[at].array.size for at in weights)
    return Work(kernel_of(function.products[0]), bits, weights, macs, over_time=True)


_SETTINGS = ("cell", "reverse", "biased", "precisions")
RECORDS = [
    Record(
        "Recurrence",
        Recurrence,
        _SETTINGS,
        _shape,
        separable=never,
        run=_run,
        work=_work,
        reads=[integers.ENCODED],
        rounds_inside=True,
        optional=["padded"],
    ),
    Record(None, PaddedRecurrence, work=_work),
]
