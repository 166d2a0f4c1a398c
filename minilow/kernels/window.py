"""The geometry of a sliding window: a few integers for each axis, from which kernels work every place out."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from minilow.cuda import Array
from minilow.kernels.device.caches import cached
from minilow.kernels.device.uploads import tables
from minilow.utils.arguments import integer, pair
from minilow.utils.arrays import window_count

Pair = tuple[int, int]


class Axis(NamedTuple):
    """Tap t of window o reads pixel (o·stride + t·dilate − pad) / spread.

    If that is no whole number from 0 to size − 1, it reads padding. There are `count` windows of `ksize`
    taps. Only a transposed axis has a `spread` above 1 or a negative `dilate`.
    """

    size: int
    ksize: int
    stride: int
    pad: int
    dilate: int
    count: int  # type: ignore[assignment]
    spread: int = 1

    def transposed(self) -> Axis:
        """Return the axis in which pixels and windows change places."""
        return Axis(self.count, self.ksize, self.spread, -self.pad, -self.dilate, self.size, self.stride)

    def mirrored(self) -> Axis:
        """Return the axis with its taps in reverse order."""
        return self._replace(pad=self.pad - (self.ksize - 1) * self.dilate, dilate=-self.dilate)

    def ends(self, start: int, stop: int) -> Pair:
        """Return the first and the last pixel that a run of windows reaches, as if the image had no edges."""
        reach = (self.ksize - 1) * self.dilate
        first, last = start * self.stride + min(reach, 0), (stop - 1) * self.stride + max(reach, 0)
        return (first - self.pad) // self.spread, (last - self.pad) // self.spread

    def cropped(self, windows: slice) -> tuple[slice, Axis]:
        """Return the pixels that some windows need, at least one, and the axis of just those."""
        first, last = (min(max(n, 0), self.size - 1) for n in self.ends(windows.start, windows.stop))
        pad = self.pad - windows.start * self.stride + first * self.spread
        count = windows.stop - windows.start
        return slice(first, last + 1), self._replace(size=last + 1 - first, pad=pad, count=count)

    def phases(self) -> Iterator[tuple[slice, slice, Axis]]:
        """Split the adjoint of a strided axis into plain convolutions, which multiply no inserted zeros.

        Yield every stride-th pixel, the taps that reach them, and the axis along which they read the windows.
        """
        common = math.gcd(self.stride, self.dilate)
        every, dilate = self.stride // common, self.dilate // common
        for last in range(max(self.ksize - every, 0), self.ksize):
            windows, pixel = divmod(last * self.dilate - self.pad, self.stride)
            if count := len(range(pixel, self.size, self.stride)):
                reads = Axis(self.count, last // every + 1, 1, windows, dilate, count)
                yield slice(pixel, None, self.stride), slice(last, None, -every), reads

    def in_blocks(self) -> tuple[int, Axis]:
        """Join those phases, for an axis that is not dilated: each result is a block of `stride` pixels.

        Return how many zeros go before the taps, and the axis along which the blocks read the windows. The
        padded taps then fall into runs of `stride`, and the last run goes with the first window.
        """
        first = -((self.ksize - 1 - self.pad) // self.stride)
        last = (self.stride - 1 + self.pad) // self.stride
        blocks = -(-self.size // self.stride)
        return self.stride * last - self.pad, Axis(self.count, last - first + 1, 1, -first, 1, blocks)


class Phase(NamedTuple):
    """Every stride-th of the `pixels` (B, H, W), the `taps` (O, kh, kw) that reach them, and their window."""

    pixels: tuple[slice, slice, slice]
    taps: tuple[slice, slice, slice]
    window: Window


class Window:
    """A kernel of `ksize` sliding over images of `size`. Pixels, windows and taps are numbered row by row.

    Attributes:
        axes: The vertical and the horizontal Axis as plain tuples, which is how kernels take a window.
        overhang: By how many pixels the last windows may pass the padding, on images of any size.
    """

    def __init__(self, vertical: Axis, horizontal: Axis, overhang: Pair = (0, 0)) -> None:
        self.overhang = overhang
        self.vertical, self.horizontal = vertical, horizontal
        self.axes = tuple(vertical), tuple(horizontal)
        self.size, self.ksize, self.stride, self.pad, self.dilate, self.out_size, _ = zip(*self.axes)
        self.pixels, self.out_pixels = vertical.size * horizontal.size, vertical.count * horizontal.count
        self.tap_count = vertical.ksize * horizontal.ksize

    @staticmethod
    def make(
        size: Pair,
        ksize: Any,
        stride: Any,
        pad: Any,
        dilate: Any = 1,
        cover_all: bool = False,
        empty_windows: bool = True,
    ) -> Window:
        """Check the arguments, each an integer or a pair, and work out the output size.

        Without `empty_windows`, as in pooling, `cover_all` adds no window that starts beyond the last pixel.
        """
        ksize, stride = pair("ksize", ksize, 1), pair("stride", stride, 1)
        pad, dilate = pair("pad", pad, 0), pair("dilate", dilate, 1)
        return _window(size, ksize, stride, pad, dilate, cover_all, empty_windows)

    @staticmethod
    def leading_to(size: Pair, ksize: Any, stride: Any, pad: Any, dilate: Any, outsize: Any) -> Window:
        """Return the checked window that has `size` places on images of `outsize`, with `cover_all` or not.

        A length of None, or None for both, is the one at which the last window ends with the padding.
        """
        ksize, stride = pair("ksize", ksize, 1), pair("stride", stride, 1)
        pad, dilate = pair("pad", pad, 0), pair("dilate", dilate, 1)
        outsize = (None, None) if outsize is None else outsize
        if not isinstance(outsize, (tuple, list)) or len(outsize) != 2:
            raise ValueError(f"outsize must be (height, width) or None, got {outsize!r}")
        axes = []
        for count, k, s, p, d, given in zip(size, ksize, stride, pad, dilate, outsize):
            exact = s * (count - 1) + d * (k - 1) + 1 - 2 * p
            length = exact if given is None else integer("outsize", given, 1)
            if min(count, length) < 1:
                raise ValueError(f"x must be larger: images of {size} leave nothing under pad={pad}")
            if abs(length - exact) >= s:
                raise ValueError(
                    f"outsize must be from {max(exact - s + 1, 1)} to {exact + s - 1} "
                    f"for a length of {count} in x, got {tuple(outsize)}"
                )
            axes.append(Axis(length, k, s, p, d, count))
        return Window(axes[0], axes[1])

    @functools.cached_property
    def transposed(self) -> Window:
        """The window that leads from each pixel to the windows that read it, with the taps reversed."""
        return Window(self.vertical.transposed().mirrored(), self.horizontal.transposed().mirrored())

    @functools.cached_property
    def phases(self) -> list[Phase]:
        """The adjoint of this window as plain convolutions, one for each phase of the stride."""
        pairs = itertools.product(self.vertical.phases(), self.horizontal.phases())
        return [
            Phase((slice(None), lines, pixels), (slice(None), down, across), Window(vertical, horizontal))
            for (lines, down, vertical), (pixels, across, horizontal) in pairs
        ]

    @property
    def phases_cover(self) -> bool:
        """Whether every pixel is in some phase."""
        return sum(phase.window.out_pixels for phase in self.phases) == self.pixels

    @functools.cached_property
    def reads_padding(self) -> bool:
        return any(a.pad > 0 or a.ends(0, a.count)[1] >= a.size for a in (self.vertical, self.horizontal))

    @property
    def has_empty_window(self) -> bool:
        """Whether some window of a pooling holds only padding."""
        axes = zip(self.size, self.ksize, self.stride, self.pad, self.out_size)
        return any(pad >= k or (count - 1) * stride - pad >= size for size, k, stride, pad, count in axes)

    def borders(self, like: Array) -> tuple[Array, ...]:
        """Return, on the device of `like`, the ways in which windows read padding. Ask only a tile's window.

        They are each kind's pattern (kinds, taps), in float32 with 1 at the taps in the padding, and the kind
        of each window.
        """
        return tables(("borders", self.axes), like, lambda: _find_borders(self))

    def edge(self, like: Array) -> tuple[Array, ...]:
        """Likewise return the windows that read any padding, and their patterns as (1, taps, windows)."""
        return tables(("edge", self.axes), like, lambda: _find_edge(self))


@cached  # of about 2 kB each
def _window(
    size: Pair, ksize: Pair, stride: Pair, pad: Pair, dilate: Pair, cover_all: bool, empty_windows: bool
) -> Window:
    overhang = [s - 1 if cover_all else 0 for s in stride]
    if not empty_windows:
        overhang = [min(most, max(k - 1 - p, 0)) for most, k, p in zip(overhang, ksize, pad)]
    counts = map(window_count, size, ksize, stride, pad, dilate, overhang)
    axes = [Axis(*axis) for axis in zip(size, ksize, stride, pad, dilate, counts)]
    if min(axes[0].count, axes[1].count, *size) < 1:
        raise ValueError(
            f"x must be at least as large as the window: got images of {size} "
            f"for ksize={ksize}, pad={pad} and dilate={dilate}"
        )
    return Window(axes[0], axes[1], (overhang[0], overhang[1]))


def _find_borders(window: Window) -> tuple[np.ndarray, ...]:
    patterns, kinds = [], []
    for size, k, stride, pad, dilate, count, _ in window.axes:
        starts, taps = np.arange(count)[:, None] * stride - pad, np.arange(k) * dilate
        outside = (taps < -starts) | (taps >= size - starts)
        new = np.r_[True, (outside[1:] != outside[:-1]).any(axis=1)]  # so that few rows are sorted
        pattern, kind = np.unique(outside[new], axis=0, return_inverse=True)
        patterns.append(pattern)
        kinds.append(kind.reshape(-1).astype(np.int32)[new.cumsum() - 1])
    both = (patterns[0][:, None, :, None] | patterns[1][None, :, None, :]).reshape(-1, window.tap_count)
    kind = (kinds[0][:, None] * len(patterns[1]) + kinds[1]).reshape(-1)
    return both.astype(np.float32), kind


def _find_edge(window: Window) -> tuple[np.ndarray, ...]:
    patterns, kind = _find_borders(window)
    edge = np.flatnonzero(patterns.max(axis=1)[kind])
    return edge, patterns[kind[edge]].T[None]
