"""Layers. By convention, `import minilow.links as L`."""

from minilow.links.batch_normalization import BatchNormalization
from minilow.links.bfp import BFPConvolution2D, BFPLinear
from minilow.links.classifier import Classifier
from minilow.links.convolution import (
    BinaryConvolution2D,
    Convolution1D,
    Convolution2D,
    Deconvolution2D,
    DepthwiseConvolution2D,
    IntegerConvolution2D,
)
from minilow.links.embed_id import EmbedID
from minilow.links.group_normalization import GroupNormalization
from minilow.links.layer_normalization import LayerNormalization, RMSNormalization
from minilow.links.linear import BinaryLinear, Linear
from minilow.links.prelu import PReLU, RPReLU
from minilow.links.recurrent import BFPLSTM, RNN, BFPLSTMCell
from minilow.links.scaled_linear import BGEMMLinear, BiRealLinear, BNNLinear, ElasticLinear
from minilow.quantizers.activation import ActivationBinarizer
from minilow.quantizers.shifted_sign import RSign

__all__ = [
    "BFPLSTM",
    "RNN",
    "ActivationBinarizer",
    "BFPConvolution2D",
    "BFPLSTMCell",
    "BFPLinear",
    "BGEMMLinear",
    "BNNLinear",
    "BatchNormalization",
    "BiRealLinear",
    "BinaryConvolution2D",
    "BinaryLinear",
    "Classifier",
    "Convolution1D",
    "Convolution2D",
    "Deconvolution2D",
    "DepthwiseConvolution2D",
    "ElasticLinear",
    "EmbedID",
    "GroupNormalization",
    "IntegerConvolution2D",
    "LayerNormalization",
    "Linear",
    "PReLU",
    "RMSNormalization",
    "RPReLU",
    "RSign",
]
