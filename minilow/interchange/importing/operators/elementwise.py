"""Arithmetic, comparisons and activations."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

import minilow.functions as F
from minilow.core.variable import Variable
from minilow.interchange.importing.operators.tools import number_like
from minilow.utils.arguments import require

# ONNX's numbers for the types that NumPy has.
DTYPES = {1: "f4", 2: "u1", 3: "i1", 4: "u2", 5: "i2", 6: "i4", 7: "i8", 9: "?", 10: "f2", 11: "f8", 12: "u4"}
DTYPES[13] = "u8"


def cast(x: Variable, *, to: int, saturate: int = 1, round_mode: str = "up") -> Variable:
    require(to in DTYPES, f"it casts to ONNX's type {to}, which NumPy lacks: export the model in float32")
    return F.cast(x, DTYPES[to])


def _quotient(a: Variable, b: Variable) -> Variable:
    """Divide integers exactly, towards zero."""
    if a.dtype.itemsize < 8:
        return (a.astype(np.float64) / b.astype(np.float64)).astype(a.dtype)
    # float64 has too few digits, so two estimates that fall just short are corrected by what they leave.
    rest, divisor = abs(a).astype(np.uint64), abs(b).astype(np.uint64)
    total = number_like(0, rest)
    for _ in range(2):
        part = (rest.astype(np.float64) / divisor.astype(np.float64) * (1 - 2**-50)).astype(np.uint64)
        total = total + part
        rest = rest - part * divisor
    total = (total + (rest >= divisor)).astype(a.dtype)
    return F.where((a < 0) ^ (b < 0), -total, total)


def _mod(a: Variable, b: Variable, *, fmod: int = 0) -> Variable:
    require(a.dtype.kind != "f", f"it must take integers, got {a.dtype}")
    rest = a - _quotient(a, b) * b
    return rest if fmod else F.where((rest != 0) & ((rest < 0) ^ (b < 0)), rest + b, rest)


def _power(a: Variable, b: Variable) -> Variable:
    if a.dtype.kind != "f" and b.dtype.kind == "f":
        return (a.astype(np.float64) ** b.astype(np.float64)).astype(a.dtype)
    return a ** F.cast(b, a.dtype)


def nearest_whole(x: Variable) -> Variable:
    """Floats of the size of `large` are whole, so adding it rounds to even."""
    large = 2.0 ** np.finfo(x.dtype).nmant
    return F.where(abs(x) < large, F.sign(x) * (abs(x) + large - large), x)


def _floor(x: Variable) -> Variable:
    nearest = nearest_whole(x)
    return nearest - (nearest > x)


def _clip(x: Variable, min: Any = None, max: Any = None) -> Variable:
    low, high = (None if end is None else np.asarray(end).item() for end in (min, max))
    if low is not None and high is not None and low > high:
        low = high
    if x.dtype.kind == "f" and (low, high) != (None, None):
        return x.clip(low, high)
    x = x if low is None else F.maximum(x, number_like(low, x))
    return x if high is None else F.minimum(x, number_like(high, x))


def _erf(x: Variable) -> Variable:
    """Formula 7.1.26 of Abramowitz and Stegun, whose error is about that of float32."""
    wide = x.astype(np.float32) if x.dtype == np.float16 else x
    t = 1 / (1 + 0.3275911 * abs(wide))
    total: float | Variable = 0.0
    for coefficient in 1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592:
        total = (total + coefficient) * t
    return F.cast(F.sign(wide) * (1 - total * F.exp(-wide * wide)), x.dtype)


def _hard_sigmoid(x: Variable, *, alpha: float = 0.2, beta: float = 0.5) -> Variable:
    return F.clip(x * alpha + beta, 0, 1)


def _is_inf(x: Variable, *, detect_negative: int = 1, detect_positive: int = 1) -> Variable:
    return ((x == -math.inf) & bool(detect_negative)) | ((x == math.inf) & bool(detect_positive))


def _dropout(
    x: Variable, ratio: Any = None, training_mode: Any = None, *, seed: int = 0, is_test: int = 1
) -> Variable:
    require(training_mode is None or not training_mode.any(), "export the model in evaluation mode")
    return x


def _of_several(function: Callable[..., Variable]) -> Callable[..., Variable]:
    return lambda *inputs: functools.reduce(function, inputs)


OPERATORS: dict[str, Callable[..., Any]] = {
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "Div": lambda a, b: a / b if a.dtype.kind == "f" else _quotient(a, b),
    "Mod": _mod,
    "Pow": _power,
    "Neg": operator.neg,
    "Reciprocal": lambda x: 1 / x,
    "Abs": abs,
    "Sqrt": F.sqrt,
    "Exp": F.exp,
    "Log": F.log,
    "Erf": _erf,
    "Sin": F.sin,
    "Cos": F.cos,
    "Sign": F.sign,
    "Round": nearest_whole,
    "Floor": _floor,
    "Ceil": lambda x: -_floor(-x),
    "Clip": _clip,
    "Sum": _of_several(operator.add),
    "Mean": lambda *inputs: functools.reduce(operator.add, inputs) / len(inputs),
    "Max": _of_several(F.maximum),
    "Min": _of_several(F.minimum),
    "Equal": operator.eq,
    "Less": operator.lt,
    "LessOrEqual": operator.le,
    "Greater": operator.gt,
    "GreaterOrEqual": operator.ge,
    "IsNaN": lambda x: x != x,
    "IsInf": _is_inf,
    "And": operator.and_,
    "Or": operator.or_,
    "Xor": operator.xor,
    "Not": operator.invert,
    "Where": F.where,
    "Cast": cast,
    "CastLike": lambda x, like, saturate=1, round_mode="up": F.cast(x, like.dtype),
    "Identity": lambda x: x,
    "Dropout": _dropout,
    "Relu": lambda x: F.relu(x) if x.dtype.kind == "f" else _clip(x, 0),
    "LeakyRelu": lambda x, alpha=0.01: F.leaky_relu(x, alpha),
    "Elu": lambda x, alpha=1.0: F.elu(x, alpha),
    "Selu": lambda x, alpha=1.6732631921768188, gamma=1.0507010221481323: F.elu(x, alpha) * gamma,
    "Sigmoid": F.sigmoid,
    "Tanh": F.tanh,
    "Softplus": F.softplus,
    "Softsign": lambda x: x / (1 + abs(x)),
    "Mish": F.mish,
    "Swish": lambda x, alpha=1.0: F.silu(x) if alpha == 1 else x * F.sigmoid(x * alpha),
    "HardSigmoid": _hard_sigmoid,
    "HardSwish": lambda x: x * _hard_sigmoid(x, alpha=1 / 6),
    "Gelu": lambda x, approximate="none": F.gelu(x, approximate == "tanh"),
}
