"""Warnings about mistakes that still run. Each is given once, at the user's line, and names its layer."""

import contextlib
import difflib
import functools
import inspect
import os
import sys
import threading
import traceback
import warnings
from collections.abc import Iterable, Iterator
from types import FrameType

_MOST_REMEMBERED = 1000


class _Warned(threading.local):
    quiet = False
    filters: object = None  # those under which the next were given; `catch_warnings` starts afresh
    given: set[tuple[str, int, str]] = set()


_state = _Warned()


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    """Give no warning in this thread inside a `with` block, whose inputs are not the user's."""
    previous = _state.quiet
    _state.quiet = True
    try:
        yield
    finally:
        _state.quiet = previous


def _module(frame: FrameType) -> str:
    return frame.f_globals.get("__name__", "")


def line_outside(*packages: str) -> str:
    """For a message, return 'file.py:line' of the innermost caller that is in none of these packages."""
    frame = sys._getframe(1)
    while frame.f_back is not None and f"{_module(frame)}.".startswith(tuple(f"{x}." for x in packages)):
        frame = frame.f_back
    return f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}"


def warn(message: str) -> None:
    """Give a UserWarning that starts with the kind and path of the link being called, if there is one."""
    if _state.quiet:
        return
    frames = [frame for frame, _ in traceback.walk_stack(sys._getframe(1))]
    calls = [
        frame
        for frame in frames
        if _module(frame) == "minilow.core.link" and frame.f_code.co_name == "__call__"
    ]
    if links := [frame.f_locals["self"] for frame in calls]:
        path = "".join(f"/{link.name}" for link in reversed(links) if link.name)
        message = f"{type(links[0]).__name__} {path or '/'}: {message}"
    depth = next((i for i, frame in enumerate(frames) if not _module(frame).startswith("minilow.")), 0)
    if _state.filters is not warnings.filters or len(_state.given) > _MOST_REMEMBERED:
        _state.filters = warnings.filters
        _state.given = set()
    if (key := (frames[depth].f_code.co_filename, frames[depth].f_lineno, message)) not in _state.given:
        warnings.warn(message, stacklevel=depth + 2)
        _state.given.add(key)


def warn_of_unknown(owner: object, name: str, settings: Iterable[str], elsewhere: Iterable[str]) -> None:
    """Say that setting the attribute `name` does nothing, if it looks like a setting's name.

    `elsewhere` are the names that such settings have in the owner's relatives, or in other libraries.
    """
    known = [*(settings := sorted(settings)), *elsewhere]
    is_a_note = any(name.endswith(f"_{x}") for x in known)  # such as base_lr or old_precision
    if name in known or (not is_a_note and difflib.get_close_matches(name, known, 1, 0.75)):
        close = difflib.get_close_matches(name, settings, 1, 0.75)
        advice = f"did you mean {close[0]}?" if close else f"its settings are {', '.join(settings) or 'none'}"
        warn(f"{type(owner).__name__} has no setting {name}, so setting it has no effect; {advice}")


def is_built_in(owner: object) -> bool:
    """Return whether minilow defines the class of `owner`, and so knows all of its attributes."""
    return type(owner).__module__.startswith("minilow.")


def warn_if_misspelt(owner: object, name: str, base: type, elsewhere: Iterable[str]) -> None:
    """In `__setattr__`, warn if a built-in object gets a new attribute with a name like a setting's.

    Its settings are what it adds to `base`. Its class declares those that look alike, by annotating them.
    """
    kind: type = type(owner)
    if name[0] == "_" or not is_built_in(owner) or name in _declared(kind):
        return
    added = [x for x in dir(owner) if x[0] != "_" and not hasattr(base, x)]
    settings = [x for x in added if not callable(getattr(kind, x, None))]
    warn_of_unknown(owner, name, settings, elsewhere)


@functools.lru_cache(256)
def _declared(kind: type) -> set[str]:
    annotated = (name for parent in kind.__mro__ for name in inspect.get_annotations(parent))
    return {*dir(kind), *annotated}
