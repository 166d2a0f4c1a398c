"""Losses and accuracy. float16 is computed in float32, and a NaN prediction makes the loss NaN."""

import math
import threading
from typing import Any

import numpy as np

from minilow import cuda
from minilow.cuda import Array
from minilow.function import Arrays, Function
from minilow.functions.activations import log_softmax_array, sigmoid_array, softplus_array
from minilow.functions.checks import checked_ids, integers
from minilow.utils.arguments import choice, floating, integer
from minilow.utils.arrays import widen
from minilow.variable import Variable

latest = threading.local()  # its `ignored_label` is that of this thread's last mean over labels


class LabelMean(Function):
    """A function whose result may be a mean over labels, and then says over how many."""

    ignore_label: int | None = -1
    _count: Array = None

    def apply(self, *inputs: Any) -> Variable:
        result = self(*inputs)
        result.label_count, latest.ignored_label = self._count, self.ignore_label
        return result


class LabelLoss(LabelMean):
    """A loss with one term for each label, where some labels may be ignored."""

    def __init__(self, normalize: bool, reduce: str) -> None:
        self.normalize = normalize
        self.reduce = reduce

    def _reduced(self, x: Array, terms: Array, weights: Array) -> Array:
        """Weigh and reduce the terms, and remember the slope of the result in each of them."""
        xp = cuda.get_array_module(x)
        terms = xp.where(weights == 0, terms.dtype.type(0), terms) * weights
        self._slopes = weights
        if self.reduce == "mean":
            self._count = self._used.sum() if self.normalize else None
            count = xp.maximum(self._count, 1) if self.normalize else max(len(x) if x.ndim else 1, 1)
            terms, self._slopes = terms.sum() / count, weights / count
        return terms.astype(x.dtype, copy=False)

    def _checked_labels(self, t: Array, classes: int, ignore: int | None, dtype: Any) -> Array:
        t, self._used = checked_ids("t", t, classes, ignore, dtype)
        return t


class SoftmaxCrossEntropy(LabelLoss):
    def __init__(self, normalize: bool, cache_score: bool, ignore_label: int | None, reduce: str) -> None:
        super().__init__(normalize, reduce)
        self.cache_score = cache_score
        self.ignore_label = ignore_label

    def forward(self, inputs: Arrays) -> Arrays:
        x, t, *class_weight = inputs
        _check_scores("x", x, t)
        if class_weight and class_weight[0].shape != x.shape[1:2]:
            raise ValueError(f"class_weight must have shape {x.shape[1:2]}, got {class_weight[0].shape}")
        xp = cuda.get_array_module(x)
        log_p = log_softmax_array(xp, x, 1)
        t = self._checked_labels(t, x.shape[1], self.ignore_label, log_p.dtype)
        weights = self._used * class_weight[0][t].astype(log_p.dtype) if class_weight else self._used
        self.retain_inputs(() if self.cache_score else (0,))
        self._labels, self._log_p = t[:, None], log_p if self.cache_score else None
        return (self._reduced(x, -xp.take_along_axis(log_p, self._labels, 1)[:, 0], weights),)

    def backward(self, inputs: Arrays, grad_outputs: Arrays) -> Arrays:
        (g,) = grad_outputs
        xp = cuda.get_array_module(g)
        gx = xp.exp(self._log_p if self.cache_score else log_softmax_array(xp, inputs[0], 1))
        gx -= self._labels == xp.arange(gx.shape[1]).reshape(-1, *[1] * (gx.ndim - 2))
        gx *= (g * self._slopes)[:, None]
        return (gx.astype(g.dtype, copy=False), *[None] * (len(inputs) - 1))


def _check_scores(name: str, scores: Array, t: Array) -> None:
    floating(**{name: scores})
    if scores.ndim < 2 or not scores.shape[1] or t.shape != scores.shape[:1] + scores.shape[2:]:
        raise ValueError(
            f"{name} and t must have shapes (N, classes, ...) and (N, ...), got {scores.shape} and {t.shape}"
        )


def _ignored(ignore_label: int | None) -> int | None:
    return None if ignore_label is None else integer("ignore_label", ignore_label)


def softmax_cross_entropy(
    x: Any,
    t: Any,
    normalize: bool = True,
    cache_score: bool = True,
    class_weight: Any = None,
    ignore_label: int | None = -1,
    reduce: str = "mean",
) -> Variable:
    """Return the mean of −log softmax(x)[t], for scores (N, classes, ...) and integer labels (N, ...).

    A label out of range raises on the CPU, and makes the loss NaN on a GPU.

    Args:
        normalize: Divide by the number of labels that count; if false, by N. With none, the loss is 0.
        cache_score: Keep the probabilities for backward; if false, keep x and compute them again.
        class_weight: A constant array (classes,), on the device of x, that multiplies each term.
        ignore_label: The label whose terms are 0.
        reduce: 'mean', or 'no' for the terms themselves, in the shape of t.
    """
    if isinstance(class_weight, Variable):
        raise TypeError("class_weight must be an array, as it gets no gradient; got a Variable")
    function = SoftmaxCrossEntropy(
        bool(normalize), bool(cache_score), _ignored(ignore_label), choice("reduce", reduce, ("mean", "no"))
    )
    return function.apply(x, t) if class_weight is None else function.apply(x, t, class_weight)


class SigmoidCrossEntropy(LabelLoss):
    def forward(self, inputs: Arrays) -> Arrays:
        x, t = inputs
        floating(x=x)
        if t.shape != x.shape:
            raise ValueError(f"t must have the shape of x, {x.shape}, got {t.shape}")
        wide = widen(x)
        self.retain_inputs((0,))
        self._signs = (1 - 2 * self._checked_labels(t, 2, -1, wide.dtype)).astype(np.int8)
        return (self._reduced(x, softplus_array(cuda.get_array_module(x), wide * self._signs), self._used),)

    def backward(self, inputs: Arrays, grad_outputs: Arrays) -> Arrays:
        (g,) = grad_outputs
        errors = self._signs * sigmoid_array(cuda.get_array_module(g), widen(inputs[0]) * self._signs)
        return (errors * (g * self._slopes)).astype(g.dtype, copy=False), None


def sigmoid_cross_entropy(x: Any, t: Any, normalize: bool = True, reduce: str = "mean") -> Variable:
    """Return the mean of −log sigmoid(x) where t is 1 and −log sigmoid(−x) where it is 0; -1 is ignored.

    t holds integers in the shape of x. `normalize`, `reduce` and other labels are treated as in
    `softmax_cross_entropy`.
    """
    return SigmoidCrossEntropy(bool(normalize), choice("reduce", reduce, ("mean", "no"))).apply(x, t)


class MeanError(Function):
    """The mean of |x0 − x1| to the power 1 or 2."""

    def __init__(self, power: int) -> None:
        self.power = power

    def forward(self, inputs: Arrays) -> Arrays:
        x0, x1 = inputs
        floating(x0=x0, x1=x1)
        if x0.shape != x1.shape:
            raise ValueError(f"x1 must have the shape of x0, {x0.shape}, got {x1.shape}")
        self.retain_inputs(())
        d = self._difference = widen(x0) - widen(x1)
        return (((d * d if self.power == 2 else abs(d)).sum() / d.size).astype(x0.dtype),)

    def backward(self, inputs: Arrays, grad_outputs: Arrays) -> Arrays:
        (g,), d = grad_outputs, self._difference
        slopes = d if self.power == 2 else cuda.get_array_module(g).sign(d)
        gx = (slopes * (widen(g) * self.power / d.size)).astype(g.dtype, copy=False)
        return gx, -gx if self.needs_grad[1] else None


def mean_squared_error(x0: Any, x1: Any) -> Variable:
    """Return the mean of (x0 − x1)² over all elements. The shapes must be equal: nothing is broadcast."""
    return MeanError(2)(x0, x1)


def mean_absolute_error(x0: Any, x1: Any) -> Variable:
    """Return the mean of |x0 − x1| over all elements, of equal shapes. The gradient at a tie is 0."""
    return MeanError(1)(x0, x1)


class Accuracy(LabelMean):
    def __init__(self, ignore_label: int | None) -> None:
        self.ignore_label = ignore_label

    def forward(self, inputs: Arrays) -> Arrays:
        y, t = inputs
        if y.ndim > t.ndim + 1 and math.prod(y.shape[t.ndim + 1 :]) == 1:
            y = y.reshape(y.shape[: t.ndim + 1])
        _check_scores("y", y, t)
        self.needs_grad = (False, False)  # a constant: it must not keep the graph of y alive
        t = integers("t", t)
        hits = y.argmax(axis=1) == t
        if self.ignore_label is None:
            self._count = t.size
            return ((hits.sum() / max(t.size, 1)).astype(y.dtype),)
        used = t != self.ignore_label
        self._count = used.sum()
        return (((hits & used).sum() / cuda.get_array_module(y).maximum(self._count, 1)).astype(y.dtype),)


def accuracy(y: Any, t: Any, ignore_label: int | None = None) -> Variable:
    """Return the share of labels t (N, ...) that have the first largest of the scores y (N, classes, ...).

    Labels equal to `ignore_label` do not count; with none left, the result is 0. It has no gradient.
    """
    return Accuracy(_ignored(ignore_label)).apply(y, t)
