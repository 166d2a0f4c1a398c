"""Moving each Pack step up the graph, through everything that stands between a sum and its sign.

A Pack makes the bit (x ≥ threshold) XOR flip in each channel. If x = f(u) and f is monotone in each channel,
that bit is another such test of u. Its threshold is found by bisection on the code that evaluation runs, so
every rounding and every tie comes out as it does there.
"""

from __future__ import annotations

import collections
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from minilow.core.specs import ENCODED, Spec
from minilow.inference.graph.bisection import first_passing
from minilow.inference.graph.checking import infer
from minilow.inference.graph.nodes import FrozenStep, Graph, leaves
from minilow.inference.graph.operations import operation_of
from minilow.inference.graph.operations.bits import store_bits

_NARROW = ("float16", "float32")


def fold(graph: Graph) -> None:
    folder = _Folder(graph)
    for pack in [step for step in graph.steps if step.op == "Pack"]:
        while folder.propagate(pack):
            pass
    graph.prune()


def _floats(order: np.ndarray) -> np.ndarray:
    """Return the float32 values that these integers count, in ascending order, from 0."""
    return np.where(order < 0, 2**31 - order, order).astype(np.uint32).view(np.float32)


def _pull_back(pack: FrozenStep, f: Callable[[np.ndarray], np.ndarray], dtype: str = "float32") -> bool:
    """Make `pack` test the finite input of the monotone `f` and not its output, unless f gives NaN."""
    threshold, flip = pack.arrays["threshold"], pack.arrays["flip"]
    largest = np.full(len(flip), np.float32(np.finfo(dtype).max).view(np.int32), np.int64)

    def at(order: np.ndarray) -> np.ndarray:
        return f(_floats(order).astype(dtype)).astype(np.float32)

    if any(np.isnan(at(order)).any() for order in (-largest, largest, 0 * largest)):
        return False
    first = at(-largest) >= threshold
    last = at(largest) >= threshold
    edge = first_passing(lambda order: (at(order) >= threshold) == last, -largest, largest)
    # A channel that never changes gets a test that always holds.
    pack.arrays = {"threshold": np.where(first == last, -np.inf, _floats(edge)), "flip": flip ^ ~last}
    return True


class _Folder:
    def __init__(self, graph: Graph) -> None:
        self.graph, self.specs = graph, infer(graph, earlier=infer(graph, 1))
        self.makers = {value: step for step in graph.steps for value in step.outputs}
        self.uses = collections.Counter(leaves([graph.roots, *(step.reads for step in graph.steps)]))

    def constant(self, value: int) -> Any:
        step = self.makers.get(value)
        return step.arrays["value"] if step and step.op == "Constant" else None

    def variable_inputs(self, step: FrozenStep) -> list[int]:
        return [value for value in step.inputs if self.constant(value) is None]

    def feeder(self, reader: FrozenStep) -> FrozenStep | None:
        """Return the step that makes the first input of `reader`, if nothing else reads it."""
        step = self.makers.get(reader.inputs[0])
        alone = step and len(step.outputs) == self.uses[reader.inputs[0]] == 1 and not step.lengths
        return step if alone else None

    def propagate(self, pack: FrozenStep) -> bool:
        """Move `pack` above the step that feeds it, if nothing else reads that; return whether it moved."""
        if (step := self.feeder(pack)) is None:
            return False
        if self.adds_a_row(step):
            return self.propagate_with_row(pack, step)
        if step.op in ("BitLinear", "BitConvolution"):
            self.join_product(pack, step)
            return False
        sources = self.variable_inputs(step)
        if len(sources) != 1 or self.specs[sources[0]].dtype not in _NARROW:
            return False
        move = {"MaxPooling2D": self.pass_pooling, "Reshape": self.pass_flatten}.get(
            step.op, self.pass_monotone
        )
        if not move(pack, step, self.specs[sources[0]]):
            return False
        pack.inputs = sources
        return True

    def adds_a_row(self, step: FrozenStep) -> bool:
        """Return whether it turns (B, C, L) into images of one row, as 1-D layers do."""
        if step.op != "Reshape":
            return False
        x, y = self.specs[step.inputs[0]].shape, self.specs[step.outputs[0]].shape
        return len(x) == 3 and y == (*x[:2], 1, x[2])

    def propagate_with_row(self, pack: FrozenStep, reshape: FrozenStep) -> bool:
        """Bits must be images, so that Reshape moves up along with `pack`, until it meets its inverse."""
        if pack.settings["axis"] != 1 or (step := self.feeder(reshape)) is None:
            return False
        sources = self.variable_inputs(step)
        if len(sources) != 1 or (x := self.specs[sources[0]]).dtype not in _NARROW:
            return False
        if step.op == "Reshape" and x.shape == self.specs[reshape.outputs[0]].shape:
            pack.inputs = sources
        elif self.pass_monotone(pack, step, x):
            reshape.inputs[0] = sources[0]
        else:
            return False
        return True

    def pass_monotone(self, pack: FrozenStep, step: FrozenStep, x: Spec) -> bool:
        operation, constants = operation_of(step), [self.constant(value) for value in step.inputs]
        position = [c is None for c in constants].index(True)
        if position not in operation.monotone_inputs or x.shape != self.specs[step.outputs[0]].shape:
            return False
        # The step must take one element of each channel, or it treats the pixels of a channel differently.
        column = Spec(tuple(n if i == pack.settings["axis"] else 1 for i, n in enumerate(x.shape)), x.dtype)
        specs = [column if c is None else self.specs[value] for value, c in zip(step.inputs, constants)]
        try:
            if operation.infer(*specs).shape != column.shape:
                return False
        except ValueError:
            return False
        run = operation.prepare(*specs)
        return _pull_back(
            pack,
            lambda u: run(*(u.reshape(column.shape) if c is None else c for c in constants)).ravel(),
            x.dtype,
        )

    def pass_pooling(self, pack: FrozenStep, step: FrozenStep, x: Spec) -> bool:
        """A maximum passes a test if any value does. Flipped bits say that it fails, so they are ANDed."""
        if pack.settings["axis"] != 1:
            return False
        step.op, step.arrays = "BitPooling", {"minimum": pack.arrays["flip"]}
        del step.settings["return_indices"]
        step.inputs, step.outputs, pack.outputs = step.outputs, pack.outputs, step.outputs
        steps = self.graph.steps
        steps.remove(pack)
        steps.insert(steps.index(step), pack)
        return True

    def pass_flatten(self, pack: FrozenStep, step: FrozenStep, x: Spec) -> bool:
        """Pack the image itself, and give the dense layers that read it channels-last weights."""
        flat = (x.shape[0], math.prod(x.shape[1:])) if len(x.shape) == 4 else None
        if self.specs[step.outputs[0]].shape != flat or not self.follows_bits(step):
            return False
        levels = {name: array.reshape(x.shape[1], -1) for name, array in pack.arrays.items()}
        if any((array != array[:, :1]).any() for array in levels.values()):
            return False
        pack.arrays = {name: array[:, 0].copy() for name, array in levels.items()}
        for dense in self.graph.steps:
            if dense.inputs == pack.outputs:
                images = operation_of(dense).bits().reshape(-1, *x.shape[1:]).transpose(0, 2, 3, 1)
                store_bits(dense, images)
        return True

    def follows_bits(self, step: FrozenStep) -> bool:
        """Return whether a narrow convolution feeds `step`. A photo's few channels would waste each word."""
        while (sources := self.variable_inputs(step)) and sources[0] in self.makers:
            step = self.makers[sources[0]]
            if not operation_of(step).monotone_inputs and step.op != "MaxPooling2D":
                break
        weights = [self.specs[value].dtype for value in step.inputs[1:2]]
        return step.op == "BitConvolution" or (step.op, weights) == ("Convolution2D", [ENCODED])

    def join_product(self, pack: FrozenStep, step: FrozenStep) -> None:
        """Take in the bias and the scales. On integer sums, the product then makes the bits itself."""
        x, y = self.specs[step.inputs[0]], self.specs[step.outputs[0]]
        on_bits = x.packed_axis is not None
        if pack.settings["axis"] != (1 if step.op == "BitConvolution" else len(y.shape) - 1):
            return
        if step.settings.get("pad_value") and (not on_bits or "input_scale" in step.arrays):
            return  # the padding's share is added last, and differs from pixel to pixel
        # Tables scale the finished sums of real inputs. Small layers scale their weights instead.
        scales_last = on_bits or operation_of(step).plan(x).kernel == "sum table"
        names = ["bias", "scale", "input_scale"] if scales_last else ["bias"]
        for name in (name for name in names if name in step.arrays):
            apply, operand = np.add if name == "bias" else np.multiply, step.arrays[name]
            if not _pull_back(pack, lambda u: apply(u, operand)):  # noqa: B023
                return
            del step.arrays[name]
        if on_bits:
            length = math.prod(step.settings["shape"][1:])
            threshold = np.ceil(pack.arrays["threshold"]).clip(-length, length + 1).astype(np.int32)
            step.arrays |= {"threshold": threshold, "flip": pack.arrays["flip"]}
            step.settings["output"] = "signs" if pack.settings["signed"] else "steps"
            step.outputs = pack.outputs
            self.graph.steps.remove(pack)
