"""The matrix product of integers by integers or bits: exact sums, and then the scales."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from minilow import cuda
from minilow.cuda import Array
from minilow.kernels import nan_flags
from minilow.kernels.bits import BitMatrix
from minilow.kernels.device import memory
from minilow.kernels.device.dispatch import backend, cpu
from minilow.kernels.device.uploads import indices
from minilow.kernels.integers import IntMatrix
from minilow.kernels.layout import dense
from minilow.kernels.matmul.bits import word_columns
from minilow.kernels.operand import Engine, Operand, OperandType, Plan

KERNEL = "int8"
LONGEST_BLOCK = 4096
# The families that add four products of bytes in one instruction.
WITH_QUADS = ("avx512_amx", "avx512_vpopcnt", "avx512_vnni", "avx_vnni", "neon_dot")
_FLOAT, _BYTE = np.dtype(np.float32), np.dtype(np.uint8)
_ONE = np.ones((1, 1, 1), _FLOAT)


def as_integers(x: Any) -> IntMatrix:
    """Return bits with a byte for each, or integers as they are."""
    if x.kind == "integers":
        return x
    words, flags = x._dense(), x.like
    rows = math.prod(words.shape[:-1])
    codes = memory.empty((rows, x.length), _BYTE, words)
    backend(words).widen_bits(words.reshape(rows, words.shape[-1]), x.signed, codes)
    codes = (codes.view(np.int8) if x.signed else codes).reshape(x.shape)
    if nan_flags.none_set(flags):  # so no row needs a flag of its own
        flags = nan_flags.clear_flag(flags.ndim)
    return IntMatrix.unchecked(codes, x.span, x.scale, None, flags)


def as_bytes(codes: Array, axes: tuple[int, ...] = (-1,)) -> Array:
    """View the codes as uint8. They are copied unless they are contiguous along one of `axes`."""
    for axis in axes:
        if codes.strides[axis] == 1 or codes.shape[axis] == 1:
            return codes.view(_BYTE)
    return codes.copy(order="C").view(_BYTE)


def has_kernel(a: OperandType, b: OperandType, edges: tuple[int, ...] | None) -> bool:
    """Return whether `dot_codes` takes these zeros, with blocks between `edges`."""
    if edges is None:
        return a.zero is None or math.prod(a.zero) == 1
    short = all(stop - start <= LONGEST_BLOCK for start, stop in itertools.pairwise(edges))
    return short and a.zero is None and b.zero is None and b.span[1] < 128


def multiplier(
    b: IntMatrix, bias: Array = None, edges: Any = None, b_blocks: Array = None, wrap: int = 0
) -> Callable[..., None]:
    """Return `dot_codes` with its second operand, (G, N, K), laid out.

    `edges` is None or a NumPy array, and `b_blocks` None or the scales (G, N, J) of those blocks.
    """
    kernels, xp, (stack, count, _) = backend(b.nan_flags), cuda.get_array_module(b.nan_flags), b.shape
    places, ones = None, None
    if edges is not None:
        places, ones = indices(edges, b.nan_flags), _ONE if xp is np else xp.ones((1, 1, 1), _FLOAT)
        b_blocks = xp.ones((1, 1, count), _FLOAT) if b_blocks is None else dense(b_blocks.swapaxes(1, 2))
    layout = "panels", cpu().family == "reference", None if edges is None else edges.tobytes()
    panels = b.memo(layout, lambda: kernels.arrange_codes(as_bytes(b.codes, (-1, -2)), b.span, places))
    dot, span, zero, factor = kernels.dot_codes, b.span, b.zero, b.factor()
    bias = None if bias is None else bias.astype(_FLOAT, copy=False).reshape(stack, count)

    def multiply(a: IntMatrix, images: tuple[Any, ...], a_blocks: Array, a_factor: Array, out: Array) -> None:
        """`images` is the kernel's first four arguments, made from the codes of a."""
        zeros = None if a.zero is None else a.zero.reshape(1), zero
        blocks = places, ones if a_blocks is None else a_blocks, b_blocks
        dot(*images, a.span, panels, span, *zeros, wrap, *blocks, a_factor, factor, bias, out)

    return multiply


def as_images(lines: Array, transposed: bool = False) -> tuple[Any, ...]:
    """Describe a stack of matrices as images of one line, under a window of one pixel."""
    count = lines.shape[1]
    axes = (1, 1, 1, 0, 1, 1, 1), (count, 1, 1, 0, 1, count, 1)
    return as_bytes(lines)[:, None, None], axes, transposed, 0


def _in_memory_order(codes: Array) -> tuple[Any, ...]:
    transposed = codes.strides[1] == 1 != codes.strides[2] and min(codes.shape[1:]) > 0
    return as_images(codes.swapaxes(1, 2) if transposed else codes, transposed)


def tables_pay(codes: OperandType, rows: int, bit_rows: int, length: int) -> bool:
    """Return whether tables of sums beat bits that are widened to bytes. Both give the same result."""
    if codes.family == "avx512_amx":  # its matrix unit outruns any table
        return False
    plain = codes.zero is None and codes.edges is None and not codes.on_gpu
    full = rows >= 64 or rows % 32 > 24 or rows == 32  # a table has 32 rows
    fewest = 512 if codes.family in WITH_QUADS else 96
    return plain and full and bit_rows >= fewest and 32 <= length <= 2**23


def sum_table_suits(a: OperandType, b: OperandType, engine: Engine) -> bool:
    return tables_pay(a, a.shape[1], *b.shape[1:])


def sum_table(a: IntMatrix, b: BitMatrix, engine: Engine, bias: Array = None) -> Plan:
    """Bytes by bits that stay packed."""
    stack, count, _ = b.shape
    dot, columns, factor = backend(b.like).dot_codes_by_bits, word_columns(b), b.factor()

    def run(x: IntMatrix, out: Array = None) -> Array:
        out = memory.empty((stack, x.shape[1], count), _FLOAT) if out is None else out
        dot(as_bytes(x.codes, (-1, -2)), x.span, columns, b.signed, None, x.factor(), factor, out)
        if bias is not None:
            out += bias
        return out

    return Plan(KERNEL, run)


def product_suits(a: OperandType, b: OperandType, engine: Engine) -> bool:
    """Two operands with blocks must have the same ones."""
    edges = a.edges or b.edges
    return b.edges in (None, edges) and has_kernel(a, b, edges)


def product(a: IntMatrix | BitMatrix, b: IntMatrix | BitMatrix, engine: Engine, bias: Array = None) -> Plan:
    """Bytes by bytes. Bits are widened."""
    second = b.memo("integers", lambda: as_integers(b)) if isinstance(b, BitMatrix) else b
    multiply = multiplier(second, bias, second.edges if a.edges is None else a.edges, second.block_scale)
    count = b.shape[1]

    def run(x: Operand, out: Array = None) -> Array:
        x = as_integers(x)
        out = memory.empty((*x.shape[:2], count), _FLOAT, x.codes) if out is None else out
        if out.size:
            multiply(x, _in_memory_order(x.codes), x.block_scale, x.factor(), out)
        return out

    return Plan(KERNEL, run)
