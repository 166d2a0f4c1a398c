"""Choosing the GPU on which CuPy works."""

from __future__ import annotations

import contextlib
import sys
from typing import Any


def using_device(number: int) -> contextlib.AbstractContextManager[Any]:
    """Make GPU `number` the current one inside a `with` block; for the CPU (-1), do nothing."""
    return contextlib.nullcontext() if number < 0 else sys.modules["cupy"].cuda.Device(number)
