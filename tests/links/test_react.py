"""PReLU, RPReLU and RSign against their formulas, in any layout, and frozen.

The fixture was written by `python -m tests.links.test_react` when they were added.
"""

import io

import numpy as np
import pytest

import minilow
import minilow.links as L
import minilow.quantizers as Q
from minilow import Precision, Sequential, Variable, inference
from tests.inference.models import evaluate, normal, ops, reloaded, saved, trained
from tests.support import release

FIXTURE = release.FIXTURES / "frozen_react_v1.npz"
SHAPES = [(5, 37), (3, 16, 7), (2, 70, 5, 9), (0, 3, 2)]


def randomized(link):
    for i, parameter in enumerate(link.params()):
        parameter.array[...] = np.round(normal(i + 1, *parameter.shape)[i] * 2) / 4
    return link


def quarters(shape, channels_last, dtype=np.float32):
    """Values that often tie with a parameter."""
    x = (np.round(normal(*shape) * 4) / 4).astype(dtype)
    return np.moveaxis(np.moveaxis(x, 1, -1).copy(), -1, 1) if channels_last else x


def backward(link, x, g):
    link.cleargrads()
    y = link(x := Variable(x))
    y.grad = g
    y.backward()
    return y.array, x.grad


def per_channel(parameter, x):
    return parameter.array.reshape(-1, *[1] * (x.ndim - 2))


def channel_sums(terms):
    return terms.sum(axis=(0, *range(2, terms.ndim)), dtype=np.float64)


@pytest.mark.parametrize("dtype", ["f2", "f4", "f8"])
@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("shape", SHAPES)
def test_rprelu(family, shape, channels_last, dtype):
    link, x, g = (
        randomized(L.RPReLU(shape[1])),
        quarters(shape, channels_last, dtype),
        quarters(shape, False, dtype),
    )
    y, gx = backward(link, x, g)
    u, slope = x - per_channel(link.shift_in, x), per_channel(link.slope, x)
    assert y.dtype == gx.dtype == dtype
    np.testing.assert_array_equal(y, np.where(u > 0, u, slope * u) + per_channel(link.shift_out, x))
    np.testing.assert_array_equal(gx, np.where(u > 0, g, slope * g))
    np.testing.assert_array_equal(link.slope.grad, channel_sums(g * np.minimum(u, 0)))
    np.testing.assert_array_equal(link.shift_in.grad, -channel_sums(gx))
    np.testing.assert_array_equal(link.shift_out.grad, channel_sums(g))


def test_prelu_is_chainers():
    """The example of its documentation. At 0 the gradient is 1."""
    link = L.PReLU(3, init=np.float32([0.01, 0.1, 1]))
    y, gx = backward(link, np.arange(-3, 3, dtype="f").reshape(2, 3), np.ones((2, 3), "f"))
    np.testing.assert_allclose(y, [[-0.03, -0.2, -1], [0, 1, 2]], 1e-6)
    np.testing.assert_allclose(gx, [[0.01, 0.1, 1], [1, 1, 1]], 1e-6)
    np.testing.assert_array_equal(link.W.grad, [-3, -2, -1])
    assert L.PReLU().W.array == 0.25 and L.PReLU().W.shape == ()


@pytest.mark.parametrize("surrogate", ["linear", "clip", "identity", "exp", np.cos])
@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("shape", SHAPES)
def test_rsign_is_the_sign_of_the_difference(family, shape, channels_last, surrogate):
    link, x, g = randomized(L.RSign(shape[1], surrogate)), quarters(shape, channels_last), normal(*shape)
    y, gx = backward(link, x, g.copy())
    u = x - per_channel(link.threshold, x)
    np.testing.assert_array_equal(y, np.where(u >= 0, 1, -1))
    np.testing.assert_array_equal(gx, Q.Sign(surrogate).gradient(u, g))
    np.testing.assert_allclose(link.threshold.grad, -channel_sums(gx), atol=1e-4)


@pytest.mark.parametrize("gradient_bits", [None, 8])
def test_rsign_in_a_layer_runs_on_the_bit_kernels(gradient_bits, capsys):
    sums = Precision.binary(gradient_bits=gradient_bits).grad_sums
    layer = L.Convolution2D(20, 6, 3, pad=1, precision=Precision(L.RSign(20), Q.XNOR(), grad_sums=sums))
    apart = Sequential(randomized(layer.input_quantizer).copy("copy"), layer.copy("copy"))
    apart[1].input_quantizer = Q.Sign("identity")
    x, g, results = quarters((3, 20, 5, 4), True), normal(3, 6, 5, 4), []
    for model, quantizer in ((layer, layer.input_quantizer), (apart, apart[0])):
        minilow.random.seed(1)
        results.append([*backward(model, x, g), quantizer.threshold.grad])
    for got, expected in zip(*results):
        np.testing.assert_array_equal(got, expected)
    minilow.summary(layer, x)
    assert "popcount" in capsys.readouterr().out


@pytest.mark.parametrize("link", [L.RSign, L.RPReLU, lambda: L.PReLU(4)])
def test_nan_stays_and_wrong_channels_are_named(link):
    link, x = link(), normal(2, 4, 3)
    x[1, 2, 0] = np.nan
    np.testing.assert_array_equal(np.isnan(link(x).array), np.isnan(x))
    for wrong in (normal(2, 5, 3), normal(4)):
        with pytest.raises(ValueError, match=rf"got.*{wrong.shape[-1]},?\)"):
            link(wrong)
    with pytest.raises(TypeError, match="int32"):
        link(np.ones((2, 4), np.int32))


def pinned_model(x):
    minilow.random.seed(0)
    signs = Precision(L.RSign(), Q.XNOR())
    model = Sequential(
        *(L.Convolution2D(None, 8, 3, pad=1, precision=signs), L.BatchNormalization(8)),
        *(L.Convolution2D(None, 8, 1, precision=signs), L.RPReLU(), L.PReLU((8, 4)), L.PReLU(), L.RSign()),
        L.Linear(None, 3),
    )
    for link in trained(model, x).links():
        if isinstance(link, (L.RSign, L.RPReLU, L.PReLU)):
            randomized(link)
    return model


def test_they_freeze_and_export(tmp_path):
    model = pinned_model(x := quarters((5, 3, 4, 4), False))
    frozen = reloaded(inference.freeze(model, x))
    assert ops(frozen)[:4] == ["Pack", "BitConvolution", "BitConvolution", "PReLU"]  # the norm is a threshold
    np.testing.assert_array_equal(frozen(x), evaluate(model, x))
    inference.export_onnx(model, x, path := tmp_path / "model.onnx")
    session = pytest.importorskip("onnxruntime").InferenceSession(path)
    np.testing.assert_allclose(session.run(None, {"input": x})[0], frozen(x), atol=1e-5)


def test_a_version_1_file_gives_what_it_gave(family):
    stored = np.load(FIXTURE)
    release.assert_rounds_to(inference.load(io.BytesIO(stored["frozen"]))(stored["input"]), stored["output"])


if __name__ == "__main__":
    frozen = inference.freeze(pinned_model(x := quarters((5, 3, 4, 4), False)), x)
    np.savez_compressed(FIXTURE, frozen=np.frombuffer(saved(frozen), np.uint8), input=x, output=frozen(x))
