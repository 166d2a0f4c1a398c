"""The lowerings of elementwise nodes, norms, pooling, and nodes that only move data."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from minilow.inference.graph.epilogues import EPILOGUES, epilogue_of
from minilow.inference.graph.propagation import format_before
from minilow.inference.graph.views import NodeView
from minilow.inference.runtime.arena import placeholder
from minilow.inference.runtime.fused import Producer, RoundedValue, RowTile, TaskList
from minilow.inference.runtime.planner import Lowering, Planner, last
from minilow.kernels.layout import channels_first
from minilow.kernels.number_format import NumberFormat
from minilow.kernels.reference import activations
from minilow.kernels.reference import epilogues as kinds
from minilow.kernels.reference.bits import to_words
from minilow.kernels.window import Window

_ONE = np.ones((), np.float32)


def _epilogue(node: NodeView) -> Lowering | None:
    if (epilogue := epilogue_of(node)) is None:
        return None
    (x,) = node.varying

    def emit(p: Planner) -> None:
        p.extend(x, node.result, p.axis_of(x) if epilogue.axis is None else epilogue.axis, epilogue.stages)

    return Lowering(emit)


def _add_or_multiply(node: NodeView) -> Lowering | None:
    if len(node.varying) == 1:
        return _epilogue(node)
    kind = kinds.ADD_OTHER if node.op == "Add" else kinds.MULTIPLY_OTHER
    a, b = node.varying
    return (
        Lowering(lambda p: p.combine(a, b, node.result, kind))
        if node.x.shape == node.inputs[1].shape
        else None
    )


def _clamp(node: NodeView) -> Lowering:
    """Before a rounding, it only narrows the range of the integers."""
    on_floats: Any = _epilogue(node)

    def emit(p: Planner) -> None:
        format = p.requested.get(node.result)
        if raised := format_before(node, format):
            p.encodings[node.result, format] = p.codes(node.source, raised)
        else:
            on_floats.emit(p)

    return Lowering(emit, "propagate")


def _quantize(node: NodeView) -> Lowering | None:
    on_floats, format = _epilogue(node), node.operation.format
    if on_floats is None or node.x.ndim != 4:
        return on_floats
    return Lowering(lambda p: p.keep_rounded(node.source, node.result, format), format)


def _pack(node: NodeView) -> Lowering | None:
    levels = node.settings["axis"], node.arrays["threshold"], node.arrays["flip"]
    if node.x.dtype != "float32":
        return None
    return Lowering(lambda p: p.pack(node.source, node.result, *levels), computes=False)


def _by_rows(
    node: NodeView, write: Callable[[TaskList, np.ndarray, np.ndarray], None], axis: Any = -1
) -> Lowering | None:
    """For a kernel that works along the last axis, or with `axis=None` on single elements."""

    def emit(p: Planner) -> None:
        at = p.axis_of(node.source) if axis is None else axis
        x = p.rows(node.source, at)
        p.start(node.result, at, Producer(lambda tasks, tile, out: write(tasks, x[tile.rows], out), 0.5))

    return Lowering(emit) if node.only_x_varies else None


def _gate(node: NodeView) -> Lowering | None:
    gate = {None: activations.SILU, False: activations.GELU, True: activations.TANH_GELU}[
        node.settings.get("approximate")
    ]
    return _by_rows(
        node, lambda tasks, x, out: tasks.call("self_gate", gate, x.ravel(), None, out.ravel()), None
    )


def _softmax(node: NodeView) -> Lowering | None:
    ndim, logarithm = node.x.ndim, node.op == "LogSoftmax"
    # Evaluation takes this kernel if the axis is last in memory, as it is after these.
    follows_norm = ndim == 2 and node.follows == "FixedBatchNormalization"
    follows_rows = follows_norm or node.follows in ("Linear", "BitLinear")
    if node.settings["axis"] % ndim != ndim - 1 or not follows_rows:
        return None
    return _by_rows(node, lambda tasks, x, out: tasks.call("softmax", x, logarithm, out))


def _row_norm(node: NodeView) -> Lowering | None:
    def write(tasks: TaskList, x: np.ndarray, out: np.ndarray) -> None:
        terms = node.vector(1), node.vector(2), node.settings["eps"]
        tasks.call("normalize_rows", x, *terms, out, tasks.scratch("statistics", (len(x), 2)))

    return _by_rows(node, write)


def _pool_floats(p: Planner, x: int, y: int, window: Window, averages: bool) -> None:
    images = p.rounded.get(x) or p.dense(x, 1)

    def write(tasks: TaskList, tile: RowTile, out: np.ndarray) -> None:
        part = images.read(tasks, tile.pixels) if isinstance(images, RoundedValue) else images[tile.pixels]
        result = out.reshape(len(part), -1, out.shape[1])
        if averages:
            tasks.call("sum_pool", part, tile.window.axes, window.tap_count, result)
        else:
            tasks.call("max_pool", part, tile.window.axes, result, np.empty((0, *result.shape), np.uint8))

    p.start(y, 1, Producer(write, 0.03 * window.tap_count, window))


def _average_pooling(node: NodeView) -> Lowering:
    return Lowering(lambda p: _pool_floats(p, node.source, node.result, node.window(), True))


def _mean(node: NodeView) -> Lowering | None:
    if node.x.ndim != 4 or node.settings["axis"] != [2, 3]:
        return None
    size: Any = node.x.shape[2:]
    window = Window.make(size, size, 1, 0)
    return Lowering(lambda p: _pool_floats(p, node.source, node.result, window, True), computes=False)


def _max_pooling(node: NodeView) -> Lowering:
    window = node.window()

    def emit(p: Planner) -> None:
        if (format := format_before(node, p.requested.get(node.result))) is None:
            return _pool_floats(p, node.source, node.result, window, False)
        out = p.encodings[node.result, format] = placeholder(last(node.y.shape, 1), np.uint8)
        _pool_codes(p, node.source, format, window, out)

    return Lowering(emit, "propagate")


def _pool_codes(p: Planner, x: int, format: NumberFormat, window: Window, out: np.ndarray) -> None:
    rows = out.reshape(len(out), -1, out.shape[3])
    p.call("max_pool_codes", p.codes(x, format), format.low < 0, window.axes, rows)


def _bit_pooling(node: NodeView) -> Lowering:
    def emit(p: Planner) -> None:
        x, window = p.words(node.source), node.window()
        out = placeholder((len(x), window.out_pixels, x.shape[3]), np.uint32)
        clean, unused = np.broadcast_to(_ONE, x.shape[:3]), placeholder(out.shape[:2], np.float32)
        p.call("pool_bits", x, clean, to_words(node.arrays["minimum"]), window.axes, out, unused)
        p.encodings[node.result, "words"] = out.reshape(len(x), *window.out_size, -1)

    return Lowering(emit)


def _concat(node: NodeView) -> Lowering | None:
    """Along the channels of images, whose integers are joined as they are."""

    def emit(p: Planner) -> None:
        format, start = p.requested.get(node.result), 0
        out = placeholder(last(node.y.shape, 1), np.uint8 if format else np.float32)
        for value, x in zip(node.sources, node.inputs):
            part, start = out[..., start : start + x.shape[1]], start + x.shape[1]
            if format:  # a window of one pixel copies
                _pool_codes(p, value, format, Window.make((x.shape[2], x.shape[3]), 1, 1, 0), part)
            else:
                p.copy(p.floats(value, 1).transpose(0, 2, 3, 1), part)
        if format:
            p.encodings[node.result, format] = out
        else:
            p.made(node.result, channels_first(out))

    fits = node.y.ndim == 4 and node.settings["axis"] == 1 and not any(node.makers)
    return Lowering(emit, "propagate", False) if fits else None


def _view(p: Planner, node: NodeView, array: np.ndarray) -> None:
    p.encodings[node.result], p.ready[node.result] = array, p.ready.get(node.source, -1)


def _reshape(node: NodeView) -> Lowering | None:
    x, y = node.x.shape, node.y.shape
    flattens = len(x) == 4 and y == (x[0], math.prod(x[1:]))

    def emit(p: Planner) -> None:
        if flattens and (
            format := p.requested.get(node.result)
        ):  # the dense layers' weights will follow this order
            p.encodings[node.result, format] = p.codes(node.source, format)
        elif [n for n in x if n > 1] == [n for n in y if n > 1]:
            _view(p, node, p.floats(node.source, 1 if len(x) > 2 else -1).reshape(y))
        else:
            _view(p, node, p.dense(node.source, -1).reshape(y))

    return Lowering(emit, "propagate" if flattens else None, False) if node.makers[0] is None else None


def _transpose(node: NodeView) -> Lowering | None:
    axes = node.settings["axes"]
    return Lowering(lambda p: _view(p, node, p.floats(node.source).transpose(axes)), computes=False)


def _cast(node: NodeView) -> Lowering | None:
    """No plan makes uint8, so it is converted as it enters, if at all."""
    if node.x.dtype != "uint8":
        return None
    return Lowering(lambda p: p.casts.update({node.result: node.source}), computes=False)


LOWERINGS: dict[str, Callable[[NodeView], Lowering | None]] = {
    **dict.fromkeys(EPILOGUES, _epilogue),
    **dict.fromkeys(("Add", "Multiply"), _add_or_multiply),
    **dict.fromkeys(("ReLU", "Clip"), _clamp),
    "Quantize": _quantize,
    "Pack": _pack,
    **dict.fromkeys(("SiLU", "GELU"), _gate),
    **dict.fromkeys(("Softmax", "LogSoftmax"), _softmax),
    **dict.fromkeys(("LayerNormalization", "RMSNormalization"), _row_norm),
    "AveragePooling2D": _average_pooling,
    "MaxPooling2D": _max_pooling,
    "BitPooling": _bit_pooling,
    "Mean": _mean,
    "Concat": _concat,
    "Reshape": _reshape,
    "Transpose": _transpose,
    "Cast": _cast,
}
