"""The elementwise work that follows a product, in one pass."""

from typing import Any

import numpy as np

from minilow.cuda import Array
from minilow.kernels.reference.bits import to_words
from minilow.kernels.reference.windows import each_tap

ADD, MULTIPLY, DIVIDE, AT_LEAST, AT_MOST, LEAK, NEAREST, ADD_OTHER, MULTIPLY_OTHER = range(9)
TO_FLOATS, TO_BITS, TO_CODES = range(9, 12)
SHIFTER = 1.5 * 2**23  # the term with which NEAREST rounds to whole numbers, up to 2²²
CHANGES = {
    ADD: lambda y, t, other: y + t,
    MULTIPLY: lambda y, t, other: y * t,
    DIVIDE: lambda y, t, other: y / t,
    AT_LEAST: lambda y, t, other: np.where(y <= t, t, y),
    AT_MOST: lambda y, t, other: np.where(y > t, t, y),
    LEAK: lambda y, t, other: np.where(y > 0, y, t * y),
    NEAREST: lambda y, t, other: np.copysign((y + t) - t, y),
    ADD_OTHER: lambda y, t, other: y + other,
    MULTIPLY_OTHER: lambda y, t, other: y * other,
}


def epilogue(
    x: Array,
    stages: Array,
    terms: Array,
    other: Array,
    floats: Array,
    words: Array,
    codes: Array,
    span: tuple[int, int],
    nan_flags: Array,
) -> None:
    """Take x (R, C) through the int32 `stages` (S,), each with its row t of `terms` (S, C). CPU only.

    TO_FLOATS writes y to `floats`, which may be x; TO_BITS packs y ≥ t into `words`; and TO_CODES clamps y
    to `span`, and writes the nearest whole number, ties to even, to `codes` as a byte. An array that no stage
    uses is None. nan_flags (1,) becomes NaN if NEAREST, TO_BITS or TO_CODES meets one, and is else left
    alone; a kernel may also set it for infinities of both signs. A NaN gives the span's least.
    """
    y = x
    with np.errstate(all="ignore"):
        for stage, t in zip(stages, terms):
            if stage in (NEAREST, TO_BITS, TO_CODES) and np.isnan(y).any():
                nan_flags[...] = np.nan
            if stage == TO_FLOATS:
                floats[...] = y
            elif stage == TO_BITS:
                words[...] = to_words(y >= t)
            elif stage == TO_CODES:
                y = np.fmin(np.fmax(y, span[0]), span[1])
                codes[...] = np.rint(y).astype(np.int32).astype(np.uint8)
            else:
                y = CHANGES[stage](y, t, other)


def max_pool_codes(x: Array, signed: bool, axes: Any, out: Array) -> None:
    """out (B, windows, C) = each window's greatest byte of x (B, H, W, C), or else the least. CPU only."""
    dtype = np.int8 if signed else np.uint8
    best = np.full((len(x), axes[0][5], axes[1][5], x.shape[3]), np.iinfo(dtype).min, dtype)
    for _, windows, pixels in each_tap(axes):
        best[windows] = np.maximum(best[windows], x[pixels].view(dtype))
    out[...] = best.view(np.uint8).reshape(out.shape)
