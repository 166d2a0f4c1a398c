"""The direct kernels of narrow layers, and the threaded passes, give what the general ones give."""

import numpy as np
import pytest

import minilow
import minilow.functions as F
import minilow.quantizers as Q
from minilow import Precision, Variable
from minilow.kernels import layout
from minilow.kernels.conv import bits as bit_convolution
from minilow.kernels.conv import integers as integer_convolution
from minilow.kernels.ops import arithmetic
from tests.support.families import without_planners
from tests.support.kernel_cases import normal


def both_passes(x, W, precision, **options):
    minilow.random.seed(0)
    x, W = Variable(x), Variable(W)
    y = F.convolution_2d(x, W, precision=precision, **options)
    y.grad = normal(np.random.default_rng(1), *y.shape)
    y.backward()
    return y.array, x.grad, W.grad


@pytest.mark.parametrize("nan", [False, True])
@pytest.mark.parametrize(
    "options", [{"pad": 1}, {"pad": 2, "stride": 2, "dilate": 2}, {"pad": 1, "pad_value": 1}], ids=str
)
@pytest.mark.parametrize("inputs", [Q.Sign("linear"), Q.Step()], ids=repr)
@pytest.mark.parametrize("batch, channels, outputs", [(4, 19, 16), (2, 70, 40)])
def test_direct_and_unfolded_agree(batch, channels, outputs, inputs, options, nan, family, monkeypatch):
    rng, precision = np.random.default_rng(0), Precision(inputs, Q.XNOR(), grad_sums=Q.Integer(8))
    x, W = normal(rng, batch, channels, 17, 18), normal(rng, outputs, channels, 3, 3)
    x[1, 2, 4, 4] = np.nan if nan else 0
    direct = both_passes(x, W, precision, **options)
    without_planners(monkeypatch, bit_convolution.direct, integer_convolution.direct_weight_gradient)
    for got, expected in zip(direct, both_passes(x, W, precision, **options)):
        np.testing.assert_array_equal(got, expected)
    assert np.isnan(direct[0]).any(axis=(1, 2, 3)).tolist() == [False, nan, False, False][:batch]


@pytest.mark.parametrize("axes", [(0, 1, 2, 3), (0, 3, 1, 2), (3, 2, 1, 0)])
def test_large_arrays_in_any_layout(axes, family):
    rng = np.random.default_rng(0)
    a = normal(rng, 5, 7, 23, 29).transpose(axes)
    for b in (normal(rng, *a.shape), a[::-1], np.broadcast_to(np.float32(3), a.shape)):
        for first, second in ((a, b), (b, a)):
            np.testing.assert_array_equal(arithmetic.add(first, second), first + second)
            np.testing.assert_array_equal(arithmetic.multiply(first, second), first * second)
        assert layout.dense(b).flags.c_contiguous and (layout.dense(b) == b).all()
    for divisor in (normal(rng, len(a), 1, 1), normal(rng, *a.shape[:3]), normal(rng, a.shape[2])):
        arithmetic.divide(x := a.copy(), divisor)
        np.testing.assert_array_equal(x, a / divisor[..., None])
