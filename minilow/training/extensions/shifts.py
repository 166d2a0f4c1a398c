"""Schedules of an optimiser's hyperparameter."""

import math
from typing import Any

from minilow.link import Serializer
from minilow.optimizers.update_rule import Hyperparameter
from minilow.serializers import serialize_json
from minilow.training.triggers import Duration
from minilow.utils.arguments import count, real


class _Shift:
    """Sets a hyperparameter from its initial value and from `_state`, which a snapshot keeps."""

    def __init__(self, attr: str, init: float | None, optimizer: Any) -> None:
        if not isinstance(attr, str):
            raise TypeError(f"attr must be the name of a hyperparameter, got {attr!r}")
        self._attr = attr
        self._optimizer = optimizer
        self._state: dict[str, Any] = {"init": None if init is None else real("init", init)}

    def initialize(self, trainer: Any) -> None:
        if self._optimizer is None:
            self._optimizer = trainer.updater.get_optimizer("main")
        current = getattr(self._optimizer, self._attr)
        if self._state["init"] is None:
            self._state["init"] = current
        self._apply(trainer)

    def _apply(self, trainer: Any) -> None:
        setattr(self._optimizer, self._attr, self._value(trainer, self._state["init"]))

    def _value(self, trainer: Any, init: float) -> float:
        raise NotImplementedError

    def serialize(self, serializer: Serializer) -> None:
        self._state = serialize_json(serializer, "state", self._state, self._is_state)

    def _is_state(self, state: Any) -> bool:
        if not isinstance(state, dict) or state.keys() != self._state.keys():
            return False
        for key in state.keys() & {"calls", "iteration"}:
            count(key, state[key])
        real("epoch", state.get("epoch", 0), 0)
        return state["init"] is None or math.isfinite(real("init", state["init"]))

    def _check_loaded(self, trainer: Any) -> None:
        """Raise if the optimiser would refuse the values that the loaded state leads to."""
        optimizer, init = self._optimizer or trainer.updater.get_optimizer("main"), self._state["init"]
        hyperparam = getattr(optimizer, "hyperparam", None)
        if (
            init is not None
            and isinstance(hyperparam, Hyperparameter)
            and self._attr in hyperparam.get_dict()
        ):
            value = self._value(trainer, init) if "calls" in self._state else init
            setattr(Hyperparameter(hyperparam), self._attr, value)


class ExponentialShift(_Shift):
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
        optimizer: Any = None,
    ) -> None:
        super().__init__(attr, init, optimizer)
        self._rate = real("rate", rate, 0)
        self._target = None if target is None else real("target", target)
        self._state["calls"] = 0

    def __call__(self, trainer: Any) -> None:
        self._state["calls"] += 1
        self._apply(trainer)

    def _value(self, trainer: Any, init: float) -> float:
        try:
            value = init * self._rate ** self._state["calls"]
        except OverflowError:  # a warm-up that reached its target long ago
            value = math.inf
        if self._target is None or self._state["calls"] == 0:
            return value
        return min(value, self._target) if self._rate > 1 else max(value, self._target)


class CosineShift(_Shift):
    """Sets a hyperparameter to target + (init − target)·(1 + cos(π·s)) / 2, at share s of the run.

    The run's length is the trainer's stop trigger, so a run resumed with a longer one goes on along the
    longer curve. By default it is called at every iteration.

    Args:
        attr: The hyperparameter, such as 'lr' or Adam's 'alpha'.
        init: The first value; by default, the optimiser's.
        target: The last value.
        optimizer: By default, the updater's main one.
    """

    def __init__(
        self, attr: str, *, init: float | None = None, target: float = 0, optimizer: Any = None
    ) -> None:
        super().__init__(attr, init, optimizer)
        self._target = real("target", target)
        self._state.update(epoch=0.0, iteration=0)

    def __call__(self, trainer: Any) -> None:
        self._state.update(epoch=trainer.updater.epoch_detail, iteration=trainer.updater.iteration)
        self._apply(trainer)

    def _value(self, trainer: Any, init: float) -> float:
        length = trainer.stop_trigger
        if not isinstance(length, Duration):
            raise ValueError("CosineShift needs a stop_trigger of the form (n, 'epoch') or (n, 'iteration')")
        share = min(self._state[length.unit] / length.period, 1) if length.period else 0
        return self._target + (init - self._target) * (1 + math.cos(math.pi * share)) / 2
