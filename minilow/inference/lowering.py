"""From two traces of a model, at different batch sizes and on different data, to a graph."""

from __future__ import annotations

import json
from typing import Any

import numpy as np

from minilow import operators
from minilow.functions import products
from minilow.functions.convolution import Convolution2D
from minilow.functions.pooling import MaxPooling2D
from minilow.functions.quantized_product import FULL, active
from minilow.functions.recurrence import SLOTS, Recurrence, Unpad
from minilow.functions.scaled_linear import ScaledLinear, divisor, mean
from minilow.functions.shapes import BroadcastTo
from minilow.inference import formats, packed
from minilow.inference.builtins import BUILTINS, FUNCTIONS, GEOMETRY
from minilow.inference.graph import Graph, Spec, Step, leaves, mapped, needed, require
from minilow.inference.tracing import Call, Trace, Value, same
from minilow.kernels.bits import BitMatrix
from minilow.kernels.convolution import usable
from minilow.kernels.reference.bits import _to_bits
from minilow.kernels.reference.cells import CELLS
from minilow.quantizers.activation import ActivationBinarizer
from minilow.quantizers.base import Quantize
from minilow.quantizers.precision import Precision
from minilow.quantizers.signs import Sign
from minilow.quantizers.signs import Step as StepQuantizer

PRODUCTS = (products.Linear, products.MatrixProduct, products.ScaledProduct, Convolution2D)
_SPECIAL = (*PRODUCTS, ScaledLinear, Recurrence, Quantize, operators.Reshape, operators.GetItem, BroadcastTo)
_UNTRACEABLE = (
    "changes with the data or the batch size, but does not come from a Function; "
    "compute it from Variables with minilow.functions, not from their arrays"
)


def lower(first: Trace, second: Trace) -> Graph:
    """Return the graph of two traces that agree in everything but their batch size."""
    calls, others = needed(first.calls, first.outputs), needed(second.calls, second.outputs)
    wiring = [
        [(type(call.function), [x.varies for x in call.inputs]) for call in run] for run in (calls, others)
    ]
    require(
        wiring[0] == wiring[1] and mapped(bool, first.outputs) == mapped(bool, second.outputs),
        "cannot freeze the model: its Python control flow changes with the data or the batch size",
    )
    builder = _Builder(first, second)
    for call, other in zip(calls, others):
        builder.layer = call.layer
        try:
            builder.call(call, other)
        except ValueError as error:
            where = f" in {call.layer}" if call.layer else ""
            raise ValueError(f"cannot freeze {call.function.label}{where}: {error}") from None
    builder.layer = ""
    pairs = zip(leaves(first.outputs), leaves(second.outputs))
    numbers = {y: builder.value(y, other, "cannot freeze the model: an output") for y, other in pairs}
    inputs = [Spec(x.array.shape[1:], x.array.dtype.name) for x in first.inputs]
    graph = Graph(inputs, builder.steps, mapped(numbers.get, first.outputs))
    graph.prune()
    read = set(leaves([graph.outputs, *(step.inputs for step in graph.steps)]))
    for number in range(len(inputs)):
        require(number in read, f"cannot freeze the model: no Function carries input {number} to an output")
    return graph


def _plain(settings: Any) -> Any:
    """Return `settings` as they will come back from a file."""
    return json.loads(json.dumps(settings, default=lambda value: value.tolist()))


def _two_level(quantizer: Any) -> Sign | StepQuantizer | None:
    """For a one-bit Sign or Step, return a quantiser that leaves its two values as they are."""
    return type(quantizer)() if type(quantizer) in (Sign, StepQuantizer) and quantizer.bits == 1 else None


def _index(function: operators.GetItem) -> tuple[list[Any], dict[str, np.ndarray]]:
    index: list[Any] = []
    arrays = {}
    for i, part in enumerate(function.index):
        if isinstance(part, (list, tuple, np.ndarray)):
            arrays[f"index{i}"], part = np.array(part), f"index{i}"
        index.append(
            [part.start, part.stop, part.step] if isinstance(part, slice) else "..." if part is ... else part
        )
    return index, arrays


class _Builder:
    def __init__(self, first: Trace, second: Trace) -> None:
        self.batches = len(first.inputs[0].array), len(second.inputs[0].array)
        self.numbers = {x: i for trace in (first, second) for i, x in enumerate(trace.inputs)}
        self.count, self.layer = len(first.inputs), ""
        self.steps: list[Step] = []
        self.constants: dict[int, np.ndarray] = {}
        self.two_level: dict[int, Any] = {}  # the values that a Sign or Step made
        self.shared: dict[Any, int] = {}

    def add(self, op: str, inputs: Any, settings: Any = None, arrays: Any = None, outputs: int = 1) -> int:
        """Append a step and return the number of its first output."""
        numbers = list(range(self.count, self.count + outputs))
        self.count += outputs
        self.steps.append(Step(op, list(inputs), numbers, _plain(settings or {}), arrays or {}, self.layer))
        return numbers[0]

    def constant(self, array: Any) -> int:
        number = self.add("Constant", (), arrays={"value": np.array(array, order="C")})
        self.constants[number] = np.asarray(array)
        return number

    def cast(self, x: int, source: Any, target: Any) -> int:
        return x if source == target else self.add("Cast", [x], {"typ": np.dtype(target).name})

    def value(self, x: Value, other: Value, what: str = "an operand") -> int:
        """Return the number of a value that the two traces saw in the same place."""
        if x.varies or other.varies:
            require(self.numbers.get(x, -1) == self.numbers.get(other), f"{what} follows Python control flow")
            return self.numbers[x]
        a, b = x.array, other.array
        if same(a, b):
            if x not in self.numbers:
                self.numbers[x] = self.constant(a)
            return self.numbers[x]
        # Such as an initial state of zeros, which is the same for each sample.
        require(a.ndim == b.ndim and a.size and b.size, f"{what} {_UNTRACEABLE}")
        one = a[(..., *(slice(None if m == n else 1) for m, n in zip(a.shape, b.shape)))]
        require(all(same(np.broadcast_to(one, c.shape), c) for c in (a, b)), f"{what} {_UNTRACEABLE}")
        return self.reshape("BroadcastTo", self.constant(one), a.shape, b.shape)

    def reshape(self, op: str, x: int, shape: Any, other: Any) -> int:
        """Add a step that gives `shape` at the first trace's batch size, and `other` at the second's."""
        shape, axes = list(shape), [i for i, (m, n) in enumerate(zip(shape, other)) if m != n]
        if op == "Reshape" and len(axes) == 1:
            shape[axes.pop()] = -1
        follows = all(shape[i] * self.batches[1] == other[i] * self.batches[0] for i in axes)
        require(len(shape) == len(other) and follows, f"its shape, {tuple(shape)}, {_UNTRACEABLE}")
        shape = [n // self.batches[0] if i in axes else n for i, n in enumerate(shape)]
        return self.add(op, [x, 0] if axes else [x], {"shape": shape, "batch_axes": axes})

    def call(self, call: Call, other: Call) -> None:
        function, kind = call.function, type(call.function)
        require(kind is not Unpad, "a frozen recurrent layer takes no lengths")
        require(
            kind in _SPECIAL or FUNCTIONS.get(kind.__name__) is kind,
            "a frozen model holds no code, so it can use only the built-in operations of inference",
        )
        inputs = [self.value(x, twin) for x, twin in zip(call.inputs, other.inputs)]
        if kind in PRODUCTS:
            y = self.product(function, inputs[: 2 + function._biased], call.inputs[0].array)
        elif kind is ScaledLinear:
            y = self.scaled_linear(function, inputs, call.inputs[0].array)
        elif kind is Recurrence:
            y = self.recurrence(function, inputs, len(call.outputs))
        elif kind is Quantize:
            y = self.add(
                "Quantize", inputs[:1], {"quantizer": formats.describe(function.quantizer), "axis": None}
            )
            self.two_level[y] = _two_level(function.quantizer)
        elif kind in (operators.Reshape, BroadcastTo):
            y = self.reshape(
                kind.__name__, inputs[0], call.outputs[0].array.shape, other.outputs[0].array.shape
            )
        elif kind is operators.GetItem:
            (index, arrays), (twin, twin_arrays) = _index(function), _index(other.function)
            require(
                index == twin and all(same(arrays[name], twin_arrays[name]) for name in arrays),
                "its index changes with the data or the batch size",
            )
            y = self.add("GetItem", inputs, {"index": index}, arrays)
        else:
            settings, twin_settings = (
                {name: getattr(f, name) for name in BUILTINS[kind.__name__].settings}
                for f in (function, other.function)
            )
            if kind is MaxPooling2D:
                for entry in (settings, twin_settings):
                    entry.update(
                        cover_all=bool(entry["cover_all"]), return_indices=bool(entry["return_indices"])
                    )
            require(
                json.dumps(_plain(settings)) == json.dumps(_plain(twin_settings)),
                f"its arguments, {settings}, change with the data or the batch size",
            )
            y = self.add(kind.__name__, inputs, settings, outputs=len(call.outputs))
        pools = kind is MaxPooling2D and not packed.reads_only_padding(function._window)
        if (pools or kind is operators.Reshape) and inputs[0] in self.two_level:
            self.two_level[y] = self.two_level[inputs[0]]
        for outputs in (call.outputs, other.outputs):
            self.numbers.update({value: y + i for i, value in enumerate(outputs)})

    def weight(self, W: int, quantizer: Any, axis: int) -> int:
        """Return the constant W, quantised and stored at that width."""
        if (key := (W, id(quantizer), axis)) not in self.shared:
            op, settings, arrays = formats.stored_weight(quantizer, self.constants[W], axis)
            self.shared[key] = self.add(op, (), settings, arrays)
        return self.shared[key]

    def recurrence(self, function: Recurrence, inputs: list[int], count: int) -> int:
        operands, precisions = inputs[:count], []
        for precision, at, biased in function._sides:
            W, quantizers = inputs[at], {slot: active(getattr(precision, slot)) for slot in SLOTS}
            if (quantizer := quantizers["weight"]) is not None and W in self.constants:
                # Taking the signs again changes nothing, and keeps the layer on the bit kernels.
                W, quantizers["weight"] = self.weight(W, quantizer, -1), _two_level(quantizer)
            operands += [W, *inputs[at + 1 : at + 1 + biased]]
            described = {slot: formats.describe(quantizer) for slot, quantizer in quantizers.items()}
            precisions.append(described | {"accumulate": precision.accumulate})
        settings = {"cell": CELLS[function.cell], "reverse": function.reverse, "biased": biased}
        return self.add("Recurrence", operands, settings | {"precisions": precisions}, outputs=count)

    def product(self, function: Any, inputs: list[int], x: np.ndarray) -> int:
        """Add a product; `x` stands for its input's shape and dtype."""
        (input_quantizer, weight_quantizer), axis = function._quantizers, function._axes[1]
        accumulate, W = (function.precision or FULL).accumulate, self.constants.get(inputs[1])
        convolves = isinstance(function, Convolution2D)
        settings = {name: getattr(function, name) for name in GEOMETRY} if convolves else {}
        bits, dtype = None, x.dtype
        if W is not None and weight_quantizer is not None:
            require(not np.isnan(W).any(), "its weights hold NaN, so training has diverged")
            packs = max(x.itemsize, W.itemsize) < 8 and accumulate == "fast" and (convolves or W.ndim == 2)
            if packs and all(b in self.constants for b in inputs[2:]):
                bits = weight_quantizer._operand(W, axis, True, False).value
                bits = usable(bits) if convolves else bits
        if isinstance(bits, BitMatrix):
            y, dtype = self.bit_product(function, inputs, x, bits, settings), np.dtype(np.float32)
        else:
            if W is not None and weight_quantizer is not None:
                inputs = [inputs[0], self.weight(inputs[1], weight_quantizer, axis), *inputs[2:]]
                weight_quantizer = None
            op = "Convolution2D" if convolves else "Linear"
            if isinstance(function, products.MatrixProduct):
                op, settings = "MatrixProduct", {"transb": function.transb}
            settings |= {
                "input": formats.describe(input_quantizer),
                "weight": formats.describe(weight_quantizer),
            }
            y = self.add(op, inputs, settings | {"accumulate": accumulate})
        if isinstance(function, products.ScaledProduct) and function.alpha != 1:
            y = self.add("Multiply", [y, self.constant(np.array(function.alpha, dtype))])
        return self.cast(y, dtype, x.dtype)

    def bit_product(
        self, function: Any, inputs: list[int], x: np.ndarray, bits: BitMatrix, geometry: Any
    ) -> int:
        source, quantizer, axis = inputs[0], function._quantizers[0], function._axes[0] % x.ndim
        arrays = {"bias": self.constants[inputs[2]].astype(np.float32)} if inputs[2:] else {}
        if bits.scale is not None:
            arrays["scale"] = np.broadcast_to(bits.scale.ravel(), bits.shape[:1]).copy()
        elif quantizer is None:
            quantizer = self.two_level.get(source)  # sums of signs are the same integers on every kernel
        threshold = None
        if type(quantizer) is ActivationBinarizer:
            scale, _, threshold = quantizer._levels(x)
            arrays["input_scale"], strict, signed = scale.astype(np.float32).reshape(()), True, False
        elif _two_level(quantizer):
            threshold, strict, signed = np.zeros(x.shape[axis]), quantizer.zero != 1, type(quantizer) is Sign
        elif quantizer is not None:
            source = self.add("Quantize", [source], {"quantizer": formats.describe(quantizer), "axis": axis})
        if threshold is not None:
            threshold = threshold.astype(np.float32)
            threshold = np.nextafter(threshold, np.float32(np.inf)) if strict else threshold
            key = source, axis, signed, threshold.tobytes()
            if key not in self.shared:
                levels = {"threshold": threshold, "flip": np.zeros(len(threshold), bool)}
                self.shared[key] = self.add("Pack", [source], {"axis": axis, "signed": signed}, levels)
            source = self.shared[key]
        settings = geometry | {"signed": bool(bits.signed), "output": "float32"}
        y = self.add("BitConvolution" if geometry else "BitLinear", [source], settings, arrays)
        packed.store_bits(self.steps[-1], _to_bits(bits.words)[..., : bits.length])
        return y

    def scaled_linear(self, function: ScaledLinear, inputs: list[int], x: np.ndarray) -> int:
        """Spell the layer out, rounding for rounding, around a plain binary product."""
        require(all(value in self.constants for value in inputs[1:]), "its parameters must be constants")
        dtype = np.dtype(np.float64 if 8 in (x.itemsize, self.constants[inputs[1]].itemsize) else np.float32)
        W, sa, sw, za, zw, _, *bias = (self.constants[value].astype(dtype) for value in inputs[1:])
        q = self.cast(inputs[0], x.dtype, dtype)
        if function.elastic:
            q, w = self.add("Divide", [self.add("Center", [q]), self.constant(divisor(sa))]), W - mean(W)
        else:
            q, w = self.add("Subtract", [q, self.constant(za)]), W - zw
        linear = products.Linear(Precision())
        linear._quantizers = function.input_sign, function.weight_sign
        inside, outside = (bias, []) if function.bias_inside else ([], bias)
        y = self.product(linear, [q, *map(self.constant, (w, *inside))], x.astype(dtype))
        y = self.add("Multiply", [y, self.constant(sw * sa)])
        for b in outside:
            y = self.add("Add", [y, self.constant(b)])
        return self.cast(y, dtype, x.dtype)
