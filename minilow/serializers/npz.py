"""minilow's own files of weights and snapshots, and Chainer's."""

import dataclasses
import json
import os
from typing import Any

import numpy as np

from minilow.core.serializer import Serializable, Serializer
from minilow.cuda import Array
from minilow.serializers.loading import Check, IgnoredNames, check_models, formats_of, name_filter
from minilow.serializers.visitors import Contents, Saver, Serialize, joined
from minilow.utils.arguments import choice
from minilow.utils.files import File, file_name, read_npz, write_npz

_VERSION = 1
_VERSION_KEY = "__minilow_version__"
_NONE_KEY = "__minilow_none__"  # the names of the entries whose value is None
_FORMATS_KEY = "__minilow_formats__"  # JSON, with each quantiser's format under its path


def save_npz(file: File, obj: Serializable | dict[str, Array], compression: bool = True) -> None:
    """Save a link, optimiser, iterator or trainer, from any device, with its layers' forward formats.

    Args:
        file: A path, which is written atomically and gets no suffix added, or a binary file object.
        obj: An object with a `serialize` method, or a dict of arrays.
        compression: Whether to deflate the arrays.
    """
    saver = Saver()
    _serialize_method(obj)(saver)
    check_models(saver.links)
    arrays = {key: value for key, value in saver.entries.items() if value is not None}
    if len(arrays) < len(saver.entries):
        arrays[_NONE_KEY] = np.array([key for key in saver.entries if key not in arrays])
    if formats := formats_of(saver.links):
        arrays[_FORMATS_KEY] = np.array(json.dumps(formats))
    write_npz(file, {_VERSION_KEY: np.array(_VERSION), **arrays}, compression)


def load_npz(
    file: File,
    obj: Serializable | dict[str, Array],
    path: str | os.PathLike[str] = "",
    strict: bool = True,
    ignore_names: IgnoredNames = None,
    *,
    chainer_order: bool | None = None,
) -> None:
    """Load a file of `save_npz`, or weights saved by Chainer, into `obj`, on the device where `obj` is.

    If the file does not fit, a ValueError names it and every missing, unexpected and misshapen entry, every
    layer of another precision and every tied weight with two values, or else the first value that cannot be
    used. Nothing has then changed. Nothing is ever unpickled.

    Float weights load into any precision. Steps that data had set for other weights then start again.

    Args:
        file: A path or a binary file object.
        obj: An object with a `serialize` method, or a dict of arrays. Lazy shapes come from the file.
        path: Where `obj` lies in the file, such as 'updater/model:main/predictor/'.
        strict: If false, missing and unexpected entries are passed over, and so are the quantisers whose
            formats differ. Misshapen entries never are.
        ignore_names: Entries to pass over: a full name, a function from a name to a bool, or a list of these.
        chainer_order: Whether the file numbers the links of a Sequential as Chainer does, or in order. It is
            needed only if `save_npz` did not write the file, and both ways fit.
    """
    choice("chainer_order", chainer_order, (None, False, True))
    serialize = _serialize_method(obj)
    ignored = name_filter(ignore_names)
    source = dataclasses.replace(_read(file), ignored=ignored, chainer_order=bool(chainer_order))
    prefix = joined("", os.fspath(path))
    if prefix and not any(key.startswith(prefix) for key in source.entries):
        names = _listed([*source.entries])
        raise ValueError(f"{file_name(file)} has nothing under path {path!r}; it has {names}")

    check = Check(serialize, source, prefix, strict)
    if source.from_chainer and chainer_order is None:
        as_chainer = Check(serialize, dataclasses.replace(source, chainer_order=True), prefix, strict)
        check = _the_one_that_fits(check, as_chainer, file_name(file))
    check.load(f"{file_name(file)} does not fit this {type(obj).__name__}; nothing was loaded")


def _the_one_that_fits(in_order: Check, as_chainer: Check, name: str) -> Check:
    """Choose the numbering of a file with no version, which Chainer or `numpy.savez` may have written."""
    if in_order.places() == as_chainer.places():
        return in_order
    for strict in (True, in_order.strict):
        fitting = [check for check in (in_order, as_chainer) if not check.faults(strict)]
        if len(fitting) == 2:
            raise ValueError(
                f"{name} fits in two ways, because Chainer numbers the links of a Sequential out of order; "
                "nothing was loaded. Pass chainer_order=True if Chainer saved it, or chainer_order=False if "
                "its layers are numbered 0, 1, 2 and so on"
            )
        if fitting:
            return fitting[0]
    return as_chainer


def _serialize_method(obj: Any) -> Serialize:
    def serialize_dict(serializer: Serializer) -> None:
        for key, value in obj.items():
            obj[key] = serializer(key, value)

    if isinstance(obj, dict):
        return serialize_dict
    if not callable(getattr(obj, "serialize", None)):
        raise TypeError(f"obj must have a serialize method, as links do, got {type(obj).__name__}")
    return obj.serialize


def _read(file: File) -> Contents:
    entries = read_npz(file, allow_none=True)
    from_chainer = _VERSION_KEY not in entries
    version = np.asarray(entries.pop(_VERSION_KEY, _VERSION))
    if version.shape != () or version.dtype.kind not in "iu" or not 1 <= version <= _VERSION:
        raise ValueError(
            f"{file_name(file)} has format version {version}, but this minilow reads up to {_VERSION}: "
            "upgrade minilow"
        )
    try:
        formats = json.loads(str(entries.pop(_FORMATS_KEY, "{}")))
    except (ValueError, RecursionError):
        formats = None
    if not isinstance(formats, dict):
        raise ValueError(f"{file_name(file)} is damaged: {_FORMATS_KEY} is no table of formats")
    nones = np.ravel(entries.pop(_NONE_KEY, ()))
    return Contents(entries | dict.fromkeys(map(str, nones)), formats, from_chainer)


def _listed(names: list[str]) -> str:
    return ", ".join(names[:8]) + (", ..." if len(names) > 8 else "")
