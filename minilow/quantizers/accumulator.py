"""The width in which a product adds up its integers."""

from dataclasses import dataclass

from minilow.kernels.conv.convolution import Convolution
from minilow.kernels.matmul import accumulation
from minilow.kernels.matmul.products import Form
from minilow.kernels.operand import Operand
from minilow.utils.arguments import choice, integer


@dataclass(frozen=True)
class Accumulator:
    """A register of 2 to 32 `bits`, the sign among them, for `Precision(accumulate=...)`.

    The terms are the products of the operands' integers, with any zero points taken off. They are added in
    the order of `W.reshape(outputs, -1)`, and each partial sum is brought into [−2^(bits − 1), 2^(bits − 1) −
    1]. The scales and the bias come afterwards. The gradient ignores overflow, and NaN stays NaN.

    Both operands must be bits or integers of up to 8 bits, each with one scale for all the terms of a sum.
    Anything else raises a ValueError, as does a `pad_value` that is none of the input's levels. But while an
    operand's quantiser is switched off, as by `quantize_input = False`, the layer sums in floats.

    Args:
        overflow: 'wrap' keeps the low bits, as two's complement does, and 'saturate' clamps. In 8 bits, the
            terms 100, 100 and −100 give 100 and 27.
    """

    bits: int
    overflow: str = "wrap"

    def __post_init__(self) -> None:
        object.__setattr__(self, "bits", integer("bits", self.bits, 2, 32))
        choice("overflow", self.overflow, ("wrap", "saturate"))


def weights_for(accumulator: Accumulator | None, x: Operand, w: Operand, form: Form) -> Operand:
    """Return the operand that makes the forward product of x and w use the accumulator, if there is one."""
    if accumulator is None:
        return w
    pad_value = form.pad_value if isinstance(form, Convolution) else None
    return accumulation.accumulated(x, w, pad_value, accumulator.bits, accumulator.overflow == "saturate")
