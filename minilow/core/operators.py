"""The bases of elementwise functions, and the functions behind a Variable's own operators and methods."""

import copy
import math
from typing import Any

import numpy as np

from minilow import cuda
from minilow.core.function import Arrays, Function
from minilow.cuda import Array
from minilow.kernels.ops import arithmetic
from minilow.utils.arguments import choice, floating, real
from minilow.utils.arrays import batches_fit, check_host_indices, sum_to

RELATIONS = (
    *("equal", "not_equal", "less", "less_equal", "greater", "greater_equal"),
    *("logical_and", "logical_or", "logical_xor"),
)


class Elementwise(Function):
    """y = f(x) for floating-point x. Backward keeps one array: x, or y if `uses_output` is set."""

    uses_output = False

    def compute(self, xp: Any, x: Array) -> Array:
        raise NotImplementedError

    def gradient(self, xp: Any, kept: Array, g: Array) -> Array:
        """Return g·f'(x), given x or y."""
        raise NotImplementedError

    def forward(self, inputs: Arrays) -> Arrays:
        (x,) = inputs
        if x.dtype.kind != "f":
            floating(x=x)
        if self.uses_output:
            self._kept_inputs, self._kept_outputs = (), (0,)
        return (self.compute(np if self._device == cuda.CPU else cuda.get_array_module(x), x),)

    def backward(self, inputs: Arrays, grad_outputs: Arrays) -> Arrays:
        (kept,) = self.output_data or inputs
        xp = np if self._device == cuda.CPU else cuda.get_array_module(kept)
        return (self.gradient(xp, kept, grad_outputs[0]),)


class Pairwise(Function):
    """An elementwise operation on two operands of one dtype, broadcast against each other."""

    # The inputs that the gradient of a, and that of b, are computed from.
    uses: tuple[tuple[int, ...], tuple[int, ...]] = ((), ())

    def compute(self, a: Array, b: Array) -> Array:
        raise NotImplementedError

    def gradient(self, index: int, a: Array, b: Array, g: Array) -> Array:
        """Return the gradient of operand `index`, before the sum over its broadcast axes."""
        raise NotImplementedError

    def forward(self, inputs: Arrays) -> Arrays:
        a, b = inputs
        if a.dtype != b.dtype:
            raise TypeError(
                f"{self.label} needs operands of one dtype, got {a.dtype} and {b.dtype}: use F.cast"
            )
        self._shapes = a.shape, b.shape
        needs = self.needs_grad
        self._kept_inputs = (self.uses[0] if needs[0] else ()) + (self.uses[1] if needs[1] else ())
        return (self.compute(a, b),)

    def backward(self, inputs: Arrays, grad_outputs: Arrays) -> Arrays:
        (a, b), (g,), needs = inputs, grad_outputs, self.needs_grad
        return (
            sum_to(self.gradient(0, a, b, g), self._shapes[0]) if needs[0] else None,
            sum_to(self.gradient(1, a, b, g), self._shapes[1]) if needs[1] else None,
        )


class Add(Pairwise):
    keeps_inputs = False

    def compute(self, a: Array, b: Array) -> Array:
        return arithmetic.add(a, b)

    def gradient(self, index: int, a: Array, b: Array, g: Array) -> Array:
        return g

    def backward(self, inputs: Arrays, grad_outputs: Arrays) -> Arrays:
        same = self._shapes[0] == self._shapes[1]  # as in a residual connection
        return grad_outputs * 2 if same else super().backward(inputs, grad_outputs)


class Subtract(Pairwise):
    keeps_inputs = False

    def compute(self, a: Array, b: Array) -> Array:
        return a - b

    def gradient(self, index: int, a: Array, b: Array, g: Array) -> Array:
        return -g if index else g


class Multiply(Pairwise):
    uses = ((1,), (0,))

    def compute(self, a: Array, b: Array) -> Array:
        return arithmetic.multiply(a, b)

    def gradient(self, index: int, a: Array, b: Array, g: Array) -> Array:
        return arithmetic.multiply(g, a if index else b)


class Divide(Pairwise):
    uses = ((1,), (0, 1))

    def compute(self, a: Array, b: Array) -> Array:
        return a / b

    def gradient(self, index: int, a: Array, b: Array, g: Array) -> Array:
        return -(g / b) * (a / b) if index else g / b


class Power(Pairwise):
    uses = ((0, 1), (0, 1))

    def compute(self, a: Array, b: Array) -> Array:
        return a**b

    def gradient(self, index: int, a: Array, b: Array, g: Array) -> Array:
        # The comparisons keep 0·inf out of the slopes of a⁰ and 0ᵇ, which are 0.
        if index:
            return g * a**b * cuda.get_array_module(g).log(a + (a == 0))
        return g * b * a ** (b - (b != 0))


class Negative(Function):
    keeps_inputs = False

    def forward(self, inputs: Arrays) -> Arrays:
        return (-inputs[0],)

    def backward(self, inputs: Arrays, grad_outputs: Arrays) -> Arrays:
        return (-grad_outputs[0],)


class Absolute(Function):
    def forward(self, inputs: Arrays) -> Arrays:
        return (abs(inputs[0]),)

    def backward(self, inputs: Arrays, grad_outputs: Arrays) -> Arrays:
        return (grad_outputs[0] * cuda.get_array_module(*inputs).sign(inputs[0]),)


class Clip(Elementwise):
    def __init__(self, x_min: float | None, x_max: float | None) -> None:
        self.x_min = x_min
        self.x_max = x_max

    def compute(self, xp: Any, x: Array) -> Array:
        # Not xp.clip, which need not keep NaN on a GPU.
        y = x if self.x_min is None else xp.maximum(x, self.x_min)
        return y if self.x_max is None else xp.minimum(y, self.x_max)

    def gradient(self, xp: Any, x: Array, g: Array) -> Array:
        return g * (self.compute(xp, x) == x)


def clip(x: Any, x_min: float | None, x_max: float | None) -> Any:
    """Check the bounds, and apply Clip."""
    if x_min is None and x_max is None:
        raise ValueError("x_min or x_max must be a number, got None for both")
    low = None if x_min is None or x_min == -math.inf else real("x_min", x_min)
    high = None if x_max is None or x_max == math.inf else real("x_max", x_max, low)
    return Clip(low, high)(x)


class Cast(Function):
    keeps_inputs = False

    def __init__(self, typ: str) -> None:
        self.typ = typ

    def forward(self, inputs: Arrays) -> Arrays:
        self._dtype = inputs[0].dtype
        return (inputs[0].astype(self.typ),)

    def backward(self, inputs: Arrays, grad_outputs: Arrays) -> Arrays:
        return (grad_outputs[0].astype(self._dtype),)


class Compare(Function):
    """The boolean result of a NumPy function named in RELATIONS. The logical ones take masks alone."""

    def __init__(self, relation: str) -> None:
        self.relation = choice("relation", relation, RELATIONS)

    def forward(self, inputs: Arrays) -> Arrays:
        a, b = inputs
        if self.relation.startswith("logical") and not a.dtype == b.dtype == bool:
            raise TypeError(f"&, |, ^ and ~ need boolean operands, got {a.dtype} and {b.dtype}")
        self.needs_grad = (False, False)  # a constant: it must not keep the graph of its operands alive
        return (getattr(cuda.get_array_module(a), self.relation)(a, b),)


class MatMul(Pairwise):
    """`numpy.matmul` at full precision."""

    uses = ((1,), (0,))

    def compute(self, a: Array, b: Array) -> Array:
        floating(a=a, b=b)
        check_matmul_shapes(a.shape, b.shape)
        return a @ b

    def gradient(self, index: int, a: Array, b: Array, g: Array) -> Array:
        a_is_vector, b_is_vector = (len(shape) == 1 for shape in self._shapes)
        g = g[..., None] if b_is_vector else g
        g = g[..., None, :] if a_is_vector else g
        if index:
            gb = (a[None] if a_is_vector else a).swapaxes(-1, -2) @ g
            return gb[..., 0] if b_is_vector else gb
        return g @ (b[:, None] if b_is_vector else b).swapaxes(-1, -2)


def check_matmul_shapes(a: tuple[int, ...], b: tuple[int, ...]) -> None:
    """Raise unless arrays of these shapes can be multiplied as `numpy.matmul` does it."""
    if not a or not b or a[-1] != b[-min(2, len(b))] or not batches_fit(a, b):
        raise ValueError(f"a and b must have shapes (..., M, K) and (..., K, N), got {a} and {b}")


class Reshape(Function):
    keeps_inputs = False

    def __init__(self, shape: tuple[int, ...]) -> None:
        self.shape = shape

    def forward(self, inputs: Arrays) -> Arrays:
        self._shape = inputs[0].shape
        return (inputs[0].reshape(self.shape),)

    def backward(self, inputs: Arrays, grad_outputs: Arrays) -> Arrays:
        return (grad_outputs[0].reshape(self._shape),)


class Transpose(Function):
    keeps_inputs = False

    def __init__(self, axes: tuple[int, ...] | None) -> None:
        self.axes = axes

    def forward(self, inputs: Arrays) -> Arrays:
        return (inputs[0].T if self.axes is None else inputs[0].transpose(self.axes),)

    def backward(self, inputs: Arrays, grad_outputs: Arrays) -> Arrays:
        (g,) = grad_outputs
        if self.axes is None:
            return (g.T,)
        return (g.transpose(np.argsort([axis % g.ndim for axis in self.axes]).tolist()),)


class GetItem(Function):
    keeps_inputs = False

    def __init__(self, index: tuple[Any, ...]) -> None:
        self.index = index

    def forward(self, inputs: Arrays) -> Arrays:
        self._shape = inputs[0].shape
        if type(inputs[0]) is not np.ndarray and cuda.on_gpu(inputs[0]):
            check_host_indices(self.index, self._shape)  # CuPy would wrap them round
        if True in self.needs_grad:  # the caller may refill an index before backward
            self.index = tuple(copy.deepcopy(part) if _picks(part) else part for part in self.index)
        return (inputs[0][self.index],)

    def backward(self, inputs: Arrays, grad_outputs: Arrays) -> Arrays:
        (g,) = grad_outputs
        xp = cuda.get_array_module(g)
        gx = xp.zeros(self._shape, g.dtype)
        if any(map(_picks, self.index)):
            xp.add.at(gx, self.index, g)  # an element may be picked more than once
        else:
            gx[self.index] = g
        return (gx,)


def _picks(part: Any) -> bool:
    """Return whether this part of an index lists its elements, unlike a number or a slice."""
    return isinstance(part, (list, tuple)) or cuda.is_array(part)


def get_item(x: Any, slices: Any) -> Any:
    """Return `x[slices]` by NumPy's rules. An element that is picked twice gets the sum of both gradients."""
    parts = slices if isinstance(slices, tuple) else (slices,)
    return GetItem(tuple(getattr(part, "array", part) for part in parts))(x)
