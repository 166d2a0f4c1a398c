"""Putting Ctrl-C off until the iteration is over."""

from __future__ import annotations

import signal
import threading
from typing import Any


class Interrupted(KeyboardInterrupt, SystemExit):
    """A KeyboardInterrupt that, if nothing catches it, ends the program with status 130 and no traceback."""

    def __init__(self) -> None:
        SystemExit.__init__(self, 128 + signal.SIGINT)


class DeferredInterrupt:
    """Inside a `with` block, the first Ctrl-C only sets `requested`; a second one interrupts at once."""

    requested = False

    def __enter__(self) -> DeferredInterrupt:
        # A program's own handler stays, and only the main thread may set one.
        self._active = (
            threading.current_thread() is threading.main_thread()
            and signal.getsignal(signal.SIGINT) is signal.default_int_handler
        )
        if self._active:
            signal.signal(signal.SIGINT, self._handle)
        return self

    def _handle(self, *details: Any) -> None:
        if self.requested:
            raise KeyboardInterrupt
        self.requested = True

    def __exit__(self, *details: Any) -> None:
        if self._active:
            signal.signal(signal.SIGINT, signal.default_int_handler)
