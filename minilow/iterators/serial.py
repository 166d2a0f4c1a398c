"""The order of examples, the count of epochs, and loading a batch when it is asked for."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from minilow import random
from minilow.core.serializer import Serializer, is_loading
from minilow.datasets.transforms import check_transform
from minilow.datasets.views import Examples, check_dataset
from minilow.iterators.stacking import concat_examples, split_examples
from minilow.serializers import is_stored, serialize_count
from minilow.utils.arguments import integer, real


class SerialIterator:
    """Yields batches, which are lists of examples.

    Args:
        dataset: Anything with a length and an example at each index.
        batch_size: The number of examples in a batch.
        repeat: Go on for ever, filling an epoch's last batch from the next epoch. If false, stop after one
            epoch, whose last batch may be shorter.
        shuffle: Draw a new order from `minilow.random` for every epoch. True by default.
        order_sampler: Instead of `shuffle`, a function from (current order, position) to the next order.
        batch_transform: A function of a whole batch, such as `datasets.RandomFlip()`. It takes and returns
            arrays as `concat_examples` makes them; the batch that is yielded is still a list of examples.

    Attributes:
        epoch: The number of finished epochs.
        is_new_epoch: Whether the last batch finished one.
    """

    def __init__(
        self,
        dataset: Examples,
        batch_size: int,
        repeat: bool = True,
        shuffle: bool | None = None,
        order_sampler: Callable[[np.ndarray, int], ArrayLike] | None = None,
        *,
        batch_transform: Callable[[Any], Any] | None = None,
    ) -> None:
        check_dataset(dataset)
        if batch_transform is not None:
            check_transform("batch_transform", batch_transform)
        if shuffle is not None and order_sampler is not None:
            raise ValueError("shuffle must be None when order_sampler is given")
        self.dataset = dataset
        self.batch_size = integer("batch_size", batch_size, 1)
        self.repeat = repeat
        self.batch_transform = batch_transform
        self.order_sampler = order_sampler or (shuffled if shuffle is None or shuffle else None)
        self.reset()

    def reset(self) -> None:
        """Go back to the start of epoch 0."""
        self.epoch = self.current_position = 0
        self.is_new_epoch = False
        self._previous_epoch_detail = -1.0
        self._order = self._sampled(np.arange(len(self.dataset)))
        if self.repeat and not len(self._order):
            raise ValueError("dataset must have at least one example to be repeated, got none")

    def _sampled(self, order: np.ndarray) -> np.ndarray:
        if self.order_sampler is None:
            return order
        order = np.array(self.order_sampler(order, self.current_position))
        if order.ndim != 1 or order.dtype.kind not in "iu":
            raise ValueError(f"order_sampler must return a list of indices, got {order.dtype} {order.shape}")
        return order

    @property
    def _epoch_size(self) -> int:
        # A short shard of `scatter_dataset` takes one example twice, so that all ranks' epochs end together.
        return len(self._order) + (getattr(self.dataset, "epoch_shortfall", 0) if self.repeat else 0)

    @property
    def _is_exhausted(self) -> bool:
        return not self.repeat and (self.epoch > 0 or self._epoch_size == 0)

    @property
    def epoch_detail(self) -> float:
        """The number of epochs so far, with the fraction of the current one."""
        return self.epoch + self.current_position / max(self._epoch_size, 1)

    @property
    def previous_epoch_detail(self) -> float | None:
        """`epoch_detail` before the last batch, or None before the first."""
        return None if self._previous_epoch_detail < 0 else self._previous_epoch_detail

    def __iter__(self) -> SerialIterator:
        return self

    def __next__(self) -> list[Any]:
        return self._load(self._advance())

    next = __next__

    def _advance(self) -> list[int]:
        """Move on by one batch, and return its indices."""
        size = self._epoch_size
        if self._is_exhausted:
            raise StopIteration
        self._previous_epoch_detail = self.epoch_detail
        self.is_new_epoch = False
        indices: list[int] = []
        while len(indices) < self.batch_size and (self.repeat or not self.is_new_epoch):
            stop = min(self.current_position + self.batch_size - len(indices), size)
            indices += self._indices(self.current_position, self.batch_size - len(indices))
            if stop == size:
                self._end_epoch()
            self.current_position = stop % size
        return indices

    def _indices(self, start: int, count: int) -> list[int]:
        """Return `count` indices from position `start`, or as many as this epoch has left."""
        return self._order.take(np.arange(start, min(start + count, self._epoch_size)), mode="wrap").tolist()

    def _load(self, indices: list[int]) -> list[object]:
        batch = [self.dataset[i] for i in indices]
        if self.batch_transform is None:
            return batch
        return split_examples(self.batch_transform(concat_examples(batch)))

    def _end_epoch(self) -> None:
        if self.repeat:
            order = self._sampled(self._order)
            if len(order) != len(self._order):
                raise ValueError(
                    f"order_sampler must keep returning {len(self._order)} indices, got {len(order)}"
                )
            self._order = order
        self.epoch += 1
        self.is_new_epoch = True

    def serialize(self, serializer: Serializer) -> None:
        """Save or load the position and the order."""
        self.current_position = serializer("current_position", self.current_position)
        self.epoch = serialize_count(serializer, "epoch", self.epoch)
        self.is_new_epoch = bool(serializer("is_new_epoch", self.is_new_epoch))
        self._previous_epoch_detail = serializer("previous_epoch_detail", self._previous_epoch_detail)
        from_chainer = getattr(serializer, "from_chainer", False)  # it saves no order without shuffling
        if from_chainer and is_stored(serializer, "_order"):  # as its MultithreadIterator calls it
            order = serializer("_order", self._order if self.order_sampler else None)
            self._order = self._order if order is None else order
        elif not from_chainer or self.order_sampler is not None or is_stored(serializer, "order"):
            self._order = serializer("order", self._order)
        if is_loading(serializer):
            self._check_loaded()

    def _check_loaded(self) -> None:
        integer("current_position", self.current_position, 0, max(self._epoch_size - 1, 0))
        real("previous_epoch_detail", self._previous_epoch_detail, -1, 2**41)
        order = self._order
        size = len(self.dataset)
        if self.order_sampler not in (None, shuffled):
            if ((order < -size) | (order >= size)).any():
                raise ValueError(f"order must index {size} examples, got {order.min()} to {order.max()}")
        elif not np.array_equal(np.sort(order), np.arange(len(order))):
            raise ValueError(f"order must name each of {len(order)} examples once, got {order}")


def shuffled(order: np.ndarray, position: int) -> np.ndarray:
    """The default order sampler."""
    # One draw whatever the length, so that processes with unequal shards stay in step.
    return np.random.default_rng(random.next_key()).permutation(len(order))
