"""The published networks in PyTorch, under the names that ours have."""

from torch import nn

from minilow.models import mobilenet_v2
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


def activated(layer):
    return nn.Sequential(layer, nn.BatchNorm2d(layer.out_channels), nn.ReLU6(inplace=True))


class TorchInvertedResidual(nn.Module):
    def __init__(self, inputs, outputs, stride, expansion):
        super().__init__()
        hidden = inputs * expansion
        self.has_shortcut = stride == 1 and inputs == outputs
        widening = [activated(convolution(inputs, hidden, 1))] if expansion > 1 else []
        filtering = activated(convolution(hidden, hidden, 3, stride, hidden))
        self.conv = nn.Sequential(
            *widening, filtering, convolution(hidden, outputs, 1), nn.BatchNorm2d(outputs)
        )

    def forward(self, x):
        return x + self.conv(x) if self.has_shortcut else self.conv(x)


class TorchMobileNetV2(nn.Module):
    def __init__(self, classes=1000, width=1):
        super().__init__()
        inputs = mobilenet_v2.scaled(32, width)
        self.features = nn.Sequential(activated(convolution(3, inputs, 3, 2)))
        for expansion, full, count, first_stride in mobilenet_v2.STAGES:
            outputs = mobilenet_v2.scaled(full, width)
            for stride in [first_stride] + [1] * (count - 1):
                self.features.append(TorchInvertedResidual(inputs, outputs, stride, expansion))
                inputs = outputs
        self.features.append(activated(convolution(inputs, 1280, 1)))
        self.pool = nn.AdaptiveAvgPool2d(1)
        self.classifier = nn.Sequential(nn.Dropout(0.2), nn.Linear(1280, classes))

    def forward(self, x):
        return self.classifier(self.pool(self.features(x)).flatten(1))


def torch_ds_cnn(channels=64):
    layers = [nn.Conv2d(1, channels, (10, 4), 2, (5, 1), bias=False)]
    for _ in range(4):
        layers += [convolution(channels, channels, 3, groups=channels), convolution(channels, channels, 1)]
    blocks = (nn.Sequential(layer, nn.BatchNorm2d(channels), nn.ReLU(inplace=True)) for layer in layers)
    return nn.Sequential(
        *blocks, nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten()), nn.Linear(channels, 12)
    )
