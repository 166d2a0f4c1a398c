"""Data sets that make each example when it is asked for, and those that are views of another."""

from collections.abc import Callable
from typing import Any, Protocol

import numpy as np

from minilow import random
from minilow.datasets.transforms import check_transform
from minilow.utils.arguments import integer


class Examples(Protocol):
    """What serves as a data set."""

    def __len__(self) -> int: ...

    def __getitem__(self, index: Any, /) -> Any: ...


class Dataset:
    """Gives an example for an integer, and a list of examples for a slice, a list or an array of indices."""

    def __len__(self) -> int:
        raise NotImplementedError

    def _example(self, index: int) -> object:
        raise NotImplementedError

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            index = range(len(self))[index]
        elif not isinstance(index, list) and not getattr(index, "ndim", 0):
            return self._example(index)
        return [self._example(i) for i in index]


class TransformDataset(Dataset):
    """Example i is `transform(dataset[i])`, computed anew each time. It must not change its argument.

    A random transform of your own should draw from `minilow.random.generator()`, so that runs resume exactly.
    """

    def __init__(self, dataset: Examples, transform: Callable[[Any], Any]) -> None:
        check_dataset(dataset)
        check_transform("transform", transform)
        self._dataset = dataset
        self._transform = transform

    def __len__(self) -> int:
        return len(self._dataset)

    def _example(self, index: int) -> object:
        return self._transform(self._dataset[index])

    def __getattr__(self, name: str) -> object:
        if name in ("epoch_shortfall", "process_group"):  # a share of `scatter_dataset` stays one
            return getattr(self._dataset, name)
        raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")


class Subset(Dataset):
    """The examples of `dataset` at `indices`."""

    def __init__(self, dataset: Examples, indices: range | np.ndarray) -> None:
        self._dataset = dataset
        self._indices = indices

    def __len__(self) -> int:
        return len(self._indices)

    def _example(self, index: int) -> object:
        return self._dataset[int(self._indices[index])]


def split_dataset_random(
    dataset: Examples, first_size: int, seed: int | None = None
) -> tuple[Subset, Subset]:
    """Return `first_size` examples chosen at random, and the rest. Nothing is copied.

    A `seed` from 0 to 2³² − 1 always gives the same split, which is also Chainer's. Without one the split
    follows `minilow.random.seed`. Without either, a program's n-th split is the same in every run, so that
    neither a resumed run nor another rank trains on the part that was held out.
    """
    check_dataset(dataset)
    first_size = integer("first_size", first_size, 0, len(dataset))
    seed = random.repeatable_key() % 2**32 if seed is None else integer("seed", seed, 0, 2**32 - 1)
    order = np.random.RandomState(seed).permutation(len(dataset))
    return Subset(dataset, order[:first_size]), Subset(dataset, order[first_size:])


def check_dataset(dataset: object) -> None:
    """Refuse what has no length or no indexing."""
    if not hasattr(dataset, "__len__") or not hasattr(dataset, "__getitem__"):
        raise TypeError(f"dataset must have a length and indexing, got {type(dataset).__name__}")
