"""Residual networks, under torchvision's parameter paths."""

from typing import Any

import minilow.functions as F
import minilow.links as L
from minilow.core.containers import Chain, Sequential
from minilow.core.variable import Variable
from minilow.initializers import HeNormal
from minilow.quantizers.precision import Precision
from minilow.utils.arguments import choice, integer

# The blocks of each stage, by depth. The networks with three stages are for small images, such as CIFAR's.
STAGES: dict[int, tuple[int, ...]]
STAGES = {18: (2, 2, 2, 2), 34: (3, 4, 6, 3), 50: (3, 4, 6, 3), 101: (3, 4, 23, 3), 152: (3, 8, 36, 3)}
STAGES |= {6 * n + 2: (n, n, n) for n in (3, 5, 7, 9, 18)}


def convolution(
    inputs: int,
    outputs: int,
    ksize: int,
    stride: int = 1,
    precision: Precision | None = None,
    groups: int = 1,
) -> L.Convolution2D:
    """Return a convolution with no bias that keeps the image's size, or divides it by `stride`."""
    start = HeNormal(fan_option="fan_out" if groups == 1 else "fan_in")
    return L.Convolution2D(
        inputs, outputs, ksize, stride, ksize // 2, True, start, groups=groups, precision=precision
    )


def norm(channels: int) -> L.BatchNormalization:
    return L.BatchNormalization(channels, eps=1e-5)  # PyTorch's eps, so that its checkpoints fit


def pool(x: Variable) -> Variable:
    return F.max_pooling_2d(x, 3, 2, 1, cover_all=False)


class ResidualBlock(Chain):
    """Two 3×3 convolutions, or a bottleneck's 1×1, 3×3 and 1×1, around which runs a shortcut."""

    def __init__(
        self, inputs: int, width: int, stride: int, bottleneck: bool, precision: Precision | None
    ) -> None:
        super().__init__()
        self.bottleneck, self.outputs = bottleneck, 4 * width if bottleneck else width
        if bottleneck:
            self.conv1 = convolution(inputs, width, 1, 1, precision)
            self.conv2 = convolution(width, width, 3, stride, precision)
            self.conv3, self.bn3 = convolution(width, self.outputs, 1, 1, precision), norm(self.outputs)
        else:
            self.conv1 = convolution(inputs, width, 3, stride, precision)
            self.conv2 = convolution(width, width, 3, 1, precision)
        self.bn1, self.bn2 = norm(width), norm(width)
        self.downsample: Any = F.identity
        if stride > 1 or inputs != self.outputs:
            projection = convolution(inputs, self.outputs, 1, stride, precision)
            self.downsample = Sequential(projection, norm(self.outputs))

    def forward(self, x: Variable) -> Variable:
        h = F.relu(self.bn1(self.conv1(x)))
        h = self.bn2(self.conv2(h))
        if self.bottleneck:
            h = self.bn3(self.conv3(F.relu(h)))
        return F.relu(h + self.downsample(x))


class ResNet(Chain):
    """ResNet (He et al. 2016), from images (B, channels, H, W) of any size to scores (B, classes).

    Its parameter paths are torchvision's, so `serializers.load_state_dict` reads those checkpoints.

    Args:
        depth: 18, 34, 50, 101 or 152, whose stem shrinks the image fourfold. Or 20, 32, 44, 56 or 110 for
            small images: a 3×3 stem, and stages of 16, 32 and 64 channels.
        precision: That of every convolution but the stem, `conv1`. The stem and the head, `fc`, are float
            until `set_precision` changes them. Inputs follow a ReLU, so for signs use BiRealNet.
    """

    def __init__(
        self, depth: int = 18, classes: int = 1000, *, channels: int = 3, precision: Precision | None = None
    ) -> None:
        super().__init__()
        stages = STAGES[choice("depth", depth, sorted(STAGES))]
        self.stages, self.large = len(stages), len(stages) == 4
        inputs = width = 64 if self.large else 16
        self.conv1 = convolution(integer("channels", channels, 1), width, *((7, 2) if self.large else (3, 1)))
        self.bn1 = norm(width)
        for stage, count in enumerate(stages):
            blocks = Sequential()
            for index in range(count):
                stride = 2 if stage and not index else 1
                blocks.append(
                    ResidualBlock(inputs, width << stage, stride, self.large and depth >= 50, precision)
                )
                inputs = blocks[-1].outputs
            setattr(self, f"layer{stage + 1}", blocks)
        self.fc = L.Linear(inputs, integer("classes", classes, 1))

    def forward(self, x: Any) -> Variable:
        h = F.relu(self.bn1(self.conv1(x)))
        h = pool(h) if self.large else h
        for stage in range(self.stages):
            h = getattr(self, f"layer{stage + 1}")(h)
        return self.fc(F.mean(h, axis=(2, 3)))
