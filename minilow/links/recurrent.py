"""Recurrent layers."""

from __future__ import annotations

import copy
import dataclasses
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import TypeAlias

import numpy as np

from minilow import cuda, initializers
from minilow.core.containers import ChainList
from minilow.core.function import current_tracer
from minilow.core.link import Link
from minilow.core.variable import Parameter, Variable, as_variable, held_array
from minilow.cuda import Array
from minilow.functions import concat, dropout, separate, stack, swapaxes
from minilow.functions.recurrence import PaddedRecurrence, Recurrence, Side, Unpad, checked_lengths
from minilow.functions.time_steps import Schedule
from minilow.kernels.reference.cells import GATES
from minilow.links.quantized import QuantizedLink
from minilow.quantizers.precision import FORWARD_SLOTS, Precision
from minilow.quantizers.slots import is_link
from minilow.utils.arguments import choice, floating, integer, real

State: TypeAlias = Variable | Array | tuple[Variable | Array, ...]  # h, or (h, c)


def _states(state: State | None, cell: str, shape: tuple[int, ...], x: Variable) -> list[Variable]:
    """Return [h] or [h, c], checked, with zeros for None."""
    names = "hc" if cell == "lstm" else "h"
    if state is None:
        state = [None] * len(names)
    several = isinstance(state, (tuple, list))
    given = state if several else [state]
    if len(given) != len(names):
        expected = "the pair (h, c)" if cell == "lstm" else "the one array h"
        found = f"{len(given)} values" if several else f"one {type(state).__name__}"
        raise TypeError(f"state must be {expected} for the {cell!r} cell, got {found}")
    states = []
    for name, value in zip(names, given):
        value = as_variable(x.xp.zeros(shape, x.dtype) if value is None else value)
        floating(**{"x": x, f"the state {name}": value})
        if value.shape != shape:
            raise ValueError(f"the state {name} must have shape {shape}, got {value.shape}")
        states.append(value)
    return states


class RNNCell(QuantizedLink):
    """One layer and direction: Wx (gates·H, in_size), Wh (gates·H, H), and bx and bh (gates·H,) or None.

    A call is one step, `state = cell(x, state=None)`, with x (B, in_size) and a state h or (h, c) of (B, H).
    A quantiser that has parameters is copied for each of the two products, whose widths differ.
    """

    hidden_size: int

    def __init__(
        self,
        in_size: int | None,
        hidden_size: int,
        cell: str = "lstm",
        nobias: bool = False,
        precision: Precision | None = None,
    ) -> None:
        self.hidden_size = integer("hidden_size", hidden_size, 1)
        self.cell = choice("cell", cell, GATES)
        width = GATES[cell] * self.hidden_size
        start = initializers.Uniform(self.hidden_size**-0.5)
        self.Wx = Parameter(start, (width, None if in_size is None else integer("in_size", in_size, 1)))
        self.Wh = Parameter(start, (width, self.hidden_size))
        self.bx = None if nobias else Parameter(start, (width,))
        self.bh = None if nobias else Parameter(start, (width,))
        self.precision = precision

    @property
    def in_size(self) -> int | None:
        return None if self.Wx.array is None else self.Wx.shape[1]

    @property
    def precision(self) -> Precision | None:
        """The Precision of both products."""
        return self._precision

    @precision.setter
    def precision(self, precision: Precision | None) -> None:
        before = self._precision
        QuantizedLink.precision.fset(self, precision)  # type: ignore[attr-defined]
        for slot in FORWARD_SLOTS:
            quantizer = getattr(self._precision, slot, None)
            name = f"hidden_{slot}_quantizer"
            if not is_link(quantizer):
                if name in vars(self):
                    delattr(self, name)
            elif quantizer is not getattr(before, slot, None):
                setattr(self, name, copy.deepcopy(quantizer))

    def _weights(self) -> Iterable[Parameter]:
        return self.Wx, self.Wh

    def _run(self, x: Variable, states: Sequence[Variable], function: Recurrence) -> Sequence[Variable]:
        """Return y and the last states, for x laid out as the function's rows."""
        if self.Wx.array is None:
            self.Wx.initialize((len(self.Wh), integer("the features of x", x.shape[1], 1)))
        if x.shape[1] != self.in_size:
            raise ValueError(
                f"x must have in_size={self.in_size} features on its last axis, got {x.shape[1]}"
            )
        precision = self._precision_for(x)
        slots = [slot for slot in FORWARD_SLOTS if is_link(getattr(precision, slot, None))]
        twins = {slot: getattr(self, f"hidden_{slot}_quantizer") for slot in slots}
        hidden = dataclasses.replace(precision, **twins) if precision and twins else precision
        sides = Side(precision, self.Wx, self.bx), Side(hidden, self.Wh, self.bh)
        return function.apply(x, states, *sides)

    def forward(self, x: Variable | Array, state: State | None = None) -> State:
        x = as_variable(x)
        if x.ndim != 2:
            raise ValueError(f"x must have shape (batch, in_size), got {x.shape}")
        states = _states(state, self.cell, (len(x), self.hidden_size), x)
        _, *states = self._run(x, states, Recurrence(self.cell, Schedule(1, len(x))))
        return tuple(states) if self.cell == "lstm" else states[0]

    def _settings(self) -> dict[str, object]:
        settings = {name: getattr(self, name) for name in ("in_size", "hidden_size", "cell")}
        return settings | {"nobias": self.bx is None} | self._precision_setting()


def _of_the_cells(name: str) -> property:
    def assign(self: RNN, value: object) -> None:
        for cell in self.cells:
            setattr(cell, name, value)

    return property(lambda self: getattr(self.cells[0], name), assign, doc=f"Sets `{name}` in every cell.")


class RNN(Link):
    """Stacked recurrent layers: `y, state = rnn(x, state=None, lengths=None)`.

    With a = x·Wxᵀ + bx and k = h·Whᵀ + bh cut into gates of width H, and σ the sigmoid, a step is

        lstm (i, f, g, o)   z = a + k,   c' = σ(z_f)·c + σ(z_i)·tanh(z_g),   h' = σ(z_o)·tanh(c')
        gru (r, z, n)       r = σ(a_r + k_r),   z = σ(a_z + k_z),   h' = (1 − z)·tanh(a_n + r·k_n) + z·h
        tanh, relu          h' = tanh(a + k), or max(a + k, 0) with slope 0 at 0

    x is (T, B, in_size) and y (T, B, D·H), for D directions. The state is h, or (h, c) for an LSTM, each
    (n_layers·D, B, H) and zeros by default. Sequence j takes part in the steps before `lengths[j]`; after
    them its state is carried, and its y is 0. Parameters start uniformly in ±1/√H.

    Args:
        in_size: None to take it from the first input.
        batch_first: Swaps the first two axes of x and y, but not of the state.
        dropout: The share dropped, in training, from the output of every layer but the last.
        precision: The formats of both products, applied to each step's (batch, features) matrices of active
            rows. Weights are quantised once per call, so under stochastic rounding all its steps share one
            draw.

    Attributes:
        cells: `cells[layer·D + direction]` holds Wx, Wh, bx and bh; the forward direction comes first.
        precision, quantize_input, quantize_weight: Setting one sets it in every cell.
    """

    hidden_size: int
    precision = _of_the_cells("precision")
    quantize_input = _of_the_cells("quantize_input")
    quantize_weight = _of_the_cells("quantize_weight")

    def __setattr__(self, name: str, value: object) -> None:
        if name in (f"{slot}_quantizer" for slot in FORWARD_SLOTS):
            for cell in self.cells:
                setattr(cell, name, copy.deepcopy(value))
        else:
            super().__setattr__(name, value)

    def __init__(
        self,
        in_size: int | None,
        hidden_size: int,
        n_layers: int = 1,
        cell: str = "lstm",
        bidirectional: bool = False,
        batch_first: bool = False,
        dropout: float = 0,
        nobias: bool = False,
        precision: Precision | None = None,
    ) -> None:
        self.hidden_size = integer("hidden_size", hidden_size, 1)
        self.n_layers = integer("n_layers", n_layers, 1)
        self.cell = cell
        self.bidirectional = bool(bidirectional)
        self.batch_first = bool(batch_first)
        self.dropout = real("dropout", dropout, 0)
        if self.dropout >= 1:
            raise ValueError(f"dropout must be below 1, got {dropout}")
        directions = 1 + self.bidirectional
        sizes = [in_size] * directions + [directions * hidden_size] * directions * (n_layers - 1)
        self.cells = ChainList(*(RNNCell(size, hidden_size, cell, nobias, precision) for size in sizes))

    @property
    def in_size(self) -> int | None:
        return self.cells[0].in_size

    def forward(
        self,
        x: Variable | Array,
        state: State | None = None,
        lengths: Variable | Array | Sequence[int] | None = None,
    ) -> tuple[Variable, State]:
        x = as_variable(x)
        if x.ndim != 3:
            axes = "batch, time" if self.batch_first else "time, batch"
            raise ValueError(f"x must have shape ({axes}, in_size), got {x.shape}")
        x = swapaxes(x, 0, 1) if self.batch_first else x
        length, batch, features = x.shape
        directions = 1 + self.bidirectional
        states = _states(state, self.cell, (len(self.cells), batch, self.hidden_size), x)
        checked = checked_lengths(lengths, length, batch)
        schedule = Schedule(int(length), int(batch), checked, cuda.device_of(x.array))
        x = x.reshape(length * batch, features)
        kept = schedule.kept
        kind: Callable[[bool], Recurrence] = functools.partial(Recurrence, self.cell, schedule)
        if current_tracer() and lengths is not None and held_array(x).size:
            if not isinstance(lengths, Variable):
                lengths = cuda.to_device(self.device, np.asarray(cuda.to_cpu(lengths)))
            kept = None
            kind = functools.partial(PaddedRecurrence, self.cell, as_variable(lengths))
        x = x if kept is None else Unpad(kept)(x)
        starts = list(zip(*map(separate, states)))
        ends = []
        for first in range(0, len(self.cells), directions):
            x = dropout(x, self.dropout) if first else x
            results = [
                self.cells[first + d]._run(x, starts[first + d], kind(d == 1)) for d in range(directions)
            ]
            x = concat([result[0] for result in results]) if self.bidirectional else results[0][0]
            ends += [result[1:] for result in results]
        x = x if kept is None else Unpad(kept, length * batch)(x)
        y = x.reshape(length, batch, directions * self.hidden_size)
        last = tuple(map(stack, zip(*ends)))
        if self.batch_first:
            y = swapaxes(y, 0, 1)
        return y, last if self.cell == "lstm" else last[0]

    def _settings(self) -> dict[str, object]:
        names = ("in_size", "hidden_size", "n_layers", "cell", "bidirectional", "batch_first", "dropout")
        return {name: getattr(self, name) for name in names}


class BFPLSTM(RNN):
    """An RNN of LSTM cells under `Precision.bfp(mant_bits, scheme, tile, rounding)`."""

    def __init__(
        self,
        in_size: int | None,
        hidden_size: int,
        n_layers: int = 1,
        *,
        bidirectional: bool = False,
        batch_first: bool = False,
        dropout: float = 0,
        nobias: bool = False,
        mant_bits: int = 7,
        scheme: str = "tiled",
        tile: int | None = None,
        rounding: str = "stochastic",
    ) -> None:
        bfp = Precision.bfp(mant_bits, scheme, tile, rounding)
        super().__init__(
            in_size, hidden_size, n_layers, "lstm", bidirectional, batch_first, dropout, nobias, bfp
        )


class BFPLSTMCell(RNNCell):
    """One step of `BFPLSTM`: `h, c = cell(x, state=None)`, with x (B, in_size), and h and c (B, hidden_size).

    It holds Wx, Wh, bx and bh, and quantises the weights afresh at every call.
    """

    def __init__(
        self,
        in_size: int | None,
        hidden_size: int,
        nobias: bool = False,
        *,
        mant_bits: int = 7,
        scheme: str = "tiled",
        tile: int | None = None,
        rounding: str = "stochastic",
    ) -> None:
        bfp = Precision.bfp(mant_bits, scheme, tile, rounding)
        super().__init__(in_size, hidden_size, "lstm", nobias, bfp)
