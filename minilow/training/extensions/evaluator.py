"""Measuring a model on held-out data."""

from __future__ import annotations

from collections.abc import Callable

from minilow import random
from minilow.core import reporter
from minilow.core.configuration import no_backprop_mode, using_config
from minilow.core.link import Link
from minilow.cuda import using_device
from minilow.iterators import SerialIterator, concat_examples
from minilow.optimizers.group import Group
from minilow.training.extensions.base import WRITER
from minilow.training.intervals import Training
from minilow.training.means import Means
from minilow.training.updaters import as_arguments, by_name


class Evaluator:
    """Reports the means, over a data set, of what the model reports: 'validation/main/loss' and so on.

    Batches count by their length, or for a cross entropy or accuracy by the labels that are not ignored, so
    the batch size does not bias the mean. The model runs with `config.train` false and builds no graph; the
    random state is put back. Call it with no argument to get the means without a trainer.

    Args:
        iterator: Batches that do not repeat, or a dict of iterators that has one named 'main'.
        target: The model, or a dict of links that has one named 'main'.
        converter: Turns (batch, device) into the model's arguments.
        device: Where the batches are sent.
        eval_hook: Called with the evaluator before each evaluation.
        eval_func: Called on each batch instead of the model.
        progress_bar: Not supported; true raises.
    """

    trigger = (1, "epoch")
    priority = WRITER
    default_name = "validation"
    name: str | None = None
    _group = Group()

    def __init__(
        self,
        iterator: SerialIterator | dict[str, SerialIterator],
        target: Link | dict[str, Link],
        converter: Callable[..., object] = concat_examples,
        device: int | str | None = None,
        eval_hook: Callable[[Evaluator], None] | None = None,
        eval_func: Callable[..., object] | None = None,
        *,
        progress_bar: bool = False,
    ) -> None:
        if progress_bar:
            raise ValueError("progress_bar is not supported: leave it out")
        self._iterators = by_name("iterator", iterator, "reset", "a SerialIterator")
        self._targets: dict[str, Link] = by_name("target", target, "namedlinks", "a link")
        if getattr(self._iterators["main"], "repeat", False):
            raise ValueError("iterator must have repeat=False, or the evaluation would never end")
        self.converter = converter
        self.device = device
        self.eval_hook = eval_hook
        self.eval_func = eval_func

    def get_iterator(self, name: str) -> SerialIterator:
        """Return the iterator called `name`."""
        return self._iterators[name]

    def get_target(self, name: str) -> Link:
        """Return the link called `name`."""
        return self._targets[name]

    def __call__(self, trainer: Training | None = None) -> dict[str, float]:
        # A share of `scatter_dataset` knows who has the rest, even without a trainer.
        dataset = getattr(self._iterators["main"], "dataset", None)
        self._group = getattr(
            dataset, "process_group", Group() if trainer is None else trainer.updater.process_group
        )
        state = random.get_state()
        try:
            with using_config("train", False), using_device(self._targets["main"].device):
                result = self.evaluate()
        finally:
            random.set_state(state)
        reporter.report(result)
        return result

    def evaluate(self) -> dict[str, float]:
        """Run over the data set and return the means."""
        if self.eval_hook is not None:
            self.eval_hook(self)
        iterator = self._iterators["main"]
        means = Means()
        function = self._targets["main"] if self.eval_func is None else self.eval_func
        names = reporter.observer_names(self._targets, f"{self.name}/" if self.name else "")
        iterator.reset()
        for batch in iterator:
            args, kwargs = as_arguments(self.converter(batch, self.device))
            with no_backprop_mode(), reporter.listening(names) as observation:
                function(*args, **kwargs)
            means.add(observation, len(batch))
        return means.result(self._group)
