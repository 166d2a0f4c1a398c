"""Where the values of a model lie in its one arena."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple


class Life(NamedTuple):
    """A buffer's bytes, and the first and the last function that use it."""

    size: int
    first: int
    last: int


def _lowest_gaps(lives: Mapping[str, Life], order: Iterable[str]) -> dict[str, int]:
    starts: dict[str, int] = {}
    for name in order:
        size, first, last = lives[name]
        beside = [other for other in starts if lives[other].first <= last and first <= lives[other].last]
        start = 0
        for other in sorted(beside, key=starts.__getitem__):
            if start + size <= starts[other]:
                break
            start = max(start, starts[other] + lives[other].size)
        starts[name] = start
    return starts


def placed(lives: Mapping[str, Life]) -> dict[str, int]:
    """Return each buffer's start. They take the lowest gaps by time or by size, whichever needs less room."""
    by_size = sorted(lives, key=lambda name: -lives[name].size)
    layouts = [_lowest_gaps(lives, order) for order in (lives, by_size)]
    return min(layouts, key=lambda starts: max((starts[x] + lives[x].size for x in starts), default=0))
