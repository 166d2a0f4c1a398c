"""The activation binariser with a learned scale and learned thresholds, after Intel's NNCF."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from minilow.core.configuration import config
from minilow.core.function import Arrays
from minilow.core.link import SharedFlag
from minilow.core.variable import Parameter
from minilow.cuda import Array, get_array_module
from minilow.kernels import BitMatrix
from minilow.kernels.bits import compare
from minilow.kernels.layout import dense
from minilow.kernels.number_format import NumberFormat
from minilow.kernels.ops import binarizers
from minilow.quantizers.base import Backward, Quantizer, TrainedQuantizer, may_encode, value_of
from minilow.utils.arguments import integer


class ActivationBinarizer(TrainedQuantizer, name="ActivationBinarizer"):
    """s·[x > t·s], with s = exp(rho) and one t = sigmoid(tau) per channel (axis 1). NaN stays NaN.

    The gradients are those of `F.binarize_activation`. `rho` (1,) and `tau` (channels,) start at 0. The first
    call in training sets s to the k-th largest element of x, with k = max(1, round(size/1000)); if that is
    not positive, the next call tries again. As a layer's input quantiser, it runs on the bit kernels.

    Attributes:
        enabled: While this is false, the link is the identity. It is saved.
        initialized: Whether `rho` has been set from data. It is saved.
    """

    bits = 1
    granularity = "element"
    channels_at = 1
    initialized = SharedFlag()

    def __init__(self, channels: int | None = None, *, enabled: bool = True) -> None:
        self.rho = Parameter(0.0, (1,))
        self.tau = Parameter(0.0, (None if channels is None else integer("channels", channels, 1),))
        self.enabled, self.initialized = bool(enabled), False
        self.register_persistent("enabled")
        self.register_persistent("initialized")

    def _settings(self) -> dict[str, Any]:
        return {"channels": None if self.tau.array is None else len(self.tau)}

    def _restart(self) -> None:
        self.initialized = False

    @property
    def is_identity(self) -> bool:
        return not self.enabled

    def prepare_parameters(self, x: Array) -> None:
        if x.ndim >= 2 and self.tau.array is None:
            self.tau.initialize(x.shape[1:2])
        if x.ndim < 2 or x.shape[1] != len(self.tau):
            raise ValueError(
                f"x must have shape (batch, {self._settings()['channels'] or 'C'}, ...), got {x.shape}"
            )
        if config.train and not self.initialized and x.size:
            rank = x.size - max(1, round(0.001 * x.size))
            top = float(get_array_module(x).partition(x.ravel(), rank)[rank])
            if 0 < top < math.inf:
                self.rho.array[...] = math.log(top)
                self.initialized = True

    def _thresholds(self, x: Array) -> tuple[Array, Array, Array]:
        """Return s, t and t·s in the dtype of `x`. Going through float64 gives every device the same bits."""
        xp = get_array_module(x)
        s = xp.exp(self.rho.array.astype(np.float64)).astype(x.dtype)
        t = (0.5 + 0.5 * xp.tanh(0.5 * self.tau.array.astype(np.float64))).astype(x.dtype)
        return s, t, t * s

    def quantize(self, x: Array) -> Array:
        if not self.enabled:
            return x
        self.prepare_parameters(x)
        s, _, threshold = self._thresholds(x)
        return binarizers.binarize(x, threshold, True, 0, s, axis=1)

    def encode(self, x: Array) -> BitMatrix | None:
        if not may_encode(self):
            return None
        s, _, threshold = self._thresholds(x)
        return compare(x, dense(threshold), True, False)[0].scaled(s)

    def gradient(self, x: Array, g: Array) -> Array:
        return self._backward(x)(g)[0] if self.enabled else g

    def quantize_with_backward(self, x: Array, axis: int | None) -> tuple[Any, Backward]:
        return value_of(self, x, axis), self._backward(x)

    def _backward(self, x: Array) -> Backward:
        s, t, threshold = self._thresholds(x)

        def backward(g: Array) -> Arrays:
            gx, gs, gt = binarizers.threshold_gradient(x, g, threshold, s)
            found = {self.rho: gs * s, self.tau: gt * t * (1 - t)}  # a subclass may have more parameters
            return gx, *(found[p].astype(p.dtype) if p in found else None for p in self.params())

        return backward

    def _number_format(self, dtype: DTypeLike) -> NumberFormat:
        scale, _, threshold = self._thresholds(np.empty(0, dtype))
        return NumberFormat(
            "bits", 1, 0, 1, steps=(scale.item(),), threshold=tuple(threshold.tolist()), strict=True
        )

    def _describe(self) -> dict[str, Any]:
        return {"rho": self.rho.array.item(), "tau": self.tau.array.tolist()}

    @classmethod
    def _rebuild(cls, rho: float, tau: list[float]) -> Quantizer:
        binarizer = cls(len(tau))
        binarizer.rho.array = np.array([float(rho)])
        binarizer.tau.array = np.array([float(value) for value in tau])
        binarizer.initialized = True
        return binarizer
