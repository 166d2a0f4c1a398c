"""Attention and its gradients, on arrays whose leading axes broadcast."""

import math
from typing import Any

import numpy as np

from minilow.cuda import Array, get_array_module
from minilow.kernels import reference
from minilow.kernels.device import memory
from minilow.kernels.device.dispatch import backend
from minilow.kernels.layout import working
from minilow.kernels.matmul.products import has_pool
from minilow.utils.arrays import sum_to


class Stacks:
    """The operands as the kernels take them, with two leading axes. Up to two, nothing is copied."""

    def __init__(self, causal: bool, q: Array, k: Array, v: Array, mask: Array = None) -> None:
        self.xp, self.inputs = get_array_module(q), (q, k, v, mask)
        self.leading = np.broadcast_shapes(q.shape[:-2], k.shape[:-2], v.shape[:-2])
        self.q, self.k, self.v = (self._stacked(working(x), self.leading) for x in (q, k, v))
        allowed: Array = None
        bias: Array = None
        if mask is not None:
            mask = mask.reshape((1,) * (len(self.leading) + 2 - mask.ndim) + mask.shape)
            self.mask_shape = mask.shape[:-2]
            if math.prod(mask.shape[:-3]) != 1:  # the axes that become one must all be whole
                self.mask_shape = (*self.leading[:-1], mask.shape[-3])
            if mask.dtype == bool:
                allowed = self._stacked(mask.view(np.uint8), self.mask_shape)
            else:
                bias = self._stacked(working(mask), self.mask_shape)
        self.arguments = self.q, self.k, self.v, causal, allowed, bias
        # On a GPU, and on a CPU without a fused multiply-add, the products of the reference go to BLAS.
        self.kernels: Any = backend(self.q) if has_pool(q) else reference

    def _stacked(self, x: Array, leading: tuple[int, ...]) -> Array:
        if x.shape[:-2] != leading:
            x = self.xp.broadcast_to(x, leading + x.shape[-2:])
        return x.reshape(math.prod(leading[:-1]), math.prod(leading[-1:]), *x.shape[-2:])

    def _empty_like(self, x: Array, width: int) -> Array:
        """Heads that lie side by side in x do so in the result, so that joining them copies nothing."""
        outer, heads, tokens, _ = x.shape
        if 0 < x.strides[1] < x.strides[2]:
            return memory.empty((outer, tokens, heads, width), x.dtype, x).swapaxes(1, 2)
        return memory.empty((outer, heads, tokens, width), x.dtype, x)

    def _restored(self, y: Array, like: Array, leading: tuple[int, ...]) -> Array:
        y = y.reshape(leading + y.shape[2:])
        return (
            sum_to(y, (1,) * (y.ndim - like.ndim) + like.shape)
            .reshape(like.shape)
            .astype(like.dtype, copy=False)
        )

    def attend(self) -> Array:
        out = self._empty_like(self.q, self.v.shape[3])
        self.kernels.attend(*self.arguments, out)
        return out.reshape(self.leading + out.shape[2:]).astype(self.inputs[0].dtype, copy=False)

    def gradients(self, g: Array, of_mask: bool) -> list[Array]:
        """Return the gradients of q, k and v, and that of an additive mask or None."""
        outputs = [self._empty_like(x, x.shape[3]) for x in (self.q, self.k, self.v)]
        gbias = self.xp.zeros(self.arguments[-1].shape, self.q.dtype) if of_mask else None
        self.kernels.attend_gradient(
            *self.arguments, self._stacked(working(g), self.leading), *outputs, gbias
        )
        gradients = [self._restored(y, x, self.leading) for y, x in zip(outputs, self.inputs)]
        return [*gradients, self._restored(gbias, self.inputs[3], self.mask_shape) if of_mask else None]
