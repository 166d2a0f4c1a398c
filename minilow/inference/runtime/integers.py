"""The lowerings of products of integers. Weights of up to four bits stay packed."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from minilow.inference.graph.operations import operation_of
from minilow.inference.graph.operations.weights import IntegerWeight
from minilow.inference.graph.views import NodeView
from minilow.inference.runtime import floats
from minilow.inference.runtime.arena import placeholder
from minilow.inference.runtime.fused import Producer, RowTile, Stage, TaskList, Write
from minilow.inference.runtime.planner import Lowering, Planner
from minilow.kernels.block_matrix import SHORTEST_BLOCK
from minilow.kernels.conv.convolution import Convolution
from minilow.kernels.conv.depthwise import integer_taps
from minilow.kernels.device.dispatch import cpu
from minilow.kernels.layout import vector
from minilow.kernels.matmul.integers import WITH_QUADS, as_bytes, as_images, as_integers
from minilow.kernels.number_format import NumberFormat
from minilow.kernels.reference.epilogues import MULTIPLY
from minilow.kernels.reference.packed_codes import MAX_TERMS, in_strips, pack_fields
from minilow.quantizers.grouped import GROUPS
from minilow.quantizers.stored import block_format, format_of

MAC_COST = 1 / 350  # nanoseconds
WIDENED_BYTES = 2**18  # of the weights that more rows widen at a time
_ONE = np.ones((1, 1), np.float32)
_VAST = 2.0**64  # from here on a sum times the scale may overflow, and the kernels then change the order


@dataclass(eq=False)
class Weights:
    """Integers (groups of channels, outputs, length), laid out for `dot_codes` or `dot_packed`.

    Attributes:
        format: That of packed strips, or None if they are the bytes of `dot_codes`.
        factor, zero: (groups of channels, outputs).
        sums, groups: The arguments of `dot_packed` for its field sums, and for the groups of terms.
    """

    strips: np.ndarray
    format: Any
    span: tuple[int, int]
    length: int
    factor: np.ndarray
    zero: np.ndarray | None = None
    sums: np.ndarray | None = None
    groups: tuple[int, np.ndarray | None] = 0, None

    @classmethod
    def of_operand(cls, w: Any, groups: int, image: tuple[int, ...] | None) -> Weights:
        """`image` is the (height, width, channels) of the input, if the layer reads it flattened."""
        gain = 2 if w.kind == "bits" and w.signed else 1
        w = as_integers(w)
        codes, (low, high), outputs = w.codes, w.span, w.shape[0]
        if image:
            codes = codes.reshape(outputs, image[2], *image[:2]).transpose(0, 2, 3, 1)
        codes = as_bytes(codes.reshape(groups, outputs // groups, -1))
        length, top = codes.shape[2], (high - low) // gain
        factor = vector(w.factor(), outputs, w.nan_flags).reshape(groups, -1)
        zero = None if w.zero is None else vector(w.zero, outputs, w.nan_flags).reshape(groups, -1)
        if top >= 16 or groups > 1 or length > MAX_TERMS:
            return cls(cpu().native.arrange_codes(codes, w.span, None), None, w.span, length, factor, zero)
        fields = (codes[0] - np.uint8(low % 256)) >> gain - 1
        bits = 1 if top < 2 else 2 if top < 4 else 4
        sums = fields.sum(axis=1, dtype=np.int32)
        return cls(pack_fields(fields, bits), (bits, gain, low), w.span, length, factor, zero, sums)

    @classmethod
    def of_stored(cls, weight: IntegerWeight) -> Weights:
        """It takes the file's own strips, and has no field sums, so its inputs must be signed."""
        outputs, length = weight.shape
        factor = vector(1 if weight.scale is None else weight.scale, outputs, _ONE)[None]
        weights = cls(*weight.as_strips(), weight.range, length, factor)
        if weight.scales is not None:
            weights.groups = weight.block[1], in_strips(weight.scales.view(np.uint16))
        return weights

    @functools.cached_property
    def strip_words(self) -> int:
        """The size of a strip once it is widened."""
        return cpu().native.arrange_codes(np.zeros((1, 1, self.length), np.uint8), self.span, None).shape[2]

    def stays_packed(self, rows: int) -> bool:
        """Return whether so many rows are multiplied by the strips as they are, and not widened first."""
        if not self.format or self.zero is not None:
            return False
        if self.groups[0]:
            return True
        if cpu().family == "avx512_amx":
            return rows <= 16
        return self.format[0] == 8 or rows <= (64 if cpu().family in WITH_QUADS else 8)

    def multiply_rows(
        self,
        tasks: TaskList,
        format: NumberFormat,
        codes: np.ndarray,
        scale: np.ndarray,
        out: np.ndarray,
    ) -> None:
        """A dense layer's `multiply`."""
        if not self.stays_packed(len(out)):
            return self.multiply(tasks, format, scale, as_images(codes[None]), out[None])
        a = codes, (format.low, format.high), format.zero
        b = self.strips, self.format, self.sums, *self.groups
        tasks.call("dot_packed", *a, *b, None, scale, self.factor[0], out)

    def multiply_groups(
        self, tasks: TaskList, codes: np.ndarray, group: int, steps: np.ndarray, out: np.ndarray
    ) -> None:
        """The same for signed bytes with a step for each group. Any groups of the weights are as long."""
        b = self.strips, self.format, None, group, self.groups[1]
        tasks.call("dot_packed", codes, (-127, 127), 0, *b, steps, _ONE[0], self.factor[0], out)

    def multiply(
        self,
        tasks: TaskList,
        format: NumberFormat,
        scale: np.ndarray | None,
        images: tuple[Any, ...],
        out: np.ndarray,
    ) -> None:
        """`images` is the first four arguments of `dot_codes`, in `format` and under one scale or one a row.

        out is (groups, rows, outputs). With no `scale`, it gets the sums without any, the weights' too.
        """
        zero = np.full(1, format.zero, np.float32) if format.zero else None
        step = 64 * max(1, WIDENED_BYTES // (16 * self.strip_words)) if self.format else out.shape[2]
        for left in range(0, out.shape[2], step):
            part, strips = np.s_[..., left : left + step], self.strips
            if self.format:
                packed = strips[left // 16 : (left + step) // 16]
                strips = tasks.scratch("strips", (1, len(packed), self.strip_words), np.uint32)
                tasks.call("widen_codes", packed, self.format, self.length, strips)
            zeros = zero, None if self.zero is None else self.zero[part]
            factors = (_ONE, _ONE) if scale is None else (scale.reshape(1, -1), self.factor[part])
            plain = 0, None, None, None  # no wrapping, and no blocks
            tasks.call(
                "dot_codes",
                *images,
                (format.low, format.high),
                strips,
                self.span,
                *zeros,
                *plain,
                *factors,
                None,
                out[part],
            )


def stored_weights(p: Planner, node: NodeView) -> Weights:
    """Return a node's second input, which `fits_strips`. The nodes that share it get the same."""
    return p.once((node.makers[1], "strips"), lambda: Weights.of_stored(operation_of(node.makers[1])))


def _rounded(p: Planner, node: NodeView, format: NumberFormat, axis: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the integers of x and their scales. A NaN or an infinity spoils an absmax scale."""
    if format.is_fixed:
        return p.codes(node.source, format), format.scales
    key = node.source, format, axis
    if key not in p.encodings:
        x = p.dense(node.source, axis)
        rows = x.reshape((-1, x.shape[-1]) if format.block != "tensor" else (1, -1))
        steps, unused = (placeholder(rows.shape[:1], np.float32) for _ in range(2))
        codes = placeholder(rows.shape, np.uint8)
        p.call("row_absmax", rows, steps)
        p.call("divide", steps[None], np.full(1, format.high, np.float32))
        p.call("round_to_levels", rows, steps, None, format.levels, 0, None, codes, unused)
        p.encodings[key] = codes.reshape(x.shape), steps
    return p.encodings[key]


def _unscaled(
    write: Callable[..., None], of_x: np.ndarray, of_w: np.ndarray
) -> tuple[Write, list[Stage]] | None:
    """Return a Producer's `unscaled`, for a `write` that takes the keyword `scaled`."""
    if of_x.item() >= _VAST:
        return None
    return functools.partial(write, scaled=False), [(MULTIPLY, of_x), (MULTIPLY, of_w)]


def product(
    node: NodeView,
    conv: Convolution | None,
    rounding: NumberFormat,
    weights: Callable[[], Any],
    stages: list[Stage],
) -> Lowering | None:
    """Return the sums of the integer operand `weights()` with x under `rounding`: fixed, or by absmax."""
    grid = rounding if rounding.is_fixed else None

    def emit(p: Planner) -> None:
        codes, scales = _rounded(p, node, rounding, 1 if conv else -1)
        image = codes.shape[1:] if codes.ndim > len(node.x.shape) else None
        groups = conv.groups if conv else 1
        w = p.once((node.graph_node, image), lambda: Weights.of_operand(weights(), groups, image))
        rows = codes if conv else codes.reshape(-1, w.length)

        def write(tasks: TaskList, tile: RowTile, out: np.ndarray, scaled: bool = True) -> None:
            part = rows[tile.pixels]
            scale = scales[tile.rows] if len(scales) > 1 else scales
            if conv:
                images = conv.by_group(part), tile.window.axes, False, 0
                w.multiply(tasks, rounding, scale if scaled else None, images, conv.grouped(tile.images(out)))
            else:
                w.multiply_rows(tasks, rounding, part, scale, out)

        producer = Producer(write, MAC_COST * w.length)
        if conv:
            unscaled = _unscaled(write, scales, w.factor.ravel()) if grid else None
            producer = producer._replace(window=conv.window, unscaled=unscaled)
        p.start(node.result, 1 if conv else -1, producer, stages)

    return None if grid and not conv and len(node.x.shape) == 4 else Lowering(emit, grid)


def stored_product(node: NodeView, stages: list[Stage]) -> Lowering | None:
    """Return a dense layer on `stored_weights`, if its input has a step for each token or for each group."""
    weight, quantizer = operation_of(node.makers[1]), node.operation.precision.input
    format, in_blocks = format_of(quantizer), block_format(quantizer)
    by_token = format.is_absmax and format.block == "token" and format.bits <= 8
    group = next((n for n in GROUPS if in_blocks and format.block == (1, n)), 0)
    groups_agree = tuple(weight.block) == format.block if weight.block else format.is_mx_int8
    by_group = group and groups_agree and node.x.shape[-1] >= SHORTEST_BLOCK
    is_stored_so = weight.strips is not None or weight.scales is not None
    if not (node.op == "Linear" and is_stored_so and weight.fits_strips and (by_token or by_group)):
        return None

    def emit(p: Planner) -> None:
        w = stored_weights(p, node)
        codes, steps = _rounded(p, node, format, -1) if by_token else _encoded(p, node, in_blocks, group)
        rows = codes.reshape(-1, w.length)

        def write(tasks: TaskList, tile: RowTile, out: np.ndarray) -> None:
            if by_token:
                w.multiply_rows(tasks, format, rows[tile.rows], steps[tile.rows], out)
            else:
                w.multiply_groups(tasks, rows[tile.rows], group, steps[tile.rows], out)

        p.start(node.result, -1, Producer(write, MAC_COST * w.length, streams=True), stages)

    return Lowering(emit)


def _encoded(p: Planner, node: NodeView, format: Any, group: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the rows of x as the bytes of a block format, and the steps of their groups."""
    key = node.source, format, group
    if key not in p.encodings:
        x = p.rows(node.source, -1)
        codes = placeholder(x.shape, np.uint8)
        steps = placeholder((len(x), math.ceil(x.shape[1] / group)), np.float32)
        p.call("encode_blocks", x[None], 1, group, format, 0, codes[None], steps[None], may_split=True)
        p.encodings[key] = codes, steps
    return p.encodings[key]


def depthwise(node: NodeView, conv: Convolution, grid: NumberFormat, bias: Any) -> Lowering | None:
    """As in evaluation, the kernel reads bytes and sums them in float32, which holds them exactly."""

    def emit(p: Planner) -> None:
        taps, of_w = p.once((node.graph_node, "integers"), lambda: integer_taps(node.constant(1)))
        images, span = p.codes(node.source, grid), (int(grid.low), int(grid.high))

        def write(tasks: TaskList, tile: RowTile, out: np.ndarray, scaled: bool = True) -> None:
            part = images[tile.pixels]
            scales = (np.full(len(part), grid.scales[0]), of_w) if scaled else (None, None)
            filters = taps, tile.window.axes, None, *scales, None
            tasks.call("depthwise_codes", part, span, grid.zero, *filters, tile.images(out))

        unscaled = _unscaled(write, grid.scales, of_w)
        producer = Producer(write, 0.02 * conv.window.tap_count, conv.window, unscaled=unscaled)
        p.start(node.result, 1, producer, floats.plus(bias))

    has_bits = isinstance(node.makers[1].settings["span"], str)
    return Lowering(emit, grid) if not has_bits and node.y.shape[1] == conv.groups else None
