"""A frozen graph in QONNX, in the form that Brevitas gives FINN and hls4ml.

The shapes are fixed, at a batch of 1. A weight is a float constant under a Quant or a BipolarQuant, and an
activation's Quant comes right after its norm or ReLU.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from minilow.inference.graph.checking import infer
from minilow.inference.graph.following import check_conditions
from minilow.inference.graph.layer_weights import weights_of
from minilow.inference.graph.nodes import PRODUCTS, FrozenStep, Graph, leaves
from minilow.inference.graph.propagation import InputFormat, format_before, requested_formats
from minilow.inference.graph.views import StepView
from minilow.interchange.onnx.writer import Converter, OnnxWriter
from minilow.kernels.number_format import NumberFormat
from minilow.quantizers import stored
from minilow.quantizers.levels import span_of, width_of
from minilow.utils.arguments import require

DOMAIN = "qonnx.custom_op.general"
MODES = {"rne": "ROUND", "rnaz": "HALF_UP", "rntz": "HALF_DOWN", "rtz": "DOWN", "up": "CEIL", "down": "FLOOR"}
_MOVES = ("MaxPooling2D", "Reshape")  # that a Quant comes before, as FINN wants


class QonnxWriter(OnnxWriter):
    title, domains = "QONNX", {DOMAIN: 1}

    def __init__(self, onnx: Any, graph: Graph, converters: dict[str, Converter]) -> None:
        require(not graph.dynamic, "cannot export to QONNX, whose tools take no dynamic axes")
        super().__init__(onnx, graph, converters)
        self.specs = infer(graph, 1)
        nodes = [StepView(step, self.specs, self.makers) for step in graph.steps if step.inputs]
        self.requested = requested_formats(
            [(node, _input_format(node)) for node in nodes], leaves(graph.outputs)
        )
        # The values that come out rounded, because their inputs are.
        self.rounded = {
            node.result
            for node in nodes
            if node.step.op in _MOVES and format_before(node, self.requested.get(node.result))
        }

    def guarded(self, value: int) -> str:
        check_conditions(self.graph, self.specs)  # the one size is known now
        return self.names[value]

    def write(self, step: FrozenStep, *inputs: Any) -> Any:
        lacking = "Recurrence", "TransposedConvolution2D", "MatrixProduct"
        require(step.op not in lacking, "it has no form with Quant nodes")
        if step.op in PRODUCTS:
            return self._product(step, inputs[0])
        if step.op == "Pack":
            return self._bits(step.outputs[0], inputs[0], step.arrays["threshold"], step.arrays["flip"])
        if step.op == "Quantize":
            return self._rounded(step.inputs[0], step.settings["quantizer"])
        if step.outputs[0] in self.rounded:
            inputs = (self._integers(step.inputs[0], self.requested[step.outputs[0]]),)
        if step.op == "Reshape":
            return self.node("Reshape", inputs[0], list(self.specs[step.outputs[0]].shape))
        return super().write(step, *inputs)

    def _quant(self, x: Any, span: Any, step: Any = 1.0, zero: Any = 0.0, rounding: str = "rne") -> str:
        bits, signed = width_of(span), span[0] < 0
        settings = {"signed": int(signed), "narrow": int(signed and span[0] > span_of(bits, True)[0])}
        return self.node(
            "Quant", x, step, zero, float(bits), domain=DOMAIN, rounding_mode=MODES[rounding], **settings
        )

    def _sign(self, x: Any, signed: bool, scale: Any = 1.0) -> str:
        y = self.node("BipolarQuant", x, scale if signed else 1.0, domain=DOMAIN)
        return y if signed else self._times(self._quant(self.node("Relu", y), (0, 1)), scale)

    def _times(self, x: str, scale: Any) -> str:
        return x if scale is None or np.all(scale == 1) else self.node("Mul", x, scale)

    def _at_least(self, value: int, x: str, threshold: np.ndarray, flip: np.ndarray, axis: int) -> str:
        """Return a value that is 0 or more exactly where (x ≥ threshold) XOR flip."""
        if threshold.dtype.kind == "i":  # halfway between two sums, which leaves room for a tool's roundings
            threshold = (threshold - 0.5).astype(np.float32)
        else:
            threshold = np.where(flip, np.nextafter(threshold, np.float32(-np.inf)), threshold)
        factor = np.where(flip, -1, 1).astype(np.float32)
        fixed, shift = np.isinf(threshold), -factor * threshold
        factor, shift = np.where(fixed, 0, factor), np.where(fixed, np.sign(shift), shift)
        x = self._times(x, self.along(factor, value, axis))
        return self.node("Add", x, self.along(shift, value, axis)) if shift.any() else x

    def _bits(self, value: int, x: str, threshold: np.ndarray, flip: np.ndarray) -> str:
        y: Any = self.specs[value]
        return self._sign(self._at_least(value, x, threshold, flip, y.packed_axis), y.dtype == "signs")

    def _rounded(self, value: int, described: Any, axis: int = 1) -> str:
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
            x = self.node("Relu", x)
        return self._quant(x, (low, high), format.step / gain, zero, format.rounding)

    def _product(self, step: FrozenStep, x: str) -> str:
        node, settings, value = StepView(step, self.specs, self.makers), step.settings, step.outputs[0]
        W, scale, bias = weights_of(node)
        require(settings.get("accumulate", "fast") in ("fast", "ordered"), "it must have no accumulator")
        known = all(maker.op in ("Constant", "IntegerWeight") for maker in node.makers[1:2])
        require(known, "its weights must be floats, or integers of at most 8 bits")
        convolves, input_scale = "groups" in settings, step.arrays.get("input_scale")
        axis = 1 if convolves else -1
        if settings.get("input"):
            x = self._rounded(step.inputs[0], settings["input"], axis)
        elif settings.get("pad_value"):  # the padding takes no scale
            x, input_scale = self._times(x, input_scale), None
        arranged = (W if convolves else W.T).astype(np.float32)
        if W.dtype.kind == "f":
            weights = self.constant(arranged)
        elif (abs(W) == 1).all():  # the scale follows the sums, so that a sum of 0 is 0
            weights = self._sign(arranged, True)
        else:
            span, steps = (min(int(W.min()), -1), max(int(W.max()), 1)), _steps(scale, W.ndim)
            weights, scale = self._quant(arranged * steps, span, steps), None
        if convolves:
            y = self.convolved(step, W.shape[2:], x, weights)
        else:
            flattens = node.x.ndim > node.y.ndim
            y = self.node("MatMul", self.node("Reshape", x, [1, W.shape[1]]) if flattens else x, weights)
        y = self.affine(self._times(y, input_scale), step, None if np.all(scale == 1) else scale, bias)
        if "threshold" in step.arrays:
            y = self._bits(value, y, step.arrays["threshold"], step.arrays["flip"])
        return y


def _input_format(node: StepView) -> InputFormat:
    if node.step.op in _MOVES:
        return "propagate"
    format = stored.format_of(stored.rebuild(node.settings.get("input") or node.settings.get("quantizer")))
    return format if format.is_uniform and format.threshold is None else None


def _steps(scale: np.ndarray | None, ndim: int) -> np.ndarray:
    """Return the weights' steps for a Conv's (outputs, ...) or a MatMul's (inputs, outputs)."""
    steps = np.ones(1, np.float32) if scale is None else np.where(scale > 0, scale, np.float32(1e-30))
    if (steps == steps[0]).all():
        return np.array(steps[0])
    return steps.reshape((1, -1) if ndim == 2 else (-1, 1, 1, 1))
