"""Batch normalisation, PReLU, Adam and the generator. `reference.passes` defines each function."""

from typing import Any

from minilow.cuda import Array, get_array_module
from minilow.kernels.gpu.launcher import BLOCK, Kernel, contiguous

_column_sums = Kernel("passes.cu", "column_sums")
_sum_slices = Kernel("passes.cu", "sum_slices")
_affine = Kernel("passes.cu", "affine")
_prelu = Kernel("passes.cu", "prelu")
_prelu_gradient = Kernel("passes.cu", "prelu_gradient")
_adam = Kernel("passes.cu", "adam")
_uniform = Kernel("passes.cu", "uniform")

# Fixed, and not fitted to the card, so that a sum has the same bits on all of them.
_ELEMENTS_PER_THREAD = 32
_MOST_BLOCKS = 2048


def sum_channels(kernel: Kernel, count: int, interleaved: bool, out: Array, *arguments: Any) -> None:
    """Launch a kernel built on sums.h, over `count` elements of each channel, for the sums `out` (S, C).

    Channels are `interleaved` if they are neighbours in memory; a warp then reads across them.
    """
    channels = out.shape[1]
    breadth = min(32, 1 << max(channels - 1, 0).bit_length()) if interleaved else 1
    across = -(-channels // breadth)
    wanted = -(-count * breadth // (BLOCK * _ELEMENTS_PER_THREAD))
    slices = max(1, min(wanted, _MOST_BLOCKS // max(across, 1)))
    partial = out if slices == 1 else get_array_module(out).empty((slices, *out.shape), out.dtype)
    kernel((across, slices), BLOCK, *arguments, partial, channels, breadth)
    if slices > 1:
        _sum_slices.over(32 * out.size, partial, out, out.size, slices)


def column_sums(x: Array, center: Array, g: Array, out: Array) -> None:
    sum_channels(_column_sums, len(x), True, out, *contiguous(x, center, g), len(x))


def affine(
    x: Array, center: Array, slope: Array, offset: Array, g: Array, g_slope: Array, out: Array
) -> None:
    inputs = contiguous(x, center, slope, offset, g, g_slope)
    _affine.over(-(-x.size // 4), *inputs, out, x.size, x.shape[1])


def prelu(x: Array, slope: Array, shift_in: Array, shift_out: Array, out: Array) -> None:
    _prelu.over(-(-x.size // 4), *contiguous(x, slope, shift_in, shift_out), out, x.size, x.shape[1])


def prelu_gradient(
    x: Array, g: Array, slope: Array, shift_in: Array, strict: bool, gx: Array, sums: Array
) -> None:
    sum_channels(_prelu_gradient, len(x), True, sums, *contiguous(x, g, slope, shift_in), strict, gx, len(x))


def adam(
    p: Array,
    g: Array,
    m: Array,
    v: Array,
    step_size: float,
    rate1: float,
    rate2: float,
    eps: float,
    decay: float,
    low: float,
    high: float,
) -> None:
    step = (step_size, rate1, rate2, eps, decay, low, high)
    _adam.over(-(-p.size // 4), p, *contiguous(g), m, v, p.size, step)


def uniform(key: int, out: Array) -> None:
    _uniform.over(out.size, key, out, out.size)
