import numpy as np
import pytest

from minilow import Parameter, initializers, random
from tests.support.cases import DTYPES

SHAPE, FAN_IN, FAN_OUT = (200, 25, 2, 2), 100, 800


@pytest.mark.parametrize(
    ("initializer", "variance"),
    [
        (initializers.Normal(), 0.05**2),
        (initializers.Uniform(), 0.05**2 / 3),
        (initializers.LeCunNormal(), 1 / FAN_IN),
        (initializers.LeCunUniform(2), 4 / FAN_IN),
        (initializers.GlorotNormal(), 2 / (FAN_IN + FAN_OUT)),
        (initializers.GlorotUniform(), 2 / (FAN_IN + FAN_OUT)),
        (initializers.HeNormal(), 2 / FAN_IN),
        (initializers.HeNormal(fan_option="fan_out"), 2 / FAN_OUT),
        (initializers.HeUniform(), 2 / FAN_IN),
    ],
)
def test_distributions(initializer, variance):
    values = Parameter(initializer, SHAPE).array / variance**0.5
    assert abs(values.mean()) < 0.03 and values.var() == pytest.approx(1, abs=0.04)
    assert (abs(values).max() < 1.7321) == ("Uniform" in type(initializer).__name__)


@pytest.mark.parametrize("shape", [(3, 7), (7, 3), (4, 2, 2), (5,), ()])
def test_orthogonal(shape):
    values = Parameter(initializers.Orthogonal(2, np.float64), shape).array
    singular_values = np.linalg.svd(values.reshape(shape[0] if shape else 1, -1), compute_uv=False)
    np.testing.assert_allclose(singular_values, 2)


def test_constants():
    assert Parameter(initializers.Zero(), 2).array.tolist() == [0, 0]
    assert Parameter(initializers.One(), 2).array.tolist() == [1, 1]
    assert Parameter(initializers.Constant(np.arange(2)), (2, 2)).array.tolist() == [[0, 1], [0, 1]]


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_seed_gives_the_same_values_in_every_dtype(dtype):
    random.seed(5)
    wide = Parameter(initializers.HeNormal(dtype=np.float64), (3, 4)).array
    random.seed(5)
    narrow = Parameter(initializers.HeNormal(dtype=dtype), (3, 4)).array
    np.testing.assert_array_equal(narrow, wide.astype(dtype), strict=True)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: initializers.Normal(-1), "scale"),
        (lambda: initializers.Zero(np.int32), "dtype"),
        (lambda: initializers.Constant("1"), "fill_value"),
        (lambda: initializers.HeNormal(fan_option="in"), "fan_option"),
        (lambda: initializers.HeNormal()(np.empty(3)), r"got \(3,\)"),
        (lambda: initializers.Constant(np.ones(2))(np.empty(3)), "broadcast"),
        (lambda: initializers.One(np.float16)(np.empty(3)), "float16, got float64"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
