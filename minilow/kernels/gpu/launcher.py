"""The one way to start a CUDA kernel.

CuPy passes whatever it is given, so every argument is checked here against the kernel's declaration, which is
read from its source:

    // scale.cu
    KERNEL void scale(const float* x, float* y, i64 n, float factor) { FOR_EACH(i, n) y[i] = x[i] * factor; }

    Kernel("scale.cu", "scale").over(x.size, x, y, x.size, 0.5)

A pointer takes a C-contiguous GPU array of its exact type, or None if it is marked `OPTIONAL`. If a `Strides`
parameter follows it, the array may have any strides, and the launcher fills that parameter in. A struct of
scalars takes a sequence of its fields. prelude.h is put before every file.
"""

from __future__ import annotations

import functools
import math
import numbers
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from minilow import cuda

FOLDER = Path(__file__).parent
OPTIONS = ("--std=c++17", "--fmad=false")  # a fused multiply-add would round differently from the CPU
BLOCK = 256

_BLOCKS_PER_PROCESSOR = 16
_GRID_LIMITS = (2**31 - 1, 65535, 65535)
_BLOCK_LIMIT = 1024
_STRIDES = np.dtype("i8, i8, i8, i8, i8")
_SCALARS = {
    "bool": "?",
    "i8": "i1",
    "u8": "u1",
    "i16": "i2",
    "u16": "u2",
    "int": "i4",
    "i32": "i4",
    "unsigned": "u4",
    "u32": "u4",
    "i64": "i8",
    "u64": "u8",
    "float": "f4",
    "double": "f8",
}


class KernelParameter(NamedTuple):
    name: str
    dtype: np.dtype
    pointer: bool
    optional: bool
    strided: bool = False


class Kernel:
    """The kernel `name` of a .cu file, whose path is relative to this folder. It is compiled at first use."""

    def __init__(self, file: str | Path, name: str) -> None:
        self.path, self.name = FOLDER / file, name

    @functools.cached_property
    def parameters(self) -> list[KernelParameter]:
        """The declared parameters."""
        declaration = re.search(rf"KERNEL[^;{{]*?\b{self.name}\(([^)]*)\)\s*{{", _code(self.path))
        if declaration is None:
            raise ValueError(f"{self.path.name} has no kernel named {self.name}")
        parameters: list[KernelParameter] = []
        for text in declaration[1].split(","):
            *_, type_name, name = re.findall(r"\w+", text.replace("__restrict__", ""))
            if type_name == "Strides":
                parameters[-1] = parameters[-1]._replace(strided=True)
            else:
                dtype = _dtype(self.path, type_name)
                parameters.append(
                    KernelParameter(f"{self.name}: {name}", dtype, "*" in text, "OPTIONAL" in text)
                )
        return parameters

    def over(self, threads: int, *arguments: Any) -> None:
        """Launch a kernel that strides over `threads` items with `FOR_EACH`.

        With `FOR_EACH_QUAD` a thread takes four items, and with `FOR_EACH_WARP` an item takes 32 threads.
        """
        self(grid_for(threads), BLOCK, *arguments)

    def __call__(self, grid: int | Sequence[int], block: int | Sequence[int], *arguments: Any) -> None:
        """Launch on the device that holds the arrays. An empty grid launches nothing."""
        if len(arguments) != len(self.parameters):
            raise TypeError(f"{self.name} takes {len(self.parameters)} arguments, got {len(arguments)}")
        values, arrays = [], []
        for parameter, value in zip(self.parameters, arguments):
            if not parameter.pointer:
                value = _by_value(parameter.name, value, parameter.dtype)
            elif value is not None or not parameter.optional:
                _check_array(parameter, value)
                arrays.append(value)
            values.append(value)
            if parameter.strided:
                values.append(_strides(value))
        device = cuda.common_device(self.name, arrays)
        grid, block = self._dimensions(grid, block)
        if 0 not in grid:
            cupy = sys.modules["cupy"]
            with cupy.cuda.Device(device):
                _function(cupy, self.path, self.name)(grid, block, tuple(values))

    def _dimensions(self, grid: Any, block: Any) -> tuple[tuple[int, ...], tuple[int, ...]]:
        grid, block = (tuple(x) if isinstance(x, (tuple, list)) else (x,) for x in (grid, block))
        if len(grid) > 3 or not all(0 <= n <= limit for n, limit in zip(grid, _GRID_LIMITS)):
            raise ValueError(f"{self.name}: the grid must be within {_GRID_LIMITS}, got {grid}")
        if len(block) > 3 or min(block) < 1 or math.prod(block) > _BLOCK_LIMIT:
            raise ValueError(f"{self.name}: a block must have 1 to {_BLOCK_LIMIT} threads, got {block}")
        return grid, block


def contiguous(*arrays: Any) -> list[Any]:
    """Return input arrays in C order, copying only those that are not. None stays None."""
    return [x if x is None or x.flags.c_contiguous else x.copy(order="C") for x in arrays]


def grid_for(threads: int) -> int:
    """Return how many blocks to launch for a loop that strides over `threads` items."""
    cupy = sys.modules["cupy"]
    return min(-(-threads // BLOCK), _BLOCKS_PER_PROCESSOR * _processors(cupy, cupy.cuda.runtime.getDevice()))


@functools.cache
def source(path: Path) -> str:
    """Return the text that is compiled for one file: the prelude, and the file with its includes inlined."""
    seen: set[Path] = set()

    def inline(file: Path) -> str:
        if (file := file.resolve()) in seen:
            return ""
        seen.add(file)
        text = file.read_text(encoding="utf-8").replace("#pragma once", "")
        return re.sub(r'^#include "(.+)".*$', lambda line: inline(file.parent / line[1]), text, flags=re.M)

    return inline(FOLDER / "prelude.h") + inline(path)


def _code(path: Path) -> str:
    return re.sub(r"//.*|^#.*", "", source(path), flags=re.M)


def _dtype(path: Path, name: str) -> np.dtype:
    """Return the NumPy twin of a scalar type or of a struct of scalars."""
    if name in _SCALARS:
        return np.dtype(_SCALARS[name])
    struct = re.search(rf"\bstruct {name} {{([\w\s,;]*)}}", _code(path))
    if struct is None:
        raise TypeError(f"{path.name}: a kernel cannot take the type {name}; use one of {list(_SCALARS)}")
    lines = [re.findall(r"\w+", line) for line in struct[1].split(";")[:-1]]
    return np.dtype([(field, _dtype(path, kind)) for kind, *fields in lines for field in fields], True)


def _check_array(parameter: KernelParameter, value: Any) -> None:
    if not cuda.on_gpu(value):
        raise TypeError(f"{parameter.name} must be a GPU array, got {type(value).__name__}: use to_gpu()")
    if value.dtype != parameter.dtype:
        raise TypeError(f"{parameter.name} must be {parameter.dtype}, got {value.dtype}")
    if not parameter.strided and not value.flags.c_contiguous:
        raise ValueError(f"{parameter.name} must be C-contiguous, got strides {value.strides}")
    if parameter.strided and value.ndim > 5:
        raise ValueError(f"{parameter.name} must have at most five axes, got shape {value.shape}")


def _strides(array: Any) -> np.ndarray:
    steps = [] if array is None else [stride // array.itemsize for stride in array.strides]
    return np.array((*steps, 0, 0, 0, 0, 0)[:5], _STRIDES)


def _by_value(name: str, value: Any, dtype: np.dtype) -> Any:
    if dtype.names:
        if not isinstance(value, (tuple, list)) or len(value) != len(dtype.names):
            raise TypeError(f"{name} must be a sequence of {', '.join(dtype.names)}; got {value!r}")
        fields = [_by_value(f"{name}.{field}", x, dtype[field]) for field, x in zip(dtype.names, value)]
        return np.array(tuple(fields), dtype)  # CuPy passes a NumPy array of one element by value
    if dtype.kind == "f":
        if not isinstance(value, (float, int, numbers.Real)):
            raise TypeError(f"{name} must be a number, got {type(value).__name__}")
        return dtype.type(value)
    if not isinstance(value, (int, np.integer, np.bool_)):
        raise TypeError(f"{name} must be an integer, got {type(value).__name__}")
    low, high = _limits(dtype)
    if not low <= int(value) <= high:
        raise ValueError(f"{name} must be from {low} to {high}, got {value}")
    return dtype.type(value)


@functools.cache
def _limits(dtype: np.dtype) -> tuple[int, int]:
    return (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)


@functools.cache
def _processors(cupy: Any, device: int) -> int:
    return cupy.cuda.Device(device).attributes["MultiProcessorCount"]


@functools.cache
def _function(cupy: Any, path: Path, name: str) -> Any:
    return cupy.RawModule(code=source(path), options=OPTIONS).get_function(name)
