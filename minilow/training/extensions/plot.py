"""Curves of reported values."""

import importlib.util
import os
from collections.abc import Callable, Iterable

from minilow.core.serializer import Serializer
from minilow.serializers import serialize_json
from minilow.training.extensions.base import is_leader, key_list, output_path
from minilow.training.intervals import Period, Training, Trigger
from minilow.training.means import Periods, is_point
from minilow.utils.arguments import choice, import_extra


class PlotReport:
    """Draws the means of reported scalars over each period. It needs the 'plot' extra, and no display.

    Args:
        y_keys: The curves, such as 'main/loss'.
        x_key: 'iteration', 'epoch' or a reported key.
        trigger: The end of a period.
        postprocess: Called with (figure, axes, the period's means) before the figure is saved.
        filename: The file in the trainer's folder, 'plot.png' by default; its suffix gives the format.
        marker: Matplotlib's marker of the points.
        grid: Whether to draw a grid.
        file_name: Another name for `filename`.
    """

    writes_files = True

    def __init__(
        self,
        y_keys: str | Iterable[str],
        x_key: str = "iteration",
        trigger: Period | Trigger = (1, "epoch"),
        postprocess: Callable[..., None] | None = None,
        filename: str | None = None,
        marker: str = "x",
        grid: bool = True,
        *,
        file_name: str = "plot.png",
    ) -> None:
        self._figure_class = import_extra("matplotlib.figure", "plot", "plotting").Figure
        self._filename = filename or file_name
        self._format = os.path.splitext(self._filename)[1][1:].lower() or "png"
        choice("the suffix of filename", self._format, self._figure_class().canvas.get_supported_filetypes())
        self._y_keys = key_list(y_keys)
        self._x_key = x_key
        self._periods = Periods([*self._y_keys, x_key], trigger)
        self._postprocess = postprocess
        self._marker = marker
        self._grid = grid
        self._curves: dict[str, list[list[float]]] = {}

    @staticmethod
    def available() -> bool:
        """Return whether Matplotlib is installed."""
        return importlib.util.find_spec("matplotlib") is not None

    def _follow(self, keys: Iterable[str]) -> None:
        """Plot `keys` from now on."""
        self._y_keys = list(keys)
        self._periods.keys = [*self._y_keys, self._x_key]

    def __call__(self, trainer: Training) -> None:
        means = self._periods.observe(trainer)
        if means is None:
            return
        if self._x_key not in means:
            raise ValueError(f"x_key must be 'iteration', 'epoch' or a reported key, got {self._x_key!r}")
        for key in self._y_keys:
            if key in means:
                self._curves.setdefault(key, []).append([means[self._x_key], means[key]])
        if self._curves and is_leader(trainer):
            self._draw(trainer, means)

    def _draw(self, trainer: Training, means: dict[str, float]) -> None:
        figure = self._figure_class(layout="constrained")
        axes = figure.add_subplot(xlabel=self._x_key)
        axes.grid(self._grid)
        for key, points in self._curves.items():
            axes.plot(*zip(*points), marker=self._marker, label=key)
        axes.legend()
        if self._postprocess is not None:
            self._postprocess(figure, axes, means)
        with trainer._run.write(trainer.out, output_path(trainer, self._filename)) as file:
            figure.savefig(file, format=self._format)

    def serialize(self, serializer: Serializer) -> None:
        self._curves = serialize_json(serializer, "curves", self._curves, _are_curves)
        self._periods.serialize(serializer)


def _are_curves(curves: object) -> bool:
    return isinstance(curves, dict) and all(
        isinstance(points, list) and all(map(is_point, points)) for points in curves.values()
    )
