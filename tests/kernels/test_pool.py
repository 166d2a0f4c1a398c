"""The pool that large results come from, and `clear_cache`."""

import gc
import mmap
import os
import signal
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from numpy._core.multiarray import get_handler_name

import minilow
import minilow.functions as F
import minilow.links as L
import minilow.quantizers as Q
from minilow import Precision, Variable, inference
from minilow.kernels.device import memory, uploads
from minilow.kernels.device.dispatch import cpu
from minilow.kernels.window import Window

pytestmark = pytest.mark.skipif(cpu().native is None, reason="the pool is native")
MIB = 1 << 20


def full(size, value):
    array = memory.empty((size,), np.uint8)
    array.fill(value)
    return array


def is_pooled(array):
    while isinstance(array, np.ndarray):
        array = array.base
    return type(array).__name__ == "PyCapsule"


def blocks_in_use():
    gc.collect()
    return cpu().native.release_pool()


def test_a_freed_array_gives_its_place_to_the_next():
    first = full(MIB, 7)
    address = first.ctypes.data
    assert is_pooled(first) and address % 64 == 0
    del first
    second = memory.zeros((MIB,), np.uint8)
    assert second.ctypes.data == address and not second.any()


@pytest.mark.parametrize(
    "view", [lambda x: x[8:].reshape(2, -1).T, memoryview, np.lib.stride_tricks.as_strided, np.frombuffer]
)
def test_a_view_keeps_the_place(view):
    kept = view(full(MIB, 7))
    full(MIB, 8)
    minilow.clear_cache()
    assert set(np.asarray(kept).tobytes()) == {7}


def test_arrays_keep_their_values_while_others_come_and_go_in_several_threads():
    before = blocks_in_use()

    def churn(seed):
        rng, held = np.random.default_rng(seed), {}
        for value in range(1, 120):
            held[rng.integers(8)] = value, full(int(rng.integers(MIB // 16, 3 * MIB)), value)
            if value % 20 == 0:
                minilow.clear_cache()
                assert all((array == expected).all() for expected, array in held.values())

    with ThreadPoolExecutor(3) as threads:
        list(threads.map(churn, range(3)))
    assert blocks_in_use() <= before


def test_what_does_not_fit_is_allocated_as_usual():
    arrays = [memory.empty((size * MIB,), np.uint8) for size in (180, 180, 180, 600)]
    assert [is_pooled(array) for array in arrays] == [True, True, False, False]
    with pytest.raises(MemoryError):
        memory.empty((1 << 60,), np.uint8)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_system_that_gives_no_addresses_leaves_it_all_to_numpy():
    code = """
import resource
from minilow.kernels.device import memory
limit = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize() + (256 << 20)
resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
assert memory.empty((1 << 20,), "u1").flags.owndata
"""
    subprocess.run([sys.executable, "-c", code], check=True)


def test_a_users_arrays_never_come_from_the_pool():
    made = []

    class Own(Q.Quantizer):
        def quantize(self, x):
            made.append((x + 1, get_handler_name()))
            return x

    x = np.ones((512, 512), np.float32)
    assert is_pooled(F.linear(x, x, precision=Precision(Own())).array)
    assert [(array.flags.owndata, name) for array, name in made] == [(True, "default_allocator")]


def test_pooled_gradients_are_not_taken_for_views_of_one_array():
    a, b = (Variable(np.ones((512, 512), np.float32)) for _ in range(2))
    F.sum(F.relu(a) + F.relu(b)).backward()
    assert is_pooled(a.grad) and is_pooled(b.grad) and not np.shares_memory(a.grad, b.grad)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_has_its_own_copy():
    array = full(MIB, 7)
    if (child := os.fork()) == 0:
        try:
            signal.alarm(10)
            array.fill(8)
            os._exit(int(not is_pooled(full(MIB, 9))))
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0 and (array == 7).all()


def test_ctrl_c_at_any_moment_leaves_nothing_behind():
    """In its own process, since the test runner may have a use for the timer."""
    code = """
import signal, numpy as np, minilow, minilow.functions as F
from numpy._core.multiarray import get_handler_name
from minilow.kernels.device import memory
signal.signal(signal.SIGALRM, signal.default_int_handler)
x, held = np.ones((64, 512), "f"), []
for trial in range(2000):
    try:
        signal.setitimer(signal.ITIMER_REAL, 1e-5 + trial % 200 * 1e-6)
        while True:
            F.relu(x) if trial % 2 else memory.empty((1 << 17,), "u1")
    except KeyboardInterrupt:
        held = [*held[-3:], F.relu(x * trial).array]
    assert get_handler_name() == "default_allocator" and np.empty(1 << 20).flags.owndata
    assert all((y == value).all() for value, y in zip(range(trial, 0, -1), held[::-1]))
del held
minilow.clear_cache()
assert memory.cpu().native.release_pool() == 0
"""
    subprocess.run([sys.executable, "-c", code], check=True, timeout=120)


def test_importing_and_training_install_no_callback_and_no_import_hook():
    code = """
import gc, sys, numpy as np, tqdm
hooks = lambda: (*gc.callbacks, *sys.meta_path, *sys.path_hooks, __import__)
before = hooks()
import minilow
minilow.functions.relu(np.ones(1 << 20, "f"))
assert hooks() == before
"""
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_clear_cache_returns_the_idle_pages():
    def resident():
        return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE

    full(40 * MIB, 7)
    kept = resident()
    minilow.clear_cache()
    assert kept - resident() > 30 * MIB


def test_clear_cache_drops_plans_and_changes_no_result():
    model = minilow.Sequential(L.BinaryConvolution2D(3, 40, 3, pad=1), L.Linear(40 * 36, 2))
    x = np.random.default_rng(0).standard_normal((2, 3, 6, 6), np.float32)
    frozen = inference.freeze(model, x)
    before = model(x).array, frozen(x)
    kept = [Window.make((6, 6), 3, 1, 1), frozen._last[1], *frozen._compiler().arenas]
    kept = [weakref.ref(each) for each in kept]
    minilow.clear_cache()
    gc.collect()
    assert not any(reference() for reference in kept) and not uploads.tables.kept
    np.testing.assert_array_equal((model(x).array, frozen(x)), before)
