"""Small operations that tracing makes, and that no Function is."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from minilow.core.configuration import using_config
from minilow.core.operation import Operation
from minilow.core.operators import Elementwise
from minilow.core.specs import MAX_ELEMENTS, Spec
from minilow.functions.scaled_linear import mean
from minilow.quantizers import slots, stored
from minilow.quantizers.base import value_of
from minilow.utils.arguments import axis_index, integer, require


class StoredQuantize(Operation, name="Quantize"):
    """A described quantiser, on a layer's channels at `axis`; or with None, called on its own."""

    def __init__(self, quantizer: dict[str, Any], axis: int | None) -> None:
        require(quantizer, "the quantiser is missing")
        self.quantizer, self.axis = stored.rebuild(quantizer), axis
        self.format = stored.format_of(self.quantizer)
        if self.is_separable() and not self.format.wraps:
            self.monotone_inputs = (0,)

    def infer(self, x: Spec) -> Spec:
        stored.check_input(self.quantizer, x, 1 if self.axis is None else axis_index(self.axis, x.ndim))
        return x

    def prepare(self, x: Spec) -> Callable[[np.ndarray], np.ndarray]:
        def run(x: np.ndarray) -> np.ndarray:
            with using_config("train", False):
                if self.axis is None:
                    return np.asarray(value_of(self.quantizer, x))
                return np.asarray(slots.rounded(self.quantizer, x, self.axis))

        return run

    def is_separable(self, *inputs: Spec) -> bool:
        return slots.is_elementwise(self.quantizer)


class Center(Elementwise, name="Center"):
    """x less the mean of the whole batch."""

    def compute(self, xp: Any, x: np.ndarray) -> np.ndarray:
        return x - mean(x)

    def is_separable(self, *inputs: Spec) -> bool:
        return False


@dataclass(eq=False)
class Range(Operation, name="Range"):
    """`numpy.arange`, in the dtype of its input. It has that length for each sample of any second one."""

    start: int
    stop: int

    def infer(self, zero: Spec, like: Spec | None = None) -> Spec:
        start = integer("start", self.start, -MAX_ELEMENTS, MAX_ELEMENTS)
        require(
            zero.shape == () and zero.dtype != "bool", "its input must be one number, which gives the dtype"
        )
        count = integer("stop", self.stop, start) - start
        return Spec((count if like is None else count * like.shape[0],), zero.dtype)

    def prepare(self, *inputs: Spec) -> Callable[..., np.ndarray]:
        count = self.stop - self.start
        return lambda zero, like=(0,): (self.start + np.arange(count * len(like))).astype(zero.dtype)

    def is_separable(self, *inputs: Spec) -> bool:
        return len(inputs) == 1
