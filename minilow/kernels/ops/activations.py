"""ReLU, SiLU, GELU and softmax, on arrays of any layout and float dtype."""

from typing import Any

import numpy as np

from minilow.cuda import Array
from minilow.kernels import reference
from minilow.kernels.bits import word_count
from minilow.kernels.device import memory
from minilow.kernels.device.dispatch import backend
from minilow.kernels.layout import MemoryOrder, memory_order


def relu(x: Array, top: float, order: MemoryOrder, with_mask: bool) -> tuple[Array, Array]:
    """Return min(max(x, 0), top) and, on request, the bits of 0 < x < top in the `order` of x."""
    flat = order.view(x)
    out = memory.empty(flat.shape, flat.dtype, x)
    mask = memory.empty((word_count(x.size),), np.uint32, x) if with_mask else None
    backend(flat).relu(flat, top, out, mask)
    return order.restore(out, x.dtype), mask


def relu_gradient(g: Array, order: MemoryOrder, mask: Array) -> Array:
    flat = order.view(g)
    out = memory.empty(flat.shape, flat.dtype, g)
    backend(flat).relu_gradient(mask, flat, out)
    return order.restore(out, g.dtype)


def self_gate(gate: int, x: Array, g: Array = None) -> Array:
    """Return x·gate(x), or g times its derivative."""
    order = memory_order(x)
    flat = order.view(x)
    out = memory.empty(flat.shape, flat.dtype, x)
    backend(flat).self_gate(gate, flat, None if g is None else order.view(g), out)
    return order.restore(out, x.dtype)


def softmax(x: Array, axis: int, logarithm: bool, g: Array = None) -> Array:
    """Return softmax or its logarithm. With g, x is such a result, and this is the gradient of its input."""
    order = memory_order(x, axis)
    arrays = [order.view(a) for a in (x, g) if a is not None]
    kernels = reference  # whose loops run across an axis that is not the last in memory
    if x.size and order.seen_as[2] == 1:
        kernels, arrays = backend(arrays[0]), [a[:, :, 0] for a in arrays]
    out = memory.empty(arrays[0].shape, arrays[0].dtype, x)
    kernel: Any = kernels.softmax if g is None else kernels.softmax_gradient
    kernel(*arrays, logarithm, out)
    return order.restore(out, x.dtype)
