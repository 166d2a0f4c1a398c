"""How many values lie beyond a quantiser's range."""

import numpy as np

from minilow.cuda import Array, get_array_module
from minilow.kernels.layout import working
from minilow.kernels.number_format import FLOAT32
from minilow.kernels.ops import rounding
from minilow.kernels.reference.rounding import Levels
from minilow.quantizers.base import Quantizer
from minilow.quantizers.stored import format_of


def count_clipped(quantizer: Quantizer | None, x: Array) -> int | None:
    """Return how many values of x overflow, or None unless the range is one that is fixed beforehand."""
    format, x, xp = format_of(quantizer), working(x), get_array_module(x)
    if format is FLOAT32 or format.kind == "bits" or format.scale_from != "fixed":
        return None
    if format.steps:  # what rounds to the last integer is not clipped
        steps = xp.asarray(format.steps, np.float32)
        zeros = xp.asarray(format.zeros, np.int32) if format.zeros else None
        low, high, mode, *_ = format.levels
        held, free = (rounding.to_values(x, Levels(low - n, high + n, mode), steps, zeros) for n in (0, 1))
        outside = abs(free - held) > 0
    else:
        outside = (x < np.float32(format.low / format.gain)) | (x > np.float32(format.high / format.gain))
    return int(xp.count_nonzero(outside))
