"""What is known of a value before it is computed, and the limits on it in a frozen model."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from minilow.utils.arguments import require
from minilow.utils.lengths import Length, Shape

MAX_ELEMENTS = 2**30  # of one input or computed value, for each sample
MAX_AXES = 16
FLOATS = ("float16", "float32", "float64")
INTEGERS = tuple(f"{sign}int{width}" for sign in ("", "u") for width in (8, 16, 32, 64))
DTYPES = (*FLOATS, *INTEGERS, "bool")
ENCODED = "integers"  # the dtype of a weight that stays quantised, whose value is an Operand


class Spec(NamedTuple):
    """The shape and dtype of a value. A packed one is 'signs' (±1), 'steps' (0 and 1) or ENCODED.

    It reads like an array, so that one check serves both a forward pass and a shape rule.
    """

    shape: Shape
    dtype: str
    packed_axis: int | None = None

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int | Length:
        return math.prod(self.shape)


def checked_shape(shape: Sequence[int], limit: int) -> tuple[int, ...]:
    require(isinstance(shape, (list, tuple)) and len(shape) <= MAX_AXES, f"a shape may have {MAX_AXES} axes")
    lengths = tuple(shape)
    require(
        all(type(n) is int and n > 0 for n in lengths), f"a shape must hold positive integers, got {lengths}"
    )
    require(math.prod(lengths) <= limit, f"the shape {lengths} passes the limit of {limit} elements")
    return lengths
