"""Batch normalisation, with the batch's statistics or with fixed ones."""

from typing import Any

import numpy as np

from minilow import cuda
from minilow.core.function import Arrays
from minilow.core.operation import Operation
from minilow.core.specs import Spec
from minilow.core.variable import Variable, as_variable
from minilow.cuda import Array
from minilow.kernels.deferred import computed
from minilow.kernels.layout import column_order, suits_column_passes
from minilow.kernels.ops import normalization
from minilow.kernels.ops.fused_norm import MaskedGradient, MeasuredGradient, Normalized
from minilow.utils.arguments import floating, integer, real
from minilow.utils.lengths import may_equal

_ALL_FLOAT32 = [np.dtype(np.float32)] * 3


def feature_axes(ndim: int, feature_ndim: int, axis: Any) -> list[int]:
    """Return the axes of x that keep their own statistics; `axis` names the others, or is None."""
    if axis is None:
        return list(range(1, min(ndim, 1 + feature_ndim)))
    axes = axis if isinstance(axis, (tuple, list)) else (axis,)
    reduced = {integer("axis", i, -ndim, ndim - 1) % ndim for i in axes}
    return [i for i in range(ndim) if i not in reduced]


class _Normalization(Operation):
    """Works on x as a dense (samples, features) matrix, with float64 coefficients."""

    def __init__(self, eps: float, axis: Any) -> None:
        self.eps, self.axis = real("eps", eps, 0), axis

    def _feature_axes(self, x: Array, vectors: dict[str, Array]) -> list[int]:
        """Return the axes of x that keep their own statistics, having checked the vectors against them."""
        floating(x=x)
        axes = feature_axes(x.ndim, vectors["gamma"].ndim, self.axis)
        shape = tuple([x.shape[axis] for axis in axes])
        for name, vector in vectors.items():
            if vector is None or (vector.dtype is x.dtype and vector.shape == shape):
                continue
            floating(**{name: vector})
            if not may_equal(vector.shape, shape):
                raise ValueError(
                    f"{name} must have shape {shape} for x of shape {x.shape}, got {vector.shape}"
                )
        return axes

    def _read(self, inputs: Arrays, vectors: dict[str, Array]) -> Array:
        """Return x as a matrix, and keep what backward needs."""
        self.retain_inputs(())
        self._columns = column_order(inputs[0], self._feature_axes(inputs[0], vectors))
        self._features = inputs[1].shape
        self._dtypes = [array.dtype for array in inputs]
        self._x = self._columns.view(inputs[0])
        return self._x

    def _results(self, gx: Array, *vectors: Array) -> Arrays:
        results = [None if gx is None else self._columns.restore(gx, self._dtypes[0])]
        for vector, dtype in zip(vectors, self._dtypes[1:]):
            results.append(vector.astype(dtype, copy=False).reshape(self._features))
        return tuple(results)


class BatchNormalization(_Normalization):
    """Where that pays, the output is deferred, for the next Functions to fuse with their own work."""

    _takes_deferred_gradient = True
    training_only = "it uses the batch's own statistics; evaluation uses fixed_batch_normalization"

    def __init__(self, eps: float, running_mean: Array, running_var: Array, decay: float, axis: Any) -> None:
        super().__init__(eps, axis)
        self.running_mean, self.running_var = running_mean, running_var
        self.decay = real("decay", decay, 0, 1)

    def forward(self, inputs: Arrays) -> Arrays:
        _, gamma, beta = inputs
        mean, var = self.running_mean, self.running_var
        x = self._read(inputs, {"gamma": gamma, "beta": beta, "running_mean": mean, "running_var": var})
        if not type(x) is type(mean) is type(var) is np.ndarray:
            cuda.common_device(self.label, [v for v in (x, mean, var) if v is not None])
        if not len(x):
            raise ValueError(f"x must hold at least one sample, got shape {inputs[0].shape}")
        in_float32 = type(x) is np.ndarray and self._dtypes == _ALL_FLOAT32
        self._fuses = in_float32 and suits_column_passes(x.shape)
        y, self._mean, self._factors = normalization.normalize_columns(
            x, gamma.ravel(), beta.ravel(), self.eps, self.decay, (mean, var), not self._fuses
        )
        if not self._fuses:
            return (self._columns.restore(y, self._dtypes[0]),)
        slope = self._factors[1].astype(np.float32)
        return (Normalized(x, self._mean, slope, beta.flatten(), self._columns, inputs[0].shape),)

    def backward(self, inputs: Arrays, grad_outputs: Arrays) -> Arrays:
        (g,) = grad_outputs
        if not isinstance(g, MaskedGradient):
            g = self._columns.view(computed(g))
        measures = self._fuses and self.needs_grad[0] and len(self._features) == 1
        absmax = np.empty(self._features, np.float32) if measures else None
        gradients = normalization.normalize_columns_gradients(
            self._x, g, self._mean, self._factors, self.needs_grad[0], absmax, self._dtypes[1:]
        )
        gx, *others = self._results(*gradients)
        return gx if absmax is None else MeasuredGradient(gx, self._columns.axes[-1], absmax), *others


class FixedBatchNormalization(_Normalization, name="FixedBatchNormalization"):
    monotone_inputs = (0,)

    def forward(self, inputs: Arrays) -> Arrays:
        x = self._read(inputs, dict(zip(("gamma", "beta", "mean", "var"), inputs[1:])))
        gamma, beta, mean, var = (vector.ravel() for vector in inputs[1:])
        self._mean = mean.astype(x.dtype)
        self._inverse = 1 / cuda.get_array_module(x).sqrt(var.astype(np.float64) + self.eps)
        self._slope = gamma * self._inverse
        y = normalization.affine(x, self._mean, self._slope, beta)
        return (self._columns.restore(y, self._dtypes[0]),)

    def backward(self, inputs: Arrays, grad_outputs: Arrays) -> Arrays:
        g = self._columns.view(grad_outputs[0])
        gbeta, moment = normalization.column_sums(self._x, self._mean, g)
        gx = g * self._slope.astype(g.dtype) if self.needs_grad[0] else None
        gvar = -0.5 * moment * self._slope * self._inverse**2
        return self._results(gx, moment * self._inverse, gbeta, -self._slope * gbeta, gvar)

    def infer(self, x: Spec, gamma: Spec, beta: Spec, mean: Spec, var: Spec) -> Spec:
        self._feature_axes(x, {"gamma": gamma, "beta": beta, "mean": mean, "var": var})
        return x

    def terms(self, gamma: Array, beta: Array, mean: Array, var: Array) -> list[Array]:
        """Return the float32 mean, slope and beta of (x − mean)·slope + beta, as `forward` works them out."""
        with np.errstate(all="ignore"):
            slope = gamma * (1 / np.sqrt(var.astype(np.float64) + self.eps))
            return [vector.astype(np.float32) for vector in (mean, slope, beta)]


def batch_normalization(
    x: Any,
    gamma: Any,
    beta: Any,
    *,
    eps: float = 2e-5,
    running_mean: Array = None,
    running_var: Array = None,
    decay: float = 0.9,
    axis: Any = None,
) -> Variable:
    """Return gamma·(x − mean)/√(var + eps) + beta, with the batch's own mean and biased variance.

    gamma and beta have the shape of the axes that follow axis 0, usually (C,), and the statistics run over
    all other axes; or over `axis`, if it is given. A constant feature gives beta. `running_mean` and
    `running_var` are updated in place, to decay·old + (1 − decay)·new, with the unbiased variance. A
    feature for which either would become infinite or NaN keeps its old values.

    One value for each feature has no variance. The running statistics then normalise it, if both are given,
    and stay as they are.
    """
    for name, average in (("running_mean", running_mean), ("running_var", running_var)):
        if average is not None and not cuda.is_array(average):
            raise TypeError(f"{name} must be an array or None, got {type(average).__name__}")
    x, gamma = as_variable(x), as_variable(gamma)
    if x.size == gamma.size and running_mean is not None and running_var is not None:
        return fixed_batch_normalization(x, gamma, beta, running_mean, running_var, eps, axis)
    return BatchNormalization(eps, running_mean, running_var, decay, axis)(x, gamma, beta)


def fixed_batch_normalization(
    x: Any, gamma: Any, beta: Any, mean: Any, var: Any, eps: float = 2e-5, axis: Any = None
) -> Variable:
    """Return (x − mean)·(gamma/√(var + eps)) + beta; shapes are those of `batch_normalization`."""
    return FixedBatchNormalization(eps, axis)(x, gamma, beta, mean, var)
