"""Choosing a step and a zero point for data. It runs on the host, so every device gets the same ones."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from minilow import cuda
from minilow.cuda import Array

METHODS = ("mse", "max", "percentile")
KEPT_SHARE = 0.9999  # of the values, under 'percentile'
LEAST_STEP, GREATEST_STEP = 2.0**-126, 2.0**127

_PIECE = 1 << 20  # elements that are worked on at once
_DROPPED_BITS = 14  # of a float32, which leaves 512 bins to each power of two
_BINS = 2 ** (32 - _DROPPED_BITS)
_BEYOND_THE_END = np.linspace(-1, 1.5, 16, dtype=np.float32)  # where a group's largest value may land
_OCTAVES = 12  # how far below the step that clips nothing the search looks


class Sample(NamedTuple):
    """Finite float32 values (steps, n): a row for each step. `counts`, (n,) or (steps, n), weighs them."""

    values: np.ndarray
    counts: np.ndarray | None = None


class Histogram:
    """The distribution of any number of values, in at most 2¹⁸ bins that are each 0.2% wide."""

    def __init__(self) -> None:
        self.bins = self.counts = np.empty(0, np.intp)
        self.sums: Array = np.empty(0)
        self.ends = np.zeros(2, np.float32)  # the least and the greatest value, or 0
        self.waiting: list[np.ndarray] = []
        self.waiting_size = 0

    def add(self, x: Array) -> None:
        """Count the finite values of `x`. Small arrays wait for more, since a pass visits every bin."""
        self.waiting.append(cuda.to_cpu(x).astype(np.float32).ravel(order="K"))
        self.waiting_size += x.size
        if self.waiting_size > _BINS // 4:
            self._count()

    def _count(self) -> None:
        flat = self.waiting[0] if len(self.waiting) == 1 else np.concatenate([self.ends[:0], *self.waiting])
        self.waiting, self.waiting_size = [], 0
        for start in range(0, flat.size, _PIECE):
            values = flat[start : start + _PIECE]
            self.ends[:] = min(self.ends[0], values.min()), max(self.ends[1], values.max())
            bins = (values.view(np.uint32) >> _DROPPED_BITS).astype(np.intp)
            counts, sums = np.bincount(bins, minlength=_BINS), np.bincount(bins, values, _BINS)
            counts[self.bins] += self.counts
            sums[self.bins] += self.sums
            self.bins = np.flatnonzero(counts > 0)
            self.counts, self.sums = counts[self.bins], sums[self.bins]

    def sample(self) -> Sample:
        """Return the mean of each bin, and the two ends with no weight."""
        self._count()
        values = np.append(self.sums / self.counts, self.ends).astype(np.float32)
        return Sample(values[None], np.append(self.counts, [0, 0]))


def sample_of(x: Array, per_channel: bool) -> Sample:
    """Return the slices of `x` along axis 0, or all of it; condensed, if that is large."""
    if per_channel or x.size <= 4096:
        return Sample(cuda.to_cpu(x).astype(np.float32, order="C").reshape(len(x) if per_channel else 1, -1))
    histogram = Histogram()
    histogram.add(x)
    return histogram.sample()


def weights_to_fit(W: Array) -> Array:
    """Return W, or if it is all zeros, weights of a usual size: a step from its first update would pin it."""
    if W.any():
        return W
    reach = math.sqrt(3 / math.prod(W.shape[1:]))
    return np.resize(np.array([reach, -reach], np.float32), W.shape)


class Fit:
    """Steps and zero points for the rows of a sample, under the levels from `low` to `high`.

    They start as those that just hold `share` of the values. A row of zeros gets the others' greatest step.
    """

    def __init__(
        self, sample: Sample, span: tuple[int, int], asymmetric: bool, power_of_two: bool, share: float = 1
    ) -> None:
        self.sample, (self.low, self.high) = sample, span
        self.asymmetric, self.power_of_two = asymmetric, power_of_two
        if not (self.low or asymmetric):  # a negative value has the same error under every step
            self.sample = sample._replace(values=sample.values.clip(0))
        if asymmetric:
            below, above = self._reach(-sample.values, share), self._reach(sample.values, share)
            step = (below + above) / (self.high - self.low)
        else:
            step = self._reach(abs(self.sample.values), share) / self.high
        step = np.where(step > 0, step, step.max() or 1).clip(LEAST_STEP, GREATEST_STEP)
        self.step = (np.exp2(np.ceil(np.log2(step))) if power_of_two else step).astype(np.float32)
        self.zero = np.zeros_like(self.step)
        if asymmetric:
            self.zero[:] = self.low + np.rint(below / step)

    def _reach(self, values: np.ndarray, share: float) -> np.ndarray:
        """Return each row's quantile, or if that is not positive its maximum, or 0."""
        top, counts = values.max(axis=1).clip(0).astype(np.float64), self.sample.counts
        if share == 1:
            return top
        if counts is None:
            quantile = np.quantile(values.astype(np.float64), share, axis=1)
        else:
            order = np.argsort(values[0])
            ends = np.cumsum(counts[order])
            part, rank = math.modf(share * (ends[-1] - 1))
            lower, upper = values[0, order[np.searchsorted(ends, [rank, rank + (part > 0)], "right")]]
            quantile = np.array([(1 - part) * float(lower) + part * float(upper)])
        return np.where(quantile > 0, quantile, top)

    def minimize_error(self) -> None:
        """Search for the least squared error: from coarse to fine, and with more trials for few values."""
        widest, count = self.step[:, None].astype(np.float64), self._trials()
        spread = _OCTAVES * np.linspace(0, 1, count) ** 2  # wide formats have their best step near the widest
        octaves = np.arange(_OCTAVES + 1.0) if self.power_of_two else spread
        for _ in range(3 if self.asymmetric else 1):
            best = self._try(widest * np.exp2(-octaves), self.zero[:, None])
            if self.asymmetric:
                self.choose_zero()
            radius = np.diff(octaves, append=2 * octaves[-1] - octaves[-2])[best, None]
            for _ in range(0 if self.power_of_two else 2):
                self._try(
                    self.step[:, None] * np.exp2(radius * np.linspace(-1, 1, count)), self.zero[:, None]
                )
                radius = radius * 2 / count

    def choose_zero(self) -> None:
        """Search for the zero point with the least squared error, under the steps as they are."""
        moves = np.unique(np.rint((self.high - self.low) * np.linspace(-1, 1, 2 * self._trials()) ** 3))
        self._try(self.step[:, None], (self.zero[:, None] + moves).clip(self.low, self.high))

    def _trials(self) -> int:
        return min(max(_PIECE // self.sample.values.size, 12), 256)

    def _try(self, steps: np.ndarray, zeros: np.ndarray) -> np.ndarray:
        """Keep the best of the present pair and these (rows, trials). Return which trial came nearest."""
        steps, zeros = np.broadcast_arrays(steps.clip(LEAST_STEP, GREATEST_STEP), zeros)
        steps, zeros = (
            np.c_[old, new].astype(np.float32) for old, new in ((self.step, steps), (self.zero, zeros))
        )
        errors, (values, counts) = np.empty(steps.shape), self.sample
        counts = None if counts is None else np.broadcast_to(counts, values.shape)
        height = max(1, _PIECE // 8 // (steps.shape[1] * values.shape[1]))
        for rows in (slice(top, top + height) for top in range(0, len(values), height)):
            with np.errstate(over="ignore", invalid="ignore"):  # under a step that the user chose
                v = values[rows, None] / steps[rows, :, None]
                if self.asymmetric:
                    v += zeros[rows, :, None]
                levels = np.rint(v)
                v -= levels.clip(self.low, self.high, out=levels)
                errors[rows] = np.einsum("rtn,rtn->rt", v, v if counts is None else v * counts[rows, None])
        errors *= np.square(steps, dtype=np.float64)
        chosen = np.arange(len(values)), errors.argmin(axis=1)
        self.step, self.zero = steps[chosen], zeros[chosen]
        return errors[:, 1:].argmin(axis=1)


def signed_steps(groups: np.ndarray, costs: np.ndarray | None, span: tuple[int, int]) -> np.ndarray:
    """Return a step for each row of `groups`, which takes its largest value to near the low end of `span`.

    Several such steps are tried. Each is then fitted to its own integers by least squares, in which `costs`
    weighs the errors, and the best is kept. A row of zeros gets the others' greatest step.
    """
    low, high = span
    steps = np.zeros(len(groups), np.float32)
    height = _PIECE // 16 // groups.shape[1]
    for rows in (slice(top, top + height) for top in range(0, len(groups), height)):
        x = groups[rows].T.copy()  # so that the sums run across the rows
        cost = np.ones_like(x) if costs is None else costs[rows].T.copy()
        peak = np.where(x.max(axis=0) > -x.min(axis=0), x.max(axis=0), x.min(axis=0))
        x /= np.where(peak == 0, 1, peak)
        weighted, best = cost * x, np.zeros_like(peak)
        for end in low - _BEYOND_THE_END:
            levels = np.rint(x * end).clip(low, high)
            along = np.einsum("gr,gr->r", weighted, levels)
            step = along / np.maximum(np.einsum("gr,gr->r", cost * levels, levels), LEAST_STEP)
            explained = along * step  # of the weighted sum of squares
            steps[rows] = np.where(explained > best, step * peak, steps[rows])
            best = np.maximum(best, explained)
    return np.where(steps == 0, abs(steps).max() or 1, steps)
