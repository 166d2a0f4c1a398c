"""Cutting a data set into batches."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from minilow import cuda, random
from minilow.link import Serializer, is_loading
from minilow.serializers import is_stored, serialize_count
from minilow.utils.arguments import integer, real

__all__ = ["SerialIterator", "concat_examples"]


class SerialIterator:
    """Yields batches, which are lists of examples.

    Args:
        dataset: Anything with a length and an example at each index.
        batch_size: The number of examples in a batch.
        repeat: Go on for ever, filling an epoch's last batch from the next epoch. If false, stop after one
            epoch, whose last batch may be shorter.
        shuffle: Draw a new order from `minilow.random` for every epoch. True by default.
        order_sampler: Instead of `shuffle`, a function from (current order, position) to the next order.

    Attributes:
        epoch: The number of finished epochs.
        is_new_epoch: Whether the last batch finished one.
    """

    def __init__(
        self,
        dataset: Any,
        batch_size: int,
        repeat: bool = True,
        shuffle: bool | None = None,
        order_sampler: Callable[[np.ndarray, int], Any] | None = None,
    ) -> None:
        if not hasattr(dataset, "__len__") or not hasattr(dataset, "__getitem__"):
            raise TypeError(f"dataset must have a length and indexing, got {type(dataset).__name__}")
        if shuffle is not None and order_sampler is not None:
            raise ValueError("shuffle must be None when order_sampler is given")
        self.dataset = dataset
        self.batch_size = integer("batch_size", batch_size, 1)
        self.repeat = repeat
        self.order_sampler = order_sampler or (_shuffled if shuffle is None or shuffle else None)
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
        size = self._epoch_size
        if not self.repeat and (self.epoch > 0 or size == 0):
            raise StopIteration
        self._previous_epoch_detail, self.is_new_epoch = self.epoch_detail, False
        indices: list[int] = []
        while len(indices) < self.batch_size and (self.repeat or not self.is_new_epoch):
            stop = min(self.current_position + self.batch_size - len(indices), size)
            indices += self._order.take(np.arange(self.current_position, stop), mode="wrap").tolist()
            if stop == size:
                self._end_epoch()
            self.current_position = stop % size
        return [self.dataset[i] for i in indices]

    next = __next__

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
        if not from_chainer or self.order_sampler is not None or is_stored(serializer, "order"):
            self._order = serializer("order", self._order)
        if is_loading(serializer):
            self._check_loaded()

    def _check_loaded(self) -> None:
        integer("current_position", self.current_position, 0, max(self._epoch_size - 1, 0))
        real("previous_epoch_detail", self._previous_epoch_detail, -1, 2**41)
        order, size = self._order, len(self.dataset)
        if self.order_sampler not in (None, _shuffled):
            if ((order < -size) | (order >= size)).any():
                raise ValueError(f"order must index {size} examples, got {order.min()} to {order.max()}")
        elif not np.array_equal(np.sort(order), np.arange(len(order))):
            raise ValueError(f"order must name each of {len(order)} examples once, got {order}")


def _shuffled(order: np.ndarray, position: int) -> np.ndarray:
    # One draw whatever the length, so that processes with unequal shards stay in step.
    return np.random.default_rng(random.next_key()).permutation(len(order))


def concat_examples(batch: Sequence[Any], device: Any = None, padding: Any = None) -> Any:
    """Stack a list of examples along a new first axis: the default converter of updaters and evaluators.

    Examples that are tuples or dicts give a tuple or dict of arrays.

    Args:
        batch: The examples.
        device: Where the arrays go: -1 for the CPU, or a GPU's number. None leaves them where they are.
        padding: Fill examples of unequal shapes up to the largest with this number, or with one per field.
    """
    if not len(batch):
        raise ValueError("batch must have at least one example, got none")
    first = batch[0]
    if not isinstance(first, (tuple, dict)):
        return _stack(batch, device, padding)
    if len(set(map(len, batch))) > 1:
        raise ValueError(f"every example must have {len(first)} fields, as the first has")
    keys = first if isinstance(first, dict) else range(len(first))
    per_field = isinstance(padding, (tuple, list, dict))
    fields = {
        key: _stack([example[key] for example in batch], device, padding[key] if per_field else padding)
        for key in keys
    }
    return fields if isinstance(first, dict) else tuple(fields.values())


@cuda.on_device_of_arguments
def _stack(items: Sequence[Any], device: Any, padding: Any) -> cuda.Array:
    xp = cuda.get_array_module(items[0])
    if padding is not None:
        items = [xp.asarray(item) for item in items]
        shape = [max(sizes) for sizes in zip(*(item.shape for item in items))]
        array = xp.full((len(items), *shape), padding, items[0].dtype)
        for i, item in enumerate(items):
            array[(i, *map(slice, item.shape))] = item
    else:
        try:
            array = np.array(items) if xp is np else xp.stack(items)
        except ValueError as error:
            raise ValueError(f"the examples of a batch must have one shape, or be padded: {error}") from None
    return array if device is None else cuda.to_device(device, array)
