"""Attention on stacks (A, H) of matrices of any strides, a band of queries at a time."""

import math
from collections.abc import Iterator

from minilow.cuda import Array, get_array_module, on_gpu
from minilow.utils.arrays import sum_to

_BAND_SCORES, _GPU_BAND_SCORES, _FEWEST_QUERIES = 2**19, 2**25, 32


def attend(q: Array, k: Array, v: Array, causal: bool, allowed: Array, bias: Array, out: Array) -> None:
    """out (A, H, T, E) = softmax(q·kᵀ/√D + bias)·v, for q (A, H, T, D), k (A, H, S, D) and v (A, H, S, E).

    `allowed` (uint8) and `bias` are None, or have four axes that broadcast to (A, H, T, S). A score is −∞
    where `allowed` is 0, and if `causal`, for the keys j > i + S − T. A row of those gives zeros.
    """
    for rows, seen, chances in _bands(q, k, causal, allowed, bias):
        out[:, :, rows] = chances @ v[:, :, seen]


def attend_to_cache(
    q: Array, k: Array, v: Array, positions: Array, keys: Array, values: Array, out: Array
) -> None:
    """Add k (A, T, D) and v (A, T, E) to the caches, and attend causally to all that those hold. CPU only.

    `keys` and `values` are (A, room, ...), and are full up to positions[0]. The H heads of q share them.
    """
    end = positions[0] + len(positions)
    keys[:, positions[0] : end], values[:, positions[0] : end] = k, v
    attend(q, keys[:, None, :end], values[:, None, :end], True, None, None, out)


def attend_gradient(
    q: Array,
    k: Array,
    v: Array,
    causal: bool,
    allowed: Array,
    bias: Array,
    g: Array,
    gq: Array,
    gk: Array,
    gv: Array,
    gbias: Array,
) -> None:
    """Write the gradients of q, k and v, given that of the result. That of bias is added to gbias, if any."""
    gk[...], gv[...] = 0, 0
    for rows, seen, chances in _bands(q, k, causal, allowed, bias):
        slopes = g[:, :, rows] @ v[:, :, seen].swapaxes(2, 3)
        slopes -= (slopes * chances).sum(axis=3, keepdims=True)
        slopes *= chances
        if gbias is not None:
            part = _part(gbias, rows, seen)
            part += sum_to(slopes, part.shape)
        slopes /= math.sqrt(q.shape[3])
        gq[:, :, rows] = slopes @ k[:, :, seen]
        gk[:, :, seen] += slopes.swapaxes(2, 3) @ q[:, :, rows]
        gv[:, :, seen] += chances.swapaxes(2, 3) @ g[:, :, rows]


def _part(mask: Array, rows: slice, seen: slice) -> Array:
    return mask[:, :, rows if mask.shape[2] > 1 else slice(None), seen]


def _bands(
    q: Array, k: Array, causal: bool, allowed: Array, bias: Array
) -> Iterator[tuple[slice, slice, Array]]:
    """Yield runs of queries, each with the keys that it may see and the softmax of those scores."""
    xp, (A, H, T, D), S = get_array_module(q), q.shape, k.shape[2]
    height = max((_GPU_BAND_SCORES if on_gpu(q) else _BAND_SCORES) // max(A * H * S, 1), _FEWEST_QUERIES)
    for top in range(0, T, height):
        rows = slice(top, min(top + height, T))
        seen = slice(0, max(rows.stop + S - T, 0) if causal else S)
        scores = q[:, :, rows] @ k[:, :, seen].swapaxes(2, 3)
        scores /= math.sqrt(D)
        hidden = scores.dtype.type(-math.inf)
        if bias is not None:
            scores += _part(bias, rows, seen)
        if allowed is not None:
            scores = xp.where(_part(allowed, rows, seen) != 0, scores, hidden)
        if causal:
            last = xp.arange(top, rows.stop)[:, None] + (S - T)
            scores = xp.where(xp.arange(seen.stop) <= last, scores, hidden)
        if seen.stop:
            peak = scores.max(axis=3, keepdims=True)
            scores = xp.exp(scores - xp.where(peak == hidden, 0, peak))
            scores /= xp.maximum(scores.sum(axis=3, keepdims=True), 1)  # less only if all are hidden
        yield rows, seen, scores
