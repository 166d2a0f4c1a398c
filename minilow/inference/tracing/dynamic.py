"""The axes that may take any length, and the other sizes at which a model is traced and checked."""

from collections.abc import Callable, Hashable, Iterator
from typing import Any

import numpy as np

from minilow.utils.arguments import integer


def _far(n: int, strides: int) -> int:
    """Return a length that still differs from n, and from that for other `strides`, deep in a network."""
    return n + strides * max(32, n // 4) + strides + 2


# From a length and the number of its axis to another. Odd sums come first, since they show how a model
# rounds; some models take only multiples of their strides, and some nothing longer than the example.
_CHANGES: list[Callable[[int, int], int]] = [
    lambda n, i: _far(n, 1 + 2 * (i % 2)) + 4 * (i // 2),
    lambda n, i: _far(n, 3 - 2 * (i % 2)) + 4 * (i // 2),
    lambda n, i: n + 3 + 4 * i,
    lambda n, i: n - 2 - i if n > 2 + i else n + 1,
    lambda n, i: n + 8 * (i + 1),
    lambda n, i: n + 1 + i,
    lambda n, i: n + 32 * (i + 1),
    lambda n, i: n * (i + 2),
    lambda n, i: n // (2 + 2 * i),
]
# The axes that change alike: none; those at one place in several inputs, as of tokens and their mask; all
# equal ones.
_TIES: list[Callable[[int, int, int], Hashable]] = [
    lambda position, axis, n: (position, axis),
    lambda position, axis, n: (axis, n),
    lambda position, axis, n: n,
]


def checked_axes(dynamic: Any, arrays: list[np.ndarray]) -> list[list[int]]:
    """Return each input's dynamic axes, or [] if there are none at all."""
    if not isinstance(dynamic, (tuple, list)):
        raise TypeError(f"dynamic must be a tuple of axes, or one such tuple for each input, got {dynamic!r}")
    nested = [isinstance(part, (tuple, list)) for part in dynamic]
    if any(nested) and not (all(nested) and len(dynamic) == len(arrays)):
        raise ValueError(
            f"dynamic must have a tuple of axes for each of the {len(arrays)} inputs, got {dynamic!r}"
        )
    found = []
    for x, axes in zip(arrays, dynamic if any(nested) else [dynamic] * len(arrays)):
        if any(integer("dynamic", axis) % x.ndim == 0 or not -x.ndim < axis < x.ndim for axis in axes):
            raise ValueError(
                f"dynamic must name axes that follow the batch in shape {x.shape}, got {tuple(axes)}"
            )
        found.append(sorted({int(axis) % x.ndim for axis in axes}))
    return found if any(found) else []


def other_sizes(arrays: list[np.ndarray], dynamic: list[list[int]]) -> Iterator[list[np.ndarray]]:
    """Yield the arrays, repeated or cut to other lengths on all their dynamic axes."""
    places = [(i, axis, arrays[i].shape[axis]) for i, axes in enumerate(dynamic) for axis in axes]
    tried = set()
    for tie in _TIES:
        groups = list(dict.fromkeys(tie(*place) for place in places))
        for change in _CHANGES:
            lengths = tuple(change(place[2], groups.index(tie(*place))) for place in places)
            if lengths not in tried and all(0 < n != place[2] for n, place in zip(lengths, places)):
                tried.add(lengths)
                yield _resized(arrays, [(i, axis, n) for (i, axis, _), n in zip(places, lengths)])


def at_length(arrays: list[np.ndarray], dynamic: list[list[int]], length: int) -> list[np.ndarray]:
    """Return the arrays, repeated or cut to one length on all their dynamic axes."""
    return _resized(arrays, [(i, axis, length) for i, axes in enumerate(dynamic) for axis in axes])


def _resized(arrays: list[np.ndarray], changes: list[tuple[int, int, int]]) -> list[np.ndarray]:
    """Each change is an input, an axis and its new length."""
    resized = list(arrays)
    for i, axis, length in changes:
        resized[i] = resized[i].take(np.arange(length), axis, mode="wrap")
    return resized
