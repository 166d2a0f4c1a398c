"""The built-in quantisers as data, which is all that a frozen model can hold of them."""

import dataclasses
from typing import Any, NamedTuple

import numpy as np

from minilow.core.specs import MAX_ELEMENTS, Spec
from minilow.core.variable import Parameter
from minilow.kernels.layout import move_axis
from minilow.kernels.reference.rounding import Levels
from minilow.quantizers.accumulator import Accumulator
from minilow.quantizers.activation import ActivationBinarizer
from minilow.quantizers.base import Quantizer
from minilow.quantizers.fixed import Fixed
from minilow.quantizers.formats import BFP, MX, BlockFormat, Float
from minilow.quantizers.learned import LearnedInteger
from minilow.quantizers.levels import fixed_rule
from minilow.quantizers.precision import Precision
from minilow.quantizers.shifted_sign import RSign
from minilow.quantizers.signs import Sign, Step
from minilow.quantizers.slots import place
from minilow.quantizers.weights import XNOR, DoReFa, DoReFaActivation, Integer, Ternary
from minilow.utils.arguments import choice, floating, integer, require

# The name in a file, which never changes; the class; and the attributes that decide its values.
_STORED: dict[str, tuple[Any, tuple[str, ...]]] = {
    "Sign": (Sign, ("zero",)),
    "Step": (Step, ("zero",)),
    "ActivationBinarizer": (ActivationBinarizer, ("rho", "tau")),
    "RSign": (RSign, ("threshold",)),
    "XNOR": (XNOR, ()),
    "DoReFa": (DoReFa, ("bits",)),
    "DoReFaActivation": (DoReFaActivation, ("bits",)),
    "Ternary": (Ternary, ("method",)),
    "Integer": (Integer, ("bits", "scaling")),
    "Fixed": (Fixed, ("bits", "fraction_bits", "signed", "rounding", "overflow")),
    "LearnedInteger": (LearnedInteger, ("bits", "scaling", "narrow")),
    "BFP": (BFP, ("mant_bits", "blocks", "tile", "rounding", "eps")),
    "Float": (Float, ("format", "rounding", "scaling", "daz")),
    "MX": (MX, ("format", "block")),
}
_DECIDING = ("quantize", "encode", "make_rounder")
_HARMLESS = ("_settings", "_restart", "_check_source")


def _stored_name(quantizer: Quantizer) -> str | None:
    """Return the name of the built-in quantiser that evaluates as this one does, if there is one."""
    for name, (kind, _) in _STORED.items():
        if isinstance(quantizer, kind) and _evaluates_as(quantizer, kind):
            return name
    return None


def _evaluates_as(quantizer: Any, kind: Any) -> bool:
    """Return whether an instance of `kind` overrides nothing that decides its values."""
    per_token = kind is Integer and quantizer.scaling == "token"
    if quantizer.channels_at != (-1 if per_token else kind.channels_at):
        return False
    helpers = [x for x in dir(kind) if x[0] == "_" != x[1] and x not in _HARMLESS]
    members = [x for x in (*_DECIDING, "bits", "span", *helpers) if hasattr(kind, x)]
    inherits = all(getattr(type(quantizer), x) is getattr(kind, x) for x in members)
    return inherits and vars(quantizer).keys().isdisjoint(_DECIDING)


def format_name(quantizer: Any) -> str:
    """Return how a file of weights names a quantiser's values in evaluation. What it learns is left out."""
    name = _stored_name(quantizer)
    if name is None:
        return f"{type(quantizer).__name__}(bits={quantizer.bits})"
    settings = {setting: getattr(quantizer, setting) for setting in _STORED[name][1]}
    if isinstance(quantizer, LearnedInteger):
        settings |= {"asymmetric": quantizer.asymmetric, "power_of_two": quantizer.power_of_two}
    if settings.get("rounding") == "stochastic":
        settings["rounding"] = "rne"
    shown = [f"{key}={value}" for key, value in settings.items() if not isinstance(value, Parameter)]
    return f"{name}({', '.join(shown)})"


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
    if isinstance(quantizer, ActivationBinarizer):
        return {"name": name, "rho": quantizer.rho.array.item(), "tau": quantizer.tau.array.tolist()}
    if isinstance(quantizer, RSign):
        return {"name": name, "threshold": quantizer.threshold.array.tolist()}
    settings = {setting: getattr(quantizer, setting) for setting in _STORED[name][1]}
    if isinstance(quantizer, LearnedInteger):
        zeros = None if quantizer.zero_point is None else quantizer.zero_point.tolist()
        settings |= {"signed": not quantizer.unsigned, "step": quantizer._steps().tolist(), "zero": zeros}
    return {"name": name} | settings


def rebuild(description: dict[str, Any] | None) -> Any:
    """Undo `describe`."""
    if description is None:
        return None
    settings = dict(description)
    for name, value in settings.items():
        require(type(value) is not int or value <= MAX_ELEMENTS, f"{name} passes the limit of {MAX_ELEMENTS}")
    kind = _STORED[choice("the quantiser", settings.pop("name", None), _STORED)][0]
    if kind is LearnedInteger:
        return _learned(**settings)
    if kind is RSign:
        return _shifted_sign(**settings)
    if kind is not ActivationBinarizer:
        return kind(**settings)
    binarizer = ActivationBinarizer(len(settings["tau"]))
    binarizer.rho.array = np.array([float(settings["rho"])])
    binarizer.tau.array = np.array([float(value) for value in settings["tau"]])
    binarizer.initialized = True
    return binarizer


def _shifted_sign(threshold: list[float]) -> RSign:
    quantizer = RSign(len(threshold))
    quantizer.threshold.array = np.array([float(value) for value in threshold])
    return quantizer


def _learned(bits: int, scaling: str, narrow: bool, signed: bool, step: Any, zero: Any) -> LearnedInteger:
    signed = choice("signed", signed, (False, True))
    quantizer = LearnedInteger(bits, scaling, signed=signed, narrow=narrow, asymmetric=zero is not None)
    quantizer.step, quantizer.initialized = step, True
    if zero is not None:
        if len(zero) != len(quantizer.zero_point):
            raise ValueError(f"zero must have a value for each step, got {len(zero)}")
        quantizer.zero_point[...] = [integer("zero", value, *quantizer.span) for value in zero]
    return quantizer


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
    for channels in {n for test in comparisons(quantizer) for n in test.threshold.shape}:
        require(x.ndim > 1 and x.shape[axis] == channels, f"{x.shape} must have {channels} channels")
    if quantizer and (found := grid(quantizer)) and quantizer.granularity == "channel":
        require(x.shape[:1] == found.step.shape, f"{x.shape} must have a slice for each step")


class Grid(NamedTuple):
    """Fixed levels, as `round_to_levels` takes them: one step and zero, or one per slice on axis 0."""

    levels: Levels
    step: np.ndarray
    zero: np.ndarray | None = None


def grid(quantizer: Any) -> Grid | None:
    """Return the levels to which a built-in quantiser rounds in evaluation, if the data do not move them."""
    if isinstance(quantizer, LearnedInteger):
        zero = None if quantizer.zero_point is None else quantizer.zero_point.astype(np.float32)
        return Grid(Levels(*quantizer.span), quantizer._steps(), zero)
    if isinstance(quantizer, Fixed):
        levels = Levels(*quantizer.span, fixed_rule(quantizer.rounding), quantizer.overflow == "wrap")
        return Grid(levels, np.full(1, 2.0**-quantizer.fraction_bits, np.float32))
    if isinstance(quantizer, DoReFaActivation):
        return Grid(Levels(0, top := 2**quantizer.bits - 1, gain=top), np.ones(1, np.float32))
    return None


def peak_axes(quantizer: Any, ndim: int, axis: int) -> list[int] | None:
    """Return the axes along which a `Q.Integer`'s step varies, with the channels on `axis`; else None."""
    if not isinstance(quantizer, Integer):
        return None
    tokens = [i for i in range(ndim) if i != axis % max(ndim, 1)]
    return {"tensor": [], "channel": [0][:ndim], "token": tokens}[quantizer.scaling]


class Comparison(NamedTuple):
    """scale·(1 if x > threshold else low), with ≥ unless `strict`. `threshold` is 0-d, or one per channel."""

    threshold: np.ndarray
    strict: bool
    low: int
    scale: np.ndarray | None = None

    @property
    def least(self) -> np.ndarray:
        """The least float32 that gives 1, as a vector."""
        threshold = np.atleast_1d(self.threshold).astype(np.float32)
        return np.nextafter(threshold, np.float32(np.inf)) if self.strict else threshold


def comparisons(quantizer: Any, dtype: Any = np.float32) -> list[Comparison]:
    """Return the comparisons whose sum the quantiser is, on inputs of `dtype`; none if it is no such sum."""
    if _stored_name(quantizer) is None:
        return []
    if isinstance(quantizer, ActivationBinarizer):
        scale, _, threshold = quantizer._levels(np.empty(0, dtype))
        return [Comparison(threshold, True, 0, scale.reshape(()))]
    if isinstance(quantizer, RSign):
        return [Comparison(quantizer._level(np.empty(0, dtype)), False, -1)]
    if isinstance(quantizer, (Sign, Step)) and quantizer.bits == 1:
        return [Comparison(np.array(0, dtype), quantizer.zero != 1, quantizer._low)]
    if isinstance(quantizer, Sign):
        return [Comparison(np.array(0, dtype), strict, -1, np.array(0.5, dtype)) for strict in (False, True)]
    is_step = isinstance(quantizer, DoReFaActivation) and quantizer.bits == 1
    return [Comparison(np.array(0.5, dtype), True, 0)] if is_step else []


def repeater(quantizer: Any) -> Quantizer | None:
    """For a quantiser whose values are ±1, or 0 and 1, return one that leaves those as they are."""
    tests = comparisons(quantizer)
    if len(tests) != 1 or tests[0].scale is not None:
        return None
    return Sign() if tests[0].low else Step()


def to_codes(quantizer: Any, x: np.ndarray, axis: int) -> dict[str, np.ndarray] | None:
    """Return the 'codes' of x and its blocks' scales, or None if its values have no such form."""
    if not isinstance(quantizer, BlockFormat) or _stored_name(quantizer) is None:
        return None
    at = place(quantizer, axis)
    try:
        arrays = quantizer._to_codes(move_axis(x, axis, at))
    except ValueError:  # an infinity, or a float64 that float32 scales cannot give back
        return None
    return arrays | {"codes": move_axis(arrays["codes"], at, axis)}


def from_codes(quantizer: Any, arrays: dict[str, np.ndarray], axis: int) -> np.ndarray:
    """Undo `to_codes`, giving float32."""
    if not isinstance(quantizer, BlockFormat):
        raise ValueError(f"{quantizer!r} has no codes")
    at = place(quantizer, axis)
    return move_axis(
        quantizer._from_codes(arrays | {"codes": move_axis(arrays["codes"], axis, at)}), at, axis
    )
