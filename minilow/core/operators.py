"""The bases of elementwise functions, and the functions behind a Variable's own operators and methods."""

import math
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

import numpy as np

from minilow import cuda
from minilow.core.function import Arrays
from minilow.core.operation import Operation
from minilow.core.specs import DTYPES, FLOATS, MAX_ELEMENTS, Spec, checked_shape
from minilow.cuda import Array
from minilow.kernels.ops import arithmetic
from minilow.utils.arguments import axis_tuple, choice, floating, integer, real, require
from minilow.utils.arrays import batches_fit, sum_to
from minilow.utils.lengths import Shape, broadcast, may_equal, quotient

RELATIONS = (
    *("equal", "not_equal", "less", "less_equal", "greater", "greater_equal"),
    *("logical_and", "logical_or", "logical_xor"),
)


class Elementwise(Operation):
    """y = f(x) for floating-point x. Backward keeps one array: x, or y if `uses_output` is set."""

    uses_output = False

    def compute(self, xp: ModuleType, x: Array) -> Array:
        raise NotImplementedError

    def gradient(self, xp: ModuleType, kept: Array, g: Array) -> Array:
        """Return g·f'(x), given x or y."""
        raise NotImplementedError

    def forward(self, inputs: Arrays) -> Arrays:
        (x,) = inputs
        if x.dtype.kind != "f":
            floating(x=x)
        if self.uses_output:
            self._kept_inputs = ()
            self._kept_outputs = (0,)
        return (self.compute(np if self._device == cuda.CPU else cuda.get_array_module(x), x),)

    def backward(self, inputs: Arrays, grad_outputs: Arrays) -> Arrays:
        (kept,) = self.output_data or inputs
        xp = np if self._device == cuda.CPU else cuda.get_array_module(kept)
        return (self.gradient(xp, kept, grad_outputs[0]),)

    def infer(self, x: Spec) -> Spec:
        floating(x=x)
        return x


class Pairwise(Operation):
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
        a, b = inputs
        (g,) = grad_outputs
        needs = self.needs_grad
        return (
            sum_to(self.gradient(0, a, b, g), self._shapes[0]) if needs[0] else None,
            sum_to(self.gradient(1, a, b, g), self._shapes[1]) if needs[1] else None,
        )

    def infer(self, a: Spec, b: Spec) -> Spec:
        dtype = a.dtype if a.dtype == b.dtype and a.dtype in FLOATS else self.dtype_by_trial(a, b)
        return Spec(broadcast(a.shape, b.shape), dtype)


class Add(Pairwise, name="Add"):
    monotone_inputs = (0, 1)
    keeps_inputs = False
    _takes_deferred_input = True

    def compute(self, a: Array, b: Array) -> Array:
        return arithmetic.add(a, b)

    def gradient(self, index: int, a: Array, b: Array, g: Array) -> Array:
        return g

    def backward(self, inputs: Arrays, grad_outputs: Arrays) -> Arrays:
        same = self._shapes[0] == self._shapes[1]  # as in a residual connection
        return grad_outputs * 2 if same else super().backward(inputs, grad_outputs)


class Subtract(Pairwise, name="Subtract"):
    monotone_inputs = (0, 1)
    keeps_inputs = False

    def compute(self, a: Array, b: Array) -> Array:
        return a - b

    def gradient(self, index: int, a: Array, b: Array, g: Array) -> Array:
        return -g if index else g


class Multiply(Pairwise, name="Multiply"):
    monotone_inputs = (0, 1)
    uses = ((1,), (0,))

    def compute(self, a: Array, b: Array) -> Array:
        return arithmetic.multiply(a, b)

    def gradient(self, index: int, a: Array, b: Array, g: Array) -> Array:
        return arithmetic.multiply(g, a if index else b)


class Divide(Pairwise, name="Divide"):
    monotone_inputs = (0,)
    uses = ((1,), (0, 1))

    def compute(self, a: Array, b: Array) -> Array:
        return a / b

    def gradient(self, index: int, a: Array, b: Array, g: Array) -> Array:
        return -(g / b) * (a / b) if index else g / b


class Power(Pairwise, name="Power"):
    uses = ((0, 1), (0, 1))

    def compute(self, a: Array, b: Array) -> Array:
        return a**b

    def gradient(self, index: int, a: Array, b: Array, g: Array) -> Array:
        # The comparisons keep 0·inf out of the slopes of a⁰ and 0ᵇ, which are 0.
        if index:
            return g * a**b * cuda.get_array_module(g).log(a + (a == 0))
        return g * b * a ** (b - (b != 0))


class Negative(Operation, name="Negative"):
    monotone_inputs = (0,)
    keeps_inputs = False

    def forward(self, inputs: Arrays) -> Arrays:
        return (-inputs[0],)

    def backward(self, inputs: Arrays, grad_outputs: Arrays) -> Arrays:
        return (-grad_outputs[0],)


class Absolute(Operation, name="Absolute"):
    def forward(self, inputs: Arrays) -> Arrays:
        return (abs(inputs[0]),)

    def backward(self, inputs: Arrays, grad_outputs: Arrays) -> Arrays:
        return (grad_outputs[0] * cuda.get_array_module(*inputs).sign(inputs[0]),)


class Clip(Elementwise, name="Clip"):
    monotone_inputs = (0,)

    def __init__(self, x_min: float | None, x_max: float | None) -> None:
        self.x_min = x_min
        self.x_max = x_max

    def compute(self, xp: ModuleType, x: Array) -> Array:
        # Not xp.clip, which need not keep NaN on a GPU.
        y = x if self.x_min is None else xp.maximum(x, self.x_min)
        return y if self.x_max is None else xp.minimum(y, self.x_max)

    def gradient(self, xp: ModuleType, x: Array, g: Array) -> Array:
        return g * (self.compute(xp, x) == x)


def clip(x: Any, x_min: float | None, x_max: float | None) -> Any:
    """Check the bounds, and apply Clip."""
    if x_min is None and x_max is None:
        raise ValueError("x_min or x_max must be a number, got None for both")
    low = None if x_min is None or x_min == -math.inf else real("x_min", x_min)
    high = None if x_max is None or x_max == math.inf else real("x_max", x_max, low)
    return Clip(low, high)(x)


class Cast(Operation, name="Cast"):
    keeps_inputs = False

    def __init__(self, typ: str) -> None:
        self.typ = typ
        self.monotone_inputs = () if typ == "bool" else (0,)

    def forward(self, inputs: Arrays) -> Arrays:
        self._dtype = inputs[0].dtype
        return (inputs[0].astype(self.typ),)

    def backward(self, inputs: Arrays, grad_outputs: Arrays) -> Arrays:
        return (grad_outputs[0].astype(self._dtype),)

    def infer(self, x: Spec) -> Spec:
        return Spec(x.shape, choice("typ", self.typ, DTYPES))


class Compare(Operation, name="Compare"):
    """The boolean result of a NumPy function named in RELATIONS. The logical ones take masks alone."""

    def __init__(self, relation: str) -> None:
        self.relation = choice("relation", relation, RELATIONS)

    def forward(self, inputs: Arrays) -> Arrays:
        a, b = inputs
        if self.relation.startswith("logical") and not a.dtype == b.dtype == bool:
            raise TypeError(f"&, |, ^ and ~ need boolean operands, got {a.dtype} and {b.dtype}")
        self.needs_grad = (False, False)  # a constant: it must not keep the graph of its operands alive
        return (getattr(cuda.get_array_module(a), self.relation)(a, b),)


class MatMul(Pairwise, name="MatMul"):
    """`numpy.matmul` at full precision."""

    uses = ((1,), (0,))

    def compute(self, a: Array, b: Array) -> Array:
        self.infer(a, b)
        return a @ b

    def gradient(self, index: int, a: Array, b: Array, g: Array) -> Array:
        a_is_vector, b_is_vector = (len(shape) == 1 for shape in self._shapes)
        g = g[..., None] if b_is_vector else g
        g = g[..., None, :] if a_is_vector else g
        if index:
            gb = (a[None] if a_is_vector else a).swapaxes(-1, -2) @ g
            return gb[..., 0] if b_is_vector else gb
        return g @ (b[:, None] if b_is_vector else b).swapaxes(-1, -2)

    def infer(self, a: Spec, b: Spec) -> Spec:
        floating(a=a, b=b)
        return Spec(matmul_shape(a.shape, b.shape), a.dtype)


def matmul_shape(a: Shape, b: Shape) -> Shape:
    """Return the shape that `numpy.matmul` gives arrays of these shapes, or raise."""
    if not (a and b and may_equal(a[-1:], b[-2:][:1]) and batches_fit(a, b)):
        raise ValueError(f"a and b must have shapes (..., M, K) and (..., K, N), got {a} and {b}")
    columns = b[-1:] if len(b) > 1 else ()
    return (*broadcast(a[:-2], b[:-2]), *a[-2:-1], *columns)


class ToShape(Operation):
    """Gives x a shape. In a frozen model, the lengths at `batch_axes` are those for one sample, and a second
    input gives the batch size.
    """

    keeps_inputs = False

    def __init__(self, shape: tuple[int, ...], batch_axes: Sequence[int] = ()) -> None:
        self.shape = shape
        self.batch_axes = batch_axes

    def target(self, like: Array) -> Shape:
        """Return the shape for the batch of `like`, or for one sample if that is None."""
        if like is None:
            return tuple(self.shape)
        return tuple(n * like.shape[0] if i in self.batch_axes else n for i, n in enumerate(self.shape))

    def checked_target(self, like: Spec | None) -> Shape:
        checked_shape([1 if type(n) is int and n in (0, -1) else n for n in self.shape], MAX_ELEMENTS)
        for axis in self.batch_axes:
            require(self.shape[integer("batch_axes", axis, 0)] > 0, "batch_axes must name given lengths")
        require(
            bool(self.batch_axes) == (like is not None), "batch_axes and a second input must come together"
        )
        return self.target(like)


class Reshape(ToShape, name="Reshape"):
    def forward(self, inputs: Arrays) -> Arrays:
        self._shape = inputs[0].shape
        return (inputs[0].reshape(self.shape),)

    def backward(self, inputs: Arrays, grad_outputs: Arrays) -> Arrays:
        return (grad_outputs[0].reshape(self._shape),)

    def infer(self, x: Spec, like: Spec | None = None) -> Spec:
        shape = self.checked_target(like)
        if 0 in shape:
            require(0 in x.shape and -1 not in shape, f"{x.shape} does not fit {shape}")
            return Spec(shape, x.dtype)
        rest = quotient(x.size, math.prod(n for n in shape if n != -1))
        open_axes = shape.count(-1)
        require(open_axes == 1 or may_equal((open_axes, rest), (0, 1)), f"{x.shape} does not fit {shape}")
        return Spec(tuple(rest if n == -1 else n for n in shape), x.dtype)

    def prepare(self, *inputs: Spec) -> Callable[..., Array]:
        return lambda x, like=None: x.reshape(self.target(like))


class Transpose(Operation, name="Transpose"):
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

    def infer(self, x: Spec) -> Spec:
        axes = range(x.ndim)[::-1] if self.axes is None else self.axes
        require(len(axis_tuple(list(axes), x.ndim)) == x.ndim, f"axes must name all of {x.ndim} axes")
        return Spec(tuple(x.shape[axis] for axis in axes), x.dtype)
