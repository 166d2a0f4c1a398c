"""What several operators need: lengths that tracing can follow, and constants on the right device."""

from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from minilow import cuda
from minilow.core.variable import Variable, as_variable, held_array
from minilow.inference.graph.nodes import LARGE
from minilow.inference.tracing.symbols import Symbol
from minilow.inference.tracing.tracer import watched
from minilow.utils.arguments import axis_index, require


def listed(setting: Any) -> list[Any]:
    """Return an attribute or an array as a list of Python's numbers. Traced lengths stay what they are."""
    return setting.ravel().tolist() if isinstance(setting, np.ndarray) else list(setting)


def peek(length: Any) -> Any:
    """Return a length as it is in this call, for a choice that holds at every size."""
    return length.number if type(length) is Symbol else length


def beside(constant: Variable | np.ndarray, x: Variable) -> Variable:
    """Return a constant of the CPU on the device of x."""
    if x.xp is np:
        return as_variable(constant)
    return as_variable(cuda.to_device(cuda.device_of(held_array(x)), as_variable(constant).array))


def number_like(number: float, x: Variable) -> Variable:
    return beside(np.array(number, x.dtype), x)


def counted(start: float, stop: float, dtype: DTypeLike = np.int64, step: float = 1) -> Variable:
    """Return `numpy.arange` as a Variable, so that a frozen model computes what follows from it."""
    require(step and (peek(stop) - peek(start)) / step <= LARGE, f"its range must end within {LARGE} steps")
    return watched(np.arange(np.array(start).item(), np.array(stop).item(), step).astype(dtype))


def along(x: Variable, axis: int, index: Any) -> Variable:
    """Index one axis."""
    return x[(*[slice(None)] * axis_index(axis, x.ndim), index)]
