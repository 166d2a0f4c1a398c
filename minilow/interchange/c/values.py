"""A value that is not stored yet: the lines that compute one element, and what is still to be done to it.

A *code* is a rounded value's integer, counted from the least. A *level* is the float that it stands for.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence

import numpy as np

from minilow.interchange.c import stages
from minilow.interchange.c.source import CArray, CFile, Passes, affine
from minilow.interchange.c.stages import LooseStage, Stage
from minilow.kernels.window import Window

Size = tuple[int, int]  # channels and pixels
Lines = list[str]


@dataclasses.dataclass(frozen=True)
class Stream:
    """For pixel p and channel c, `lines` set the integer `sum`, or else the float `v`. The `stages` follow.

    Attributes:
        reach: The greatest size of the sum; 0 for floats.
        offset: What each channel's sum lacks.
        span: If the sum is only a byte or a bit, its least and greatest value.
        source: The array, if `lines` only read its element at p and c.
        pools: The max poolings that are yet to come, each with the number of stages before it.
        frame: Puts lines into loops of its own, which set p and c and all that `lines` need.
        shortcut: For floats that come from integers. From stages that give codes, it makes the lines that set
            `code` in place of all the others, or None.
        passes: The arrays that it reads in order, and in no other way. So a result may overwrite them.
    """

    title: str
    size: Size
    lines: Lines
    reach: int = 0
    stages: tuple[Stage, ...] = ()
    offset: np.ndarray = dataclasses.field(default_factory=lambda: np.zeros(1, np.int64))
    span: tuple[int, int] | None = None
    source: CArray | None = None
    pools: tuple[tuple[Window, int], ...] = ()
    frame: Callable[[Lines], Lines] | None = None
    shortcut: Callable[[Sequence[Stage]], Lines | None] | None = None
    passes: Passes = dataclasses.field(default_factory=dict)

    @classmethod
    def of(cls, x: CArray, after: Sequence[Stage] = ()) -> Stream:
        """Return the stream that reads an array."""
        title = "the input" if x.is_callers else x.name
        if x.kind == "floats":
            stream = cls(title, (x.channels, x.pixels), [], stages=tuple(after))
        else:
            stream = cls(title, (x.channels, x.pixels), [], max(map(abs, x.span)), tuple(after), span=x.span)
        return stream.reading(x.read("p", "c"), source=x)

    def reading(self, element: str, size: Size | None = None, source: CArray | None = None) -> Stream:
        """For a stream that reads an array, return one that reads this element of it instead."""
        line = f"int32_t sum = {element};" if self.reach else f"float v = {element};"
        passes = {source: np.arange(source.pixels)} if source else {}
        return dataclasses.replace(self, size=size or self.size, lines=[line], source=source, passes=passes)

    @property
    def array(self) -> CArray:
        """The `source`, of a stream that has one."""
        assert self.source is not None
        return self.source

    @property
    def final_size(self) -> Size:
        return (self.size[0], self.pools[-1][0].out_pixels) if self.pools else self.size

    @property
    def is_level(self) -> bool:
        """Whether the value is one function of a byte or a bit."""
        return self.span is not None and stages.are_uniform(self.stages)

    def levels(self) -> np.ndarray:
        """Return the value for each sum within the `span`."""
        assert self.span is not None
        return stages.in_numpy(self.stages, np.arange(self.span[0], self.span[1] + 1, dtype=np.float32))

    def then(self, more: Sequence[LooseStage]) -> Stream:
        return dataclasses.replace(self, stages=(*self.stages, *stages.made(more)))

    def floats(self, source: CFile) -> Lines:
        """Return the lines that set v to the value."""
        lines = list(self.lines)
        if self.reach:
            whole = affine("sum", 1, source.per_channel("offsets", self.offset.astype(np.int32)))
            lines.append(f"float v = (float){whole};")
        return lines + stages.in_c(source, self.stages)
