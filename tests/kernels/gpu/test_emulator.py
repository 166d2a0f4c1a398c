"""The emulated backend can fail: each test plants a fault and sees it caught."""

import copy

import numpy as np
import pytest

from minilow import cuda
from minilow.kernels.gpu import launcher
from minilow.kernels.gpu.launcher import Kernel
from tests.support.emulator.arrays import Fault

SOURCE = """
KERNEL void shift(const float* x, float* y, int n, int read_at, int write_at) {
    FOR_EACH(i, n) y[i + write_at] = x[i + read_at];
}
KERNEL void reverse(const float* x, float* y, int fault) {
    __shared__ float tile[64];
    const int t = threadIdx.x;
    if (fault == 1 && t == 40) return;
    if (fault != 2 || t != 7) tile[t + (fault == 3)] = x[t];
    if (fault != 4) __syncthreads();
    y[t] = tile[63 - t];
    if (fault == 5 && t % 2) y[t] = __ballot_sync(ALL_LANES, true);
    if (fault == 6) y[0] = t;
    if (fault == 7) y[t] = ((const float4*)(x + 1))->x;
}
"""


@pytest.fixture
def kernel(tmp_path, emulated):
    (tmp_path / "planted.cu").write_text(SOURCE)
    return lambda name: Kernel(tmp_path / "planted.cu", name)


def arrays(n):
    return cuda.to_gpu([np.arange(n, dtype=np.float32), np.zeros(n, np.float32)])


def test_sound_kernels_pass(kernel):
    x, y = arrays(64)
    kernel("reverse")(1, 64, x, y, 0)
    assert y.get().tolist() == list(range(63, -1, -1))
    x, y = arrays(5001)
    kernel("shift").over(5001, x, y, 5001, 0, 0)
    assert y.get().tolist() == list(range(5001))


@pytest.mark.parametrize("n", [64, 33])
@pytest.mark.parametrize("read_at, write_at", [(0, 1), (0, -1), (1, 0), (-1, 0)])
def test_access_out_of_bounds_is_caught(kernel, n, read_at, write_at):
    with pytest.raises(Fault, match="outside every array|uninitialised"):
        kernel("shift").over(n, *arrays(n), n, read_at, write_at)


@pytest.mark.parametrize(
    "fault, message",
    [
        pytest.param(1, "same barrier|same warp", id="return before a barrier"),
        pytest.param(2, "uninitialised", id="uninitialised shared memory"),
        pytest.param(3, "undefined behaviour", id="shared array overrun"),
        pytest.param(4, "order of threads", id="missing barrier"),
        pytest.param(5, "same warp operation", id="divergent ballot"),
        pytest.param(6, "order of threads", id="two writers"),
        pytest.param(7, "undefined behaviour", id="misaligned wide load"),
    ],
)
def test_planted_fault_is_caught(kernel, fault, message):
    with pytest.raises(Fault, match=message):
        kernel("reverse")(1, 64, *arrays(64), fault)


def test_arguments_are_checked_against_the_compiled_types(emulated):
    """Behind the launcher's back, with what CuPy itself would pass on unchecked."""
    code = launcher.source(launcher.FOLDER / "prelude.h") + SOURCE
    reverse = emulated.xp.RawModule(code=code).get_function("reverse")
    x, y = arrays(64)
    for arguments, message in [
        ((x, y, 0), "must be i4, got int64"),
        ((x, y), "takes 3 arguments"),
        ((x.astype(np.float64), y, np.int32(0)), "must be f4, got float64"),
        ((x.get(), y, np.int32(0)), "host and device"),
    ]:
        with pytest.raises(Fault, match=message):
            reverse((1,), (64,), arguments)


@pytest.mark.parametrize(
    "misuse",
    [
        lambda xp, x: x + np.ones(3),
        lambda xp, x: np.ones(3) * x,
        lambda xp, x: x + [1, 2, 3],
        lambda xp, x: np.asarray(x),
        lambda xp, x: xp.sum(np.ones(3)),
        lambda xp, x: xp.concatenate([x, np.ones(3)]),
        lambda xp, x: x.__setitem__(..., np.ones(3)),
        lambda xp, x: x.sum(where=True),
        lambda xp, x: xp.add(x, x, where=True),
        lambda xp, x: xp.take(x, 0, mode="clip"),
        lambda xp, x: range(x.argmax()),
    ],
)
def test_what_cupy_refuses_is_refused(emulated, misuse):
    with pytest.raises(TypeError):
        misuse(emulated.xp, emulated.xp.ones(3))


def test_absent_names_and_other_devices_are_refused(emulated):
    x = emulated.xp.ones(3)
    assert not any([hasattr(emulated.xp, "errstate"), hasattr(x, "setflags"), hasattr(x.flags, "writeable")])
    with pytest.raises(ValueError, match="on device 1"):
        x + cuda.to_gpu(x, 1)
    with pytest.raises(Fault, match="wrap"):
        x[emulated.xp.full(1, 3, np.int32)]


@pytest.mark.parametrize(
    "wait",
    [
        lambda xp, x: x.get(),
        lambda xp, x: float(x.sum()),
        lambda xp, x: int(x[0]),
        lambda xp, x: bool(x.any()),
        lambda xp, x: x[0].item(),
        lambda xp, x: x[x > 0],
        lambda xp, x: x[[0, 1]],
        lambda xp, x: xp.nonzero(x),
        lambda xp, x: xp.asarray([1.0]),
        lambda xp, x: cuda.to_gpu(np.ones(3)),
    ],
)
def test_no_sync_catches_each_wait(emulated, wait):
    x = emulated.xp.ones(3)
    with pytest.raises(Fault, match="wait for the GPU"), emulated.no_sync():
        wait(emulated.xp, x)
    wait(emulated.xp, x)


def test_the_stand_in_rounds_otherwise_than_the_host(emulated):
    x = np.float32([0, 1])
    assert (np.exp(cuda.to_gpu(x)).get().view("u4") ^ np.exp(x).view("u4")).tolist() == [0, 1]
    terms = cuda.to_gpu(np.float32([1e9, -1e9, 1]))
    assert terms.sum().item() == 0 and terms.get().sum() == 1


def test_arrays_behave_as_cupy_s(gpu):
    """On hardware, this checks the stand-in's assumptions."""
    x = gpu.xp.arange(6, dtype=np.float32).reshape(2, 3)
    view = x.T[1:]
    view[0, 1] = 9
    assert x.get()[1, 1] == 9 and view.strides == (4, 12) and view.base is x.base
    assert (x.T + 1).flags.c_contiguous and x.T.astype(np.float64).flags.f_contiguous
    assert x[:, 1].ravel().strides == (12,)
    assert cuda.to_gpu(np.ones((2, 3, 4)).swapaxes(1, 2)).flags.c_contiguous
    assert isinstance(x.sum(), gpu.xp.ndarray) and isinstance(np.exp(x), gpu.xp.ndarray)
    assert (np.float32(2) * x).dtype == np.float32 and copy.deepcopy(x).data.ptr != x.data.ptr
    assert not (cuda.to_gpu(np.float32([1e-40])) > 0).get()[0]
    assert cuda.to_gpu(np.float32([1e20])).astype(np.int32).get()[0] == 2**31 - 1
