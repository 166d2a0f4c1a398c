"""What a trainer does between iterations: `trainer.extend(extensions.LogReport())`."""

from minilow.training.extensions.console import PrintReport, ProgressBar
from minilow.training.extensions.evaluator import Evaluator
from minilow.training.extensions.flip_ratio import FlipRatio
from minilow.training.extensions.log import LogReport
from minilow.training.extensions.plot import PlotReport
from minilow.training.extensions.shifts import (
    CosineShift,
    ExponentialShift,
    LinearShift,
    MultistepShift,
    WarmupShift,
    observe_lr,
)
from minilow.training.extensions.snapshots import snapshot

__all__ = [
    "CosineShift",
    "Evaluator",
    "ExponentialShift",
    "FlipRatio",
    "LinearShift",
    "LogReport",
    "MultistepShift",
    "PlotReport",
    "PrintReport",
    "ProgressBar",
    "WarmupShift",
    "observe_lr",
    "snapshot",
]
