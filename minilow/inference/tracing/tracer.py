"""Recording the Functions that a model's input passes through, and what its Python does with lengths."""

from __future__ import annotations

import copy
import itertools
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from minilow import cuda
from minilow.core.function import Function, current_tracer, traced_by
from minilow.core.variable import Variable, as_variable, held_array
from minilow.cuda import Array
from minilow.functions.arithmetic import Identity
from minilow.functions.shapes import pad
from minilow.inference.graph.expressions import AXIS, Expression
from minilow.inference.graph.nodes import Condition, leaves
from minilow.inference.tracing.symbols import HiddenArray, Symbol, running_trace, with_plain_numbers
from minilow.utils import mistakes

_serials = itertools.count(1)
_INNER_PACKAGES = (
    "numpy",
    "minilow.core",
    "minilow.functions",
    "minilow.inference",
    "minilow.kernels",
    "minilow.utils",
)


class DataRead(ValueError):
    """The model's Python read data that come from the input."""


@dataclass(eq=False)
class Value:
    """An array that the model used. It `varies` if Functions made it from the input; else it is constant.

    A Variable holds the Value that it is as `traced`. Unless the trace keeps them, the `array` of one that
    varies has its shape and dtype, but takes no memory.
    """

    array: Array
    varies: bool = False
    trace: int = 0  # the serial number of the trace, and its own place among the `values` there
    place: int = 0
    path: str = ""  # of the parameter or persistent array that it is
    owners: tuple[str, ...] = ()  # the paths of the links that hold it, of which a tied weight has several
    maker: Call | None = None  # the call that made a constant, if the trace follows those
    view: Array = None  # the constant as the model gave it, if it is a part of a larger array

    def shape(self) -> tuple[Any, ...]:
        """Return the shape that the model sees."""
        trace = running_trace(self.trace)
        if trace is None or not trace.strict:
            return self.array.shape
        return tuple(Symbol(n, (AXIS, self.place, i), self.trace) for i, n in enumerate(self.array.shape))

    def shown(self, array: Array) -> Array:
        """Return what the model sees of the array."""
        trace = running_trace(self.trace) if self.varies else None
        if trace is not None and trace.strict:
            return HiddenArray(trace, self, array)
        if trace is not None:
            trace.remember(array, self)  # so that passing on `h.array` keeps the thread
        return array

    def __deepcopy__(self, memo: Any) -> Value:
        return self


@dataclass
class Call:
    """One use of a Function."""

    function: Any
    inputs: list[Value]
    outputs: list[Value]
    caller: str  # the path of the link that made the call
    plain: slice  # the trace's `plain` numbers that were made since the call before
    arguments: dict[str, Any]  # the Function's attributes as the model gave them, with any Symbols
    twin: Any = None  # the same call in the other trace
    numbers: list[int] = field(default_factory=list)  # of its outputs in the graph

    @property
    def reads(self) -> list[Value]:
        return self.inputs

    @property
    def layer(self) -> str:
        """The path of the link whose parameters the call reads, if any."""
        owners = next((x.owners for x in self.inputs if x.owners), ("",))
        return self.caller if self.caller in owners else owners[-1]

    def __str__(self) -> str:
        place = self.layer or self.caller
        return self.function.label if place == "/" and not self.layer else f"{self.function.label} in {place}"


class Trace:
    """One run of a model.

    Args:
        running: The paths of the links that are running, innermost last.
        strict: Whether lengths are Symbols, and reading the data is an error.
        keep: Whether to keep the arrays that vary.
        with_makers: Whether to note how constants are made, for they may follow a dynamic axis.

    Attributes:
        values: Those whose shapes may vary, in order. An expression names one by its place here.
        outputs: What the model returned, with a Value for each Variable.
        conditions: The comparisons of lengths that held, each with its file and line.
        plain: The expressions that were turned into plain numbers, likewise.
        may_ignore_inputs: Whether an input that reaches no output is no sign of a mistake.
        reading: The error about the first time that Python read the data.
    """

    def __init__(
        self,
        running: Sequence[str] = ("/",),
        strict: bool = False,
        keep: bool = False,
        with_makers: bool = False,
    ) -> None:
        self.running = running
        self.strict, self.keep, self.with_makers = strict, keep, with_makers
        self.serial = next(_serials)
        self.inputs: list[Value] = []
        self.values: list[Value] = []
        self.calls: list[Call] = []
        self.outputs: Any = None
        self.conditions: list[Condition] = []
        self.plain: list[Condition] = []
        self.reading: ValueError | None = None
        self.may_ignore_inputs = False
        self._by_array: dict[int, tuple[weakref.ref[Array], Value]] = {}
        self._plain_so_far = 0

    def follow(self, x: Variable) -> Value:
        """Make a Variable one that varies."""
        array = held_array(x)
        shape_alone = np.broadcast_to(np.zeros((), array.dtype), array.shape)
        kept = array.copy(order="K") if self.keep else shape_alone
        return self.watch_shape(x, Value(kept, varies=True))

    def watch_shape(self, x: Variable, value: Value) -> Value:
        value.trace, value.place = self.serial, len(self.values)
        self.values.append(value)
        x.traced = value
        return value

    def remember(self, array: Array, value: Value) -> Value:
        self._by_array[id(array)] = weakref.ref(array), value
        return value

    def known(self, array: Array) -> Value | None:
        reference, value = self._by_array.get(id(array), (lambda: None, None))
        return value if reference() is array else None

    def value_of(self, x: Variable) -> Value:
        """Return what a Variable is in this trace."""
        if x.traced is not None and x.traced.trace == self.serial:
            return x.traced
        array = held_array(x)
        value = self.known(array)
        # The model may refill a buffer of its own between two uses.
        if value and (value.varies or same(value.array, array)):
            return value
        view = array if self.with_makers and array.base is not None else None
        return self.remember(array, Value(array.copy(order="K"), view=view))

    def call(self, function: Function, inputs: Sequence[Any], run: Callable[..., Any]) -> Any:
        """Apply a Function by `run(function, *inputs)`, and record it if it reads what varies."""
        variables = [as_variable(x) for x in inputs]
        arguments, plain_before = dict(vars(function)), len(self.plain)
        if self.strict:
            vars(function).update({name: with_plain_numbers(x) for name, x in arguments.items()})
        takes_length = len(self.plain) > plain_before or any(x.traced is not None for x in variables)
        with traced_by(None):
            result = run(function, *variables)
        outputs = list(leaves(result))
        if type(function) is Identity:
            for x, y in zip(variables, outputs):
                y.traced = x.traced
            return result
        varies = any(self._varies(x) for x in variables)
        if varies or self.with_makers:
            values = [self.value_of(x) for x in variables]
            results = [self.follow(y) if varies else self.value_of(y) for y in outputs]
            for y, value in zip(outputs, results) if takes_length and not varies else ():
                self.watch_shape(y, value)  # as that of W[:n]
            recent = slice(self._plain_so_far, len(self.plain))
            self._plain_so_far = len(self.plain)
            call = Call(copy.copy(function), values, results, self.running[-1], recent, arguments)
            if varies:
                self.calls.append(call)
            for y in results:
                y.maker = None if varies or y in values else call
        return result

    def _varies(self, x: Variable) -> bool:
        if x.traced is not None:
            return x.traced.trace == self.serial and x.traced.varies
        value = self.known(held_array(x))
        return value is not None and value.varies

    def at_batch_size(self, x: Variable, count: int) -> Variable:
        """Make it a condition that an input has `count` samples, and return it cut or padded to them."""
        if self.strict and x.traced is not None:
            test = "==", (AXIS, x.traced.place, 0), count
            self.conditions.append(Condition(test, "the batch size that is built into its file"))
        return (x if count == 1 else pad(x, [(0, count - 1)] + [(0, 0)] * (x.ndim - 1), "constant"))[:count]

    def note_condition(self, test: Expression) -> None:
        self.conditions.append(Condition(test, mistakes.line_outside(*_INNER_PACKAGES)))

    def note_plain(self, expression: Expression) -> None:
        self.plain.append(Condition(expression, mistakes.line_outside(*_INNER_PACKAGES)))

    def note_reading(self) -> ValueError:
        """Return the error for a reading of the data. It is kept, since the model might catch it."""
        self.reading = self.reading or DataRead(
            f"cannot freeze the model: at {mistakes.line_outside('minilow', 'numpy')}, in "
            f"{self.running[-1]}, Python control flow or NumPy reads data that come from the input; compute "
            "from Variables with minilow.functions, and choose with F.where or by multiplying with a mask"
        )
        return self.reading


def watched(array: np.ndarray) -> Variable:
    """Return a constant as a Variable whose shape the running trace watches, as it does the input's."""
    x, trace = Variable(array), current_tracer()
    if not isinstance(trace, Trace):
        return x
    trace.watch_shape(x, trace.value_of(x))
    return x[...] if trace.with_makers else x  # a call tells which lengths the array can come from


def same(a: Any, b: Any) -> bool:
    """Return whether two arrays or plain values are equal, counting NaN as equal to itself."""
    if a is b:
        return True
    a, b = (cuda.to_cpu(x) if cuda.is_array(x) else np.asarray(x) for x in (a, b))
    if a.dtype != b.dtype:
        return False
    return np.array_equal(a, b) or (a.dtype.kind == "f" and np.array_equal(a, b, equal_nan=True))
