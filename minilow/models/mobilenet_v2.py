"""MobileNetV2, under torchvision's parameter paths."""

import functools

import minilow.functions as F
import minilow.links as L
from minilow.core.containers import Chain, Sequential
from minilow.core.variable import Variable
from minilow.cuda import Array
from minilow.models.resnet import convolution, norm
from minilow.quantizers.precision import Precision, checked
from minilow.utils.arguments import integer, real

# Of each stage: the expansion, the output channels, the number of blocks, and the first one's stride.
STAGES = [(1, 16, 1, 1), (6, 24, 2, 2), (6, 32, 3, 2), (6, 64, 4, 2), (6, 96, 3, 1), (6, 160, 3, 2)]
STAGES += [(6, 320, 1, 1)]


def scaled(channels: int, width: float) -> int:
    """Return the multiple of 8 nearest to channels·width, or the next one if that loses over a tenth."""
    nearest = 8 * max(1, int(channels * width / 8 + 0.5))
    return nearest + 8 if nearest < 0.9 * channels * width else nearest


def relu6(x: Variable) -> Variable:
    return F.clipped_relu(x, 6.0)


def activated(layer: L.Convolution2D) -> Sequential:
    return Sequential(layer, norm(layer.out_channels), relu6)


class InvertedResidual(Chain):
    """Widens the channels, filters each alone, and narrows them again, with a shortcut if the shape stays."""

    def __init__(
        self, inputs: int, outputs: int, stride: int, expansion: int, precision: Precision | None
    ) -> None:
        super().__init__()
        hidden = inputs * expansion
        self.has_shortcut = stride == 1 and inputs == outputs
        self.conv = Sequential()
        if expansion > 1:
            self.conv.append(activated(convolution(inputs, hidden, 1, precision=precision)))
        self.conv.append(activated(convolution(hidden, hidden, 3, stride, precision, groups=hidden)))
        self.conv.append(convolution(hidden, outputs, 1, precision=precision))
        self.conv.append(norm(outputs))

    def forward(self, x: Variable) -> Variable:
        return x + self.conv(x) if self.has_shortcut else self.conv(x)


class MobileNetV2(Chain):
    """MobileNetV2 (Sandler et al. 2018), from images (B, channels, H, W) of any size to scores (B, classes).

    Its layers have torchvision's names and order, so `serializers.load_state_dict` reads those checkpoints.

    Args:
        width: Multiplies the channels of every layer, which are then rounded to a multiple of 8. The last
            convolution keeps at least 1,280.
        dropout: The share of the pooled features that training drops.
        precision: That of every convolution but the stem. The stem and the head are float until
            `set_precision` changes them. Most inputs follow a ReLU6, so signs do not suit.
    """

    def __init__(
        self,
        classes: int = 1000,
        *,
        width: float = 1,
        channels: int = 3,
        dropout: float = 0.2,
        precision: Precision | None = None,
    ) -> None:
        super().__init__()
        if real("width", width) <= 0:
            raise ValueError(f"width must be positive, got {width}")
        precision = checked(precision)
        inputs = scaled(32, width)
        self.features = Sequential(activated(convolution(integer("channels", channels, 1), inputs, 3, 2)))
        for expansion, full, count, first_stride in STAGES:
            outputs = scaled(full, width)
            for stride in [first_stride] + [1] * (count - 1):
                self.features.append(InvertedResidual(inputs, outputs, stride, expansion, precision))
                inputs = outputs
        last = scaled(1280, max(width, 1))
        self.features.append(activated(convolution(inputs, last, 1, precision=precision)))
        drop = functools.partial(F.dropout, ratio=real("dropout", dropout, 0, 1))
        self.classifier = Sequential(drop, L.Linear(last, integer("classes", classes, 1)))

    def forward(self, x: Variable | Array) -> Variable:
        return self.classifier(F.mean(self.features(x), axis=(2, 3)))
