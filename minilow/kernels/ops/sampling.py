"""A sparse linear map along one axis, as in resizing and repeating, and its adjoint."""

from __future__ import annotations

import dataclasses
import functools

import numpy as np

from minilow.cuda import Array, get_array_module
from minilow.kernels.device.uploads import tables


@dataclasses.dataclass
class Sampling:
    """Slice j of the result is Σᵢ weights[i, j]·x[sources[i, j]], for `size` slices of x.

    Both tables are on the host. Without weights, they are all 1.
    """

    sources: np.ndarray
    weights: np.ndarray | None
    size: int

    def apply(self, x: Array, axis: int) -> Array:
        y = None
        for i, sources in enumerate(self.sources):
            term = self._taken(x, axis, sources, None if self.weights is None else self.weights[i])
            y = term if y is None else get_array_module(x).add(y, term, out=y)
        return y

    def adjoint(self, g: Array, axis: int) -> Array:
        """Each slice gathers from those that read it, which is much quicker than scattering."""
        gx = get_array_module(g).zeros((*g.shape[:axis], self.size, *g.shape[axis + 1 :]), g.dtype)
        for slices, entries in self._readers:
            weights = None if self.weights is None else self.weights.ravel()[entries]
            terms = self._taken(g, axis, entries % self.sources.shape[1], weights)
            gx[(slice(None),) * axis + (_beside(slices, g),)] = terms.sum(axis=axis)
        return gx

    @functools.cached_property
    def _readers(self) -> list[tuple[np.ndarray, np.ndarray]]:
        """For each number of readers, the slices that have so many, and their places in the tables."""
        sources = self.sources.ravel()
        order, counts = sources.argsort(kind="stable"), np.bincount(sources, minlength=self.size)
        starts = counts.cumsum() - counts
        groups = ((np.flatnonzero(counts == count), count) for count in np.unique(counts[counts > 0]))
        return [(slices, order[starts[slices] + np.arange(count)[:, None]]) for slices, count in groups]

    @staticmethod
    def _taken(x: Array, axis: int, sources: np.ndarray, weights: np.ndarray | None) -> Array:
        y = x.take(_beside(sources, x), axis=axis)
        if weights is not None:
            y *= _beside(weights.astype(x.dtype), x).reshape(*weights.shape, *[1] * (x.ndim - 1 - axis))
        return y


def _beside(table: np.ndarray, like: Array) -> Array:
    if isinstance(like, np.ndarray):
        return table
    return tables((table.shape, table.dtype, table.tobytes()), like, lambda: [table])[0]


def interpolation(size: int, count: int, mode: str, align_corners: bool) -> Sampling:
    """Return the map from `size` pixels to `count`, in one of the modes of `ResizeImages`."""
    places = np.arange(count, dtype=np.int64)
    if mode == "nearest":
        return Sampling((places * size // count)[None], None, size)
    if mode == "nearest_in_floats":
        return Sampling(np.minimum((places * (size / count)).astype(np.int64), size - 1)[None], None, size)
    if align_corners:
        centres = np.linspace(0, size - 1, count)
    else:
        centres = np.maximum((places + 0.5) * (size / count) - 0.5, 0)
    shares, whole = np.modf(centres)
    sources = np.minimum([whole, whole + 1], size - 1).astype(np.int64)
    return Sampling(sources, np.array([1 - shares, shares]), size)
