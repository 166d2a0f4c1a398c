"""The one source of randomness: initial weights, shuffling, augmentation, dropout and stochastic rounding."""

import contextlib
import itertools
import os
import threading
from collections.abc import Iterator

import numpy as np

from minilow.utils.arguments import integer

__all__ = ["generator", "seed"]

_WORD = 2**64
_unseeded_keys = itertools.count()


class _Current(threading.local):
    generator = np.random.Generator(np.random.PCG64())  # all threads share it, outside `own_stream`
    seeded = False  # whether the user chose the state of that shared one


_current = _Current()


def _after_fork() -> None:
    if not _Current.seeded:
        _Current.generator.bit_generator.state = np.random.PCG64().state


if hasattr(os, "register_at_fork"):  # Windows does not fork
    os.register_at_fork(after_in_child=_after_fork)


def seed(n: int) -> None:
    """Seed initialisation, shuffling, augmentation, dropout and stochastic rounding, on every device.

    `n` is a non-negative integer. NumPy's global generator is neither used nor changed. A forked process
    goes on from its parent's state if that was seeded or loaded, and otherwise draws numbers of its own.
    """
    generator().bit_generator.state = np.random.PCG64(integer("n", n, 0)).state
    note_seeded()


def repeatable_key() -> int:
    """Draw a key as `next_key` does. Without a seed, count the calls, as every run and rank does alike."""
    return next_key() if _Current.seeded else next(_unseeded_keys)


def note_seeded() -> None:
    """Note that the state was chosen, by a seed or a file, so that a forked process keeps it."""
    if generator() is _Current.generator:
        _Current.seeded = True


def generator() -> np.random.Generator:
    """Return the NumPy generator that `seed` seeds and snapshots save.

    Call this for each use and do not keep the result: a `MultithreadIterator` gives each batch its own.
    """
    return _current.generator


@contextlib.contextmanager
def own_stream(words: np.ndarray) -> Iterator[None]:
    """Within the block, this thread draws from a new generator that is seeded with the uint64 `words`."""
    # As halves, since NumPy drops a word's upper half if it is zero, and so would confuse two seeds.
    halves = words.astype("<u8").view("<u4").astype(np.uint32)
    previous, _current.generator = _current.generator, np.random.Generator(np.random.PCG64(halves))
    try:
        yield
    finally:
        _current.generator = previous


def next_key() -> int:
    """Draw the 64-bit key of one pass of the counter-based generator in the kernels."""
    return int(generator().bit_generator.random_raw())


def get_state() -> np.ndarray:
    """Return the generator's state as six uint64 words."""
    state = generator().bit_generator.state
    words = [*divmod(state["state"]["state"], _WORD), *divmod(state["state"]["inc"], _WORD)]
    return np.array([*words, state["has_uint32"], state["uinteger"]], np.uint64)


def set_state(words: np.ndarray) -> None:
    """Restore what `get_state` returned."""
    state_high, state_low, inc_high, inc_low, has_uint32, uinteger = map(int, words)
    if inc_low % 2 == 0:  # PCG64 never has one, and might then repeat a single number for ever
        raise ValueError(f"the random state must have an odd increment, got {inc_low}")
    generator().bit_generator.state = {
        "bit_generator": "PCG64",
        "state": {"state": state_high * _WORD + state_low, "inc": inc_high * _WORD + inc_low},
        "has_uint32": has_uint32,
        "uinteger": uinteger,
    }
