"""A frozen graph as FINN's hardware computes it: thresholds, a matrix, thresholds, a matrix, and so on."""

from typing import NamedTuple

import numpy as np

from minilow.core.specs import Spec
from minilow.inference.graph.nodes import Graph
from minilow.interchange.onnx.finn.activations import Activation, byte_format
from minilow.interchange.onnx.finn.chain import ChainNode, chain_of, split
from minilow.interchange.onnx.finn.coding import Coding, Matrix, coding_of, matrix_of
from minilow.interchange.onnx.finn.layers import FinnLayer
from minilow.interchange.onnx.finn.thresholds import on_input, on_sums


class Unit(NamedTuple):
    """A layer's matrix, with the activation before it, and that activation's codes and thresholds."""

    activation: Activation
    coding: Coding
    thresholds: np.ndarray
    matrix: Matrix


def pipeline_of(graph: Graph, specs: dict[int, Spec]) -> tuple[list[Unit], list[ChainNode]]:
    """Return a unit for each layer, and the nodes that follow the last one."""
    products, runs = split(chain_of(graph, specs))
    layers = [FinnLayer(products[0], byte_format(runs[0]))]
    layers += [FinnLayer(node) for node in products[1:]]
    sources = [None, *layers[:-1]]
    activations = [Activation(source, run, reader) for source, run, reader in zip(sources, runs, layers)]

    # A layer's sums are negated where the next activation asks for it, and the last layer's never.
    signs = [activation.signs() for activation in activations]
    signs_of_sums = [each.sums for each in signs[1:]]
    signs_of_sums.append(np.ones(len(layers[-1].W), int))

    units: list[Unit] = []
    for i, (layer, activation) in enumerate(zip(layers, activations)):
        coding = coding_of(layer, signs[i].codes)
        thresholds = on_sums(activation, coding, units[-1].matrix) if units else on_input(activation, coding)
        units.append(Unit(activation, coding, thresholds, matrix_of(layer, coding, signs_of_sums[i])))
    return units, runs[-1]
