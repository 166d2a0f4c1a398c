"""A recurrent layer in ONNX."""

from __future__ import annotations

from typing import Any

import numpy as np

from minilow.inference.graph.nodes import Node
from minilow.inference.graph.operations import operation_of
from minilow.interchange.onnx.converters import products
from minilow.interchange.onnx.writer import Converter, OnnxWriter
from minilow.kernels.reference.cells import GATES


def _recurrence(out: OnnxWriter, node: Node, *names: Any) -> list[str]:
    """A Scan over the time steps, since ONNX's own cells can quantise nothing."""
    layer = operation_of(node)
    x, states, sides = layer.parts(names)
    x_value, state_values, side_values = layer.parts(node.inputs)
    batch, size = out.emit("Shape", states[0], end=1), out.input(node, 1).shape[1]
    scanned = [out.emit("Reshape", x, out.emit("Concat", [-1], batch, out.emit("Shape", x, start=1), axis=0))]
    if layer.padded:
        count = out.emit("Squeeze", out.emit("Shape", scanned[0], end=1))
        times = out.emit("Unsqueeze", out.emit("Range", np.int64(0), count, np.int64(1)), [1, 2])
        scanned.append(out.emit("Less", times, out.emit("Unsqueeze", out.cast(names[-1], "int64"), [1])))

    def body(*given: str) -> list[str]:
        old, (row, *active) = given[: len(states)], given[len(states) :]

        def masked(x: str, otherwise: Any = 0.0) -> str:  # so that a finished sequence moves no scale
            return out.emit("Where", *active, x, otherwise) if active else x

        def product(x: str, value: int, side: int) -> list[str]:
            W, b = sides[side]
            settings, W_value = layer.precisions[side], side_values[side][0]
            left = products.quantized(out, settings["input"], masked(x), value, -1)
            right = products.quantized(out, settings["weight"], W, W_value, -1)
            linear = Node("Linear", [value, W_value], [], settings)
            y = products.dense(out, linear, left, right, *([b] if b else []))
            y = products.quantized(out, settings["output"], masked(y), value, -1).floats(out).name
            gates = range(0, size * GATES[layer.cell], size)
            return [out.emit("Slice", y, [start], [start + size], [1]) for start in gates]

        of_input = product(row, x_value, 0)
        of_hidden = product(old[0], state_values[0], 1)
        new = _cell(out, layer.cell, of_input, of_hidden, old)
        return [*map(masked, new, old), masked(new[0])]

    *last, y = out.scan(body, states, scanned, layer.reverse)
    return [out.emit("Reshape", y, [-1, size]), *last]


def _cell(out: OnnxWriter, cell: str, a: list[str], k: list[str], old: Any) -> list[str]:
    """Return the new states, from the gates of the two products."""

    def gate(function: str, i: int) -> str:
        return out.emit(function, out.emit("Add", a[i], k[i]))

    if cell == "lstm":
        kept = out.emit("Mul", gate("Sigmoid", 1), old[1])
        added = out.emit("Mul", gate("Sigmoid", 0), gate("Tanh", 2))
        c = out.emit("Add", kept, added)
        return [out.emit("Mul", gate("Sigmoid", 3), out.emit("Tanh", c)), c]
    if cell == "gru":
        z = gate("Sigmoid", 1)
        n = out.emit("Tanh", out.emit("Add", a[2], out.emit("Mul", gate("Sigmoid", 0), k[2])))
        return [out.emit("Add", out.emit("Mul", out.emit("Sub", 1.0, z), n), out.emit("Mul", z, old[0]))]
    return [gate("Tanh" if cell == "tanh" else "Relu", 0)]


CONVERTERS: dict[str, Converter] = {"Recurrence": _recurrence}
