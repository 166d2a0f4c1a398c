"""The cuDNN binding. Without a GPU it talks to the real library's descriptors, and a shim convolves."""

import itertools
import subprocess
import sys

import numpy as np
import pytest

from minilow.kernels.gpu import cudnn
from minilow.kernels.window import Window
from tests.support.devices import CudnnShim, upload

TOLERANCE = {np.float16: 4e-3, np.float32: 1e-5, np.float64: 1e-12}
WINDOW = Window.make((7, 9), ksize=(3, 2), stride=(2, 1), pad=(1, 2), dilate=(1, 3))


@pytest.fixture
def shim(emulated, monkeypatch):
    return CudnnShim(monkeypatch)


def operands(dtype=np.float32, groups=1, channels_last=False):
    rng = np.random.default_rng(0)
    shapes = (2, 4, *WINDOW.size), (6, 4 // groups, *WINDOW.ksize), (2, 6, *WINDOW.out_size)
    x, W, g = (rng.standard_normal(shape).astype(dtype) for shape in shapes)
    return (np.moveaxis(np.moveaxis(x, 1, 3).copy(), 3, 1) if channels_last else x), W, np.asfortranarray(g)


def by_definition(x, W, g, groups):
    x, W, g = (array.astype(np.float64) for array in (x, W, g))
    y, gx, gW = np.zeros_like(g), np.zeros_like(x), np.zeros_like(W)
    for k, p, q, r, s in itertools.product(*map(range, (*g.shape[1:], *W.shape[2:]))):
        row, column = 2 * p + r - 1, q + 3 * s - 2
        first = k // (len(W) // groups) * W.shape[1]
        if 0 <= row < x.shape[2] and 0 <= column < x.shape[3]:
            pixel = np.s_[:, first : first + W.shape[1], row, column]
            y[:, k, p, q] += x[pixel] @ W[k, :, r, s]
            gx[pixel] += np.outer(g[:, k, p, q], W[k, :, r, s])
            gW[k, :, r, s] += g[:, k, p, q] @ x[pixel]
    return y, gx, gW


def by_cudnn(x, W, g, groups=1):
    return (
        cudnn.forward(x, W, WINDOW, groups),
        cudnn.backward_data(g, W, x.shape, WINDOW, groups),
        cudnn.backward_filter(g, x, W.shape, WINDOW, groups),
    )


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("groups", [1, 2])
@pytest.mark.parametrize("dtype", TOLERANCE)
def test_three_convolutions(gpu_with_cudnn, dtype, groups, channels_last):
    arrays = operands(dtype, groups, channels_last)
    moved = [upload(array) for array in arrays]
    with gpu_with_cudnn.no_sync():
        results = by_cudnn(*moved, groups)
    for got, expected in zip(results, by_definition(*arrays, groups)):
        assert got.dtype == dtype
        np.testing.assert_allclose(got.get(), expected, atol=TOLERANCE[dtype] * abs(expected).max())


def test_other_algorithms_and_layouts_are_tried_in_turn(shim):
    arrays = [upload(array) for array in operands(channels_last=True)]
    first = by_cudnn(*arrays)
    assert (shim["convolutions"], shim["nhwc_convolutions"]) == (3, 2)
    shim["refused_algorithms"], shim["refuses_nhwc"] = 0b10, True
    for got, expected in zip(by_cudnn(*arrays), first):
        np.testing.assert_array_equal(got.get(), expected.get())
    assert (shim["convolutions"], shim["nhwc_convolutions"]) == (6, 2)
    shim["refused_algorithms"] = 0b11
    assert [result is None for result in by_cudnn(*arrays)] == [True] * 3


@pytest.mark.parametrize("mib, free", [(4096, 2**40), (8, 2**20)], ids=["above the cap", "out of memory"])
def test_a_workspace_that_does_not_fit_gives_way_to_the_next_algorithm(
    shim, emulated, monkeypatch, mib, free
):
    def empty(shape, dtype, allocate=emulated.xp.empty):
        assert np.prod(shape) <= 2**30
        if np.prod(shape) > free:
            raise MemoryError
        return allocate(shape, dtype)

    arrays = [upload(array) for array in operands()]
    first = by_cudnn(*arrays)
    monkeypatch.setattr(emulated.xp, "empty", empty)
    shim["first_workspace_mib"] = mib
    for got, expected in zip(by_cudnn(*arrays), first):
        np.testing.assert_array_equal(got.get(), expected.get())
    shim["refused_algorithms"] = 0b01
    assert [result is None for result in by_cudnn(*arrays)] == [True] * 3


def test_empty_and_wrong_operands(shim):
    x, W, _ = map(upload, operands())
    assert cudnn.forward(x[:0], W, WINDOW, 1) is None
    with pytest.raises(RuntimeError, match=r"^cudnn\w+ failed with status 2\d+ .*never.*$"):
        cudnn.forward(x, W[:, :3], WINDOW, 1)
    with pytest.raises(TypeError, match="one device"):
        cudnn.forward(x, W.get(), WINDOW, 1)
    with pytest.raises(TypeError, match="one floating-point dtype"):
        cudnn.forward(x, W.astype(np.float64), WINDOW, 1)


def test_the_shim_refuses_tf32(shim, monkeypatch):
    monkeypatch.setattr(cudnn, "_FMA_MATH", 0)
    with pytest.raises(RuntimeError, match="status 2000"):
        by_cudnn(*map(upload, operands()))


@pytest.mark.parametrize("setup", ["", "import sys; sys.modules['cuda.pathfinder'] = None"])
def test_the_installed_library_is_found(shim, setup):
    code = f"{setup}\nfrom minilow.kernels.gpu import cudnn; print(cudnn.available())"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "True\n"
