"""Ready-made function hooks."""

import sys
import time
from typing import IO, Any

from minilow import cuda
from minilow.core.function import Arrays
from minilow.core.hooks import FunctionHook
from minilow.utils.arguments import choice

__all__ = ["TimerHook"]

_UNITS = {"sec": 1, "ms": 1e3, "us": 1e6, "ns": 1e9}


class TimerHook(FunctionHook):
    """Times every Function, forward and backward. On a GPU it waits for the device around each one.

    Attributes:
        call_history: (the Function's label, seconds) for each pass so far. It grows with every call.
    """

    name = "TimerHook"

    def __init__(self) -> None:
        self.call_history: list[tuple[str, float]] = []
        self._running: list[tuple[Any, float, float]] = []  # (function, start, the total until then)
        self._total = 0.0

    def _start(self, function: Any, in_data: Arrays, out_grad: Arrays = ()) -> None:
        self._running.append((function, _now(in_data + out_grad), self._total))

    def _stop(self, function: Any, in_data: Arrays, out_grad: Arrays = ()) -> None:
        started, start, earlier = self._running.pop()
        while started is not function:  # that one raised, so it never stopped
            started, start, earlier = self._running.pop()
        seconds = _now(in_data + out_grad) - start
        self.call_history.append((function.label, seconds))
        self._total = earlier + seconds  # which includes the Functions that this one called

    forward_preprocess = backward_preprocess = _start
    forward_postprocess = backward_postprocess = _stop

    def deleted(self, owner: Any) -> None:
        self._running.clear()

    def total_time(self) -> float:
        """Return the seconds spent in Functions."""
        return self._total

    def summary(self) -> dict[str, dict[str, float]]:
        """Return, by label, the 'elapsed_time' in seconds and the 'occurrence', or number of passes."""
        totals: dict[str, dict[str, float]] = {}
        for label, seconds in self.call_history:
            total = totals.setdefault(label, {"elapsed_time": 0, "occurrence": 0})
            total["elapsed_time"] += seconds
            total["occurrence"] += 1
        return totals

    def print_report(self, unit: str = "auto", file: IO[str] | None = None) -> None:
        """Print the summary, by default to standard output.

        `unit` is 'sec', 'ms', 'us' or 'ns'; 'auto' to suit the longest time, or 'auto_foreach' to suit each.
        """
        choice("unit", unit, (*_UNITS, "auto", "auto_foreach"))
        totals, rows = self.summary(), [("FunctionName", "ElapsedTime", "Occurrence")]
        longest = max((total["elapsed_time"] for total in totals.values()), default=0)
        for label, total in totals.items():
            seconds = total["elapsed_time"]
            shown = unit if unit in _UNITS else _unit_for(longest if unit == "auto" else seconds)
            rows.append((label, f"{seconds * _UNITS[shown]:.2f}{shown}", str(total["occurrence"])))
        widths = [max(map(len, column)) for column in zip(*rows)]
        for row in rows:
            print("  ".join(map(str.rjust, row, widths)), file=file or sys.stdout, flush=True)


def _unit_for(seconds: float) -> str:
    return next((unit for unit, factor in _UNITS.items() if seconds * factor >= 1), "ns")


def _now(arrays: Arrays) -> float:
    for array in filter(cuda.on_gpu, arrays):
        array.device.synchronize()
        break
    return time.perf_counter()
