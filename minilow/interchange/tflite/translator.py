"""The ONNX nodes of a TFLite graph while they are being written, and the layout of each value."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from minilow.interchange.network import NetworkNode
from minilow.interchange.tflite.flatbuffer import Operator, Tensor
from minilow.utils.arguments import choice, require

TO_FIRST, TO_LAST = [0, 3, 1, 2], [0, 2, 3, 1]  # which move the channels of images
# The bounds of each fused activation, by its number in the schema.
_BOUNDS = {0: None, 1: (0, np.inf), 2: (-1, 1), 3: (0, 6)}


class Translator:
    """Values go by name, and hold real numbers, so a quantised tensor's is a DequantizeLinear's result.

    An image keeps its channels first from one layer to the next, and is transposed only for a reader that
    needs the file's order.

    Attributes:
        name: That of the nodes of the current operator.
        flat_images: For a tensor that is a flattened image, that image.
    """

    def __init__(self) -> None:
        self.nodes: list[NetworkNode] = []
        self.constants: dict[str, np.ndarray] = {}
        self.name = "input"
        self.flat_images: dict[int, Tensor] = {}
        self._made: dict[
            int, tuple[str, bool]
        ] = {}  # each tensor's value, and whether its channels are first
        self._moved: dict[int, str] = {}  # in the other layout

    def emit(self, op: str, *inputs: Any, **attributes: Any) -> str:
        """Add a node. An input that is no name is a constant, and a float is float32."""
        return self.emit_several(op, 1, *inputs, **attributes)[0]

    def emit_several(self, op: str, count: int, *inputs: Any, **attributes: Any) -> list[str]:
        reads = [x if isinstance(x, str) else self._constant(x) for x in inputs]
        outputs = [f"{self.name}/{len(self.nodes)}/{i}" for i in range(count)]
        self.nodes.append(NetworkNode(op, self.name, reads, outputs, attributes))
        return outputs

    def _constant(self, value: Any) -> str:
        name = f"constant_{len(self.constants)}"
        self.constants[name] = np.asarray(value, np.float32 if isinstance(value, float) else None)
        return name

    def has_channels_first(self, *tensors: Tensor) -> bool:
        """Return whether an operator that takes either layout should take these with their channels first."""
        made_so = any(self._made.get(x.number, ("", False))[1] for x in tensors)
        return made_so and all(len(x.shape) <= 4 for x in tensors)

    def value(self, x: Tensor, first: bool = False) -> str:
        """Return a tensor in the file's order of axes, or as images with their channels `first`."""
        if x.number not in self._made:
            self._made[x.number] = self._of_constant(x), False
        name, is_first = self._made[x.number]
        if is_first == first or (first and not x.shape):
            return name
        if x.number not in self._moved:
            if first and len(x.shape) < 4:  # it is broadcast against images
                name = self.emit("Unsqueeze", name, list(range(4 - len(x.shape))))
            self._moved[x.number] = self.emit("Transpose", name, perm=TO_FIRST if first else TO_LAST)
        return self._moved[x.number]

    def _of_constant(self, x: Tensor) -> str:
        require(x.values is not None, f"it reads the tensor {x.name!r}, which has no value by then")
        if x.scale is None or x.dtype.itemsize > 1:
            return self._constant(self.numbers(x))
        return self.emit("DequantizeLinear", x.values, x.scale, x.zero, axis=x.axis)

    def numbers(self, x: Tensor) -> np.ndarray:
        """Return the real numbers of a tensor that has to be a constant."""
        if x.values is None:
            raise ValueError(f"its input {x.name!r} must be a constant: convert the model with fixed shapes")
        if x.scale is None:
            return x.values.astype(np.float32) if x.dtype == np.float16 else x.values
        along = [-1 if axis == x.axis else 1 for axis in range(x.values.ndim)]
        return ((x.values - x.zero.reshape(along).astype(float)) * x.scale.reshape(along)).astype(np.float32)

    def take_input(self, x: Tensor, name: str) -> None:
        self._made[x.number] = (
            name if x.scale is None else self.emit("DequantizeLinear", name, x.scale, x.zero),
            False,
        )

    def output(self, y: Tensor) -> str:
        return (
            self.value(y) if y.scale is None else self.emit("QuantizeLinear", self.value(y), y.scale, y.zero)
        )

    def give(self, y: Tensor, name: str, first: bool = False) -> None:
        """Let a tensor be this value, rounded to the tensor's own levels."""
        require(y.number not in self._made, f"it makes the tensor {y.name!r}, which exists already")
        if y.scale is not None:
            name = self.emit(
                "DequantizeLinear", self.emit("QuantizeLinear", name, y.scale, y.zero), y.scale, y.zero
            )
        self._made[y.number] = name, first

    def give_moved(self, op: Operator, name: str, first: bool = False) -> None:
        """Do not round again what has its levels, so that a layer can take in a padding before it."""
        x, y = op.inputs[0], op.outputs[0]
        are_alike = np.all(x.scale == y.scale) and np.all(x.zero == y.zero)
        self.give(y._replace(scale=None) if are_alike else y, name, first)

    def give_activated(self, op: Operator, name: str, first: bool = False) -> None:
        """Give an operator's result after its fused activation."""
        bounds = _BOUNDS[choice("its fused activation", op.option("FusedActivationFunction"), _BOUNDS)]
        if bounds:
            name = (
                self.emit("Relu", name)
                if bounds[1] == np.inf
                else self.emit("Clip", name, *map(float, bounds))
            )
        self.give(op.outputs[0], name, first)


def axes_in(axes: Sequence[int] | np.ndarray, first: bool) -> list[int]:
    """Return where axes of the file lie in a value, whose channels may be `first`."""
    return [TO_LAST[axis] if first else axis for axis in np.ravel(axes).tolist()]
