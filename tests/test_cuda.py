"""Each way of not having the right GPU gets one line that says what to do."""

import sys

import numpy as np
import pytest

from minilow import Link, Parameter, Variable, cuda
from minilow.kernels import gpu as kernels
from tests.support import devices

X = np.ones(3, np.float32)
REQUESTS = [
    lambda: cuda.to_gpu(X),
    lambda: Variable(X).to_device(0),
    lambda: Link().to_gpu(),
    kernels.describe,
]


def one_line(pattern):
    return rf"\A[^\n]*{pattern}[^\n]*\Z"


@pytest.mark.parametrize("ask", REQUESTS)
def test_no_cupy(monkeypatch, ask):
    monkeypatch.setitem(sys.modules, "cupy", None)
    with pytest.raises(ImportError, match=one_line("needs cupy: install minilow's 'cuda13' extra")):
        ask()


@pytest.mark.parametrize("ask", REQUESTS)
def test_no_driver(emulated, monkeypatch, ask):
    monkeypatch.setattr(emulated.xp.cuda.runtime, "driverGetVersion", lambda: 0)
    with pytest.raises(RuntimeError, match=one_line("no NVIDIA driver was found: install one")):
        ask()


@pytest.mark.parametrize("ask", REQUESTS)
def test_no_device(emulated, monkeypatch, ask):
    def count():
        raise RuntimeError("cudaErrorNoDevice: no CUDA-capable device is detected")

    monkeypatch.setattr(emulated.xp.cuda.runtime, "getDeviceCount", count)
    with pytest.raises(RuntimeError, match=one_line("no usable GPU .*NoDevice.* check nvidia-smi")):
        ask()


@pytest.mark.parametrize("device", [99, "@cupy:99", "gpu", 0.0, True])
def test_wrong_device_changes_nothing(gpu, device):
    link = Link()
    link.W = Parameter(X)
    with pytest.raises(ValueError, match=one_line(f"device must be .* got {device!r}")):
        link.to_device(device)
    assert link.W.array is X and link.xp is np


def test_mixed_devices(gpu):
    with pytest.raises(TypeError, match=one_line(r"one device, got \(CPU, GPU 0\).*to_gpu\(\)")):
        Variable(X) + Variable(cuda.to_gpu(X))
    with pytest.raises(TypeError, match=one_line("grad needs its inputs on one device")):
        Variable(cuda.to_gpu(X)).grad = X


def test_a_missing_gpu_or_package_fails_where_it_is_required(monkeypatch):
    monkeypatch.setattr(devices, "_why_no_device", lambda: "no GPU")
    for name, value, ask in [
        ("MINILOW_REQUIRE_GPU", "1", lambda: devices.cuda_backend(monkeypatch)),
        ("CI", "true", lambda: devices.missing("CuPy")),
    ]:
        monkeypatch.delenv(name, raising=False)
        with pytest.raises(pytest.skip.Exception):
            ask()
        monkeypatch.setenv(name, value)
        with pytest.raises(pytest.fail.Exception):
            ask()
