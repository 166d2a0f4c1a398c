"""What a model does at its two ends: where it has the channels, and what its integers stand for."""

from collections.abc import Iterator
from typing import NamedTuple

from minilow.inference.graph.epilogues import epilogue_of
from minilow.inference.graph.views import NodeView
from minilow.interchange.c import stages
from minilow.interchange.c.stages import Stage
from minilow.kernels.number_format import NumberFormat

_ON_IMAGES = ("Convolution2D", "BitConvolution", "MaxPooling2D", "AveragePooling2D", "BitPooling")


class End(NamedTuple):
    """The input or the output. An element stands for scale·(element − zero_point).

    Attributes:
        channel_axis: None unless it leads to or from a convolution or a pooling.
    """

    channel_axis: int | None
    scale: float
    zero_point: float


def moves_channels_first(node: NodeView) -> bool:
    last = node.x.ndim - 1
    return node.op == "Transpose" and last > 1 and list(node.settings["axes"]) == [0, last, *range(1, last)]


def _moves_channels_last(node: NodeView) -> bool:
    last = node.x.ndim - 1
    return node.op == "Transpose" and last > 1 and list(node.settings["axes"]) == [0, *range(2, last + 1), 1]


def _uniform_stages(node: NodeView) -> list[Stage] | None:
    """Return the stages of a node that treats all the elements alike, without any rounding; or else None."""
    if node.op == "Cast" or (node.op == "Quantize" and node.operation.format.is_uniform):
        return []
    epilogue = epilogue_of(node)
    if epilogue is None:
        return None
    found = stages.made(epilogue.stages)
    return found if stages.are_uniform(found) else None


def _from_output(nodes: list[NodeView], output: int) -> Iterator[NodeView]:
    """Yield the last nodes, backwards, while they only map the elements, or move the channels last."""
    for node in reversed(nodes):
        if node.result != output or not (_moves_channels_last(node) or _uniform_stages(node) is not None):
            return
        output = node.varying[0]
        yield node


def last_transpose(nodes: list[NodeView], output: int) -> NodeView | None:
    """Return the node that moves the output's channels last, if there is one."""
    return next(filter(_moves_channels_last, _from_output(nodes, output)), None)


def last_rounding(nodes: list[NodeView], output: int) -> dict[NodeView, NumberFormat]:
    """An imported file spells out its output's rounding. Return the first node of that, with the format."""
    last = list(_from_output(nodes, output))
    for rounds, clips, divides in zip(last, last[1:], last[2:]):
        if (rounds.op, clips.op, divides.op) != ("Quantize", "Clip", "Divide"):
            continue
        whole = rounds.operation.format
        low, high = clips.settings["x_min"], clips.settings["x_max"]
        step = float(divides.vector(1)[0])
        if None in (low, high) or step <= 0 or not whole.is_plain or whole.scaling_stages():
            continue
        low, high = whole.nearest(low), whole.nearest(high)
        if 0 < high - low < 256:
            return {divides: NumberFormat("integers", 8, low, high, steps=(step,))}
    return {}


def _keeps_axes(node: NodeView, value: int) -> bool:
    """Return whether the result has the axes of one of its inputs, perhaps transposed."""
    before = node.inputs[node.sources.index(value)].shape
    after = node.y.shape
    if node.op == "Reshape":  # as around a convolution in one dimension
        return before[:2] == after[:2] and {len(before), len(after)} == {3, 4}
    return len(before) == len(after)


def _channel_axis_of_input(nodes: list[NodeView]) -> int | None:
    axes: dict[int, int] = {}
    for node in reversed(nodes):
        axis = 1 if node.op in _ON_IMAGES else axes.get(node.result)
        if axis is not None:
            before = node.settings["axes"][axis] if node.op == "Transpose" else axis
            axes |= {value: before for value in node.varying if _keeps_axes(node, value)}
    return axes.get(0)


def _channel_axis_of_output(nodes: list[NodeView], output: int) -> int | None:
    axes: dict[int, int] = {}
    for node in nodes:
        if node.op in _ON_IMAGES:
            axes[node.result] = 1
        for value in node.varying:
            if value in axes and _keeps_axes(node, value):
                axis = axes[value]
                after = list(node.settings["axes"]).index(axis) if node.op == "Transpose" else axis
                axes.setdefault(node.result, after)
    return axes.get(output)


def input_of(nodes: list[NodeView]) -> End:
    """The scale is that of the first quantiser's input, or else of the first layer's."""
    first: list[Stage] = []
    value = 0
    for node in nodes:
        own = [] if node.op in ("Transpose", "Reshape", "GetItem") else _uniform_stages(node)
        if node.varying[:1] != [value] or own is None or node.op == "Quantize":
            break
        first += own
        value = node.result
    slope, intercept = (each.item() for each in stages.as_line(first))
    return End(_channel_axis_of_input(nodes), slope, -intercept / (slope or 1))


def output_of(nodes: list[NodeView], output: int) -> End:
    """The scale is that of an imported file's last rounding, or else of the last layer's result."""
    rounding = last_rounding(nodes, output)
    last: list[Stage] = []
    for node in _from_output(nodes, output):
        last = (_uniform_stages(node) or []) + last
        if node in rounding:
            break
    slope, intercept = (each.item() for each in stages.as_line(last))
    return End(_channel_axis_of_output(nodes, output), 1 / (slope or 1), intercept)
