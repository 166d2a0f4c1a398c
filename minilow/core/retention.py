"""Keeping the arrays that backward reads as they were in forward.

A caller may refill an array that it has passed in, so a Function gets a copy. A large parameter, or a very
large input that wants a gradient, is too dear to copy at every step. It gets a stamp, and backward raises if
the stamp no longer holds.
"""

from __future__ import annotations

import weakref
from typing import TYPE_CHECKING

import numpy as np

from minilow import cuda
from minilow.cuda import Array

if TYPE_CHECKING:
    from minilow.core.variable import Parameter, Variable

SMALL = 4096  # elements, which cost about as much to copy as to look at
_LARGE_BYTES = 2**20
_SAMPLES = 32
_COLUMNS = 1021  # of a checksum; a prime, so that moving a value by whole rows of an array shows

# The large copies that some graph still holds, by the place of their source. So a table that a loop reads at
# every step is held once.
_copies: weakref.WeakValueDictionary[tuple[object, ...], np.ndarray] = weakref.WeakValueDictionary()


def private_copy(array: Array) -> Array:
    """Return the values of `array` in memory that the caller cannot change."""
    if array.size <= SMALL and type(array) is np.ndarray:
        return array.copy(order="K")
    if cuda.on_gpu(array):
        with array.device:
            return _compact_copy(array)
    place = array.ctypes.data, array.shape, array.strides, array.dtype
    copy = _copies.get(place)
    if copy is None or not _same_bits(copy, array):
        copy = _copies[place] = _compact_copy(array)
    return copy


def _compact_copy(array: Array) -> Array:
    """Copy an array. An axis that is broadcast stays so."""
    if 0 not in array.strides:
        return array.copy(order="K")
    once = tuple(slice(None) if stride else slice(1) for stride in array.strides)
    return cuda.get_array_module(array).broadcast_to(array[once].copy(order="K"), array.shape)


def _same_bits(a: np.ndarray, b: np.ndarray) -> bool:
    if a.itemsize not in (1, 2, 4, 8):
        return False
    unsigned = f"u{a.itemsize}"
    return np.array_equal(a.view(unsigned), b.view(unsigned))


def owner(array: Array) -> object:
    """Return the object that holds the memory of `array`, which is the same for all of its views."""
    while (base := getattr(array, "base", None)) is not None:
        array = base
    return array


class ParameterStamp:
    """The state of a parameter when a Function used it.

    Updates and loads call `Parameter.note_change`. A write into the array does not, so some
    elements are noted too, unless the Function has a copy or that would wait for a GPU.
    """

    __slots__ = ("array", "param", "sample", "version")

    def __init__(self, param: Parameter, array: Array, copied: bool) -> None:
        self.param = param
        self.version = param._changes[0]
        self.array = None if copied or type(array) is not np.ndarray else array
        self.sample = None if self.array is None else _sample(array)

    def check(self, user: str) -> None:
        """Raise if the parameter has changed since the Function called `user` read it."""
        param = self.param
        written = self.array is not None and _sample(self.array) != self.sample
        if written or param._changes[0] != self.version:
            raise RuntimeError(
                f"the parameter {param.path or param.name or '(unnamed)'} has changed since {user} used it, "
                "so its gradients would be wrong: run backward before the update, or run forward again "
                "after it. To go on from a recurrent state, call unchain_backward() on the loss"
            )


def _sample(array: np.ndarray) -> bytes:
    if array.size <= SMALL:
        return array.tobytes()
    stride = array.size // _SAMPLES | 1  # odd, so that it does not stay in one column
    elements = array.ravel() if array.flags.c_contiguous else array.flat  # the first is quicker
    return elements[::stride].tobytes()


class InputStamp:
    """The checksum of an input when a Function used it."""

    @staticmethod
    def suits(x: Variable) -> bool:
        """A gradient doubles the memory of such an input, and a copy would treble it."""
        array = x._array
        is_dense = type(array) is np.ndarray and 0 not in array.strides
        return is_dense and x.requires_grad and array.nbytes > _LARGE_BYTES and array.itemsize <= 8

    def __init__(self, array: np.ndarray) -> None:
        self.array = array
        self.checksum = _checksum(array)

    def check(self, user: str) -> None:
        """Raise if the input has changed since the Function called `user` read it."""
        if _checksum(self.array) != self.checksum:
            raise RuntimeError(
                f"the array of shape {self.array.shape} that {user} got has been overwritten, so the "
                "gradients would be wrong: give its Variable a copy, or requires_grad=False"
            )


def _checksum(array: np.ndarray) -> bytes:
    words = array.ravel(order="K").view(f"u{array.itemsize}")
    whole = len(words) - len(words) % _COLUMNS
    sums = words[:whole].reshape(-1, _COLUMNS).sum(axis=0, dtype=words.dtype)
    return sums.tobytes() + words[whole:].tobytes()


Stamp = ParameterStamp | InputStamp
