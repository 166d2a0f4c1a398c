"""Rounding of arrays of any layout and float dtype to a number format, and the codes of the results."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from minilow.cuda import Array
from minilow.kernels.block_matrix import BlockMatrix, even_edges
from minilow.kernels.device import memory
from minilow.kernels.device.caches import cached
from minilow.kernels.device.dispatch import backend
from minilow.kernels.integers import IntMatrix
from minilow.kernels.layout import dense
from minilow.kernels.reference import formats as reference
from minilow.kernels.reference.formats import STAY_FINITE, STRETCHED, UNSCALED, Format

_FLOAT, _BYTE, _CODE = np.dtype(np.float32), np.dtype(np.uint8), np.dtype(np.int8)
_HALF_MAX = 65504.0
_HALF_TOP = 15  # the exponent of that


class Blocks(NamedTuple):
    """An array seen in C order as a matrix of rows × columns, under blocks of height × width."""

    rows: int
    columns: int
    height: int
    width: int

    def simplified(self) -> Blocks:
        """Return the same blocks, as runs of one long row where they span whole rows."""
        rows, columns, height, width = self
        if width >= columns:
            return Blocks(1, rows * columns, 1, max(min(height, rows) * columns, 1))
        return Blocks(rows, columns, max(min(height, rows), 1), width)


def round_to(x: Array, format: Format, blocks: Blocks, key: int) -> Array:
    """Return x rounded, in C order."""
    rows, columns, height, width = blocks.simplified()
    values = dense(x).reshape(1, rows, columns)
    out = memory.empty(values.shape, values.dtype, x)
    backend(values).round_blocks(values, height, width, for_dtype(format, x.dtype), key, out)
    return out.astype(x.dtype, copy=False).reshape(x.shape)


@cached  # a small layer would spend as long on this as on the rounding
def encoder(
    format: Format, blocks: Blocks, shape: tuple[int, ...], tiled: bool, xp: Any, device: int
) -> Callable[..., IntMatrix]:
    """Return a function `(x, key, *stack)` that rounds a stack of arrays of this shape to integer codes.

    If `tiled`, the matrix of `blocks` has the last axis as its columns. Otherwise a block is one of its rows,
    or all of them.
    """
    rows, columns, height, width = blocks if tiled or blocks.height < 2 else blocks.simplified()
    height, width = max(min(height, rows), 1), min(width, columns)
    edges, row_edges = even_edges(columns, width), even_edges(rows, height) if height > 1 else None
    across, top = len(edges) - 1, int(math.ldexp(format.largest, -format.least))
    of_steps, span = (*shape[:-1], across) if tiled else (rows, *[1] * (len(shape) - 2)), (-top, top)
    ones = [xp.ones((1,) * (len(shape) - 1 + stacked), _FLOAT) for stacked in (0, 1)]

    def encode(x: Array, key: int, *stack: int) -> IntMatrix:
        count, x = stack[0] if stack else 1, dense(x)
        codes = memory.empty((count, rows, columns), _BYTE, x)
        steps = xp.empty((count, rows, across), _FLOAT)
        backend(x).encode_blocks(x.reshape(codes.shape), height, width, format, key, codes, steps)
        codes, steps = codes.view(_CODE).reshape(stack + shape), steps.reshape(stack + of_steps)
        if tiled:
            return BlockMatrix(codes, span, steps, edges, row_edges, ones[len(stack)])
        return IntMatrix.unchecked(codes, span, steps, None, ones[len(stack)])

    return encode


def for_dtype(format: Format, dtype: np.dtype) -> Format:
    """Return the format that keeps the rounded values within `dtype`."""
    if dtype.itemsize > 2:
        return format
    if format.scaling == UNSCALED and format.largest > _HALF_MAX:  # it would round up past float16's range
        step = 2.0 ** (_HALF_TOP - format.fraction)
        return format._replace(largest=_HALF_MAX // step * step, overflow=STAY_FINITE)
    return format._replace(half=True)


def encode(x: np.ndarray, format: Format, blocks: Blocks, bits: int) -> dict[str, np.ndarray]:
    """Return the 'codes' of finite x once rounded, and the blocks' 'exponents' or 'scales' if there are any.

    A code is a sign bit above the rank of the magnitude, which is IEEE's layout for a floating-point format.
    """
    rows, columns, height, width = blocks.simplified()
    values, format = dense(x).reshape(1, rows, columns), for_dtype(format, x.dtype)
    peaks, shift, arrays = reference.block_absmax(values, height, width), 0, {}
    with np.errstate(all="ignore"):
        if format.scaling == STRETCHED:
            factors = reference.stretch_factors(peaks, format)[0]
            arrays["scales"] = factors.ravel().astype(np.float32)
            values = values * reference.spread(factors, height, width, values.shape)
            format = format._replace(overflow=reference.SATURATE)
        elif format.scaling != UNSCALED:
            exponents = reference.shared_exponents(peaks, format)
            arrays["exponents"] = exponents.ravel().astype(
                np.int8 if (abs(exponents) < 128).all() else np.int16
            )
            shift = reference.spread(exponents, height, width, values.shape)
        y = reference.to_grid(values, shift, format, None)
    if not (np.isfinite(x).all() and np.isfinite(y).all()):
        raise ValueError("x must be finite, and stay so when it is rounded, to be stored as codes")
    codes = _ranks(np.ldexp(abs(y), -shift), format) | np.signbit(y).astype(np.int64) << (bits - 1)
    return {"codes": codes.astype(np.min_scalar_type(2**bits - 1)).reshape(x.shape), **arrays}


def _ranks(sizes: np.ndarray, format: Format) -> np.ndarray:
    steps = reference.step_exponents(sizes, 0, format).astype(np.int64)
    return ((steps - format.least) << format.fraction) + np.ldexp(sizes, -steps).astype(np.int64)


def decode(arrays: dict[str, np.ndarray], format: Format, blocks: Blocks, bits: int) -> np.ndarray:
    """Undo `encode`, giving float32. `arrays` has unsigned 'codes' of the size that `blocks` describes."""
    rows, columns, height, width = blocks.simplified()
    extra = {UNSCALED: [], STRETCHED: ["scales"]}.get(format.scaling, ["exponents"])
    if sorted(arrays) != ["codes", *extra]:
        raise ValueError(f"the arrays must be {['codes', *extra]}, got {sorted(arrays)}")
    codes = arrays["codes"].astype(np.int64).reshape(1, rows, columns)
    signs, ranks = np.divmod(codes, 2 ** (bits - 1))
    if (signs >> 1).any() or (ranks > _ranks(np.array(format.largest), format)).any():
        raise ValueError(
            f"codes must be those of finite {bits}-bit values, got up to {arrays['codes'].max()}"
        )
    binades = np.maximum((ranks >> format.fraction) - 1, 0)
    y = np.ldexp((ranks - (binades << format.fraction)).astype(np.float64), binades + format.least)
    y = np.where(signs, -y, y)
    for name in extra:
        shape, values = (1, -(-rows // height), -(-columns // width)), arrays[name]
        scales = name == "scales"
        if values.shape != (math.prod(shape),) or values.dtype.char not in ("f" if scales else "bh"):
            raise ValueError(
                f"{name} must be {'float32' if scales else 'int8 or int16'} of shape ({math.prod(shape)},), "
                f"got {values.dtype} of shape {values.shape}"
            )
        if scales and not (np.isfinite(values) & (values > 0)).all():
            raise ValueError("scales must be positive and finite")
        each = reference.spread(values.reshape(shape), height, width, codes.shape)
        with np.errstate(over="ignore"):
            y = reference.unstretched(y, each) if scales else np.ldexp(y, each).astype(np.float32)
        if not np.isfinite(y).all():
            raise ValueError(f"exponents must keep the values within float32, got up to {values.max()}")
    return y.astype(np.float32).reshape(arrays["codes"].shape)
