"""The kernels of a convolution and its adjoints that read bits."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from minilow import cuda
from minilow.cuda import Array
from minilow.kernels import bit_products
from minilow.kernels.bit_products import tables_pay, word_columns
from minilow.kernels.bits import BitMatrix, Threshold, compare, word_count
from minilow.kernels.dispatch import backend
from minilow.kernels.layout import dense
from minilow.kernels.operand import Engine, Operand, Plan

if TYPE_CHECKING:
    from minilow.kernels.convolution import Convolution

MIN_PACKED_CHANNELS = 16  # with fewer, the weight gradient would mostly sum the unused bits of each word
MIN_SCATTER_CHANNELS = 8


def popcount(
    x: BitMatrix,
    w: BitMatrix,
    conv: Convolution,
    engine: Engine,
    bias: Array = None,
    threshold: Threshold | None = None,
) -> Plan:
    """The popcount product of the unfolded bits. With an integer `threshold`, it gives bits."""
    window, outputs, xp = conv.window, w.shape[0], cuda.get_array_module(w.words)
    matrix, unfold = w.merged(conv.groups, outputs // conv.groups), _unfolder(conv, x)
    # Unfolding pads with 0 bits, which stand for -1 or 0. The padding takes no scale, so under one its share
    # is added afterwards.
    counts_padding = x.scale is None
    border = _border(w, conv, x.signed + (conv.pad_value if counts_padding else 0))
    fused = threshold if conv.groups == 1 else None  # a group's bits need not start a word
    multiply = bit_products.popcount(x, matrix, engine, bias, fused, border).run
    scratch = window.out_pixels * matrix.words.shape[2]

    def to_floats(x: BitMatrix) -> Array:
        y = xp.empty((len(x.words), *window.out_size, outputs), np.float32)
        for tile in conv.tiles(y, scratch):
            multiply(unfold(x, tile), conv.grouped(y[tile]))
        return y

    def to_bits(x: BitMatrix) -> BitMatrix:
        rows = (len(x.words), *window.out_size)
        words, taint = xp.empty((*rows, word_count(outputs)), np.uint32), xp.empty(rows, np.float32)
        for tile in conv.tiles(words, scratch):
            multiply(unfold(x, tile, taint[tile]), conv.grouped(words[tile]))
        return BitMatrix(words, outputs, signed, None, taint)

    if threshold is None:
        return (
            Plan("popcount", to_floats) if counts_padding else conv.finished(Plan("popcount", to_floats), w)
        )
    signed, pack = threshold.signed, threshold.packer(4)
    return Plan("popcount", to_bits if fused else lambda x: pack(to_floats(x)))


def _border(w: BitMatrix, conv: Convolution, missing: int) -> tuple[Array, Array]:
    """Return the integer that each kind of window lacks per output channel, and each window's kind."""
    if not missing or not conv.window.reads_padding:
        return None, None
    xp = cuda.get_array_module(w.words)
    ones = xp.bitwise_count(w.words).sum(axis=3, dtype=np.int32).reshape(w.shape[0], -1)
    sums = missing * (2 * ones - w.length if w.signed else ones)
    borders = conv.window.table("borders", sums).astype(np.int32)
    offset = (borders[:, None, :] * sums).sum(axis=2, dtype=np.int32)
    offset = offset.reshape(len(borders), conv.groups, -1).swapaxes(0, 1).copy(order="C")
    return offset, conv.window.table("border_kind", sums)


def _unfolder(conv: Convolution, like: BitMatrix) -> Any:
    """Return a function from a tile of images to `merged` bits: (groups, B·windows, taps·channels)."""
    window, groups, xp = conv.window, conv.groups, cuda.get_array_module(like.words)
    kernel, taps, pixels = backend(like._taint).unfold_bits, window.table("taps", like._taint), window.pixels
    length, width = window.tap_count * like.length // groups, word_count(like.length // groups)

    def unfold(x: BitMatrix, tile: slice, out_taint: Array = None) -> BitMatrix:
        words, taint, scale = x._dense()[tile], x._taint[tile], x.scale
        if groups > 1:
            levels = conv.grouped(BitMatrix(words, x.length, True, None, taint).unpack())
            regrouped = compare(levels, None, False, x.signed)[0]
            words, taint = regrouped.words, regrouped._taint
        words, taint = words.reshape(-1, pixels, width), taint.reshape(-1, pixels)
        out = xp.empty((len(words), *taps.shape, width), np.uint32)
        out_taint = (
            xp.empty(out.shape[:2], np.float32) if out_taint is None else out_taint.reshape(out.shape[:2])
        )
        kernel(words, taint, taps, out, out_taint)
        if scale is not None:
            scale = scale.reshape(1, 1) if scale.size == 1 else scale[tile, 0, 0].repeat(len(taps))[None]
        columns = out.reshape(groups, -1, taps.shape[1] * width)
        return BitMatrix(columns, length, x.signed, scale, out_taint.reshape(groups, -1))

    return unfold


def scattered(x: Operand, w: BitMatrix, conv: Convolution, engine: Engine, bias: Array = None) -> Plan | None:
    """One table of sums for each pixel serves all its taps."""
    window, outputs = conv.window, w.shape[0]
    # A strided convolution uses each pixel in few taps, so tables for all of them would be wasted.
    dense_use = conv.groups == 1 and window.pixels <= 2 * window.out_pixels
    if not (dense_use and tables_pay(w, outputs * window.tap_count, w.length)):
        return None
    # Reversed taps make this the same scatter as the input gradient.
    columns = w.reshape_rows(outputs, window.tap_count).words[:, ::-1].transpose(2, 1, 0).copy(order="C")
    taps, factor = window.table("reversed", columns), _output_factor(w)

    def run(x: Operand) -> Array:
        y = _scatter(x, columns, w.signed, taps, window.out_size, conv)
        if factor is not None:
            y *= factor
        return y

    return conv.finished(Plan("sum table", run), w, bias)


def input_gradient(g: Operand, w: BitMatrix, conv: Convolution, engine: Engine) -> Plan | None:
    window, (outputs, *_, depth) = conv.window, w.shape
    if (
        conv.groups > 1
        or depth < MIN_SCATTER_CHANNELS
        or not tables_pay(w, depth * window.tap_count, outputs)
    ):
        return None
    columns = word_columns(_whole_words(w.merged(1, outputs)).transposed()[0])
    columns = columns.reshape(columns.shape[1], window.tap_count, -1)[:, :, :depth]
    taps, factor = window.table("taps", columns), _output_factor(w)

    def run(g: Operand) -> Array:
        g = g if factor is None else g.map_rows(lambda values: values * factor)
        return _scatter(g, columns, w.signed, taps, window.size, conv)

    return Plan("sum table", run)


def _output_factor(w: BitMatrix) -> Array:
    """Return what multiplies each output channel, or None if that is 1 throughout."""
    factor = w.merged(1, w.shape[0])._factor()[0]
    return factor if w.scale is not None or np.isnan(factor).any() else None


def _scatter(x: Operand, columns: Array, signed: bool, taps: Array, size: Any, conv: Convolution) -> Array:
    out = np.empty((x.shape[0], *size, columns.shape[2]), np.float32)
    # Tiles only bound the copy of an input that is not yet channels-last floats.
    ready = x.kind == "floats" and x.like.flags.c_contiguous
    for tile in conv.tiles(out, 0 if ready else len(taps) * x.shape[3]):
        images = conv.images(x, tile)
        target = out[tile].reshape(len(images), -1, out.shape[3])
        backend(out).scatter_real(images.reshape(len(images), len(taps), -1), columns, signed, taps, target)
    return out


def weight_gradient(g: Operand, x: BitMatrix, conv: Convolution, engine: Engine) -> Plan | None:
    """The product of g with the unfolded bits."""
    window, depth = conv.window, x.length // conv.groups
    if depth < MIN_PACKED_CHANNELS or cuda.on_gpu(x.words):
        return None
    unfold, unscaled = _unfolder(conv, x), BitMatrix(x.words, x.length, x.signed, None, x._taint)

    def run(gradient: Operand) -> Array:
        g = gradient.unpack()
        gw = np.zeros((g.shape[3], *window.ksize, depth), g.dtype)
        for tile in conv.tiles(g, window.out_pixels * window.tap_count * conv.groups * 2 * word_count(depth)):
            part = dense(g[tile])
            if x.scale is not None:
                part = part * (x.scale if x.scale.size == 1 else x.scale[tile])[..., None]
            if x.signed and window.reads_padding:
                gw += conv.border_sums(part, engine)  # the padding is read as -1
            sums = conv.matmul(
                conv.grouped(part).swapaxes(1, 2), _whole_words(unfold(unscaled, tile)), engine
            )
            gw += sums.reshape(*gw.shape[:3], -1)[..., :depth]
        return gw

    return Plan("sum table", run)


def _whole_words(bits: BitMatrix) -> BitMatrix:
    """Count the unused bits between taps as elements, so that the matrix can be transposed."""
    return BitMatrix(bits.words, 32 * bits.words.shape[-1], bits.signed, bits.scale, bits._taint)
