"""Where the values of a plan lie: in one piece of memory, which they share in turn, and which calls reuse."""

from __future__ import annotations

import math
import mmap
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from minilow.kernels.device.dispatch import cpu

LINE = 64  # bytes; every buffer starts on a cache line
Call = tuple[str, tuple[Any, ...]]  # a kernel's name and arguments


class CallGroup(NamedTuple):
    """Lanes of calls that may run side by side. If a kernel `may_split`, it uses the threads itself."""

    task_lists: list[list[Call]]
    may_split: bool = False


class Buffer(np.ndarray):
    """Stands for memory that is placed later. It is never touched: only the views of it matter."""


def placeholder(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    """Return an array of a new Buffer. A large one takes only addresses."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    return Buffer(shape, dtype, mmap.mmap(-1, size) if size >= 2**16 else None).view(np.ndarray)


def on_lines(shape: tuple[int, ...], dtype: Any = np.float32) -> np.ndarray:
    """Return an empty array that starts on a cache line, so that no vector of it needs two."""
    memory = np.empty(math.prod(shape) * np.dtype(dtype).itemsize + LINE, np.uint8)
    return np.ndarray(shape, dtype, memory, -_address(memory) % LINE)


def _buffer_of(x: Any) -> Buffer | None:
    while isinstance(x, np.ndarray) and not isinstance(x, Buffer):
        x = x.base
    return x if isinstance(x, Buffer) else None


def _address(x: np.ndarray) -> int:
    return x.__array_interface__["data"][0]


class Region(NamedTuple):
    """A view of the numbered buffer."""

    buffer: int
    shape: tuple[int, ...]
    dtype: np.dtype
    offset: int
    strides: tuple[int, ...]

    def within(self, memory: np.ndarray) -> np.ndarray:
        """NumPy refuses a view that reaches outside the buffer's memory, so no kernel can be given one."""
        return np.ndarray(self.shape, self.dtype, memory, self.offset, self.strides)


class CallPlan:
    """Groups of calls on placeholders. Each of the `entries` is a whole buffer, and the `exits` are views.

    Those buffers are the ends, which each call brings. The rest lie in an arena, and so does the `nan_flags`.

    Attributes:
        sizes: Of each buffer, in bytes. The entries come first.
        ends: The numbers of the entries' buffers, and then of the exits' own.
        starts: By buffer, in the arena. Two overlap only if no group lies within the use of both.
    """

    def __init__(
        self,
        groups: list[CallGroup],
        entries: list[np.ndarray],
        exits: list[np.ndarray],
        nan_flags: np.ndarray,
    ) -> None:
        numbers: dict[int, int] = {}
        self.sizes: list[int] = []
        addresses: list[int] = []
        uses: list[list[int]] = []  # the first and the last group of each buffer

        def placed(x: Any, time: int) -> Any:
            if not isinstance(x, np.ndarray) or (buffer := _buffer_of(x)) is None:
                return x
            number = numbers.setdefault(id(buffer), len(numbers))
            if number == len(uses):
                self.sizes.append(buffer.nbytes)
                addresses.append(_address(buffer))
                uses.append([time, time])
            uses[number][1] = time
            return Region(number, x.shape, x.dtype, _address(x) - addresses[number], x.strides)

        def placed_calls(tasks: list[Call], time: int) -> list[Call]:
            return [(kernel, tuple(placed(x, time) for x in arguments)) for kernel, arguments in tasks]

        self.entries, self.nan_flags = [placed(x, -1) for x in entries], placed(nan_flags, -1)
        self.groups = [
            CallGroup([placed_calls(tasks, time) for tasks in task_lists], may_split)
            for time, (task_lists, may_split) in enumerate(groups)
        ]
        *self.exits, _ = (placed(x, len(groups)) for x in (*exits, nan_flags))
        self.ends = sorted({x.buffer for x in (*self.entries, *self.exits)})
        inner = (i for i in range(len(uses)) if i not in self.ends)
        self.starts = lowest_gaps({i: (self.sizes[i], *uses[i]) for i in inner})
        self.size = max(start + self.sizes[i] for i, start in self.starts.items())


def lowest_gaps(buffers: dict[Any, tuple[int, ...]]) -> dict[Any, int]:
    """Give each (size, first use, last use) in turn the lowest place that is free at its first use."""
    starts = {}
    taken: list[tuple[int, int, int]] = []  # from, to, and until which group
    for number, (size, first, last) in buffers.items():
        taken, start = sorted(piece for piece in taken if piece[2] >= first), 0
        for begin, end, _ in taken:
            if begin - start >= size:
                break
            start = end
        taken.append((start, start + size + -size % LINE, last))
        starts[number] = start
    return starts


class Arena:
    """The memory of one call at a time. It grows to fit the largest plan that has run in it."""

    def __init__(self) -> None:
        self.memory = np.empty(0, np.uint8)
        self.plans: weakref.WeakKeyDictionary[CallPlan, Any] = weakref.WeakKeyDictionary()

    def buffers(self, plan: CallPlan) -> dict[int, np.ndarray]:
        if plan.size > self.memory.size:
            self.plans.clear()
            self.memory = on_lines((plan.size,), np.uint8)
        return {i: self.memory[start : start + plan.sizes[i]] for i, start in plan.starts.items()}

    def bind(self, plan: CallPlan) -> tuple[Callable[[list[np.ndarray]], None], np.ndarray]:
        """Return the plan as a native function of its ends, and its NaN flag."""
        ends = {i: placeholder((plan.sizes[i],), np.uint8) for i in plan.ends}
        buffers, native = self.buffers(plan) | ends, cpu().native.Plan(list(ends.values()), len(plan.entries))

        def real(x: Any) -> Any:
            return x.within(buffers[x.buffer]) if isinstance(x, Region) else x

        for task_lists, may_split in plan.groups:
            native.add(
                [[(name, tuple(map(real, given))) for name, given in tasks] for tasks in task_lists],
                may_split,
            )
        self.plans[plan] = native.run, real(plan.nan_flags)
        return self.plans[plan]
