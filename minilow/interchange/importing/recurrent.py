"""ONNX's RNN, GRU and LSTM as links."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import numpy as np

import minilow.functions as F
import minilow.links as L
from minilow.core.containers import ChainList
from minilow.core.link import Link
from minilow.core.variable import Parameter, Variable, as_variable
from minilow.interchange.importing.draft import Draft, Rule
from minilow.interchange.importing.running import MEMBER
from minilow.interchange.network import NetworkNode
from minilow.utils.arguments import choice, require

# minilow's cell for each operator and its activations, and where ONNX has each of that cell's gates.
_CELLS = {
    ("RNN", "tanh"): ("tanh", [0]),
    ("RNN", "relu"): ("relu", [0]),
    ("GRU", "sigmoid", "tanh"): ("gru", [1, 0, 2]),
    ("LSTM", "sigmoid", "tanh", "tanh"): ("lstm", [0, 2, 3, 1]),
}


class ResetFirstGRU(ChainList):
    """ONNX's default GRU, which applies the reset gate before the state's product.

    Each direction has three dense layers: of the input, of the state for the gates, and of the reset state.
    Its steps are a loop in Python, so it freezes at one length. It is called as `L.RNN` is.
    """

    def __init__(self, directions: Sequence[Sequence[np.ndarray]]) -> None:
        super().__init__()
        for Wx, Wh, bx, bh in directions:
            gates = 2 * Wh.shape[1]
            parts = (Wx, bx), (Wh[:gates], bh[:gates]), (Wh[gates:], bh[gates:])
            self.append(ChainList(*(L.Linear(W.shape[1], len(W), False, W, b) for W, b in parts)))

    def forward(
        self, x: Variable, state: Variable | None, lengths: Variable | None
    ) -> tuple[Variable, Variable]:
        require(lengths is None, "it takes sequence_lens only with linear_before_reset=1")
        ys, ends = [], []
        for direction, (of_input, of_state, of_reset) in enumerate(self):
            h = (
                as_variable(x.xp.zeros((x.shape[1], of_reset.out_size), x.dtype))
                if state is None
                else state[direction]
            )
            order, steps = -1 if direction else 1, []
            for a in F.separate(of_input(x, n_batch_axes=2))[::order]:
                for_gates, for_state = F.split_axis(a, [of_state.out_size], 1)
                reset, update = F.split_axis(F.sigmoid(for_gates + of_state(h)), 2, 1)
                h = (1 - update) * F.tanh(for_state + of_reset(reset * h)) + update * h
                steps.append(h)
            ys.append(F.stack(steps[::order]))
            ends.append(h)
        return F.concat(ys, 2), F.stack(ends)


def _call(
    link: Link,
    x: Variable,
    lengths: Variable | None,
    *starts: Variable | None,
    directions: int,
    reverse: bool,
    batch_first: bool,
) -> list[Variable]:
    if batch_first:
        x, starts = x.swapaxes(0, 1), tuple(h if h is None else h.swapaxes(0, 1) for h in starts)
    y, ends = link(x[::-1] if reverse else x, starts if starts[1:] else starts[0], lengths)
    y = (y[::-1] if reverse else y).reshape(*y.shape[:2], directions, -1)
    ends = ends if starts[1:] else [ends]
    if batch_first:
        return [y.swapaxes(0, 1), *(h.swapaxes(0, 1) for h in ends)]
    return [y.swapaxes(1, 2), *ends]


def _recurrent(draft: Draft, node: NetworkNode) -> NetworkNode:
    def build(
        x: str,
        W: str,
        R: str,
        B: str = "",
        lengths: str = "",
        h: str = "",
        c: str = "",
        peepholes: str = "",
        *,
        hidden_size: int = 0,
        direction: str = "forward",
        layout: int = 0,
        activations: Sequence[bytes] = (),
        linear_before_reset: int = 0,
        input_forget: int = 0,
    ) -> NetworkNode:
        choice("direction", direction, ("forward", "reverse", "bidirectional"))
        choice("input_forget", input_forget, (0,))
        require(not (lengths and direction == "reverse"), "it takes sequence_lens only in another direction")
        Wx, Wh, biases, peeping = draft.settings([W, R, B, peepholes])
        require(peeping is None or not peeping.any(), "it must have no peepholes")
        names = tuple(name.decode().lower() for name in activations)
        kinds = [key for key in _CELLS if key[0] == node.op and names in ((), key[1:] * len(Wx))]
        require(kinds, f"it must have the usual activations, got {names}")
        cell, gates = _CELLS[kinds[0]]
        size = Wh.shape[2]
        rows = np.arange(len(gates) * size).reshape(-1, size)[gates].ravel()
        biases = np.zeros((len(Wx), 2 * len(rows)), Wx.dtype) if biases is None else biases
        directions = [
            [part[rows] for part in (a, b, *np.split(both, 2))] for a, b, both in zip(Wx, Wh, biases)
        ]
        link: Link
        if cell == "gru" and not linear_before_reset:
            link = ResetFirstGRU(directions)
        else:
            link = rnn = L.RNN(None, size, cell=cell, bidirectional=direction == "bidirectional")
            for each, arrays in zip(rnn.cells, directions, strict=True):
                each.Wx, each.Wh, each.bx, each.bh = map(Parameter, arrays)
        # A state of zeros is left out, for it would bind the batch size.
        starts = [
            name if np.any(draft.constants.get(name, 1)) else "" for name in (h, c)[: 1 + (cell == "lstm")]
        ]
        call = functools.partial(
            _call, directions=len(Wx), reverse=direction == "reverse", batch_first=bool(layout)
        )
        return draft.replace(node, MEMBER, x, lengths, *starts, path=draft.hold(link, node), call=call)

    return build(*node.reads, **node.attributes)


RULES: dict[str, Rule] = dict.fromkeys(("RNN", "GRU", "LSTM"), _recurrent)
