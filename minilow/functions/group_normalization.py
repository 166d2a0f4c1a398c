"""Group normalisation (Wu and He, 2018)."""

import math
from typing import Any

import numpy as np

from minilow import cuda
from minilow.core.function import Arrays
from minilow.core.operation import Operation
from minilow.core.specs import Spec
from minilow.core.variable import Variable
from minilow.cuda import Array
from minilow.utils.arguments import floating, integer, real
from minilow.utils.arrays import widen
from minilow.utils.lengths import is_known

RUN = 256  # pixels that are summed in their own dtype, before float64 takes over


class GroupNormalization(Operation, name="GroupNormalization"):
    """Works on x as (B, C, pixels), in its own memory order, with float64 coefficients of shape (B, C)."""

    def __init__(self, groups: int, eps: float) -> None:
        self.groups, self.eps = integer("groups", groups, 1), real("eps", eps, 0)

    def _group_means(self, sums: Array, pixels: int) -> Array:
        """From each channel's sum, return the mean of its group."""
        depth = sums.shape[1] // self.groups
        totals = sums.reshape(len(sums), self.groups, depth).sum(axis=2)
        return totals.repeat(depth, axis=1) / (depth * pixels)

    def forward(self, inputs: Arrays) -> Arrays:
        x, gamma, beta = inputs
        self.infer(*inputs)
        self.retain_inputs((1,))
        rows = _rows(x)
        pixels = rows.shape[2]
        centred = rows - _spread(self._group_means(_sums(rows), pixels), rows)
        # What is left of the mean, which keeps the result accurate when that is large.
        rest = self._group_means(_sums(centred), pixels)
        variance = self._group_means(_sums(centred, centred), pixels) - rest * rest
        xp = cuda.get_array_module(x)
        scale = 1 / xp.sqrt(xp.maximum(variance, 0) + self.eps)
        self._kept = centred, rest, scale
        y = centred * _spread(scale * gamma, rows)
        y += _spread(beta - rest * scale * gamma, rows)
        return (y.reshape(x.shape).astype(x.dtype, copy=False),)

    def backward(self, inputs: Arrays, grad_outputs: Arrays) -> Arrays:
        gamma, (gy,), (centred, rest, scale) = inputs[1], grad_outputs, self._kept
        g, pixels = _rows(gy), centred.shape[2]
        of_beta = _sums(g)
        of_gamma = (_sums(g, centred) - rest * of_beta) * scale
        slope = -scale * scale * self._group_means(of_gamma * gamma, pixels)
        gx = centred * _spread(slope, g)
        gx -= _spread(scale * self._group_means(of_beta * gamma, pixels) + slope * rest, g)
        gx += g * _spread(scale * gamma, g)
        totals = (sums.sum(axis=0).astype(gamma.dtype) for sums in (of_gamma, of_beta))
        return gx.reshape(gy.shape).astype(gy.dtype, copy=False), *totals

    def infer(self, x: Spec, gamma: Spec, beta: Spec) -> Spec:
        floating(x=x)
        floating(gamma=gamma, beta=beta)
        if x.ndim < 2 or 0 in x.shape[1:] or not gamma.shape == beta.shape == x.shape[1:2]:
            raise ValueError(
                "x, gamma and beta must have shapes (B, C, ...), (C,) and (C,), "
                f"got {x.shape}, {gamma.shape} and {beta.shape}"
            )
        if not is_known(gamma.shape) or x.shape[1] % self.groups:
            raise ValueError(f"groups must divide the {x.shape[1]} channels of x, got {self.groups}")
        return x


def _rows(x: Array) -> Array:
    return widen(x).reshape(*x.shape[:2], math.prod(x.shape[2:]))


def _spread(coefficients: Array, like: Array) -> Array:
    return coefficients.astype(like.dtype)[..., None]


def _sums(*factors: Array) -> Array:
    """Return, in float64, the sum over the pixels of one array or of the product of two."""
    xp, (count, channels, pixels) = cuda.get_array_module(*factors), factors[0].shape
    if xp is not np:
        return (factors[0] * factors[1] if factors[1:] else factors[0]).sum(axis=2, dtype=np.float64)
    # einsum makes no array of products, and follows the memory order.
    formula, end = ",".join("...p" for _ in factors) + "->...", pixels - pixels % RUN
    runs = np.einsum(formula, *(x[..., :end].reshape(count, channels, end // RUN, RUN) for x in factors))
    return runs.sum(axis=2, dtype=np.float64) + np.einsum(formula, *(x[..., end:] for x in factors))


def group_normalization(x: Any, groups: int, gamma: Any, beta: Any, eps: float = 1e-5) -> Variable:
    """Return gamma·(x − mean)/√(variance + eps) + beta, for x (B, C, ...) and gamma and beta (C,).

    Each sample has its own statistics for each of `groups` runs of C/groups channels, in training and in
    evaluation alike. A constant group gives beta, and a NaN makes its group NaN.
    """
    return GroupNormalization(groups, eps)(x, gamma, beta)
