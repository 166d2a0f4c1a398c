"""The one dispatch behind every matrix product: it picks a kernel from what the operands are."""

from __future__ import annotations

import math
from typing import Any, Literal

import numpy as np

from minilow import cuda
from minilow.cuda import Array
from minilow.kernels.bits import BitMatrix, map_rows, reshape_rows, values
from minilow.kernels.dispatch import backend, cpu
from minilow.kernels.layout import dense, working
from minilow.kernels.normalization import column_totals
from minilow.utils.arrays import batches_fit, sum_to

Operand = Any  # a BitMatrix, or a float32 or float64 array

# What multiplies floats by floats. 'pool' is the ordered kernel, chosen for its threads, not for its order.
Engine = Literal["blas", "pool", "ordered"]

# With fewer bit rows, tables cost more than they save; with shorter ones, a word is mostly empty.
MIN_TABLE_ROWS = 40
MIN_TABLE_LENGTH = 24


def storage(operand: Operand) -> Array:
    """Return an array on the operand's device."""
    return operand._taint if isinstance(operand, BitMatrix) else operand


def engine_for(a: Operand, b: Operand, ordered: bool = False) -> Engine:
    """Return the engine for the float products of a layer with these operands.

    BLAS keeps its threads spinning after a call, which starves the bit kernels. So the few float products of
    a binary layer run on minilow's own threads, wherever the CPU has a fused multiply-add to make that fast.
    """
    if ordered:
        return "ordered"
    binary = isinstance(a, BitMatrix) or isinstance(b, BitMatrix)
    return "pool" if binary and has_pool(storage(a)) else "blas"


def has_pool(like: Array) -> bool:
    """Return whether minilow's own float kernel is fast on the device of `like`."""
    return not cuda.on_gpu(like) and cpu().family not in ("portable", "reference")


def tables_pay(bits: BitMatrix, rows: int, length: int) -> bool:
    """Return whether real × bits should use tables of sums. It never depends on the number of real rows."""
    return rows >= MIN_TABLE_ROWS and length >= MIN_TABLE_LENGTH and not cuda.on_gpu(bits.words)


def kernel_for(a: Operand, b: Operand, engine: Engine) -> str:
    """Name the kernel that `product` uses: 'popcount', 'sum table', 'fma' or 'blas'."""
    packed = [operand for operand in (a, b) if isinstance(operand, BitMatrix)]
    if len(packed) == 2:
        return "popcount"
    if packed and tables_pay(packed[0], *packed[0].shape[-2:]):
        return "sum table"
    return "blas" if engine == "blas" else "fma"


def dot(a: BitMatrix | Array, b: BitMatrix | Array) -> Array:
    """Return a·bᵀ, of shape (..., M, N), for a (..., M, K) and b (..., N, K); leading axes broadcast.

    Each operand is a BitMatrix or a float array of any strides. Bits × bits is float32: an exact integer (up
    to 2²⁴ in magnitude) times the scales. Otherwise the result has the floats' dtype; float16 is summed in
    float32, and float64 is multiplied by BLAS.
    """
    for name, operand in (("a", a), ("b", b)):
        if not isinstance(operand, BitMatrix) and not (cuda.is_array(operand) and operand.dtype.kind == "f"):
            found = getattr(operand, "dtype", type(operand).__name__)
            raise TypeError(f"{name} must be a BitMatrix or a float array, got {found}")
    if min(a.ndim, b.ndim) < 2 or a.shape[-1] != b.shape[-1] or not batches_fit(a.shape, b.shape):
        raise ValueError(f"a and b must have shapes (..., M, K) and (..., N, K), got {a.shape} and {b.shape}")
    cuda.common_device("dot", (storage(a), storage(b)))
    dtype = np.result_type(*([x.dtype for x in (a, b) if not isinstance(x, BitMatrix)] or [np.float32]))
    if dtype.itemsize > 4:
        return values(a).astype(dtype, copy=False) @ values(b).astype(dtype, copy=False).swapaxes(-1, -2)
    a, b = (x if isinstance(x, BitMatrix) else working(x) for x in (a, b))
    return product(a, b, engine_for(a, b)).astype(dtype, copy=False)


def product(a: Operand, b: Operand, engine: Engine = "blas", bias: Array = None) -> Array:
    """Return a new array a·bᵀ + bias, for checked operands. bias is (N,) or None, and needs a 2-D b."""
    m, n, like = a.shape[-2], b.shape[-2], storage(a)
    if b.ndim == 2:
        batch = a.shape[:-2]
        a, b = reshape_rows(a, 1, math.prod(batch) * m), reshape_rows(b, 1, n)
    else:
        batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
        a, b = _stacked(a, batch), _stacked(b, batch)
    out = cuda.get_array_module(like).empty((a.shape[0], a.shape[1], n), like.dtype)
    if isinstance(a, BitMatrix) and isinstance(b, BitMatrix):
        dot_bits(a, b, out, bias=None if bias is None else dense(bias)[None])
    else:
        product_into(a, b, out, engine)
        if bias is not None:
            out += bias
    return out.reshape(*batch, m, n)


def product_into(a: Operand, b: Operand, out: Array, engine: Engine) -> None:
    """Write a (B, M, K)·b (B, N, K)ᵀ, not both of them bits, to `out`, whose last axis is contiguous."""
    kernel = kernel_for(a, b, engine)
    if kernel == "sum table":
        real, bits, target = (b, a, out.swapaxes(1, 2)) if isinstance(a, BitMatrix) else (a, b, out)
        backend(out).dot_real(real, word_columns(bits), bits.signed, bits._factor(), target)
    elif kernel == "fma":
        backend(out).dot_ordered(values(a), values(b), False, out)
    else:
        a, b = values(a), values(b).swapaxes(1, 2)
        if len(out) == 1:  # CuPy's batched product would copy a transposed operand
            a, b, out = a[0], b[0], out[0]
        if out.flags.c_contiguous:
            cuda.get_array_module(out).matmul(a, b, out=out)
        else:
            out[...] = a @ b


def matmul(g: Array, b: Operand, engine: Engine = "blas") -> Array:
    """Return g·b for floats g (..., M, N) and b (..., N, K): the form of both backward products."""
    if not isinstance(b, BitMatrix):
        return product(g, b.swapaxes(-1, -2), engine)
    if b.scale is not None:
        g = g * b.scale[..., None, :]
    return product(g, b._memo("transposed", b._transposed), engine)


def total(g: Array, shape: tuple[int, ...], engine: Engine) -> Array:
    """Sum `g` over the axes along which `shape` was broadcast to it; in C order under the ordered engine."""
    if engine != "ordered" or g.shape == shape:
        return sum_to(g, shape)
    padded = (1,) * (g.ndim - len(shape)) + shape
    rows = working(g).transpose(sorted(range(g.ndim), key=lambda axis: padded[axis] != 1))
    rows = rows.reshape(math.prod(n for n, kept in zip(g.shape, padded) if kept == 1), math.prod(shape))
    ones = cuda.get_array_module(g).ones((1, len(rows)), np.float32)
    return matmul(ones, rows, engine).reshape(shape).astype(g.dtype, copy=False)


def bias_gradient(g: Array, engine: Engine) -> Array:
    """Sum `g` over every axis but the last."""
    return total(working(g), g.shape[-1:], engine) if engine == "ordered" else column_totals(g)


def _stacked(operand: Operand, batch: tuple[int, ...]) -> Operand:
    if operand.shape[:-2] != batch:
        xp = cuda.get_array_module(storage(operand))
        operand = map_rows(operand, lambda x: xp.broadcast_to(x, batch + x.shape[-2:]))
    return reshape_rows(operand, math.prod(batch), operand.shape[-2])


def word_columns(bits: BitMatrix) -> Array:
    """Return the words of (B, N, K) bits as (B, W, N), the layout of the real × bits kernels."""
    columns = bits.words.swapaxes(1, 2)
    if columns.strides[2] == columns.itemsize:
        return columns
    return bits._memo("columns", lambda: columns.copy(order="C"))


def dot_bits(
    a: BitMatrix,
    b: BitMatrix,
    out: Array,
    *,
    bias: Array = None,
    border: tuple[Array, Array] = (None, None),
) -> None:
    """Run the popcount kernel on (B, M, K) and (B, N, K). The floats go to `out`."""
    kernels = backend(a._taint)
    layout = "panels" if cuda.on_gpu(a.words) else ("panels", cpu().family)
    panels = b._memo(layout, lambda: kernels.arrange(b._dense()))
    operands = (a._dense(), panels, a.length, a.signed, b.signed, a._factor(), b._factor())
    kernels.dot_bits(*operands, *border, bias, None, out, None)
