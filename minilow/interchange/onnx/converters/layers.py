"""Softmax, attention, embeddings, normalisation, pooling and resizing in ONNX."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from minilow.functions.batch_normalization import feature_axes
from minilow.functions.rotary import RotaryEmbedding
from minilow.inference.graph.expressions import AXIS
from minilow.inference.graph.nodes import Condition, FrozenStep
from minilow.inference.graph.operations import operation_of, window_of
from minilow.interchange.onnx.writer import Converter, OnnxWriter
from minilow.utils.arguments import require


def _attention(out: OnnxWriter, step: FrozenStep, q: str, k: str, v: str, mask: str | None = None) -> str:
    def length(x: str, axis: int) -> str:
        return out.node("Squeeze", out.node("Gather", out.node("Shape", x), [axis]))

    ndim = out.input(step, 1).ndim
    columns = out.node("Transpose", k, perm=[*range(ndim - 2), ndim - 1, ndim - 2])
    root = out.node("Sqrt", out.cast(length(q, -1), "float32"))
    scores = out.node("Div", out.node("MatMul", q, columns), root)
    if mask is not None and out.input(step, 3).dtype == "bool":
        scores = out.node("Where", mask, scores, -math.inf)
    elif mask is not None:
        scores = out.node("Add", scores, mask)
    if step.settings["causal"]:  # counted from the end, a key must not come after its query
        queries, keys = (out.node("Range", out.node("Neg", length(x, -2)), 0, 1) for x in (q, k))
        allowed = out.node("LessOrEqual", keys, out.node("Unsqueeze", queries, [1]))
        scores = out.node("Where", allowed, scores, -math.inf)
    blind = out.node("Equal", out.node("ReduceMax", scores, [-1]), -math.inf)
    return out.node("Where", blind, 0.0, out.node("MatMul", out.node("Softmax", scores, axis=-1), v))


def _embedding(out: OnnxWriter, step: FrozenStep, x: str, W: str) -> str:
    ids, ignored = out.cast(x, "int64"), step.settings["ignore_label"]
    if ignored is None:
        return out.node("Gather", W, ids)
    used = out.node("Not", out.node("Equal", ids, np.int64(ignored)))
    rows = out.node("Gather", W, out.node("Mul", ids, out.cast(used, "int64")))
    return out.node("Mul", rows, out.node("Unsqueeze", out.cast(used, "float32"), [-1]))


def _layer_norm(out: OnnxWriter, step: FrozenStep, *inputs: str) -> str:
    return out.node("LayerNormalization", *inputs, epsilon=float(step.settings["eps"]))


def _group_norm(out: OnnxWriter, step: FrozenStep, x: str, gamma: str, beta: str) -> str:
    """ONNX's own operator changed its meaning after opset 18."""
    groups, eps = step.settings["groups"], float(step.settings["eps"])
    rows, ones = out.node("Reshape", x, [0, groups, -1]), np.ones(groups, np.float32)
    normal = out.node("InstanceNormalization", rows, ones, 0 * ones, epsilon=eps)
    spread = [-1, *[1] * (out.input(step).ndim - 2)]
    y = out.node("Mul", out.node("Reshape", normal, out.node("Shape", x)), out.node("Reshape", gamma, spread))
    return out.node("Add", y, out.node("Reshape", beta, spread))


def _rms_norm(out: OnnxWriter, step: FrozenStep, x: str, gamma: str) -> str:
    square = out.node("ReduceMean", out.node("Mul", x, x), [-1])
    root = out.node("Sqrt", out.node("Add", square, float(step.settings["eps"])))
    return out.node("Mul", out.node("Div", x, root), gamma)


def _batch_norm(out: OnnxWriter, step: FrozenStep, x: str, *vectors: str) -> str:
    shape, eps = out.input(step).shape, float(step.settings["eps"])
    axes = feature_axes(len(shape), out.input(step, 1).ndim, step.settings["axis"])
    if axes == [1]:
        return out.node("BatchNormalization", x, *vectors, epsilon=eps)
    spread = [n if i in axes else 1 for i, n in enumerate(shape)]
    gamma, beta, mean, var = (out.node("Reshape", vector, spread) for vector in vectors)
    slope = out.node("Div", gamma, out.node("Sqrt", out.node("Add", var, eps)))
    return out.node("Add", out.node("Mul", out.node("Sub", x, mean), slope), beta)


def _prelu(out: OnnxWriter, step: FrozenStep, x: str, *vectors: str) -> str:
    features = out.input(step, 1).shape
    spread = [*features, *[1] * (out.input(step).ndim - 1 - len(features))]
    slope, *shifts = (out.node("Reshape", vector, spread) if features else vector for vector in vectors)
    if not shifts:
        return out.node("PRelu", x, slope)
    return out.node("Add", out.node("PRelu", out.node("Sub", x, shifts[0]), slope), shifts[1])


def _is_global(out: OnnxWriter, step: FrozenStep) -> bool:
    """Return whether its window follows the size of its input, and so covers all of that."""
    window = window_of(step, out.input(step))
    whole = bool(step.lengths) and window.ksize == window.size and window.pad == (0, 0)
    if whole:
        out.unfollowed.clear()
        given = {tuple(length["at"]): length["value"] for length in step.lengths}
        for i, n in enumerate(window.ksize):
            side, length = given.get(("ksize", i), given.get(("ksize",), n)), (AXIS, step.inputs[0], 2 + i)
            if not (isinstance(side, Sequence) and tuple(side) == length):
                out.conditions.append(Condition(("==", side, length), "a pooling that ONNX makes global"))
    return whole


def max_pooling(out: OnnxWriter, step: FrozenStep, x: str) -> str:
    require(len(step.outputs) == 1, "ONNX counts a pooling's indices differently")
    if _is_global(out, step):
        return out.node("GlobalMaxPool", x)
    x, geometry = out.padded(step, x, -np.inf, implicit=True)
    return out.node("MaxPool", x, **geometry)


def _average(out: OnnxWriter, step: FrozenStep, x: str) -> str:
    if _is_global(out, step):
        return out.node("GlobalAveragePool", x)
    x, geometry = out.padded(step, x, 0.0, implicit=True)
    return out.node("AveragePool", x, count_include_pad=1, **geometry)


def _unpooling(out: OnnxWriter, step: FrozenStep, x: str) -> str:
    channels, window = out.input(step).shape[1], window_of(step, out.input(step))
    return out.spread(window, channels, x, np.ones((channels, 1, *window.ksize), np.float32))


def _resize(out: OnnxWriter, step: FrozenStep, x: str) -> str:
    function, size = operation_of(step), out.numbers(step, "output_shape")
    if function.mode != "bilinear":  # a runtime's own rounding could pick the next pixel
        for axis in (3, 2):
            old = out.node("Gather", out.node("Shape", x), np.int64(axis))
            new = out.node("Gather", size, np.int64(axis - 2))
            places = out.node("Range", np.int64(0), new, np.int64(1))
            if function.mode == "nearest":
                sources = out.node("Div", out.node("Mul", places, old), new)
            else:
                ratio = out.node("Div", out.cast(old, "float64"), out.cast(new, "float64"))
                sources = out.cast(out.node("Mul", out.cast(places, "float64"), ratio), "int64")
            x = out.node("Gather", x, sources, axis=axis)
        return x
    sizes = out.node("Concat", out.node("Shape", x, end=2), size, axis=0)
    corners = "align_corners" if function.align_corners else "half_pixel"
    return out.node("Resize", x, "", "", sizes, mode="linear", coordinate_transformation_mode=corners)


def _rotary(out: OnnxWriter, step: FrozenStep, x: str, positions: str = "") -> str:
    function, shape = RotaryEmbedding(**step.settings), out.input(step).shape
    if not positions:
        tokens = out.node("Squeeze", out.node("Shape", x, start=-2, end=-1))
        positions = out.node("Range", np.int64(0), tokens, np.int64(1))
    elif out.input(step, 1).ndim == 2 and len(shape) > 3:
        positions = out.node("Unsqueeze", positions, list(range(1, len(shape) - 2)))
    pair, partner, sign = function.pairing(shape[-1])
    column = out.node("Unsqueeze", out.cast(positions, "float64"), [-1])
    angles = out.node("Mul", column, function.frequencies(shape[-1])[pair] * sign)
    sin = out.cast(out.node("Sin", angles), "float32")
    # ONNX Runtime has no Cos in float64.
    cos = out.cast(out.node("Sin", out.node("Add", angles, np.float64(np.pi / 2))), "float32")
    partners = out.node("Gather", x, partner, axis=-1)
    return out.node("Add", out.node("Mul", x, cos), out.node("Mul", partners, sin))


CONVERTERS: dict[str, Converter] = {
    "Softmax": "Softmax",
    "LogSoftmax": "LogSoftmax",
    "Attention": _attention,
    "EmbedID": _embedding,
    "RotaryEmbedding": _rotary,
    "LayerNormalization": _layer_norm,
    "GroupNormalization": _group_norm,
    "RMSNormalization": _rms_norm,
    "FixedBatchNormalization": _batch_norm,
    "PReLU": _prelu,
    "MaxPooling2D": max_pooling,
    "AveragePooling2D": _average,
    "Unpooling2D": _unpooling,
    "ResizeImages": _resize,
}
