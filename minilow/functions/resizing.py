"""Changing the size of images."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from minilow.core.function import Arrays
from minilow.core.operation import Operation
from minilow.core.specs import Spec
from minilow.core.variable import Variable
from minilow.cuda import Array, get_array_module
from minilow.functions.checks import check_images
from minilow.kernels.device import memory
from minilow.kernels.layout import channels_first, channels_last
from minilow.kernels.ops.sampling import Sampling, interpolation
from minilow.utils.arguments import choice, floating, pair, require
from minilow.utils.arrays import widen
from minilow.utils.lengths import is_known

CACHED = 2**17  # elements


class ResizeImages(Operation, name="ResizeImages"):
    """The mode 'nearest_in_floats' is that of frozen files before version 3: it may take the pixel before."""

    keeps_inputs = False

    def __init__(self, output_shape: Sequence[int], mode: str, align_corners: bool) -> None:
        self.output_shape = pair("output_shape", output_shape, 1)
        self.mode = choice("mode", mode, ("bilinear", "nearest", "nearest_in_floats"))
        self.align_corners = bool(align_corners)

    def samplings(self, size: Sequence[int]) -> list[Sampling]:
        """Return the vertical and the horizontal map from images of this size."""
        return [interpolation(*both, self.mode, self.align_corners) for both in zip(size, self.output_shape)]

    def forward(self, inputs: Arrays) -> Arrays:
        (x,) = inputs
        floating(x=x)
        if x.ndim != 4 or 0 in x.shape[2:]:
            raise ValueError(f"x must have shape (B, C, H, W) with H and W at least 1, got {x.shape}")
        self._size = x.shape[2:]
        down, across = self.samplings(self._size)
        # Whole rows are quicker to move than pixels, so the columns are resized on the fewer rows.
        shrinks = self.output_shape[0] < x.shape[2]
        self._steps = [(down, 0), (across, 1)] if shrinks else [(across, 1), (down, 0)]
        return (_resampled(x, self.output_shape, [(sampling.apply, axis) for sampling, axis in self._steps]),)

    def backward(self, inputs: Arrays, grad_outputs: Arrays) -> Arrays:
        steps = [(sampling.adjoint, axis) for sampling, axis in reversed(self._steps)]
        return (_resampled(grad_outputs[0], self._size, steps),)

    def infer(self, x: Spec) -> Spec:
        floating(x=x)
        check_images(x)
        require(is_known(x.shape[2:]), "its images must keep their size in any batch")
        return Spec((*x.shape[:2], *self.output_shape), x.dtype)


def _resampled(x: Array, size: Sequence[int], steps: Sequence[tuple[Any, int]]) -> Array:
    """Apply maps along the vertical (0) or the horizontal (1) axis, in the memory order of x."""
    xp, planar = get_array_module(x), x.flags.c_contiguous
    images, first = (x, 2) if planar else (channels_last(x), 1)
    shape = list(images.shape)
    shape[first : first + 2] = size
    out = memory.empty(tuple(shape), x.dtype, x)
    # On the CPU, a few images at a time keep the passes within the cache.
    each = max(math.prod(shape[1:]), math.prod(x.shape[1:]), 1)
    count = max(1, CACHED // each if xp is np else len(x))
    for start in range(0, len(x), count):
        y = widen(images[start : start + count])
        for change, axis in steps:
            y = change(y, first + axis)
        out[start : start + count] = y
    return out if planar else channels_first(out)


def resize_images(
    x: Any, output_shape: Any, *, mode: str = "bilinear", align_corners: bool = True
) -> Variable:
    """Return the images x (B, C, H, W) at the size `output_shape`, which is (height, width).

    Nothing is smoothed before shrinking. A NaN or an infinity reaches the pixels that have it as a neighbour.

    Args:
        mode: 'bilinear', or 'nearest', in which row i is row ⌊i·H/height⌋ of x.
        align_corners: For 'bilinear', whether the centres of the corner pixels coincide; if false, the outer
            edges do, as in OpenCV.
    """
    return ResizeImages(output_shape, choice("mode", mode, ("bilinear", "nearest")), align_corners)(x)
