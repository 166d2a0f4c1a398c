"""A declarative test of one call to a public function. The table is in function_cases.py."""

import dataclasses
import zlib
from collections.abc import Callable

import numpy as np

from minilow import Variable, cuda, random

DTYPES = [np.float16, np.float32, np.float64]
TOLERANCE = {np.float16: 5e-3, np.float32: 1e-5, np.float64: 1e-12}


@dataclasses.dataclass(frozen=True)
class Case:
    """One call, with its inputs and its answer.

    Attributes:
        name: The public function that it covers.
        make: Takes a generator and returns NumPy inputs; `inputs` gives the floating-point ones their dtype.
        call: Takes the inputs as Variables, on any device, and returns a Variable or a tuple of them.
        answer: Takes the inputs as NumPy arrays, in float64, and returns what `call` should.
        variant: Tells the cases of one function apart.
        smooth: Whether finite differences can check the gradient.
        dtype: The dtype of the result, if it is not that of the inputs.
    """

    name: str
    make: Callable
    call: Callable
    answer: Callable
    variant: str = ""
    smooth: bool = True
    dtype: type | None = None

    def __str__(self):
        return f"{self.name}-{self.variant}" if self.variant else self.name

    def inputs(self, dtype):
        """Return the same NumPy arrays each time."""
        arrays = map(np.asarray, self.make(np.random.default_rng(zlib.crc32(str(self).encode()))))
        return tuple(x.astype(dtype) if x.dtype.kind == "f" else x for x in arrays)

    def forward(self, *variables):
        """Return the outputs as a tuple. Whatever is random is the same each time."""
        random.seed(0)
        return as_tuple(self.call(*variables))

    def expected(self, arrays):
        """Return the answers for these inputs as a tuple."""
        random.seed(0)
        return as_tuple(self.answer(*(x.astype(np.float64) if x.dtype.kind == "f" else x for x in arrays)))

    def run(self, arrays):
        """Run forward and backward where `arrays` are; return the outputs and the gradients (or None)."""
        xs = [Variable(x) for x in arrays]
        ys = self.forward(*xs)
        for y, g in zip(ys, output_gradients(ys)):
            if y.requires_grad:
                y.grad = g
                y.backward()
        return [y.array for y in ys], [x.grad for x in xs]


def output_gradients(ys):
    """Return a seeded gradient for each Variable, on its device, with equal values in every float dtype."""
    rng = np.random.default_rng(0)
    values = [np.asarray(rng.uniform(0.5, 1, y.shape) * rng.choice([-1, 1], y.shape), np.float16) for y in ys]
    return [cuda.to_device(cuda.device_of(y.array), g.astype(y.dtype)) for y, g in zip(ys, values)]


def as_tuple(value):
    return tuple(value) if isinstance(value, (tuple, list)) else (value,)


def floats(*shapes, low=-2.0, high=2.0):
    """Return a `make` for arrays of these shapes whose values are distinct and away from 0."""

    def make(rng):
        sizes = [int(np.prod(shape)) for shape in shapes]
        count = sum(sizes)
        values = low + (high - low) * (rng.permutation(count) + rng.uniform(0.2, 0.4, count)) / count
        return [part.reshape(shape) for part, shape in zip(np.split(values, np.cumsum(sizes)), shapes)]

    return make
