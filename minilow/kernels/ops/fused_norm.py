"""Batch norm fused with the activation and the rounding that follow it, forward and backward, on the CPU.

The norm's output u is not stored. Each later pass works it out again from the norm's input, which backward
needs anyway. So forward takes one pass from that input to the next layer's bytes or bits. Backward takes one
for all the sums, and one for the gradient of the input.
"""

from __future__ import annotations

import dataclasses
import math

import numpy as np

from minilow.kernels import nan_flags
from minilow.kernels.bits import BitMatrix, word_count
from minilow.kernels.deferred import Deferred, computed
from minilow.kernels.device import memory
from minilow.kernels.device.caches import cached
from minilow.kernels.device.dispatch import cpu
from minilow.kernels.integers import IntMatrix
from minilow.kernels.layout import MemoryOrder
from minilow.kernels.reference import epilogues as kinds

Stages = list[tuple[int, np.ndarray | float]]
Interval = tuple[float, float]
EVERYWHERE = -math.inf, math.inf


@dataclasses.dataclass(eq=False)
class Normalized(Deferred):
    """clamp(u, *limits) with u = (x − center)·slope + beta. x is (samples, features), as `order` sees it."""

    x: np.ndarray
    center: np.ndarray
    slope: np.ndarray
    beta: np.ndarray
    order: MemoryOrder
    shape: tuple[int, ...]
    limits: Interval = EVERYWHERE

    @property
    def terms(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        return self.center, self.slope, self.beta

    @property
    def is_clamped(self) -> bool:
        return self.limits != EVERYWHERE

    def has_features_on(self, axis: int) -> bool:
        """Return whether the features are that one axis, so that a layer which sums along it can take x."""
        return self.order.axes[-1] == axis % self.ndim and self.order.shape[-1] == len(self.center)

    def clamped(self, floor: float, ceiling: float) -> Normalized:
        return Normalized(self.x, *self.terms, self.order, self.shape, (floor, ceiling))

    def compute(self) -> np.ndarray:
        return self.plus(None)

    def plus(self, other: np.ndarray | None) -> np.ndarray:
        """Return the values, plus a float32 array of their shape."""
        floor, ceiling = self.limits
        stages: Stages = [(kinds.AT_LEAST, floor)] if floor > -math.inf else []
        if ceiling < math.inf:
            stages.append((kinds.AT_MOST, ceiling))
        if other is not None:
            other = self.order.view(other)
            stages.append((kinds.ADD_OTHER, 0))
        out = memory.empty(self.x.shape, self.dtype)
        self._run([*stages, (kinds.TO_FLOATS, 0)], other=other, floats=out)
        return self.order.restore(out, self.dtype)

    def to_codes(self, span: tuple[int, int], step: np.ndarray, zero: np.ndarray | None) -> IntMatrix | None:
        """Return what `rounding.to_codes` gives with the features last, or None if there may be a NaN."""
        stages: Stages = [(kinds.DIVIDE, step)]
        if zero is not None:
            zero = zero.astype(np.float32)
            stages.append((kinds.ADD, zero))
        # Rounding keeps the order of values, so the limits only narrow the range.
        low, high = [_code_of(limit, span, step, zero) for limit in self.limits]
        codes = memory.empty(self.x.shape, np.uint8)
        if not self._run([*stages, (kinds.TO_CODES, 0)], codes=codes, span=(low, high)):
            return None
        single = (1,) * (self.ndim - 1)
        codes = codes.view(np.int8 if span[0] < 0 else np.uint8).reshape(self.order.shape)
        zero = None if zero is None else zero.reshape(single)
        return IntMatrix.unchecked(codes, span, step.reshape(single), zero, nan_flags.clear_flag(len(single)))

    def to_signs(self) -> BitMatrix | None:
        """Return the bits of u ≥ 0 with the features last, or None if there may be a NaN."""
        *rows, length = self.order.shape
        words = memory.empty((len(self.x), word_count(length)), np.uint32)
        if not self._run([(kinds.TO_BITS, 0)], words=words):
            return None
        return BitMatrix(words.reshape(*rows, -1), length, True, None, np.ones(rows, np.float32))

    def _run(
        self,
        stages: Stages,
        other: np.ndarray | None = None,
        floats: np.ndarray | None = None,
        words: np.ndarray | None = None,
        codes: np.ndarray | None = None,
        span: tuple[int, int] = (0, 0),
    ) -> bool:
        """Take u through the stages of an epilogue, and return whether they met no NaN."""
        stages = [(kinds.ADD, -self.center), (kinds.MULTIPLY, self.slope), (kinds.ADD, self.beta), *stages]
        terms, program = (
            np.empty((len(stages), len(self.center)), np.float32),
            np.empty(len(stages), np.int32),
        )
        for row, stage in enumerate(stages):
            program[row], terms[row] = stage
        flag = nan_flags.clear_flag(1).copy()
        cpu().kernels.epilogue(self.x, program, terms, other, floats, words, codes, span, flag)
        return flag.item() == 1

    def rounding_gradients(
        self, g: np.ndarray, span: tuple[int, int], step: np.ndarray, zero: np.ndarray | None
    ) -> tuple[MaskedGradient, np.ndarray]:
        """Return what `rounding.gradients` does. g has the features last, and the caller gives it up."""
        g = np.ascontiguousarray(g).reshape(self.x.shape)
        bounds, sums = np.empty(2, np.float32), np.empty((3, len(self.center)))
        rounding = step.item(), 0 if zero is None else zero.item(), *span
        cpu().kernels.step_gradient_by_norm(self.x, g, *self.terms, *self.limits, *rounding, bounds, sums)
        masked = MaskedGradient(self, g, (bounds.item(0), bounds.item(1)), sums[:2], may_overwrite=True)
        return masked, sums[2:].sum(axis=1)

    def masked(self, g: np.ndarray, bounds: Interval) -> MaskedGradient:
        """Return g where u is within the bounds. g has the features last, and the caller gives it up."""
        return MaskedGradient(self, np.ascontiguousarray(g).reshape(self.x.shape), bounds, may_overwrite=True)

    def through_limits(self, g: np.ndarray | Deferred) -> MaskedGradient:
        """Return the gradient of u, given that of the clamped values. It is 0 at the limits."""
        if not isinstance(g, MaskedGradient):
            g = MaskedGradient(self, self.order.view(computed(g)), EVERYWHERE)
        floor, ceiling = self.limits
        low = max(g.bounds[0], _next_float(floor, math.inf))
        high = min(g.bounds[1], ceiling if ceiling == math.inf else _next_float(ceiling, -math.inf))
        return MaskedGradient(self, g.g, (low, high), g.sums, g.may_overwrite)


def _code_of(x: float, span: tuple[int, int], step: np.ndarray, zero: np.ndarray | None) -> int:
    """Round one number as the kernel does, in float32."""
    level = np.float32(x) / step[0]
    if zero is not None:
        level += zero[0]
    return round(min(max(float(level), span[0]), span[1]))


@cached
def _next_float(x: float, towards: float) -> float:
    return np.nextafter(np.float32(x), np.float32(towards)).item()


@dataclasses.dataclass(eq=False)
class MaskedGradient(Deferred):
    """g (samples, features) where the norm's u lies within `bounds`, and 0 elsewhere.

    Attributes:
        sums: None, or the `column_sums` of what will reach the norm, once the limits have masked it too.
        may_overwrite: Whether nobody else holds g.
    """

    norm: Normalized
    g: np.ndarray
    bounds: Interval
    sums: np.ndarray | None = None
    may_overwrite: bool = False

    def __post_init__(self) -> None:
        self.shape = self.norm.shape

    def compute(self) -> np.ndarray:
        norm, out = self.norm, memory.empty(self.g.shape, self.dtype)
        cpu().kernels.mask_by_norm(norm.x, self.g, *norm.terms, *self.bounds, out)
        return norm.order.restore(out, self.dtype)


@dataclasses.dataclass(eq=False)
class MeasuredGradient(Deferred):
    """An array with the greatest magnitude of each slice along `axis`, which spares its rounding a pass."""

    array: np.ndarray
    axis: int
    absmax: np.ndarray

    def __post_init__(self) -> None:
        self.shape = self.array.shape

    def compute(self) -> np.ndarray:
        return self.array
