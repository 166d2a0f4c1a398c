"""The geometry of a sliding window, as index tables that every convolution and pooling kernel shares."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Any

import numpy as np

from minilow import cuda
from minilow.cuda import Array
from minilow.utils.arguments import pair
from minilow.utils.arrays import window_count

Pair = tuple[int, int]


@dataclass(frozen=True)
class Window:
    """A kernel of `ksize` sliding over images of `size`. Pixels, windows and taps are numbered row by row."""

    size: Pair
    ksize: Pair
    stride: Pair
    pad: Pair
    dilate: Pair
    out_size: Pair

    @staticmethod
    def make(
        size: Pair, ksize: Any, stride: Any, pad: Any, dilate: Any = 1, cover_all: bool = False
    ) -> Window:
        """Check the arguments, each an integer or a pair, and work out the output size."""
        ksize, stride = pair("ksize", ksize, 1), pair("stride", stride, 1)
        pad, dilate = pair("pad", pad, 0), pair("dilate", dilate, 1)
        rows, columns = (window_count(*axis, cover_all) for axis in zip(size, ksize, stride, pad, dilate))
        if min(rows, columns, *size) < 1:
            raise ValueError(
                f"x must be at least as large as the window: got images of {size} "
                f"for ksize={ksize}, pad={pad} and dilate={dilate}"
            )
        return Window(size, ksize, stride, pad, dilate, (rows, columns))

    @property
    def pixels(self) -> int:
        return self.size[0] * self.size[1]

    @property
    def out_pixels(self) -> int:
        return self.out_size[0] * self.out_size[1]

    @property
    def tap_count(self) -> int:
        return self.ksize[0] * self.ksize[1]

    @property
    def reads_padding(self) -> bool:
        return len(_host_tables(self)["edge"]) > 0

    @property
    def has_empty_window(self) -> bool:
        """Whether some window of a pooling holds only padding."""
        axes = zip(self.size, self.ksize, self.stride, self.pad, self.out_size)
        return any(pad >= k or (count - 1) * stride - pad >= size for size, k, stride, pad, count in axes)

    def table(self, name: str, like: Array) -> Array:
        """Return a table on the device of `like`. All are made, and uploaded, at the first call.

        taps         (windows, taps): the pixel that each tap reads, or -1
        inverse      (pixels, taps): the window in which each tap reads the pixel, or -1
        reversed     `inverse` with the taps in reverse order
        upside_down  `inverse` with only the kernel's rows in reverse order
        borders      (kinds, taps), float32: each pattern of taps in the padding, 1 where they are
        border_kind  (windows,): which of those patterns each window has
        edge         the windows that read any padding
        edge_borders (those windows, taps), float32: their patterns
        """
        return _tables(self, cuda.device_of(like), cuda.get_array_module(like))[name]


@functools.lru_cache(maxsize=256)
def _tables(window: Window, device: int, xp: Any) -> dict[str, Array]:
    return {name: cuda.to_device(device, table) for name, table in _host_tables(window).items()}


@functools.lru_cache(maxsize=256)
def _host_tables(window: Window) -> dict[str, np.ndarray]:
    places, patterns, kinds = [], [], []
    for size, k, stride, pad, dilate, count in zip(*vars(window).values()):
        place = np.arange(count)[:, None] * stride + np.arange(k) * dilate - pad
        outside = (place < 0) | (place >= size)
        pattern, kind = np.unique(outside, axis=0, return_inverse=True)
        places.append(np.where(outside, -1, place))
        patterns.append(pattern)
        kinds.append(kind.reshape(-1))
    row, column = places[0][:, None, :, None], places[1][None, :, None, :]
    taps = np.where((row < 0) | (column < 0), -1, row * window.size[1] + column).reshape(
        window.out_pixels, -1
    )
    inverse = np.full((window.pixels, window.tap_count), -1, np.int32)
    p, t = np.nonzero(taps >= 0)
    inverse[taps[p, t], t] = p
    borders = patterns[0][:, None, :, None] | patterns[1][None, :, None, :]
    edge = np.flatnonzero((taps < 0).any(axis=1))
    return {
        "taps": taps.astype(np.int32),
        "inverse": inverse,
        "reversed": inverse[:, ::-1].copy(),
        "upside_down": inverse.reshape(-1, *window.ksize)[:, ::-1].reshape(inverse.shape).copy(),
        "edge": edge.astype(np.int32),
        "edge_borders": (taps[edge] < 0).astype(np.float32),
        "borders": borders.reshape(-1, window.tap_count).astype(np.float32),
        "border_kind": (kinds[0][:, None] * len(patterns[1]) + kinds[1]).reshape(-1).astype(np.int32),
    }
