"""A layer's weights as runtimes multiply them quickly: int8 with no zero point, and an int32 bias."""

from __future__ import annotations

import numpy as np

from minilow.inference.graph.affine import FoldedWeights
from minilow.kernels.number_format import NumberFormat
from minilow.utils.arguments import require

_MOST_SUM = 2**30  # for the products, and again for the bias, so that together they fit int32
_MOST_PAIR = 2**15 - 1


def in_int8(weights: FoldedWeights, x: NumberFormat, top_share: float) -> FoldedWeights:
    """Return the layer with int8 weights and positive scales. Its bias is int32, in units of the sums.

    An output whose integers do not fit is rounded again, under the least scale that does.

    x86 CPUs without VNNI add the products of two neighbouring channels in 16 bits, which saturate if the
    weights are large and both codes of x are near the top. An output is also rounded again if saturating
    would do more harm than that. `top_share` is the share of x's energy that may lie in such pairs.
    """
    W, scale, bias = weights
    channels_last = np.moveaxis(W, 1, -1)
    rows = channels_last.reshape(len(W), -1) * np.sign(scale)[:, None]
    require(abs(rows).sum(axis=1).max() * x.peak < _MOST_SUM, "its sums could overflow int32")
    factor = np.maximum(rows.max(axis=1) / 127, rows.min(axis=1) / -128)
    if top_share:
        factor = np.maximum(factor, _against_saturation(rows, x, top_share))
    least_scale = np.maximum(abs(bias) / _MOST_SUM, 1e-30) / x.step
    new_scale = np.maximum(abs(scale) * np.maximum(factor, 1 / _gain(W, x)), least_scale)
    rows = _rounded_with_sums(rows * (abs(scale) / new_scale)[:, None]).clip(-128, 127)
    W = np.moveaxis(rows.astype(np.int8).reshape(channels_last.shape), -1, 1)
    return FoldedWeights(
        W, new_scale.astype(np.float32), np.rint(bias / (new_scale * x.step)).astype(np.int32)
    )


def _gain(W: np.ndarray, x: NumberFormat) -> int:
    """Return a power of two by which to multiply the weights, where the sums are too coarse for a bias."""
    return 1 if x.peak >= 64 else 2 ** max(6 - int(abs(W).max()).bit_length(), 0)


def _against_saturation(rows: np.ndarray, x: NumberFormat, top_share: float) -> np.ndarray:
    """Return by how much each row must shrink."""
    limit = _MOST_PAIR // max(x.high, 1)
    pairs = abs(np.add.reduceat(rows, np.arange(0, rows.shape[1], 2), axis=1))
    factor = pairs.max(axis=1) / (limit - 1)  # rounding adds less than 2 to a pair
    saturation_error = top_share * np.square(np.maximum(pairs - limit, 0) * x.high).sum(axis=1)
    rounding_error = rows.shape[1] * np.square(factor * x.peak) / 12
    return np.where(saturation_error > rounding_error, factor, 0)


def _rounded_with_sums(rows: np.ndarray) -> np.ndarray:
    """Round up the largest remainders that keep each row's sum, so that the inputs' mean adds no error."""
    whole = np.floor(rows)
    for row, remainders in zip(whole, rows - whole):
        if count := round(remainders.sum()):
            row[np.argpartition(remainders, -count)[-count:]] += 1
    return whole
