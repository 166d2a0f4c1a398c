"""The passes of PReLU and RPReLU, on dense (samples, features) matrices."""

import numpy as np

from minilow.cuda import Array, get_array_module
from minilow.kernels.device import memory
from minilow.kernels.device.dispatch import backend
from minilow.kernels.layout import vector


def forward(x: Array, slope: Array, shift_in: Array = 0.0, shift_out: Array = -0.0) -> Array:
    """Return (u if u > 0 else slope·u) + shift_out, for u = x − shift_in."""
    out = memory.empty(x.shape, x.dtype, x)
    backend(x).prelu(x, *(vector(v, x.shape[1], x) for v in (slope, shift_in, shift_out)), out)
    return out


def gradients(x: Array, g: Array, slope: Array, shift_in: Array = None) -> tuple[Array, Array]:
    """Return the gradient of x, and in float64 those of the slope and the two shifts.

    At u = 0 the slope is 1 if there is no shift, as in Chainer's PReLU.
    """
    xp, strict = get_array_module(x), shift_in is not None
    gx, sums = memory.empty(x.shape, x.dtype, x), xp.empty((3, x.shape[1]), np.float64)
    vectors = (vector(v, x.shape[1], x) for v in (slope, shift_in if strict else 0.0))
    backend(x).prelu_gradient(x, g, *vectors, strict, gx, sums)
    return gx, sums
