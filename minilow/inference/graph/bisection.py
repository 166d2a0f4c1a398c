"""Finding where a monotone test starts to hold, for many tests at once."""

from collections.abc import Callable

import numpy as np


def first_passing(test: Callable[[np.ndarray], np.ndarray], low: np.ndarray, high: np.ndarray) -> np.ndarray:
    """Return, for each element, the least integer above `low` that passes the test; or else `high`."""
    while (searching := high - low > 1).any():
        middle = (low + high) // 2
        passes = test(middle) & searching
        low = np.where(passes, low, middle)
        high = np.where(passes, middle, high)
    return high


def floats_at(places: np.ndarray) -> np.ndarray:
    """Return the float32 values that lie so many places from 0, so that a search can run over floats."""
    return np.where(places < 0, 2**31 - places, places).astype(np.uint32).view(np.float32)
