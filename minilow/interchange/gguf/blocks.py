"""Weights in ggml's block types. A block has its integers and one float16 scale."""

import numpy as np

from minilow.inference.graph.nodes import Node
from minilow.inference.graph.operations import operation_of
from minilow.inference.graph.operations.weights import IntegerWeight
from minilow.kernels.operand import Operand
from minilow.utils.arguments import require

_SHORT, _LONG = 32, 256  # the weights in a block of Q4_0 and Q8_0, and of TQ2_0
_SHIFTS = np.array([[0], [2], [4], [6]], np.uint8)


def tensor_of(name: str, constant: Node) -> tuple[str, np.ndarray]:
    """Return the name of a constant's type, and its rows: floats, or the bytes of their blocks."""
    weight = operation_of(constant)
    if not (isinstance(weight, IntegerWeight) and weight.fits_strips and weight.shape[1] % _SHORT == 0):
        values = weight.decode()
        return "F32", (values.unpack() if isinstance(values, Operand) else values).astype(np.float32)
    codes, (low, high) = weight.integers(), weight.range
    rows, length = codes.shape
    if low >= -1 and high <= 1 and length % _LONG == 0 and weight.scales is None:
        # Each half of a block is 32 bytes, whose four fields are 32 weights apart.
        fields = (codes + 1).view(np.uint8).reshape(rows, -1, 2, 4, 32)
        octets = np.bitwise_or.reduce(fields << _SHIFTS, axis=3).reshape(rows, -1, 64)
        kind, parts = "TQ2_0", [octets, _scales(name, weight, _LONG)]
    elif low >= -8 and high <= 7:
        fields = (codes + 8).view(np.uint8).reshape(rows, -1, 2, 16)
        kind, parts = "Q4_0", [_scales(name, weight, _SHORT), fields[:, :, 0] | fields[:, :, 1] << 4]
    else:
        kind, parts = "Q8_0", [_scales(name, weight, _SHORT), codes.view(np.uint8).reshape(rows, -1, _SHORT)]
    return kind, np.concatenate(parts, axis=2).reshape(rows, -1)


def _scales(name: str, weight: IntegerWeight, block: int) -> np.ndarray:
    """Return the bytes of each block's scale, as (rows, blocks, 2)."""
    rows, length = weight.shape
    if weight.scales is not None:
        scales = weight.scales.repeat(weight.block[1] // block, axis=1)[:, : length // block]
    else:
        scales = np.reshape(1 if weight.scale is None else weight.scale, (-1, 1))
        require(abs(scales).max() <= np.finfo(np.float16).max, f"a step of {name} is too large for float16")
    return np.broadcast_to(scales, (rows, length // block)).astype("<f2", order="C")[..., None].view(np.uint8)
