"""The training loop."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
import time
import warnings
from collections.abc import Callable, Iterable, Mapping
from signal import SIGTERM
from typing import Any, NamedTuple

from minilow.core import reporter
from minilow.core.serializer import Serializer, is_loading
from minilow.cuda import using_device
from minilow.serializers import is_saving, is_stored
from minilow.training.extensions.base import LAST, READER, is_leader
from minilow.training.extensions.snapshots import Snapshot, snapshot
from minilow.training.interrupt import TERMINATED, DeferredInterrupt, Interrupted
from minilow.training.intervals import Duration, Interval, Period, Trigger, get_trigger, serialize_if_stateful
from minilow.training.run import TrainingRun
from minilow.training.triggers import ValueTrigger
from minilow.training.updaters import StandardUpdater
from minilow.utils.arguments import real
from minilow.utils.files import prepare_folder, write_files
from minilow.utils.references import held_by

_DEFAULT_OUT = "result"


class _Entry(NamedTuple):
    extension: Any
    trigger: Trigger
    priority: float
    call_before_training: bool

    @property
    def keeps_best(self) -> bool:
        return isinstance(self.extension, Snapshot) and bool(_value_triggers(self.trigger))


def _value_triggers(holder: object) -> list[ValueTrigger]:
    """Return the triggers that follow a value and that `holder` is, or refers to as a function may."""
    return held_by(holder, (ValueTrigger,), through_functions=True)


class Trainer:
    """Runs an updater until the stop trigger fires, and after each iteration the extensions that are due.

    Ctrl-C lets the iteration finish, takes a snapshot, says how to resume and raises KeyboardInterrupt.
    SIGTERM does the same, but raises SystemExit with status 143.

    Args:
        updater: A `StandardUpdater`.
        stop_trigger: (n, 'epoch') or (n, 'iteration'), counted from the very start even after resuming; or a
            function of the trainer, as `triggers.EarlyStoppingTrigger` is; or None to go on for ever.
        out: The folder for logs, plots and snapshots. It is made and checked when the run starts.
        extensions: Extensions to add with their default settings.

    Attributes:
        observation: What has been reported in the current iteration.
    """

    def __init__(
        self,
        updater: StandardUpdater,
        stop_trigger: Period | Trigger | None = None,
        out: str | os.PathLike[str] = _DEFAULT_OUT,
        extensions: Iterable[Callable[[Trainer], object]] | None = None,
    ) -> None:
        if not isinstance(updater, StandardUpdater):
            raise TypeError(f"updater must be a StandardUpdater, got {type(updater).__name__}")
        self.updater = updater
        self.stop_trigger = stop_trigger
        self.out = os.fspath(out)
        self.observation: dict[str, Any] = {}
        self._entries: dict[str, _Entry] = {}
        self._run = TrainingRun()
        self._earlier_time = 0.0
        self._started_at: float | None = None
        self._done = False
        for extension in extensions or ():
            self.extend(extension)

    @property
    def stop_trigger(self) -> Trigger:
        """The function of the trainer that says when to stop."""
        return self._stop_trigger

    @stop_trigger.setter
    def stop_trigger(self, trigger: Period | Trigger | None) -> None:
        if trigger is None:
            self._stop_trigger: Trigger = lambda trainer: False
        else:
            self._stop_trigger = trigger if callable(trigger) else Duration("stop_trigger", trigger)

    @property
    def elapsed_time(self) -> float:
        """Seconds spent in `run`, those before the snapshot that was loaded included."""
        return self._earlier_time + (0 if self._started_at is None else time.monotonic() - self._started_at)

    def extend(
        self,
        extension: Callable[[Trainer], object],
        name: str | None = None,
        trigger: Period | Trigger | None = None,
        priority: float | None = None,
        *,
        call_before_training: bool = False,
    ) -> None:
        """Add a function of the trainer. It may also have `initialize`, `finalize` and `serialize`.

        Args:
            extension: The function. Its attributes, if any, give the defaults of the next three arguments.
            name: Its name, to which '_1', '_2'... is added if that is taken.
            trigger: (n, 'epoch'), (n, 'iteration') or a function of the trainer; else every iteration.
            priority: Higher runs first: 300 for what reports values, 100 (default) for what reads them.
            call_before_training: Also call it before the first iteration, unless training is being resumed.
        """
        if not callable(extension) or isinstance(extension, type) or extension is snapshot:
            raise TypeError(
                f"extension must be a function of the trainer, as LogReport() is, got {extension!r}"
            )
        names = (getattr(extension, attribute, None) for attribute in ("name", "default_name", "__name__"))
        stem = name or next(filter(None, names), type(extension).__name__)
        name = stem
        count = 0
        while name in self._entries:
            count += 1
            name = f"{stem}_{count}"
        trigger = getattr(extension, "trigger", (1, "iteration")) if trigger is None else trigger
        priority = real("priority", getattr(extension, "priority", READER) if priority is None else priority)
        self._entries[name] = _Entry(
            extension, get_trigger("trigger", trigger), priority, call_before_training
        )
        with contextlib.suppress(AttributeError):  # a bound method takes none
            extension.name = name  # type: ignore[attr-defined]

    def get_extension(self, name: str) -> Any:
        """Return the extension called `name`."""
        if name not in self._entries:
            raise ValueError(f"the trainer has no extension named {name}; it has {list(self._entries)}")
        return self._entries[name].extension

    def write_files(self, contents: Mapping[str, bytes]) -> None:
        """Write files in `out` by name, all or none. Another run's first move to 'earlier_runs'."""
        paths = [os.path.join(self.out, name) for name in contents]
        for path in paths:
            self._run.make_room(self.out, path)
        write_files(self.out, contents)
        for path in paths:
            self._run.claim(self.out, path)

    def run(self, show_loop_exception_msg: bool = True) -> None:
        """Train. If that fails, a line on stderr says after which iteration, unless the argument is false."""
        if self._done:
            raise RuntimeError("a trainer runs only once: to go on, load its snapshot into a new one")
        self._prepare_folder()
        for each in self._snapshots():
            each.load_newest(self)
        self._run.start(self.updater.iteration)
        self._done = True
        self._started_at = time.monotonic()
        entries = self._in_order()
        targets = {name: optimizer.target for name, optimizer in self.updater.get_all_optimizers().items()}
        group = self.updater.process_group
        with using_device(targets["main"].device), DeferredInterrupt(group.size > 1) as interrupt:
            with contextlib.ExitStack() as cleanup:
                cleanup.callback(self._stop_clock)
                cleanup.callback(self.updater.finalize)
                for entry in entries:
                    if hasattr(entry.extension, "initialize"):
                        entry.extension.initialize(self)
                    if hasattr(entry.extension, "finalize"):
                        cleanup.callback(entry.extension.finalize)
                try:
                    signals = self._loop(entries, reporter.observer_names(targets), interrupt)
                except Exception as error:
                    if show_loop_exception_msg:
                        print(f"Training failed after iteration {self.updater.iteration}.", file=sys.stderr)
                    for entry in entries:
                        if hasattr(entry.extension, "on_error"):
                            entry.extension.on_error(self, error, error.__traceback__)
                    raise
                path = self._last_snapshot() if signals else None
            if signals:
                self._say_how_to_resume(path)
                group.gather("stopping", None)  # a rank that ended sooner would have mpiexec kill the writer
                raise SystemExit(TERMINATED) if SIGTERM in signals else Interrupted

    def _in_order(self) -> list[_Entry]:
        """Return the entries as they run. A snapshot must follow all that it records as done.

        So the triggers that follow a value have seen the iteration by then, and the models are written.
        """
        watch = functools.partial(self._watch, _value_triggers(self.stop_trigger))
        entries = [_Entry(watch, lambda trainer: True, LAST, False)]
        entries += [entry for entry in self._entries.values() if entry.keeps_best]
        entries += [entry for entry in self._entries.values() if not entry.keeps_best]
        return sorted(entries, key=lambda entry: (-entry.priority, self._is_for_resuming(entry)))

    def _is_for_resuming(self, entry: _Entry) -> bool:
        saves_trainer = isinstance(entry.extension, Snapshot) and entry.extension.target in (None, self)
        return saves_trainer and not entry.keeps_best

    def _watch(self, in_stop_trigger: list[ValueTrigger], trainer: Trainer) -> None:
        # A function may leave its trigger alone for the first epochs.
        asked = [trigger for trigger in in_stop_trigger if trigger._was_asked]
        for trigger in (*asked, self.stop_trigger, *(entry.trigger for entry in self._entries.values())):
            if isinstance(trigger, ValueTrigger):
                trigger.watch(self)

    def _prepare_folder(self) -> None:
        """Make the output folder; if it cannot be written, raise on every rank."""
        error = None
        try:
            if is_leader(self):
                prepare_folder(self.out)
        except OSError as caught:
            error = caught
        if error := self.updater.process_group.gather("making the output folder", error)[0]:
            writers = (getattr(entry.extension, "writes_files", False) for entry in self._entries.values())
            if self.out != _DEFAULT_OUT or any(writers):
                raise error
            # A run that names no folder and logs nothing may well be started in a read-only one.
            warnings.warn(f"an interrupted run will leave no snapshot: {error.strerror}", stacklevel=3)

    def _loop(self, entries: list[_Entry], names: dict[int, str], interrupt: DeferredInterrupt) -> set[int]:
        """Train to the end, and return the signals, on any rank, that ended it early."""
        updater = self.updater
        with reporter.listening(names) as self.observation:
            for entry in entries:
                if entry.call_before_training and updater.iteration == 0:
                    entry.extension(self)
        while True:
            votes = updater.process_group.gather(
                "training", (bool(self.stop_trigger(self)), tuple(interrupt.received))
            )
            finished, signals = map(any, zip(*votes))
            if finished or signals:
                received = {number for _, numbers in votes for number in numbers}
                # Ctrl-C has nothing left to stop after the last iteration, but SIGTERM ends the program.
                return received if SIGTERM in received or not finished else set()
            with reporter.listening(names) as self.observation:
                updater.update()
                if updater.iteration == 1:
                    self._check_epochs_agree()
                for entry in entries:
                    if entry.trigger(self):
                        entry.extension(self)

    def _check_epochs_agree(self) -> None:
        shares = self.updater.process_group.gather("starting", self.updater.epoch_detail)
        if len(set(shares)) > 1:
            raise ValueError(
                f"a batch must be the same share of an epoch on every rank, got {shares}: "
                "split the data with scatter_dataset, and use one batch size and repeat=True"
            )

    def _stop_clock(self) -> None:
        self._earlier_time = self.elapsed_time
        self._started_at = None

    def _snapshots(self) -> list[Snapshot]:
        return [entry.extension for entry in self._entries.values() if isinstance(entry.extension, Snapshot)]

    def _last_snapshot(self) -> str | None:
        own = (entry.extension for entry in self._entries.values() if self._is_for_resuming(entry))
        return next(own, snapshot()).save(self)

    def _say_how_to_resume(self, path: str | None) -> None:
        if self.updater.process_group.rank == 0:
            print(
                f"\nInterrupted after iteration {self.updater.iteration}. To resume, run again with\n"
                f"    --resume {path}\nor, in a script without that option, call before trainer.run():\n"
                f"    minilow.serializers.load_npz({path!r}, trainer)",
                file=sys.stderr,
                flush=True,
            )

    def serialize(self, serializer: Serializer) -> None:
        """Save or load the updater, and every extension and trigger that has state."""
        self.updater.serialize(serializer["updater"])
        self.updater.process_group.serialize_own(serializer, self._serialize_own)
        self._run.serialize(serializer)
        elapsed = self.elapsed_time
        self._earlier_time += real("elapsed_time", serializer("elapsed_time", elapsed), 0, 2**40) - elapsed

    def _serialize_own(self, serializer: Serializer) -> None:
        serialize_if_stateful(serializer["stop_trigger"], self.stop_trigger)
        for name, entry in self._entries.items():
            serialize_if_stateful(serializer["extensions"][name], entry.extension)
            if is_loading(serializer) and hasattr(entry.extension, "_check_loaded"):
                entry.extension._check_loaded(self)
            if not isinstance(entry.trigger, Interval):  # asked at every iteration, it needs no memory
                serialize_if_stateful(serializer["extension_triggers"][name], entry.trigger)
        for number, trigger in enumerate(self._held_triggers()):
            child = serializer[f"held_triggers/{number}/{trigger._key}"]
            if is_saving(child) or is_stored(child, "best"):  # the snapshots of 0.1 have none
                trigger.serialize(child)

    def _held_triggers(self) -> list[ValueTrigger]:
        """Return the triggers that only functions hold, which would otherwise forget their best values."""
        parts = [self.stop_trigger]
        for entry in self._entries.values():
            parts += [entry.extension, entry.trigger]
        functions = [part for part in parts if not hasattr(part, "serialize")]
        held = dict.fromkeys(trigger for function in functions for trigger in _value_triggers(function))
        return [trigger for trigger in held if trigger not in parts]
