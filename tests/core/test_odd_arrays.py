"""Big-endian, unaligned and read-only arrays give what their plain copies give, bit for bit."""

import copy

import numpy as np
import pytest

import minilow
from minilow import Link, Parameter, Variable, cuda, inference, kernels
from minilow import functions as F
from minilow import links as L
from minilow.core.variable import as_variable
from minilow.iterators import concat_examples
from minilow.utils import conv
from tests.functions import test_on_gpu as functions
from tests.links import test_on_gpu as links
from tests.optimizers import test_on_gpu as optimizers
from tests.support.cases import DTYPES

X = np.random.default_rng(0).standard_normal((4, 37), np.float32)


def big_endian(x):
    return x.astype(x.dtype.newbyteorder(">"))


def swapped_back(x):
    """NumPy's recipe for big-endian data leaves a dtype that spells out its native order."""
    x = big_endian(x)
    return x.byteswap().view(x.dtype.newbyteorder())


def unaligned(x):
    y = np.empty(x.nbytes + 1, np.uint8)[1:].view(x.dtype).reshape(x.shape)
    y[...] = x
    return y


def read_only(x):
    return np.frombuffer(x.tobytes(), x.dtype).reshape(x.shape)


pytestmark = pytest.mark.parametrize("odd", [big_endian, swapped_back, unaligned, read_only])


def assert_equal(got, expected):
    for a, b in zip(got, expected, strict=True):
        np.testing.assert_array_equal(getattr(a, "array", a), getattr(b, "array", b), strict=True)


def test_functions(odd):
    for case in functions.CASES:
        for dtype in DTYPES:
            arrays = case.inputs(dtype)
            outputs, gradients = case.run(arrays)
            assert_equal(sum(case.run([odd(x) for x in arrays]), []), outputs + gradients)
            assert_equal(case.forward(*(as_variable(odd(x)) for x in arrays)), outputs)


def test_links_with_odd_inputs_gradients_weights_and_statistics(odd):
    for make, *specs in links.CASES:
        usual, arrays = make(), links.inputs_of(specs)
        gradients, _ = links.run(usual, arrays)
        other = copy.deepcopy(usual)
        for link in other.links() if isinstance(other, Link) else ():
            for name, value in vars(link).items():
                if isinstance(value, Parameter):
                    value.array = odd(value.array)
                elif isinstance(value, np.ndarray):
                    setattr(link, name, odd(value))
        got = links.run(other, map(odd, arrays), [odd(g) for g in gradients])[1]
        assert_equal(got.values(), links.run(usual, arrays)[1].values())


@pytest.mark.parametrize("name", optimizers.OPTIMIZERS)
def test_optimisers_and_hooks(odd, name):
    def trained(convert):
        optimizer = optimizers.build(name)
        params = list(optimizer.target.params())
        for _ in range(2):
            for param in params:
                param.array, param.grad = convert(param.array), convert(np.asarray(np.cos(param.array)))
            optimizer.update()
        return params

    assert_equal(trained(odd), trained(np.copy))


def frozen(convert):
    model = minilow.Sequential(L.BinaryLinear(37, 3), L.BatchNormalization(3))
    return inference.freeze(model, convert(X))(convert(X))


CALLS = {
    "dropout": lambda c: F.dropout(c(X)),
    "mask": lambda c: F.dropout(c(X), mask=c(X)),
    "loss": lambda c: F.softmax_cross_entropy(c(X), c(np.int32([0, 1, 2, 3])), class_weight=c(abs(X[0]))),
    "beta": lambda c: F.batch_normalization(X, X[0], c(X[1])),
    "operand": lambda c: c(X) * Variable(X) @ c(X.T),
    "index": lambda c: Variable(X)[c(np.int64([3, 1]))],
    "initial": lambda c: L.Linear(37, 4, initialW=c(X), initial_bias=c(X[:, 0]))(c(X)),
    "statistics": lambda c: L.BatchNormalization(37, initial_avg_mean=c(X[0]), initial_beta=c(X[1]))(c(X)),
    "lengths": lambda c: L.RNN(37, 2)(c(X.reshape(2, 2, 37)), lengths=c(np.int32([2, 1])))[0],
    "pack": lambda c: kernels.pack(c(X)).scaled(c(X[:, 0])).unpack(),
    "words": lambda c: kernels.BitMatrix(c(kernels.pack(X).words), 37).unpack(),
    "dot": lambda c: kernels.dot(kernels.pack(X), c(X)) + kernels.dot(c(X), c(X)),
    "im2col": lambda c: +conv.im2col_cpu(c(X.reshape(1, 1, 4, 37)), 2, 2, 1, 1, 1, 1),
    "batch": lambda c: F.relu(concat_examples(list(c(X)))),
    "quantize": lambda c: sum(
        make().quantize(c(X)) for make, *_ in links.CASES if not isinstance(make(), Link)
    ),
    "frozen": frozen,
}


@pytest.mark.parametrize("name", CALLS)
def test_arrays_that_are_passed_bare(odd, name):
    got = CALLS[name](odd)
    minilow.random.seed(0)
    assert_equal([got], [CALLS[name](np.copy)])


def test_upload(odd, gpu):
    assert_equal([cuda.to_gpu(odd(X)).get()], [X])


def test_only_what_must_be_is_copied(odd):
    x = odd(X)
    assert (Variable(x).array is x) == (odd in (swapped_back, read_only))
    assert Parameter(X).array is X
