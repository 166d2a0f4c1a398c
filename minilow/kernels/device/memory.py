"""Recycling the pages of large arrays.

A training step frees all its activations, and malloc then hands their pages back to the system, which must
clear them again for the next step. That can cost as much as the passes that fill them. So arrays of 128 KiB
and more come from a region of 512 MiB (`cpu/arena.h`) that keeps its pages, and in which they start on a
cache line. They are ordinary arrays that own their data; what does not fit is allocated as usual.
`gc.collect()` returns the idle pages, as it does Python's own free lists. So does a full collection that
Python starts by itself, but only if the region has been out of use since the one before: training sets one
off every few dozen steps.
"""

import functools
import gc
from collections.abc import Callable
from typing import Any, TypeVar, cast

from minilow.kernels.device.dispatch import cpu

Call = TypeVar("Call", bound=Callable[..., Any])


class _Use:
    recent = False  # whether the region was used since the last full collection


def recycling(function: Call) -> Call:
    """Make the large NumPy arrays that `function` allocates, in the calling thread, come from the region."""

    @functools.wraps(function)
    def run(*arguments: Any, **options: Any) -> Any:
        native, _Use.recent = cpu().native, True
        switched = native is not None and native.use_arena(True)
        try:
            return function(*arguments, **options)
        finally:
            if switched:
                native.use_arena(False)

    return cast(Call, run)


def release() -> None:
    """Return the region's idle pages to the system."""
    if cpu.cache_info().currsize and (native := cpu().native):
        native.release_arena()


def _around_collection(phase: str, info: dict[str, int]) -> None:
    if info["generation"] != 2:
        return
    if phase == "start":
        is_automatic = gc.isenabled() and gc.get_count()[0] > gc.get_threshold()[0]
        _Use.recent &= is_automatic
    elif _Use.recent:
        _Use.recent = False
    else:
        release()


gc.callbacks.append(_around_collection)
