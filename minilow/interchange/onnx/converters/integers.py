"""Products of integers under fixed steps, in ONNX's integer operators."""

from __future__ import annotations

import numpy as np

from minilow.inference.graph.nodes import FrozenStep
from minilow.inference.graph.operations import operation_of
from minilow.interchange.onnx.writer import OnnxWriter
from minilow.quantizers import stored

_MIDDLE = 128  # both operands go as uint8, since AVX2's products of uint8 by int8 saturate


def _weights(out: OnnxWriter, step: FrozenStep) -> tuple[np.ndarray, np.ndarray] | None:
    """Return the integers less their zero points, if they fit a byte, and one scale or one per output."""
    maker = out.makers.get(step.inputs[1])
    if maker is None or maker.op != "IntegerWeight" or "exponents" in maker.arrays:
        return None
    codes, scale, zero = operation_of(maker).integers(), maker.arrays.get("scale"), maker.arrays.get("zero")
    if any(x is not None and x.size not in (1, len(x)) for x in (scale, zero)):
        return None
    W = codes - (np.float32(0) if zero is None else zero.reshape(-1, *[1] * (codes.ndim - 1)))
    fits = not (W % 1).any() and -_MIDDLE <= W.min() <= W.max() < _MIDDLE and W[0].size * 255**2 < 2**31
    return (W, np.ones(1, np.float32) if scale is None else scale.ravel()) if fits else None


def product(out: OnnxWriter, step: FrozenStep, x: str, *bias: str) -> str | None:
    """Return None unless QuantizeLinear can round the input, and the sums fit int32."""
    settings, format = step.settings, stored.format_of(stored.rebuild(step.settings["input"]))
    usual = step.op in ("Linear", "Convolution2D") and settings["accumulate"] == "fast"
    rounds = format.is_bytes and format.is_plain and format.gain == 1
    if not (usual and rounds and not settings.get("pad_value") and (weights := _weights(out, step))):
        return None
    W, scale = weights
    low, high, *_ = format.levels
    shift = _MIDDLE if low < 0 else 0
    step_size, zero = np.float32(format.step), np.uint8(shift + format.zero)
    codes = out.node("QuantizeLinear", x, step_size, zero)
    if high - low < 255:
        codes = out.node("Clip", codes, np.uint8(low + shift), np.uint8(high + shift))
    W, zeros, axis = (W + _MIDDLE).astype(np.uint8), (zero, np.uint8(_MIDDLE)), 1 if W.ndim == 4 else -1
    if W.ndim == 4:
        codes, geometry = out.padded(step, codes, zero, True, W.shape[2:])
        sums = out.node("ConvInteger", codes, W, *zeros, group=settings["groups"], **geometry)
    else:
        sums = out.node("MatMulInteger", codes, W.T, *zeros)
    y = out.node(
        "Mul", out.node("DequantizeLinear", sums, step_size), out.along(scale, step.outputs[0], axis)
    )
    spread = [out.node("Reshape", b, [-1, 1, 1]) if W.ndim == 4 else b for b in bias]
    return out.node("Add", y, *spread) if bias else y
