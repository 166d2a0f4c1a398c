"""`Precision.grad_sums` against its formula: h = a·w·g is rounded once, gx = (h·W)/a and gW = (hᵀ·X)/w."""

import dataclasses

import numpy as np
import pytest

import minilow
import minilow.functions as F
import minilow.links as L
import minilow.quantizers as Q
from minilow import Precision, Variable
from minilow.kernels.matmul import table

F32 = np.float32


def linear(x, W, precision=None):
    return F.linear(x, W, n_batch_axes=2, precision=precision)


def convolution(x, W, precision=None):
    return F.convolution_2d(x, W, stride=(1, 2), pad=1, groups=2, precision=precision)


def matmul(a, b, precision=None):
    return F.matmul(a, b, transb=True, precision=precision)


LAYERS = {
    linear: ((3, 5, 37), (9, 37)),
    convolution: ((3, 6, 5, 7), (4, 3, 3, 3)),
    matmul: ((3, 5, 37), (1, 9, 37)),
}


def arrays(layer, dtype=F32):
    rng = np.random.default_rng(0)
    x, W = (rng.uniform(-1, 1, shape) for shape in LAYERS[layer])
    W *= rng.uniform(0.3, 1, (len(W), *[1] * (W.ndim - 1)))
    return x.astype(dtype), W.astype(dtype), rng.standard_normal(layer(x, W).shape).astype(dtype)


def gradients(layer, x, W, g, precision):
    x, W = Variable(x), Variable(W)
    y = layer(x, W, precision)
    y.grad = g
    y.backward()
    return x.grad, W.grad


def peaks(x, axes):
    return abs(x).max(axis=tuple(range(axes, x.ndim)), keepdims=True)


# A quantiser with a straight-through gradient, and its scale.
SIGNS = Q.Sign("identity"), lambda x: 1
TENSOR = Q.Integer(4), lambda x: peaks(x, 0).item() / 7
CHANNEL = Q.Integer(8, "channel"), lambda x: peaks(x, 1) / 127
XNOR = Q.XNOR(), lambda x: abs(x).mean(axis=tuple(range(1, x.ndim)), keepdims=True)
OPERANDS = {
    "bits": (SIGNS, SIGNS),
    "scaled bits": (XNOR, XNOR),
    "integers by bits": (TENSOR, XNOR),
    "integers": (CHANNEL, CHANNEL),
    "bits by integers": (SIGNS, TENSOR),
}


@pytest.fixture
def kernels_used(monkeypatch):
    plan, used = table.look_up, []

    def spy(*arguments):
        used.append((found := plan(*arguments)).kernel)
        return found

    monkeypatch.setattr(table, "look_up", spy)
    return used


@pytest.mark.parametrize("rounder", [Q.Integer(4), Q.Fixed(8, 9)], ids=repr)
@pytest.mark.parametrize("operands", OPERANDS)
@pytest.mark.parametrize("layer", LAYERS)
def test_formula(layer, operands, rounder, kernels_used):
    (x, W, g), ((for_x, a), (for_W, w)) = arrays(layer), OPERANDS[operands]
    kernels_used.clear()
    found = gradients(layer, x, W, g, Precision(for_x, for_W, grad_sums=rounder))
    assert kernels_used[1:] == ["int8", "int8"]
    scales = a(x) * np.reshape(w(W), (-1, 1, 1) if layer is convolution else -1).astype(F32)
    rounded = rounder.quantize((g * scales).astype(F32)) / scales
    assert abs(rounded - g).max() > 0
    expected = gradients(
        layer, *(v.astype(float) for v in (for_x.quantize(x), for_W.quantize(W), rounded)), None
    )
    for got, wanted in zip(found, expected):
        np.testing.assert_allclose(got, wanted, atol=2e-6 * abs(wanted).max(), rtol=0)


PRECISIONS = {
    "binary": Precision.binary(),
    "xnor": Precision.xnor(),
    "dorefa": Precision.dorefa(),
    "integer": Precision.integer(4, 4),
    "bitnet": Precision.bitnet(),
    "zero points": Precision(*(Q.LearnedInteger(4, s, asymmetric=True) for s in ("tensor", "channel"))),
    "k-bit dorefa": Precision(Q.DoReFaActivation(3), Q.DoReFa(8)),
    "blocks": Precision(Q.MX("int8", 8), Q.BFP(5, "tile", 8)),
    "real inputs": Precision(weight=Q.XNOR()),
    "floats": Precision(),
}


@pytest.mark.parametrize("name", PRECISIONS)
@pytest.mark.parametrize("pad_value", [None, 0, -1])
def test_the_mean_is_the_float_gradient(name, pad_value):
    minilow.random.seed(0)
    layer = L.Linear(24, 5) if pad_value is None else L.Convolution2D(3, 5, 3, pad=1, pad_value=pad_value)
    layer.precision, rng = PRECISIONS[name], np.random.default_rng(0)
    x = rng.uniform(-1, 1, (4, 3, 2, 4)).astype(F32)
    g = rng.standard_normal(layer(x).shape).astype(F32)

    def sample():
        layer.cleargrads()
        y = layer(v := Variable(x))
        y.grad = g
        y.backward()
        return v.grad, layer.W.grad, layer.b.grad

    expected = sample()
    layer.precision = dataclasses.replace(layer.precision, grad_sums=Q.Integer(5, rounding="stochastic"))
    *noisy, biases = (np.stack(draws) for draws in zip(*(sample() for _ in range(100))))
    assert (biases == expected[2]).all()
    for draws, wanted in zip(noisy, expected):
        assert abs(draws.mean(0) - wanted).max() < 0.25 * abs(draws - wanted).max()


@pytest.mark.parametrize("quantizer", [Q.XNOR(), Q.Integer(8, "channel")], ids=repr)
@pytest.mark.parametrize("layer", [linear, convolution])
@pytest.mark.parametrize("dead", [1, slice(None)])
def test_a_scale_of_zero_still_gets_its_gradient(layer, quantizer, dead):
    x, W, g = arrays(layer)
    x[0], W[dead] = 0, 0
    W *= 1e-4  # far from any scale that might stand in for the 0
    exact = Precision(quantizer, quantizer)
    found = gradients(layer, x, W, g, dataclasses.replace(exact, grad_sums=Q.Integer(8)))
    for got, wanted in zip(found, gradients(layer, x, W, g, exact)):
        np.testing.assert_allclose(got, wanted, atol=0.02 * abs(wanted).max(), rtol=0)
    assert abs(found[1][1]).max() > 0


@pytest.mark.parametrize("layer", LAYERS)
@pytest.mark.parametrize("dtype", [np.float16, np.float64])
def test_other_dtypes_take_the_same_path(layer, dtype):
    x, W, g = arrays(layer, np.float16)
    precision = Precision(Q.Integer(8), Q.Integer(4, "channel"), grad_sums=Q.Integer(4))
    found = gradients(layer, *(v.astype(dtype) for v in (x, W, g)), precision)
    for got, wanted in zip(found, gradients(layer, *(v.astype(F32) for v in (x, W, g)), precision)):
        np.testing.assert_allclose(got, wanted.astype(dtype), rtol=1e-3, atol=1e-6, strict=True)


@pytest.mark.parametrize("layer", LAYERS)
@pytest.mark.parametrize("value", [0, np.nan, np.inf])
def test_zero_and_lost_gradients(layer, value):
    x, W, g = arrays(layer)
    g[...], g.flat[3] = 0, value
    for found in gradients(layer, x, W, g, Precision.binary(gradient_bits=8)):
        assert np.isnan(found).all() if value else not found.any()


@pytest.mark.parametrize("layer", [linear, convolution])
@pytest.mark.parametrize("name", ["binary", "bitnet", "dorefa"])
def test_an_empty_batch(layer, name):
    x, W, g = arrays(layer)
    if name == "dorefa":
        precision = Precision(Q.Integer(8, "channel"), Q.DoReFa(), grad_sums=Q.Integer(8))
    else:
        precision = getattr(Precision, name)(gradient_bits=8)
    gx, gW = gradients(layer, x[:0], W, g[:0], precision)
    assert gx.shape == x[:0].shape and gW.shape == W.shape and not gW.any()


def test_the_keyword():
    made = [getattr(Precision, name) for name in ("binary", "xnor", "dorefa", "integer", "bitnet")]
    made += [
        lambda **k: L.BinaryLinear(2, **k).precision,
        lambda **k: L.BinaryConvolution2D(2, 3, **k).precision,
    ]
    for make in made:
        assert make().grad_sums is make(gradient_bits=32).grad_sums is None
        assert repr(make(gradient_bits=6).grad_sums) == repr(Q.Integer(6, rounding="stochastic"))
        for wrong in (1, 25, 8.0, "8", True):
            with pytest.raises((TypeError, ValueError), match="gradient_bits must be"):
                make(gradient_bits=wrong)
    with pytest.raises(ValueError, match="grad_sums must be None under accumulate='ordered'"):
        Precision(accumulate="ordered", grad_sums=Q.Integer(8))
    with pytest.raises(TypeError, match="grad_sums must be a quantiser"):
        Precision(grad_sums=8)
