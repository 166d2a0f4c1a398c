"""The native forms of products with one-bit weights."""

from __future__ import annotations

from typing import Any

import numpy as np

from minilow.inference.runtime import floats
from minilow.inference.runtime.nodes import StepView
from minilow.inference.runtime.passes import Band, Lane, Producer
from minilow.inference.runtime.planner import Native, Planner
from minilow.kernels.bits import BitMatrix, word_count
from minilow.kernels.conv import bits as bit_convolution
from minilow.kernels.conv.convolution import Convolution
from minilow.kernels.device.dispatch import cpu
from minilow.kernels.matmul import bits as bit_products
from minilow.kernels.reference.stages import MULTIPLY

MAC_COST, TABLE_COST = 1 / 1200, 1 / 200  # nanoseconds for a term of bits, and for a real one
MOST_TAPS, MOST_UNFOLDED = (
    256,
    2**22,
)  # the words of a line of windows; beyond these, records take smaller tiles
_ONE = np.ones((), np.float32)


def weights(p: Planner, node: StepView) -> BitMatrix:
    return p.once((node.step, "bits"), lambda: node.operation.operand())


def _outline(node: StepView) -> BitMatrix:
    """Return an operand like the weight, from which to choose a kernel."""
    *rows, length = node.settings["shape"]
    return BitMatrix(
        np.broadcast_to(np.uint32(0), (*rows, word_count(length))),
        length,
        node.settings["signed"],
        None,
        _ONE,
    )


def _scales(node: StepView) -> np.ndarray:
    return node.arrays.get("scale", np.ones(node.settings["shape"][0], np.float32))


def popcount(node: StepView, conv: Convolution | None) -> Native | None:
    """Count bits, and compare the sums if the step has thresholds."""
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

        def multiply(lane: Lane, rows: np.ndarray, out: np.ndarray, border: Any = (None, None)) -> None:
            panels = p.once((node.step, "panels"), lambda: cpu().native.arrange(matrix))
            factors = np.full((1, len(out)), of_x), of_w[None]
            terms = *border, None if bias is None else bias[None], None
            lane.call(
                "dot_bits",
                rows.reshape(1, len(out), -1),
                panels,
                length,
                signed,
                w.signed,
                *factors,
                *terms,
                out[None],
                None,
            )

        def write(lane: Lane, band: Band, out: np.ndarray) -> None:
            if conv is None:
                return multiply(lane, x.reshape(-1, matrix.shape[2])[band.rows], out)
            part, window, lacking = x[band.pixels], band.window, signed + conv.pad_value
            if (
                window.tap_count == 1
                and window.size == window.out_size
                and window.stride == (1, 1)
                and not window.reads_padding
            ):
                return multiply(lane, part, out)
            if bit_convolution.is_narrow(w, conv) and outputs < 64:  # else the panels are full
                filters, factors = matrix.reshape(outputs, taps, -1), (of_x.reshape(1), of_w, bias)
                return lane.call(
                    "convolve_bits",
                    part,
                    signed,
                    lacking,
                    filters,
                    depth,
                    window.axes,
                    *factors,
                    band.images(out),
                )
            rows = lane.scratch("unfolded", (1, len(out), matrix.shape[2]), np.uint32)
            clean, unused = np.broadcast_to(_ONE, part.shape[:3]), lane.scratch("taint", (1, len(out)))
            lane.call("unfold_bits", part, clean, window.axes, rows, unused)
            sums = p.once((node.step, "tap sums"), lambda: lacking * bit_convolution.tap_sums(w))
            multiply(
                lane,
                rows,
                out,
                bit_convolution.border(sums if lacking and window.reads_padding else None, window, 1),
            )

        sums = p.another(node.result) if "threshold" in arrays else node.result
        p.start(sums, axis, Producer(write, MAC_COST * length + 0.05, conv.window if conv else None))
        if "threshold" in arrays:
            p.pack(sums, node.result, axis, arrays["threshold"].astype(np.float32), arrays["flip"])

    return Native(emit)


def real(node: StepView, conv: Convolution | None) -> Native | None:
    """Real inputs go by tables of sums, or else meet the weights unpacked."""
    w, bias = _outline(node), node.arrays.get("bias")
    if not (bit_convolution.scatters(w, conv) if conv else bit_products.tables_pay(w, *w.shape)):
        return floats.product(node, conv, lambda: node.operation.operand().unpack(), bias, own=True)

    def scatter(p: Planner) -> None:
        x, factor = (
            p.dense(node.source, 1),
            [(MULTIPLY, node.arrays["scale"])] if "scale" in node.arrays else [],
        )
        columns = p.once(
            (node.step, "columns"), lambda: bit_convolution.scatter_columns(node.operation.operand())
        )

        def write(lane: Lane, band: Band, out: np.ndarray) -> None:
            rows = x[band.pixels].reshape(-1, band.window.pixels, w.length)
            lane.call(
                "scatter_real", rows, columns, w.signed, band.window.transposed.axes, False, band.images(out)
            )

        source = Producer(
            write, TABLE_COST * w.words[0].size * 32, conv.window if conv else None, splits=False
        )
        p.start(node.result, 1, source, [*factor, *floats.plus(bias)])

    def look_up(p: Planner) -> None:
        x, scales = p.rows(node.source, -1), _scales(node)[None]
        columns = p.once((node.step, "columns"), lambda: node.operation.operand().words.T.copy()[None])

        def write(lane: Lane, band: Band, out: np.ndarray) -> None:
            lane.call("dot_real", x[None, band.rows], columns, w.signed, scales, out[None])

        p.start(node.result, -1, Producer(write, TABLE_COST * w.length), floats.plus(bias))

    return Native(scatter if conv else look_up)
