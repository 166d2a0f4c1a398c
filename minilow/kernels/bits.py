"""Matrices of one bit per element."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from minilow import cuda
from minilow.cuda import Array
from minilow.kernels import nan_flags
from minilow.kernels.device import memory
from minilow.kernels.device.dispatch import backend
from minilow.kernels.layout import dense, working
from minilow.kernels.operand import Operand
from minilow.kernels.quantized import QuantizedMatrix
from minilow.kernels.reference.bits import to_words
from minilow.utils.arrays import plain

_FLOAT, _WORD = np.dtype(np.float32), np.dtype(np.uint32)


def word_count(length: int) -> int:
    return -(-length // 32)


class BitMatrix(QuantizedMatrix):
    """A matrix, or a stack of them, packed along its last axis. `pack` makes one; treat it as read-only.

    Attributes:
        words: uint32, of shape (..., rows, ⌈length / 32⌉). Element k is bit k % 32 of word k // 32, and the
            unused bits are 0.
        length: The number of elements in a row.
        signed: A bit stands for −1 or +1 if this is true, else for 0 or 1.
        scale: None, or a float32 array that broadcasts to (..., rows) and multiplies those values.
    """

    __slots__ = ("length", "signed", "words")
    kind = "bits"

    def __init__(
        self, words: Array, length: int, signed: bool = True, scale: Array = None, _nan_flags: Array = None
    ) -> None:
        words = plain(words) if _nan_flags is None else words
        self.words, self.length, self.signed, self.scale = words, length, signed, scale
        self.span = (-1, 1) if signed else (0, 1)
        self.nan_flags = (
            self._checked_ones(words) if _nan_flags is None else _nan_flags
        )  # always one for each row
        self._derived = {}

    @cuda.on_device_of_arguments
    def _checked_ones(self, words: Array) -> Array:
        length = self.length
        if not cuda.is_array(words) or words.dtype != np.uint32:
            raise TypeError(f"words must be a uint32 array, got {getattr(words, 'dtype', type(words))}")
        if words.ndim < 2 or length < 0 or words.shape[-1] != word_count(length):
            raise ValueError(f"words must have shape (..., rows, {word_count(length)}), got {words.shape}")
        if length % 32 and (words[..., -1] >> np.uint32(length % 32)).any():
            raise ValueError(f"words must have no bit set beyond length={length}")
        return cuda.get_array_module(words).ones(words.shape[:-1], np.float32)

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.words.shape[:-1], self.length)

    def with_scale(self, scale: Array) -> BitMatrix:
        return BitMatrix(self.words, self.length, self.signed, scale, self.nan_flags)

    def __repr__(self) -> str:
        return f"BitMatrix(shape={self.shape}, signed={self.signed}, scaled={self.scale is not None})"

    @cuda.on_device_of_arguments
    def unpack(self) -> Array:
        """Return the values as float32. A row that held a NaN is all NaN."""
        rows = self.nan_flags.size
        out = memory.empty((rows, self.length), np.float32, self.words)
        backend(out).unpack(
            self._dense().reshape(rows, self.words.shape[-1]), self.signed, self.factor().ravel(), out
        )
        return out.reshape(self.shape)

    def _dense(self) -> Array:
        return self.words if self.words.flags.c_contiguous else self.words.copy(order="C")

    def factor(self) -> Array:
        """Return what multiplies each row: the scale, or NaN."""
        if self.scale is None:
            return self.nan_flags if self.nan_flags.flags.c_contiguous else dense(self.nan_flags)
        return self.memo("factor", lambda: dense(self.nan_flags * self.scale))

    def map_rows(self, change: Callable[[Array], Array]) -> BitMatrix:
        flags, scale = change(self.nan_flags[..., None])[..., 0], self.scale
        if scale is not None and scale.size != 1:
            full = cuda.get_array_module(scale).broadcast_to(scale, self.nan_flags.shape)
            scale = change(full[..., None])[..., 0]
        elif scale is not None:
            scale = scale.reshape((1,) * flags.ndim)
        return BitMatrix(change(self.words), self.length, self.signed, scale, flags)

    def reshape_rows(self, *rows: int) -> BitMatrix:
        if rows == self.nan_flags.shape:
            return self
        if self.scale is not None:
            return self.memo(rows, lambda: self.map_rows(lambda x: x.reshape(*rows, x.shape[-1])))
        if rows not in self._derived:  # kept, with the layouts that are worked out from it
            words = self.words.reshape(*rows, self.words.shape[-1])
            self._derived[rows] = BitMatrix(
                words, self.length, self.signed, None, self.nan_flags.reshape(rows)
            )
        return self._derived[rows]

    def merged(self, *rows: int) -> BitMatrix:
        """`flattened` for popcount alone: each piece of a row starts a new word, so nothing is repacked."""

        def make() -> BitMatrix:
            scale, length = self.scale, math.prod(self.shape[1:])
            scale = scale if scale is None else scale.reshape(rows if scale.size > 1 else (1,) * len(rows))
            flags = self.nan_flags.reshape(*rows, -1)
            flags = flags[..., 0] if nan_flags.none_set(flags) else flags.max(axis=-1)
            return BitMatrix(self._dense().reshape(*rows, -1), length, self.signed, scale, flags)

        return self.memo(("merged", rows), make)

    def flattened(self, *rows: int) -> BitMatrix:
        matrix = self.merged(*rows)
        if self.length % 32 == 0:
            return matrix

        def repack() -> BitMatrix:
            levels = BitMatrix(self.words, self.length, True, None, self.nan_flags).unpack()
            bits = compare(levels.reshape(matrix.shape), None, False, self.signed)[0]
            return bits if matrix.scale is None else bits.scaled(matrix.scale)

        return self.memo(("flattened", rows), repack)

    def joined(self, others: Sequence[Any]) -> Operand:
        parts, xp = [self, *others], cuda.get_array_module(self.words)
        if not all(part.kind == self.kind and part.signed == self.signed for part in parts):
            return super().joined(others)
        words, flags = (
            xp.concatenate([p.words for p in parts]),
            xp.concatenate([p.nan_flags for p in parts]),
        )
        scaled = any(part.scale is not None for part in parts)
        scale = xp.concatenate([part.factor() for part in parts]) if scaled else None
        return BitMatrix(words, self.length, self.signed, scale, flags)

    def transposed(self) -> tuple[BitMatrix, Array]:
        """A NaN anywhere in a matrix spreads to all of it."""
        return self.memo("transposed", self._transposed), self.scale

    def _transposed(self) -> BitMatrix:
        *batch, rows, width = self.words.shape
        out = transposed_words(self._dense().reshape(math.prod(batch), rows, width))
        words = out.reshape(*batch, *out.shape[1:])[..., : self.length].swapaxes(-1, -2)
        flags = memory.empty((*batch, self.length), np.float32, words)
        flags[...] = (
            1
            if not rows or nan_flags.none_set(self.nan_flags)
            else self.nan_flags.max(axis=-1, keepdims=True)
        )
        return BitMatrix(words, rows, self.signed, None, flags)


def transposed_words(words: Array) -> Array:
    """Repack dense words (B, R, W) along R, as (B, ⌈R/32⌉, 32·W). Unused bits become columns too."""
    count, rows, width = words.shape
    out = memory.empty((count, word_count(rows), 32 * width), np.uint32, words)
    backend(words).transpose_bits(words, out)
    return out


@cuda.on_device_of_arguments
def pack(x: Array, *, zero: int = 1, signed: bool = True) -> BitMatrix:
    """Return the signs of `x`, a float array of shape (..., rows, K) with any strides, packed along K.

    Args:
        zero: The value of 0 and −0.0 alike: 1, or the alphabet's lower value.
        signed: Whether a negative element becomes −1 or 0. A positive one, however small, becomes 1.

    A NaN makes every product that uses its row NaN.
    """
    if not cuda.is_array(x) or x.dtype.kind != "f":
        raise TypeError(f"x must be a float array, got {getattr(x, 'dtype', type(x).__name__)}")
    if x.ndim < 2:
        raise ValueError(f"x must have shape (..., rows, K), got {x.shape}")
    if zero not in (1, -1 if signed else 0):
        raise ValueError(f"zero must be 1 or {-1 if signed else 0} when signed={signed}, got {zero!r}")
    if x.dtype.itemsize > 4:
        x = cuda.get_array_module(x).sign(x).astype(np.float32)  # a plain cast would turn tiny values into 0
    return compare(x, None, zero != 1, signed)[0]


def compare(
    x: Array, threshold: Array, strict: bool, signed: bool, with_mask: bool = False
) -> tuple[BitMatrix, Array]:
    """Pack x > threshold (≥ unless `strict`; None is 0) and, on request, the words of the mask |x| ≤ 1."""
    x, xp = working(x), cuda.get_array_module(x)
    rows, length = x.shape[:-1], x.shape[-1]
    if x.ndim == 2:
        stack = x[None]
    elif x.flags.c_contiguous:
        stack = x.reshape(1, math.prod(rows), length)
    else:  # keeping the first axis apart lets an NCHW image be read along its channels without a copy
        stack = x.reshape(rows[0], math.prod(rows[1:]), length)
    count, height, width = len(stack), stack.shape[1], word_count(length)
    words, flags = xp.empty((count, height, width), _WORD), xp.empty((count, height), _FLOAT)
    mask = xp.empty(words.shape, _WORD) if with_mask else None
    backend(x).pack(stack, threshold, strict, words, flags, mask)
    return BitMatrix(words.reshape(*rows, width), length, signed, None, flags.reshape(rows)), mask


def apply_mask(mask: Array, g: Array) -> Array:
    """Return `g`, which the caller gives up, with zeros where the mask from `compare` has them."""
    g, rows = dense(g), mask.shape[0] * mask.shape[1]
    backend(g).mask_gradient(mask.reshape(rows, mask.shape[2]), g.reshape(rows, g.shape[-1]))
    return g


def threshold_packer(threshold: np.ndarray, flip: np.ndarray, signed: bool) -> Callable[[Array], BitMatrix]:
    """Return what gives the bits (x ≥ threshold) XOR flip, on the CPU, of an x whose channels are last."""
    threshold = threshold.astype(np.float32)
    flips = to_words(flip) if flip.any() else None

    def packer(x: Array) -> BitMatrix:
        bits = compare(x, threshold, False, signed)[0]
        if flips is not None:
            bits.words ^= flips
        return bits

    return packer
