"""Looking up vectors by integer id, and elements by computed indices."""

from collections.abc import Callable
from typing import Any

import numpy as np

from minilow import cuda
from minilow.core.function import Arrays
from minilow.core.operation import Operation
from minilow.core.specs import ENCODED, Spec
from minilow.core.variable import Variable, as_variable, held_array
from minilow.cuda import Array
from minilow.functions.checks import check_integers, checked_ids
from minilow.kernels.operand import FloatMatrix, Operand
from minilow.quantizers import slots
from minilow.quantizers.base import Quantized, Quantizer, active
from minilow.quantizers.precision import Precision, checked
from minilow.utils.arguments import floating, integer, require
from minilow.utils.arrays import widen
from minilow.utils.lengths import broadcast, is_known


class EmbedID(Operation, name="EmbedID"):
    packed_inputs = (ENCODED,)

    def __init__(self, ignore_label: int | None) -> None:
        self.ignore_label = ignore_label

    def forward(self, inputs: Arrays) -> Arrays:
        x, W = inputs
        self.infer(*inputs)
        return (self._look_up(x, FloatMatrix(W), W.dtype),)

    def _look_up(self, x: Array, table: Operand, dtype: Any) -> Array:
        self.retain_inputs(())
        self._shape = table.shape
        self._ids, weights = checked_ids("x", x, table.shape[0], self.ignore_label, dtype)
        self._weights = weights[..., None]
        rows = table.map_rows(lambda values: values[self._ids.ravel()]).unpack()
        return rows.astype(dtype, copy=False).reshape(*x.shape, table.shape[1]) * self._weights

    def prepare(self, x: Spec, W: Spec) -> Callable[..., Any]:
        if W.dtype != ENCODED:
            return super().prepare(x, W)
        return lambda x, table: EmbedID(self.ignore_label)._look_up(x, table, np.float32)

    def backward(self, inputs: Arrays, grad_outputs: Arrays) -> Arrays:
        (g,) = grad_outputs
        xp = cuda.get_array_module(g)
        rows, size = self._shape
        values = widen(g * self._weights)
        gW = xp.zeros(rows * size, values.dtype)
        # On flat positions, because add.at is many times faster in one dimension.
        xp.add.at(gW, (self._ids[..., None] * size + xp.arange(size)).ravel(), values.ravel())
        return None, gW.reshape(rows, size).astype(g.dtype, copy=False)

    def infer(self, x: Spec, W: Spec) -> Spec:
        is_encoded = isinstance(W, Spec) and W.dtype == ENCODED
        if is_encoded:
            require(W.packed_axis == 1, "the table must be packed along axis 1")
        else:
            floating(W=W)
        if W.ndim != 2 or not W.shape[0]:
            raise ValueError(f"W must have shape (ids, size), got {W.shape}")
        check_integers("x", x)
        return Spec((*x.shape, W.shape[1]), "float32" if is_encoded else W.dtype)

    def is_separable(self, *inputs: Spec) -> bool:
        return is_known(inputs[1].shape)  # or it picks samples


class QuantizedEmbedID(EmbedID):
    """Its inputs are x, W and the quantiser's parameters. It freezes as an EmbedID of the quantised table."""

    def __init__(self, ignore_label: int | None, quantizer: Quantizer) -> None:
        super().__init__(ignore_label)
        self.quantizer = quantizer

    def table(self, W: Array, needs_grad: bool) -> Quantized:
        """Quantise W as a dense layer does, so that one which shares it has the same values."""
        is_narrow = W.dtype.itemsize < 8
        return slots.operand(
            self.quantizer, W, -1, np.float32 if is_narrow else W.dtype, is_narrow, needs_grad
        )

    def forward(self, inputs: Arrays) -> Arrays:
        x, W = inputs[:2]
        table, self._of_table = self.table(W, any(self.needs_grad))
        return (self._look_up(x, table, W.dtype),)

    def backward(self, inputs: Arrays, grad_outputs: Arrays) -> Arrays:
        _, g = super().backward(inputs, grad_outputs)
        gW, *others = self._of_table(widen(g))
        return None, gW.astype(g.dtype, copy=False), *others


def embed_id(
    x: Any, W: Any, ignore_label: int | None = None, *, precision: Precision | None = None
) -> Variable:
    """Return the rows of W (ids, size) that the integers x name, in the shape (*x.shape, size).

    An id equal to `ignore_label` gives zeros. An id out of range raises on the CPU, and gives NaN on a GPU.
    Of a `precision`, the `weight` quantiser rounds W and the `output` one the result. There is no product,
    so the rest do not apply.
    """
    ignore_label = None if ignore_label is None else integer("ignore_label", ignore_label)
    precision = checked(precision) or Precision()
    if quantizer := active(precision.weight):
        x, W = as_variable(x), as_variable(W)
        function = QuantizedEmbedID(ignore_label, quantizer)
        function.infer(held_array(x), held_array(W))
        y = function(x, W, *slots.parameters(quantizer, held_array(W), -1))
    else:
        y = EmbedID(ignore_label)(x, W)
    return y if precision.output is None else slots.applied(precision.output, y, -1)


class Take(Operation, name="Take"):
    """x[:, ..., i, j, ...], for integer inputs that index the axes from `axis` on, and broadcast together.

    As in NumPy, a negative index counts from the end. One out of range raises, but wraps around on a GPU.
    """

    keeps_inputs = False

    def __init__(self, axis: int) -> None:
        self.axis = axis

    def forward(self, inputs: Arrays) -> Arrays:
        x, *indices = inputs
        self.infer(*inputs)
        for index, n in zip(indices, x.shape[self.axis :]):
            fits = cuda.on_gpu(x) or ((-n <= index) & (index < n)).all()
            require(fits, f"an index lies outside a length of {n}")
        self._shape = x.shape
        self._index = (*[slice(None)] * self.axis, *(index.copy() for index in indices))
        return (x[self._index],)

    def backward(self, inputs: Arrays, grad_outputs: Arrays) -> Arrays:
        (g,) = grad_outputs
        xp = cuda.get_array_module(g)
        gx = xp.zeros(self._shape, g.dtype)
        xp.add.at(gx, self._index, g)
        return gx, *[None] * (len(inputs) - 1)

    def infer(self, x: Spec, *indices: Spec) -> Spec:
        axis = integer("axis", self.axis, 0, x.ndim - len(indices))
        require(indices, "it must have an index")
        for index in indices:
            check_integers("an index", index)
        picked = broadcast(*(index.shape for index in indices))
        return Spec((*x.shape[:axis], *picked, *x.shape[axis + len(indices) :]), x.dtype)

    def is_separable(self, *inputs: Spec) -> bool:
        x, *indices = inputs
        return all(is_known(index.shape) for index in indices) if self.axis else is_known(x.shape)
