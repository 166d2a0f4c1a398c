"""Folding a norm, or other arithmetic with a constant for each channel, into the layer before it.

Unlike the other passes, it changes how floats round.
"""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from minilow.inference.graph.checking import infer
from minilow.inference.graph.epilogues import epilogue_of
from minilow.inference.graph.layer_weights import weights_of
from minilow.inference.graph.nodes import Graph, Node, leaves, makers_of
from minilow.inference.graph.views import NodeView
from minilow.kernels.reference.epilogues import ADD, CHANGES, DIVIDE, MULTIPLY


class FoldedWeights(NamedTuple):
    """A layer's integers in its own shape, and for each output a scale, of either sign, and a bias."""

    W: np.ndarray
    scale: np.ndarray
    bias: np.ndarray


def fold_affine(graph: Graph, suits: Callable[[NodeView], bool]) -> tuple[Graph, dict[int, FoldedWeights]]:
    """Return the graph without the folded nodes, and the weights of each layer that `suits`, by its result.

    Those weights replace the graph's own.
    """
    specs, makers = infer(graph), makers_of(graph.nodes)
    uses = collections.Counter(leaves([graph.roots, *(node.reads for node in graph.nodes)]))
    nodes: list[Node] = []
    layers: dict[int, tuple[Node, FoldedWeights]] = {}
    for node in graph.nodes:
        view = NodeView(node, specs, makers) if node.inputs else None
        if view and len(view.varying) == 1 and (source := view.varying[0]) in layers and uses[source] == 1:
            layer, weights = layers[source]
            if folded := _folded(weights, view):
                del layers[source]
                layer.outputs = node.outputs
                layers[view.result] = layer, folded
                continue
        nodes.append(dataclasses.replace(node))
        if view and suits(view):
            W, scale, bias = weights_of(view)
            ones = np.ones(len(W))
            vectors = ones * (1 if scale is None else scale), ones * (0 if bias is None else bias)
            layers[view.result] = nodes[-1], FoldedWeights(W, *vectors)
    return dataclasses.replace(graph, nodes=nodes), {value: layer[1] for value, layer in layers.items()}


def _folded(weights: FoldedWeights, node: NodeView) -> FoldedWeights | None:
    epilogue, (W, scale, bias) = epilogue_of(node), weights
    channel_axis = 1 if W.ndim == 4 else node.y.ndim - 1
    if node.graph_node.lengths or epilogue is None:
        return None
    if epilogue.axis is not None and epilogue.axis % node.y.ndim != channel_axis:
        return None
    for kind, term in epilogue.stages:
        if kind not in (ADD, MULTIPLY, DIVIDE) or not np.isfinite(term).all():
            return None
        if kind == DIVIDE and not np.all(term):
            return None
        bias = CHANGES[kind](bias, term, None)
        scale = scale if kind == ADD else CHANGES[kind](scale, term, None)
    return FoldedWeights(W, scale, bias)
