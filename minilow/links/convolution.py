"""Convolutional layers."""

from typing import Any

from minilow.functions import convolution
from minilow.links.linear import binary_precision
from minilow.links.quantized import WeightedLink
from minilow.quantizers.precision import Precision
from minilow.quantizers.signs import Surrogate
from minilow.utils.arguments import choice, integer, pair
from minilow.variable import Variable, as_variable


class Convolution2D(WeightedLink):
    """A convolution with W (out_channels, in_channels/groups, kh, kw) and b (out_channels,).

    See `F.convolution_2d` for the geometry, `precision` and `pad_value`.

    Args:
        in_channels: None, or left out, to take it from the first input.
        initialW: An initializer, array or number. The default is Gaussian, with deviation 1/√fan-in.
        initial_bias: The same, with the default 0.
        use_cudnn: False keeps this layer on im2col when it is on a GPU.
    """

    def __init__(
        self,
        in_channels: int | None,
        out_channels: Any,
        ksize: Any = None,
        stride: Any = 1,
        pad: Any = 0,
        nobias: bool = False,
        initialW: Any = None,
        initial_bias: Any = None,
        *,
        dilate: Any = 1,
        groups: int = 1,
        cover_all: bool = False,
        pad_value: int = 0,
        use_cudnn: bool = True,
        precision: Precision | None = None,
    ) -> None:
        if ksize is None:
            in_channels, out_channels, ksize = None, in_channels, out_channels
        self.ksize, self.stride = pair("ksize", ksize, 1), pair("stride", stride, 1)
        self.pad, self.dilate = pair("pad", pad, 0), pair("dilate", dilate, 1)
        self.groups, self.cover_all, self.use_cudnn = integer("groups", groups, 1), cover_all, use_cudnn
        self.pad_value = choice("pad_value", pad_value, (0, 1, -1))
        self.out_channels = self._per_group("out_channels", out_channels) * groups
        depth = None if in_channels is None else self._per_group("in_channels", in_channels)
        self._create((self.out_channels, depth, *self.ksize), nobias, initialW, initial_bias)
        self.precision = precision

    def _per_group(self, name: str, channels: int) -> int:
        if integer(name, channels, 1) % self.groups:
            raise ValueError(f"{name} must be a multiple of groups={self.groups}, got {channels}")
        return channels // self.groups

    @property
    def in_channels(self) -> int | None:
        return None if self.W.array is None else self.W.shape[1] * self.groups

    def forward(self, x: Any) -> Variable:
        x = as_variable(x)
        if x.ndim != 4:
            raise ValueError(f"x must have shape (B, C, H, W), got {x.shape}")
        self._complete(self._per_group("the channels of x", x.shape[1]))
        geometry = self.stride, self.pad, self.cover_all, self.dilate, self.groups, self.pad_value
        function = convolution.Convolution2D(self._precision_for(x), *geometry, self.use_cudnn)
        return function.apply(x, self.W, self.b)

    def _settings(self) -> dict[str, Any]:
        names = ["in_channels", "out_channels", "ksize", "stride", "pad"]
        defaults = {"dilate": (1, 1), "groups": 1, "cover_all": False, "pad_value": 0}
        names += [name for name, default in defaults.items() if getattr(self, name) != default]
        return {name: getattr(self, name) for name in names} | self._common_settings()


class IntegerConvolution2D(Convolution2D):
    """`F.integer_convolution_2d` as a layer: real inputs and ±1 weights. It takes Convolution2D's arguments.

    W and b start uniformly in ±1/√fan-in, and optimisers clip W to ±1.
    """

    _uniform_start = True

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, precision=convolution.integer_precision(), **kwargs)


class BinaryConvolution2D(Convolution2D):
    """The convolution of sign(x) with sign(W) on the bit kernels, forward and backward; 0 counts as +1.

    W starts uniformly in ±1/√fan-in, and optimisers clip it to ±1. The keywords are those of BinaryLinear and
    of Convolution2D, whose `pad_value` (0, +1 or −1) is what the signs are padded with.
    """

    _uniform_start = True

    def __init__(
        self,
        in_channels: int | None,
        out_channels: Any,
        ksize: Any = None,
        stride: Any = 1,
        pad: Any = 0,
        nobias: bool = True,
        initialW: Any = None,
        initial_bias: Any = None,
        *,
        binarize_input: bool = True,
        surrogate: Surrogate = "clip",
        clip: float | None = None,
        gradient_bits: int | None = None,
        **kwargs: Any,
    ) -> None:
        arguments = in_channels, out_channels, ksize, stride, pad, nobias, initialW, initial_bias
        super().__init__(
            *arguments, precision=binary_precision(binarize_input, surrogate, clip, gradient_bits), **kwargs
        )
