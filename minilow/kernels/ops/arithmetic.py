"""Plain arithmetic that runs on all threads for large arrays, as in a shortcut and in its gradient."""

from minilow.cuda import Array
from minilow.kernels.deferred import Deferred, computed
from minilow.kernels.device import memory
from minilow.kernels.device.dispatch import backend
from minilow.kernels.layout import dense, is_large, memory_order
from minilow.kernels.ops.fused_norm import Normalized
from minilow.utils.arrays import spans_leading_axes


def add(a: Array | Deferred, b: Array | Deferred) -> Array:
    """Return a + b. Large arrays of one shape give the layout of a."""
    if isinstance(a, Deferred) or isinstance(b, Deferred):
        if isinstance(a, Normalized) and a.shape == b.shape:
            return a.plus(computed(b))
        a = computed(a)
        if isinstance(b, Normalized) and a.shape == b.shape and memory_order(a).axes == b.order.axes:
            return b.plus(a)
        b = computed(b)
    return _on_all_threads("add", a, b) if _are_large(a, b) else a + b


def multiply(a: Array, b: Array) -> Array:
    """Return a * b, likewise."""
    return _on_all_threads("multiply", a, b) if _are_large(a, b) else a * b


def _are_large(a: Array, b: Array) -> bool:
    return is_large(a) and is_large(b) and a.shape == b.shape


def _on_all_threads(kernel: str, a: Array, b: Array) -> Array:
    order, out = memory_order(b if 0 in a.strides else a), memory.empty((a.size,), a.dtype)
    getattr(backend(out), kernel)(order.view(a), order.view(b), out)
    return order.restore(out, a.dtype)


def divide(x: Array, divisor: Array) -> None:
    """Divide x in place by `divisor[..., None]`."""
    suits = is_large(x) and x.flags.c_contiguous and divisor.dtype == x.dtype
    if suits and divisor.ndim == x.ndim - 1 and divisor.size > 1 and spans_leading_axes(divisor, x):
        backend(x).divide(x.reshape(divisor.size, -1), dense(divisor).ravel())
    else:
        x /= divisor[..., None]
