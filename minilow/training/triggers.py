"""Triggers that follow a reported value: for keeping the best model, and for stopping early."""

import math
import warnings

from minilow.core.serializer import Serializer
from minilow.serializers import serialize_count, serialize_json
from minilow.training.intervals import Duration, Period, Training, Trigger, serialize_if_stateful
from minilow.training.means import Periods
from minilow.utils.arguments import choice, integer

__all__ = ["EarlyStoppingTrigger", "MaxValueTrigger", "MinValueTrigger"]


class ValueTrigger:
    """Compares each period's mean of a reported value, over all ranks, with the best one so far."""

    def __init__(self, key: str, period: Period | Trigger, maximize: bool) -> None:
        self.best: float | None = None
        self.count = 0
        self._key = key
        self._was_asked = False
        self._maximize = maximize
        self._periods = Periods([key], period)
        self._watched: int | None = None
        self._improved = False

    def watch(self, trainer: Training) -> None:
        """Take in the current iteration, once. A trainer calls this before its snapshots."""
        self._was_asked = True
        updater = trainer.updater
        if updater.previous_epoch_detail is None or updater.iteration == self._watched:
            return
        self._watched = updater.iteration
        self._improved = False
        means = self._periods.observe(trainer)
        if means is None:
            return
        if self._key not in means:
            self._not_reported(
                f"{self._key!r} was not reported in the period up to iteration {updater.iteration}, "
                f"which has {list(trainer.observation)}"
            )
            return
        self._improved = self._is_best(means[self._key])
        if self._improved:
            self.best = float(means[self._key])
            self.count = 0
        else:
            self.count += 1

    def _is_best(self, value: float) -> bool:
        if self.best is None:
            return not math.isnan(value)
        return value > self.best if self._maximize else value < self.best

    def _not_reported(self, message: str) -> None:
        raise KeyError(message)

    def __call__(self, trainer: Training) -> bool:
        self.watch(trainer)
        return self._improved

    def serialize(self, serializer: Serializer) -> None:
        """Save or load the best value, and the sums of the current period."""
        self.best = serialize_json(serializer, "best", self.best, _may_be_best)
        self.count = serialize_count(serializer, "count", self.count)
        self._periods.serialize(serializer)


def _may_be_best(value: object) -> bool:
    return value is None or (isinstance(value, float) and not math.isnan(value))


def _checked_key(name: str, key: object) -> str:
    if not isinstance(key, str):
        raise TypeError(f"{name} must be the name of a reported value, such as 'main/loss', got {key!r}")
    return key


def _mode_for(monitor: str) -> str:
    name = monitor.rpartition("/")[2].lower()
    rises = "accuracy" in name
    falls = any(word in name for word in ("loss", "error", "perplexity"))
    if rises == falls:
        raise ValueError(f"mode must be 'max' or 'min': the name {monitor!r} does not tell which is better")
    return "max" if rises else "min"


class MaxValueTrigger(ValueTrigger):
    """Fires at the end of a period in which the mean of a reported value is above all the earlier ones.

    A tie does not fire it, and NaN never does. A period without the value raises KeyError.

    Args:
        key: The value, such as 'validation/main/accuracy'.
        trigger: The end of a period.

    Attributes:
        best: The greatest mean so far, or None.
    """

    def __init__(self, key: str, trigger: Period | Trigger = (1, "epoch")) -> None:
        super().__init__(_checked_key("key", key), trigger, maximize=True)


class MinValueTrigger(ValueTrigger):
    """`MaxValueTrigger` for the least mean, such as that of 'validation/main/loss'."""

    def __init__(self, key: str, trigger: Period | Trigger = (1, "epoch")) -> None:
        super().__init__(_checked_key("key", key), trigger, maximize=False)


class EarlyStoppingTrigger(ValueTrigger):
    """A stop trigger that fires when a reported value's mean has not improved for `patience` periods.

    A tie or NaN is no improvement. A period without the value gives a warning, and does not count.

    Args:
        check_trigger: The end of a period.
        monitor: The value.
        patience: 3 by default. `patients` is another name for it.
        mode: 'max', 'min', or 'auto', which maximises an accuracy and minimises a loss, error or perplexity.
            It raises if the name in `monitor` does not tell which that is.
        verbose: Print a line on stopping early.
        max_trigger: When to stop in any case. `CosineShift` and `ProgressBar` take it for the run's length.

    Attributes:
        best: The best mean so far, or None.
        count: The number of periods since then.
    """

    def __init__(
        self,
        check_trigger: Period | Trigger = (1, "epoch"),
        monitor: str = "main/loss",
        patience: int | None = None,
        mode: str = "auto",
        verbose: bool = False,
        max_trigger: Period | Trigger = (100, "epoch"),
        *,
        patients: int | None = None,
    ) -> None:
        if patience is not None and patients is not None:
            raise TypeError("patients is another name for patience: give only patience")
        patience = patients if patience is None else patience
        self.patience = 3 if patience is None else integer("patience", patience, 0)
        self.monitor = _checked_key("monitor", monitor)
        self.verbose = verbose
        if choice("mode", mode, ("auto", "max", "min")) == "auto":
            mode = _mode_for(monitor)
        self._limit = max_trigger if callable(max_trigger) else Duration("max_trigger", max_trigger)
        super().__init__(monitor, check_trigger, maximize=mode == "max")

    def _not_reported(self, message: str) -> None:
        warnings.warn(message, stacklevel=2)

    def __call__(self, trainer: Training) -> bool:
        self.watch(trainer)
        if self._limit(trainer):
            return True
        has_checked = self.best is not None or self.count > 0
        stops = has_checked and self.count >= self.patience
        if stops and self.verbose and trainer.updater.process_group.rank == 0:
            print(f"Epoch {trainer.updater.epoch}: early stopping")
        return stops

    def get_training_length(self) -> tuple[float, str] | None:
        """Return `max_trigger` as (n, unit), or None if it is a function."""
        return (self._limit.period, self._limit.unit) if isinstance(self._limit, Duration) else None

    def serialize(self, serializer: Serializer) -> None:
        """Save or load the best value, the count, and the sums of the current period."""
        super().serialize(serializer)
        serialize_if_stateful(serializer["max_trigger"], self._limit)
