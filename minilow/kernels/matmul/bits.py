"""The matrix products that read bits: popcount, and tables of signed sums."""

from __future__ import annotations

import numpy as np

from minilow.cuda import Array
from minilow.kernels.bits import BitMatrix
from minilow.kernels.device import memory
from minilow.kernels.device.dispatch import backend, family_of
from minilow.kernels.layout import dense
from minilow.kernels.operand import Engine, Operand, OperandType, Plan

# With fewer bit rows, tables cost more than they save; with shorter ones, a word is mostly empty.
MIN_TABLE_ROWS = 40
MIN_TABLE_LENGTH = 24
_FLOAT = np.dtype(np.float32)


def tables_pay(bits: OperandType, rows: int, length: int) -> bool:
    """Return whether real × bits should use tables of sums. It never depends on the number of real rows."""
    return rows >= MIN_TABLE_ROWS and length >= MIN_TABLE_LENGTH and not bits.on_gpu


def word_columns(bits: BitMatrix) -> Array:
    """Return the words of (B, N, K) bits as (B, W, N), the layout of the real × bits kernels."""
    columns = bits.words.swapaxes(1, 2)
    if columns.strides[2] == columns.itemsize:
        return columns
    return bits.memo("columns", lambda: columns.copy(order="C"))


def popcount(
    a: BitMatrix, b: BitMatrix, engine: Engine, bias: Array = None, border: tuple[Array, Array] = (None, None)
) -> Plan:
    """Exact sums times the scales, plus `bias`.

    `border` is an integer to add for each kind of row, and each row's kind.
    """
    kernels, (stack, count, length) = backend(b.words), b.shape
    panels = b.memo(("panels", family_of(b.words)), lambda: kernels.arrange(b._dense()))
    factor, bias = b.factor(), None if bias is None else dense(bias).reshape(stack, count)

    def run(a: BitMatrix, out: Array = None) -> Array:
        out = memory.empty((stack, a.words.shape[1], count), _FLOAT, a.words) if out is None else out
        operands = a._dense(), panels, length, a.signed, b.signed
        kernels.dot_bits(*operands, a.factor(), factor, *border, bias, out)
        return out

    return Plan("popcount", run)


def sum_table_suits(a: OperandType, b: OperandType, engine: Engine) -> bool:
    return tables_pay(b, *b.shape[1:])


def sum_table(a: Operand, b: BitMatrix, engine: Engine, bias: Array = None) -> Plan:
    stack, count, _ = b.shape
    dot, columns, signed, factor = backend(b.nan_flags).dot_real, word_columns(b), b.signed, b.factor()

    def run(a: Operand, out: Array = None) -> Array:
        real = a.unpack()
        out = memory.empty((stack, real.shape[1], count), _FLOAT) if out is None else out
        dot(real, columns, signed, factor, out)
        if bias is not None:
            out += bias
        return out

    return Plan("sum table", run)


def mirrored_sum_table_suits(a: OperandType, b: OperandType, engine: Engine) -> bool:
    return sum_table_suits(b, a, engine)


def mirrored_sum_table(a: BitMatrix, b: Operand, engine: Engine, bias: Array = None) -> Plan:
    """The transpose of b·aᵀ."""

    def run(a: BitMatrix, out: Array = None) -> Array:
        out = memory.empty((*a.shape[:2], b.shape[1]), _FLOAT) if out is None else out
        backend(out).dot_real(b.unpack(), word_columns(a), a.signed, a.factor(), out.swapaxes(1, 2))
        if bias is not None:
            out += bias
        return out

    return Plan("sum table", run)
