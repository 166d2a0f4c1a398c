"""Several data sets read side by side."""

from collections.abc import Sequence
from typing import Any

from minilow.datasets.views import Examples


class TupleDataset:
    """Data sets of one length, such as images and labels; example i is the tuple of their i-th entries.

    A slice gives a list of such tuples. Nothing is copied.
    """

    def __init__(self, *datasets: Examples) -> None:
        lengths = [len(dataset) for dataset in datasets]
        if len(set(lengths)) != 1:
            raise ValueError(f"datasets must be one or more sequences of one length, got lengths {lengths}")
        self._datasets = datasets

    def __len__(self) -> int:
        return len(self._datasets[0])

    def __getitem__(self, index: int | slice | Sequence[int]) -> Any:
        entries = tuple([dataset[index] for dataset in self._datasets])
        return list(zip(*entries)) if isinstance(index, slice) else entries
