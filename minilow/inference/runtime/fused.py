"""A kernel and the elementwise work after it, which runs on each tile of the result while that is cached."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from minilow.inference.runtime.arena import Call, CallGroup, on_lines, placeholder
from minilow.kernels.number_format import NumberFormat
from minilow.kernels.reference.epilogues import TO_FLOATS
from minilow.kernels.window import Window

Stage = tuple[int, Any]  # of reference/epilogues.py, and its term: a number, or one for each channel

TILE_FLOATS = 2**15
TILE_ROWS = 192  # or more, so that a tile pays for reading the weights
MOST_TILES = 256
THREAD_ROWS = 16  # with fewer for each thread, the kernel divides its columns instead
EPILOGUE_COST = 0.1  # nanoseconds for an element, roughly
SHARED_COST = 30_000  # nanoseconds; shorter work gains less from threads than it loses between caches


class RowTile(NamedTuple):
    """Some `rows` of a result. They are the windows of `window` over the input's part `pixels`."""

    rows: slice
    pixels: Any
    window: Any = None

    def images(self, out: np.ndarray) -> np.ndarray:
        """View the rows as (images, height, width, channels)."""
        return out.reshape(-1, *self.window.out_size, out.shape[1])


class TaskList:
    """The calls of one thread within a fused kernel."""

    def __init__(self) -> None:
        self.calls: list[Call] = []
        self._scratch: dict[str, np.ndarray] = {}

    def call(self, kernel: str, *arguments: Any) -> None:
        self.calls.append((kernel, arguments))

    def scratch(self, name: str, shape: tuple[int, ...], dtype: Any = np.float32) -> np.ndarray:
        """Return memory that all the thread's tiles share."""
        size = math.prod(shape)
        if name not in self._scratch or self._scratch[name].size < size:
            self._scratch[name] = placeholder((size,), dtype)
        return self._scratch[name][:size].reshape(shape)


class RoundedValue(NamedTuple):
    """A value that is kept as dense bytes, since it has been rounded to a uniform format anyway."""

    codes: np.ndarray
    format: NumberFormat

    def write(self, tasks: TaskList, part: Any, out: np.ndarray) -> None:
        """Add the call that writes a part of it as floats."""
        format = self.format
        span = int(format.low), int(format.high)
        tasks.call("dequantize", self.codes[part].ravel(), span, format.zero, format.step, out.ravel())

    def read(self, tasks: TaskList, part: Any) -> np.ndarray:
        """Return a part of it as floats, in memory that the thread's next tile uses again."""
        out = tasks.scratch("rounded", self.codes[part].shape)
        self.write(tasks, part, out)
        return out


Write = Callable[[TaskList, RowTile, np.ndarray], None]


class Producer(NamedTuple):
    """The main kernel: `write(tasks, tile, out)` adds the calls that fill the float32 (rows, channels).

    Attributes:
        cost: The nanoseconds for an element, roughly.
        window: None if each row of the result comes from one row of the input.
        splits: Whether a tile may be part of an image.
        unscaled: None, or a quicker `write` that leaves the scales out, and the stages that apply them.
        streams: Whether its weights come from memory, as a language model's do. Threads then help short calls
            too.
    """

    write: Write
    cost: float
    window: Window | None = None
    splits: bool = True
    unscaled: tuple[Write, list[Stage]] | None = None
    streams: bool = False


@dataclasses.dataclass(eq=False)
class FusedKernel:
    """Makes a value of `shape`, whose channels are on `axis` and last in memory. Its arrays are (rows, ...).

    The `stages` give the value, which goes to `floats` if that is set. The `rounding` stages then lead on to
    `words` or `codes`.
    """

    source: Producer | np.ndarray
    shape: tuple[int, ...]
    axis: int
    stages: list[Stage]
    rounding: list[Stage] = dataclasses.field(default_factory=list)
    other: Any = None
    floats: Any = None
    words: Any = None
    codes: Any = None
    span: tuple[int, int] = (0, 0)  # of the codes

    def __post_init__(self) -> None:
        self.channels = self.shape[self.axis]
        self.rows = math.prod(self.shape) // self.channels

    def group(self, threads: int, nan_flags: np.ndarray) -> CallGroup:
        self._move_scales()
        source, window = self.source, getattr(self.source, "window", None)
        if isinstance(source, Producer):  # for a few rows, it is reading the weights that takes the time
            cost = (source.cost * max(self.rows, 4) + EPILOGUE_COST * self.rows) * self.channels
        else:
            cost = EPILOGUE_COST * self.rows * self.channels
        shared = threads > 1 and (cost >= SHARED_COST or getattr(source, "streams", False))
        count = min(threads, math.ceil(cost / SHARED_COST) + 1) if shared else 1
        count = count if self.rows >= THREAD_ROWS * count else 1
        has_scratch = isinstance(source, Producer) or isinstance(self.other, RoundedValue)
        wanted = max(1, round(self.rows / max(TILE_FLOATS / self.channels, TILE_ROWS)))
        wanted = count * math.ceil(min(wanted, MOST_TILES) / count) if has_scratch else count
        tiles = list(_tiles(self.rows, window, wanted, getattr(source, "splits", True)))
        task_lists, program = [TaskList() for _ in range(min(count, len(tiles)))], self._program()
        for i, tile in enumerate(tiles):
            self._write(task_lists[i * len(task_lists) // len(tiles)], tile, program, nan_flags)
        return CallGroup([tasks.calls for tasks in task_lists], shared and len(task_lists) == 1)

    def _move_scales(self) -> None:
        """Where only bytes come out, the scales cost nothing in the epilogue, which estimates all at once."""
        only_bytes = self.codes is not None and self.floats is None and self.other is None
        if only_bytes and isinstance(self.source, Producer) and self.source.unscaled:
            write, scaling = self.source.unscaled
            self.source = self.source._replace(write=write, unscaled=None)
            self.stages = [*scaling, *self.stages]

    def _program(self) -> tuple[np.ndarray, np.ndarray, int]:
        """Return the stages and their terms, and how many rows count as one so that they fill the vectors."""
        keeps = self.floats is not None and (self.stages or not isinstance(self.source, Producer))
        stages = [*self.stages, *[(TO_FLOATS, 0)] * bool(keeps), *self.rounding]
        joined = 16 // math.gcd(self.channels, 16) if self.words is None and self.channels < 64 else 1
        terms = on_lines((len(stages), joined, self.channels))
        for row, (_, term) in zip(terms, stages):
            row[...] = term
        return np.array([kind for kind, _ in stages], np.int32), terms, joined

    def _write(self, tasks: TaskList, tile: RowTile, program: Any, nan_flags: np.ndarray) -> None:
        (stages, terms, joined), count = program, tile.rows.stop - tile.rows.start
        arrays = [x if x is None else x[tile.rows] for x in (self.floats, self.words, self.codes)]
        if isinstance(self.other, RoundedValue):
            arrays.insert(0, self.other.read(tasks, tile.rows))
        else:
            arrays.insert(0, None if self.other is None else self.other[tile.rows])
        if isinstance(self.source, Producer):
            x = arrays[1]
            if x is None:
                x = tasks.scratch("sums", (count, self.channels))
            self.source.write(tasks, tile, x)
        else:
            x = self.source[tile.rows]
        if not len(stages):
            return
        arrays[1] = arrays[1] if TO_FLOATS in stages else None
        rest = count % joined
        for rows, width in ((slice(0, count - rest), joined), (slice(count - rest, count), 1)):
            if rows.start < rows.stop:
                parts = [y if y is None else y[rows].reshape(-1, width * y.shape[1]) for y in (x, *arrays)]
                own = np.ascontiguousarray(terms[:, :width]).reshape(len(stages), -1)
                tasks.call("epilogue", parts[0], stages, own, *parts[1:], self.span, nan_flags)


def _runs(length: int, count: int) -> Iterator[slice]:
    count = min(count, length)
    return (slice(length * i // count, length * (i + 1) // count) for i in range(count))


def _tiles(rows: int, window: Window | None, wanted: int, splits: bool) -> Iterator[RowTile]:
    """Cut a result into about so many runs of rows, of images, or of one image's lines."""
    if window is None:
        yield from (RowTile(run, run) for run in _runs(rows, wanted))
        return
    size, (height, width) = window.out_pixels, window.out_size
    images = rows // size
    if wanted <= images or not splits:
        yield from (
            RowTile(slice(run.start * size, run.stop * size), run, window) for run in _runs(images, wanted)
        )
        return
    pairs = _runs(
        math.ceil(height / 2), math.ceil(wanted / images)
    )  # Winograd's method takes two lines at once
    runs = [slice(2 * run.start, min(2 * run.stop, height)) for run in pairs]
    crops = [(run, *window.vertical.cropped(run)) for run in runs]
    parts = [(run, lines, Window(axis, window.horizontal)) for run, lines, axis in crops]
    for i in range(images):
        for run, lines, part in parts:
            place = slice(i * size + run.start * width, i * size + run.stop * width)
            yield RowTile(place, (slice(i, i + 1), lines), part)
