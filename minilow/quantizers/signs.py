"""The sign and step functions, with their surrogate gradients."""

from collections.abc import Callable
from typing import Any

from numpy.typing import DTypeLike

from minilow.cuda import Array, get_array_module
from minilow.kernels import BitMatrix, IntMatrix, pack
from minilow.kernels.bits import apply_mask, compare
from minilow.kernels.layout import move_axis
from minilow.kernels.number_format import NumberFormat
from minilow.kernels.ops import binarizers, rounding
from minilow.kernels.ops.fused_norm import Normalized
from minilow.quantizers.base import Backward, Quantized, Quantizer, may_encode, straight_through
from minilow.quantizers.levels import SIGNS, has_codes
from minilow.utils.arguments import choice, real

Surrogate = str | Callable[[Array], Array]

_FIXED_CLIPS = {"identity": None, "clip": 1, "linear": 1, "quadratic": 1}
_DEFAULT_CLIPS = {"exp": 4, "gaussian": 1, "sech2": 4}


class _TwoLevel(Quantizer):
    bits = 1
    bounds = (-1.0, 1.0)
    granularity = "element"
    _low: int  # the value of a negative input
    _zeros: tuple[int, ...]

    def __init__(self, surrogate: Surrogate, clip: float | None, zero: int) -> None:
        if not callable(surrogate):
            choice("surrogate", surrogate, [*_FIXED_CLIPS, *_DEFAULT_CLIPS])
        if clip is not None and real("clip", clip) <= 0:
            raise ValueError(f"clip must be positive, got {clip}")
        if isinstance(surrogate, str) and clip is not None and clip != _FIXED_CLIPS.get(surrogate, clip):
            raise ValueError(
                f"clip is fixed at {_FIXED_CLIPS[surrogate]} for the {surrogate!r} surrogate, got {clip}"
            )
        self.surrogate, self.clip, self.zero = surrogate, clip, int(choice("zero", zero, self._zeros))
        if self.zero not in (1, self._low):
            self.bits = 2

    def quantize(self, x: Array) -> Array:
        if self.bits == 2:
            return (binarizers.binarize(x, 0, False, 0, 1) + binarizers.binarize(x, 0, True, -1, 0))[...]
        return binarizers.binarize(x, 0, self.zero != 1, self._low, 1)

    def gradient(self, x: Array, g: Array) -> Array:
        slope = (1 - self._low) / 2
        if callable(self.surrogate):
            limited = x if self.clip is None else get_array_module(x).clip(x, -self.clip, self.clip)
            return (g * (slope * self.surrogate(limited))).astype(g.dtype, copy=False)
        return binarizers.surrogate(x, g, self.surrogate, reach(self.surrogate, self.clip), slope)

    def encode(self, x: Array) -> BitMatrix | IntMatrix | None:
        if self.bits == 2 and has_codes(2, x) and may_encode(self):
            return rounding.to_codes(x, SIGNS)
        if self.bits != 1 or not may_encode(self):
            return None
        return pack(x, zero=self.zero, signed=self._low < 0)

    def quantize_with_backward(self, x: Array, axis: int | None) -> tuple[Any, Backward]:
        sloped = straight_through if self._low else _halved
        if self.surrogate == "clip" and self.bits == 1 and axis is not None:
            # Two bits per element, from one pass, are all that backward needs.
            bits, mask = compare(move_axis(x, axis, -1), None, self.zero != 1, self._low < 0, with_mask=True)
            return bits, lambda g: sloped(move_axis(apply_mask(mask, move_axis(g, axis, -1)), -1, axis))
        value, backward = super().quantize_with_backward(x, axis)
        if self.surrogate == "identity":
            return value, sloped
        if callable(self.surrogate) or axis is None:
            return value, backward
        settings = self.surrogate, reach(self.surrogate, self.clip), (1 - self._low) / 2
        return value, lambda g: (binarizers.surrogate(x, g, *settings, overwrite=True),)

    def _takes_normalized(self, x: Normalized) -> bool:
        return self.surrogate == "clip" and self._low < 0 and self.zero == 1 and not x.is_clamped

    def _encode_normalized(self, x: Normalized) -> Quantized | None:
        bits = x.to_signs()
        return None if bits is None else Quantized(bits, lambda g: (x.masked(g, (-1, 1)),))

    def _number_format(self, dtype: DTypeLike) -> NumberFormat:
        if self.bits == 2:
            return NumberFormat("integers", 2, -1, 1, "outwards", scale_from="other")
        return NumberFormat("bits", 1, self._low, 1, threshold=0.0, strict=self.zero != 1)


def reach(surrogate: str, clip: float | None) -> float:
    """Return the |x| beyond which a named surrogate stays as it is."""
    return clip or _DEFAULT_CLIPS.get(surrogate, 1)


def _halved(g: Array) -> tuple[Any, ...]:
    return (g * 0.5,)


class Sign(_TwoLevel, name="Sign"):
    """−1 below zero and +1 above it, as in BinaryNet (Courbariaux et al. 2016). NaN stays NaN.

    The gradient is g·f(a) with a = min(|x|, clip):

        surrogate   f(a)          clip
        identity    1             none
        clip        [|x| ≤ 1]     1, fixed
        linear      2(1 − a)      1, fixed
        quadratic   1.5(1 − a²)   1, fixed
        exp         2·exp(−a)     4 by default
        gaussian    2·exp(−a²)    1 by default
        sech2       2/cosh²(a)    4 by default

    Args:
        surrogate: One of those names, or a function from the array x to the slope at each element.
        clip: Limits the argument, not the result: the last three stay at f(clip) for large |x|.
        zero: The value at 0 and −0.0: 1, −1 or 0. With 0 there are three values, so `bits` is 2 and products
            run on the integer kernels.
    """

    _low = -1
    _zeros = (1, -1, 0)
    _stored = ("zero",)

    def __init__(self, surrogate: Surrogate = "clip", clip: float | None = None, zero: int = 1) -> None:
        super().__init__(surrogate, clip, zero)


class Step(_TwoLevel, name="Step"):
    """0 below zero and 1 above it; `zero`, 0 or 1, is the value at 0 and −0.0. NaN stays NaN.

    It is (sign + 1)/2, so the gradient is half that of `Sign` with the same `surrogate` and `clip`.
    """

    _low = 0
    _zeros = (0, 1)
    _stored = ("zero",)

    def __init__(self, surrogate: Surrogate = "clip", clip: float | None = None, zero: int = 0) -> None:
        super().__init__(surrogate, clip, zero)
