"""Rounding to a step times a whole number. `reference.rounding` defines each function."""

import numpy as np

from minilow.cuda import Array
from minilow.kernels.gpu.launcher import Kernel, contiguous
from minilow.kernels.reference.binarizers import CHUNK
from minilow.kernels.reference.rounding import Levels

_row_absmax = Kernel("rounding.cu", "row_absmax")
_round_to_levels = Kernel("rounding.cu", "round_to_levels")
_levels_gradient = Kernel("rounding.cu", "levels_gradient")


def row_absmax(x: Array, out: Array) -> None:
    out.fill(0)
    rows, runs = len(x), -(-x.shape[1] // CHUNK)
    _row_absmax.over(
        32 * rows * runs, *contiguous(x), out.view(np.int32), rows * runs, runs, x.shape[1], CHUNK
    )


def round_to_levels(
    x: Array,
    step: Array,
    zero: Array,
    levels: Levels,
    key: int,
    values: Array,
    codes: Array,
    nan_flags: Array,
) -> None:
    nan_flags.fill(1)
    outputs, sizes = (
        (values, codes, nan_flags.view(np.int32)),
        (x.size, x.shape[1], x.size // max(len(step), 1)),
    )
    _round_to_levels.over(x.size, *contiguous(x, step, zero), levels, key, *outputs, *sizes)


def levels_gradient(
    x: Array, g: Array, step: Array, zero: Array, low: int, high: int, gx: Array, sums: Array
) -> None:
    sizes = sums.size, sums.shape[1], x.shape[1], CHUNK
    _levels_gradient.over(32 * sums.size, *contiguous(x, g, step, zero), low, high, gx, sums, *sizes)
