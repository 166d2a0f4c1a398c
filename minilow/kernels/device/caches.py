"""What minilow keeps between calls, so that `clear_cache` can drop it all. Every cache is bounded."""

import functools
import weakref
from collections.abc import Callable
from typing import TypeVar, cast

OwnerT = TypeVar("OwnerT")
FunctionT = TypeVar("FunctionT", bound=Callable[..., object])

ENTRIES = 256  # of each cached function; a network has far fewer distinct shapes


_clearers: weakref.WeakKeyDictionary[object, Callable[..., None]] = weakref.WeakKeyDictionary()


def register(owner: OwnerT, clear: Callable[[OwnerT], None]) -> None:
    """Have `clear_cache` call `clear(owner)`, for as long as `owner` lives."""
    _clearers[owner] = clear


def cached(function: FunctionT) -> FunctionT:
    """Decorate a function of shapes and settings to keep its latest results, which must be small."""
    wrapper = functools.lru_cache(ENTRIES)(function)
    register(wrapper, lambda cache: cache.cache_clear())
    return cast(FunctionT, wrapper)


def clear() -> None:
    """Clear every registered cache."""
    for reference in _clearers.keyrefs():  # a copy, since other threads may register meanwhile
        if (owner := reference()) is not None:
            _clearers[owner](owner)
