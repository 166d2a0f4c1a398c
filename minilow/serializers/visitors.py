"""What `serialize` methods are given, to save their values, to compare them with a file, or to load them."""

from __future__ import annotations

import copy
import json
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from minilow import cuda
from minilow.core.link import Link
from minilow.core.serializer import Pattern, Serializer, is_loading
from minilow.cuda import Array
from minilow.utils.arguments import count

Serialize = Callable[[Serializer], None]
VisitorT = TypeVar("VisitorT", bound="Visitor")


@dataclass
class Contents:
    """The entries of a file, and how to read them."""

    entries: dict[str, Any]
    formats: dict[str, str] = field(default_factory=dict)
    from_chainer: bool = False  # whether it may be: such a file has no version
    chainer_order: bool = False
    ignored: Callable[[str], bool] = lambda key: False
    names: dict[str, str] = field(default_factory=dict)

    def shown(self, key: str) -> str:
        """Return what the file itself calls an entry."""
        return self.names.get(key, key)


def collect(serialize: Serialize) -> dict[str, np.ndarray | None]:
    """Return what `serialize` would save, as NumPy arrays and Nones by name."""
    saver = Saver()
    serialize(saver)
    return saver.entries


def is_saving(serializer: Serializer) -> bool:
    """Return whether `serializer` saves; otherwise it checks a file or loads it."""
    return not isinstance(serializer, (Checker, Loader))


def is_stored(serializer: Any, key: str) -> bool:
    """Return whether the file that is being checked or loaded has the entry `key`, and it is not ignored."""
    key = serializer.prefix + key
    return key in serializer.entries and not serializer.ignored(key)


def serialize_count(serializer: Serializer, key: str, value: int) -> int:
    """Save or load a number of steps or epochs."""
    loaded = serializer(key, value)
    return count(key, loaded) if is_loading(serializer) else value


def serialize_json(serializer: Serializer, key: str, value: Any, check: Callable[[Any], bool]) -> Any:
    """Save or load lists and dicts whose size is not known beforehand. Floats stay exact.

    A loaded value is refused unless `check` returns true for it.
    """
    text = serializer(key, json.dumps(value))
    if not is_loading(serializer):
        return value
    loaded = json.loads(text)
    if not check(loaded):
        raise ValueError(f"{key} has another structure than the one that is saved: {text[:200]}")
    return loaded


def serialize_per_process(
    serializer: Any,
    serialize: Serialize,
    rank: int,
    size: int,
    gather: Callable[[Any], list[Any]],
) -> None:
    """Save or load state that differs between `size` processes. To save, all of them must call this."""
    if isinstance(serializer, Checker):
        saved = serializer.entries.get(f"{serializer.prefix}processes", 1)
        if not np.array_equal(saved, size):
            raise ValueError(f"the file was saved by {saved} process(es) and cannot resume on {size}")
    serializer("processes", size, default=1)
    if size == 1:
        serialize(serializer)
    elif is_saving(serializer) and not isinstance(serializer, Keeper):
        for other, entries in enumerate(gather(collect(serialize))):
            for key, value in entries.items():
                serializer[f"rank{other}"](key, value)
    else:
        serialize(serializer[f"rank{rank}"])
        if isinstance(serializer, Checker):
            others = tuple(f"{serializer.prefix}rank{other}/" for other in range(size) if other != rank)
            serializer.seen.update(key for key in serializer.entries if key.startswith(others))


def joined(prefix: str, key: str) -> str:
    """Return the prefix of the entries below `key`."""
    return f"{prefix}{key.strip('/')}/" if key.strip("/") else prefix


class Visitor:
    """A position in the tree of a file's entries.

    Attributes:
        links: The links that it and its children have met, by the prefix of their entries.
    """

    def __init__(self, source: Contents | None = None, prefix: str = "") -> None:
        source = source or Contents({})
        self.entries = source.entries
        self.ignored = source.ignored
        self.from_chainer = source.from_chainer
        self.chainer_order = source.chainer_order
        self.prefix = prefix
        self.links: dict[str, Link] = {}

    def note_link(self, link: Link) -> None:
        self.links[self.prefix] = link

    def __getitem__(self: VisitorT, key: str) -> VisitorT:
        child = copy.copy(self)
        child.prefix = joined(self.prefix, key)
        return child


class Saver(Visitor):
    def __call__(
        self, key: str, value: Any, *, shape: Pattern | None = None, default: ArrayLike | None = None
    ) -> Any:
        key = self.prefix + key.lstrip("/")
        array = cuda.to_cpu(value) if value is None or cuda.is_array(value) else np.asarray(value)
        if array is not None and array.dtype.hasobject:
            raise TypeError(f"{key} must be an array, a number or a string to be saved, got {value!r}")
        if default is None or array is None or not np.array_equal(array, default):
            self.entries[key] = array
        return value


class Checker(Visitor):
    """Compares a file with an object, and hands every value back as it came."""

    def __init__(self, source: Contents, prefix: str = "") -> None:
        super().__init__(source, prefix)
        self.seen: set[str] = set()
        self.missing: list[str] = []
        self.misshapen: list[tuple[str, str]] = []  # each with the reason

    def __call__(
        self, key: str, value: Any, *, shape: Pattern | None = None, default: ArrayLike | None = None
    ) -> Any:
        key = self.prefix + key.lstrip("/")
        self.seen.add(key)
        if self.ignored(key):
            return value
        if key not in self.entries:
            if default is None:
                self.missing.append(key)
        elif misfit := _misfit(self.entries[key], value, shape):
            self.misshapen.append((key, misfit))
        return value


def _misfit(stored: np.ndarray | None, value: Any, shape: Pattern | None) -> str | None:
    """Say why `stored` cannot replace `value`, if it cannot."""
    if stored is None:
        return None if value is None else "expected a value, but it was saved uninitialised"
    if isinstance(value, (list, tuple)):
        return None if stored.ndim else "expected a sequence, got a single value"
    if value is not None:
        shape = getattr(value, "shape", ())
    if shape is not None and (
        len(shape) != stored.ndim or any(n not in (None, m) for n, m in zip(shape, stored.shape))
    ):
        return f"expected shape {tuple(shape)}, got {stored.shape}"
    if cuda.is_array(value):
        if not cuda.on_gpu(value) and not value.flags.writeable:
            return "the array to load it into is read-only"
        fits = np.can_cast(stored.dtype, value.dtype, "same_kind")
        expected = str(value.dtype)
    elif isinstance(value, str):
        fits = stored.dtype.kind == "U"
        expected = "text"
    else:
        fits = stored.dtype.kind in "biuf" or (value is None and shape is None)
        expected = "numbers"
    return None if fits else f"expected {expected}, got {stored.dtype}"


class Loader(Visitor):
    loads = True

    def __init__(self, source: Contents, prefix: str = "") -> None:
        super().__init__(source, prefix)
        self.last = [self.prefix]  # the entry last read, by this loader or a child

    def __call__(
        self, key: str, value: Any, *, shape: Pattern | None = None, default: ArrayLike | None = None
    ) -> Any:
        key = self.last[0] = self.prefix + key.lstrip("/")
        if self.ignored(key) or (key not in self.entries and default is None):
            return value
        stored = self.entries[key] if key in self.entries else np.array(default)
        if misfit := _misfit(stored, value, shape):  # with a lazy shape that the file itself has just set
            raise ValueError(misfit)
        if value is None:
            return stored
        if cuda.is_array(value):
            return _filled(value, stored)
        if isinstance(value, (list, tuple)):
            return type(value)(stored.tolist())
        return stored[()] if isinstance(value, np.generic) else stored.item()


def _filled(array: Array, stored: np.ndarray) -> Array:
    cuda.assign(array, stored.astype(array.dtype, copy=False))
    return array


class Keeper(Visitor):
    """Saves this process's values as they are, for `Restorer` to put back."""

    def __call__(
        self, key: str, value: Any, *, shape: Pattern | None = None, default: ArrayLike | None = None
    ) -> Any:
        kept = cuda.to_cpu(value) if cuda.on_gpu(value) else copy.copy(value)
        self.entries[self.prefix + key.lstrip("/")] = kept
        return value


class Restorer(Loader):
    def __call__(
        self, key: str, value: Any, *, shape: Pattern | None = None, default: ArrayLike | None = None
    ) -> Any:
        kept = self.entries.get(self.prefix + key.lstrip("/"), value)
        if kept is not value and cuda.is_array(value) and cuda.is_array(kept):
            return value if not cuda.on_gpu(value) and not value.flags.writeable else _filled(value, kept)
        return kept
