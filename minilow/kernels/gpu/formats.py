"""Rounding to number formats. `reference.formats` defines it."""

import numpy as np

from minilow.cuda import Array, get_array_module
from minilow.kernels.gpu.launcher import Kernel, contiguous
from minilow.kernels.reference.formats import UNSCALED, Format

_round_elements = Kernel("formats.cu", "round_elements")
_round_blocks = Kernel("formats.cu", "round_blocks")
_scale_codes = Kernel("formats.cu", "scale_codes")
_PIECE = 2048


def round_blocks(x: Array, height: int, width: int, format: Format, key: int, out: Array) -> None:
    (x,) = contiguous(x)
    if format.scaling == UNSCALED or not x.size:
        return _round_elements.over(-(-x.size // 4), x, format, key, out, x.size)
    _by_blocks(x, height, width, format, key, out, None, None)


def encode_blocks(
    x: Array, height: int, width: int, format: Format, key: int, codes: Array, steps: Array
) -> None:
    if x.size:
        _by_blocks(contiguous(x)[0], height, width, format, key, None, codes, steps)


def scale_codes(codes: Array, signed: bool, edges: Array, scales: Array, out: Array) -> None:
    _scale_codes.over(out.size, codes, signed, edges, scales, out, out.size, out.shape[1], scales.shape[1])


def _by_blocks(x: Array, height: int, width: int, format: Format, key: int, *outputs: Array) -> None:
    stack, rows, columns = x.shape
    height, width = min(height, rows), min(width, columns)
    count, pieces = stack * -(-rows // height) * -(-columns // width), -(-height * width // _PIECE)
    arguments = x, (count, rows, columns, height, width, pieces, _PIECE), format, key
    peaks = None
    if pieces > 1:
        peaks = get_array_module(x).zeros(count, np.int32)
        _round_blocks.over(32 * count * pieces, *arguments, peaks, None, None, None)
    _round_blocks.over(32 * count * pieces, *arguments, peaks, *outputs)
