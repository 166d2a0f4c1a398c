"""A frozen graph as FINN's hardware computes it: thresholds, a matrix, thresholds, a matrix, and so on."""

from typing import NamedTuple

import numpy as np

from minilow.core.specs import Spec
from minilow.inference.graph.nodes import Graph
from minilow.interchange.onnx.finn.activations import Activation, byte_format
from minilow.interchange.onnx.finn.chain import ChainNode, chain_of, split
from minilow.interchange.onnx.finn.layers import Coding, Layer, Matrix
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
    layers = [Layer(products[0], byte_format(runs[0])), *map(Layer, products[1:])]
    activations = [Activation(*each) for each in zip([None, *layers], runs, layers)]
    signs = [activation.signs() for activation in activations]
    output_signs = [each.sums for each in signs[1:]] + [np.ones(len(layers[-1].W), int)]
    units: list[Unit] = []
    for layer, activation, sign, output_sign in zip(layers, activations, signs, output_signs):
        coding = layer.coding(sign.codes)
        thresholds = on_sums(activation, coding, units[-1].matrix) if units else on_input(activation, coding)
        units.append(Unit(activation, coding, thresholds, layer.matrix(coding, output_sign)))
    return units, runs[-1]
