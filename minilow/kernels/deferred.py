"""Arrays that are computed only if someone reads them, so that the next kernel can take over their work."""

import math

import numpy as np

from minilow.cuda import Array


class Deferred:
    """Stands for a float32 array on the CPU. `ops/fused_norm.py` has the kinds."""

    dtype = np.dtype(np.float32)
    shape: tuple[int, ...]

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def compute(self) -> np.ndarray:
        """Return the array, with the same bits that it would have had if it had not been deferred."""
        raise NotImplementedError


def computed(x: Array | Deferred) -> Array:
    return x.compute() if isinstance(x, Deferred) else x
