"""The operations that make, multiply and pool packed bits.

A packed value is a BitMatrix. Images are channels-last, and a value of two axes is a stack of one matrix, as
the kernels take it.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from minilow.core.operation import Operation
from minilow.core.specs import Spec, checked_shape
from minilow.functions.checks import fixed_size, limited
from minilow.functions.convolution import Convolution2D
from minilow.functions.pooling import MaxPooling2D
from minilow.inference.graph.nodes import MAX_CONSTANT, Node
from minilow.inference.graph.operations.weights import check_array
from minilow.kernels.bits import BitMatrix, threshold_packer, word_count
from minilow.kernels.conv import table as conv_table
from minilow.kernels.conv.convolution import Convolution
from minilow.kernels.layout import channels_first, move_axis, working
from minilow.kernels.matmul import products, table
from minilow.kernels.operand import FloatMatrix, Operand, Plan
from minilow.kernels.ops import pooling
from minilow.kernels.reference.bits import to_words
from minilow.kernels.window import Pair, Window
from minilow.utils.arguments import choice, require
from minilow.utils.lengths import Shape, is_known

MAX_LENGTH = 2**24 - 1  # float32 holds every sum of so many bits
_BITS = ("signs", "steps")
_REALS = ("float16", "float32")


def store_bits(node: Node, bits: np.ndarray) -> None:
    """Give a node the weight `bits`, of shape (N, K) or (N, height, width, channels)."""
    node.settings["shape"] = list(bits.shape)
    node.arrays["weight"] = np.packbits(bits.reshape(len(bits), -1), axis=1, bitorder="little")


@dataclass(eq=False)
class Pack(Operation, name="Pack"):
    """The bits (x ≥ threshold) XOR flip, with one test for each channel on `axis`."""

    array_names = ("threshold", "flip")
    axis: int
    signed: bool
    threshold: np.ndarray
    flip: np.ndarray

    def infer(self, x: Spec) -> Spec:
        choice("the input's dtype", x.dtype, _REALS)
        allowed = (1, 3) if x.ndim == 4 else (x.ndim - 1,)
        require(
            self.axis > 0 and self.axis in allowed,
            f"axis must be the last one or an image's channels, got {self.axis} for shape {x.shape}",
        )
        require(self.axis != 1 or is_known(x.shape[1:]), "its images must keep their size in any batch")
        check_array("threshold", self.threshold, "float32", (x.shape[self.axis],))
        check_array("flip", self.flip, "bool", (x.shape[self.axis],))
        return Spec(x.shape, "signs" if self.signed else "steps", self.axis)

    def prepare(self, x: Spec) -> Callable[[np.ndarray], BitMatrix]:
        pack = threshold_packer(self.threshold, self.flip, self.signed)

        def run(x: np.ndarray) -> BitMatrix:
            x = move_axis(x, self.axis, -1)
            return pack(x[None] if x.ndim == 2 else x)

        return run


@dataclass(eq=False, kw_only=True)
class BitProduct(Operation):
    """Bits or floats times one-bit weights, of shape (N, K) or (N, height, width, channels).

    The sums are scaled and shifted to float32, or compared with a `threshold` to give bits.
    """

    array_names = ("weight", "input_scale", "scale", "bias", "threshold", "flip")
    packed_inputs = _BITS
    shape: Shape
    signed: bool
    output: str
    weight: np.ndarray
    input_scale: np.ndarray | None = None
    scale: np.ndarray | None = None
    bias: np.ndarray | None = None
    threshold: np.ndarray | None = None
    flip: np.ndarray | None = None

    def bits(self) -> np.ndarray:
        """Return the weights' bits, in `shape`."""
        count = math.prod(self.shape[1:])
        return np.unpackbits(self.weight, axis=1, count=count, bitorder="little").reshape(self.shape)

    def integers(self) -> np.ndarray:
        """Return the weights as int8, in the shape of the layer's W."""
        W = self.bits().astype(np.int8)
        return move_axis(2 * W - 1 if self.signed else W, -1, 1)

    def operand(self) -> BitMatrix:
        """Return the scaled weights."""
        *rows, length = self.shape
        words = to_words(self.bits()) if length % 32 else self.weight.view("<u4").reshape(*rows, -1)
        w = BitMatrix(words, length, self.signed)
        return w if self.scale is None else w.scaled(self.scale.reshape(-1, *[1] * len(rows[1:])))

    def check(self, x: Spec) -> None:
        """Check the arrays, and that they suit the input."""
        outputs, *inner = checked_shape(self.shape, 8 * MAX_CONSTANT)
        require(len(inner) in (1, 3), f"the weight must have 2 or 4 axes, got shape {self.shape}")
        length = math.prod(inner)
        require(length <= MAX_LENGTH, f"a sum may have {MAX_LENGTH} terms, got {length}")
        check_array("weight", self.weight, "uint8", (outputs, -(-length // 8)))
        names = {name for name in self.array_names if getattr(self, name) is not None}
        if x.packed_axis is None:
            choice("the input's dtype", x.dtype, _REALS)
            require(names <= {"weight", "scale", "bias"}, "a real input allows only a scale and a bias")
        if names & {"threshold", "flip"}:
            require(
                names == {"weight", "threshold", "flip"},
                "threshold goes with flip, and with no scale or bias",
            )
            check_array("threshold", self.threshold, "int32", (outputs,))
            check_array("flip", self.flip, "bool", (outputs,))
        for name in names & {"input_scale", "scale", "bias"}:
            check_array(name, getattr(self, name), "float32", () if name == "input_scale" else (outputs,))
        choice("output", self.output, _BITS if "threshold" in names else ("float32",))

    def result(self, shape: Shape, axis: int) -> Spec:
        return Spec(shape, self.output, None if self.threshold is None else axis)

    def plan(self, x: Spec) -> Plan:
        """Return the plan that training would take."""
        w = self.operand()
        example: Operand = FloatMatrix(np.empty((0, 0, 0), np.float32))
        if x.packed_axis is not None:
            channels = x.shape[x.packed_axis]
            words = np.empty((0, 1, 1, word_count(channels)), np.uint32)
            example = BitMatrix(words, channels, x.dtype == "signs", self.input_scale)
        plan = self.look_up(x, example, w, products.engine_for(example, w), self.bias)
        if self.threshold is None or self.flip is None:
            return plan
        pack = threshold_packer(self.threshold, self.flip, self.output == "signs")
        return Plan(plan.kernel, lambda x: pack(plan.run(x)))

    def look_up(self, x: Spec, example: Operand, w: BitMatrix, *arguments: Any) -> Plan:
        """Return the plan that the kernels' table has for these operands."""
        raise NotImplementedError

    def as_operand(self, x: np.ndarray | BitMatrix, axis: int) -> Any:
        """Return the input, whose channels are on `axis` if it is an array, as a plan takes it."""
        if isinstance(x, np.ndarray):
            return FloatMatrix(move_axis(working(x), axis, -1))
        return x if self.input_scale is None else x.scaled(self.input_scale)


class BitLinear(BitProduct, name="BitLinear"):
    """A dense layer. With a weight of four axes, it flattens a packed image."""

    def integers(self) -> np.ndarray:
        return super().integers().reshape(self.shape[0], -1)

    def infer(self, x: Spec) -> Spec:
        self.check(x)
        outputs, *inner = self.shape
        if len(inner) == 3:
            rows = x.shape[:1]
            fits = x.packed_axis == 1 and [*x.shape[2:], x.shape[1]] == inner
        else:
            rows = x.shape[:-1]
            fits = bool(rows) and x.packed_axis in (None, len(rows)) and x.shape[-1] == inner[0]
        require(fits, f"a weight of shape {(outputs, *inner)} does not fit the input, {x}")
        return self.result((*rows, outputs), len(rows))

    def look_up(self, x: Spec, example: Operand, w: BitMatrix, *arguments: Any) -> Plan:
        return table.plan("product", example, w.merged(1, self.shape[0]), *arguments)

    def prepare(self, spec: Spec) -> Callable[..., Any]:
        multiply, flattens = self.plan(spec).run, len(self.shape) == 4

        def run(x: Any) -> Any:
            x = self.as_operand(x, -1)
            rows = x.shape[:1] if flattens else x.shape[-spec.ndim : -1]
            y = multiply(x.merged(1, *rows) if flattens else x.reshape_rows(1, math.prod(rows)))
            if self.threshold is None:
                return y.reshape(*rows, self.shape[0])
            return y if len(rows) == 1 else y.reshape_rows(*rows)

        return run


@dataclass(eq=False, kw_only=True)
class BitConvolution(BitProduct, name="BitConvolution"):
    stride: int | Pair
    pad: int | Pair
    cover_all: bool
    dilate: int | Pair
    groups: int
    pad_value: int

    def __post_init__(self) -> None:
        self.in_floats = Convolution2D(
            None, self.stride, self.pad, self.cover_all, self.dilate, self.groups, self.pad_value
        )
        self.window = self.in_floats.window

    def infer(self, x: Spec) -> Spec:
        self.check(x)
        require(x.packed_axis in (None, 1), "the input must be packed along its channels")
        fixed_size(x)
        outputs, height, width, depth = self.shape
        W = Spec((outputs, depth, height, width), "float32")
        return self.result(self.in_floats.output_shape(x, W, None), 1)

    def look_up(self, x: Spec, example: Operand, w: BitMatrix, *arguments: Any) -> Plan:
        convolution = Convolution.shared(
            self.window(fixed_size(x), self.shape[1:3]), self.groups, self.pad_value
        )
        return conv_table.plan("convolution", example, w, convolution, *arguments)

    def prepare(self, spec: Spec) -> Callable[..., Any]:
        convolve = self.plan(spec).run

        def run(x: Any) -> Any:
            y = convolve(self.as_operand(x, 1))
            return channels_first(y) if self.threshold is None else y

        return run


@dataclass(eq=False)
class BitPooling(Operation, name="BitPooling"):
    """The OR of the bits in each window, or their AND in the channels where `minimum` is set."""

    array_names = ("minimum",)
    packed_inputs = _BITS
    ksize: int | Pair
    stride: int | Pair
    pad: int | Pair
    cover_all: bool
    minimum: np.ndarray

    def window(self, size: Pair) -> Window:
        return MaxPooling2D(self.ksize, self.stride, self.pad, self.cover_all, False).window(size)

    def infer(self, x: Spec) -> Spec:
        window = limited(self.window(fixed_size(x)))
        require(x.packed_axis == 1, "the input must be packed along its channels")
        require(not window.has_empty_window, "every window must hold a pixel")
        check_array("minimum", self.minimum, "bool", (x.shape[1],))
        return x._replace(shape=(*x.shape[:2], *window.out_size))

    def prepare(self, x: Spec) -> Callable[..., Any]:
        return pooling.bit_pooler(self.window(fixed_size(x)), self.minimum)
