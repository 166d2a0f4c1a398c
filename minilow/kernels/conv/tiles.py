"""Cutting the windows of a batch into pieces, so that scratch memory grows with neither batch nor image."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from minilow.cuda import Array
from minilow.kernels.window import Window

TILE_BYTES = {"cpu": 2 << 20, "gpu": 256 << 20}
IMAGE_BYTES = 16 << 20  # an image that needs no more stays whole, which is quicker
ALL = (slice(None),)


class Tile(NamedTuple):
    """A run of images, a band of one image's rows of windows, or part of one such row.

    `windows` indexes (B, Ho, Wo), where they are contiguous. `pixels` indexes what they read of (B, H, W),
    and `window` slides over just that.
    """

    windows: tuple[slice, ...]
    pixels: tuple[slice, ...]
    window: Window


class Tiles:
    """The tiles for work that needs `scratch` elements a window, on the device of `like`.

    Attributes:
        whole: Whether images stay whole, so that every tile has the given window.
    """

    def __init__(self, window: Window, scratch: int, like: Array) -> None:
        self.window, self.bytes = window, 4 * scratch
        self.limit = TILE_BYTES["cpu" if isinstance(like, np.ndarray) else "gpu"]
        self.image_bytes = self.bytes * window.out_pixels
        self.whole = self.image_bytes <= self.limit or self.image_bytes <= IMAGE_BYTES

    def of(self, count: int) -> Iterable[Tile]:
        """Return the tiles of `count` images, in the order of their windows."""
        if self.whole and (count == 1 or 0 < count * (self.image_bytes or 1) <= self.limit):
            return (Tile(ALL, ALL, self.window),)
        if not self.whole:
            images = (slice(i, i + 1) for i in range(count))
            return (Tile((i, *a), (i, *b), window) for i in images for a, b, window in self.parts())
        return [Tile((run,), (run,), self.window) for run in self._cuts(count, self.image_bytes)]

    def parts(self) -> Iterator[Tile]:
        """Yield the tiles of one image, with no index for the batch."""
        if self.whole:
            yield Tile(ALL, ALL, self.window)
            return
        vertical, horizontal = self.window.vertical, self.window.horizontal
        for rows in self._cuts(vertical.count, self.bytes * horizontal.count):
            lines, down = vertical.cropped(rows)
            for columns in self._cuts(horizontal.count, self.bytes):
                pixels, across = horizontal.cropped(columns)
                yield Tile((rows, columns), (lines, pixels), Window(down, across))

    def _cuts(self, count: int, each: int) -> Iterator[slice]:
        pieces = min(count, -(-each * count // self.limit) or 1)
        return (slice(count * i // pieces, count * (i + 1) // pieces) for i in range(pieces))
