"""The built-in quantisers as data, which is all that a frozen model can hold of them."""

import dataclasses
from typing import Any, cast

import numpy as np
from numpy.typing import DTypeLike

from minilow.core.specs import MAX_ELEMENTS, Spec
from minilow.kernels.layout import move_axis
from minilow.kernels.number_format import FLOAT32, NumberFormat
from minilow.kernels.reference.formats import Format
from minilow.quantizers.accumulator import Accumulator
from minilow.quantizers.base import BUILT_IN, Quantizer
from minilow.quantizers.formats import MX
from minilow.quantizers.precision import Precision
from minilow.quantizers.signs import Sign, Step
from minilow.quantizers.slots import place
from minilow.utils.arguments import choice, floating, require

_DECIDING = ("quantize", "encode", "make_rounder")
_HARMLESS = ("_settings", "_restart", "_check_source", "_rebuild")


def _stored_name(quantizer: Quantizer | None) -> str | None:
    """Return the name of the built-in quantiser that evaluates as this one does, if there is one."""
    for name, kind in BUILT_IN.items():
        if isinstance(quantizer, kind) and _evaluates_as(quantizer, kind):
            return name
    return None


def _evaluates_as(quantizer: Quantizer, kind: type[Quantizer]) -> bool:
    """Return whether an instance of `kind` overrides nothing that decides its values."""
    per_token = getattr(quantizer, "scaling", None) == "token"
    if quantizer.channels_at != (-1 if per_token else kind.channels_at) or vars(quantizer).keys() & _DECIDING:
        return False
    if type(quantizer) is kind:
        return True
    helpers = [x for x in dir(kind) if x[0] == "_" != x[1] and x not in _HARMLESS]
    members = [x for x in (*_DECIDING, "bits", "span", *helpers) if hasattr(kind, x)]
    return all(getattr(type(quantizer), x) is getattr(kind, x) for x in members)


def format_of(quantizer: Quantizer | None, dtype: DTypeLike = np.float32) -> NumberFormat:
    """Return what a quantiser gives in evaluation. One with a forward pass of its own gives any floats."""
    return quantizer._number_format(dtype) if quantizer and _stored_name(quantizer) else FLOAT32


def block_format(quantizer: Quantizer | None) -> Format | None:
    """For MXINT8, return the format with which `encode_blocks` gives its bytes; or else None."""
    is_int8 = isinstance(quantizer, MX) and _stored_name(quantizer) and quantizer.format == "int8"
    return cast(MX, quantizer)._format() if is_int8 else None


def format_name(quantizer: Any) -> str:
    """Return how a file of weights names a quantiser's values in evaluation. What it learns is left out."""
    name = _stored_name(quantizer)
    if name is None:
        return f"{type(quantizer).__name__}(bits={quantizer.bits})"
    settings = {setting: getattr(quantizer, setting) for setting in quantizer._stored}
    if settings.get("rounding") == "stochastic":
        settings["rounding"] = "rne"
    return f"{name}({', '.join(f'{key}={value}' for key, value in settings.items())})"


def describe(quantizer: Any) -> dict[str, Any] | None:
    """Return what `rebuild` needs to evaluate a quantiser, or None for None."""
    if quantizer is None:
        return None
    name = _stored_name(quantizer)
    if name is None:
        raise ValueError(
            f"its quantiser, {type(quantizer).__name__}, has a forward pass of its own, "
            "and a frozen model holds no code"
        )
    return {"name": name} | quantizer._describe()


def rebuild(description: dict[str, Any] | None) -> Any:
    """Undo `describe`."""
    if description is None:
        return None
    settings = dict(description)
    for name, value in settings.items():
        require(type(value) is not int or value <= MAX_ELEMENTS, f"{name} passes the limit of {MAX_ELEMENTS}")
    return BUILT_IN[choice("the quantiser", settings.pop("name", None), BUILT_IN)]._rebuild(**settings)


def describe_accumulate(precision: Any) -> Any:
    """Return, as data, how a Precision adds up its terms."""
    if precision.accumulator:
        return dataclasses.asdict(precision.accumulator)
    return "ordered" if precision.accumulate == "ordered" else "fast"


def rebuild_precision(accumulate: str | dict[str, Any], **slots: dict[str, Any] | None) -> Precision:
    """Return the Precision whose quantisers and `accumulate` have these descriptions."""
    quantizers = {slot: rebuild(description) for slot, description in slots.items()}
    return Precision(
        **quantizers, accumulate=Accumulator(**accumulate) if isinstance(accumulate, dict) else accumulate
    )


def check_input(quantizer: Quantizer | None, x: Spec, axis: int) -> None:
    """Raise unless a rebuilt quantiser, or None, can take x with its channels on `axis`."""
    floating(x=x)
    format = format_of(quantizer)
    if isinstance(format.threshold, tuple):
        channels = len(format.threshold)
        require(x.ndim > 1 and x.shape[axis] == channels, f"{x.shape} must have {channels} channels")
    if format.is_fixed and format.block == "channel":
        require(x.shape[:1] == (len(format.steps),), f"{x.shape} must have a slice for each step")


def repeater(quantizer: Quantizer | None) -> Quantizer | None:
    """For a quantiser whose values are ±1, or 0 and 1, return one that leaves those as they are."""
    format = format_of(quantizer)
    if format.threshold is None or format.steps:
        return None
    return Sign() if format.low else Step()


def to_codes(quantizer: Any, x: np.ndarray, axis: int) -> dict[str, np.ndarray] | None:
    """Return the 'codes' of x and its blocks' scales, or None if its values have no such form."""
    if not hasattr(quantizer, "_to_codes") or _stored_name(quantizer) is None:
        return None
    at = place(quantizer, axis)
    try:
        arrays = quantizer._to_codes(move_axis(x, axis, at))
    except ValueError:  # an infinity, or a float64 that float32 scales cannot give back
        return None
    return arrays | {"codes": move_axis(arrays["codes"], at, axis)}


def from_codes(quantizer: Any, arrays: dict[str, np.ndarray], axis: int) -> np.ndarray:
    """Undo `to_codes`, giving float32."""
    require(hasattr(quantizer, "_from_codes"), f"{quantizer!r} has no codes")
    at = place(quantizer, axis)
    return move_axis(
        quantizer._from_codes(arrays | {"codes": move_axis(arrays["codes"], axis, at)}), at, axis
    )
