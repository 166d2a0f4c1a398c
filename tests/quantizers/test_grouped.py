"""Weights with a step for each group, and embeddings with a precision."""

import io

import numpy as np
import pytest

import minilow
import minilow.functions as F
import minilow.links as L
import minilow.quantizers as Q
from minilow import Precision, cuda, inference, optimizers, serializers
from tests.inference.models import evaluate, normal, reloaded
from tests.support.llamas import IDS, LLAMA, transformer


def spread(quantizer, W):
    return quantizer.step.repeat(quantizer.group, axis=1)[:, : W.shape[1]]


@pytest.mark.parametrize("bits, group, length", [(4, 32, 64), (2, 64, 100), (8, 128, 130), (3, 32, 5)])
def test_the_formula_and_its_gradients(bits, group, length):
    quantizer, W, g = Q.GroupedInteger(bits, group), minilow.Variable(normal(7, length)), normal(length, 7).T
    y = quantizer(W)
    steps, (low, high) = spread(quantizer, W), quantizer.span
    assert (low, high) == (max(-(2 ** (bits - 1)), -127), 2 ** (bits - 1) - 1)
    assert (steps == steps.astype(np.float16)).all() and steps.min() < 0 < steps.max()
    v = W.array / steps
    n = np.rint(v).clip(low, high)
    np.testing.assert_array_equal(y.array, n * steps)
    np.testing.assert_array_equal(quantizer.encode(W.array).unpack(), y.array)

    F.sum(y * g).backward()
    inside = (low <= v) & (v <= high)
    np.testing.assert_array_equal(W.grad, g * inside)
    of_rho = np.add.reduceat(g * (n - v * inside) * steps, range(0, length, group), axis=1)
    np.testing.assert_allclose(quantizer.rho.grad, of_rho, atol=1e-5)


def test_the_steps_beat_those_of_the_largest_weight():
    W = normal(50, 32)
    steps = np.take_along_axis(W, abs(W).argmax(axis=1)[:, None], 1) / -8
    plain = np.rint(W / steps).clip(-8, 7) * steps
    assert np.square(Q.GroupedInteger(4)(W).array - W).sum() < 0.95 * np.square(plain - W).sum()


def test_zeros_extremes_and_nan():
    quantizer, W = Q.GroupedInteger(4), normal(4, 32) * np.float32([[0], [1e-12], [1e9], [1]])
    assert np.isfinite(y := quantizer(W).array).all() and not y[:2].any() and quantizer.step.all()
    W[3, 0] = np.nan
    assert np.isnan(quantizer(W).array).sum() == 1 and np.isnan(quantizer.encode(W).unpack()[3]).all()
    with pytest.raises(ValueError, match="must be finite"):
        Q.GroupedInteger(4)(W)


@pytest.mark.parametrize(
    "call, words",
    [
        (lambda: Q.GroupedInteger(9), "bits"),
        (lambda: Q.GroupedInteger(4, 48), "group"),
        (lambda: L.Linear(4, 4, precision=Precision(Q.GroupedInteger(4))), "only weights"),
        (lambda: minilow.quantize(transformer(), [IDS], 12, group=32), "weight_bits"),
    ],
)
def test_bad_arguments(call, words):
    with pytest.raises(ValueError, match=words):
        call()


@pytest.mark.parametrize("inputs", [Q.MX("int8"), Q.Integer(8, "token"), Q.LearnedInteger(8), None], ids=repr)
@pytest.mark.parametrize("bits", [2, 4, 5, 8])
def test_a_layer_freezes_with_evaluations_bits(family, bits, inputs):
    layer, x = L.Linear(100, 21, precision=Precision(inputs, Q.GroupedInteger(bits))), normal(11, 100)
    assert inputs is None or layer(x).creator.product.kernel == "int8"
    layer(x)
    frozen = reloaded(inference.freeze(layer, x))
    for rows in (x, x[:1]):
        np.testing.assert_allclose(frozen(rows), evaluate(layer, rows), atol=1e-5 * (inputs is None), rtol=0)


def test_a_convolution_takes_groups_along_its_channels():
    precision = Precision(Q.Integer(8, "channel"), Q.GroupedInteger(4))
    layer, x = L.Convolution2D(40, 5, 3, precision=precision), normal(2, 40, 5, 5)
    F.sum(layer(x)).backward()
    assert layer.weight_quantizer.rho.grad.shape == (5 * 9, 2)
    np.testing.assert_allclose(reloaded(inference.freeze(layer, x))(x), evaluate(layer, x), atol=1e-5)


@pytest.mark.parametrize(
    "quantizer",
    [Q.GroupedInteger(4), Q.Integer(8, "channel"), Q.Integer(3), Q.Sign(), Q.Float("e4m3")],
    ids=repr,
)
def test_an_embedding_looks_up_the_rounded_table(quantizer):
    embed = L.EmbedID(50, 40, precision=Precision(weight=quantizer))
    F.sum(y := embed(IDS)).backward()
    found = embed.W.grad
    embed.cleargrads()
    F.sum(expected := F.embed_id(IDS, embed.precision.weight(embed.W))).backward()
    np.testing.assert_array_equal(y.array, expected.array)
    np.testing.assert_array_equal(found, embed.W.grad)
    frozen = reloaded(inference.freeze(embed, IDS))
    np.testing.assert_array_equal(frozen(IDS), y.array)
    with pytest.raises(ValueError, match="from 0 to 49; got 50"):
        frozen(np.full_like(IDS, 50))


def test_set_precision_passes_embeddings_over_unless_it_clears_them():
    minilow.set_precision(model := transformer(), Precision.bitnet())
    assert model.embed.precision is None
    minilow.set_precision(model := transformer((4, 32)), None)
    assert model.embed.precision is None


def loss(model, ids):
    return F.softmax_cross_entropy(model(ids[:, :-1]).transpose(0, 2, 1), ids[:, 1:])


def test_a_quantised_llama_fine_tunes_saves_and_loads():
    model = transformer((4, 32), **LLAMA)
    assert model.embed.W is model.head.W and model.embed.weight_quantizer is model.head.weight_quantizer
    assert (model.embed.precision.weight.bits, model.blocks[0].query.precision.weight.bits) == (8, 4)
    steps, before = model.blocks[0].up.weight_quantizer.step, loss(model, IDS).item()
    optimizer = optimizers.Adam(3e-3).setup(model)
    for _ in range(10):
        optimizer.update(loss, model, IDS)
    assert loss(model, IDS).item() < before / 2 and (model.blocks[0].up.weight_quantizer.step != steps).any()
    serializers.save_npz(file := io.BytesIO(), model)
    serializers.load_npz(file, again := transformer((4, 32), **LLAMA))
    np.testing.assert_array_equal(evaluate(again, IDS), evaluate(model, IDS))
    with pytest.raises(ValueError, match="of another precision"):
        serializers.load_npz(file, transformer((4, 64), **LLAMA))


def test_a_step_on_the_gpu_is_the_cpus(gpu):
    def gradients(model, ids):
        loss(model, ids).backward()
        return [param.grad for param in model.params()]

    model, ids = transformer((4, 32), width=64, hidden=40, **LLAMA), IDS[:1, :4]
    found = gradients(model.copy("copy").to_gpu(), cuda.to_gpu(ids))
    for got, expected in zip(cuda.to_cpu(found), gradients(model, ids), strict=True):
        np.testing.assert_allclose(got, expected, atol=1e-4)
