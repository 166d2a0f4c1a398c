"""TFLite's operators that rearrange, join, cut and pad, as ONNX nodes."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from minilow.interchange.tflite.flatbuffer import Operator, Tensor
from minilow.interchange.tflite.translator import TO_LAST, Translator, axes_in
from minilow.utils.arguments import require

_FAR = 2**62  # beyond any axis


def _reshape(out: Translator, op: Operator) -> None:
    (x, *given), (y,) = op.inputs, op.outputs
    if not (given and given[0] and len(given[0].shape) == 1):
        shape = op.option("NewShapeAsNumpy")
    elif given[0].values is None and y.shape and None not in y.shape:
        shape = [-1, *y.shape[1:]]  # only the batch size is computed
    else:
        shape = out.value(given[0])
    if len(y.shape) == 2 and y.shape[0] == x.shape[0]:
        out.flat_images[y.number] = x
    is_one_pixel = out.has_channels_first(x) and x.shape[1:3] == [1, 1]
    out.give(y, out.emit("Reshape", out.value(x, is_one_pixel), shape))


def _transpose(out: Translator, op: Operator) -> None:
    """Converters from PyTorch put these around convolutions, where they only undo the layout."""
    x, order = op.inputs[0], out.numbers(op.inputs[1]).tolist()
    if order == TO_LAST:
        return out.give_moved(op, out.value(x), first=True)
    first = out.has_channels_first(x)
    y, order = out.value(x, first), axes_in(order, first)
    out.give_moved(op, y if order == list(range(len(order))) else out.emit("Transpose", y, perm=order))


def _concatenation(out: Translator, op: Operator) -> None:
    first = out.has_channels_first(*op.inputs)
    (axis,) = axes_in([op.option("Axis")], first)
    out.give_activated(op, out.emit("Concat", *(out.value(x, first) for x in op.inputs), axis=axis), first)


def _pack(out: Translator, op: Operator) -> None:
    axis = op.option("Axis")
    parts = [out.emit("Unsqueeze", out.value(x), [axis]) for x in op.inputs]
    out.give(op.outputs[0], out.emit("Concat", *parts, axis=axis))


def _unpack(out: Translator, op: Operator) -> None:
    for i, y in enumerate(op.outputs):
        out.give(y, out.emit("Gather", out.value(op.inputs[0]), i, axis=op.option("Axis")))


def _split(out: Translator, op: Operator) -> None:
    x, *lengths, axis_input = op.inputs[::-1] if op.kind == "SPLIT" else op.inputs
    first, axis = out.has_channels_first(x), out.numbers(axis_input).item()
    sizes = out.numbers(lengths[0]).tolist() if lengths else []
    if -1 in sizes:  # which takes the rest
        sizes[sizes.index(-1)] = x.shape[axis] - 1 - sum(sizes)
    (axis,) = axes_in([axis], first)
    parts = out.emit_several("Split", len(op.outputs), out.value(x, first), sizes or "", axis=axis)
    for y, part in zip(op.outputs, parts):
        out.give(y, part, first)


def _pad(out: Translator, op: Operator) -> None:
    x, widths, *fill = op.inputs
    pairs = out.numbers(widths)
    pads_pixels = len(pairs) == 4 and not pairs[[0, 3]].any()  # as before a convolution
    first = out.has_channels_first(x) or pads_pixels
    pads = pairs[np.argsort(axes_in(range(len(pairs)), first))].T.ravel()
    if op.kind == "MIRROR_PAD":
        repeats_edge = op.option("Mode")
        require(not repeats_edge or pads.max() < 2, "symmetric padding may be only 1 wide: use reflection")
        y = out.emit("Pad", out.value(x, first), pads, mode="edge" if repeats_edge else "reflect")
    else:
        y = out.emit("Pad", out.value(x, first), pads, *(out.numbers(value) for value in fill if value))
    out.give_moved(op, y, first)


def _sliced(out: Translator, x: Tensor, first: bool, cuts: list[tuple[int, int, int]]) -> str:
    """Leave an axis alone if the cut is all of it, so that it stays so at another batch size."""
    axes = [
        axis
        for axis, (start, end, step) in enumerate(cuts)
        if start or step != 1 or end < (x.shape[axis] or _FAR)
    ]
    if not axes:
        return out.value(x, first)
    starts, ends, steps = np.transpose([cuts[axis] for axis in axes])
    return out.emit("Slice", out.value(x, first), starts, ends, axes_in(axes, first), steps)


def _slice(out: Translator, op: Operator) -> None:
    x, first = op.inputs[0], out.has_channels_first(op.inputs[0])
    starts, sizes = (out.numbers(each).tolist() for each in op.inputs[1:])
    cuts = [(start, _FAR if size == -1 else start + size, 1) for start, size in zip(starts, sizes)]
    out.give(op.outputs[0], _sliced(out, x, first, cuts), first)


def _strided_slice(out: Translator, op: Operator) -> None:
    x, *bounds = op.inputs
    is_plain = not any(map(op.option, ("EllipsisMask", "NewAxisMask", "Offset")))
    require(is_plain, "it must have no ellipsis, new axis or offset: index each axis of the tensor")
    cuts, dropped = [], []
    for axis, (start, end, step) in enumerate(zip(*(out.numbers(each).tolist() for each in bounds))):
        if op.option("BeginMask") >> axis & 1:
            start = 0 if step > 0 else -1
        if op.option("EndMask") >> axis & 1:
            end = _FAR if step > 0 else -_FAR
        if op.option("ShrinkAxisMask") >> axis & 1:
            end, step = start + 1 or _FAR, 1
            dropped.append(axis)
        cuts.append((start, end, step))
    first = out.has_channels_first(x) and not dropped
    y = _sliced(out, x, first, cuts)
    out.give(op.outputs[0], out.emit("Squeeze", y, dropped) if dropped else y, first)


def _squeeze(out: Translator, op: Operator) -> None:
    (x,) = op.inputs
    axes = op.option("SqueezeDimsAsNumpy")
    if not np.ndim(axes) or not len(axes):
        axes = [axis for axis, n in enumerate(x.shape) if n == 1]
    out.give(op.outputs[0], out.emit("Squeeze", out.value(x), axes))


def _gather(out: Translator, op: Operator) -> None:
    require(not op.option("BatchDims"), "batch_dims must be 0")
    out.give(op.outputs[0], out.emit("Gather", *map(out.value, op.inputs), axis=op.option("Axis")))


def _as_it_is(operator: str, order: int = 1) -> Callable[[Translator, Operator], None]:
    return lambda out, op: out.give(op.outputs[0], out.emit(operator, *map(out.value, op.inputs[::order])))


OPERATORS: dict[str, Callable[[Translator, Operator], None]] = {
    **dict.fromkeys(("PAD", "PADV2", "MIRROR_PAD"), _pad),
    **dict.fromkeys(("SPLIT", "SPLIT_V"), _split),
    "RESHAPE": _reshape,
    "TRANSPOSE": _transpose,
    "CONCATENATION": _concatenation,
    "PACK": _pack,
    "UNPACK": _unpack,
    "SLICE": _slice,
    "STRIDED_SLICE": _strided_slice,
    "SQUEEZE": _squeeze,
    "GATHER": _gather,
    "EMBEDDING_LOOKUP": _as_it_is("Gather", order=-1),
    "EXPAND_DIMS": _as_it_is("Unsqueeze"),
    "BROADCAST_TO": _as_it_is("Expand"),
    "TILE": _as_it_is("Tile"),
    "SHAPE": _as_it_is("Shape"),
}
