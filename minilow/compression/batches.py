"""The data that a user gives for calibration, as the arguments of a model."""

import itertools
import operator
from collections.abc import Callable, Iterable, Iterator
from typing import IO, TypeVar

import numpy as np

from minilow import cuda
from minilow.core.function import Arrays
from minilow.core.variable import Variable
from minilow.inference.tracing.stand_in import has_nan
from minilow.iterators import concat_examples
from minilow.utils.arguments import require

Result = TypeVar("Result")


def arguments_of(batches: object, device: int) -> Iterator[Arrays]:
    """Yield each batch as a tuple of arrays on `device`. There must be one at least, and an end."""
    if cuda.is_array(batches) or isinstance(batches, Variable) or not isinstance(batches, Iterable):
        raise TypeError(f"batches must be an iterable of batches, such as [x], got {type(batches).__name__}")
    repeats = isinstance(batches, itertools.repeat) and operator.length_hint(batches, -1) < 0
    if repeats or isinstance(batches, itertools.cycle) or getattr(batches, "repeat", False) is True:
        raise ValueError(
            f"batches must come to an end, got a {type(batches).__name__} that repeats for ever: "
            "make it with repeat=False, or take some with itertools.islice"
        )
    is_empty = True
    for batch in batches:
        is_empty = False
        yield _arguments(batch, device)
    require(not is_empty, "batches must hold at least one batch, got none")


def _arguments(batch: object, device: int) -> Arrays:
    batch = concat_examples(batch) if isinstance(batch, list) else batch
    arrays = [
        x.array if isinstance(x, Variable) else x for x in (batch if isinstance(batch, tuple) else [batch])
    ]
    if not arrays or not all(map(cuda.is_array, arrays)):
        raise TypeError(f"a batch must be an array or a tuple of them, got {type(batch).__name__}")
    return tuple(cuda.to_device(device, x) for x in arrays)


def as_example(inputs: Arrays) -> object:
    """Return a model's arguments as `standing_in` takes them."""
    return inputs if len(inputs) > 1 else inputs[0]


def run_on(model: Callable[..., Result], inputs: Arrays) -> Result:
    """Return `model(*inputs)`, and explain the failure if labels came along."""
    try:
        return model(*inputs)
    except TypeError as error:
        if len(inputs) == 1:
            raise
        raise TypeError(
            f"a batch must hold the model's arguments, with no labels unless it takes them; got "
            f"{len(inputs)} arrays, on which it failed: {error}"
        ) from error


class StoredBatches:
    """A copy of the batches in a file, so that even a generator's can be read again, one at a time."""

    def __init__(self, batches: object, file: IO[bytes], device: int) -> None:
        self.file = file
        self.device = device
        self.after_each: Callable[[], object] = lambda: None  # for a progress bar
        self.array_counts: list[int] = []
        for number, inputs in enumerate(arguments_of(batches, cuda.CPU)):
            require(not any(map(has_nan, inputs)), f"batches must be free of NaN, but batch {number} is not")
            if any(x.size for x in inputs):
                self.array_counts.append(len(inputs))
                for x in inputs:
                    np.save(file, x, allow_pickle=False)
        require(self.array_counts, "batches must hold at least one sample, got none")

    def __len__(self) -> int:
        return len(self.array_counts)

    def __iter__(self) -> Iterator[Arrays]:
        place = 0
        for count in self.array_counts:
            self.file.seek(place)
            arrays = [np.load(self.file) for _ in range(count)]
            place = self.file.tell()
            yield tuple(cuda.to_device(self.device, x) for x in arrays)
            self.after_each()

    def example(self) -> object:
        """Return the first batch."""
        return as_example(next(iter(self)))
