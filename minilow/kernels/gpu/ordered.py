"""The matrix product with a fixed order of summation. `reference.ordered` defines it."""

from minilow.cuda import Array
from minilow.kernels.gpu.launcher import Kernel

_dot_ordered = Kernel("ordered.cu", "dot_ordered")
_SIDE, _THREADS = 64, 256


def dot_ordered(a: Array, b: Array, accumulate: bool, out: Array) -> None:
    batch, m, n = out.shape
    _dot_ordered(batch * -(-m // _SIDE) * -(-n // _SIDE), _THREADS, a, b, accumulate, out, m, n, a.shape[2])
