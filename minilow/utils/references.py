"""Finding the objects that containers and functions refer to."""

import collections
import contextlib
import dis
import functools
import itertools
import types
from collections.abc import Iterable
from typing import Any

_DEPTH = 5
_ITEMS = 100  # of one container, which may be a whole data set
_CONTAINERS = (list, tuple, set, frozenset, collections.deque)


def held_by(holder: object, kinds: tuple[type, ...], through_functions: bool) -> list[Any]:
    """Return the objects of these kinds in nested containers and, on request, in what functions refer to."""
    found, seen, level = [], {}, [holder]
    for _ in range(_DEPTH):
        below: list[object] = []
        for value in level:
            if id(value) in seen:
                continue
            seen[id(value)] = value  # which keeps its id from being used again
            if isinstance(value, kinds):
                found.append(value)
            elif callable(value):
                below += _used_by(value) if through_functions else ()
            else:
                below += itertools.islice(_contents(value), _ITEMS)
        level = below
    return found


def _contents(value: object) -> Iterable[object]:
    if isinstance(value, dict):
        return value.values()
    if isinstance(value, types.SimpleNamespace):
        return vars(value).values()
    return value if isinstance(value, _CONTAINERS) else ()


def _used_by(function: object) -> list[object]:
    if isinstance(function, functools.partial):
        return [function.func, *function.args, *function.keywords.values()]
    if isinstance(function, types.MethodType):
        return [function.__self__, function.__func__]
    if isinstance(function, type):
        return []
    if not isinstance(function, types.FunctionType):
        return list(getattr(function, "__dict__", {}).values())
    if (function.__module__ or "").startswith("minilow."):
        return []
    values = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # a variable that has no value yet
            values.append(cell.cell_contents)
    return values + [function.__globals__.get(name) for name in _global_names(function.__code__)]


@functools.lru_cache(256)
def _global_names(code: types.CodeType) -> tuple[str, ...]:
    names = [step.argval for step in dis.get_instructions(code) if step.opname == "LOAD_GLOBAL"]
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):  # a comprehension, or a function inside this one
            names += _global_names(constant)
    return tuple(names)
