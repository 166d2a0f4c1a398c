"""The nodes that stay on the host: those that arrange the input, and those after the last layer's sums."""

import numpy as np

from minilow.inference.graph.epilogues import Epilogue, epilogue_of
from minilow.interchange.onnx.finn.chain import ChainNode
from minilow.interchange.onnx.finn.coding import Matrix
from minilow.interchange.onnx.finn.layers import FinnLayer
from minilow.interchange.onnx.writer import OnnxWriter
from minilow.kernels.reference.epilogues import ADD, DIVIDE, MULTIPLY

# FINN's steps leave these operations as they are.
_MOVES = ("Cast", "Reshape", "Transpose")
_ACTIVATIONS = ("ReLU", "LeakyReLU", "Clip", "Sigmoid", "Tanh", "Softmax", "LogSoftmax")
_REDUCTIONS = ("MaxPooling2D", "AveragePooling2D", "Mean", "Sum", "Max", "ArgMax")


def write_scores(writer: OnnxWriter, sums: str, layer: FinnLayer, matrix: Matrix) -> str:
    """Turn FINN's sums for the last layer into that layer's output."""
    scale = np.full(len(matrix.W), layer.input_scale, np.float64)
    if layer.scale is not None:
        scale *= layer.scale
    shift = matrix.offset * scale
    if layer.bias is not None:
        shift += layer.bias
    y = _write_affine(writer, sums, matrix.factor * scale, shift)
    shape = list(layer.node.y.shape)
    if layer.window:  # on three axes, since FINN would try to merge an image's Transpose with a Reshape
        pixels = writer.emit("Reshape", y, [1, -1, shape[1]])
        y = writer.emit("Transpose", pixels, perm=[0, 2, 1])
    return writer.emit("Reshape", y, shape)


def write_nodes(writer: OnnxWriter, x: str, nodes: list[ChainNode]) -> str:
    for node in nodes:
        epilogue = epilogue_of(node)
        if epilogue and all(kind in (ADD, MULTIPLY, DIVIDE) for kind, _ in epilogue.stages):
            factor, shift = _as_affine(epilogue)
            axis = epilogue.axis or -1
            factor = writer.along(factor, node.result, axis)
            shift = writer.along(shift, node.result, axis)
            x = _write_affine(writer, x, factor, shift)
            continue
        node.require(
            node.op != "Quantize",
            "FINN might change a rounding after the last layer. Leave out that output quantiser, or "
            "`integer_only`",
        )
        node.require(
            node.op in _MOVES + _ACTIVATIONS + _REDUCTIONS,
            "FINN might change it. Compute it outside the model",
        )
        x = str(writer.write(node.graph_node, x))
    return x


def _as_affine(epilogue: Epilogue) -> tuple[np.ndarray, np.ndarray]:
    """Return the factor and the shift to which these additions, products and divisions come."""
    factor = np.ones(1)
    shift = np.zeros(1)
    for kind, term in epilogue.stages:
        if kind == ADD:
            shift = shift + term
        elif kind == MULTIPLY:
            factor = factor * term
            shift = shift * term
        else:
            factor = factor / term
            shift = shift / term
    return factor, shift


def _write_affine(writer: OnnxWriter, x: str, factor: np.ndarray, shift: np.ndarray) -> str:
    """Write factor·x + shift in a form that FINN keeps.

    FINN merges neighbouring Mul and Add nodes, and drops those that come within about 10⁻⁵ of doing nothing,
    however small the scores are. It leaves a Sum alone.
    """
    factor = factor.astype(np.float32)
    if (factor != 1).any():
        if np.allclose(factor, 1, atol=1e-4):  # doubling and halving are exact, and far enough from 1
            doubled = _write_affine(writer, x, np.full(1, 2), np.zeros(1))
            return _write_affine(writer, doubled, factor / 2, shift)
        x = writer.emit("Mul", x, factor)
    return writer.emit("Sum", x, shift.astype(np.float32))
