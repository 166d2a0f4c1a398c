"""A two-layer LSTM in 7-bit stochastic BFP, forward and backward, against PyTorch's."""

from functools import partial

import torch

import minilow
import minilow.links as L
from benchmarks import peers
from benchmarks.common import Workload, check, normal

LAYERS, SIZE, STEPS, BATCH = 2, 256, 64, 32


def workloads():
    x, g = normal(2, STEPS, BATCH, SIZE)
    peer, rnn = torch.nn.LSTM(SIZE, SIZE, LAYERS), L.BFPLSTM(SIZE, SIZE, LAYERS)
    for cell, weights in zip(rnn.cells, peer.all_weights):
        for param, value in zip((cell.Wx, cell.Wh, cell.bx, cell.bh), weights):
            param.array[...] = value.detach().numpy()

    def ours():
        rnn.cleargrads()
        inputs = minilow.Variable(x)
        y, _ = rnn(inputs)
        y.grad = g
        y.backward()
        return y.array, inputs.grad, rnn.cells[0].Wh.grad

    def theirs(forward=peer):
        peer.zero_grad()
        inputs = torch.from_numpy(x).requires_grad_()
        y, _ = forward(inputs)
        y.backward(torch.from_numpy(g).to(y.dtype))
        return y.detach(), inputs.grad, peer.weight_hh_l0.grad

    # Unquantised, the results are PyTorch's. With 7 bits they are within the rounding noise.
    bfp = rnn.precision
    for rnn.precision, tolerance in ((None, 1e-4), (bfp, 0.1)):
        for got, expected in zip(ours(), theirs()):
            check(got, expected.numpy(), tolerance)
    others = {"PyTorch float32": theirs}
    if peers.has_bfloat16():
        others[peers.BFLOAT16] = partial(theirs, peers.autocast(peer))
        for got, expected in zip(others[peers.BFLOAT16](), theirs()):
            check(got.float(), expected.numpy(), 0.05)
    yield Workload("LSTM in 7-bit BFP, 2 × 256, 64 steps of 32", ours, others)
