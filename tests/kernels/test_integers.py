"""IntMatrix, and the products and convolutions that read it, against sums in float64."""

import numpy as np
import pytest

from minilow import kernels
from minilow.kernels import IntMatrix
from minilow.kernels.conv import integers as integer_convolution
from minilow.kernels.conv import table
from minilow.kernels.conv.convolution import Convolution
from minilow.kernels.operand import FloatMatrix
from minilow.kernels.window import Window
from tests.support.families import FAMILIES, using, without_planners

F32 = np.float32


def codes(rng, dtype, *shape):
    limits = np.iinfo(dtype)
    return rng.integers(limits.min, limits.max + 1, shape).astype(dtype)


def exact(x):
    """The values of an operand whose scales are powers of two."""
    return x.unpack().astype(np.float64)


@pytest.fixture(params=FAMILIES)
def family(request):
    with using(request.param, threads=3):
        yield


@pytest.mark.parametrize("right", [np.int8, np.uint8])
@pytest.mark.parametrize("left", [np.int8, np.uint8])
@pytest.mark.parametrize("length", [1, 2, 4, 70])
def test_every_pair_of_bytes(family, left, right, length):
    a, b = (np.arange(256).astype(dtype)[:, None].repeat(length, 1) for dtype in (left, right))
    expected = a.astype(np.int64) @ b.astype(np.int64).T
    np.testing.assert_array_equal(kernels.dot(IntMatrix(a), IntMatrix(b)), expected)


@pytest.mark.parametrize(("x", "y"), [(-128, -128), (-128, 127), (255, 255), (255, -128), (255, 1)])
def test_sums_too_long_for_32_bits(family, x, y):
    length = 2**24 + 3 if y == 1 else 300_007
    a, b = (np.full((1, length), v, np.int8 if v < 128 else np.uint8) for v in (x, y))
    assert abs(x * y * length) > 2**31
    assert kernels.dot(IntMatrix(a), IntMatrix(b)) == F32(x * y * length)


def test_long_sums_that_cancel_are_exact(family):
    a = np.repeat(np.int8([[127, -127, 1]]), [200_000, 200_000, 1], axis=1)
    assert kernels.dot(IntMatrix(a), IntMatrix(np.full_like(a, 127))) == 127


@pytest.mark.parametrize("seed", range(12))
def test_stacks_scales_zeros_and_strides(family, seed):
    rng = np.random.default_rng(seed)
    m, n, k = rng.choice([1, 5, 17, 40, 67], 3)

    def operand(batch, rows):
        x = codes(rng, rng.choice([np.int8, np.uint8]), *batch, rows, k)
        x = [x, np.asfortranarray(x), x.repeat(2, -1)[..., ::2], x.mT.copy().mT][rng.integers(4)]
        scale = [None, 0.25, 2.0 ** rng.integers(-3, 3, (*batch, rows))][rng.integers(3)]
        return IntMatrix(x, scale, [None, None, 7, 100.5, rng.integers(0, 100, rows)][rng.integers(5)])

    a, b = operand((2, 1), m), operand((3,) if seed % 2 else (), n)
    np.testing.assert_array_equal(kernels.dot(a, b), (exact(a) @ exact(b).mT).astype(F32))


@pytest.mark.parametrize("signed", [True, False])
@pytest.mark.parametrize(("m", "n", "k"), [(1, 70, 33), (70, 1, 300), (37, 530, 515), (300, 300, 31)])
def test_integers_by_bits_on_either_side(family, signed, m, n, k):
    rng = np.random.default_rng(k)
    a = IntMatrix(codes(rng, np.int8, m, k), 0.5)
    b = kernels.pack(rng.standard_normal((n, k), F32), signed=signed).scaled(2.0 ** rng.integers(-2, 2, n))
    np.testing.assert_array_equal(kernels.dot(a, b), exact(a) @ exact(b).T)
    np.testing.assert_array_equal(kernels.dot(b, a), exact(b) @ exact(a).T)


def test_integers_by_floats_and_nan():
    rng = np.random.default_rng(0)
    a, x = IntMatrix(codes(rng, np.int8, 3, 9), [1, np.nan, 2]), rng.standard_normal((4, 9), F32)
    np.testing.assert_allclose(kernels.dot(a, x), exact(a) @ x.T, rtol=1e-5)
    x[2, 5] = np.nan
    lost = np.isnan(kernels.dot(a, kernels.pack(x)))
    np.testing.assert_array_equal(lost, (np.arange(3) == 1)[:, None] | (np.arange(4) == 2))


@pytest.mark.parametrize(("m", "n", "k"), [(0, 3, 4), (3, 0, 4), (3, 4, 0)])
def test_empty_products(family, m, n, k):
    y = kernels.dot(IntMatrix(np.ones((m, k), np.int8)), IntMatrix(np.ones((n, k), np.uint8)))
    np.testing.assert_array_equal(y, np.zeros((m, n), F32), strict=True)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ((np.ones((2, 2), np.int32),), TypeError, "codes must be an int8 or uint8 array, got int32"),
        (([[1]],), TypeError, "codes must be"),
        ((np.ones(2, np.int8),), ValueError, r"codes must have shape \(..., rows, K\), got \(2,\)"),
        ((np.ones((2, 3), np.int8), np.ones(3)), ValueError, r"scale must broadcast to the rows, \(2,\)"),
        ((np.ones((2, 3), np.int8), None, 0.3), ValueError, "zero must be whole or half"),
        ((np.ones((2, 3), np.uint8), None, -1), ValueError, "within uint8"),
    ],
)
def test_bad_matrices(arguments, error, message):
    with pytest.raises(error, match=message):
        IntMatrix(*arguments)


def any_operand(rng, shape, scale=None, zero=None):
    if zero is None and rng.random() < 0.3:
        bits = kernels.pack(rng.standard_normal(shape, F32), signed=bool(rng.integers(2)))
        return bits if scale is None else bits.scaled(scale)
    return IntMatrix(codes(rng, rng.choice([np.int8, np.uint8]), *shape), scale, zero)


def any_convolution(rng):
    ksize, stride, dilate = (tuple(map(int, rng.integers(1, high, 2))) for high in (5, 5, 4))
    pad, groups = tuple(map(int, rng.integers(0, 4, 2))), int(rng.choice([1, 1, 3]))
    window = Window.make((11, 13), ksize, stride, pad, dilate, bool(rng.integers(2)))
    depth, outputs = map(int, rng.choice([1, 3, 8, 33], 2))
    shapes = (2, *window.size, groups * depth), (groups * outputs, *ksize, depth)
    return Convolution(window, groups, int(rng.choice([0, 0, 1, -1]))), *shapes


def kernel_for(job, b, conv):
    depth = b.shape[3] // (conv.groups if job == "weight gradient" else 1)
    return "depthwise" if conv.groups > 1 and depth == 1 else "int8"


def check(job, a, b, conv, *bias):
    plan, wide = table.plan(job, a, b, conv, "blas", *bias), [FloatMatrix(exact(x)) for x in (a, b)]
    assert plan.kernel == kernel_for(job, b, conv)
    expected = table.plan(job, *wide, conv, "blas", *bias).run(wide[0])
    # Only the bias, the padding's share and blocks are added in floats.
    np.testing.assert_allclose(plan.run(a), expected, rtol=2e-7, atol=0 if job != "convolution" else 0.3)


@pytest.mark.parametrize("seed", range(40))
def test_convolution(seed):
    rng = np.random.default_rng(seed)
    conv, x_shape, w_shape = any_convolution(rng)

    def scale(shape):
        return [None, 1, *(2.0 ** rng.integers(0, 2, s) for s in ((shape[0], 1, 1), shape[:3]))][
            rng.integers(4)
        ]

    if seed % 4:
        x = any_operand(rng, x_shape, scale(x_shape))
        x, w = conv.usable(x), IntMatrix(codes(rng, np.int8, *w_shape), scale(w_shape))
        x = x if x.kind != "floats" else IntMatrix(codes(rng, np.uint8, *x_shape))
    else:
        x = any_operand(rng, x_shape, 2, 9)
        w = any_operand(
            rng, w_shape, 2, [None, 3.5, rng.integers(0, 99, (w_shape[0], 1, 1))][rng.integers(3)]
        )
    check("convolution", x, w, conv, rng.integers(-9, 9, w_shape[0]).astype(F32))


@pytest.mark.parametrize("seed", range(40))
def test_adjoints(seed):
    rng = np.random.default_rng(seed)
    conv, x_shape, w_shape = any_convolution(rng)
    g = IntMatrix(codes(rng, np.int8, 2, *conv.window.out_size, w_shape[0]), 0.25)
    for job, shape in (("input gradient", w_shape), ("weight gradient", x_shape)):
        check(job, g, any_operand(rng, shape, [None, 2][rng.integers(2)], [None, 5][rng.integers(2)]), conv)


@pytest.mark.parametrize(("images", "signed", "groups"), [(2, True, 1), (3, False, 2), (560, True, 1)])
def test_weight_gradients_by_tables_are_exact(images, signed, groups, monkeypatch):
    rng, conv = np.random.default_rng(images), Convolution(Window.make((11, 11), 3, 1, 1), groups)
    x = kernels.pack(rng.standard_normal((images, 11, 11, 60 * groups), F32) + 2, signed=signed).scaled(0.5)
    g = IntMatrix(rng.integers(250, 256, (images, 11, 11, 32 * groups), np.uint8), 3)
    found = conv.weight_gradient(g, x, "blas")
    without_planners(monkeypatch, integer_convolution.weight_gradient_by_tables)
    np.testing.assert_array_equal(found, conv.weight_gradient(g, x, "blas"))


def test_a_nan_reaches_only_the_windows_that_read_it():
    x = np.ones((2, 5, 5, 3), F32)
    x[1, 0, 4, 1] = np.nan
    conv, w = Convolution(Window.make((5, 5), 3, 1, 1)), IntMatrix(np.ones((2, 3, 3, 3), np.int8))
    lost = np.zeros((2, 5, 5, 2), bool)
    lost[1, :2, 3:] = True
    np.testing.assert_array_equal(np.isnan(conv.forward(kernels.pack(x), w, "blas")[0]), lost)


@pytest.mark.parametrize("ternary", [False, True])
@pytest.mark.parametrize(
    ("depth", "outputs", "groups"), [(4, 48, 1), (8, 48, 1), (104, 70, 1), (40, 81, 2), (512, 33, 1)]
)
def test_wide_convolutions_with_signs(family, depth, outputs, groups, ternary):
    rng, conv = np.random.default_rng(depth), Convolution(Window.make((7, 9), 3, (2, 1), 1), groups)
    w = rng.choice(np.int8([-1, 1]), (groups * outputs, 3, 3, depth))
    w[0], w[1], w[-1, -1, -1, -1] = 1, -1, not ternary
    for dtype in (np.int8, np.uint8):
        x = codes(rng, dtype, 3, 7, 9, groups * depth)
        x[0], x[1] = np.iinfo(dtype).min, np.iinfo(dtype).max
        expected = conv.forward(FloatMatrix(x.astype(float)), FloatMatrix(w.astype(float)), "blas")[0]
        np.testing.assert_array_equal(conv.forward(IntMatrix(x), IntMatrix(w), "blas")[0], expected)
