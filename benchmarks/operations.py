"""Single operations, forward and backward, against PyTorch."""

import numpy as np
import torch

import minilow.functions as F
import minilow.quantizers as Q
from benchmarks import peers
from benchmarks.common import Workload, check, normal, sign
from minilow import Variable


def our_pass(function, arrays, g):
    """Return a call that runs forward, and backward from g if it is given, and returns all the results."""

    def run():
        inputs = [Variable(x, requires_grad=g is not None) for x in arrays]
        y = function(*inputs)
        if g is None:
            return [y.array]
        y.grad = g
        y.backward()
        return [y.array, *(x.grad for x in inputs)]

    return run


def torch_pass(function, arrays, g, result=torch.float32):
    tensors = [torch.from_numpy(x).requires_grad_(g is not None) for x in arrays]
    g = g if g is None else torch.from_numpy(g).to(result)

    def run():
        y = function(*tensors)
        return [y] if g is None else [y.detach(), *torch.autograd.grad(y, tensors, g)]

    return run


def race(name, ours, theirs, arrays, g, their_arrays=None, bfloat16=False):
    ours, others = (
        our_pass(ours, arrays, g),
        {"PyTorch float32": torch_pass(theirs, their_arrays or arrays, g)},
    )
    if bfloat16:
        others[peers.BFLOAT16] = torch_pass(peers.autocast(theirs), their_arrays or arrays, g, torch.bfloat16)
    for call, tolerance in zip(others.values(), (1e-3, 0.02)):
        for got, expected in zip(ours(), call(), strict=True):
            check(got, expected.float(), tolerance)
    return Workload(name, ours, others)


def channels_last(x):
    return np.ascontiguousarray(x.transpose(0, 2, 3, 1)).transpose(0, 3, 1, 2)


def integer_convolution():
    x, W = channels_last(normal(32, 128, 14, 14)), normal(128, 128, 3, 3)
    return race(
        "integer convolution, forward and backward",
        lambda x, W: F.integer_convolution_2d(x, W, pad=1),
        lambda x, W: torch.nn.functional.conv2d(x, W, padding=1),
        (x, W),
        x[::-1].copy(order="K"),
        their_arrays=(x, channels_last(sign(W))),
        bfloat16=peers.has_bfloat16(),
    )


def float_convolution(name, x_shape, outputs, ksize, stride, groups=1):
    """Both sides get channels-last arrays, which are PyTorch's best."""
    count, channels, *size = x_shape
    x, W = channels_last(normal(*x_shape)), normal(outputs, channels // groups, ksize, ksize)
    return race(
        f"{name}, {channels}×{size[0]}×{size[1]}, stride {stride}, forward and backward",
        lambda x, W: F.convolution_2d(x, W, None, stride, ksize // 2, groups=groups),
        lambda x, W: torch.nn.functional.conv2d(x, W, None, stride, ksize // 2, 1, groups),
        (x, W),
        channels_last(normal(count, outputs, *(-(-n // stride) for n in size))),
        their_arrays=(x, channels_last(W)),
    )


def depthwise_convolutions():
    for channels, size, stride in ((32, 64, 1), (128, 32, 1), (128, 32, 2), (512, 8, 1)):
        yield float_convolution("depthwise 3×3", (8, channels, size, size), channels, 3, stride, channels)


def scaled_signs(W, axes):
    return W.abs().mean(axes, keepdim=True) * ((W > 0).to(W.dtype) * 2 - 1)


class TorchBinarizer(torch.autograd.Function):
    @staticmethod
    def forward(context, x, s, t):
        y = (x > t * s).to(x.dtype) * s
        context.save_for_backward(x, s, y)
        return y

    @staticmethod
    def backward(context, g):
        x, s, y = context.saved_tensors
        gs = (g * torch.where(x <= s, (y - x) / s, 1)).sum().reshape(1)
        return g * ((x >= 0) & (x <= s)), gs, -(g * ((x > 0) & (x < s))).sum((0, 2, 3), keepdim=True)


def binarizers():
    x = normal(1, 96, 112, 112)
    yield race("XNOR binariser", Q.XNOR(), lambda W: scaled_signs(W, (1, 2, 3)), [x], None)
    yield race("DoReFa binariser", Q.DoReFa(), lambda W: scaled_signs(W, (0, 1, 2, 3)), [x], None)
    arrays = x, np.array([1.5], np.float32), abs(normal(1, 96, 1, 1)) / 3
    for passes, g in (("forward", None), ("forward and backward", x[:, ::-1].copy())):
        yield race(f"activation binariser, {passes}", F.binarize_activation, TorchBinarizer.apply, arrays, g)


def graph_overhead():
    def chain(tanh):
        def run(y, a):
            for _ in range(1000):
                y = tanh(y + a)
            return y

        return run

    arrays = normal(4), normal(1, 4)[0]
    return race("graph overhead, 2000 tiny operations", chain(F.tanh), chain(torch.tanh), arrays, normal(4))


def workloads():
    yield integer_convolution()
    yield from depthwise_convolutions()
    yield from binarizers()
    yield graph_overhead()
