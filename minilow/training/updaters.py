"""One iteration of training."""

from collections.abc import Callable
from typing import TypeVar

from minilow import cuda
from minilow.core.serializer import Serializer
from minilow.core.variable import Variable
from minilow.iterators import SerialIterator, concat_examples
from minilow.optimizers.group import Group, serialize_random_state
from minilow.optimizers.optimizer import GradientMethod, target_of
from minilow.serializers import serialize_count

__all__ = ["StandardUpdater"]

T = TypeVar("T")


class StandardUpdater:
    """Takes a batch, converts it and has the optimiser take a step. Override `update_core` for anything else.

    Args:
        iterator: The training batches, or a dict of iterators that has one named 'main'.
        optimizer: An optimiser that has been set up, or a dict of them that has one named 'main'.
        converter: Turns (batch, device) into an array, or a tuple or dict of arguments of the loss function.
        device: Where the models are moved to and the batches are sent. None leaves both where they are.
        loss_func: Returns the loss; by default, the main optimiser's model is called.
        loss_scale: A fixed loss scale for the optimisers.
        auto_new_epoch: Call the main optimiser's `new_epoch` at the end of each epoch.
        input_device: Where the batches are sent, if not to `device`.

    Attributes:
        iteration: The number of updates so far.
        previous_epoch_detail: `epoch_detail` before the last update, or None.
    """

    def __init__(
        self,
        iterator: SerialIterator | dict[str, SerialIterator],
        optimizer: GradientMethod | dict[str, GradientMethod],
        converter: Callable[..., object] = concat_examples,
        device: int | str | None = None,
        loss_func: Callable[..., Variable] | None = None,
        loss_scale: float | None = None,
        auto_new_epoch: bool = True,
        *,
        input_device: int | str | None = None,
    ) -> None:
        self._iterators = by_name("iterator", iterator, "epoch_detail", "a SerialIterator")
        self._optimizers: dict[str, GradientMethod] = by_name(
            "optimizer", optimizer, "process_group", "an optimiser"
        )
        self.converter = converter
        self.device = None if device is None else cuda.device_number(device)
        self.input_device = self.device if input_device is None else cuda.device_number(input_device)
        self.loss_func = loss_func
        self.auto_new_epoch = auto_new_epoch
        self.iteration = 0
        self.previous_epoch_detail: float | None = None
        for each in self._optimizers.values():
            target = target_of(each)
            if device is not None:
                target.to_device(device)
            if loss_scale is not None:
                each.loss_scaling(scale=loss_scale)

    @property
    def epoch(self) -> int:
        """The number of epochs that the main iterator has finished."""
        return self._iterators["main"].epoch

    @property
    def epoch_detail(self) -> float:
        """The same, with the fraction of the current epoch."""
        return self._iterators["main"].epoch_detail

    @property
    def is_new_epoch(self) -> bool:
        """Whether the last batch finished an epoch."""
        return self._iterators["main"].is_new_epoch

    @property
    def process_group(self) -> Group:
        """The processes that train together."""
        return self._optimizers["main"].process_group

    def get_iterator(self, name: str) -> SerialIterator:
        """Return the iterator called `name`."""
        return self._iterators[name]

    def get_optimizer(self, name: str) -> GradientMethod:
        """Return the optimiser called `name`."""
        return self._optimizers[name]

    def get_all_optimizers(self) -> dict[str, GradientMethod]:
        """Return the optimisers by name."""
        return dict(self._optimizers)

    def update(self) -> None:
        """Run one iteration and count it."""
        self.previous_epoch_detail = self.epoch_detail
        self.update_core()
        self.iteration += 1

    def update_core(self) -> None:
        """Do the work of one iteration."""
        iterator = self._iterators["main"]
        optimizer = self._optimizers["main"]
        batch = next(iterator, None)
        if batch is None:
            raise RuntimeError("the training iterator ran out before the stop trigger: give it repeat=True")
        args, kwargs = as_arguments(self.converter(batch, self.input_device))
        optimizer.update(optimizer.target if self.loss_func is None else self.loss_func, *args, **kwargs)
        if self.auto_new_epoch and iterator.is_new_epoch:
            optimizer.new_epoch()

    def finalize(self) -> None:
        """Finalise the iterators that need it."""
        for iterator in self._iterators.values():
            if hasattr(iterator, "finalize"):
                iterator.finalize()

    def serialize(self, serializer: Serializer) -> None:
        """Save or load the models, optimisers, iterators and random state."""
        self.iteration = serialize_count(serializer, "iteration", self.iteration)
        for name, optimizer in self._optimizers.items():
            optimizer.target.serialize(serializer[f"model:{name}"])
            optimizer.serialize(serializer[f"optimizer:{name}"])
        self.process_group.serialize_own(serializer, self._serialize_own)

    def _serialize_own(self, serializer: Serializer) -> None:
        for name, iterator in self._iterators.items():
            iterator.serialize(serializer[f"iterator:{name}"])
        serialize_random_state(serializer)


def by_name(argument: str, value: T | dict[str, T], attribute: str, kind: str) -> dict[str, T]:
    """Return one object, or a dict of them, as a dict with the key 'main'. Each must have `attribute`."""
    named = dict(value) if isinstance(value, dict) else {"main": value}
    if "main" not in named:
        raise ValueError(f"a dict given as {argument} must have the key 'main', got {list(named)}")
    for each in named.values():
        if not hasattr(each, attribute):
            raise TypeError(f"{argument} must be {kind} or a dict of them, got {type(each).__name__}")
    return named


def as_arguments(converted: object) -> tuple[tuple[object, ...], dict[str, object]]:
    """Return what a converter made as positional and keyword arguments."""
    if isinstance(converted, dict):
        return (), converted
    return converted if isinstance(converted, tuple) else (converted,), {}
