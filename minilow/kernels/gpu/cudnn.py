"""Convolution by cuDNN 9, through ctypes, because CuPy no longer binds it.

Arrays are NCHW-shaped, with any strides. Each function returns None if cuDNN has no permitted algorithm for
its arguments whose workspace fits. Only the GEMM-like algorithms are permitted: FFT and Winograd would spoil
exact integer sums.
"""

import contextlib
import ctypes
import functools
import importlib
import importlib.metadata
import math
import threading
import weakref
from collections.abc import Iterator
from ctypes import byref, c_char_p, c_double, c_float, c_int, c_size_t, c_void_p
from typing import Any

from minilow import cuda
from minilow.cuda import Array
from minilow.kernels.gpu.launcher import contiguous
from minilow.kernels.layout import channels_first, channels_last
from minilow.kernels.window import Window

Shape = tuple[int, ...]

_NAME = "libcudnn.so.9"
_FLOAT, _DOUBLE, _HALF = 0, 1, 2
_DATA_TYPES = {"f": _FLOAT, "d": _DOUBLE, "e": _HALF}
_NCHW, _NHWC = 0, 1
_CROSS_CORRELATION = 1
_FMA_MATH = 3  # the default would round float32 operands to TF32
_ALGORITHMS = (1, 0)  # backward, 0 is not deterministic
_NOT_SUPPORTED = range(3000, 4000)
_MOST_ELEMENTS = 2**31 - 1
_MOST_WORKSPACE = 2**30  # bytes

# The descriptors of each operation: two inputs and an output.
_OPERATIONS = {
    "Forward": ("Tensor", "Filter", "Tensor"),
    "BackwardData": ("Filter", "Tensor", "Tensor"),
    "BackwardFilter": ("Tensor", "Tensor", "Filter"),
}
_KINDS = ("Tensor", "Filter", "Convolution")
_ARGUMENT_TYPES: dict[str, list[Any]] = {
    "Create": [c_void_p],
    "Destroy": [c_void_p],
    "SetStream": [c_void_p, c_void_p],
    "GetLastErrorString": [c_char_p, c_size_t],
    "SetTensor4dDescriptor": [c_void_p, *[c_int] * 6],
    "SetFilter4dDescriptor": [c_void_p, *[c_int] * 6],
    "SetConvolution2dDescriptor": [c_void_p, *[c_int] * 8],
    "SetConvolutionGroupCount": [c_void_p, c_int],
    "SetConvolutionMathType": [c_void_p, c_int],
    **{f"{verb}{kind}Descriptor": [c_void_p] for verb in ("Create", "Destroy") for kind in _KINDS},
    **{f"GetConvolution{name}WorkspaceSize": [*[c_void_p] * 5, c_int, c_void_p] for name in _OPERATIONS},
    **{
        f"Convolution{name}": [*[c_void_p] * 7, c_int, c_void_p, c_size_t, *[c_void_p] * 3]
        for name in _OPERATIONS
    },
}


class _NotSupported(RuntimeError):
    pass


class _Library:
    def __init__(self, path: str) -> None:
        self._dll = ctypes.CDLL(path)
        self._dll.cudnnGetVersion.restype = c_size_t
        self.version = self._dll.cudnnGetVersion()
        for name, types in _ARGUMENT_TYPES.items():
            getattr(self._dll, f"cudnn{name}").argtypes = types
        self._thread = threading.local()

    def call(self, name: str, *arguments: Any) -> None:
        if status := getattr(self._dll, f"cudnn{name}")(*arguments):
            text = ctypes.create_string_buffer(512)
            self._dll.cudnnGetLastErrorString(text, len(text))
            raise (_NotSupported if status in _NOT_SUPPORTED else RuntimeError)(
                f"cudnn{name} failed with status {status} ({' '.join(text.value.decode().split())}): "
                "using_config('use_cudnn', 'never') avoids cuDNN"
            )

    def handle(self, cupy: Any) -> c_void_p:
        """Return the handle of this thread and the current device, set to the current stream."""
        handles = vars(self._thread)
        key = str(cupy.cuda.runtime.getDevice())
        if key not in handles:
            handles[key] = _Handle(self)
        self.call("SetStream", handles[key].pointer, cupy.cuda.get_current_stream().ptr)
        return handles[key].pointer

    def descriptor(self, stack: contextlib.ExitStack, kind: str) -> c_void_p:
        """Return a new descriptor, which is destroyed with `stack`."""
        descriptor = c_void_p()
        self.call(f"Create{kind}Descriptor", byref(descriptor))
        stack.callback(self.call, f"Destroy{kind}Descriptor", descriptor)
        return descriptor


class _Handle:
    """A cuDNN handle that is destroyed when its thread ends."""

    def __init__(self, library: _Library) -> None:
        self.pointer = c_void_p()
        library.call("Create", byref(self.pointer))
        weakref.finalize(self, library.call, "Destroy", self.pointer).atexit = False


def _locations() -> Iterator[str]:
    with contextlib.suppress(Exception):  # older versions of pathfinder do not know cuDNN, and raise
        yield importlib.import_module("cuda.pathfinder").load_nvidia_dynamic_lib("cudnn").abs_path
    for wheel in ("nvidia-cudnn-cu13", "nvidia-cudnn-cu12"):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            yield from (str(f.locate()) for f in importlib.metadata.files(wheel) or () if f.name == _NAME)
    yield _NAME


@functools.cache
def _library() -> _Library | None:
    for path in _locations():
        with contextlib.suppress(OSError, AttributeError):  # absent, or without the functions
            if (library := _Library(path)).version // 10000 == 9:
                return library
    return None


def available() -> bool:
    """Return whether cuDNN 9 is installed."""
    return _library() is not None


def forward(x: Array, W: Array, window: Window, groups: int) -> Array:
    """Return the cross-correlation of x (B, C, H, W) with W (K, C/groups, kh, kw)."""
    axes = zip(x.shape[2:], W.shape[2:], window.stride, window.pad, window.dilate)
    size = [(n + 2 * pad - dilate * (k - 1) - 1) // stride + 1 for n, k, stride, pad, dilate in axes]
    return _convolve("Forward", x, W, (len(x), len(W), *size), window, groups)


def backward_data(g: Array, W: Array, x_shape: Shape, window: Window, groups: int) -> Array:
    """Return the gradient of x, given the gradient g of `forward`'s result."""
    return _convolve("BackwardData", W, g, x_shape, window, groups)


def backward_filter(g: Array, x: Array, W_shape: Shape, window: Window, groups: int) -> Array:
    """Return the gradient of W, given the gradient g of `forward`'s result."""
    return _convolve("BackwardFilter", x, g, W_shape, window, groups)


def _convolve(operation: str, a: Array, b: Array, shape: Shape, window: Window, groups: int) -> Array:
    if cuda.common_device("cuDNN", (a, b)) == cuda.CPU:
        raise TypeError("cuDNN needs GPU arrays: move them with to_gpu()")
    if a.dtype != b.dtype or a.dtype.char not in _DATA_TYPES:
        raise TypeError(f"cuDNN needs operands of one floating-point dtype, got {a.dtype} and {b.dtype}")
    library = _library()
    if library is None or not all(0 < n <= _MOST_ELEMENTS for n in (a.size, b.size, math.prod(shape))):
        return None
    image = b if operation == "BackwardData" else a
    # Channels-last images stay so if cuDNN can, which saves transposing them there and back.
    layouts = (_NHWC, _NCHW) if channels_last(image).flags.c_contiguous else (_NCHW,)
    with a.device:
        for layout in layouts:
            if (out := _run(library, operation, layout, a, b, shape, window, groups)) is not None:
                return out
    return None


def _run(
    library: _Library,
    operation: str,
    layout: int,
    a: Array,
    b: Array,
    shape: Shape,
    window: Window,
    groups: int,
) -> Array:
    cupy = cuda.get_array_module(a)
    if layout == _NHWC:
        a, b = (channels_first(x) for x in contiguous(channels_last(a), channels_last(b)))
        out = channels_first(cupy.empty((shape[0], *shape[2:], shape[1]), a.dtype))
    else:
        (a, b), out = contiguous(a, b), cupy.empty(shape, a.dtype)
    data_type = _DATA_TYPES[a.dtype.char]
    number = c_double if data_type == _DOUBLE else c_float
    one, zero, size = number(1), number(0), c_size_t()
    handle = library.handle(cupy)
    with contextlib.ExitStack() as stack:
        descriptors = [library.descriptor(stack, kind) for kind in _OPERATIONS[operation]]
        for descriptor, kind, array in zip(descriptors, _OPERATIONS[operation], (a, b, out)):
            settings = (layout, data_type) if kind == "Tensor" else (data_type, layout)
            library.call(f"Set{kind}4dDescriptor", descriptor, *settings, *array.shape)
        a_desc, b_desc, out_desc = descriptors
        conv = library.descriptor(stack, "Convolution")
        geometry = (*window.pad, *window.stride, *window.dilate, _CROSS_CORRELATION)
        library.call(
            "SetConvolution2dDescriptor", conv, *geometry, _DOUBLE if data_type == _DOUBLE else _FLOAT
        )
        library.call("SetConvolutionGroupCount", conv, groups)
        if data_type == _FLOAT:
            library.call("SetConvolutionMathType", conv, _FMA_MATH)
        for algorithm in _ALGORITHMS:
            with contextlib.suppress(_NotSupported, MemoryError):  # CuPy's OutOfMemoryError is one
                problem = (a_desc, b_desc, conv, out_desc, algorithm)
                library.call(f"GetConvolution{operation}WorkspaceSize", handle, *problem, byref(size))
                if size.value > _MOST_WORKSPACE:
                    continue
                workspace = cupy.empty(size.value, "uint8")
                inputs = (byref(one), a_desc, a.data.ptr, b_desc, b.data.ptr)
                method = (conv, algorithm, workspace.data.ptr, size)
                output = (byref(zero), out_desc, out.data.ptr)
                library.call(f"Convolution{operation}", handle, *inputs, *method, *output)
                return out
    return None
