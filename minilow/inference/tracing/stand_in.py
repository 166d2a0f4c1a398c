"""Running a copy of a model in evaluation mode."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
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
from minilow.inference.graph.nodes import mapped
from minilow.inference.tracing.tracer import Trace, Value, same
from minilow.links.classifier import Classifier
from minilow.utils import mistakes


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
        # Called with the path of each link and what it hands to another, or returns.
        self.watch: Callable[[str, Any], None] | None = None

    def forward_preprocess(self, args: LinkCall) -> None:
        link = args.link
        if id(link) not in self.paths:
            original, name = object.__new__(type(link)), f"<{type(link).__name__}>"
            original.__dict__ = vars(link)
            link.__dict__ = vars(link.copy("copy").to_device(self.model.device))
            self.copies.append((name, original, link))
            self.paths |= {id(below): name + path.rstrip("/") for path, below in link.namedlinks()}
        if self.watch:
            self.watch(self.running[-1], args.args)
        self.running.append(self.paths[id(link)])

    def forward_postprocess(self, args: LinkCall) -> None:
        path = self.running.pop()
        if self.watch:
            self.watch(path, args.out)

    def deleted(self, owner: object) -> None:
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
        self.running[:] = ["/"]
        return mapped(lambda y: _checked_output(y).array, self.model(*inputs))

    def trace(self, arrays: list[np.ndarray], **options: bool) -> Trace:
        """Call the model on arrays that it may change. The options are those of a Trace."""
        self.running[:] = ["/"]
        trace = Trace(self.running, **options)
        for array in filter(cuda.is_array, named_state(self.model).values()):
            trace.remember(array, Value(array))  # with no copy, since `changed` watches these
        variables = [as_variable(cuda.to_device(self.model.device, x)) for x in arrays]
        trace.inputs = [trace.follow(x) for x in variables]
        try:
            with traced_by(trace):
                trace.outputs = mapped(lambda y: trace.value_of(_checked_output(y)), self.model(*variables))
        finally:
            if trace.reading:
                raise trace.reading
        for path, array in named_state(self.model).items():  # some are made by the first call
            if value := trace.known(array):
                value.path = path
                value.owners += (path.rpartition("/")[0] or "/",)
        return trace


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
            traced_by(Trace()),
            StandIn(model, example, device) as stand_in,
        ):
            yield stand_in
    finally:
        random.set_state(state)


def _checked_output(y: object) -> Variable:
    if not isinstance(y, (Variable, np.generic)) and not cuda.is_array(y):
        raise TypeError(f"model must return a Variable or a tuple of them, got {type(y).__name__}")
    return as_variable(y)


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
