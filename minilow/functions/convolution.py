"""The one convolution, at any precision, and its 1-D, depthwise and transposed forms."""

from typing import Any, NamedTuple

from minilow import cuda
from minilow.core.configuration import config
from minilow.core.function import Arrays
from minilow.core.specs import Spec
from minilow.core.variable import Variable, as_variable
from minilow.cuda import Array
from minilow.functions.checks import check_bias, fixed_size, least_size, limited, output_size
from minilow.functions.quantized_product import Product
from minilow.kernels.conv import convolution
from minilow.kernels.conv.geometry import has_cudnn
from minilow.kernels.conv.ordered import OrderedConvolution
from minilow.kernels.conv.transposed import TransposedConvolution
from minilow.kernels.matmul.products import Form
from minilow.kernels.window import Pair, Window
from minilow.quantizers.precision import Precision
from minilow.quantizers.signs import Sign
from minilow.utils.arguments import choice, integer, single
from minilow.utils.lengths import Shape, least, may_equal


class Convolution2D(Product, name="Convolution2D"):
    geometry: tuple[str, ...] = ("stride", "pad", "cover_all", "dilate", "groups", "pad_value")
    axes = (1, 1, 1)
    fuses_with_norms = True

    def __init__(
        self,
        precision: Precision | None,
        stride: Any,
        pad: Any,
        cover_all: bool,
        dilate: Any = 1,
        groups: int = 1,
        pad_value: int = 0,
        use_cudnn: bool = True,
    ) -> None:
        super().__init__(precision)
        self.stride, self.pad, self.cover_all, self.dilate = stride, pad, bool(cover_all), dilate
        self.groups = integer("groups", groups, 1)
        self.pad_value = int(choice("pad_value", pad_value, (0, 1, -1)))
        self.use_cudnn = bool(use_cudnn)
        if pad_value and precision is not None and precision.accumulate == "ordered":
            raise ValueError(f"pad_value must be 0 under accumulate='ordered', got {pad_value}: use F.pad")

    def _check_shapes(self, x: Array, W: Array, b: Array) -> None:
        if x.ndim != 4 or W.ndim != 4 or 0 in W.shape:
            raise ValueError(
                f"x and W must have shapes (B, C, H, W) and (O, C/groups, kh, kw), "
                f"got {x.shape} and {W.shape}"
            )
        if not may_equal(x.shape[1:2], (W.shape[1] * self.groups,)):
            raise ValueError(
                f"x must have {W.shape[1] * self.groups} channels for W of shape {W.shape} "
                f"and groups={self.groups}, got shape {x.shape}"
            )
        if least(W.shape[0]) % self.groups:
            raise ValueError(f"groups must divide the {W.shape[0]} output channels, got {self.groups}")
        check_bias(b, W)

    def window(self, size: Pair, ksize: Shape) -> Window:
        """Return the window of filters of `ksize` over an input of this size."""
        return Window.make(size, ksize, self.stride, self.pad, self.dilate, self.cover_all)

    def output_shape(self, x: Spec, W: Spec, b: Spec | None) -> Shape:
        self._check_shapes(x, W, b)
        return (x.shape[0], W.shape[0], *output_size(x, self.window(least_size(x), W.shape[2:])))

    def form_for(self, x: Array, W: Array, b: Array = None) -> Form:
        self._check_shapes(x, W, b)
        return self._form_of(x, W.shape[2:])

    def _form_of(self, x: Array, ksize: tuple[int, ...]) -> convolution.Convolution:
        return self._along(self.window(x.shape[2:], ksize), x, self.cover_all)

    def _along(self, window: Window, x: Array, overhangs: bool) -> convolution.Convolution:
        if self.precision.accumulate == "ordered":
            return OrderedConvolution(window, self.groups)
        allowed = self.use_cudnn and config.use_cudnn not in ("never", False) and not overhangs
        cudnn = allowed and cuda.on_gpu(x) and len(x) > 0 and has_cudnn()
        return convolution.Convolution.shared(window, self.groups, self.pad_value, cudnn)


class TransposedConvolution2D(Convolution2D, name="TransposedConvolution2D"):
    """The adjoint of a convolution, with W in a convolution's order: (O, C/groups, kh, kw)."""

    geometry = ("stride", "pad", "outsize", "dilate", "groups")

    def __init__(
        self, precision: Precision | None, stride: Any, pad: Any, outsize: Any, dilate: Any, groups: int
    ) -> None:
        super().__init__(precision, stride, pad, False, dilate, groups)
        self.outsize = outsize

    def window(self, size: Pair, ksize: Shape) -> Window:
        return Window.leading_to(size, ksize, self.stride, self.pad, self.dilate, self.outsize)

    def output_shape(self, x: Spec, W: Spec, b: Spec | None) -> Shape:
        self._check_shapes(x, W, b)
        return (x.shape[0], W.shape[0], *limited(self.window(fixed_size(x), W.shape[2:])).size)

    def _form_of(self, x: Array, ksize: tuple[int, ...]) -> convolution.Convolution:
        window = self.window(x.shape[2:], ksize)
        overhangs = self.outsize is not None and any(
            axis.ends(0, axis.count)[1] >= axis.size + axis.pad
            for axis in (window.vertical, window.horizontal)
        )
        return TransposedConvolution(self._along(window, x, overhangs))


class Layout(NamedTuple):
    """How a weight of shape `stored` holds `filters`, of shape (O, C/groups, kh, kw).

    They are the weight in the shape `blocks`, with axes 1 and 2 exchanged.
    """

    stored: tuple[int, ...]
    blocks: tuple[int, int, int, int]
    filters: tuple[int, ...]

    def to_filters(self, W: Array) -> Array:
        return W.reshape(self.blocks).swapaxes(1, 2).reshape(self.filters)

    def to_stored(self, filters: Array) -> Array:
        outer, first, second, taps = self.blocks
        return filters.reshape(outer, second, first, taps).swapaxes(1, 2).reshape(self.stored)


def line_layout(shape: tuple[int, ...]) -> Layout:
    outputs, depth, taps = shape
    return Layout(shape, (outputs, 1, depth, taps), (outputs, depth, 1, taps))


def depthwise_layout(shape: tuple[int, ...]) -> Layout:
    multiplier, channels, kh, kw = shape
    return Layout(shape, (1, multiplier, channels, kh * kw), (channels * multiplier, 1, kh, kw))


def transposed_layout(shape: tuple[int, ...], groups: int) -> Layout:
    channels, outputs, kh, kw = shape
    depth = channels // groups
    return Layout(shape, (groups, depth, outputs, kh * kw), (groups * outputs, depth, kh, kw))


class Rearranged(Convolution2D):
    """A convolution whose weight has another layout. Its quantisers see filters, with the outputs on axis 0.

    If x is (B, C, L), they see it as images of one row.
    """

    def layout(self, shape: tuple[int, ...]) -> Layout:
        """Return the layout of a weight of this shape."""
        raise NotImplementedError

    def check(self, x: Array, W: Array) -> None:
        """Raise if their shapes do not fit, in the caller's own terms."""
        raise NotImplementedError

    @cuda.on_device_of_arguments
    def arranged(self, x: Array, W: Array) -> tuple[Array, Array]:
        return x if x.ndim == 4 else x[:, :, None], self.layout(W.shape).to_filters(W)

    def form_for(self, x: Array, W: Array, b: Array = None) -> Form:
        self.check(x, W)
        return super().form_for(*self.arranged(x, W), b)

    def forward(self, inputs: Arrays) -> Arrays:
        x, W, *others = inputs
        self._layout = self.layout(W.shape)
        (y,) = super().forward((*self.arranged(x, W), *others))
        return (y if x.ndim == 4 else y[:, :, 0],)

    def backward(self, inputs: Arrays, grad_outputs: Arrays) -> Arrays:
        (g,) = grad_outputs
        gx, gW, *others = super().backward(inputs, (g if g.ndim == 4 else g[:, :, None],))
        gx = gx if gx is None or g.ndim == 4 else gx[:, :, 0]
        return gx, None if gW is None else self._layout.to_stored(gW), *others


def _check_ranks(x: Array, W: Array, rank: int, expected: str) -> None:
    if x.ndim != rank or W.ndim != rank or 0 in W.shape:
        raise ValueError(f"x and W must have shapes {expected}, got {x.shape} and {W.shape}")


def _check_channels(x: Array, W: Array, channels: int) -> None:
    if x.shape[1] != channels:
        raise ValueError(f"x must have {channels} channels for W of shape {W.shape}, got shape {x.shape}")


class Convolution1D(Rearranged):
    fuses_with_norms = False

    def __init__(
        self, precision: Precision | None, stride: Any, pad: Any, cover_all: bool, dilate: Any, groups: int
    ) -> None:
        stride, pad, dilate = single("stride", stride, 1), single("pad", pad, 0), single("dilate", dilate, 1)
        super().__init__(precision, (1, stride), (0, pad), cover_all, (1, dilate), groups)

    def layout(self, shape: tuple[int, ...]) -> Layout:
        return line_layout(shape)

    def check(self, x: Array, W: Array) -> None:
        _check_ranks(x, W, 3, "(B, C, L) and (O, C/groups, k)")
        _check_channels(x, W, W.shape[1] * self.groups)


class DepthwiseConvolution2D(Rearranged):
    def layout(self, shape: tuple[int, ...]) -> Layout:
        return depthwise_layout(shape)

    def check(self, x: Array, W: Array) -> None:
        _check_ranks(x, W, 4, "(B, C, H, W) and (multiplier, C, kh, kw)")
        _check_channels(x, W, W.shape[1])


class Deconvolution2D(Rearranged, TransposedConvolution2D):
    def layout(self, shape: tuple[int, ...]) -> Layout:
        return transposed_layout(shape, self.groups)

    def check(self, x: Array, W: Array) -> None:
        _check_ranks(x, W, 4, "(B, C, H, W) and (C, O/groups, kh, kw)")
        _check_channels(x, W, len(W))
        if len(W) % self.groups:
            raise ValueError(f"groups must divide the {len(W)} input channels, got {self.groups}")


def convolution_2d(
    x: Any,
    W: Any,
    b: Any = None,
    stride: Any = 1,
    pad: Any = 0,
    cover_all: bool = False,
    *,
    dilate: Any = 1,
    groups: int = 1,
    precision: Precision | None = None,
    pad_value: int = 0,
) -> Variable:
    """Return the cross-correlation of x (B, C, H, W) with W (O, C/groups, kh, kw), plus b (O,) or None.

    Each output size is ⌊(H + 2·pad − dilate·(k − 1) − 1)/stride⌋ + 1, rounded up instead under `cover_all`,
    whose last windows may overhang the far edges. `stride`, `pad` and `dilate` are integers or (vertical,
    horizontal).

    The input is padded after `precision` has quantised it, with `pad_value`: 0, +1 or −1. Zero padding is
    exact on the bit kernels too. The result has the dtype of x and is channels-last in memory.
    """
    return Convolution2D(precision, stride, pad, cover_all, dilate, groups, pad_value).apply(x, W, b)


def convolution_1d(
    x: Any,
    W: Any,
    b: Any = None,
    stride: Any = 1,
    pad: Any = 0,
    cover_all: bool = False,
    dilate: Any = 1,
    groups: int = 1,
    *,
    precision: Precision | None = None,
) -> Variable:
    """Return `convolution_2d` along the last axis of x (B, C, L), with W (O, C/groups, k)."""
    return Convolution1D(precision, stride, pad, cover_all, dilate, groups).apply(x, W, b)


def depthwise_convolution_2d(
    x: Any, W: Any, b: Any = None, stride: Any = 1, pad: Any = 0, *, precision: Precision | None = None
) -> Variable:
    """Convolve each channel of x (B, C, H, W) with its own M filters of W (M, C, kh, kw), and add b (C·M,).

    Output channel c·M + m comes from W[m, c]. This is `convolution_2d` with `groups=C`, and a weight
    quantiser sees W as that has it, so a scale for each channel is one for each output.
    """
    W = as_variable(W)
    groups = W.shape[1] if W.ndim == 4 and W.size else 1
    return DepthwiseConvolution2D(precision, stride, pad, False, groups=groups).apply(x, W, b)


def deconvolution_2d(
    x: Any,
    W: Any,
    b: Any = None,
    stride: Any = 1,
    pad: Any = 0,
    outsize: Any = None,
    *,
    dilate: Any = 1,
    groups: int = 1,
    precision: Precision | None = None,
) -> Variable:
    """Return the transposed convolution of x (B, C, H, W) with W (C, O/groups, kh, kw), plus b (O,) or None.

    It is the adjoint of `convolution_2d` with the same W and geometry. Each output size is stride·(H − 1) +
    dilate·(k − 1) + 1 − 2·pad, from which `outsize`, (height, width), may differ by less than the stride.

    Only the pixels of x are quantised and multiplied, so the gaps between them add 0 under any `precision`.
    A weight quantiser sees W as (O, C/groups, kh, kw), so a scale for each channel is one for each output. A
    saturating accumulator takes its terms by input channel, then row and column of x.
    """
    return Deconvolution2D(precision, stride, pad, outsize, dilate, groups).apply(x, W, b)


def integer_precision() -> Precision:
    return Precision(weight=Sign("identity"))


def integer_convolution_2d(
    x: Any,
    W: Any,
    b: Any = None,
    stride: Any = 1,
    pad: Any = 0,
    use_cudnn: bool = True,
    cover_all: bool = False,
) -> Variable:
    """Return `convolution_2d` of x, as it is, with the signs of W (0 counts as +1), as in GUINNESS.

    The gradient of W passes straight through, with no mask. On a GPU, `use_cudnn=False` selects im2col.
    """
    return Convolution2D(integer_precision(), stride, pad, cover_all, use_cudnn=use_cudnn).apply(x, W, b)
