"""Warnings about mistakes that still run. Each is given once, at the user's line, and names its layer."""

import contextlib
import difflib
import itertools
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


def warn_of_unknown(owner: Any, name: str, settings: Iterable[str], elsewhere: Iterable[str]) -> None:
    """Say that setting the attribute `name` does nothing, if it looks like a setting's name.

    `elsewhere` are the names that such settings have in the owner's relatives, or in other libraries.
    """
    known = [*(settings := sorted(settings)), *elsewhere]
    is_a_note = any(name.endswith(f"_{x}") for x in known)  # such as base_lr or old_precision
    if name in known or (not is_a_note and difflib.get_close_matches(name, known, 1, 0.75)):
        close = difflib.get_close_matches(name, settings, 1, 0.75)
        advice = f"did you mean {close[0]}?" if close else f"its settings are {', '.join(settings) or 'none'}"
        warn(f"{type(owner).__name__} has no setting {name}, so setting it has no effect; {advice}")


def warn_if_misspelt(owner: Any, name: str, base: type, elsewhere: Iterable[str]) -> None:
    """In `__setattr__`, warn if a user sets what a built-in object lacks, under a name like a setting's.

    Its settings are what it adds to `base`.
    """
    kind = type(owner)
    if name[0] == "_" or hasattr(kind, name) or not kind.__module__.startswith("minilow."):
        return
    if set_from_outside(owner):
        added = [x for x in dir(owner) if x[0] != "_" and not hasattr(base, x)]
        settings = [x for x in added if not callable(getattr(kind, x, None))]
        warn_of_unknown(owner, name, settings, elsewhere)


def holds_unnamed(value: Any, kinds: tuple[Any, ...], depth: int = 3) -> bool:
    """Return whether `value` is a plain container in which an object of these kinds has no `name`."""
    if not depth or not isinstance(value, (list, tuple, set, dict)):
        return False
    items = itertools.islice(value.values() if isinstance(value, dict) else value, 100)
    return any(x.name is None if isinstance(x, kinds) else holds_unnamed(x, kinds, depth - 1) for x in items)
