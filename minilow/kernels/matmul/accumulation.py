"""Products of integers or bits in a narrow accumulator, which wraps or saturates."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from minilow import cuda
from minilow.cuda import Array
from minilow.kernels.device import memory
from minilow.kernels.device.dispatch import backend
from minilow.kernels.integers import IntMatrix
from minilow.kernels.matmul.integers import KERNEL, as_images, as_integers, multiplier
from minilow.kernels.operand import Engine, Operand, Plan
from minilow.kernels.reference.integers import COLUMN_RUN

_FLOAT = np.dtype(np.float32)


@dataclasses.dataclass
class Accumulated(Operand):
    """Weights whose sums are kept in `bits` bits. If their zero is `halfway`, their integers are odd ones."""

    kind = "accumulated"
    weights: IntMatrix
    bits: int
    saturates: bool
    halfway: bool

    @property
    def shape(self) -> tuple[int, ...]:
        return self.weights.shape

    @property
    def like(self) -> Array:
        return self.weights.like

    def map_rows(self, change: Callable[[Array], Array]) -> Accumulated:
        return dataclasses.replace(self, weights=self.weights.map_rows(change))

    def reshape_rows(self, *rows: int) -> Accumulated:
        return dataclasses.replace(self, weights=self.weights.reshape_rows(*rows))

    @property
    def kernel(self) -> str:
        return f"{KERNEL} in order" if self.saturates else KERNEL

    def multiplier(self, matrices: Any, bias: Array, taps: int = 1) -> Callable[..., None]:
        """Return what `integers.multiplier` does, for these weights as (G, N, taps·channels)."""
        if not self.saturates:
            return multiplier(matrices, bias, wrap=self.bits - self.halfway)
        unit, dot = 0.5 if self.halfway else 1, backend(self.like).dot_saturating
        terms, factor = matrices.memo("terms", lambda: _terms(matrices, taps, unit)), matrices.factor() * unit
        bias = None if bias is None else bias.astype(_FLOAT, copy=False).reshape(matrices.shape[:2])

        def multiply(a: IntMatrix, images: Any, no_blocks: None, a_factor: Array, out: Array) -> None:
            (codes, axes, _, fill), zero = images, None if a.zero is None else a.zero.reshape(1)
            dot(codes, axes, fill, a.span, zero, terms, self.bits, a_factor, factor, bias, out)

        return multiply


def _terms(w: IntMatrix, taps: int, unit: float) -> Array:
    """Return the integers of w as the second operand of `dot_saturating`."""
    (stack, count, length), xp = w.shape, cuda.get_array_module(w.codes)
    width = -(-count // COLUMN_RUN) * COLUMN_RUN
    terms = xp.zeros((stack, length, width + 16), _FLOAT)  # rows a page apart would crowd a few cache sets
    by_channel = w.codes.reshape(stack, count, taps, length // taps).transpose(0, 3, 2, 1)
    terms[:, :, :count] = by_channel.reshape(stack, length, count)
    if w.zero is not None:
        terms[:, :, :count] = (terms[:, :, :count] - w.zero[:, None]) / unit
    return terms[:, :, :width]


def _peak(x: IntMatrix) -> int:
    """Return the greatest magnitude that one of its integers may have."""
    return max(-x.span[0], x.span[1]) if x.zero is None else x.span[1] - x.span[0]


def _checked(name: str, x: Operand, first_summed: int) -> IntMatrix:
    """Return x as integers. Each sum runs over the axes from `first_summed` on."""
    if x.kind not in ("bits", "integers"):
        raise ValueError(
            f"the {name} must be bits or integers of at most 8 bits under an Accumulator, got {x.kind}: give "
            "it a quantiser such as Q.Fixed or Q.LearnedInteger"
        )
    x = as_integers(x)
    varies = any(s is not None and math.prod(s.shape[first_summed:]) > 1 for s in (x.scale, x.zero))
    if varies or x.edges is not None:
        raise ValueError(
            f"the {name} must have one scale for all the terms of a sum under an Accumulator, got one for "
            f"each {'pixel' if varies else 'block'}"
        )
    return x


def accumulated(x: Operand, w: Operand, pad_value: int | None, bits: int, saturates: bool) -> Operand:
    """Return what to multiply x by in place of w, or raise. That is w itself if no sum can overflow.

    `pad_value` is that of a convolution, and None for a matrix product.
    """
    convolves = pad_value is not None
    codes = _checked("input", x, 1 if convolves else x.ndim)
    weights = _checked("weight", w, 1 if convolves else w.ndim)
    if codes.zero is not None and (codes.zero.size > 1 or (codes.zero % 1).any()):
        raise ValueError(f"the input must have one whole zero point under an Accumulator, got {codes.zero}")
    terms = math.prod(w.shape[1:]) if convolves else w.shape[-1]
    pads_apart = pad_value and x.scale is not None  # the usual kernels add that share in floats
    if terms * _peak(codes) * _peak(weights) < 2 ** (bits - 1) and not pads_apart:
        return w
    return Accumulated(weights, bits, saturates, weights.zero is not None and bool((weights.zero % 1).any()))


def product(a: Operand, b: Accumulated, engine: Engine, bias: Array = None) -> Plan:
    multiply, count = b.multiplier(b.weights, bias), b.shape[1]

    def run(x: Operand, out: Array = None) -> Array:
        x = as_integers(x)
        out = memory.empty((*x.codes.shape[:2], count), _FLOAT, x.codes) if out is None else out
        if out.size:
            multiply(x, as_images(x.codes), None, x.factor(), out)
        return out

    return Plan(b.kernel, run)
