"""Telling the files of one run from those that other runs left in the same folder."""

import contextlib
import itertools
import json
import os
import uuid
from collections.abc import Iterator
from typing import IO, Any

import numpy as np

from minilow.core.serializer import Serializer
from minilow.serializers import is_saving, is_stored, serialize_json
from minilow.utils.files import atomic_write

EARLIER = "earlier_runs"  # the folder for another run's files whose names this one needs
_KEY = "run"
_ANCESTORS = 100  # that a run remembers; it leaves the snapshots of older ones alone


class TrainingRun:
    """A run, with the runs that it resumed up to the point where it left them.

    A snapshot of the trainer holds the run's id. Any other file, such as the best model, is known by its name
    and the time when it was written.
    """

    def __init__(self) -> None:
        self._id = uuid.uuid4().hex  # not from `minilow.random`: two runs may have one seed
        self._ancestors: dict[str, int] = {}  # the iteration at which each was resumed, by id
        self._written: dict[str, int] = {}

    def start(self, iteration: int) -> None:
        """Take a new id, since other runs may go on from the same snapshot."""
        ancestors = [*self._ancestors.items(), (self._id, iteration)]
        self._ancestors = dict(ancestors[-_ANCESTORS:])
        self._id = uuid.uuid4().hex

    def owns(self, out: str, path: str) -> bool:
        """Return whether this run wrote the file at `path`, in the trainer's folder `out`."""
        if self._written.get(os.path.relpath(path, out or ".")) == os.stat(path).st_mtime_ns:
            return True
        run, iteration = _origin(path)
        return run == self._id or iteration <= self._ancestors.get(run, -1)

    def claim(self, out: str, path: str) -> None:
        """Count the file as this run's."""
        if _origin(path)[0] != self._id:
            self._written[os.path.relpath(path, out or ".")] = os.stat(path).st_mtime_ns

    def remove(self, out: str, path: str) -> None:
        """Delete one of this run's files."""
        os.remove(path)
        self._written.pop(os.path.relpath(path, out or "."), None)

    def make_room(self, out: str, path: str) -> None:
        """If another run's file lies at `path`, move it to the folder for earlier runs beside it."""
        if not os.path.isfile(path) or self.owns(out, path):
            return
        path = os.path.realpath(path)  # files are written through symbolic links
        folder, name = os.path.split(path)
        for number in itertools.count(1):
            place = os.path.join(folder, EARLIER, str(number), name)
            if not os.path.lexists(place):
                os.makedirs(os.path.dirname(place), exist_ok=True)
                os.rename(path, place)
                return

    @contextlib.contextmanager
    def write(self, out: str, path: str) -> Iterator[IO[bytes]]:
        """Yield a file that becomes this run's `path`, as `atomic_write` does."""
        with atomic_write(path) as file:
            yield file
            self.make_room(out, path)  # only now that the new one is whole
        self.claim(out, path)

    def serialize(self, serializer: Serializer) -> None:
        if is_saving(serializer) or is_stored(serializer, _KEY):
            state: dict[str, Any] = {"id": self._id, "ancestors": self._ancestors, "written": self._written}
            state = serialize_json(serializer, _KEY, state, _is_run)
            self._id = state["id"]
            self._ancestors = state.get("ancestors", {})
            self._written = state["written"]


def _is_run(state: object) -> bool:
    if not isinstance(state, dict) or not isinstance(state.get("id"), str):
        return False
    tables = state.get("ancestors", {}), state.get("written")
    return all(isinstance(x, dict) and all(isinstance(n, int) for n in x.values()) for x in tables)


def _origin(path: str) -> tuple[str, int]:
    """Return the run's id and the iteration in a snapshot of a trainer, and no id for any other file."""
    try:
        with open(path, "rb") as file, np.lib.npyio.NpzFile(file) as saved:
            return str(json.loads(str(saved[_KEY]))["id"]), int(saved["updater/iteration"])
    except Exception:  # it may be anything
        return "", 0
