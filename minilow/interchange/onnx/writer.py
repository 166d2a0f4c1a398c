"""A frozen graph in ONNX's standard operators. Packed bits become floats that are ±1, or 0 and 1."""

import itertools
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

import numpy as np

from minilow.core.specs import Spec
from minilow.inference.graph.checking import infer
from minilow.inference.graph.expressions import AXIS, Expression, is_number
from minilow.inference.graph.following import statement
from minilow.inference.graph.nodes import Graph, Node, leaves, makers_of
from minilow.inference.graph.operations import window_of
from minilow.kernels.window import Window
from minilow.utils.arguments import require
from minilow.utils.lengths import BATCH, Length, Shape, is_known

OPSET, IR_VERSION = 18, 8
_ON_LENGTHS = {
    "+": "Add",
    "-": "Sub",
    "*": "Mul",
    "/": "Div",
    "**": "Pow",
    "floor": "Floor",
    "round": "Round",
    "<": "Less",
    "<=": "LessOrEqual",
    "==": "Equal",
    ">=": "GreaterOrEqual",
    ">": "Greater",
}
# The operations that may be in float64, through which an imported model divides and counts integers exactly.
_IN_DOUBLES = (
    *("Constant", "Range", "Cast", "Reshape", "Transpose", "BroadcastTo", "GetItem"),
    *("Add", "Subtract", "Multiply", "Divide", "MatMul", "Minimum", "Clip", "Compare"),
)
# The operator that takes an operation's own inputs and settings; or a function of (writer, node, *input
# names) that emits ONNX nodes and returns the names of the outputs.
Converter = str | Callable[..., Any]


class OnnxWriter:
    """Has each node's converter emit ONNX nodes. Values go by their names in the ONNX graph."""

    title = "ONNX"
    domains: dict[str, int] = {}  # those besides the standard one, with their versions

    def __init__(self, onnx: ModuleType, graph: Graph, converters: dict[str, Converter]) -> None:
        self.onnx, self.graph, self.converters = onnx, graph, converters
        self.specs = infer(graph)
        self.makers = makers_of(graph.nodes)
        self.emitted: list[Any] = []
        self.initializers: list[Any] = []
        self.inputs = _numbered("input", len(graph.inputs))
        self.names: dict[int, Any] = dict(enumerate(self.inputs))
        self.count = itertools.count()
        self.conditions = list(graph.conditions)  # to which a converter may add
        self.unfollowed: list[dict[str, Any]] = []  # the current node's `lengths` that are yet to be used

    def write_nodes(self) -> None:
        """Emit the graph's nodes, and note the names of their results."""
        names = self.names
        for node in self.graph.nodes:
            try:
                dtypes = {self.specs[value].dtype for value in (*node.inputs, *node.outputs)}
                lacking = {"float16"} if node.op in _IN_DOUBLES else {"float16", "float64"}
                require(not dtypes & lacking, "only float32 models are exported")
                self.unfollowed = list(node.lengths)
                results = self.write(node, *(names[value] for value in node.inputs))
                require(
                    not self.unfollowed, "its settings follow a dynamic axis, and ONNX takes only fixed ones"
                )
            except ValueError as error:
                where = f" in {node.layer}" if node.layer else ""
                raise ValueError(f"cannot export {node.op}{where} to {self.title}: {error}") from None
            names.update(zip(node.outputs, leaves(results)))

    def model(self) -> Any:
        helper, names = self.onnx.helper, self.names
        self.write_nodes()
        values = list(leaves(self.graph.outputs))
        names[values[0]] = self.guarded(values[0])
        outputs = dict(zip(_numbered("output", len(values)), values))
        for name, value in outputs.items():
            if self.emitted and self.emitted[-1].output == [names[value]] and len(outputs) == 1:
                self.emitted[-1].output[0] = name  # hls4ml loses an output that comes from an Identity
            else:
                self.emitted.append(helper.make_node("Identity", [names[value]], [name]))
        ends = (
            [self.info(*end) for end in zip(self.inputs, names)],
            [self.info(*end) for end in outputs.items()],
        )
        nodes, read = _needed(self.emitted, set(outputs))
        model = helper.make_model(
            helper.make_graph(nodes, "minilow", *ends, [x for x in self.initializers if x.name in read]),
            opset_imports=[helper.make_opsetid(*each) for each in ({"": OPSET} | self.domains).items()],
            ir_version=IR_VERSION,
            producer_name="minilow",
        )
        return self.onnx.shape_inference.infer_shapes(model) if self.graph.dynamic else model

    def info(self, name: str, value: int) -> Any:
        shape = [{BATCH: "batch"}.get(n) if isinstance(n, Length) else n for n in self.specs[value].shape]
        if self.graph.dynamic and name in self.inputs:
            shape = [f"{name}_axis{i}" if i in self.graph.dynamic[value] else n for i, n in enumerate(shape)]
        elif self.graph.dynamic:  # ONNX's own inference fills in the fixed lengths
            shape = [n if n == "batch" else None for n in shape]
        return self.onnx.helper.make_tensor_value_info(name, self.code(self.specs[value].dtype), shape)

    def code(self, dtype: str) -> int:
        return self.onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))

    def emit(self, op: str, *inputs: Any, **attributes: Any) -> str:
        """Add an ONNX node. An input that is no name is a constant: a float is float32, and a list int64."""
        name = f"{op}{next(self.count)}"
        sources = [x if isinstance(x, str) else self.constant(x) for x in inputs]
        self.emitted.append(self.onnx.helper.make_node(op, sources, [name], **attributes))
        return name

    def constant(self, value: Any) -> str:
        array = np.asarray(value, {float: np.float32, list: np.int64}.get(type(value)))
        self.initializers.append(
            self.onnx.numpy_helper.from_array(array, f"constant{len(self.initializers)}")
        )
        return self.initializers[-1].name

    def cast(self, x: Any, dtype: str) -> str:
        return self.emit("Cast", x, to=self.code(dtype))

    def input(self, node: Node, position: int = 0) -> Spec:
        return self.specs[node.inputs[position]]

    def followed(self, node: Node, *at: str | int) -> str | None:
        """Return a vector of the one number at this place in the settings, if that follows a dynamic axis."""
        for length in (length for length in node.lengths if length["at"] == list(at)):
            self.unfollowed = [other for other in self.unfollowed if other is not length]
            return self.cast(self.computed(length["value"]), "int64")
        return None

    def computed(self, expression: Expression) -> str:
        """Return a vector of an expression's one number: as float64, which holds lengths exactly."""
        if is_number(expression):
            return self.constant(np.array([expression], np.float64))
        name, *operands = expression
        if name == AXIS:
            value, axis = operands
            return self.cast(self.emit("Shape", self.names[value], start=axis, end=axis + 1), "float64")
        if name == "//":
            return self.computed(("floor", ("/", *operands)))
        if name == "%":  # ONNX's own takes the sign of the dividend
            return self.computed(("-", operands[0], ("*", operands[1], ("//", *operands))))
        if name == "!=":
            return self.emit("Not", self.computed(("==", *operands)))
        require(name in _ON_LENGTHS, f"{name} on a length has no form in {self.title}")
        return self.emit(_ON_LENGTHS[name], *map(self.computed, operands))

    def guarded(self, value: int) -> str:
        """Return a value in such a way that a runtime fails if a condition is broken, and names that."""
        y = self.names[value]
        for number, condition in enumerate(self.conditions):
            broken = self.cast(self.emit("Not", self.computed(condition.test)), "int64")
            unchanged = np.ones((1, min(len(self.specs[value].shape), 1)), np.int64)
            shape = self.emit("Gather", unchanged, self.emit("Squeeze", broken))  # row 1 is out of bounds
            self.emitted[-1].name = f"condition {number}: {statement(self.graph, condition)}"
            y = self.emit("Expand", y, shape)
        return y

    def numbers(self, node: Node, name: str) -> list[int] | str:
        """Return a setting that is a list of integers, as a list or, if it is not fixed, as a name."""
        parts = [self.followed(node, name, i) or [n] for i, n in enumerate(node.settings[name])]
        return self.emit("Concat", *parts, axis=0) if node.lengths else list(node.settings[name])

    def along(self, array: np.ndarray, value: int, axis: int) -> np.ndarray:
        """Shape a vector so that it broadcasts along one axis of a value."""
        ndim = len(self.specs[value].shape)
        return array.reshape(-1, *[1] * (ndim - 1 - axis % ndim))

    def affine(self, y: str, node: Node, scale: np.ndarray | None, bias: np.ndarray | None) -> str:
        """Scale and shift each output of a dense layer or a convolution."""
        axis = 1 if "groups" in node.settings else -1
        for op, vector in ("Mul", scale), ("Add", bias):
            if vector is not None:
                y = self.emit(op, y, self.along(vector, node.outputs[0], axis))
        return y

    def scan(
        self, body: Callable[..., list[str]], states: Sequence[str], scanned: list[str], reverse: bool
    ) -> list[str]:
        """Add a loop over axis 0 of floats and any masks. `body` gives the new states and one result."""
        helper = self.onnx.helper
        outer, self.emitted = self.emitted, []
        dtypes = ["float32"] * (len(states) + 1) + ["bool"] * (len(scanned) - 1)
        inputs = {f"step{next(self.count)}": dtype for dtype in dtypes}
        outputs = {self.emit("Identity", name): "float32" for name in body(*inputs)}
        ends = [
            [helper.make_tensor_value_info(x, self.code(t), None) for x, t in end.items()]
            for end in (inputs, outputs)
        ]
        graph = helper.make_graph(self.emitted, "step", *ends)
        self.emitted = outer
        results = [f"Scan{next(self.count)}" for _ in outputs]
        directions = {
            "scan_input_directions": [int(reverse)] * len(scanned),
            "scan_output_directions": [int(reverse)],
        }
        self.emitted.append(
            helper.make_node(
                "Scan", [*states, *scanned], results, body=graph, num_scan_inputs=len(scanned), **directions
            )
        )
        return results

    def write(self, node: Node, *inputs: str) -> str | list[str]:
        require(node.op in self.converters, "it has no form in standard operators")
        return self.converted(self.converters[node.op], node, *inputs)

    def converted(self, converter: Converter, node: Node, *inputs: str) -> str | list[str]:
        if callable(converter):
            return converter(self, node, *inputs)
        return self.emit(converter, *inputs, **node.settings)

    def padded(
        self, node: Node, x: str, value: float | np.uint8, implicit: bool, ksize: Shape | None = None
    ) -> tuple[str, dict[str, Any]]:
        """Return x and a window's attributes. The operator pads by itself if `implicit` and it can."""
        window = window_of(node, self.input(node), *[ksize] if ksize else [])
        axes = zip(window.size, window.ksize, window.stride, window.pad, window.dilate, window.out_size)
        ends = [max((n - 1) * s + d * (k - 1) + 1 - size - p, 0) for size, k, s, p, d, n in axes]
        if self.graph.dynamic or not is_known(self.input(node).shape[2:]):
            # Only the most padding suits every size.
            ends = [p + overhang for p, overhang in zip(window.pad, window.overhang)]
        pads = [*window.pad, *ends]
        is_wide = any(pad >= k for pad, k in zip(pads, 2 * tuple(window.ksize)))
        if not implicit or (is_wide and not ksize):  # which a runtime's pooling refuses
            x = self.emit("Pad", x, [0, 0, *window.pad, 0, 0, *ends], value)
            pads = [0] * 4
        geometry = {"kernel_shape": window.ksize, "strides": window.stride, "pads": pads}
        return x, geometry | ({"dilations": window.dilate} if ksize else {})

    def convolved(self, node: Node, ksize: Shape, x: str, *weights: str) -> str:
        value = node.settings["pad_value"]
        x, geometry = self.padded(node, x, float(value), not value, ksize)
        return self.emit("Conv", x, *weights, group=node.settings["groups"], **geometry)

    def spread(self, window: Window, groups: int, x: str, W: str | np.ndarray) -> str:
        """Add the adjoint of the convolution with this window and W."""
        axes = window.vertical, window.horizontal
        spare = [axis.ends(0, axis.count)[1] + 1 - axis.size for axis in axes]  # beyond the far edges
        geometry = {
            "strides": window.stride,
            "dilations": window.dilate,
            "pads": [*window.pad, *(max(n, 0) for n in spare)],
            "output_padding": [max(-n, 0) for n in spare],
        }
        return self.emit("ConvTranspose", x, W, group=groups, **geometry)


def _needed(nodes: list[Any], names: set[str]) -> tuple[list[Any], set[str]]:
    """Return the nodes that `names` depend on, and all the names that those read, in their loops too."""
    kept = []
    for node in reversed(nodes):
        if names.intersection(node.output):
            names.update(node.input, *(inner.input for each in node.attribute for inner in each.g.node))
            kept.append(node)
    return kept[::-1], names


def _numbered(stem: str, count: int) -> list[str]:
    return [stem] if count == 1 else [f"{stem}{i}" for i in range(count)]
