"""Dense and convolutional layers in block floating point."""

from __future__ import annotations

from typing import Any

from minilow.links.convolution import Convolution2D
from minilow.links.linear import Linear
from minilow.quantizers.precision import Precision

__all__ = ["BFPConvolution2D", "BFPLinear"]


class BFPLinear(Linear):
    """Linear, with its arguments, under `Precision.bfp(mant_bits, scheme, tile, rounding)`.

    W and b start uniformly in ±1/√in_size.
    """

    _uniform_start = True

    def __init__(
        self,
        *args: Any,
        mant_bits: int = 7,
        scheme: str = "tiled",
        tile: int | None = None,
        rounding: str = "stochastic",
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, precision=Precision.bfp(mant_bits, scheme, tile, rounding), **kwargs)


class BFPConvolution2D(Convolution2D):
    """Convolution2D, with its arguments, under `Precision.bfp(mant_bits, scheme, tile, rounding)`.

    Blocks are taken from x and W as they are, before padding or unfolding. W and b start uniformly in
    ±1/√fan-in.
    """

    _uniform_start = True

    def __init__(
        self,
        *args: Any,
        mant_bits: int = 7,
        scheme: str = "tiled",
        tile: int | None = None,
        rounding: str = "stochastic",
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, precision=Precision.bfp(mant_bits, scheme, tile, rounding), **kwargs)
