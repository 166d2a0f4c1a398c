"""Running means of reported values, over a data set or a period of training."""

import numbers
from collections.abc import Mapping
from typing import Any

import numpy as np

from minilow import cuda
from minilow.core.serializer import Serializer
from minilow.core.variable import Variable
from minilow.cuda import Array
from minilow.optimizers.group import Group
from minilow.serializers import serialize_json
from minilow.training.intervals import Period, Training, Trigger, get_trigger, serialize_if_stateful


class Means:
    """Weighted means of reported scalars, in float64. A GPU's values stay there until they are asked for."""

    def __init__(self) -> None:
        self._sums: dict[str, list[cuda.Array]] = {}

    def add(self, observation: Mapping[str, Any], batch_size: int | None = None) -> None:
        """Count the scalars of `observation`; anything else is passed over.

        Given `batch_size`, each has the weight of the labels or examples behind it.
        """
        for key, value in observation.items():
            weight: float = 1 if batch_size is None else batch_size
            if isinstance(value, Variable):
                if batch_size is not None and value.label_count is not None:
                    weight = _float64(value.label_count)
                value = value.array
            if isinstance(value, (numbers.Real, np.bool_)) or (cuda.is_array(value) and value.size == 1):
                sums = self._sums.setdefault(key, [0.0, 0])
                sums[0] += weight * _float64(value)
                sums[1] += weight

    def _on_host(self) -> dict[str, list[float]]:
        return {key: [float(total), float(weight)] for key, (total, weight) in self._sums.items()}

    def result(self, group: Group) -> dict[str, float]:
        """Return the means over all processes."""
        parts = group.gather("averaging metrics", self._on_host())
        sums = {key: [part[key] for part in parts if key in part] for each in parts for key in each}
        return {
            key: sum(total for total, _ in pairs) / (sum(n for _, n in pairs) or 1)
            for key, pairs in sums.items()
        }

    def serialize(self, serializer: Serializer) -> None:
        self._sums = serialize_json(serializer, "sums", self._on_host(), _are_sums)


def is_point(value: object) -> bool:
    """Return whether a value read from JSON is a list of two numbers that floats can hold."""
    if not isinstance(value, list) or len(value) != 2:
        return False
    return all(isinstance(n, float) or (isinstance(n, int) and abs(n) < 2**63) for n in value)


def _are_sums(sums: object) -> bool:
    return isinstance(sums, dict) and all(is_point(pair) and 0 < pair[1] <= 2**53 for pair in sums.values())


def _float64(value: Array) -> Array:
    if cuda.on_gpu(value):
        return value.astype(np.float64).reshape(())
    return float(value.item() if isinstance(value, np.ndarray) else value)


class Periods:
    """Averages a trainer's observations over the periods between the firings of a trigger."""

    def __init__(self, keys: list[str] | None, trigger: Period | Trigger) -> None:
        self.keys = keys
        self._trigger = get_trigger("trigger", trigger)
        self._means = Means()

    def observe(self, trainer: Training) -> dict[str, Any] | None:
        """Count the current observation. At the end of a period, return its means, epoch and iteration."""
        seen = trainer.observation
        updater = trainer.updater
        self._means.add(seen if self.keys is None else {key: seen[key] for key in self.keys if key in seen})
        if not self._trigger(trainer):
            return None
        means = self._means.result(updater.process_group)
        self._means = Means()
        return {**means, "epoch": updater.epoch, "iteration": updater.iteration}

    def serialize(self, serializer: Serializer) -> None:
        self._means.serialize(serializer)
        serialize_if_stateful(serializer["trigger"], self._trigger)
