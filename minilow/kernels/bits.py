"""Matrices of one bit per element."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from minilow import cuda
from minilow.cuda import Array
from minilow.kernels.dispatch import backend
from minilow.kernels.layout import dense, working
from minilow.utils.arrays import broadcasts_to


def word_count(length: int) -> int:
    return -(-length // 32)


class BitMatrix:
    """A matrix, or a stack of them, packed along its last axis. `pack` makes one; treat it as read-only.

    Attributes:
        words: uint32, of shape (..., rows, ⌈length / 32⌉). Element k is bit k % 32 of word k // 32, and the
            unused bits are 0.
        length: The number of elements in a row.
        signed: A bit stands for −1 or +1 if this is true, else for 0 or 1.
        scale: None, or a float32 array that broadcasts to (..., rows) and multiplies those values.
    """

    __slots__ = ("_derived", "_taint", "length", "scale", "signed", "words")

    def __init__(
        self, words: Array, length: int, signed: bool = True, scale: Array = None, _taint: Array = None
    ) -> None:
        self.words, self.length, self.signed, self.scale = words, length, signed, scale
        # No bit can hold a NaN, so each row has a factor that is NaN if the row had one, else 1.
        self._taint = self._checked_ones() if _taint is None else _taint
        self._derived: dict[Any, Any] = {}

    def _checked_ones(self) -> Array:
        words, length = self.words, self.length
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

    @property
    def ndim(self) -> int:
        return self.words.ndim

    def __repr__(self) -> str:
        return f"BitMatrix(shape={self.shape}, signed={self.signed}, scaled={self.scale is not None})"

    def scaled(self, scale: Array) -> BitMatrix:
        """Return the same bits times `scale`: a number, or an array that broadcasts to (..., rows)."""
        xp, rows = cuda.get_array_module(self.words), self._taint.shape
        scale = (
            scale.astype(np.float32, copy=False) if cuda.is_array(scale) else xp.full((), scale, np.float32)
        )
        if not broadcasts_to(scale.shape, rows):
            raise ValueError(f"scale must broadcast to the rows, {rows}, got shape {scale.shape}")
        scale = scale.reshape((1,) * (len(rows) - scale.ndim) + scale.shape)
        scale = scale if self.scale is None else scale * self.scale
        return BitMatrix(self.words, self.length, self.signed, scale, self._taint)

    def unpack(self) -> Array:
        """Return the values as float32. A row that held a NaN is all NaN."""
        rows = self._taint.size
        out = cuda.get_array_module(self.words).empty((rows, self.length), np.float32)
        backend(out).unpack(
            self._dense().reshape(rows, self.words.shape[-1]), self.signed, self._factor().ravel(), out
        )
        return out.reshape(self.shape)

    def _dense(self) -> Array:
        return self.words if self.words.flags.c_contiguous else self.words.copy(order="C")

    def _factor(self) -> Array:
        """Return what multiplies each row: the scale, or NaN."""
        if self.scale is None:
            return dense(self._taint)
        return self._memo("factor", lambda: dense(self._taint * self.scale))

    def _unscaled(self) -> BitMatrix:
        return (
            self if self.scale is None else BitMatrix(self.words, self.length, self.signed, None, self._taint)
        )

    def _memo(self, key: Any, make: Callable[[], Any]) -> Any:
        """Return a layout or sum of these bits, which is worked out once."""
        if key not in self._derived:
            self._derived[key] = make()
        return self._derived[key]

    def _map_rows(self, change: Callable[[Array], Array]) -> BitMatrix:
        """Apply an indexing, reshaping or broadcasting of the leading axes; `change` keeps the last axis."""
        taint, scale = change(self._taint[..., None])[..., 0], self.scale
        if scale is not None and scale.size != 1:
            full = cuda.get_array_module(scale).broadcast_to(scale, self._taint.shape)
            scale = change(full[..., None])[..., 0]
        elif scale is not None:
            scale = scale.reshape((1,) * taint.ndim)
        return BitMatrix(change(self.words), self.length, self.signed, scale, taint)

    def _transposed(self) -> BitMatrix:
        """Swap the last two axes and drop the scale. A NaN anywhere in a matrix spreads to all of it."""
        *batch, rows, width = self.words.shape
        xp, count = cuda.get_array_module(self.words), math.prod(batch)
        out = xp.empty((count, word_count(rows), 32 * width), np.uint32)
        backend(self._taint).transpose_bits(self._dense().reshape(count, rows, width), out)
        words = out.reshape(*batch, *out.shape[1:])[..., : self.length].swapaxes(-1, -2)
        taint = xp.empty((*batch, self.length), np.float32)
        taint[...] = self._taint.max(axis=-1, keepdims=True) if rows else 1
        return BitMatrix(words, rows, self.signed, None, taint)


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
    *rows, length = x.shape
    # Keeping the first axis apart lets an NCHW image be read along its channels without a copy.
    stack = (1, math.prod(rows)) if len(rows) == 1 or x.flags.c_contiguous else (rows[0], math.prod(rows[1:]))
    words, taint = xp.empty((*stack, word_count(length)), np.uint32), xp.empty(stack, np.float32)
    mask = xp.empty(words.shape, np.uint32) if with_mask else None
    backend(x).pack(x.reshape(*stack, length), threshold, strict, words, taint, mask)
    return BitMatrix(words.reshape(*rows, words.shape[2]), length, signed, None, taint.reshape(rows)), mask


def apply_mask(mask: Array, g: Array) -> Array:
    """Return `g`, which the caller gives up, with zeros where the mask from `compare` has them."""
    g, rows = dense(g), mask.shape[0] * mask.shape[1]
    backend(g).mask_gradient(mask.reshape(rows, mask.shape[2]), g.reshape(rows, g.shape[-1]))
    return g


def values(operand: BitMatrix | Array) -> Array:
    """Return an operand as floats."""
    return operand.unpack() if isinstance(operand, BitMatrix) else operand


def map_rows(operand: BitMatrix | Array, change: Callable[[Array], Array]) -> Any:
    """Apply `change`, which keeps the last axis, to bits or to floats."""
    return operand._map_rows(change) if isinstance(operand, BitMatrix) else change(operand)


def reshape_rows(operand: BitMatrix | Array, *rows: int) -> Any:
    """Give the axes before the last the shape `rows`."""
    if not isinstance(operand, BitMatrix):
        return operand.reshape(*rows, operand.shape[-1])
    if rows == operand._taint.shape:
        return operand
    return operand._memo(rows, lambda: operand._map_rows(lambda x: x.reshape(*rows, x.shape[-1])))
