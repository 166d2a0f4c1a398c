"""Random numbers that are the same on every device and at any thread count."""

import numpy as np

from minilow.cuda import Array, get_array_module
from minilow.kernels.device.dispatch import backend


def uniform(like: Array, key: int) -> Array:
    """Return float32 draws from [0, 1) with the shape and device of `like`, decided by the 64-bit `key`."""
    out = get_array_module(like).empty(like.size, np.float32)
    backend(out).uniform(key, out)
    return out.reshape(like.shape)
