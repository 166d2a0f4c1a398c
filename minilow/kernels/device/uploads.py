"""Small tables that follow from shapes alone. They are kept, because an upload waits for the GPU."""

import threading
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from minilow import cuda
from minilow.cuda import Array

CACHE_BYTES = 8 << 20

_tables: dict[Any, tuple[Array, ...]] = {}
_lock = threading.Lock()


def tables(name: Any, like: Array, make: Callable[[], Sequence[np.ndarray]]) -> tuple[Array, ...]:
    """Return what `make` gives for this name, on the device of `like`."""
    key = name, cuda.device_of(like), cuda.get_array_module(like)
    if found := _tables.get(key):
        return found
    found = tuple(cuda.to_device(key[1], x) for x in make())
    with _lock:
        _tables[key] = found
        while sum(x.nbytes + 8192 for kept in _tables.values() for x in kept) > CACHE_BYTES:
            del _tables[next(iter(_tables))]  # the oldest; the 8192 also bounds their number
    return found


def indices(values: np.ndarray, like: Array) -> Array:
    """Return an int64 vector on the device of `like`."""
    return values if type(like) is np.ndarray else tables(values.tobytes(), like, lambda: [values])[0]
