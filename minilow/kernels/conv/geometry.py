"""The geometry of a convolution on channels-last operands, and the steps that its kernels share.

x is (B, H, W, C), w is (O, kh, kw, C / groups), and y and g are (B, Ho, Wo, O). Where windows are unfolded,
that is done a tile at a time, and groups are the batch axis of one product.
"""

from __future__ import annotations

import importlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from minilow.cuda import Array
from minilow.kernels.conv.tiles import ALL, Tiles
from minilow.kernels.device import memory
from minilow.kernels.device.dispatch import backend
from minilow.kernels.layout import dense, working
from minilow.kernels.matmul import floats
from minilow.kernels.operand import Engine, Operand, Plan
from minilow.kernels.window import Window

CUDNN = "minilow.kernels.gpu.cudnn"  # which is imported only for a GPU


def has_cudnn() -> bool:
    return importlib.import_module(CUDNN).available()


class ConvolutionGeometry:
    """One convolution's windows and groups. The padding, and what `cover_all` adds, reads `pad_value`."""

    def __init__(self, window: Window, groups: int = 1, pad_value: int = 0, cudnn: bool = False) -> None:
        self.window, self.groups, self.pad_value = window, groups, pad_value
        self.cudnn: Any = importlib.import_module(CUDNN) if cudnn else None

    def finished(self, plan: Plan, w: Operand, bias: Array = None) -> Plan:
        """Make a plan that pads with 0 also add `bias`, and then the share of `pad_value`."""
        if bias is None and not self.pad_value:
            return plan
        shares: Any = tuple
        if self.pad_value:
            tap_sums = w.unpack().sum(axis=3).reshape(w.shape[0], -1).T
            tiles = Tiles(self.window, self.window.tap_count + w.shape[0], tap_sums)

            def each_share() -> Iterator[tuple[Any, Array]]:
                for part in tiles.parts():
                    patterns, kind = part.window.borders(tap_sums)
                    share = self.pad_value * (patterns.astype(tap_sums.dtype, copy=False) @ tap_sums)
                    yield ALL + part.windows, share[kind].reshape(*part.window.out_size, -1)

            shares = list(each_share()).copy if tiles.whole else each_share

        def run(x: Operand) -> Array:
            y = plan.run(x)
            if bias is not None:
                y += bias
            for windows, share in shares():
                y[windows] += share
            return y

        return Plan(plan.kernel, run)

    def border_sums(self, g: Array, window: Window, engine: Engine) -> Array:
        """Return, as (O, kh, kw, 1), the sum of g over the windows in which each tap reads padding."""
        sums: Array = None
        for part in Tiles(window, window.tap_count, g).parts():
            edge, patterns = part.window.edge(g)
            rows = g[ALL + part.windows].reshape(len(g), part.window.out_pixels, g.shape[3])
            rows = rows.take(edge, axis=1)
            if rows.itemsize == 1 and len(rows) <= 128:  # 16 bits hold these sums, and are quicker
                totals = working(rows.sum(axis=0, dtype=np.int16))
            else:
                totals = working(rows).sum(axis=0)
            share = floats.multiply(totals.T[None], patterns.astype(totals.dtype, copy=False), engine)
            sums = share if sums is None else sums + share
        return sums.reshape(-1, *window.ksize, 1)

    def images(self, x: Operand, index: tuple[slice, ...]) -> Array:
        """Return a tile of x as floats."""
        return (x if index is ALL else x.map_rows(lambda array: array[index])).unpack()

    def grouped(self, images: Array) -> Array:
        """View dense (B, H, W, C) as (groups, B·H·W, C / groups)."""
        if self.groups == 1:
            return images.reshape(1, -1, images.shape[3])
        return images.reshape(-1, self.groups, images.shape[3] // self.groups).swapaxes(0, 1)

    def by_group(self, images: Array) -> Array:
        """View (B, H, W, C) as (groups, B, H, W, C / groups)."""
        return images.reshape(*images.shape[:3], self.groups, -1).transpose(3, 0, 1, 2, 4)

    def im2col(self, images: Array, window: Window, channels: slice | None = None) -> Array:
        """Return (groups, B·windows, taps·channels) floats, from some channels of each group."""
        if self.groups > 1 or channels:
            images = self.by_group(images)[..., channels or slice(None)]
            images = images.reshape(-1, *images.shape[2:])
        rows, length = len(images) // self.groups * window.out_pixels, window.tap_count * images.shape[3]
        scattered = images.shape[3] > 1 and images.strides[3] != images.itemsize
        if scattered and window.pixels < window.out_pixels * window.tap_count:
            images = dense(images)  # pixels that are read several times have their channels gathered once
        out = memory.empty((self.groups, rows, length), images.dtype, images)
        backend(images).im2col(images, window.axes, out)
        return out

    def weight_matrix(self, w: Operand) -> Operand:
        """Return w as (groups, O / groups, taps·channels)."""
        return w.flattened(self.groups, w.shape[0] // self.groups)
