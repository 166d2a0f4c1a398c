"""The region that large arrays come from."""

import gc
import mmap
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from numpy._core.multiarray import get_handler_name

from minilow.kernels.device import memory
from minilow.kernels.device.dispatch import cpu

pytestmark = pytest.mark.skipif(cpu().native is None, reason="needs the native module")
MIB = 1 << 20
full, zeros, empty = map(memory.recycling, (np.full, np.zeros, np.empty))


def test_a_freed_array_gives_its_place_to_the_next():
    first = full(MIB, 7, np.uint8)
    address = first.ctypes.data
    assert first.flags.owndata and address % 64 == 0 and get_handler_name(first) == "minilow"
    del first
    second = zeros(MIB, np.uint8)
    assert second.ctypes.data == address and not second.any()


def test_the_usual_allocator_returns_after_nested_calls_and_errors():
    before = get_handler_name()

    @memory.recycling
    def outer():
        empty(1)
        raise KeyError(get_handler_name())

    with pytest.raises(KeyError, match="minilow"):
        outer()
    assert get_handler_name() == before != "minilow"


def test_arrays_keep_their_values_while_others_come_and_go_in_several_threads():
    def churn(seed):
        rng, held = np.random.default_rng(seed), {}
        for value in range(1, 120):
            held[rng.integers(8)] = value, full(rng.integers(MIB // 16, 3 * MIB), value, np.uint8)
            if value % 20 == 0:
                memory.release()
                assert all((array == expected).all() for expected, array in held.values())

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(churn, range(2)))


def test_what_does_not_fit_is_allocated_as_usual():
    arrays = [empty(size * MIB, np.uint8) for size in (50, 50, 50, 200)]
    for value, array in enumerate(arrays):
        array[[0, -1]] = value
    assert [tuple(array[[0, -1]]) for array in arrays] == [(value, value) for value in range(4)]
    with pytest.raises(MemoryError):
        empty(1 << 60, np.uint8)


@pytest.mark.parametrize("size", [10, 2 * MIB])
def test_an_array_can_be_resized(size):
    array = full(MIB, 7, np.uint8)
    array.resize(size, refcheck=False)
    assert (array[:MIB] == 7).all() and not array[MIB:].any()


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_full_collection_returns_the_idle_pages():
    def resident():
        return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE

    gc.collect()
    full(40 * MIB, 7, np.uint8)
    kept = resident()
    gc.collect()
    assert kept - resident() > 30 * MIB


def test_pythons_own_collections_leave_pages_that_are_in_use(monkeypatch):
    releases, collections = [], gc.get_stats()[2]["collections"]
    monkeypatch.setattr(memory, "release", lambda: releases.append(None))
    monkeypatch.setattr(gc, "get_count", lambda: (10**6, 0, 0))  # as when Python starts one
    for used in (True, True, False):
        if used:
            empty(MIB, np.uint8)
        gc.collect()
        assert bool(releases) != used
    assert gc.get_stats()[2]["collections"] == collections + 3
