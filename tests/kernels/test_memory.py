"""The memory of convolution and pooling follows the data, and tiles within an image change no result."""

import gc
import io
import itertools
import subprocess
import sys
import tracemalloc
from functools import partial

import numpy as np
import pytest

import minilow.functions as F
import minilow.links as L
import minilow.quantizers as Q
from minilow import Precision, Sequential, Variable, inference
from minilow.inference.tracing import verification
from minilow.kernels.conv import bits as bit_convolution
from minilow.kernels.conv import tiles
from minilow.kernels.device import uploads
from tests.inference.models import evaluate, on_purpose
from tests.support import naive
from tests.support.families import NATIVE, use_tiles_of, using, without_planners

BINARY, ORDERED = Precision.binary(), Precision(accumulate="ordered")
LAYERS = {
    "float": lambda: L.Convolution2D(3, 6, 3, pad=1),
    "pad_value": lambda: L.Convolution2D(3, 6, 3, pad=1, pad_value=1),
    "binary weights": lambda: L.Convolution2D(3, 6, 3, pad=1, precision=Precision(weight=Q.Sign())),
    "binary": lambda: L.BinaryConvolution2D(3, 6, 3, pad=1),
    "grouped": lambda: L.Convolution2D(3, 6, 3, pad=1, groups=3),
    "grouped binary": lambda: L.BinaryConvolution2D(3, 6, 3, pad=1, groups=3),
    "ordered": lambda: L.Convolution2D(3, 6, 3, pad=1, precision=ORDERED),
    "max": lambda: partial(F.max_pooling_2d, ksize=5, stride=1),
    "average": lambda: partial(F.average_pooling_2d, ksize=5, stride=1),
}


def normal(*shape, dtype=np.float32):
    return np.random.default_rng(shape).standard_normal(shape).astype(dtype)


def traced(call):
    """Return the result, the bytes that stay allocated, and the most that were."""
    gc.collect()
    tracemalloc.start()
    try:
        return call(), *tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()


def both_passes(function, *arrays):
    inputs = [Variable(x) for x in arrays]
    y = function(*inputs)
    y.grad = y.array
    y.backward()
    return [y.array, *(x.grad for x in inputs)]


def reloaded(model, x):
    inference.freeze(Sequential(model), x).save(file := io.BytesIO())
    return lambda: inference.load(io.BytesIO(file.getvalue()))(x)


@pytest.mark.parametrize("size", [(200, 200), (5, 8000)], ids=["square", "long"])
@pytest.mark.parametrize("name", LAYERS)
def test_one_image_takes_a_small_multiple_of_itself(name, size, monkeypatch):
    use_tiles_of(monkeypatch, 1 << 16)
    layer, x = LAYERS[name](), normal(1, 3, *size)
    (y, _), _, peak = traced(lambda: both_passes(layer, x))
    assert peak < 2.5 * (x.nbytes + y.nbytes)
    frozen, _, peak = traced(reloaded(layer, x))
    assert peak < 2 * (x.nbytes + y.nbytes)
    naive.assert_close(frozen, y)


@pytest.mark.parametrize(("dtype", "side"), [("f2", 224), ("f4", 224), ("f8", 70)])
@pytest.mark.parametrize(("pool", "reduce"), [(F.average_pooling_2d, np.mean), (F.max_pooling_2d, np.max)])
def test_global_pooling(pool, reduce, dtype, side):
    x = abs(normal(1, 8, side, side, dtype=dtype))
    (y, gx), _, peak = traced(lambda: both_passes(partial(pool, ksize=side), x))
    assert peak < 3 * 4 * x.size + x.nbytes
    np.testing.assert_allclose(y, reduce(x.astype(float), axis=(2, 3), keepdims=True), rtol=1e-3)
    np.testing.assert_allclose(gx.sum(axis=(2, 3), keepdims=True, dtype=float), y, rtol=1e-2)


def test_patches_of_a_large_image():
    layer, x = L.Convolution2D(3, 8, 16, 16), np.ones((1, 3, 1024, 1024), np.float32)
    (y, _), _, peak = traced(lambda: both_passes(layer, x))
    assert peak < 2.5 * x.nbytes
    naive.assert_close(y[0, :, -1, -1], layer.W.array.sum(axis=(1, 2, 3)))


@on_purpose
@pytest.mark.parametrize(
    "make",
    [
        lambda: partial(F.average_pooling_2d, ksize=90, stride=1),
        lambda: partial(F.max_pooling_2d, ksize=90, stride=1),
        lambda: partial(F.max_pooling_2d, ksize=30_000, stride=30_000, pad=15_000),
        lambda: Sequential(partial(F.max_pooling_2d, ksize=90, stride=1), L.BinaryConvolution2D(1, 1, 1)),
        lambda: L.Convolution2D(1, 1, 90, 3, 89, pad_value=1),
        lambda: L.BinaryConvolution2D(1, 1, 90, 3, 89),
    ],
)
def test_a_tiny_file_with_a_large_window_takes_little(make, monkeypatch):
    monkeypatch.setattr(verification, "PROBE_BYTES", 0)  # one sample a probe, as these windows are slow
    layer, x = make(), normal(1, 1, 128, 128)
    y, _, peak = traced(reloaded(layer, x))
    assert peak < uploads.CACHE_BYTES + 4 * tiles.TILE_BYTES["cpu"]
    np.testing.assert_array_equal(y, evaluate(layer, x), strict=True)


def test_little_is_kept_of_many_shapes():
    layer = L.BinaryConvolution2D(1, 1, 3, pad=1)

    def run():
        for height, width in itertools.product(range(100, 140), range(100, 125)):
            F.max_pooling_2d(layer(np.ones((1, 1, height, width), np.float32)), 2)

    assert traced(run)[1] < uploads.CACHE_BYTES + (1 << 20)


@pytest.mark.skipif(sys.platform != "linux" or not NATIVE, reason="reads Linux's resident size")
def test_native_scratch_memory_is_given_back():
    code = """
import numpy as np
from minilow import kernels
resident = lambda: int(open("/proc/self/statm").read().split()[1]) * __import__("mmap").PAGESIZE
x, bits = np.ones((1, 1 << 23), "f"), kernels.BitMatrix(np.zeros((40, 1 << 18), "u4").copy("F"), 1 << 23)
before = resident()
kernels.dot(x, bits)  # a table of 64 MiB
assert resident() - before < 16 << 20
"""
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("stride", [1, (1, 2), 3])
@pytest.mark.parametrize(
    ("precision", "exact"), [(ORDERED, 3), (BINARY, 1), (Precision(weight=Q.Sign()), 2)], ids=repr
)
def test_tiles_threads_and_families_change_no_bit(precision, exact, stride, monkeypatch):
    """Of y, gx and gW, the first `exact` are summed in an order that no tile changes."""
    without_planners(monkeypatch, bit_convolution.direct)  # which has no tiles
    arrays = normal(2, 70, 9, 11), normal(33, 70, 3, 2)
    convolve = partial(F.convolution_2d, stride=stride, pad=(3, 1), dilate=(1, 2), precision=precision)
    whole = both_passes(convolve, *arrays)
    for size in (300, 6000):
        use_tiles_of(monkeypatch, size)
        tiled = both_passes(convolve, *arrays)
        for index, (got, expected) in enumerate(zip(tiled, whole)):
            naive.assert_close(got, expected, 0 if index < exact and (stride == 1 or exact != 2) else 2e-5)
        for threads, family in enumerate(NATIVE if precision is ORDERED else NATIVE[:1], 3):
            with using(family, threads=threads):
                assert all(map(np.array_equal, both_passes(convolve, *arrays), tiled))
