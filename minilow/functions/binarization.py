"""The binariser with a scale and a threshold per channel."""

from typing import Any

from minilow.core.function import Arrays
from minilow.core.operation import Operation
from minilow.core.specs import Spec
from minilow.core.variable import Variable
from minilow.kernels.ops import binarizers
from minilow.utils.arguments import floating


class BinarizeActivation(Operation, name="BinarizeActivation"):
    monotone_inputs = (0,)

    def forward(self, inputs: Arrays) -> Arrays:
        x, scale, threshold = inputs
        self.infer(*inputs)
        return (binarizers.binarize(x, threshold * scale.ravel(), True, 0, scale, axis=1),)

    def backward(self, inputs: Arrays, grad_outputs: Arrays) -> Arrays:
        x, scale, threshold = inputs
        gx, gs, gt = binarizers.threshold_gradient(x, grad_outputs[0], threshold * scale.ravel(), scale)
        gt = gt.sum() if threshold.size == 1 else gt
        return gx, gs.astype(x.dtype).reshape(scale.shape), gt.astype(x.dtype).reshape(threshold.shape)

    def infer(self, x: Spec, scale: Spec, threshold: Spec) -> Spec:
        floating(x=x, scale=scale, threshold=threshold)
        if x.ndim < 2:
            raise ValueError(f"x must have shape (batch, C, ...), got {x.shape}")
        if scale.size != 1:
            raise ValueError(f"scale must hold one value, got shape {scale.shape}")
        channels = (x.shape[1], *[1] * (x.ndim - 2))
        if threshold.size != 1 and threshold.shape not in (channels[:1], channels, (1, *channels)):
            raise ValueError(
                f"threshold must have shape {channels[:1]} or {(1, *channels)}, got {threshold.shape}"
            )
        return x


def binarize_activation(x: Any, scale: Any, threshold: Any) -> Variable:
    """Return y = s·[x > t·s] for x (batch, C, ...), one scale s, and a threshold t per channel, as in NNCF.

    An element equal to t·s gives 0, and NaN stays NaN. The surrogate gradients, for a positive s, are

        gx = g where 0 ≤ x ≤ s
        gs = Σ g·((y − x)/s where x ≤ s, else 1)
        gt = −Σ g where 0 < x < s, per channel
    """
    return BinarizeActivation()(x, scale, threshold)
