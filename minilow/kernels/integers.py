"""Matrices of integers of up to eight bits, with their scales."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from minilow import cuda
from minilow.cuda import Array
from minilow.kernels import nan_flags
from minilow.kernels.operand import FloatMatrix, Operand, Span
from minilow.kernels.quantized import QuantizedMatrix


class IntMatrix(QuantizedMatrix):
    """scale·(codes − zero): a matrix or a stack of them, contracted along its last axis, and read-only.

    Args:
        codes: int8 or uint8, of shape (..., rows, K) and any strides. It is not copied.
        scale: None, a number, or an array that broadcasts to (..., rows).
        zero: Likewise, the code that stands for 0: a whole or half number within the codes' dtype.
    """

    __slots__ = ("codes", "zero")
    kind = "integers"

    def __init__(self, codes: Array, scale: Array = None, zero: Array = None) -> None:
        if not cuda.is_array(codes) or codes.dtype not in (np.int8, np.uint8):
            raise TypeError(
                f"codes must be an int8 or uint8 array, got {getattr(codes, 'dtype', type(codes))}"
            )
        if codes.ndim < 2:
            raise ValueError(f"codes must have shape (..., rows, K), got {codes.shape}")
        self.codes = codes
        self._derived = {}
        self.scale = self._for_rows("scale", scale, codes)
        self.zero = self._for_rows("zero", zero, codes)
        self.nan_flags = self._for_rows("nan_flags", 1, codes)
        limits = np.iinfo(codes.dtype)
        ends = [0, *((int(codes.min()), int(codes.max())) if codes.size else ())]
        if self.zero is not None and self.zero.size:
            zero = cuda.to_cpu(self.zero)
            if not ((zero >= limits.min) & (zero <= limits.max) & (np.rint(2 * zero) == 2 * zero)).all():
                raise ValueError(f"zero must be whole or half numbers within {codes.dtype}, got {zero}")
            ends += [math.floor(zero.min()), math.ceil(zero.max())]
        self.span = min(ends), max(ends)

    @staticmethod
    def unchecked(codes: Array, span: Span, scale: Array, zero: Array, flags: Array) -> IntMatrix:
        """Make one from its attributes. `span` must hold 0, the codes and `zero`."""
        self = object.__new__(IntMatrix)
        self.codes, self.span, self.scale, self.zero, self.nan_flags = codes, span, scale, zero, flags
        self._derived = {}
        return self

    @property
    def shape(self) -> tuple[int, ...]:
        return self.codes.shape

    def __repr__(self) -> str:
        return f"IntMatrix(shape={self.shape}, span={self.span}, scaled={self.scale is not None})"

    def with_scale(self, scale: Array) -> IntMatrix:
        return self.unchecked(self.codes, self.span, scale, self.zero, self.nan_flags)

    def factor(self) -> Array:
        """Return what multiplies each row: the scale, or NaN."""
        return nan_flags.times(self.nan_flags, self.scale)

    def single_factor(self) -> Array:
        """Return, as (1, 1), the scale of a matrix that has only one; or NaN if any row held one."""
        scale = None if self.scale is None else self.scale.reshape(1, 1)
        return nan_flags.times(nan_flags.combined(self.nan_flags, 2), scale)

    @cuda.on_device_of_arguments
    def unpack(self) -> Array:
        """Return the values as float32. A row that held a NaN is all NaN."""
        values = self.codes.astype(np.float32)
        if self.zero is not None:
            values -= self.zero[..., None]
        values *= self.factor()[..., None]
        return values

    def _with_rows(self, codes: Array, change: Callable[[Array], Array]) -> IntMatrix:
        """Return `codes` under this matrix's scale, zero and flags, each of which `change` rearranges."""
        single = (1,) * (codes.ndim - 1)
        scale, zero, flags = [
            x if x is None else x.reshape(single) if x.size == 1 else change(x)
            for x in (self.scale, self.zero, self.nan_flags)
        ]
        return self.unchecked(codes, self.span, scale, zero, flags)

    def map_rows(self, change: Callable[[Array], Array]) -> IntMatrix:
        spread, column = cuda.get_array_module(self.codes).broadcast_to, (*self.shape[:-1], 1)
        return self._with_rows(change(self.codes), lambda x: change(spread(x[..., None], column))[..., 0])

    def reshape_rows(self, *rows: int) -> IntMatrix:
        if rows == self.shape[:-1]:
            return self
        return self.memo(rows, lambda: self._reshaped(rows))

    def _reshaped(self, rows: tuple[int, ...]) -> IntMatrix:
        if rows != (1, *self.shape[:-1]):
            if all(
                x is None or x.size == 1 or x.shape == self.shape[:-1]
                for x in (self.scale, self.zero, self.nan_flags)
            ):
                return self._with_rows(self.codes.reshape(*rows, self.shape[-1]), lambda x: x.reshape(rows))
            return self.map_rows(lambda x: x.reshape(*rows, x.shape[-1]))
        scale = None if self.scale is None else self.scale[None]  # a stack of one, as every product asks
        zero = None if self.zero is None else self.zero[None]
        return self.unchecked(self.codes[None], self.span, scale, zero, self.nan_flags[None])

    def flattened(self, *rows: int) -> Operand:
        if any(x is not None and x.size > len(x) for x in (self.scale, self.zero)):
            return super().flattened(*rows)

        def of_rows(x: Array) -> Array:
            return x.reshape(rows) if x.size == math.prod(rows) else x.reshape(*rows, -1).max(axis=-1)

        def make() -> IntMatrix:
            return self._with_rows(self.codes.reshape(*rows, math.prod(self.shape[1:])), of_rows)

        return self.memo(("flattened", rows), make)

    def joined(self, others: Sequence[Any]) -> Operand:
        parts, xp = [self, *others], cuda.get_array_module(self.codes)
        if not all(type(x) is IntMatrix and x.zero is None and x.span == self.span for x in parts):
            return super().joined(others)
        each = [(x.factor(), len(x.codes)) for x in parts]
        factors = xp.concatenate([f if len(f) == rows else f.repeat(rows) for f, rows in each])
        codes = xp.concatenate([x.codes for x in parts])
        return self.unchecked(codes, self.span, factors, None, xp.ones(1, np.float32))

    def transposed(self) -> tuple[Operand, Array]:
        """One scale for all rows stays in the result. A NaN anywhere in a matrix spreads to all of it."""
        return self.memo("transposed", self._transposed)

    def _transposed(self) -> tuple[Operand, Array]:
        if self.zero is not None and self.zero.shape[-1] != 1:
            return FloatMatrix(self.unpack().swapaxes(-1, -2)), None
        varies = self.scale is not None and self.scale.shape[-1] != 1
        kept, left_out = (None, self.scale) if varies else (self.scale, None)
        if self.nan_flags.size:
            flags = self.nan_flags.max(axis=-1, keepdims=True)
        else:
            flags = self._for_rows("nan_flags", 1, self.codes)
        return self.unchecked(self.codes.swapaxes(-1, -2), self.span, kept, self.zero, flags), left_out
