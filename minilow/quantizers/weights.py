"""Quantisers with a scale that is read off the tensor. Scales are constants in backward."""

from typing import Any

import numpy as np

from minilow.cuda import Array, get_array_module
from minilow.kernels import BitMatrix, binarizers, pack
from minilow.kernels.bits import compare
from minilow.kernels.layout import vector, working
from minilow.quantizers.base import Backward, Quantizer, may_encode, straight_through
from minilow.utils.arguments import choice, integer
from minilow.utils.arrays import widen

MAX_BITS = 24  # float32 holds no more levels


def _scaled_signs(x: Array, per_row: bool) -> Array:
    alpha = binarizers.mean_magnitude(x, per_row)
    return binarizers.binarize(x, 0, True, -alpha, alpha, 0 if per_row else None)


def _scaled_bits(x: Array, per_row: bool) -> BitMatrix:
    return pack(x, zero=-1).scaled(binarizers.mean_magnitude(x, per_row).reshape(-1, *[1] * (x.ndim - 2)))


def _round_to_grid(z: Array, bits: int) -> Array:
    return get_array_module(z).rint(z * (2**bits - 1)) / (2**bits - 1)


def _nonzero(divisor: Array) -> Array:
    return divisor + (divisor == 0)


class XNOR(Quantizer):
    """α·sign(x), with α = mean|x| over each slice along axis 0, as in XNOR-Net (Rastegari et al. 2016).

    0 and −0.0 count as negative, a slice of zeros gives zeros, and a NaN makes its slice NaN. The gradient
    passes straight through.
    """

    bits = 1
    granularity = "channel"

    def quantize(self, x: Array) -> Array:
        return _scaled_signs(x, per_row=x.ndim > 0)

    def encode(self, x: Array) -> BitMatrix | None:
        return _scaled_bits(x, per_row=True) if may_encode(self) else None


class DoReFa(Quantizer):
    """The weights of DoReFa-Net (Zhou et al. 2016). `bits` includes the sign.

    With one bit: α·sign(x), with α = mean|x| over the tensor; 0 counts as negative, and the gradient passes
    straight through. With k bits: 2·q(tanh(x)/(2·max|tanh x|) + ½) − 1, where q rounds to a multiple of
    1/(2ᵏ − 1), ties to even; the gradient is that formula's with q as the identity. Zeros stay finite, and a
    NaN makes the tensor NaN.
    """

    def __init__(self, bits: int = 1) -> None:
        self.bits = integer("bits", bits, 1, MAX_BITS)

    def _settings(self) -> dict[str, int]:
        return {"bits": self.bits}

    def quantize(self, x: Array) -> Array:
        if self.bits == 1 or not x.size:
            return _scaled_signs(x, per_row=False)
        t = get_array_module(x).tanh(widen(x))
        return (2 * _round_to_grid(t / (2 * _nonzero(abs(t).max())) + 0.5, self.bits) - 1).astype(x.dtype)

    def gradient(self, x: Array, g: Array) -> Array:
        if self.bits == 1 or not x.size:
            return g
        t = get_array_module(x).tanh(widen(x))
        return (g * (1 - t * t) / _nonzero(abs(t).max())).astype(g.dtype)

    def encode(self, x: Array) -> BitMatrix | None:
        return _scaled_bits(x, per_row=False) if self.bits == 1 and may_encode(self) else None

    def quantize_with_backward(self, x: Array, axis: int | None) -> tuple[Any, Backward]:
        value, backward = super().quantize_with_backward(x, axis)
        return value, straight_through if self.bits == 1 else backward


class DoReFaActivation(Quantizer):
    """The activations of DoReFa-Net: x clamped to [0, 1] and rounded to a multiple of 1/(2^bits − 1).

    Ties go to even, and NaN stays NaN. There is no sign bit. The gradient is g where 0 ≤ x ≤ 1, else 0.
    With one bit it is [x > ½], and runs on the bit kernels.
    """

    granularity = "element"

    def __init__(self, bits: int) -> None:
        self.bits = integer("bits", bits, 1, MAX_BITS)

    def _settings(self) -> dict[str, int]:
        return {"bits": self.bits}

    def quantize(self, x: Array) -> Array:
        return _round_to_grid(get_array_module(x).clip(widen(x), 0, 1), self.bits).astype(x.dtype)

    def gradient(self, x: Array, g: Array) -> Array:
        return get_array_module(x).where((x >= 0) & (x <= 1), g, 0).astype(g.dtype, copy=False)

    def encode(self, x: Array) -> BitMatrix | None:
        if self.bits != 1 or not may_encode(self):
            return None
        x = working(x)
        return compare(x, vector(0.5, x.shape[-1], x), True, False)[0]


class Ternary(Quantizer):
    """α·sign(x) where |x| > Δ, else 0, as in Ternary Weight Networks (Li and Liu 2016).

    Δ = 0.7·mean|x|, and α is the mean of the magnitudes above Δ. Zeros give zeros, and a NaN makes the tensor
    NaN. The gradient passes straight through.
    """

    bits = 2

    def quantize(self, x: Array) -> Array:
        xp, size = get_array_module(x), abs(widen(x))
        kept = size > 0.7 * size.sum(dtype=np.float64) / max(x.size, 1)
        alpha = (size * kept).sum(dtype=np.float64) / _nonzero(kept.sum())
        return (alpha.astype(size.dtype) * xp.sign(x) * kept).astype(x.dtype)


class Integer(Quantizer):
    """Symmetric integers: s·round(x/s), ties to even, with s = max|x|/(2^(bits − 1) − 1).

    `bits`, at least 2, includes the sign. The maximum is taken over the 'tensor' or over each slice along
    axis 0 ('channel'), so nothing overflows; zeros give zeros, and a NaN spreads as far as the maximum does.
    The gradient passes straight through.
    """

    def __init__(self, bits: int, scaling: str = "tensor") -> None:
        self.bits = integer("bits", bits, 2, MAX_BITS)
        self.granularity = self.scaling = choice("scaling", scaling, ("tensor", "channel"))

    def _settings(self) -> dict[str, int | str]:
        return {"bits": self.bits, "scaling": self.scaling}

    def quantize(self, x: Array) -> Array:
        if not x.size:
            return x
        values, axes = widen(x), tuple(range(self.scaling == "channel", x.ndim))
        step = _nonzero(abs(values).max(axis=axes, keepdims=True) / (2 ** (self.bits - 1) - 1))
        return (step * get_array_module(x).rint(values / step)).astype(x.dtype)
