"""The reference vectors in tests/vectors."""

import functools
import json
from pathlib import Path

import numpy as np
import pytest

from minilow import Variable, cuda

FOLDER = Path(__file__).parents[1] / "vectors"


class Vector:
    """One case: its arrays by name, and its options."""

    def __init__(self, name, arrays):
        self.name, self.arrays = name, arrays
        self.options = json.loads(str(arrays.pop("options")))

    def __str__(self):
        return self.name

    def __getitem__(self, name):
        return self.arrays[name]

    def __contains__(self, name):
        return name in self.arrays

    def on(self, device, name):
        """Return a copy of an array on a device."""
        return cuda.to_device(device, self[name].copy())

    def variables(self, device, *names):
        """Return the named arrays as Variables, with None for one that is absent."""
        return [Variable(self.on(device, name)) if name in self else None for name in names]

    def backward(self, y, name="gy"):
        y.grad = self.on(cuda.device_of(y.array), name)
        y.backward()

    def check(self, exact=(), **results):
        """Compare results with the arrays of the same names; a result of None must have no such array."""
        for name, got in results.items():
            if got is None:
                assert name not in self
                continue
            got, expected = cuda.to_cpu(got), self[name]
            assert (got.shape, got.dtype) == (expected.shape, expected.dtype), name
            if not self.options["tol"] or name in (*self.options.get("exact", ()), *exact):
                np.testing.assert_array_equal(got, expected, err_msg=name)
            else:
                slack = self.options["tol"] * np.nanmax(abs(expected))
                np.testing.assert_allclose(got, expected, rtol=0, atol=slack, err_msg=name)


@functools.cache
def load(stem):
    cases = {}
    with np.load(FOLDER / f"{stem}.npz", allow_pickle=False) as file:
        for key in file.files:
            case, name = key.split("/")
            cases.setdefault(case, {})[name] = file[key]
    return [Vector(*item) for item in cases.items()]


def each_vector(stem, **options):
    """Parametrise a test's `vector` over the cases of a file whose options have one of the given values."""
    cases = [v for v in load(stem) if all(v.options[name] in values for name, values in options.items())]
    assert cases
    return pytest.mark.parametrize("vector", cases, ids=str)
