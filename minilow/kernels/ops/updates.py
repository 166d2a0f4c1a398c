"""Fused optimiser steps."""

import math

from minilow.cuda import Array
from minilow.kernels.device.dispatch import backend
from minilow.kernels.layout import dense


def adam(
    p: Array,
    g: Array,
    m: Array,
    v: Array,
    *,
    step_size: float,
    beta1: float,
    beta2: float,
    eps: float,
    decay: float,
    bounds: tuple[float, float] | None,
) -> None:
    """Update the moments m and v, which are in C order, and the parameter p, all in place and in one pass.

    p −= step_size·m/(√v + eps) + decay·p, and is then clipped to `bounds`.
    """
    values, g = dense(p), dense(g)
    low, high = bounds or (-math.inf, math.inf)
    arrays = (values, g, m, v) if p.ndim == 1 else (values.ravel(), g.ravel(), m.reshape(-1), v.reshape(-1))
    backend(values).adam(*arrays, step_size, 1 - beta1, 1 - beta2, eps, decay, low, high)
    if values is not p:
        p[...] = values
