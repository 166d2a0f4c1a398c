"""How many values lie beyond a quantiser's range."""

import numpy as np

from minilow.cuda import Array, get_array_module
from minilow.kernels.layout import working
from minilow.kernels.ops import rounding
from minilow.kernels.reference.rounding import Levels
from minilow.quantizers.base import Quantizer
from minilow.quantizers.fixed import Fixed
from minilow.quantizers.formats import Float
from minilow.quantizers.learned import LearnedInteger
from minilow.quantizers.weights import DoReFaActivation


def count_clipped(quantizer: Quantizer | None, x: Array) -> int | None:
    """Return how many values of x overflow, or None unless the range is one that is fixed beforehand."""
    x, xp = working(x), get_array_module(x)
    if isinstance(quantizer, LearnedInteger):
        (low, high), scales = quantizer.span, (quantizer._steps(), quantizer.zero_point)
        held, free = (rounding.to_values(x, Levels(low - n, high + n), *scales) for n in (0, 1))
        outside = abs(free - held) > 0
    elif isinstance(quantizer, Fixed):
        outside = (quantizer._where_in_range(x, xp.ones_like(x)) == 0) & ~xp.isnan(x)
    elif isinstance(quantizer, DoReFaActivation):
        outside = (x < 0) | (x > 1)
    elif isinstance(quantizer, Float) and quantizer.scaling is None:
        outside = abs(x) > np.float32(quantizer._format().largest)
    else:
        return None
    return int(xp.count_nonzero(outside))
