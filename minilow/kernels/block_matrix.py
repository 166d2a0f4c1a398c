"""Matrices of integers whose scale changes along the contracted axis, as in BFP and MX."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from minilow import cuda
from minilow.cuda import Array
from minilow.kernels.device import memory
from minilow.kernels.device.dispatch import backend
from minilow.kernels.device.uploads import indices
from minilow.kernels.integers import IntMatrix
from minilow.kernels.operand import FloatMatrix, Operand, Span

SHORTEST_BLOCK = 8  # with fewer terms to a scale, floats are faster


def even_edges(length: int, size: int) -> np.ndarray:
    """Return the edges of blocks of `size`, of which the last may be shorter."""
    edges = np.arange(0, length + size, size, dtype=np.int64)
    edges[-1] = length
    return edges


def repeated_edges(edges: np.ndarray, times: int) -> np.ndarray:
    """Return the edges of so many copies of an axis, one after the other."""
    return np.append(np.arange(times)[:, None] * edges[-1] + edges[:-1], times * edges[-1])


class BlockMatrix(IntMatrix):
    """Codes (..., rows, K) times the scales of their blocks. It has no `scale`, `zero` or NaN flags.

    Attributes:
        edges: On the host. Block j of each row is edges[j]:edges[j + 1].
        block_scale: (..., rows, blocks), with NaN for a block that is lost.
        row_edges: Likewise the runs of rows that have the same scales, or None if each has its own.
    """

    __slots__ = ("block_scale", "edges", "row_edges")

    def __init__(
        self,
        codes: Array,
        span: Span,
        block_scale: Array,
        edges: np.ndarray,
        row_edges: Any,
        nan_flags: Array,
    ) -> None:
        self.codes, self.span, self.scale, self.zero, self.nan_flags = codes, span, None, None, nan_flags
        self.block_scale, self.edges, self.row_edges, self._derived = block_scale, edges, row_edges, {}

    def __repr__(self) -> str:
        return f"BlockMatrix(shape={self.shape}, span={self.span}, blocks={len(self.edges) - 1})"

    def _with(self, codes: Array, block_scale: Array, edges: np.ndarray, row_edges: Any) -> BlockMatrix:
        nan_flags = self.nan_flags.reshape((1,) * (codes.ndim - 1))
        return BlockMatrix(codes, self.span, block_scale, edges, row_edges, nan_flags)

    def with_scale(self, scale: Array) -> BlockMatrix:
        if scale is None:
            return self
        row_edges = self.row_edges if scale.shape[-1] == 1 else None
        return self._with(self.codes, self.block_scale * scale[..., None], self.edges, row_edges)

    @cuda.on_device_of_arguments
    def unpack(self) -> Array:
        """Return the values as float32."""
        if self.row_edges is not None and self.codes.strides[-2] == 1 < self.codes.strides[-1]:
            return self._swapped().unpack().swapaxes(-1, -2)  # which reads the codes in order
        xp, rows = cuda.get_array_module(self.codes), math.prod(self.shape[:-1])
        codes = xp.ascontiguousarray(self.codes).reshape(rows, self.shape[-1]).view(np.uint8)
        scales = self.block_scale.reshape(rows, len(self.edges) - 1)
        out = memory.empty(codes.shape, np.float32, codes)
        backend(out).scale_codes(codes, self.span[0] < 0, indices(self.edges, out), scales, out)
        return out.reshape(self.shape)

    def map_rows(self, change: Callable[[Array], Array]) -> IntMatrix:
        return self._with(change(self.codes), change(self.block_scale), self.edges, None)

    def _reshaped(self, rows: tuple[int, ...]) -> IntMatrix:
        if rows == (1, *self.codes.shape[:-1]):
            codes, scales, nan_flags = self.codes[None], self.block_scale[None], self.nan_flags[None]
            return BlockMatrix(codes, self.span, scales, self.edges, self.row_edges, nan_flags)
        codes = self.codes.reshape(*rows, self.codes.shape[-1])
        times, rest = divmod(codes.shape[-2], self.codes.shape[-2] or 1)
        row_edges = None if rest else self.row_edges
        if row_edges is not None and times != 1:
            row_edges = repeated_edges(row_edges, times)
        return self._with(codes, self.block_scale.reshape(*rows, len(self.edges) - 1), self.edges, row_edges)

    def flattened(self, *rows: int) -> Operand:
        def make() -> IntMatrix:
            codes, scales = (x.reshape(*rows, math.prod(x.shape[1:])) for x in (self.codes, self.block_scale))
            return self._with(codes, scales, repeated_edges(self.edges, math.prod(self.shape[1:-1])), None)

        return self.memo(("flattened", rows), make)

    def joined(self, others: Sequence[Any]) -> Operand:
        parts, xp = [self, *others], cuda.get_array_module(self.codes)
        for x in others:
            alike = type(x) is BlockMatrix and x.span == self.span
            if not (alike and (x.edges is self.edges or np.array_equal(x.edges, self.edges))):
                return Operand.joined(self, others)
        row_edges = None
        if all(x.row_edges is not None for x in parts):
            steps = np.diff(np.concatenate([x.row_edges for x in parts]))  # which fall where a part ends
            row_edges = np.append(0, steps[steps > 0].cumsum())
        scales = xp.concatenate([x.block_scale for x in parts])
        return self._with(xp.concatenate([x.codes for x in parts]), scales, self.edges, row_edges)

    def transposed(self) -> tuple[Operand, Array]:
        """The runs of rows become the blocks. If they are short, the result is floats."""
        return self.memo("transposed", self._transposed)

    def _transposed(self) -> tuple[Operand, Array]:
        if self.row_edges is None or self.shape[-2] < SHORTEST_BLOCK * max(len(self.row_edges) - 1, 1):
            return FloatMatrix(self.unpack().swapaxes(-1, -2)), None
        return self._swapped(), None

    def _swapped(self) -> BlockMatrix:
        tiles = self.block_scale.take(indices(self.row_edges[:-1], self.codes), axis=-2)
        widths = self.edges[1:] - self.edges[:-1]
        if type(tiles) is np.ndarray:
            scales = tiles.repeat(widths, axis=-1)
        else:  # CuPy would upload the widths at every call
            scales = tiles.take(indices(np.arange(len(widths)).repeat(widths), tiles), axis=-1)
        return self._with(self.codes.swapaxes(-1, -2), scales.swapaxes(-1, -2), self.row_edges, self.edges)


def in_runs(x: IntMatrix, row_edges: np.ndarray) -> BlockMatrix:
    """Return a matrix with no zero, whose scale changes only at `row_edges`, in a form that transposes.

    A NaN anywhere spreads to all of it.
    """
    xp, (rows, length) = cuda.get_array_module(x.codes), x.shape
    factors = xp.broadcast_to(x.factor(), (rows,))
    scales = xp.where(xp.isnan(factors.max()), factors.max(), factors)[:, None]
    return BlockMatrix(x.codes, x.span, scales, even_edges(length, length), row_edges, xp.ones(1, np.float32))
