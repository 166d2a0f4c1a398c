"""Binarisers that return floats, and their gradients. `reference.binarizers` defines each function."""

from minilow.cuda import Array
from minilow.kernels.gpu.launcher import Kernel, contiguous
from minilow.kernels.gpu.passes import sum_channels
from minilow.kernels.reference.binarizers import CHUNK

_binarize = Kernel("binarizers.cu", "binarize")
_abs_sums = Kernel("binarizers.cu", "abs_sums")
_surrogate = Kernel("binarizers.cu", "surrogate")
_shifted_surrogate = Kernel("binarizers.cu", "shifted_surrogate")
_threshold_gradient = Kernel("binarizers.cu", "threshold_gradient")


def binarize(x: Array, threshold: Array, strict: bool, low: Array, high: Array, out: Array) -> None:
    x, threshold, low, high = contiguous(x, threshold, low, high)
    _binarize.over(-(-x.size // 4), x, threshold, strict, low, high, out, x.size, *x.shape[1:])


def abs_sums(x: Array, out: Array) -> None:
    _abs_sums.over(32 * out.size, *contiguous(x), out, out.size, out.shape[1], x.shape[1], CHUNK)


def surrogate(
    x: Array, g: Array, threshold: Array, kind: int, clip: float, factor: float, out: Array, sums: Array
) -> None:
    if threshold is None:
        _surrogate.over(-(-x.size // 4), *contiguous(x, g), kind, clip, factor, out, x.size)
    else:
        inputs = contiguous(x, g, threshold)
        sum_channels(_shifted_surrogate, len(x), True, sums, *inputs, kind, clip, factor, out, len(x))


def threshold_gradient(x: Array, g: Array, threshold: Array, scale: Array, gx: Array, sums: Array) -> None:
    outer, _, inner = x.shape
    inputs = contiguous(x, g, threshold, scale)
    sum_channels(_threshold_gradient, outer * inner, inner < 8, sums, *inputs, gx, outer, inner)
