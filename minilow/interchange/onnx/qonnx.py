"""A frozen graph in QONNX, in the form that Brevitas writes. For FINN itself, see `finn/`.

The shapes are fixed, at a batch of 1. A weight is a float constant under a Quant or a BipolarQuant, and an
activation's Quant comes right after its norm or ReLU.
"""

from __future__ import annotations

from types import ModuleType
from typing import Any

import numpy as np

from minilow.inference.graph.checking import infer
from minilow.inference.graph.following import check_conditions
from minilow.inference.graph.layer_weights import weights_of
from minilow.inference.graph.nodes import PRODUCTS, Graph, Node, leaves
from minilow.inference.graph.propagation import InputFormat, format_before, requested_formats
from minilow.inference.graph.views import NodeView
from minilow.interchange.onnx.writer import Converter, OnnxWriter
from minilow.kernels.number_format import NumberFormat
from minilow.kernels.operand import Span
from minilow.quantizers import stored
from minilow.quantizers.levels import span_of, width_of
from minilow.utils.arguments import require

DOMAIN = "qonnx.custom_op.general"
MODES = {"rne": "ROUND", "rnaz": "HALF_UP", "rntz": "HALF_DOWN", "rtz": "DOWN", "up": "CEIL", "down": "FLOOR"}
_MOVES = ("MaxPooling2D", "Reshape")  # that a Quant comes before, as FINN wants


class QonnxWriter(OnnxWriter):
    title, domains = "QONNX", {DOMAIN: 1}

    def __init__(self, onnx: ModuleType, graph: Graph, converters: dict[str, Converter]) -> None:
        require(not graph.dynamic, f"cannot export to {self.title}, whose tools take no dynamic axes")
        super().__init__(onnx, graph, converters)
        self.specs = infer(graph, 1)
        views = [NodeView(node, self.specs, self.makers) for node in graph.nodes if node.inputs]
        self.requested = requested_formats(
            [(view, _input_format(view)) for view in views], leaves(graph.outputs)
        )
        # The values that come out rounded, because their inputs are.
        self.rounded = {
            view.result
            for view in views
            if view.op in _MOVES and format_before(view, self.requested.get(view.result))
        }

    def guarded(self, value: int) -> str:
        check_conditions(self.graph, self.specs)  # the one size is known now
        return self.names[value]

    def write(self, node: Node, *inputs: str) -> str | list[str]:
        lacking = "Recurrence", "TransposedConvolution2D", "MatrixProduct"
        require(node.op not in lacking, "it has no form with Quant nodes")
        if node.op in PRODUCTS:
            return self._product(node, inputs[0])
        if node.op == "Pack":
            return self._bits(node.outputs[0], inputs[0], node.arrays["threshold"], node.arrays["flip"])
        if node.op == "Quantize":
            return self._rounded(node.inputs[0], node.settings["quantizer"])
        if node.outputs[0] in self.rounded:
            inputs = (self._integers(node.inputs[0], self.requested[node.outputs[0]]),)
        if node.op == "Reshape":
            return self.emit("Reshape", inputs[0], list(self.specs[node.outputs[0]].shape))
        return super().write(node, *inputs)

    def _quant(
        self,
        x: str | np.ndarray,
        span: Span,
        step: float | np.ndarray = 1.0,
        zero: float = 0.0,
        rounding: str = "rne",
    ) -> str:
        bits, signed = width_of(span), span[0] < 0
        settings = {"signed": int(signed), "narrow": int(signed and span[0] > span_of(bits, True)[0])}
        return self.emit(
            "Quant", x, step, zero, float(bits), domain=DOMAIN, rounding_mode=MODES[rounding], **settings
        )

    def _sign(self, x: str | np.ndarray, signed: bool, scale: float = 1.0) -> str:
        y = self.emit("BipolarQuant", x, scale if signed else 1.0, domain=DOMAIN)
        return y if signed else self._times(self._quant(self.emit("Relu", y), (0, 1)), scale)

    def _times(self, x: str, scale: float | np.ndarray | None) -> str:
        return x if scale is None or np.all(scale == 1) else self.emit("Mul", x, scale)

    def _at_least(self, value: int, x: str, threshold: np.ndarray, flip: np.ndarray, axis: int) -> str:
        """Return a value that is 0 or more exactly where (x ≥ threshold) XOR flip."""
        if threshold.dtype.kind == "i":  # halfway between two sums, which leaves room for a tool's roundings
            threshold = (threshold - 0.5).astype(np.float32)
        else:
            threshold = np.where(flip, np.nextafter(threshold, np.float32(-np.inf)), threshold)
        factor = np.where(flip, -1, 1).astype(np.float32)
        shift = -factor * threshold
        is_constant = np.isinf(threshold)
        factor = np.where(is_constant, 0, factor)
        shift = np.where(is_constant, np.sign(shift), shift)
        x = self._times(x, self.along(factor, value, axis))
        return self.emit("Add", x, self.along(shift, value, axis)) if shift.any() else x

    def _bits(self, value: int, x: str, threshold: np.ndarray, flip: np.ndarray) -> str:
        y: Any = self.specs[value]
        return self._sign(self._at_least(value, x, threshold, flip, y.packed_axis), y.dtype == "signs")

    def _rounded(self, value: int, described: dict[str, Any], axis: int = 1) -> str:
        quantizer, x = stored.rebuild(described), self.names[value]
        format = stored.format_of(quantizer)
        if format.threshold is not None:
            above = self._at_least(value, x, format.least_high(), np.zeros(1, bool), axis)
            return self._sign(above, format.low < 0, format.step)
        require(
            format.is_uniform and not format.wraps,
            f"its input must be bits, or integers that saturate under one fixed step; got {quantizer!r}",
        )
        return self._integers(value, format)

    def _integers(self, value: int, format: NumberFormat) -> str:
        maker, x = self.makers.get(value), self.names[value]
        if value in self.rounded:
            return x
        low, high, _, _, gain = format.levels
        zero = float(format.zero)
        if not (low or zero or (maker and maker.op == "ReLU")):  # FINN wants one before an unsigned Quant
            x = self.emit("Relu", x)
        if format.zero_point == "after":  # Quant adds it first, which is the same on whole steps
            x = self._quant(x, span_of(format.bits + 1, True), format.step)
        return self._quant(x, (low, high), format.step / gain, zero, format.rounding)

    def _product(self, node: Node, x: str) -> str:
        view, settings = NodeView(node, self.specs, self.makers), node.settings
        W, scale, bias = weights_of(view)
        require(settings.get("accumulate", "fast") in ("fast", "ordered"), "it must have no accumulator")
        known = all(maker.op in ("Constant", "IntegerWeight") for maker in view.makers[1:2])
        require(known, "its weights must be floats, or integers of at most 8 bits")
        convolves, input_scale = "groups" in settings, node.arrays.get("input_scale")
        axis = 1 if convolves else -1
        if settings.get("input"):
            x = self._rounded(node.inputs[0], settings["input"], axis)
        elif settings.get("pad_value"):  # the padding takes no scale
            x, input_scale = self._times(x, input_scale), None
        arranged = (W if convolves else W.T).astype(np.float32)
        if W.dtype.kind == "f":
            weights = self.constant(arranged)
        elif (abs(W) == 1).all():  # the scale follows the sums, so that a sum of 0 is 0
            weights = self._sign(arranged, True)
        else:
            steps = _steps(scale, W.ndim)
            weights = self._quant(arranged * steps, weight_span(W), steps)
            scale = None
        if convolves:
            y = self.convolved(node, W.shape[2:], x, weights)
        else:
            flattens = view.x.ndim > view.y.ndim
            y = self.emit("MatMul", self.emit("Reshape", x, [1, W.shape[1]]) if flattens else x, weights)
        y = self.affine(self._times(y, input_scale), node, None if np.all(scale == 1) else scale, bias)
        if "threshold" in node.arrays:
            y = self._bits(view.result, y, node.arrays["threshold"], node.arrays["flip"])
        return y


def weight_span(W: np.ndarray) -> Span:
    """Return a span for integer weights. It has at least two bits, since a Quant of one bit gives ±1."""
    return min(int(W.min()), -1), max(int(W.max()), 1)


def _input_format(node: NodeView) -> InputFormat:
    if node.op in _MOVES:
        return "propagate"
    format = stored.format_of(stored.rebuild(node.settings.get("input") or node.settings.get("quantizer")))
    return format if format.is_uniform and format.threshold is None else None


def _steps(scale: np.ndarray | None, ndim: int) -> np.ndarray:
    """Return the weights' steps for a Conv's (outputs, ...) or a MatMul's (inputs, outputs)."""
    steps = np.ones(1, np.float32) if scale is None else np.where(scale > 0, scale, np.float32(1e-30))
    if (steps == steps[0]).all():
        return np.array(steps[0])
    return steps.reshape((1, -1) if ndim == 2 else (-1, 1, 1, 1))
