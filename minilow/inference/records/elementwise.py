"""The records of arithmetic, activations and quantisers."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from minilow.core import operators
from minilow.core.configuration import using_config
from minilow.functions import activations, arithmetic
from minilow.functions.binarization import BinarizeActivation
from minilow.functions.scaled_linear import mean
from minilow.inference.graph.lengths import Shape, broadcast
from minilow.inference.graph.nodes import DTYPES, FrozenStep, Spec, flag, require
from minilow.inference.records.base import (
    Record,
    float_dtype,
    in_first_input,
    never,
    quantizer_of,
    same_floats,
)
from minilow.quantizers import slots, stored
from minilow.quantizers.base import Quantize, value_of
from minilow.utils.arguments import choice, integer


def _gelu_shape(step: FrozenStep, x: Spec) -> Spec:
    flag(step, "approximate")
    return same_floats(step, x)


def _compare_shape(step: FrozenStep, a: Spec, b: Spec) -> Shape:
    return broadcast(a.shape, b.shape)


def _binarize_shape(step: FrozenStep, x: Spec, scale: Spec, threshold: Spec) -> Spec:
    channels = (x.shape[1], *[1] * (len(x.shape) - 2))
    fits = math.prod(threshold.shape) == 1 or threshold.shape in (channels[:1], channels, (1, *channels))
    require(fits and math.prod(scale.shape) == 1, "there must be one scale, and a threshold for each channel")
    return Spec(x.shape, float_dtype(x, scale, threshold))


def _channel_axis(step: FrozenStep) -> int:
    """A quantiser that was called on its own has no axis, and any channels of its own are on axis 1."""
    return 1 if step.settings["axis"] is None else step.settings["axis"]


def _quantize_shape(step: FrozenStep, x: Spec) -> Spec:
    require(step.settings["quantizer"], "the quantiser is missing")
    if step.settings["axis"] is not None:
        integer("axis", step.settings["axis"], -len(x.shape), len(x.shape) - 1)
    quantizer_of(step.settings["quantizer"], x, _channel_axis(step))
    return x


def _quantize_run(step: FrozenStep, x: Spec) -> Callable[..., Any]:
    quantizer, axis = quantizer_of(step.settings["quantizer"]), step.settings["axis"]

    def run(x: np.ndarray) -> np.ndarray:
        with using_config("train", False):
            return np.asarray(value_of(quantizer, x) if axis is None else slots.rounded(quantizer, x, axis))

    return run


def _reads_no_scale(step: FrozenStep, *ignored: Any) -> bool:
    return slots.is_elementwise(quantizer_of(step.settings["quantizer"]))


def _keeps_order(step: FrozenStep, position: int) -> bool:
    grid = stored.grid(quantizer_of(step.settings["quantizer"]))
    return _reads_no_scale(step) and not (grid and grid.levels.wraps)


RECORDS = [
    Record("Add", operators.Add, monotone=True),
    Record("Subtract", operators.Subtract, monotone=True),
    Record("Multiply", operators.Multiply, monotone=True),
    Record("Divide", operators.Divide, monotone=in_first_input),
    Record("Power", operators.Power),
    Record("Negative", operators.Negative, monotone=True),
    Record("Absolute", operators.Absolute),
    Record("Maximum", arithmetic.Maximum, monotone=True),
    Record("Minimum", arithmetic.Minimum, monotone=True),
    Record("Where", arithmetic.Where),
    Record("Compare", operators.Compare, ("relation",), _compare_shape),
    Record("Exp", arithmetic.Exp),
    Record("Log", arithmetic.Log),
    Record("Sqrt", arithmetic.Sqrt),
    Record("Square", arithmetic.Square),
    Record("Sin", arithmetic.Sin),
    Record("Cos", arithmetic.Cos),
    Record("Sign", arithmetic.Signum, monotone=True),
    Record("Clip", operators.Clip, ("x_min", "x_max"), monotone=True),
    Record("ReLU", activations.ReLU, shape=same_floats, monotone=True),
    Record("Sigmoid", activations.Sigmoid, monotone=True),
    Record("Tanh", activations.Tanh, monotone=True),
    Record("SiLU", activations.SiLU, shape=same_floats),
    Record("GELU", activations.GELU, ("approximate",), _gelu_shape),
    Record("Softplus", activations.Softplus, ("beta",)),
    Record("ELU", activations.ELU, ("alpha",), monotone=lambda step, _: step.settings["alpha"] >= 0),
    Record(
        "LeakyReLU",
        activations.LeakyReLU,
        ("slope",),
        monotone=lambda step, _: step.settings["slope"] >= 0,
    ),
    Record(
        "Cast",
        operators.Cast,
        ("typ",),
        lambda step, x: Spec(x.shape, choice("typ", step.settings["typ"], DTYPES)),
        monotone=lambda step, _: step.settings["typ"] != "bool",
    ),
    Record(
        "Center",
        shape=same_floats,
        separable=never,
        run=lambda step, x: lambda x: np.asarray(x - mean(x)),
    ),
    Record("BinarizeActivation", BinarizeActivation, (), _binarize_shape, monotone=in_first_input),
    Record(
        "Quantize",
        Quantize,
        ("quantizer", "axis"),
        _quantize_shape,
        monotone=_keeps_order,
        separable=_reads_no_scale,
        run=_quantize_run,
    ),
]
