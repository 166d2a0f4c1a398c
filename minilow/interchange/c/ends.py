"""What a model does at its two ends: where it has the channels, and what its integers stand for."""

from collections.abc import Iterator
from typing import NamedTuple

from minilow.inference.graph.epilogues import epilogue_of
from minilow.inference.graph.views import NodeView
from minilow.interchange.c import stages
from minilow.interchange.c.stages import Stage


class End(NamedTuple):
    """The input or the output. The model's own layers have scale·(element − zero_point) there."""

    channels_last: bool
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
    found = stages.made(epilogue.stages) if epilogue else None
    return found if found is not None and stages.are_uniform(found) else None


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


def input_of(nodes: list[NodeView]) -> End:
    first: list[Stage] = []
    value, channels_last = 0, False
    for node in nodes:
        own = [] if moves_channels_first(node) or node.op == "Reshape" else _uniform_stages(node)
        if node.varying[:1] != [value] or own is None:
            break
        first += own
        value = node.result
        channels_last |= moves_channels_first(node)
    slope, intercept = (each.item() for each in stages.as_line(first))
    return End(channels_last, slope, -intercept / (slope or 1))


def output_of(nodes: list[NodeView], output: int) -> End:
    last = [
        stage for node in reversed(list(_from_output(nodes, output))) for stage in _uniform_stages(node) or ()
    ]
    slope, intercept = (each.item() for each in stages.as_line(last))
    return End(last_transpose(nodes, output) is not None, 1 / (slope or 1), intercept)
