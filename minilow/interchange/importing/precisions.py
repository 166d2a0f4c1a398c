"""From a file's roundings to the quantisers of its layers."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from minilow.interchange.importing.draft import Draft
from minilow.interchange.importing.operators.levels import Rounding
from minilow.interchange.importing.roundings import rounding_of
from minilow.kernels.operand import Span
from minilow.quantizers import XNOR, Fixed, LearnedInteger, MinMax, Quantizer, Sign
from minilow.quantizers.levels import MAX_BITS, MAX_CODE_BITS, span_of, width_of
from minilow.quantizers.precision import Precision

_ONE = np.ones((), np.float32)


class LayerInput(NamedTuple):
    """A value as scale·quantizer(source)."""

    source: str
    quantizer: Quantizer | None = None
    scale: np.ndarray = _ONE


def _learned(span: Span, step: np.ndarray, zero: np.ndarray, rounds_first: bool = False) -> LearnedInteger:
    """Return the narrowest quantiser whose levels include `span`, with one step or one for each output."""
    bits, signed = width_of(span), span[0] < 0
    quantizer = LearnedInteger(
        bits,
        "channel" if step.size > 1 else "tensor",
        signed=signed,
        narrow=signed and span[0] > span_of(bits, signed)[0],
        asymmetric=bool(zero.any()),
        rounds_first=rounds_first,
    )
    quantizer.start(not signed, step.ravel(), zero.ravel())
    return quantizer


def _centred(span: Span, zero: np.ndarray) -> tuple[Span, np.ndarray]:
    """Do without the zero point if that takes no more bits, as for int8 with −128 or uint8 with 128."""
    shifted = span[0] - int(zero.max()), span[1] - int(zero.min())
    return (shifted, np.zeros_like(zero)) if width_of(shifted) <= width_of(span) else (span, zero)


def has_whole_zero(rounding: Rounding, span: Span) -> bool:
    return not ((rounding.zero % 1 != 0) | (rounding.zero < span[0]) | (rounding.zero > span[1])).any()


def as_input(draft: Draft, x: str, rounding: Rounding) -> LayerInput | None:
    """Return a rounding of x as one of minilow's quantisers, if there is one for it."""
    span, step, zero = rounding.span, rounding.step, rounding.zero
    if span is None:
        return LayerInput(x, Sign(), step)
    if rounding.dtype or width_of(span) > MAX_BITS:
        return None
    if rounding.is_uniform and rounding.mode == "rne" and has_whole_zero(rounding, span):
        if rounding.rounds_first:
            span, zero = _centred(span, zero)
        quantizer = _learned(span, step, zero, rounding.rounds_first)
        if quantizer.span != span:
            x = draft.emit("Clip", x, *((n - zero) * step for n in span))
        return LayerInput(x, quantizer)
    if zero.any():
        return None
    fixed = Fixed(width_of(span), 0, signed=span[0] < 0, rounding=rounding.mode)
    return LayerInput(draft.emit("Clip", draft.emit("Div", x, step), *map(np.float32, span)), fixed, step)


def _with_activation(draft: Draft, x: str, rounding: Rounding) -> str:
    """Bring back the ReLU or ReLU6 that a file leaves to QuantizeLinear's clamp, for any other precision."""
    span, maker = rounding.span, draft.makers.get(x)
    if not (span and rounding.rounds_first and (rounding.zero == span[0]).all() and maker) or maker.op in (
        "Relu",
        "Clip",
    ):
        return x
    if rounding.is_uniform and abs(6 / rounding.step - (span[1] - span[0])) < 0.25:
        return draft.emit("Clip", x, np.float32(0), np.float32(6))
    return draft.emit("Relu", x)


def _per_output(array: np.ndarray, shape: tuple[int, ...], axis: int) -> np.ndarray | None:
    """Return one value, or one for each slice along `axis`; or None if it varies within a slice."""
    if array.size == 1:
        return array.reshape(())
    rows = np.moveaxis(np.broadcast_to(array, shape), axis, 0).reshape(shape[axis], -1)
    return None if np.ptp(rows, axis=1).any() else rows[:, 0]


def _whole_weights(W: np.ndarray) -> Rounding | None:
    """FINN's files hold their integer weights as plain floats."""
    zero = np.zeros((), np.float32)
    if (abs(W) == 1).all():
        return Rounding(_ONE, zero, None)
    if abs(W).max() > 128 or (W % 1 != 0).any():
        return None
    return Rounding(_ONE, zero, (min(int(W.min()), -1), max(int(W.max()), 1)))


def _weight_rounding(draft: Draft, W: str, axis: int) -> tuple[np.ndarray, Rounding] | None:
    """Return the weights before their rounding, and that with a step for each output or one for all."""
    found = rounding_of(draft, W)
    if found is None:
        return None
    source, rounding = found
    step, zero = (_per_output(each, draft.shape(W), axis) for each in (rounding.step, rounding.zero))
    span = rounding.span
    if (
        step is None
        or zero is None
        or (span and not (width_of(span) <= MAX_BITS and has_whole_zero(rounding, span)))
    ):
        draft.warn("its weights have no one scale and whole zero point for each output, so they stay floats")
        return None
    if span and width_of(span) > MAX_CODE_BITS:
        draft.warn(f"its weights have over {MAX_CODE_BITS} bits, so they are multiplied as floats")
    return draft.constants[source], Rounding(step, zero, span, rounding.mode)


def _layer_input(draft: Draft, x: str, takes_scale: bool, depthwise: bool) -> LayerInput | None:
    """In a depthwise layer, a scale for each channel can wait for the sums."""
    if dynamic := draft.maker(x, "minilow.MinMax"):
        return LayerInput(dynamic.reads[0], MinMax())
    found = rounding_of(draft, x)
    given = found and as_input(draft, _with_activation(draft, *found), found[1])
    if not given or (given.scale == 1).all():
        return given and given._replace(scale=_ONE)
    scale = _per_output(given.scale, draft.shape(x), 1) if depthwise or given.scale.size == 1 else None
    return given._replace(scale=scale) if takes_scale and scale is not None else None


def of_layer(
    draft: Draft, x: str, W: str, axis: int, groups: int = 1, depthwise: bool = False
) -> tuple[str, np.ndarray, Precision | None]:
    """Return the value that a layer's link is to read, its weights and its precision.

    The outputs lie along `axis` of W. A transposed convolution has `groups` times as many.
    """
    values = draft.constants[W]
    weights = _weight_rounding(draft, W, axis)
    is_rounded = rounding_of(draft, x) is not None
    if is_rounded and not rounding_of(draft, W) and (whole := _whole_weights(values)):
        weights = values, whole
    given = _layer_input(draft, x, weights is not None, depthwise)
    if weights and not given and (is_rounded or draft.maker(x, "DequantizeLinear")):
        draft.warn("its input has several scales, or a zero point with no integer form, so it stays floats")
    x, input_quantizer, scale = given or LayerInput(x)
    if weights is None:
        return x, values, Precision(input_quantizer) if input_quantizer else None
    latent, rounding = weights
    scale = scale.repeat(len(values) // scale.size) if scale.size > 1 else scale
    step, zero = np.broadcast_arrays(rounding.step * scale, rounding.zero)
    if (scale != 1).any():  # the weights take it in, so that the link is the whole layer
        latent = values = values * scale.reshape(-1, *[1] * (values.ndim - 1))
    if rounding.span is None:
        if (step == 1).all():
            return x, latent, Precision(input_quantizer, Sign())
        return x, values, Precision(input_quantizer, XNOR())
    span, centre = _centred(rounding.span, zero)
    step, centre = (np.tile(each, groups) if each.size > 1 else each for each in (step, centre))
    quantizer = _learned(span, step, centre)
    rounds_alike = rounding.mode == "rne" and quantizer.span == span and not zero.any()
    return x, latent if rounds_alike else values, Precision(input_quantizer, quantizer)
