"""Freezing never gives another model in silence."""

import copy
import random

import numpy as np
import pytest

import minilow
import minilow.functions as F
import minilow.links as L
import minilow.quantizers as Q
from minilow import Precision, Sequential, Variable, inference
from minilow.inference.graph import folding
from minilow.inference.tracing import products
from minilow.inference.tracing import stand_in as tracing
from tests.inference import models
from tests.inference.models import Lambda, evaluate, normal, reloaded

IDS = np.array([[1, 2, 3], [3, 0, 0]], np.int32)


def in_every_form(model, example, x, folder):
    """Return the outputs of evaluation, of the frozen and reloaded models, and of ONNX Runtime."""
    onnxruntime = pytest.importorskip("onnxruntime")
    frozen = inference.freeze(model, example)
    inference.export_onnx(frozen, None, folder / "model.onnx")
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(folder / "model.onnx", options, providers=["CPUExecutionProvider"])
    return evaluate(model, x), frozen(x), reloaded(frozen)(x), session.run(None, {"input": x})[0]


def embedded(forward):
    return Lambda(forward, e=L.EmbedID(4, 1, np.float32([[10], [1], [2], [3]])))


@pytest.mark.parametrize(
    ("forward", "expected"),
    [
        (lambda m, t: F.sum(m.e(t)[..., 0] * (t != 0), 1), [6, 3]),
        (
            lambda m, t: F.sum((t > 0).astype(np.float32)[..., None] * m.e(t), (1, 2)) / (t != 0).sum(1),
            [2, 3],
        ),
        (lambda m, t: F.max(F.where(~(t == 0), m.e(t)[..., 0], -m.e(t)[..., 0]), 1), [3, 3]),
    ],
)
def test_a_mask_is_traced(forward, expected, tmp_path):
    model = embedded(forward)
    assert model(IDS).array.tolist() == expected
    for y in in_every_form(model, IDS[:1], IDS, tmp_path):
        assert y.tolist() == expected


def test_array_methods_are_traced(tmp_path):
    def prepared(x):
        x = x.astype(np.float32) / 255
        return ((x - x.mean(axis=(1, 2), keepdims=True)) / (x.std(axis=(1, 2), keepdims=True) + 1)).clip(
            -0.3, 1
        )

    model = Sequential(prepared, L.Linear(12, 2))
    x = np.random.default_rng(0).integers(0, 256, (5, 3, 4), np.uint8)
    for y in in_every_form(model, x[:1], x, tmp_path):
        np.testing.assert_allclose(y, model(x).array, atol=1e-6)


class Counter(minilow.Link):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return x * (1 if self.calls < 3 else 2)


def in_a_block(function):
    return Sequential(
        L.Linear(4, 4, initialW=np.eye(4, dtype="f")), Sequential(function), L.BinaryLinear(4, 2)
    )


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x + 1 if len(x) < 4 else x + -3, "Add in /1 differs"),
        (lambda x: Counter.forward(COUNTER, x) - 1, "Multiply in /1 differs"),
    ],
)
def test_a_hidden_dependence_names_the_first_layer_that_differs(function, message):
    COUNTER.calls = 0
    with pytest.raises(ValueError, match=message):
        inference.freeze(in_a_block(function), normal(1, 4))


COUNTER = Counter()


def test_the_rest_of_the_example_is_checked():
    class Spoiler(minilow.LinkHook):
        def forward_postprocess(self, args):
            args.out.array[args.out.array == 0.125] = -7

    x, model = normal(6, 4), in_a_block(lambda x: x + 0)
    x[-1, 0] = 0.125
    model[1].add_hook(Spoiler())
    with pytest.raises(ValueError, match="differs from evaluation"):
        inference.freeze(model, x)


def test_a_model_that_treats_arrays_and_variables_differently():
    model = Sequential(Sequential(lambda x: x if isinstance(x, Variable) else x / 255), L.Linear(4, 2))
    with pytest.raises(ValueError, match="the link /0 gives other results on arrays"):
        inference.freeze(model, normal(1, 4))


def test_a_wrong_threshold_is_caught(monkeypatch):
    monkeypatch.setattr(folding, "_pull_back", lambda *_, **__: True)  # claims to have folded
    with pytest.raises(ValueError, match="(Pack|BitLinear) in /[24] differs from evaluation"):
        inference.freeze(*models.build("mlp"))


def test_a_rounding_on_a_threshold_is_no_disagreement(monkeypatch):
    """Evaluation sums these signs exactly, and the frozen model as floats, whose zeros are not quite zero."""
    monkeypatch.setattr(products, "integer_weight", lambda *_, **__: None)  # which stores floats instead
    first = L.Linear(64, 64, nobias=True, precision=Precision(Q.XNOR(), Q.XNOR()))
    model, x = Sequential(first, L.BinaryLinear(64, 8)), normal(40, 64)
    assert not np.array_equal(inference.freeze(model, x)(x), evaluate(model, x))


@pytest.mark.parametrize("make", [lambda: L.Linear(3), L.BatchNormalization, lambda: L.BGEMMLinear(4, 3)])
def test_a_link_that_a_lambda_closes_over_is_left_alone(make, capsys):
    link, x = make(), normal(2, 4)
    model, before = Sequential(lambda x: link(x)), copy.deepcopy(tracing.named_state(link))
    with pytest.raises(ValueError, match=f"sets <{type(link).__name__}>/.*never run"):
        inference.freeze(model, x)
    minilow.summary(model, x)
    assert all(tracing.same(before[path], value) for path, value in tracing.named_state(link).items())
    model(x)
    params = list(link.params())
    np.testing.assert_array_equal(inference.freeze(model, x)(x), evaluate(model, x))
    assert all(a is b for a, b in zip(params, link.params(), strict=True))


def random_graph(rng):
    """Return a model of a few built-in operations on (batch, 4, 4, 4) values, each reading earlier ones."""

    def convolution():
        precision = rng.choice([None, Precision.binary(), Precision.xnor(), Precision(weight=Q.Ternary())])
        return L.Convolution2D(
            4, 4, 3, pad=1, groups=rng.choice([1, 2]), initial_bias=0.25, precision=precision
        )

    def dense():
        layer = L.Linear(4, 4, initial_bias=0.25, precision=rng.choice([None, Precision.binary()]))
        return Lambda(lambda m, x: m.layer(x, n_batch_axes=3), layer=layer)

    def norm():
        # Without a shift, a sum that equals its mean is a tie, which each runtime rounds its own way.
        return L.LayerNormalization(initial_beta=0.013)

    axis, other = rng.randrange(1, 4), rng.randrange(1, 4)
    links = [convolution, convolution, dense, L.BatchNormalization, norm]
    unary = [
        *(F.relu, F.tanh, F.sigmoid, F.elu, F.softplus, F.sin, abs, F.leaky_relu, Q.Sign(), Q.Step()),
        lambda x: F.softmax(x, axis),
        lambda x: x.swapaxes(axis, other),
        lambda x: x[:, ::-1] * -0.5 + 0.3,
        lambda x: x - x.mean(axis, keepdims=True) * 0.7,
        lambda x: x.clip(-0.7, 0.9).reshape(len(x), 2, -1).transpose(0, 2, 1).reshape(-1, 4, 4, 4),
        lambda x: F.max_pooling_2d(x, 3, 1, 1),
        lambda x: F.average_pooling_2d(F.pad(x, [(0, 0), (0, 0), (1, 0), (0, 1)], "constant"), 2, 1),
        lambda x: F.concat(F.split_axis(x, [1], axis)[::-1], axis),
    ]
    binary = [
        F.add,
        F.maximum,
        F.minimum,
        F.matmul,
        lambda a, b: a * (b > 0.1),
        lambda a, b: F.where(a < 0.2, a, b),
    ]
    makers = [rng.choice([rng.choice(links)(), rng.choice(unary), rng.choice(binary)]) for _ in range(7)]
    sources = [(-1, rng.randrange(i + 1)) if f in binary else (-1,) for i, f in enumerate(makers)]

    def forward(m, x):
        values = [x]
        for operation, inputs in zip(m.operations, sources):
            values.append(operation(*(values[i] for i in inputs)))
        return values[-1]

    return Lambda(forward, operations=Sequential(*makers))


@pytest.mark.filterwarnings("ignore:.*no input is negative")
@pytest.mark.parametrize("seed", range(40))
def test_random_graphs_agree_in_every_form(seed, tmp_path):
    model, x = random_graph(random.Random(seed)), normal(9, 4, 4, 4)
    model(Variable(x))
    expected, frozen, loaded, exported = in_every_form(model, x[:1], x, tmp_path)
    np.testing.assert_array_equal(loaded, frozen)
    np.testing.assert_allclose(frozen, expected, rtol=1e-5, atol=1e-5)
    np.testing.assert_allclose(exported, expected, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("scale", [lambda x: x / 127.5 - 1, lambda x: x / 256, lambda x: x * np.float32(0.1)])
def test_pixels_are_scaled_as_numpy_scales_them(scale):
    model = Sequential(lambda x: scale(x).astype(np.float32), L.Linear(4, 2))
    x = np.random.default_rng(0).integers(0, 256, (5, 4), np.uint8)
    np.testing.assert_allclose(inference.freeze(model, x)(x), model(x).array, atol=1e-5)


def test_arithmetic_on_masks_is_exported(tmp_path):
    model, x = Sequential(lambda x: x * ((x > 0) * (x < 1) + (x < -1))), normal(5, 4)
    for y in in_every_form(model, x[:1], x, tmp_path):
        np.testing.assert_array_equal(y, model(x))


def test_a_float64_constant_is_no_disagreement_however_its_rounding_grows():
    model, x = Sequential(lambda x: x / np.sqrt(2), L.Linear(4, 4), lambda x: F.sin(x * 1e4)), normal(9, 4)
    np.testing.assert_array_equal(inference.freeze(model, x)(x), model(Variable(x)).array)


def test_a_difference_on_arrays_that_shows_only_in_a_scalar():
    model = Sequential(lambda x: x.sum() * (1 if isinstance(x, Variable) else 2))
    with pytest.raises(ValueError, match="gives other results on arrays"):
        inference.freeze(model, normal(2, 4))
