"""Settings that follow a dynamic axis, as the `tokens` of `x.reshape(batch, tokens, heads, -1)` does.

A step keeps the numbers that it had for the example. Each entry of its `lengths` replaces the one that lies
`at` a path within the settings: by the sum of the lengths `of` some (value, axis), `times` one integer,
`over` another with the rest dropped, `plus` a third.
"""

from __future__ import annotations

import dataclasses
import itertools
import json
from collections.abc import Iterator, Sequence
from typing import Any

from minilow.core.specs import MAX_ELEMENTS, Spec
from minilow.inference.graph.nodes import FrozenStep
from minilow.utils.arguments import integer, require

_FIELDS = ["at", "of", "over", "plus", "times"]


def resolved(step: FrozenStep, specs: dict[int, Spec]) -> FrozenStep:
    """Return the step with the settings that it has where the values before it have these specs."""
    if not step.lengths:
        return step
    require(
        step.inputs and not step.arrays.keys() & {"weight", "threshold"},
        "it has no length that can follow another",
    )
    settings = json.loads(json.dumps(step.settings))
    for length in step.lengths:
        require(sorted(length) == _FIELDS, f"a length must have {', '.join(_FIELDS)}")
        terms = [
            specs[integer("a value", value)].shape[integer("an axis", axis, 0)]
            for value, axis in length["of"]
        ]
        require(all(type(n) is int for n in terms), "a length must not follow the batch")
        times, over = (integer(name, length[name], 1, MAX_ELEMENTS) for name in ("times", "over"))
        *path, last = length["at"]
        holder: Any = settings
        for key in path:
            holder = holder[key]
        require(type(holder[last]) is int, "a length must take the place of an integer")
        holder[last] = sum(terms) * times // over + integer(
            "plus", length["plus"], -MAX_ELEMENTS, MAX_ELEMENTS
        )
    return dataclasses.replace(step, settings=settings)


class Lengths:
    """The lengths that differ between two traces, apart from the batch. It is false if there are none."""

    def __init__(self, batches: tuple[int, int]) -> None:
        self.batches = batches
        self.of_inputs: dict[tuple[int, int], tuple[int, int]] = {}  # by (value, axis), in the two traces
        self.others: dict[tuple[int, int], tuple[int, int]] = {}

    def __bool__(self) -> bool:
        return bool(self.of_inputs)

    def follows_batch(self, first: int, second: int) -> bool:
        return first * self.batches[1] == second * self.batches[0]

    def note(self, value: int, shape: Sequence[int], other: Sequence[int], is_input: bool = False) -> None:
        for axis, pair in enumerate(zip(shape, other)):
            if axis and pair[0] != pair[1] and not self.follows_batch(*pair) and (is_input or self):
                (self.of_inputs if is_input else self.others)[value, axis] = pair

    def _forms(
        self, first: int, near: Sequence[int], plain: bool
    ) -> Iterator[tuple[list[Any], int, int, int]]:
        """Yield (of, times, over, plus) that may give `first`: the likeliest first."""
        close = [place for place in self.others if place[0] in near]
        yield from (([place], 1, 1, 0) for place in (*close, *self.of_inputs, *reversed(self.others)))
        yield from ((list(pair), 1, 1, 0) for pair in itertools.combinations(self.of_inputs, 2))
        known = self.others | self.of_inputs
        for place in (*close, *self.of_inputs):
            yield [place], max(first // known[place][0], 1), max(known[place][0] // max(first, 1), 1), 0
        if not plain:
            yield from (([place], 1, 1, first - known[place][0]) for place in (*close, *self.of_inputs))

    def find(
        self, first: int, second: int, near: Sequence[int], plain: bool = False
    ) -> dict[str, Any] | None:
        """Return how a number follows from the lengths, given what it was in the two traces.

        Those of the values `near` it are tried first. A `plain` one has no `plus`, which fits too easily.
        """
        known = self.others | self.of_inputs
        for of, times, over, plus in self._forms(first, near, plain):
            totals = (sum(known[place][trace] for place in of) for trace in (0, 1))
            if [total * times // over + plus for total in totals] == [first, second]:
                return {"of": [list(place) for place in of], "times": times, "over": over, "plus": plus}
        return None

    def explain(
        self, first: Any, second: Any, near: Sequence[int], at: tuple[Any, ...] = ()
    ) -> list[Any] | None:
        """Return the `lengths` that turn the settings of one trace into those of the other, or None."""
        if isinstance(first, (list, dict)) and type(first) is type(second) and len(first) == len(second):
            keys = first if isinstance(first, dict) else range(len(first))
            parts: list[Any] = [self.explain(first[key], second[key], near, (*at, key)) for key in keys]
            return None if None in parts else [length for part in parts for length in part]
        if repr(first) == repr(second):  # which also holds for NaN
            return []
        found = self.find(first, second, near) if type(first) is type(second) is int else None
        return [{"at": list(at)} | found] if found else None
