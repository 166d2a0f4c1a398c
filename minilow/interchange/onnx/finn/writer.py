"""The nodes that FINN turns into hardware. Among them, images are channels-last."""

from __future__ import annotations

from types import ModuleType
from typing import Any

import numpy as np

from minilow.inference.graph.nodes import Graph, leaves
from minilow.interchange.onnx.finn import host
from minilow.interchange.onnx.finn.activations import Activation
from minilow.interchange.onnx.finn.coding import BINARY, type_name
from minilow.interchange.onnx.finn.layers import pads_of
from minilow.interchange.onnx.finn.pipeline import Unit, pipeline_of
from minilow.interchange.onnx.finn.pooling import Pooling
from minilow.interchange.onnx.finn.thresholds import in_two_steps
from minilow.interchange.onnx.qonnx import DOMAIN, QonnxWriter, weight_span
from minilow.interchange.onnx.writer import Converter
from minilow.kernels.operand import Span
from minilow.kernels.window import Window


class FinnWriter(QonnxWriter):
    title = "FINN"

    def __init__(self, onnx: ModuleType, graph: Graph, converters: dict[str, Converter]) -> None:
        super().__init__(onnx, graph, converters)
        self.rounded = set()  # no Quant goes on an activation
        self.units, self.tail = pipeline_of(graph, self.specs)
        self.has_images = len(self.units[0].activation.shape) == 4
        self.types: dict[str, str] = {}  # FINN's integer types, by the names of values
        self.shapes: list[Any] = []  # of the poolings' inputs, which qonnx cannot infer

    def model(self) -> Any:
        model = super().model()
        model.graph.value_info.extend(self.shapes)
        # Without a layout of its own, FINN guesses one for the input, and may transpose once too often.
        _annotate(model, self.inputs[0], "tensor_layout", "[]")
        for name, kind in self.types.items():
            _annotate(model, name, "finn_datatype", kind)
        return model

    def write_nodes(self) -> None:
        x = self._input(self.units[0].activation)
        for unit in self.units:
            x = self._operand(x, unit)
            x = self._sums(x, unit)
        last = self.units[-1]
        scores = host.write_scores(self, x, last.activation.reader, last.matrix)
        (output,) = leaves(self.graph.outputs)
        self.names[output] = host.write_nodes(self, scores, self.tail)

    def _input(self, activation: Activation) -> str:
        x = host.write_nodes(self, self.inputs[0], activation.moves)
        if self.has_images:
            x = self.emit("Transpose", x, perm=[0, 2, 3, 1])
        if span := activation.input_span:  # bytes, which the hardware can then take as they are
            for node in self.emitted:
                self.types[node.output[0]] = type_name(span)
        return x

    def _operand(self, x: str, unit: Unit) -> str:
        """Compare, pool, and gather the layer's windows."""
        activation = unit.activation
        span = unit.coding.span
        channels = activation.shape[1]
        table = unit.thresholds.reshape(channels, -1, unit.thresholds.shape[1])  # by channel, pixel and code
        differs_by_pixel = bool((table != table[:, :1]).any())  # as under a norm of a flattened image
        if differs_by_pixel or not _can_pool_codes(unit):
            # Ranks go through the pooling, and become codes afterwards.
            on_values, ranks, table = in_two_steps(table)
            x = self._compared(x, on_values, ranks)
            x = self._pooled(x, activation.pooling, channels)
            if differs_by_pixel:
                x = self._gathered(x, activation)
                by_column = table.swapaxes(0, 1).reshape(-1, table.shape[2])
                return self._compared(x, by_column, span)
            x = self._compared(x, table[:, 0], span)
        else:
            x = self._compared(x, table[:, 0], span)
            x = self._pooled(x, activation.pooling, channels)
        return self._gathered(x, activation)

    def _compared(self, x: str, thresholds: np.ndarray, span: Span) -> str:
        kind = type_name(span)
        keeps_values = (thresholds == np.arange(span[0], span[1]) + 1).all()
        if keeps_values and self.types.get(x) == kind:
            return x
        name = self.constant(thresholds)
        if x in self.types:  # FINN builds thresholds on integers only if they have an integer type too
            self.types[name] = "INT32"
        settings = {"out_dtype": kind, "out_bias": float(span[0])}
        if self.has_images:
            settings["data_layout"] = "NHWC"
        return self._typed(kind, "MultiThreshold", x, name, **settings)

    def _pooled(self, x: str, pooling: Pooling | None, channels: int) -> str:
        if pooling is None:
            return x
        window = pooling.window
        rows, columns = (
            axis._replace(ksize=1, stride=1, count=axis.count * axis.ksize)
            for axis in (window.vertical, window.horizontal)
        )
        # Windows of one pixel do the padding. FINN also converts no pooling in a file that has no windows.
        has_windows = any(node.op_type == "Im2Col" for node in self.emitted)
        if pooling.is_padded or not has_windows:
            x = self._windows(x, Window(rows, columns), channels)
        shape = (1, rows.count, columns.count, channels)
        self.shapes.append(self.onnx.helper.make_tensor_value_info(x, self.code("float32"), shape))
        geometry = {"kernel_shape": window.ksize, "strides": window.stride, "pads": [0] * 4}
        return self._typed(self.types[x], "MaxPoolNHWC", x, **geometry)

    def _gathered(self, x: str, activation: Activation) -> str:
        """Put all that one of the reader's sums reads on the last axis."""
        _, channels, *size = activation.shape
        if activation.pooling:
            size = list(activation.pooling.window.out_size)
        window = activation.reader.window
        if window is None:
            if not size:
                return x
            # FINN's executor cannot run a Reshape here, but one window over the whole image flattens too.
            window = Window.make((size[0], size[1]), size, 1, 0)
        if window.tap_count == 1 and window.out_size == window.size and not any(pads_of(window)):
            return x
        return self._windows(x, window, channels)

    def _windows(self, x: str, window: Window, channels: int) -> str:
        geometry = {
            "input_shape": f"(1,{window.size[0]},{window.size[1]},{channels})",
            "kernel_size": window.ksize,
            "stride": window.stride,
            "dilations": window.dilate,
            "pad_amount": pads_of(window),
        }
        return self._typed(self.types[x], "Im2Col", x, **geometry)

    def _sums(self, x: str, unit: Unit) -> str:
        outputs = len(unit.matrix.W)
        channels = unit.activation.shape[1]
        by_tap = unit.matrix.W.reshape(outputs, channels, -1).T  # the order of Im2Col's columns
        W = by_tap.reshape(-1, outputs).astype(np.float32)
        if unit.coding.is_xnor:
            bits = self._quant((W + 1) / 2, BINARY)
            return self._typed("UINT32", "XnorPopcountMatMul", x, bits)
        if (abs(W) == 1).all():  # no BipolarQuant, since FINN does not convert a file that has only those
            settings = {"signed": 1, "narrow": 0, "rounding_mode": "ROUND"}
            weights = self.emit("Quant", W, 1.0, 0.0, 1.0, domain=DOMAIN, **settings)
        else:
            weights = self._quant(W, weight_span(W))
        y = self.emit("MatMul", x, weights)
        self.types[y] = "INT32"
        return y

    def _typed(self, kind: str, op: str, *inputs: str, **attributes: Any) -> str:
        """Add one of qonnx's own operators, whose result has this type."""
        y = self.emit(op, *inputs, domain=DOMAIN, **attributes)
        self.types[y] = kind
        return y


def _can_pool_codes(unit: Unit) -> bool:
    pooling = unit.activation.pooling
    if pooling is None:
        return True
    if pooling.is_padded and unit.coding.span[0] < 0:  # the padding, 0, would beat a negative code
        return False
    return not (pooling.is_row and unit.coding.is_xnor)  # FINN cannot pool a row of single bits


def _annotate(model: Any, name: str, key: str, value: str) -> None:
    annotation = model.graph.quantization_annotation.add(tensor_name=name)
    annotation.quant_parameter_tensor_names.add(key=key, value=value)
