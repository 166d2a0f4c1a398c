"""A Variable compares, masks and reduces as an array does."""

import operator

import numpy as np
import pytest

import minilow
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
    assert [int(labels[1] == 1), float(labels[1] == labels[2])] == [1, 0]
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


def test_variables_are_keys_by_identity():
    a, b, lazy = Variable(np.ones(2)), Variable(np.ones(2)), Parameter()
    assert {a: 1, b: 2, lazy: 3}[b] == 2 and len({a, b, a}) == 2 and Parameter() not in {lazy}
    assert a != None and a != "a" and a in [a, b]  # noqa: E711


@pytest.mark.parametrize("make", [Variable, Parameter])
def test_equality_is_elementwise_wherever_it_is_asked(make):
    a, same, other = (make(np.array([value])) for value in (1.0, 1.0, 2.0))
    assert a == same and operator.eq(a, same) and not operator.ne(a, same) and a != other
    assert a in [other, same] and [other, same].index(a) == 1
    wide = make(np.ones(2))
    assert operator.eq(wide, make(np.array([1.0, 2]))).array.tolist() == [True, False]
    with pytest.raises(ValueError, match="ambiguous"):
        bool(wide == wide)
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


INTEGERS = ["u1", "i1", "i2", "u4", "i4", "i8", "u8"]


@pytest.mark.parametrize("operation", [operator.add, operator.sub, operator.mul, operator.truediv])
@pytest.mark.parametrize("own", INTEGERS)
def test_integers_promote_as_in_numpy(operation, own, device):
    x = np.array([100, 127], own)
    v = Variable(cuda.to_device(device, x))
    for dtype in INTEGERS:
        other = np.array([3, 120], dtype)
        moved = cuda.to_device(device, other)
        for ours, theirs in ((moved, other), (Variable(moved), other), (other[0], other[0])):
            np.testing.assert_array_equal(host(operation(v, ours)), operation(x, theirs), strict=True)
            np.testing.assert_array_equal(host(operation(ours, v)), operation(theirs, x), strict=True)
    np.testing.assert_array_equal(host(operation(v, 3)), operation(x, 3), strict=True)


def test_promoted_integers_freeze():
    x, model = np.uint8([[100, 200]]), minilow.Sequential(lambda x: x * np.int32([3, 3]))
    assert minilow.inference.freeze(model, x)(x).tolist() == [[300, 600]]
