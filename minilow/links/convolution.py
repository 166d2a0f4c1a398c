"""Convolutional layers."""

from typing import Any

from minilow.core.serializer import Pattern
from minilow.core.variable import InitialValue, Variable, as_variable
from minilow.cuda import Array
from minilow.functions import convolution
from minilow.links.linear import binary_precision
from minilow.links.quantized import WeightedLink
from minilow.quantizers.precision import Precision
from minilow.quantizers.signs import Surrogate
from minilow.utils.arguments import Ints, choice, integer, pair, single


def _per_group(name: str, channels: int, groups: int) -> int:
    if integer(name, channels, 1) % groups:
        raise ValueError(f"{name} must be a multiple of groups={groups}, got {channels}")
    return channels // groups


def _checked(x: Variable | Array, axes: str) -> Variable:
    """Refuse an input of the wrong rank before it can fix a lazy size."""
    x = as_variable(x)
    if x.ndim != axes.count(",") + 1:
        raise ValueError(f"x must have shape {axes}, got {x.shape}")
    return x


def _shown(link: WeightedLink, outputs: str, **defaults: object) -> dict[str, object]:
    """Return a layer's sizes and geometry, and the settings that differ from their `defaults`."""
    changed = [name for name, default in defaults.items() if getattr(link, name) != default]
    return {
        name: getattr(link, name) for name in ("in_channels", outputs, "ksize", "stride", "pad", *changed)
    }


class Convolution2D(WeightedLink):
    """A convolution with W (out_channels, in_channels/groups, kh, kw) and b (out_channels,).

    See `F.convolution_2d` for the geometry, `precision` and `pad_value`.

    Args:
        in_channels: None, or left out, to take it from the first input.
        initialW: An initializer, array or number. The default is Gaussian, with deviation 1/√fan-in.
        initial_bias: The same, with the default 0.
        use_cudnn: False keeps this layer on im2col when it is on a GPU.
    """

    out_channels: int

    def __init__(
        self,
        in_channels: int | None,
        out_channels: Any,
        ksize: Ints | None = None,
        stride: Ints = 1,
        pad: Ints = 0,
        nobias: bool = False,
        initialW: InitialValue = None,
        initial_bias: InitialValue = None,
        *,
        dilate: Ints = 1,
        groups: int = 1,
        cover_all: bool = False,
        pad_value: int = 0,
        use_cudnn: bool = True,
        precision: Precision | None = None,
    ) -> None:
        if ksize is None:
            in_channels, out_channels, ksize = None, in_channels, out_channels
        self.ksize = pair("ksize", ksize, 1)
        self.stride = pair("stride", stride, 1)
        self.pad = pair("pad", pad, 0)
        self.dilate = pair("dilate", dilate, 1)
        self.groups = integer("groups", groups, 1)
        self.cover_all = cover_all
        self.use_cudnn = use_cudnn
        self.pad_value = choice("pad_value", pad_value, (0, 1, -1))
        self.out_channels = _per_group("out_channels", out_channels, groups) * groups
        depth = None if in_channels is None else _per_group("in_channels", in_channels, groups)
        self._create((self.out_channels, depth, *self.ksize), nobias, initialW, initial_bias)
        self.precision = precision

    @property
    def in_channels(self) -> int | None:
        return None if self.W.array is None else self.W.shape[1] * self.groups

    def forward(self, x: Variable | Array) -> Variable:
        x = _checked(x, "(B, C, H, W)")
        if self.W.array is None:
            self._complete(_per_group("the channels of x", x.shape[1], self.groups))
        geometry = self.stride, self.pad, self.cover_all, self.dilate, self.groups, self.pad_value
        function = convolution.Convolution2D(self._precision_for(x), *geometry, self.use_cudnn)
        return function.apply(x, self.W, self.b)

    def _settings(self) -> dict[str, object]:
        defaults = {"dilate": (1, 1), "groups": 1, "cover_all": False, "pad_value": 0}
        return _shown(self, "out_channels", **defaults) | self._common_settings()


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
        ksize: Ints | None = None,
        stride: Ints = 1,
        pad: Ints = 0,
        nobias: bool = True,
        initialW: InitialValue = None,
        initial_bias: InitialValue = None,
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


class Convolution1D(WeightedLink):
    """`F.convolution_1d` with W (out_channels, in_channels/groups, k). The arguments are Convolution2D's."""

    out_channels: int

    def __init__(
        self,
        in_channels: int | None,
        out_channels: int,
        ksize: Ints,
        stride: Ints = 1,
        pad: Ints = 0,
        nobias: bool = False,
        initialW: InitialValue = None,
        initial_bias: InitialValue = None,
        cover_all: bool = False,
        dilate: Ints = 1,
        groups: int = 1,
        *,
        precision: Precision | None = None,
    ) -> None:
        self.ksize = (single("ksize", ksize, 1),)
        self.stride = single("stride", stride, 1)
        self.pad = single("pad", pad, 0)
        self.dilate = (single("dilate", dilate, 1),)
        self.groups = integer("groups", groups, 1)
        self.cover_all = cover_all
        self.out_channels = _per_group("out_channels", out_channels, groups) * groups
        depth = None if in_channels is None else _per_group("in_channels", in_channels, groups)
        self._create((self.out_channels, depth, *self.ksize), nobias, initialW, initial_bias)
        self.precision = precision

    @property
    def in_channels(self) -> int | None:
        return None if self.W.array is None else self.W.shape[1] * self.groups

    def forward(self, x: Variable | Array) -> Variable:
        x = _checked(x, "(B, C, L)")
        self._complete(_per_group("the channels of x", x.shape[1], self.groups))
        geometry = self.stride, self.pad, self.cover_all, self.dilate, self.groups
        return convolution.convolution_1d(x, self.W, self.b, *geometry, precision=self._precision_for(x))

    def weight_layout(self) -> convolution.Layout:
        """Return how W holds the filters that its quantiser sees."""
        return convolution.line_layout(self.W.shape)

    def _settings(self) -> dict[str, object]:
        return _shown(self, "out_channels", dilate=(1,), groups=1, cover_all=False) | self._common_settings()


class DepthwiseConvolution2D(WeightedLink):
    """`F.depthwise_convolution_2d` with W (channel_multiplier, in_channels, kh, kw), and a b for each output.

    The other arguments are Convolution2D's. As in Chainer, initializers take in_channels·kh·kw for the
    fan-in, though an output has only kh·kw terms; `Convolution2D(groups=in_channels)` starts from the latter.
    """

    def __init__(
        self,
        in_channels: int | None,
        channel_multiplier: int,
        ksize: Ints,
        stride: Ints = 1,
        pad: Ints = 0,
        nobias: bool = False,
        initialW: InitialValue = None,
        initial_bias: InitialValue = None,
        *,
        precision: Precision | None = None,
    ) -> None:
        self.ksize = pair("ksize", ksize, 1)
        self.stride = pair("stride", stride, 1)
        self.pad = pair("pad", pad, 0)
        self.channel_multiplier = integer("channel_multiplier", channel_multiplier, 1)
        channels = None if in_channels is None else integer("in_channels", in_channels, 1)
        self._create((self.channel_multiplier, channels, *self.ksize), nobias, initialW, initial_bias)
        self.precision = precision

    @property
    def in_channels(self) -> int | None:
        return None if self.W.array is None else self.W.shape[1]

    def forward(self, x: Variable | Array) -> Variable:
        x = _checked(x, "(B, C, H, W)")
        self._complete(integer("the channels of x", x.shape[1], 1))
        if self.b is not None and self.b.array is None:
            self.b.initialize(self.weight_layout().filters[:1])
        return convolution.depthwise_convolution_2d(
            x, self.W, self.b, self.stride, self.pad, precision=self._precision_for(x)
        )

    def weight_layout(self) -> convolution.Layout:
        """Return how W holds the filters that its quantiser sees."""
        return convolution.depthwise_layout(self.W.shape)

    def _weight_shapes(self) -> list[Pattern]:
        return [(None, 1, *self.ksize) if self.W.array is None else self.weight_layout().filters]

    def _settings(self) -> dict[str, object]:
        return _shown(self, "channel_multiplier") | self._common_settings()


class Deconvolution2D(WeightedLink):
    """`F.deconvolution_2d` with W (in_channels, out_channels/groups, kh, kw) and b (out_channels,).

    The other arguments are Convolution2D's. As in Chainer, initializers take out_channels/groups·kh·kw for
    the fan-in.
    """

    out_channels: int

    def __init__(
        self,
        in_channels: int | None,
        out_channels: Any,
        ksize: Ints | None = None,
        stride: Ints = 1,
        pad: Ints = 0,
        nobias: bool = False,
        outsize: Ints | None = None,
        initialW: InitialValue = None,
        initial_bias: InitialValue = None,
        *,
        dilate: Ints = 1,
        groups: int = 1,
        precision: Precision | None = None,
    ) -> None:
        if ksize is None:
            in_channels, out_channels, ksize = None, in_channels, out_channels
        self.ksize = pair("ksize", ksize, 1)
        self.stride = pair("stride", stride, 1)
        self.pad = pair("pad", pad, 0)
        self.dilate = pair("dilate", dilate, 1)
        self.groups = integer("groups", groups, 1)
        self.outsize = outsize
        outputs = _per_group("out_channels", out_channels, groups)
        self.out_channels = outputs * groups
        channels = None if in_channels is None else _per_group("in_channels", in_channels, groups) * groups
        self._create((channels, outputs, *self.ksize), nobias, initialW, initial_bias)
        self.precision = precision

    @property
    def in_channels(self) -> int | None:
        return None if self.W.array is None else len(self.W)

    def forward(self, x: Variable | Array) -> Variable:
        x = _checked(x, "(B, C, H, W)")
        self._complete(_per_group("the channels of x", x.shape[1], self.groups) * self.groups)
        geometry = self.stride, self.pad, self.outsize, self.dilate, self.groups
        return convolution.Deconvolution2D(self._precision_for(x), *geometry).apply(x, self.W, self.b)

    def weight_layout(self) -> convolution.Layout:
        """Return how W holds the filters that its quantiser sees."""
        return convolution.transposed_layout(self.W.shape, self.groups)

    def _weight_shapes(self) -> list[Pattern]:
        return [(self.out_channels, None, *self.ksize)]

    def _settings(self) -> dict[str, object]:
        return _shown(self, "out_channels", outsize=None, dilate=(1, 1), groups=1) | self._common_settings()
