"""A frozen graph with QuantizeLinear and DequantizeLinear nodes, in the patterns that runtimes fuse.

ONNX Runtime runs a convolution, a sum or a pooling on integers only if each operand comes straight from a
DequantizeLinear and the result goes straight into a QuantizeLinear. A dense layer may give floats. Codes are
uint8, which is what it runs fastest on x86.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from types import ModuleType
from typing import Any

import numpy as np

from minilow.core.specs import ENCODED, Spec
from minilow.inference.graph.affine import fold_affine
from minilow.inference.graph.byte_formats import (
    AVERAGES,
    CLAMPS,
    MIDDLE,
    MOVES,
    ByteFormats,
    as_bytes,
    measured_peaks,
    rounding_of,
)
from minilow.inference.graph.checking import infer
from minilow.inference.graph.nodes import PRODUCTS, Graph, Node, makers_of
from minilow.inference.graph.operations import operation_of
from minilow.inference.graph.propagation import format_before
from minilow.inference.graph.views import NodeView
from minilow.interchange.onnx.converters import products
from minilow.interchange.onnx.int8_weights import in_int8
from minilow.interchange.onnx.writer import Converter, OnnxWriter
from minilow.kernels.number_format import NumberFormat
from minilow.utils import mistakes

_WHOLE = NumberFormat("integers", 8, 0, 255, zeros=(MIDDLE,))
_BY_TOKEN = NumberFormat("integers", 8, -127, 127, scale_from="absmax", block="token")


def _obstacle(node: NodeView) -> str | None:
    """Return why a dense or convolutional layer has no form with these nodes, if it has none."""
    if node.op.startswith("Bit"):
        return "it is a binary layer"
    format = rounding_of(node)
    follows_data = node.op == "Linear" and ((format.is_absmax and format.bits <= 8) or format.is_mx_int8)
    if not (as_bytes(format) or follows_data):
        return "its input must round to the nearest of at most 256 integers, in a convolution by a fixed step"
    weight = operation_of(node.makers[1]) if node.only_x_varies and node.inputs[1].dtype == ENCODED else None
    if not (weight and weight.scales_by_output):
        return "its weights must be integers of at most 8 bits, with at most one scale for each output"
    if node.settings["accumulate"] != "fast" or node.settings.get("pad_value"):
        return "it must have no accumulator, and pad with zeros"
    return None


def _head_of(graph: Graph, specs: dict[int, Spec], makers: dict[int, Node]) -> int | None:
    """Return the last layer's result if its input is MXINT8. One step for a token can ruin such a layer."""
    last = [NodeView(node, specs, makers) for node in graph.nodes if node.op == "Linear"][-1:]
    return next((node.result for node in last if rounding_of(node).is_mx_int8 and not _obstacle(node)), None)


class QdqWriter(OnnxWriter):
    """`held` has the format of each value whose name is that of a DequantizeLinear's result."""

    title = "QDQ"

    def __init__(
        self, onnx: ModuleType, graph: Graph, converters: dict[str, Converter], example: Sequence[np.ndarray]
    ) -> None:
        specs, makers = infer(graph), makers_of(graph.nodes)
        peaks = measured_peaks(graph, [NodeView(n, specs, makers) for n in graph.nodes if n.inputs], example)
        head = _head_of(graph, specs, makers)

        def multiplies_integers(node: NodeView) -> bool:
            return node.op in PRODUCTS and node.result != head and _obstacle(node) is None

        graph, self.layers = fold_affine(graph, multiplies_integers)
        super().__init__(onnx, graph, converters)
        self.views = {node: NodeView(node, self.specs, self.makers) for node in graph.nodes if node.inputs}
        self.chosen = ByteFormats(graph, list(self.views.values()), self.layers, peaks)
        self.formats = self.chosen.formats
        self.hidden: set[int] = set()  # the values that come after a layer
        for node in graph.nodes:
            if node.op in PRODUCTS or self.hidden.intersection(node.inputs):
                self.hidden.update(node.outputs)
        self.held: dict[int, NumberFormat] = {}
        self.requantized: dict[tuple[int, NumberFormat], str] = {}
        self.by_own_steps: dict[tuple[int, NumberFormat], products.Scaled] = {}

    def model(self) -> Any:
        model = super().model()
        unknown = [self.makers[value] for value in self.layers if value in self.chosen.unknown]
        if names := [node.layer for node in unknown if node.op == "Convolution2D"]:
            mistakes.warn(
                f"runtimes will run {', '.join(names)} on floats, since no step of the model tells the "
                "range of the results: give export_onnx a batch of real inputs as its example"
            )
        return model

    def write(self, node: Node, *inputs: str) -> str | list[str]:
        if not node.inputs:
            return super().write(node)
        view = self.views[node]
        held, format = [self.held.get(value) for value in node.inputs], self.formats.get(view.result)
        if view.result in self.layers and node.op == "Convolution2D":
            return self.convolution(view)
        if view.result in self.layers:
            return (
                self.dense(view) if view.x.ndim == 2 and as_bytes(rounding_of(view)) else self.by_rows(view)
            )
        if node.op == "Linear" and not _obstacle(view):  # the head
            return super().write(node, *inputs)
        if node.op in PRODUCTS and (node.op.startswith("Bit") or node.settings["input"]):
            raise ValueError(f"{_obstacle(view)}; format='onnx' takes more kinds of layer")
        if node.op in (*PRODUCTS, "TransposedConvolution2D") and held[0]:  # or its weights would be rounded
            return super().write(node, self.barrier(inputs[0]), *inputs[1:])
        if node.op == "Quantize" and (own := as_bytes(rounding_of(view))):
            self.held[view.result] = own
            return self.input_of(view, own)
        if node.op in CLAMPS and held[0] and held[0] == format_before(view, format):  # its codes are clamped
            self.held[view.result] = held[0]
            return inputs[0]
        are_alike = node.op != "Concat" or len(set(held)) == 1
        if node.op in MOVES and held[0] and are_alike and len(node.outputs) == 1:
            self.held[view.result] = held[0]
            return self.rounded(str(super().write(node, *inputs)), held[0]._replace(low=0, high=255))
        if node.op in ("Add", "Concat", *AVERAGES) and format and any(held) and view.varying == node.inputs:
            return self.on_bytes(view, format)
        return super().write(node, *inputs)

    def barrier(self, x: str) -> str:
        """Return x unchanged, from a node through which ONNX Runtime moves no rounding."""
        return self.emit("Max", x, -np.inf)

    def rounded(self, x: str, format: NumberFormat) -> str:
        terms = np.float32(format.step), np.uint8(format.zero)
        codes = self.emit("QuantizeLinear", x, *terms)
        if (format.low, format.high) != (0, 255):
            codes = self.emit("Clip", codes, np.uint8(format.low), np.uint8(format.high))
        return self.emit("DequantizeLinear", codes, *terms)

    def read(self, value: int, format: NumberFormat) -> str:
        """Return a value as the result of a DequantizeLinear in this format."""
        held = self.held.get(value)
        within = held and format.low <= held.low and held.high <= format.high
        if held and within and (held.steps, held.zeros) == (format.steps, format.zeros):
            return self.names[value]
        if (value, format) not in self.requantized:
            # ONNX Runtime would merge two roundings into a third, and pool bytes in a slow layout.
            is_pooled = value in self.makers and self.makers[value].op == "MaxPooling2D"
            x = self.barrier(self.names[value]) if held or is_pooled else self.names[value]
            self.requantized[value, format] = self.rounded(x, format)
        return self.requantized[value, format]

    def input_of(self, node: NodeView, format: NumberFormat) -> str:
        """Return the input of a layer or a quantiser, whose own format is `format` but for ties."""
        own = rounding_of(node)
        ties_agree = own.is_plain and own.gain == 1 and (own.zero % 2 == 0 or own.zero_point == "after")
        if ties_agree or node.source in self.held:
            return self.read(node.source, format)
        levels = products.under_fixed_steps(self, self.names[node.source], own, node.x.ndim)
        return self.rounded(levels.floats(self).name, format)

    def on_bytes(self, node: NodeView, format: NumberFormat) -> str:
        """Write a sum, a concatenation or an average with a rounding on each side."""
        operands = [
            self.read(x, self.formats[x]) if x in self.formats and x not in self.held else self.names[x]
            for x in node.sources
        ]
        self.held[node.result] = format
        if node.op == "Mean" and node.x.ndim == 4 and list(node.settings["axis"]) == [2, 3]:
            y = self.rounded(self.emit("GlobalAveragePool", *operands), format)
            return y if node.settings["keepdims"] else self.rounded(self.emit("Squeeze", y, [2, 3]), format)
        return self.rounded(str(super().write(node.graph_node, *operands)), format)

    def convolution(self, node: NodeView) -> str:
        format, result = as_bytes(rounding_of(node)), self.formats.get(node.result)
        assert format
        W = self.layers[node.result].W
        is_depthwise = W.shape[1] == 1 < node.settings["groups"] == len(W)  # which is summed in 32 bits
        operands = self.operands(node, format, saturates=bool(result) and not is_depthwise)
        y = self.convolved(node.graph_node, W.shape[2:], self.input_of(node, format), *operands)
        if result is None:
            return y
        self.held[node.result] = result
        return self.rounded(y, result)

    def dense(self, node: NodeView) -> str:
        format = as_bytes(rounding_of(node))
        assert format
        y = self.emit("Gemm", self.input_of(node, format), *self.operands(node, format), transB=1)
        if result := self.chosen.requested.get(node.result):
            self.held[node.result] = result
            return self.rounded(y, result)
        is_clamped = any(reader.op in CLAMPS for reader in self.chosen.readers[node.result])
        return self.barrier(y) if is_clamped else y  # a clamp with no rounding after it would stop the fusing

    def by_rows(self, node: NodeView) -> str:
        """Write a dense layer on more axes than Gemm takes, or whose steps follow its input."""
        weights, format = self.layers[node.result], as_bytes(rounding_of(node))
        if format:
            x = products.Scaled(self.input_of(node, format))
        else:
            own = _BY_TOKEN if rounding_of(node).is_mx_int8 else rounding_of(node)
            format = _WHOLE._replace(low=MIDDLE + own.low, high=MIDDLE + own.high)
            if (node.source, own) not in self.by_own_steps:
                places = products.in_absmax_steps(self, self.names[node.source], own, node.x.ndim, -1)
                self.by_own_steps[node.source, own] = replace(places, name=self.rounded(places.name, _WHOLE))
            x = self.by_own_steps[node.source, own]
        W, scale, _ = in_int8(weights._replace(bias=0 * weights.bias), format, self.top_share(node))
        sums = self.emit("MatMul", x.name, self.dequantized(W.T, scale, axis=1))
        y = products.Scaled(sums, scale=x.scale).floats(self).name
        return self.emit("Add", y, weights.bias.astype(np.float32)) if weights.bias.any() else y

    def top_share(self, node: NodeView) -> float:
        """A white area puts all of a first layer's inputs at the top. Few of a later layer's get there."""
        return 0.01 if node.source in self.hidden else 1.0

    def operands(self, node: NodeView, x: NumberFormat, saturates: bool = True) -> list[str]:
        """Return a layer's weights, and any bias."""
        W, scale, bias = in_int8(self.layers[node.result], x, self.top_share(node) if saturates else 0)
        weights = self.dequantized(W, scale)
        return [weights, self.dequantized(bias, scale * np.float32(x.step))] if bias.any() else [weights]

    def dequantized(self, codes: np.ndarray, scale: np.ndarray, axis: int = 0) -> str:
        return self.emit("DequantizeLinear", codes, scale, np.zeros(len(scale), codes.dtype), axis=axis)
