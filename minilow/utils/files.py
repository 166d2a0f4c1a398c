"""Atomic writing, and .npz files that are never pickled or unpickled."""

import contextlib
import errno
import math
import os
import re
import secrets
import shutil
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Mapping
from typing import IO, Any, TypeGuard

import numpy as np

File = str | os.PathLike[str] | IO[bytes]

_TEMPORARY = re.compile(r"\.minilow-(\d+)-[0-9a-f]+\.tmp")
_REASONS = {
    errno.ENOSPC: "the disk is full; free some space or choose another folder",
    errno.EDQUOT: "the disk quota is used up; free some space or choose another folder",
    errno.EFBIG: "the file would pass the size limit of the disk or the process",
    errno.EROFS: "the folder is read-only; choose another one",
    errno.EACCES: "the folder is read-only for this user; choose another one",
    errno.EEXIST: "a file is in the way of the folder; choose another one",
    errno.ENOENT: "its folder does not exist",
}
# How the pickle of numpy.asarray(None) ends, in protocols 2 to 5.
_PICKLED_NONE = re.compile(rb"\](q.|\x94)Nat(q.|\x94)b\.\Z", re.DOTALL)


@contextlib.contextmanager
def explain_write_errors(path: str | os.PathLike[str]) -> Iterator[None]:
    """Reword an OSError of the block to name `path` and the cause; its class and errno stay."""
    try:
        yield
    except OSError as error:
        if error.errno is None or isinstance(error, (ConnectionError, TimeoutError)):
            raise
        reason = _REASONS.get(error.errno, os.strerror(error.errno))
        raise OSError(error.errno, f"cannot write {os.fspath(path)}: {reason}") from None


@contextlib.contextmanager
def atomic_write(path: str | os.PathLike[str]) -> Iterator[IO[bytes]]:
    """Yield a binary file that becomes `path` when the block ends without an error.

    Whatever happens, `path` holds either all of its old content or all of the new.
    """
    with _Replacement() as replacement, replacement.open(path) as file:
        yield file


def write_files(folder: str | os.PathLike[str], contents: Mapping[str, bytes]) -> None:
    """Write all the files or none, by their paths within `folder`. Missing folders are made."""
    with _Replacement() as replacement:
        for name, content in contents.items():
            path = os.path.join(folder, name)
            with explain_write_errors(path):
                replacement.make_folder(os.path.dirname(path))
            with replacement.open(path) as file:
                file.write(content)


class _Replacement:
    """Writes files under temporary names. When its `with` block ends, all take their places or none does."""

    def __init__(self) -> None:
        self.written: dict[str, str] = {}  # the temporary file of each real path
        self.backups: dict[str, str] = {}  # a copy of what each held before
        self.replaced: list[str] = []
        self.new_folders: list[str] = []

    def make_folder(self, folder: str) -> None:
        missing = os.path.abspath(folder)
        while not os.path.lexists(missing):
            self.new_folders.append(missing)
            missing = os.path.dirname(missing)
        os.makedirs(folder or ".", exist_ok=True)

    @contextlib.contextmanager
    def open(self, path: str | os.PathLike[str]) -> Iterator[IO[bytes]]:
        with explain_write_errors(path):
            if os.path.exists(path) and not os.path.isfile(path):  # a device or pipe must not be replaced
                with open(path, "wb") as file:
                    yield file
                return
            target = os.path.realpath(path)  # write through a symbolic link
            if target in self.written:
                raise ValueError(f"cannot write {os.fspath(path)}: it is a link to another of the files")
            temporary = self.written[target] = _temporary(os.path.dirname(target))
            with open(temporary, "xb") as file:
                yield file
            _sync(temporary, os.O_RDWR)
            with contextlib.suppress(OSError):
                shutil.copymode(target, temporary)

    def __enter__(self) -> "_Replacement":
        return self

    def __exit__(self, error_type: type[BaseException] | None, *details: object) -> None:
        done = False
        try:
            if error_type is None:
                self._replace()
                done = True
        finally:
            if not done:
                self._undo()
            for backup in self.backups.values():
                _remove(backup)

    def _replace(self) -> None:
        for target in list(self.written)[:-1]:  # nothing can fail after the last
            if os.path.exists(target):
                self.backups[target] = _temporary(os.path.dirname(target))
                with explain_write_errors(target):
                    shutil.copy2(target, self.backups[target])
        for target, temporary in self.written.items():
            with explain_write_errors(target):
                os.replace(temporary, target)
            self.replaced.append(target)
        for folder in {os.path.dirname(target) for target in self.written}:
            with contextlib.suppress(OSError):  # not every system can sync a folder
                _sync(folder, os.O_RDONLY)

    def _undo(self) -> None:
        for temporary in self.written.values():
            _remove(temporary)
        if len(self.replaced) == len(self.written) > 0:  # an interrupt came when all were in place
            return
        for target in self.replaced:
            if target in self.backups:
                os.replace(self.backups.pop(target), target)
            else:
                _remove(target)
        for folder in sorted(self.new_folders, reverse=True):  # each before its parent
            with contextlib.suppress(OSError):
                os.rmdir(folder)


def _remove(path: str) -> None:
    with contextlib.suppress(OSError):
        os.remove(path)


def refuse_to_overwrite(
    inputs: Iterable[str | os.PathLike[str] | None], outputs: Iterable[str | os.PathLike[str]]
) -> None:
    """Raise a ValueError if an output is one of the inputs, under any name. None is passed over."""
    existing = [path for path in inputs if path is not None and os.path.isfile(path)]
    for output in outputs:
        target = os.path.realpath(output)  # as `atomic_write` finds it, even through a missing folder
        for path in existing:
            if os.path.exists(target) and os.path.samefile(path, target):
                raise ValueError(
                    f"writing {os.fspath(output)} would overwrite the input {os.fspath(path)}: "
                    "choose another place for the output"
                )


def prepare_folder(folder: str | os.PathLike[str]) -> None:
    """Make `folder` if need be, and check that a file can be written in it."""
    with explain_write_errors(folder):
        os.makedirs(folder or ".", exist_ok=True)
        with open(probe := _temporary(folder), "xb"):
            pass
        os.remove(probe)


def _temporary(folder: str | os.PathLike[str]) -> str:
    return os.path.join(folder, f".minilow-{os.getpid()}-{secrets.token_hex(4)}.tmp")


def _sync(path: str, flags: int) -> None:
    descriptor = os.open(path, flags)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def remove_leftovers(folder: str | os.PathLike[str]) -> None:
    """Delete the temporary files that killed processes left in `folder`."""
    for name in os.listdir(folder):
        if (match := _TEMPORARY.fullmatch(name)) and not _may_be_writing(int(match[1])):
            _remove(os.path.join(folder, name))


def _may_be_writing(pid: int) -> bool:
    if os.name != "posix":
        return False  # Windows refuses to delete a file that is open
    try:
        os.kill(pid, 0)
    except OSError as error:
        return not isinstance(error, ProcessLookupError)
    return True


def file_name(file: File) -> str:
    """Return what an error message calls a path or a file object."""
    return os.fspath(file) if isinstance(file, (str, os.PathLike)) else str(getattr(file, "name", "the file"))


def is_path(file: object, method: str) -> TypeGuard[str | os.PathLike[str]]:
    """Return whether `file` is a path; otherwise it must be a file object with this method."""
    if not isinstance(file, (str, os.PathLike)) and not hasattr(file, method):
        raise TypeError(f"file must be a path or a binary file object, got {type(file).__name__}")
    return isinstance(file, (str, os.PathLike))


def write_npz(file: File, arrays: Mapping[str, object], compression: bool = True) -> None:
    """Write `arrays` to a file object, or atomically to exactly the path given."""
    with (
        atomic_write(file) if is_path(file, "write") else contextlib.nullcontext(file) as stream,
        zipfile.ZipFile(stream, "w") as archive,
    ):
        for name, array in arrays.items():
            member = zipfile.ZipInfo(f"{name}.npy")
            member.compress_type = zipfile.ZIP_DEFLATED if compression else zipfile.ZIP_STORED
            with archive.open(member, "w", force_zip64=True) as entry:
                np.lib.format.write_array(entry, np.asarray(array), allow_pickle=False)


def read_npz(file: File, *, allow_none: bool = False) -> dict[str, Any]:
    """Return all arrays of an .npz file, given as a path or a binary file object.

    A truncated, damaged, pickled or other kind of file raises a ValueError that names it. With `allow_none`,
    a pickled None is recognised by its bytes and returned as None.
    """
    with open(file, "rb") if is_path(file, "read") else contextlib.nullcontext(file) as stream:
        try:
            with zipfile.ZipFile(stream) as archive:
                return {
                    member.filename.removesuffix(".npy"): _read_member(archive, member, allow_none)
                    for member in archive.infolist()
                }
        except (zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError) as error:
            raise ValueError(
                f"{file_name(file)} is truncated, damaged or not an .npz file ({error})"
            ) from None
        except ValueError as error:
            raise ValueError(f"{file_name(file)} is not an .npz file of plain arrays: {error}") from None


def _read_member(archive: zipfile.ZipFile, member: zipfile.ZipInfo, allow_none: bool) -> np.ndarray | None:
    npy = np.lib.format
    with archive.open(member) as entry:
        try:
            first = npy.read_magic(entry) == (1, 0)
            shape, _, dtype = (npy.read_array_header_1_0 if first else npy.read_array_header_2_0)(entry)
        except Exception as error:  # NumPy's header parser lets many kinds through
            raise ValueError(f"{member.filename} is damaged or not an array ({error})") from None
        if dtype.hasobject:
            if allow_none and shape == () and _PICKLED_NONE.search(entry.read(1024)):
                return None
            raise ValueError(f"{member.filename} holds pickled objects, which are never loaded")
        # Checked first, so that a damaged header cannot ask for a huge allocation.
        if math.prod(shape) * dtype.itemsize != member.file_size - entry.tell():
            raise ValueError(f"{member.filename} is damaged: its size does not fit its shape, {shape}")
        entry.seek(0)
        array = npy.read_array(entry, allow_pickle=False)
    return array.astype(array.dtype.newbyteorder("="), copy=False)
