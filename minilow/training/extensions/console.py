"""The table and the progress bar."""

import sys
from collections.abc import Iterable
from typing import IO, Any

from minilow.core.serializer import Serializer
from minilow.training.extensions.base import READER, is_leader, key_list
from minilow.training.extensions.log import LogReport
from minilow.training.intervals import Duration, Period, Training, training_length
from minilow.training.updaters import StandardUpdater
from minilow.utils.arguments import integer


class PrintReport:
    """Prints each new entry of a log as a row of a table, above the progress bar.

    Args:
        entries: The columns, such as 'epoch' and 'main/loss'. One that an entry lacks stays blank.
        log_report: The name of the trainer's `LogReport`, or a `LogReport` that this extension runs itself.
        out: The stream; by default, stdout.
    """

    priority = READER - 1  # after the log, in whichever order the two were added

    def __init__(
        self, entries: Iterable[str], log_report: str | LogReport = "LogReport", out: IO[str] | None = None
    ) -> None:
        if not isinstance(log_report, (str, LogReport)):
            raise TypeError(f"log_report must be a name or a LogReport, got {type(log_report).__name__}")
        self._entries = key_list(entries)
        self._log_report = log_report
        self._out = out
        self._printed = 0

    def __call__(self, trainer: Training) -> None:
        if isinstance(self._log_report, str):
            log = trainer.get_extension(self._log_report).log
        else:
            self._log_report(trainer)
            log = self._log_report.log
        if len(log) == self._printed or not is_leader(trainer):
            return
        rows = [[_cell(entry.get(key, "")) for key in self._entries] for entry in log[self._printed :]]
        widths = [max(len(key), 11) for key in self._entries]
        out = self._out or sys.stdout
        # tqdm is loaded only for a bar, and then it must do the printing, to keep the bar below the table.
        write = sys.modules["tqdm"].tqdm.write if sys.modules.get("tqdm") else print
        for row in rows if self._printed else [self._entries, *rows]:
            write("  ".join(map(str.ljust, row, widths)).rstrip(), file=out)
        out.flush()
        self._printed = len(log)

    def finalize(self) -> None:
        if isinstance(self._log_report, LogReport):
            self._log_report.finalize()

    def serialize(self, serializer: Serializer) -> None:
        if isinstance(self._log_report, LogReport):
            self._log_report.serialize(serializer)


def _cell(value: object) -> str:
    return f"{value:g}" if isinstance(value, float) else str(value)


class ProgressBar:
    """Shows the progress and the time left on a terminal. To a file or a pipe it writes nothing.

    Args:
        training_length: (n, 'epoch') or (n, 'iteration'); by default, the trainer's stop trigger.
        update_interval: The number of iterations between redrawings.
        bar_length: The bar's width in characters.
        out: The stream; by default, stdout.
    """

    def __init__(
        self,
        training_length: Period | None = None,
        update_interval: int = 100,
        bar_length: int = 50,
        out: IO[str] | None = None,
    ) -> None:
        self._length = None if training_length is None else Duration("training_length", training_length)
        self._update_interval = integer("update_interval", update_interval, 1)
        self._bar_length = integer("bar_length", bar_length, 1)
        self._out = out
        self._bar: Any = None

    def initialize(self, trainer: Training) -> None:
        out = self._out or sys.stdout
        if not is_leader(trainer) or not out.isatty():
            return
        from tqdm import tqdm

        self._length = self._length or training_length(trainer.stop_trigger)
        layout = "{desc}, {elapsed}"
        if self._length is not None:
            layout = f"{{percentage:3.0f}}%|{{bar:{self._bar_length}}}| {{remaining}} left, {{desc}}"
        self._bar = tqdm(
            desc=_description(trainer.updater),
            total=None if self._length is None else self._length.period,
            initial=self._position(trainer.updater),
            file=out,
            bar_format=layout,
            leave=False,
            dynamic_ncols=True,
            miniters=0,
        )

    def _position(self, updater: StandardUpdater) -> float:
        if self._length is None:
            return updater.iteration
        return min(self._length.position(updater), self._length.period)

    def __call__(self, trainer: Training) -> None:
        updater = trainer.updater
        if self._bar is not None and updater.iteration % self._update_interval == 0:
            self._bar.set_description_str(_description(updater), refresh=False)
            self._bar.update(self._position(updater) - self._bar.n)

    def finalize(self) -> None:
        if self._bar is not None:
            self._bar.close()


def _description(updater: StandardUpdater) -> str:
    return f"epoch {updater.epoch_detail:.2f}, iteration {updater.iteration}"
