import gc

import pytest

import minilow
from minilow.kernels.gpu import cudnn
from tests.support import devices, families


def pytest_collection_finish():
    """Spare every later garbage collection the walk through pytest's own objects."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def seeded():
    minilow.random.seed(0)


@pytest.fixture(params=["emulated", pytest.param("cuda", marks=pytest.mark.cuda)])
def gpu(request, monkeypatch):
    """Run the test on each GPU backend. It has `name`, `xp` (the CuPy module) and `no_sync()`."""
    return (devices.cuda_backend if request.param == "cuda" else devices.emulated_backend)(monkeypatch)


@pytest.fixture
def emulated(monkeypatch):
    """The emulated backend alone."""
    return devices.emulated_backend(monkeypatch)


@pytest.fixture
def gpu_with_cudnn(gpu, monkeypatch):
    """`gpu`, with cuDNN: the real one on a device, else its descriptors behind a shim."""
    if gpu.name == "emulated":
        devices.CudnnShim(monkeypatch)
    elif not cudnn.available():
        devices.missing("cuDNN 9")
    return gpu


@pytest.fixture(params=["cpu", "emulated", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request, monkeypatch):
    """Run the test on the CPU and on each GPU backend; the value is the device's number."""
    if request.param == "cpu":
        return -1
    (devices.cuda_backend if request.param == "cuda" else devices.emulated_backend)(monkeypatch)
    return 0


@pytest.fixture(params=minilow.kernels.info()["available"])
def family(request):
    """Run the test on each CPU kernel family, the NumPy reference included."""
    with families.using(request.param):
        yield request.param
