"""Layer normalisation (Ba, Kiros and Hinton, 2016) and RMS normalisation (Zhang and Sennrich, 2019)."""

from typing import Any

from minilow.core.function import Arrays
from minilow.core.operation import Operation
from minilow.core.specs import Spec
from minilow.core.variable import Variable
from minilow.kernels.ops.normalization import normalize_rows, normalize_rows_gradients
from minilow.utils.arguments import floating, real
from minilow.utils.lengths import may_equal


class LayerNormalization(Operation, name="LayerNormalization"):
    names: tuple[str, ...] = ("x", "gamma", "beta")
    shapes = "x, gamma and beta must have shapes (N, ..., size), (size,) and (size,)"

    def __init__(self, eps: float) -> None:
        self.eps = real("eps", eps, 0)

    def forward(self, inputs: Arrays) -> Arrays:
        self.infer(*inputs)
        y, self._statistics = normalize_rows(self.eps, *inputs)
        return (y,)

    def backward(self, inputs: Arrays, grad_outputs: Arrays) -> Arrays:
        x, gamma, *beta = inputs
        gradients = normalize_rows_gradients(x, grad_outputs[0], gamma, self._statistics, bool(beta))
        return tuple(gradient.astype(x.dtype, copy=False) for gradient in gradients[: len(inputs)])

    def infer(self, *inputs: Spec) -> Spec:
        floating(**dict(zip(self.names, inputs, strict=True)))
        x, *vectors = inputs
        if x.ndim < 2 or not all(may_equal(vector.shape, x.shape[-1:]) for vector in vectors):
            found = ", ".join(str(array.shape) for array in inputs[:-1])
            raise ValueError(f"{self.shapes}, got {found} and {inputs[-1].shape}")
        return x


class RMSNormalization(LayerNormalization, name="RMSNormalization"):
    """gamma·x/√(mean(x²) + eps): the same without the mean and beta."""

    names = ("x", "gamma")
    shapes = "x and gamma must have shapes (N, ..., size) and (size,)"


def layer_normalization(x: Any, gamma: Any, beta: Any, eps: float = 1e-5) -> Variable:
    """Return gamma·(x − mean)/√(variance + eps) + beta, with the statistics of the last axis.

    x is (N, ..., size); gamma and beta are (size,). A constant row gives beta.
    """
    return LayerNormalization(eps)(x, gamma, beta)
