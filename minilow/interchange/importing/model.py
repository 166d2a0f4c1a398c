"""The Link that `import_model` gives."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

import minilow.functions as F
import minilow.links as L
from minilow.core.configuration import config, using_config
from minilow.core.containers import Chain
from minilow.core.function import current_tracer
from minilow.core.link import Link
from minilow.core.variable import Variable, as_variable
from minilow.cuda import Array
from minilow.inference.freezing import freeze
from minilow.inference.frozen import FrozenModel
from minilow.inference.metadata import from_properties
from minilow.inference.tracing.tracer import Trace
from minilow.interchange.importing.draft import Draft
from minilow.interchange.importing.examples import Sizes
from minilow.interchange.importing.operators.moves import BatchSizes
from minilow.interchange.importing.operators.tools import peek
from minilow.interchange.importing.running import MEMBER
from minilow.utils import mistakes
from minilow.utils.arguments import require


class ImportedModel(Chain):
    """The model of a file. Its layers are ordinary links, and assigning another to a name replaces one.

    Call it on the file's inputs, in their order. It returns a Variable, or a tuple for several outputs.

    Attributes:
        inputs: The shape and dtype of each input, by name. None stands for any length.
        example: Random inputs that it takes.
        dynamic: For each input, the axes besides the batch that take any length.
        metadata: The `pixels` and `classes` that the file has, by those names.
        fixed_batch: None, or the batch size that is built into the file. If it is 1, more samples go through
            one by one, also in the frozen model. Otherwise any other size is refused.
        update_statistics: Whether batch norms train as usual. By default they keep the file's statistics and
            use them in training too, so that the model gives the file's results in either mode.
    """

    inputs: dict[str, tuple[list[int | None], np.dtype]] = {}
    example: tuple[np.ndarray, ...] = ()
    dynamic: list[list[int]] = []
    metadata: dict[str, Any] = {}
    fixed_batch: int | None = None
    update_statistics = False

    def __init__(self, draft: Draft, sizes: Sizes) -> None:
        super().__init__()
        self.example, self.dynamic = sizes.example, sizes.dynamic
        self.fixed_batch = len(sizes.example[0]) if sizes.has_fixed_batch else None
        self.inputs = {
            name: ([shape[0], *(None if axis in axes else n for axis, n in enumerate(x.shape[1:], 1))], dtype)
            for (name, (shape, dtype)), x, axes in zip(
                draft.network.inputs.items(), self.example, self.dynamic
            )
        }
        try:
            self.metadata = from_properties(draft.network.properties)
        except (ValueError, RecursionError) as error:
            raise ValueError(f"the minilow entries of its metadata_props do not fit it: {error}") from None
        for name, member in draft.members.items():
            super().__setattr__(name, member)
        self._nodes = draft.node_list()
        self._stated_shapes = [shape for shape, _ in draft.network.inputs.values()]

    def __setattr__(self, name: str, value: object) -> None:
        old = vars(self).get(name)
        super().__setattr__(name, value)
        if not isinstance(value, Link) or value is old:
            return
        paths = [node.attributes["path"] for node in self._nodes.nodes if node.op == MEMBER]
        if name not in paths:
            last = ", ".join(paths[-3:])
            mistakes.warn(f"the model has no layer {name}, and will not call it; its last layers are {last}")
        # The file's ranges would clamp a new head's results, and stop their gradient.
        stale = self._nodes.last_roundings(name)
        self._nodes = self._nodes.without(stale)
        for path in stale:
            delattr(self, path)

    def freeze(self) -> FrozenModel:
        """Return `inference.freeze` of the model, with its `example`, `dynamic` and `metadata`."""
        frozen = freeze(self, self.example, self.dynamic)
        try:
            return frozen.with_metadata(**self.metadata)
        except (ValueError, TypeError) as error:
            raise ValueError(
                f"the minilow entries of its metadata_props do not fit it: {error}; change its `metadata`"
            ) from None

    def forward(self, *inputs: Variable | Array) -> Variable | tuple[Variable, ...]:
        if len(inputs) != len(self.inputs):
            raise TypeError(f"the model takes the inputs {', '.join(self.inputs)}, got {len(inputs)} arrays")
        xs = [as_variable(x) for x in inputs]
        for x, name, shape in zip(xs, self.inputs, self._stated_shapes):
            _check_shape(name, tuple(map(peek, x.shape)), tuple(shape))
        count, trace = peek(xs[0].shape[0]), current_tracer()
        if isinstance(trace, Trace):
            trace.may_ignore_inputs = True
            trace.with_makers |= trace.strict  # a range may follow the batch, with no dynamic axis
            if self.fixed_batch and (trace.strict or count == self.fixed_batch):
                xs, count = [trace.at_batch_size(x, self.fixed_batch) for x in xs], self.fixed_batch
        if self.fixed_batch in (None, count):
            outputs = self._outputs(xs)
        else:
            outputs = self._in_parts(xs, count, self.fixed_batch or 1)
        return tuple(outputs) if outputs[1:] else outputs[0]

    def _outputs(self, xs: list[Variable]) -> list[Variable]:
        stated = next(iter(self.inputs.values()))[0][0]
        batch = BatchSizes(stated, peek(xs[0].shape[0])) if stated and not self.fixed_batch else None
        return self._nodes.run(xs, self._member, batch)

    def _in_parts(self, xs: list[Variable], count: int, size: int) -> list[Variable]:
        built_in = f"the file's batch size of {size} is built in, got {count}: export it with an open batch"
        # A longer first axis may be time, whose parts must not run apart.
        require(size == 1 and count and all(len(x) == count for x in xs), built_in)
        parts = [self._outputs([x[start : start + 1] for x in xs]) for start in range(count)]
        require(all(y.shape[:1] == (size,) for y in parts[0]), built_in)
        return [F.concat(column, 0) for column in zip(*parts)]

    def _member(self, name: str) -> Any:
        member = getattr(self, name)
        if isinstance(member, L.BatchNormalization) and config.train and not self.update_statistics:
            return functools.partial(_in_evaluation, member)
        return member


def _check_shape(name: str, shape: tuple[int, ...], stated: tuple[int | None, ...]) -> None:
    require(len(shape) == len(stated), f"{name} must have {len(stated)} axes, as in {stated}, got {shape}")
    if any(wanted not in (None, n) for n, wanted in zip(shape[1:], stated[1:])):
        mistakes.warn(
            f"{name} has shape {shape}, but the file states {stated}. If its nodes have those lengths built "
            "in, the results are wrong: resize the input, or export the model with open axes"
        )


def _in_evaluation(link: Link, x: Variable) -> Variable:
    with using_config("train", False):
        return link(x)
