"""Convolution and its two adjoints on channels-last operands of any kind, and what their kernels share.

x is (B, H, W, C), w is (O, kh, kw, C / groups), and y and g are (B, Ho, Wo, O). Images are unfolded a few at
a time, so scratch memory does not grow with the batch, and groups are the batch axis of one product.
"""

from __future__ import annotations

import functools
import importlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from minilow import cuda
from minilow.cuda import Array
from minilow.kernels import products, table
from minilow.kernels.dispatch import backend
from minilow.kernels.layout import dense
from minilow.kernels.operand import Engine, FloatMatrix, Operand, Plan
from minilow.kernels.window import Window

TILE_BYTES = {"cpu": 2 << 20, "gpu": 256 << 20}
_WHOLE = slice(None)


class Convolution(products.Form):
    """The products of one convolution. The padding, and what `cover_all` adds to it, reads `pad_value`."""

    # The kernels are rows of the table, so they reach its other rows through these.
    plan_product = staticmethod(functools.partial(table.plan, "product"))
    matmul = staticmethod(products.matmul)

    def __init__(self, window: Window, groups: int = 1, pad_value: int = 0, cudnn: bool = False) -> None:
        self.window, self.groups, self.pad_value = window, groups, pad_value
        self.cudnn: Any = importlib.import_module("minilow.kernels.gpu.cudnn") if cudnn else None
        if self.cudnn and not self.cudnn.available():
            self.cudnn = None

    @staticmethod
    def usable(operand: Operand) -> Operand:
        """A scale that varies from pixel to pixel cannot be taken out of a window's sum."""
        fits = operand.scale is None or operand.scale.shape[1:] == (1, 1)
        return operand if fits else FloatMatrix(operand.unpack())

    def forward(self, x: Operand, w: Operand, engine: Engine, bias: Array = None) -> tuple[Array, str]:
        kernel, run = table.plan("convolution", x, w, self, engine, bias)
        return run(x), kernel

    def input_gradient(self, g: Array, w: Operand, engine: Engine) -> Array:
        return table.plan("input gradient", FloatMatrix(g), w, self, engine).run(FloatMatrix(g))

    def weight_gradient(self, g: Array, x: Operand, engine: Engine) -> Array:
        gw = table.plan("weight gradient", FloatMatrix(g), x, self, engine).run(FloatMatrix(g))
        if self.pad_value:
            gw += self.pad_value * self.border_sums(g, engine)
        return gw

    def finished(self, plan: Plan, w: Operand, bias: Array = None) -> Plan:
        """Make a plan that pads with 0 also add `bias`, and then the share of `pad_value`."""
        addends = [] if bias is None else [bias]
        if self.pad_value:
            tap_sums = w.unpack().sum(axis=3).reshape(w.shape[0], -1).T
            per_kind = self.window.table("borders", tap_sums).astype(tap_sums.dtype) @ tap_sums
            per_window = per_kind[self.window.table("border_kind", tap_sums)]
            addends.append(self.pad_value * per_window.reshape(*self.window.out_size, -1))

        def run(x: Operand) -> Array:
            y = plan.run(x)
            for addend in addends:
                y += addend
            return y

        return Plan(plan.kernel, run) if addends else plan

    def border_sums(self, g: Array, engine: Engine) -> Array:
        """Return, as (O, kh, kw, 1), the sum of g over the windows in which each tap reads padding."""
        window, xp, (count, *_, channels) = self.window, cuda.get_array_module(g), g.shape
        edge = window.table("edge", g)
        # With the images as its taps, a fold sums each window at the edge over the batch.
        images = dense(g).reshape(count, window.out_pixels, channels).swapaxes(0, 1)[None]
        totals = xp.empty((1, len(edge), channels), g.dtype)
        backend(g).fold(images, edge.repeat(count).reshape(len(edge), count), totals)
        borders = FloatMatrix(window.table("edge_borders", g).astype(g.dtype, copy=False))
        return products.matmul(totals[0].T, borders, engine).reshape(-1, *window.ksize, 1)

    def tiles(self, images: Array, scratch: int) -> Sequence[slice]:
        """Cut a batch into runs of images, each of which needs `scratch` elements."""
        count, limit = len(images), TILE_BYTES["cpu" if isinstance(images, np.ndarray) else "gpu"]
        tiles = min(count, -(-4 * scratch * count // limit))
        if tiles <= 1:
            return (_WHOLE,) if count else ()
        return [slice(count * i // tiles, count * (i + 1) // tiles) for i in range(tiles)]

    def images(self, x: Operand, tile: slice) -> Array:
        """Return a tile of x as dense floats."""
        return dense((x if tile is _WHOLE else x.map_rows(lambda array: array[tile])).unpack())

    def grouped(self, images: Array) -> Array:
        """View dense (B, H, W, C) as (groups, B·H·W, C / groups)."""
        if self.groups == 1:
            return images.reshape(1, -1, images.shape[3])
        return images.reshape(-1, self.groups, images.shape[3] // self.groups).swapaxes(0, 1)

    def unfold(self, images: Array, taps: Array, channels: slice = _WHOLE) -> Array:
        """Return (groups, B·windows, taps·channels) floats, from some channels of each group."""
        grouped = self.grouped(images)[:, :, channels]
        grouped = grouped.reshape(self.groups * len(images), -1, grouped.shape[2])
        out = cuda.get_array_module(images).empty((len(grouped), *taps.shape, grouped.shape[2]), images.dtype)
        backend(images).unfold(grouped, taps, out)
        return out.reshape(self.groups, len(images) * len(taps), -1)

    def weight_matrix(self, w: Operand) -> Operand:
        """Return w as (groups, O / groups, taps·channels)."""
        return w.flattened(self.groups, w.shape[0] // self.groups)
