"""Products of integer codes. `reference.integers` defines each function."""

from typing import Any

from minilow import cuda
from minilow.cuda import Array
from minilow.kernels.gpu.launcher import Kernel, contiguous

_widen_bits = Kernel("integers.cu", "widen_bits")
_dot_codes = Kernel("integers.cu", "dot_codes")
_dot_saturating = Kernel("integers.cu", "dot_saturating")
_SIDE, _THREADS = 32, 64


def widen_bits(words: Array, signed: bool, out: Array) -> None:
    _widen_bits.over(out.size, *contiguous(words), signed, out, out.size, out.shape[1], words.shape[1])


def arrange_codes(codes: Array, span: tuple[int, int], edges: Array) -> Array:
    return codes


def _spread(x: Array, *shape: int) -> Array:
    return None if x is None else cuda.get_array_module(x).broadcast_to(x, shape)


def dot_codes(
    a: Array,
    axes: Any,
    transposed: bool,
    fill: int,
    a_span: tuple[int, int],
    b: Array,
    b_span: tuple[int, int],
    a_zero: Array,
    b_zero: Array,
    wrap: int,
    edges: Array,
    a_blocks: Array,
    b_blocks: Array,
    a_factor: Array,
    b_factor: Array,
    bias: Array,
    out: Array,
) -> None:
    (groups, m, n), blocks = out.shape, 1 if edges is None else len(edges) - 1
    windows, length = a.shape[1] * axes[0][5] * axes[1][5], axes[0][1] * axes[1][1] * a.shape[4]
    rows, k = (length, windows) if transposed else (windows, length)
    if (len(a), rows, b.shape) != (groups, m, (groups, n, k)):
        raise ValueError(f"a {a.shape} and b {b.shape} must give a result of shape {out.shape}")
    _dot_codes(
        groups * -(-m // _SIDE) * -(-n // _SIDE),
        _THREADS,
        *(a, (a.shape[4], fill, a_span[0] < 0), *axes, transposed, b, b_span[0] < 0),
        *(*contiguous(a_zero), _spread(b_zero, groups, n), wrap),
        *(*contiguous(edges), _spread(a_blocks, groups, m, blocks), _spread(b_blocks, groups, blocks, n)),
        *(_spread(a_factor, groups, m), _spread(b_factor, groups, n), _spread(bias, groups, n)),
        *(out, (m, n, k, blocks)),
    )


def dot_saturating(
    a: Array,
    axes: Any,
    fill: int,
    a_span: tuple[int, int],
    a_zero: Array,
    b: Array,
    bits: int,
    a_factor: Array,
    b_factor: Array,
    bias: Array,
    out: Array,
) -> None:
    (groups, m, n), k = out.shape, axes[0][1] * axes[1][1] * a.shape[4]
    fits = (len(a), a.shape[1] * axes[0][5] * axes[1][5], *b.shape[:2]) == (groups, m, groups, k)
    if not (fits and b.shape[2] >= n):
        raise ValueError(f"a {a.shape} and b {b.shape} must give a result of shape {out.shape}")
    _dot_saturating.over(
        out.size,
        *(a, (a.shape[4], fill, a_span[0] < 0), *axes, *contiguous(a_zero), b, 2 ** (bits - 1)),
        *(_spread(a_factor, groups, m), _spread(b_factor, groups, n), _spread(bias, groups, n)),
        *(out, groups, m, n),
    )
