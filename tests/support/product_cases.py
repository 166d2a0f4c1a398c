"""Cases of the products, pooling, batch normalisation and the activation binariser."""

import numpy as np

import minilow.functions as F
from minilow import Precision
from tests.support import naive
from tests.support.cases import Case, floats
from tests.support.function_cases import case
from tests.support.naive import sign

BINARY = Precision.binary()


def binary(function, make, answer, variant, **kwargs):
    return Case(
        function.__name__,
        make,
        lambda *xs: function(*xs, precision=BINARY, **kwargs),
        lambda x, W, *b: answer(sign(x), sign(W), *b, **kwargs),
        f"binary-{variant}",
        smooth=False,
    )


def linear(x, W, b=0, n_batch_axes=1):
    return x.reshape(*x.shape[:n_batch_axes], -1) @ W.T + b


def matmul(a, b, transa=False, transb=False):
    return (a.swapaxes(-1, -2) if transa else a) @ (b.swapaxes(-1, -2) if transb else b)


def plain_matmul(*shapes, **kwargs):
    """With a Precision that quantises nothing, finite differences can check the quantised product's code."""
    return Case(
        "matmul",
        floats(*shapes),
        lambda a, b: F.matmul(a, b, precision=Precision(), **kwargs),
        lambda a, b: matmul(a, b, **kwargs),
        f"precision-{shapes}".replace(" ", ""),
    )


def bgemm(a, b, op):
    left = {"xor": sign(a), "and": 1.0 * (a > 0), "attention": 1.0 * (a >= 0)}[op]
    return left @ (1.0 * (b > 0) if op == "and" else sign(b))


def normalized(x, gamma, beta, mean=None, var=None, axis=None):
    axis = axis or (0, *range(1 + gamma.ndim, x.ndim))
    mean, var = (x.mean(axis), x.var(axis)) if mean is None else (mean, var)
    gamma, beta, mean, var = (np.expand_dims(v, axis) for v in (gamma, beta, mean, var))
    return gamma * (x - mean) / np.sqrt(var + 2e-5) + beta


def with_variance(rng):
    return *floats((3, 2, 2, 2), (2,), (2,), (2,))(rng), np.array([0.5, 2.0])


def activations(rng):
    return *floats((2, 3, 4))(rng), np.array([1.25]), np.array([0.25, 0.5, -0.5])


IMAGES = floats((2, 2, 5, 4))
GEOMETRY = {"stride": (2, 1), "pad": (1, 2), "cover_all": True, "dilate": (1, 2), "groups": 2}

CASES = [
    case(F.linear, floats((3, 2, 2), (5, 4), (5,)), linear),
    case(F.linear, floats((2, 3, 4), (5, 4)), linear, n_batch_axes=2),
    binary(F.linear, floats((9, 70), (33, 70), (33,)), linear, "ragged"),
    case(F.matmul, floats((2, 4, 3), (5, 4)), matmul, transa=True, transb=True),
    plain_matmul((2, 1, 3, 4), (3, 4, 2)),
    plain_matmul((2, 4, 3), (5, 4), transa=True, transb=True),
    plain_matmul((4,), (2, 4, 3)),
    plain_matmul((2, 3, 4), (4,)),
    plain_matmul((4,), (4,)),
    binary(F.matmul, floats((2, 5, 40), (2, 40, 26)), matmul, "batched"),
    case(F.addmm, floats((4,), (3, 2), (2, 4)), lambda c, a, b, p, q: p * (a @ b) + q * c, 0.5, -2),
    *(
        case(F.bgemm, floats((2, 1, 5, 33), (3, 33, 4)), bgemm, op, smooth=False)
        for op in ("xor", "and", "attention")
    ),
    case(F.convolution_2d, floats((2, 2, 4, 4), (3, 2, 3, 2), (3,)), naive.convolution),
    case(F.convolution_2d, floats((1, 4, 4, 3), (2, 2, 2, 2)), naive.convolution, **GEOMETRY, pad_value=-1),
    binary(
        F.convolution_2d, floats((2, 33, 4, 4), (25, 33, 3, 3), (25,)), naive.convolution, "padded", pad=1
    ),
    binary(F.convolution_2d, floats((2, 6, 4, 5), (4, 3, 2, 2)), naive.convolution, "grouped", **GEOMETRY),
    case(
        F.integer_convolution_2d,
        floats((2, 3, 5, 5), (4, 3, 3, 3), (4,)),
        lambda x, W, b, **geometry: naive.convolution(x, sign(W), b, **geometry),
        stride=2,
        pad=1,
        smooth=False,
    ),
    case(F.max_pooling_2d, IMAGES, naive.max_pooling, 2),
    case(F.max_pooling_2d, IMAGES, naive.max_pooling, (3, 2), 1, 1, False),
    case(F.average_pooling_2d, IMAGES, naive.average_pooling, 2),
    case(F.average_pooling_2d, IMAGES, naive.average_pooling, 3, (2, 1), 1),
    case(F.batch_normalization, floats((5, 3), (3,), (3,)), normalized, variant="2d"),
    case(F.batch_normalization, floats((2, 3, 2, 2), (3,), (3,)), normalized, variant="4d"),
    case(F.batch_normalization, floats((6, 3, 2), (3, 2), (3, 2)), normalized, variant="2d-gamma"),
    case(F.batch_normalization, floats((2, 3, 4), (4,), (4,)), normalized, axis=(0, 1)),
    case(F.fixed_batch_normalization, with_variance, normalized),
    case(F.binarize_activation, activations, lambda x, s, t: s * (x > (t * s)[:, None]), smooth=False),
]
