"""Kinks, ties, extremes and bad input, which the table's inputs avoid."""

import numpy as np
import pytest

import minilow.functions as F
from minilow import Variable, random, using_config
from minilow.functions import activations, arithmetic, losses, pooling, reductions, shapes
from minilow.functions.dropout import dropout
from minilow.functions.embedding import embed_id
from minilow.functions.layer_normalization import layer_normalization
from tests.support.cases import DTYPES

X, T = np.ones((2, 3), np.float32), np.array([0, 2], np.int32)


def value_and_gradient(function, values, dtype=np.float32):
    x = Variable(np.array(values, dtype))
    y = function(x)
    y.grad = np.ones_like(y.array)
    y.backward()
    return y.array, x.grad


@pytest.mark.parametrize(
    ("function", "values", "expected"),
    [
        (activations.relu, [-1, 0, 1], [0, 0, 1]),
        (lambda x: activations.leaky_relu(x, 0.25), [-1, 0, 1], [0.25, 0.25, 1]),
        (arithmetic.absolute, [-1, 0, 1], [-1, 0, 1]),
        (lambda x: arithmetic.clip(x, -1, 1), [-1.5, -1, 0, 1, 1.5], [0, 1, 1, 1, 0]),
        (lambda x: arithmetic.clip(x, 0, np.inf), [-1, 0, 9], [0, 1, 1]),
        (lambda x: arithmetic.maximum(x[0], x[1]), [2, 2], [1, 0]),
        (lambda x: arithmetic.minimum(x[0], x[1]), [2, 2], [1, 0]),
        (reductions.max, [2, 1, 2], [1, 0, 1]),
        (reductions.logsumexp, [1e30, 1e30], [0.5, 0.5]),
        (lambda x: x**0 + 0.0**x, [2], [0]),
        (lambda x: x**2, [0, -3], [0, -6]),
    ],
)
def test_gradients_at_kinks_and_ties(function, values, expected):
    assert value_and_gradient(function, values)[1].tolist() == expected


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (activations.sigmoid, [[0, 1]]),
        (activations.softplus, [[0, 2e4]]),
        (lambda x: activations.softplus(x, 8), [[0, 2e4]]),
        (activations.elu, [[-1, 2e4]]),
        (activations.softmax, [[0, 1]]),
        (activations.log_softmax, [[-4e4, 0]]),
        (reductions.logsumexp, 2e4),
        (lambda x: losses.softmax_cross_entropy(x, np.array([0])), 4e4),
        (lambda x: losses.sigmoid_cross_entropy(x, np.array([[1, 1]])), 1e4),
    ],
)
def test_large_inputs_do_not_overflow(function, expected, dtype):
    y, gx = value_and_gradient(function, [[-2e4, 2e4]], dtype)
    assert y.tolist() == expected and np.isfinite(gx).all()


def test_tails_keep_their_relative_accuracy():
    for function in (activations.sigmoid, activations.softplus):
        assert function(np.float32(-50)).item() == pytest.approx(np.exp(-50), rel=1e-6, abs=0)


def test_masked_scores():
    scores = [[-np.inf, 0, 0], [-np.inf, 1, 2]]
    loss, gx = value_and_gradient(lambda x: losses.softmax_cross_entropy(x, np.array([1, -1])), scores)
    assert loss == pytest.approx(np.log(2)) and gx.tolist() == [[0, -0.5, 0.5], [0, 0, 0]]
    rows = np.array([[-np.inf, -np.inf], [np.inf, 0]])
    assert reductions.logsumexp(rows, 1).array.tolist() == [-np.inf, np.inf]


@pytest.mark.parametrize(
    "function",
    [reductions.max, reductions.min, lambda x: losses.softmax_cross_entropy(activations.relu(x), T)],
)
def test_one_nan_is_enough(function):
    assert np.isnan(function(np.array([[1, np.nan, 0], [1, 2, 3]])).array)


def test_float16_is_summed_in_float32():
    x = np.ones((70_000, 2), np.float16)
    assert reductions.mean(x, 0).array.tolist() == [1, 1]
    assert reductions.sum(x[:4096], 0).array.tolist() == [4096, 4096]
    assert losses.mean_squared_error(x, -x).item() == 4
    assert losses.softmax_cross_entropy(x, np.zeros(70_000, np.uint8)).item() == np.float16(np.log(2))


@pytest.mark.parametrize("n", [0, 2])
def test_no_label_that_counts(n):
    t = np.full(n, -1)
    loss, gx = value_and_gradient(lambda x: losses.softmax_cross_entropy(x, t), X[:n])
    assert loss == 0 and not gx.any()
    assert losses.accuracy(X[:n], t, -1).item() == 0


def test_accuracy_is_a_constant():
    result = losses.accuracy(Variable(X[:, :, None, None]), T)
    assert result.item() == 0.5 and result.creator is None


def test_one_piece():
    assert isinstance(shapes.split_axis(X, 1, 0), tuple)
    assert shapes.split_axis(X, 1, 0, force_tuple=False).shape == X.shape
    assert shapes.separate(X[:0]) == ()


def test_dropout():
    x = Variable(np.ones(100_000, np.float32))
    random.seed(1)
    y, mask = dropout(x, 0.2, return_mask=True)
    assert set(y.array.tolist()) == {0, 1.25} and y.array.mean() == pytest.approx(1, abs=0.01)
    assert (dropout(x, 0.2).array != y.array).any()
    assert (dropout(x, mask=mask).array == y.array).all()
    random.seed(1)
    assert (dropout(x, 0.2).array == y.array).all()


def test_dropout_in_evaluation_is_x_and_draws_nothing():
    x, state = Variable(X), random.get_state()
    with using_config("train", False):
        assert dropout(x) is x
    assert (random.get_state() == state).all()


def test_a_constant_row_normalises_to_beta():
    assert layer_normalization(X, X[0], 3 * X[0]).array.tolist() == (3 * X).tolist()


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: activations.relu(T), TypeError, "x must be float16.*int32"),
        (lambda: activations.relu([1.0]), TypeError, "got list"),
        (lambda: activations.softmax(X[0]), ValueError, "axis must name one of 1 axes, got 1"),
        (lambda: activations.softplus(X, 0), ValueError, "beta"),
        (lambda: arithmetic.clip(X, 1, 0), ValueError, "x_max must be at least 1"),
        (lambda: arithmetic.where(X, X, X), TypeError, "condition"),
        (lambda: arithmetic.cast(X, complex), TypeError, "typ"),
        (lambda: arithmetic.maximum(X, X.astype(float)), TypeError, "float32 and float64"),
        (lambda: reductions.sum(X, (1, -1)), ValueError, "twice"),
        (lambda: reductions.mean(X, 0, X[0]), ValueError, r"weights must have shape \(2,\)"),
        (lambda: shapes.squeeze(X, 0), ValueError, "length 1"),
        (lambda: shapes.broadcast_to(X, (3,)), ValueError, "must broadcast"),
        (lambda: shapes.concat([]), ValueError, "at least one"),
        (lambda: shapes.concat([X, X.T]), ValueError, "along axis 1 only"),
        (lambda: shapes.concat([X, X.astype(float)]), TypeError, "one dtype"),
        (lambda: shapes.stack([X, X[:1]]), ValueError, "one shape"),
        (lambda: shapes.split_axis(X, 2, 1), ValueError, "must divide"),
        (lambda: shapes.split_axis(X, [2, 1], 1), ValueError, "sorted"),
        (lambda: shapes.pad(X, 1, "reflect"), ValueError, "mode"),
        (lambda: shapes.pad(X, -1, "constant"), ValueError, "pad_width"),
        (lambda: losses.softmax_cross_entropy(X, T + 1), ValueError, "t must be from 0 to 2.*got 3"),
        (lambda: losses.softmax_cross_entropy(X, T - 2), ValueError, "got -2"),
        (lambda: losses.softmax_cross_entropy(X, T * 1.0), TypeError, "t must hold integers"),
        (lambda: losses.softmax_cross_entropy(X, T[:, None]), ValueError, r"got \(2, 3\) and \(2, 1\)"),
        (lambda: losses.softmax_cross_entropy(X, T, reduce="sum"), ValueError, "reduce"),
        (lambda: losses.softmax_cross_entropy(X, T, class_weight=T), ValueError, "class_weight"),
        (lambda: losses.sigmoid_cross_entropy(X[:, 0], T), ValueError, "from 0 to 1"),
        (lambda: losses.mean_squared_error(X, X[0]), ValueError, "shape of x0"),
        (lambda: losses.accuracy(X, T[:1]), ValueError, "y and t"),
        (lambda: embed_id(T, X), ValueError, "x must be from 0 to 1; got 2"),
        (lambda: embed_id(T - 1, X), ValueError, "got -1"),
        (lambda: dropout(X, 1), ValueError, "ratio"),
        (lambda: dropout(X, mask=X[0]), ValueError, "mask"),
        (lambda: layer_normalization(X, X[0], X[0, :1]), ValueError, "beta"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize("channels", [1, 70])
@pytest.mark.parametrize("side", [16, 17])
def test_max_pooling_tells_apart_more_taps_than_a_byte_can(side, channels):
    x = Variable(np.random.default_rng(0).standard_normal((2, channels, side, side), np.float32))
    x.array[0, 0, -1, -1] = 9
    y, indices = pooling.max_pooling_2d(x, side, return_indices=True)
    reductions.sum(y).backward()
    assert indices.dtype == np.int32
    assert (indices.array[..., 0, 0] == x.array.reshape(2, channels, -1).argmax(axis=2)).all()
    assert (x.grad == (x.array == y.array)).all()


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_relu_takes_its_gradient_in_any_layout(dtype):
    array, g = np.random.default_rng(0).standard_normal((2, 3, 21, 19, 17)).round().astype(dtype)
    array[0, 0, 0, 0], array = np.nan, array.transpose(0, 3, 1, 2)
    x, g = Variable(array), g.reshape(array.shape)
    y = F.relu(x)
    y.grad = g
    y.backward()
    np.testing.assert_array_equal(y.array, np.maximum(array, 0), strict=True)
    np.testing.assert_array_equal(x.grad, g * (array > 0), strict=True)
    assert y.array.strides == x.grad.strides == array.strides


def test_the_gradient_of_a_mean_has_the_layout_of_its_input():
    x = Variable(np.ones((2, 4, 5, 3), np.float32).transpose(0, 3, 1, 2))
    F.sum(F.mean(x, axis=(2, 3))).backward()
    assert x.grad.strides == x.array.strides and (x.grad == np.float32(1 / 20)).all()
