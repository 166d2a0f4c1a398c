"""Warnings about mistakes that still run. Each is given once, at the user's line, and names its layer."""

import contextlib
import difflib
import sys
import threading
import warnings
from collections.abc import Iterable, Iterator
from types import FrameType
from typing import Any

_MOST_REMEMBERED = 1000


class _Warned(threading.local):
    quiet = False
    filters: Any = None  # those under which the next were given; `catch_warnings` starts afresh
    given: set[tuple[str, int, str]] = set()


_state = _Warned()


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    """Give no warning in this thread inside a `with` block, whose inputs are not the user's."""
    previous, _state.quiet = _state.quiet, True
    try:
        yield
    finally:
        _state.quiet = previous


def _callers() -> list[FrameType]:
    """Return the frames above the function that asks, innermost first."""
    frames = [sys._getframe(2)]
    while frames[-1].f_back is not None:
        frames.append(frames[-1].f_back)
    return frames


def _module(frame: FrameType) -> str:
    return frame.f_globals.get("__name__", "")


def warn(message: str) -> None:
    """Give a UserWarning that starts with the kind and path of the link being called, if there is one."""
    if _state.quiet:
        return
    frames = _callers()
    calls = [
        frame for frame in frames if _module(frame) == "minilow.link" and frame.f_code.co_name == "__call__"
    ]
    if links := [frame.f_locals["self"] for frame in calls]:
        path = "".join(f"/{link.name}" for link in reversed(links) if link.name)
        message = f"{type(links[0]).__name__} {path or '/'}: {message}"
    depth = next((i for i, frame in enumerate(frames) if not _module(frame).startswith("minilow.")), 0)
    if _state.filters is not warnings.filters or len(_state.given) > _MOST_REMEMBERED:
        _state.filters, _state.given = warnings.filters, set()
    if (key := (frames[depth].f_code.co_filename, frames[depth].f_lineno, message)) not in _state.given:
        warnings.warn(message, stacklevel=depth + 2)
        _state.given.add(key)


def set_from_outside(owner: Any) -> bool:
    """In `__setattr__`, return whether the assignment is neither in a method of `owner` nor in minilow."""
    frame: Any = sys._getframe(1)
    while frame.f_code.co_name != "__setattr__" or frame.f_back.f_code.co_name == "__setattr__":
        frame = frame.f_back
    frame = frame.f_back
    in_method = frame.f_code.co_varnames[:1] == ("self",) and frame.f_locals.get("self") is owner
    return not in_method and not _module(frame).startswith("minilow.")


def warn_of_unknown(owner: Any, name: str, settings: Iterable[str]) -> None:
    """Say that setting the attribute `name` does nothing, and which of `settings` may have been meant."""
    close = difflib.get_close_matches(name, settings := sorted(settings), 1, 0.75)
    advice = f"did you mean {close[0]}?" if close else f"its settings are {', '.join(settings) or 'none'}"
    warn(f"{type(owner).__name__} has no setting {name}, so setting it has no effect; {advice}")
