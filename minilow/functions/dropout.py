"""Dropout."""

from typing import Any

from minilow import random
from minilow.core.configuration import config
from minilow.core.function import Arrays
from minilow.core.operation import Operation
from minilow.core.variable import as_variable, wrap
from minilow.cuda import Array, on_device_of_arguments
from minilow.kernels.ops import noise
from minilow.utils.arguments import floating, real


class Dropout(Operation):
    """x·keep/(1 − ratio) for a boolean `keep`, which is a quarter of the size of a float32 mask."""

    training_only = "it draws random numbers, and in evaluation it is left out"

    def __init__(self, ratio: float) -> None:
        self.ratio = ratio

    def _apply(self, x: Array, keep: Array) -> Array:
        y = x * keep
        y *= 1 / (1 - self.ratio)
        return y

    def forward(self, inputs: Arrays) -> Arrays:
        self.retain_inputs((1,))
        return (self._apply(*inputs),)

    def backward(self, inputs: Arrays, grad_outputs: Arrays) -> Arrays:
        return self._apply(grad_outputs[0], inputs[1]), None


@on_device_of_arguments
def dropout(x: Any, ratio: float = 0.5, *, mask: Array = None, return_mask: bool = False) -> Any:
    """In training, zero each element with probability `ratio` and divide the rest by 1 − ratio.

    In evaluation it returns x itself. A seed drops the same elements on every device.

    Args:
        mask: Multiply by this array, from an earlier call, and draw nothing.
        return_mask: Return (y, mask), where y = x·mask. In evaluation the mask is None.
    """
    ratio = real("ratio", ratio, 0)
    if ratio >= 1:
        raise ValueError(f"ratio must be below 1, got {ratio}")
    x = as_variable(x)
    floating(x=x)
    if not config.train:
        y, mask = x, None
    elif mask is not None:
        if mask.shape != x.shape:
            raise ValueError(f"mask must have the shape of x, {x.shape}, got {mask.shape}")
        y = x * mask
    elif ratio == 0 and not return_mask:
        y = x
    else:
        keep = noise.uniform(x.array, random.next_key()) >= ratio
        y = Dropout(ratio)(x, wrap(keep))
        if return_mask:
            mask = x.xp.asarray(keep.astype(x.dtype) * (1 / (1 - ratio)))
    return (y, mask) if return_mask else y
