import numpy as np
import pytest

from minilow import Parameter, Variable
from minilow.gradient_check import check_backward, numerical_grad

X = np.array([1, 2, 3], np.float32)


def detached(x):
    return Variable(x.array, requires_grad=False)


def test_numerical_grad_of_a_view_with_an_unused_output():
    x = np.arange(6.0)[::-2]
    (gx,) = numerical_grad(lambda: (x * x, x, x), [x], [np.ones(3), None, np.full(3, 10.0)])
    np.testing.assert_allclose(gx, [20, 16, 12])
    assert x.tolist() == [5, 3, 1]


def test_the_input_is_restored_after_an_error():
    x = X.copy()
    with pytest.raises(ZeroDivisionError):
        numerical_grad(lambda: 1 / 0, [x], [X])
    assert (x == X).all()


def test_a_right_gradient_passes_and_nothing_changes():
    W = Parameter(X + 1)
    array = W.array
    check_backward(lambda x, i: (x * W)[i] * x, (X, np.array([0, 0, 2])), -X, W, dtype=np.float64)
    assert W.array is array and W.grad is None


@pytest.mark.parametrize("func", [lambda x: x * detached(x), detached, lambda x: x * np.nan])
def test_a_wrong_missing_or_nan_gradient_fails(func):
    with pytest.raises(AssertionError, match="input 0"):
        check_backward(func, X, None, dtype=np.float64)


def test_parameters_are_checked():
    W = Parameter(X.copy())
    with pytest.raises(AssertionError, match="parameter 0"):
        check_backward(lambda x: x * detached(W), X, None, [W], dtype=np.float64)


def test_no_grads():
    check_backward(lambda a, b: a * detached(b), (X, X), X, no_grads=[False, True], dtype=np.float64)
    with pytest.raises(ValueError, match="array to check"):
        check_backward(abs, X, X, no_grads=[True])


def test_a_step_that_rounds_away_is_refused():
    with pytest.raises(ValueError, match="eps"):
        check_backward(abs, np.float16([100]), None)
