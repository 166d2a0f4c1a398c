"""Saving a run so that it can be resumed."""

from __future__ import annotations

import os
import re
import string
from collections.abc import Callable
from typing import Any

from minilow import serializers
from minilow.core.serializer import Serializable
from minilow.training.extensions.base import LAST, is_leader, output_path
from minilow.training.intervals import Training
from minilow.utils.arguments import integer
from minilow.utils.files import remove_leftovers


def snapshot(
    savefun: Callable[[str, Any], None] | None = None,
    filename: str = "snapshot_iter_{.updater.iteration}",
    *,
    target: Serializable | None = None,
    condition: Callable[[], bool] | None = None,
    writer: None = None,
    snapshot_on_error: bool = False,
    n_retains: int = -1,
    autoload: bool = False,
) -> Snapshot:
    """Return an extension that saves the trainer atomically, by default after each epoch.

    `serializers.load_npz(file, trainer)` before `trainer.run()` resumes from it, bit for bit.

    Another run's files are never deleted. One whose name is needed moves to the folder 'earlier_runs'.

    Args:
        savefun: Called with (path, object) to write the file; by default `save_npz`, uncompressed.
        filename: The file in the trainer's folder, formatted with the trainer.
        target: What to save instead of the trainer, such as the model.
        condition: A snapshot is taken only if this returns true.
        writer: Not supported; it raises.
        snapshot_on_error: Not supported, since a failed iteration leaves no consistent state; it raises.
        n_retains: Keep only so many of this run's newest snapshots, those up to the one that it resumed
            included; -1 keeps all.
        autoload: When training starts, load the newest file whose name fits `filename`, if there is one.
    """
    if writer is not None or snapshot_on_error:
        raise ValueError("writer and snapshot_on_error are not supported: leave them out")
    if savefun is not None and not callable(savefun):
        raise TypeError(f"savefun must be a function, got {savefun!r}; a name goes in filename=")
    if integer("n_retains", n_retains, -1) == 0:
        raise ValueError("n_retains must be positive, or -1 to keep all; got 0")
    if (n_retains > 0 or autoload) and "{" in os.path.dirname(filename):
        raise ValueError(f"with n_retains or autoload, filename must have a fixed folder, got {filename!r}")
    return Snapshot(savefun, filename, target, condition, n_retains, autoload)


class Snapshot:
    """The extension that `snapshot` makes."""

    trigger = (1, "epoch")
    priority = LAST
    default_name = "snapshot"
    writes_files = True

    def __init__(
        self,
        savefun: Callable[[str, Any], None] | None,
        filename: str,
        target: Serializable | None,
        condition: Callable[[], bool] | None,
        n_retains: int,
        autoload: bool,
    ) -> None:
        self._savefun = savefun
        self._filename = filename
        self.target = target
        self._condition = condition
        self._n_retains = n_retains
        self._autoload = autoload

    def load_newest(self, trainer: Training) -> None:
        """With `autoload`, load the newest snapshot."""
        if self._autoload:
            paths = trainer.updater.process_group.gather("finding a snapshot", self._existing(trainer))[0]
            if paths:
                serializers.load_npz(paths[-1], trainer if self.target is None else self.target)
                if is_leader(trainer):
                    trainer._run.claim(trainer.out, paths[-1])

    def initialize(self, trainer: Training) -> None:
        if is_leader(trainer):
            # Making the folder now also finds one that cannot be made before an epoch is spent.
            remove_leftovers(os.path.dirname(output_path(trainer, self._filename.format(trainer))) or ".")

    def __call__(self, trainer: Training) -> None:
        if self._condition is None or self._condition():
            self.save(trainer)

    def save(self, trainer: Training) -> str | None:
        """Take a snapshot. The process that writes it gets its path."""
        target = trainer if self.target is None else self.target
        if not is_leader(trainer):
            serializers.collect(target.serialize)  # hands this process's own state to the leader
            return None
        path = output_path(trainer, self._filename.format(trainer))
        run = trainer._run
        out = trainer.out
        with run.write(out, path) as file:
            if self._savefun is None:
                serializers.save_npz(file, target, compression=False)
            else:
                self._savefun(file.name, target)
        if self._n_retains > 0:
            others = [other for other in self._existing(trainer) if not os.path.samefile(other, path)]
            older = [other for other in others if run.owns(out, other)]
            for other in older[::-1][self._n_retains - 1 :]:
                run.remove(out, other)
        return path

    def _existing(self, trainer: Training) -> list[str]:
        """Return the files that `filename` gives for some numbers in its fields, oldest first."""
        folder, template = os.path.split(self._filename)
        folder = os.path.join(trainer.out, folder) or "."
        pattern = "".join(
            re.escape(text) + ("" if field is None else r"\d+(\.\d+)?")
            for text, field, _, _ in string.Formatter().parse(template)
        )
        names = os.listdir(folder) if os.path.isdir(folder) else []
        paths = [os.path.join(folder, name) for name in names if re.fullmatch(pattern, name)]
        return sorted(paths, key=lambda path: (os.stat(path).st_mtime_ns, len(path), path))
