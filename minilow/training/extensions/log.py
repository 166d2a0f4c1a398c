"""The JSON log."""

import contextlib
import json
import math
import os
import time
from collections.abc import Callable, Iterable
from typing import Any

from minilow.core.serializer import Serializer
from minilow.serializers import serialize_json
from minilow.training.extensions.base import is_leader, key_list, output_path
from minilow.training.intervals import Period, Training, Trigger
from minilow.training.means import Periods
from minilow.utils.files import atomic_write

_SHORT = 100  # entries, up to which the file is written after each
_PAUSE = 20  # a longer one is written again after so many times as long as its last writing took


class LogReport:
    """Keeps the means of the reported scalars over each period, with 'epoch', 'iteration' and 'elapsed_time'.

    The file is a JSON list of these entries, in which a NaN or infinite mean is null. It is rewritten whole.
    So if hundreds of entries come faster than that, they are written several at a time, and the last ones
    when the run ends. A file with entries that this run lacks moves to the folder 'earlier_runs'.

    Args:
        keys: What to keep; by default, everything.
        trigger: The end of a period.
        postprocess: Called with each new entry, which it may change.
        filename: The file in the trainer's folder, 'log' by default. Fields such as '{epoch}' are filled in.
        log_name: Another name for `filename`; here None means no file.

    Attributes:
        log: The entries so far.
    """

    def __init__(
        self,
        keys: Iterable[str] | None = None,
        trigger: Period | Trigger = (1, "epoch"),
        postprocess: Callable[[dict[str, Any]], None] | None = None,
        filename: str | None = None,
        *,
        log_name: str | None = "log",
    ) -> None:
        self._periods = Periods(None if keys is None else key_list(keys), trigger)
        self._postprocess = postprocess
        self._filename = filename or log_name
        self.writes_files = self._filename is not None
        self.log: list[dict[str, Any]] = []
        self._unwritten: str | None = None  # the path of a file that lacks the latest entries
        self._next_writing: dict[str, float] = {}  # by path, for the last one written

    def initialize(self, trainer: Training) -> None:
        # A resumed run may have nothing left to do, and should still leave its log.
        if self.log and (path := self._path(trainer, self.log[-1])):
            self._make_room(trainer, path)
            self._write(path)

    def __call__(self, trainer: Training) -> None:
        entry = self._periods.observe(trainer)
        if entry is not None:
            self._add(entry, trainer)
        path = self._unwritten
        if path and (len(self.log) <= _SHORT or time.monotonic() >= self._next_writing.get(path, 0)):
            self._write(path)

    def finalize(self) -> None:
        if self._unwritten:
            self._write(self._unwritten)

    def _add(self, entry: dict[str, object], trainer: Training) -> None:
        entry["elapsed_time"] = trainer.elapsed_time
        if self._postprocess is not None:
            self._postprocess(entry)
        # Through JSON once, so that NumPy's scalars become Python's, as they do in a snapshot.
        entry = json.loads(json.dumps(entry, default=lambda array: array.tolist()))
        path = self._path(trainer, entry)
        if path != self._unwritten:  # the name has a field, which has moved on
            self.finalize()
        if path and path not in self._next_writing:
            self._make_room(trainer, path)
        self.log.append(entry)
        self._unwritten = path

    def _path(self, trainer: Training, entry: dict[str, object]) -> str | None:
        if self._filename is None or not is_leader(trainer):
            return None
        return output_path(trainer, self._filename.format(**entry))

    def _make_room(self, trainer: Training, path: str) -> None:
        """Move the file aside, unless this log begins with all that it holds."""
        if not os.path.isfile(path):
            return
        with contextlib.suppress(OSError, ValueError), open(path, "rb") as file:
            stored = json.load(file)
            if isinstance(stored, list) and stored == self._entries()[: len(stored)]:
                return
        trainer._run.make_room(trainer.out, path)

    def _entries(self) -> list[dict[str, object]]:
        return [{key: _finite(value) for key, value in entry.items()} for entry in self.log]

    def _write(self, path: str) -> None:
        start = time.monotonic()
        self._unwritten = None
        with atomic_write(path) as file:
            file.write(json.dumps(self._entries(), indent=4).encode() + b"\n")
        end = time.monotonic()
        self._next_writing = {path: end + _PAUSE * (end - start)}

    def serialize(self, serializer: Serializer) -> None:
        self.log = serialize_json(serializer, "log", self.log, self._is_log)
        self._periods.serialize(serializer)

    def _is_log(self, log: object) -> bool:
        if not isinstance(log, list) or not all(isinstance(entry, dict) for entry in log):
            return False
        if log and self._filename is not None:
            self._filename.format(**log[-1])  # `initialize` will need its fields
        return True


def _finite(value: object) -> object:
    return None if isinstance(value, float) and not math.isfinite(value) else value
