"""Schedules of an optimiser's hyperparameter."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

from minilow.core.reporter import report
from minilow.core.serializer import Serializer
from minilow.optimizers.optimizer import GradientMethod
from minilow.optimizers.update_rule import Hyperparameter
from minilow.serializers import is_saving, serialize_json
from minilow.training.extensions.base import READER, WRITER
from minilow.training.intervals import Training, training_length
from minilow.utils.arguments import count, integer, real


class _Shift:
    """Sets a hyperparameter from its initial value and from `_state`, which a snapshot keeps."""

    def __init__(self, attr: str, init: float | None, optimizer: GradientMethod | None) -> None:
        if not isinstance(attr, str):
            raise TypeError(f"attr must be the name of a hyperparameter, got {attr!r}")
        self._attr = attr
        self._optimizer = optimizer
        self._state: dict[str, Any] = {"init": None if init is None else real("init", init)}

    def initialize(self, trainer: Training) -> None:
        if self._optimizer is None:
            self._optimizer = trainer.updater.get_optimizer("main")
        current = getattr(self._optimizer, self._attr)
        if self._state["init"] is None:
            self._state["init"] = current
        self._apply(trainer)

    def _apply(self, trainer: Training) -> None:
        setattr(self._optimizer, self._attr, self._value(trainer, self._state["init"]))

    def _value(self, trainer: Training, init: float) -> float:
        raise NotImplementedError

    def serialize(self, serializer: Serializer) -> None:
        self._state = serialize_json(serializer, "state", self._state, self._is_state)

    def _is_state(self, state: object) -> bool:
        if not isinstance(state, dict) or state.keys() != self._state.keys():
            return False
        for key in state.keys() & {"calls", "iteration"}:
            count(key, state[key])
        real("epoch", state.get("epoch", 0), 0)
        values = (state[key] for key in state.keys() & {"init", "value"})
        return all(value is None or math.isfinite(real(self._attr, value)) for value in values)

    def _check_loaded(self, trainer: Training) -> None:
        """Raise if the optimiser would refuse the values that the loaded state leads to."""
        optimizer = self._optimizer or trainer.updater.get_optimizer("main")
        init = self._state["init"]
        hyperparam = getattr(optimizer, "hyperparam", None)
        if (
            init is not None
            and isinstance(hyperparam, Hyperparameter)
            and self._attr in hyperparam.get_dict()
        ):
            value = self._value(trainer, init) if "calls" in self._state else init
            for each in (value, self._state.get("value") or 0):
                setattr(Hyperparameter(hyperparam), self._attr, each)


class _CountingShift(_Shift):
    """A schedule over the number of its own calls."""

    def __init__(self, attr: str, init: float | None, optimizer: GradientMethod | None) -> None:
        super().__init__(attr, init, optimizer)
        self._state["calls"] = 0

    def __call__(self, trainer: Training) -> None:
        self._state["calls"] += 1
        self._apply(trainer)


class ExponentialShift(_CountingShift):
    """Sets a hyperparameter to init·rateⁿ at its n-th call; by default it is called at every iteration.

    Args:
        attr: The hyperparameter, such as 'lr' or Adam's 'alpha'.
        rate: The factor.
        init: The first value; by default, the optimiser's.
        target: A value at which the shift stops.
        optimizer: By default, the updater's main one.
    """

    def __init__(
        self,
        attr: str,
        rate: float,
        init: float | None = None,
        target: float | None = None,
        optimizer: GradientMethod | None = None,
    ) -> None:
        super().__init__(attr, init, optimizer)
        self._rate = real("rate", rate, 0)
        self._target = None if target is None else real("target", target)

    def _value(self, trainer: Training, init: float) -> float:
        try:
            value = init * self._rate ** self._state["calls"]
        except OverflowError:  # a warm-up that reached its target long ago
            value = math.inf
        if self._target is None or self._state["calls"] == 0:
            return value
        return min(value, self._target) if self._rate > 1 else max(value, self._target)


class LinearShift(_CountingShift):
    """Takes a hyperparameter along a straight line; by default it is called at every iteration.

    Args:
        attr: The hyperparameter, such as 'lr' or Adam's 'alpha'.
        value_range: The first and the last value.
        time_range: The first value holds up to the first of these numbers of calls, and the last value from
            the second on.
        optimizer: By default, the updater's main one.
    """

    def __init__(
        self,
        attr: str,
        value_range: Sequence[float],
        time_range: Sequence[float],
        optimizer: GradientMethod | None = None,
    ) -> None:
        first, self._last = _numbers("value_range", value_range, 2)
        self._start, self._stop = _numbers("time_range", time_range, 2)
        if self._stop < self._start:
            raise ValueError(f"time_range must not end before it starts, got {time_range!r}")
        super().__init__(attr, first, optimizer)

    def _value(self, trainer: Training, init: float) -> float:
        calls = self._state["calls"]
        if calls <= self._start:
            return init
        if calls >= self._stop:
            return self._last
        return init + (calls - self._start) / (self._stop - self._start) * (self._last - init)


class MultistepShift(_CountingShift):
    """Multiplies a hyperparameter by `gamma` at certain calls; by default it is called at every iteration.

    Args:
        attr: The hyperparameter, such as 'lr' or Adam's 'alpha'.
        gamma: The factor.
        step_value: The numbers of those calls, from 1, in order. One call multiplies at most once.
        init: The first value, or None for the optimiser's.
        optimizer: By default, the updater's main one.
    """

    def __init__(
        self,
        attr: str,
        gamma: float,
        step_value: Sequence[float],
        init: float | None,
        optimizer: GradientMethod | None = None,
    ) -> None:
        super().__init__(attr, init, optimizer)
        self._gamma = real("gamma", gamma, 0)
        steps = map(math.ceil, _numbers("step_value", step_value))
        self._steps = [*itertools.accumulate(steps, lambda last, step: max(last + 1, step), initial=0)][1:]

    def _value(self, trainer: Training, init: float) -> float:
        return init * self._gamma ** sum(step <= self._state["calls"] for step in self._steps)


class WarmupShift(_CountingShift):
    """Takes a hyperparameter along a straight line at the start of the run, and then leaves it alone.

    By default it is called at every iteration, after the other schedules. So one of those can take over.

    Args:
        attr: The hyperparameter, such as 'lr' or Adam's 'alpha'.
        warmup_start: The first value, or None for the optimiser's.
        warmup_iter: The number of calls that the warm-up takes.
        init: The value at its end.
        optimizer: By default, the updater's main one.
    """

    priority = READER - 1

    def __init__(
        self,
        attr: str,
        warmup_start: float | None,
        warmup_iter: int,
        init: float,
        optimizer: GradientMethod | None = None,
    ) -> None:
        super().__init__(
            attr, None if warmup_start is None else real("warmup_start", warmup_start), optimizer
        )
        self._length = integer("warmup_iter", warmup_iter, 0)
        self._last = real("init", init)
        self._state["value"] = None  # the one in force at a snapshot, whichever schedule has set it
        self._running = False

    def initialize(self, trainer: Training) -> None:
        super().initialize(trainer)
        if self._state["value"] is not None:
            setattr(self._optimizer, self._attr, self._state["value"])
        self._running = True

    def _apply(self, trainer: Training) -> None:
        if self._state["calls"] <= self._length:
            super()._apply(trainer)

    def _value(self, trainer: Training, init: float) -> float:
        calls = self._state["calls"]
        length = self._length
        return (calls * self._last + (length - calls) * init) / length if calls < length else self._last

    def serialize(self, serializer: Serializer) -> None:
        if self._running and is_saving(serializer):
            self._state["value"] = float(getattr(self._optimizer, self._attr))
        super().serialize(serializer)


class CosineShift(_Shift):
    """Sets a hyperparameter to target + (init − target)·(1 + cos(π·s)) / 2, at share s of the run.

    The run's length is the trainer's stop trigger, so a run resumed with a longer one goes on along the
    longer curve. By default it is called at every iteration.

    Args:
        attr: The hyperparameter, such as 'lr' or Adam's 'alpha'.
        init: The first value; by default, the optimiser's.
        target: The last value.
        optimizer: By default, the updater's main one.
        warmup: A number of iterations, of which the n-th has init·n/warmup. s is then a share of the rest.
    """

    def __init__(
        self,
        attr: str,
        *,
        init: float | None = None,
        target: float = 0,
        optimizer: GradientMethod | None = None,
        warmup: int = 0,
    ) -> None:
        super().__init__(attr, init, optimizer)
        self._target = real("target", target)
        self._warmup = integer("warmup", warmup, 0)
        self._state.update(epoch=0.0, iteration=0)

    def __call__(self, trainer: Training) -> None:
        self._state.update(epoch=trainer.updater.epoch_detail, iteration=trainer.updater.iteration)
        self._apply(trainer)

    def _value(self, trainer: Training, init: float) -> float:
        length = training_length(trainer.stop_trigger)
        iteration = self._state["iteration"]
        if length is None:
            raise ValueError("CosineShift needs a stop_trigger of the form (n, 'epoch') or (n, 'iteration')")
        if iteration < self._warmup:
            return init * (iteration + 1) / self._warmup
        done = self._state[length.unit] / length.period if length.period else 0
        warm = done * self._warmup / max(iteration, 1)  # the share of the run that the warm-up took
        share = (done - warm) / (1 - warm) if done < 1 else 1
        return self._target + (init - self._target) * (1 + math.cos(math.pi * share)) / 2


def observe_lr(optimizer_name: str = "main", observation_key: str = "lr") -> Callable[[Training], None]:
    """Return an extension that reports an optimiser's `lr`, by default after each epoch.

    Adam's `lr` is `alpha_t`, which includes the bias correction.
    """

    def observe_lr(trainer: Training) -> None:
        report({observation_key: trainer.updater.get_optimizer(optimizer_name).lr})

    vars(observe_lr).update(trigger=(1, "epoch"), priority=WRITER)
    return observe_lr


def _numbers(name: str, values: Sequence[float], length: int | None = None) -> list[float]:
    if not hasattr(values, "__len__") or length not in (None, len(values)):
        wanted = "a sequence of" if length is None else length
        raise TypeError(f"{name} must be {wanted} numbers, got {values!r}")
    return [real(name, value) for value in values]
