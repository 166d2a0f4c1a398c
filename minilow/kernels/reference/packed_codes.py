"""Weights of 1, 2 or 4 bits that stay packed.

`format` is (bits, gain, low): a field u of so many bits stands for the code gain·u + low. `packed` is uint32
(⌈N/16⌉, lines, 16), with a word in each line for each of 16 rows. A byte has F = 8/bits fields, and field j
of byte i in line l is term 4·(l·F + j) + i of its row. Fields beyond the N rows and K terms are 0.
"""

import numpy as np

from minilow.cuda import Array

Format = tuple[int, int, int]
MAX_TERMS = 2**18


def pack_fields(fields: np.ndarray, bits: int) -> np.ndarray:
    """Return `packed` for the uint8 fields (N, K)."""
    (rows, length), count = fields.shape, 8 // bits
    quads = np.pad(fields, ((0, -rows % 16), (0, -length % (4 * count)))).view("<u4")
    lines = sum((quads[:, j::count] << bits * j for j in range(1, count)), quads[:, ::count])
    return lines.reshape(len(lines) // 16, 16, lines.shape[1]).swapaxes(1, 2).copy(order="C")


def _codes(packed: Array, format: Format) -> Array:
    (bits, gain, low), (strips, lines, _) = format, packed.shape
    octets = packed.swapaxes(1, 2).copy().view(np.uint8).reshape(16 * strips, lines, 1, 4)
    fields = octets >> bits * np.arange(8 // bits)[:, None] & 2**bits - 1
    return gain * fields.reshape(16 * strips, lines * 32 // bits) + low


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
    a_factor: Array,
    b_factor: Array,
    out: Array,
) -> None:
    """out (M, N) = the exact sums of a − zero (M, K) with the codes, scaled as in `dot_codes`. CPU only.

    `field_sums` (N,) holds the sum of each row's fields, as int32. a_factor is (M,) or (1,).
    """
    values = (a.view(np.int8) if span[0] < 0 else a).astype(np.int64) - zero
    sums = (values @ _codes(packed, format)[: out.shape[1], : a.shape[1]].T).astype(np.float32)
    with np.errstate(all="ignore"):
        first = sums * a_factor[:, None]
        out[...] = np.where(np.isinf(first), sums * b_factor * a_factor[:, None], first * b_factor)
