import errno
import io
import itertools
import os
import subprocess
import sys

import numpy as np
import pytest

from minilow.utils import files


def test_atomic_write_keeps_the_old_file_on_failure(tmp_path):
    path = tmp_path / "a"
    path.write_bytes(b"old")
    with pytest.raises(ZeroDivisionError), files.atomic_write(path) as file:
        file.write(b"new")
        raise ZeroDivisionError
    assert path.read_bytes() == b"old" and os.listdir(tmp_path) == ["a"]


def test_permissions_are_normal_and_links_are_followed(tmp_path):
    (tmp_path / "plain").write_bytes(b"")
    (tmp_path / "private").touch(0o600)
    (tmp_path / "link").symlink_to("private")
    for name in ("new", "link"):
        with files.atomic_write(tmp_path / name) as file:
            file.write(b"x")
    assert (tmp_path / "new").stat().st_mode == (tmp_path / "plain").stat().st_mode
    assert (tmp_path / "private").read_bytes() == b"x" and (
        tmp_path / "private"
    ).stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize("code, words", [(errno.ENOSPC, "disk is full"), (errno.EROFS, "read-only")])
def test_write_errors_name_the_file_and_the_cause(tmp_path, monkeypatch, code, words):
    def fail(descriptor):
        raise OSError(code, "")

    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(OSError, match=f"weights.*{words}") as caught:
        files.write_npz(tmp_path / "weights", {"a": np.ones(3)})
    assert caught.value.errno == code and not os.listdir(tmp_path)


@pytest.mark.parametrize(
    ("call", "failing"), [("fsync", n) for n in range(3)] + [("replace", n) for n in range(3)]
)
def test_several_files_are_written_together_or_not_at_all(tmp_path, monkeypatch, call, failing):
    works, calls = getattr(os, call), itertools.count()

    def fill_the_disk(*arguments):
        if next(calls) == failing:
            raise OSError(errno.ENOSPC, "")
        works(*arguments)

    def contents():
        return {path.name: path.is_file() and path.read_bytes() for path in tmp_path.rglob("*")}

    files.write_files(tmp_path, {"a": b"old", "c": b"old"})
    monkeypatch.setattr(os, call, fill_the_disk)
    new = {"a": b"new", "x/y/b": b"new", "c": b"new"}
    with pytest.raises(OSError, match="disk is full"):
        files.write_files(tmp_path, new)
    assert contents() == {"a": b"old", "c": b"old"}
    files.write_files(tmp_path, new)
    assert contents() == {"a": b"new", "x": False, "y": False, "b": b"new", "c": b"new"}


def test_missing_folder(tmp_path):
    with pytest.raises(FileNotFoundError, match="folder does not exist"):
        files.write_npz(tmp_path / "no" / "a", {})


def test_only_leftovers_of_dead_processes_are_removed(tmp_path):
    with subprocess.Popen([sys.executable, "-S", "-c", ""]) as dead:
        pass
    kept = {f".minilow-{os.getpid()}-ab.tmp", "notes.tmp"}
    for name in {*kept, f".minilow-{dead.pid}-ab.tmp"}:
        (tmp_path / name).touch()
    files.remove_leftovers(tmp_path)
    assert set(os.listdir(tmp_path)) == kept


@pytest.mark.parametrize("compression", [False, True])
def test_damage_is_reported_or_harmless(compression):
    file = io.BytesIO()
    files.write_npz(file, {"file": np.arange(9.0)}, compression)
    data = file.getvalue()
    for i in range(len(data)):
        with pytest.raises(ValueError, match="the file"):
            files.read_npz(io.BytesIO(data[:i]))
        try:
            arrays = files.read_npz(io.BytesIO(data[:i] + bytes([data[i] ^ 0x55]) + data[i + 1 :]))
        except ValueError:
            continue
        assert all(array.tolist() == list(range(9)) for array in arrays.values())


def test_pickles_and_other_files_are_refused(tmp_path):
    np.savez(tmp_path / "objects.npz", a=np.array({"x": None}))
    np.save(tmp_path / "single.npy", np.ones(3))
    with pytest.raises(ValueError, match="objects.npz.*pickled"):
        files.read_npz(tmp_path / "objects.npz", allow_none=True)
    with pytest.raises(ValueError, match="single.npy.*not an .npz"):
        files.read_npz(tmp_path / "single.npy")
