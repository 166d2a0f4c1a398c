"""A training step of a BitNet transformer (forward, backward and Adam) against PyTorch's float one."""

import numpy as np

import minilow
import minilow.functions as F
from benchmarks import peers
from benchmarks.common import Workload, check
from minilow import Precision, models

VOCABULARY, WIDTH, DEPTH, HEADS, HIDDEN, BATCH, TOKENS = 65, 256, 4, 4, 512, 8, 128


def network(precision):
    minilow.random.seed(0)
    return models.Transformer(VOCABULARY, WIDTH, DEPTH, HEADS, HIDDEN, TOKENS, precision=precision)


def batch():
    text = np.random.default_rng(0).integers(VOCABULARY, size=(BATCH, TOKENS + 1), dtype=np.int32)
    return text[:, :-1].copy(), text[:, 1:].ravel()


def our_loss(model, x, t):
    return lambda: F.softmax_cross_entropy(model(x).reshape(len(t), -1), t)


def our_step(model, x, t):
    optimizer, loss = minilow.optimizers.Adam(alpha=1e-3).setup(model), our_loss(model, x, t)
    return lambda: optimizer.update(loss)


def torch_twin(model, x, t, ternary=False):
    """Return the model's weights in PyTorch, by path, and its loss there. `ternary` simulates BitNet."""
    import torch
    from torch.nn import functional as T

    weights = {path: torch.tensor(param.array, requires_grad=True) for path, param in model.namedparams()}
    x, t = torch.from_numpy(x).long(), torch.from_numpy(t).long()

    def rounded(a, step, most):
        return a + ((a / step).round().clamp(-most, most) * step - a).detach()

    def linear(h, path):
        W = weights[f"{path}/W"]
        if ternary:
            h, W = rounded(h, h.abs().amax(-1, keepdim=True) / 127, 127), rounded(W, W.abs().mean(), 1)
        return T.linear(h, W)

    def norm(h, path):
        return T.rms_norm(h, h.shape[-1:], weights[f"{path}/gamma"], 1e-6)

    def loss():
        y = T.embedding(x, weights["/embed/W"]) + weights["/position/W"]
        for block in (f"/blocks/{i}" for i in range(DEPTH)):
            h = norm(y, f"{block}/attention_norm")
            parts = (linear(h, f"{block}/{name}") for name in ("query", "key", "value"))
            q, k, v = (part.unflatten(2, (HEADS, -1)).transpose(1, 2) for part in parts)
            h = T.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2)
            y = y + linear(h, f"{block}/output")
            h = norm(y, f"{block}/gate_norm")
            y = y + linear(T.silu(linear(h, f"{block}/gate")) * linear(h, f"{block}/up"), f"{block}/down")
        return T.cross_entropy(T.linear(norm(y, "/norm"), weights["/head/W"]).flatten(0, 1), t)

    return weights, loss


def torch_step(model, x, t, bfloat16=False):
    import torch

    weights, loss = torch_twin(model, x, t)
    optimizer = torch.optim.Adam(weights.values(), lr=1e-3, fused=True)
    if bfloat16:
        check(peers.autocast(loss)().item(), loss().item(), 0.01)
        loss = peers.autocast(loss)

    def step():
        optimizer.zero_grad()
        loss().backward()
        optimizer.step()

    return step


def check_agreement(precision, x, t, tolerance):
    """Compare the loss and every gradient with PyTorch's."""
    model = network(precision)
    weights, loss = torch_twin(model, x, t, ternary=precision is not None)
    ours, theirs = our_loss(model, x, t)(), loss()
    model.cleargrads()
    ours.backward()
    theirs.backward()
    check(ours.array, theirs.item(), 1e-3)
    for path, param in model.namedparams():
        check(param.grad, weights[path].grad, tolerance)


def workloads():
    x, t = batch()
    check_agreement(None, x, t, 1e-4)
    # An input that ties between two codes may round either way, and 8-bit gradients add their noise.
    for name, bits, tolerance in (("8-bit", 8, 0.25), ("float", None, 0.05)):
        precision = Precision.bitnet(gradient_bits=bits)
        check_agreement(precision, x, t, tolerance)
        others = {"PyTorch float32": torch_step(network(None), x, t)}
        if peers.has_bfloat16():
            others[peers.BFLOAT16] = torch_step(network(None), x, t, bfloat16=True)
        yield Workload(f"BitNet step, {name} gradients", our_step(network(precision), x, t), others)
