"""Running a copy of a model in evaluation mode, and recording the Functions that its input passes through."""

from __future__ import annotations

import contextlib
import copy
import weakref
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from minilow import cuda, random
from minilow.core.configuration import no_backprop_mode, using_config
from minilow.core.function import traced_by
from minilow.core.hooks import LinkCall, LinkHook
from minilow.core.link import Link, persistent_names
from minilow.core.specs import DTYPES
from minilow.core.variable import Variable, as_variable
from minilow.cuda import Array
from minilow.functions.arithmetic import Identity
from minilow.inference.graph.nodes import mapped
from minilow.links.classifier import Classifier
from minilow.utils import mistakes


@dataclass(eq=False)
class Value:
    """An array that the model used. It `varies` if Functions made it from the input; else it is constant.

    Unless the trace keeps them, the `array` of one that varies has its shape and dtype, but takes no memory.
    """

    array: Array
    varies: bool = False
    path: str = ""  # of the parameter or persistent array that it is
    maker: Any = None  # for a constant, the Call that made it, if the trace follows those


@dataclass
class Call:
    function: Any
    inputs: list[Value]
    outputs: list[Value]
    caller: str  # the path of the link that made the call
    twin: Any = None  # the same call in the other trace
    numbers: list[int] = field(default_factory=list)  # of its outputs in the graph

    @property
    def reads(self) -> list[Value]:
        return self.inputs

    @property
    def layer(self) -> str:
        """The path of the link whose parameters the call reads, if any."""
        return next((x.path.rpartition("/")[0] or "/" for x in self.inputs if x.path), "")

    def __str__(self) -> str:
        place = self.layer or self.caller
        return self.function.label if place == "/" and not self.layer else f"{self.function.label} in {place}"


@dataclass
class Trace:
    inputs: list[Value]
    calls: list[Call]
    outputs: Any  # what the model returned, with a Value for each Variable
    escapes: list[str]  # the links in which Python read a mask that varies


class StandIn(LinkHook):
    """A copy of a model that tracing may change. As a hook, it follows the links that run.

    A link that is reached through a closure or a global is not part of the copy. From its first call until
    the end of the `with` block, it holds a copy of its own attributes instead.
    """

    name = "minilow.StandIn"

    def __init__(self, model: Link, example: Any, device: int | None) -> None:
        if not isinstance(model, Link):
            raise TypeError(
                f"model must be a Link, got {type(model).__name__}: wrap a function in minilow.Sequential"
            )
        if isinstance(model, Classifier) and not isinstance(example, tuple):
            raise ValueError(
                "model is a Classifier, which takes labels and gives a loss: pass model.predictor"
            )
        self.model = model.copy("copy") if device is None else model.copy("copy").to_device(device)
        self.paths = {id(link): path for path, link in self.model.namedlinks()}
        self.copies = [("", model, self.model)]  # each with a name and its original
        self.running: list[str] = []
        self.watch: Any = None  # called with the path of each link and what it hands to another, or returns

    def forward_preprocess(self, args: LinkCall) -> None:
        link = args.link
        if id(link) not in self.paths:
            original, name = object.__new__(type(link)), f"<{type(link).__name__}>"
            original.__dict__, link.__dict__ = (
                vars(link),
                vars(link.copy("copy").to_device(self.model.device)),
            )
            self.copies.append((name, original, link))
            self.paths |= {id(below): name + path.rstrip("/") for path, below in link.namedlinks()}
        if self.watch:
            self.watch(self.running[-1], args.args)
        self.running.append(self.paths[id(link)])

    def forward_postprocess(self, args: LinkCall) -> None:
        path = self.running.pop()
        if self.watch:
            self.watch(path, args.out)

    def deleted(self, owner: Any) -> None:
        for _, original, link in self.copies[1:]:
            link.__dict__ = vars(original)

    def changed(self) -> list[str]:
        """Return the paths of the parameters and persistent values that running has set."""
        states = [(name, named_state(original), named_state(twin)) for name, original, twin in self.copies]
        return [
            name + path for name, old, new in states for path in new if not same(old.get(path), new[path])
        ]

    def paths_with_nan(self) -> list[str]:
        """Return the paths of the parameters and persistent values that hold a NaN."""
        return [
            name + path
            for name, _, twin in self.copies
            for path, value in named_state(twin).items()
            if has_nan(value)
        ]

    def __call__(self, *inputs: Any) -> Any:
        self.running = ["/"]
        return mapped(_checked_output, self.model(*inputs))

    def trace(self, arrays: list[np.ndarray], keep: bool = False, with_makers: bool = False) -> Trace:
        """Call the model on arrays that it may change. What comes from constants alone is a constant."""
        # By array, not by Variable, so that passing on `h.array` keeps the thread.
        seen: dict[int, tuple[weakref.ref[Array], int, Value]] = {}
        calls, escapes = [], []

        def note(array: Array, varies: bool) -> Value:
            shape_alone = np.broadcast_to(np.zeros((), array.dtype), array.shape)
            value = Value(shape_alone if varies and not keep else array.copy(order="K"), varies)
            seen[id(array)] = weakref.ref(array), _checksum(array), value
            return value

        def look_up(array: Array) -> Value:
            # An array that was changed in place no longer is what its Function made.
            reference, checksum, value = seen.get(id(array), (lambda: None, 0, None))
            return (
                value
                if value and reference() is array and checksum == _checksum(array)
                else note(array, False)
            )

        def record(function: Any, inputs: list[Variable], outputs: list[Variable]) -> None:
            values = [look_up(x.array) for x in inputs]
            varies = any(x.varies for x in values)
            if function is None and varies:
                escapes.append(self.running[-1])
            if function is None or type(function) is Identity or not (varies or with_makers):
                return
            call = Call(
                copy.copy(function), values, [note(y.array, varies) for y in outputs], self.running[-1]
            )
            if varies:
                calls.append(call)
            for y in () if varies else call.outputs:
                y.maker = call

        variables = [as_variable(cuda.to_device(self.model.device, x)) for x in arrays]
        inputs = [note(x.array, True) for x in variables]
        with traced_by(record):
            outputs = mapped(look_up, self(*variables))
        for path, array in named_state(self.model).items():
            if id(array) in seen and seen[id(array)][0]() is array:
                seen[id(array)][2].path = path
        return Trace(inputs, calls, outputs, escapes)


@contextlib.contextmanager
def standing_in(model: Link, example: Any, device: int | None = None) -> Iterator[StandIn]:
    """Yield a StandIn in evaluation mode, with no warnings, and put the random state back afterwards."""
    state = random.get_state()
    try:
        with (
            using_config("train", False),
            no_backprop_mode(),
            np.errstate(all="ignore"),
            mistakes.quiet(),
            traced_by(lambda *ignored: None),
            StandIn(model, example, device) as stand_in,
        ):
            yield stand_in
    finally:
        random.set_state(state)


def _checked_output(y: Any) -> Array:
    if not isinstance(y, (Variable, np.generic)) and not cuda.is_array(y):
        raise TypeError(f"model must return a Variable or a tuple of them, got {type(y).__name__}")
    return as_variable(y).array


def _checksum(array: Array) -> int:
    return zlib.crc32(cuda.to_cpu(array).ravel(order="K"))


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


def has_nan(x: Array | float | None) -> bool:
    """Return whether an array or a plain value holds a NaN."""
    array = cuda.to_cpu(x) if cuda.is_array(x) else np.asarray(x)
    return array.dtype.kind == "f" and bool(np.isnan(array).any())


def same(a: Any, b: Any) -> bool:
    """Return whether two arrays or plain values are equal, counting NaN as equal to itself."""
    a, b = (cuda.to_cpu(x) if cuda.is_array(x) else np.asarray(x) for x in (a, b))
    return a.dtype == b.dtype and np.array_equal(a, b, equal_nan=a.dtype.kind == "f")
