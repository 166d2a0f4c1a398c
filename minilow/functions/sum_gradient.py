"""What `Precision.grad_sums` does with the scales, so that both backward products are sums of integers.

A layer computes y = a·w·S from the codes X and W. With h = a·w·g rounded once, gx = (h·W)/a and gW =
(hᵀ·X)/w.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from minilow import cuda
from minilow.cuda import Array
from minilow.kernels.integers import IntMatrix
from minilow.kernels.matmul.integers import as_integers
from minilow.kernels.operand import Engine, Operand
from minilow.kernels.ops.arithmetic import divide


def _has_no_zero(scale: Array) -> bool:
    """On a GPU, looking would mean waiting, so the answer there is no."""
    if not isinstance(scale, np.ndarray):
        return False
    if scale.size == 1:
        return scale.item() != 0
    if scale.size and scale.item(scale.argmin()) > 0:  # the usual case, and much quicker than `all`
        return True
    return bool(scale.all())


def nonzero(scale: Array) -> Array:
    """Return the scales with the greatest, or else 1, in place of each 0, so that its row gets a gradient."""
    if scale is None or not scale.size:
        return None
    if _has_no_zero(scale):
        return scale
    xp, top = cuda.get_array_module(scale), abs(scale).max()
    return xp.where(scale == 0, top + (top == 0), scale)


def unscaled(x: Any) -> Operand:
    """Return x without its scale. A row whose scale is 0 must still add nothing."""
    x = as_integers(x)
    if _has_no_zero(x.scale):
        return x.with_scale(None)
    xp, alive = cuda.get_array_module(x.scale), x.scale != 0
    zero = None if x.zero is None else xp.where(alive, x.zero, x.zero.dtype.type(0))
    return IntMatrix.unchecked(x.codes * alive[..., None], x.span, None, zero, x.nan_flags)


def backward_product(
    multiply: Callable[..., Array], h: Any, other: Operand, own: Array, others: Array, engine: Engine
) -> Array:
    """Return the gradient of the operand whose scale is `own`. `others` is that of the `other` one.

    A scale is None if it is not in h.
    """
    other = other if others is None else unscaled(other)
    if own is not None and own.size == 1 and h.kind == "integers":  # spares a pass over the result
        inverse = (1 / own).astype(np.float32, copy=False).reshape((1,) * (h.ndim - 1))
        h, own = h.with_scale(inverse if h.scale is None else inverse * h.scale), None
    sums = multiply(h, other, engine)
    if own is not None:
        divide(sums, own)
    return sums
