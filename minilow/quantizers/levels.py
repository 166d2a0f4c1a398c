"""What the formats that are a step times an integer share."""

from minilow import random
from minilow.core.configuration import config
from minilow.cuda import Array
from minilow.kernels.reference.formats import ROUNDINGS, STOCHASTIC
from minilow.kernels.reference.rounding import OUTWARDS, Levels

MAX_BITS = 24  # float32 holds no more levels
MAX_CODE_BITS = 8
SIGNS = Levels(-1, 1, OUTWARDS)


def span_of(bits: int, signed: bool, narrow: bool = False) -> tuple[int, int]:
    """Return the least and the greatest integer of that width. `narrow` makes a signed range symmetric."""
    return (narrow - 2 ** (bits - 1), 2 ** (bits - 1) - 1) if signed else (0, 2**bits - 1)


def width_of(span: tuple[int, int]) -> int:
    """Return the least width, with any sign, that holds the integers of a span."""
    low, high = span
    return max(high, -low - 1, 1).bit_length() + (low < 0)


def has_codes(bits: int, x: Array) -> bool:
    """Return whether x, quantised to `bits`, can be an IntMatrix."""
    return bits <= MAX_CODE_BITS and x.ndim >= 2


def current(span: tuple[int, int], rounding: str, wraps: bool = False) -> tuple[Levels, int]:
    """Return the levels, which round at random only in training, and the key of their draws."""
    if rounding == "stochastic" and config.train:
        return Levels(*span, STOCHASTIC, wraps), random.next_key()
    return Levels(*span, fixed_rule(rounding), wraps), 0


def fixed_rule(rounding: str) -> int:
    """Return the number of a rounding mode as evaluation applies it."""
    return ROUNDINGS.index(rounding) if rounding in ROUNDINGS[:STOCHASTIC] else 0
