"""Indexing a Variable by NumPy's rules."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from minilow import cuda
from minilow.core.function import Arrays
from minilow.core.operation import Operation
from minilow.core.specs import Spec
from minilow.cuda import Array
from minilow.utils.arguments import require
from minilow.utils.arrays import check_host_indices
from minilow.utils.lengths import Length, Shape, broadcast, may_equal, sliced

MOST_PARTS = 128  # that NumPy allows an index


class GetItem(Operation, name="GetItem"):
    array_names = ("sources", *(f"index{i}" for i in range(MOST_PARTS)))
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

    @classmethod
    def load(cls, index: list[Any], **arrays: np.ndarray) -> GetItem:
        """In a file a list stands for a slice, and a string for '...' or one of the arrays."""
        require(set(arrays) <= set(cls.array_names), f"its one setting is index, got {sorted(arrays)}")
        named = {"...": ..., **arrays}
        parts = [named[part] if isinstance(part, str) else part for part in index]
        return cls(tuple(slice(*part) if isinstance(part, list) else part for part in parts))

    def parts(self, shape: Shape) -> Iterator[tuple[Any, Shape]]:
        """Yield each part of the index with the lengths that it reads. It ends in `...` if it has none."""
        spare = len(shape) - sum(map(_axes_taken, self.index))
        ellipses = sum(part is ... for part in self.index)
        require(spare >= 0 and ellipses < 2, f"the index does not fit the shape {shape}")
        for part in self.index if ellipses else (*self.index, ...):
            count = spare if part is ... else _axes_taken(part)
            yield part, shape[:count]
            shape = shape[count:]

    def infer(self, x: Spec) -> Spec:
        """NumPy's rule: integers and arrays pick elements together."""
        kept: list[int | Length] = []
        picks = []
        places = []
        at = 0
        for place, (part, lengths) in enumerate(self.parts(x.shape)):
            if isinstance(part, slice):
                kept.append(sliced(lengths[0], part))
            elif part is None:
                kept.append(1)
            elif part is ...:
                kept += lengths
            else:
                picks.append(_picked(np.asarray(part), lengths))
                places.append(place)
                at = len(kept)
        # The picks stand where their indices did; or first, if something else parts those.
        if places and places[-1] - places[0] >= len(places):
            at = 0
        return Spec((*kept[:at], *broadcast(*picks), *kept[at:]), x.dtype)

    def prepare(self, x: Spec) -> Callable[..., Array]:
        return lambda x: np.asarray(x[self.index])

    def is_separable(self, *inputs: Spec) -> bool:
        return any(isinstance(part, slice) and part == slice(None) for part in self.index[:1])


def _picks(part: object) -> bool:
    """Return whether this part of an index lists its elements, unlike a number or a slice."""
    return isinstance(part, (list, tuple)) or cuda.is_array(part)


def _axes_taken(part: Any) -> int:
    """Return how many axes a part of an index reads. A mask reads as many as it has."""
    if part is None or part is ...:
        return 0
    return np.ndim(part) if np.asarray(part).dtype == bool else 1


def _picked(part: np.ndarray, lengths: Shape) -> Shape:
    if part.dtype == bool:
        require(may_equal(part.shape, lengths), f"a mask must have shape {lengths}, got {part.shape}")
        return (int(part.sum()),)
    require(part.dtype.kind in "iu", f"an index must be whole numbers, got {part.dtype}")
    (n,) = lengths
    require(
        isinstance(n, Length) or ((-n <= part) & (part < n)).all(), f"an index lies outside a length of {n}"
    )
    return part.shape


def get_item(x: Any, slices: object) -> Any:
    """Return `x[slices]` by NumPy's rules. An element that is picked twice gets the sum of both gradients."""
    parts = slices if isinstance(slices, tuple) else (slices,)
    return GetItem(tuple(getattr(part, "array", part) for part in parts))(x)
