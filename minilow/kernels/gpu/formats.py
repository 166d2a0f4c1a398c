"""Rounding to number formats. `reference.formats` defines it."""

import numpy as np

from minilow.cuda import Array, get_array_module
from minilow.kernels.gpu.launcher import Kernel, contiguous
from minilow.kernels.reference.formats import UNSCALED, Format

_round_elements = Kernel("formats.cu", "round_elements")
_round_blocks = Kernel("formats.cu", "round_blocks")
_PIECE = 2048


def round_blocks(x: Array, height: int, width: int, format: Format, key: int, out: Array) -> None:
    (x,) = contiguous(x)
    if format.scaling == UNSCALED or not x.size:
        return _round_elements.over(-(-x.size // 4), x, format, key, out, x.size)
    stack, rows, columns = x.shape
    height, width = min(height, rows), min(width, columns)
    count, pieces = stack * -(-rows // height) * -(-columns // width), -(-height * width // _PIECE)
    arguments = x, (count, rows, columns, height, width, pieces, _PIECE), format, key
    peaks = None
    if pieces > 1:
        peaks = get_array_module(x).zeros(count, np.int32)
        _round_blocks.over(32 * count * pieces, *arguments, peaks, None)
    _round_blocks.over(32 * count * pieces, *arguments, peaks, out)
