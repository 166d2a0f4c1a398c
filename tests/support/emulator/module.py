"""The module that the emulated backend puts in place of `cupy`."""

from types import ModuleType, SimpleNamespace

import numpy as np

from tests.support.emulator import arrays, names
from tests.support.emulator.kernels import RawModule


def _absent(name):
    raise AttributeError(f"the stand-in for cupy has no {name}: if CuPy has, add it to emulator/names.py")


def _asnumpy(a):
    return a.get() if isinstance(a, arrays.ndarray) else np.asarray(a)


_stream = SimpleNamespace(ptr=0, synchronize=lambda: arrays.synchronise("synchronize()"))

cupy = ModuleType("cupy")
vars(cupy).update(
    arrays.FUNCTIONS,
    **{name: getattr(np, name) for name in names.SHARED},
    __getattr__=_absent,
    __version__="14.0.0+emulated",
    ndarray=arrays.ndarray,
    asnumpy=_asnumpy,
    RawModule=RawModule,
    linalg=SimpleNamespace(norm=arrays.function("norm", np.linalg.norm)),
    lib=SimpleNamespace(
        stride_tricks=SimpleNamespace(
            sliding_window_view=arrays.function("window", np.lib.stride_tricks.sliding_window_view)
        )
    ),
    cuda=SimpleNamespace(
        Device=arrays.Device,
        get_current_stream=lambda: _stream,
        runtime=SimpleNamespace(
            driverGetVersion=lambda: 13000,
            getDevice=lambda: arrays.state.device,
            getDeviceCount=lambda: arrays.DEVICE_COUNT,
            getDeviceProperties=lambda device: {"name": b"emulated GPU"},
            deviceSynchronize=_stream.synchronize,
        ),
    ),
)
