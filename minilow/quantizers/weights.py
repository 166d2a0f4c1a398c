"""Quantisers with a scale that is read off the tensor. Scales are constants in backward."""

from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from minilow.cuda import Array, get_array_module
from minilow.kernels import BitMatrix, IntMatrix, pack
from minilow.kernels.bits import compare
from minilow.kernels.layout import vector, working
from minilow.kernels.number_format import NumberFormat
from minilow.kernels.ops import binarizers, rounding
from minilow.kernels.reference.rounding import Levels
from minilow.quantizers.base import Backward, Quantizer, may_encode, straight_through
from minilow.quantizers.levels import MAX_BITS, MAX_CODE_BITS, SIGNS, current, has_codes, span_of
from minilow.utils.arguments import choice, integer
from minilow.utils.arrays import spans_leading_axes, widen

_ONE = np.ones(1, np.float32)


def _scaled_signs(x: Array, per_row: bool) -> Array:
    alpha = binarizers.mean_magnitude(x, per_row)
    return binarizers.binarize(x, 0, True, -alpha, alpha, 0 if per_row else None)


def _scaled_bits(x: Array, per_row: bool) -> BitMatrix:
    alpha = binarizers.mean_magnitude(x, per_row).astype(np.float32, copy=False)
    return pack(x, zero=-1).with_scale(alpha.reshape(-1, *[1] * (x.ndim - 2)))


def _round_to_grid(z: Array, bits: int) -> Array:
    return get_array_module(z).rint(z * (2**bits - 1)) / (2**bits - 1)


def _grid_codes(z: Array, bits: int) -> IntMatrix:
    """Return the numerators of `_round_to_grid`, for z clamped to [0, 1]."""
    return rounding.to_codes(z, Levels(0, 2**bits - 1, gain=2**bits - 1))


def _single(value: Array | float, like: IntMatrix) -> Array:
    """Return one number as the scale or the zero of all the rows."""
    return vector(value, 1, like.like).reshape((1,) * (like.ndim - 1))


def _nonzero(divisor: Array) -> Array:
    return divisor + (divisor == 0)


def _squashed(x: Array) -> Array:
    """Return DoReFa's weights before rounding, from 0 to 1."""
    t = get_array_module(x).tanh(widen(x))
    return t / (2 * _nonzero(abs(t).max())) + 0.5 if x.size else t


class XNOR(Quantizer, name="XNOR"):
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

    def _number_format(self, dtype: DTypeLike) -> NumberFormat:
        return NumberFormat("bits", 1, -1, 1, scale_from="absmean", block="channel")


class DoReFa(Quantizer, name="DoReFa"):
    """The weights of DoReFa-Net (Zhou et al. 2016). `bits` includes the sign.

    With one bit: α·sign(x), with α = mean|x| over the tensor; 0 counts as negative, and the gradient passes
    straight through. With k bits: 2·q(tanh(x)/(2·max|tanh x|) + ½) − 1, where q rounds to a multiple of
    1/(2ᵏ − 1), ties to even; the gradient is that formula's with q as the identity. Zeros stay finite, and a
    NaN makes the tensor NaN. Up to 8 bits, products run on the bit or the integer kernels.
    """

    _stored = ("bits",)

    def __init__(self, bits: int = 1) -> None:
        self.bits = integer("bits", bits, 1, MAX_BITS)

    def _settings(self) -> dict[str, int]:
        return {"bits": self.bits}

    def quantize(self, x: Array) -> Array:
        if self.bits == 1 or not x.size:
            return _scaled_signs(x, per_row=False)
        return (2 * _round_to_grid(_squashed(x), self.bits) - 1).astype(x.dtype)

    def gradient(self, x: Array, g: Array) -> Array:
        if self.bits == 1 or not x.size:
            return g
        t = get_array_module(x).tanh(widen(x))
        return (g * (1 - t * t) / _nonzero(abs(t).max())).astype(g.dtype)

    def encode(self, x: Array) -> BitMatrix | IntMatrix | None:
        if self.bits == 1:
            return _scaled_bits(x, per_row=False) if may_encode(self) else None
        if not (has_codes(self.bits, x) and may_encode(self)):
            return None
        n, y = 2**self.bits - 1, _grid_codes(_squashed(x), self.bits)
        return IntMatrix.unchecked(y.codes, y.span, _single(2 / n, y), _single(n / 2, y), y.nan_flags)

    def quantize_with_backward(self, x: Array, axis: int | None) -> tuple[Any, Backward]:
        value, backward = super().quantize_with_backward(x, axis)
        return value, straight_through if self.bits == 1 else backward

    def _number_format(self, dtype: DTypeLike) -> NumberFormat:
        if self.bits == 1:
            return NumberFormat("bits", 1, -1, 1, scale_from="absmean")
        return NumberFormat("integers", self.bits, 0, 2**self.bits - 1, scale_from="other")


class DoReFaActivation(Quantizer, name="DoReFaActivation"):
    """The activations of DoReFa-Net: x clamped to [0, 1] and rounded to a multiple of 1/(2^bits − 1).

    Ties go to even, and NaN stays NaN. There is no sign bit. The gradient is g where 0 ≤ x ≤ 1, else 0.
    With one bit it is [x > ½], and runs on the bit kernels; with up to 8, on the integer ones.
    """

    granularity = "element"
    _stored = ("bits",)

    def __init__(self, bits: int) -> None:
        self.bits = integer("bits", bits, 1, MAX_BITS)

    def _settings(self) -> dict[str, int]:
        return {"bits": self.bits}

    def quantize(self, x: Array) -> Array:
        return _round_to_grid(get_array_module(x).clip(widen(x), 0, 1), self.bits).astype(x.dtype)

    def gradient(self, x: Array, g: Array) -> Array:
        return get_array_module(x).where((x >= 0) & (x <= 1), g, 0).astype(g.dtype, copy=False)

    def encode(self, x: Array) -> BitMatrix | IntMatrix | None:
        if not ((self.bits == 1 or has_codes(self.bits, x)) and may_encode(self)):
            return None
        if self.bits > 1:
            y = _grid_codes(x, self.bits)
            return y.with_scale(_single(1 / (2**self.bits - 1), y))
        x = working(x)
        return compare(x, vector(0.5, x.shape[-1], x), True, False)[0]

    def _number_format(self, dtype: DTypeLike) -> NumberFormat:
        top = 2**self.bits - 1
        format = NumberFormat("integers", self.bits, 0, top, gain=top)
        return format._replace(threshold=0.5, strict=True) if self.bits == 1 else format


class Ternary(Quantizer, name="Ternary"):
    """α times −1, 0 or 1, with one α for the tensor. Products run on the integer kernels.

    Zeros give zeros, and a NaN makes the tensor NaN. The gradient passes straight through.

    Args:
        method: 'twn' is α·sign(x) where |x| > Δ = 0.7·mean|x|, else 0, and α is the mean of the magnitudes
            above Δ (Ternary Weight Networks: Li and Liu 2016). 'absmean' is α·clamp(round(x/α), −1, 1), ties
            to even, with α = mean|x| (BitNet b1.58: Ma et al. 2024).
    """

    bits = 2
    _stored = ("method",)

    def __init__(self, method: str = "twn") -> None:
        self.method = choice("method", method, ("twn", "absmean"))

    def _settings(self) -> dict[str, str]:
        return {} if self.method == "twn" else {"method": self.method}

    def quantize(self, x: Array) -> Array:
        if self.method == "absmean":
            return rounding.to_values(x, Levels(-1, 1), binarizers.mean_magnitude(widen(x), per_row=False))
        alpha, kept = _above_threshold(x)
        return (alpha * get_array_module(x).sign(x) * kept).astype(x.dtype)

    def encode(self, x: Array) -> IntMatrix | None:
        if not (has_codes(2, x) and may_encode(self)):
            return None
        if self.method == "absmean":
            return rounding.to_codes(x, Levels(-1, 1), binarizers.mean_magnitude(widen(x), per_row=False))
        alpha, kept = _above_threshold(x)
        y = rounding.to_codes(x * kept, SIGNS)
        return y.with_scale(_single(alpha, y))

    def _number_format(self, dtype: DTypeLike) -> NumberFormat:
        return NumberFormat(
            "integers", 2, -1, 1, scale_from="absmean" if self.method == "absmean" else "other"
        )


def _above_threshold(x: Array) -> tuple[Array, Array]:
    """Return the α of Ternary Weight Networks, and where |x| > Δ."""
    size = abs(widen(x))
    kept = size > 0.7 * size.sum(dtype=np.float64) / max(x.size, 1)
    alpha = (size * kept).sum(dtype=np.float64) / _nonzero(get_array_module(x).count_nonzero(kept))
    return alpha.astype(size.dtype), kept


class Integer(Quantizer, name="Integer"):
    """Symmetric integers: s·round(x/s), ties to even, with s = max|x|/(2^(bits − 1) − 1).

    `bits`, at least 2, includes the sign. Nothing overflows; zeros give zeros, and a NaN or an infinity makes
    NaN of all that shares its s. The gradient passes straight through. Up to 8 bits, products run on the
    integer kernels.

    Args:
        scaling: The maximum is taken over the 'tensor', over each slice along axis 0 ('channel'), or over the
            last axis alone ('token'), which in a layer is the contracted one.
        rounding: 'rne', or 'stochastic', which is unbiased, and is 'rne' in evaluation.
    """

    _stored = ("bits", "scaling")

    def __init__(self, bits: int, scaling: str = "tensor", *, rounding: str = "rne") -> None:
        self.bits = integer("bits", bits, 2, MAX_BITS)
        self.scaling: Any = choice("scaling", scaling, ("tensor", "channel", "token"))
        self.granularity = "tensor" if scaling == "tensor" else "channel"  # a token lies within one sample
        if scaling == "token":
            self.channels_at = -1
        self.rounding = choice("rounding", rounding, ("rne", "stochastic"))

    def _settings(self) -> dict[str, int | str]:
        random = {"rounding": self.rounding} if self.rounding == "stochastic" else {}
        return {"bits": self.bits, "scaling": self.scaling, **random}

    def _grid(self, x: Array) -> tuple[Levels, Array, int]:
        """Return the levels, the steps, which are 0 for zeros, and the key of the draws."""
        levels, key = current(span_of(self.bits, signed=True, narrow=True), self.rounding)
        axes = max(x.ndim - 1, 0) if self.scaling == "token" else self.scaling == "channel"
        return levels, rounding.peaks(x, axes) / levels.high, key

    def quantize(self, x: Array) -> Array:
        levels, step, key = self._grid(x)
        if not levels.rounding:  # the formula has no clamp, and at 24 bits a quotient may round past the end
            levels = Levels(-(2**MAX_BITS), 2**MAX_BITS)
        return rounding.to_values(x, levels, step, key=key)

    def encode(self, x: Array) -> IntMatrix | None:
        if not (has_codes(self.bits, x) and may_encode(self)):
            return None
        levels, step, key = self._grid(x)
        return rounding.to_codes(x, levels, step, key=key)

    def _is_scale_free(self) -> bool:
        unchanged = type(self) is Integer and "encode" not in vars(self) and may_encode(self)
        return unchanged and self.bits <= MAX_CODE_BITS

    def _encode_product(self, x: Array, outer: Array, inner: Array, absmax: Array) -> IntMatrix | None:
        if type(x) is not np.ndarray or x.dtype != np.float32:
            return None
        outer = _ONE if outer is None else outer
        inner = _ONE if inner is None else inner
        if not (x.size and x.ndim > 1 and spans_leading_axes(outer, x) and inner.size == inner.shape[-1]):
            return None
        if not (self._is_scale_free() and self.scaling == "tensor" and self.channels_at is None):
            return None
        levels, key = current(span_of(self.bits, signed=True, narrow=True), self.rounding)
        return rounding.product_codes(x, outer, inner, absmax, levels, key)

    def _number_format(self, dtype: DTypeLike) -> NumberFormat:
        span = span_of(self.bits, signed=True, narrow=True)
        return NumberFormat("integers", self.bits, *span, scale_from="absmax", block=self.scaling)


class MinMax(Quantizer, name="MinMax"):
    """Bytes that span the tensor's own range and 0, as in ONNX's DynamicQuantizeLinear.

        s = (max(x, 0) − min(x, 0))/255      z = round(−min(x, 0)/s)      y = s·(clamp(round(x/s) + z) − z)

    The clamp is to [0, 255], and ties go to even. Zeros give zeros, and a NaN or an infinity makes the tensor
    NaN. The gradient passes straight through, and products run on the integer kernels.
    """

    bits = 8

    def _grid(self, x: Array) -> tuple[Array, Levels, Array, Array]:
        """Return x rounded to whole steps, the levels, s and z."""
        xp = get_array_module(x)
        values = widen(x) if x.size else xp.zeros(1, np.float32)
        least = xp.minimum(values.min(), 0).reshape(1)
        step = (xp.maximum(values.max(), 0) - least) / 255
        zero = xp.rint(-least / _nonzero(step))
        return rounding.to_multiples(x, step), Levels(0, 255), step, xp.where(xp.isnan(zero), 0, zero)

    def quantize(self, x: Array) -> Array:
        return rounding.to_values(*self._grid(x))

    def encode(self, x: Array) -> IntMatrix | None:
        return rounding.to_codes(*self._grid(x)) if has_codes(self.bits, x) and may_encode(self) else None

    def _number_format(self, dtype: DTypeLike) -> NumberFormat:
        return NumberFormat("integers", self.bits, 0, 255, scale_from="other", zero_point="after")
