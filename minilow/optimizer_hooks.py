"""Changes to the gradients before an update: `optimizer.add_hook(WeightDecay(1e-4))`."""

from typing import Any

import numpy as np

from minilow.core.variable import Parameter
from minilow.cuda import on_device_of_arguments, using_device
from minilow.utils.arguments import real
from minilow.utils.arrays import widen

__all__ = ["GradientClipping", "WeightDecay"]


class WeightDecay:
    """L2 regularisation: g += rate·p. It may also be added to one parameter's `update_rule`."""

    name = "WeightDecay"
    call_for_each_param = True
    timing = "pre"

    def __init__(self, rate: float) -> None:
        self.rate = real("rate", rate, 0)

    @on_device_of_arguments
    def __call__(self, rule: Any, param: Parameter) -> None:
        if (g := param.grad) is not None:
            g += self.rate * widen(param.array)


class GradientClipping:
    """Scale all gradients by min(1, threshold / norm), where norm is their joint L2 norm, taken in float64.

    A parameter whose updates are disabled does not count. All-zero gradients stay zero, and a NaN in one
    makes all NaN. Nothing is read back from a GPU.
    """

    name = "GradientClipping"
    timing = "pre"

    def __init__(self, threshold: float) -> None:
        self.threshold = real("threshold", threshold)
        if threshold <= 0:
            raise ValueError(f"threshold must be positive, got {threshold}")

    def __call__(self, optimizer: Any) -> None:
        params = [p for p in optimizer.target.params() if p.grad is not None and p.update_enabled]
        if not params:
            return
        xp = params[0].xp
        with using_device(params[0].device):
            norm = xp.sqrt(sum(xp.square(param.grad, dtype=np.float64).sum() for param in params))
            rate = self.threshold / xp.maximum(norm, self.threshold)
            for param in params:
                g = param.grad
                g *= rate.astype(np.promote_types(g.dtype, np.float32))
