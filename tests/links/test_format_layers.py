"""Dense and convolutional layers under FP8, MX and BFP, and the faults of the originals' products."""

import numpy as np
import pytest

import minilow
import minilow.functions as F
import minilow.links as L
import minilow.quantizers as Q
from minilow import Precision, Variable, cuda, optimizers

ORDERED = Precision(accumulate="ordered")


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, dtype=np.float32)


def run(operation, arrays, g=None, device=-1, **options):
    """Return y and the gradients of `arrays`."""
    inputs = [Variable(cuda.to_device(device, array)) for array in arrays]
    y = operation(*inputs, **options)
    y.grad = cuda.to_device(device, normal(*y.shape).astype(y.dtype) if g is None else g)
    y.backward()
    return cuda.to_cpu([y.array, *(x.grad for x in inputs)])


def assert_all_close(got, expected):
    for ours, theirs in zip(got, expected, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=1e-5 * abs(theirs).max())


OPERATIONS = {
    "linear": (F.linear, (5, 9), (4, 9), (4,)),
    "matmul": (F.matmul, (2, 5, 9), (9, 4)),
    "convolution": (F.convolution_2d, (2, 3, 5, 6), (4, 3, 2, 3), (4,)),
}
E5M2, E4M3, GRADIENT = Q.Float("e5m2"), Q.Float("e4m3", scaling="tensor"), Q.Float("e5m2", "stochastic")
# The casts of the input, the weight, the output and the gradients.
RECIPES = {
    "e5m2": (E5M2, E5M2, E5M2, GRADIENT),
    "hybrid": (E4M3, E4M3, E4M3, GRADIENT),
    "e4m3": (E4M3, Q.Float("e4m3", scaling="channel"), None, None),
    "e3m4": (Q.Float("e3m4", scaling="tensor"), Q.Float("e3m4", scaling="channel"), None, None),
}


@pytest.mark.parametrize("name", OPERATIONS)
@pytest.mark.parametrize("recipe", RECIPES)
def test_recipes_cast_around_a_float_product(device, recipe, name):
    operation, *shapes = OPERATIONS[name]
    x, W, *b = arrays = [normal(*shape) for shape in shapes]
    got = run(operation, arrays, device=device, precision=Precision.fp8(recipe))
    minilow.random.seed(0)
    for_x, for_w, for_y, for_g = (q.quantize if q else np.copy for q in RECIPES[recipe])
    g = normal(*got[0].shape)
    y, gx, gW, *_ = run(operation, [for_x(x), for_w(W), *b], for_g(g))
    assert_all_close(
        got, [for_y(y), for_g(gx), for_g(gW), *[g.swapaxes(0, 1).reshape(len(W), -1).sum(1) for _ in b]]
    )


@pytest.mark.parametrize("name, axes", [("linear", (1, 1)), ("matmul", (2, 0)), ("convolution", (1, 1))])
def test_mx_blocks_run_along_the_contracted_axis(device, name, axes):
    (operation, *shapes), mx = OPERATIONS[name], Q.MX("e2m1", 2)
    arrays = [normal(*shape) for shape in shapes[:2]]
    cast = [mx.quantize(x.swapaxes(axis, -1)).swapaxes(axis, -1) for x, axis in zip(arrays, axes)]
    assert_all_close(run(operation, arrays, device=device, precision=Precision(mx, mx)), run(operation, cast))


def test_the_presets_and_a_bias_on_the_channel_axis():
    link = L.BFPConvolution2D(2, 3, 1, initialW=0, initial_bias=np.float32([1, 2, 3]), mant_bits=2, tile=5)
    y = link(normal(1, 2, 3, 3)).array  # as wide as it has channels
    np.testing.assert_array_equal(y[0], np.broadcast_to([[[1]], [[2]], [[3]]], (3, 3, 3)))
    assert repr(link.precision) == repr(Precision.bfp(2, tile=5))
    dense = L.BFPLinear(400, 30, scheme="per_sample")
    assert dense.precision.weight is None and dense.precision.input.bits == 8
    assert 0.04 < abs(dense.W.array).max() <= 0.05 and dense.b.array.any()


def test_loss_scaling_rescues_gradients_that_e5m2_would_flush():
    def moved(scaled):
        link = L.Linear(3, 1, nobias=True, initialW=1, precision=Precision.fp8("hybrid"))
        optimizer = optimizers.SGD(1e6).setup(link)
        if scaled:
            optimizer.loss_scaling(scale=2**14)
        optimizer.update(lambda: F.sum(link(np.ones((1, 3), np.float32))) * 2.0**-28)
        return 1 - link.W.array

    np.testing.assert_allclose(moved(True), 1e6 * 2.0**-28, rtol=1e-4)
    assert not moved(False).any()


def test_an_overflow_in_e5m2_skips_the_step():
    link = L.Linear(3, 2, initialW=1, precision=Precision.fp8("e5m2"))
    optimizer = optimizers.SGD().setup(link)
    optimizer.loss_scaling()
    optimizer.update(lambda: F.sum(link(normal(2, 3))) * 1e5)
    assert (link.W.array == 1).all()


@pytest.mark.parametrize("options", [{}, {"stride": (1, 2), "pad": (2, 0)}, {"dilate": 2, "groups": 2}])
def test_ordered_convolution_of_a_batch_with_70_channels(device, options):
    arrays = [normal(3, 70, 5, 6), normal(6, 70 // options.get("groups", 1), 2, 2), normal(6)]
    got = run(F.convolution_2d, arrays, device=device, precision=ORDERED, **options)
    assert_all_close(got, run(F.convolution_2d, [x.astype(np.float64) for x in arrays], **options))
    on_cpu = run(F.convolution_2d, arrays, precision=ORDERED, **options)
    for name, there, here in zip(("y", "gx", "gW"), got, on_cpu):  # the bias's gradient is outside the engine
        np.testing.assert_array_equal(there, here, name)


def test_ordered_addmm_scales_every_gradient(device):
    c, a, b, g = normal(2, 5, 4), normal(2, 5, 3), normal(3, 4), normal(2, 5, 4)
    got = run(F.addmm, [c, a, b], g, device, alpha=2, beta=3, precision=ORDERED)
    assert_all_close(got, [2 * a @ b + 3 * c, 3 * g, 2 * g @ b.T, 2 * (a.swapaxes(1, 2) @ g).sum(0)])
