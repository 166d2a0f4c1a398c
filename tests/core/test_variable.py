import copy
import pickle

import numpy as np
import pytest

import minilow
from minilow import Parameter, Variable, initializers
from tests.support.cases import DTYPES


def vector(*values):
    return Variable(np.array(values, np.float32))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("constant", [2, 2.0, np.float64(2), np.array([2.0]), np.array([2])])
def test_constants_take_the_variables_dtype(dtype, constant):
    x, c = Variable(np.array([4], dtype)), constant
    results = [x + c, c + x, x - c, c - x, x * c, c * x, x / c, c / x, x**c, c**x]
    assert [y.item() for y in results] == [6, 6, 2, -2, 8, 8, 2, 0.5, 16, 16]
    assert {y.dtype for y in results} == {np.dtype(dtype)}


def test_gradients_add_up_until_cleared():
    x = vector(3)
    for expected in (6, 12):
        (x * x).backward()
        assert x.grad.tolist() == [expected]
    x.zerograd()
    assert x.grad.tolist() == [0]
    x.cleargrad()
    assert x.grad is None


def test_a_0d_gradient_stays_an_array():
    x = Variable(np.float32(3))
    for _ in range(2):
        (x * x + x).backward()
        assert type(x.grad) is np.ndarray
    assert x.grad == 14


@pytest.mark.parametrize("retain", [False, True])
def test_retain_grad(retain):
    h = vector(3) * 2
    (h * h).backward(retain_grad=retain)
    assert h.grad.tolist() == [12] if retain else h.grad is None


def test_loss_scale():
    x = vector(3)
    (x * x).backward(loss_scale=8)
    assert x.grad.tolist() == [48]


def test_no_two_gradients_share_memory():
    a, b, c = vector(1, 2), vector(3, 4), Variable(np.ones((2, 1), np.float32))
    h = a + b
    y = h + c.reshape(2)
    y.grad = np.ones(2, np.float32)
    y.backward(retain_grad=True)
    for variable in (a, b, c, h, y):
        variable.grad *= 2
    assert all((variable.grad == 2).all() for variable in (a, b, c, h, y))


def test_constants_get_no_gradient():
    x, c = vector(1), Variable(np.ones(1, np.float32), requires_grad=False)
    (x * c).backward()
    assert c.grad is None and (c * c).creator is None
    assert not Variable(np.arange(2)).requires_grad


def test_grad_changes_nothing_and_reaches_inner_variables():
    x, unused = vector(1, 2), vector(0)
    h = x * 3
    gx, gh, none = minilow.grad([h * h, h], [x, h, unused], [None, np.full(2, 10, np.float32)])
    assert (gh.array.tolist(), gx.array.tolist(), none) == ([16, 22], [48, 66], None)
    assert x.grad is None and h.grad is None


@pytest.mark.parametrize("clone", [copy.copy, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_is_a_new_leaf(clone):
    x = vector(3)
    y = x * 2
    twin = clone(y)
    (twin * twin).backward()
    assert twin.grad.tolist() == [12] and x.grad is None and y.grad is None


@pytest.mark.parametrize("used", [False, True])
def test_an_array_of_another_shape_drops_the_gradient(used):
    x = vector(1, 2)
    if used:
        x * 2
    x.zerograd()
    x.array = np.ones(1, np.float32)
    assert x.grad is None
    (x * 2).backward()
    assert x.grad.tolist() == [2]


def test_array_like_methods():
    x = Variable(np.arange(6.0).reshape(2, 3), name="x")
    assert (x.shape, x.ndim, x.size, len(x), x.xp, x.data is x.array) == ((2, 3), 2, 6, 2, np, True)
    assert x.T.shape == x.transpose(1, 0).shape == x.reshape(3, 2).shape == x.reshape((3, -1)).shape == (3, 2)
    assert [row.array.tolist() for row in x] == x.array.tolist()
    assert repr(x).startswith("variable x([[0. 1. 2.]")


def test_a_lazily_shaped_parameter():
    param = Parameter(initializers.One(np.float16), (2, None))
    assert param.array is None
    with pytest.raises(RuntimeError, match="no array yet"):
        vector(1) * param
    param.initialize((2, 3))
    assert param.dtype == np.float16 and param.array.tolist() == [[1] * 3] * 2


def test_initial_values():
    array = np.arange(2.0)
    assert Parameter(array).array is array
    assert Parameter(array, (3, 2)).array.tolist() == [[0, 1]] * 3
    assert Parameter(7, 2).array.tolist() == [7, 7] and Parameter(7, 2).dtype == np.float32
    assert np.isnan(Parameter(None, ()).array)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: Variable([1.0]), TypeError, "got list"),
        (lambda: Variable(np.arange(2), requires_grad=True), TypeError, "floating-point"),
        (lambda: Variable(np.ones(2), grad=np.ones(3)), ValueError, "shape"),
        (lambda: Variable(np.ones(2), grad=np.ones(2, np.float32)), TypeError, "dtype"),
        (lambda: (vector(1, 2) * 2).backward(), ValueError, "scalar"),
        (lambda: vector(1) + Variable(np.ones(1)), TypeError, "float32 and float64"),
        (lambda: Variable(np.arange(2)) * 0.5, TypeError, "floating-point"),
        (lambda: vector(1) + [1], TypeError, "got list"),
        (lambda: vector(1, 2) @ vector(1), ValueError, "shapes"),
        (lambda: bool(vector(1)), TypeError, "truth value"),
        (lambda: np.asarray(vector(1)), TypeError, r"\.array"),
        (lambda: Parameter("zeros"), TypeError, "initializer"),
        (lambda: Parameter(np.ones(3), (2,)), ValueError, "shape"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize("dtype", [np.float16, np.float64, np.int64])
def test_an_initial_array_gives_values_and_not_its_dtype(dtype):
    assert Parameter(np.ones(2, dtype), (2,)).dtype == np.float32
    assert Parameter(np.ones(2, dtype)).dtype == dtype
    assert Parameter(initializers.Constant(np.ones(2, dtype), np.float64), (2,)).dtype == np.float64


@pytest.mark.parametrize("bounds", [1, (1, -1), (0, None), (0, np.nan), (0, 1, 2), (0, 1, None)])
def test_bounds_must_be_an_ordered_pair(bounds):
    param = Parameter(0, (2,))
    param.bounds = [0, np.inf]
    with pytest.raises(ValueError, match="bounds must be"):
        param.bounds = bounds
    assert param.bounds == (0, np.inf)
