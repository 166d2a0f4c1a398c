"""Quantisers and products in ONNX. Integers are floats there, and are kept apart from their scales."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from minilow.inference.graph.nodes import Node
from minilow.inference.graph.operations import constant_value, operation_of, window_of
from minilow.interchange.onnx.converters import integers
from minilow.interchange.onnx.writer import Converter, OnnxWriter
from minilow.kernels.layout import move_axis
from minilow.kernels.number_format import NumberFormat
from minilow.quantizers import stored
from minilow.utils.arguments import require

EXACT = 2**24  # float32 holds the integers up to this


@dataclasses.dataclass
class Scaled:
    """The value `name` times `scale`: None, an array or a name, which varies along `axes`.

    If `peak` is not 0, the value holds whole numbers of at most that size.
    """

    name: str
    peak: int = 0
    scale: Any = None
    axes: Sequence[int] = ()

    def floats(self, out: OnnxWriter) -> Scaled:
        """Take the scale in."""
        return self if self.scale is None else Scaled(out.emit("Mul", self.name, self.scale))

    def summed_along(self, out: OnnxWriter, axes: Sequence[int]) -> Scaled:
        """Take the scale in if it varies within a sum."""
        return self if set(self.axes).isdisjoint(axes) else self.floats(out)


def quantized(out: OnnxWriter, description: Any, x: str | Scaled, value: int, axis: int) -> Scaled:
    """Apply a described quantiser, or None, to the `value` named x, whose channels are on `axis`."""
    if isinstance(x, Scaled):
        return x
    if description is None:
        return Scaled(x)
    format, ndim = stored.format_of(stored.rebuild(description)), out.specs[value].ndim
    if format.threshold is not None:
        threshold = np.array(format.threshold, np.float32)
        limit = out.along(threshold, value, axis) if threshold.ndim else threshold
        above = out.emit("Greater" if format.strict else "GreaterOrEqual", x, limit)
        scale = np.array(format.step, np.float32) if format.steps else None
        return Scaled(out.emit("Where", above, 1.0, float(format.low)), 1, scale)
    if format.rounding == "outwards":
        return Scaled(out.emit("Sign", x), 1)
    if format.is_fixed:
        return under_fixed_steps(out, x, format, ndim)
    if format.is_mx_int8 and ndim and axis % ndim == ndim - 1:
        return Scaled(_in_mx_int8(out, x, out.specs[value].shape[-1], int(format.block[1])))
    require(format.is_absmax, f"its activations are {description['name']}, which ONNX lacks")
    places = in_absmax_steps(out, x, format, ndim, axis)
    return dataclasses.replace(places, name=out.emit("Round", places.name), peak=format.high)


def _in_mx_int8(out: OnnxWriter, x: str, length: int, block: int) -> str:
    """Return x rounded to MXINT8 along its last axis, which has this length."""
    require(isinstance(length, int), "its MX blocks must lie along an axis of a fixed length")
    lacking = -length % block
    rows = out.emit("Pad", out.emit("Reshape", x, [-1, length]), [0, 0, 0, lacking])
    blocks = out.emit("Reshape", rows, [-1, block])
    peak = out.emit("Max", out.emit("ReduceMax", out.emit("Abs", blocks), [1]), 2.0**-126)
    # The nearest power of two, and then the one below: a rounded logarithm cannot be floored exactly.
    nearest = out.emit("Pow", 2.0, out.emit("Round", out.emit("Div", out.emit("Log", peak), math.log(2))))
    power = out.emit("Where", out.emit("Greater", nearest, peak), out.emit("Div", nearest, 2.0), nearest)
    step = out.emit("Div", power, 64.0)
    levels = out.emit("Clip", out.emit("Round", out.emit("Div", blocks, step)), -127.0, 127.0)
    rows = out.emit("Reshape", out.emit("Mul", levels, step), [-1, length + lacking])
    return out.emit("Reshape", out.emit("Slice", rows, [0], [length], [1]), out.emit("Shape", x))


def in_absmax_steps(out: OnnxWriter, x: str, format: NumberFormat, ndim: int, axis: int) -> Scaled:
    """Return x over the steps that it sets itself, yet to be rounded."""
    if format.block == "token":
        reduced = [axis % ndim] if ndim else []
    else:
        reduced = list(range(format.block == "channel", ndim))
    top, kept = format.high, [i for i in range(ndim) if i not in reduced]
    absmax = out.emit("ReduceMax", out.emit("Abs", x), reduced, noop_with_empty_axes=1)
    step = out.emit("Div", absmax, float(top))
    divisor = out.emit("Where", out.emit("Equal", step, 0.0), 1.0, step)
    return Scaled(out.emit("Div", x, divisor), 0, step, kept)


def under_fixed_steps(out: OnnxWriter, x: str, format: NumberFormat, ndim: int) -> Scaled:
    low, high, _, wraps, gain = format.levels
    axes = [] if format.is_uniform else [0]
    shape = (-1, *[1] * (ndim - 1)) if axes else ()
    scale = format.scales.reshape(shape)
    zero = np.array(format.zeros, np.float32).reshape(shape) if format.zeros else None
    v = out.emit("Div", x, scale) if gain == 1 else out.emit("Mul", x, float(gain))
    if format.zero_point == "after":
        v = out.emit("Round", v)
    n = _whole(out, v if zero is None else out.emit("Add", v, zero), format.rounding)
    n = _wrapped(out, n, low, high) if wraps else out.emit("Clip", n, float(low), float(high))
    return Scaled(n if zero is None else out.emit("Sub", n, zero), format.peak, scale, axes)


def _whole(out: OnnxWriter, v: str, mode: str) -> str:
    if mode in (operators := {"rne": "Round", "up": "Ceil", "down": "Floor"}):
        return out.emit(operators[mode], v)
    size = out.emit("Abs", v)
    whole = out.emit("Floor", size)
    if mode != "rtz":
        test = "GreaterOrEqual" if mode == "rnaz" else "Greater"
        outwards = out.emit(test, out.emit("Sub", size, whole), 0.5)
        whole = out.emit("Add", whole, out.cast(outwards, "float32"))
    return out.emit("Mul", whole, out.emit("Sign", v))


def _wrapped(out: OnnxWriter, n: str, low: int, high: int) -> str:
    """Wrap whole numbers into a range of a power of two. float64 keeps every step exact."""
    n, count = out.cast(n, "float64"), np.float64(high - low + 1)
    n = out.emit("Sub", out.emit("Mod", n, count, fmod=1), np.float64(low))
    rest = out.emit("Sub", n, out.emit("Mul", out.emit("Floor", out.emit("Div", n, count)), count))
    return out.cast(out.emit("Add", rest, np.float64(low)), "float32")


def _exact_sums(out: OnnxWriter, multiply: Callable[[str], str], x: Scaled, reach: int) -> str:
    """Return `multiply(x)` in float64. x goes by digits so small that float32 holds `reach` times each."""
    require(2 * reach <= EXACT, "its sums are too long to wrap exactly in float32")
    base = 2 ** ((EXACT // reach).bit_length() - 1)
    if x.peak <= base:
        return out.cast(out.emit("Round", multiply(x.name)), "float64")
    high = out.emit("Floor", out.emit("Div", x.name, float(base)))
    low = out.emit("Sub", x.name, out.emit("Mul", high, float(base)))
    parts = Scaled(high, -(-x.peak // base)), Scaled(low, base)
    of_high, of_low = (_exact_sums(out, multiply, part, reach) for part in parts)
    return out.emit("Add", out.emit("Mul", of_high, np.float64(base)), of_low)


def _scaled_sums(
    out: OnnxWriter,
    node: Node,
    multiply: Callable[[str], str],
    x: Scaled,
    W: Scaled,
    terms: int,
    *bias: str,
) -> str:
    """Return the sums, in the node's accumulator, times the scales, plus the bias."""
    accumulator = stored.rebuild_precision(node.settings["accumulate"]).accumulate
    if isinstance(accumulator, str):
        # Rounding changes no integer, but stops a runtime from moving a scale or a norm into the weights,
        # after which a sum of 0 would come out with either sign.
        y = out.emit("Round", multiply(x.name)) if x.peak and W.peak else multiply(x.name)
    else:
        require(x.peak and W.peak, "its accumulator takes only integers under a fixed scale")
        limit = 2 ** (accumulator.bits - 1)
        require(
            accumulator.overflow == "wrap" or terms * x.peak * W.peak < limit,
            "its accumulator saturates, which takes a loop over the terms",
        )
        y = _wrapped(out, _exact_sums(out, multiply, x, terms * W.peak), -limit, limit - 1)
    for scale in (x.scale, W.scale):
        y = y if scale is None else out.emit("Mul", y, scale)
    return out.emit("Add", y, *bias) if bias else y


def dense(out: OnnxWriter, node: Node, x: Scaled, W: Scaled, *bias: str) -> str:
    transposed = node.settings.get("transb", True)
    *lead, rows, columns = range(out.input(node, 1).ndim)
    x = x.summed_along(out, [out.input(node).ndim - 1])
    W = W.summed_along(out, [columns if transposed else rows])
    if transposed:
        swap = [*lead, columns, rows]
        scale = out.emit("Transpose", W.scale, perm=swap) if W.axes else W.scale
        W = Scaled(out.emit("Transpose", W.name, perm=swap), W.peak, scale)
    terms = out.input(node).shape[-1]
    return _scaled_sums(out, node, lambda x: out.emit("MatMul", x, W.name), x, W, terms, *bias)


def _convolution(out: OnnxWriter, node: Node, x: Scaled, W: Scaled, *bias: str) -> str:
    shape, fill = out.input(node, 1).shape, node.settings["pad_value"]
    x, W = x.summed_along(out, (1, 2, 3)), W.summed_along(out, (1, 2, 3))
    if fill and x.scale is not None:  # the padding takes no scale, but it may be one of the levels
        is_fixed = not isinstance(x.scale, str) and abs(x.scale.item(0)) > 2**-9 and not x.axes
        level = round(fill / x.scale.item(0)) if is_fixed else 0
        if level and abs(level * x.scale.item(0) - fill) < 1e-6:
            x, fill = Scaled(x.name, max(x.peak, abs(level)), x.scale), level
        else:
            x = x.floats(out)
    name, geometry = out.padded(node, x.name, float(fill), not fill, shape[2:])

    def convolve(x: str) -> str:
        return out.emit("Conv", x, W.name, group=node.settings["groups"], **geometry)

    return _filtered(out, node, convolve, dataclasses.replace(x, name=name), W, *bias)


def _transposed(out: OnnxWriter, node: Node, x: Scaled, W: Scaled, *bias: str) -> str:
    _, depth, *ksize = out.input(node, 1).shape
    groups = node.settings["groups"]
    x, W = x.summed_along(out, (1, 2, 3)), W.summed_along(out, (1, 2, 3))
    by_group = out.emit("Reshape", W.name, [groups, -1, depth, *ksize])
    swapped = out.emit("Transpose", by_group, perm=[0, 2, 1, 3, 4])
    weights = out.emit("Reshape", swapped, [groups * depth, -1, *ksize])
    window = window_of(node, out.input(node), tuple(ksize))
    return _filtered(out, node, lambda x: out.spread(window, groups, x, weights), x, W, *bias)


def _filtered(
    out: OnnxWriter, node: Node, convolve: Callable[[str], str], x: Scaled, W: Scaled, *bias: str
) -> str:
    """`_scaled_sums` for images, whose channels each have a filter."""
    scale = out.emit("Reshape", W.scale, [-1, 1, 1]) if W.axes else W.scale
    biases = [out.emit("Reshape", b, [-1, 1, 1]) for b in bias]
    terms = math.prod(out.input(node, 1).shape[1:])
    return _scaled_sums(out, node, convolve, x, Scaled(W.name, W.peak, scale), terms, *biases)


def _integer_weight(out: OnnxWriter, node: Node) -> Scaled:
    weight = operation_of(node)
    if weight.block is not None:
        return Scaled(out.constant(move_axis(weight.decode().unpack(), -1, weight.axis)))
    name = out.cast(weight.integers(), "float32")
    scale: Any = None if weight.scale is None else np.expand_dims(weight.scale, weight.axis)
    low, high = weight.range
    peak = max(-low, high)
    if weight.zero is not None:
        name = out.emit("Sub", name, np.expand_dims(weight.zero, weight.axis))
        peak = high - low
        if (weight.zero % 1).any():  # then the integers are the odd ones
            name = out.emit("Mul", name, 2.0)
            peak *= 2
            scale = np.float32(0.5) if scale is None else scale / 2
    return Scaled(name, peak, scale, [i for i, n in enumerate(np.shape(scale)) if n > 1])


def _constant(out: OnnxWriter, node: Node) -> str:
    return out.constant(constant_value(node))


def _product(
    multiply: Callable[..., str], out: OnnxWriter, node: Node, x: str, W: str | Scaled, *bias: str
) -> str:
    if y := integers.product(out, node, x):
        return y
    x_axis, w_axis, _ = operation_of(node).axes
    left = quantized(out, node.settings["input"], x, node.inputs[0], x_axis)
    right = quantized(out, node.settings["weight"], W, node.inputs[1], w_axis)
    return multiply(out, node, left, right, *bias)


CONVERTERS: dict[str, Converter] = {
    "Constant": _constant,
    "TableWeight": _constant,
    "CodedWeight": _constant,
    "IntegerWeight": _integer_weight,
    "MatMul": "MatMul",
    "Linear": functools.partial(_product, dense),
    "MatrixProduct": functools.partial(_product, dense),
    "Convolution2D": functools.partial(_product, _convolution),
    "TransposedConvolution2D": functools.partial(_product, _transposed),
}
