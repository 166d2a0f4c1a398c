"""Small tables that follow from shapes alone. They are kept, because an upload waits for the GPU."""

import threading
from collections.abc import Callable, Hashable, Sequence

import numpy as np

from minilow import cuda
from minilow.cuda import Array
from minilow.kernels.device import caches

CACHE_BYTES = 8 << 20


class Tables:
    """The tables of all devices, of which the oldest go once they hold more than CACHE_BYTES."""

    def __init__(self) -> None:
        self.kept: dict[Hashable, tuple[Array, ...]] = {}
        self.lock = threading.Lock()
        caches.register(self, Tables.clear)

    def __call__(
        self, name: Hashable, like: Array, make: Callable[[], Sequence[np.ndarray]]
    ) -> tuple[Array, ...]:
        """Return what `make` gives for this name, on the device of `like`."""
        device = cuda.device_of(like)
        key = name, device, cuda.get_array_module(like)
        if found := self.kept.get(key):
            return found
        found = tuple(cuda.to_device(device, x) for x in make())
        with self.lock:
            self.kept[key] = found
            while sum(x.nbytes + 8192 for kept in self.kept.values() for x in kept) > CACHE_BYTES:
                del self.kept[next(iter(self.kept))]  # the 8192 also bounds their number
        return found

    def clear(self) -> None:
        with self.lock:
            self.kept.clear()


tables = Tables()


def indices(values: np.ndarray, like: Array) -> Array:
    """Return an int64 vector on the device of `like`."""
    return values if type(like) is np.ndarray else tables(values.tobytes(), like, lambda: [values])[0]
