"""Giving each output channel of a quantised model the mean and the variance that it has in the original.

Rounding moves both, and the activations hand that on from layer to layer. So a layer's correction depends on
those before it. One pass finds them all: each layer's outputs are corrected as they are made, by the running
sums over the batches so far. Those are noisy for the first batch, so it runs again at the end.
"""

import collections
import copy
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from minilow import cuda
from minilow.compression.batches import StoredBatches
from minilow.core.containers import ChainList
from minilow.core.function import Arrays, Function, traced_by
from minilow.core.link import Link
from minilow.core.variable import Variable
from minilow.functions.quantized_product import Product
from minilow.inference.tracing.stand_in import standing_in
from minilow.inference.tracing.tracer import Trace

_PRIOR_COUNT = 16  # values that are taken to need no correction, so that one from little data stays small
_MOST_GAIN = 1.25  # a channel that is quiet on these data may be mostly noise, and still matter on others


class Correction:
    """A gain and an offset for each channel of a layer, which make gain·y + offset like the original."""

    def __init__(self, channels: int) -> None:
        self.count = 0
        self.sums = np.zeros((2, 2, channels))  # the original's, and the layer's own

    def add(self, count: int, original: np.ndarray, own: np.ndarray) -> None:
        """Count the outputs of one call. Each array has Σ y and Σ y² of the channels."""
        self.count += count
        self.sums += np.stack([original, own])

    def remove(self, share: "Correction") -> None:
        self.count -= share.count
        self.sums -= share.sums

    def gain_and_offset(self) -> tuple[np.ndarray, np.ndarray]:
        means, squares = self.sums.swapaxes(0, 1) / max(self.count, 1)
        # What is below the sums' own precision counts as no variance.
        variances = np.maximum(squares - means * means, 1e-10 * squares.max(axis=0) + 1e-100)
        trust = self.count / (self.count + _PRIOR_COUNT)
        gain = np.sqrt(variances[0] / variances[1]).clip(1 / _MOST_GAIN, _MOST_GAIN) ** trust
        return gain, means[1] + trust * (means[0] - means[1]) - gain * means[1]


def corrections(
    original: Link, model: Link, paths: Iterable[str], batches: StoredBatches
) -> dict[str, Correction]:
    """Return a correction for each of the layers of `model` at `paths`."""
    both = ChainList(original.copy(), model.copy())  # a list would give the links themselves a name
    with standing_in(both, batches.example()) as stand_in:
        corrector = _Corrector(stand_in.running, set(paths))
        exact, quantised = stand_in.model.children()

        def count(inputs: Arrays) -> None:
            corrector.waiting.clear()
            with traced_by(corrector):
                exact(*[x.copy() for x in inputs])
                quantised(*inputs)

        for number, inputs in enumerate(batches):
            count(inputs)
            if number == 0:
                first = copy.deepcopy(corrector.corrections)
        if len(batches) > 1:
            for path, share in first.items():
                corrector.corrections[path].remove(share)
            count(next(iter(batches)))
    return corrector.corrections


class _Corrector(Trace):
    """Sees the calls of the original, whose paths start with /0, and then the same ones of the model."""

    def __init__(self, running: Sequence[str], paths: set[str]) -> None:
        super().__init__(running)
        self.paths = paths
        self.waiting: dict[str, collections.deque[tuple[int, np.ndarray]]] = collections.defaultdict(
            collections.deque
        )
        self.corrections: dict[str, Correction] = {}

    def call(self, function: Function, inputs: Sequence[Any], run: Callable[..., Any]) -> Any:
        result = super().call(function, inputs, run)
        owner = self.running[-1][:2]
        path = self.running[-1][2:] or "/"
        if not (isinstance(function, Product) and path in self.paths and result.size):
            return result
        axis = function.axes[2] % result.ndim
        y = result.xp.moveaxis(result.array, axis, -1)
        rows = cuda.to_cpu(y).reshape(-1, y.shape[-1])
        sums = np.stack([rows.sum(0, np.float64), np.einsum("rc,rc->c", rows, rows, dtype=np.float64)])
        if owner == "/0":
            self.waiting[path].append((len(rows), sums))
            return result
        count, original = self.waiting[path].popleft() if self.waiting[path] else (0, sums)
        if count != len(rows):  # the model's Python has taken another way than the original's
            return result
        correction = self.corrections.setdefault(path, Correction(y.shape[-1]))
        correction.add(count, original, sums)
        gain, offset = (
            cuda.to_device(cuda.device_of(y), v.astype(y.dtype)) for v in correction.gain_and_offset()
        )
        return Variable(result.xp.moveaxis(y * gain + offset, -1, axis))
