"""TFLite's layers, poolings and resizing as ONNX nodes."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

import numpy as np

from minilow.interchange.tflite.flatbuffer import Operator, Tensor
from minilow.interchange.tflite.translator import TO_FIRST, Translator
from minilow.utils.arguments import require

_PADDINGS = {0: "SAME_UPPER", 1: "VALID"}


def _pair(op: Operator, name: str, default: int = 0) -> list[int]:
    """Return an option for the height and the width, such as 'Stride{}'."""
    pair = [op.option(name.format(side), default) for side in "HW"]
    require(min(pair) > 0, f"{name.format('')} must be positive, got {pair}")
    return pair


def _bias(out: Translator, x: Tensor, W: Tensor, b: Tensor | None = None) -> list[str | np.ndarray]:
    """An integer bias is in units of the sums, whatever scale the file gives it."""
    if b is None:
        return []
    if b.values is None or x.scale is None or W.scale is None:
        return [out.value(b)]
    return [(b.values * (W.scale.astype(np.float64) * x.scale)).astype(np.float32)]


def _convolution(out: Translator, op: Operator) -> None:
    x, W, *_ = op.inputs
    if op.kind == "DEPTHWISE_CONV_2D":
        order, groups = [3, 0, 1, 2], x.shape[3]
    else:
        order, groups = TO_FIRST, (x.shape[3] or W.shape[3]) // W.shape[3]
    y = out.emit(
        "Conv",
        out.value(x, first=True),
        out.emit("Transpose", out.value(W), perm=order),
        *_bias(out, *op.inputs),
        group=groups,
        strides=_pair(op, "Stride{}"),
        dilations=_pair(op, "Dilation{}Factor", 1),
        auto_pad=_PADDINGS[op.option("Padding")],
    )
    out.give_activated(op, y, first=True)


def _transposed(out: Translator, op: Operator) -> None:
    """It is the adjoint of the convolution from the result to x. An open size is taken to be Keras's."""
    size, W, x, *b = op.inputs
    lengths = op.outputs[0].shape if size.values is None else size.values.tolist()
    strides, is_same = _pair(op, "Stride{}"), _PADDINGS[op.option("Padding")] != "VALID"
    before, after = [], []
    for old, new, k, stride in zip(x.shape[1:3], lengths[1:3], W.shape[1:3], strides, strict=True):
        usual = 0 if is_same else max(k - stride, 0)
        extra = new - old * stride if old and new else usual
        before.append(max(k - 1 - (extra - 1) % stride, 0) // 2 if is_same else 0)
        after.append(k - stride - extra - before[-1])
    y = out.emit(
        "ConvTranspose",
        out.value(x, first=True),
        out.emit("Transpose", out.value(W), perm=[3, 0, 1, 2]),
        *_bias(out, x, W, *b),
        kernel_shape=W.shape[1:3],
        strides=strides,
        pads=before + [max(n, 0) for n in after],
        output_padding=[max(-n, 0) for n in after],
    )
    out.give_activated(op, y, first=True)


def _dense(out: Translator, op: Operator) -> None:
    x, W, *_ = op.inputs
    require(not op.option("WeightsFormat"), "its weights must not be shuffled")
    (outputs, width), weights = W.shape, out.value(W)
    image, keeps_axes = out.flat_images.get(x.number, x), op.option("KeepNumDims") and len(x.shape) > 2
    is_whole = None not in image.shape and math.prod(image.shape[1:]) == width
    if out.has_channels_first(image) and is_whole and not keeps_axes:  # the weights follow the image's order
        rows = out.emit("Flatten", out.value(image, first=True))
        filters = out.emit("Reshape", weights, [outputs, *image.shape[1:]])
        weights = out.emit("Flatten", out.emit("Transpose", filters, perm=TO_FIRST))
    elif keeps_axes or x.shape[1:] == [width]:
        rows = out.value(x)
    else:
        rows = out.emit("Reshape", out.value(x), [-1, width])
    y = out.emit("MatMul", rows, out.emit("Transpose", weights))
    for bias in _bias(out, *op.inputs):
        y = out.emit("Add", y, bias)
    out.give_activated(op, y)


def _batch_matmul(out: Translator, op: Operator) -> None:
    operands = []
    for x, option in zip(op.inputs, ("AdjX", "AdjY"), strict=True):
        *lead, rows, columns = range(len(x.shape))
        swap = [*lead, columns, rows]
        operands.append(out.emit("Transpose", out.value(x), perm=swap) if op.option(option) else out.value(x))
    out.give(op.outputs[0], out.emit("MatMul", *operands))


def _pooling(operator: str, out: Translator, op: Operator) -> None:
    y = out.emit(
        operator,
        out.value(op.inputs[0], first=True),
        kernel_shape=[op.option("FilterHeight"), op.option("FilterWidth")],
        strides=_pair(op, "Stride{}"),
        auto_pad=_PADDINGS[op.option("Padding")],
    )
    out.give_activated(op, y, first=True)


def _resize(mode: str, out: Translator, op: Operator) -> None:
    x, size = op.inputs
    lengths = op.outputs[0].shape[1:3] if size.values is None else size.values.tolist()
    repeats = all(old and new and new % old == 0 for old, new in zip(x.shape[1:3], lengths, strict=True))
    grid, nearest = "asymmetric", "floor"
    if op.option("AlignCorners"):
        require(not op.option("HalfPixelCenters"), "it cannot both align corners and centre pixels")
        grid, nearest = "align_corners", "round_prefer_ceil"
    elif op.option("HalfPixelCenters") and mode == "linear":
        grid = "half_pixel"
    elif op.option("HalfPixelCenters") and not repeats:
        grid = "tf_half_pixel_for_nn"
    inputs = out.value(x, first=True), "", "", out.value(size) if None in lengths else lengths
    y = out.emit(
        "Resize", *inputs, axes=[2, 3], mode=mode, coordinate_transformation_mode=grid, nearest_mode=nearest
    )
    out.give(op.outputs[0], y, first=True)


def _depth_to_space(out: Translator, op: Operator) -> None:
    y = out.emit("DepthToSpace", out.value(op.inputs[0], first=True), blocksize=op.option("BlockSize"))
    out.give(op.outputs[0], y, first=True)


OPERATORS: dict[str, Callable[[Translator, Operator], None]] = {
    "CONV_2D": _convolution,
    "DEPTHWISE_CONV_2D": _convolution,
    "TRANSPOSE_CONV": _transposed,
    "FULLY_CONNECTED": _dense,
    "BATCH_MATMUL": _batch_matmul,
    "AVERAGE_POOL_2D": functools.partial(_pooling, "AveragePool"),
    "MAX_POOL_2D": functools.partial(_pooling, "MaxPool"),
    "RESIZE_BILINEAR": functools.partial(_resize, "linear"),
    "RESIZE_NEAREST_NEIGHBOR": functools.partial(_resize, "nearest"),
    "DEPTH_TO_SPACE": _depth_to_space,
}
