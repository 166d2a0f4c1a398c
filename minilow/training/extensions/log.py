"""The JSON log."""

import json
import math
import os
from collections.abc import Callable, Iterable
from typing import Any

from minilow.link import Serializer
from minilow.serializers import serialize_json
from minilow.training.extensions.base import is_leader, key_list, output_path
from minilow.training.means import Periods
from minilow.utils.files import atomic_write


class LogReport:
    """Keeps the means of the reported scalars over each period, with 'epoch', 'iteration' and 'elapsed_time'.

    The file is a JSON list of these entries, in which a NaN or infinite mean is null.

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
        trigger: Any = (1, "epoch"),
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

    def initialize(self, trainer: Any) -> None:
        # A resumed run may have nothing left to do, and should still leave its log.
        if self.log and (path := self._path(trainer)) and not os.path.exists(path):
            self._write(path)

    def __call__(self, trainer: Any) -> None:
        entry = self._periods.observe(trainer)
        if entry is None:
            return
        entry["elapsed_time"] = trainer.elapsed_time
        if self._postprocess is not None:
            self._postprocess(entry)
        # Through JSON once, so that NumPy's scalars become Python's, as they do in a snapshot.
        self.log.append(json.loads(json.dumps(entry, default=lambda array: array.tolist())))
        if path := self._path(trainer):
            self._write(path)

    def _path(self, trainer: Any) -> str | None:
        if self._filename is None or not is_leader(trainer):
            return None
        return output_path(trainer, self._filename.format(**self.log[-1]))

    def _write(self, path: str) -> None:
        entries = [{key: _finite(value) for key, value in entry.items()} for entry in self.log]
        with atomic_write(path) as file:
            file.write(json.dumps(entries, indent=4).encode() + b"\n")

    def serialize(self, serializer: Serializer) -> None:
        self.log = serialize_json(serializer, "log", self.log, self._is_log)
        self._periods.serialize(serializer)

    def _is_log(self, log: Any) -> bool:
        if not isinstance(log, list) or not all(isinstance(entry, dict) for entry in log):
            return False
        if log and self._filename is not None:
            self._filename.format(**log[-1])  # `initialize` will need its fields
        return True


def _finite(value: Any) -> Any:
    return None if isinstance(value, float) and not math.isfinite(value) else value
