"""Batch normalisation, with the batch's statistics or with fixed ones."""

import math
from typing import Any

import numpy as np

from minilow import cuda
from minilow.core.function import Arrays
from minilow.core.operation import Operation
from minilow.core.specs import Spec
from minilow.core.variable import Variable, as_variable
from minilow.cuda import Array
from minilow.kernels.layout import column_order
from minilow.kernels.ops import normalization
from minilow.utils.arguments import floating, integer, real
from minilow.utils.lengths import may_equal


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

    def _read(self, x: Array, **vectors: Array) -> Array:
        self._columns = column_order(x, self._feature_axes(x, vectors))
        self._features = vectors["gamma"].shape
        return self._columns.view(x)

    def _normalize(self, inputs: Arrays, x: Array, mean: Array, var: Array) -> Arrays:
        """Return y, and keep what backward needs."""
        self.retain_inputs(())
        self._dtypes = [array.dtype for array in inputs]
        self._x, self._mean = x, mean.astype(x.dtype)
        self._inverse = 1 / cuda.get_array_module(x).sqrt(var + self.eps)
        self._slope = inputs[1].ravel() * self._inverse
        y = normalization.blend(x, self._mean, self._slope, inputs[2].ravel())
        return (self._columns.restore(y, inputs[0].dtype),)

    def _results(self, gx: Array, *vectors: Array) -> Arrays:
        results = [None if gx is None else self._columns.restore(gx, self._dtypes[0])]
        for vector, dtype in zip(vectors, self._dtypes[1:]):
            results.append(vector.astype(dtype).reshape(self._features))
        return tuple(results)


class BatchNormalization(_Normalization):
    training_only = "it uses the batch's own statistics; evaluation uses fixed_batch_normalization"

    def __init__(self, eps: float, running_mean: Array, running_var: Array, decay: float, axis: Any) -> None:
        super().__init__(eps, axis)
        self.running_mean, self.running_var = running_mean, running_var
        self.decay = real("decay", decay, 0, 1)

    def forward(self, inputs: Arrays) -> Arrays:
        running = {"running_mean": self.running_mean, "running_var": self.running_var}
        x = self._read(inputs[0], gamma=inputs[1], beta=inputs[2], **running)
        cuda.common_device(self.label, [v for v in (x, self.running_mean, self.running_var) if v is not None])
        if not len(x):
            raise ValueError(f"x must hold at least one sample, got shape {inputs[0].shape}")
        with np.errstate(over="ignore", invalid="ignore"):  # an overflow shows in the output
            mean, var = normalization.moments(x)
            if len(x) > 1:
                self._average(mean, var * (len(x) / (len(x) - 1)))
            return self._normalize(inputs, x, mean, var)

    def _average(self, mean: Array, var: Array) -> None:
        """Update the running statistics of the features for which both stay finite."""
        updates = []
        for old, value in ((self.running_mean, mean), (self.running_var, var)):
            if old is not None:
                new = self.decay * old + (1 - self.decay) * value.reshape(old.shape)
                updates.append((old, new.astype(old.dtype)))
        if not updates:
            return
        xp, first, last = cuda.get_array_module(mean), updates[0][1], updates[-1][1]
        # On the CPU, one finite product shows that all of its factors are finite.
        if xp is not np or not math.isfinite(np.vdot(first, last)):
            finite = xp.isfinite(first) & xp.isfinite(last)
            updates = [(old, xp.where(finite, new, old)) for old, new in updates]
        for old, new in updates:
            old[...] = new

    def backward(self, inputs: Arrays, grad_outputs: Arrays) -> Arrays:
        x, g = self._x, self._columns.view(grad_outputs[0])
        sums = normalization.column_sums(x, self._mean, g)
        gx, ggamma, gbeta = None, sums[1] * self._inverse, sums[0]
        if self.needs_grad[0]:
            share = self._slope / -float(len(x))
            gx = normalization.blend(
                x, self._mean, share * ggamma * self._inverse, share * gbeta, g, self._slope
            )
        return self._results(gx, ggamma, gbeta)


class FixedBatchNormalization(_Normalization, name="FixedBatchNormalization"):
    monotone_inputs = (0,)

    def forward(self, inputs: Arrays) -> Arrays:
        x = self._read(inputs[0], **dict(zip(("gamma", "beta", "mean", "var"), inputs[1:])))
        return self._normalize(inputs, x, inputs[3].ravel(), inputs[4].ravel().astype(np.float64))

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
