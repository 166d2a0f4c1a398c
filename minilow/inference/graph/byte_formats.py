"""A format of 8 bits for the values that a model leaves as floats, such as the two sides of a shortcut.

Their ranges are inferred from the steps that the model has, since those were fitted to its data. An example
may be one sample or all zeros, so it counts only as far as it reaches the ends of those steps' ranges.
"""

from __future__ import annotations

import collections
import dataclasses
import math
from collections.abc import Sequence

import numpy as np

from minilow.inference.frozen import FrozenModel
from minilow.inference.graph.affine import FoldedWeights
from minilow.inference.graph.nodes import PRODUCTS, Graph, leaves
from minilow.inference.graph.propagation import InputFormat, format_before, requested_formats
from minilow.inference.graph.views import NodeView
from minilow.kernels.number_format import NumberFormat
from minilow.quantizers import stored
from minilow.quantizers.fitting import LEAST_STEP

MIDDLE = 128  # the code of 0 in a signed format
CLAMPS = ("ReLU", "Clip")
MOVES = ("MaxPooling2D", "Reshape", "Transpose", "Concat")
AVERAGES = ("Mean", "AveragePooling2D")
_HEADROOM = 1.5  # of a range over what the example reaches
_MOST_MARGIN = 8  # beyond which the example is too unlike the data to give a range by itself
_TOLERATED = 2  # times its range that the example may reach, since a few outliers do less harm clipped


def rounding_of(node: NodeView) -> NumberFormat:
    """Return the format in which a layer or a quantiser reads its first input."""
    return stored.format_of(stored.rebuild(node.settings.get("input") or node.settings.get("quantizer")))


def as_bytes(format: NumberFormat) -> NumberFormat | None:
    """Return a format with the same values as codes from 0 to 255, which differs at most at ties; or None."""
    nearest = format.rounding in ("rne", "rnaz", "rntz") and format.threshold is None
    if not (format.is_bytes and nearest) or format.wraps:
        return None
    shift = MIDDLE if format.low < 0 else 0
    return _format(format.low + shift, format.high + shift, format.scales.item(), format.zero + shift)


def _format(low: int, high: int, step: float, zero: int) -> NumberFormat:
    return NumberFormat("integers", 8, low, high, steps=(float(np.float32(step)),), zeros=(zero,))


def _reach(format: NumberFormat) -> float:
    """Return the magnitude that a quantiser's inputs reach. One with few levels clips its largest."""
    return format.peak * format.step * (255 / max(format.high - format.low, 1)) ** (1 / 3)


def measured_peaks(graph: Graph, nodes: list[NodeView], example: Sequence[np.ndarray]) -> dict[int, float]:
    """Return the greatest magnitude that the example gives the values around convolutions and sums."""
    around = [node for node in nodes if node.op in ("Convolution2D", "Add", *AVERAGES)]
    values = sorted({value for node in around for value in (*node.varying, node.result)})
    if not (example and values):
        return {}
    model = FrozenModel(dataclasses.replace(graph, outputs=values, classes=None, conditions=[]))
    peaks = np.zeros(len(values))
    for i in range(len(example[0])):
        results = model(*(x[i : i + 1] for x in example))
        peaks = np.maximum(peaks, [abs(y[np.isfinite(y)]).max(initial=0) for y in results])
    return dict(zip(values, peaks.tolist()))


def _input_format(node: NodeView) -> InputFormat:
    return "propagate" if node.op in CLAMPS + MOVES else as_bytes(rounding_of(node))


class ByteFormats:
    """Chooses formats, given the weights of the integer `layers` and any `measured_peaks`.

    Attributes:
        requested: The format of each value that all its readers round alike, which changes no result.
        formats: Those and the chosen ones. An output has none, and nor has a value that leads to no further
            layer or quantiser.
        readers: The nodes that read each value.
        unknown: The other values that have none, since nothing tells their range.
    """

    def __init__(
        self, graph: Graph, nodes: list[NodeView], layers: dict[int, FoldedWeights], peaks: dict[int, float]
    ) -> None:
        self.layers, self.peaks = layers, peaks
        self.rounds = {node: as_bytes(rounding_of(node)) for node in nodes}
        self.readers = collections.defaultdict(list)
        self.never_negative: set[int] = set()
        for node in nodes:
            for value in node.varying:
                self.readers[value].append(node)
            if self.is_never_negative(node):
                self.never_negative.add(node.result)
        self.margin = _HEADROOM * self.shortfall()
        outputs = set(leaves(graph.outputs))
        self.requested = requested_formats([(node, _input_format(node)) for node in nodes], outputs)
        self.formats = dict(self.requested)
        self.unknown: set[int] = set()
        before_layers: set[int] = set()
        for node in reversed(nodes):
            if node.result in before_layers and not (node.result in outputs or node.result in self.formats):
                if format := self.choose(node):
                    self.formats[node.result] = format
                else:
                    self.unknown.add(node.result)
            if self.rounds[node] or node.op in PRODUCTS or before_layers.intersection(node.results):
                before_layers.update(node.varying)

    def is_never_negative(self, node: NodeView) -> bool:
        if node.op == "Clip":
            return node.settings["x_min"] is not None and node.settings["x_min"] >= 0
        keeps_sign = node.op in ("Add", *MOVES, *AVERAGES)
        return node.op == "ReLU" or (keeps_sign and self.never_negative.issuperset(node.sources))

    def shortfall(self) -> float:
        """Return how many times farther the data that set the steps reached than the example does."""
        shares = [
            self.peaks[node.source] / _reach(format)
            for node, format in self.rounds.items()
            if format and node.source in self.peaks
        ]
        share = min(np.quantile(shares, 0.1, method="lower"), 1) if shares else 0
        return 1 / share if share else math.inf

    def choose(self, node: NodeView) -> NumberFormat | None:
        value, readers = node.result, self.readers[node.result]
        peak, is_signed = self.peaks.get(value, 0), value not in self.never_negative
        if len(readers) == 1 and (passed := format_before(readers[0], self.formats.get(readers[0].result))):
            return passed
        if formats := [format for reader in readers if (format := self.rounds[reader])]:
            widest = max(formats, key=_reach)
            reach = _reach(widest)
            holds_all = widest.high - widest.low >= 254 and (widest.zero > widest.low or not is_signed)
            if holds_all and peak <= _TOLERATED * reach:
                return widest
        elif (reach := max(map(self.reach_into, readers), default=math.inf)) < math.inf:
            reach = min(reach, self.reach_out_of(node))
        elif not (peak and self.margin <= _MOST_MARGIN and node.op == "Convolution2D"):
            return None
        if peak > _TOLERATED * reach:
            reach = peak
        elif peak:
            reach = min(reach, peak * self.margin)
        step = max(reach / (127 if is_signed else 255), LEAST_STEP)
        return _format(0, 255, step, MIDDLE if is_signed else 0)

    def reach_into(self, node: NodeView) -> float:
        """Return how far the inputs of a sum or an average may reach, judging by its result."""
        format = self.formats.get(node.result)
        if format and node.op == "Add" and len(node.varying) == 2:
            known = [self.rounds[reader] for value in node.varying for reader in self.readers[value]]
            return max(_reach(each) for each in (format, *known) if each)
        if format and node.op in AVERAGES:  # n values' rounding errors average to 1/√n of one's
            before, after = (math.prod(n for n in x.shape if isinstance(n, int)) for x in (node.x, node.y))
            return _reach(format) * math.sqrt(before / after)
        return math.inf

    def reach_out_of(self, node: NodeView) -> float:
        """Return a generous limit for a convolution: its answer to a window shaped like its filter."""
        format = self.rounds[node]
        if not (format and node.op == "Convolution2D" and node.result in self.layers):
            return math.inf
        W, scale, bias = self.layers[node.result]
        gain = np.linalg.norm(W.reshape(len(W), -1), axis=1) * abs(scale)
        return float((gain * _reach(format) + abs(bias)).max())
