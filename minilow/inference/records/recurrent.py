"""The record of one recurrent layer and direction, over sequences of one length."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from minilow.configuration import using_config
from minilow.functions.recurrence import Recurrence, Side
from minilow.functions.time_steps import Schedule
from minilow.inference.graph import FrozenStep, Spec, flag, require
from minilow.inference.lengths import quotient
from minilow.inference.records.base import Record, Work, float_dtype, never, quantizer_of
from minilow.inference.records.constants import stored_weight
from minilow.kernels.reference.cells import CELLS, GATES
from minilow.quantizers import stored
from minilow.quantizers.base import active
from minilow.quantizers.precision import FORWARD_SLOTS, Precision
from minilow.utils.arguments import choice
from minilow.variable import as_variable


def _parts(step: FrozenStep, inputs: Any) -> tuple[Any, Any, list[Any]]:
    """Split the inputs into x, the states, and (W, b) for the products of x and of the hidden state."""
    states = 2 if step.settings["cell"] == "lstm" else 1
    per_side = 2 if flag(step, "biased") else 1
    require(len(inputs) == 1 + states + 2 * per_side, f"it must have {1 + states + 2 * per_side} inputs")
    sides = inputs[-2 * per_side : -per_side], inputs[-per_side:]
    return inputs[0], inputs[1 : 1 + states], [side if per_side == 2 else (side[0], None) for side in sides]


def _precisions(step: FrozenStep) -> list[Precision]:
    return [
        Precision(**{slot: quantizer_of(side[slot]) for slot in FORWARD_SLOTS}, accumulate=side["accumulate"])
        for side in step.settings["precisions"]
    ]


def _shape(step: FrozenStep, *inputs: Spec) -> list[Spec]:
    gates, precisions = GATES[choice("cell", step.settings["cell"], GATES)], _precisions(step)
    x, states, sides = _parts(step, inputs)
    flag(step, "reverse")
    dtypes = [float_dtype(spec) for spec in inputs]
    (rows, features), (batch, size) = x.shape, states[0].shape
    require(quotient(rows, batch) and states[0] == states[-1], "the states must have a row for each sequence")
    fast = all(precision.accumulate == "fast" for precision in precisions)
    require(fast or "float64" not in dtypes, "the ordered engine takes no float64")
    require(len(precisions) == 2, "it must have two precisions")
    for (W, b), depth, side in zip(sides, (features, size), step.settings["precisions"]):
        width = gates * size
        require(W.shape == (width, depth), f"a weight must have shape {(width, depth)}, got {W.shape}")
        require(b is None or b.shape == (width,), f"each bias must have shape {(width,)}")
        for slot, shape in zip(FORWARD_SLOTS, ((rows, depth), W.shape, (rows, width))):
            quantizer_of(side[slot], Spec(shape, x.dtype), -1)
    return [Spec((rows, size), x.dtype), *(Spec(h.shape, x.dtype) for h in states)]


def _run(step: FrozenStep, *specs: Spec) -> Callable[..., Any]:
    precisions = _precisions(step)

    def run(*arrays: np.ndarray) -> list[np.ndarray]:
        x, states, sides = _parts(step, [as_variable(array) for array in arrays])
        schedule = Schedule(len(x) // len(states[0]), len(states[0]))
        function = Recurrence(step.settings["cell"], schedule, step.settings["reverse"])
        with using_config("train", False), using_config("enable_backprop", False):
            results = function.apply(x, states, *(Side(p, *side) for p, side in zip(precisions, sides)))
        return [y.array for y in results]

    return run


def _lower(builder: Any, call: Any, inputs: list[int]) -> int:
    function = call.function
    operands, precisions = inputs[: function.sides[0].weight], []
    for precision, weight, bias in function.sides:
        W = inputs[weight]
        quantizers = {slot: active(getattr(precision, slot)) for slot in FORWARD_SLOTS}
        if (quantizer := quantizers["weight"]) is not None and W in builder.constants:
            # Taking the signs again changes nothing, and keeps the layer on the bit kernels.
            W, quantizers["weight"] = stored_weight(builder, W, quantizer, -1), stored.repeater(quantizer)
        operands += [W] if bias is None else [W, inputs[bias]]
        described = {slot: builder.describe(quantizer) for slot, quantizer in quantizers.items()}
        precisions.append(described | {"accumulate": precision.accumulate})
    settings = {"cell": CELLS[function.cell], "reverse": function.reverse, "biased": bias is not None}
    return builder.add(
        "Recurrence", operands, settings | {"precisions": precisions}, outputs=len(call.outputs)
    )


def _work(call: Any) -> Work:
    function, x = call.function, call.inputs[0].array
    precision, weights = function.sides[0].precision, tuple(side.weight for side in function.sides)
    quantizers = map(active, (precision.input, precision.weight))
    bits = tuple(8 * x.itemsize if q is None else q.bits for q in quantizers)
    macs = len(x) * sum(call.inputs[at].array.size for at in weights)
    return Work(function.products[0].kernel, bits, weights, macs, over_time=True)


_SETTINGS = ("cell", "reverse", "biased", "precisions")
RECORDS = [
    Record(
        "Recurrence",
        Recurrence,
        _SETTINGS,
        _shape,
        separable=never,
        run=_run,
        lower=_lower,
        work=_work,
        rounds_inside=True,
    )
]
