"""Convolution of each channel with a filter of its own. `reference.convolution` defines each function."""

import math
from typing import Any

from minilow.cuda import Array
from minilow.kernels.gpu.launcher import Kernel, contiguous
from minilow.kernels.gpu.passes import sum_channels

_depthwise = Kernel("depthwise.cu", "depthwise")
_depthwise_sums = Kernel("depthwise.cu", "depthwise_sums")


def depthwise(
    x: Array,
    weights: Array,
    axes: Any,
    start: Array,
    image_scale: Array,
    scale: Array,
    bias: Array,
    out: Array,
) -> None:
    terms = contiguous(start, image_scale, scale, bias)
    _depthwise.over(out.size, x, weights, *axes, *terms, out, out.size, out.shape[3])


def depthwise_sums(x: Array, g: Array, axes: Any, out: Array) -> None:
    windows = math.prod(g.shape[:3])
    sum_channels(_depthwise_sums, windows, True, out.reshape(1, -1), x, g, *axes, windows, g.shape[3])
