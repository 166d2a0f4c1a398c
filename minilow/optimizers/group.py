"""The processes that train one model together."""

import contextlib
import functools
from collections.abc import Callable
from typing import TypeVar

import numpy as np

from minilow import random, serializers
from minilow.core.link import Link
from minilow.core.serializer import Serializer, is_loading

T = TypeVar("T")


class Group:
    """A single process. `distributed` has the group of several; optimisers and the trainer serve both."""

    rank = 0
    size = 1

    def gather(self, purpose: str, value: T) -> list[T]:
        """Return `value` of every process, by rank. All must call this, for the same `purpose`."""
        return [value]

    def start(self, link: Link) -> None:
        """Give all processes the same model."""

    def step(self, link: Link) -> contextlib.AbstractContextManager[None]:
        """Combine the gradients; within the block, all processes draw the same random numbers."""
        return contextlib.nullcontext()

    def serialize(self, serializer: Serializer) -> None:
        """Save or load the random state, without help from other processes."""
        serialize_random_state(serializer)

    def serialize_own(self, serializer: Serializer, serialize: Callable[[Serializer], None]) -> None:
        """Save or load state of which each process has its own. To save, all must call this."""
        gather = functools.partial(self.gather, "saving a trainer")
        serializers.serialize_per_process(serializer, serialize, self.rank, self.size, gather)


def serialize_random_state(serializer: Serializer) -> None:
    """Save or load the state of `minilow.random`. A file without one, such as Chainer's, leaves it alone."""
    words = serializer("random_state", random.get_state(), default=np.zeros(6, np.uint64))
    if words.any():
        random.set_state(words)
        if is_loading(serializer):
            random.note_seeded()
