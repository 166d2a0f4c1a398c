"""Each operation of a graph as a stream."""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Callable

import numpy as np

from minilow.inference.graph.checking import Sized
from minilow.inference.graph.epilogues import epilogue_of
from minilow.inference.graph.layer_weights import weights_of
from minilow.inference.graph.nodes import PRODUCTS
from minilow.inference.graph.views import NodeView
from minilow.interchange.c import products, stages
from minilow.interchange.c.source import CArray, CFile, loop, over
from minilow.interchange.c.streams import INPUT_FORMATS, Loops, Stream
from minilow.kernels.reference.epilogues import ADD, DIVIDE, MULTIPLY
from minilow.quantizers import stored
from minilow.utils.arguments import require

_OPERATORS = {"Add": "{} + {}", "Subtract": "{} - {}", "Multiply": "{} * {}", "Divide": "{} / {}"}
_OPERATORS |= {"Maximum": "fmaxf({}, {})", "Minimum": "fminf({}, {})", "Power": "powf({}, {})"}


def write(sized: Sized, output: int, source: CFile) -> None:
    """Add the loops of a graph at batch 1, whose value 0 is the input."""
    out, layer = Loops(sized, output, source), ""
    require(sized.specs[0].dtype in INPUT_FORMATS, "its input must be float32, uint8 or int8")
    for node in (node for node in sized.nodes if node.inputs):
        view, layer = NodeView(node, sized.specs, out.makers), node.layer or layer
        try:
            shape, dtype, _ = view.y
            require(dtype in ("float32", "signs", "steps"), f"it must give float32, got {dtype}")
            require(shape[:1] == (1,) and len(shape) > 1, f"it must keep the batch on axis 0, got {shape}")
            require(len(node.outputs) == 1, "it must have one output; in place of a split, take slices")
            require(view.varying, "it must depend on the input")
            out.keep(view.result, _LOWERINGS.get(node.op, _elementwise)(out, view))
        except ValueError as error:
            place = f"in {layer}" if node.layer else f"after {layer or 'the input'}"
            raise ValueError(f"{node.op} {place}: {error}") from None
    out.write_output()


def _same(out: Loops, node: NodeView) -> None:
    require(node.makers[0] is None, "its first input must depend on the model's input")


def _elementwise(out: Loops, node: NodeView) -> Stream:
    op = node.op
    if op in stages.FUNCTIONS:
        return out.stream(node.source).then([(op, 0)])
    if epilogue := epilogue_of(node):
        more = stages.made(epilogue.stages)
        by_channel = any(term.size > 1 for _, term in more)
        if not by_channel or epilogue.axis in (1, 1 - node.y.ndim):
            return out.stream(node.varying[0], exact=by_channel).then(more)
    require(op in _OPERATORS, "it has no form in C")
    return _combined(out, node)


def _operand(out: Loops, node: NodeView, at: int) -> str:
    """Return the element of an input that meets element (c, p) of the result."""
    shape, value = node.inputs[at].shape, node.sources[at]
    shape = (*[1] * (node.y.ndim - len(shape)), *shape)
    axes = zip(_places(node), shape[1:], itertools.count(2))
    index = " + ".join(f"{i} * {math.prod(shape[after:])}" for i, n, after in axes if n > 1) or "0"
    if node.makers[at]:
        return f"{out.source.array('constants', node.vector(at))}[{index}]"
    x = out.whole(value)
    fits = shape == node.y.shape and (x.channels, x.pixels) == out.size(node.result)
    return x.read("p", "c") if fits else x.read_flat(index)


def _combined(out: Loops, node: NodeView) -> Stream:
    """An operand that is not stored yet may stay so."""
    full = [i for i, x in enumerate(node.inputs) if x.shape == node.y.shape and not node.makers[i]]
    require(full, "one of its inputs must have the shape of the result")
    at = max(full, key=lambda i: out.origin(node.sources[i]) in out.waiting)
    other = _operand(out, node, 1 - at)
    operands = ("v", other) if at == 0 else (other, "v")
    stream = out.settled(out.stream(node.sources[at], exact=True))
    lines = [*out.floats(stream), f"v = {_OPERATORS[node.op].format(*operands)};"]
    return dataclasses.replace(stream, lines=lines, reach=0, stages=())


def _quantize(out: Loops, node: NodeView) -> Stream:
    format = node.operation.format
    if format.threshold is not None:
        values = (MULTIPLY, format.high - format.low), (ADD, format.low), (MULTIPLY, format.step)
        return out.stream(node.source, exact=True).then([(stages.COMPARE, format.least_high()), *values])
    require(format.is_uniform, f"it must round under one fixed step, got {node.operation.quantizer!r}")
    back = (ADD, -format.zero), (MULTIPLY, format.step), (DIVIDE, format.gain)
    return out.stream(node.source).then([*stages.to_integers(format), *back])


def _pack(out: Loops, node: NodeView) -> CArray:
    require(node.settings["axis"] == 1, "its channels must lie on axis 1")
    return out.as_bits(node.source, node.arrays["threshold"], node.arrays["flip"], node.settings["signed"])


def _input_of_product(out: Loops, node: NodeView, convolves: bool) -> tuple[CArray, np.ndarray | None]:
    """Return the buffer, and its scale or None."""
    described = node.settings.get("input")
    if node.x.packed_axis is not None:
        return out.stored[node.source], node.arrays.get("input_scale")
    if described is None:
        return (out.as_floats if convolves else out.whole)(node.source), None
    format = stored.format_of(stored.rebuild(described))
    if format.threshold is not None:
        bits = out.as_bits(node.source, format.least_high(), False, format.low < 0)
        return bits, format.scales if format.steps else None
    require(
        format.is_bytes,
        f"its input must be floats, or at most 8 bits under one fixed step; got {described['name']}",
    )
    return out.store(out.stream(node.source, exact=convolves), format), format.scales


def _product(out: Loops, node: NodeView) -> Stream | CArray:
    settings, convolves = node.settings, "groups" in node.settings
    require(convolves or node.y.ndim == 2, f"a dense layer must read one row, got shape {node.x.shape}")
    require(settings.get("accumulate", "fast") in ("fast", "ordered"), "it must have no accumulator")
    W, weight_scale, bias = weights_of(node)
    x, scale = _input_of_product(out, node, convolves)
    pad_value = settings.get("pad_value", 0)
    require(not pad_value or scale is None, "a pad_value needs an input with no scale")
    window = node.window(W.shape[2:]) if convolves else None
    lines, reach = products.sums(out.source, x, W, window, settings.get("groups", 1), pad_value)
    terms = (MULTIPLY, scale), (MULTIPLY, weight_scale), (ADD, bias)
    title = f"{'convolution' if convolves else 'dense layer'} {node.layer}"
    stream = Stream(title, out.size(node.result), lines, reach)
    stream = stream.then([(kind, term) for kind, term in terms if term is not None])
    if "threshold" not in node.arrays:
        return stream
    out.waiting[node.result] = stream
    return out.as_bits(node.result, node.arrays["threshold"], node.arrays["flip"], node.y.dtype == "signs")


def _max_pooling(out: Loops, node: NodeView) -> Stream:
    stream = out.stream(node.source, exact=True)
    return dataclasses.replace(stream, pools=(*stream.pools, (node.window(), len(stream.stages))))


def _bit_pooling(out: Loops, node: NodeView) -> CArray:
    return out.pooled(out.stored[node.source], node.window(), node.arrays["minimum"])


def _reduced(out: Loops, node: NodeView) -> Stream:
    x = out.as_floats(node.source)
    add = [f"v += {x.read('q', 'c')};"]
    if node.op in ("Mean", "Max"):
        require(node.settings["axis"] == list(range(2, node.x.ndim)), "it must be over all the pixels")
        lines, count = loop("q", x.pixels, add), x.pixels
    else:
        lines, count = over(window := node.window(), add), window.tap_count
    if node.op == "Max":
        lines = loop("q", x.pixels, [f"v = fmaxf(v, {x.read('q', 'c')});"])
        return Stream("maximum", out.size(node.result), ["float v = -INFINITY;", *lines])
    return Stream("average", out.size(node.result), ["float v = 0;", *lines]).then([(DIVIDE, count)])


def _concat(out: Loops, node: NodeView) -> Stream:
    require(node.settings["axis"] == 1 and not any(node.makers), "it must join the channels of values")
    lines, start = ["float v = 0;"], 0
    for x in map(out.as_floats, node.sources):
        lines.append(f"if (c >= {start} && c < {start + x.channels}) v = {x.read('p', f'(c - {start})')};")
        start += x.channels
    return Stream("concatenation", out.size(node.result), lines)


def _softmax(out: Loops, node: NodeView) -> Stream:
    require(node.settings["axis"] % node.x.ndim == 1, "it must be along axis 1")
    x = out.as_floats(node.source)
    each = x.read("p", "c")
    first = [
        "float top = -INFINITY, total = 0;",
        *loop("c", x.channels, [f"if ({each} > top) top = {each};"]),
    ]
    first += loop("c", x.channels, [f"total += expf({each} - top);"])
    result = f"expf({each} - top) / total" if node.op == "Softmax" else f"{each} - top - logf(total)"
    return Stream(node.op, out.size(node.result), [f"float v = {result};"], per_pixel=tuple(first))


def _rotary(out: Loops, node: NodeView) -> Stream:
    require(not any(maker is None for maker in node.makers[1:]), "its positions must be constants")
    tokens, features = node.x.shape[-2:]
    positions = node.vector(1) if node.inputs[1:] else np.arange(tokens)
    pair, partner, sign = node.operation.pairing(features)
    angles = np.outer(positions, node.operation.frequencies(features)[pair] * sign).ravel()
    at = f"(c * {math.prod(node.x.shape[2:])} + p)"
    cos, sin = (out.source.array(f.__name__, f(angles).astype(np.float32)) for f in (np.cos, np.sin))
    steps = out.source.array("partners", (partner - np.arange(features)).astype(np.int32))
    x, angle = out.whole(node.source), f"{at} % {len(angles)}"
    own, other = x.read_flat(at), x.read_flat(f"{at} + {steps}[{at} % {features}]")
    line = f"float v = {own} * {cos}[{angle}] + {other} * {sin}[{angle}];"
    return Stream(node.op, out.size(node.result), [line])


def _places(node: NodeView) -> list[str]:
    """Return the indices, after the batch's, of element (c, p) of the result."""
    shape = node.y.shape
    return ["c", *(f"p / {math.prod(shape[i + 1 :])} % {shape[i]}" for i in range(2, len(shape)))]


def _view(out: Loops, node: NodeView) -> Stream:
    """NumPy's own view gives the strides of a transpose, a slice or a broadcast."""
    _same(out, node)
    numbers = np.arange(math.prod(node.x.shape)).reshape(node.x.shape)
    view = node.operation.prepare(node.x)(numbers)
    require(np.shares_memory(view, numbers), "it must pick by slices, and not by arrays")
    terms = (f"{i} * {stride // view.itemsize}" for i, stride in zip(_places(node), view.strides[1:]))
    element = out.whole(node.source).read_flat(" + ".join([str(view.flat[0]), *terms]))
    return Stream(node.op, out.size(node.result), [f"float v = {element};"])


def _pad(out: Loops, node: NodeView) -> Stream:
    value = np.array(node.settings["constant_values"], np.float32)
    require(value.ndim == 0, "it must pad with one value")
    places = [f"({i} - {width[0]})" for i, width in zip(_places(node), node.settings["pad_width"][1:])]
    inside = " && ".join(f"{i} >= 0 && {i} < {n}" for i, n in zip(places, node.x.shape[1:]))
    index = " + ".join(f"{i} * {math.prod(node.x.shape[axis + 2 :])}" for axis, i in enumerate(places))
    lines = [f"float v = {out.source.per_channel('value', value)};"]
    lines.append(f"if ({inside}) v = {out.whole(node.source).read_flat(index)};")
    return Stream("padding", out.size(node.result), lines)


_LOWERINGS: dict[str, Callable[[Loops, NodeView], Stream | CArray | None]] = {
    **dict.fromkeys(("Reshape", "Cast"), _same),
    **dict.fromkeys(PRODUCTS, _product),
    **dict.fromkeys(("AveragePooling2D", "Mean", "Max"), _reduced),
    **dict.fromkeys(("Softmax", "LogSoftmax"), _softmax),
    **dict.fromkeys(("Transpose", "GetItem", "BroadcastTo"), _view),
    "Pack": _pack,
    "Quantize": _quantize,
    "MaxPooling2D": _max_pooling,
    "BitPooling": _bit_pooling,
    "Concat": _concat,
    "Pad": _pad,
    "RotaryEmbedding": _rotary,
}
