"""Rounding a layer's weights so that its outputs change as little as they can. It runs on the host.

If the inputs have the second moments H, rounding the filter w to q costs (w − q)ᵀ·H·(w − q). GPTQ (Frantar et
al. 2022) rounds one term at a time, and lets the later ones make up for its error. This is the form with no
inverse (Chee et al. 2023): for H = Lᵀ·L with a lower triangular L, the cost is |L·(w − q)|², and term j is
rounded so as to make row j of that as small as it can be.
"""

import math
from typing import NamedTuple

import numpy as np

from minilow import cuda
from minilow.compression.moments import Moments
from minilow.quantizers.grouped import GroupedInteger
from minilow.quantizers.learned import LearnedInteger

WeightQuantizer = LearnedInteger | GroupedInteger

_BLOCK = 128  # terms that take the errors of all the earlier ones in one product
# The share of the mean variance that is added to each term's. The textbook's 0.01 trusts the data so far that
# on other data it can do worse than plain rounding.
_DAMPING = 0.2
_MEAN_SHARE = 0.5  # of the inputs' mean that still counts where a bias takes it off, since other data move it


class _Factor(NamedTuple):
    """L for a run of terms, in each group of channels.

    Attributes:
        order: (groups, length). The terms as they are rounded: the largest inputs first.
        variances: (groups, length). The diagonal of H.
        costs: (groups, length). The square of L's diagonal, which is what a term's squared error costs.
        feedback: (groups, length, length). L with each row divided by its diagonal element.
    """

    order: np.ndarray
    variances: np.ndarray
    costs: np.ndarray
    feedback: np.ndarray


def round_filters(
    filters: np.ndarray, moments: Moments, quantizer: WeightQuantizer, has_shift: bool
) -> np.ndarray:
    """Start the steps of `quantizer`, and return the filters as multiples of those.

    `has_shift` says whether the mean error of the outputs will be corrected.
    """
    groups, terms = moments.sums.shape
    W = filters.astype(np.float32).reshape(groups, -1, terms)
    each = np.arange(groups)[:, None]
    factors = [_factor(moments, number, has_shift) for number in range(len(moments.parts))]

    costs = np.empty_like(W)
    for factor in factors:
        # For a group's few terms, their inputs' own variances give a better step.
        costs[each, :, factor.order] = (factor.variances if quantizer.group else factor.costs)[:, :, None]
    quantizer.fit(W.reshape(-1, terms), costs.reshape(-1, terms))

    steps = steps_for(quantizer, filters.shape).reshape(W.shape)
    for factor in factors:
        terms_first = each, slice(None), factor.order
        W[terms_first] = _rounded(W[terms_first], steps[terms_first], factor.feedback, quantizer.span)
    return W.reshape(filters.shape)


def steps_for(quantizer: WeightQuantizer, shape: tuple[int, ...]) -> np.ndarray:
    """Return on the host the step of each weight, in the filters' shape."""
    steps = cuda.to_cpu(quantizer.step).reshape(shape[0], -1)
    terms = math.prod(shape[1:])
    return steps.repeat(quantizer.group or terms, axis=1)[:, :terms].reshape(shape)


def _factor(moments: Moments, number: int, has_shift: bool) -> _Factor:
    part = moments.parts[number]
    H = moments.products[number]
    if has_shift and moments.count:
        sums = moments.sums[:, part].astype(np.float32)
        H = H - sums[:, :, None] * (sums[:, None, :] * np.float32((1 - _MEAN_SHARE) / moments.mass))
    # Factoring from the last term to the first turns Cholesky's L·Lᵀ into Lᵀ·L.
    backwards = np.argsort(_diagonal(H), axis=1, kind="stable")
    H = np.stack([h.take(order, 0).take(order, 1) for h, order in zip(H, backwards)])
    _damp(H, moments.count)
    L = np.ascontiguousarray(np.linalg.cholesky(H)[:, ::-1, ::-1].swapaxes(1, 2))
    diagonal = _diagonal(L).copy()
    L /= diagonal[:, :, None]
    return _Factor(part.start + backwards[:, ::-1], _diagonal(H)[:, ::-1], diagonal * diagonal, L)


def _damp(H: np.ndarray, count: int) -> None:
    """Scale H to a mean variance of 1, and draw it towards the identity, which stands for plain rounding.

    So a term whose input was always 0 keeps its weight. With few vectors for many terms, most of H is chance,
    and it is drawn further, by the shrinkage of Chen et al. (2010).
    """
    terms = H.shape[1]
    mean = _diagonal(H).mean(axis=1, dtype=np.float64)
    H /= np.where(mean > 0, mean, 1).astype(np.float32)[:, None, None]
    squares = np.einsum("gij,gij->gi", H, H).sum(axis=1, dtype=np.float64)
    chance = (squares + terms**2) / (count + 1)
    shrinkage = chance / np.maximum(squares - terms, chance)
    H *= (1 - shrinkage).astype(np.float32)[:, None, None]
    _diagonal(H)[...] += (shrinkage + _DAMPING)[:, None]


def _diagonal(matrices: np.ndarray) -> np.ndarray:
    return np.einsum("gii->gi", matrices)  # a view that can be written


def _rounded(W: np.ndarray, steps: np.ndarray, feedback: np.ndarray, span: tuple[int, int]) -> np.ndarray:
    """Round W (groups, terms, filters) to its steps times integers within `span`."""
    low, high = span
    rounded = np.empty(W.shape, np.float32)
    errors = np.empty(W.shape, np.float32)
    for start in range(0, W.shape[1], _BLOCK):
        block = slice(start, start + _BLOCK)
        targets = W[:, block] + feedback[:, block, :start] @ errors[:, :start]
        for j in range(start, start + targets.shape[1]):
            target = targets[:, j - start] + (feedback[:, j, None, start:j] @ errors[:, start:j])[:, 0]
            rounded[:, j] = np.rint(target / steps[:, j]).clip(low, high) * steps[:, j]
            errors[:, j] = W[:, j] - rounded[:, j]
    return rounded
