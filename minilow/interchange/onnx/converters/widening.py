"""Arithmetic on masks and integers, which runtimes have for few types but int64."""

from __future__ import annotations

import numpy as np

from minilow.inference.graph.nodes import Node
from minilow.interchange.onnx.writer import Converter, OnnxWriter

_ORDERING = ("Maximum", "Minimum", "Max", "Min", "ArgMax")
_ARITHMETIC = ("Add", "Subtract", "Multiply", "Power", "Negative", "Absolute", "Sum", "Mean")
OPERATIONS = (*_ORDERING, *_ARITHMETIC, "Where", "Pad")
_TOP_BIT = np.int64(-(2**63))


def ordered(out: OnnxWriter, x: str, dtype: str) -> str:
    """Return integers as int64 in the same order, for which uint64 has its top bit flipped."""
    x = out.cast(x, "int64")
    return out.emit("BitwiseXor", x, _TOP_BIT) if dtype == "uint64" else x


def widened(converter: Converter, out: OnnxWriter, node: Node, *inputs: str) -> str | list[str]:
    """Compute in int64. The cast back keeps the low bits, so results wrap as they do in NumPy."""
    dtype, result = out.input(node, -1).dtype, out.specs[node.outputs[0]].dtype
    if dtype in ("float32", "float64"):
        return out.converted(converter, node, *inputs)
    if node.op == "Absolute" and dtype == "uint64":
        return inputs[0]
    if node.op in _ORDERING:
        operands = [ordered(out, x, dtype) for x in inputs]
    elif node.op == "Where":
        operands = [inputs[0], *(out.cast(x, "int64") for x in inputs[1:])]
    else:
        operands = [out.cast(x, "float64" if node.op == "Mean" else "int64") for x in inputs]
    y = out.converted(converter, node, *operands)
    if node.op in _ORDERING and result == "uint64":
        y = out.emit("BitwiseXor", y, _TOP_BIT)
    return out.cast(y, result)
