"""Ready networks. Each is made of the public links alone, and is short enough to copy and change."""

from minilow.models.bireal import BiRealNet
from minilow.models.mobilenet import MobileNet
from minilow.models.mobilenet_v2 import MobileNetV2
from minilow.models.resnet import ResNet
from minilow.models.transformer import Transformer

__all__ = ["BiRealNet", "MobileNet", "MobileNetV2", "ResNet", "Transformer"]
