"""Finding, by trial, the sizes that a network takes."""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from minilow.core.specs import Spec
from minilow.core.variable import as_variable
from minilow.inference.tracing.tracer import same
from minilow.interchange.importing.draft import Draft
from minilow.interchange.importing.operators.moves import BatchSizes
from minilow.interchange.importing.running import NodeError
from minilow.utils.arguments import require

MAX_EXAMPLE = 2**27  # elements
# For the axes that a file leaves open. The first that it runs on is taken, since a table may be short.
_USUAL_LENGTHS = 64, 16, 4, 1, 224, 256, 60, 32, 28, 384, 128, 96, 299, 512
_MOST_TRIALS = 100

Axis = tuple[int, int]  # the number of an input, and one of its axes
OpenLengths = dict[Axis, int]


class Sizes(NamedTuple):
    """An example of each input, the axes that may have other lengths, and whether its batch size may not."""

    example: tuple[np.ndarray, ...]
    dynamic: list[list[int]]
    has_fixed_batch: bool


@dataclasses.dataclass
class _Trial:
    specs: dict[str, Spec]  # of the values that it got to
    outputs: list[np.ndarray]
    error: str = ""


def _alike(a: np.ndarray, b: np.ndarray) -> bool:
    """A sample's place in a batch may change how its sums round, and a quantiser makes more of that."""
    a, b = (np.nan_to_num(x.astype(np.float64), posinf=0, neginf=0) for x in (a, b))
    return abs(a - b).sum() <= 0.05 * abs(a).sum()


class Prober:
    """Runs a draft on random inputs."""

    def __init__(self, draft: Draft, given: tuple[np.ndarray, ...] | None) -> None:
        self.draft, self.nodes = draft, draft.node_list()
        self.inputs = list(draft.network.inputs.values())
        self.stated = self.inputs[0][0][0]
        self.has_example = given is not None
        self.open = [
            (i, axis)
            for i, (shape, _) in enumerate(self.inputs)
            for axis, n in enumerate(shape)
            if axis and n is None
        ]
        self.start = {
            (i, axis): given[i].shape[axis] if given else _USUAL_LENGTHS[0] for i, axis in self.open
        }

    def sizes(self) -> Sizes:
        """Return the sizes, and give the draft the spec of each value on their example."""
        counts = [1, self.stated] if self.stated else [2, 1]
        errors = []
        for count in dict.fromkeys(counts):
            lengths, trial = self._search(count)
            if not trial.error:
                break
            errors.append(trial.error)
        else:
            advice = (
                ". If the file needs certain lengths on its open axes, pass an example" if self.open else ""
            )
            raise ValueError(errors[0] + advice)
        is_fixed = bool(errors) or (self.stated is not None and not self._keeps_samples_apart(lengths, trial))
        if is_fixed and self.stated not in (None, count):
            count = self.stated or count
            trial = self._run(lengths, count)
            require(not trial.error, trial.error)
        free = self._free_axes(lengths, count)
        if free and not self.has_example:
            lengths, trial = self._beyond_one(lengths, free, count, trial)
        self.draft.specs = trial.specs
        dynamic = [
            [axis for number, axis in self.open if number == i and (i, axis) in free]
            for i in range(len(self.inputs))
        ]
        return Sizes(self._example(lengths, np.arange(count if is_fixed else 2) % 2), dynamic, is_fixed)

    def _shapes(self, lengths: OpenLengths, count: int) -> Iterator[list[int]]:
        for i, ((first, *others), _) in enumerate(self.inputs):
            batch = count if first in (None, self.stated) else first or count
            yield [batch, *(n or lengths[i, axis] for axis, n in enumerate(others, 1))]

    def _example(self, lengths: OpenLengths, samples: np.ndarray | list[int]) -> tuple[np.ndarray, ...]:
        """`samples` picks from two random ones."""
        rng, arrays = np.random.default_rng(0), []
        for (count, *shape), (_, dtype) in zip(self._shapes(lengths, len(samples)), self.inputs):
            x = rng.random((2, *shape), np.float32)
            if dtype.kind != "f":
                x = np.floor(x * 256 + np.iinfo(dtype).min if dtype in (np.uint8, np.int8) else x * 2)
            arrays.append(x.astype(dtype)[np.resize(samples, count)])
        return tuple(arrays)

    def _size_error(self, lengths: OpenLengths, count: int) -> str:
        shapes = [tuple(shape) for shape in self._shapes(lengths, count) if math.prod(shape) > MAX_EXAMPLE]
        return f"an input of shape {shapes[0]} passes the limit of {MAX_EXAMPLE} elements" if shapes else ""

    def _run(self, lengths: OpenLengths, samples: int | list[int]) -> _Trial:
        """`samples` may be a number of copies of the first."""
        count = samples if isinstance(samples, int) else len(samples)
        if error := self._size_error(lengths, count):
            return _Trial({}, [], error)
        example = self._example(lengths, np.zeros(count, np.int8) if isinstance(samples, int) else samples)
        specs = {name: Spec(x.shape, x.dtype.name) for name, x in zip(self.nodes.inputs, example)}
        batch = BatchSizes(self.stated, count) if self.stated not in (None, count) else None
        try:
            outputs = self.nodes.run(
                list(map(as_variable, example)), self.draft.members.__getitem__, batch, specs
            )
        except NodeError as error:
            return _Trial(specs, [], str(error))
        return _Trial(specs, [y.array for y in outputs])

    def _keeps_samples_apart(self, lengths: OpenLengths, alone: _Trial) -> bool:
        """Return whether a file for one batch size takes others. Sums round alike only at equal sizes."""
        if len({shape[0] for shape, _ in self.inputs} - {None}) > 1:
            return False
        trials = []
        for samples in [0, 1], [0, 0], [1, 1]:
            trials.append(self._run(lengths, samples))
            if trials[-1].error:
                return False
        # A Squeeze with no axes drops a batch of 1, and no other.
        if any(len(spec.shape) != len(trials[0].specs[name].shape) for name, spec in alone.specs.items()):
            return False
        is_free = [name in self.nodes.constants for name in self.nodes.outputs]
        for constant, y, mixed, first, second in zip(
            is_free, alone.outputs, *(each.outputs for each in trials)
        ):
            if constant:
                continue
            if not (y.ndim and len(y) and mixed.shape == (2 * len(y), *y.shape[1:])):
                return False
            if not same(mixed, np.concatenate([first[: len(y)], second[len(y) :]])):
                return False
            if not all(_alike(*np.split(twice, 2)) for twice in (first, second)):
                return False
        return True

    def _groups(self, lengths: OpenLengths) -> list[tuple[Axis, ...]]:
        """Return the open axes that may have to change together, the largest groups first."""
        keys = [
            (lengths[axis], number, place)
            for axis in self.open
            for number, place in ((None, None), (axis[0], None), (None, axis[1]), axis)
        ]
        groups = (
            tuple(
                axis
                for axis in self.open
                if lengths[axis] == n and number in (None, axis[0]) and place in (None, axis[1])
            )
            for n, number, place in keys
        )
        return sorted(dict.fromkeys(groups), key=len, reverse=True)

    def _hints(self, trial: _Trial) -> list[int]:
        """Return the numbers in what the node that failed reads, one of which an axis may have to be."""
        node = next((node for node in self.nodes.nodes if not trial.specs.keys() & node.outputs), None)
        hints: list[int] = []
        for name in filter(None, node.reads if node and trial.specs else ()):
            constant = self.nodes.constants.get(name)
            hints += trial.specs[name].shape if constant is None else constant.shape
            if constant is not None and constant.dtype == np.int64 and constant.size < 8:
                hints += [
                    *constant.ravel().tolist(),
                    math.prod(n for n in constant.ravel().tolist() if n > 0),
                ]
            if constant is not None and node and node.op == "Conv":
                hints += [n * node.attributes.get("group", 1) for n in constant.shape[1:2]]
        return [n for n in dict.fromkeys(hints) if isinstance(n, int) and n > 2] + [1, 2]

    def _search(self, count: int) -> tuple[OpenLengths, _Trial]:
        """Change the open lengths, for as long as that lets the network get further."""
        lengths, best = self.start, self._run(self.start, count)
        budget = iter(range(_MOST_TRIALS))
        while best.error and self.open:
            groups, hints = self._groups(lengths), self._hints(best)
            changes = [
                *itertools.product(groups[:1], _USUAL_LENGTHS[1:2]),
                *itertools.product([(axis,) for axis in self.open], hints),
                *itertools.product(groups, _USUAL_LENGTHS),
                *itertools.product(groups, [*hints, *(2 * n for n in hints)]),
            ]
            changes = [(group, n) for group, n in dict.fromkeys(changes) if n != lengths[group[0]]]
            for (group, n), number in zip(changes, budget):
                trial = self._run(changed := lengths | dict.fromkeys(group, n), count)
                if len(trial.specs) > len(best.specs):
                    lengths, best = changed, trial
                    break
                if not number and trial.error == best.error:  # so lengths are not the cause
                    return lengths, best
            else:
                break
        return lengths, best

    def _beyond_one(
        self, lengths: OpenLengths, free: set[Axis], count: int, trial: _Trial
    ) -> tuple[OpenLengths, _Trial]:
        """Double the free lengths if strides shrink one to 1, which broadcasts as no other length does."""
        doubled = lengths | {axis: 2 * lengths[axis] for axis in free}
        longer = self._run(doubled, count)
        if not longer.error:
            for name, spec in trial.specs.items():
                if any(old == 1 < new for old, new in zip(spec.shape, longer.specs[name].shape)):
                    return doubled, longer
        return lengths, trial

    def _free_axes(self, lengths: OpenLengths, count: int) -> set[Axis]:
        """Return the open axes that take another length too."""
        free: set[Axis] = set()
        for group in self._groups(lengths):
            n = lengths[group[0]]
            others = (lengths | dict.fromkeys(group, m) for m in (n // 2 or 3, 2 * n, n + 1))
            if not free.issuperset(group) and any(not self._run(other, count).error for other in others):
                free.update(group)
        return free
