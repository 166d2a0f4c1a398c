"""One layer and direction of a recurrent network, over a whole batch of sequences."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from minilow import cuda
from minilow.core.function import Arrays, Function
from minilow.core.operation import Operation
from minilow.core.variable import Parameter, Variable, held_array
from minilow.cuda import Array, get_array_module
from minilow.functions.quantized_product import FULL, sum_dtype
from minilow.functions.time_steps import RecurrentProduct, Run, Schedule
from minilow.kernels.device import memory
from minilow.kernels.device.dispatch import backend
from minilow.kernels.layout import dense
from minilow.kernels.matmul.products import bias_gradient
from minilow.kernels.reference.cells import CELLS, GRU, LSTM
from minilow.quantizers import slots
from minilow.quantizers.base import active
from minilow.quantizers.precision import FORWARD_SLOTS, Precision


class Side(NamedTuple):
    """One of a cell's two products: of the input, or of the hidden state."""

    precision: Precision | None
    W: Variable
    b: Variable | None

    def parameters(self) -> list[Parameter]:
        """Return those of the input's, the weight's and the output's quantisers, shaped for this product."""
        precision, W = self.precision or FULL, self.W.array
        found: list[Parameter] = []
        for slot, width in zip(FORWARD_SLOTS, (W.shape[1], None, W.shape[0])):
            if (quantizer := active(getattr(precision, slot))) is not None:
                seen = W if width is None else self.W.xp.zeros((0, width), W.dtype)
                found += slots.parameters(quantizer, seen, -1)
        return found


class SideInputs(NamedTuple):
    """Where a side's W and b are among the inputs of a Recurrence."""

    precision: Precision
    weight: int
    bias: int | None


class Recurrence(Function):
    """Takes x (rows, I), as the schedule lays it out, and the states; gives y (rows, H) and the last states.

    The inputs after those are, for each side, W, b if there is one, and the quantisers' parameters.

    Attributes:
        sides: After `apply`, the SideInputs of x's product and of the hidden state's.
        products: After `forward`, those two RecurrentProducts.
    """

    def __init__(self, cell: str, schedule: Schedule, reverse: bool = False) -> None:
        self.cell, self.schedule, self.reverse = CELLS.index(cell), schedule, reverse

    def apply(self, x: Variable, states: Sequence[Variable], *sides: Side) -> tuple[Variable, ...]:
        if not len(x):  # no step is taken
            return Variable(x.xp.zeros((0, states[0].shape[1]), x.dtype), requires_grad=False), *states
        inputs, self.sides = [x, *states], []
        for side in sides:
            at = len(inputs)
            self.sides.append(SideInputs(side.precision or FULL, at, None if side.b is None else at + 1))
            inputs += [v for v in (side.W, side.b) if v is not None] + side.parameters()
        self._start_steps(tuple(map(held_array, inputs)))
        return self(*inputs)

    def _start_steps(self, arrays: Arrays) -> None:
        """Start learned steps from the whole batch: its first time step tells little of the sign or range."""
        of_input, of_hidden = (active(side.precision.input) for side in self.sides)
        if slots.awaits_data(of_input):
            slots.parameters(of_input, arrays[0], -1)
        slots.follow_sign(of_input, arrays[0])
        if slots.awaits_data(of_hidden):
            in_floats = Recurrence(CELLS[self.cell], self.schedule, self.reverse)
            # The ordered engine gives every device the same step.
            exact = FULL if any(x.itemsize == 8 for x in arrays) else Precision(accumulate="ordered")
            in_floats.sides = [side._replace(precision=exact) for side in self.sides]
            in_floats.needs_grad = (False,) * len(arrays)
            hidden = get_array_module(arrays[0]).concatenate([arrays[1], in_floats.forward(arrays)[0]])
            slots.parameters(of_hidden, hidden, -1)

    def _runs(self, backwards: bool) -> list[Run]:
        runs = self.schedule.runs
        return [run._replace(steps=run.steps[::-1]) for run in runs[::-1]] if backwards else runs

    def forward(self, inputs: Arrays) -> Arrays:
        self.retain_inputs(())
        cell, record = self.cell, any(self.needs_grad)
        self._dtypes = [x.dtype for x in inputs]
        dtype = sum_dtype(self.sides[0].precision, inputs[0], inputs[self.sides[0].weight])
        from_input, from_hidden = self.products = [
            RecurrentProduct(
                precision, inputs[W], None if b is None else inputs[b], dtype, self.schedule, record, by_step
            )
            for (precision, W, b), by_step in zip(self.sides, (False, True))
        ]
        states = [state.astype(dtype, order="C") for state in inputs[1 : self.sides[0].weight]]
        gates = from_input.forward_rows(inputs[0])
        y, cells = (memory.empty((len(gates), states[0].shape[1]), dtype, gates) for _ in range(2))
        advance, self._previous = backend(y).cell_forward, {}
        for run in self._runs(self.reverse):
            h, previous = states[0][run.members].copy(), states[-1][run.members].copy()
            for rows in run.steps:
                k, h, kept = from_hidden.forward_rows(h, rows), y[rows], cells[rows]
                advance(cell, gates[rows], k, from_input.late_bias, from_hidden.late_bias, previous, kept, h)
                self._previous[rows.start] = previous
                previous = kept if cell == LSTM else h
            states[0][run.members], states[-1][run.members] = h, previous
        self._gates, self._cells, self._batch = gates, cells, len(states[0])
        return tuple(out.astype(inputs[0].dtype, copy=False) for out in (y, *states))

    def backward(self, inputs: Arrays, grad_outputs: Arrays) -> Arrays:
        cell, gates, cells = self.cell, self._gates, self._cells
        xp, needs, retreat = get_array_module(gates), self.needs_grad, backend(gates).cell_backward
        gy = (
            memory.zeros(cells.shape, cells.dtype, cells)
            if grad_outputs[0] is None
            else dense(grad_outputs[0])
        )
        gy = gy.astype(cells.dtype, copy=False)
        gh_all, carry_all = xp.zeros((2, self._batch, cells.shape[1]), cells.dtype)
        for total, g in zip((gh_all, carry_all), grad_outputs[1:]):
            if g is not None:
                total[...] = g
        ga = memory.empty(gates.shape, gates.dtype, gates)
        gk = memory.empty(gates.shape, gates.dtype, gates) if cell == GRU else ga
        to_input, to_hidden = (product.for_backward(g) for product, g in zip(self.products, (ga, gk)))
        for run in self._runs(not self.reverse):
            gh, carry = gh_all[run.members], carry_all[run.members]
            for rows in run.steps:
                saved = gates[rows], self._previous[rows.start], cells[rows]
                retreat(cell, *saved, gy[rows], gh, carry, ga[rows], gk[rows] if cell == GRU else None)
                gh = to_hidden.backward_rows(rows)
            gh_all[run.members], carry_all[run.members] = gh, carry
        gradients = [to_input.backward_rows(wanted=needs[0])]
        gradients += [gh_all, carry_all] if cell == LSTM else [gh_all + carry_all]
        gb: Array = None
        for product, side in zip((to_input, to_hidden), self.sides):
            gW, *others = product.finish_backward(needs[side.weight])
            gradients.append(gW)
            if side.bias is not None:
                same = gb is not None and product.unrounded is to_input.unrounded  # then sum it only once
                gb = gb.copy() if same else bias_gradient(product.unrounded, product.engine)
                gradients.append(gb)
            gradients += others
        return tuple(g if g is None else g.astype(t, copy=False) for g, t in zip(gradients, self._dtypes))


class PaddedRecurrence(Recurrence):
    """The form that is traced, in which no shape depends on the data. It has no backward.

    x and y keep the rows of the padding, and the lengths are the last input.
    """

    def __init__(self, cell: str, lengths: Variable, reverse: bool = False) -> None:
        self.cell, self.lengths, self.reverse = CELLS.index(cell), lengths, reverse

    def apply(self, x: Variable, states: Sequence[Variable], *sides: Side) -> tuple[Variable, ...]:
        length, batch = len(x) // len(states[0]), len(states[0])
        lengths = checked_lengths(self.lengths, length, batch)
        self.schedule = Schedule(length, batch, lengths, cuda.device_of(x.array))
        return super().apply(x, states, *sides)

    def __call__(self, *inputs: Any) -> Any:
        return super().__call__(*inputs, self.lengths)

    def _unpadded(self, arrays: Arrays) -> Arrays:
        return arrays if self.schedule.kept is None else (arrays[0][self.schedule.kept], *arrays[1:])

    def _start_steps(self, arrays: Arrays) -> None:
        super()._start_steps(self._unpadded(arrays))

    def forward(self, inputs: Arrays) -> Arrays:
        self.needs_grad = (False,) * len(inputs)
        y, *states = super().forward(self._unpadded(inputs[:-1]))
        kept = self.schedule.kept
        return y if kept is None else Unpad(kept, len(inputs[0])).forward((y,))[0], *states


class Unpad(Operation):
    """Takes the rows `kept` of a matrix. With `total`, it puts them back among that many rows of zeros."""

    training_only = "a recurrent layer is traced with its padding"
    keeps_inputs = False

    def __init__(self, kept: Array, total: int | None = None) -> None:
        self.kept, self.total = kept, total

    def _move(self, x: Array, total: int | None) -> Array:
        if total is None:
            return x[self.kept]
        y = get_array_module(x).zeros((total, x.shape[1]), x.dtype)
        y[self.kept] = x
        return y

    def forward(self, inputs: Arrays) -> Arrays:
        self._rows = len(inputs[0]) if self.total is None else None
        return (self._move(inputs[0], self.total),)

    def backward(self, inputs: Arrays, grad_outputs: Arrays) -> Arrays:
        return (self._move(grad_outputs[0], self._rows),)


def checked_lengths(lengths: Any, length: int, batch: int) -> np.ndarray | None:
    if lengths is None:
        return None
    lengths = held_array(lengths) if isinstance(lengths, Variable) else lengths
    lengths = cuda.to_cpu(lengths) if cuda.is_array(lengths) else np.asarray(lengths)
    if lengths.size and lengths.dtype.kind not in "iu":
        raise TypeError(f"lengths must be integers, got {lengths.dtype}")
    if lengths.shape != (batch,) or ((lengths < 0) | (lengths > length)).any():
        raise ValueError(f"lengths must be {batch} numbers from 0 to {length}, got {lengths.tolist()}")
    return lengths.astype(np.int64)
