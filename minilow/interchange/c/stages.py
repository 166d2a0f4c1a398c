"""The elementwise stages that follow a sum, in C and in NumPy."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import ArrayLike

from minilow.core.operation import OPERATIONS
from minilow.interchange.c.source import CFile
from minilow.kernels.number_format import NumberFormat
from minilow.kernels.reference import epilogues as kinds
from minilow.utils.arguments import require

Kind = int | str  # one of an epilogue's, or the name of a function, a rounding, COMPARE or FLIP
LooseStage = tuple[Kind, ArrayLike]
Stage = tuple[Kind, np.ndarray]  # a kind, and one float32 term or one for each channel
COMPARE, FLIP = "compare", "flip"  # the first gives 0 or 1, which the second swaps where its term is true
_IN_C: dict[Kind, tuple[str, str]] = {
    kinds.ADD: ("shift", "v + {}"),
    kinds.MULTIPLY: ("factor", "v * {}"),
    kinds.DIVIDE: ("divisor", "v / {}"),
    kinds.AT_LEAST: ("least", "v > {0} ? v : {0}"),
    kinds.AT_MOST: ("most", "v > {0} ? {0} : v"),
    kinds.LEAK: ("slope", "v > 0 ? v : v * {}"),
    COMPARE: ("threshold", "v >= {}"),
}
_IN_NUMPY: dict[Kind, np.ufunc] = {COMPARE: np.greater_equal, FLIP: np.not_equal}
FUNCTIONS: dict[Kind, str] = {
    "Sigmoid": "1 / (1 + expf(-v))",
    "Tanh": "tanhf(v)",
    "SiLU": "v / (1 + expf(-v))",
    "Mish": "v * tanhf(log1pf(expf(v)))",
    "Absolute": "v > 0 ? v : 0 - v",
}
_ROUNDERS: dict[Kind, tuple[str, Callable[[np.ndarray], np.ndarray]]] = {
    kinds.NEAREST: ("nearest(v)", np.rint),
    "down": ("floorf(v)", np.floor),
    "up": ("ceilf(v)", np.ceil),
    "rtz": ("truncated(v)", np.trunc),
    "rnaz": ("roundf(v)", lambda v: np.trunc(v + np.copysign(np.float64(0.5), v)).astype(v.dtype)),
}


def _compact(values: ArrayLike, dtype: type) -> np.ndarray:
    """Return a vector, of one value if all are alike."""
    values = np.ravel(values).astype(dtype)
    return values[:1] if (values == values[0]).all() else values


def made(stages: Sequence[LooseStage]) -> list[Stage]:
    """Return a plan's stages as those of this module, without any that change nothing."""
    found = [(kind, _compact(term, bool if kind == FLIP else np.float32)) for kind, term in stages]
    idle: dict[Kind, int] = {kinds.ADD: 0, FLIP: 0, kinds.MULTIPLY: 1, kinds.DIVIDE: 1}
    return [(kind, term) for kind, term in found if kind not in idle or (term != idle[kind]).any()]


def to_integers(format: NumberFormat) -> list[Stage]:
    mode = kinds.NEAREST if format.rounding == "rne" else format.rounding
    require(not format.wraps and mode in _ROUNDERS, "its integers must saturate, and not round as 'rntz'")
    return made([*format.stages()[:-1], (mode, 0)])


def to_codes(format: NumberFormat) -> list[Stage]:
    """Return the stages that give the integers, counted from the least. Bits come from a COMPARE already."""
    if format.kind == "bits":
        return []
    return made([*to_integers(format), (kinds.ADD, -format.low)])


def from_codes(format: NumberFormat) -> list[Stage]:
    """Undo `to_codes`."""
    return made(
        [(kinds.ADD, format.low - format.zero), (kinds.MULTIPLY, format.step), (kinds.DIVIDE, format.gain)]
    )


def are_uniform(stages: Sequence[Stage]) -> bool:
    """Return whether they treat all channels alike."""
    return all(term.size == 1 for _, term in stages)


def give_whole_numbers(stages: Sequence[Stage]) -> bool:
    """Return whether only whole numbers are added, or are bounds, after the last rounding."""
    for kind, term in reversed(stages):
        if kind in _ROUNDERS:
            return True
        if kind not in (kinds.ADD, kinds.AT_LEAST, kinds.AT_MOST) or (term % 1).any():
            break
    return False


def in_c(source: CFile, stages: Sequence[Stage]) -> list[str]:
    values: list[str] = []
    for kind, term in stages:
        if kind == FLIP:  # in one expression with its COMPARE, so that the bit is never a float
            values[-1] = f"({values[-1]}) != {source.per_channel('flip', term)}"
        elif kind in _IN_C:
            stem, text = _IN_C[kind]
            values.append(text.format(source.per_channel(stem, term)).replace("+ -", "- "))
        else:
            values.append(FUNCTIONS.get(kind) or _ROUNDERS[kind][0])
    return [f"v = {value};" for value in values]


def in_numpy(stages: Sequence[Stage], v: np.ndarray) -> np.ndarray:
    with np.errstate(all="ignore"):
        for kind, term in stages:
            if kind in _IN_NUMPY:
                v = _IN_NUMPY[kind](v, term).astype(v.dtype)
            elif kind in FUNCTIONS:
                v = OPERATIONS[str(kind)]().prepare()(v)
            elif kind in _ROUNDERS:
                v = _ROUNDERS[kind][1](v)
            else:
                v = kinds.CHANGES[int(kind)](v, term, None)
    return v


def are_monotone(stages: Sequence[Stage]) -> bool:
    return not any(kind in FUNCTIONS or (kind == kinds.LEAK and term.min() < 0) for kind, term in stages)


def falling(stages: Sequence[Stage]) -> np.ndarray:
    """Return in which channels monotone stages reverse the order."""
    falls = np.zeros(1, bool)
    for kind, term in stages:
        if kind in (kinds.MULTIPLY, kinds.DIVIDE, FLIP):
            falls = falls ^ (term if kind == FLIP else term < 0)
    return falls


def as_line(stages: Sequence[Stage]) -> tuple[np.ndarray, np.ndarray]:
    """Return, in float64, the slope and the intercept of the stages without their clamps and bends.

    If they round, it is the line whose floor they give.
    """
    slope, intercept = np.ones(1), np.zeros(1)
    for kind, term in stages:
        if kind in (kinds.MULTIPLY, kinds.DIVIDE):
            slope = kinds.CHANGES[kind](slope, term, None)
        if kind in (kinds.MULTIPLY, kinds.DIVIDE, kinds.ADD):
            intercept = kinds.CHANGES[kind](intercept, term, None)
    offsets: dict[Kind, float] = {"down": 0, "rtz": 0, "up": 1}
    rounders = [kind for kind, _ in stages if kind in _ROUNDERS]
    return slope, intercept + (offsets.get(rounders[-1], 0.5) if rounders else 0)
