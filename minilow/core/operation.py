"""The base of the built-in Functions, which also describe themselves to frozen models."""

from __future__ import annotations

import functools
import inspect
import typing
from collections.abc import Callable, Collection
from typing import Any

import numpy as np

from minilow.core.function import Function
from minilow.core.specs import Spec
from minilow.utils.arguments import flag, integer, real
from minilow.utils.lengths import broadcast

# Every operation that a frozen model can hold, by its name in files.
OPERATIONS: dict[str, type[Operation]] = {}

# How a setting is checked, by the annotation of its parameter.
_CHECKS: dict[object, Callable[[str, object], object]] = {
    bool: flag,
    int: integer,
    float: real,
    int | None: lambda name, value: value is None or integer(name, value),
    float | None: lambda name, value: value is None or real(name, value),
}
_annotations = functools.cache(typing.get_type_hints)
_signature: Callable[[type], inspect.Signature] = functools.cache(inspect.signature)


def claim_name(classes: dict[str, Any], name: str, kind: type) -> None:
    """Enter one of minilow's own classes under its name in files."""
    if name in classes or not kind.__module__.startswith("minilow."):
        raise TypeError(f"{kind.__name__} cannot take the name {name!r}: each belongs to one built-in class")
    classes[name] = kind


class Operation(Function):
    """A built-in Function, with all that a frozen model knows of it. The defaults suit an elementwise one.

    `class Tanh(Elementwise, name="Tanh")` gives it its name in files, which must never change. A name is not
    inherited, and only minilow's own classes may have one, since a file holds no code.

    Its settings in a file are its constructor's arguments, which it keeps under the same names. Loading
    checks those that are annotated as bool, int or float, and the constructor or `infer` checks the rest.

    Attributes:
        op_name: That name, or None.
        training_only: Why it cannot be frozen, if that is by design.
        monotone_inputs: The inputs in which it is elementwise and monotone, so that a later sign can become
            a threshold on that input.
        array_names: The arguments of `load` that a file holds as arrays, and not as settings.
        packed_inputs: The packed dtypes that it can read.
        rounds_inside: Whether it quantises its own float sums, so that verification must excuse a difference.
    """

    op_name: str | None = None
    training_only = ""
    monotone_inputs: Collection[int] = ()
    array_names: Collection[str] = ()
    packed_inputs: Collection[str] = ()
    rounds_inside = False

    def __init_subclass__(cls, name: str | None = None) -> None:
        super().__init_subclass__()
        cls.op_name = name
        if name is not None:
            claim_name(OPERATIONS, name, cls)

    def settings(self) -> dict[str, Any]:
        """Return the constructor's arguments. A flag that is off by default is left out while it is off."""
        settings = {}
        for name, parameter in _signature(type(self)).parameters.items():
            value = getattr(self, name)
            if parameter.default is not False or value:
                settings[name] = value
        return settings

    @classmethod
    def load(cls, *args: Any, **arguments: Any) -> Operation:
        """Return the operation with these settings and arrays of a file."""
        annotations = _annotations(cls.__init__)
        for name, value in arguments.items():
            if check := _CHECKS.get(annotations.get(name)):
                check(name, value)
        return cls(*args, **arguments)

    def infer(self, *inputs: Any, **kwargs: Any) -> Spec | list[Spec]:
        """Return the Spec of the output, or of each output, given those of the inputs.

        Lengths may be `Length`s. It raises for all that a file could get wrong, allocates little and calls no
        kernel. `forward` may call it on arrays, to check them.
        """
        return Spec(broadcast(*(x.shape for x in inputs)), self.dtype_by_trial(*inputs))

    def dtype_by_trial(self, *inputs: Spec) -> str:
        """Return the dtype that `forward`, which must call no kernel, gives on single elements."""
        with np.errstate(all="ignore"):
            return self.prepare(*inputs)(*(np.zeros((1,) * x.ndim, x.dtype) for x in inputs)).dtype.name

    def prepare(self, *inputs: Any, **kwargs: Any) -> Callable[..., Any]:
        """Return the operation as a function of arrays like these Specs, at any batch size."""
        make = functools.partial(type(self), **self.settings())

        def run(*arrays: np.ndarray) -> np.ndarray | list[np.ndarray]:
            function = make()  # an instance keeps arrays, so none is shared between calls
            function.needs_grad = (False,) * len(arrays)
            outputs = function.forward(arrays)
            return list(outputs) if len(outputs) > 1 else np.asarray(outputs[0])

        return run

    def is_separable(self, *inputs: Spec) -> bool:
        """Return whether each sample is treated alone, given that the samples stay on axis 0."""
        return True
