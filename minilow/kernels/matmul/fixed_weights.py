"""Products of one small matrix after another by the same weights, which are laid out once."""

from __future__ import annotations

from typing import Any

import numpy as np

from minilow.cuda import Array
from minilow.kernels.device.dispatch import cpu
from minilow.kernels.layout import dense
from minilow.kernels.matmul import products, table
from minilow.kernels.operand import Engine, Operand, Plan


def _weights_first(w: Array) -> Plan:
    """Take x·wᵀ as a view of w·xᵀ, for which the float kernel packs x and not the weights."""
    dot, w = cpu().kernels.dot_ordered, dense(w)

    def run(x: Operand) -> Array:
        out = np.empty((1, w.shape[1], x.shape[1]), np.float32)
        dot(w, x.unpack(), False, out)
        return out.swapaxes(1, 2)

    return Plan("fma", run)


class _Planned:
    """`products.product` of two matrices, where b and the bias have the same values at every call."""

    def __init__(self) -> None:
        self.plans: dict[Any, Plan] = {}

    def __call__(self, a: Operand, b: Operand, engine: Engine, bias: Array = None) -> tuple[Array, str]:
        a, kinds = a.reshape_rows(1, a.shape[0]), (type(a), type(b))
        if kinds not in self.plans:
            b = b.reshape_rows(1, b.shape[0])
            plan = table.plan("product", a, b, engine, bias)
            mirrors = plan.kernel == "fma" and engine == "pool" and bias is None
            self.plans[kinds] = _weights_first(b.unpack()) if mirrors else plan
        kernel, run = self.plans[kinds]
        return run(a)[0], kernel


class FixedWeights(products.Form):
    """The dense products, for one matrix of weights. Their results may have any strides."""

    def __init__(self) -> None:
        self._forward, self._backward = _Planned(), _Planned()

    def forward(self, x: Operand, w: Operand, engine: Engine, bias: Array = None) -> tuple[Array, str]:
        return self._forward(x, w, engine, bias)

    def input_gradient(self, g: Operand, w: Operand, engine: Engine) -> Array:
        return products.matmul(g, w, engine, self._backward)
