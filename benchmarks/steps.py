"""Training steps (forward, backward and Adam) against PyTorch's float network and Brevitas's."""

import numpy as np

import minilow
import minilow.functions as F
import minilow.links as L
from benchmarks import peers
from benchmarks.common import Workload, check, normal
from examples import mnist_bnn

INPUTS = {"MLP": (256, 784), "CNN": (64, 1, 28, 28)}


def network(kind, gradient_bits=None):
    return (mnist_bnn.mlp if kind == "MLP" else mnist_bnn.cnn)(gradient_bits=gradient_bits)


def integer_cnn(bits):
    """The binary CNN's shapes with ReLUs, learned integer weights and inputs, and 8-bit gradients."""
    layers = []
    for link in network("CNN"):
        if isinstance(link, (L.Linear, L.Convolution2D)):
            options = {"nobias": True, "precision": minilow.Precision.integer(bits, bits, gradient_bits=8)}
            sizes = link.W.shape[1::-1]
            layers += [F.relu] if layers else []
            dense = link.W.ndim == 2
            link = L.Linear(*sizes, **options) if dense else L.Convolution2D(*sizes, 3, pad=1, **options)
        layers.append(link)
    return minilow.Sequential(*layers)


def batch(kind, times=1):
    count, *shape = INPUTS[kind]
    return np.tanh(normal(count * times, *shape)), np.arange(count * times, dtype=np.int32) % 10


def our_step(model, x, t):
    optimizer = minilow.optimizers.Adam(alpha=3e-3).setup(model)
    return lambda: optimizer.update(lambda: F.softmax_cross_entropy(model(x), t))


def brevitas_parts(link, first):
    """Return the modules that quantise a layer's input, and the options that quantise its weights."""
    import torch
    from brevitas import nn, quant

    inputs, weights = link.precision.input, link.precision.weight
    if weights.bits == 1:

        class Signs(quant.SignedBinaryWeightPerTensorConst):
            scaling_const = 1.0

        signs = nn.QuantIdentity(act_quant=quant.SignedBinaryActPerTensorConst)
        return [] if first else [signs], {"weight_quant": Signs}

    # The scales are parameters that start at minilow's steps, so no statistics are collected.
    def learned(base, quantizer, largest, shape):
        start = torch.tensor(np.reshape(quantizer.step, shape) * largest)
        return base.let(bit_width=quantizer.bits, scaling_impl_type="parameter", scaling_init=start)

    if first:
        signed = learned(quant.Int8ActPerTensorFloat, inputs, 2 ** (inputs.bits - 1), ())
        activation = nn.QuantIdentity(act_quant=signed)
    else:
        activation = nn.QuantReLU(
            act_quant=learned(quant.Uint8ActPerTensorFloat, inputs, 2**inputs.bits - 1, ())
        )
    largest, shape = 2 ** (weights.bits - 1) - 1, (-1, *[1] * (link.W.ndim - 1))
    return [activation], {"weight_quant": learned(quant.Int8WeightPerChannelFloat, weights, largest, shape)}


def torch_twin(model, quantized):
    """The same network in PyTorch, with the same weights: float with ReLU, or quantised by Brevitas."""
    import torch
    from torch import nn

    linear, convolution = nn.Linear, nn.Conv2d
    if quantized:
        from brevitas.nn import QuantConv2d as convolution
        from brevitas.nn import QuantLinear as linear
    layers, images = [], False
    for link in model:
        if isinstance(link, L.BatchNormalization):
            layers.append((nn.BatchNorm2d if images else nn.BatchNorm1d)(len(link.gamma), eps=link.eps))
        elif isinstance(link, minilow.Link):
            before, options = [nn.ReLU(inplace=True)] if layers else [], {}
            if quantized:
                before, options = brevitas_parts(link, first=not layers)
            layers += before + [nn.Flatten()] * (images and link.W.ndim == 2)
            sizes, images = link.W.shape[1::-1], link.W.ndim == 4
            geometry = {"kernel_size": 3, "padding": 1} if images else {}
            layers.append((convolution if images else linear)(*sizes, bias=False, **geometry, **options))
            layers[-1].weight.data.copy_(torch.from_numpy(link.W.array))
        elif link is not F.relu:
            layers.append(nn.MaxPool2d(2))
    return nn.Sequential(*layers).to(memory_format=torch.channels_last)


def torch_loss(model, x, t):
    import torch

    x, t = torch.from_numpy(x), torch.from_numpy(t).long()
    x = x.contiguous(memory_format=torch.channels_last) if x.ndim == 4 else x
    return lambda: torch.nn.functional.cross_entropy(model(x), t)


def torch_step(model, x, t, bfloat16=False):
    import torch

    optimizer, loss = torch.optim.Adam(model.parameters(), lr=3e-3, fused=True), torch_loss(model, x, t)
    if bfloat16:
        check(peers.autocast(loss)().item(), loss().item(), 0.01)
        loss = peers.autocast(loss)

    def step():
        optimizer.zero_grad()
        loss().backward()
        optimizer.step()

    return step


def training_step(name, model, x, t):
    loss, simulated = F.softmax_cross_entropy(model(x), t).array, torch_twin(model, quantized=True)
    # Brevitas's binary network is spared the rounding of its input, so for the check it gets it rounded.
    pixels = model[0].precision.input
    rounded = pixels(x).array if pixels and model[0].precision.weight.bits == 1 else x
    # A sum that ties with its batch's mean may round to either sign, so the losses are close but not equal.
    check(loss, torch_loss(simulated, rounded, t)().item(), 0.03)
    others = {"PyTorch float32": torch_step(torch_twin(model, quantized=False), x, t)}
    if peers.has_bfloat16():
        others[peers.BFLOAT16] = torch_step(torch_twin(model, quantized=False), x, t, bfloat16=True)
    return Workload(name, our_step(model, x, t), others | {"Brevitas": torch_step(simulated, x, t)})


def workloads():
    minilow.random.seed(0)
    for kind in INPUTS:
        yield training_step(f"{kind} step, 8-bit gradients", network(kind, 8), *batch(kind))
        yield training_step(f"{kind} step, float gradients", network(kind), *batch(kind))
    yield training_step("4-bit CNN step, 8-bit gradients", integer_cnn(4), *batch("CNN"))
