"""A Variable compares, masks and reduces as an array does."""

import operator
import weakref

import numpy as np
import pytest

import minilow.functions as F
from minilow import Parameter, Variable, cuda
from minilow.gradient_check import check_backward

RELATIONS = [operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge]
FLOATS = np.float32([[0.1, -0.0, np.nan], [2, -1, 0.1]])
ARRAYS = [FLOATS, FLOATS.astype(np.float16), np.uint8([[0, 1, 255], [2, 44, 3]]), np.eye(2, 3, dtype=bool)]


def host(y):
    return cuda.to_cpu(y.array)


def test_the_accuracy_of_an_argmax():
    labels = F.argmax(np.eye(3, dtype=np.float32), 1)
    for truth in ([0, 1, 2], np.arange(3), Variable(np.arange(3))):
        assert np.mean(labels == truth) == 1 and np.count_nonzero(truth != labels) == 0
    assert [int(labels[1] == 1), float(labels[1] == labels[2]), int(labels == labels)] == [1, 0, 1]
    assert type(np.mean(labels == 1)) is np.float64 and np.arange(3)[labels > 0].tolist() == [1, 2]


@pytest.mark.parametrize("relation", RELATIONS)
@pytest.mark.parametrize("x", ARRAYS, ids=lambda x: x.dtype.name)
def test_comparisons_are_numpys(relation, x, device):
    v = Variable(cuda.to_device(device, x))
    for other in (0, 0.1, 2.5, -1, 300, True, np.float64(0.1), [0, 1, 2]):
        np.testing.assert_array_equal(host(relation(v, other)), relation(x, other), strict=True)
        np.testing.assert_array_equal(host(relation(other, v)), relation(other, x), strict=True)
    other = FLOATS[::-1, :1].copy()
    for y in (
        relation(v, cuda.to_device(device, other)),
        relation(v, Variable(cuda.to_device(device, other))),
    ):
        np.testing.assert_array_equal(host(y), relation(x, other), strict=True)
        assert y.creator is None


@pytest.mark.filterwarnings("error")
def test_containers_go_by_identity():
    a, b, wide, lazy = Variable(np.ones(2)), Variable(np.ones(2)), Variable(np.ones(3)), Parameter()
    nan = Variable(np.full(1, np.nan))
    items = [None, "a", np.ones(2), lazy, wide, a]
    assert a in items and b not in items and lazy in items and Parameter() not in items
    assert (
        [lazy, wide, a, b].index(b) == 3 and {a: 1, b: 2}[b] == 2 and weakref.WeakKeyDictionary({nan: 1})[nan]
    )
    assert [1, 0.5, np.ones(2), wide, a].index(a) == 4 and [a, 0].count(0) == 1 and a != []
    first, second = Parameter(0, (2,)), Parameter(0, (2,))
    assert first == first and first != second and a != wide and a != None  # noqa: E711
    assert Variable(np.array(2)) in [1, 2] and not (a == b + 1)  # noqa: SIM201


def test_equal_values_in_two_variables_are_not_called_unequal_in_silence():
    a, b = Variable(np.ones(1)), Variable(np.ones(1))
    with pytest.warns(UserWarning, match=r"\(a == b\).all\(\)"):
        assert not (a == b)  # noqa: SIM201
    assert (a == b).all() and not (a != b).any()
    with pytest.raises(ValueError, match="ambiguous"):
        bool(Variable(np.ones(2)) == 1)


METHODS = [
    lambda x: x.astype(np.float32) / 255,
    lambda x: x.sum(axis=1, keepdims=True),
    lambda x: x.max(0),
    lambda x: x.min(axis=(0, 1)),
    lambda x: x.argmax(1),
    lambda x: x.any(axis=0),
    lambda x: x.all(1, keepdims=True),
    lambda x: x.mean(1),
    lambda x: x.std(axis=1),
    lambda x: x.var(),
    lambda x: x.std(1, ddof=1),
    lambda x: x.astype(np.int32).clip(1, 40) / 256,
    lambda x: (x > 0) * (x < 2) + (x == 3),
    lambda x: x[:, None].squeeze(1).swapaxes(0, 1).flatten().copy(),
    lambda x: x.astype("f").clip(0, 1).ravel(),
    lambda x: ((x > 0) & ~(x > 1) | (x == 2)) ^ (x != 1),
    lambda x: (1 - (x > 0)) * -2.5,
    lambda x: x * (x > 0),
    lambda x: (x > 0) * x.astype("f") / (x >= -5).sum(),
    lambda x: np.sum(x, axis=0),
]


@pytest.mark.parametrize("method", range(len(METHODS)))
@pytest.mark.parametrize("x", [np.nan_to_num(FLOATS), *ARRAYS[2:]], ids=lambda x: x.dtype.name)
def test_methods_are_numpys(method, x, device):
    y, expected = METHODS[method](Variable(cuda.to_device(device, x))), METHODS[method](x)
    y = host(y) if isinstance(y, Variable) else y
    assert y.shape == expected.shape and (y.dtype == bool) == (expected.dtype == bool)
    np.testing.assert_allclose(y, expected, rtol=1e-6)


def test_methods_pass_gradients():
    x = np.random.default_rng(0).standard_normal((3, 4))
    check_backward(
        lambda v: (v * (v > 0)).std(0) + v.clip(-1, 1).mean(0) * v.copy().max(0), x, np.ones(4), eps=1e-6
    )


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda v: v & v, "need boolean operands"),
        (lambda v: v.astype(str), "dtype must be"),
        (lambda v: v < "a", "not supported"),
        (lambda v: v.sum(out=FLOATS), "out must be None"),
        (lambda v: np.concatenate([v, v]), "got a Variable"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(TypeError, match=message):
        call(Variable(FLOATS))
