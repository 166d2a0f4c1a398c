"""Weights of 1, 2, 4 or 8 bits that stay packed.

`format` is (bits, gain, low): a field u of so many bits stands for the code gain·u + low. `packed` is uint32
(⌈N/16⌉, bits·⌈K/32⌉, 16): strips of lines, with a word in each line for each of 16 rows. A byte has F =
8/bits fields, and field j of byte i in line l is term 4·(l·F + j) + i of its row. Fields beyond the N rows
and K terms are 0.

`scales` is None, or the bits of finite float16 values, as uint16 (strips, ⌈K/group⌉, 16): one for each run of
`group` terms, which is a multiple of 32.
"""

import numpy as np

from minilow.cuda import Array
from minilow.kernels.reference.integers import times_both

Format = tuple[int, int, int]
MAX_TERMS = 2**16


def in_strips(x: np.ndarray) -> np.ndarray:
    """Return a matrix as (⌈N/16⌉, columns, 16)."""
    x = np.pad(x, ((0, -len(x) % 16), (0, 0)))
    return x.reshape(len(x) // 16, 16, x.shape[1]).swapaxes(1, 2).copy(order="C")


def _in_rows(strips: Array) -> Array:
    return strips.swapaxes(1, 2).reshape(16 * len(strips), strips.shape[1]).copy(order="C")


def pack_fields(fields: np.ndarray, bits: int) -> np.ndarray:
    """Return `packed` for the uint8 fields (N, K)."""
    count = 8 // bits
    quads = np.ascontiguousarray(np.pad(fields, ((0, 0), (0, -fields.shape[1] % 32)))).view("<u4")
    return in_strips(sum((quads[:, j::count] << bits * j for j in range(1, count)), quads[:, ::count]))


def unpack_fields(packed: Array, bits: int) -> Array:
    """Undo `pack_fields`, but keep its padding."""
    lines, mask = _in_rows(packed), 0x01010101 * (2**bits - 1)
    quads = np.stack([lines >> shift & mask for shift in range(0, 8, bits)], axis=2)
    return quads.view(np.uint8).reshape(len(lines), lines.shape[1] * 32 // bits)


def _codes(packed: Array, format: Format) -> Array:
    bits, gain, low = format
    return gain * unpack_fields(packed, bits).astype(np.int64) + low


def _floats(scales: Array) -> Array:
    return _in_rows(scales).view(np.float16).astype(np.float32)


def widen_codes(packed: Array, format: Format, length: int, out: Array) -> None:
    """Write the codes as the native `arrange_codes` lays them out. CPU only.

    For each block of terms, a strip of out (1, strips, 16·lines) has a line of sums, and then its quads.
    """
    codes, size, lines = _codes(packed, format), 4608 if length <= 4608 else 1024, []
    for start in range(0, length or 1, size):
        count = min(size, length - start)
        quads = codes[:, start : start + count + -count % 4].astype(np.int8, order="C").view("<u4")
        lines += [codes[:, start : start + count].sum(axis=1, keepdims=True).astype(np.uint32), quads]
    words = np.concatenate(lines, axis=1)
    out[...] = words.reshape(len(packed), 16, words.shape[1]).swapaxes(1, 2).reshape(out.shape)


def dot_packed(
    a: Array,
    span: tuple[int, int],
    zero: int,
    packed: Array,
    format: Format,
    field_sums: Array,
    group: int,
    scales: Array,
    a_scales: Array,
    a_factor: Array,
    b_factor: Array,
    out: Array,
) -> None:
    """out (M, N) = the exact sums of a − zero (M, K) with the codes, scaled as in `dot_codes`. CPU only.

    With `a_scales` (M, groups) or `scales`, each group's sum is scaled, in that order, and those are added in
    float32, as the blocks of `dot_codes` are. Then the gain is 1, and a has no zero and is below 128. Only an
    a that is not so needs `field_sums` (N,), the sum of each row's fields as int32. a_factor is (M,) or (1,).
    """
    values = (a.view(np.int8) if span[0] < 0 else a).astype(np.int64) - zero
    codes = _codes(packed, format)[: out.shape[1], : a.shape[1]]
    if scales is None and a_scales is not None:
        scales = in_strips(np.ones((len(codes), a_scales.shape[1]), np.float16).view(np.uint16))
    with np.errstate(all="ignore"):
        sums = (values @ codes.T).astype(np.float32) if scales is None else np.zeros(out.shape, np.float32)
        for j, scale in enumerate(() if scales is None else _floats(scales)[: out.shape[1]].T):
            terms = slice(j * group, (j + 1) * group)
            of_group = (values[:, terms] @ codes[:, terms].T).astype(np.float32)
            sums += times_both(of_group, 1 if a_scales is None else a_scales[:, j, None], scale)
        out[...] = times_both(sums, a_factor[:, None], b_factor)


def look_up_packed(
    ids: Array, packed: Array, format: Format, group: int, scales: Array, factor: Array, out: Array
) -> None:
    """out (M, K) = the rows that the int64 ids name, as (code·scale)·factor, with factor (N,). CPU only."""
    values = _codes(packed, format)[ids, : out.shape[1]].astype(np.float32)
    if scales is not None:
        values *= _floats(scales)[ids].repeat(group, axis=1)[:, : out.shape[1]]
    out[...] = values * factor[ids, None]
