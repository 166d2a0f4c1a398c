"""Dense and convolutional layers in block floating point."""

from typing import Any

from minilow.links.convolution import Convolution2D
from minilow.links.linear import Linear
from minilow.quantizers.precision import Precision


class _Preset:
    """Turns the arguments of `Precision.bfp` into a layer's precision."""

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
        precision = Precision.bfp(mant_bits, scheme, tile, rounding)
        super().__init__(*args, precision=precision, **kwargs)  # type: ignore[call-arg]


class BFPLinear(_Preset, Linear):
    """Linear, with its arguments, under `Precision.bfp(mant_bits, scheme, tile, rounding)`.

    W and b start uniformly in ±1/√in_size.
    """


class BFPConvolution2D(_Preset, Convolution2D):
    """Convolution2D, with its arguments, under `Precision.bfp(mant_bits, scheme, tile, rounding)`.

    Blocks are taken from x and W as they are, before padding or unfolding. W and b start uniformly in
    ±1/√fan-in.
    """
