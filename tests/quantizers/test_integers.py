"""The formats that are a step times an integer, against their formulas."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import minilow
from minilow import Precision, Variable, cuda
from minilow import functions as F
from minilow import quantizers as Q
from minilow.kernels import IntMatrix
from minilow.quantizers.base import value_of

F32 = np.float32


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(F32)


def learned(*args, **kwargs):
    quantizer = Q.LearnedInteger(*args, **kwargs)
    quantizer.step = 0.25
    return quantizer


def gradient_of(quantizer, x, g):
    y = quantizer(x := Variable(x))
    y.grad = g
    y.backward()
    return x.grad


# A quantiser, its span, and how far a NaN at [1, 2, 3] of a (3, 5, 37) array spreads in its codes.
EVERYTHING, ROW = np.s_[:], np.s_[1, 2]
ENCODING = [
    (lambda: Q.Integer(8), (-127, 127), EVERYTHING),
    (lambda: Q.Integer(3, "channel"), (-3, 3), 1),
    (lambda: Q.Integer(8, "token"), (-127, 127), ROW),
    (lambda: Q.Integer(4, rounding="stochastic"), (-7, 7), EVERYTHING),
    (lambda: Q.Fixed(4, 2), (-8, 7), ROW),
    (lambda: Q.Fixed(8, 7, signed=False, rounding="stochastic", overflow="wrap"), (0, 255), ROW),
    (lambda: learned(4, signed=True), (-8, 7), ROW),
    (lambda: learned(8, "channel", signed=False, asymmetric=True), (0, 255), ROW),
    (lambda: Q.Ternary(), (-1, 1), EVERYTHING),
    (lambda: Q.Ternary("absmean"), (-1, 1), EVERYTHING),
    (lambda: Q.DoReFa(2), (0, 3), EVERYTHING),
    (lambda: Q.DoReFa(8), (0, 255), EVERYTHING),
    (lambda: Q.DoReFaActivation(3), (0, 7), ROW),
    (lambda: Q.Sign(zero=0), (-1, 1), ROW),
]
every_format = pytest.mark.parametrize("make, span, reach", ENCODING, ids=[repr(x[0]()) for x in ENCODING])
LAYOUTS = {
    "dense": lambda x: x,
    "transposed": np.asfortranarray,
    "gaps": lambda x: np.repeat(x[::-1], 2, axis=1)[::-1, ::2],
    "float16": lambda x: x.astype(np.float16),
    "float64": lambda x: x.astype(np.float64),
}


@every_format
@pytest.mark.parametrize("layout", LAYOUTS)
def test_encode_gives_what_quantize_does(make, span, reach, layout):
    quantizer, x = make(), normal(3, 5, 37)
    x[0, 0, :3] = 0, -0.0, 1e-42
    x = LAYOUTS[layout](x)
    minilow.random.seed(0)
    y = quantizer.encode(x)
    minilow.random.seed(0)
    expected = quantizer.quantize(x)
    assert isinstance(y, IntMatrix) and y.span == span and y.nan_flags.size == 1
    assert y.codes.dtype == (np.int8 if span[0] < 0 else np.uint8) and y.codes.flags.c_contiguous
    assert span[0] <= y.codes.min() and y.codes.max() <= span[1]
    assert all(a is None or (a.ndim, a.dtype) == (2, F32) for a in (y.scale, y.zero, y.nan_flags))
    assert expected.dtype == x.dtype
    assert_allclose(y.unpack(), expected, rtol=1e-3 if layout == "float16" else 2e-7, atol=2e-7)


@every_format
def test_nan_spreads_no_further_than_the_scale_or_the_row(make, span, reach):
    quantizer, x, expected = make(), normal(3, 5, 37), np.zeros((3, 5, 37), bool)
    x[1, 2, 3], expected[reach] = np.nan, True
    assert_array_equal(np.isnan(quantizer.encode(x).unpack()), expected)
    assert np.isnan(quantizer.quantize(x)[1, 2, 3])


@every_format
def test_codes_on_the_gpu(gpu, make, span, reach):
    here, there, x = make(), make(), normal(3, 5, 37)
    if isinstance(there, minilow.Link):
        there.to_gpu()(cuda.to_gpu(x)), here(x)
    for x[1, 2, 3] in (0, np.nan):
        moved = cuda.to_gpu(x)
        minilow.random.seed(0)
        with gpu.no_sync():
            y = there.encode(moved)
        minilow.random.seed(0)
        assert_allclose(y.unpack().get(), here.encode(x).unpack(), rtol=1e-6)


@every_format
@pytest.mark.parametrize("shape", [(3, 0), (3, 0, 4), (0, 4)])
def test_empty_arrays(make, span, reach, shape):
    quantizer, x = make(), np.zeros(shape, F32)
    if getattr(quantizer, "asymmetric", False) and not shape[0]:
        with pytest.raises(ValueError, match="a slice for each step"):
            quantizer.quantize(x)
        return
    assert quantizer.quantize(x).shape == quantizer.encode(x).unpack().shape == shape
    assert gradient_of(quantizer, x, x).shape == shape


@every_format
def test_an_override_of_quantize_is_respected(make, span, reach):
    quantizer, x = make(), normal(3, 8)
    quantizer.quantize = lambda x: 2 * x
    assert quantizer.encode(x) is None
    assert_array_equal(value_of(quantizer, x, 1), 2 * x)


@pytest.mark.parametrize(
    "quantizer", [Q.Integer(9), Q.Fixed(9, 3), learned(9), Q.DoReFa(9), Q.DoReFaActivation(9)], ids=repr
)
def test_wider_formats_stay_floats(quantizer):
    assert quantizer.encode(normal(3, 8)) is None


@pytest.mark.parametrize("scaling", ["tensor", "channel", "token"])
@pytest.mark.parametrize("bits", [2, 8, 13, 24])
@pytest.mark.parametrize("shape", [(), (7,), (40, 3, 37)])
def test_integer_has_the_bits_of_its_formula(scaling, bits, shape):
    x = np.asarray(normal(*shape))
    axes = {"tensor": None, "channel": tuple(range(1, x.ndim)), "token": (-1,)[: x.ndim]}[scaling]
    step = abs(x).max(axis=axes, keepdims=True) / (2 ** (bits - 1) - 1)
    assert Q.Integer(bits, scaling).quantize(x).tobytes() == (step * np.rint(x / step)).tobytes()


def test_integer_at_ties_zeros_and_infinity():
    x = F32([[0.5, 1.5, 2.5, -0.5, 3], [0, 0, 0, 0, 0], [1, 1, 1, 1, np.inf]])
    y = Q.Integer(3, "token").encode(x)
    assert y.codes[:2].tolist() == [[0, 2, 2, 0, 3], [0] * 5] and y.scale[:2].tolist() == [1, 0]
    assert np.isnan(y.unpack()[2]).all() and np.isnan(Q.Integer(3, "token").quantize(x)[2]).all()
    assert Q.Integer(8).encode(x[1:2]).scale.tolist() == [0]


def test_a_token_is_the_contracted_axis_of_a_layer():
    precision = Precision(input=Q.Integer(8, "token"))
    x, expected = F32([[0.3, 1], [100, 1]]), [[38 / 127, 1], [100, 100 / 127]]
    assert_allclose(F.linear(x, np.eye(2, dtype=F32), precision=precision).array, expected, rtol=1e-6)
    y = F.convolution_2d(x.T.reshape(1, 2, 2, 1), np.eye(2, dtype=F32)[..., None, None], precision=precision)
    assert_allclose(y.array.reshape(2, 2).T, expected, rtol=1e-6)


@pytest.mark.parametrize(
    "quantizer", [Q.Integer(3, rounding="stochastic"), Q.Fixed(4, 0, rounding="stochastic")]
)
def test_stochastic_rounding_is_unbiased_and_off_in_evaluation(quantizer):
    minilow.random.seed(0)
    x = np.tile(F32([0.3, -1.75, 2, 3]), (50_000, 1))
    y = quantizer.quantize(x)
    assert (abs(y - x) < 1).all() and not np.array_equal(y, quantizer.quantize(x))
    assert_allclose(y.mean(axis=0, dtype="f8"), x[0], atol=0.01)
    state = minilow.random.get_state()
    with minilow.using_config("train", False):
        assert_array_equal(quantizer.encode(x).unpack(), np.rint(x))
    assert_array_equal(minilow.random.get_state(), state)


@pytest.mark.parametrize("axis", [0, 1])
def test_sums_of_stochastic_errors_have_the_variance_of_independent_draws(axis):
    minilow.random.seed(0)
    x, quantizer = np.full((32, 1024), 0.5, F32), Q.Fixed(4, 0, rounding="stochastic")
    sums = np.array([(quantizer.quantize(x) - x).sum(axis=axis) for _ in range(300)])
    assert np.mean(sums**2) == pytest.approx(x.shape[axis] / 4, rel=0.1)


def test_fixed_point_examples():
    x = F32([0.3, 0.375, 5, -5, 1.8, 1.875, np.inf])
    assert Q.Fixed(4, 2)(x).array.tolist() == [0.25, 0.5, 1.75, -2, 1.75, 1.75, 1.75]
    assert gradient_of(Q.Fixed(4, 2), x, np.ones(7, F32)).tolist() == [1, 1, 0, 0, 1, 0, 0]
    wrapping = Q.Fixed(4, 2, overflow="wrap")
    assert_array_equal(wrapping(F32([2, -2.25, 4.25, 1e30, np.inf])).array, [-2, 1.75, 0.25, 0, np.nan])
    assert gradient_of(wrapping, x, np.ones(7, F32)).tolist() == [1] * 7
    assert Q.Fixed(3, -2, signed=False)(F32([-3, 6, 11, 99])).array.tolist() == [0, 8, 12, 28]


ROUNDINGS = {
    "rne": np.rint,
    "rnaz": lambda v: np.sign(v) * np.floor(abs(v) + 0.5),
    "rntz": lambda v: np.sign(v) * np.ceil(abs(v) - 0.5),
    "rtz": np.trunc,
    "up": np.ceil,
    "down": np.floor,
}


@pytest.mark.parametrize("rounding", ROUNDINGS)
@pytest.mark.parametrize("signed", [True, False])
@pytest.mark.parametrize("dtype", ["f2", "f4", "f8"])
def test_fixed_point_follows_its_formula(rounding, signed, dtype):
    x = (np.arange(-400, 400) / 32).astype(dtype)
    n, low = ROUNDINGS[rounding](x.astype("f8") * 8), -16 * signed
    saturating, wrapping = (
        Q.Fixed(5, 3, signed=signed, rounding=rounding, overflow=overflow)
        for overflow in ("saturate", "wrap")
    )
    assert_array_equal(saturating.quantize(x), n.clip(low, low + 31) / 8)
    assert_array_equal(wrapping.quantize(x), ((n - low) % 32 + low) / 8)
    assert_array_equal(gradient_of(saturating, x, x), np.where(n == n.clip(low, low + 31), x, 0))


def test_absmean_ternary():
    quantizer, x = Q.Ternary("absmean"), F32([[0.5, -0.25, 2.5, -0.75]])
    assert quantizer(x).array.tolist() == [[0, 0, 1, -1]]
    assert_array_equal(gradient_of(quantizer, x, x), x)
    assert not quantizer(0 * x).array.any() and not quantizer.encode(0 * x).unpack().any()
    assert (repr(quantizer), repr(Q.Ternary())) == ("Ternary(method='absmean')", "Ternary()")


@pytest.mark.parametrize(
    "make, name",
    [
        (lambda: Q.Integer(8, "row"), "scaling"),
        (lambda: Q.Integer(8, rounding="up"), "rounding"),
        (lambda: Q.Ternary("mean"), "method"),
        (lambda: Q.Fixed(1, 0), "bits"),
        (lambda: Q.Fixed(8, 65), "fraction_bits"),
        (lambda: Q.Fixed(8, 2, overflow="clip"), "overflow"),
        (lambda: Q.LearnedInteger(25), "bits"),
        (lambda: Q.LearnedInteger(4, "token"), "scaling"),
        (lambda: Q.LearnedInteger(4, signed="yes"), "signed"),
        (lambda: Precision.integer(1), "weight_bits"),
        (lambda: Precision.integer(8, 32), "input_bits"),
    ],
)
def test_bad_settings_are_named(make, name):
    with pytest.raises(ValueError, match=f"^{name} must"):
        make()


def test_channels_at_can_be_set():
    quantizer, x = Q.Integer(2, "channel"), F32([[1, 8], [0.2, 2]])
    quantizer.channels_at = 0
    y = F.linear(x, np.eye(2, dtype=F32), precision=Precision(quantizer))
    assert y.array.tolist() == [[1, 8], [0, 0]]
