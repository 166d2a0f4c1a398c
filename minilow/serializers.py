"""Saving and loading links, optimisers, iterators and trainers as .npz files; loading PyTorch's weights."""

from __future__ import annotations

import contextlib
import copy
import json
import os
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from minilow import cuda, random, state_dicts
from minilow.link import Link, Serializer, is_loading
from minilow.utils import mistakes
from minilow.utils.arguments import count
from minilow.utils.files import file_name, is_compressed, read_npz, write_npz

__all__ = ["load_npz", "load_state_dict", "save_npz"]

_VERSION = 1
_VERSION_KEY = "__minilow_version__"
_NONE_KEY = "__minilow_none__"  # the names of the entries whose value is None


def save_npz(file: Any, obj: Any, compression: bool = True) -> None:
    """Save a link, optimiser, iterator or trainer, from any device.

    Args:
        file: A path, which is written atomically and gets no suffix added, or a binary file object.
        obj: An object with a `serialize` method, or a dict of arrays.
        compression: Whether to deflate the arrays.
    """
    entries = collect(_serialize_method(obj))
    arrays = {key: value for key, value in entries.items() if value is not None}
    if len(arrays) < len(entries):
        arrays[_NONE_KEY] = np.array([key for key in entries if key not in arrays])
    write_npz(file, {_VERSION_KEY: np.array(_VERSION), **arrays}, compression)


def load_npz(
    file: Any, obj: Any, path: str | os.PathLike[str] = "", strict: bool = True, ignore_names: Any = None
) -> None:
    """Load a file of `save_npz`, or weights saved by Chainer, into `obj`, on the device where `obj` is.

    If the file does not fit, a ValueError names it and every missing, unexpected and misshapen entry, or
    else the first value that cannot be used, and nothing has changed. Nothing is ever unpickled.

    Args:
        file: A path or a binary file object.
        obj: An object with a `serialize` method, or a dict of arrays. Lazy shapes come from the file.
        path: Where `obj` lies in the file, such as 'updater/model:main/predictor/'.
        strict: If false, missing and unexpected entries are passed over; misshapen ones never are.
        ignore_names: Entries to pass over: a full name, a function from a name to a bool, or a list of these.
    """
    serialize = _serialize_method(obj)
    ignored = _name_filter(ignore_names)
    entries, from_chainer = _read_entries(file)
    prefix = _join("", os.fspath(path))
    if prefix and not any(key.startswith(prefix) for key in entries):
        raise ValueError(f"{file_name(file)} has nothing under path {path!r}; it has {_listed([*entries])}")

    refusal = f"{file_name(file)} does not fit this {type(obj).__name__}; nothing was loaded"
    faults = _faults(serialize, checker := _Checker(entries, prefix, ignored, from_chainer), strict)
    # A file that was put together with NumPy has no version either, but numbers its layers in order.
    if checker.reordered and not _faults(serialize, _Checker(entries, prefix, ignored), strict):
        if faults:
            faults, from_chainer = "", False
        elif not is_compressed(file):
            mistakes.warn(
                f"{file_name(file)} is taken for Chainer's, which numbers a Sequential's links out of order; "
                "if you made it with numpy.savez, write it with minilow.serializers.save_npz instead"
            )
    if faults:
        raise ValueError(refusal + faults)
    _load(serialize, _Loader(entries, prefix, ignored, from_chainer), refusal)


def load_state_dict(source: Any, model: Link, *, ignore_names: Any = None) -> None:
    """Load PyTorch's weights into `model`, on the device where it is. Lazy shapes come from `source`.

    The parameter '/layer1/0/bn1/gamma' takes 'layer1.0.bn1.weight'. In minilow's links, W and gamma are
    'weight', b and beta 'bias', and batch norm's avg_mean, avg_var and N 'running_mean', 'running_var' and
    'num_batches_tracked'. Any other attribute keeps its name. A Sequential's layers are matched in order.
    `source` may lack the state of quantisers, which then stays as it is, and all but one name of a tied
    weight.

    If `source` does not fit, a ValueError names every missing, unexpected and misshapen entry, or else the
    first value that cannot be used, and nothing has changed. Nothing is ever unpickled.

    Args:
        source: The path of a .safetensors file, which needs the `safetensors` extra, or a dict of arrays.
            float16, bfloat16 and float64 are converted to the model's dtypes.
        ignore_names: PyTorch's names to pass over, on both sides, given as for `load_npz`.
    """
    if not isinstance(model, Link):
        raise TypeError(f"model must be a Link, got {type(model).__name__}")
    skipped, arrays = _name_filter(ignore_names), state_dicts.read(source)
    places = state_dicts.places(model, arrays, skipped)
    entries = {place.path: place.converted(arrays[place.name]) for place in places if place.name in arrays}
    names = {place.path: place.name for place in places}
    for name in sorted(
        arrays.keys() - names.values()
    ):  # no path starts with a slash, so these are unexpected
        entries[f"/{name}"], names[f"/{name}"] = arrays[name], name

    def ignored(key: str) -> bool:
        return key not in names or skipped(names[key])

    origin = file_name(source) if isinstance(source, (str, os.PathLike)) else "the state dict"
    refusal = f"{origin} does not fit this {type(model).__name__}; nothing was loaded"
    if faults := _faults(model.serialize, _Checker(entries, "", ignored, names=names), strict=True):
        raise ValueError(refusal + faults)
    _load(model.serialize, _Loader(entries, "", ignored, names=names), refusal)


def _load(serialize: Callable[[Any], None], loader: _Loader, refusal: str) -> None:
    """Load all or nothing."""
    with _undone_on_failure(serialize):
        try:
            with np.errstate(over="raise"):  # a number too large for the dtype that it is loaded into
                serialize(loader)
        except Exception as error:  # a user's own `serialize` may fail in any way
            last = loader.shown(loader.last[0])
            raise ValueError(f"{refusal}\n  unusable, at or before {last}: {error}") from error


def _faults(serialize: Callable[[Any], None], checker: _Checker, strict: bool) -> str:
    """Return a line for each way in which the file does not fit."""
    try:
        serialize(checker)
    except ValueError as error:
        return f"\n  {error}"
    unexpected = [
        key for key in checker.entries if key.startswith(checker.prefix) and key not in checker.seen
    ]
    faults = {
        "misshapen": checker.misshapen,
        "missing": checker.missing if strict else [],
        "unexpected": [checker.shown(key) for key in unexpected if not checker.ignored(key)]
        if strict
        else [],
    }
    return "".join(f"\n  {kind}: {', '.join(names)}" for kind, names in faults.items() if names)


@contextlib.contextmanager
def _undone_on_failure(serialize: Callable[[Any], None]) -> Iterator[None]:
    state, keeper = random.get_state(), _Keeper({}, "")
    serialize(keeper)
    try:
        yield
    except BaseException:
        serialize(_Restorer(keeper.entries, ""))
        random.set_state(state)
        raise


def collect(serialize: Callable[[Any], None]) -> dict[str, Any]:
    """Return what `serialize` would save, as NumPy arrays and Nones by name."""
    saver = _Saver({}, "")
    serialize(saver)
    return saver.entries


def is_saving(serializer: Serializer) -> bool:
    """Return whether `serializer` saves; otherwise it checks a file or loads it."""
    return not isinstance(serializer, (_Checker, _Loader))


def is_stored(serializer: Any, key: str) -> bool:
    """Return whether the file that is being checked or loaded has the entry `key`, and it is not ignored."""
    key = serializer.prefix + key
    return key in serializer.entries and not serializer.ignored(key)


def serialize_count(serializer: Serializer, key: str, value: int) -> int:
    """Save or load a number of steps or epochs."""
    loaded = serializer(key, value)
    return count(key, loaded) if is_loading(serializer) else value


def serialize_json(serializer: Serializer, key: str, value: Any, check: Callable[[Any], Any]) -> Any:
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
    serialize: Callable[[Any], None],
    rank: int,
    size: int,
    gather: Callable[[Any], list[Any]],
) -> None:
    """Save or load state that differs between `size` processes. To save, all of them must call this."""
    if isinstance(serializer, _Checker):
        saved = serializer.entries.get(f"{serializer.prefix}processes", 1)
        if not np.array_equal(saved, size):
            raise ValueError(f"the file was saved by {saved} process(es) and cannot resume on {size}")
    serializer("processes", size, default=1)
    if size == 1:
        serialize(serializer)
    elif is_saving(serializer) and not isinstance(serializer, _Keeper):
        for other, entries in enumerate(gather(collect(serialize))):
            for key, value in entries.items():
                serializer[f"rank{other}"](key, value)
    else:
        serialize(serializer[f"rank{rank}"])
        if isinstance(serializer, _Checker):
            others = tuple(f"{serializer.prefix}rank{other}/" for other in range(size) if other != rank)
            serializer.seen.update(key for key in serializer.entries if key.startswith(others))


def _serialize_method(obj: Any) -> Callable[[Any], None]:
    def serialize_dict(serializer: Serializer) -> None:
        for key, value in obj.items():
            obj[key] = serializer(key, value)

    if isinstance(obj, dict):
        return serialize_dict
    if not callable(getattr(obj, "serialize", None)):
        raise TypeError(f"obj must have a serialize method, as links do, got {type(obj).__name__}")
    return obj.serialize


def _name_filter(ignore_names: Any) -> Callable[[str], bool]:
    rules = ignore_names if isinstance(ignore_names, (list, tuple, set)) else [ignore_names]
    if not all(rule is None or isinstance(rule, str) or callable(rule) for rule in rules):
        raise TypeError(f"ignore_names must be a name, a function or a list of them, got {ignore_names!r}")
    return lambda key: any(rule(key) if callable(rule) else rule == key for rule in rules)


def _read_entries(file: Any) -> tuple[dict[str, Any], bool]:
    """Return the entries, and whether Chainer wrote them: its files have no version."""
    entries = read_npz(file, allow_none=True)
    from_chainer = _VERSION_KEY not in entries
    version = np.asarray(entries.pop(_VERSION_KEY, _VERSION))
    if version.shape != () or version.dtype.kind not in "iu" or not 1 <= version <= _VERSION:
        raise ValueError(
            f"{file_name(file)} has format version {version}, but this minilow reads up to {_VERSION}: "
            "upgrade minilow"
        )
    nones = np.ravel(entries.pop(_NONE_KEY, ()))
    return {**entries, **dict.fromkeys(map(str, nones))}, from_chainer


def _join(prefix: str, key: str) -> str:
    return f"{prefix}{key.strip('/')}/" if key.strip("/") else prefix


def _listed(names: list[str]) -> str:
    return ", ".join(names[:8]) + (", ..." if len(names) > 8 else "")


class _Visitor:
    """A position in the tree of a file's entries."""

    def __init__(
        self,
        entries: dict[str, Any],
        prefix: str,
        ignored: Any = None,
        from_chainer: bool = False,
        names: dict[str, str] | None = None,
    ) -> None:
        self.entries = entries
        self.prefix = prefix
        self.ignored = ignored or (lambda key: False)
        self.from_chainer = from_chainer
        self.reordered: list[str] = []  # the names of the Sequentials that took Chainer's order
        self._names = names or {}

    def shown(self, key: str) -> str:
        """Return what the file itself calls an entry."""
        return self._names.get(key, key)

    def __getitem__(self, key: str) -> Any:
        child = copy.copy(self)
        child.prefix = _join(self.prefix, key)
        return child


class _Saver(_Visitor):
    def __call__(self, key: str, value: Any, *, shape: Any = None, default: Any = None) -> Any:
        key = self.prefix + key.lstrip("/")
        array = cuda.to_cpu(value) if value is None or cuda.is_array(value) else np.asarray(value)
        if array is not None and array.dtype.hasobject:
            raise TypeError(f"{key} must be an array, a number or a string to be saved, got {value!r}")
        if default is None or array is None or not np.array_equal(array, default):
            self.entries[key] = array
        return value


class _Checker(_Visitor):
    """Compares a file with an object, and hands every value back as it came."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.seen: set[str] = set()
        self.missing: list[str] = []
        self.misshapen: list[str] = []

    def __call__(self, key: str, value: Any, *, shape: Any = None, default: Any = None) -> Any:
        key = self.prefix + key.lstrip("/")
        self.seen.add(key)
        if self.ignored(key):
            return value
        if key not in self.entries:
            if default is None:
                self.missing.append(self.shown(key))
        elif misfit := _misfit(self.entries[key], value, shape):
            self.misshapen.append(f"{self.shown(key)} ({misfit})")
        return value


def _misfit(stored: Any, value: Any, shape: Any) -> str | None:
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
        fits, expected = np.can_cast(stored.dtype, value.dtype, "same_kind"), str(value.dtype)
    elif isinstance(value, str):
        fits, expected = stored.dtype.kind == "U", "text"
    else:
        fits, expected = stored.dtype.kind in "biuf" or (value is None and shape is None), "numbers"
    return None if fits else f"expected {expected}, got {stored.dtype}"


class _Loader(_Visitor):
    loads = True

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.last = [self.prefix]  # the entry last read, by this loader or a child

    def __call__(self, key: str, value: Any, *, shape: Any = None, default: Any = None) -> Any:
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


def _filled(array: Any, stored: np.ndarray) -> Any:
    cuda.assign(array, stored.astype(array.dtype, copy=False))
    return array


class _Keeper(_Visitor):
    """Saves this process's values as they are, for `_Restorer` to put back."""

    def __call__(self, key: str, value: Any, *, shape: Any = None, default: Any = None) -> Any:
        kept = cuda.to_cpu(value) if cuda.on_gpu(value) else copy.copy(value)
        self.entries[self.prefix + key.lstrip("/")] = kept
        return value


class _Restorer(_Loader):
    def __call__(self, key: str, value: Any, *, shape: Any = None, default: Any = None) -> Any:
        kept = self.entries.get(self.prefix + key.lstrip("/"), value)
        if kept is not value and cuda.is_array(value) and cuda.is_array(kept):
            return value if not cuda.on_gpu(value) and not value.flags.writeable else _filled(value, kept)
        return kept
