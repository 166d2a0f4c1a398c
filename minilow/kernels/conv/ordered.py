"""Convolution with the summation order of the ordered engine, on float32 operands."""

import numpy as np

from minilow.cuda import Array, get_array_module
from minilow.kernels.conv.convolution import Convolution
from minilow.kernels.conv.tiles import Tiles
from minilow.kernels.device import memory
from minilow.kernels.device.dispatch import backend
from minilow.kernels.layout import dense
from minilow.kernels.operand import Engine, Operand
from minilow.kernels.window import Window

BLOCK = 64  # channels


class OrderedConvolution(Convolution):
    """Each result has one accumulator, which takes its terms in the order given below, outermost first."""

    def forward(self, x: Operand, w: Operand, engine: Engine, bias: Array = None) -> tuple[Array, str]:
        """From the bias: block of input channels, kernel row, kernel column, channel in the block."""
        y = memory.zeros((x.shape[0], *self.window.out_size, w.shape[0]), np.float32, x.like)
        if bias is not None:
            y[...] = bias
        self._accumulate(x.unpack(), self.window, self._split(w.unpack()), y)
        return y, "fma"

    def input_gradient(self, gradient: Operand, w: Operand, engine: Engine) -> Array:
        """From 0: block of output channels, output row, kernel column, channel in the block."""
        g = gradient.unpack()
        gx = memory.zeros((len(g), *self.window.size, self.groups * w.shape[3]), np.float32, g)
        # A later output row reads a pixel through an earlier kernel row.
        upside_down = Window(self.window.transposed.vertical, self.window.horizontal.transposed())
        self._accumulate(g, upside_down, self._split(w.unpack()[:, ::-1]).swapaxes(1, 3), gx)
        return gx

    def weight_gradient(self, gradient: Operand, x: Operand, engine: Engine) -> Array:
        """From 0: sample, output row, output column."""
        g, window = gradient.unpack(), self.window
        gw = get_array_module(g).zeros((g.shape[3], *window.ksize, x.shape[3] // self.groups), np.float32)
        sums = gw.reshape(self.groups, len(gw) // self.groups, -1)
        for windows, pixels, part in Tiles(window, window.tap_count * x.shape[3], g).of(len(g)):
            columns = self.im2col(self.images(x, pixels), part).swapaxes(1, 2)
            backend(g).dot_ordered(self.grouped(dense(g[windows])).swapaxes(1, 2), columns, True, sums)
        return gw

    def _split(self, w: Array) -> Array:
        return w.reshape(self.groups, len(w) // self.groups, self.window.tap_count, w.shape[3])

    def _accumulate(self, source: Array, window: Window, weights: Array, out: Array) -> None:
        """Add the windows of `source` times weights (groups, N, taps, K) to `out`."""
        blocks = [slice(start, start + BLOCK) for start in range(0, weights.shape[3], BLOCK)]
        matrices = [weights[..., block].reshape(*weights.shape[:2], -1) for block in blocks]
        tiles = Tiles(window, window.tap_count * self.groups * min(BLOCK, weights.shape[3]), out)
        for windows, pixels, part in tiles.of(len(out)):
            for block, matrix in zip(blocks, matrices):
                columns = self.im2col(source[pixels], part, block)
                backend(out).dot_ordered(columns, matrix, True, self.grouped(out[windows]))
