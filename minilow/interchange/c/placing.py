"""Where the values of a model lie in its one arena."""

import collections
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np

_TRIES = 12


class Life(NamedTuple):
    """A buffer's bytes, and the first and the last function that use it.

    It may overwrite the buffer `under`, if it starts `lead` bytes before that one.
    """

    size: int
    first: int
    last: int
    under: str = ""
    lead: int = 0


Chain = dict[str, int]  # buffers that lie over each other, and their starts relative to the first one's


def placed(lives: Mapping[str, Life]) -> dict[str, int]:
    """Return the buffers' starts, which are given in the order of their first uses.

    Each overwriting moves a chain further down, so it pays only in the functions that have most in memory.
    """
    loads = collections.Counter[int]()
    for life in lives.values():
        loads.update(dict.fromkeys(range(life.first, life.last + 1), life.size))
    layouts = []
    for most in np.linspace(max(loads.values(), default=0), 0, _TRIES):
        chains = _chains(lives, {function for function, load in loads.items() if load > most})
        by_size = sorted(chains, key=lambda chain: -max(lives[name].size for name in chain))
        layouts += [_in_lowest_gaps(lives, chains), _in_lowest_gaps(lives, by_size)]
    return min(layouts, key=lambda starts: max((starts[x] + lives[x].size for x in starts), default=0))


def _chains(lives: Mapping[str, Life], in_place: set[int]) -> list[Chain]:
    chains: list[Chain] = []
    chain_of: dict[str, Chain] = {}
    for name, life in lives.items():
        if life.under and life.first in in_place:
            chain = chain_of[name] = chain_of[life.under]
            chain[name] = chain[life.under] - life.lead
        else:
            chain_of[name] = {name: 0}
            chains.append(chain_of[name])
    return chains


def _in_lowest_gaps(lives: Mapping[str, Life], chains: Iterable[Chain]) -> dict[str, int]:
    starts: dict[str, int] = {}
    alive: dict[int, list[str]] = collections.defaultdict(list)  # of those, by function
    for chain in chains:
        barred = []  # open intervals, for the chain's own start
        for name, offset in chain.items():
            size, first, last, *_ = lives[name]
            for other in {x for function in range(first, last + 1) for x in alive[function]}:
                barred.append((starts[other] - size - offset, starts[other] + lives[other].size - offset))
        start = -min(chain.values())
        for begin, end in sorted(barred):
            if begin < start < end:
                start = end
        for name, offset in chain.items():
            starts[name] = start + offset
            for function in range(lives[name].first, lives[name].last + 1):
                alive[function].append(name)
    return starts
