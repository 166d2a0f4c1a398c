"""The binary product with learned scales that the four layers of BGEMM-CUDA share."""

import math
from typing import Any

import numpy as np

from minilow.core.function import Arrays, Function
from minilow.cuda import Array, get_array_module
from minilow.functions.quantized_product import QuantizedProduct, sum_dtype
from minilow.kernels.layout import dense
from minilow.kernels.operand import FloatMatrix
from minilow.kernels.ops.normalization import column_sums
from minilow.quantizers.precision import Precision

LEAST_SCALE = 1e-12  # x is divided by no less than this


def mean(x: Array) -> Array:
    """Return the mean of all elements, summed in float64 so that every device finds the same signs."""
    return (x.sum(dtype=np.float64) / max(x.size, 1)).astype(x.dtype)


def divisor(sa: Array) -> Array:
    return get_array_module(sa).where(abs(sa) < LEAST_SCALE, sa.dtype.type(LEAST_SCALE), sa)


class ScaledLinear(Function):
    """y = (σ(q)·σ(w)ᵀ)·sw·sa + b, for x (..., K) and W (N, K). `bias_inside` adds b before the scales.

    The inputs are x, W, sa, sw, za, zw, gamma and, if there is one, b. With fixed centres, q = x − za and
    w = W − zw. If `elastic`, q = (x − mean x)/sa and w = W − mean W. The gradients are those of the
    `chain_rule` through the signs' surrogates, or else the estimator that L.ElasticLinear describes.
    """

    axes = (-1, -1, -1)  # as in QuantizedProduct

    def __init__(
        self, precision: Precision, elastic: bool, bias_inside: bool, chain_rule: bool = True
    ) -> None:
        self.precision, self.quantizers = precision, (precision.input, precision.weight)
        self.elastic, self.bias_inside, self.chain_rule = elastic, bias_inside, chain_rule

    def forward(self, inputs: Arrays) -> Arrays:
        self.retain_inputs(())
        self._dtypes, self._shape = [array.dtype for array in inputs], inputs[0].shape
        dtype, training = sum_dtype(self.precision, *inputs[:2]), any(self.needs_grad)
        x, W, sa, sw, za, zw, gamma, *bias = (array.astype(dtype, copy=False) for array in inputs)
        x = x.reshape(math.prod(x.shape[:-1]), x.shape[-1])
        q, w = (x - mean(x), W - mean(W)) if self.elastic else (x - za, W - zw)
        if self.elastic:
            q /= divisor(sa)
        self.product = QuantizedProduct(self.precision, dtype, (training, training))
        sums = self.product.forward(q, w, bias[0] if bias and self.bias_inside else None)
        y = sums * (sw * sa)
        if bias and not self.bias_inside:
            y += bias[0]
        if training:
            self._kept: Any = sums, q if self.elastic else None, sa, sw, gamma
        return (y.reshape(*self._shape[:-1], len(W)).astype(self._dtypes[0], copy=False),)

    def backward(self, inputs: Arrays, grad_outputs: Arrays) -> Arrays:
        product, (sums, q, sa, sw, gamma) = self.product, self._kept
        xp = get_array_module(sums)
        g = dense(grad_outputs[0].astype(sums.dtype, copy=False)).reshape(sums.shape)
        # Σ_k Fw·σ(w) of the elastic estimator is Σ_batch g·sums, so one pass serves both kinds of layer.
        gb, moment = column_sums(sums, xp.zeros(len(sw), sums.dtype), g)
        h = g * (sw * sa) if self.chain_rule else g
        fx = product.input_sums(FloatMatrix(h))
        if self.chain_rule:
            gsw, gsa = sa * moment, (sw * moment).sum()
        else:
            gsw = gamma * moment
            gsa = gamma * (moment.sum() - (fx * q * (abs(q) <= 1)).sum(dtype=np.float64))
        (gx,), (gW,) = product.input_gradients(fx, h.dtype), product.weight_gradients(FloatMatrix(h), h.dtype)
        if self.chain_rule and self.elastic:  # back through q = x/sa
            gx /= divisor(sa)
            gsa = gsa - (gx * q).sum(dtype=np.float64)
        gradients: list[Any] = [gx.reshape(self._shape), gW, gsa.reshape(sa.shape), gsw, None, None, None]
        gradients.append(gb * (sw * sa) if self.bias_inside else gb)
        return tuple(
            g if g is None else g.astype(dtype, copy=False) for g, dtype in zip(gradients, self._dtypes)
        )
