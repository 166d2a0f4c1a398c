"""Nodes that treat each value by itself. Where they are monotone, thresholds can take their place."""

import math

import numpy as np

from minilow.core.specs import Spec
from minilow.interchange.onnx.finn.chain import ChainNode
from minilow.utils.lengths import Shape

_CANNOT_AVERAGE = (
    "FINN's default steps cannot average between layers. Use max pooling or a stride, or make the last "
    "layer a 1×1 convolution and average after it"
)
# Why the commonest of the other operations are refused.
_REASONS = {
    "AveragePooling2D": _CANNOT_AVERAGE,
    "Mean": _CANNOT_AVERAGE,
    "Sum": _CANNOT_AVERAGE,
    "Max": "FINN takes a maximum only by pooling. Use max_pooling_2d",
    "Pad": "FINN pads only inside a convolution. Use the next layer's `pad` and `pad_value`",
}
_NOT_MONOTONE = (
    "all that precedes a layer must become thresholds, and this is not known to be a monotone function of "
    "each value. Use batch norm, ReLU, clip, tanh or arithmetic with constants"
)


def require_monotone(node: ChainNode) -> None:
    """Refuse a node unless it is one monotone function for each channel."""
    position = node.makers.index(None)  # of the input that is no constant
    node.require(_is_monotone(node, position), _REASONS.get(node.op, _NOT_MONOTONE))
    node.require(node.op == "Pack" or node.y.dtype == "float32", "its result must be float32. Cast first")
    one_pixel = node.y.shape[:2] + (1,) * (node.y.ndim - 2)
    node.require(
        fits(node, one_pixel) and node.inputs[position].shape == node.y.shape,
        "it treats the pixels of a channel differently, and FINN cannot. Use one number for each channel",
    )


def fits(node: ChainNode, shape: Shape) -> bool:
    """Return whether the node's constants are few enough for an input of this shape."""
    try:
        return node.operation.infer(*_input_specs(node, shape)).shape == shape
    except ValueError:
        return False


def apply(nodes: list[ChainNode], x: np.ndarray) -> np.ndarray:
    """Run the nodes on x of (trials, channels), by the code that the frozen model runs."""
    for node in nodes:
        x = bits_of(node, x) if node.op == "Pack" else _run(node, x)
    return x


def bits_of(node: ChainNode, x: np.ndarray) -> np.ndarray:
    """Return the ±1, or 0 and 1, that a node's thresholds make of x."""
    threshold = node.arrays["threshold"][:, None]
    flip = node.arrays["flip"][:, None]
    is_set = (x.reshape(len(x), len(flip), -1) >= threshold) ^ flip
    low = -1 if node.y.dtype == "signs" else 0
    return np.where(is_set, 1, low).reshape(x.shape).astype(np.float32)


def _is_monotone(node: ChainNode, position: int) -> bool:
    if node.op == "Pack":
        return True
    if node.op == "PReLU":
        slopes = node.vector(1)
        return bool((slopes >= 0).all())
    return position in node.operation.monotone_inputs


def _run(node: ChainNode, x: np.ndarray) -> np.ndarray:
    image = x
    if node.y.ndim > 2:
        # Before a dense layer, x has a column for each pixel of each of the node's channels. The two counts
        # are unrelated only if the node treats all channels alike, and then any split will do.
        channels = math.gcd(node.y.shape[1], x.shape[1])
        image = x.reshape(len(x), channels, -1, *[1] * (node.y.ndim - 3))
    inputs = [node.constant(i) if maker else image for i, maker in enumerate(node.makers)]
    run = node.operation.prepare(*_input_specs(node, image.shape))
    with np.errstate(all="ignore"):
        y = run(*inputs)
    node.require(not np.isnan(y).any(), "it gives NaN for some inputs. Clip them first")
    return y.reshape(x.shape)


def _input_specs(node: ChainNode, shape: Shape) -> list[Spec]:
    """Return the specs of the node's inputs, with this shape for the one that is no constant."""
    return [spec if maker else Spec(shape, "float32") for spec, maker in zip(node.inputs, node.makers)]
