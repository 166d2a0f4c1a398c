"""Telling the snapshots of one run from those that other runs left in the same folder."""

import itertools
import json
import os
import uuid
import zipfile
from typing import Any

import numpy as np

from minilow.core.link import Serializer
from minilow.serializers import is_saving, is_stored, serialize_json

EARLIER = "earlier_runs"  # the folder for another run's files whose names this one needs
_KEY = "run"


class TrainingRun:
    """A run, from its fresh start through every resumption.

    A snapshot of the trainer holds the run's id. Any other, such as that of the best model, is known by its
    name and the time when it was written.
    """

    def __init__(self) -> None:
        self._id = uuid.uuid4().hex  # not from `minilow.random`: two runs may have one seed
        self._written: dict[str, int] = {}

    def owns(self, out: str, path: str) -> bool:
        """Return whether this run wrote the file at `path`, in the trainer's folder `out`."""
        written = self._written.get(os.path.relpath(path, out or "."))
        return written == os.stat(path).st_mtime_ns or _id_in(path) == self._id

    def claim(self, out: str, path: str) -> None:
        """Count the file as this run's."""
        if _id_in(path) != self._id:
            self._written[os.path.relpath(path, out or ".")] = os.stat(path).st_mtime_ns

    def remove(self, out: str, path: str) -> None:
        """Delete one of this run's files."""
        os.remove(path)
        self._written.pop(os.path.relpath(path, out or "."), None)

    def make_room(self, out: str, path: str) -> None:
        """If another run's file lies at `path`, move it to the folder for earlier runs beside it."""
        if not os.path.isfile(path) or self.owns(out, path):
            return
        folder, name = os.path.split(path)
        for number in itertools.count(1):
            place = os.path.join(folder, EARLIER, str(number), name)
            if not os.path.lexists(place):
                os.makedirs(os.path.dirname(place), exist_ok=True)
                os.rename(path, place)
                return

    def serialize(self, serializer: Serializer) -> None:
        if is_saving(serializer) or is_stored(serializer, _KEY):
            state = serialize_json(serializer, _KEY, {"id": self._id, "written": self._written}, _is_run)
            self._id, self._written = state["id"], state["written"]


def _is_run(state: Any) -> bool:
    return (
        isinstance(state, dict)
        and isinstance(state.get("id"), str)
        and isinstance(state.get("written"), dict)
    )


def _id_in(path: str) -> str | None:
    """Return the id in a snapshot of a trainer, and None for any other file."""
    try:
        with zipfile.ZipFile(path) as archive, archive.open(f"{_KEY}.npy") as entry:
            return json.loads(str(np.lib.format.read_array(entry)))["id"]
    except Exception:  # it may be anything
        return None
