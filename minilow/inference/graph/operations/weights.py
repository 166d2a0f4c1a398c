"""Constants, among them weights that are stored at the width of their quantiser."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, cast

import numpy as np

from minilow.core.operation import Operation
from minilow.core.specs import ENCODED, FLOATS, Spec, checked_shape
from minilow.inference.graph.nodes import MAX_CONSTANT
from minilow.kernels.bits import BitMatrix
from minilow.kernels.block_matrix import BlockMatrix, even_edges
from minilow.kernels.integers import IntMatrix
from minilow.kernels.layout import move_axis
from minilow.kernels.operand import Operand
from minilow.kernels.reference import packed_codes
from minilow.kernels.reference.bits import to_words
from minilow.quantizers import stored
from minilow.quantizers.grouped import GROUPS
from minilow.utils.arguments import axis_index, choice, integer, require
from minilow.utils.arrays import plain
from minilow.utils.lengths import Shape

MAX_TABLE_BITS = 16
MAX_CODE_BITS = 32
STRIP_BITS = (2, 4, 8)
_ALPHABETS = {"signs": (-1, 1), "steps": (0, 1)}


def pack_codes(codes: np.ndarray, bits: int) -> np.ndarray:
    """Return unsigned integers as a stream of `bits` bits each, lowest bit first."""
    octets = codes.astype("<u4").reshape(-1, 1).view(np.uint8)
    return np.packbits(np.unpackbits(octets, axis=1, count=bits, bitorder="little"), bitorder="little")


def unpack_codes(stream: np.ndarray, bits: int, shape: Shape) -> np.ndarray:
    if 8 % bits == 0:  # many times as fast
        fields = [stream >> shift & 2**bits - 1 for shift in range(0, 8, bits)]
        return np.stack(fields, axis=1).ravel()[: math.prod(shape)].reshape(shape)
    digits = np.unpackbits(stream, count=math.prod(shape) * bits, bitorder="little").reshape(-1, bits)
    octets = np.zeros((len(digits), 1 if bits <= 8 else 2 if bits <= 16 else 4), np.uint8)
    octets[:, : -(-bits // 8)] = np.packbits(digits, axis=1, bitorder="little")
    return octets.view(f"<u{octets.shape[1]}").reshape(shape)


def check_array(name: str, array: np.ndarray | None, dtype: str, shape: Shape) -> None:
    """Raise unless an array of a file has this dtype and shape."""
    if array is None:
        raise ValueError(f"the array {name!r} is missing")
    require(
        array.dtype == dtype and array.shape == shape,
        f"{name} must be {dtype} of shape {shape}, got {array.dtype} of shape {array.shape}",
    )


def check_stream(codes: np.ndarray | None, shape: Shape, bits: int) -> None:
    check_array("codes", codes, "uint8", (-(-math.prod(shape) * bits // 8),))


class ConstantOperation(Operation):
    """An operation with no inputs."""

    def decode(self) -> Any:
        """Return its value."""
        raise NotImplementedError

    def prepare(self) -> Callable[[], Any]:
        return self.decode


@dataclass(eq=False)
class PlainArray(ConstantOperation, name="Constant"):
    array_names = ("value",)
    value: np.ndarray

    def infer(self) -> Spec:
        checked_shape([n or 1 for n in self.value.shape], MAX_CONSTANT)
        return Spec(self.value.shape, self.value.dtype.name)

    def decode(self) -> np.ndarray:
        return plain(self.value)


@dataclass(eq=False)
class NarrowWeight(ConstantOperation):
    """A weight whose `codes` are a stream of a few bits for each element."""

    shape: Shape
    codes: np.ndarray

    def checked_shape(self, bits: int) -> Shape:
        shape = checked_shape(self.shape, MAX_CONSTANT)
        check_stream(self.codes, shape, bits)
        return shape


@dataclass(eq=False)
class TableWeight(NarrowWeight, name="TableWeight"):
    """Floats, as indices into one table or into one for each row."""

    array_names = ("codes", "table")
    dtype: str
    bits: int
    table: np.ndarray

    def infer(self) -> Spec:
        shape = self.checked_shape(integer("bits", self.bits, 1, MAX_TABLE_BITS))
        rows = 1 if len(self.table) == 1 else shape[0]
        check_array("table", self.table, choice("dtype", self.dtype, FLOATS), (rows, 2**self.bits))
        return Spec(shape, self.dtype)

    def decode(self) -> np.ndarray:
        codes = unpack_codes(self.codes, self.bits, self.shape).reshape(len(self.table), -1)
        return np.take_along_axis(self.table, codes, axis=1).reshape(self.shape)


@dataclass(eq=False)
class CodedWeight(NarrowWeight, name="CodedWeight"):
    """Floats, in the encoding of a described floating-point or block format."""

    array_names = ("codes", "scales", "exponents")
    dtype: str
    quantizer: dict[str, Any]
    axis: int
    scales: np.ndarray | None = None
    exponents: np.ndarray | None = None

    def infer(self) -> Spec:
        shape = self.checked_shape(integer("bits", stored.rebuild(self.quantizer).bits, 1, MAX_CODE_BITS))
        choice("dtype", self.dtype, FLOATS)
        axis_index(self.axis, len(shape))
        require(self.decode().shape == shape, "the scales do not fit the codes")
        return Spec(shape, self.dtype)

    def decode(self) -> np.ndarray:
        quantizer = stored.rebuild(self.quantizer)
        arrays = {name: x for name in self.array_names if (x := getattr(self, name)) is not None}
        arrays["codes"] = unpack_codes(self.codes, quantizer.bits, self.shape)
        with np.errstate(all="ignore"):
            return np.ascontiguousarray(stored.from_codes(quantizer, arrays, self.axis), self.dtype)


@dataclass(eq=False)
class IntegerWeight(ConstantOperation, name="IntegerWeight"):
    """A weight that stays in integers or bits: scale·(codes − zero), summed along `axis`.

    `span` is the codes' range, or 'signs' or 'steps' for bits. With a `block` of (rows, columns), each block
    has a power of two for its scale, or one of the float16 `scales`. In place of the stream `codes`, a matrix
    may have `strips`, the layout of `dot_packed`, which then needs no second copy.
    """

    array_names = ("codes", "strips", "scale", "zero", "exponents", "scales")
    shape: Shape
    axis: int
    bits: int
    span: Any
    block: Any
    codes: Any = None
    strips: Any = None
    scale: np.ndarray | None = None
    zero: np.ndarray | None = None
    exponents: np.ndarray | None = None
    scales: np.ndarray | None = None

    @property
    def range(self) -> tuple[int, int]:
        """The least and the greatest code."""
        if isinstance(self.span, str):
            return _ALPHABETS[choice("span", self.span, _ALPHABETS)]
        return tuple(self.span)

    @property
    def scales_by_output(self) -> bool:
        """Whether it has at most one scale and one zero point for each slice along axis 0."""
        vectors = [array for array in (self.scale, self.zero) if array is not None]
        return self.block is None and all(array.size == len(array) for array in vectors)

    @property
    def fits_strips(self) -> bool:
        """Whether it is a matrix of signed integers that `dot_packed` can take."""
        is_signed = not isinstance(self.span, str) and self.range[0] < 0 and self.zero is None
        is_matrix = len(self.shape) == 2 and self.axis == 1 and self.shape[1] <= packed_codes.MAX_TERMS
        has_groups = self.scales is not None and self.block[1] in GROUPS
        return is_signed and is_matrix and (self.block is None or has_groups)

    def as_strips(self) -> tuple[np.ndarray, packed_codes.Format]:
        """Return the strips and their format. A width such as 3 bits takes the next one of STRIP_BITS."""
        bits, low = min(n for n in STRIP_BITS if n >= self.bits), self.range[0]
        if self.strips is not None:
            return self.strips, (bits, 1, low)
        return packed_codes.pack_fields(self.integers().view(np.uint8) + np.uint8(-low), bits), (bits, 1, low)

    def integers(self) -> np.ndarray:
        """Return the codes in the weight's own shape: two's complement if the range has negative ones."""
        if self.strips is not None:
            fields = packed_codes.unpack_fields(self.strips, self.bits)[: self.shape[0], : self.shape[1]]
            return (fields - np.uint8(-self.range[0])).view(np.int8)
        codes, spare = unpack_codes(self.codes, self.bits, self.shape), 8 - self.bits
        if self.span == "signs":
            return 2 * codes.view(np.int8) - 1
        return (codes << spare).view(np.int8) >> spare if self.range[0] else codes

    def infer(self) -> Spec:
        shape = checked_shape(self.shape, MAX_CONSTANT)
        integer("bits", self.bits, 1, 8)
        require(len(shape) > 1, f"the weight must have two axes or more, got shape {shape}")
        axis = integer("axis", self.axis, 0, len(shape) - 1)
        low, high = self.range
        if isinstance(self.span, str):
            require(
                self.bits == 1 and self.zero is self.block is None,
                "bits take one bit each, and only a scale",
            )
        else:
            integer("the span's start", low, -(2 ** (self.bits - 1)), 0)
            integer("the span's end", high, 0, 2 ** (self.bits - bool(low)) - 1)
        self._check_scales(shape[:axis] + shape[axis + 1 :], shape[axis])
        require(self._is_in_range(shape), f"the codes must be from {low} to {high}")
        return Spec(shape, ENCODED, axis)

    def _is_in_range(self, shape: Shape) -> bool:
        low, high = self.range
        if self.strips is None:
            check_stream(self.codes, shape, self.bits)
            codes = self.integers()
            return low <= codes.min() and codes.max() <= high
        require(self.codes is None and self.fits_strips and self.bits in STRIP_BITS, "it cannot have strips")
        check_array("strips", self.strips, "uint32", (-(-shape[0] // 16), self.bits * -(-shape[1] // 32), 16))
        if high - low == 2**self.bits - 1:
            return True
        # A byte's greatest value has its greatest top field, so the others are moved up in turn.
        octets = self.strips.reshape(-1).view(np.uint8)
        pieces = (octets[start : start + 2**18] for start in range(0, len(octets), 2**18))
        tops = ((piece * np.uint8(2**shift)).max() for piece in pieces for shift in range(0, 8, self.bits))
        return max(tops) >> 8 - self.bits <= high - low

    def _check_scales(self, rows: Shape, length: int) -> None:
        for name, array in ("scale", self.scale), ("zero", self.zero):
            if array is not None:
                broadcasting = tuple(1 if m == 1 else n for m, n in zip((*array.shape, *rows), rows))
                check_array(name, array, "float32", broadcasting)
                require(np.isfinite(array).all(), f"{name} must be finite")
        if self.zero is not None:
            low, high = self.range
            fits = (low <= self.zero) & (self.zero <= high) & (self.zero % 0.5 == 0)
            require(fits.all(), f"zero must be whole or half numbers from {low} to {high}")
        if self.block is self.exponents is self.scales is None:
            return
        height, width = checked_shape(self.block, max(math.prod(self.shape), *GROUPS))
        require(self.scale is self.zero is None, "blocks take exponents, and no scale or zero")
        if self.scales is not None:
            require(
                height == 1 and self.exponents is None, "scales go with blocks of one row, and no exponents"
            )
            check_array("scales", self.scales, "float16", (*rows, -(-length // width)))
            require((self.scales.view(np.uint16) & 0x7FFF).max() < 0x7C00, "scales must be finite")
            return
        exponents: Any = self.exponents
        check_array(
            "exponents", exponents, "int16", (*rows[:-1], -(-rows[-1] // height), -(-length // width))
        )
        require(exponents.min() >= -149 and exponents.max() <= 127, "the exponents must be from -149 to 127")

    def decode(self) -> Operand:
        codes = np.ascontiguousarray(move_axis(self.integers(), self.axis, -1))
        *_, rows, length = codes.shape
        if isinstance(self.span, str):
            return BitMatrix(to_words(codes > 0), length, self.span == "signs", self.scale)
        no_nan = np.ones([1] * (codes.ndim - 1), np.float32)
        if self.block is None:
            return IntMatrix.unchecked(codes, self.range, self.scale, self.zero, no_nan)
        height, width = self.block
        if self.scales is not None:
            scales = self.scales.astype(np.float32)
        else:
            scales = np.ldexp(np.float32(1), cast(np.ndarray, self.exponents))
            scales = scales.take(np.arange(rows) // height, axis=-2)
        return BlockMatrix(codes, self.range, scales, even_edges(length, width), None, no_nan)
