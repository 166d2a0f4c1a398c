"""The quantising operators. They only note their levels, which a product takes as its precision."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np

import minilow.functions as F
from minilow.core.variable import Variable, as_variable
from minilow.interchange.onnx.qonnx import MODES
from minilow.kernels.operand import Span
from minilow.quantizers import Fixed, LearnedInteger, Sign, stored
from minilow.quantizers.levels import MAX_BITS, span_of, width_of
from minilow.utils.arguments import choice, require

Tensor = Variable | np.ndarray  # an array does not depend on the data
ROUNDINGS = {mode: rounding for rounding, mode in MODES.items()} | {"HALF_EVEN": "rne"}
ONE = np.ones((), np.float32)
_ZERO = np.zeros((), np.float32)


@dataclasses.dataclass(frozen=True)
class Rounded:
    """step·(clamp(round(x/step + zero), *span) − zero), or with no span step·sign(x), where sign(0) = 1.

    With a `dtype` it stands for the clamped integers themselves, as between QuantizeLinear and its inverse.
    """

    x: Any
    step: np.ndarray
    zero: np.ndarray
    span: Span | None
    rounding: str = "rne"
    dtype: Any = None

    @property
    def shape(self) -> tuple[int, ...]:
        return self.x.shape

    @property
    def is_uniform(self) -> bool:
        return self.step.size == self.zero.size == 1

    def integers(self) -> Any:
        if self.span is None:
            return Sign()(self.x)
        v = self.x / self.step
        return whole(F.clip(v + self.zero if self.zero.any() else v, *self.span), self.rounding, self.span)

    def as_input(self) -> tuple[Any, Any, np.ndarray] | None:
        """Return (source, quantiser, scale), where the value is scale·quantiser(source); or None."""
        if self.span is None:
            return self.x, Sign(), self.step
        low, high = self.span
        if width_of(self.span) > MAX_BITS or self.dtype:
            return None
        if self.is_uniform and self.rounding == "rne" and self.zero % 1 == 0 and low <= self.zero <= high:
            quantizer: Any = learned(self.span, self.step, self.zero)
            ends = ((n - self.zero.item()) * self.step.item() for n in self.span)
            return self.x if quantizer.span == self.span else F.clip(self.x, *ends), quantizer, ONE
        quantizer = Fixed(width_of(self.span), 0, signed=low < 0, rounding=self.rounding)
        return None if self.zero.any() else (F.clip(self.x / self.step, low, high), quantizer, self.step)


Value = Tensor | Rounded


def is_constant(value: object) -> bool:
    return not isinstance(value.x if isinstance(value, Rounded) else value, Variable)


def learned(span: Span, step: np.ndarray, zero: np.ndarray) -> LearnedInteger:
    """Return the narrowest quantiser whose levels include `span`, with one step or one for each output."""
    bits, signed = width_of(span), span[0] < 0
    settings = {"name": "LearnedInteger", "bits": bits, "signed": signed, "step": step.ravel()}
    settings["scaling"] = "channel" if step.size > 1 else "tensor"
    settings["narrow"] = signed and span[0] > span_of(bits, signed)[0]
    settings["zero"] = zero.ravel().astype(int).tolist() if zero.any() else None
    return stored.rebuild(settings)


def whole(x: Any, rounding: str, span: Span | None = None) -> Any:
    """Round x, which may be known to lie within `span`."""
    rounded = Fixed(MAX_BITS, 0, rounding=rounding)(x)
    if span and width_of(span) < MAX_BITS:
        return rounded
    return F.where(abs(as_variable(x)) < 2 ** (MAX_BITS - 1) - 1, rounded, x)  # larger floats are whole


def times(x: Any, scale: Any) -> Any:
    return x if (scale == 1).all() else x * scale


def plain(value: Any) -> Any:
    """Return the numbers that a Rounded stands for, and any other value as it is."""
    if not isinstance(value, Rounded):
        return value
    if value.dtype:
        y = F.cast(value.integers(), value.dtype)
    elif not is_constant(value) and (found := value.as_input()):
        y = times(found[1](found[0]), found[2])
    else:
        y = (value.integers() - value.zero) * value.step
    return y.array if is_constant(value) else y


def moved(value: Any, move: Callable[[Any], Any]) -> Any:
    """Apply a function that only rearranges elements, or picks the greatest, before any rounding."""
    if not isinstance(value, Rounded) or not (value.is_uniform or is_constant(value)):
        return move(plain(value))
    if value.is_uniform:
        return dataclasses.replace(value, x=move(value.x))
    x, step, zero = (move(np.broadcast_to(each, value.shape)) for each in (value.x, value.step, value.zero))
    return dataclasses.replace(value, x=x, step=step, zero=zero)


def _rounded(x: Any, step: Any, zero: Any, span: Span | None, *others: Any) -> Rounded:
    require(isinstance(step, np.ndarray) and isinstance(zero, np.ndarray), "its scale must be a constant")
    require((step > 0).all() and np.isfinite(step).all(), f"its scale must be positive, got {step.min()}")
    step, zero = np.broadcast_arrays(step.astype(np.float32), zero.astype(np.float32))
    require(np.broadcast_shapes(step.shape, x.shape) == x.shape, f"its scale must broadcast to {x.shape}")
    if not np.ptp(step) and not np.ptp(zero):
        step, zero = np.array(step.flat[0]), np.array(zero.flat[0])
    return Rounded(x, step, zero, span, *others)


def _bits(width: np.ndarray) -> int:
    require(isinstance(width, np.ndarray) and width.size == 1, "it must have one constant bit width")
    require(width.item() in range(1, 65), f"its bit width must be from 1 to 64, got {width.item()}")
    return int(width.item())


def _rounding(mode: str) -> str:
    return ROUNDINGS[choice("rounding_mode", mode.upper(), ROUNDINGS)]


def _span(width: np.ndarray, signed: int, narrow: int) -> Span:
    low, high = span_of(_bits(width), bool(signed), bool(narrow))
    return low, high - bool(narrow and not signed)


def _bipolar(x: Any, scale: Any) -> Rounded:
    return _rounded(plain(x), plain(scale), _ZERO, None)


def _quant(
    x: Any,
    scale: Any,
    zero: Any,
    width: np.ndarray,
    *,
    signed: int = 1,
    narrow: int = 0,
    rounding_mode: str = "ROUND",
) -> Rounded:
    x, scale, zero = map(plain, (x, scale, zero))
    if signed and _bits(width) == 1:
        require(not zero.any(), "a signed bit must have a zero point of 0")
        return _bipolar(x, scale)
    return _rounded(x, scale, zero, _span(width, signed, narrow), _rounding(rounding_mode))


def _trunc(
    x: Any,
    scale: Any,
    zero: Any,
    width: np.ndarray,
    *out: Any,
    signed: int = 1,
    narrow: int = 0,
    rounding_mode: str = "FLOOR",
) -> Any:
    """`out` is the new width, after the new scale in the operator's second version."""
    given, rounding = span_of(_bits(width) + 1, True), _rounding(rounding_mode)
    n = whole(plain(x) / scale + zero, "rne", given)
    if len(out) == 1:
        return (whole(n / 2.0 ** (_bits(width) - _bits(out[0])), rounding, given) - zero) * scale
    shift, span = np.exp2(np.rint(np.log2(out[0] / scale))), _span(out[1], signed, narrow)
    return (whole(F.clip(n / shift, *span), rounding, span) - zero / shift) * out[0]


def _along(array: np.ndarray, x: Any, axis: int, block_size: int) -> np.ndarray:
    """Make a QuantizeLinear's scale or zero point broadcast to x."""
    require(isinstance(array, np.ndarray), "its scale must be a constant")
    if array.size == 1:
        return array.reshape(())
    if block_size:
        return array.take(np.arange(x.shape[axis]) // block_size, axis)
    return array.reshape(-1, *[1] * (len(x.shape) - 1 - axis % len(x.shape)))


def _span_of_type(dtype: np.dtype) -> Span:
    """NumPy lacks the integers of 2 and 4 bits, so this goes by the name."""
    kind, bits = dtype.name.rstrip("0123456789"), dtype.name.lstrip("uint")
    require(kind in ("int", "uint"), f"it must quantise to integers, got {dtype.name}")
    return span_of(int(bits), kind == "int")


def _quantize_linear(
    x: Any,
    scale: Any,
    zero: Any = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    saturate: int = 1,
    output_dtype: int = 0,
) -> Rounded:
    require(zero is not None or not output_dtype, "it must have a zero point to name its type")
    x, zero = plain(x), np.zeros((), np.uint8) if zero is None else zero
    span = _span_of_type(zero.dtype)
    step, zero = (_along(each, x, axis, block_size) for each in (scale, zero))
    return _rounded(x, step, zero, span, "rne", np.int32)


def _dequantize_linear(x: Any, scale: Any, zero: Any = None, *, axis: int = 1, block_size: int = 0) -> Any:
    step, zero = (_along(each, x, axis, block_size) for each in (scale, _ZERO if zero is None else zero))
    zero = zero.astype(np.float32)
    if isinstance(x, Rounded) and x.dtype and (x.step == step).all() and (x.zero == zero).all():
        return dataclasses.replace(x, dtype=None)
    x = plain(x)
    if x.dtype.name == "float32":  # the sums of integers, which are held as floats
        return (x - zero if zero.any() else x) * step
    span = _span_of_type(x.dtype)
    y = (x.astype(np.float32) - zero) * step
    return _rounded(y, step, zero, span) if width_of(span) <= 8 else y


def centred(x: Any, zero: Any, axis: int) -> Any:
    """Return the integers x less their zero point, as ConvInteger and MatMulInteger read them."""
    if isinstance(x, Rounded) and x.dtype and (x.zero == zero).all():
        return dataclasses.replace(x, x=x.x / x.step, step=ONE, dtype=None)
    return _dequantize_linear(x, ONE, zero, axis=axis)


def _clip(x: Any, min: Any = None, max: Any = None) -> Any:
    """Between QuantizeLinear and its inverse, it makes a narrower integer."""
    low, high = (None if end is None else np.asarray(plain(end)).item() for end in (min, max))
    if isinstance(x, Rounded) and x.dtype and x.span:
        ends = x.span[0] if low is None else low, x.span[1] if high is None else high
        return dataclasses.replace(x, span=tuple(np.clip(x.span, *ends).tolist()))
    x = plain(x)
    return x.clip(low, high)


CONVERTERS: dict[str, Callable[..., Any]] = {
    "BipolarQuant": _bipolar,
    "Quant": _quant,
    "IntQuant": _quant,
    "Trunc": _trunc,
    "QuantizeLinear": _quantize_linear,
    "DequantizeLinear": _dequantize_linear,
    "Clip": _clip,
}
