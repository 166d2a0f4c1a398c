"""Convolution and its two adjoints on channels-last operands, each of which is bits or floats.

x is (B, H, W, C), w is (O, kh, kw, C / groups), and y and g are (B, Ho, Wo, O). Images are unfolded a few at
a time, so scratch memory does not grow with the batch, and groups are the batch axis of one product.
"""

from __future__ import annotations

import importlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from minilow import cuda
from minilow.cuda import Array
from minilow.kernels import products
from minilow.kernels.bits import BitMatrix, compare, map_rows, reshape_rows, values, word_count
from minilow.kernels.dispatch import backend
from minilow.kernels.layout import channels_first, channels_last, dense
from minilow.kernels.products import Engine, Operand, storage
from minilow.kernels.window import Window

TILE_BYTES = {"cpu": 2 << 20, "gpu": 256 << 20}
MIN_PACKED_CHANNELS = 16  # with fewer, the weight gradient would mostly sum the unused bits of each word


class Convolution:
    """The products of one convolution. The padding, and what `cover_all` adds to it, reads `pad_value`."""

    def __init__(
        self,
        window: Window,
        groups: int = 1,
        pad_value: int = 0,
        engine: Engine = "blas",
        cudnn: bool = False,
    ) -> None:
        self.window, self.groups, self.pad_value, self.engine = window, groups, pad_value, engine
        self.cudnn: Any = importlib.import_module("minilow.kernels.gpu.cudnn") if cudnn else None
        if self.cudnn and not self.cudnn.available():
            self.cudnn = None

    def kernel_for(self, x: Operand, w: Operand) -> str:
        """Name the kernel of the forward product."""
        if _packed(w) and _packed(x):
            return "popcount"
        if self.cudnn:
            return "cudnn"
        if self._scatters_forward(w):
            return "sum table"
        return products.kernel_for(None, self._weight_matrix(w) if _packed(w) else None, self.engine)

    def forward(self, x: Operand, w: Operand, bias: Array = None) -> Array:
        """Return conv(x, w) + bias."""
        if _packed(x) and _packed(w):
            y = self._forward_bits(x, w, bias)
            border_left = self.pad_value if x.scale is not None else 0
        else:
            y, border_left = self._forward_real(x, w), self.pad_value
            if bias is not None:
                y += bias
        if border_left:
            per_kind = self.window.table("borders", y).astype(y.dtype) @ _tap_sums(values(w))
            y += border_left * per_kind[self.window.table("border_kind", y)].reshape(y.shape[1:])
        return y

    def _forward_bits(self, x: BitMatrix, w: BitMatrix, bias: Array) -> Array:
        """Return the popcount convolution; a scaled x is padded with 0, whatever `pad_value` is."""
        window = self.window
        y = cuda.get_array_module(x.words).empty((x.shape[0], *window.out_size, w.shape[0]), np.float32)
        matrix = self._tap_words(w)
        # Unfolding pads with 0 bits, which stand for -1 or 0; the border correction adds the difference.
        missing = x.signed + (self.pad_value if x.scale is None else 0)
        border = w._memo((window, self.groups, missing), lambda: self._border(w, missing))
        bias = None if bias is None else dense(bias).reshape(self.groups, -1)
        for tile in self._tiles(x, window.out_pixels * matrix.words.shape[2]):
            columns = self._unfold_bits(x, tile)
            products.dot_bits(columns, matrix, self._grouped(y[tile]), bias=bias, border=border)
        return y

    def _border(self, w: BitMatrix, missing: int) -> tuple[Array, Array]:
        """Return the integer that each kind of window lacks per output channel, and each window's kind."""
        if not missing or not self.window.reads_padding:
            return None, None
        xp = cuda.get_array_module(w.words)
        ones = xp.bitwise_count(w.words).sum(axis=3, dtype=np.int32).reshape(w.shape[0], -1)
        sums = missing * (2 * ones - w.length if w.signed else ones)
        borders = self.window.table("borders", sums).astype(np.int32)
        offset = (borders[:, None, :] * sums).sum(axis=2, dtype=np.int32)
        offset = offset.reshape(len(borders), self.groups, -1).swapaxes(0, 1).copy(order="C")
        return offset, self.window.table("border_kind", sums)

    def _scatters_forward(self, w: Operand) -> bool:
        # A strided convolution uses each pixel in few taps, so tables for all of them would be wasted.
        dense_use = self.groups == 1 and self.window.pixels <= 2 * self.window.out_pixels
        return (
            dense_use and _packed(w) and products.tables_pay(w, w.shape[0] * self.window.tap_count, w.length)
        )

    def _forward_real(self, x: Operand, w: Operand) -> Array:
        window, like = self.window, storage(x)
        if self.cudnn and (y := self.cudnn.forward(_nchw(x), _nchw(w), window, self.groups)) is not None:
            return channels_last(y)
        y = cuda.get_array_module(like).empty((x.shape[0], *window.out_size, w.shape[0]), like.dtype)
        if self._scatters_forward(w):
            # Reversed taps make this the same scatter as the input gradient.
            taps = reshape_rows(w, w.shape[0], window.tap_count).words[:, ::-1]
            columns = w._memo("scatter", lambda: taps.transpose(2, 1, 0).copy(order="C"))
            self._scatter(x, columns, w.signed, window.table("reversed", like), y)
            factor = self._tap_words(w)._factor()[0]
            if w.scale is not None or np.isnan(factor).any():
                y *= factor
            return y
        matrix = self._weight_matrix(w)
        if products.kernel_for(None, matrix, self.engine) != "sum table":
            matrix = values(matrix)
        for tile in self._tiles(x, window.out_pixels * (window.tap_count * x.shape[3] + w.shape[0])):
            columns = self._unfold(_images(x, tile), window.table("taps", like))
            products.product_into(columns, matrix, self._grouped(y[tile]), self.engine)
        return y

    def backward_input(self, g: Array, w: Operand) -> Array:
        """Return the gradient of x."""
        window, xp, groups = self.window, cuda.get_array_module(g), self.groups
        count, channels = len(g), w.shape[3]
        if self.cudnn:
            shape = (count, groups * channels, *window.size)
            if (gx := self.cudnn.backward_data(_nchw(g), _nchw(w), shape, window, groups)) is not None:
                return channels_last(gx)
        gx = xp.empty((count, *window.size, groups * channels), g.dtype)
        if (
            groups == 1
            and _packed(w)
            and channels >= 8
            and products.tables_pay(w, channels * window.tap_count, w.shape[0])
        ):
            matrix = self._tap_words(w)
            columns = products.word_columns(_whole_words(matrix)._transposed())
            columns = columns.reshape(columns.shape[1], window.tap_count, -1)[:, :, :channels]
            factor = matrix._factor()[0]
            g = g * factor if w.scale is not None or np.isnan(factor).any() else g
            self._scatter(g, columns, w.signed, window.table("taps", g), gx)
            return gx
        matrix = self._weight_matrix(w)
        for tile in self._tiles(g, window.out_pixels * window.tap_count * groups * channels):
            columns = products.matmul(self._grouped(dense(g[tile])), matrix, self.engine)
            columns = dense(columns).reshape(-1, window.out_pixels, window.tap_count, channels)
            images = xp.empty((len(columns), window.pixels, channels), g.dtype)
            backend(g).fold(columns, window.table("inverse", g), images)
            self._grouped(gx[tile])[...] = images.reshape(groups, -1, channels)
        return gx

    def _scatter(self, x: Operand, columns: Array, signed: bool, taps: Array, out: Array) -> None:
        # Tiles only bound the copy of an input that is not yet channels-last floats.
        ready = not _packed(x) and x.flags.c_contiguous
        for tile in self._tiles(x, 0 if ready else len(taps) * x.shape[3]):
            images = _images(x, tile)
            target = out[tile].reshape(len(images), -1, out.shape[3])
            backend(out).scatter_real(
                images.reshape(len(images), len(taps), -1), columns, signed, taps, target
            )

    def backward_weight(self, g: Array, x: Operand) -> Array:
        """Return the gradient of w."""
        window, channels = self.window, x.shape[3] // self.groups
        gw = self._weight_sums(g, x, (g.shape[3], *window.ksize, channels))
        if self.pad_value:
            gw += self.pad_value * self._border_sums(g)
        return gw

    def _weight_sums(self, g: Array, x: Operand, shape: tuple[int, ...]) -> Array:
        window, channels = self.window, shape[3]
        if self.cudnn:
            filters = (shape[0], channels, *window.ksize)
            if (
                gw := self.cudnn.backward_filter(_nchw(g), _nchw(x), filters, window, self.groups)
            ) is not None:
                return channels_last(gw)
        gw = cuda.get_array_module(g).zeros(shape, g.dtype)
        on_bits = _packed(x) and channels >= MIN_PACKED_CHANNELS and not cuda.on_gpu(g)
        per_tap = 2 * word_count(channels) if on_bits else channels
        for tile in self._tiles(x, window.out_pixels * window.tap_count * self.groups * per_tap):
            part = dense(g[tile])
            if on_bits:
                if x.scale is not None:
                    part = part * (x.scale if x.scale.size == 1 else x.scale[tile])[..., None]
                columns = _whole_words(self._unfold_bits(x, tile)._unscaled())
                if x.signed and window.reads_padding:
                    gw += self._border_sums(part)  # the padding was read as -1
            else:
                columns = self._unfold(_images(x, tile), window.table("taps", g))
            sums = products.matmul(self._grouped(part).swapaxes(1, 2), columns, self.engine)
            gw += sums.reshape(*shape[:3], -1)[..., :channels]
        return gw

    def _border_sums(self, g: Array) -> Array:
        """Return, as (O, kh, kw, 1), the sum of g over the windows in which each tap reads padding."""
        window, xp, (count, *_, channels) = self.window, cuda.get_array_module(g), g.shape
        edge = window.table("edge", g)
        # With the images as its taps, a fold sums each window at the edge over the batch.
        images = dense(g).reshape(count, window.out_pixels, channels).swapaxes(0, 1)[None]
        totals = xp.empty((1, len(edge), channels), g.dtype)
        backend(g).fold(images, edge.repeat(count).reshape(len(edge), count), totals)
        borders = window.table("edge_borders", g).astype(g.dtype, copy=False)
        return products.matmul(totals[0].T, borders, self.engine).reshape(-1, *window.ksize, 1)

    def _tiles(self, x: Operand, elements_per_image: int) -> Iterator[slice]:
        limit = TILE_BYTES["gpu" if cuda.on_gpu(storage(x)) else "cpu"]
        count = x.shape[0]
        tiles = max(1, min(count, -(-4 * elements_per_image * count // limit)))
        return (slice(count * i // tiles, count * (i + 1) // tiles) for i in range(tiles if count else 0))

    def _grouped(self, images: Array) -> Array:
        """View dense (B, H, W, C) as (groups, B·H·W, C / groups)."""
        return images.reshape(-1, self.groups, images.shape[3] // self.groups).swapaxes(0, 1)

    def _unfold(self, images: Array, taps: Array, channels: slice = slice(None)) -> Array:
        """Return (groups, B·windows, taps·channels) floats, from some channels of each group."""
        grouped = self._grouped(images)[:, :, channels]
        grouped = grouped.reshape(self.groups * len(images), -1, grouped.shape[2])
        out = cuda.get_array_module(images).empty((len(grouped), *taps.shape, grouped.shape[2]), images.dtype)
        backend(images).unfold(grouped, taps, out)
        return out.reshape(self.groups, len(images) * len(taps), -1)

    def _unfold_bits(self, x: BitMatrix, tile: slice) -> BitMatrix:
        """Return (groups, B·windows, taps·channels) bits, in which each tap starts a new word."""
        window, groups, xp = self.window, self.groups, cuda.get_array_module(x.words)
        count, scale = tile.stop - tile.start, x.scale
        words, taint = x._dense()[tile], x._taint[tile]
        if groups > 1:
            levels = self._grouped(BitMatrix(words, x.length, True, None, taint).unpack())
            regrouped = compare(levels, None, False, x.signed)[0]
            words, taint = regrouped.words, regrouped._taint
        images = (groups * count, window.pixels)
        out = xp.empty((images[0], window.out_pixels, window.tap_count, words.shape[-1]), np.uint32)
        out_taint = xp.empty((groups, count * window.out_pixels), np.float32)
        sources = words.reshape(*images, words.shape[-1]), taint.reshape(images), window.table("taps", taint)
        backend(taint).unfold_bits(*sources, out, out_taint.reshape(out.shape[:2]))
        if scale is not None:
            scale = (
                scale.reshape(1, 1) if scale.size == 1 else scale[tile, 0, 0].repeat(window.out_pixels)[None]
            )
        length = window.tap_count * x.length // groups
        return BitMatrix(out.reshape(*out_taint.shape, -1), length, x.signed, scale, out_taint)

    def _tap_words(self, w: BitMatrix) -> BitMatrix:
        """Return w as (groups, O / groups, taps·channels) bits, in which each tap starts a new word."""

        def make() -> BitMatrix:
            rows = (self.groups, w.shape[0] // self.groups)
            scale = w.scale if w.scale is None else w.scale.reshape(rows if w.scale.size > 1 else (1, 1))
            taint = w._taint.reshape(*rows, -1).max(axis=2)
            return BitMatrix(
                w._dense().reshape(*rows, -1), self.window.tap_count * w.length, w.signed, scale, taint
            )

        return w._memo(("taps", self.groups), make)

    def _weight_matrix(self, w: Operand) -> Operand:
        """Return w as (groups, O / groups, taps·channels), with no gaps."""
        if not _packed(w):
            return dense(w).reshape(self.groups, w.shape[0] // self.groups, -1)
        matrix = self._tap_words(w)
        if w.length % 32 == 0:
            return matrix

        def repack() -> BitMatrix:
            levels = BitMatrix(w.words, w.length, True, None, w._taint).unpack().reshape(matrix.shape)
            bits = compare(levels, None, False, w.signed)[0]
            return bits if matrix.scale is None else bits.scaled(matrix.scale)

        return w._memo(("matrix", self.groups), repack)


def usable(operand: Operand) -> Operand:
    """Return bits as they are if their scale varies along the first axis at most, else as floats."""
    if _packed(operand) and operand.scale is not None and operand.scale.shape[1:] != (1, 1):
        return operand.unpack()
    return operand


def _packed(operand: Operand) -> bool:
    return isinstance(operand, BitMatrix)


def _images(x: Operand, tile: slice) -> Array:
    return dense(values(map_rows(x, lambda array: array[tile])))


def _nchw(operand: Operand) -> Array:
    return channels_first(values(operand))


def _tap_sums(w: Array) -> Array:
    return w.sum(axis=3).reshape(len(w), -1).T


def _whole_words(bits: BitMatrix) -> BitMatrix:
    """Count the unused bits between taps as elements, so that the matrix can be transposed."""
    return BitMatrix(bits.words, 32 * bits.words.shape[-1], bits.signed, bits.scale, bits._taint)
