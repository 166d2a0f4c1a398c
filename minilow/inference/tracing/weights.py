"""Storing a quantised weight at its own width."""

from typing import Any

import numpy as np

from minilow.core.specs import ENCODED
from minilow.functions.quantized_product import QuantizedProduct
from minilow.inference.graph.nodes import Node
from minilow.inference.graph.operations import constant_value, operation_of
from minilow.inference.graph.operations.weights import MAX_CODE_BITS, MAX_TABLE_BITS, STRIP_BITS, pack_codes
from minilow.inference.tracing.builder import Builder
from minilow.kernels.layout import move_axis
from minilow.kernels.operand import Operand
from minilow.kernels.reference.bits import to_bits
from minilow.kernels.reference.packed_codes import pack_fields
from minilow.quantizers import slots, stored
from minilow.quantizers.base import Quantizer
from minilow.quantizers.grouped import GROUPS
from minilow.utils.arguments import require


def stored_weight(builder: Builder, W: int, quantizer: Quantizer, axis: int) -> int:
    """Return the value of the constant W, quantised and stored at that width."""
    if (key := (W, id(quantizer), axis)) not in builder.shared:
        op, settings, arrays = _smallest(quantizer, builder.constants[W], axis)
        builder.shared[key] = builder.add(op, (), settings, arrays)
    return builder.shared[key]


def _smallest(quantizer: Quantizer, W: np.ndarray, axis: int) -> tuple[str, dict[str, Any], dict[str, Any]]:
    """Return the op, settings and arrays of the smallest node that gives exactly the quantised `W`."""
    values = slots.rounded(quantizer, W, axis)
    settings: dict[str, Any] = {"shape": list(W.shape), "dtype": W.dtype.name}
    if quantizer.bits < MAX_CODE_BITS and (arrays := stored.to_codes(quantizer, W, axis)):
        settings |= {"quantizer": stored.describe(quantizer), "axis": axis}
        return "CodedWeight", settings, arrays | {"codes": pack_codes(arrays["codes"], quantizer.bits)}
    for rows in (1, len(W)):
        found = [np.unique(row, return_inverse=True) for row in values.reshape(rows, -1)]
        bits = max(1, (max(len(levels) for levels, _ in found) - 1).bit_length())
        small = rows * 2**bits * W.itemsize + W.size * bits / 8 < W.nbytes
        if small and bits <= min(quantizer.bits, MAX_TABLE_BITS):
            table = np.stack([np.pad(levels, (0, 2**bits - len(levels))) for levels, _ in found])
            stream = pack_codes(np.stack([indices for _, indices in found]), bits)
            return "TableWeight", settings | {"bits": bits}, {"codes": stream, "table": table}
    return "Constant", {}, {"value": values}


def weight_operand(product: QuantizedProduct, quantizer: Quantizer, W: np.ndarray, axis: int) -> Operand:
    """Return the operand that a traced QuantizedProduct made of W."""
    W = W.astype(np.float32) if product.packed and W.itemsize == 8 else W
    return product.form.usable(slots.operand(quantizer, W, axis, product.dtype, product.packed, False).value)


def integer_weight(
    builder: Builder, W: int, quantizer: Quantizer, w: Operand, axis: int, in_strips: bool = False
) -> int | None:
    """Return the value that holds the operand `w` of the constant W, or None if it has no such form.

    `in_strips` asks for the layout of `dot_packed`, where that takes no more bits.
    """
    if w.kind not in ("bits", "integers"):
        return None
    if (key := (ENCODED, W, id(quantizer), axis)) not in builder.shared:
        values = w.unpack()
        require(np.isfinite(values).all(), "its weights hold NaN or an infinity, so training has diverged")
        node = _node_for(w, axis, stored.format_of(quantizer).scale_from == "other", in_strips)
        exact = np.array_equal(constant_value(node).unpack(), values)
        builder.shared[key] = builder.add(node.op, (), node.settings, node.arrays) if exact else None
    return builder.shared[key]


def _node_for(w: Any, axis: int, has_halves: bool, in_strips: bool) -> Node:
    """`has_halves` says whether the scales of any blocks are float16, and not powers of two."""
    arrays = {name: x.copy() for name in ("scale", "zero") if (x := getattr(w, name, None)) is not None}
    block = None
    if w.kind == "bits":
        codes = to_bits(w.words)[..., : w.length]
        span = "signs" if w.signed else "steps"
        bits = 1
    else:
        codes, span = w.codes, w.span
        low, high = w.span
        bits = max(high, -low - 1).bit_length() + 1 if low else max(high.bit_length(), 1)
        if w.edges is not None and has_halves:
            block = [1, next((n for n in GROUPS if n >= w.edges[1]), int(w.edges[1]))]  # a row may be shorter
            arrays["scales"] = w.block_scale.astype(np.float16)
        elif w.edges is not None:
            block = [1 if w.row_edges is None else int(w.row_edges[1]), int(w.edges[1])]
            arrays["exponents"] = (np.frexp(w.block_scale[..., :: block[0], :])[1] - 1).astype(np.int16)
    codes = move_axis(codes, -1, axis)
    settings = {"shape": codes.shape, "axis": axis % w.ndim, "bits": bits, "span": span, "block": block}
    node = Node("IntegerWeight", [], [], settings, arrays)
    if in_strips and bits in STRIP_BITS and operation_of(node).fits_strips:
        arrays["strips"] = pack_fields(codes.view(np.uint8) + np.uint8(-w.span[0]), bits)
    else:
        node.arrays = {"codes": pack_codes(codes, bits)} | arrays
    return node
