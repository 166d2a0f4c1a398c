"""Two-dimensional convolution at any precision."""

from typing import Any

from minilow import cuda
from minilow.configuration import config
from minilow.cuda import Array
from minilow.functions.quantized_product import Product
from minilow.kernels import convolution
from minilow.kernels.ordered_convolution import OrderedConvolution
from minilow.kernels.products import Form
from minilow.kernels.window import Window
from minilow.quantizers.precision import Precision
from minilow.quantizers.signs import Sign
from minilow.utils.arguments import choice, integer
from minilow.variable import Variable


class Convolution2D(Product):
    axes = (1, 1, 1)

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

    def form_for(self, x: Array, W: Array, b: Array = None) -> Form:
        if x.ndim != 4 or W.ndim != 4 or 0 in W.shape:
            raise ValueError(
                f"x and W must have shapes (B, C, H, W) and (O, C/groups, kh, kw), "
                f"got {x.shape} and {W.shape}"
            )
        if x.shape[1] != W.shape[1] * self.groups:
            raise ValueError(
                f"x must have {W.shape[1] * self.groups} channels for W of shape {W.shape} "
                f"and groups={self.groups}, got shape {x.shape}"
            )
        if len(W) % self.groups:
            raise ValueError(f"groups must divide the {len(W)} output channels, got {self.groups}")
        if b is not None and b.shape != W.shape[:1]:
            raise ValueError(f"b must have shape {W.shape[:1]}, got {b.shape}")
        window = Window.make(x.shape[2:], W.shape[2:], self.stride, self.pad, self.dilate, self.cover_all)
        if self.precision.accumulate == "ordered":
            return OrderedConvolution(window, self.groups)
        allowed = self.use_cudnn and config.use_cudnn not in ("never", False) and not self.cover_all
        return convolution.Convolution(
            window, self.groups, self.pad_value, allowed and cuda.on_gpu(x) and len(x) > 0
        )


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
