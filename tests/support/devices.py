"""The backends of the `gpu` fixture: `emulated`, which always runs, and `cuda`, which needs a device."""

import contextlib
import ctypes
import functools
import importlib.metadata
import os
import sys
from dataclasses import dataclass
from types import ModuleType

import numpy as np
import pytest

from minilow import cuda
from minilow.kernels.gpu import cudnn
from tests.support.emulator import arrays
from tests.support.emulator.build import FOLDER, build
from tests.support.emulator.module import cupy as stand_in

ROUNDING = {2: 4e-3, 4: 2e-5, 8: 1e-11}  # by bytes of a float, as a share of the largest element


@dataclass
class Backend:
    name: str
    xp: ModuleType

    def no_sync(self):
        """Forbid transfers and waits inside a `with` block. Only the emulated backend can see them."""
        return arrays.no_sync() if self.name == "emulated" else contextlib.nullcontext()


def upload(x):
    """Copy a NumPy array to the GPU with its kind of strides: permuted, reversed, broadcast or with gaps."""
    if x.flags.c_contiguous:
        return cuda.to_gpu(x)
    steps = tuple(slice(None, None, -1 if s < 0 else 1) if s else slice(1) for s in x.strides)
    axes = np.argsort([-abs(s) for s in x.strides], kind="stable").tolist()
    core = x[steps].transpose(axes)
    if core.flags.c_contiguous:
        moved = cuda.to_gpu(core)
    elif core.strides[-1] == x.itemsize:
        moved = cuda.to_gpu(np.concatenate([core, core[..., :1]], axis=-1))[..., :-1]
    else:
        moved = cuda.to_gpu(np.repeat(core, 2, axis=-1))[..., ::2]
    moved = moved.transpose(np.argsort(axes).tolist())[steps]
    return moved if moved.shape == x.shape else cuda.get_array_module(moved).broadcast_to(moved, x.shape)


def assert_same(got, expected, name=""):
    """Check a GPU result against the CPU's: integers are equal, and floats equal to within rounding."""
    if expected is None:
        assert got is None, name
        return
    assert cuda.on_gpu(got), f"{name} is not on the GPU"
    assert (got.shape, got.dtype) == (expected.shape, expected.dtype), name
    tolerance = ROUNDING[got.dtype.itemsize] if got.dtype.kind == "f" else 0
    scale = np.abs(expected[np.isfinite(expected)].astype(np.float64)).max(initial=0)
    np.testing.assert_allclose(got.get(), expected, rtol=0, atol=tolerance * scale, err_msg=name)


def emulated_backend(monkeypatch):
    """Put the stand-in in place of CuPy until `monkeypatch` is undone."""
    monkeypatch.setitem(sys.modules, "cupy", stand_in)
    monkeypatch.setattr(arrays.state, "device", 0)
    monkeypatch.setattr(cudnn, "_library", lambda: None)  # the real one cannot read the stand-in's arrays
    return Backend("emulated", stand_in)


def cuda_backend(monkeypatch):
    """Return real CuPy. Without a device, skip the test, or fail it if MINILOW_REQUIRE_GPU is 1."""
    if reason := _why_no_device():
        (pytest.fail if os.environ.get("MINILOW_REQUIRE_GPU") == "1" else pytest.skip)(reason)
    monkeypatch.delenv("CUPY_TF32", raising=False)
    return Backend("cuda", cuda.load_cupy())


@functools.cache
def _why_no_device():
    try:
        ctypes.CDLL("libcuda.so.1")  # far quicker than importing CuPy
        cuda.gpu_number()
    except OSError:
        return "no GPU: there is no NVIDIA driver"
    except (ImportError, RuntimeError, ValueError) as error:
        return f"no GPU: {error}"
    return None


class CudnnShim:
    """Real cuDNN descriptors with convolutions on the CPU. Its items are the variables of shim.cpp."""

    def __init__(self, monkeypatch):
        library = _shim_library()
        monkeypatch.setattr(cudnn, "_library", lambda: library)
        self._dll = library._dll
        for name in (
            "refused_algorithms",
            "refuses_nhwc",
            "first_workspace_mib",
            "convolutions",
            "nhwc_convolutions",
        ):
            self[name] = 0

    def __getitem__(self, name):
        return ctypes.c_int.in_dll(self._dll, name).value

    def __setitem__(self, name, value):
        ctypes.c_int.in_dll(self._dll, name).value = value


@functools.cache
def _shim_library():
    wheels = [
        wheel for n in (13, 12) for wheel in importlib.metadata.distributions(name=f"nvidia-cudnn-cu{n}")
    ]
    if not wheels:
        missing("cuDNN's wheel")
    files = {file.name: file.locate() for file in wheels[0].files}
    library, folder = files["libcudnn.so.9"], FOLDER / "cudnn"
    flags = (f"-I{folder}", f"-I{files['cudnn.h'].parent}", "-Wl,-Bsymbolic", f"-Wl,-rpath,{library.parent}")
    source = f"// cuDNN {wheels[0].version}\n{(folder / 'shim.cpp').read_text()}"
    return cudnn._Library(build(source, *flags, str(library)))


def missing(what):
    """Skip a check that needs a package which is not installed; in CI, fail."""
    (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(f"{what} is not installed")
