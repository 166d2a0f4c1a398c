"""Comparing the outputs of a quantised model with the original's."""

from collections.abc import Iterable

import numpy as np

from minilow.compression.error_report import decibels
from minilow.core.function import Arrays
from minilow.inference.frozen import FrozenModel
from minilow.inference.graph.nodes import leaves
from minilow.utils.arguments import require


def compare(
    original: FrozenModel, model: FrozenModel, batches: Iterable[Arrays]
) -> tuple[float | None, float]:
    """Return the share of samples that get the original's label, and the SNR of the first output in dB.

    There are labels if a sample's output is a vector of scores. Their mean then counts for nothing, since it
    changes no label. Otherwise the share is None.
    """
    agreeing: list[bool] = []
    signal = 0.0
    noise = 0.0
    for inputs in batches:
        with np.errstate(all="ignore"):
            exact, y = (np.array(next(leaves(each(*inputs))), np.float64) for each in (original, model))
        require(np.isfinite(exact).all() and np.isfinite(y).all(), "the outputs are not finite on these data")
        if sum(n > 1 for n in exact.shape[1:]) == 1:
            exact, y = (scores.reshape(len(scores), -1) for scores in (exact, y))
            agreeing += (exact.argmax(axis=1) == y.argmax(axis=1)).tolist()
            exact -= exact.mean(axis=1, keepdims=True)
            y -= y.mean(axis=1, keepdims=True)
        signal += np.square(exact).sum()
        noise += np.square(y - exact).sum()
    return float(np.mean(agreeing)) if agreeing else None, decibels(signal, noise)
