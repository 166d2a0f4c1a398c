"""The one source of randomness: initial weights, shuffling, dropout and stochastic rounding."""

import numpy as np

from minilow.utils.arguments import integer

__all__ = ["seed"]

_generator = np.random.Generator(np.random.PCG64())
_WORD = 2**64


def seed(n: int) -> None:
    """Seed initialisation, shuffling, dropout and stochastic rounding, on every device.

    `n` is a non-negative integer. NumPy's global generator is neither used nor changed.
    """
    _generator.bit_generator.state = np.random.PCG64(integer("n", n, 0)).state


def generator() -> np.random.Generator:
    """Return the host generator."""
    return _generator


def next_key() -> int:
    """Draw the 64-bit key of one pass of the counter-based generator in the kernels."""
    return int(_generator.bit_generator.random_raw())


def get_state() -> np.ndarray:
    """Return the generator's state as six uint64 words."""
    state = _generator.bit_generator.state
    words = [*divmod(state["state"]["state"], _WORD), *divmod(state["state"]["inc"], _WORD)]
    return np.array([*words, state["has_uint32"], state["uinteger"]], np.uint64)


def set_state(words: np.ndarray) -> None:
    """Restore what `get_state` returned."""
    state_high, state_low, inc_high, inc_low, has_uint32, uinteger = map(int, words)
    if inc_low % 2 == 0:  # PCG64 never has one, and might then repeat a single number for ever
        raise ValueError(f"the random state must have an odd increment, got {inc_low}")
    _generator.bit_generator.state = {
        "bit_generator": "PCG64",
        "state": {"state": state_high * _WORD + state_low, "inc": inc_high * _WORD + inc_low},
        "has_uint32": has_uint32,
        "uinteger": uinteger,
    }
