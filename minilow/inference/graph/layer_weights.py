"""The constants of a dense or convolutional layer, in one form however the graph stores them."""

from typing import NamedTuple

import numpy as np

from minilow.inference.graph.operations import operation_of
from minilow.inference.graph.operations.bits import BitProduct
from minilow.inference.graph.operations.weights import IntegerWeight
from minilow.inference.graph.views import NodeView
from minilow.utils.arguments import require


class LayerWeights(NamedTuple):
    """W is floats or int16, in the layer's own shape. The others are None, or one for each output."""

    W: np.ndarray
    scale: np.ndarray | None
    bias: np.ndarray | None


def weights_of(node: NodeView) -> LayerWeights:
    """Return the weights of one of PRODUCTS, with any zero points taken off."""
    require(node.only_x_varies, "its weights must be constants")
    if isinstance(node.operation, BitProduct):
        W = node.operation.integers().astype(np.int16)
        return LayerWeights(W, node.operation.scale, node.operation.bias)
    weight, bias = operation_of(node.makers[1]), node.vector(2)
    if not isinstance(weight, IntegerWeight):
        return LayerWeights(weight.decode(), None, bias)
    require(weight.scales_by_output, "its weights must have one scale for each output, at most")
    W = weight.integers()
    scale = None if weight.scale is None else np.broadcast_to(weight.scale.ravel(), len(W))
    if weight.zero is not None:
        W = W - weight.zero.reshape(-1, *[1] * (W.ndim - 1))
        if (W % 1).any():  # the zero points are halves, so the integers are the odd ones
            W = 2 * W
            scale = np.full(len(W), 0.5, np.float32) if scale is None else scale / 2
    return LayerWeights(W.astype(np.int16), scale, bias)
