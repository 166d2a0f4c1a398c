"""A batch of sequences laid out as rows, and a product that quantises each of its time steps alone."""

from __future__ import annotations

import copy
import itertools
import operator
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from minilow import cuda
from minilow.core.function import Arrays
from minilow.cuda import Array
from minilow.functions.quantized_product import QuantizedProduct
from minilow.functions.sum_gradient import backward_product, nonzero, unscaled
from minilow.kernels.block_matrix import in_runs
from minilow.kernels.device import memory
from minilow.kernels.layout import dense
from minilow.kernels.matmul import products
from minilow.kernels.matmul.fixed_weights import FixedWeights
from minilow.kernels.matmul.integers import as_integers
from minilow.kernels.operand import Engine, FloatMatrix, Operand
from minilow.quantizers import slots
from minilow.quantizers.accumulator import weights_for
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
    """A quantiser, or None, applied to each step's rows alone. They come all at once or a step at a time.

    Attributes:
        passes: Whether the gradient passes straight through, or none is needed.
        even: Whether the rows of each step so far have had the same scale, or none.
    """

    def __init__(
        self, quantizer: Quantizer | None, schedule: Schedule, dtype: Any, packed: bool, needs_grad: bool
    ) -> None:
        self.quantizer: Any = active(quantizer)
        self.schedule, self.dtype, self.packed, self.needs_grad = schedule, dtype, packed, needs_grad
        self.steppers: dict[int, Any] = {}  # by number of rows
        tracked: Any = self.quantizer if needs_grad else None
        self.passes = tracked is None or backward_of(tracked, None) is straight_through
        self.even = True

    def __call__(self, x: Array, rows: slice | None) -> tuple[Operand, Backward]:
        """Quantise the `rows` of one step, or all of them if that is None."""
        if rows is None:
            return self._sequence(x)
        if stepper := self.steppers.get(len(x)) or self._stepper(x):
            backward = straight_through if self.passes else backward_of(self.quantizer, x)
            return self._noted(stepper(x)), backward
        return self._alone(x)

    def _stepper(self, like: Array) -> Any:
        if len(like) not in self.steppers:
            self.steppers[len(like)] = slots.stepper(self.quantizer, like, self.dtype, self.packed)
        return self.steppers[len(like)]

    def _noted(self, value: Operand) -> Operand:
        self.even &= value.scale is None or value.scale.shape[-1] == 1
        return value

    def _alone(self, x: Array) -> Quantized:
        slots.parameters(self.quantizer, x, -1)  # which may start from the first data that they see
        result = slots.operand(self.quantizer, x, -1, self.dtype, self.packed, self.needs_grad)
        self._noted(result.value)
        return result

    def _sequence(self, x: Array) -> Quantized:
        runs, steps = self.schedule.runs, self.schedule.steps
        elementwise = slots.is_elementwise(self.quantizer)
        if not steps or (elementwise and not slots.is_link(self.quantizer)):
            return self._alone(x)
        steppers = [self._stepper(x[run.steps[0]]) for run in runs]
        if all(steppers):
            stacks = (self._noted(each(x[run.rows], len(run.steps))) for each, run in zip(steppers, runs))
            value = _joined([stack.reshape_rows(stack.shape[0] * stack.shape[1]) for stack in stacks])
            backwards: Any = [] if self.passes else [backward_of(self.quantizer, x[rows]) for rows in steps]
        else:
            parts, backwards = zip(*(self._alone(x[rows]) for rows in steps))
            value = _joined(parts)
            if elementwise and value.kind != parts[-1].kind:  # codes with a zero point do not join
                value = self._alone(x).value

        def backward(g: Array) -> Arrays:
            results = [inner(g[rows]) for inner, rows in zip(backwards, steps)]
            gx = cuda.get_array_module(g).concatenate([result[0] for result in results])
            return gx, *_summed([result[1:] for result in results])

        return Quantized(value, straight_through if set(backwards) <= {straight_through} else backward)


class OverSteps(products.Form):
    """The weight gradient of many steps. Where both operands have a scale per step, each is a block of it."""

    def __init__(self, schedule: Schedule) -> None:
        self.edges = np.array([0, *(rows.stop for rows in schedule.steps)], np.int64)

    def weight_gradient(self, g: Any, x: Any, engine: Engine) -> Array:
        g, x = pair = as_integers(g), as_integers(x)
        # Tiles start afresh at each step, so their runs of rows serve the other operand too.
        edges = next((y.row_edges for y in pair if y.row_edges is not None), self.edges)
        g, x = (y if y.scale is None or y.scale.size == 1 else in_runs(y, edges) for y in pair)
        if x.span[1] > 127:  # under blocks, only the kernel's first operand may be that large
            return super().weight_gradient(x, g, engine).T
        return super().weight_gradient(g, x, engine)


class RecurrentProduct(QuantizedProduct):
    """x·Wᵀ + b as a linear layer would give it if it were called at each time step.

    W is quantised and laid out once, and its gradient is one product over all the steps. The rows come a step
    at a time if `by_step`, else all at once.

    Attributes:
        late_bias: b if the caller is to add it, which spares a pass. It is None if b is already in the
            results.
    """

    bias: Array
    late_bias: Array
    engine: Any = None  # until the first product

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
        self.schedule, self.accumulator = schedule, precision.accumulator
        self.w, self.weight_backward = self.quantize("weight", W, 1)
        self.weight_scale = self.w.scale if active(precision.grad_sums) else None
        self.input = PerTimeStep(precision.input, schedule, dtype, self.encodes(precision.input), record)
        self.output = PerTimeStep(precision.output, schedule, dtype, False, record)
        b = None if b is None else dense(b).astype(dtype, copy=False)
        self.bias, self.late_bias = (None, b) if precision.output is None else (b, None)
        # By first row: the quantised x, and the backward functions of its quantiser and of the output's.
        self.pieces: dict[int, tuple[Any, Backward, Backward]] = {}
        # BLAS would repack W at every step, and its spinning threads would starve the kernels in between.
        self.pooled = self.packed and products.has_pool(W) and schedule.batch >= MIN_POOL_BATCH
        # Some precisions need each step's own codes, so even rows that come together are taken apart.
        shares = record and active(precision.grad_weight) is not None and self.w.kind == "integers"
        self.by_step = by_step or precision.needs_integers or shares
        if self.by_step:
            self.form = FixedWeights()

    def choose_engine(self, x: Operand, w: Operand) -> Engine:
        if self.pooled:
            return "pool"
        return super().choose_engine(x, w) if self.ordered or "bits" in (x.kind, w.kind) else "blas"

    def forward_rows(self, x: Array, rows: slice | None = None) -> Array:
        """Return the product for the `rows` of one step, or by default for all of them."""
        if rows is None:
            x = x.astype(self.dtype) if self.packed and x.itemsize == 8 else x
            if self.by_step:
                y = memory.empty((len(x), self.w.shape[0]), self.dtype, x)
                for step in self.schedule.steps:
                    y[step] = self.forward_rows(x[step], step)
                return y
        (x, input_backward), output_backward = self.input(x, rows), straight_through
        if self.engine is None:
            self.engine = self.choose_engine(x, self.w)
        w = weights_for(self.accumulator, x, self.w, self.form)
        y, self.kernel = self.form.forward(x, w, self.engine, self.bias)
        if self.output.quantizer is not None:
            value, output_backward = self.output(y, rows)
            y = value.unpack().copy(order="C")  # the gates overwrite it
        if self.wanted[1]:
            self.pieces[rows.start if rows else 0] = x, input_backward, output_backward
        return y

    def for_backward(self, g: Array) -> RecurrentProduct:
        """Return a copy for one backward pass. `g`, for all the rows, may be filled a step at a time."""
        twin = copy.copy(self)
        twin._start_backward(g)
        return twin

    def _start_backward(self, g: Array) -> None:
        last = active(self.precision.grad_sums) or active(self.precision.grad_output)
        self.of_sums = active(self.precision.grad_sums) is not None
        # Blocks that do not transpose, such as MX's, leave the backward products to floats.
        one_way = self.w.kind == "integers" and self.w.edges is not None and self.w.row_edges is None
        encodes = last is not None and last.bits > 1 and self.encodes(last) and (self.of_sums or not one_way)
        self.gradient = PerTimeStep(last, self.schedule, self.dtype, encodes, False)
        self.grad_input = PerTimeStep(self.precision.grad_input, self.schedule, self.dtype, False, False)
        self.g = self.unrounded = g  # after the output's quantiser, and before it
        self.rounded: dict[int, Operand] = {}  # by first row
        self.of_input: list[Any] = []  # each step's gradients of the quantisers' parameters
        self.of_output: list[Any] = []
        self.w = self.w if self.weight_scale is None else unscaled(self.w)

    def backward_rows(self, rows: slice | None = None, wanted: bool = True) -> Array:
        """Return the gradient of the x that went with `rows`, if it is `wanted`."""
        if rows is None and self.by_step:
            parts = [self.backward_rows(step, wanted) for step in self.schedule.steps]
            return None if parts[0] is None else cuda.get_array_module(self.g).concatenate(parts)
        g, first = self.g if rows is None else self.g[rows], rows.start if rows else 0
        x, input_backward, output_backward = self.pieces[first]
        if output_backward is not straight_through:
            if self.unrounded is self.g:
                self.unrounded = cuda.get_array_module(g).empty_like(self.g)
            self.unrounded[rows or ...], *others = output_backward(g.copy())
            g = self.unrounded[rows or ...]
            self.of_output.append(others)
        scale = None
        if self.of_sums:
            scale, g = nonzero(x.scale), self.round("grad_output", g, -1)
            g = self.times_scales(g, x.scale, self.weight_scale)
        g = FloatMatrix(g) if self.gradient.quantizer is None else self.gradient(g, rows)[0]
        self.rounded[first] = g
        if not (wanted or slots.is_link(self.input.quantizer)):
            return None
        sums = backward_product(self.form.input_gradient, g, self.w, scale, None, self.engine)
        gx, *others = input_backward(sums)
        self.of_input.append(others)
        return gx if self.grad_input.quantizer is None else self.grad_input(gx, rows)[0].unpack()

    def finish_backward(self, wanted: bool) -> Arrays:
        """Return the gradient of W, if it is `wanted`, and those of the three quantisers' parameters."""
        totals: Sequence[Array] = ()
        if wanted or slots.is_link(active(self.precision.weight)):
            self.scales = None, self.weight_scale
            for g, x in self._operands():
                self.x = x
                share = self.weight_gradients(g, self.dtype)
                totals = _summed([totals, share]) if totals else share
        gW, *of_weight = totals or [None]
        return gW, *_summed(self.of_input), *of_weight, *_summed(self.of_output)

    def _operands(self) -> Iterable[tuple[Operand, Operand]]:
        """Return g and x for the weight gradient. They stay in steps if `grad_weight` rounds each share."""
        gs = [g for _, g in sorted(self.rounded.items())]
        xs = [x for _, (x, *_) in sorted(self.pieces.items())]
        xs = [unscaled(x) if self.of_sums and x.scale is not None else x for x in xs]
        if active(self.precision.grad_weight):
            if self.by_step:
                return zip(gs, xs)
            steps = map(operator.itemgetter, self.schedule.steps)
            return ((gs[0].map_rows(step), xs[0].map_rows(step)) for step in steps)
        g, x = FloatMatrix(self.unrounded) if self.gradient.quantizer is None else _joined(gs), _joined(xs)
        even = self.gradient.even and (self.input.even or self.of_sums)
        if even and all(y.kind != "floats" and getattr(y, "zero", None) is None for y in (g, x)):
            self.form = OverSteps(self.schedule)
        return [(g, x)]
