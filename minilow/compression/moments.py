"""The means and the second moments of the vectors that a layer multiplies by its filters."""

import math

import numpy as np

from minilow import cuda
from minilow.cuda import Array
from minilow.functions.convolution import Convolution2D, TransposedConvolution2D
from minilow.functions.quantized_product import Product
from minilow.kernels.window import Axis
from minilow.quantizers import slots

_WIDEST = 6144  # terms whose products with each other are kept; a longer filter is cut into parts
_PIECE = 1 << 22  # elements that are gathered at once
_MOST_GROWTH = 16  # of a token that is nearly zeros
_ENOUGH_ROWS = 16384  # and 8 for each term


def parts_of(terms: int, groups: int) -> list[slice]:
    """Cut the terms of a filter into runs of equal length, whose moments fit in memory for all the groups."""
    widest = math.ceil(_WIDEST / math.sqrt(groups))
    length = math.ceil(terms / math.ceil(terms / widest))
    return [slice(start, start + length) for start in range(0, terms, length)]


class Moments:
    """Sums over a layer's quantised input vectors x: a dense layer's rows, or a convolution's windows.

    A vector has the layout of a filter, and one part for each group of channels. Of a large input, only some
    are drawn, an equal number from each of `batch_count` batches.

    Attributes:
        count: How many vectors were drawn.
        mass: Their total weight. Each has the weight 1, except for tokens, which count as if all were equally
            large.
        sums: Σ x, as (groups, terms).
        products: For each of `parts`, Σ x·xᵀ as (groups, length, length).
    """

    def __init__(self, groups: int, terms: int, batch_count: int) -> None:
        self.rows_per_call = math.ceil((_ENOUGH_ROWS + 8 * terms) / batch_count)
        self.rows_per_piece = max(_PIECE // (groups * terms), 1)
        self.parts = parts_of(terms, groups)
        self.count = 0
        self.mass = 0.0
        self.sums = np.zeros((groups, terms))
        lengths = [len(range(terms)[part]) for part in self.parts]
        self.products = [np.zeros((groups, n, n), np.float32) for n in lengths]
        self._waiting: list[np.ndarray] = []
        self._waiting_rows = 0
        self._rng = np.random.default_rng(0)

    def add(self, product: Product, x: Array, W: Array, are_tokens: bool) -> None:
        """Count the vectors of one call."""
        x, W = product.arranged(x, W)
        x = x.astype(np.float32, copy=False)
        if (quantizer := product.quantizers[0]) is not None:
            x = slots.rounded(quantizer, x, product.axes[0])
        vectors = _Vectors(product, x, W)
        drawn = self._rng.choice(vectors.count, min(vectors.count, self.rows_per_call), replace=False)
        for start in range(0, len(drawn), self.rows_per_piece):
            numbers = drawn[start : start + self.rows_per_piece]
            rows = vectors.take(numbers)
            factors = _token_factors(rows[0]) if are_tokens else np.ones(len(numbers), np.float32)
            weights = factors * factors
            self.count += len(numbers)
            self.mass += float(weights.sum())
            self.sums += weights @ rows
            self._waiting.append(rows * factors[:, None])
            self._waiting_rows += len(numbers)
            # A few rows wait for more, since each sum passes over all the products.
            if self._waiting_rows >= min(self.rows_per_piece, rows.shape[2] // 4):
                self.finish()

    def finish(self) -> None:
        """Add the rows that are waiting to `products`."""
        if not self._waiting:
            return
        rows = np.concatenate(self._waiting, axis=1)
        self._waiting = []
        self._waiting_rows = 0
        for part, products in zip(self.parts, self.products):
            x = rows[:, :, part]
            products += x.swapaxes(1, 2) @ x


def _token_factors(tokens: np.ndarray) -> np.ndarray:
    """Return what gives each token the median's norm. A few vast ones would drown the others."""
    norms = np.linalg.norm(tokens, axis=1)
    usual = np.median(norms) or norms.max() or 1
    return usual / np.maximum(norms, usual / _MOST_GROWTH)


class _Vectors:
    """The numbered input vectors of one call, on the host."""

    def __init__(self, product: Product, x: Array, W: Array) -> None:
        x = cuda.to_cpu(x)
        self.window = None
        if not isinstance(product, Convolution2D):
            self.rows = x.reshape(-1, x.shape[-1])
            self.count = len(self.rows)
            return
        self.groups = product.groups
        self.pad_value = product.pad_value
        self.images = x.transpose(0, 2, 3, 1)
        window = product.window(x.shape[2:], W.shape[2:])
        self.window = [window.vertical, window.horizontal]
        if isinstance(product, TransposedConvolution2D):
            self.window = [axis.transposed() for axis in self.window]
        self.places = (len(x), self.window[0].count, self.window[1].count)
        self.count = math.prod(self.places)

    def take(self, numbers: np.ndarray) -> np.ndarray:
        """Return some of them as (groups, vectors, terms)."""
        if self.window is None:
            return self.rows[None, numbers]
        image, down, across = np.unravel_index(numbers, self.places)
        line, has_line = _pixels(self.window[0], down)
        column, has_column = _pixels(self.window[1], across)
        taps = self.images[image[:, None, None], line[:, :, None], column[:, None, :]]
        taps[~(has_line[:, :, None] & has_column[:, None, :])] = self.pad_value
        by_channel = taps.transpose(0, 3, 1, 2).reshape(len(numbers), self.groups, -1)
        return np.ascontiguousarray(by_channel.swapaxes(0, 1))


def _pixels(axis: Axis, windows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the pixel that each tap of some windows reads, and whether it is one and not padding."""
    places = windows[:, None] * axis.stride + np.arange(axis.ksize) * axis.dilate - axis.pad
    pixels, rest = np.divmod(places, axis.spread)
    inside = (rest == 0) & (pixels >= 0) & (pixels < axis.size)
    return pixels * inside, inside
