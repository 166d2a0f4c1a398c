"""Which quantiser a product applies to each of its operands and gradients."""

from __future__ import annotations

from dataclasses import dataclass

from minilow.quantizers.activation import ActivationBinarizer
from minilow.quantizers.base import Quantizer
from minilow.quantizers.signs import Sign
from minilow.quantizers.weights import XNOR, DoReFa
from minilow.utils._arguments import choice

SLOTS = ("input", "weight", "output", "grad_output", "grad_input", "grad_weight")


@dataclass(frozen=True, repr=False)
class Precision:
    """The number formats of a linear, convolutional or recurrent product. Each is a quantiser or None.

    Forward is y = output(input(x) · weight(W) + b). Backward quantises the incoming gradient once with
    `grad_output`, multiplies it by the forward's quantised operands, applies their quantisers' gradients, and
    quantises the results with `grad_input` and `grad_weight`. The bias and its gradient are never quantised.

    `accumulate` is 'fast', or 'ordered' for one float32 fused multiply-add per term in a fixed order, which gives
    the same bits on every CPU and GPU.
    """

    input: Quantizer | None = None
    weight: Quantizer | None = None
    output: Quantizer | None = None
    grad_output: Quantizer | None = None
    grad_input: Quantizer | None = None
    grad_weight: Quantizer | None = None
    accumulate: str = "fast"

    def __post_init__(self) -> None:
        choice("accumulate", self.accumulate, ("fast", "ordered"))
        for slot in SLOTS:
            if not isinstance(quantizer := getattr(self, slot), Quantizer | None):
                raise TypeError(f"{slot} must be a quantiser such as Q.Sign(), or None; got {quantizer!r}")

    def __repr__(self) -> str:
        settings = (f"{name}={value!r}" for name, value in vars(self).items() if value not in (None, "fast"))
        return f"Precision({', '.join(settings)})"

    @staticmethod
    def binary() -> Precision:
        """Signs of inputs and weights, with the clipped straight-through gradient."""
        return Precision(input=Sign(), weight=Sign())

    @staticmethod
    def xnor() -> Precision:
        """XNOR weights, and inputs from an ActivationBinarizer."""
        return Precision(input=ActivationBinarizer(), weight=XNOR())

    @staticmethod
    def dorefa() -> Precision:
        """One-bit DoReFa weights, and inputs from an ActivationBinarizer."""
        return Precision(input=ActivationBinarizer(), weight=DoReFa())


def checked(precision: Precision | None) -> Precision | None:
    if not isinstance(precision, Precision | None):
        raise TypeError(f"precision must be a Precision or None, got {precision!r}")
    return precision
