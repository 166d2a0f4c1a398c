"""A frozen graph in ONNX's standard operators. Packed bits become floats that are ±1, or 0 and 1."""

from __future__ import annotations

import os
from typing import Any

import numpy as np

from minilow.functions.batch_normalization import feature_axes
from minilow.inference import formats, packed
from minilow.inference.builtins import index_of
from minilow.inference.checking import OPERATIONS, infer
from minilow.inference.frozen import FrozenModel, freeze
from minilow.inference.graph import Graph, Step, leaves, require, window_of
from minilow.kernels.window import Window
from minilow.link import Link
from minilow.utils.arguments import import_extra
from minilow.utils.files import atomic_write

OPSET, IR_VERSION = 18, 8
_END = 2**62  # beyond any axis
_SAME_NAME = (
    *("Add", "MatMul", "Exp", "Log", "Sqrt", "Sin", "Cos", "Sigmoid", "Tanh", "Where"),
    *("Concat", "Softmax", "LogSoftmax"),
)
_RENAMED = {
    **{"Subtract": "Sub", "Multiply": "Mul", "Divide": "Div", "Power": "Pow", "Negative": "Neg"},
    **{"Maximum": "Max", "Minimum": "Min", "Absolute": "Abs"},
    **{"ReLU": "Relu", "LeakyReLU": "LeakyRelu", "ELU": "Elu"},
}
_REDUCTIONS = ("Sum", "Mean", "Max", "Min", "LogSumExp")


def export_onnx(model: Link | FrozenModel, example: Any, path: str | os.PathLike[str]) -> None:
    """Write a feed-forward float32 model, as `freeze` sees it, to an ONNX file with a dynamic batch size.

    It uses only standard operators (opset 18), so binary layers run there on floats that are ±1. Signs are
    comparisons, which keeps their value at 0; a NaN does not pass through them. The inputs are named 'input'
    (or 'input0', 'input1', ...) and the outputs likewise. A ValueError names an operation that has no ONNX
    form. `model` is left unchanged; it may be frozen already, and then `example` must be None or fit it.
    """
    onnx = import_extra("onnx", "onnx", "export_onnx")
    frozen = model if isinstance(model, FrozenModel) else freeze(model, example)
    if frozen is model and example is not None:
        frozen(*example) if isinstance(example, tuple) else frozen(example)
    content = _Writer(onnx, frozen._graph).model()
    onnx.checker.check_model(content)
    with atomic_write(path) as file:
        file.write(content.SerializeToString())


class _Writer:
    """Each method that is named after an operation takes a step and its inputs' names, and adds its nodes."""

    def __init__(self, onnx: Any, graph: Graph) -> None:
        self.onnx, self.graph = onnx, graph
        self.specs, self.larger = infer(graph, 2), infer(graph, 3)
        self.nodes: list[Any] = []
        self.initializers: list[Any] = []
        self.inputs = _numbered("input", len(graph.inputs))

    def model(self) -> Any:
        helper, names = self.onnx.helper, dict(enumerate(self.inputs))
        for step in self.graph.steps:
            try:
                dtypes = {self.specs[value].dtype for value in (*step.inputs, *step.outputs)}
                require(not dtypes & {"float16", "float64"}, "only float32 models are exported")
                results = self.write(step, *(names[value] for value in step.inputs))
            except ValueError as error:
                where = f" in {step.layer}" if step.layer else ""
                raise ValueError(f"cannot export {step.op}{where} to ONNX: {error}") from None
            names.update(zip(step.outputs, leaves(results)))
        values = list(leaves(self.graph.outputs))
        outputs = dict(zip(_numbered("output", len(values)), values))
        self.nodes += [
            helper.make_node("Identity", [names[value]], [name]) for name, value in outputs.items()
        ]
        ends = (
            [self.info(*end) for end in zip(self.inputs, names)],
            [self.info(*end) for end in outputs.items()],
        )
        return helper.make_model(
            helper.make_graph(self.nodes, "minilow", *ends, self.initializers),
            opset_imports=[helper.make_opsetid("", OPSET)],
            ir_version=IR_VERSION,
            producer_name="minilow",
        )

    def info(self, name: str, value: int) -> Any:
        lengths = zip(self.specs[value].shape, self.larger[value].shape)
        shape = [m if m == n else "batch" if (m, n) == (2, 3) else None for m, n in lengths]
        return self.onnx.helper.make_tensor_value_info(name, self.code(self.specs[value].dtype), shape)

    def code(self, dtype: str) -> int:
        return self.onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))

    def node(self, op: str, *inputs: Any, **attributes: Any) -> str:
        """Add a node. An input that is no name is a constant: a float is float32, and a list int64."""
        name = f"{op}{len(self.nodes)}"
        sources = [x if isinstance(x, str) else self.constant(x) for x in inputs]
        self.nodes.append(self.onnx.helper.make_node(op, sources, [name], **attributes))
        return name

    def constant(self, value: Any) -> str:
        array = np.asarray(value, {float: np.float32, list: np.int64}.get(type(value)))
        self.initializers.append(
            self.onnx.numpy_helper.from_array(array, f"constant{len(self.initializers)}")
        )
        return self.initializers[-1].name

    def cast(self, x: Any, dtype: str) -> str:
        return self.node("Cast", x, to=self.code(dtype))

    def shape(self, step: Step) -> Any:
        """Return the shape of the step's output, computed from the batch size where it follows it."""
        two, three = (np.array(specs[step.outputs[0]].shape, np.int64) for specs in (self.specs, self.larger))
        if step.op != "BroadcastTo" and (two != three).sum() <= 1:
            return np.where(two == three, two, -1)
        batch = self.node("Shape", self.inputs[0], end=1)
        return self.node("Add", self.node("Mul", batch, three - two), 3 * two - 2 * three)

    def along(self, array: np.ndarray, value: int, axis: int) -> np.ndarray:
        """Shape a vector so that it broadcasts along one axis of a value."""
        ndim = len(self.specs[value].shape)
        return array.reshape(-1, *[1] * (ndim - 1 - axis % ndim))

    def write(self, step: Step, *inputs: str) -> Any:
        settings = step.settings
        if not inputs:
            return self.constant(OPERATIONS[step.op].prepare(step)())
        if step.op in _SAME_NAME or step.op in _RENAMED:
            attributes = {"alpha" if name == "slope" else name: value for name, value in settings.items()}
            return self.node(_RENAMED.get(step.op, step.op), *inputs, **attributes)
        if step.op in _REDUCTIONS:
            options = {"keepdims": settings["keepdims"], "noop_with_empty_axes": 1}
            return self.node(f"Reduce{step.op}", *inputs, settings["axis"], **options)
        require(hasattr(self, step.op), "it has no form in standard operators")
        return getattr(self, step.op)(step, *inputs)

    def Square(self, step: Step, x: str) -> str:
        return self.node("Mul", x, x)

    def Softplus(self, step: Step, x: str) -> str:
        beta = float(step.settings["beta"])
        return self.node("Div", self.node("Softplus", self.node("Mul", x, beta)), beta)

    def Clip(self, step: Step, x: str) -> str:
        bounds = (step.settings[name] for name in ("x_min", "x_max"))
        return self.node("Clip", x, *("" if bound is None else float(bound) for bound in bounds))

    def Cast(self, step: Step, x: str) -> str:
        return self.cast(x, step.settings["typ"])

    def ArgMax(self, step: Step, x: str) -> str:
        axis = step.settings["axis"]
        x = self.node("Reshape", x, [-1]) if axis is None else x
        return self.cast(self.node("ArgMax", x, axis=axis or 0, keepdims=0), "int32")

    def Center(self, step: Step, x: str) -> str:
        mean = self.node("ReduceMean", self.cast(x, "float64"), keepdims=0)
        return self.node("Sub", x, self.cast(mean, "float32"))

    def Reshape(self, step: Step, x: str, like: str = "") -> str:
        return self.node("Reshape", x, self.shape(step))

    def BroadcastTo(self, step: Step, x: str, like: str = "") -> str:
        return self.node("Expand", x, self.shape(step))

    def Transpose(self, step: Step, x: str) -> str:
        axes = step.settings["axes"]
        return self.node("Transpose", x, **({"perm": [i % len(axes) for i in axes]} if axes else {}))

    def SplitAxis(self, step: Step, x: str) -> list[str]:
        cuts, axis = step.settings["indices"], step.settings["axis"]
        return [self.node("Slice", x, [a], [b], [axis]) for a, b in zip([0, *cuts], [*cuts, _END])]

    def GetItem(self, step: Step, x: str) -> str:
        index = [part for part in index_of(step) if part is not None]
        if step.arrays:
            picks = [part for part in index if part is not ... and not isinstance(part, slice)]
            require(len(picks) == 1 and picks[0].dtype != bool, "it may hold one integer array, and slices")
        axis, ndim = 0, len(self.specs[step.inputs[0]].shape)
        for part in index:
            if isinstance(part, slice) and part != slice(None):
                first, last = (0, _END) if (part.step or 1) > 0 else (_END, -_END)
                start, stop = (b if a is None else a for a, b in ((part.start, first), (part.stop, last)))
                x = self.node("Slice", x, [start], [stop], [axis], [part.step or 1])
            elif isinstance(part, (int, np.ndarray)):
                x = self.node("Gather", x, np.ravel(part).astype(np.int64), axis=axis)
            axis += ndim - len(index) + 1 if part is ... else 1
        return self.Reshape(step, x)

    def Pad(self, step: Step, x: str) -> str:
        value = np.array(step.settings["constant_values"], self.specs[step.inputs[0]].dtype)
        require(value.ndim == 0, "it may pad with one value only")
        return self.node("Pad", x, np.array(step.settings["pad_width"], np.int64).T.ravel(), value)

    def EmbedID(self, step: Step, x: str, W: str) -> str:
        ids, ignored = self.cast(x, "int64"), step.settings["ignore_label"]
        if ignored is None:
            return self.node("Gather", W, ids)
        used = self.node("Not", self.node("Equal", ids, np.int64(ignored)))
        rows = self.node("Gather", W, self.node("Mul", ids, self.cast(used, "int64")))
        return self.node("Mul", rows, self.node("Unsqueeze", self.cast(used, "float32"), [-1]))

    def LayerNormalization(self, step: Step, *inputs: str) -> str:
        return self.node("LayerNormalization", *inputs, epsilon=float(step.settings["eps"]))

    def FixedBatchNormalization(self, step: Step, x: str, *vectors: str) -> str:
        shape, eps = self.specs[step.inputs[0]].shape, float(step.settings["eps"])
        axes = feature_axes(len(shape), len(self.specs[step.inputs[1]].shape), step.settings["axis"])
        if axes == [1]:
            return self.node("BatchNormalization", x, *vectors, epsilon=eps)
        spread = [n if i in axes else 1 for i, n in enumerate(shape)]
        gamma, beta, mean, var = (self.node("Reshape", vector, spread) for vector in vectors)
        slope = self.node("Div", gamma, self.node("Sqrt", self.node("Add", var, eps)))
        return self.node("Add", self.node("Mul", self.node("Sub", x, mean), slope), beta)

    def BinarizeActivation(self, step: Step, x: str, scale: str, threshold: str) -> str:
        spread = [-1, *[1] * (len(self.specs[step.inputs[0]].shape) - 2)]
        scale = self.node("Reshape", scale, [1])
        limit = self.node("Mul", self.node("Reshape", threshold, spread), scale)
        return self.node("Where", self.node("Greater", x, limit), scale, 0.0)

    def quantized(self, description: Any, x: str, value: int, axis: int) -> str:
        if description is None:
            return x
        name, quantizer = description["name"], formats.rebuild(description)
        require(formats.is_elementwise(description), f"its activations are {name}, which ONNX lacks")
        if name == "ActivationBinarizer":
            scale, _, limit = quantizer._levels(np.float32(0))
            return self.node("Where", self.node("Greater", x, self.along(limit, value, axis)), scale, 0.0)
        if name == "DoReFaActivation":
            top = float(2**quantizer.bits - 1)
            return self.node(
                "Div", self.node("Round", self.node("Mul", self.node("Clip", x, 0.0, 1.0), top)), top
            )
        if quantizer.bits == 2:
            return self.node("Sign", x)  # the one case that wants 0 at 0
        above = self.node("GreaterOrEqual" if quantizer.zero == 1 else "Greater", x, 0.0)
        return self.node("Where", above, 1.0, float(quantizer._low))

    def Quantize(self, step: Step, x: str) -> str:
        axis = step.settings["axis"]
        return self.quantized(step.settings["quantizer"], x, step.inputs[0], 1 if axis is None else axis)

    def operands(self, step: Step, names: tuple[str, str], axes: tuple[int, int]) -> list[str]:
        slots = zip(("input", "weight"), names, step.inputs, axes)
        return [self.quantized(step.settings[slot], x, value, axis) for slot, x, value, axis in slots]

    def Linear(self, step: Step, x: str, W: str, b: str = "") -> str:
        transposed = step.settings.get("transb", True)
        x, W = self.operands(step, (x, W), (-1, -1 if transposed else -2))
        *lead, rows, columns = range(len(self.specs[step.inputs[1]].shape))
        y = self.node(
            "MatMul", x, self.node("Transpose", W, perm=[*lead, columns, rows]) if transposed else W
        )
        return self.node("Add", y, b) if b else y

    MatrixProduct = Linear

    def padded(self, x: str, window: Window, value: float, implicit: bool) -> tuple[str, dict[str, Any]]:
        """Return x and a window's attributes. The operator pads by itself if `implicit` and it can."""
        axes = zip(*vars(window).values())
        ends = [max((n - 1) * s + d * (k - 1) + 1 - size - p, 0) for size, k, s, p, d, n in axes]
        pads = [*window.pad, *ends]
        if not implicit or max(pads) >= min(window.ksize):
            x, pads = self.node("Pad", x, [0, 0, *window.pad, 0, 0, *ends], value), [0] * 4
        return x, {"kernel_shape": window.ksize, "strides": window.stride, "pads": pads}

    def convolved(self, step: Step, ksize: Any, x: str, *weights: str) -> str:
        window, value = window_of(step, self.specs[step.inputs[0]], ksize), step.settings["pad_value"]
        x, geometry = self.padded(x, window, float(value), not value)
        return self.node(
            "Conv", x, *weights, dilations=window.dilate, group=step.settings["groups"], **geometry
        )

    def Convolution2D(self, step: Step, x: str, W: str, *bias: str) -> str:
        ksize = self.specs[step.inputs[1]].shape[2:]
        return self.convolved(step, ksize, *self.operands(step, (x, W), (1, 1)), *bias)

    def MaxPooling2D(self, step: Step, x: str) -> str:
        require(len(step.outputs) == 1, "ONNX counts a pooling's indices differently")
        x, geometry = self.padded(x, window_of(step, self.specs[step.inputs[0]]), -np.inf, True)
        return self.node("MaxPool", x, **geometry)

    def AveragePooling2D(self, step: Step, x: str) -> str:
        x, geometry = self.padded(x, window_of(step, self.specs[step.inputs[0]]), 0.0, True)
        return self.node("AveragePool", x, count_include_pad=1, **geometry)

    def BitPooling(self, step: Step, x: str) -> str:
        direction = np.where(step.arrays["minimum"], -1, 1).astype(np.float32)[:, None, None]
        return self.node("Mul", self.MaxPooling2D(step, self.node("Mul", x, direction)), direction)

    def Pack(self, step: Step, x: str) -> str:
        y = self.specs[step.outputs[0]]
        threshold, flip = (
            self.along(step.arrays[name], step.outputs[0], y.packed_axis or 0)
            for name in ("threshold", "flip")
        )
        low = np.float32(-1 if y.dtype == "signs" else 0)
        above = self.node("GreaterOrEqual", x, threshold.astype(np.float32))
        return self.node("Where", above, np.where(flip, low, 1), np.where(flip, 1, low))

    def BitLinear(self, step: Step, x: str) -> str:
        W, arrays = packed.stored_bits(step).astype(np.int8), step.arrays
        W = 2 * W - 1 if step.settings["signed"] else W
        W = W.transpose(0, 3, 1, 2) if W.ndim == 4 else W
        whole, scales = self.specs[step.inputs[0]].packed_axis is not None, ["input_scale", "scale"]
        if "input_scale" in arrays and step.settings.get("pad_value"):  # the padding takes no scale
            x, whole = self.node("Mul", x, arrays[scales.pop(0)]), False
        if step.op == "BitConvolution":
            y, axis = self.convolved(step, W.shape[2:], x, self.cast(W, "float32")), 1
        else:
            x = self.node("Flatten", x) if W.ndim == 4 else x
            y, axis = self.node("MatMul", x, self.cast(W.reshape(len(W), -1).T, "float32")), -1
        # Rounding changes no integer, but stops a runtime from moving a scale or a norm into the weights,
        # after which a sum of 0 would come out with either sign.
        y = self.node("Round", y) if whole else y
        for name in (*scales, "bias"):
            op = "Add" if name == "bias" else "Mul"
            y = self.node(op, y, self.along(arrays[name], step.outputs[0], axis)) if name in arrays else y
        return self.Pack(step, y) if "threshold" in arrays else y

    BitConvolution = BitLinear


def _numbered(stem: str, count: int) -> list[str]:
    return [stem] if count == 1 else [f"{stem}{i}" for i in range(count)]
