"""Training steps of published networks, binary and in int8, against their float forms in PyTorch."""

from functools import partial

import numpy as np
import torch

import minilow
import minilow.functions as F
import minilow.links as L
from benchmarks import peers
from benchmarks.common import Workload, check, normal
from benchmarks.steps import our_step, torch_step
from benchmarks.torch_networks import TorchMobileNet, TorchMobileNetV2, TorchResNet, torch_ds_cnn
from minilow import Precision, Sequential, models
from minilow.models.resnet import convolution, norm


def ds_cnn(channels=64):
    """MLPerf Tiny's keyword network, without its dropout, and without the biases that its norms cancel."""
    layers = [L.Convolution2D(1, channels, (10, 4), 2, (5, 1), nobias=True)]
    for _ in range(4):
        layers += [convolution(channels, channels, 3, groups=channels), convolution(channels, channels, 1)]
    blocks = (Sequential(layer, norm(channels), F.relu) for layer in layers)
    return Sequential(*blocks, partial(F.mean, axis=(2, 3)), L.Linear(channels, 12))


def in_int8(network, gradient_bits):
    minilow.set_precision(model := network(), Precision.integer(gradient_bits=gradient_bits))
    return model


def binary_mobilenet(gradient_bits):
    return models.MobileNet(precision=Precision.binary(gradient_bits=gradient_bits))


# For each name: our network from its gradient bits, the peer, and the input's shape.
LARGE, SMALL = (8, 3, 224, 224), (64, 3, 32, 32)
NETWORKS = {
    "Bi-Real-18": (lambda k: models.BiRealNet(18, gradient_bits=k), TorchResNet, LARGE),
    "Bi-Real-20": (lambda k: models.BiRealNet(20, 10, gradient_bits=k), lambda: TorchResNet(20, 10), SMALL),
    "ReAct-20": (
        lambda k: models.BiRealNet(20, 10, react=True, gradient_bits=k),
        lambda: TorchResNet(20, 10),
        SMALL,
    ),
    "MobileNet": (binary_mobilenet, TorchMobileNet, (8, 3, 128, 128)),
    "DS-CNN in int8": (partial(in_int8, ds_cnn), torch_ds_cnn, (64, 1, 49, 10)),
    "MobileNetV2 in int8": (partial(in_int8, models.MobileNetV2), TorchMobileNetV2, LARGE),
}


def batch(name, times=1):
    count, *shape = NETWORKS[name][2]
    return normal(count * times, *shape), np.arange(count * times, dtype=np.int32) % 10


def peer(name):
    return NETWORKS[name][1]().to(memory_format=torch.channels_last)


def check_peer(theirs, ours, x):
    """The peer is the network that it claims to be: with its weights, our float one gives its scores."""
    x = torch.from_numpy(x)
    with torch.no_grad():
        for _ in range(40):  # so that the statistics fit the data
            theirs(x)
        expected = theirs.eval()(x).numpy()
    arrays = {name: value.numpy() for name, value in theirs.state_dict().items()}
    minilow.serializers.load_state_dict(arrays, ours)
    with minilow.using_config("train", False):
        check(ours(x.numpy()).array, expected, 1e-3)


def workloads():
    minilow.random.seed(0)
    images = normal(4, 3, 64, 64)
    for depth in (18, 20):
        check_peer(TorchResNet(depth, 10), models.ResNet(depth, 10), images)
    check_peer(TorchMobileNetV2(10), models.MobileNetV2(10), images)
    check_peer(torch_ds_cnn(), ds_cnn(), normal(4, 1, 49, 10))
    for name, (network, _, _) in NETWORKS.items():
        x, t = batch(name)
        others = {"PyTorch float32": torch_step(peer(name), x, t)}
        if peers.has_bfloat16():
            others[peers.BFLOAT16] = torch_step(peer(name), x, t, bfloat16=True)
        yield Workload(f"{name} step, 8-bit gradients", our_step(network(8), x, t), others)
