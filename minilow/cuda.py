"""Arrays on the CPU (NumPy) and on a GPU (CuPy). CuPy is imported only when a GPU is asked for."""

import contextlib
import functools
import numbers
import re
import sys
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, TypeVar, cast

import numpy as np

from minilow.utils.arguments import import_extra
from minilow.utils.arrays import plain

__all__ = ["get_array_module", "to_cpu", "to_gpu"]

Array: TypeAlias = Any  # a NumPy or CuPy array
CPU = -1  # the device number of the host, as in Chainer
CallableT = TypeVar("CallableT", bound=Callable[..., Any])


def on_gpu(value: object) -> bool:
    """Return whether `value` is a CuPy array."""
    cupy = sys.modules.get("cupy")
    return cupy is not None and isinstance(value, cupy.ndarray)


def is_array(value: object) -> bool:
    """Return whether `value` is a NumPy or CuPy array."""
    return isinstance(value, np.ndarray) or on_gpu(value)


def device_of(array: Array) -> int:
    """Return the number of the GPU that holds `array`, or -1 for the CPU."""
    return array.device.id if on_gpu(array) else CPU


def get_array_module(*args: Any) -> Any:
    """Return `cupy` if any argument is a CuPy array or a Variable that holds one, else `numpy`."""
    for value in args:
        if type(value) is not np.ndarray and on_gpu(getattr(value, "array", value)):
            return sys.modules["cupy"]
    return np


def common_device(owner: str, arrays: Sequence[Array]) -> int:
    """Return the one device that holds all of `arrays`; `owner` names the caller in the error."""
    if "cupy" not in sys.modules:
        return CPU
    devices = [device_of(array) for array in arrays]
    if len(set(devices)) > 1:
        places = ", ".join("CPU" if device == CPU else f"GPU {device}" for device in devices)
        raise TypeError(
            f"{owner} needs its inputs on one device, got ({places}): "
            "move the model and the data with to_gpu() or to_cpu()"
        )
    return devices[0] if devices else CPU


def using_device(number: int) -> contextlib.AbstractContextManager[Any]:
    """Make GPU `number` the current one inside a `with` block; for the CPU (-1), do nothing."""
    return contextlib.nullcontext() if number < 0 else sys.modules["cupy"].cuda.Device(number)


def on_device_of_arguments(function: CallableT) -> CallableT:
    """Decorate a function to run with the GPU of its first GPU array, Variable or operand as the current one.

    CuPy works on the current device. Functions, links and optimisers select theirs; this is for the rest.
    """

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        if "cupy" in sys.modules:
            for value in (*args, *kwargs.values()):
                value = value[0] if type(value) in (list, tuple) and value else value
                if on_gpu(array := getattr(value, "array", getattr(value, "like", value))):
                    with array.device:
                        return function(*args, **kwargs)
        return function(*args, **kwargs)

    return cast(CallableT, call)


def assign(target: Array, source: Array) -> None:
    """Write the values of `source` into `target`, wherever each of them is."""
    with using_device(device := device_of(target)):
        target[...] = to_device(device, source)


def load_cupy() -> Any:
    """Import CuPy and check that it has a driver to talk to."""
    cupy = import_extra("cupy", "cuda13", "the GPU backend (use 'cuda12' with a CUDA 12 driver)")
    if cupy.cuda.runtime.driverGetVersion() == 0:
        raise RuntimeError("no NVIDIA driver was found: install one, or stay on the CPU (device -1)")
    return cupy


def gpu_number(device: Any = None) -> int:
    """Return the checked number of a GPU; None means the current one."""
    cupy = load_cupy()
    try:
        count = cupy.cuda.runtime.getDeviceCount()
    except RuntimeError as error:
        raise RuntimeError(f"no usable GPU ({error}): check nvidia-smi, or stay on the CPU") from None
    number = cupy.cuda.runtime.getDevice() if device is None else _parse(device)
    if not 0 <= number < count:
        raise ValueError(f"device must be a GPU number from 0 to {count - 1}, got {device!r}")
    return number


def device_number(device: Any) -> int:
    """Return the checked number of a device: a negative number or '@numpy', or n or '@cupy:n'."""
    return CPU if _parse(device) < 0 else gpu_number(device)


def _parse(device: Any) -> int:
    device = getattr(device, "id", device)
    if isinstance(device, numbers.Integral) and not isinstance(device, bool):
        return int(device)
    if device == "@numpy":
        return CPU
    if isinstance(device, str) and (match := re.fullmatch(r"@cupy:(\d+)|(-?\d+)", device)):
        return int(match[1] or match[2])
    raise ValueError(f"device must be -1 or '@numpy' (CPU), or n or '@cupy:n' (GPU n), got {device!r}")


def to_device(device: Any, array: Array) -> Array:
    """Return `array` on `device`, without a copy if it is there already."""
    return to_cpu(array) if _parse(device) < 0 else to_gpu(array, device)


def to_cpu(array: Array) -> Array:
    """Return `array` as a NumPy array; one that is on the CPU already is returned as it is.

    None stays None, and a list or tuple is moved element by element.
    """
    if isinstance(array, (list, tuple)):
        return type(array)(to_cpu(item) for item in array)
    if on_gpu(array):
        return array.get()
    return None if array is None else _host_array(array)


def to_gpu(array: Array, device: Any = None) -> Array:
    """Return `array` as a CuPy array on GPU `device`, by default the current one.

    None stays None, and a list or tuple is moved element by element.
    """
    number = gpu_number(device)
    if isinstance(array, (list, tuple)):
        return type(array)(to_gpu(item, number) for item in array)
    if array is None or device_of(array) == number:
        return array
    cupy = sys.modules["cupy"]
    with cupy.cuda.Device(number):
        return array.copy() if on_gpu(array) else cupy.asarray(plain(_host_array(array)))


def _host_array(array: Any) -> np.ndarray:
    if not isinstance(array, (np.ndarray, np.generic)):
        raise TypeError(f"array must be a NumPy or CuPy array, got {type(array).__name__}")
    return np.asarray(array)
