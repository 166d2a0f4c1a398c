"""Products and convolutions of integers on the GPU, which must give the CPU's bits."""

import numpy as np
import pytest

from minilow import cuda, kernels
from minilow.kernels import BitMatrix, IntMatrix
from minilow.kernels.conv import table
from tests.kernels.test_integers import any_convolution, any_operand, codes, kernel_for
from tests.support.devices import upload

F32 = np.float32


def moved(x):
    scale = None if x.scale is None else upload(x.scale)
    if x.kind == "bits":
        return BitMatrix(upload(x.words), x.length, x.signed, scale)
    return IntMatrix(upload(x.codes), scale, None if x.zero is None else upload(x.zero))


@pytest.mark.parametrize("seed", range(16))
def test_dot(gpu, seed):
    rng = np.random.default_rng(seed)
    m, n, k = rng.choice([1, 5, 33, 67], 3)

    def operand(batch, rows, zeros):
        scale = [None, 0.3, rng.random((*batch, rows))][rng.integers(3)]
        x = any_operand(rng, (*batch, rows, k), scale, zeros[rng.integers(len(zeros))])
        return x if x.kind == "bits" or seed % 2 else IntMatrix(x.codes.mT.copy().mT, x.scale, x.zero)

    a = operand((2, 1), m, [None, None, 7, 100.5])
    b = operand((3,) if seed % 3 else (), n, [None, None, 3.5, rng.integers(0, 100, n)])
    on_gpu = moved(a), moved(b)
    with gpu.no_sync():
        y = kernels.dot(*on_gpu)
    np.testing.assert_array_equal(y.get(), kernels.dot(a, b), strict=True)


def test_sums_too_long_for_32_bits(gpu):
    a = IntMatrix(cuda.to_gpu(np.full((1, 40_001), 255, np.uint8)))
    assert kernels.dot(a, a).get() == F32(255 * 255 * 40_001)


@pytest.mark.parametrize(("m", "n", "k"), [(0, 3, 4), (3, 0, 4), (3, 4, 0)])
def test_empty_products(gpu, m, n, k):
    a, b = (IntMatrix(gpu.xp.ones((rows, k), np.int8)) for rows in (m, n))
    np.testing.assert_array_equal(kernels.dot(a, b).get(), np.zeros((m, n), F32), strict=True)


def check(gpu, job, a, b, conv, *bias):
    on_gpu, biases = (moved(a), moved(b)), [upload(x) for x in bias]
    plan = table.plan(job, *on_gpu, conv, "blas", *biases)
    assert plan.kernel == kernel_for(job, b, conv)
    expected = table.plan(job, a, b, conv, "blas", *bias).run(a)
    np.testing.assert_array_equal(plan.run(on_gpu[0]).get(), expected, strict=True)
    if a.scale is None or a.scale.size == 1:  # else the edges of a pixel's block are uploaded
        with gpu.no_sync():
            table.plan(job, *on_gpu, conv, "blas", *biases).run(on_gpu[0])


@pytest.mark.parametrize("seed", range(16))
def test_convolution(gpu, seed):
    rng = np.random.default_rng(seed)
    conv, x_shape, w_shape = any_convolution(rng)

    def scale(shape):
        return [None, 2, *(2.0 ** rng.integers(0, 2, s) for s in ((shape[0], 1, 1), shape[:3]))][seed % 4]

    if seed % 4 == 1:
        x, w = any_operand(rng, x_shape, 2, 9), any_operand(rng, w_shape, 2, [None, 3.5][seed // 4 % 2])
    else:
        x = any_operand(rng, x_shape) if seed % 4 == 0 else IntMatrix(codes(rng, np.uint8, *x_shape))
        x, w = (
            x.scaled(scale(x_shape) if seed % 4 else 1),
            IntMatrix(codes(rng, np.int8, *w_shape), scale(w_shape)),
        )
    check(gpu, "convolution", x, w, conv, rng.integers(-9, 9, w_shape[0]).astype(F32))


@pytest.mark.parametrize("seed", range(12))
def test_adjoints(gpu, seed):
    rng = np.random.default_rng(seed)
    conv, x_shape, w_shape = any_convolution(rng)
    g = IntMatrix(codes(rng, np.int8, 2, *conv.window.out_size, w_shape[0]), 0.3)
    for job, shape in (("input gradient", w_shape), ("weight gradient", x_shape)):
        other = any_operand(rng, shape, [None, 0.7][rng.integers(2)], [None, 5][rng.integers(2)])
        check(gpu, job, g, other, conv)
