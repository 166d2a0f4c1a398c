"""Sliding windows over channels-last images. `reference.windows` defines each function."""

from typing import Any

from minilow.cuda import Array
from minilow.kernels.gpu.launcher import Kernel, contiguous

_unfold = Kernel("windows.cu", "unfold")
_unfold_bits = Kernel("windows.cu", "unfold_bits")
_fold = Kernel("windows.cu", "fold")
_sum_pool = Kernel("windows.cu", "sum_pool")
_max_pool = Kernel("windows.cu", "max_pool")
_unpool = Kernel("windows.cu", "unpool")


def unfold(x: Array, axes: Any, out: Array) -> None:
    _unfold.over(out.size, x, *axes, out, out.size, x.shape[3])


def unfold_bits(words: Array, taint: Array, axes: Any, out: Array, out_taint: Array) -> None:
    if not out.size:
        out_taint.fill(1)  # rows of no bits hold no NaN
    _unfold_bits.over(out.size, words, taint, *axes, out, out_taint, out.size, words.shape[3])


def fold(columns: Array, axes: Any, out: Array) -> None:
    _fold.over(out.size, columns, *axes, out, out.size, out.shape[3])


def sum_pool(x: Array, axes: Any, divisor: float, out: Array) -> None:
    _sum_pool.over(out.size, x, *axes, divisor, out, out.size, out.shape[2])


def max_pool(x: Array, axes: Any, out: Array, which: Array) -> None:
    _max_pool.over(out.size, x, *axes, out, which, len(which), out.size, out.shape[2])


def unpool(g: Array, which: Array, axes: Any, divisor: float, out: Array) -> None:
    inputs = *contiguous(g, which), 0 if which is None else len(which), g.size
    _unpool.over(out.size, *inputs, *axes, divisor, out, out.size, out.shape[3])
