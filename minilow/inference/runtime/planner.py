"""Turning a run of nodes into fused kernels, and each value into the encodings that its readers ask for."""

from __future__ import annotations

import collections
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from minilow.core.specs import Spec
from minilow.inference.graph.propagation import InputFormat, requested_formats
from minilow.inference.graph.views import NodeView
from minilow.inference.runtime.arena import CallGroup, CallPlan, placeholder
from minilow.inference.runtime.fused import FusedKernel, Producer, RoundedValue, RowTile, Stage, TaskList
from minilow.kernels.bits import word_count
from minilow.kernels.layout import move_axis
from minilow.kernels.number_format import NumberFormat
from minilow.kernels.reference import epilogues as kinds
from minilow.kernels.window import Window

PIXELS = NumberFormat("integers", 8, 0, 255, steps=(1.0,))


class Lowering(NamedTuple):
    """A node's lowering.

    Attributes:
        emit: Adds it to a Planner.
        input_format: How it reads its inputs.
        computes: False if it alone is not worth a plan, as when it only moves data.
    """

    emit: Callable[[Planner], None]
    input_format: InputFormat = None
    computes: bool = True


class Planner:
    """Collects the fused kernels of some nodes. A value that none of them makes is an input of the plan.

    Args:
        nodes: Each with its lowering.
        leaving: The values that are wanted afterwards.
        given: The values that are inputs of the model, and so most likely in C order.
        once: `once(key, make)` keeps a layout of weights for all the model's plans.
    """

    def __init__(
        self,
        nodes: Sequence[tuple[NodeView, Lowering]],
        specs: dict[int, Spec],
        leaving: list[int],
        given: range,
        once: Callable[..., Any],
    ) -> None:
        self.specs, self.leaving, self.given, self.once = specs, leaving, given, once
        self.readers = collections.Counter([*leaving, *(x for node, _ in nodes for x in node.varying)])
        self.requested = requested_formats([(node, native.input_format) for node, native in nodes], leaving)
        self.schedule: list[FusedKernel | CallGroup] = []
        self.tails: dict[int, FusedKernel] = {}  # the kernel that ends in each value
        self.encodings: dict[Any, Any] = {}  # by value, or by (value, what kind)
        self.ready: dict[int, int] = {}  # the latest place in the schedule at which a value's floats are made
        self.rounded: dict[int, RoundedValue] = {}  # the images that are kept as bytes, channels-last
        self.casts: dict[int, int] = {}  # the uint8 value that a float32 one equals
        self.entries: list[tuple[int, np.ndarray]] = []
        self.nan_flags = placeholder((1,), np.float32)  # which tells if a NaN was rounded
        for _, native in nodes:
            native.emit(self)

    def plan(self, threads: int) -> CallPlan:
        exits = [self.floats(y) if self.specs[y].packed_axis is None else self.words(y) for y in self.leaving]
        groups = [
            x.group(threads, self.nan_flags) if isinstance(x, FusedKernel) else x for x in self.schedule
        ]
        return CallPlan(groups, [array for _, array in self.entries], exits, self.nan_flags)

    def call(self, kernel: str, *arguments: Any, may_split: bool = False) -> None:
        """Add a call outside any fused kernel. A long one `may_split` itself among the threads."""
        self.schedule.append(CallGroup([[(kernel, arguments)]], may_split))

    def start(
        self, y: int, axis: int, source: Producer | np.ndarray, stages: Sequence[Stage] = ()
    ) -> FusedKernel:
        """Add the kernel that makes y."""
        shape = self.specs[y].shape
        self.tails[y], self.ready[y] = (
            FusedKernel(source, shape, axis % len(shape), list(stages)),
            len(self.schedule),
        )
        self.schedule.append(self.tails[y])
        return self.tails[y]

    def axis_of(self, x: int) -> int:
        """Return the axis that is, or is best made, the last in memory."""
        ndim = len(self.specs[x].shape)
        if x in self.tails:
            return self.tails[x].axis
        is_line = ndim == 3 and x in self.encodings and self.encodings[x].swapaxes(1, 2).flags.c_contiguous
        return 1 if ndim == 4 or is_line else ndim - 1

    def _open_tail(self, x: int, axis: int) -> FusedKernel | None:
        """Return the kernel that ends in x, if its channels are on that axis and it has yet to round."""
        tail = self.tails.get(x)
        return tail if tail and tail.axis == axis % len(tail.shape) and not tail.rounding else None

    def extend(self, x: int, y: int, axis: int, stages: Sequence[Stage]) -> FusedKernel:
        """Make y by taking x through more stages: in the same kernel, if nothing else reads x."""
        tail = self._open_tail(x, axis)
        if tail is None or self.readers[x] > 1:
            return self.start(y, axis, self._reader(x, axis), stages)
        tail.stages += stages
        self.tails[y], self.ready[y] = self.tails.pop(x), self.ready[x]
        return tail

    def combine(self, a: int, b: int, y: int, kind: int) -> None:
        """Make y from two values of one shape, by a stage in which their order does not matter."""
        a, b = sorted((a, b), key=lambda value: self.ready.get(value, -1))
        axis = self.axis_of(b)
        other = self._rounded_rows(a, axis) or self.rows(a, axis)
        tail = self._open_tail(b, axis)
        if tail and tail.other is None and self.ready.get(a, -1) < self.ready[b]:
            self.extend(b, y, axis, [(kind, 0)]).other = other
        else:
            self.start(y, axis, self._reader(b, axis), [(kind, 0)]).other = other

    def keep_rounded(self, x: int, y: int, format: NumberFormat) -> None:
        """Make the images y by rounding x. Only bytes are stored, unless a reader needs all the floats."""
        codes = self.encodings[y, format] = self.codes(x, format)
        self.rounded[y], self.ready[y] = RoundedValue(codes, format), len(self.schedule) - 1

    def _rounded_rows(self, x: int, axis: int) -> RoundedValue | None:
        if x not in self.rounded or axis % 4 != 1:
            return None
        codes, format = self.rounded[x]
        return RoundedValue(codes.reshape(-1, codes.shape[3]), format)

    def _enter(self, x: int, axis: int, dtype: Any = np.float32) -> np.ndarray:
        array = move_axis(placeholder(last(self.specs[x].shape, axis), dtype), -1, axis)
        self.entries.append((self.casts.get(x, x), array))
        return array

    def floats(self, x: int, axis: int = -1) -> np.ndarray:
        """Return x in its own shape, in any layout. If it has yet to enter, `axis` is best last in memory."""
        if x not in self.encodings:
            if x in self.rounded:
                self.start(x, 1, self._reader(x, 1))
            if tail := self.tails.get(x):
                tail.floats = placeholder((tail.rows, tail.channels), np.float32)
                self.encodings[x] = move_axis(tail.floats.reshape(last(tail.shape, tail.axis)), -1, tail.axis)
            else:  # NumPy is slow to transpose
                self.encodings[x] = self._enter(x, -1 if self.casts.get(x, x) in self.given else axis)
        return self.encodings[x]

    def entered(self, x: int, dtype: Any) -> np.ndarray:
        """Return in this dtype a value that no plan makes, such as booleans or ids."""
        if (x, dtype) not in self.encodings:
            self.encodings[x, dtype] = self._enter(x, -1, dtype)
        return self.encodings[x, dtype]

    def made(self, y: int, floats: np.ndarray) -> None:
        """Note that the latest call has written y."""
        self.encodings[y], self.ready[y] = floats, len(self.schedule) - 1

    def dense(self, x: int, axis: int) -> np.ndarray:
        """Return x with an axis moved last, in C order."""
        moved = move_axis(self.floats(x, axis), axis, -1)
        if moved.flags.c_contiguous:
            return moved
        if (key := (x, axis % moved.ndim)) not in self.encodings:
            self.encodings[key], self.ready[x] = placeholder(moved.shape, np.float32), len(self.schedule)
            self.copy(moved, self.encodings[key])
        return self.encodings[key]

    def copy(self, x: np.ndarray, target: np.ndarray) -> None:
        """Copy floats of up to four axes. The target's last one is contiguous."""
        more = (None,) * (4 - x.ndim)
        self.call("gather", x[more], target[more])

    def rows(self, x: int, axis: int) -> np.ndarray:
        return self.dense(x, axis).reshape(-1, self.specs[x].shape[axis])

    def _reader(self, x: int, axis: int) -> Producer | np.ndarray:
        """Return the source of a fused kernel on x. Images in another layout are transposed by tiles."""
        if rounded := self._rounded_rows(x, axis):
            return Producer(lambda tasks, tile, out: rounded.write(tasks, tile.rows, out), 0.1)
        images = move_axis(self.floats(x, axis), axis, -1)
        if images.ndim < 4 or images.flags.c_contiguous:
            return self.rows(x, axis)

        def write(tasks: TaskList, tile: RowTile, out: np.ndarray) -> None:
            tasks.call("gather", images[tile.pixels], tile.images(out))

        return Producer(write, 0.2, Window.make((images.shape[1], images.shape[2]), 1, 1, 0))

    def _rounder(self, x: int, axis: int, stages: list[Stage]) -> FusedKernel:
        if (tail := self._open_tail(x, axis)) is None:
            shape = self.specs[x].shape
            self.schedule.append(tail := FusedKernel(self._reader(x, axis), shape, axis % len(shape), []))
        tail.rounding = stages
        return tail

    def pack(self, x: int, y: int, axis: int, threshold: np.ndarray, flip: np.ndarray) -> None:
        """Make y the bits (x ≥ threshold) XOR flip."""
        stages: list[Stage] = []
        if flip.any():  # "not x ≥ t" is −x > −t, and nothing is above infinity
            with np.errstate(all="ignore"):
                above = np.where(threshold == -np.inf, np.nan, np.nextafter(-threshold, np.float32(np.inf)))
            threshold = np.where(flip, np.where(np.isnan(threshold), -np.inf, above), threshold)
            stages = [(kinds.MULTIPLY, np.where(flip, -1, 1))]
        tail = self._rounder(x, axis, [*stages, (kinds.TO_BITS, threshold)])
        tail.words = placeholder((tail.rows, word_count(tail.channels)), np.uint32)
        self.encodings[y, "words"] = tail.words.reshape(*last(tail.shape, tail.axis)[:-1], -1)

    def words(self, x: int) -> np.ndarray:
        """Return the bits of a packed value."""
        if (x, "words") not in self.encodings:
            *rows, channels = last(self.specs[x].shape, self.specs[x].packed_axis or -1)
            self.encodings[x, "words"] = placeholder((*rows, word_count(channels)), np.uint32)
            self.entries.append((x, self.encodings[x, "words"]))
        return self.encodings[x, "words"]

    def codes(self, x: int, format: NumberFormat) -> np.ndarray:
        """Return the bytes to which x rounds. An image's are channels-last, even if x has flattened it."""
        key, axis = (x, format), 1 if len(self.specs[x].shape) == 4 else -1
        if key not in self.encodings and x in self.casts and format == PIXELS:
            self.encodings[key] = move_axis(self._enter(x, axis, np.uint8), axis, -1)
        elif key not in self.encodings:
            tail = self._rounder(
                self.on_grid(x, format, axis), axis, [*format.scaling_stages(), (kinds.TO_CODES, 0)]
            )
            tail.span = int(format.low), int(format.high)
            tail.codes = placeholder((tail.rows, tail.channels), np.uint8)
            self.encodings[key] = tail.codes.reshape(last(tail.shape, tail.axis))
        return self.encodings[key]

    def on_grid(self, x: int, format: NumberFormat, axis: int) -> int:
        """Return x; or, if stages cannot round to the format, a value that is rounded already."""
        if format.is_plain:
            return x
        rows, step, y = self.rows(x, axis), np.full(1, format.step, np.float32), self.another(x)

        def write(tasks: TaskList, tile: RowTile, out: np.ndarray) -> None:
            given, unused = rows[tile.rows].reshape(1, -1), tasks.scratch("nan_flags", (1,))
            tasks.call(
                "round_to_levels", given, step, None, format.levels, 0, out.reshape(1, -1), None, unused
            )

        self.start(y, axis, Producer(write, 0.2))
        return y

    def another(self, like: int) -> int:
        """Return the number of a new float32 value, shaped like another, that has one reader."""
        value = min(self.specs) - 1
        self.specs[value], self.readers[value] = Spec(self.specs[like].shape, "float32"), 1
        return value


def last(shape: tuple[int, ...], axis: int) -> tuple[int, ...]:
    """Return a shape with one axis moved last."""
    lengths = list(shape)
    lengths.append(lengths.pop(axis))
    return tuple(lengths)
