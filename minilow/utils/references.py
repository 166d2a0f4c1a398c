"""Finding the objects that containers, functions and plain objects refer to."""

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
    """Return the objects of these kinds in nested containers and, on request, in functions and objects."""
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
                below += _attributes(value).values() if through_functions and _is_plain(value) else ()
        level = below
    return found


def _contents(value: object) -> Iterable[object]:
    if isinstance(value, dict):
        return value.values()
    if isinstance(value, types.SimpleNamespace):
        return vars(value).values()
    return value if isinstance(value, _CONTAINERS) else ()


def _attributes(value: object) -> dict[str, object]:
    attributes = getattr(value, "__dict__", None)
    return attributes if isinstance(attributes, dict) else {}


def _is_plain(value: object) -> bool:
    """Modules, and minilow's trainers, optimisers and hooks, refer to much that their holder does not use."""
    is_ours = any(kind.__module__.startswith("minilow.") for kind in type(value).__mro__)
    return not is_ours and not isinstance(value, types.ModuleType)


def _used_by(function: object) -> list[object]:
    if isinstance(function, functools.partial):
        return [function.func, *function.args, *function.keywords.values()]
    if isinstance(function, types.MethodType):
        return [function.__self__, function.__func__]
    if isinstance(function, type):
        return []
    if not isinstance(function, types.FunctionType):
        return list(_attributes(function).values())
    if (function.__module__ or "").startswith("minilow."):
        return []
    values = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
    cells = dict(zip(function.__code__.co_freevars, function.__closure__ or ()))
    for name, *attributes in _dotted_names(function.__code__):
        with contextlib.suppress(ValueError):  # a variable that has no value yet
            value = cells[name].cell_contents if name in cells else function.__globals__.get(name)
            for attribute in attributes:  # `self.ratio` uses nothing else of `self`
                if attribute not in _attributes(value):
                    break
                value = vars(value)[attribute]
            values.append(value)
    return values


@functools.lru_cache(256)
def _dotted_names(code: types.CodeType) -> list[list[str]]:
    """Return each outer variable that the code reads, followed by the attributes that it takes of it."""
    names: list[list[str]] = []
    current: list[str] = []
    for step in dis.get_instructions(code):
        if step.opname == "LOAD_GLOBAL" or (step.opname == "LOAD_DEREF" and step.argval in code.co_freevars):
            current = [step.argval]
            names.append(current)
        elif step.opname in ("LOAD_ATTR", "LOAD_METHOD") and not step.is_jump_target:
            current.append(step.argval)
        else:
            current = []
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):  # a comprehension, or a function inside this one
            names += [name for name in _dotted_names(constant) if name[0] not in code.co_cellvars]
    return names
