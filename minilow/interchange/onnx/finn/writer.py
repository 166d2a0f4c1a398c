"""The nodes of a file for FINN. Between the first layer and the last, images are channels-last."""

from __future__ import annotations

from types import ModuleType
from typing import Any

import numpy as np

from minilow.inference.graph.epilogues import epilogue_of
from minilow.inference.graph.nodes import Graph, leaves
from minilow.interchange.onnx.finn.activations import Activation
from minilow.interchange.onnx.finn.chain import ChainNode
from minilow.interchange.onnx.finn.layers import Layer, Matrix, pads_of
from minilow.interchange.onnx.finn.pipeline import Unit, pipeline_of
from minilow.interchange.onnx.finn.thresholds import in_two_steps
from minilow.interchange.onnx.qonnx import DOMAIN, QonnxWriter
from minilow.interchange.onnx.writer import Converter
from minilow.kernels.operand import Span
from minilow.kernels.reference.epilogues import ADD, DIVIDE, MULTIPLY
from minilow.kernels.window import Window
from minilow.quantizers.levels import width_of

_ARITHMETIC = {ADD: "Add", MULTIPLY: "Mul", DIVIDE: "Div"}
# What else the host may run, because FINN leaves it as it is.
_ON_HOST = (
    *(
        "Cast",
        "Reshape",
        "Transpose",
        "ReLU",
        "LeakyReLU",
        "Clip",
        "Sigmoid",
        "Tanh",
        "Softmax",
        "LogSoftmax",
    ),
    *("MaxPooling2D", "AveragePooling2D", "Mean", "Sum", "Max", "ArgMax"),
)


class FinnWriter(QonnxWriter):
    title = "FINN"

    def __init__(self, onnx: ModuleType, graph: Graph, converters: dict[str, Converter]) -> None:
        super().__init__(onnx, graph, converters)
        self.rounded = set()  # no Quant goes on an activation
        self.units, self.tail = pipeline_of(graph, self.specs)
        self.has_images = len(self.units[0].activation.shape) == 4
        self.types: dict[str, str] = {}  # FINN's integer types, by the names of values
        self.pooled: list[Any] = []  # the shapes of the poolings' inputs, which qonnx cannot infer

    def model(self) -> Any:
        model = super().model()
        model.graph.value_info.extend(self.pooled)
        # Without a layout of its own, FINN guesses one for the input, and may transpose once too often.
        notes = [(self.inputs[0], "tensor_layout", "[]")]
        notes += [(name, "finn_datatype", kind) for name, kind in self.types.items()]
        for name, key, value in notes:
            annotation = model.graph.quantization_annotation.add(tensor_name=name)
            annotation.quant_parameter_tensor_names.add(key=key, value=value)
        return model

    def write_nodes(self) -> None:
        x = self._input(self.units[0].activation)
        for unit in self.units:
            x = self._sums(self._operand(x, unit), unit)
        last = self.units[-1]
        scores = self._scores(x, last.activation.reader, last.matrix)
        (output,) = leaves(self.graph.outputs)
        self.names[output] = self._on_host(scores, self.tail)

    def _input(self, activation: Activation) -> str:
        x = self._on_host(self.inputs[0], activation.moves)
        if self.has_images:
            x = self.emit("Transpose", x, perm=[0, 2, 3, 1])
        if span := activation.input_span:  # bytes, which the hardware can then take as they are
            self.types |= {node.output[0]: _type_name(span) for node in self.emitted}
        return x

    def _operand(self, x: str, unit: Unit) -> str:
        """Compare, pool, and gather the layer's windows."""
        activation, span = unit.activation, unit.coding.span
        _, channels, *size = activation.shape
        table = unit.thresholds.reshape(channels, -1, unit.thresholds.shape[1])
        by_pixel = bool((table != table[:, :1]).any())
        # A pooling's padding must be the least code, and a row of single bits cannot be pooled.
        pads = activation.pool and any(pads_of(activation.window))
        recodes = (pads and span[0] < 0) or (activation.pools_a_row and unit.coding.is_xnor)
        if by_pixel or recodes:
            of_sums, ranks, table = in_two_steps(table)
            x = self._compared(x, of_sums, ranks)
        else:
            x = self._compared(x, table[:, 0], span)
        if activation.pool:
            x = self._pooled(x, activation.window, channels)
            size = list(activation.window.out_size)
        if recodes and not by_pixel:
            x = self._compared(x, table[:, 0], span)
        window = activation.reader.window
        if size and not window:  # FINN's executor cannot run a Reshape here, but one window flattens as well
            window = Window.make((size[0], size[1]), size, 1, 0)
        if window and (window.tap_count > 1 or window.out_size != window.size or any(pads_of(window))):
            x = self._windows(x, window, channels)
        if by_pixel:
            x = self._compared(x, table.swapaxes(0, 1).reshape(-1, table.shape[2]), span)
        return x

    def _compared(self, x: str, thresholds: np.ndarray, span: Span) -> str:
        kind = _type_name(span)
        if self.types.get(x) == kind and (thresholds == np.arange(span[0], span[1]) + 1).all():
            return x
        name = self.constant(thresholds)
        if x in self.types:
            self.types[name] = "INT32"
        layout = {"data_layout": "NHWC"} if self.has_images else {}
        return self._typed(kind, "MultiThreshold", x, name, out_dtype=kind, out_bias=float(span[0]), **layout)

    def _pooled(self, x: str, window: Window, channels: int) -> str:
        rows, columns = (
            axis._replace(ksize=1, stride=1, count=axis.count * axis.ksize)
            for axis in (window.vertical, window.horizontal)
        )
        # Windows of one pixel do the padding. FINN also converts no pooling in a file that has no windows.
        if any(pads_of(window)) or all(node.op_type != "Im2Col" for node in self.emitted):
            x = self._windows(x, Window(rows, columns), channels)
        shape = 1, rows.count, columns.count, channels
        self.pooled.append(self.onnx.helper.make_tensor_value_info(x, self.code("float32"), shape))
        geometry = {"kernel_shape": window.ksize, "strides": window.stride, "pads": [0] * 4}
        return self._typed(self.types[x], "MaxPoolNHWC", x, **geometry)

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
        outputs, channels = len(unit.matrix.W), unit.activation.shape[1]
        W = unit.matrix.W.reshape(outputs, channels, -1).T.reshape(-1, outputs).astype(np.float32)
        if unit.coding.is_xnor:
            return self._typed("UINT32", "XnorPopcountMatMul", x, self._quant((W + 1) / 2, (0, 1)))
        if (abs(W) == 1).all():  # no BipolarQuant, since FINN does not convert a file that has only those
            settings = {"signed": 1, "narrow": 0, "rounding_mode": "ROUND"}
            weights = self.emit("Quant", W, 1.0, 0.0, 1.0, domain=DOMAIN, **settings)
        else:
            weights = self._quant(W, (min(int(W.min()), -1), max(int(W.max()), 1)))
        y = self.emit("MatMul", x, weights)
        self.types[y] = "INT32"
        return y

    def _typed(self, kind: str, op: str, *inputs: str, **attributes: Any) -> str:
        """Add one of qonnx's own operators, whose result has this type."""
        y = self.emit(op, *inputs, domain=DOMAIN, **attributes)
        self.types[y] = kind
        return y

    def _scores(self, sums: str, layer: Layer, matrix: Matrix) -> str:
        """Turn the last layer's sums into its output, on the host."""
        scale = np.float64(layer.input_scale) * (1 if layer.scale is None else layer.scale)
        shift = matrix.offset * scale + (0 if layer.bias is None else layer.bias)
        y = self._times(sums, (matrix.factor * scale).astype(np.float32))
        if shift.any():
            y = self.emit("Add", y, shift.astype(np.float32))
        shape = list(layer.node.y.shape)
        if layer.window:  # on three axes, since FINN would try to merge an image's Transpose with a Reshape
            y = self.emit("Transpose", self.emit("Reshape", y, [1, -1, shape[1]]), perm=[0, 2, 1])
        return self.emit("Reshape", y, shape) if self.has_images else y

    def _on_host(self, x: str, nodes: list[ChainNode]) -> str:
        for node in nodes:
            epilogue = epilogue_of(node)
            if epilogue and all(kind in _ARITHMETIC for kind, _ in epilogue.stages):
                for kind, term in epilogue.stages:  # FINN wants the constant second
                    vector = self.along(np.asarray(term, np.float32), node.result, epilogue.axis or -1)
                    x = self.emit(_ARITHMETIC[kind], x, vector)
            else:
                node.require(node.op in _ON_HOST, "FINN might change it. Compute it outside the model")
                x = str(self.write(node.graph_node, x))
        return x


def _type_name(span: Span) -> str:
    if span == (0, 1):
        return "BINARY"
    return f"INT{width_of(span)}" if span[0] < 0 else f"UINT{width_of(span)}"
