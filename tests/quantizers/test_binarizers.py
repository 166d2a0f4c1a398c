"""Each quantiser against its formula."""

import numpy as np
import pytest

import minilow
import minilow.functions as F
import minilow.links as L
import minilow.quantizers as Q
from minilow import Precision, Variable
from tests.support.naive import assert_close

SLOPES = {
    "identity": lambda v, c: np.ones_like(v),
    "clip": lambda v, c: 1.0 * (abs(v) <= 1),
    "linear": lambda v, c: 2 * (1 - np.minimum(abs(v), 1)),
    "quadratic": lambda v, c: 1.5 * (1 - np.minimum(abs(v), 1) ** 2),
    "exp": lambda v, c: 2 * np.exp(-np.minimum(abs(v), c or 4)),
    "gaussian": lambda v, c: 2 * np.exp(-(np.minimum(abs(v), c or 1) ** 2)),
    "sech2": lambda v, c: 2 / np.cosh(np.minimum(abs(v), c or 4)) ** 2,
}
ALL = [
    Q.Sign(),
    Q.Sign(zero=0),
    Q.Step(),
    Q.XNOR(),
    Q.DoReFa(),
    Q.DoReFa(3),
    Q.DoReFaActivation(2),
    Q.Ternary(),
]
ALL += [Q.Integer(4), Q.Integer(4, "channel")]
DTYPES = [np.float16, np.float32, np.float64]


def gradient(function, x):
    x = Variable(x)
    F.sum(function(x)).backward()
    return x.grad


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("quantizer", "expected"),
    [
        (Q.Sign(), [-1, 1, 1, 1]),
        (Q.Sign(zero=-1), [-1, -1, -1, 1]),
        (Q.Sign(zero=0), [-1, 0, 0, 1]),
        (Q.Step(zero=1), [0, 1, 1, 1]),
        (Q.Step(), [0, 0, 0, 1]),
    ],
    ids=repr,
)
def test_the_five_binarizers_of_zero(family, dtype, quantizer, expected):
    x = np.array([-1, -0.0, 0, 1, np.nan], dtype)
    np.testing.assert_array_equal(quantizer(x).array, np.array([*expected, np.nan], dtype), strict=True)
    y = F.linear(x[None, :4], np.eye(4, dtype=dtype), precision=Precision(input=quantizer))
    assert y.array.tolist() == [expected]


@pytest.mark.parametrize(
    ("name", "clip"), [*((name, None) for name in SLOPES), ("exp", 2), ("gaussian", 3), ("sech2", 0.5)]
)
def test_surrogates(family, name, clip):
    x = np.array([[-60, -5, -1.5, -1, -0.3, 0, 0.7, 1, 1.5, 3.9, np.inf]], np.float32)
    eye, expected = np.eye(x.size, dtype=np.float32), SLOPES[name](x.astype(float), clip)
    for quantizer, share in ((Q.Sign(name, clip), 1), (Q.Step(name, clip), 0.5)):
        assert_close(gradient(quantizer, x), share * expected, 1e-6)
        inside = gradient(lambda v, q=quantizer: F.linear(v, eye, precision=Precision(input=q)), x)
        assert_close(inside, share * expected, 1e-6)


def test_a_surrogate_may_be_a_plain_function():
    x = np.array([[-3, 0.5]], np.float32)
    assert gradient(Q.Sign(lambda v: v * v), x).tolist() == [[9, 0.25]]
    assert gradient(Q.Step(lambda v: v * v, clip=2), x).tolist() == [[2, 0.125]]
    layer = L.BinaryLinear(2, 1, initialW=0.5, surrogate=np.abs)
    assert gradient(layer, x).tolist() == [[3, 0.5]]


def test_dorefa_with_several_bits():
    x = np.array([-1, -0.2, 0.2, 1])
    assert_close(Q.DoReFa(2)(x).array, np.array([-1, -1 / 3, 1 / 3, 1]), 1e-15)
    assert_close(gradient(Q.DoReFa(2), x), (1 - np.tanh(x) ** 2) / np.tanh(1), 1e-15)
    x = np.array([-0.1, 0, 0.16, 0.5, 1, 1.1])
    assert_close(Q.DoReFaActivation(2)(x).array, np.array([0, 0, 0, 2 / 3, 1, 1]), 1e-15)
    assert gradient(Q.DoReFaActivation(2), x).tolist() == [0, 1, 1, 1, 1, 0]


def test_ternary_and_integer():
    x = np.array([[-3, 0.5, 1], [0, 2, -0.25]])  # mean |x| is 1.125, so the threshold is 0.7875
    assert Q.Ternary()(x).array.tolist() == [[-2, 0, 2], [0, 2, 0]]
    assert Q.Integer(3)(x).array.tolist() == [[-3, 0, 1], [0, 2, 0]]
    assert Q.Integer(2, "channel")(x).array.tolist() == [[-3, 0, 0], [0, 2, 0]]
    assert (gradient(Q.Ternary(), x) == 1).all()


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("quantizer", ALL, ids=repr)
def test_zeros_empty_arrays_scalars_views_and_nan(quantizer, dtype):
    for shape in [(2, 3), (0, 3), (3,), ()]:
        y = quantizer(np.zeros(shape, dtype))
        assert (y.shape, y.dtype) == (shape, dtype)
        assert np.isfinite(y.array).all()
        assert np.isfinite(gradient(quantizer, np.zeros(shape, dtype))).all()
    x = np.random.default_rng(0).standard_normal((4, 5, 6)).astype(dtype)
    view = x.transpose(1, 2, 0)[::-1, ::2]
    assert_close(quantizer(view).array, quantizer(view.copy()).array, 1e-3)
    x[1, 2, 3] = np.nan
    assert np.isnan(quantizer(x).array[1, 2, 3])


def test_the_activation_binarizer_waits_for_a_positive_training_batch():
    link, x = L.ActivationBinarizer(), np.arange(3000, dtype=np.float32).reshape(1000, 3)
    with minilow.using_config("train", False):
        link(x)
    link(-x)
    assert (link.initialized, link.rho.item()) == (False, 0)
    link(x)
    link(2 * x)
    assert link.initialized
    assert link.rho.item() == pytest.approx(np.log(2997))
    link.enabled = False
    assert link(x).array is x


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: Q.Sign("tanh"), ValueError, "surrogate must be one of"),
        (lambda: Q.Sign("linear", clip=2), ValueError, "clip is fixed at 1"),
        (lambda: Q.Sign("exp", clip=0), ValueError, "clip must be positive"),
        (lambda: Q.Step(zero=-1), ValueError, "zero must be one of 0, 1"),
        (lambda: Q.Integer(1), ValueError, "bits must be at least 2"),
        (lambda: Q.Sign()(np.ones(2, int)), TypeError, "x must be float"),
        (
            lambda: L.ActivationBinarizer(3)(np.ones((2, 4))),
            ValueError,
            r"\(batch, 3, \.\.\.\), got \(2, 4\)",
        ),
        (
            lambda: F.binarize_activation(np.ones((2, 4)), np.ones(1), np.ones(3)),
            ValueError,
            "threshold must",
        ),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call()


class Gain(Q.Quantizer, minilow.Link):
    def __init__(self):
        self.gain = minilow.Parameter(2.0, ())

    def quantize(self, x):
        return self.gain.array * x

    def parameter_gradients(self, x, g):
        return ((g * x).sum(),)


@pytest.mark.parametrize("dtype", [np.float16, np.float64])
def test_a_quantizers_parameter_keeps_its_dtype_whatever_the_input(dtype):
    quantizer = Gain()
    quantizer(np.full(1, 3, dtype)).backward()
    assert quantizer.gain.grad == 3 and quantizer.gain.grad.dtype == np.float32


@pytest.mark.parametrize(
    "method, result",
    [
        ("gradient", None),
        ("gradient", np.ones(2)),
        ("parameter_gradients", ()),
        ("parameter_gradients", np.float32(1)),
        ("parameter_gradients", (np.ones(2),)),
    ],
)
def test_a_wrong_gradient_is_blamed_on_its_method(method, result):
    broken = type("Broken", (Gain,), {method: lambda self, x, g: result})
    layer = L.Linear(1, 1, precision=Precision(weight=broken()))
    with pytest.raises(ValueError, match=f"Broken.{method} must return"):
        layer(np.ones((1, 1), np.float32)).backward()


def test_a_quantizer_with_parameters_must_be_a_link_in_the_right_order():
    with pytest.raises(TypeError, match="derive from Link"):
        Q.Sign().gain = minilow.Parameter(2.0, ())
    with pytest.raises(TypeError, match="Quantizer before Link"):
        type("Reversed", (minilow.Link, Q.Quantizer), {})
