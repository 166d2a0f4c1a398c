"""The quantising operators, and `Rounding`, which describes all those that have fixed integer levels."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

import minilow.functions as F
from minilow.core.variable import Variable
from minilow.interchange.importing.operators.elementwise import cast
from minilow.interchange.importing.operators.tools import beside, peek
from minilow.interchange.onnx.qonnx import MODES
from minilow.kernels.operand import Span
from minilow.quantizers import Fixed, Float, MinMax, Sign
from minilow.quantizers.levels import MAX_BITS, span_of, width_of
from minilow.utils.arguments import axis_index, choice, require

_ROUNDINGS = {mode: rounding for rounding, mode in MODES.items()} | {"HALF_EVEN": "rne"}
# By ONNX's numbers. NumPy lacks the types of 2 and 4 bits, so they go by their names.
_INTEGERS = {2: "uint8", 3: "int8", 4: "uint16", 5: "int16", 21: "uint4", 22: "int4", 25: "uint2", 26: "int2"}


@dataclasses.dataclass(frozen=True, eq=False)
class Rounding:
    """step·(clamp(round(x/step + zero), *span) − zero), or with no span step·sign(x), where sign(0) = 1.

    Attributes:
        step, zero: float32 arrays of one shape, which broadcasts to x.
        rounds_first: Whether `zero` is added after the rounding, as ONNX does and QONNX does not.
        dtype: With one, the result is the clamped integers themselves, as that of QuantizeLinear is.
    """

    step: np.ndarray
    zero: np.ndarray
    span: Span | None
    mode: str = "rne"
    rounds_first: bool = False
    dtype: np.dtype | None = None

    @property
    def is_uniform(self) -> bool:
        return not self.step.ndim

    def has_grid(self, step: np.ndarray, zero: np.ndarray) -> bool:
        return np.array_equal(self.step, step) and np.array_equal(self.zero, zero)

    def __call__(self, x: Variable) -> Variable:
        step, zero = (beside(each.astype(x.dtype), x) for each in (self.step, self.zero))
        if self.span is None:
            return Sign()(x) * step
        v = F.cast(x / step, np.promote_types(x.dtype, np.float32))
        zero = beside(self.zero.astype(v.dtype), x)
        if self.rounds_first and self.is_uniform:  # clamping first spares the test for large floats
            n = whole(F.clip(v, *(end - self.zero.item() for end in self.span)), self.mode, self.span) + zero
        elif self.rounds_first:
            n = F.clip(whole(v, self.mode) + zero, *self.span)
        else:
            n = whole(F.clip(v + zero if self.zero.any() else v, *self.span), self.mode, self.span)
        return n.astype(self.dtype) if self.dtype else F.cast(n - zero, x.dtype) * step


def whole(x: Variable, mode: str, span: Span | None = None) -> Variable:
    """Round x, which may be known to lie within `span`. The gradient passes."""
    rounded = Fixed(MAX_BITS, 0, rounding=mode)(x)
    if span and width_of(span) < MAX_BITS:
        return rounded
    return F.where(abs(x) < 2 ** (MAX_BITS - 1) - 1, rounded, x)  # larger floats are whole


def grid(step: Any, zero: Any) -> tuple[np.ndarray, np.ndarray]:
    """Return steps and zero points as a Rounding holds them, which is with no axes if all are alike."""
    step, zero = np.broadcast_arrays(np.asarray(step).astype(np.float32), np.asarray(zero).astype(np.float32))
    if np.ptp(step) or np.ptp(zero):
        return step, zero
    return np.array(step.flat[0]), np.array(zero.flat[0])


def is_usable(step: np.ndarray) -> bool:
    return bool((step >= np.finfo(np.float32).tiny).all() and np.isfinite(step).all())


def _checked_grid(step: Any, zero: Any) -> tuple[np.ndarray, np.ndarray]:
    step, zero = grid(step, zero)
    require(is_usable(step), f"its scale must be positive, got {step.min()}")
    return step, zero


def _bits(width: np.ndarray) -> int:
    require(width.size == 1, "it must have one bit width")
    require(width.item() in range(1, 65), f"its bit width must be from 1 to 64, got {width.item()}")
    return int(width.item())


def _mode(rounding_mode: str) -> str:
    return _ROUNDINGS[choice("rounding_mode", rounding_mode.upper(), _ROUNDINGS)]


def _span(width: np.ndarray, signed: int, narrow: int) -> Span:
    low, high = span_of(_bits(width), bool(signed), bool(narrow))
    return low, high - bool(narrow and not signed)


def of_bipolar_quant(scale: np.ndarray) -> Rounding:
    return Rounding(*_checked_grid(scale, 0), None)


def of_quant(
    scale: np.ndarray,
    zero: np.ndarray,
    width: np.ndarray,
    *,
    signed: int = 1,
    narrow: int = 0,
    rounding_mode: str = "ROUND",
) -> Rounding:
    if signed and _bits(width) == 1:
        require(not zero.any(), "a signed bit must have a zero point of 0")
        return of_bipolar_quant(scale)
    return Rounding(*_checked_grid(scale, zero), _span(width, signed, narrow), _mode(rounding_mode))


def spread(values: Any, shape: Sequence[int], axis: int, block_size: int) -> Any:
    """Make the scales or zero points of QuantizeLinear or its inverse broadcast to `shape`."""
    if values.size == 1:
        return values.reshape(())
    axis = axis_index(axis, len(shape))
    if block_size:
        return values[(*[slice(None)] * axis, np.arange(shape[axis]) // block_size)]
    require(values.size == peek(shape[axis]), f"it has {values.size} scales for axis {axis} of shape {shape}")
    return values.reshape(-1, *[1] * (len(shape) - 1 - axis))


def span_of_type(name: str) -> Span:
    require(name in _INTEGERS.values(), f"it must quantise to integers of at most 16 bits, got {name}")
    return span_of(int(name.lstrip("uint")), name.startswith("int"))


def of_quantize_linear(
    shape: Sequence[int],
    scale: np.ndarray,
    zero: np.ndarray | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    saturate: int = 1,
    output_dtype: int = 0,
    precision: int = 0,
) -> Rounding:
    """Integers of under 8 bits are held in bytes."""
    choice("precision", precision, (0, 1))
    name = (
        _INTEGERS.get(output_dtype or 2, f"ONNX's type {output_dtype}") if zero is None else zero.dtype.name
    )
    span = span_of_type(name)
    zero = np.zeros(()) if zero is None else zero
    step, zero = _checked_grid(*(spread(each, shape, axis, block_size) for each in (scale, zero)))
    return Rounding(step, zero, span, "rne", True, np.min_scalar_type(span[0] or span[1]))


def _dequantize_linear(
    x: Variable,
    scale: Variable,
    zero: Variable | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Variable:
    y = x.astype(np.float32)
    if zero is not None:
        y = y - spread(zero, x.shape, axis, block_size).astype(np.float32)
    y = y * F.cast(spread(scale, x.shape, axis, block_size), np.float32)
    return cast(y, to=output_dtype) if output_dtype else F.cast(y, scale.dtype)


def _dynamic_quantize_linear(x: Variable) -> tuple[Variable, Variable, Variable]:
    least = F.clip(x.min(), None, 0)
    extent = F.clip(x.max(), 0, None) - least
    step = F.where(extent > 0, extent / 255, extent + 1)
    zero = whole(-least / step, "rne", (0, 255))
    return (
        F.clip(whole(x / step, "rne", (-255, 255)) + zero, 0, 255).astype(np.uint8),
        step,
        zero.astype(np.uint8),
    )


def _trunc(
    x: Variable,
    scale: np.ndarray,
    zero: np.ndarray,
    width: np.ndarray,
    *out: np.ndarray,
    signed: int = 1,
    narrow: int = 0,
    rounding_mode: str = "FLOOR",
) -> Variable:
    """`out` is the new width, after the new scale in the operator's second version."""
    given, mode = span_of(_bits(width) + 1, True), _mode(rounding_mode)
    step, offset = beside(scale, x), beside(zero, x)
    n = whole(x / step + offset, "rne", given)
    if len(out) == 1:
        return (whole(n / 2.0 ** (_bits(width) - _bits(out[0])), mode, given) - offset) * step
    shift, span = beside(np.exp2(np.rint(np.log2(out[0] / scale))), x), _span(out[1], signed, narrow)
    return (whole(F.clip(n / shift, *span), mode, span) - offset / shift) * beside(out[0], x)


def _float_quant(
    x: Variable,
    scale: np.ndarray,
    exponent_bits: np.ndarray,
    fraction_bits: np.ndarray,
    bias: np.ndarray,
    largest: np.ndarray,
    *,
    rounding_mode: str = "ROUND",
    saturation: int = 1,
    has_inf: int = 0,
    has_nan: int = 0,
    has_subnormal: int = 0,
) -> Variable:
    """`Q.Float` rounds it, with one more exponent bit and after a shift that lines the subnormals up."""
    choice("saturation", saturation, (1,))
    exponent, fraction = _bits(exponent_bits), int(fraction_bits.item())
    require(exponent < 7, f"it must have at most 6 exponent bits, got {exponent}")
    top = min(largest.item(), (2 - 2.0**-fraction) * 2.0 ** (2**exponent - 1 - bias.item()))
    shift = 2.0 ** (1 + bias.item() - 2**exponent)
    step = beside(scale, x)
    rounded = Float((exponent + 1, fraction), _mode(rounding_mode))(x / step * shift) / shift
    return F.clip(rounded, -top, top) * step


def _thresholds_passed(x: Variable, thresholds: Variable, *, data_layout: str = "") -> Variable:
    """Count the thresholds (channels or 1, count) that each value reaches."""
    layout = data_layout or ("NWC" if x.ndim == 3 else "NC")
    shape = -1, *[1] * (x.ndim - 1 - max(layout.find("C"), 1))
    return sum((x >= column.reshape(shape)).astype(x.dtype) for column in F.separate(thresholds, 1))  # type: ignore[return-value]


OPERATORS: dict[str, Callable[..., Any]] = {
    "QuantizeLinear": lambda x, *levels, **settings: of_quantize_linear(x.shape, *levels, **settings)(x),
    "DequantizeLinear": _dequantize_linear,
    "DynamicQuantizeLinear": _dynamic_quantize_linear,
    "Trunc": _trunc,
    "FloatQuant": _float_quant,
    "minilow.Thresholds": _thresholds_passed,
    "minilow.Rounding": lambda x, rounding: rounding(x),
    "minilow.MinMax": lambda x: MinMax()(x),
}
