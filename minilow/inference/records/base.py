"""What a record is, and the pieces that many records share."""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from minilow.inference.graph.lengths import broadcast
from minilow.inference.graph.nodes import FLOATS, MAX_ELEMENTS, FrozenStep, Spec, leaves, require
from minilow.quantizers import stored
from minilow.quantizers.precision import Precision
from minilow.utils.arguments import choice, real


def by_function(step: FrozenStep, function: Any) -> Callable[..., Any]:
    """Return the Function, made with the step's settings, as a function of arrays."""

    def run(*arrays: np.ndarray) -> Any:
        y = function(**step.settings)(*arrays)  # an instance keeps arrays, so none is shared between calls
        return [part.array for part in y] if type(y) is tuple else y.array

    return run


def elementwise(step: FrozenStep, *inputs: Spec) -> Any:
    """The shape rule of operands that broadcast, under settings that are numbers or None."""
    for name, value in step.settings.items():
        if value is not None:
            real(name, value)
    return broadcast(*(x.shape for x in inputs))


class Work(NamedTuple):
    """What `summary` shows of a product. `weights` says which inputs are stored at `bits[1]`."""

    kernel: str = ""
    bits: tuple[int, ...] = ()
    weights: tuple[int, ...] = ()
    macs: int = 0  # for the whole batch
    over_time: bool = False  # whether the rows are those of every time step and sample


@dataclass(frozen=True, eq=False)
class Record:
    """All that the frozen side knows of one operation. The defaults suit an elementwise one.

    Attributes:
        name: Its name in a file, which never changes; None if it is only ever lowered to other records.
        function: The Function whose calls become this record's steps, if there is one.
        settings: The names that a step must have. By default, that Function's attributes and arguments.
        optional: Further settings, which the steps of older files may lack.
        shape: From (step, *input specs) to the output's Spec or a list of them; or to a shape alone, and then
            the Function is tried on single elements for its dtype. Lengths may be `Length`s. It checks all
            that a file could get wrong, allocates little and calls no kernel.
        monotone: Whether each output rises or falls with its own element of an input, so that a later sign
            can become a threshold on that; or a function of (step, the input's position) that says so.
        separable: From (step, *input specs) to whether samples are treated alone, if they stay on axis 0.
        run: From (step, *input specs) to a function of the input values. By default the Function runs.
        run_on_constants: From (step, *inputs), each the value of a constant or else a Spec, to a quicker
            function of the inputs that are no constants, or to None.
        work: From a traced call to its Work, if `summary` always gives it a row.
        arrays: The names of the arrays that a step may hold, or None to leave that check to `shape`.
        reads: The dtypes of the packed values that it takes.
        rounds_inside: Whether it may quantise its own float sums, so that a rounding can change it by much.
    """

    name: str | None
    function: Any = None
    settings: Collection[str] = ()
    shape: Callable[..., Any] = elementwise
    monotone: bool | Callable[[FrozenStep, int], bool] = False
    separable: Callable[..., bool] = lambda step, *inputs: True
    run: Callable[..., Callable[..., Any]] | None = None
    run_on_constants: Callable[..., Callable[..., Any] | None] | None = None
    work: Callable[..., Work] | None = None
    arrays: Collection[str] | None = ()
    reads: Collection[str] = ()
    rounds_inside: bool = False
    optional: Collection[str] = ()

    def infer(self, step: FrozenStep, *inputs: Spec, dtype: str | None = None) -> list[Spec]:
        """Return the specs of the outputs. `dtype` is the first one's, if that is known from another size."""
        result = self.shape(step, *inputs)
        if type(result) is tuple and dtype:
            result = Spec(result, dtype)
        elif type(result) is tuple:
            with np.errstate(all="ignore"):
                y = by_function(step, self.function)(
                    *(np.zeros((1,) * len(x.shape), x.dtype) for x in inputs)
                )
            result = Spec(result, y.dtype.name)
        return [result] if isinstance(result, Spec) else result

    def prepare(self, step: FrozenStep, *inputs: Spec) -> Callable[..., Any]:
        """Return the step as a function of its input values."""
        return self.run(step, *inputs) if self.run else by_function(step, self.function)


def same_floats(step: FrozenStep, x: Spec) -> Spec:
    """The shape rule of an activation whose Function calls a kernel, and so must not be tried."""
    return Spec(x.shape, float_dtype(x))


def float_dtype(*specs: Spec) -> str:
    """Return the floating-point dtype that the specs must share."""
    dtypes = [x.dtype for x in specs]
    require(len(set(dtypes)) == 1, f"the inputs must share a dtype, got {dtypes}")
    return choice("the inputs' dtype", dtypes[0], FLOATS)


def in_first_input(step: FrozenStep, position: int) -> bool:
    return position == 0


def only_first_varies(x: Any, *others: Any) -> bool:
    """Take the inputs of `run_on_constants`."""
    return isinstance(x, Spec) and not any(isinstance(other, Spec) for other in others)


def never(step: FrozenStep, *inputs: Spec) -> bool:
    return False


def off_batch_axis(step: FrozenStep, x: Spec, *others: Spec) -> bool:
    return step.settings["axis"] % len(x.shape) != 0


def quantizer_of(description: Any, x: Spec | None = None, axis: int = -1) -> Any:
    """Return the described quantiser or None, having checked that it can take `x` with channels on `axis`."""
    quantizer = stored.rebuild(description)
    sizes = [n for n in leaves(list((description or {}).values())) if isinstance(n, int)]
    require(max(sizes, default=0) <= MAX_ELEMENTS, f"{description} passes the limit of {MAX_ELEMENTS}")
    if x is not None:
        float_dtype(x)
        for channels in {n for test in stored.comparisons(quantizer) for n in test.threshold.shape}:
            require(
                len(x.shape) > 1 and x.shape[axis] == channels, f"{x.shape} must have {channels} channels"
            )
        if (grid := stored.grid(quantizer)) and quantizer.granularity == "channel":
            require(x.shape[:1] == grid.step.shape, f"{x.shape} must have a slice for each step")
    return quantizer


def precision_of(settings: Any, slots: Collection[str], W: Spec) -> Precision:
    """Return the checked Precision of a product whose settings describe the quantisers in `slots`."""
    quantizers = {slot: quantizer_of(settings[slot]) for slot in slots}
    precision = Precision(**quantizers, accumulate=stored.rebuild_accumulate(settings["accumulate"]))
    operands = [precision.input] if W.packed_axis is not None else [precision.input, precision.weight]
    narrow = all(quantizer is not None and quantizer.bits <= 8 for quantizer in operands)
    require(narrow or not precision.accumulator, "an accumulator takes integers of at most 8 bits")
    return precision


def kernel_of(product: Any) -> str:
    """Name the kernel that a QuantizedProduct ran, and its accumulator."""
    narrow = product.precision.accumulator
    return f"{product.kernel}, {narrow.bits}-bit {narrow.overflow}" if narrow else product.kernel
