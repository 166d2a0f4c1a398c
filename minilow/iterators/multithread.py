"""Loading batches ahead of their use."""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from minilow import random
from minilow.core.serializer import Serializer, is_loading
from minilow.datasets.views import Examples
from minilow.iterators.serial import SerialIterator, shuffled
from minilow.utils.arguments import integer

Place = tuple[int, int, int]  # of a batch: its epoch, its first position and the batch size


class MultithreadIterator(SerialIterator):
    """A `SerialIterator` whose threads load and transform the next `n_threads` batches, one each.

    While a batch is loaded, `minilow.random` follows a stream that depends only on a saved key and on the
    batch's place. So results do not depend on `n_threads` or on timing, and a run resumes bit for bit. An
    error in a thread is raised by the `next` that asks for that batch.

    The threads end with `finalize`, a `with` block, a trainer's run, the last batch or the iterator itself.
    `dataset` must allow reading from several threads. The other arguments are those of `SerialIterator`.
    """

    def __init__(
        self,
        dataset: Examples,
        batch_size: int,
        repeat: bool = True,
        shuffle: bool | None = None,
        n_threads: int = 1,
        order_sampler: Callable[[np.ndarray, int], ArrayLike] | None = None,
        *,
        batch_transform: Callable[[Any], Any] | None = None,
    ) -> None:
        self.n_threads = integer("n_threads", n_threads, 1)
        self._pool: ThreadPoolExecutor | None = None
        self._ahead: dict[Place, Future[list[object]]] = {}
        super().__init__(dataset, batch_size, repeat, shuffle, order_sampler, batch_transform=batch_transform)

    def reset(self) -> None:
        """Go back to the start of epoch 0, with new random numbers."""
        self.finalize()
        state = random.get_state()
        self._key = np.uint64(random.next_key())
        if self.order_sampler is shuffled:  # one draw serves both, so that the orders are a SerialIterator's
            random.set_state(state)
        super().reset()

    def __next__(self) -> list[Any]:
        place = self._place(self.current_position)
        indices = self._advance()
        batch = self._ahead.pop(place, None) or self._submit(place, indices)
        self._prefetch()
        try:
            return batch.result()
        finally:
            if self._is_exhausted:
                self.finalize()

    next = __next__

    def _place(self, position: int) -> Place:
        return self.epoch, position, self.batch_size

    def _prefetch(self) -> None:
        """Start the next batches of this epoch. The next epoch's order is not drawn before its time."""
        if self._is_exhausted:
            return
        end = self._epoch_size - (self.batch_size - 1 if self.repeat else 0)
        earlier = self._ahead
        self._ahead = {}
        for start in range(self.current_position, end, self.batch_size)[: self.n_threads]:
            place = self._place(start)
            self._ahead[place] = earlier.get(place) or self._submit(
                place, self._indices(start, self.batch_size)
            )

    def _submit(self, place: Place, indices: list[int]) -> Future[list[object]]:
        # Ranks that were seeded alike have one key, but must not augment alike.
        rank = getattr(getattr(self.dataset, "process_group", None), "rank", 0)
        seed = np.array([self._key, rank, *place], np.uint64)

        def load() -> list[object]:
            with random.own_stream(seed):
                return self._load(indices)

        self._pool = self._pool or ThreadPoolExecutor(self.n_threads, "minilow-iterator")
        return self._pool.submit(load)

    def finalize(self) -> None:
        """Drop what was loaded ahead, and wait for the threads to end. A later `next` starts new ones."""
        pool = self._pool
        self._pool = None
        self._ahead = {}
        if pool is not None:
            pool.shutdown(cancel_futures=True)

    def __enter__(self) -> MultithreadIterator:
        return self

    def __exit__(self, *details: object) -> None:
        self.finalize()

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "_pool": None, "_ahead": {}}  # a copy starts its own threads

    def serialize(self, serializer: Serializer) -> None:
        """Save or load the position, the order and the key. A `SerialIterator`'s file loads too."""
        if is_loading(serializer):
            self.finalize()
        super().serialize(serializer)
        self._key = np.uint64(serializer("key", self._key, default=np.uint64(0)))
