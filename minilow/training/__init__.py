"""The training loop and its extensions."""

from minilow.training import extensions, triggers, updaters
from minilow.training.trainer import Trainer

__all__ = ["Trainer", "extensions", "triggers", "updaters"]
