"""Weights with a float16 step for each short run."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from minilow import cuda
from minilow.core.function import Arrays
from minilow.core.link import Link, SharedFlag
from minilow.core.variable import Parameter
from minilow.cuda import Array, get_array_module
from minilow.kernels.block_matrix import BlockMatrix, even_edges
from minilow.kernels.layout import dense
from minilow.kernels.number_format import NumberFormat
from minilow.kernels.ops import rounding
from minilow.kernels.reference.rounding import Levels
from minilow.quantizers.base import Backward, KnownShape, TrainedQuantizer, may_encode, value_of
from minilow.quantizers.fitting import signed_steps, weights_to_fit
from minilow.quantizers.levels import MAX_CODE_BITS, has_codes, span_of
from minilow.utils.arguments import choice, floating, integer, require

GROUPS = (32, 64, 128)
_LEAST_STEP, _GREATEST_STEP = 2.0**-24, 65504  # of float16
_MOST_RHO = 30  # takes any step to the greatest


class GroupedInteger(TrainedQuantizer, name="GroupedInteger"):
    """Weights as integers, with a float16 step s for each run of `group` along the contracted axis.

        y = s·clamp(round(x/s), lo, hi)

    Ties go to even, 0 is exact, and NaN stays NaN. `bits`, from 2 to 8, includes the sign: [lo, hi] is
    [−2^(bits − 1), 2^(bits − 1) − 1], or ±127 at 8 bits. s has a sign too, so that a group's largest weight
    lands on the longer side of that range. A row's last group may be shorter. With `group=32`, 4 and 8 bits
    are GGUF's Q4_0 and Q8_0. Products run on the integer kernels.

    The steps start from the first weights that it sees, by least squared error, and then train with the
    gradients of `Q.LearnedInteger`. s is `start`·exp(rho), rounded to float16 and kept from 2⁻²⁴ to 65504 in
    size. The gradient passes straight through that rounding.

    Args:
        group: 32, 64 or 128.

    Attributes:
        has_step: Whether the steps have started. It is saved.
    """

    channels_at = -1
    has_step = SharedFlag()
    _stored = ("bits", "group")

    def __init__(self, bits: int, group: int = 32) -> None:
        self.bits = integer("bits", bits, 2, MAX_CODE_BITS)
        self.group = choice("group", integer("group", group), GROUPS)
        self.rho = Parameter(0.0, (None, None))
        self.start: Array = None
        self.has_step = False
        self.register_persistent("start")
        self.register_persistent("has_step")

    def _restart(self) -> None:
        self.has_step = False

    def _check_source(self, link: Link) -> None:
        if any(getattr(link, name, None) != getattr(self, name) for name in self._stored):
            raise ValueError(f"link must have quantisers of the same formats, got {link!r} for {self!r}")

    def _persistent_shape(self, name: str) -> tuple[int | None, ...] | None:
        return self.rho.known_shape

    def _settings(self) -> dict[str, Any]:
        return {"bits": self.bits, "group": self.group}

    def _fill_slot(self, slot: str, shapes: Iterable[KnownShape]) -> None:
        require(slot == "weight", f"{self!r} quantises only weights, but is a layer's {slot}")

    @property
    def span(self) -> tuple[int, int]:
        """(lo, hi)."""
        return span_of(self.bits, signed=True, narrow=self.bits == 8)

    @property
    def step(self) -> Array:
        """A float32 copy of the steps, as (rows, groups), or None. Setting it rounds them to float16."""
        if not self.has_step:
            return None
        with cuda.using_device(self.device):
            xp = get_array_module(self.start)
            # Going through float64 gives every device the same bits.
            steps = self.start * xp.exp(xp.minimum(self.rho.array.astype(np.float64), _MOST_RHO))
            return _to_half(steps).astype(np.float32)

    @step.setter
    def step(self, steps: Array) -> None:
        start = _to_half(cuda.to_cpu(steps)).astype(np.float32)
        require(start.ndim == 2 and not np.isnan(start).any(), "step must be a matrix, with no NaN")
        if self.rho.array is None or self.rho.shape != start.shape:
            self.rho.array = None
            self.rho.initialize(start.shape)
            self.start = cuda.to_device(self.device, start)
        else:  # in place, as `copy("share")` expects
            cuda.assign(self.rho.array, np.zeros(start.shape, self.rho.dtype))
            cuda.assign(self.start, start)
        self.has_step = True

    def fit(self, W: np.ndarray, costs: np.ndarray | None = None) -> None:
        """Start the steps from the host array W. `costs`, of its shape, weighs each squared error."""
        groups = self._in_groups(weights_to_fit(W).astype(np.float32, copy=False))
        weights = None if costs is None else self._in_groups(costs).reshape(-1, self.group)
        self.step = signed_steps(groups.reshape(-1, self.group), weights, self.span).reshape(groups.shape[:2])

    def prepare_parameters(self, x: Array) -> None:
        floating(x=x)
        require(x.ndim > 1 and x.size, f"x must be weights with two axes or more, got shape {x.shape}")
        if not self.has_step:
            W = cuda.to_cpu(x)
            require(np.isfinite(W).all(), f"the weights from which {self!r} starts must be finite")
            self.fit(W)
        shape = math.prod(x.shape[:-1]), math.ceil(x.shape[-1] / self.group)
        require(shape == self.rho.shape, f"x must have {self.rho.shape} rows and groups, got shape {x.shape}")

    def _in_groups(self, x: Array) -> Array:
        """Return x as (rows, groups, group), with zeros after the end of each row."""
        rows = dense(x).reshape(-1, x.shape[-1])
        if lacking := -x.shape[-1] % self.group:
            rows = get_array_module(x).pad(rows, ((0, 0), (0, lacking)))
        return rows.reshape(len(rows), -1, self.group)

    def quantize(self, x: Array) -> Array:
        self.prepare_parameters(x)  # for a direct call
        values = rounding.to_values(self._in_groups(x), Levels(*self.span), self.step)
        return _joined(values, x.shape).astype(x.dtype, copy=False)

    def encode(self, x: Array) -> BlockMatrix | None:
        if not (has_codes(self.bits, x) and may_encode(self)):
            return None
        self.prepare_parameters(x)
        groups = rounding.to_codes(self._in_groups(x), Levels(*self.span), self.step)
        scales = groups.factor().reshape(*x.shape[:-1], -1)
        no_nan = get_array_module(x).ones((1,) * (x.ndim - 1), np.float32)
        edges = even_edges(x.shape[-1], self.group)
        return BlockMatrix(_joined(groups.codes, x.shape), self.span, scales, edges, None, no_nan)

    def quantize_with_backward(self, x: Array, axis: int | None) -> tuple[Any, Backward]:
        return value_of(self, x, axis), self._backward(x)

    def _backward(self, x: Array) -> Backward:
        self.prepare_parameters(x)
        levels, steps = Levels(*self.span), self.step

        def backward(g: Array) -> Arrays:
            gx, of_steps = rounding.gradients(self._in_groups(x), self._in_groups(g), levels, steps)
            return _joined(gx, x.shape), (of_steps.reshape(steps.shape) * steps).astype(self.rho.dtype)

        return backward

    def _number_format(self, dtype: DTypeLike) -> NumberFormat:
        return NumberFormat("integers", self.bits, *self.span, scale_from="other", block=(1, self.group))

    def _describe(self) -> dict[str, Any]:
        raise ValueError(f"its quantiser, {self!r}, freezes only on constant float32 weights")

    @classmethod
    def _rebuild(cls, *args: Any, **settings: Any) -> GroupedInteger:
        raise ValueError("a GroupedInteger is stored only as the weights that it gives")


def _to_half(steps: Array) -> Array:
    xp = get_array_module(steps)
    return xp.copysign(xp.clip(abs(steps), _LEAST_STEP, _GREATEST_STEP), steps).astype(np.float16)


def _joined(groups: Array, shape: tuple[int, ...]) -> Array:
    """Undo `_in_groups`."""
    return groups.reshape(len(groups), -1)[:, : shape[-1]].reshape(shape)
