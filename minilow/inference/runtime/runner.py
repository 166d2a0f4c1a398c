"""Running a plan on the values of one call."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from minilow.core.specs import Spec
from minilow.inference.runtime.arena import Arena, CallPlan
from minilow.kernels.bits import BitMatrix

KEPT_ARENAS, KEPT_BYTES = 8, 2**26  # idle ones, and the size of each
_BYTE = np.dtype(np.uint8)


class Runner:
    """A plan as a function of values. At batch 1, every line of a call shows.

    Args:
        arenas: The model's idle ones.
        sources: For each entry, which of the values it is.
        results: The specs of the exits.
        by_nodes: The same function without the plan, for a NaN, which no bit or integer can hold.
    """

    def __init__(
        self,
        plan: CallPlan,
        arenas: list[Arena],
        sources: list[int],
        results: list[Spec],
        by_nodes: Callable[..., Any],
    ) -> None:
        self.plan, self.arenas, self.by_nodes = plan, arenas, by_nodes
        self.entries = [(source, x, _strides(x)) for source, x in zip(sources, plan.entries)]
        self.fresh = [plan.sizes[i] for i in plan.ends[len(sources) :]]
        self.exits = [(plan.ends.index(y.buffer), y, spec) for y, spec in zip(plan.exits, results)]

    def __call__(self, *values: Any) -> Any:
        ends = []
        for source, region, strides in self.entries:
            x = values[source]
            if type(x) is BitMatrix:
                if x.like.max() != 1:
                    return self.by_nodes(*values)
                x = x.words.reshape(region.shape)
            if (
                x.dtype != region.dtype
                or x.shape != region.shape
                or not (x.strides == region.strides or _strides(x) == strides)
            ):
                x, given = region.within(np.empty(self.plan.sizes[region.buffer], _BYTE)), x
                x[...] = given
            ends.append(x)
        for size in self.fresh:
            ends.append(np.empty(size, _BYTE))
        try:
            arena = self.arenas.pop()
        except IndexError:
            arena = Arena()
        run, nan_flags = arena.plans.get(self.plan) or arena.bind(self.plan)
        nan_flags[0] = 1
        run(ends)
        clean = nan_flags[0] == 1
        if len(self.arenas) < KEPT_ARENAS and self.plan.size <= KEPT_BYTES:
            self.arenas.append(arena)
        if not clean:
            return self.by_nodes(*values)
        outputs = [_value(region, ends[end], spec) for end, region, spec in self.exits]
        return outputs if len(outputs) > 1 else outputs[0]


def _strides(x: Any) -> list[int]:
    """Return the strides that matter."""
    return [stride for n, stride in zip(x.shape, x.strides) if n > 1]


def _value(region: Any, memory: np.ndarray, spec: Spec) -> Any:
    array = region.within(memory if memory.dtype == _BYTE else memory.flatten("K"))  # else it is an entry
    if spec.packed_axis is None:
        return array
    return BitMatrix(
        array[None] if array.ndim == 2 else array, spec.shape[spec.packed_axis], spec.dtype == "signs"
    )
