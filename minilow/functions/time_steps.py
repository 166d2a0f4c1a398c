"""A batch of sequences laid out as rows, and a product that quantises each of its time steps alone."""

from __future__ import annotations

import copy
import itertools
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from minilow import cuda
from minilow.cuda import Array
from minilow.function import Arrays
from minilow.functions.quantized_product import QuantizedProduct
from minilow.kernels import products
from minilow.kernels.dispatch import cpu
from minilow.kernels.layout import dense
from minilow.kernels.operand import Engine, FloatMatrix, Operand
from minilow.quantizers import slots
from minilow.quantizers.base import Backward, Quantized, Quantizer, active, backward_of, straight_through
from minilow.quantizers.precision import Precision

# With fewer sequences than this, the vectors of minilow's float kernel are mostly empty, and BLAS is faster.
MIN_POOL_BATCH = 12


class Run(NamedTuple):
    """Consecutive time steps in which the same sequences take part."""

    rows: slice
    steps: list[slice]  # the rows of each
    members: Any  # indexes those sequences in the batch


class Schedule:
    """Where each time step's rows lie, once the padding of a (T, B, features) array is left out.

    Attributes:
        kept: None if there is no padding, else the places of those rows among all T·B, on the device.
    """

    def __init__(
        self, length: int, batch: int, lengths: np.ndarray | None = None, device: int = cuda.CPU
    ) -> None:
        self.batch, self.kept, self.runs = batch, None, []
        shape = [(length, batch)]
        if lengths is not None and (lengths < length).any():
            self.kept = cuda.to_device(device, np.flatnonzero(np.arange(length)[:, None] < lengths))
            ends = np.unique(np.append(lengths, 0)).tolist()
            shape = [(end - start, int((lengths > start).sum())) for start, end in itertools.pairwise(ends)]
        first = 0
        for count, size in shape or [(0, batch)]:
            steps = [slice(first + t * size, first + (t + 1) * size) for t in range(count)]
            members = slice(None) if self.kept is None or size == batch else self.kept[steps[0]] % batch
            self.runs.append(Run(slice(first, first + count * size), steps, members))
            first += count * size
        self.size, self.steps = first, [step for run in self.runs for step in run.steps]


def _joined(parts: Sequence[Operand]) -> Operand:
    return parts[0].joined(parts[1:]) if len(parts) > 1 else parts[0]


def _summed(gradients: Sequence[Sequence[Array]]) -> list[Array]:
    columns = ([g for g in column if g is not None] for column in zip(*gradients))
    return [sum(parts[1:], parts[0]) if parts else None for parts in columns]


class PerTimeStep:
    """A quantiser, or None, applied to each step's rows alone. They come all at once or a step at a time."""

    def __init__(
        self, quantizer: Quantizer | None, schedule: Schedule, dtype: Any, packed: bool, needs_grad: bool
    ) -> None:
        self.quantizer: Any = active(quantizer)
        self.schedule, self.dtype, self.packed, self.needs_grad = schedule, dtype, packed, needs_grad
        self.parts: dict[int, Operand] = {}  # by first row
        self.rounders: dict[int, Any] = {}  # by number of rows
        self.store: Array = None  # what those wrote

    def __call__(self, x: Array, rows: slice | None, keep: bool = False) -> Quantized:
        """Quantise the `rows` of one step, or all of them if that is None. `keep` is for `all_steps`."""
        if rows is not None and keep and self.quantizer is not None:
            if len(x) not in self.rounders:
                self.rounders[len(x)] = slots.rounder_for(self.quantizer, x)
            if rounder := self.rounders[len(x)]:
                if self.store is None:
                    self.store = cuda.get_array_module(x).empty((self.schedule.size, x.shape[1]), x.dtype)
                rounder(x, out := self.store[rows])
                return Quantized(FloatMatrix(out), self._backward(x))
        result = self._sequence(x) if rows is None else self._alone(x)
        if keep:
            self.parts[0 if rows is None else rows.start] = result.value
        return result

    def all_steps(self) -> Operand:
        """Return all the rows that were kept."""
        return _joined([self.parts[i] for i in sorted(self.parts)]) if self.parts else FloatMatrix(self.store)

    def _backward(self, x: Array) -> Backward:
        return backward_of(self.quantizer, x) if self.needs_grad else straight_through

    def _alone(self, x: Array) -> Quantized:
        slots.parameters(self.quantizer, x, -1)  # which may start from the first data that they see
        return slots.operand(self.quantizer, x, -1, self.dtype, self.packed, self.needs_grad)

    def _sequence(self, x: Array) -> Quantized:
        runs, steps = self.schedule.runs, self.schedule.steps
        if slots.is_elementwise(self.quantizer) and not slots.is_link(self.quantizer):
            return self._alone(x)
        rounders: list[Any] = [slots.rounder_for(self.quantizer, x[run.steps[0]]) for run in runs]
        if all(rounders):
            values = dense(x)
            out = cuda.get_array_module(x).empty_like(values)
            for rounder, run in zip(rounders, runs):
                rounder(values[run.rows], out[run.rows])
            value: Operand = FloatMatrix(out.astype(x.dtype, copy=False).astype(self.dtype, copy=False))
            passes = self._backward(x) is straight_through
            backwards: Any = [] if passes else [self._backward(x[rows]) for rows in steps]
        else:
            parts, backwards = zip(*(self._alone(x[rows]) for rows in steps))
            value = _joined(parts)

        def backward(g: Array) -> Arrays:
            results = [inner(g[rows]) for inner, rows in zip(backwards, steps)]
            gx = cuda.get_array_module(g).concatenate([result[0] for result in results])
            return gx, *_summed([result[1:] for result in results])

        return Quantized(value, straight_through if set(backwards) <= {straight_through} else backward)


class WeightsFirst(products.Form):
    """Takes x·wᵀ as a view of w·xᵀ, for which the float kernel packs one step's x and not the weights."""

    transposed: Array = None

    def _times(self, w: Array, x: Array) -> Array:
        out = np.empty((1, len(w), len(x)), np.float32)
        cpu().kernels.dot_ordered(w[None], x[None], False, out)
        return out[0].T

    def forward(self, x: Operand, w: Operand, engine: Engine, bias: Array = None) -> tuple[Array, str]:
        if bias is not None or x.kind != "floats":
            return super().forward(x, w, engine, bias)
        return self._times(w.unpack(), x.unpack()), "fma"

    def input_gradient(self, g: Operand, w: Operand, engine: Engine) -> Array:
        if self.transposed is None:
            self.transposed = dense(w.unpack().T)
        return self._times(self.transposed, g.unpack())


class RecurrentProduct(QuantizedProduct):
    """x·Wᵀ + b as a linear layer would give it if it were called at each time step.

    W is quantised once, and its gradient is one product over all the steps. The rows come a step at a time
    if `by_step`, else all at once.

    Attributes:
        late_bias: b if the caller is to add it, which spares a pass. It is None if b is already in the
            results.
    """

    bias: Array
    late_bias: Array

    def __init__(
        self,
        precision: Precision,
        W: Array,
        b: Array,
        dtype: Any,
        schedule: Schedule,
        record: bool,
        by_step: bool,
    ) -> None:
        super().__init__(precision, dtype, (record, record))
        self.schedule, self.weight = schedule, super().quantize("weight", W, 1)
        self.input = PerTimeStep(precision.input, schedule, dtype, self.packed, record)
        self.output = PerTimeStep(precision.output, schedule, dtype, False, record)
        b = None if b is None else dense(b).astype(dtype, copy=False)
        self.bias, self.late_bias = (None, b) if precision.output is None else (b, None)
        self.rows: slice | None = None  # those being worked on
        self.backwards: dict[int | None, tuple[Backward, Backward]] = {}  # of input and output, by first row
        # BLAS would repack W at every step, and its spinning threads would starve the kernels in between.
        self.pooled = self.packed and products.has_pool(W) and schedule.batch >= MIN_POOL_BATCH
        if self.pooled and by_step and self.weight.value.kind == "floats":
            self.form = WeightsFirst()

    def quantize(self, slot: str, x: Array, index: int) -> Quantized:
        return self.weight if index else self.input(x, self.rows, keep=True)

    def choose_engine(self, x: Operand, w: Operand) -> Engine:
        return "pool" if self.pooled else super().choose_engine(x, w)

    def round(self, slot: str, g: Array, axis: int) -> Array:
        if slot == "grad_weight":
            return super().round(slot, g, axis)
        per_step = self.gradient_slots[slot]
        if per_step.quantizer is None:
            return g
        return per_step(g, self.rows, keep=slot == "grad_output").value.unpack()

    def forward_rows(self, x: Array, rows: slice | None = None) -> Array:
        """Return the product for the `rows` of one step, or by default for all of them."""
        self.rows = rows
        y, output_backward = self.forward(x, None, self.bias), straight_through
        if self.output.quantizer is not None:
            value, output_backward = self.output(y, rows)
            y = value.unpack().copy(order="C")  # the gates overwrite it
        self.backwards[rows and rows.start] = self.input_backward, output_backward
        return y

    def for_backward(self, g: Array) -> RecurrentProduct:
        """Return a copy for one backward pass. `g`, for all the rows, may be filled a step at a time."""
        twin = copy.copy(self)
        twin._start_backward(g)
        return twin

    def _start_backward(self, g: Array) -> None:
        self.gradient_slots = {
            slot: PerTimeStep(getattr(self.precision, slot), self.schedule, self.dtype, False, False)
            for slot in ("grad_output", "grad_input")
        }
        self.g = self.unrounded = g  # after the output's quantiser, and before it
        self.of_input: list[Any] = []  # each step's gradients of the quantisers' parameters
        self.of_output: list[Any] = []

    def backward_rows(self, rows: slice | None = None, wanted: bool = True) -> Array:
        """Return the gradient of the x that went with `rows`, if it is `wanted`."""
        self.rows, g = rows, self.g if rows is None else self.g[rows]
        self.input_backward, output_backward = self.backwards[rows and rows.start]
        if output_backward is not straight_through:
            if self.unrounded is self.g:
                self.unrounded = cuda.get_array_module(g).empty_like(self.g)
            self.unrounded[rows or ...], *others = output_backward(g.copy())
            g = self.unrounded[rows or ...]
            self.of_output.append(others)
        g = self.round("grad_output", g, -1)
        if not (wanted or slots.is_link(self.input.quantizer)):
            return None
        gx, *others = self.input_gradients(self.input_sums(FloatMatrix(g)), self.dtype)
        self.of_input.append(others)
        return gx

    def finish_backward(self, wanted: bool) -> Arrays:
        """Return the gradient of W, if it is `wanted`, and those of the three quantisers' parameters."""
        totals: Sequence[Array] = ()
        if wanted or slots.is_link(active(self.precision.weight)):
            x, incoming = self.input.all_steps(), self.gradient_slots["grad_output"]
            g = self.unrounded if incoming.quantizer is None else incoming.all_steps().unpack()
            # grad_weight rounds each step's share before they are added.
            for rows in self.schedule.steps if active(self.precision.grad_weight) else [slice(None)]:
                self.x = x.map_rows(operator.itemgetter(rows))
                share = self.weight_gradients(FloatMatrix(g[rows]), self.dtype)
                totals = _summed([totals, share]) if totals else share
        gW, *of_weight = totals or [None]
        return gW, *_summed(self.of_input), *of_weight, *_summed(self.of_output)
