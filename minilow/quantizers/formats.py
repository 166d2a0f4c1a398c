"""Floating-point, block floating-point and microscaling formats."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from minilow import cuda, random
from minilow.core.configuration import config, using_config
from minilow.cuda import Array
from minilow.kernels.block_matrix import SHORTEST_BLOCK
from minilow.kernels.device.dispatch import backend
from minilow.kernels.integers import IntMatrix
from minilow.kernels.layout import memory_order
from minilow.kernels.number_format import Block, NumberFormat
from minilow.kernels.ops import formats
from minilow.kernels.ops.formats import Blocks
from minilow.kernels.reference import formats as kinds
from minilow.kernels.reference.formats import ROUNDINGS, SATURATE, STOCHASTIC, TO_INFINITY, Format
from minilow.quantizers.base import Quantizer, may_encode
from minilow.quantizers.levels import fixed_rule
from minilow.utils.arguments import choice, floating, integer, real

MAX_MANT_BITS = 52  # a code with its sign must be exact in float64
DEFAULT_TILE = 24

# Exponent bits, fraction bits, the largest value, and what lies beyond it.
_FLOATS = {
    "e5m2": (5, 2, 57344.0, TO_INFINITY),
    "e4m3": (4, 3, 448.0, SATURATE),
    "e4m3_ieee": (4, 3, 240.0, SATURATE),
    "e3m4": (3, 4, 30.0, SATURATE),
    "float16": (5, 10, 65504.0, TO_INFINITY),
    "bfloat16": (8, 7, (2 - 2**-7) * 2.0**127, TO_INFINITY),
}
# INT8, with its implied factor of 2⁻⁶, is spaced as a float with a single binade.
_MX_ELEMENTS = {
    "e5m2": (5, 2, 57344.0),
    "e4m3": (4, 3, 448.0),
    "e3m2": (3, 2, 28.0),
    "e2m3": (2, 3, 7.5),
    "e2m1": (2, 1, 6.0),
    "int8": (1, 6, 127 / 64),
}


def _least_step(exponent_bits: int, fraction_bits: int) -> int:
    """Return log₂ of the least subnormal."""
    return min(2 - 2 ** (exponent_bits - 1), 0) - fraction_bits


def _as_matrix(shape: tuple[int, ...]) -> tuple[int, int]:
    return math.prod(shape[:1]), math.prod(shape[1:])


def _key(format: Format) -> int:
    return random.next_key() if format.rounding == STOCHASTIC else 0


class BlockFormat(Quantizer):
    """What the three formats share: each describes its values and its blocks to one kernel."""

    def _format(self) -> Format:
        raise NotImplementedError

    def _blocks(self, shape: tuple[int, ...]) -> Blocks:
        raise NotImplementedError

    def _codes(self, shape: tuple[int, ...]) -> str | None:
        """Return whether the values are integers in 'tiles', or under one scale for each of their 'rows'."""
        return None

    def _current(self) -> Format:
        """Return the format, which rounds at random only in training."""
        format = self._format()
        return format._replace(rounding=0) if format.rounding == STOCHASTIC and not config.train else format

    def quantize(self, x: Array) -> Array:
        floating(x=x)
        format, blocks = self._current(), self._blocks(x.shape)
        one_block = blocks.height >= blocks.rows and blocks.width >= blocks.columns
        if x.flags.c_contiguous or format.rounding == STOCHASTIC or not one_block:
            return formats.round_to(x, format, blocks, _key(format))
        order = memory_order(x)  # no position matters, so the layout can stay
        return order.restore(formats.round_to(x.transpose(order.axes), format, blocks, 0), x.dtype)

    def encode(self, x: Array) -> IntMatrix | None:
        """Return BFP of up to 7 mantissa bits and MXINT8 as integers, where their blocks allow it."""
        floating(x=x)
        encoder = self._stack_encoder(x) if may_encode(self) else None
        return encoder and encoder(x)

    def _stack_encoder(self, like: Array) -> Callable[..., IntMatrix] | None:
        if like.ndim < 2 or like.itemsize > 4 or not (kind := self._codes(like.shape)):
            return None
        format, blocks = self._current(), self._blocks(like.shape)
        if min(blocks.width, blocks.columns) < (SHORTEST_BLOCK if kind == "tiles" else 1):
            return None
        place = cuda.get_array_module(like), cuda.device_of(like)
        encode = formats.encoder(
            formats.for_dtype(format, like.dtype), blocks, like.shape, kind == "tiles", *place
        )
        return lambda x, *stack: encode(x, _key(format), *stack)

    def make_rounder(self, like: Array) -> Callable[[Array, Array], None]:
        format = formats.for_dtype(self._current(), like.dtype)
        rows, columns, height, width = self._blocks(like.shape).simplified()
        kernel, shape = backend(like).round_blocks, (-1, rows, columns)
        return lambda x, out: kernel(
            x.reshape(shape), height, width, format, _key(format), out.reshape(shape)
        )

    def _to_codes(self, x: Array) -> dict[str, np.ndarray]:
        """Return host arrays that hold x as evaluation rounds it: 'codes' below 2**bits, and any scales."""
        x = cuda.to_cpu(x)
        with using_config("train", False):
            expected = self.quantize(x)
            arrays = formats.encode(x, self._current(), self._blocks(x.shape), self.bits)
        if not np.array_equal(self._from_codes(arrays).astype(x.dtype), expected):
            raise ValueError(f"x must round under {self!r} to values that its codes give in float32")
        return arrays

    def _from_codes(self, arrays: dict[str, np.ndarray]) -> np.ndarray:
        """Return the float32 values of what `_to_codes` made."""
        codes = arrays.get("codes")
        if not isinstance(codes, np.ndarray) or codes.dtype.kind != "u":
            raise ValueError(f"codes must be unsigned integers, got {getattr(codes, 'dtype', codes)}")
        return formats.decode(arrays, self._format(), self._blocks(codes.shape), self.bits)


class BFP(BlockFormat, name="BFP"):
    """Block floating point (Drumond et al. 2018): the values of a block share one exponent.

        e = ⌈log₂(max|v| + eps)⌉      Δ = 2^(e − mant_bits)      y = Δ·clamp(round(v/Δ), ±(2^mant_bits − 1))

    `mant_bits` leaves out the sign, so `bits` is one more. A block of zeros gives zeros, and a NaN or an
    infinity makes its block NaN. A maximum of exactly 2^e becomes 2^e − Δ, so quantising twice may differ
    from quantising once. The gradient passes straight through. Up to 7 bits, products run on the integer
    kernels, except with tiles that are smaller than 8 or lie over more than two axes.

    Args:
        blocks: Laid on x seen as a matrix (axis 0, the rest flattened; a vector is one column). 'sample' is
            each row, 'tile' is squares from the top left corner, and 'tensor' is all of it.
        tile: The side of a square, for 'tile' alone: 24 by default, and 0 for the whole tensor.
        rounding: 'rne' (to nearest, ties to even) or 'stochastic', which is 'rne' in evaluation.
    """

    _stored = ("mant_bits", "blocks", "tile", "rounding", "eps")

    def __init__(
        self,
        mant_bits: int,
        blocks: str = "sample",
        tile: int | None = None,
        rounding: str = "rne",
        eps: float = 1e-8,
    ) -> None:
        self.mant_bits = integer("mant_bits", mant_bits, 1, MAX_MANT_BITS)
        self.blocks = choice("blocks", blocks, ("sample", "tile", "tensor"))
        if blocks != "tile" and tile is not None:
            raise ValueError(f"tile goes with blocks='tile', got tile={tile!r} with blocks={blocks!r}")
        self.tile = integer("tile", DEFAULT_TILE if tile is None else tile, 0) if blocks == "tile" else None
        self.rounding = choice("rounding", rounding, ("rne", "stochastic"))
        self.eps = real("eps", eps, 0, 2**15)
        self.bits = self.mant_bits + 1
        self.granularity = "channel" if blocks == "sample" else "tensor"

    def _format(self) -> Format:
        m, rounding = self.mant_bits, ROUNDINGS.index(self.rounding)
        return Format(kinds.BFP_EXPONENT, rounding, m - 1, -m, 1 - 2.0**-m, SATURATE, False, self.eps)

    def _blocks(self, shape: tuple[int, ...]) -> Blocks:
        rows, columns = _as_matrix(shape)
        if self.tile:
            return Blocks(rows, columns, self.tile, self.tile)
        return Blocks(rows, columns, 1 if self.blocks == "sample" else rows, columns)

    def _codes(self, shape: tuple[int, ...]) -> str | None:
        # Tiles over several flattened axes do not follow the contracted one, which a layer may have moved.
        if self.bits > 8 or (self.tile and len(shape) > 2):
            return None
        return "tiles" if self.tile else "rows"

    def _number_format(self, dtype: DTypeLike) -> NumberFormat:
        top = 2**self.mant_bits - 1
        block: Block = "channel" if self.blocks == "sample" else "tensor"
        if self.tile:
            block = self.tile, self.tile
        return NumberFormat("integers", self.bits, -top, top, scale_from="exponent", block=block)


class Float(BlockFormat, name="Float"):
    """A narrow floating-point format with subnormals. x is rounded once, and NaN stays NaN.

        format      least normal   largest        beyond it
        e5m2        2⁻¹⁴           57344          infinity
        e4m3        2⁻⁶            448            saturates
        e4m3_ieee   2⁻⁶            240            saturates
        e3m4        2⁻²            30             saturates
        float16     2⁻¹⁴           65504          infinity
        bfloat16    2⁻¹²⁶          (2 − 2⁻⁷)·2¹²⁷   infinity

    A saturating format clamps infinities too. The others keep them, and overflow to them unless the rounding
    is towards zero on that side. `bits` includes the sign, and the gradient passes straight through.

    Args:
        format: One of those names, or (exponent bits, fraction bits) up to (8, 23), laid out as in IEEE 754.
        rounding: To nearest with ties to even ('rne'), away from zero ('rnaz') or towards it ('rntz'); 'rtz',
            'up' or 'down'; or 'stochastic', which is unbiased, and is 'rne' in evaluation.
        scaling: 'tensor' or 'channel' (each slice along axis 0) gives cast(S·x)/S with S = largest/max|x|, or
            with S = 1 if that is not a positive finite number.
        daz: Inputs below the least normal become zero before rounding.
    """

    _stored = ("format", "rounding", "scaling", "daz")

    def __init__(
        self,
        format: str | tuple[int, int],
        rounding: str = "rne",
        scaling: str | None = None,
        daz: bool = False,
    ) -> None:
        self.format: Any
        if isinstance(format, (tuple, list)) and len(format) == 2:
            self.format = (
                integer("exponent bits", format[0], 2, 8),
                integer("fraction bits", format[1], 0, 23),
            )
        else:
            self.format = choice("format", format, _FLOATS)
        self.rounding = choice("rounding", rounding, ROUNDINGS)
        self.scaling: Any = choice("scaling", scaling, (None, "tensor", "channel"))
        self.daz = bool(choice("daz", daz, (False, True)))
        self.bits = 1 + sum(self._layout()[:2])
        self.granularity = "tensor" if scaling == "tensor" else "channel"

    def _layout(self) -> tuple[int, int, float, int]:
        if isinstance(self.format, str):
            return _FLOATS[self.format]
        exponent, fraction = self.format
        return exponent, fraction, (2 - 2.0**-fraction) * 2.0 ** (2 ** (exponent - 1) - 1), TO_INFINITY

    def _format(self) -> Format:
        exponent, fraction, largest, overflow = self._layout()
        scaling, least = kinds.STRETCHED if self.scaling else kinds.UNSCALED, _least_step(exponent, fraction)
        return Format(scaling, ROUNDINGS.index(self.rounding), fraction, least, largest, overflow, self.daz)

    def _blocks(self, shape: tuple[int, ...]) -> Blocks:
        rows, columns = _as_matrix(shape)
        return Blocks(rows, columns, 1 if self.scaling == "channel" else rows, columns)

    def _number_format(self, dtype: DTypeLike) -> NumberFormat:
        largest = self._layout()[2]
        format = NumberFormat("floats", self.bits, -largest, largest, ROUNDINGS[fixed_rule(self.rounding)])
        return format._replace(scale_from="absmax", block=self.scaling) if self.scaling else format


class MX(BlockFormat, name="MX"):
    """The OCP Microscaling formats (version 1.0): runs of `block` narrow elements share a power of two.

        S = 2^(⌊log₂ max|x|⌋ − the element's largest exponent), within 2^±127      y = S·cast(x/S)

    The cast rounds ties to even and saturates. Blocks run along the last axis, or in a layer along the
    contracted one, and never from one row into the next. Zeros give zeros, and a NaN or an infinity makes its
    block NaN. `bits` is the element's width with its sign. The gradient passes straight through.

    Args:
        format: 'e5m2' or 'e4m3' (FP8), 'e3m2' or 'e2m3' (FP6), 'e2m1' (FP4), or 'int8' (up to ±127/64).
    """

    granularity = "channel"
    channels_at = -1
    _stored = ("format", "block")

    def __init__(self, format: str, block: int = 32) -> None:
        self.format, self.block = choice("format", format, _MX_ELEMENTS), integer("block", block, 1)
        exponent, fraction, _ = _MX_ELEMENTS[format]
        self.bits = 1 + exponent + fraction

    def _format(self) -> Format:
        exponent, fraction, largest = _MX_ELEMENTS[self.format]
        return Format(kinds.MX_EXPONENT, 0, fraction, _least_step(exponent, fraction), largest)

    def _blocks(self, shape: tuple[int, ...]) -> Blocks:
        return Blocks(math.prod(shape[:-1]), math.prod(shape[-1:]), 1, self.block)

    def _codes(self, shape: tuple[int, ...]) -> str | None:
        return "tiles" if self.format == "int8" else None

    def _number_format(self, dtype: DTypeLike) -> NumberFormat:
        top = _MX_ELEMENTS[self.format][2]
        return NumberFormat("floats", self.bits, -top, top, scale_from="exponent", block=(1, self.block))
