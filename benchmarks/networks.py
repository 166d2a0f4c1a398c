"""Training steps of residual and depthwise binary networks against their float forms in PyTorch."""

import numpy as np
import torch
from torch import nn

import minilow
from benchmarks import peers
from benchmarks.common import Workload, check, normal
from benchmarks.steps import our_step, torch_step
from minilow import Precision, models
from minilow.models.mobilenet import BLOCKS
from minilow.models.resnet import STAGES


def convolution(inputs, outputs, ksize, stride=1, groups=1):
    return nn.Conv2d(inputs, outputs, ksize, stride, ksize // 2, groups=groups, bias=False)


class TorchBlock(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        stride, self.downsample = outputs // inputs, nn.Identity()
        self.conv1, self.bn1 = convolution(inputs, outputs, 3, stride), nn.BatchNorm2d(outputs)
        self.conv2, self.bn2 = convolution(outputs, outputs, 3), nn.BatchNorm2d(outputs)
        if stride > 1:
            self.downsample = nn.Sequential(convolution(inputs, outputs, 1, stride), nn.BatchNorm2d(outputs))

    def forward(self, x):
        h = self.bn2(self.conv2(self.bn1(self.conv1(x)).relu_()))
        return h.add_(self.downsample(x)).relu_()


class TorchResNet(nn.Module):
    """`models.ResNet` without bottlenecks, under the same names."""

    def __init__(self, depth=18, classes=1000):
        super().__init__()
        large = len(STAGES[depth]) == 4
        inputs = width = 64 if large else 16
        self.conv1, self.bn1 = convolution(3, width, *((7, 2) if large else (3, 1))), nn.BatchNorm2d(width)
        self.relu, self.maxpool = nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1) if large else nn.Identity()
        for stage, count in enumerate(STAGES[depth]):
            sizes = [inputs] + [inputs := width << stage] * count
            self.add_module(f"layer{stage + 1}", nn.Sequential(*map(TorchBlock, sizes, sizes[1:])))
        self.avgpool, self.flatten, self.fc = (
            nn.AdaptiveAvgPool2d(1),
            nn.Flatten(),
            nn.Linear(inputs, classes),
        )

    def forward(self, x):
        for layer in self.children():
            x = layer(x)
        return x


class TorchMobileNet(nn.Module):
    """`models.MobileNet`, under the same names. As in the binary one, a block has one ReLU."""

    def __init__(self, classes=1000):
        super().__init__()
        self.conv1, self.bn1, self.blocks = convolution(3, 32, 3, 2), nn.BatchNorm2d(32), nn.Sequential()
        inputs = 32
        for outputs, stride in BLOCKS:
            block = nn.Sequential()
            block.depthwise, block.bn1 = (
                convolution(inputs, inputs, 3, stride, inputs),
                nn.BatchNorm2d(inputs),
            )
            block.pointwise, block.bn2 = convolution(inputs, outputs, 1), nn.BatchNorm2d(outputs)
            block.relu, inputs = nn.ReLU(inplace=True), outputs
            self.blocks.append(block)
        self.pool, self.fc = nn.AdaptiveAvgPool2d(1), nn.Linear(inputs, classes)

    def forward(self, x):
        return self.fc(self.pool(self.blocks(self.bn1(self.conv1(x)).relu_())).flatten(1))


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
}


def batch(name, times=1):
    count, *shape = NETWORKS[name][2]
    return normal(count * times, *shape), np.arange(count * times, dtype=np.int32) % 10


def peer(name):
    return NETWORKS[name][1]().to(memory_format=torch.channels_last)


def check_peer(depth, x):
    """The peer is the network that it claims to be: with its weights, our float ResNet gives its scores."""
    theirs, ours = TorchResNet(depth, 10), models.ResNet(depth, 10)
    arrays = {name: value.numpy() for name, value in theirs.state_dict().items()}
    minilow.serializers.load_state_dict(arrays, ours)
    check(ours(x).array, theirs(torch.from_numpy(x)).detach().numpy(), 1e-3)


def workloads():
    minilow.random.seed(0)
    for depth in (18, 20):
        check_peer(depth, normal(4, 3, 64, 64))
    for name, (network, _, _) in NETWORKS.items():
        x, t = batch(name)
        others = {"PyTorch float32": torch_step(peer(name), x, t)}
        if peers.has_bfloat16():
            others[peers.BFLOAT16] = torch_step(peer(name), x, t, bfloat16=True)
        yield Workload(f"{name} step, 8-bit gradients", our_step(network(8), x, t), others)
