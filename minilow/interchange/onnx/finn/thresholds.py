"""The least sum that gives each code. Bisection finds it, so every tie falls as in the frozen model."""

from collections.abc import Callable

import numpy as np

from minilow.inference.graph.bisection import first_passing, floats_at
from minilow.interchange.onnx.finn.activations import LIMIT, Activation
from minilow.interchange.onnx.finn.coding import Coding, Matrix, type_span
from minilow.kernels.operand import Span

_EXACT = 2**24  # float32, in which FINN holds thresholds, has the integers up to this


def on_input(activation: Activation, coding: Coding) -> np.ndarray:
    """Return (channels, codes − 1) thresholds on the model's input, which is bytes or floats."""
    if span := activation.input_span:
        return _least(activation, coding, lambda x: x, span).astype(np.float32)
    # Floats are searched by their places in the order of all float32 values.
    last = int(np.float32(LIMIT).view(np.int32))
    places = _least(activation, coding, floats_at, (-last, last))
    return floats_at(places)


def on_sums(activation: Activation, coding: Coding, source: Matrix) -> np.ndarray:
    """Return (channels, codes − 1) thresholds on FINN's sums for the layer before."""
    assert activation.source is not None
    offset = activation.spread(source.offset)
    factor = activation.spread(source.factor)
    least = _least(activation, coding, lambda sums: offset + factor * sums, (-source.bound, source.bound))
    is_out_of_reach = abs(least) >= source.bound
    activation.source.node.require(
        ((abs(least) <= _EXACT) | is_out_of_reach).all(),
        "its thresholds pass 2²⁴, beyond which FINN rounds them. Use fewer bits or fewer inputs",
    )
    return least.astype(np.float32)


def in_two_steps(table: np.ndarray) -> tuple[np.ndarray, Span, np.ndarray]:
    """Split thresholds of (channels, pixels, codes − 1), for where one comparison cannot give the codes.

    Return thresholds for each channel, which give a sum's rank among all of the channel's; the span of those
    ranks; and thresholds on the ranks, in the shape of `table`.
    """
    distinct = [np.unique(channel) for channel in table]
    span = type_span((0, max(map(len, distinct))))
    on_values = np.stack([np.pad(row, (0, span[1] - len(row)), "edge") for row in distinct])
    on_ranks = np.stack([np.searchsorted(row, channel) + 1 for row, channel in zip(distinct, table)])
    return on_values, span, on_ranks.astype(np.float32)


def _least(
    activation: Activation, coding: Coding, value: Callable[[np.ndarray], np.ndarray], span: Span
) -> np.ndarray:
    """Return the least integers of `span` whose `value` reaches each code, or else one more than its last."""
    wanted = np.arange(*coding.span)[:, None] + 1

    def passes(integers: np.ndarray) -> np.ndarray:
        return coding.codes(activation.integers(value(integers))) >= wanted

    shape = (len(wanted), activation.channels)
    return first_passing(passes, np.full(shape, span[0] - 1), np.full(shape, span[1] + 1)).T
