"""A frozen graph in ONNX's standard operators. Packed bits become floats that are ±1, or 0 and 1."""

import os
from typing import Any

import numpy as np

from minilow.inference.checking import infer
from minilow.inference.frozen import FrozenModel, freeze
from minilow.inference.graph import FrozenStep, Graph, Spec, leaves, require, window_of
from minilow.inference.lengths import BATCH, Length, is_known
from minilow.inference.records import OPERATIONS
from minilow.kernels.window import Window
from minilow.link import Link
from minilow.utils.arguments import import_extra
from minilow.utils.files import atomic_write

OPSET, IR_VERSION = 18, 8


def export_onnx(model: Link | FrozenModel, example: Any, path: str | os.PathLike[str]) -> None:
    """Write a feed-forward float32 model, as `freeze` sees it, to an ONNX file with a dynamic batch size.

    It uses only standard operators (opset 18), so bits and integers are multiplied there as floats. Signs are
    comparisons, which keeps their value at 0; a NaN does not pass through them. The inputs are named 'input'
    (or 'input0', 'input1', ...) and the outputs likewise. A ValueError names an operation that has no ONNX
    form. `model` is left unchanged; it may be frozen already, and then `example` must be None or fit it.
    """
    onnx = import_extra("onnx", "onnx", "export_onnx")
    frozen = model if isinstance(model, FrozenModel) else freeze(model, example)
    if frozen is model and example is not None:
        frozen(*example) if isinstance(example, tuple) else frozen(example)
    content = OnnxWriter(onnx, frozen._graph).model()
    onnx.checker.check_model(content)
    with atomic_write(path) as file:
        file.write(content.SerializeToString())


class OnnxWriter:
    """Has each step's record add its nodes. Values go by their names in the ONNX graph."""

    def __init__(self, onnx: Any, graph: Graph) -> None:
        self.onnx, self.graph = onnx, graph
        self.specs = infer(graph)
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
        shape = [{BATCH: "batch"}.get(n) if isinstance(n, Length) else n for n in self.specs[value].shape]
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

    def input(self, step: FrozenStep, position: int = 0) -> Spec:
        return self.specs[step.inputs[position]]

    def along(self, array: np.ndarray, value: int, axis: int) -> np.ndarray:
        """Shape a vector so that it broadcasts along one axis of a value."""
        ndim = len(self.specs[value].shape)
        return array.reshape(-1, *[1] * (ndim - 1 - axis % ndim))

    def write(self, step: FrozenStep, *inputs: str) -> Any:
        form: Any = OPERATIONS[step.op].onnx
        require(form, "it has no form in standard operators")
        if callable(form):
            return form(self, step, *inputs)
        return self.node(form, *inputs, **step.settings)

    def padded(self, step: FrozenStep, x: str, value: float, implicit: bool, ksize: Any = None) -> Any:
        """Return x and a window's attributes. The operator pads by itself if `implicit` and it can."""
        window = window_of(step, self.input(step), ksize)
        axes = zip(window.size, window.ksize, window.stride, window.pad, window.dilate, window.out_size)
        ends = [max((n - 1) * s + d * (k - 1) + 1 - size - p, 0) for size, k, s, p, d, n in axes]
        if not is_known(self.input(step).shape[2:]):  # then only the most padding suits every size
            covers = step.settings.get("cover_all", False)
            ends = [p + s - 1 if covers else p for p, s in zip(window.pad, window.stride)]
        pads = [*window.pad, *ends]
        if not implicit or max(pads) >= min(window.ksize):
            x, pads = self.node("Pad", x, [0, 0, *window.pad, 0, 0, *ends], value), [0] * 4
        geometry = {"kernel_shape": window.ksize, "strides": window.stride, "pads": pads}
        return x, geometry | ({"dilations": window.dilate} if ksize else {})

    def convolved(self, step: FrozenStep, ksize: Any, x: str, *weights: str) -> str:
        value = step.settings["pad_value"]
        x, geometry = self.padded(step, x, float(value), not value, ksize)
        return self.node("Conv", x, *weights, group=step.settings["groups"], **geometry)

    def spread(self, window: Window, groups: int, x: str, W: str) -> str:
        """Add the adjoint of the convolution with this window and W."""
        axes = window.vertical, window.horizontal
        spare = [axis.ends(0, axis.count)[1] + 1 - axis.size for axis in axes]  # beyond the far edges
        pads, extra = [*window.pad, *(max(n, 0) for n in spare)], [max(-n, 0) for n in spare]
        geometry = {
            "strides": window.stride,
            "dilations": window.dilate,
            "pads": pads,
            "output_padding": extra,
        }
        return self.node("ConvTranspose", x, W, group=groups, **geometry)


def _numbered(stem: str, count: int) -> list[str]:
    return [stem] if count == 1 else [f"{stem}{i}" for i in range(count)]
