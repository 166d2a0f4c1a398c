"""The pool that the kernels' large results come from.

A training step frees all its activations, and malloc then hands their pages back to the system, which must
clear them again for the next step. That can cost as much as the kernels that fill them. So `empty` places
large arrays in one region that keeps its pages, until `minilow.clear_cache()`.
"""

import collections
import contextlib
import math
import mmap
import os
import threading
import tracemalloc
import weakref

import numpy as np
from numpy.typing import DTypeLike

from minilow.cuda import Array, get_array_module
from minilow.kernels.device import caches

CAPACITY = 512 << 20  # bytes
SMALLEST = 128 << 10  # malloc keeps the pages of smaller arrays itself
BLOCK = max(16 << 10, mmap.PAGESIZE)  # an array takes a whole number of these
FREE, USED = b"\0", b"\1"


class PoolMemory(mmap.mmap):
    """The `base` of a pooled array. A page of it takes memory only from its first use."""


class Lease(weakref.ref):
    """A weak reference to a pooled array, which its views keep alive, and the blocks that it lies in."""

    start = 0
    count = 0


class Pool:
    """Places each array in the lowest run of free blocks, which keeps the pages in use few."""

    def __init__(self, capacity: int) -> None:
        self.memory: PoolMemory | None = None  # until the first large array
        self.blocks = bytearray(capacity // BLOCK)  # FREE or USED
        self.leases: dict[int, Lease] = {}  # by their first block
        # A dying array only appends its lease here. That runs no Python, so it needs no lock, and Ctrl-C
        # cannot be lost in it.
        self.ended: collections.deque[Lease] = collections.deque()
        self.lock = threading.Lock()

    def take(self, shape: tuple[int, ...], dtype: DTypeLike, size: int) -> np.ndarray:
        """Return an array of `size` bytes: from the pool if it fits, else from NumPy."""
        count = -(-size // BLOCK)
        with self.lock:
            # An array often follows one of its size, whose blocks it can take as they are.
            inherits = bool(self.ended) and self.ended[0].count == count
            start = self.ended[0].start if inherits else self._find(count)
            if start >= 0:
                array = np.ndarray(shape, dtype, self.memory, start * BLOCK)
                lease = Lease(array, self.ended.append)
                # Python looks for Ctrl-C at calls and loops, so these lines take effect together.
                if inherits:
                    del self.ended[0]
                else:
                    self.blocks[start : start + count] = USED * count
                lease.start, lease.count = start, count
                self.leases[start] = lease
                return array
        self.release()  # so that idle pages do not add to the peak of a job that has outgrown the pool
        return np.empty(shape, dtype)

    def release(self) -> None:
        """Return to the system the pages that no array lies in."""
        with self.lock:
            self._collect()
            start = self.blocks.find(FREE)
            while start >= 0 and self.memory is not None:
                stop = (self.blocks + USED).find(USED, start)
                self.memory.madvise(mmap.MADV_DONTNEED, start * BLOCK, (stop - start) * BLOCK)
                start = self.blocks.find(FREE, stop)

    def _find(self, count: int) -> int:
        """Return the start of the lowest run of so many free blocks, or -1."""
        if count > len(self.blocks) or (self.memory is None and not self._reserve()):
            return -1
        self._collect()
        return self.blocks.find(FREE * count)

    def _collect(self) -> None:
        """Free the blocks of the arrays that have died. If it is interrupted, the next call finishes it."""
        while self.ended:
            lease = self.ended[0]
            self.blocks[lease.start : lease.start + lease.count] = FREE * lease.count
            if lease.count:
                self.leases.pop(lease.start, None)
            self.ended.popleft()

    def _reserve(self) -> bool:
        """Ask the system for the addresses, and return whether it gave them."""
        with contextlib.suppress(AttributeError, OSError):  # Windows has no such flags
            # Private, so that a forked child has its own copy.
            self.memory = PoolMemory(-1, len(self.blocks) * BLOCK, flags=mmap.MAP_PRIVATE)
            self.memory.madvise(mmap.MADV_HUGEPAGE)
        return self.memory is not None


def _after_fork() -> None:
    _pool.lock = threading.Lock()  # the thread that held it may not exist in the child


_pool = Pool(CAPACITY)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


def clear_cache() -> None:
    """Give back the pooled memory that no array uses, and drop the cached plans, frozen models' too.

    No result changes, and arrays and models stay valid. The next calls are slower, while they plan again.
    """
    caches.clear()
    _pool.release()


def empty(shape: tuple[int, ...], dtype: DTypeLike, like: Array = None) -> Array:
    """Return an uninitialised array in C order, on the device of `like` or else on the CPU."""
    if like is not None and not isinstance(like, np.ndarray):
        return get_array_module(like).empty(shape, dtype)
    size = math.prod(shape) * np.dtype(dtype).itemsize
    if size < SMALLEST or tracemalloc.is_tracing():  # which would not see a pooled array
        return np.empty(shape, dtype)
    return _pool.take(shape, dtype, size)


def zeros(shape: tuple[int, ...], dtype: DTypeLike, like: Array = None) -> Array:
    """Return what `empty` does, filled with zeros."""
    array = empty(shape, dtype, like)
    array.fill(0)
    return array
