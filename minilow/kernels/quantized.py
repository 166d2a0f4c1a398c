"""The quantised tensor, of which BitMatrix, IntMatrix and BlockMatrix are the storage layouts."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import numpy as np

from minilow import cuda
from minilow.cuda import Array
from minilow.kernels.device.dispatch import family_of
from minilow.kernels.operand import Operand, OperandType, Span
from minilow.utils.arrays import broadcasts_to

Derived = TypeVar("Derived")
Matrix = TypeVar("Matrix", bound="QuantizedMatrix")


class QuantizedMatrix(Operand):
    """scale·(integers − zero): a matrix or a stack of them, contracted along its last axis, and read-only.

    Attributes:
        span: The least and the greatest integer that may occur. Narrow ones are faster on some CPUs.
        scale, zero: None, or float32 with an axis for each of (..., rows), of that length or of 1.
        nan_flags: The NaN flags, likewise: NaN for a row that held one, which no integer can, and else 1.
        edges, block_scale, row_edges: None, unless the scale changes along a row; see BlockMatrix.
    """

    __slots__ = ("_derived", "scale", "span", "nan_flags")
    _derived: dict[Hashable, Any]
    span: Span
    nan_flags: Array
    zero: Array = None
    edges: Array = None
    block_scale: Array = None
    row_edges: Array = None

    @property
    def like(self) -> Array:
        return self.nan_flags

    def describe(self) -> OperandType:
        scale = None if self.scale is None else self.scale.shape
        zero, halfway = None, False
        if self.zero is not None:
            zero = self.zero.shape
            halfway = self.zero.size == 1 and not cuda.on_gpu(self.zero) and self.zero.item() % 1 != 0
        edges = None if self.edges is None else tuple(self.edges.tolist())
        fields = self.kind, self.shape, family_of(self.nan_flags), self.span, scale, zero, halfway, edges
        return tuple.__new__(OperandType, fields)  # twice as quick as the class's own constructor

    def memo(self, key: Hashable, make: Callable[[], Derived]) -> Derived:
        """Return a layout or a sum of these values, which is worked out once."""
        if key not in self._derived:
            self._derived[key] = make()
        return self._derived[key]

    def with_scale(self: Matrix, scale: Array) -> Matrix:
        """Return the same integers under another `scale`."""
        raise NotImplementedError

    @cuda.on_device_of_arguments
    def scaled(self: Matrix, scale: Array) -> Matrix:
        """Return these values times `scale`: a number, or an array that broadcasts to (..., rows)."""
        scale = self._for_rows("scale", scale, self.nan_flags)
        return self.with_scale(scale if self.scale is None else scale * self.scale)

    def _for_rows(self, name: str, values: Array, like: Array) -> Array:
        """Return None, or the values as float32 on the device of `like`, with the axes of (..., rows)."""
        if values is None:
            return None
        rows = self.shape[:-1]
        if cuda.is_array(values):
            cuda.common_device(type(self).__name__, (like, values))
            values = values.astype(np.float32, copy=False)
        else:
            values = cuda.to_device(cuda.device_of(like), np.asarray(values, np.float32))
        if values.ndim and not broadcasts_to(values.shape, rows):
            raise ValueError(f"{name} must broadcast to the rows, {rows}, got shape {values.shape}")
        return values.reshape((1,) * (len(rows) - values.ndim) + values.shape)
