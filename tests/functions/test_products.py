"""Quantised products against the same quantisers followed by a float product."""

import gc
import tracemalloc

import numpy as np
import pytest

import minilow.functions as F
import minilow.links as L
import minilow.quantizers as Q
from minilow import Precision, Variable, kernels
from tests.support import naive
from tests.support.families import use_tiles_of, using
from tests.support.naive import assert_close, sign

BINARY = Precision.binary()
INPUTS = [
    None,
    Q.Sign(),
    Q.Sign("sech2"),
    Q.Step(),
    Q.Step("identity", zero=1),
    Q.XNOR(),
    Q.DoReFa(),
    "learned",
]
WEIGHTS = [None, Q.Sign(), Q.Sign("identity"), Q.XNOR(), Q.DoReFa(), Q.Step(), Q.Ternary()]


def normal(rng, *shape):
    return rng.standard_normal(shape).astype(np.float32)


def pick(rng, options):
    return options[rng.integers(len(options))]


def quantizers(rng):
    first = pick(rng, INPUTS)
    return L.ActivationBinarizer() if first == "learned" else first, pick(rng, WEIGHTS)


def compare(rng, pair, arrays, fused, plain):
    """Check values and gradients of fused(x, W, b, precision) against plain(q(x), q(W), b)."""
    results, g = [], None
    for is_fused in (True, False):
        variables = [Variable(array) for array in arrays]
        parameters = list(pair[0].params()) if isinstance(pair[0], L.ActivationBinarizer) else []
        for parameter in parameters:
            parameter.cleargrad()
        if is_fused:
            y = fused(*variables, precision=Precision(*pair))
        else:
            y = plain(*(v if q is None else q(v) for q, v in zip(pair, variables)), *variables[2:])
        y.grad = g = normal(rng, *y.shape) if g is None else g
        y.backward()
        results.append([y.array, *(v.grad for v in variables + parameters)])
    for index, (got, expected) in enumerate(zip(*results)):
        assert_close(got, expected, 2e-5 if index < 4 else 1e-3, f"result {index} of {pair}")


def test_linear(family):
    for seed in range(40):
        rng = np.random.default_rng(seed)
        m, n, k = (pick(rng, (1, 5, 24, 41, 70)) for _ in range(3))
        compare(
            rng, quantizers(rng), (normal(rng, m, k), normal(rng, n, k), normal(rng, n)), F.linear, F.linear
        )


def test_matmul(family):
    for seed in range(30):
        rng = np.random.default_rng(seed)
        m, n, k = (pick(rng, (1, 5, 33, 70)) for _ in range(3))
        left, right = pick(rng, [((), ()), ((2,), ()), ((), (2,)), ((2, 1), (3,)), ((2, 3), (2, 3))])
        pair = pick(rng, INPUTS[:-1]), pick(rng, WEIGHTS)
        compare(rng, pair, (normal(rng, *left, m, k), normal(rng, *right, k, n)), F.matmul, F.matmul)


def random_convolution(rng):
    groups = pick(rng, (1, 1, 1, 2, 3))
    ksize = pick(rng, (1, 2, 3)), pick(rng, (1, 3))
    geometry = {
        "stride": pick(rng, (1, 1, 2, (1, 3))),
        "pad": pick(rng, (0, 1, (2, 1))),
        "dilate": pick(rng, (1, 1, (2, 1))),
        "cover_all": pick(rng, (False, True)),
        "pad_value": pick(rng, (0, 0, 1, -1)),
        "groups": groups,
    }
    depth, width = pick(rng, (1, 3, 17, 32, 65)), pick(rng, (1, 5, 33, 41))
    x = normal(rng, pick(rng, (1, 3)), groups * depth, pick(rng, (5, 8)), 6)
    return (x, normal(rng, groups * width, depth, *ksize), normal(rng, groups * width)), geometry


@pytest.mark.parametrize("precision", [None, Precision(accumulate="ordered")], ids=["fast", "ordered"])
def test_float_convolution(precision, monkeypatch):
    for seed in range(30):
        use_tiles_of(monkeypatch, (20000, 2000, 200)[seed % 3])
        rng = np.random.default_rng(seed)
        arrays, geometry = random_convolution(rng)
        geometry["pad_value"] *= precision is None
        x, W, b = map(Variable, arrays)
        y = F.convolution_2d(x, W, b, **geometry, precision=precision)
        assert_close(y.array, naive.convolution(*arrays, **geometry))
        y.grad = g = normal(rng, *y.shape)
        y.backward()
        for got, expected in zip((x.grad, W.grad), naive.convolution(*arrays, **geometry, g=g)):
            assert_close(got, expected)


def test_quantized_convolution(family, monkeypatch):
    for seed in range(120 if family == kernels.info()["available"][0] else 30):
        use_tiles_of(monkeypatch, (1 << 20, 2000, 1 << 20, 300)[seed % 4])
        rng = np.random.default_rng(seed)
        arrays, geometry = random_convolution(rng)

        def convolve(*inputs, geometry=geometry, **options):
            return F.convolution_2d(*inputs, **geometry, **options)

        compare(rng, quantizers(rng), arrays, convolve, convolve)


@pytest.mark.parametrize("channels", [1, 3, 65])
@pytest.mark.parametrize(
    ("pad_value", "weight", "expected"),
    [
        (0, Q.Sign(), (4, 6, 9)),
        (1, Q.Sign(), (9, 9, 9)),
        (-1, Q.Sign(), (-1, 3, 9)),
        (0, Q.XNOR(), (2, 3, 4.5)),
    ],
)
def test_a_zero_has_no_bit(family, channels, pad_value, weight, expected):
    ones = np.ones((1, channels, 3, 3), np.float32)
    y = F.convolution_2d(ones, ones / 2, pad=1, pad_value=pad_value, precision=Precision(Q.Sign(), weight))
    assert y.creator is None
    assert tuple(y.array[0, 0].flat[[0, 1, 4]] / channels) == expected


@pytest.mark.parametrize("pair", [(Q.Sign(), Q.Sign()), (None, Q.Sign()), (Q.Step(), None)], ids=repr)
def test_nan_reaches_exactly_the_outputs_that_depend_on_it(family, pair):
    rng = np.random.default_rng(0)
    x, W = normal(rng, 3, 40, 5, 5), normal(rng, 50, 40, 3, 3)
    x[1, 7, 0, 0] = W[4, 2, 1, 1] = np.nan
    y = F.convolution_2d(x, W, pad=1, precision=Precision(*pair))
    np.testing.assert_array_equal(np.isnan(y.array), np.isnan(naive.convolution(x, W, pad=1)))
    y = F.linear(x, W.reshape(50, -1)[:, :200].repeat(5, axis=1), precision=Precision(*pair))
    np.testing.assert_array_equal(np.isnan(y.array), (np.arange(3) == 1)[:, None] | (np.arange(50) == 4))


def test_a_nan_weight_reaches_the_input_gradient():
    x, W = Variable(np.zeros((2, 40), np.float32)), np.ones((30, 40), np.float32)
    W[3, 5] = np.nan
    F.sum(F.linear(x, W, precision=BINARY)).backward()
    assert np.isnan(x.grad[:, 5]).all()


@pytest.mark.parametrize(
    "precision", [BINARY, Precision(weight=Q.XNOR()), Precision(accumulate="ordered")], ids=repr
)
def test_results_do_not_depend_on_threads_or_on_the_batch(precision):
    rng = np.random.default_rng(0)
    arrays = (
        normal(rng, 7, 64, 11, 11),
        normal(rng, 48, 64, 3, 3),
        normal(rng, 70, 48 * 121),
        *normal(rng, 2, 48),
    )

    def run(threads, count=7):
        with using(threads=threads):
            x, W, V, gamma, beta = variables = [Variable(a) for a in (arrays[0][:count], *arrays[1:])]
            h = F.convolution_2d(x, W, pad=1, precision=precision)
            y = F.linear(h, V, precision=precision)
            (F.sum(y * y) + F.sum(F.batch_normalization(h, gamma, beta) ** 3)).backward()
            return y.array, *(v.grad for v in variables)

    if kernels.info()["isa"] == "reference" and precision.accumulate != "ordered":
        pytest.skip("the reference kernels call BLAS")
    expected = run(1)
    for threads in (2, 5):
        for got, wanted in zip(run(threads), expected):
            np.testing.assert_array_equal(got, wanted)
    np.testing.assert_array_equal(run(2, count=1)[0], expected[0][:1])


@pytest.mark.parametrize("precision", [None, BINARY, Precision(weight=Q.Sign()), Precision.xnor()], ids=repr)
def test_empty_batches(precision):
    for function, shapes in (
        (F.linear, [(0, 40), (30, 40)]),
        (F.convolution_2d, [(0, 40, 4, 4), (30, 40, 3, 3)]),
    ):
        x, W = (Variable(np.ones(shape, np.float32)) for shape in shapes)
        F.sum(function(x, W, precision=precision)).backward()
        assert x.grad.shape == x.shape
        assert not W.grad.any()


def test_the_result_has_the_dtype_of_x_and_each_gradient_that_of_its_input():
    x, W = Variable(np.ones((1, 2, 3, 3), np.float16)), Variable(np.ones((2, 2, 3, 3), np.float64))
    y = F.integer_convolution_2d(x, W)
    F.sum(y).backward()
    assert (y.dtype, x.grad.dtype, W.grad.dtype) == (np.float16, np.float16, np.float64)


def test_every_slot_of_a_precision_is_applied():
    rng, q = np.random.default_rng(0), Q.Integer(3)
    x, W, b = (Variable(normal(rng, *shape)) for shape in ((4, 6), (5, 6), (5,)))
    y = F.linear(x, W, b, precision=Precision(*[q] * 6))
    y.grad = g = normal(rng, 4, 5)
    y.backward()
    xq, Wq, gq = map(q.quantize, (x.array, W.array, g))
    expected = q.quantize(xq @ Wq.T + b.array), q.quantize(gq @ Wq), q.quantize(gq.T @ xq), g.sum(0)
    for got, wanted in zip((y.array, x.grad, W.grad, b.grad), expected):
        assert_close(got, wanted)


def test_a_users_quantizer_runs_on_the_bit_kernels():
    class HalfSign(Q.Quantizer):
        bits = 1

        def quantize(self, x):
            raise AssertionError("the packed form should be used")

        def encode(self, x):
            return kernels.pack(x).scaled(0.5)

    rng = np.random.default_rng(0)
    x, W = normal(rng, 2, 5, 4, 4), normal(rng, 3, 5, 3, 3)
    y = F.convolution_2d(x, W, pad=1, precision=Precision(HalfSign(), HalfSign()))
    np.testing.assert_array_equal(y.array, naive.convolution(sign(x), sign(W), pad=1) / 4)


def test_overriding_a_built_in_quantizer_turns_its_shortcuts_off():
    class Doubled(Q.Sign):
        def quantize(self, x):
            return 2 * super().quantize(x)

        def gradient(self, x, g):
            return 3 * g

    x = Variable(np.full((1, 4), 5, np.float32))
    y = F.linear(x, np.ones((1, 4), np.float32), precision=Precision(input=Doubled()))
    y.backward()
    assert (y.item(), x.grad[0, 0]) == (8, 3)


def traced(run):
    """Return the bytes still held by what `run` returns, and the peak while it ran."""
    run()
    gc.collect()
    tracemalloc.start()
    try:
        result = run()  # noqa: F841
        return tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()


def test_a_binary_layer_keeps_only_bits_for_backward():
    x, W = Variable(np.ones((16, 64, 16, 16), np.float32)), Variable(np.ones((8, 64, 3, 3), np.float32))
    held, _ = traced(lambda: F.sum(F.convolution_2d(-x, W, pad=1, precision=BINARY)))
    assert held < x.array.nbytes / 8


@pytest.mark.parametrize("precision", [None, BINARY, Precision(weight=Q.Sign())], ids=repr)
def test_scratch_memory_does_not_grow_with_the_batch(precision, monkeypatch):
    use_tiles_of(monkeypatch, 1 << 16)
    W = Variable(np.ones((32, 32, 3, 3), np.float32))

    def overhead(count):
        x = Variable(np.ones((count, 32, 12, 12), np.float32))
        g = np.ones((count, 32, 12, 12), np.float32)

        def step():
            x.cleargrad()
            y = F.convolution_2d(x, W, pad=1, precision=precision)
            y.grad = g
            y.backward()

        return traced(step)[1] - 2.15 * x.array.nbytes  # y, gx and the packed input

    assert overhead(100) < max(overhead(10), 0) + 200_000


ONES = np.ones((2, 4, 5, 5), np.float32)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: F.linear(ONES, ONES[0, 0]), ValueError, r"x and W must .* \(2, 100\) and \(5, 5\)"),
        (lambda: F.linear(ONES[0, 0], ONES[0, 0], ONES[0, 0]), ValueError, r"b must have shape \(5,\)"),
        (lambda: F.linear(ONES[0, 0].astype(int), ONES[0, 0]), TypeError, "x must be float16"),
        (lambda: F.linear(ONES[0, 0], ONES[0, 0], precision="binary"), TypeError, "precision must be"),
        (lambda: F.bgemm(ONES, ONES, "or"), ValueError, "op must be one of"),
        (lambda: F.bgemm(ONES, ONES[..., :4, :]), ValueError, "a and b must have shapes"),
        (lambda: F.addmm(ONES, ONES[0, 0], ONES[0, 0]), ValueError, "c must broadcast"),
        (lambda: F.convolution_2d(ONES, ONES[:, :3]), ValueError, "x must have 3 channels"),
        (lambda: F.convolution_2d(ONES, ONES, dilate=2), ValueError, "at least as large as the window"),
        (lambda: F.convolution_2d(ONES, ONES, stride=0), ValueError, "stride must be at least 1"),
        (lambda: F.convolution_2d(ONES, ONES[:, :1], groups=4), ValueError, "groups must divide"),
        (lambda: F.convolution_2d(ONES, ONES, pad_value=2), ValueError, "pad_value must be one of"),
        (lambda: F.max_pooling_2d(ONES[0], 2), ValueError, r"x must have shape \(B, C, H, W\)"),
        (
            lambda: F.batch_normalization(ONES, ONES[0, 0, 0], ONES[0, 0, 0]),
            ValueError,
            r"gamma must .* \(4,\)",
        ),
        (lambda: Precision(input=Q.Sign), TypeError, "input must be a quantiser"),
        (lambda: Precision(accumulate="exact"), ValueError, "accumulate must be one of"),
        (
            lambda: F.matmul(ONES, ONES.astype(float), precision=Precision(accumulate="ordered")),
            TypeError,
            "float32",
        ),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call()
