"""Products of integers or bits in a narrow accumulator, which wraps or saturates."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from minilow import cuda
from minilow.cuda import Array
from minilow.kernels.dispatch import backend
from minilow.kernels.integer_convolution import convolved, padded_with
from minilow.kernels.integer_products import KERNEL, as_images, as_integers, multiplier
from minilow.kernels.integers import IntMatrix
from minilow.kernels.operand import Engine, Operand, Plan
from minilow.kernels.reference.integers import COLUMN_RUN

if TYPE_CHECKING:
    from minilow.kernels.convolution import Convolution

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
        """Return what `integer_products.multiplier` does, for these weights as (G, N, taps·channels)."""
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


def accumulated(x: Operand, w: Operand, conv: Convolution | None, bits: int, saturates: bool) -> Operand:
    """Return what to multiply x by in place of w, or raise. That is w itself if no sum can overflow."""
    codes, weights = (_checked(name, y, 1 if conv else y.ndim) for name, y in (("input", x), ("weight", w)))
    if codes.zero is not None and (codes.zero.size > 1 or (codes.zero % 1).any()):
        raise ValueError(f"the input must have one whole zero point under an Accumulator, got {codes.zero}")
    terms = math.prod(w.shape[1:]) if conv else w.shape[-1]
    pads_apart = conv and conv.pad_value and x.scale is not None  # the usual kernels add that share in floats
    if terms * _peak(codes) * _peak(weights) < 2 ** (bits - 1) and not pads_apart:
        return w
    return Accumulated(weights, bits, saturates, weights.zero is not None and bool((weights.zero % 1).any()))


def product(a: Operand, b: Accumulated, engine: Engine, bias: Array = None) -> Plan:
    multiply, empty = b.multiplier(b.weights, bias), cuda.get_array_module(b.like).empty

    def run(x: Operand, out: Array = None) -> Array:
        x = as_integers(x)
        out = empty((*x.shape[:2], b.shape[1]), _FLOAT) if out is None else out
        if out.size:
            multiply(x, as_images(x.codes), None, x.factor(), out)
        return out

    return Plan(b.kernel, run)


def _padded(x: IntMatrix, value: int) -> tuple[IntMatrix, int]:
    """Return x with room in its span for the padding, and the integer that stands for `value`."""
    scales = np.ones(1) if x.scale is None else cuda.to_cpu(x.scale).ravel()
    zero, scale = 0 if x.zero is None else int(x.zero.reshape(())), float(scales[0])
    fill = round(value / scale) if abs(scale) > 2**-9 else 0
    padded = padded_with(x, zero + fill)
    low, high = padded.span
    if not ((abs(fill * scales - value) < 1e-6).all() and low >= -128 and high <= (127 if low else 255)):
        raise ValueError(
            f"pad_value must be one of the input's levels under an Accumulator, got {value} with a step of "
            f"{scale:g} and codes from {x.span[0]} to {x.span[1]}"
        )
    return padded, fill


def convolution(x: Operand, w: Accumulated, conv: Convolution, engine: Engine, bias: Array = None) -> Plan:
    window = conv.window
    multiply = w.multiplier(conv.weight_matrix(w.weights), bias, window.tap_count)

    def run(x: Operand) -> Array:
        x, fill = as_integers(x), 0
        if conv.pad_value and window.reads_padding and x.shape[0]:
            x, fill = _padded(x, conv.pad_value)
        return convolved(x, multiply, window, conv, w.shape[0], fill)

    return Plan(w.kernel, run)
