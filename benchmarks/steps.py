"""Training steps (forward, backward and Adam) against PyTorch's float32 network and Brevitas's binary one."""

import numpy as np

import minilow
import minilow.functions as F
import minilow.links as L
from benchmarks.common import Workload, check, normal
from examples import mnist_bnn

INPUTS = {"MLP": (256, 784), "CNN": (64, 1, 28, 28)}


def network(kind):
    return mnist_bnn.mlp() if kind == "MLP" else mnist_bnn.cnn()


def batch(kind, times=1):
    count, *shape = INPUTS[kind]
    return np.tanh(normal(count * times, *shape)), np.arange(count * times, dtype=np.int32) % 10


def our_step(model, x, t):
    optimizer = minilow.optimizers.Adam(alpha=3e-3).setup(model)
    return lambda: optimizer.update(lambda: F.softmax_cross_entropy(model(x), t))


def torch_twin(model, binary):
    """The same network in PyTorch, with the same weights: float with ReLU, or binary through Brevitas."""
    import torch
    from torch import nn

    linear, convolution, activation, options = nn.Linear, nn.Conv2d, lambda: nn.ReLU(inplace=True), {}
    if binary:
        from brevitas import nn as qnn
        from brevitas import quant

        class Weights(quant.SignedBinaryWeightPerTensorConst):
            scaling_const = 1.0

        def activation():
            return qnn.QuantIdentity(act_quant=quant.SignedBinaryActPerTensorConst)

        linear, convolution, options = qnn.QuantLinear, qnn.QuantConv2d, {"weight_quant": Weights}
    layers, images = [], False
    for link in model:
        if isinstance(link, L.BatchNormalization):
            layers.append((nn.BatchNorm2d if images else nn.BatchNorm1d)(len(link.gamma), eps=link.eps))
        elif isinstance(link, minilow.Link):
            layers += [activation()] if layers else []
            layers += [nn.Flatten()] if images and link.W.ndim == 2 else []
            sizes, images = link.W.shape[1::-1], link.W.ndim == 4
            geometry = {"kernel_size": 3, "padding": 1} if images else {}
            layers.append((convolution if images else linear)(*sizes, bias=False, **geometry, **options))
            layers[-1].weight.data.copy_(torch.from_numpy(link.W.array))
        else:
            layers.append(nn.MaxPool2d(2))
    return nn.Sequential(*layers).to(memory_format=torch.channels_last)


def torch_step(model, x, t):
    import torch

    x, t = torch.from_numpy(x), torch.from_numpy(t).long()
    x = x.contiguous(memory_format=torch.channels_last) if x.ndim == 4 else x
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3, fused=True)

    def step():
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(x), t).backward()
        optimizer.step()

    return step


def training_step(kind):
    import torch

    model, (x, t) = network(kind), batch(kind)
    simulated = torch_twin(model, binary=True)
    # A sum that ties with its batch's mean may round to either sign, so the losses are close but not equal.
    loss = torch.nn.functional.cross_entropy(simulated(torch.from_numpy(x)), torch.from_numpy(t).long())
    check(F.softmax_cross_entropy(model(x), t).array, loss.item(), 0.03)
    peers = {
        "PyTorch float32": (torch_step(torch_twin(model, binary=False), x, t), 2.5),
        "Brevitas": (torch_step(simulated, x, t), 2),
    }
    return Workload(f"{kind} training step", our_step(model, x, t), peers)


def workloads():
    yield from map(training_step, INPUTS)
