"""A recurrent layer in ONNX."""

from __future__ import annotations

from typing import Any

import numpy as np

from minilow.inference.graph.nodes import FrozenStep
from minilow.inference.graph.operations import operation_of
from minilow.interchange.onnx.converters import products
from minilow.interchange.onnx.writer import Converter, OnnxWriter
from minilow.kernels.reference.cells import GATES


def _recurrence(out: OnnxWriter, step: FrozenStep, *names: Any) -> list[str]:
    """A Scan over the time steps, since ONNX's own cells can quantise nothing."""
    layer = operation_of(step)
    x, states, sides = layer.parts(names)
    x_value, state_values, side_values = layer.parts(step.inputs)
    batch, size = out.node("Shape", states[0], end=1), out.input(step, 1).shape[1]
    scanned = [out.node("Reshape", x, out.node("Concat", [-1], batch, out.node("Shape", x, start=1), axis=0))]
    if layer.padded:
        count = out.node("Squeeze", out.node("Shape", scanned[0], end=1))
        times = out.node("Unsqueeze", out.node("Range", np.int64(0), count, np.int64(1)), [1, 2])
        scanned.append(out.node("Less", times, out.node("Unsqueeze", out.cast(names[-1], "int64"), [1])))

    def body(*given: str) -> list[str]:
        old, (row, *active) = given[: len(states)], given[len(states) :]

        def masked(x: str, otherwise: Any = 0.0) -> str:  # so that a finished sequence moves no scale
            return out.node("Where", *active, x, otherwise) if active else x

        def product(x: str, value: int, side: int) -> list[str]:
            W, b = sides[side]
            settings, W_value = layer.precisions[side], side_values[side][0]
            left = products.quantized(out, settings["input"], masked(x), value, -1)
            right = products.quantized(out, settings["weight"], W, W_value, -1)
            linear = FrozenStep("Linear", [value, W_value], [], settings)
            y = products.dense(out, linear, left, right, *([b] if b else []))
            y = products.quantized(out, settings["output"], masked(y), value, -1).floats(out).name
            gates = range(0, size * GATES[layer.cell], size)
            return [out.node("Slice", y, [start], [start + size], [1]) for start in gates]

        of_input = product(row, x_value, 0)
        of_hidden = product(old[0], state_values[0], 1)
        new = _cell(out, layer.cell, of_input, of_hidden, old)
        return [*map(masked, new, old), masked(new[0])]

    *last, y = out.scan(body, states, scanned, layer.reverse)
    return [out.node("Reshape", y, [-1, size]), *last]


def _cell(out: OnnxWriter, cell: str, a: list[str], k: list[str], old: Any) -> list[str]:
    """Return the new states, from the gates of the two products."""

    def gate(function: str, i: int) -> str:
        return out.node(function, out.node("Add", a[i], k[i]))

    if cell == "lstm":
        kept = out.node("Mul", gate("Sigmoid", 1), old[1])
        added = out.node("Mul", gate("Sigmoid", 0), gate("Tanh", 2))
        c = out.node("Add", kept, added)
        return [out.node("Mul", gate("Sigmoid", 3), out.node("Tanh", c)), c]
    if cell == "gru":
        z = gate("Sigmoid", 1)
        n = out.node("Tanh", out.node("Add", a[2], out.node("Mul", gate("Sigmoid", 0), k[2])))
        return [out.node("Add", out.node("Mul", out.node("Sub", 1.0, z), n), out.node("Mul", z, old[0]))]
    return [gate("Tanh" if cell == "tanh" else "Relu", 0)]


CONVERTERS: dict[str, Converter] = {"Recurrence": _recurrence}
