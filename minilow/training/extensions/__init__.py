"""What a trainer does between iterations: `trainer.extend(extensions.LogReport())`."""

from minilow.training.extensions._console import PrintReport, ProgressBar
from minilow.training.extensions._evaluator import Evaluator
from minilow.training.extensions._flip_ratio import FlipRatio
from minilow.training.extensions._log import LogReport
from minilow.training.extensions._plot import PlotReport
from minilow.training.extensions._shifts import CosineShift, ExponentialShift
from minilow.training.extensions._snapshot import snapshot

__all__ = [
    "CosineShift",
    "Evaluator",
    "ExponentialShift",
    "FlipRatio",
    "LogReport",
    "PlotReport",
    "PrintReport",
    "ProgressBar",
    "snapshot",
]
