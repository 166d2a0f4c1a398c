"""Losses and accuracy. float16 is computed in float32, and a NaN prediction makes the loss NaN."""

import math
from typing import Any

import numpy as np

from minilow import cuda
from minilow.core.function import Arrays
from minilow.core.operation import Operation
from minilow.core.variable import Variable, as_variable
from minilow.cuda import Array
from minilow.functions.activations import log_softmax_array, sigmoid_array, softplus_array
from minilow.functions.checks import check_rows_and_labels, checked_ids, integers
from minilow.utils.arguments import choice, floating, integer, real
from minilow.utils.arrays import widen


class Loss(Operation):
    training_only = "a loss serves training alone; freeze the model that makes the predictions"


class LabelMean(Loss):
    """A function whose result may be a mean over labels, and then says over how many."""

    ignore_label: int | None = -1
    _count: Array = None

    def apply(self, *inputs: Any) -> Variable:
        result = self(*inputs)
        result.label_count = self._count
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
        _check_class_weight(x, *class_weight)
        xp = cuda.get_array_module(x)
        log_p = log_softmax_array(xp, x, 1)
        t = self._checked_labels(t, x.shape[1], self.ignore_label, log_p.dtype)
        weights = self._used * class_weight[0][t].astype(log_p.dtype) if class_weight else self._used
        self.retain_inputs(() if self.cache_score else (0,))
        self._labels, self._log_p = t, log_p if self.cache_score else None
        return (self._reduced(x, -xp.take_along_axis(log_p, t[:, None], 1)[:, 0], weights),)

    def _errors(self, p: Array) -> Array:
        """Return the gradient of each term, given the probabilities, which it may overwrite."""
        p -= _one_hot(self._labels, p.shape[1])
        return p

    def backward(self, inputs: Arrays, grad_outputs: Arrays) -> Arrays:
        (g,) = grad_outputs
        xp = cuda.get_array_module(g)
        gx = self._errors(xp.exp(self._log_p if self.cache_score else log_softmax_array(xp, inputs[0], 1)))
        gx *= (g * self._slopes)[:, None]
        return (gx.astype(g.dtype, copy=False), *[None] * (len(inputs) - 1))


class SoftCrossEntropy(SoftmaxCrossEntropy):
    """The cross-entropy against a distribution q over the classes: soft targets, or smoothed labels."""

    def __init__(
        self,
        normalize: bool,
        cache_score: bool,
        ignore_label: int | None,
        reduce: str,
        label_smoothing: float,
        divergence: bool,
    ) -> None:
        super().__init__(normalize, cache_score, ignore_label, reduce)
        self.label_smoothing, self.divergence = label_smoothing, divergence

    def forward(self, inputs: Arrays) -> Arrays:
        x, t, *class_weight = inputs
        xp, soft = cuda.get_array_module(x), _is_soft(x, t)
        _check_scores("x", x, t[:, 0] if soft else t)
        _check_class_weight(x, *class_weight)
        log_p = log_softmax_array(xp, x, 1)
        if soft:
            self._used = xp.ones(t[:, 0].shape, log_p.dtype)
        else:
            t = _one_hot(self._checked_labels(t, x.shape[1], self.ignore_label, log_p.dtype), x.shape[1])
        q = t.astype(log_p.dtype) * (1 - self.label_smoothing) + self.label_smoothing / x.shape[1]
        surprise = xp.log(q + 1e-7) - log_p if soft and self.divergence else -log_p
        if class_weight:
            q *= class_weight[0].astype(q.dtype).reshape(-1, *[1] * (x.ndim - 2))
        self.retain_inputs(() if self.cache_score else (0,))
        self._targets, self._log_p = q, log_p if self.cache_score else None
        # A class with no weight adds nothing, even if its score is −∞.
        terms = q * xp.where((q == 0) & (surprise > 0), q, surprise)
        return (self._reduced(x, terms.sum(axis=1), self._used),)

    def _errors(self, p: Array) -> Array:
        return p * self._targets.sum(axis=1, keepdims=True) - self._targets


def _one_hot(t: Array, classes: int) -> Array:
    """Return the mask (N, classes, ...) of the labels (N, ...)."""
    return t[:, None] == cuda.get_array_module(t).arange(classes).reshape(-1, *[1] * (t.ndim - 1))


def _is_soft(scores: Any, t: Any) -> bool:
    return t.dtype.kind == "f" and t.shape == scores.shape and t.ndim > 1 and t.shape[1] > 0


def _check_class_weight(x: Array, class_weight: Array = None) -> None:
    if class_weight is not None and class_weight.shape != x.shape[1:2]:
        raise ValueError(f"class_weight must have shape {x.shape[1:2]}, got {class_weight.shape}")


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
    *,
    soft_target_loss: str = "cross-entropy",
    label_smoothing: float = 0,
) -> Variable:
    """Return the mean of −log softmax(x)[t], for scores (N, classes, ...) and integer labels (N, ...).

    A label out of range raises on the CPU, and makes the loss NaN on a GPU. Floats in the shape of x are soft
    targets: each term is then −Σ t·log softmax(x) over the classes. They all count, and get no gradient.

    Args:
        normalize: Divide by the number of labels that count; if false, by N. With none, the loss is 0.
        cache_score: Keep the probabilities for backward; if false, keep x and compute them again.
        class_weight: A constant array (classes,), on the device of x, that multiplies each class's
            share of a term.
        ignore_label: The label whose terms are 0.
        reduce: 'mean', or 'no' for the terms themselves, of shape (N, ...).
        soft_target_loss: 'cross-entropy', or 'kl-divergence', which adds Σ t·log(t + 1e-7) for soft targets.
        label_smoothing: ε from 0 to 1. The target, one-hot or soft, becomes (1 − ε)·t + ε/classes.
    """
    if isinstance(class_weight, Variable):
        raise TypeError("class_weight must be an array, as it gets no gradient; got a Variable")
    x, t = as_variable(x), as_variable(t)
    soft, smoothing = _is_soft(x, t), real("label_smoothing", label_smoothing, 0, 1)
    loss = choice("soft_target_loss", soft_target_loss, ("cross-entropy", "kl-divergence"))
    ignored, reduce = _ignored(ignore_label), choice("reduce", reduce, ("mean", "no"))
    settings = bool(normalize), bool(cache_score), None if soft else ignored, reduce
    if soft or smoothing:
        function: LabelLoss = SoftCrossEntropy(*settings, smoothing, loss == "kl-divergence")
    else:
        function = SoftmaxCrossEntropy(*settings)
    if soft and t.requires_grad:
        t = Variable(t.array, requires_grad=False)  # so that a teacher's graph is neither kept nor visited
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


class Hinge(Loss):
    keeps_inputs = False

    def __init__(self, norm: str, reduce: str) -> None:
        self.norm, self.reduce = norm, reduce

    def forward(self, inputs: Arrays) -> Arrays:
        x, t = inputs
        floating(x=x)
        check_rows_and_labels(x, t)
        xp, wide = cuda.get_array_module(x), widen(x)
        t, valid = checked_ids("t", t, x.shape[1], None, wide.dtype)
        signs = xp.where(_one_hot(t, x.shape[1]), -valid[:, None], valid[:, None])
        margins = xp.maximum(1 + signs * wide, 0)
        terms = margins if self.norm == "L1" else margins * margins
        self._slopes = signs * (margins > 0 if self.norm == "L1" else 2 * margins)
        if self.reduce == "mean":
            terms, self._slopes = terms.sum() / max(len(x), 1), self._slopes / max(len(x), 1)
        return (terms.astype(x.dtype, copy=False),)

    def backward(self, inputs: Arrays, grad_outputs: Arrays) -> Arrays:
        (g,) = grad_outputs
        return (g * self._slopes).astype(g.dtype, copy=False), None


def hinge(x: Any, t: Any, norm: str = "L1", reduce: str = "mean") -> Variable:
    """Return the one-against-all hinge loss of scores x (N, classes) and integer labels t (N,).

    A term is max(0, 1 − x) for the label's class and max(0, 1 + x) for the others, squared if `norm` is 'L2'.
    'mean' divides their sum by N, and 'no' returns them in the shape of x. The gradient at the margin is 0. A
    label out of range raises on the CPU, and makes the loss NaN on a GPU.
    """
    return Hinge(choice("norm", norm, ("L1", "L2")), choice("reduce", reduce, ("mean", "no")))(x, t)


class HuberLoss(Loss):
    keeps_inputs = False

    def __init__(self, delta: float, reduce: str) -> None:
        self.delta, self.reduce = delta, reduce

    def forward(self, inputs: Arrays) -> Arrays:
        x, t = inputs
        floating(x=x, t=t)
        if t.shape != x.shape:
            raise ValueError(f"t must have the shape of x, {x.shape}, got {t.shape}")
        if x.ndim < 2 and self.reduce != "no":
            raise ValueError(f"x must have a second axis to sum along, got shape {x.shape}: pass reduce='no'")
        xp, d = cuda.get_array_module(x), widen(x) - widen(t)
        self._slopes = xp.minimum(xp.maximum(d, -self.delta), self.delta)
        terms = self._slopes * (d - self._slopes / 2)
        return ((terms if self.reduce == "no" else terms.sum(axis=1)).astype(x.dtype, copy=False),)

    def backward(self, inputs: Arrays, grad_outputs: Arrays) -> Arrays:
        (g,) = grad_outputs
        gx = (self._slopes * (g if self.reduce == "no" else g[:, None])).astype(g.dtype, copy=False)
        return gx, -gx if self.needs_grad[1] else None


def huber_loss(x: Any, t: Any, delta: float, reduce: str = "sum_along_second_axis") -> Variable:
    """With d = x − t, return d²/2 where |d| ≤ delta and delta·(|d| − delta/2) beyond, summed along axis 1.

    The shapes must be equal. With `reduce='no'`, the terms are not summed.
    """
    return HuberLoss(real("delta", delta, 0), choice("reduce", reduce, ("sum_along_second_axis", "no")))(x, t)


class MeanError(Loss):
    """The mean of |x0 − x1| to the power 1 or 2."""

    keeps_inputs = False

    def __init__(self, power: int) -> None:
        self.power = power

    def forward(self, inputs: Arrays) -> Arrays:
        x0, x1 = inputs
        floating(x0=x0, x1=x1)
        if x0.shape != x1.shape:
            raise ValueError(f"x1 must have the shape of x0, {x0.shape}, got {x1.shape}")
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
    training_only = "it needs labels; freeze the model that makes the predictions"

    def __init__(self, ignore_label: int | None) -> None:
        self.ignore_label = ignore_label

    def forward(self, inputs: Arrays) -> Arrays:
        y, t = inputs
        if _is_soft(y, t) and t.shape[1] > 1:
            t = t.argmax(axis=1)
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

    Labels equal to `ignore_label` do not count; with none left, the result is 0. It has no gradient. Soft
    targets, which are floats in the shape of y, stand for their first likeliest class.
    """
    return Accuracy(_ignored(ignore_label)).apply(y, t)
