"""Softmax, attention, embeddings, normalisation, pooling and resizing in ONNX."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from minilow.functions.attention import Attention
from minilow.functions.batch_normalization import feature_axes
from minilow.functions.rotary import RotaryEmbedding
from minilow.inference.graph.expressions import AXIS
from minilow.inference.graph.nodes import Condition, Node
from minilow.inference.graph.operations import operation_of, window_of
from minilow.interchange.onnx.converters.products import Scaled
from minilow.interchange.onnx.writer import Converter, OnnxWriter
from minilow.utils.arguments import require


def _attention(out: OnnxWriter, node: Node, q: str, k: str, v: str, mask: str | None = None) -> str:
    def length(x: str, axis: int) -> str:
        return out.emit("Squeeze", out.emit("Gather", out.emit("Shape", x), [axis]))

    ndim = out.input(node, 1).ndim
    if groups := Attention.key_groups(*(out.input(node, i) for i in range(3))):
        sources = np.arange(groups).repeat(out.input(node).shape[-3] // groups)
        k, v = (out.emit("Gather", x, sources, axis=-3) for x in (k, v))
    columns = out.emit("Transpose", k, perm=[*range(ndim - 2), ndim - 1, ndim - 2])
    root = out.emit("Sqrt", out.cast(length(q, -1), "float32"))
    scores = out.emit("Div", out.emit("MatMul", q, columns), root)
    if mask is not None and out.input(node, 3).dtype == "bool":
        scores = out.emit("Where", mask, scores, -math.inf)
    elif mask is not None:
        scores = out.emit("Add", scores, mask)
    if node.settings["causal"]:  # counted from the end, a key must not come after its query
        queries, keys = (out.emit("Range", out.emit("Neg", length(x, -2)), 0, 1) for x in (q, k))
        allowed = out.emit("LessOrEqual", keys, out.emit("Unsqueeze", queries, [1]))
        scores = out.emit("Where", allowed, scores, -math.inf)
    blind = out.emit("Equal", out.emit("ReduceMax", scores, [-1]), -math.inf)
    return out.emit("Where", blind, 0.0, out.emit("MatMul", out.emit("Softmax", scores, axis=-1), v))


def _embedding(out: OnnxWriter, node: Node, x: str, table: str | Scaled) -> str:
    W = table.floats(out).name if isinstance(table, Scaled) else table
    ids, ignored = out.cast(x, "int64"), node.settings["ignore_label"]
    if ignored is None:
        return out.emit("Gather", W, ids)
    used = out.emit("Not", out.emit("Equal", ids, np.int64(ignored)))
    rows = out.emit("Gather", W, out.emit("Mul", ids, out.cast(used, "int64")))
    return out.emit("Mul", rows, out.emit("Unsqueeze", out.cast(used, "float32"), [-1]))


def _layer_norm(out: OnnxWriter, node: Node, *inputs: str) -> str:
    return out.emit("LayerNormalization", *inputs, epsilon=float(node.settings["eps"]))


def _group_norm(out: OnnxWriter, node: Node, x: str, gamma: str, beta: str) -> str:
    """ONNX's own operator changed its meaning after opset 18."""
    groups, eps = node.settings["groups"], float(node.settings["eps"])
    rows, ones = out.emit("Reshape", x, [0, groups, -1]), np.ones(groups, np.float32)
    normal = out.emit("InstanceNormalization", rows, ones, 0 * ones, epsilon=eps)
    spread = [-1, *[1] * (out.input(node).ndim - 2)]
    y = out.emit("Mul", out.emit("Reshape", normal, out.emit("Shape", x)), out.emit("Reshape", gamma, spread))
    return out.emit("Add", y, out.emit("Reshape", beta, spread))


def _rms_norm(out: OnnxWriter, node: Node, x: str, gamma: str) -> str:
    square = out.emit("ReduceMean", out.emit("Mul", x, x), [-1])
    root = out.emit("Sqrt", out.emit("Add", square, float(node.settings["eps"])))
    return out.emit("Mul", out.emit("Div", x, root), gamma)


def _batch_norm(out: OnnxWriter, node: Node, x: str, *vectors: str) -> str:
    shape, eps = out.input(node).shape, float(node.settings["eps"])
    axes = feature_axes(len(shape), out.input(node, 1).ndim, node.settings["axis"])
    if axes == [1]:
        return out.emit("BatchNormalization", x, *vectors, epsilon=eps)
    spread = [n if i in axes else 1 for i, n in enumerate(shape)]
    gamma, beta, mean, var = (out.emit("Reshape", vector, spread) for vector in vectors)
    slope = out.emit("Div", gamma, out.emit("Sqrt", out.emit("Add", var, eps)))
    return out.emit("Add", out.emit("Mul", out.emit("Sub", x, mean), slope), beta)


def _prelu(out: OnnxWriter, node: Node, x: str, *vectors: str) -> str:
    features = out.input(node, 1).shape
    spread = [*features, *[1] * (out.input(node).ndim - 1 - len(features))]
    slope, *shifts = (out.emit("Reshape", vector, spread) if features else vector for vector in vectors)
    if not shifts:
        return out.emit("PRelu", x, slope)
    return out.emit("Add", out.emit("PRelu", out.emit("Sub", x, shifts[0]), slope), shifts[1])


def _is_global(out: OnnxWriter, node: Node) -> bool:
    """Return whether its window follows the size of its input, and so covers all of that."""
    window = window_of(node, out.input(node))
    whole = bool(node.lengths) and window.ksize == window.size and window.pad == (0, 0)
    if whole:
        out.unfollowed.clear()
        given = {tuple(length["at"]): length["value"] for length in node.lengths}
        for i, n in enumerate(window.ksize):
            side, length = given.get(("ksize", i), given.get(("ksize",), n)), (AXIS, node.inputs[0], 2 + i)
            if not (isinstance(side, Sequence) and tuple(side) == length):
                out.conditions.append(Condition(("==", side, length), "a pooling that ONNX makes global"))
    return whole


def max_pooling(out: OnnxWriter, node: Node, x: str) -> str:
    require(len(node.outputs) == 1, "ONNX counts a pooling's indices differently")
    if _is_global(out, node):
        return out.emit("GlobalMaxPool", x)
    x, geometry = out.padded(node, x, -np.inf, implicit=True)
    return out.emit("MaxPool", x, **geometry)


def _average(out: OnnxWriter, node: Node, x: str) -> str:
    if _is_global(out, node):
        return out.emit("GlobalAveragePool", x)
    x, geometry = out.padded(node, x, 0.0, implicit=True)
    return out.emit("AveragePool", x, count_include_pad=1, **geometry)


def _unpooling(out: OnnxWriter, node: Node, x: str) -> str:
    channels, window = out.input(node).shape[1], window_of(node, out.input(node))
    return out.spread(window, channels, x, np.ones((channels, 1, *window.ksize), np.float32))


def _resize(out: OnnxWriter, node: Node, x: str) -> str:
    function, size = operation_of(node), out.numbers(node, "output_shape")
    if function.mode != "bilinear":  # a runtime's own rounding could pick the next pixel
        for axis in (3, 2):
            old = out.emit("Gather", out.emit("Shape", x), np.int64(axis))
            new = out.emit("Gather", size, np.int64(axis - 2))
            places = out.emit("Range", np.int64(0), new, np.int64(1))
            if function.mode == "nearest":
                sources = out.emit("Div", out.emit("Mul", places, old), new)
            else:
                ratio = out.emit("Div", out.cast(old, "float64"), out.cast(new, "float64"))
                sources = out.cast(out.emit("Mul", out.cast(places, "float64"), ratio), "int64")
            x = out.emit("Gather", x, sources, axis=axis)
        return x
    sizes = out.emit("Concat", out.emit("Shape", x, end=2), size, axis=0)
    corners = "align_corners" if function.align_corners else "half_pixel"
    return out.emit("Resize", x, "", "", sizes, mode="linear", coordinate_transformation_mode=corners)


def _rotary(out: OnnxWriter, node: Node, x: str, positions: str = "") -> str:
    function, shape = RotaryEmbedding(**node.settings), out.input(node).shape
    if not positions:
        tokens = out.emit("Squeeze", out.emit("Shape", x, start=-2, end=-1))
        positions = out.emit("Range", np.int64(0), tokens, np.int64(1))
    elif out.input(node, 1).ndim == 2 and len(shape) > 3:
        positions = out.emit("Unsqueeze", positions, list(range(1, len(shape) - 2)))
    pair, partner, sign = function.pairing(shape[-1])
    column = out.emit("Unsqueeze", out.cast(positions, "float64"), [-1])
    angles = out.emit("Mul", column, function.frequencies(shape[-1])[pair] * sign)
    sin = out.cast(out.emit("Sin", angles), "float32")
    # ONNX Runtime has no Cos in float64.
    cos = out.cast(out.emit("Sin", out.emit("Add", angles, np.float64(np.pi / 2))), "float32")
    partners = out.emit("Gather", x, partner, axis=-1)
    return out.emit("Add", out.emit("Mul", x, cos), out.emit("Mul", partners, sin))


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
