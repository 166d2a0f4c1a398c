"""The passes that the back ends share."""

import numpy as np
import pytest

import minilow.functions as F
import minilow.quantizers as Q
from minilow import Sequential, inference
from minilow.inference.frozen import graph_of
from minilow.inference.graph.bisection import first_passing
from minilow.inference.graph.checking import infer
from minilow.inference.graph.propagation import requested_formats
from minilow.inference.graph.views import NodeView
from tests.inference.models import normal


def test_bisection_finds_each_edge_and_keeps_to_its_range():
    edges, low, high = np.arange(-9, 10), np.full(19, -4), np.array([5, -3] * 9 + [5])
    assert np.array_equal(first_passing(lambda n: n >= edges, low, high), edges.clip(low + 1, high))


def least_integers(function):
    """Return, for the input and each operation that is asked for integers, the least of them."""
    graph = graph_of(inference.freeze(Sequential(function), normal(2, 3, 4, 4)))
    makers = {node.outputs[0]: node for node in graph.nodes}
    views = [NodeView(node, infer(graph, 1), makers) for node in graph.nodes if node.inputs]
    formats = [(view, getattr(view.operation, "format", "propagate")) for view in views]
    requested = requested_formats(formats, [graph.outputs])
    return {makers[value].op if value else "x": format.low for value, format in requested.items()}


FIXED, COARSE, WRAPPING = Q.Fixed(4, 2), Q.Fixed(4, 1), Q.Fixed(4, 2, overflow="wrap")


@pytest.mark.parametrize(
    "function, expected",
    [
        (lambda x: FIXED(F.max_pooling_2d(F.relu(x), 2)), {"MaxPooling2D": -8, "ReLU": -8, "x": 0}),
        (lambda x: FIXED(F.average_pooling_2d(x, 2)), {"AveragePooling2D": -8}),
        (lambda x: WRAPPING(F.max_pooling_2d(x, 2)), {"MaxPooling2D": -8}),
        (lambda x: FIXED(h := F.relu(x)) + FIXED(h), {"ReLU": -8, "x": 0}),
        (lambda x: FIXED(h := F.relu(x)) + COARSE(h), {}),
        (lambda x: FIXED(h := F.relu(x)) + h, {}),
    ],
)
def test_a_rounding_moves_up_while_all_readers_agree_and_the_order_is_kept(function, expected):
    assert least_integers(function) == expected
