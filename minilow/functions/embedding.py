"""Looking up vectors by integer id, and elements by computed indices."""

from typing import Any

from minilow import cuda
from minilow.core.function import Arrays
from minilow.core.operation import Operation
from minilow.core.specs import Spec
from minilow.core.variable import Variable
from minilow.functions.checks import check_integers, checked_ids
from minilow.utils.arguments import floating, integer, require
from minilow.utils.arrays import widen
from minilow.utils.lengths import broadcast, is_known


class EmbedID(Operation, name="EmbedID"):
    def __init__(self, ignore_label: int | None) -> None:
        self.ignore_label = ignore_label

    def forward(self, inputs: Arrays) -> Arrays:
        x, W = inputs
        self.infer(*inputs)
        self.retain_inputs(())
        self._shape = W.shape
        self._ids, weights = checked_ids("x", x, len(W), self.ignore_label, W.dtype)
        self._weights = weights[..., None]
        return (W[self._ids] * self._weights,)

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
        floating(W=W)
        if W.ndim != 2 or not W.shape[0]:
            raise ValueError(f"W must have shape (ids, size), got {W.shape}")
        check_integers("x", x)
        return Spec((*x.shape, W.shape[1]), W.dtype)

    def is_separable(self, *inputs: Spec) -> bool:
        return is_known(inputs[1].shape)  # or it picks samples


def embed_id(x: Any, W: Any, ignore_label: int | None = None) -> Variable:
    """Return the rows of W (ids, size) that the integers x name, in the shape (*x.shape, size).

    An id equal to `ignore_label` gives zeros. An id out of range raises on the CPU, and gives NaN on a GPU.
    """
    return EmbedID(None if ignore_label is None else integer("ignore_label", ignore_label))(x, W)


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
