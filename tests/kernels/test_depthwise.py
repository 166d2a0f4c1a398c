"""Convolutions whose groups have one input channel."""

import numpy as np
import pytest

import minilow.functions as F
import minilow.links as L
import minilow.quantizers as Q
from minilow import Precision, Sequential, Variable, inference, kernels, using_config
from minilow.kernels import IntMatrix
from minilow.kernels.conv import integers as integer_convolution
from minilow.kernels.conv import table
from minilow.kernels.conv.bits import unfolded
from minilow.kernels.conv.convolution import Convolution
from minilow.kernels.window import Window
from tests.support import naive
from tests.support.families import using
from tests.support.kernel_cases import normal

F32 = np.float32


@pytest.mark.parametrize("dtype", [F32, np.float64])
@pytest.mark.parametrize(
    ("channels", "times", "ksize", "options"),
    [
        (70, 1, (3, 3), {"pad": 1}),
        (33, 1, (3, 3), {"pad": 1, "stride": 2, "pad_value": 1}),
        (3, 1, (5, 2), {"pad": (2, 0), "dilate": (1, 3)}),
        (5, 3, (2, 3), {"stride": (3, 1), "cover_all": True}),
        (2, 2, (1, 1), {"pad": 2, "stride": 2}),
    ],
)
def test_floats_follow_the_definition(channels, times, ksize, options, dtype):
    rng, outputs = np.random.default_rng(channels), channels * times
    shapes = (2, channels, 9, 21), (outputs, 1, *ksize), (outputs,)
    x, W, b = (Variable(normal(rng, *shape).astype(dtype)) for shape in shapes)
    y = F.convolution_2d(x, W, b, groups=channels, **options)
    assert y.creator.product.kernel == "depthwise"
    y.grad = g = normal(rng, *y.shape).astype(dtype)
    y.backward()
    arrays, options = (x.array, W.array, b.array), options | {"groups": channels}
    expected = naive.convolution(*arrays, **options), *naive.convolution(*arrays, g=g, **options)
    for got, wanted in zip((y.array, x.grad, W.grad), expected):
        naive.assert_close(got, wanted, 2e-6 if dtype is F32 else 1e-13)


def operand(rng, kind, shape, scale):
    if kind in ("signs", "steps"):
        bits = kernels.pack(normal(rng, *shape), signed=kind == "signs")
        return bits if scale is None else bits.scaled(scale)
    codes = rng.integers(0, 256, shape, np.uint8)
    return IntMatrix(codes, scale, 37) if kind == "shifted" else IntMatrix(codes.view(np.int8), scale)


@pytest.mark.parametrize("seed", range(32))
def test_sums_have_the_bits_of_the_general_kernels(seed):
    rng, kinds = np.random.default_rng(seed), ("signs", "steps", "bytes", "shifted")
    channels, times, stride = int(rng.choice([3, 19])), 1 + seed % 3 // 2, int(rng.integers(1, 3))
    conv = Convolution(Window.make((20, 19), 3, stride, 1), channels, int(rng.integers(-1, 2)))
    x_shape, w_shape = (3, 20, 19, channels), (channels * times, 3, 3, 1)

    def both(job, a, b, general, *bias):
        plan = table.plan(job, a, b, conv, "blas", *bias)
        assert plan.kernel == "depthwise"
        np.testing.assert_array_equal(plan.run(a), general(a, b, conv, "blas", *bias).run(a), strict=True)

    x = operand(rng, kinds[seed % 4], x_shape, normal(rng, 3, 1, 1) if seed < 16 else None)
    w = operand(rng, kinds[seed // 4 % 4], w_shape, normal(rng, w_shape[0], 1, 1))
    general = unfolded if x.kind == w.kind == "bits" else integer_convolution.convolution
    both("convolution", x, w, general, normal(rng, w_shape[0]))
    g = operand(rng, "bytes", (3, *conv.window.out_size, w_shape[0]), 0.3)
    w, x = (operand(rng, kinds[seed % 4], shape, 0.7) for shape in (w_shape, x_shape))
    both("input gradient", g, w, integer_convolution.input_gradient)
    both("weight gradient", g, x, integer_convolution.weight_gradient)


def test_long_integer_sums_stay_exact():
    conv, full = Convolution(Window.make((1, 3001), (1, 3001), 1, 0), 2), np.full((2, 1, 3001, 2), 255, "u1")
    y = conv.forward(IntMatrix(full), IntMatrix(full[..., :1]), "blas")[0]
    assert (y == F32(3001 * 255**2)).all()
    conv = Convolution(Window.make((1, 3001), 1, 1, 0), 2)
    assert (conv.weight_gradient(IntMatrix(full), IntMatrix(full), "blas") == F32(6002 * 255**2)).all()


def test_the_weight_gradient_does_not_depend_on_the_threads():
    rng, results = np.random.default_rng(0), []
    x, W, g = normal(rng, 3, 100, 27, 27), Variable(normal(rng, 100, 1, 3, 3)), normal(rng, 3, 100, 27, 27)
    for threads in (1, 3):
        with using(threads=threads):
            W.cleargrad()
            y = F.convolution_2d(x, W, pad=1, groups=100)
            y.grad = g
            y.backward()
            results.append(W.grad)
    np.testing.assert_array_equal(*results)


@pytest.mark.parametrize(
    "precision", [None, Precision.binary(), Precision.xnor(), Precision(weight=Q.XNOR()), Precision.integer()]
)
def test_frozen_layers_give_what_evaluation_does(precision):
    def layer(**options):
        return L.Convolution2D(20, 20, 3, pad=1, groups=20, precision=precision, **options)

    model = Sequential(layer(pad_value=1), L.BatchNormalization(20), layer(stride=2))
    x = normal(np.random.default_rng(1), 3, 20, 9, 9)
    model(x)
    with using_config("train", False):
        np.testing.assert_array_equal(inference.freeze(model, x[:1])(x), model(x).array)
