"""Sliding windows over channels-last images. `reference.windows` defines each function."""

from typing import Any

from minilow.cuda import Array
from minilow.kernels.gpu.launcher import Kernel, contiguous

_im2col = Kernel("windows.cu", "im2col")
_im2col_bits = Kernel("windows.cu", "im2col_bits")
_col2im = Kernel("windows.cu", "col2im")
_sum_pool = Kernel("windows.cu", "sum_pool")
_max_pool = Kernel("windows.cu", "max_pool")
_unpool = Kernel("windows.cu", "unpool")


def im2col(x: Array, axes: Any, out: Array) -> None:
    _im2col.over(out.size, x, *axes, out, out.size, x.shape[3])


def im2col_bits(words: Array, nan_flags: Array, axes: Any, out: Array, out_flags: Array) -> None:
    if not out.size:
        out_flags.fill(1)  # rows of no bits hold no NaN
    _im2col_bits.over(out.size, words, nan_flags, *axes, out, out_flags, out.size, words.shape[3])


def col2im(columns: Array, axes: Any, out: Array) -> None:
    _col2im.over(out.size, columns, *axes, out, out.size, out.shape[3])


def sum_pool(x: Array, axes: Any, divisor: float, out: Array) -> None:
    _sum_pool.over(out.size, x, *axes, divisor, out, out.size, out.shape[2])


def max_pool(x: Array, axes: Any, out: Array, which: Array) -> None:
    _max_pool.over(out.size, x, *axes, out, which, len(which), out.size, out.shape[2])


def unpool(g: Array, which: Array, axes: Any, divisor: float, out: Array) -> None:
    inputs = *contiguous(g, which), 0 if which is None else len(which), g.size
    _unpool.over(out.size, *inputs, *axes, divisor, out, out.size, out.shape[3])
