"""Triggers by the count of epochs or iterations: when to run an extension, and when to stop."""

import math
from collections.abc import Callable
from typing import Any, Protocol

from minilow.core.serializer import Serializer
from minilow.training.run import TrainingRun
from minilow.training.updaters import StandardUpdater
from minilow.utils.arguments import choice, integer, real

Period = tuple[float, str]  # such as (2, 'epoch')
Trigger = Callable[[Any], bool]
_SLACK = 1e-9  # 0.3 epochs are three periods of 0.1, whatever the rounding


class Training(Protocol):
    """What extensions and triggers use of the trainer, which imports them."""

    updater: StandardUpdater
    observation: dict[str, Any]
    out: str
    stop_trigger: Any
    _run: TrainingRun

    @property
    def elapsed_time(self) -> float: ...

    def get_extension(self, name: str) -> Any: ...

    def serialize(self, serializer: Serializer) -> None: ...


class Duration:
    """A number of epochs or iterations. As a stop trigger, it fires once training has come that far."""

    def __init__(self, name: str, pair: Period) -> None:
        if not isinstance(pair, (tuple, list)) or len(pair) != 2:
            raise TypeError(f"{name} must be (n, 'epoch'), (n, 'iteration') or a function, got {pair!r}")
        self.unit = choice(f"the unit of {name}", pair[1], ("epoch", "iteration"))
        self.period = (real if self.unit == "epoch" else integer)(name, pair[0], 0)

    def position(self, updater: StandardUpdater) -> float:
        """Return how far training has come, in this unit."""
        return updater.epoch_detail if self.unit == "epoch" else updater.iteration

    def __call__(self, trainer: Training) -> bool:
        return self.position(trainer.updater) >= self.period - _SLACK


class Interval(Duration):
    """Fires when a multiple of the period has been reached since the last call."""

    def __init__(self, name: str, pair: Period) -> None:
        super().__init__(name, pair)
        if self.period == 0:
            raise ValueError(f"{name} must have a positive period, got {pair!r}")
        self._previous = -1.0

    def __call__(self, trainer: Training) -> bool:
        updater = trainer.updater
        previous = self._previous
        self._previous = float(self.position(updater))
        if previous < 0:
            previous = (updater.previous_epoch_detail or 0) if self.unit == "epoch" else updater.iteration - 1
        return self._count(self._previous) > self._count(previous)

    def _count(self, position: float) -> int:
        return math.floor(position / self.period + _SLACK)

    def serialize(self, serializer: Serializer) -> None:
        key = f"previous_{self.unit}"
        self._previous = real(key, serializer(key, self._previous, default=-1.0), -1, 2**41)


def get_trigger(name: str, trigger: Period | Trigger) -> Trigger:
    """Return a function of the trainer as it is, and a pair as an `Interval`."""
    return trigger if callable(trigger) else Interval(name, trigger)


def training_length(stop_trigger: Trigger) -> Duration | None:
    """Return how long a run with this stop trigger lasts at most, if that is known."""
    if isinstance(stop_trigger, Duration):
        return stop_trigger
    pair = stop_trigger.get_training_length() if hasattr(stop_trigger, "get_training_length") else None
    return None if pair is None else Duration("get_training_length()", pair)


def serialize_if_stateful(serializer: Serializer, obj: object) -> None:
    """Save or load `obj` if it has a `serialize` method."""
    if hasattr(obj, "serialize"):
        obj.serialize(serializer)
