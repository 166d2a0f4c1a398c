"""MobileNet, whose blocks are a depthwise and a pointwise convolution."""

from typing import Any

import minilow.functions as F
import minilow.links as L
from minilow.core.containers import Chain, Sequential
from minilow.core.variable import Variable
from minilow.models.resnet import convolution, norm
from minilow.quantizers.precision import Precision, checked
from minilow.utils.arguments import integer, real

# The output channels and the stride of each block.
BLOCKS = [(64, 1), (128, 2), (128, 1), (256, 2), (256, 1), (512, 2), *[(512, 1)] * 5, (1024, 2), (1024, 1)]


class SeparableBlock(Chain):
    def __init__(self, inputs: int, outputs: int, stride: int, precision: Precision | None) -> None:
        super().__init__()
        self.depthwise, self.bn1 = convolution(inputs, inputs, 3, stride, groups=inputs), norm(inputs)
        self.pointwise, self.bn2 = convolution(inputs, outputs, 1, precision=precision), norm(outputs)

    def forward(self, x: Variable) -> Variable:
        h, precision = self.bn1(self.depthwise(x)), self.pointwise.precision
        takes_signs = precision and precision.input and precision.input.bits == 1  # after a ReLU all are +1
        return F.relu(self.bn2(self.pointwise(h if takes_signs else F.relu(h))))


class MobileNet(Chain):
    """MobileNet version 1 (Howard et al. 2017), from images (B, channels, H, W) to scores (B, classes).

    Args:
        width: Multiplies the channels of every layer, which are then rounded to a multiple of 8.
        precision: That of the 1×1 convolutions, which hold nearly all the weights and the work. If their
            inputs have one bit, that takes the place of the ReLU before them. The other layers are float
            until `set_precision` changes them.
    """

    def __init__(
        self, classes: int = 1000, *, width: float = 1, channels: int = 3, precision: Precision | None = None
    ) -> None:
        super().__init__()
        if real("width", width) <= 0:
            raise ValueError(f"width must be positive, got {width}")
        inputs = 8 * max(1, round(4 * width))
        self.conv1, self.bn1 = convolution(integer("channels", channels, 1), inputs, 3, 2), norm(inputs)
        self.blocks = Sequential()
        for full, stride in BLOCKS:
            outputs = 8 * max(1, round(full * width / 8))
            self.blocks.append(SeparableBlock(inputs, outputs, stride, checked(precision)))
            inputs = outputs
        self.fc = L.Linear(inputs, integer("classes", classes, 1))

    def forward(self, x: Any) -> Variable:
        h = self.blocks(F.relu(self.bn1(self.conv1(x))))
        return self.fc(F.mean(h, axis=(2, 3)))
