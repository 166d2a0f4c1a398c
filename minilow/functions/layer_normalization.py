"""Layer normalisation (Ba, Kiros and Hinton, 2016)."""

from typing import Any

from minilow import cuda
from minilow.function import Arrays, Function
from minilow.utils.arguments import floating, real
from minilow.utils.arrays import sum_to, widen
from minilow.variable import Variable


class LayerNormalization(Function):
    def __init__(self, eps: float) -> None:
        self.eps = eps

    def forward(self, inputs: Arrays) -> Arrays:
        x, gamma, beta = inputs
        floating(x=x, gamma=gamma, beta=beta)
        if x.ndim < 2 or not gamma.shape == beta.shape == x.shape[-1:]:
            raise ValueError(
                "x, gamma and beta must have shapes (N, ..., size), (size,) and (size,), "
                f"got {x.shape}, {gamma.shape} and {beta.shape}"
            )
        self.retain_inputs((1,))
        wide = widen(x)
        centred = wide - wide.mean(axis=-1, keepdims=True)
        variance = (centred * centred).mean(axis=-1, keepdims=True)
        self._scale = 1 / cuda.get_array_module(x).sqrt(variance + self.eps)
        self._normal = centred * self._scale
        return ((self._normal * gamma + beta).astype(x.dtype, copy=False),)

    def backward(self, inputs: Arrays, grad_outputs: Arrays) -> Arrays:
        gamma, g, normal = inputs[1], widen(grad_outputs[0]), self._normal
        gx = g * gamma
        gx -= gx.mean(axis=-1, keepdims=True) + normal * (gx * normal).mean(axis=-1, keepdims=True)
        gradients = gx * self._scale, sum_to(g * normal, gamma.shape), sum_to(g, gamma.shape)
        return tuple(gradient.astype(gamma.dtype, copy=False) for gradient in gradients)


def layer_normalization(x: Any, gamma: Any, beta: Any, eps: float = 1e-5) -> Variable:
    """Return gamma·(x − mean)/√(variance + eps) + beta, with the statistics of the last axis.

    x is (N, ..., size); gamma and beta are (size,). A constant row gives beta.
    """
    return LayerNormalization(real("eps", eps, 0))(x, gamma, beta)
