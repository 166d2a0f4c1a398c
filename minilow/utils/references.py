"""Finding the objects that containers, functions and plain objects refer to."""

import collections
import contextlib
import functools
import itertools
import types
from collections.abc import Iterable, Iterator
from typing import TypeVar

T = TypeVar("T")

_DEPTH = 5
_ITEMS = 100  # of one container, which may be a whole data set
_CONTAINERS = (list, tuple, set, frozenset, collections.deque)


def held_by(
    holder: object, kinds: tuple[type[T], ...], through_functions: bool, surely: bool = False
) -> list[T]:
    """Return the objects of these kinds in nested containers and, on request, in functions and objects.

    With `surely`, those of which a function may merely read a setting are left out.
    """
    found = []
    seen = {}
    level = [holder]
    for _ in range(_DEPTH):
        below: list[object] = []
        for value in level:
            if id(value) in seen:
                continue
            seen[id(value)] = value  # which keeps its id from being used again
            if isinstance(value, kinds):
                found.append(value)
            elif callable(value):
                below += _used_by(value, surely) if through_functions else ()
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


def _used_by(function: object, surely: bool) -> list[object]:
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
    names = _names(function.__code__)
    variables = {name: function.__globals__[name] for name in names if name in function.__globals__}
    values = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # a variable that has no value yet
            values.append(cell.cell_contents)
    if surely:  # in `F.linear` or `self.head`, the name is not that of a global
        attributes = {name for value in (*values, *variables.values()) for name in _attributes(value)}
        variables = {name: value for name, value in variables.items() if name not in attributes}
    values += variables.values()
    return [part for value in values for part in _named_parts(value, names, surely)]


def _names(code: types.CodeType) -> list[str]:
    """Return the names of the globals and attributes in a function, and in the functions inside it."""
    inner = [constant for constant in code.co_consts if isinstance(constant, types.CodeType)]
    return [*code.co_names, *itertools.chain(*map(_names, inner))]


def _named_parts(value: object, names: list[str], surely: bool) -> Iterator[object]:
    """Yield the attributes of `value` that have these names, or else `value` itself.

    So `self.ratio` uses nothing else of `self`. But what is callable may also be called.
    """
    attributes = _attributes(value)
    named = [name for name in dict.fromkeys(names) if name in attributes]
    if not named or (callable(value) and not surely):
        yield value
    for name in named:
        yield from _named_parts(attributes[name], [other for other in names if other != name], surely)
