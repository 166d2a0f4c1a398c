"""No bit or integer can hold a NaN, so their rows carry float32 flags: NaN if the row had one, else 1."""

import numpy as np

from minilow.cuda import Array
from minilow.kernels.device.caches import cached


def none_set(flags: Array) -> bool:
    """Return whether there are flags, and all are known to be 1. On a GPU, looking would mean waiting."""
    if type(flags) is not np.ndarray or not flags.size:
        return False
    # `argmax` finds the first NaN in a fraction of the time that `max` takes to start.
    return flags.item(flags.argmax() if flags.size > 1 else 0) == 1


@cached
def clear_flag(ndim: int) -> np.ndarray:
    """Return one flag of 1 for all the rows, on the CPU. It is shared, so it is read-only."""
    flag = np.ones((1,) * ndim, np.float32)
    flag.flags.writeable = False
    return flag


def times(flags: Array, scale: Array) -> Array:
    """Return what multiplies each row: its scale, which may be None, or NaN."""
    if scale is None:
        return flags
    return scale if flags is clear_flag(scale.ndim) else flags * scale


def combined(flags: Array, ndim: int) -> Array:
    """Return one flag with `ndim` axes, which is NaN if any of these is."""
    return clear_flag(ndim) if none_set(flags) else flags.max().reshape((1,) * ndim)
