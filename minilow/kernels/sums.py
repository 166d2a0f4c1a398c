"""The addition of two large arrays, as in a shortcut and in its gradient."""

import numpy as np

from minilow.cuda import Array
from minilow.kernels.dispatch import backend
from minilow.kernels.layout import LARGE, MemoryOrder
from minilow.kernels.memory import recycling


def add(a: Array, b: Array) -> Array:
    """Return a + b. Large float32 arrays of one shape are added on all threads, in the layout of a."""
    if (
        type(a) is type(b) is np.ndarray
        and a.size >= LARGE
        and a.shape == b.shape
        and a.dtype == b.dtype == "f"
    ):
        return _add(a, b)
    return a + b


@recycling
def _add(a: Array, b: Array) -> Array:
    order, out = MemoryOrder(b if 0 in a.strides else a), np.empty(a.size, a.dtype)
    backend(out).add(order.view(a), order.view(b), out)
    return order.restore(out, a.dtype)
