"""The graph that is being made from traced calls."""

import json
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from minilow.inference.graph.nodes import Condition, Node
from minilow.inference.tracing.lengths import Lengths
from minilow.inference.tracing.tracer import Call
from minilow.quantizers import stored
from minilow.quantizers.base import Quantizer
from minilow.utils.arguments import require

Settings = dict[str, Any]


def _plain(settings: Settings) -> Settings:
    """Return `settings` as they will come back from a file."""

    def unusual_number(name: str) -> float:
        require(name != "NaN", f"its arguments, {settings}, hold NaN")
        return float(name)

    return json.loads(
        json.dumps(settings, default=lambda value: value.tolist()), parse_constant=unusual_number
    )


class Builder:
    """The graph so far, which the rules add their nodes to.

    Attributes:
        current: The call whose nodes are being added.
        constants: The arrays of the values that are constants.
        shared: Values by any key, so that a rule adds a node only once.
    """

    def __init__(self, input_count: int, lengths: Lengths) -> None:
        self.count, self.lengths = input_count, lengths
        self.current: Call | None = None
        self.warnings: dict[str, str] = {}  # the first of each kind
        self.nodes: list[Node] = []
        self.conditions: list[Condition] = []  # besides those of the model's own Python
        self.constants: dict[int, np.ndarray] = {}
        self.shared: dict[Hashable, Any] = {}

    def add(
        self,
        op: str,
        inputs: Iterable[int],
        settings: Settings | None = None,
        arrays: dict[str, np.ndarray] | None = None,
        outputs: int = 1,
    ) -> int:
        """Append a node and return the number of its first output."""
        numbers = list(range(self.count, self.count + outputs))
        self.count += outputs
        layer = self.current.layer if self.current else ""
        self.nodes.append(Node(op, list(inputs), numbers, _plain(settings or {}), arrays or {}, layer))
        return numbers[0]

    def add_following(
        self,
        op: str,
        inputs: Iterable[int],
        settings: Settings,
        twin: Settings,
        symbols: Settings | None = None,
        **more: Any,
    ) -> int:
        """Append a node whose settings were `twin` in the second trace. They may differ as lengths do.

        `symbols` are the settings as the model gave them.
        """
        lengths = self.lengths.explain(self.current, _plain(settings), _plain(twin), symbols)
        unclear = ", or with a dynamic axis in a way that is no length" if self.lengths else ""
        require(
            lengths is not None, f"its arguments, {settings}, change with the data or the batch size{unclear}"
        )
        y = self.add(op, inputs, settings, **more)
        self.nodes[-1].lengths = lengths or []
        return y

    def describe(self, quantizer: Quantizer | None) -> Settings | None:
        """Return the description of a quantiser, or None, that will run on the model's input."""
        description = stored.describe(quantizer)
        if description and stored.rebuild(description).granularity == "tensor":
            self.mixes_samples(f"{quantizer!r} takes one scale from several samples; give each its own")
        return description

    def repeater(self, x: int) -> Quantizer | None:
        """For a value that is ±1, or 0 and 1, return a quantiser that leaves it as it is."""
        for node in reversed(self.nodes):
            if x != node.outputs[0]:
                continue
            if node.op == "Quantize":
                return stored.repeater(stored.rebuild(node.settings["quantizer"]))
            if node.op not in ("MaxPooling2D", "Reshape", "BroadcastTo"):
                break
            x = node.inputs[0]
        return None

    def mixes_samples(self, reason: str) -> None:
        message = (
            f"the frozen model's output for a sample depends on the rest of its batch: in {self.current}, "
        )
        self.warnings.setdefault("batch", f"{message}{reason}, or always call it on one sample")

    def constant(self, array: ArrayLike) -> int:
        number = self.add("Constant", (), arrays={"value": np.array(array, order="C")})
        self.constants[number] = np.asarray(array)
        return number

    def cast(self, x: int, source: DTypeLike, target: DTypeLike) -> int:
        return x if source == target else self.add("Cast", [x], {"typ": np.dtype(target).name})

    def to_shape(
        self,
        op: str,
        x: int,
        shape: Sequence[int],
        other: Sequence[int],
        rest: int | None = None,
        symbols: Any = None,
    ) -> int:
        """Add a Reshape or BroadcastTo that gives `shape` in the first trace, and `other` in the second.

        `rest` is an axis that takes whatever is left, at any size.
        `symbols` is the shape as the model gave it.
        """
        require(len(shape) == len(other), f"its shape, {tuple(shape)}, changes its number of axes")
        shape, other, lengths = list(shape), list(other), self.lengths
        differing = [i for i, (m, n) in enumerate(zip(shape, other)) if m != n and i != rest]
        batch_axes = [i for i in differing if lengths.follows_batch(shape[i], other[i])]
        if op == "Reshape" and rest is None and 0 not in shape:
            rest = self._open_axis(differing, batch_axes, shape, other)
        if rest is not None:
            shape[rest] = other[rest] = -1
        batch_axes = [i for i in batch_axes if i != rest]
        for i in batch_axes:
            shape[i] = other[i] = shape[i] // lengths.batches[0]
        settings, twin = ({"shape": each, "batch_axes": batch_axes} for each in (shape, other))
        return self.add_following(op, [x, 0] if batch_axes else [x], settings, twin, {"shape": symbols})

    def _open_axis(
        self, differing: list[int], batch_axes: list[int], shape: Sequence[int], other: Sequence[int]
    ) -> int | None:
        """Choose the axis of a Reshape that gets -1: one that needs it, or else a lone batch axis."""
        lengths, call = self.lengths, self.current
        if differing == batch_axes:
            is_sure = call is None or not lengths.doubtful.intersection(call.inputs)
            return differing[0] if len(differing) == 1 and is_sure else None
        others = [i for i in differing if i not in batch_axes]
        with_batch = [
            i for i in others if shape[i] % lengths.batches[0] == other[i] % lengths.batches[1] == 0
        ]
        unseen = [i for i in others if lengths.given_to(call, (shape[i], other[i])) is None]
        if len(unseen) > 1:
            unseen = [i for i in unseen if lengths.find(call, (shape[i], other[i])) is None]
        return next(iter(unseen or with_batch), None)

    def add_call(self, op: str, call: Call, inputs: list[int]) -> int:
        """Add one node, whose settings are the attributes of the traced Function."""
        settings, twin = call.function.settings(), call.twin.function.settings()
        return self.add_following(op, inputs, settings, twin, call.arguments, outputs=len(call.outputs))
