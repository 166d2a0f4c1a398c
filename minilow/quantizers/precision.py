"""Which quantiser a product applies to each of its operands and gradients."""

from __future__ import annotations

from dataclasses import dataclass, field

from minilow.quantizers.accumulator import Accumulator
from minilow.quantizers.activation import ActivationBinarizer
from minilow.quantizers.base import Quantizer, active
from minilow.quantizers.formats import BFP, Float
from minilow.quantizers.learned import LearnedInteger
from minilow.quantizers.levels import MAX_BITS
from minilow.quantizers.signs import Sign
from minilow.quantizers.weights import XNOR, DoReFa, Integer, Ternary
from minilow.utils.arguments import choice, integer

FORWARD_SLOTS = ("input", "weight", "output")
GRADIENT_SLOTS = ("grad_output", "grad_input", "grad_weight", "grad_sums")
SLOTS = FORWARD_SLOTS + GRADIENT_SLOTS


@dataclass(frozen=True, repr=False)
class Precision:
    """The number formats of a linear, convolutional or recurrent product. Each is a quantiser or None.

    Forward is y = output(input(x) · weight(W) + b). Backward quantises the incoming gradient once with
    `grad_output`, multiplies it by the forward's quantised operands, applies their quantisers' gradients, and
    quantises the results with `grad_input` and `grad_weight`. The bias and its gradient are never quantised.

    `accumulate` is 'fast', or 'ordered' for one float32 fused multiply-add per term in a fixed order, which
    gives the same bits on every CPU and GPU; or a `Q.Accumulator`, for integer sums of a narrow width.

    `grad_sums` makes both backward products integer ones. With y = a·w·S, for the integer sum S and the
    scales a of the input's row and w of the weight's channel, it rounds h = a·w·g after `grad_output`. Then
    gx = (h·W)/a and gW = (hᵀ·X)/w on the codes X and W. An operand without such a scale counts as having 1,
    and a scale of 0 as the greatest of the others. float64 operands are then rounded to float32 first.
    `gradient_bits=k` in the presets below is `grad_sums=Q.Integer(k, rounding="stochastic")`, and None or 32
    leaves the gradient in floats.
    """

    input: Quantizer | None = None
    weight: Quantizer | None = None
    output: Quantizer | None = None
    grad_output: Quantizer | None = None
    grad_input: Quantizer | None = None
    grad_weight: Quantizer | None = None
    accumulate: str | Accumulator = "fast"
    grad_sums: Quantizer | None = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        if not isinstance(self.accumulate, Accumulator) and self.accumulate not in ("fast", "ordered"):
            raise ValueError(
                f"accumulate must be one of 'fast', 'ordered' and a Q.Accumulator; got {self.accumulate!r}"
            )
        for slot in SLOTS:
            if not isinstance(quantizer := getattr(self, slot), Quantizer | None):
                raise TypeError(f"{slot} must be a quantiser such as Q.Sign(), or None; got {quantizer!r}")
        if self.grad_sums is not None and self.accumulate == "ordered":
            raise ValueError(
                f"grad_sums must be None under accumulate='ordered', got {self.grad_sums!r}: "
                "integer sums are the same on every machine without it"
            )

    @property
    def needs_integers(self) -> bool:
        """Whether the result depends on the operands' codes, so that float64 is encoded too."""
        return self.grad_sums is not None or self.accumulator is not None

    @property
    def accumulator(self) -> Accumulator | None:
        """The Accumulator in force. There is none while an operand's quantiser is switched off."""
        if isinstance(self.accumulate, str):
            return None
        return self.accumulate if all(active(q) is q for q in (self.input, self.weight)) else None

    def __repr__(self) -> str:
        settings = (f"{name}={value!r}" for name, value in vars(self).items() if value not in (None, "fast"))
        return f"Precision({', '.join(settings)})"

    @staticmethod
    def binary(*, gradient_bits: int | None = None) -> Precision:
        """Signs of inputs and weights, with the clipped straight-through gradient."""
        return Precision(input=Sign(), weight=Sign(), grad_sums=gradient_quantizer(gradient_bits))

    @staticmethod
    def xnor(*, gradient_bits: int | None = None) -> Precision:
        """XNOR weights, and inputs from an ActivationBinarizer."""
        return Precision(
            input=ActivationBinarizer(), weight=XNOR(), grad_sums=gradient_quantizer(gradient_bits)
        )

    @staticmethod
    def dorefa(*, gradient_bits: int | None = None) -> Precision:
        """One-bit DoReFa weights, and inputs from an ActivationBinarizer."""
        return Precision(
            input=ActivationBinarizer(), weight=DoReFa(), grad_sums=gradient_quantizer(gradient_bits)
        )

    @staticmethod
    def integer(weight_bits: int = 8, input_bits: int = 8, *, gradient_bits: int | None = None) -> Precision:
        """`Q.LearnedInteger` on both operands, to be trained or to go through `minilow.calibrate`.

        Weights have a symmetric range and a step per channel. Inputs have one step, and are unsigned if the
        first data are never negative.
        """
        weight = LearnedInteger(
            integer("weight_bits", weight_bits, 2, MAX_BITS), "channel", signed=True, narrow=True
        )
        inputs = LearnedInteger(integer("input_bits", input_bits, 2, MAX_BITS))
        return Precision(input=inputs, weight=weight, grad_sums=gradient_quantizer(gradient_bits))

    @staticmethod
    def bitnet(*, gradient_bits: int | None = None) -> Precision:
        """BitNet b1.58 (Ma et al. 2024): absmean ternary weights, and 8-bit inputs with a scale per token."""
        return Precision(Integer(8, "token"), Ternary("absmean"), grad_sums=gradient_quantizer(gradient_bits))

    @staticmethod
    def fp8(recipe: str) -> Precision:
        """A recipe of Intel's FP8 Emulation Toolkit. Gradients are not scaled, so train with loss scaling.

        recipe   weight                 input                 output      the three gradients
        e5m2     e5m2                   e5m2                  e5m2        e5m2, stochastic
        hybrid   e4m3, tensor-scaled    the same              the same    e5m2, stochastic
        e4m3     e4m3, channel-scaled   e4m3, tensor-scaled   none        none
        e3m4     e3m4, channel-scaled   e3m4, tensor-scaled   none        none
        """
        if choice("recipe", recipe, ("e5m2", "hybrid", "e4m3", "e3m4")) in ("e4m3", "e3m4"):
            return Precision(input=Float(recipe, scaling="tensor"), weight=Float(recipe, scaling="channel"))
        forward = Float("e5m2") if recipe == "e5m2" else Float("e4m3", scaling="tensor")
        backward = Float("e5m2", rounding="stochastic")
        return Precision(forward, forward, forward, backward, backward, backward)

    @staticmethod
    def bfp(
        mant_bits: int, scheme: str = "tiled", tile: int | None = None, rounding: str = "stochastic"
    ) -> Precision:
        """Hybrid block floating point: `Q.BFP` on the operands of all three products, which give floats.

        'tiled' gives the input, the weight and the incoming gradient squares of side `tile` (24 by default; 0
        is the whole tensor). 'per_sample' gives the input and the gradient one block per sample, and leaves
        the weight to `optimizers.BFPOptimizer`.
        """
        if choice("scheme", scheme, ("tiled", "per_sample")) == "tiled":
            tiles = BFP(mant_bits, "tile", tile, rounding)
            return Precision(input=tiles, weight=tiles, grad_output=tiles)
        if tile is not None:
            raise ValueError(f"tile goes with scheme='tiled', got tile={tile!r} with scheme='per_sample'")
        samples = BFP(mant_bits, rounding=rounding)
        return Precision(input=samples, grad_output=samples)


def gradient_quantizer(gradient_bits: int | None) -> Quantizer | None:
    """Return the `grad_sums` that the keyword `gradient_bits` stands for."""
    if gradient_bits is None or integer("gradient_bits", gradient_bits) == 32:
        return None
    if not 2 <= gradient_bits <= MAX_BITS:
        raise ValueError(
            f"gradient_bits must be from 2 to {MAX_BITS}, or 32 or None for floats, got {gradient_bits}"
        )
    return Integer(gradient_bits, rounding="stochastic")


def checked(precision: Precision | None) -> Precision | None:
    if not isinstance(precision, Precision | None):
        raise TypeError(f"precision must be a Precision or None, got {precision!r}")
    return precision
