"""What a quantiser produces in evaluation, as data."""

from __future__ import annotations

from typing import Any, Literal, NamedTuple

import numpy as np

from minilow.kernels.reference import epilogues as kinds
from minilow.kernels.reference.formats import ROUNDINGS
from minilow.kernels.reference.rounding import Levels

# What shares one scale: all of a tensor, a slice along axis 0, a run along the contracted axis, or blocks of
# (rows, columns), such as (1, 32) for groups of 32 weights.
Block = Literal["tensor", "channel", "token"] | tuple[int, int]


class NumberFormat(NamedTuple):
    """Values from `low` to `high`, in `bits` bits, less a zero point and times a scale.

    Attributes:
        kind: 'bits' has only the values `low` and `high`, and 'floats' has an exponent.
        rounding: One of ROUNDINGS, or 'outwards'. Stochastic rounding is 'rne' in evaluation.
        wraps: Whether integers beyond the range wrap around, and are not clamped.
        scale_from: Where the scale comes from: it is 'fixed', or worked out from the values of each `block`.
        steps, zeros: The fixed scales and zero points, one or one for each block. None given is 1 and 0.
        gain: Divides the steps, so that x·gain is rounded, which x/(1/gain) would not be exactly.
        zero_point: Whether it is added 'before' or 'after' the rounding, which differ at ties.
        threshold: If one comparison decides between `low` and `high`, what x is compared with: one number, or
            one for each channel. x ≥ threshold gives `high`, or x > threshold if `strict`.
    """

    kind: Literal["bits", "integers", "floats"]
    bits: int
    low: Any
    high: Any
    rounding: str = "rne"
    wraps: bool = False
    scale_from: Literal["fixed", "absmax", "absmean", "exponent", "other"] = "fixed"
    block: Block = "tensor"
    steps: tuple[float, ...] = ()
    zeros: tuple[int, ...] = ()
    gain: int = 1
    zero_point: Literal["before", "after"] = "before"
    threshold: float | tuple[float, ...] | None = None
    strict: bool = False

    @property
    def is_fixed(self) -> bool:
        """Whether it rounds to integers under steps that the data do not move."""
        return self.kind == "integers" and self.scale_from == "fixed"

    @property
    def is_uniform(self) -> bool:
        """Whether it rounds everything to integers under one fixed `step` and `zero`."""
        return self.is_fixed and len(self.steps) < 2

    @property
    def is_bytes(self) -> bool:
        """Whether it is uniform, and each integer fits a byte."""
        return self.is_uniform and self.bits <= 8

    @property
    def is_plain(self) -> bool:
        """Whether it rounds ties to even and clamps, as `stages` do."""
        return self.rounding == "rne" and not self.wraps

    @property
    def is_absmax(self) -> bool:
        """Whether it rounds to integers under a step that takes each block's greatest magnitude to `high`."""
        return self.kind == "integers" and self.scale_from == "absmax"

    @property
    def is_mx_int8(self) -> bool:
        """Whether it has 64ths up to ±127/64, times a power of two for each run of `block[1]`."""
        return self.scale_from == "exponent" and self.high == 127 / 64

    @property
    def step(self) -> float:
        return self.steps[0] if self.steps else 1.0

    @property
    def zero(self) -> int:
        return self.zeros[0] if self.zeros else 0

    @property
    def scales(self) -> np.ndarray:
        """What one integer stands for under fixed steps, as a float32 vector."""
        return np.array(self.steps or [1], np.float32) / np.float32(self.gain)

    @property
    def peak(self) -> int:
        """The greatest magnitude of an integer less its zero point; 0 for floats."""
        if self.kind == "floats":
            return 0
        return max(max(self.high - zero, zero - self.low) for zero in self.zeros or [0])

    @property
    def levels(self) -> Levels:
        """The integers as the rounding kernels take them. Those kernels add a zero point first."""
        return Levels(self.low, self.high, ROUNDINGS.index(self.rounding), self.wraps, self.gain)

    def scaling_stages(self) -> list[tuple[int, Any]]:
        """Return the epilogue that gives what is then rounded and clamped."""
        scaling = [(kinds.MULTIPLY, self.levels.gain), (kinds.DIVIDE, self.step)]
        stages = [stage for stage in scaling if stage[1] != 1]
        if self.zero_point == "after":
            stages.append((kinds.NEAREST, kinds.SHIFTER))
        return [*stages, (kinds.ADD, self.zero)] if self.zero else stages

    def stages(self) -> list[tuple[int, Any]]:
        """Return the epilogue that gives the integers. It clamps first, so that NEAREST can round."""
        clamping = (kinds.AT_LEAST, self.low), (kinds.AT_MOST, self.high)
        return [*self.scaling_stages(), *clamping, (kinds.NEAREST, kinds.SHIFTER)]

    def nearest(self, x: float) -> int:
        """Return the integer to which a plain uniform format rounds the float32 x."""
        with np.errstate(over="ignore"):
            place = np.float32(x) * np.float32(self.gain) / np.float32(self.step)
        if self.zero_point == "after":
            place = np.rint(place)
        return int(np.clip(np.rint(place + np.float32(self.zero)), self.low, self.high))

    def least_high(self) -> np.ndarray:
        """Return, as a vector, the least float32 that its `threshold` takes to `high`."""
        threshold = np.array(self.threshold, np.float32, ndmin=1)
        return np.nextafter(threshold, np.float32(np.inf)) if self.strict else threshold


FLOAT32 = NumberFormat("floats", 32, -np.inf, np.inf)  # also stands for any format that is not known
