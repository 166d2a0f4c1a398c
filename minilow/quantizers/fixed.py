"""Fixed point."""

from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from minilow.cuda import Array, get_array_module
from minilow.kernels import IntMatrix
from minilow.kernels.layout import working
from minilow.kernels.number_format import NumberFormat
from minilow.kernels.ops import rounding
from minilow.kernels.reference.formats import ROUNDINGS
from minilow.kernels.reference.rounding import Levels
from minilow.quantizers.base import Quantizer, may_encode
from minilow.quantizers.levels import MAX_BITS, current, fixed_rule, has_codes, span_of
from minilow.utils.arguments import choice, integer

MAX_FRACTION_BITS = 64


class Fixed(Quantizer, name="Fixed"):
    """Fixed point: 2⁻ᶠ·clamp(round(x·2ᶠ), lo, hi), with f = `fraction_bits`, which may be negative.

    `bits` includes the sign: [lo, hi] is [−2^(bits − 1), 2^(bits − 1) − 1], or [0, 2^bits − 1] unless
    `signed`. NaN stays NaN. The gradient is g, and 0 where the clamp changed the rounded value; for that,
    stochastic rounding counts as 'rne'. Up to 8 bits, products run on the integer kernels.

    Args:
        rounding: Any of `Q.Float`'s. The default is to nearest, with ties to even.
        overflow: 'saturate' clamps. 'wrap' keeps the low bits, as two's complement does, and passes all of
            the gradient; an infinite x·2ᶠ has no such bits, and gives NaN.

    Attributes:
        span: (lo, hi).
    """

    granularity = "element"
    _stored = ("bits", "fraction_bits", "signed", "rounding", "overflow")

    def __init__(
        self,
        bits: int,
        fraction_bits: int,
        *,
        signed: bool = True,
        rounding: str = "rne",
        overflow: str = "saturate",
    ) -> None:
        self.signed = bool(choice("signed", signed, (False, True)))
        self.bits = integer("bits", bits, 1 + self.signed, MAX_BITS)
        self.fraction_bits = integer("fraction_bits", fraction_bits, -MAX_FRACTION_BITS, MAX_FRACTION_BITS)
        self.rounding = choice("rounding", rounding, ROUNDINGS)
        self.overflow = choice("overflow", overflow, ("saturate", "wrap"))

    def _settings(self) -> dict[str, Any]:
        return {"bits": self.bits} | super()._settings()

    @property
    def span(self) -> tuple[int, int]:
        return span_of(self.bits, self.signed)

    def _step(self, x: Array) -> Array:
        return get_array_module(x).full(1, 2.0**-self.fraction_bits, np.float32)

    def quantize(self, x: Array) -> Array:
        levels, key = current(self.span, self.rounding, self.overflow == "wrap")
        return rounding.to_values(x, levels, self._step(x), key=key)

    def encode(self, x: Array) -> IntMatrix | None:
        if not (has_codes(self.bits, x) and may_encode(self)):
            return None
        levels, key = current(self.span, self.rounding, self.overflow == "wrap")
        return rounding.to_codes(x, levels, self._step(x), key=key)

    def gradient(self, x: Array, g: Array) -> Array:
        if self.overflow == "wrap":
            return g
        (low, high), step = self.span, self._step(x)
        wider = Levels(low - 1, high + 1, fixed_rule(self.rounding))
        return rounding.gradients(rounding.to_values(working(x), wider, step), g, Levels(low, high), step)[0]

    def _number_format(self, dtype: DTypeLike) -> NumberFormat:
        mode, wraps = ROUNDINGS[fixed_rule(self.rounding)], self.overflow == "wrap"
        return NumberFormat("integers", self.bits, *self.span, mode, wraps, steps=(2.0**-self.fraction_bits,))
