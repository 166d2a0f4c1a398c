"""Matrix products of operands of any kind, with any leading axes."""

import math
from typing import Any

import numpy as np

from minilow import cuda
from minilow.cuda import Array
from minilow.kernels.bits import BitMatrix
from minilow.kernels.device.dispatch import cpu
from minilow.kernels.integers import IntMatrix
from minilow.kernels.layout import working
from minilow.kernels.matmul import table
from minilow.kernels.operand import Engine, FloatMatrix, Operand, OperandType
from minilow.kernels.ops.normalization import column_totals
from minilow.utils.arrays import batches_fit, sum_to

POOL_WEIGHTS = 2**21  # a dense float layer with more is left to BLAS


def engine_for(
    a: Operand, b: Operand | OperandType, ordered: bool = False, form: "Form | None" = None
) -> Engine:
    """Return the engine for the float products of a layer with these operands, and by default a dense form.

    BLAS keeps its threads spinning after a call, which starves minilow's own. So the few float products of a
    binary layer run on those, wherever the CPU has a fused multiply-add to make that fast. So do float layers
    wherever they are known to be as fast as in BLAS, which on Arm may have matrix units.
    """
    if ordered:
        return "ordered"
    if not has_pool(a.like):
        return "blas"
    if "floats" not in (a.kind, b.kind) or "bits" in (a.kind, b.kind):
        return "pool"
    measured = a.like.itemsize == 4 and cpu().family.startswith("avx")
    return "pool" if measured and (form or Form).suits_pool(b) else "blas"


def has_pool(like: Array) -> bool:
    """Return whether minilow's own float kernel is fast on the device of `like`."""
    return not cuda.on_gpu(like) and cpu().family not in ("portable", "reference")


@cuda.on_device_of_arguments
def dot(a: BitMatrix | IntMatrix | Array, b: BitMatrix | IntMatrix | Array) -> Array:
    """Return a·bᵀ, of shape (..., M, N), for a (..., M, K) and b (..., N, K); leading axes broadcast.

    Each operand is a BitMatrix, an IntMatrix or a float array of any strides. Without floats the result is
    float32: the exact sum of any length, rounded once (which changes nothing up to 2²⁴), times a's scale,
    times b's. Otherwise it has the floats' dtype; float16 is summed in float32, and float64 is multiplied by
    BLAS.
    """
    arrays = {name: x for name, x in (("a", a), ("b", b)) if not isinstance(x, Operand)}
    for name, x in arrays.items():
        if not (cuda.is_array(x) and x.dtype.kind == "f"):
            found = getattr(x, "dtype", type(x).__name__)
            raise TypeError(f"{name} must be a BitMatrix or a float array, or an IntMatrix, got {found}")
    if min(a.ndim, b.ndim) < 2 or a.shape[-1] != b.shape[-1] or not batches_fit(a.shape, b.shape):
        raise ValueError(f"a and b must have shapes (..., M, K) and (..., N, K), got {a.shape} and {b.shape}")
    dtype = np.result_type(*([x.dtype for x in arrays.values()] or [np.float32]))
    floats = {name: FloatMatrix(x if dtype.itemsize > 4 else working(x)) for name, x in arrays.items()}
    a, b = floats.get("a", a), floats.get("b", b)
    cuda.common_device("dot", (a.like, b.like))
    if dtype.itemsize > 4:
        return a.unpack().astype(dtype, copy=False) @ b.unpack().astype(dtype, copy=False).swapaxes(-1, -2)
    return product(a, b, engine_for(a, b))[0].astype(dtype, copy=False)


def product(a: Operand, b: Operand, engine: Engine, bias: Array = None) -> tuple[Array, str]:
    """Return a new array a·bᵀ + bias, and the kernel's name. bias is (N,) or None, and needs a 2-D b."""
    (*batch, m, _), (*others, n, _) = a.shape, b.shape
    if others:
        batch = list(np.broadcast_shapes(batch, others))
        a, b = _stacked(a, tuple(batch)), _stacked(b, tuple(batch))
    else:
        a, b = a.reshape_rows(1, math.prod(batch) * m), b.reshape_rows(1, n)
    kernel, run = table.plan("product", a, b, engine, bias)
    return run(a).reshape(*batch, m, n), kernel


def _stacked(operand: Operand, batch: tuple[int, ...]) -> Operand:
    if operand.shape[:-2] != batch:
        xp = cuda.get_array_module(operand.like)
        operand = operand.map_rows(lambda x: xp.broadcast_to(x, batch + x.shape[-2:]))
    return operand.reshape_rows(math.prod(batch), operand.shape[-2])


def matmul(g: Operand | Array, b: Operand, engine: Engine, multiply: Any = product) -> Array:
    """Return g·b for g (..., M, N) and b (..., N, K): the form of both backward products."""
    g = g if isinstance(g, Operand) else FloatMatrix(g)
    transposed, scale = b.transposed()
    if (
        scale is not None
        and scale.shape[-1] == 1
        and g.kind == "integers"
        and isinstance(transposed, BitMatrix)
    ):
        transposed, scale = transposed.scaled(scale), None  # it is the same for every term
    g = g if scale is None else FloatMatrix(g.unpack() * scale[..., None, :])
    return multiply(g, transposed, engine)[0]


def swapped(g: Operand) -> Operand:
    """Return g with its last two axes swapped, scale and all."""
    transposed, scale = g.transposed()
    return transposed if scale is None else FloatMatrix(g.unpack().swapaxes(-1, -2))


def total(g: Array, shape: tuple[int, ...], engine: Engine) -> Array:
    """Sum `g` over the axes along which `shape` was broadcast to it; in C order under the ordered engine."""
    if engine != "ordered" or g.shape == shape:
        return sum_to(g, shape)
    padded = (1,) * (g.ndim - len(shape)) + shape
    rows = working(g).transpose(sorted(range(g.ndim), key=lambda axis: padded[axis] != 1))
    rows = rows.reshape(math.prod(n for n, kept in zip(g.shape, padded) if kept == 1), math.prod(shape))
    ones = cuda.get_array_module(g).ones((1, len(rows)), np.float32)
    return matmul(ones, FloatMatrix(rows), engine).reshape(shape).astype(g.dtype, copy=False)


def bias_gradient(g: Array, engine: Engine) -> Array:
    """Sum `g` over every axis but the last."""
    return total(working(g), g.shape[-1:], engine) if engine == "ordered" else column_totals(g)


class Form:
    """The three products of a layer, with channels last. This one is dense: x (..., K) by w (N, K)."""

    @staticmethod
    def usable(operand: Operand) -> Operand:
        """Return a quantised operand as these products can take it."""
        return operand

    @staticmethod
    def suits_pool(w: Operand | OperandType) -> bool:
        """Return whether minilow's own float kernel matches BLAS."""
        return w.kind == "floats" and len(w.shape) == 2 and math.prod(w.shape) <= POOL_WEIGHTS

    def forward(self, x: Operand, w: Operand, engine: Engine, bias: Array = None) -> tuple[Array, str]:
        """Return the result, and the name of the kernel."""
        return product(x, w, engine, bias)

    def input_gradient(self, g: Operand, w: Operand, engine: Engine) -> Array:
        return matmul(g, w, engine)

    def weight_gradient(self, g: Operand, x: Operand, engine: Engine) -> Array:
        rows = math.prod(g.shape[:-1])
        return matmul(swapped(g.reshape_rows(rows)), x.reshape_rows(rows), engine)

    def outer_scales(self, x: Operand, w: Operand) -> tuple[Array, Array]:
        """Return the scales of x's rows and of w's that multiply the finished sums, or None for each."""
        return x.scale, w.scale

    def along_outputs(self, scale: Array) -> Array:
        """Make that scale of w broadcast against the result."""
        return scale[..., None, :]
