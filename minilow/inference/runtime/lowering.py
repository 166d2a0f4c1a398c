"""Which nodes have a lowering. The others run one by one, as their operations."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from minilow.core.specs import ENCODED
from minilow.inference.graph.operations import operation_of
from minilow.inference.graph.views import NodeView
from minilow.inference.runtime import bits, floats, integers, layers, tokens
from minilow.inference.runtime.planner import PIXELS, Lowering, last
from minilow.kernels.conv import bits as bit_convolution
from minilow.kernels.conv import depthwise, direct
from minilow.kernels.conv import table as conv_table
from minilow.kernels.conv.convolution import Convolution
from minilow.kernels.device.dispatch import cpu
from minilow.kernels.layout import channels_last
from minilow.kernels.matmul import bits as bit_products
from minilow.kernels.matmul import table
from minilow.kernels.matmul.products import engine_for
from minilow.kernels.matmul.table import Planner
from minilow.kernels.operand import FloatMatrix, OperandType, Shape
from minilow.quantizers.stored import format_of

_MOST_AXES = 4  # that a plan can transpose
_FLOATS = FloatMatrix(np.empty(0, np.float32))  # stands for any real input when the engine is chosen


def _convolution(node: NodeView, ksize: tuple[int, ...]) -> Convolution | None:
    if "groups" not in node.settings:
        return None
    window = node.window(ksize)
    return Convolution.shared(window, node.settings["groups"], node.settings["pad_value"])


def _input_type(node: NodeView, conv: Convolution | None, kind: str) -> OperandType:
    shape = last(node.x.shape, 1) if conv else (1, math.prod(node.x.shape[:-1]), node.x.shape[-1])
    return OperandType(kind, shape, cpu().family)


def _choice(x: OperandType, w: OperandType, conv: Convolution | None) -> Planner:
    """Return what training's tables choose for these operands. Each lowering stands for one choice."""
    engine = engine_for(_FLOATS, w, form=conv)
    if conv:
        return conv_table.KERNELS.choose("convolution", x, w, conv, engine)
    return table.KERNELS.choose("product", x, w._replace(shape=(1, *w.shape)), engine)


def _real_product(
    node: NodeView,
    conv: Convolution | None,
    w: OperandType,
    weights: Callable[[], np.ndarray],
    bias: np.ndarray | None,
) -> Lowering | None:
    """`weights()` gives w as floats. There is no lowering where evaluation takes BLAS."""
    choice = _choice(_input_type(node, conv, "floats"), w, conv)
    if conv is None:
        if choice is bit_products.sum_table:
            return bits.sum_table(node)
        return floats.linear(node, weights, bias) if engine_for(_FLOATS, w) == "pool" else None
    if choice is bit_convolution.scattered:
        return bits.scattered(node, conv)
    if choice is depthwise.convolution:
        return floats.depthwise(node, conv, weights, bias)
    return floats.convolution(node, conv, weights, bias) if choice is direct.convolution else None


def _bit_product(node: NodeView) -> Lowering | None:
    shape, bias = tuple(node.settings["shape"]), node.arrays.get("bias")
    conv = _convolution(node, shape[1:3])
    w = OperandType("bits", shape, cpu().family, (-1, 1) if node.settings["signed"] else (0, 1))
    if node.x.packed_axis is not None:
        choice = conv and _choice(_input_type(node, conv, "bits"), w, conv)
        return bits.popcount(node, conv, direct=choice is bit_convolution.direct)
    if node.x.dtype != "float32" or (conv and conv.pad_value):
        return None
    # Float sums of bytes are exact too, so the integer kernel changes no result.
    exact = node.holds_bytes and "scale" not in node.arrays and 255 * math.prod(shape[1:]) < 2**24
    if exact and not (conv and conv.groups > 1):
        return integers.product(node, conv, PIXELS, node.operation.operand, floats.plus(bias))
    return _real_product(node, conv, w, lambda: node.operation.operand().unpack(), bias)


def _is_exact_depthwise(node: NodeView, conv: Convolution, filters: Shape) -> bool:
    """Bytes with zero points are the widest integers, so a sum that is exact for them is so for any."""
    x, w = (
        OperandType("integers", shape, cpu().family, (0, 255), zero=(1, 1, 1))
        for shape in (last(node.x.shape, 1), filters)
    )
    return _choice(x, w, conv) is depthwise.exact_convolution


def _product(node: NodeView) -> Lowering | None:
    settings, W = node.settings, node.inputs[1]
    conv = _convolution(node, W.shape[2:])
    plain = node.only_x_varies and settings["accumulate"] == "fast" and not (conv and conv.pad_value)
    if not plain or settings["weight"] or any(x.dtype not in ("float32", ENCODED) for x in node.inputs):
        return None
    bias, w = node.vector(2), OperandType("floats", last(W.shape, 1) if conv else W.shape, cpu().family)
    if W.dtype != ENCODED:
        weights = (lambda: channels_last(node.constant(1))) if conv else lambda: node.constant(1)
        return None if settings["input"] else _real_product(node, conv, w, weights, bias)
    weight, format = operation_of(node.makers[1]), format_of(node.operation.precision.input)
    if lowering := integers.stored_product(node, floats.plus(bias)):
        return lowering
    if not weight.scales_by_output:
        return None
    if settings["input"] is None:
        return _real_product(node, conv, w, lambda: node.constant(1).unpack(), bias) if conv else None
    if conv and _is_exact_depthwise(node, conv, w.shape):
        return integers.depthwise(node, conv, format, bias) if format.is_bytes else None
    by_rows = not conv and (format.block == "token" or node.x.ndim == 2)
    absmax = format.is_absmax and format.bits <= 8 and (format.block == "tensor" or by_rows)
    if not (format.is_bytes or absmax):
        return None
    return integers.product(node, conv, format, lambda: node.constant(1), floats.plus(bias))


LOWERINGS = (
    layers.LOWERINGS
    | tokens.LOWERINGS
    | {
        "BitLinear": _bit_product,
        "BitConvolution": _bit_product,
        "Linear": _product,
        "Convolution2D": _product,
    }
)


def _suits_a_plan(node: NodeView) -> bool:
    """Return whether it has one float32 or packed result, and no value that is empty or has too many axes."""
    values = [node.y, *(x for x, maker in zip(node.inputs, node.makers) if maker is None)]
    fit = all(0 < x.ndim <= _MOST_AXES and 0 not in x.shape for x in values)
    one_result = len(node.results) == 1 and node.y.dtype in ("float32", "signs", "steps")
    return fit and one_result and bool(node.varying)


def lowering_of(node: NodeView) -> Lowering | None:
    """Return how a plan runs a node, if it can. It is cheap to ask: no weight is laid out yet."""
    return LOWERINGS[node.op](node) if _suits_a_plan(node) else None
