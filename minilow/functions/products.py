"""Linear layers and matrix products at any precision."""

import dataclasses
import math
from typing import Any

from minilow.core import operators
from minilow.core.configuration import config
from minilow.core.function import Arrays
from minilow.core.specs import Spec
from minilow.core.variable import Variable, as_variable
from minilow.cuda import Array
from minilow.functions.checks import check_bias
from minilow.functions.quantized_product import DENSE, Product
from minilow.functions.shapes import BroadcastTo
from minilow.kernels.matmul import products
from minilow.kernels.operand import Engine, Operand
from minilow.quantizers import slots
from minilow.quantizers.precision import Precision
from minilow.quantizers.signs import Sign, Step
from minilow.utils.arguments import choice, integer, real, require
from minilow.utils.arrays import broadcasts_to
from minilow.utils.lengths import Shape, may_equal


class Linear(Product, name="Linear"):
    """x (..., K) times W (N, K) transposed, plus b (N,)."""

    fuses_with_norms = True

    def output_shape(self, x: Spec, W: Spec, b: Spec | None) -> Shape:
        if W.ndim != 2 or x.ndim < 2 or not may_equal(x.shape[-1:], W.shape[1:]):
            raise ValueError(
                f"x and W must have shapes (batch, K) and (N, K) once the axes of x after n_batch_axes are "
                f"flattened, got {x.shape} and {W.shape}"
            )
        check_bias(b, W)
        return (*x.shape[:-1], W.shape[0])

    def form_for(self, x: Array, W: Array, b: Array = None) -> products.Form:
        self.output_shape(x, W, b)
        return DENSE


class MatrixProduct(Product, name="MatrixProduct"):
    """alpha times a (..., M, K) times b (..., K, N), or times b (..., N, K) transposed if `transb`."""

    geometry = ("transb",)
    names = ("a", "b", "")

    def __init__(self, precision: Precision | None, transb: bool = False, alpha: float = 1) -> None:
        super().__init__(precision)
        self.transb, self.alpha = transb, alpha
        self.axes = (-1, -1 if transb else -2, -1)

    def output_shape(self, x: Spec, W: Spec, b: Spec | None) -> Shape:
        require(b is None, "it takes no bias")
        if x.ndim < 2 or W.ndim < 2:
            raise ValueError(
                f"a and b must have two axes or more under a precision, got {x.shape} and {W.shape}"
            )
        return operators.matmul_shape(x.shape, _swapped_shape(W.shape) if self.transb else W.shape)

    def form_for(self, x: Array, W: Array, b: Array = None) -> products.Form:
        self.output_shape(x, W, b)
        return Broadcasting(x.shape, W.shape if self.transb else _swapped_shape(W.shape), self.alpha)


def _swapped_shape(shape: Shape) -> Shape:
    return (*shape[:-2], shape[-1], shape[-2])


@dataclasses.dataclass
class Broadcasting(products.Form):
    """Stacks of matrices whose leading axes broadcast. Backward, too, alpha multiplies the finished sums."""

    x_shape: tuple[int, ...]
    w_shape: tuple[int, ...]
    alpha: float

    def _scaled(self, sums: Array) -> Array:
        return sums if self.alpha == 1 else self.alpha * sums

    def forward(self, x: Operand, w: Operand, engine: Engine, bias: Array = None) -> tuple[Array, str]:
        y, kernel = super().forward(x, w, engine, bias)
        return self._scaled(y), kernel

    def input_gradient(self, g: Operand, w: Operand, engine: Engine) -> Array:
        return self._scaled(products.total(super().input_gradient(g, w, engine), self.x_shape, engine))

    def weight_gradient(self, g: Operand, x: Operand, engine: Engine) -> Array:
        if len(self.w_shape) == 2:
            return self._scaled(super().weight_gradient(g, x, engine))
        each = products.matmul(products.swapped(g), x, engine)
        return self._scaled(products.total(each, self.w_shape, engine))


def flattened(x: Any, n_batch_axes: int) -> Variable:
    """Return `x` with all the axes after the first `n_batch_axes` made into one."""
    x = as_variable(x)
    if type(n_batch_axes) is not int or n_batch_axes < 1:
        integer("n_batch_axes", n_batch_axes, 1)
    if x.ndim == n_batch_axes + 1:
        return x
    if x.ndim <= n_batch_axes:
        raise ValueError(f"x must have more than n_batch_axes={n_batch_axes} axes, got shape {x.shape}")
    return x.reshape(-1 if x.size else len(x), *x.shape[1:n_batch_axes], math.prod(x.shape[n_batch_axes:]))


def linear(
    x: Any, W: Any, b: Any = None, n_batch_axes: int = 1, *, precision: Precision | None = None
) -> Variable:
    """Return x·Wᵀ + b, for W (N, K) and b (N,) or None.

    The axes of x after the first `n_batch_axes` are flattened to K, and the result is (batch axes, N) in the
    dtype of x. `precision` quantises the operands and gradients. Binary operands are multiplied by the bit
    kernels, backward too, except in float64, which always goes to BLAS.
    """
    return Linear(precision).apply(flattened(x, n_batch_axes), W, b)


def matmul(
    a: Any, b: Any, transa: bool = False, transb: bool = False, *, precision: Precision | None = None
) -> Variable:
    """Return the matrix product of a (..., M, K) and b (..., K, N), broadcasting as `numpy.matmul` does.

    `transa` and `transb` swap an operand's last two axes. Under a `precision`, a is the input and b the
    weight, and the weight's quantiser sees b as it is given: pass (N, K) with `transb` for one scale per
    output.
    """
    a, b = as_variable(a), as_variable(b)
    a = _swapped(a) if transa else a
    if precision is None:
        return operators.MatMul()(a, _swapped(b) if transb else b)
    if min(a.ndim, b.ndim) == 1:  # a vector is a matrix of one row or column, which the result then drops
        shape = a.shape[:-1] if b.ndim == 1 else (*b.shape[:-2], b.shape[-2 if transb else -1])
        a, b, transb = (a[None] if a.ndim == 1 else a), (b[None] if b.ndim == 1 else b), transb or b.ndim == 1
        return MatrixProduct(precision, bool(transb)).apply(a, b).reshape(shape)
    return MatrixProduct(precision, bool(transb)).apply(a, b)


def _swapped(x: Variable) -> Variable:
    return x if x.ndim < 2 else x.transpose(*range(x.ndim - 2), x.ndim - 1, x.ndim - 2)


def addmm(
    c: Any, a: Any, b: Any, alpha: float = 1, beta: float = 1, *, precision: Precision | None = None
) -> Variable:
    """Return alpha·(a b) + beta·c, where c broadcasts to the shape of the product.

    Each of the two terms is rounded before they are added. The gradients of a and b are alpha times those of
    the product, and `precision.output` applies to the sum.
    """
    alpha, beta, c = real("alpha", alpha), real("beta", beta), as_variable(c)
    product = ScaledProduct(precision, alpha).apply(a, b)
    if not broadcasts_to(c.shape, product.shape):
        raise ValueError(f"c must broadcast to the product's shape, {product.shape}, got {c.shape}")
    if precision is not None and precision.accumulate == "ordered" and config.enable_backprop:
        c = OrderedBroadcast(product.shape)(c)
    y = product + (c if beta == 1 else beta * c)
    return y if precision is None or precision.output is None else slots.applied(precision.output, y, -1)


class OrderedBroadcast(BroadcastTo):
    def backward(self, inputs: Arrays, grad_outputs: Arrays) -> Arrays:
        return (products.total(grad_outputs[0], self._shape, "ordered"),)


class ScaledProduct(MatrixProduct):
    """The product of `addmm`, which leaves the output's quantiser for the sum."""

    def __init__(self, precision: Precision | None, alpha: float) -> None:
        super().__init__(precision, alpha=alpha)
        self.precision = dataclasses.replace(self.precision, output=None)


def bgemm(
    a: Any, b: Any, op: str = "xor", *, surrogate: Any = "identity", clip: float | None = None
) -> Variable:
    """Return the product of binarised a (..., M, K) and b (..., K, N), as exact integers, on the bit kernels.

        op          a                      b                      gradient of a    of b
        xor         ±1, with 0 as +1       ±1, with 0 as +1       g·bᵀ             aᵀ·g
        and         [a > 0]                [b > 0]                ½ g·bᵀ           ½ aᵀ·g
        attention   [a ≥ 0]                ±1, with 0 as +1       ½ g·bᵀ           aᵀ·g

    Under 'attention', 0 means "attend": shift a ready-made 0/1 mask by −½. Leading axes broadcast as in
    `numpy.matmul`. `surrogate` and `clip`, those of `Q.Sign`, multiply both gradients. A NaN makes its row or
    column of the result NaN. The products follow BGEMM-CUDA.
    """
    choice("op", op, ("xor", "and", "attention"))
    left = Sign(surrogate, clip) if op == "xor" else Step(surrogate, clip, zero=int(op == "attention"))
    return matmul(a, b, precision=Precision(left, Sign(surrogate, clip) if op == "attention" else left))
