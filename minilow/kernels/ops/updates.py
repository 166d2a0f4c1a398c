"""Fused optimiser steps."""

import math
from typing import Any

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
    values = dense(p)
    low, high = bounds or (-math.inf, math.inf)
    arrays: Any = values, dense(g), m, v
    arrays = arrays if p.ndim == 1 else [x.reshape(-1) for x in arrays]
    settings = (step_size, 1 - beta1, 1 - beta2, eps, decay, low, high)
    backend(values).adam(*arrays, *map(float, settings))
    if values is not p:
        p[...] = values
