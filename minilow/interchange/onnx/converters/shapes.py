"""Operations that rearrange, join, pick and reduce, in ONNX."""

from __future__ import annotations

import functools
import itertools
from typing import Any

import numpy as np

from minilow.inference.graph.nodes import Node, leaves
from minilow.inference.graph.operations import operation_of
from minilow.interchange.onnx.writer import Converter, OnnxWriter
from minilow.utils.arguments import require

_END = 2**62  # beyond any axis


def _reduction(operator: str, out: OnnxWriter, node: Node, x: str) -> str:
    axes, keep = node.settings["axis"], node.settings["keepdims"]
    return out.emit(operator, x, axes, keepdims=keep, noop_with_empty_axes=1)


def _to_shape(operator: str, out: OnnxWriter, node: Node, x: str, like: str = "") -> str:
    lengths = out.numbers(node, "shape")
    if like:
        per_sample = [i in node.settings["batch_axes"] for i in range(len(node.settings["shape"]))]
        factors = out.emit("Where", np.array(per_sample), out.emit("Shape", like, end=1), [1])
        lengths = out.emit("Mul", factors, lengths)
    return out.emit(operator, x, lengths)


def _argmax(out: OnnxWriter, node: Node, x: str) -> str:
    axis = node.settings["axis"]
    x = out.emit("Reshape", x, [-1]) if axis is None else x
    return out.cast(out.emit("ArgMax", x, axis=axis or 0, keepdims=0), "int32")


def _transpose(out: OnnxWriter, node: Node, x: str) -> str:
    axes = node.settings["axes"]
    return out.emit("Transpose", x, **({"perm": [i % len(axes) for i in axes]} if axes else {}))


def _split(out: OnnxWriter, node: Node, x: str) -> list[str]:
    inner = (out.followed(node, "indices", i) or [cut] for i, cut in enumerate(node.settings["indices"]))
    cuts = itertools.pairwise([[0], *inner, [_END]])
    return [out.emit("Slice", x, start, stop, [node.settings["axis"]]) for start, stop in cuts]


def _pad(out: OnnxWriter, node: Node, x: str) -> str:
    value = np.array(node.settings["constant_values"], out.input(node).dtype)
    require(value.ndim == 0, "it may pad with one value only")
    if value.dtype.kind != "f":  # x has been widened
        value = value.astype(np.int64)
    pairs = node.settings["pad_width"]
    pads = [
        out.followed(node, "pad_width", i, end) or [pair[end]]
        for end in (0, 1)
        for i, pair in enumerate(pairs)
    ]
    return out.emit(
        "Pad", x, out.emit("Concat", *pads, axis=0) if node.lengths else list(leaves(pads)), value
    )


def _get_item(out: OnnxWriter, node: Node, x: str) -> str:
    operation, axis = operation_of(node), 0
    picks: Any = [np.asarray(part) for part in operation.index if isinstance(part, (int, np.ndarray))]
    plain = all(pick.dtype != bool for pick in picks) and (len(picks) == 1 or not node.arrays)
    require(plain, "it may hold one integer array, and slices")
    for i, (part, lengths) in enumerate(operation.parts(out.input(node).shape)):
        if part is ...:
            axis += len(lengths)
        elif part is None:
            x = out.emit("Unsqueeze", x, [axis])
            axis += 1
        elif not isinstance(part, slice):
            followed = out.followed(node, "index", i)
            picks = out.emit("Squeeze", followed) if followed else np.asarray(part, np.int64)
            x = out.emit("Gather", x, picks, axis=axis)
            axis += np.ndim(part)
        else:
            if part != slice(None):
                first, last = (0, _END) if (part.step or 1) > 0 else (_END, -_END)
                ends = (b if a is None else a for a, b in ((part.start, first), (part.stop, last)))
                start, stop = (out.followed(node, "index", i, j) or [end] for j, end in enumerate(ends))
                x = out.emit("Slice", x, start, stop, [axis], [part.step or 1])
            axis += 1
    return x


def _select(out: OnnxWriter, node: Node, x: str, t: str) -> str:
    column = out.emit("GatherElements", x, out.emit("Unsqueeze", out.cast(t, "int64"), [1]), axis=1)
    return out.emit("Squeeze", column, [1])


def _range(out: OnnxWriter, node: Node, zero: str, like: str = "") -> str:
    start, stop = (
        out.emit("Squeeze", out.followed(node, end) or [node.settings[end]]) for end in ("start", "stop")
    )
    if like:
        batch = out.emit("Squeeze", out.emit("Shape", like, end=1))
        stop = out.emit("Add", start, out.emit("Mul", out.emit("Sub", stop, start), batch))
    return out.cast(out.emit("Range", start, stop, np.int64(1)), out.input(node).dtype)


def _take(out: OnnxWriter, node: Node, x: str, *indices: str) -> str:
    picks = [out.cast(index, "int64") for index in indices]
    if len(picks) == 1:
        return out.emit("Gather", x, picks[0], axis=node.settings["axis"])
    require(node.settings["axis"] == 0, "several indices must pick along the first axes")
    shape = out.emit("Shape", functools.reduce(functools.partial(out.emit, "Add"), picks))
    columns = (out.emit("Unsqueeze", out.emit("Expand", pick, shape), [-1]) for pick in picks)
    return out.emit("GatherND", x, out.emit("Concat", *columns, axis=-1))


CONVERTERS: dict[str, Converter] = {
    "Sum": functools.partial(_reduction, "ReduceSum"),
    "Mean": functools.partial(_reduction, "ReduceMean"),
    "Max": functools.partial(_reduction, "ReduceMax"),
    "Min": functools.partial(_reduction, "ReduceMin"),
    "LogSumExp": functools.partial(_reduction, "ReduceLogSumExp"),
    "Reshape": functools.partial(_to_shape, "Reshape"),
    "BroadcastTo": functools.partial(_to_shape, "Expand"),
    "Concat": "Concat",
    "ArgMax": _argmax,
    "Transpose": _transpose,
    "SplitAxis": _split,
    "Pad": _pad,
    "GetItem": _get_item,
    "SelectItem": _select,
    "Range": _range,
    "Take": _take,
}
