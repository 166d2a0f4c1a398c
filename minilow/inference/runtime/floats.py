"""The lowerings of products with a real input. Each runs the kernel that evaluation takes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from minilow.inference.graph.views import NodeView
from minilow.inference.runtime.fused import Producer, RowTile, Stage, TaskList
from minilow.inference.runtime.planner import Lowering, Planner
from minilow.kernels.conv.convolution import Convolution
from minilow.kernels.layout import channels_last, dense
from minilow.kernels.reference.epilogues import ADD

MAC_COST = 1 / 80  # nanoseconds
PANEL = 64  # the outputs of a dense layer whose weights lie together


def plus(bias: np.ndarray | None) -> list[Stage]:
    return [] if bias is None else [(ADD, bias)]


def linear(node: NodeView, weights: Callable[[], np.ndarray], bias: Any) -> Lowering:
    """`weights()` gives (outputs, inputs)."""
    outputs, length = node.y.shape[-1], node.x.shape[-1]
    whole = outputs // PANEL * PANEL

    def laid_out() -> list[np.ndarray]:
        W = weights()
        stacks = W[:whole].reshape(-1, PANEL, length), W[None, whole:]
        return [stack.swapaxes(1, 2).copy().swapaxes(1, 2) for stack in stacks]

    def emit(p: Planner) -> None:
        x, panels = p.rows(node.source, -1), p.once((node.graph_node, "panels"), laid_out)

        def write(tasks: TaskList, tile: RowTile, out: np.ndarray) -> None:
            for stack, part in zip(panels, (out[:, :whole], out[:, whole:])):
                if stack.size:
                    rows = np.broadcast_to(x[tile.rows], (len(stack), len(out), length))
                    tasks.call(
                        "dot_ordered",
                        rows,
                        stack,
                        False,
                        part.reshape(len(out), len(stack), -1).swapaxes(0, 1),
                    )

        p.start(node.result, -1, Producer(write, MAC_COST * length), plus(bias))

    return Lowering(emit)


def convolution(node: NodeView, conv: Convolution, weights: Callable[[], np.ndarray], bias: Any) -> Lowering:
    """`weights()` gives (outputs, height, width, channels of a group)."""
    depth = node.x.shape[1] // conv.groups

    def laid_out() -> np.ndarray:
        """The kernel copies the filters for each patch, which is quickest if the outputs are neighbours."""
        filters = weights().reshape(conv.groups, -1, *conv.window.ksize, depth)
        return filters.transpose(0, 4, 2, 3, 1).copy().transpose(0, 4, 1, 2, 3)

    def emit(p: Planner) -> None:
        x, filters = channels_last(p.floats(node.source, 1)), p.once((node.graph_node, "filters"), laid_out)

        def write(tasks: TaskList, tile: RowTile, out: np.ndarray) -> None:
            tasks.call("convolve", x[tile.pixels], filters, tile.window.axes, bias, tile.images(out))

        p.start(node.result, 1, Producer(write, MAC_COST * depth * conv.window.tap_count, conv.window))

    return Lowering(emit)


def depthwise(
    node: NodeView, conv: Convolution, weights: Callable[[], np.ndarray], bias: Any
) -> Lowering | None:
    """`weights()` gives (outputs, height, width, 1)."""

    def emit(p: Planner) -> None:
        images = p.dense(node.source, 1)
        taps = p.once((node.graph_node, "taps"), lambda: dense(weights().reshape(conv.groups, -1).T))

        def write(tasks: TaskList, tile: RowTile, out: np.ndarray) -> None:
            terms = None, None, None, bias
            tasks.call("depthwise", images[tile.pixels], taps, tile.window.axes, *terms, tile.images(out))

        p.start(node.result, 1, Producer(write, 0.03 * conv.window.tap_count, conv.window))

    return Lowering(emit) if node.y.shape[1] == conv.groups else None  # or the channels would be repeated
