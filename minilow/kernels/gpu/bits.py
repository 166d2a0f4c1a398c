"""Packing, and the binary GEMM. `reference.bits` defines each function."""

import functools
from typing import Any, NamedTuple

import numpy as np

from minilow import cuda
from minilow.cuda import Array
from minilow.kernels.gpu.launcher import Kernel, contiguous
from minilow.utils.arguments import integer


class _Gemm(NamedTuple):
    kernel: Kernel
    threads: int
    tile: tuple[int, int]


_pack_along_rows = Kernel("bits.cu", "pack_along_rows")
_pack_across_rows = Kernel("bits.cu", "pack_across_rows")
_unpack = Kernel("bits.cu", "unpack")
_mask_gradient = Kernel("bits.cu", "mask_gradient")
_transpose_bits = Kernel("bits.cu", "transpose_bits")
_row_terms = Kernel("gemm_popc.cu", "row_terms")
_GEMMS = {
    "popc": _Gemm(Kernel("gemm_popc.cu", "gemm_popc"), 256, (64, 128)),
    "mma": _Gemm(Kernel("gemm_mma.cu", "gemm_mma"), 128, (128, 128)),
}


def gemm_kernel() -> str:
    """Name the binary GEMM of the current GPU: 'mma' (tensor cores) on sm_80 to sm_90, else 'popc'.

    Later cards have no one-bit tensor cores: their compiler imitates the instruction with eight int8 ones.
    """
    cupy = cuda.load_cupy()
    return "mma" if 80 <= _compute_capability(cupy, cupy.cuda.runtime.getDevice()) <= 90 else "popc"


@functools.cache
def _compute_capability(cupy: Any, device: int) -> int:
    return int(cupy.cuda.Device(device).compute_capability)


def pack(x: Array, threshold: Array, strict: bool, words: Array, nan_flags: Array, mask: Array) -> None:
    batches, rows, length = x.shape
    transposed = rows >= 32 and abs(x.strides[1]) < abs(x.strides[2])
    kernel, threads = (
        (_pack_across_rows, nan_flags.size) if transposed else (_pack_along_rows, 32 * nan_flags.size)
    )
    kernel.over(
        threads, x, *contiguous(threshold), strict, words, nan_flags, mask, batches * rows, rows, length
    )


def unpack(words: Array, signed: bool, factor: Array, out: Array) -> None:
    words, factor = contiguous(words, factor)
    _unpack.over(out.size, words, signed, factor, out, out.size, out.shape[1], words.shape[1])


def mask_gradient(mask: Array, g: Array) -> None:
    _mask_gradient.over(g.size, *contiguous(mask), g, g.size, g.shape[1], mask.shape[1])


def transpose_bits(words: Array, out: Array) -> None:
    _transpose_bits.over(out.size, *contiguous(words), out, out.size // 32, *words.shape[1:])


def arrange(words: Array) -> Array:
    return contiguous(words)[0]


def dot_bits(
    a: Array,
    b: Array,
    length: int,
    a_signed: bool,
    b_signed: bool,
    a_factor: Array,
    b_factor: Array,
    offset: Array,
    offset_row: Array,
    bias: Array,
    out: Array,
) -> None:
    (batches, rows, width), columns = a.shape, b.shape[1]
    if b.shape != (batches, columns, width):
        raise ValueError(f"a and b must have shapes (B, M, W) and (B, N, W), got {a.shape} and {b.shape}")
    integer("the number of rows", max(rows, columns), high=2**31 - 1)
    kinds, period = (0, 0) if offset is None else (offset.shape[1], len(offset_row))
    sizes = (batches, rows, columns, width, kinds, period, (1 + a_signed) * (1 + b_signed))
    with a.device:
        gemm = _GEMMS[gemm_kernel()]
        a, b, *epilogue = contiguous(a, b, a_factor, b_factor, offset, offset_row, bias)
        terms = cuda.get_array_module(a).empty(batches * (rows + columns), np.uint32)
    _row_terms.over(32 * terms.size, a, b, terms, sizes, length, a_signed, b_signed)
    tiles = batches * -(-rows // gemm.tile[0]) * -(-columns // gemm.tile[1])
    gemm.kernel(tiles, gemm.threads, a, b, terms, *epilogue, out, sizes)
