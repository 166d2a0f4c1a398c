"""Putting Ctrl-C and SIGTERM off until the iteration is over."""

from __future__ import annotations

import contextlib
import math
import os
import signal
import socket
import threading
from collections.abc import Iterator
from os import _exit
from signal import SIGINT, SIGTERM

TERMINATED = 128 + SIGTERM
_DEFAULT_HANDLERS: dict[int, object] = {SIGINT: signal.default_int_handler, SIGTERM: signal.SIG_DFL}


class Interrupted(KeyboardInterrupt, SystemExit):
    """A KeyboardInterrupt that, if nothing catches it, ends the program with status 130 and no traceback."""

    def __init__(self) -> None:
        SystemExit.__init__(self, 128 + SIGINT)


class DeferredInterrupt:
    """Inside a `with` block, Ctrl-C and SIGTERM are only added to `received`.

    A second Ctrl-C interrupts at once. A second SIGTERM does not, since a scheduler and `mpiexec` may each
    send one. With `shared`, other processes take part in stopping, so SIGTERM starts a time-out.
    """

    def __init__(self, shared: bool) -> None:
        self.received: set[int] = set()
        self._shared = shared

    def __enter__(self) -> DeferredInterrupt:
        with contextlib.ExitStack() as undo:
            # A program's own handlers stay, and only the main thread may set one.
            for number, default in _DEFAULT_HANDLERS.items():
                if (
                    threading.current_thread() is threading.main_thread()
                    and signal.getsignal(number) is default
                ):
                    undo.callback(signal.signal, number, signal.signal(number, self._handle))
            if self._shared and signal.getsignal(SIGTERM) == self._handle:
                undo.enter_context(_time_out(_patience()))
            self._undo = undo.pop_all()
        return self

    def _handle(self, number: int, frame: object) -> None:
        if number == SIGINT and SIGINT in self.received:
            raise KeyboardInterrupt
        self.received.add(number)

    def __exit__(self, error: type[BaseException] | None, *details: object) -> None:
        self._undo.close()
        if SIGTERM in self.received and error in (None, Interrupted):  # it came after the last look
            raise SystemExit(TERMINATED)


def _patience() -> float:
    text = os.environ.get("MINILOW_STOP_TIMEOUT", "").strip() or "30"
    with contextlib.suppress(ValueError):
        if 0 < float(text) < math.inf:
            return min(float(text), threading.TIMEOUT_MAX)
    raise ValueError(f"MINILOW_STOP_TIMEOUT must be a positive number of seconds, got {text!r}")


@contextlib.contextmanager
def _time_out(seconds: float) -> Iterator[None]:
    """End the process if the block is still running that long after a SIGTERM.

    Python runs no handler while MPI waits for another rank, so a thread listens on the wake-up socket.
    """
    reader, writer = socket.socketpair()
    over = threading.Event()
    message = (
        f"The ranks did not all stop within {seconds:g} s of SIGTERM (MINILOW_STOP_TIMEOUT): giving up.\n"
    )

    def watch() -> None:
        with reader:
            while number := reader.recv(1):
                if number[0] == SIGTERM and not over.wait(seconds):
                    with contextlib.suppress(OSError):
                        os.write(2, message.encode())
                    _exit(TERMINATED)

    with writer:
        writer.setblocking(False)
        previous = signal.set_wakeup_fd(writer.fileno())
        threading.Thread(target=watch, daemon=True).start()
        try:
            yield
        finally:
            signal.set_wakeup_fd(previous)
            over.set()
            with contextlib.suppress(OSError):
                writer.shutdown(socket.SHUT_WR)  # closing is not enough if a forked child holds it too


def _is_deferring() -> bool:
    return isinstance(getattr(signal.getsignal(SIGTERM), "__self__", None), DeferredInterrupt)


def _hold_sigterm(how: int) -> None:
    if _is_deferring():
        signal.pthread_sigmask(how, [SIGTERM])


def _release_child() -> None:
    """Let SIGTERM end a forked worker: that is how `multiprocessing` stops one, and it then waits."""
    if _is_deferring():
        signal.set_wakeup_fd(-1)
        signal.signal(SIGTERM, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [SIGTERM])


if hasattr(os, "register_at_fork"):  # held across the fork, or one sent to the new child at once is lost
    os.register_at_fork(
        before=lambda: _hold_sigterm(signal.SIG_BLOCK),
        after_in_parent=lambda: _hold_sigterm(signal.SIG_UNBLOCK),
        after_in_child=_release_child,
    )
