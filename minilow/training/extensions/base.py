"""What the extensions have in common: priorities and the output folder."""

import os
from collections.abc import Iterable

from minilow.training.intervals import Training
from minilow.utils.files import explain_write_errors

# Priorities: what reports values runs before what reads them, and a snapshot sees the result of both.
WRITER = 300
READER = 100
LAST = -100


def is_leader(trainer: Training) -> bool:
    """Return whether this process is the one that writes and prints."""
    return trainer.updater.process_group.rank == 0


def output_path(trainer: Training, name: str) -> str:
    """Return the path of a file in the trainer's folder, which is made if need be."""
    path = os.path.join(trainer.out, name)
    with explain_write_errors(path):
        os.makedirs(os.path.dirname(path) or ".", exist_ok=True)
    return path


def key_list(keys: str | Iterable[str]) -> list[str]:
    """Return one key or several as a list."""
    return [keys] if isinstance(keys, str) else list(keys)
