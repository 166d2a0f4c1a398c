"""Running a copy of a model in evaluation mode, and recording the Functions that its input passes through."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from minilow import cuda, random
from minilow.configuration import no_backprop_mode, using_config
from minilow.cuda import Array
from minilow.function import traced_by
from minilow.functions.arithmetic import Identity
from minilow.inference.graph import DTYPES, mapped
from minilow.link import Link, persistent_names
from minilow.links.classifier import Classifier
from minilow.variable import Variable, as_variable


@dataclass(eq=False)
class Value:
    """An array that the model used. It `varies` if Functions made it from the input; else it is constant."""

    array: Array
    varies: bool = False
    path: str = ""  # of the parameter or persistent array that it is


@dataclass
class Call:
    function: Any
    inputs: list[Value]
    outputs: list[Value]
    twin: Any = None  # the same call in the other trace

    @property
    def layer(self) -> str:
        """The path of the link whose parameters the call reads, if any."""
        return next((x.path.rpartition("/")[0] or "/" for x in self.inputs if x.path), "")


@dataclass
class Trace:
    inputs: list[Value]
    calls: list[Call]
    outputs: Any  # what the model returned, with a Value for each Variable


@contextlib.contextmanager
def evaluating() -> Iterator[None]:
    """Enter evaluation mode, and put the random state back afterwards."""
    state = random.get_state()
    try:
        with using_config("train", False), no_backprop_mode(), np.errstate(all="ignore"):
            yield
    finally:
        random.set_state(state)


def stand_in(model: Link, example: Any) -> Link:
    """Return a copy of `model` that tracing may change."""
    if not isinstance(model, Link):
        raise TypeError(
            f"model must be a Link, got {type(model).__name__}: wrap a function in minilow.Sequential"
        )
    if isinstance(model, Classifier) and not isinstance(example, tuple):
        raise ValueError("model is a Classifier, which takes labels and gives a loss: pass model.predictor")
    return model.copy("copy")


def example_arrays(example: Any) -> list[np.ndarray]:
    """Return one example batch, or a tuple of them, on the CPU."""
    arrays = []
    for x in example if isinstance(example, tuple) and example else (example,):
        x = x.array if isinstance(x, Variable) else x
        if not cuda.is_array(x) or x.dtype.name not in DTYPES:
            found = getattr(x, "dtype", type(x).__name__)
            raise TypeError(f"example must be an array of real numbers or a tuple of them, got {found}")
        if not x.ndim or not x.size:
            raise ValueError(f"example must be a batch of one sample or more, got shape {x.shape}")
        arrays.append(cuda.to_cpu(x).astype(x.dtype.name, copy=False))  # in native byte order
    return arrays


def named_state(model: Link) -> dict[str, Any]:
    """Return the arrays of the parameters, and the persistent arrays and numbers, by path."""
    state = {path: param.array for path, param in model.namedparams()}
    for path, link in model.namedlinks():
        state |= {f"{path.rstrip('/')}/{name}": getattr(link, name) for name in persistent_names(link)}
    plain = (type(None), int, float, np.generic)
    return {path: value for path, value in state.items() if cuda.is_array(value) or isinstance(value, plain)}


def same(a: Any, b: Any) -> bool:
    """Return whether two arrays or plain values are equal, counting NaN as equal to itself."""
    a, b = (cuda.to_cpu(x) if cuda.is_array(x) else np.asarray(x) for x in (a, b))
    return a.dtype == b.dtype and np.array_equal(a, b, equal_nan=a.dtype.kind == "f")


def trace(model: Link, arrays: list[np.ndarray]) -> Trace:
    """Call `model` and record it. What is computed from constants alone is itself a constant."""
    # By array, not by Variable, so that passing on `h.array` keeps the thread. Entries keep arrays alive.
    seen: dict[int, tuple[Array, Value]] = {}
    records: list[tuple[Any, list[tuple[int, Value]], list[Value]]] = []

    def computed(array: Array) -> Value:
        seen[id(array)] = array, Value(array.copy(order="K"), varies=True)
        return seen[id(array)][1]

    def look_up(array: Array) -> Value:
        # An array that was changed in place no longer is what its Function made.
        if id(array) not in seen or not same(array, seen[id(array)][1].array):
            seen[id(array)] = array, Value(array.copy(order="K"))
        return seen[id(array)][1]

    def record(function: Any, inputs: list[Variable], outputs: list[Variable]) -> None:
        values = [(id(x.array), look_up(x.array)) for x in inputs]
        if type(function) is not Identity and any(x.varies for _, x in values):
            records.append((copy.copy(function), values, [computed(y.array) for y in outputs]))

    def result(y: Any) -> Value:
        if not isinstance(y, Variable) and not cuda.is_array(y):
            raise TypeError(f"model must return a Variable or a tuple of them, got {type(y).__name__}")
        return look_up(as_variable(y).array)

    variables = [as_variable(cuda.to_device(model.device, x.copy())) for x in arrays]
    inputs = [computed(x.array) for x in variables]
    with traced_by(record):
        outputs = mapped(result, model(*variables))
    paths = {id(array): path for path, array in named_state(model).items()}
    for _, values, _ in records:
        for key, value in values:
            value.path = paths.get(key, "")
    return Trace(inputs, [Call(f, [x for _, x in values], ys) for f, values, ys in records], outputs)
