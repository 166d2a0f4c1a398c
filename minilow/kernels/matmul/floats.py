"""The product of floats. Any other kind of operand is unpacked."""

import numpy as np

from minilow.cuda import Array, get_array_module
from minilow.kernels.device import memory
from minilow.kernels.device.dispatch import backend
from minilow.kernels.operand import Engine, Operand, Plan


@np.errstate(invalid="ignore")  # OpenBLAS's gemv may flag stale bytes in lanes that it does not use
def _by_blas(left: Array, right: Array, out: Array) -> None:
    xp = get_array_module(out)
    if not out.flags.c_contiguous:
        out[...] = left @ right.swapaxes(1, 2)
    elif len(out) == 1:  # CuPy's batched product would copy a transposed operand
        xp.matmul(left[0], right[0].T, out=out[0])
    else:
        xp.matmul(left, right.swapaxes(1, 2), out=out)


def multiply(left: Array, right: Array, engine: Engine, out: Array = None) -> Array:
    """BLAS, or under the other engines minilow's own kernel. The last axis of `out` must be contiguous."""
    out = memory.empty((*left.shape[:2], right.shape[1]), left.dtype, left) if out is None else out
    if engine == "blas":
        _by_blas(left, right, out)
    else:
        backend(out).dot_ordered(left, right, False, out)
    return out


def product(a: Operand, b: Operand, engine: Engine, bias: Array = None) -> Plan:
    right = b.unpack()

    def run(a: Operand, out: Array = None) -> Array:
        out = multiply(a.unpack(), right, engine, out)
        if bias is not None:
            out += bias
        return out

    return Plan("blas" if engine == "blas" else "fma", run)
