"""Sliding windows over channels-last images. `reference.windows` defines each function."""

from minilow.cuda import Array
from minilow.kernels.gpu.launcher import Kernel, contiguous

_unfold = Kernel("windows.cu", "unfold")
_unfold_bits = Kernel("windows.cu", "unfold_bits")
_fold = Kernel("windows.cu", "fold")
_max_pool = Kernel("windows.cu", "max_pool")
_max_unpool = Kernel("windows.cu", "max_unpool")


def _extent(source: Array, taps: Array, out: Array) -> tuple[int, ...]:
    return (out.size, source.shape[1], *taps.shape, out.shape[-1])


def unfold(x: Array, taps: Array, out: Array) -> None:
    _unfold.over(out.size, x, *contiguous(taps), out, _extent(x, taps, out))


def unfold_bits(words: Array, taint: Array, taps: Array, out: Array, out_taint: Array) -> None:
    if not out.size:
        out_taint.fill(1)  # rows of no bits hold no NaN
    _unfold_bits.over(out.size, words, *contiguous(taint, taps), out, out_taint, _extent(words, taps, out))


def fold(columns: Array, taps: Array, out: Array) -> None:
    _fold.over(out.size, columns, *contiguous(taps), out, _extent(columns, taps, out))


def max_pool(x: Array, taps: Array, out: Array, which: Array) -> None:
    _max_pool.over(out.size, x, *contiguous(taps), out, which, _extent(x, taps, out))


def max_unpool(g: Array, which: Array, taps: Array, out: Array) -> None:
    _max_unpool.over(out.size, *contiguous(g, which, taps), out, _extent(g, taps, out))
