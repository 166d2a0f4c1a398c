"""Each operation of a graph as a stream."""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Callable, Sequence

import numpy as np

from minilow.inference.graph.byte_formats import rounding_of
from minilow.inference.graph.checking import Sized
from minilow.inference.graph.epilogues import epilogue_of
from minilow.inference.graph.layer_weights import weights_of
from minilow.inference.graph.nodes import PRODUCTS
from minilow.inference.graph.propagation import InputFormat, requested_formats
from minilow.inference.graph.views import NodeView
from minilow.interchange.c import ends, library, products, rounding, stages
from minilow.interchange.c.products import Numbers
from minilow.interchange.c.source import CFile, Passes, affine, block, first_pixels, loop, over
from minilow.interchange.c.stages import Stage
from minilow.interchange.c.streams import SPANS, Loops
from minilow.interchange.c.values import Lines, Stream
from minilow.kernels.reference.epilogues import ADD, DIVIDE, MULTIPLY
from minilow.kernels.window import Window
from minilow.utils.arguments import require

_OPERATORS = {
    "Add": "{} + {}",
    "Subtract": "{} - {}",
    "Multiply": "{} * {}",
    "Divide": "{} / {}",
    "Maximum": "{0} > {1} ? {0} : {1}",
    "Minimum": "{0} < {1} ? {0} : {1}",
    "Power": "powf({}, {})",
}
_KEEP_FORMATS = ("ReLU", "Clip", "MaxPooling2D", "Max", "Reshape", "Transpose", "GetItem", "Pad", "Concat")


def write(sized: Sized, nodes: list[NodeView], output: int, source: CFile) -> None:
    """Add the loops of a graph at batch 1, whose value 0 is the input."""
    require(sized.specs[0].dtype in SPANS, "its input must be float32, uint8 or int8")
    formats: dict[NodeView, InputFormat] = {node: _input_format(node) for node in nodes}
    formats.update(ends.last_rounding(nodes, output))
    requested = requested_formats(list(formats.items()), [output])
    out = Loops(sized.nodes, sized.specs, output, requested, source)
    last_transpose = ends.last_transpose(nodes, output)
    layer = ""
    for node in nodes:
        layer = node.layer or layer
        lowering = _to_channels_last if node is last_transpose else _LOWERINGS.get(node.op, _elementwise)
        try:
            _check_result(node, output)
            out.keep(node.result, lowering(out, node))
        except ValueError as error:
            place = f"in {layer}" if node.layer else f"after {layer or 'the input'}"
            raise ValueError(f"{node.op} {place}: {error}") from None
    out.write_output()


def _check_result(node: NodeView, output: int) -> None:
    shape, dtype, _ = node.y
    is_last_cast = node.op == "Cast" and node.result == output
    may_be_bytes = is_last_cast or node.op in ("Reshape", "Transpose", "GetItem")
    is_known = dtype in ("float32", "signs", "steps") or (may_be_bytes and dtype in SPANS)
    require(is_known, f"it must give float32, got {dtype}")
    require(shape[:1] == (1,) and len(shape) > 1, f"it must keep the batch on axis 0, got {shape}")
    require(len(node.results) == 1, "it must have one output; in place of a split, take slices")
    require(node.varying, "it must depend on the input")


def _input_format(node: NodeView) -> InputFormat:
    if node.op in _KEEP_FORMATS:
        return "propagate"
    format = rounding_of(node)
    return format if format.is_bytes and format.is_plain and format.threshold is None else None


def _same(out: Loops, node: NodeView) -> None:
    require(node.makers[0] is None, "its first input must depend on the model's input")


def _to_channels_last(out: Loops, node: NodeView) -> Stream:
    """All that follows treats the elements alike, so they only go to other places in the output."""
    out.output_is_channels_last = True
    return out.stream(node.source, exact=True)


def _elementwise(out: Loops, node: NodeView) -> Stream:
    op = node.op
    if op in stages.FUNCTIONS:
        return out.stream(node.source).then([(op, 0)])
    if epilogue := epilogue_of(node):
        more = stages.made(epilogue.stages)
        by_channel = not stages.are_uniform(more)
        if not by_channel or epilogue.axis in (1, 1 - node.y.ndim):
            return out.stream(node.varying[0], exact=by_channel).then(more)
    require(op in _OPERATORS, "it has no form in C")
    return _combined(out, node)


def _operand(out: Loops, node: NodeView, at: int) -> Stream:
    """Return the stream of the element of an input that meets element (c, p) of the result."""
    size = out.size(node.result)
    shape = node.inputs[at].shape
    shape = (1,) * (node.y.ndim - len(shape)) + shape
    terms = [
        f"{place} * {math.prod(shape[axis + 1 :])}"
        for axis, place in enumerate(_places(node), 1)
        if shape[axis] > 1
    ]
    index = " + ".join(terms) or "0"
    if node.makers[at]:
        constants = out.source.array("constants", node.vector(at))
        return Stream("", size, []).reading(f"{constants}[{index}]")
    held = out.held(node.sources[at])
    if shape == node.y.shape and held.size == size:
        return held
    return held.reading(held.array.read_flat(index), size)


def _named(declaration: str, lines: Lines, result: str) -> Lines:
    """Return lines that keep their variables to themselves, and declare one that has their result."""
    return [f"{declaration};", *block("", [*lines, f"{declaration.split()[-1]} = {result};"])]


def _combined(out: Loops, node: NodeView) -> Stream:
    """An operand that is not stored yet may stay so. That is the later, so the other is not kept long."""
    full = [i for i, x in enumerate(node.inputs) if x.shape == node.y.shape and not node.makers[i]]
    require(full, "one of its inputs must have the shape of the result")
    at = max(full, key=lambda i: (out.origin(node.sources[i]) in out.waiting, out.origin(node.sources[i])))
    other = _operand(out, node, 1 - at)
    stream = out.settled(out.stream(node.sources[at], exact=True))
    left, right = (stream, other) if at == 0 else (other, stream)
    left_name = out.source.name("left")
    right_name = out.source.name("right")
    lines = [
        *_named(f"float {left_name}", left.floats(out.source), "v"),
        *_named(f"float {right_name}", right.floats(out.source), "v"),
        f"float v = {_OPERATORS[node.op].format(left_name, right_name)};",
    ]

    def shortcut(after: Sequence[Stage]) -> Lines | None:
        if node.op not in ("Add", "Subtract"):
            return None
        if not (left.span and right.span and left.is_level and right.is_level):
            return None
        addends = right.levels() if node.op == "Add" else -right.levels()
        plane = rounding.of_two_levels(out.source, after, left.levels(), addends)
        if plane is None:
            return None
        first = _named("int32_t first", left.lines, affine("sum", 1, -left.span[0]))
        second = _named("int32_t second", right.lines, affine("sum", 1, -right.span[0]))
        return first + second + plane

    passes = _passes_of_both(stream, other)
    return Stream(stream.title, stream.size, lines, frame=stream.frame, shortcut=shortcut, passes=passes)


def _passes_of_both(*streams: Stream) -> Passes:
    """An array may be overwritten only if each stream reads it in order, or does not read it."""
    passes = {x: needed for stream in streams for x, needed in stream.passes.items()}
    for stream in streams:
        lines = stream.frame(stream.lines) if stream.frame else stream.lines
        read = library.names_in("\n".join(lines))
        for x in list(passes):
            if x in stream.passes:
                passes[x] = np.minimum(passes[x], stream.passes[x])
            elif x.name in read:
                del passes[x]
    return passes


def _quantize(out: Loops, node: NodeView) -> Stream:
    format = node.operation.format
    if format.threshold is not None:
        threshold = format.least_high()
        stream = out.stream(node.source, exact=threshold.size > 1)
        from_bit = (MULTIPLY, format.high - format.low), (ADD, format.low), (MULTIPLY, format.step)
        return stream.then([(stages.COMPARE, threshold), *from_bit])
    require(format.is_uniform, f"it must round under one fixed step, got {node.operation.quantizer!r}")
    if format.is_bytes:
        return out.rounded(out.stream(node.source), format)
    back = (ADD, -format.zero), (MULTIPLY, format.step), (DIVIDE, format.gain)
    return out.stream(node.source).then([*stages.to_integers(format), *back])


def _to_bits(out: Loops, value: int, threshold: np.ndarray, flip: np.ndarray | bool, signed: bool) -> Stream:
    is_uniform = len(np.unique(threshold)) == len(np.unique(flip)) == 1
    is_flat = out.specs[value].ndim == 2
    stream = out.stream(value, exact=not (is_uniform and is_flat))
    return out.as_bits(stream, threshold, flip, signed)


def _pack(out: Loops, node: NodeView) -> Stream:
    require(node.settings["axis"] == 1, "its channels must lie on axis 1")
    return _to_bits(out, node.source, node.arrays["threshold"], node.arrays["flip"], node.settings["signed"])


def _as_operand(stream: Stream) -> Numbers | None:
    """Return the array that a stream reads, if its values are that array's integers along a whole line."""
    if not (stream.source and stream.is_level) or stream.pools:
        return None
    values = stream.levels()
    gain = int(values[1] - values[0])
    base = int(values[0]) - stream.source.span[0]
    is_line = (values == values[0] + gain * np.arange(len(values))).all() and values[0] % 1 == 0
    if is_line and (gain == 1 or stream.source.kind == "words"):
        return Numbers(stream.source, gain, base)
    return None


def _input_of_product(out: Loops, node: NodeView, convolves: bool) -> tuple[Numbers, np.ndarray | None]:
    """Return the operand, and its scale or None."""
    described = node.settings.get("input")
    format = rounding_of(node)
    if described is None:
        stream = out.shaped(node.source) if convolves else out.held(node.source)
        return _as_operand(stream) or Numbers(out.in_floats(stream)), node.arrays.get("input_scale")
    if format.threshold is not None:
        bits = _to_bits(out, node.source, format.least_high(), False, format.low < 0)
        scale = format.scales if format.steps else None
        return Numbers(bits.array, format.high - format.low, format.low), scale
    require(
        format.is_bytes,
        f"its input must be floats, or at most 8 bits under one fixed step; got {described['name']}",
    )
    return out.operand(out.stream(node.source, exact=convolves), format), format.scales


def _product(out: Loops, node: NodeView) -> Stream:
    settings = node.settings
    convolves = "groups" in settings
    require(convolves or node.y.ndim == 2, f"a dense layer must read one row, got shape {node.x.shape}")
    require(settings.get("accumulate", "fast") in ("fast", "ordered"), "it must have no accumulator")
    W, weight_scale, bias = weights_of(node)
    x, scale = _input_of_product(out, node, convolves)
    pad_value = settings.get("pad_value", 0)
    require(not pad_value or scale is None, "a pad_value needs an input with no scale")
    window = node.window(W.shape[2:]) if convolves else None
    stream = products.sums(out.source, x, W, window, settings.get("groups", 1), pad_value)
    layer_kind = "convolution" if convolves else "dense layer"
    stream = dataclasses.replace(stream, title=f"{layer_kind} {node.layer}")
    terms = (MULTIPLY, scale), (MULTIPLY, weight_scale), (ADD, bias)
    stream = stream.then([(kind, term) for kind, term in terms if term is not None])
    if "threshold" not in node.arrays:
        return stream
    return out.as_bits(stream, node.arrays["threshold"], node.arrays["flip"], node.y.dtype == "signs")


def _bit_pooling(out: Loops, node: NodeView) -> Stream:
    bits = out.held(node.source)
    return Stream.of(out.pooled(bits.array, node.window(), node.arrays["minimum"]), bits.stages)


def _window_of(out: Loops, node: NodeView) -> Window:
    if node.op not in ("Mean", "Max"):
        return node.window()
    require(node.settings["axis"] == list(range(2, node.x.ndim)), "it must be over all the pixels")
    line = 1, out.size(node.source)[1]
    return Window.make(line, line, 1, 0)


def _maximum(out: Loops, node: NodeView) -> Stream:
    """The pooling waits until the value is stored, since it is cheaper on bytes or bits."""
    window = _window_of(out, node)
    stream = out.stream(node.source, exact=True)
    return dataclasses.replace(stream, pools=(*stream.pools, (window, len(stream.stages))))


def _average(out: Loops, node: NodeView) -> Stream:
    window = _window_of(out, node)
    x = out.shaped(node.source)
    item = x.reading(x.array.read("q", "c"))
    lines = ["float added = 0;", *over(window, [*item.floats(out.source), "added += v;"]), "float v = added;"]

    def shortcut(after: Sequence[Stage]) -> Lines | None:
        if not (x.span and x.is_level):
            return None
        values = x.levels()
        step = float(stages.as_line(x.stages)[0].item())
        numbers = np.arange(len(values)) + round(float(values[0]) / (step or 1))
        if not np.allclose(values, step * numbers, rtol=2**-23, atol=0):
            return None
        in_floats = [*lines, *stages.in_c(out.source, after)]
        span = int(numbers[0]), int(numbers[-1])
        rounded = rounding.of_average(out.source, after, step, span, window.tap_count, in_floats)
        if rounded is None:
            return None
        number = affine(x.array.read("q", "c"), 1, span[0] - x.span[0])
        return ["int32_t sum = 0;", *over(window, [f"sum += {number};"]), *rounded]

    passes = {x.array: first_pixels(window)}
    total = Stream("average", out.size(node.result), lines, shortcut=shortcut, passes=passes)
    return total.then([(DIVIDE, window.tap_count)])


def _concat(out: Loops, node: NodeView) -> Stream:
    """If the result is rounded, each part goes straight to its bytes."""
    require(node.settings["axis"] == 1 and not any(node.makers), "it must join the channels of values")
    size = out.size(node.result)
    format = out.requested.get(node.result)
    starts = list(itertools.accumulate((x.shape[1] for x in node.inputs), initial=0))
    if format:
        y = out.source.buffer("bytes", *size, format.high - format.low)
        for value, (start, stop) in zip(node.sources, itertools.pairwise(starts)):
            part = dataclasses.replace(y, channels=stop - start, among=(start, size[0]))
            out.write_codes(out.stream(value, exact=True).then(stages.to_codes(format)), y.span[1], part)
        return Stream.of(y, stages.from_codes(format))
    lines = ["float joined = 0;"]
    for x, (start, stop) in zip(map(out.shaped, node.sources), itertools.pairwise(starts)):
        item = x.reading(x.array.read("p", f"(c - {start})")).floats(out.source)
        lines += block(f"if (c >= {start} && c < {stop})", [*item, "joined = v;"])
    return Stream("concatenation", size, [*lines, "float v = joined;"])


def _softmax(out: Loops, node: NodeView) -> Stream:
    require(node.settings["axis"] % node.x.ndim == 1, "it must be along axis 1")
    channels, pixels = out.size(node.result)
    each = out.shaped(node.source).floats(out.source)
    start = [
        "float top = 0, parts[16];",  # the frozen model keeps 16 partial sums too
        *loop("i", 16, ["parts[i] = 0;"]),
        *loop("c", channels, [*each, "if (c == 0 || v > top) top = v;"]),
        *loop("c", channels, [*each, "parts[c % 16] += decay(v - top);"]),
        "const float total = total_of(parts);",
    ]
    result = "decay(v - top) / total" if node.op == "Softmax" else "v - top - logf(total)"

    def frame(lines: Lines) -> Lines:
        return loop("p", pixels, [*start, *loop("c", channels, lines)])

    return Stream(node.op, (channels, pixels), [*each, f"v = {result};"], frame=frame)


def _rotary(out: Loops, node: NodeView) -> Stream:
    require(not any(maker is None for maker in node.makers[1:]), "its positions must be constants")
    tokens, features = node.x.shape[-2:]
    positions = node.vector(1) if node.inputs[1:] else np.arange(tokens)
    pair, partner, sign = node.operation.pairing(features)
    angles = np.outer(positions, node.operation.frequencies(features)[pair] * sign).ravel()
    at = f"(c * {math.prod(node.x.shape[2:])} + p)"
    cos, sin = (out.source.array(f.__name__, f(angles).astype(np.float32)) for f in (np.cos, np.sin))
    steps = out.source.array("partners", (partner - np.arange(features)).astype(np.int32))
    x = out.in_floats(out.held(node.source))
    angle = f"{at} % {len(angles)}"
    own = x.read_flat(at)
    other = x.read_flat(f"{at} + {steps}[{at} % {features}]")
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
    held = out.held(node.source)
    size = out.size(node.result)
    if held.array.channels_first and ends.moves_channels_first(node):  # so it lies as the arena's arrays do
        x = dataclasses.replace(held.array, channels=size[0], pixels=size[1], channels_first=False)
        return Stream.of(x).then(held.stages)
    terms = (f"{i} * {stride // view.itemsize}" for i, stride in zip(_places(node), view.strides[1:]))
    return held.reading(held.array.read_flat(" + ".join([str(view.flat[0]), *terms])), size)


def _pad(out: Loops, node: NodeView) -> Stream:
    value = np.array(node.settings["constant_values"], np.float32)
    require(value.ndim == 0, "it must pad with one value")
    places = [f"({i} - {width[0]})" for i, width in zip(_places(node), node.settings["pad_width"][1:])]
    inside = " && ".join(f"{i} >= 0 && {i} < {n}" for i, n in zip(places, node.x.shape[1:]))
    index = " + ".join(f"{i} * {math.prod(node.x.shape[axis + 2 :])}" for axis, i in enumerate(places))
    held = out.held(node.source)
    size = out.size(node.result)
    element = held.array.read_flat(index)
    if format := out.requested.get(node.result):
        value = stages.in_numpy([*stages.to_codes(format), *stages.from_codes(format)], value[None])[0]
    if held.span and held.is_level and value in held.levels():  # so the padding can be a byte too
        byte = held.span[0] + int((held.levels() == value).argmax())
        return held.reading(f"{inside} ? {element} : {byte}", size)
    lines = [f"float padded = {out.source.per_channel('value', value)};"]
    lines += block(f"if ({inside})", [*held.reading(element).floats(out.source), "padded = v;"])
    return Stream("padding", size, [*lines, "float v = padded;"])


_LOWERINGS: dict[str, Callable[[Loops, NodeView], Stream | None]] = {
    **dict.fromkeys(("Reshape", "Cast"), _same),
    **dict.fromkeys(PRODUCTS, _product),
    **dict.fromkeys(("AveragePooling2D", "Mean"), _average),
    **dict.fromkeys(("MaxPooling2D", "Max"), _maximum),
    **dict.fromkeys(("Softmax", "LogSoftmax"), _softmax),
    **dict.fromkeys(("Transpose", "GetItem", "BroadcastTo"), _view),
    "Pack": _pack,
    "Quantize": _quantize,
    "BitPooling": _bit_pooling,
    "Concat": _concat,
    "Pad": _pad,
    "RotaryEmbedding": _rotary,
}
