"""Binary residual networks: Bi-Real Net, and the same with ReActNet's activations."""

from typing import Any

import minilow.functions as F
import minilow.links as L
import minilow.quantizers as Q
from minilow.core.containers import Chain, Sequential
from minilow.core.variable import Variable
from minilow.models.resnet import STAGES, convolution, norm, pool
from minilow.quantizers.precision import Precision, gradient_quantizer
from minilow.utils.arguments import choice, integer

DEPTHS = (18, 34, 20, 32, 44, 56, 110)


def halved(x: Variable) -> Variable:
    """Average squares of 2×2. An odd side is padded, to keep up with the strided convolution."""
    return F.average_pooling_2d(x, 2, cover_all=True)


class BiRealBlock(Chain):
    """One 3×3 convolution with its own shortcut, which stays real."""

    def __init__(self, inputs: int, outputs: int, react: bool, precision: Precision) -> None:
        super().__init__()
        self.conv = convolution(inputs, outputs, 3, 1 if inputs == outputs else 2, precision)
        self.bn = norm(outputs)
        self.downsample: Any = F.identity
        if inputs != outputs:
            self.downsample = Sequential(halved, convolution(inputs, outputs, 1), norm(outputs))
        self.activation: Any = L.RPReLU(outputs) if react else F.identity

    def forward(self, x: Variable) -> Variable:
        return self.activation(self.bn(self.conv(x)) + self.downsample(x))


class BiRealNet(Chain):
    """Bi-Real Net (Liu et al. 2018), from images (B, channels, H, W) of any size to scores (B, classes).

    It is ResNet with a shortcut around every convolution and no ReLU. The 3×3 convolutions multiply
    `Q.Sign("linear")` inputs by `Q.XNOR` weights. The stem, the head and the shortcuts' 1×1 layers are float.

    Args:
        depth: 18 or 34; or for small images 20, 32, 44, 56 or 110, as in ResNet.
        react: Use ReActNet's activations (Liu et al. 2020): `L.RSign` inputs, and `L.RPReLU` after each sum.
        gradient_bits: As in `Precision.binary`. 8 is the fastest.
        precision: Another one for the 3×3 convolutions, which has its own `gradient_bits`.
    """

    def __init__(
        self,
        depth: int = 18,
        classes: int = 1000,
        *,
        react: bool = False,
        channels: int = 3,
        gradient_bits: int | None = None,
        precision: Precision | None = None,
    ) -> None:
        super().__init__()
        if precision is None:
            signs = L.RSign() if react else Q.Sign("linear")
            precision = Precision(signs, Q.XNOR(), grad_sums=gradient_quantizer(gradient_bits))
        elif gradient_bits is not None:
            raise ValueError(f"gradient_bits must be None when a precision is given, got {gradient_bits!r}")
        stages = STAGES[choice("depth", depth, DEPTHS)]
        self.large = len(stages) == 4
        inputs = width = 64 if self.large else 16
        self.conv1 = convolution(integer("channels", channels, 1), width, *((7, 2) if self.large else (3, 1)))
        self.bn1 = norm(width)
        self.blocks = Sequential()
        for stage, count in enumerate(stages):
            for _ in range(2 * count):
                self.blocks.append(BiRealBlock(inputs, width << stage, react, precision))
                inputs = width << stage
        self.fc = L.Linear(inputs, integer("classes", classes, 1))

    def forward(self, x: Any) -> Variable:
        h = self.bn1(self.conv1(x))
        h = pool(h) if self.large else h
        return self.fc(F.mean(self.blocks(h), axis=(2, 3)))
