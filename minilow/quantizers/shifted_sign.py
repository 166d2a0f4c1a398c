"""ReActNet's sign, with a trained threshold for each channel."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from minilow.core.function import Arrays
from minilow.core.variable import Parameter
from minilow.cuda import Array, get_array_module
from minilow.kernels import BitMatrix
from minilow.kernels.bits import compare
from minilow.kernels.layout import dense
from minilow.kernels.number_format import NumberFormat
from minilow.kernels.ops import binarizers
from minilow.quantizers.base import Backward, Quantizer, TrainedQuantizer, may_encode, value_of
from minilow.quantizers.signs import Sign, Surrogate, reach
from minilow.utils.arguments import integer


class RSign(TrainedQuantizer, name="RSign"):
    """sign(x − threshold), with one trained threshold per channel (axis 1), as in ReActNet (Liu et al. 2020).

    A tie gives +1, and NaN stays NaN. The gradient of x is that of `Q.Sign(surrogate, clip)` at x −
    threshold, and the threshold's is minus its sum. As a layer's input quantiser, it runs on the bit kernels.

    Args:
        channels: The length of `threshold`, which starts at 0. None takes it from the first input.
    """

    bits = 1
    granularity = "element"
    channels_at = 1

    def __init__(
        self, channels: int | None = None, surrogate: Surrogate = "linear", clip: float | None = None
    ) -> None:
        self.threshold = Parameter(0.0, (None if channels is None else integer("channels", channels, 1),))
        self._sign = Sign(surrogate, clip)

    def _settings(self) -> dict[str, Any]:
        channels = None if self.threshold.array is None else len(self.threshold)
        return {"channels": channels, "surrogate": self._sign.surrogate, "clip": self._sign.clip}

    def prepare_parameters(self, x: Array) -> None:
        if x.ndim >= 2 and self.threshold.array is None:
            self.threshold.initialize(x.shape[1:2])
        if x.ndim < 2 or x.shape[1] != len(self.threshold):
            raise ValueError(
                f"x must have shape (batch, {self._settings()['channels'] or 'C'}, ...), got {x.shape}"
            )

    def _level(self, x: Array) -> Array:
        """Return a copy of the thresholds in the dtype of `x`."""
        return self.threshold.array.astype(x.dtype)

    def quantize(self, x: Array) -> Array:
        self.prepare_parameters(x)
        return binarizers.binarize(x, self._level(x), False, -1, 1, axis=1)

    def encode(self, x: Array) -> BitMatrix | None:
        return compare(x, dense(self._level(x)), False, True)[0] if may_encode(self) else None

    def quantize_with_backward(self, x: Array, axis: int | None) -> tuple[Any, Backward]:
        return value_of(self, x, axis), self._backward(x, overwrite=axis is not None)

    def _backward(self, x: Array, overwrite: bool = False) -> Backward:
        level, sign = self._level(x), self._sign

        def backward(g: Array) -> Arrays:
            if callable(sign.surrogate):
                gx = sign.gradient(x - level.reshape(-1, *[1] * (x.ndim - 2)), g)
                total = get_array_module(x).sum(gx, (0, *range(2, x.ndim)), np.float64)
            else:
                clip = reach(sign.surrogate, sign.clip)
                gx, total = binarizers.shifted_surrogate(x, g, level, sign.surrogate, clip, overwrite)
            # A subclass may have more parameters.
            return gx, *((-total).astype(p.dtype) if p is self.threshold else None for p in self.params())

        return backward

    def _number_format(self, dtype: DTypeLike) -> NumberFormat:
        return NumberFormat("bits", 1, -1, 1, threshold=tuple(self.threshold.array.astype(dtype).tolist()))

    def _describe(self) -> dict[str, Any]:
        return {"threshold": self.threshold.array.tolist()}

    @classmethod
    def _rebuild(cls, threshold: list[float]) -> Quantizer:
        quantizer = cls(len(threshold))
        quantizer.threshold.array = np.array([float(value) for value in threshold])
        return quantizer
