"""Initial values of parameters. Random ones are drawn on the host and follow `minilow.random.seed`.

For a shape (out, in, *kernel), fan_in is in·∏kernel and fan_out is out·∏kernel.
"""

import math
import numbers
from typing import Any

import numpy as np

from minilow import cuda, random
from minilow.cuda import Array
from minilow.utils.arguments import choice, real

__all__ = [
    "Constant",
    "GlorotNormal",
    "GlorotUniform",
    "HeNormal",
    "HeUniform",
    "Initializer",
    "LeCunNormal",
    "LeCunUniform",
    "Normal",
    "One",
    "Orthogonal",
    "Uniform",
    "Zero",
]

_Shape = tuple[int, ...]


class Initializer:
    """A callable that fills an array in place. `dtype` is that of the Parameter it makes; None is float32."""

    def __init__(self, dtype: Any = None) -> None:
        if dtype is not None and np.dtype(dtype) not in (np.float16, np.float32, np.float64):
            raise TypeError(f"dtype must be float16, float32 or float64, got {np.dtype(dtype)}")
        self.dtype = dtype

    def __call__(self, array: Array) -> None:
        if not cuda.is_array(array):
            raise TypeError(f"array must be a NumPy or CuPy array, got {type(array).__name__}")
        if self.dtype is not None and array.dtype != self.dtype:
            raise TypeError(f"array must have dtype {np.dtype(self.dtype)}, got {array.dtype}")
        cuda.assign(array, np.asarray(self._values(array.shape), array.dtype))

    def _values(self, shape: _Shape) -> Any:
        raise NotImplementedError(f"{type(self).__name__} must define __call__")


class Constant(Initializer):
    """A number, or an array that broadcasts to the parameter's shape."""

    def __init__(self, fill_value: Any, dtype: Any = None) -> None:
        super().__init__(dtype)
        if not isinstance(fill_value, numbers.Real) and not cuda.is_array(fill_value):
            raise TypeError(f"fill_value must be a number or an array, got {fill_value!r}")
        self.fill_value = fill_value

    def _values(self, shape: _Shape) -> Any:
        value = cuda.to_cpu(self.fill_value) if cuda.is_array(self.fill_value) else self.fill_value
        try:
            return np.broadcast_to(value, shape)
        except ValueError:
            raise ValueError(f"fill_value must broadcast to shape {shape}, got {np.shape(value)}") from None


class Zero(Constant):
    """All zeros."""

    def __init__(self, dtype: Any = None) -> None:
        super().__init__(0.0, dtype)


class One(Constant):
    """All ones."""

    def __init__(self, dtype: Any = None) -> None:
        super().__init__(1.0, dtype)


class _Scaled(Initializer):
    def __init__(self, scale: float = 1.0, dtype: Any = None) -> None:
        super().__init__(dtype)
        self.scale = real("scale", scale, 0)


def _normal(deviation: float, shape: _Shape) -> np.ndarray:
    return random.generator().normal(0, deviation, shape)


def _uniform(bound: float, shape: _Shape) -> np.ndarray:
    return random.generator().uniform(-bound, bound, shape)


def _fans(shape: _Shape) -> tuple[int, int]:
    if len(shape) < 2:
        raise ValueError(f"this initializer needs a shape (out, in, ...), got {shape}")
    kernel = math.prod(shape[2:])
    return max(shape[1] * kernel, 1), max(shape[0] * kernel, 1)


class Normal(_Scaled):
    """Gaussian, with mean 0 and standard deviation `scale`."""

    def __init__(self, scale: float = 0.05, dtype: Any = None) -> None:
        super().__init__(scale, dtype)

    def _values(self, shape: _Shape) -> Any:
        return _normal(self.scale, shape)


class Uniform(_Scaled):
    """Uniform between ±scale."""

    def __init__(self, scale: float = 0.05, dtype: Any = None) -> None:
        super().__init__(scale, dtype)

    def _values(self, shape: _Shape) -> Any:
        return _uniform(self.scale, shape)


class LeCunNormal(_Scaled):
    """Gaussian, with standard deviation scale·√(1/fan_in)."""

    def _values(self, shape: _Shape) -> Any:
        return _normal(self.scale * math.sqrt(1 / _fans(shape)[0]), shape)


class LeCunUniform(_Scaled):
    """Uniform between ±scale·√(3/fan_in)."""

    def _values(self, shape: _Shape) -> Any:
        return _uniform(self.scale * math.sqrt(3 / _fans(shape)[0]), shape)


class GlorotNormal(_Scaled):
    """Gaussian, with standard deviation scale·√(2/(fan_in + fan_out))."""

    def _values(self, shape: _Shape) -> Any:
        return _normal(self.scale * math.sqrt(2 / sum(_fans(shape))), shape)


class GlorotUniform(_Scaled):
    """Uniform between ±scale·√(6/(fan_in + fan_out))."""

    def _values(self, shape: _Shape) -> Any:
        return _uniform(self.scale * math.sqrt(6 / sum(_fans(shape))), shape)


class HeNormal(_Scaled):
    """Gaussian, with standard deviation scale·√(2/fan); `fan_option` is 'fan_in' or 'fan_out'."""

    def __init__(self, scale: float = 1.0, dtype: Any = None, fan_option: str = "fan_in") -> None:
        super().__init__(scale, dtype)
        self.fan_option = choice("fan_option", fan_option, ("fan_in", "fan_out"))

    def _values(self, shape: _Shape) -> Any:
        fan_in, fan_out = _fans(shape)
        return _normal(
            self.scale * math.sqrt(2 / (fan_in if self.fan_option == "fan_in" else fan_out)), shape
        )


class HeUniform(_Scaled):
    """Uniform between ±scale·√(6/fan_in)."""

    def _values(self, shape: _Shape) -> Any:
        return _uniform(self.scale * math.sqrt(6 / _fans(shape)[0]), shape)


class Orthogonal(_Scaled):
    """`scale` times a random matrix (out, everything else) with orthonormal rows, or columns if tall.

    `mode` refuses other shapes: 'projection' a tall one, 'embedding' a wide one, 'basis' both, 'auto' none.
    """

    def __init__(self, scale: float = 1.1, dtype: Any = None, mode: str = "auto") -> None:
        super().__init__(scale, dtype)
        self.mode = choice("mode", mode, ("auto", "projection", "embedding", "basis"))

    def _values(self, shape: _Shape) -> Any:
        rows, columns = math.prod(shape[:1]), math.prod(shape[1:])
        if rows != columns and self.mode not in ("auto", "embedding" if rows > columns else "projection"):
            raise ValueError(f"mode {self.mode!r} does not allow {rows} outputs from {columns} inputs")
        q, r = np.linalg.qr(_normal(1, (max(rows, columns), min(rows, columns))))
        q *= np.copysign(self.scale, np.diag(r))  # QR's own choice of signs is not uniform
        return (q if rows > columns else q.T).reshape(shape)
