"""ReLU with a trained slope, and ReActNet's form of it with two trained shifts."""

from typing import Any

from minilow.core.function import Arrays
from minilow.core.operation import Operation
from minilow.core.specs import Spec
from minilow.core.variable import Variable
from minilow.kernels.layout import column_order
from minilow.kernels.ops import prelu as kernel
from minilow.utils.arguments import floating
from minilow.utils.lengths import may_equal


class PReLU(Operation, name="PReLU"):
    """Its inputs are x and the slope, and for RPReLU also shift_in and shift_out."""

    def forward(self, inputs: Arrays) -> Arrays:
        x, slope, *shifts = inputs
        self.infer(*inputs)
        self.retain_inputs(range(1, len(inputs)))
        self._columns = column_order(x, range(1, 1 + slope.ndim))
        self._x = self._columns.view(x)
        return (self._columns.restore(kernel.forward(self._x, slope, *shifts), x.dtype),)

    def backward(self, inputs: Arrays, grad_outputs: Arrays) -> Arrays:
        (_, *vectors), (g,) = inputs, grad_outputs
        gx, sums = kernel.gradients(self._x, self._columns.view(g), *vectors[:2])
        shaped = (total.astype(vector.dtype).reshape(vector.shape) for total, vector in zip(sums, vectors))
        return self._columns.restore(gx, g.dtype), *shaped

    def infer(self, x: Spec, *vectors: Spec) -> Spec:
        floating(x=x)
        names = ("slope", "shift_in", "shift_out") if vectors[1:] else ("W",)
        ndim = vectors[0].ndim
        for name, vector in zip(names, vectors, strict=True):
            floating(**{name: vector})
            if x.ndim <= ndim or not may_equal(vector.shape, x.shape[1 : 1 + ndim]):
                raise ValueError(
                    f"{name} must have the shape of the axes of x that follow the batch, "
                    f"got {vector.shape} for x of shape {x.shape}"
                )
        return x


def prelu(x: Any, W: Any) -> Variable:
    """Return x where x ≥ 0, else W·x (He et al. 2015). The gradient at 0 is 1, and NaN stays NaN.

    W has the shape of the axes of x that follow the batch: () for one slope, or (C,) for one per channel.
    """
    return PReLU()(x, W)
