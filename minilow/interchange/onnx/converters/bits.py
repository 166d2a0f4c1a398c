"""Operations on packed bits in ONNX, where bits are floats: ±1, or 0 and 1."""

from __future__ import annotations

import numpy as np

from minilow.inference.graph.nodes import FrozenStep
from minilow.inference.graph.operations import operation_of
from minilow.interchange.onnx.converters.layers import max_pooling
from minilow.interchange.onnx.writer import Converter, OnnxWriter


def _pack(out: OnnxWriter, step: FrozenStep, x: str) -> str:
    y = out.specs[step.outputs[0]]
    threshold, flip = (
        out.along(step.arrays[name], step.outputs[0], y.packed_axis or -1) for name in ("threshold", "flip")
    )
    low = np.float32(-1 if y.dtype == "signs" else 0)
    above = out.node("GreaterOrEqual", x, threshold.astype(np.float32))
    return out.node("Where", above, np.where(flip, low, 1), np.where(flip, 1, low))


def _product(out: OnnxWriter, step: FrozenStep, x: str) -> str:
    W, arrays = operation_of(step).integers(), step.arrays
    whole, scales = out.input(step).packed_axis is not None, ["input_scale", "scale"]
    if "input_scale" in arrays and step.settings.get("pad_value"):  # the padding takes no scale
        x, whole = out.node("Mul", x, arrays[scales.pop(0)]), False
    if "groups" in step.settings:
        y, axis = out.convolved(step, W.shape[2:], x, out.cast(W, "float32")), 1
    else:
        x = out.node("Flatten", x) if W.ndim == 4 else x
        y, axis = out.node("MatMul", x, out.cast(W.reshape(len(W), -1).T, "float32")), -1
    # Rounding changes no integer, but stops a runtime from moving a scale or a norm into the weights,
    # after which a sum of 0 would come out with either sign.
    y = out.node("Round", y) if whole else y
    for name in (*scales, "bias"):
        op = "Add" if name == "bias" else "Mul"
        y = out.node(op, y, out.along(arrays[name], step.outputs[0], axis)) if name in arrays else y
    return _pack(out, step, y) if "threshold" in arrays else y


def _pooling(out: OnnxWriter, step: FrozenStep, x: str) -> str:
    direction = np.where(step.arrays["minimum"], -1, 1).astype(np.float32)[:, None, None]
    return out.node("Mul", max_pooling(out, step, out.node("Mul", x, direction)), direction)


CONVERTERS: dict[str, Converter] = {
    "Pack": _pack,
    "BitLinear": _product,
    "BitConvolution": _product,
    "BitPooling": _pooling,
}
