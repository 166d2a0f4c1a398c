"""The lowerings of products with one-bit weights."""

from __future__ import annotations

from typing import Any

import numpy as np

from minilow.inference.graph.views import NodeView
from minilow.inference.runtime import floats
from minilow.inference.runtime.fused import Producer, RowTile, Stage, TaskList
from minilow.inference.runtime.planner import Lowering, Planner
from minilow.kernels.bits import BitMatrix, word_count
from minilow.kernels.conv import bits as bit_convolution
from minilow.kernels.conv.convolution import Convolution
from minilow.kernels.device.dispatch import cpu
from minilow.kernels.reference.epilogues import MULTIPLY

MAC_COST, TABLE_COST = 1 / 1200, 1 / 200  # nanoseconds for a term of bits, and for a real one
MOST_TAPS, MOST_UNFOLDED = (
    256,
    2**22,
)  # the words of a line of windows; beyond these, records take smaller tiles
_ONE = np.ones((), np.float32)


def weights(p: Planner, node: NodeView) -> BitMatrix:
    return p.once((node.graph_node, "bits"), lambda: node.operation.operand())


def _scales(node: NodeView) -> np.ndarray:
    return node.arrays.get("scale", np.ones(node.settings["shape"][0], np.float32))


def popcount(node: NodeView, conv: Convolution | None, direct: bool = False) -> Lowering | None:
    """Count bits, and compare the sums if the node has thresholds. `direct` windows are not unfolded."""
    arrays, signed, (outputs, *_, depth) = node.arrays, node.x.dtype == "signs", node.settings["shape"]
    length, axis = int(np.prod(node.settings["shape"][1:])), 1 if conv else -1
    of_x, of_w, bias = arrays.get("input_scale", _ONE), _scales(node), arrays.get("bias")
    if conv and (conv.groups > 1 or (conv.pad_value and "input_scale" in arrays)):
        return None
    taps, across = (conv.window.tap_count, conv.window.out_size[1]) if conv else (1, 1)
    if taps > MOST_TAPS or across * taps * word_count(depth) > MOST_UNFOLDED:
        return None

    def emit(p: Planner) -> None:
        x, w = p.words(node.source), weights(p, node)
        matrix = w.words.reshape(1, outputs, -1)

        def multiply(tasks: TaskList, rows: np.ndarray, out: np.ndarray, border: Any = (None, None)) -> None:
            panels = p.once((node.graph_node, "panels"), lambda: cpu().native.arrange(matrix))
            factors = np.full((1, len(out)), of_x), of_w[None]
            terms = *border, None if bias is None else bias[None]
            tasks.call(
                "dot_bits",
                rows.reshape(1, len(out), -1),
                panels,
                length,
                signed,
                w.signed,
                *factors,
                *terms,
                out[None],
            )

        def write(tasks: TaskList, tile: RowTile, out: np.ndarray) -> None:
            if conv is None:
                return multiply(tasks, x.reshape(-1, matrix.shape[2])[tile.rows], out)
            part, window, lacking = x[tile.pixels], tile.window, signed + conv.pad_value
            if (
                window.tap_count == 1
                and window.size == window.out_size
                and window.stride == (1, 1)
                and not window.reads_padding
            ):
                return multiply(tasks, part, out)
            if direct and outputs < 64:  # else the panels are full
                filters, factors = matrix.reshape(outputs, taps, -1), (of_x.reshape(1), of_w, bias)
                return tasks.call(
                    "convolve_bits",
                    part,
                    signed,
                    lacking,
                    filters,
                    depth,
                    window.axes,
                    *factors,
                    tile.images(out),
                )
            rows = tasks.scratch("unfolded", (1, len(out), matrix.shape[2]), np.uint32)
            clean, unused = np.broadcast_to(_ONE, part.shape[:3]), tasks.scratch("nan_flags", (1, len(out)))
            tasks.call("im2col_bits", part, clean, window.axes, rows, unused)
            sums = p.once((node.graph_node, "tap sums"), lambda: lacking * bit_convolution.tap_sums(w))
            multiply(
                tasks,
                rows,
                out,
                bit_convolution.border(sums if lacking and window.reads_padding else None, window, 1),
            )

        sums = p.another(node.result) if "threshold" in arrays else node.result
        p.start(sums, axis, Producer(write, MAC_COST * length + 0.05, conv.window if conv else None))
        if "threshold" in arrays:
            p.pack(sums, node.result, axis, arrays["threshold"].astype(np.float32), arrays["flip"])

    return Lowering(emit)


def scattered(node: NodeView, conv: Convolution) -> Lowering:
    """A convolution of real inputs, by tables of sums."""
    depth, signed = node.settings["shape"][3], node.settings["signed"]
    stages: list[Stage] = [(MULTIPLY, node.arrays["scale"])] if "scale" in node.arrays else []
    cost = TABLE_COST * conv.window.tap_count * word_count(depth) * 32

    def emit(p: Planner) -> None:
        x = p.dense(node.source, 1)
        columns = p.once(
            (node.graph_node, "columns"), lambda: bit_convolution.scatter_columns(node.operation.operand())
        )

        def write(tasks: TaskList, tile: RowTile, out: np.ndarray) -> None:
            rows = x[tile.pixels].reshape(-1, tile.window.pixels, depth)
            tasks.call(
                "scatter_real", rows, columns, signed, tile.window.transposed.axes, False, tile.images(out)
            )

        source = Producer(write, cost, conv.window, splits=False)
        p.start(node.result, 1, source, stages + floats.plus(node.arrays.get("bias")))

    return Lowering(emit)


def sum_table(node: NodeView) -> Lowering:
    """A dense product of real inputs, likewise."""

    def emit(p: Planner) -> None:
        x, scales = p.rows(node.source, -1), _scales(node)[None]
        columns = p.once((node.graph_node, "columns"), lambda: node.operation.operand().words.T.copy()[None])

        def write(tasks: TaskList, tile: RowTile, out: np.ndarray) -> None:
            tasks.call("dot_real", x[None, tile.rows], columns, node.settings["signed"], scales, out[None])

        source = Producer(write, TABLE_COST * x.shape[1])
        p.start(node.result, -1, source, floats.plus(node.arrays.get("bias")))

    return Lowering(emit)
