"""A frozen model gives what evaluation gives, and refuses by name what it cannot."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import minilow
import minilow.functions as F
import minilow.links as L
import minilow.quantizers as Q
from minilow import Precision, Sequential, Variable, inference
from minilow.core.operation import OPERATIONS
from minilow.inference.graph.nodes import leaves
from minilow.inference.tracing import stand_in as tracing
from tests.inference import models
from tests.inference.models import Lambda, build, evaluate, normal, on_purpose, ops, reloaded, saved
from tests.support import families
from tests.support.families import use_tiles_of

pytestmark = on_purpose


def assert_same(actual, expected):
    for a, b in zip(*(y if isinstance(y, tuple) else (y,) for y in (actual, expected)), strict=True):
        np.testing.assert_array_equal(a, b, strict=True)


@pytest.mark.parametrize("name", models.MODELS)
def test_frozen_and_reloaded_equal_evaluation_bit_for_bit(name):
    model, x = build(name)
    frozen = inference.freeze(model, x[:1])
    for run in (frozen, reloaded(frozen)):
        for batch in (x, x[:1], x[::-2], np.asfortranarray(x)):
            assert_same(run(batch), evaluate(model, batch))


@pytest.mark.parametrize("name", models.FOLDED)
def test_only_bits_and_integer_thresholds_stand_between_binary_layers(name):
    model, x = build(name)
    nodes = [node for node in inference.freeze(model, x)._graph.nodes if node.inputs]
    kinds = [node.op for node in nodes]
    last = len(kinds) - 1 - kinds[::-1].index("BitLinear")
    assert kinds.count("Pack") == 1 and kinds.index("Pack") <= 1
    for node in nodes[kinds.index("Pack") + 1 : last]:
        assert node.op == "BitPooling" or node.arrays["threshold"].dtype == np.int32


@pytest.mark.parametrize("gammas", [(0.5, 2), (0.5, 0, -2)])
@pytest.mark.parametrize("norm_first", [False, True])
def test_a_threshold_for_each_pixel_takes_in_the_norm_and_the_scales(norm_first, gammas):
    norm, pool = models.norm(), models.pool(3, 2, 1)
    middle = (norm, pool) if norm_first else (pool, norm)
    model = Sequential(models.conv(6, Precision.xnor()), *middle, models.dense(10, Precision.xnor()))
    x, labels = normal(64, 5, 9, 8), np.arange(64, dtype=np.int32) % 10
    for _ in range(12):
        model(x)
    minilow.optimizers.Adam(0.1).setup(model).update(lambda: F.softmax_cross_entropy(model(x), labels))
    norm.gamma.array[...] = np.resize(gammas, 6)
    frozen = inference.freeze(model, x)
    assert_same(reloaded(frozen)(x), evaluate(model, x))
    expected = ["Pack", "BitConvolution", "MaxPooling2D", "Reshape", "Pack", "BitLinear"]
    if norm_first and min(gammas) < 0:  # then the greatest value comes from the least sum
        expected.insert(2, "FixedBatchNormalization")
    else:
        assert list(frozen._graph.nodes[1].arrays) == ["weight"]
    assert ops(frozen) == expected


def test_the_table_uses_every_operation():
    used = {node.op for name in models.MODELS for node in inference.freeze(*build(name))._graph.nodes}
    assert set(OPERATIONS) - used == {"EmbedID", "Range", "Take"}  # as in tests of dynamic axes and imports


def test_a_file_does_not_depend_on_the_kernel_family(family):
    for name in ("mlp", "pool, norm"):
        model, x = build(name)
        with families.using("reference"):
            frozen = inference.freeze(model, x)
            frozen(x)
        assert saved(inference.freeze(model, x)) == saved(frozen)
        assert_same(frozen(x), evaluate(model, x))


@pytest.mark.parametrize(
    ("gamma", "beta", "expected"),
    [(-1, 0, [1, 1, -1]), (1, 0, [-1, 1, 1]), (0, 0, [1, 1, 1]), (0, -1, [-1, -1, -1]), (0, 2, [1, 1, 1])],
)
def test_negative_and_zero_scales_at_a_tie(gamma, beta, expected):
    norm = L.BatchNormalization(1, initial_gamma=gamma, initial_beta=beta, initial_avg_mean=2)
    model = Sequential(L.BinaryLinear(4, 1, initialW=1), norm, L.BinaryLinear(1, 1, initialW=1))
    x = np.array([[1, 1, -1, -1], [1, 1, 1, -1], [1, 1, 1, 1]], np.float32)  # the sums 0, 2 and 4
    frozen = inference.freeze(model, x)
    assert ops(frozen) == ["Pack", "BitLinear", "BitLinear"]
    assert frozen(x).ravel().tolist() == expected


def test_real_thresholds_are_exact_to_the_last_bit():
    last = L.BinaryLinear(64, 64, initialW=2 * np.eye(64, dtype=np.float32) - 1)
    norm = L.BatchNormalization(64, initial_avg_mean=normal(64), initial_beta=normal(1, 64)[0])
    norm.gamma.array[...] = normal(2, 64)[0]
    frozen = inference.freeze(model := Sequential(norm, last), normal(1, 64))
    assert ops(frozen) == ["Pack", "BitLinear"]
    at = frozen._graph.nodes[0].arrays["threshold"]
    x = np.stack([np.nextafter(at, -np.inf), at, np.nextafter(at, np.inf)])
    assert_same(frozen(x), evaluate(model, x))
    assert not np.array_equal(*frozen(x)[:2])


@pytest.mark.parametrize("zero", [1, -1])
def test_signed_zeros_and_subnormals(zero):
    layer = L.Linear(1, 1, True, 1, precision=Precision(Q.Sign(zero=zero), Q.Sign()))
    x = np.array([[-1e-45], [-0.0], [0], [1e-45], [np.inf], [-np.inf]], np.float32)
    assert inference.freeze(layer, x)(x).ravel().tolist() == [-1, zero, zero, 1, 1, -1]


@pytest.mark.parametrize("name", ["mlp", "pool, norm", "groups", "residual"])
def test_nan_reaches_the_output_of_its_own_sample(name):
    model, x = build(name)
    frozen = inference.freeze(model, x)
    x[2].flat[5] = np.nan
    assert np.isnan(frozen(x)).all(axis=1).tolist() == [i == 2 for i in range(len(x))]
    assert_same(frozen(x), evaluate(model, x))


@pytest.mark.parametrize("name", [name for name in models.MODELS if name != "attention"])  # an unused bias
def test_a_nan_in_any_weight_or_statistic_is_refused_by_name(name):
    model, x = build(name, 2)
    for path, array in tracing.named_state(model).items():
        if isinstance(array, np.ndarray) and array.dtype.kind == "f":
            before = array.copy()
            array.flat[-1] = np.nan
            with pytest.raises(ValueError, match=f"NaN in {path}, so training has diverged"):
                inference.freeze(model, x)
            array[...] = before


def test_a_nan_is_named_through_arithmetic_and_closures():
    layer, x = L.Linear(4, 4), normal(2, 4)
    layer.W.array[0, 0] = np.nan
    for model, words in [
        (models.Lambda(lambda m, x: x @ (2 * m.layer.W).T, layer=layer), "NaN in /layer/W"),
        (Sequential(lambda x: layer(x)), "NaN in <Linear>/W"),
        (Sequential(lambda x: x + np.float32([0, 0, np.nan, 0])), "Add: a constant holds NaN"),
    ]:
        with pytest.raises(ValueError, match=words):
            inference.freeze(model, x)


def test_a_nan_among_a_functions_arguments_is_refused():
    model = Sequential(lambda x: F.pad(x, ((0, 0), (1, 1)), "constant", constant_values=np.nan))
    with pytest.raises(ValueError, match=r"cannot freeze Pad: its arguments, .* hold NaN"):
        inference.freeze(model, normal(2, 3))


def test_an_infinite_mask_and_a_nan_that_no_output_needs_freeze():
    unused, x = L.Linear(4, 4), normal(2, 4)
    unused.W.array[0, 0] = np.nan
    model = models.Lambda(lambda m, x: F.softmax(x + np.float32([0, -np.inf, 0, 0])), unused=unused)
    np.testing.assert_allclose(inference.freeze(model, x)(x), evaluate(model, x), rtol=1e-6)


@pytest.mark.parametrize("dtype", [np.float16, np.float64])
@pytest.mark.parametrize("name", ["mlp", "scaled layers", "convolved xnor"])
def test_other_float_dtypes(name, dtype):
    model, x = build(name)
    size = len(saved(inference.freeze(model, x)))
    for param in model.params():
        param.array = param.array.astype(dtype)
    for link in model.links():
        if isinstance(link, L.BatchNormalization):
            link.avg_mean, link.avg_var = link.avg_mean.astype(dtype), link.avg_var.astype(dtype)
    frozen = reloaded(inference.freeze(model, x := x.astype(dtype)))
    assert_same(frozen(x), evaluate(model, x))
    assert ("BitLinear" in ops(frozen)) == (dtype == np.float16)
    assert len(saved(frozen)) < 3 * size


@pytest.mark.parametrize("name", ["float", "xnor", "lstm"])
@pytest.mark.parametrize(("inputs", "weights"), [("f8", "f4"), ("f2", "f4"), ("f4", "f8")])
def test_inputs_and_weights_of_different_dtypes(name, inputs, weights):
    model, x = build(name)
    for param in model.params():
        param.array = param.array.astype(weights)
    frozen = reloaded(inference.freeze(model, x := x.astype(inputs)))
    assert_same(frozen(x), evaluate(model, x))


def test_switched_off_quantisers():
    model, x = build("convolved xnor")
    model[2].quantize_weight = False
    model[5].input_quantizer.enabled, model[5].input_quantizer.tau.array = False, None
    model[7].quantize_input = False
    assert_same(inference.freeze(model, x)(x), evaluate(model, x))


def test_two_readers_share_one_threshold_and_an_output_stays_real():
    links = {"a": models.conv(8), "n": models.norm(), "b": models.dense(3), "c": models.dense(4)}
    x = normal(6, *models.IMAGE)
    model = models.trained(
        Lambda(lambda m, x: (m.b(h := m.n(m.a(x)).reshape(len(x), -1)), m.c(h)), **links), x
    )
    assert ops(frozen := inference.freeze(model, x)) == ["Pack", "BitConvolution", "BitLinear", "BitLinear"]
    assert_same(frozen(x), evaluate(model, x))
    model.function = lambda m, x: (h := m.n(m.a(x)), m.b(h))
    assert_same(inference.freeze(model, x)(x), evaluate(model, x))


def test_several_inputs_of_any_dtype():
    model = Lambda(
        lambda m, ids, x: m.out(m.embed(ids) * x), embed=L.EmbedID(9, 4, ignore_label=-1), out=L.Linear(12, 2)
    )
    ids, x = np.array([[0, 8, -1], [3, 3, 1]], np.int32), normal(2, 3, 4)
    frozen = reloaded(inference.freeze(model, (ids[:1], x[:1])))
    assert_same(frozen(ids, x), evaluate(model, ids, x))
    with pytest.raises(ValueError, match="one batch size"):
        frozen(ids, x[:1])


@pytest.mark.parametrize("name", ["pool, norm", "convolved xnor", "residual"])
def test_large_batches_in_pieces_and_in_tiles(name, monkeypatch):
    model, x = build(name)
    frozen = inference.freeze(model, x)
    monkeypatch.setattr("minilow.inference.frozen.PIECE_BYTES", 1)
    with families.using(threads=2):
        assert_same(frozen(x), evaluate(model, x))
    assert list(frozen._last[1].args[0]) == [2, 1]  # the sizes of its pieces
    assert frozen(x[:0]).shape == (0, 5)
    use_tiles_of(monkeypatch, 1)
    assert_same(inference.freeze(model, x)(x), evaluate(model, x))


@pytest.mark.parametrize(
    "mix",
    [
        lambda x: x - F.mean(x, axis=0),
        lambda x: F.softmax(x, -2),
        lambda x: x[::-1],
        lambda x: F.concat([x, -x], 0),
        lambda x: x @ x.T,
        lambda x: F.split_axis(F.concat([x, x]).reshape(-1, 2), 1, 0)[0] * F.max(x),
        Q.Integer(4),
        Q.BFP(3, "tensor"),
        L.ElasticLinear(4, 3),
    ],
)
def test_samples_that_mix_stay_together(mix, monkeypatch):
    x = normal(9, 4)
    frozen = inference.freeze(model := models.trained(Sequential(mix), x), x)
    monkeypatch.setattr("minilow.inference.frozen.PIECE_BYTES", 1)
    assert_same(frozen(x), evaluate(model, x))


def test_an_empty_batch_gives_empty_outputs():
    for name in ("mlp", "mx", "elastic", "rearranged", "plain rnn"):
        model, x = build(name)
        frozen = inference.freeze(model, x)
        full, empty = (list(leaves(frozen(batch))) for batch in (x, x[:0]))
        assert_same(tuple(empty), tuple(y.take([], y.shape.index(len(x))) for y in full))
    assert inference.freeze(Sequential(lambda x: x[:2]), x)(x[:0]).shape == (0, *x.shape[1:])
    with pytest.raises(ValueError, match="must hold a sample"):
        inference.freeze(Sequential(F.sum), x)(x[:0])


def test_recurrent_layers_take_states():
    cell, x, h = L.BFPLSTMCell(4, 5), normal(3, 4), normal(3, 5)
    model = Lambda(lambda m, x, h, c: m.cell(x, (h, c)), cell=cell)
    assert_same(reloaded(inference.freeze(model, (x, h, h)))(x, h, -h), evaluate(model, x, h, -h))
    rnn, x = L.RNN(4, 5, batch_first=True), normal(2, 6, 4)
    y, (h, c) = reloaded(inference.freeze(rnn, x))(x)
    assert y.shape == (2, 6, 5) and h.shape == c.shape == (1, 2, 5)


def test_threads_copies_and_pickles():
    model, x = build("pool, norm")
    frozen, expected = inference.freeze(model, x), evaluate(model, x)
    with ThreadPoolExecutor(4) as pool:
        for y in pool.map(frozen, [x] * 12):
            assert_same(y, expected)
    for twin in (copy.deepcopy(frozen), pickle.loads(pickle.dumps(frozen))):
        assert_same(twin(x), expected)
    for param in model.params():
        param.array[...] = 0
    assert_same(frozen(x), expected)
    assert "BitPooling" in repr(frozen)


@pytest.mark.parametrize("action", ["freeze", "export_onnx", "summary"])
def test_the_model_and_the_random_state_are_left_alone(action, tmp_path):
    model, x = build("convolved xnor")
    before, state = copy.deepcopy(tracing.named_state(model)), minilow.random.get_state()
    x.flags.writeable = False
    if action == "export_onnx":
        pytest.importorskip("onnx")
        inference.export_onnx(model, x, tmp_path / "model.onnx")
    else:
        (inference.freeze if action == "freeze" else minilow.summary)(model, x)
    assert all(tracing.same(before[path], value) for path, value in tracing.named_state(model).items())
    assert np.array_equal(minilow.random.get_state(), state)
    assert minilow.config.train and minilow.config._tracer is None


def test_a_model_on_a_gpu_stays_there(gpu, capsys):
    model, x = build("convolved xnor")
    expected = saved(inference.freeze(model, x))
    model.to_gpu()
    assert saved(inference.freeze(model, gpu.xp.asarray(x))) == expected
    minilow.summary(model, x[:1])
    assert "on GPU 0" in capsys.readouterr().out
    assert model.device == 0 and all(minilow.cuda.on_gpu(param.array) for param in model.params())
    with pytest.raises(TypeError, match="NumPy array"):
        inference.freeze(model, x)(gpu.xp.asarray(x))


@pytest.mark.parametrize(
    "make",
    [
        lambda: L.Linear(3),
        L.BatchNormalization,
        lambda: L.BGEMMLinear(4, 3),
        lambda: L.Linear(4, 3, precision=Precision.xnor()),
    ],
)
def test_a_layer_that_has_never_run_is_refused_and_unchanged(make):
    model = Sequential(make())
    before = copy.deepcopy(tracing.named_state(model))
    with pytest.raises(ValueError, match="sets /0/.*never run"):
        inference.freeze(model, normal(2, 4))
    assert all(tracing.same(before[path], value) for path, value in tracing.named_state(model).items())


class Double(minilow.Function):
    def forward(self, inputs):
        return (2 * inputs[0],)


class ReLU(Double):
    """It only shares a built-in's name."""


class Halves(Q.Sign):
    def quantize(self, x):
        return np.rint(2 * x) / 2


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: Double()(x), "cannot freeze Double"),
        (lambda x: ReLU()(x), "cannot freeze ReLU"),
        (Halves(), "Halves"),
        (lambda x: F.linear(x, normal(3, 4), precision=Precision(Halves(), Q.Sign())), "Halves"),
        (lambda x: F.mean_squared_error(x, -x), "cannot freeze MeanError"),
        (lambda x: x / len(x), "Divide: an operand changes"),
        (lambda x: x[np.arange(len(x)), 0], "GetItem: its index"),
        (lambda x: F.relu(x) if len(x) == 2 else F.tanh(x), "control flow"),
        (lambda x: x.reshape(8), "any batch size"),
        (lambda x: x[1], r"GetItem"),
    ],
)
def test_what_cannot_be_frozen_is_named(function, message):
    with pytest.raises(ValueError, match=message):
        inference.freeze(Sequential(function), normal(1, 4))


def test_code_of_ones_own_may_make_constants_and_unused_values():
    def forward(m, x):
        Double()(x)
        return F.linear(F.relu(x).array, Double()(m.fc.W), precision=Precision(weight=Halves()))

    model, x = Lambda(forward, fc=L.Linear(4, 3)), normal(5, 4)
    assert_same(inference.freeze(model, x)(x), evaluate(model, x))


def test_bad_arguments():
    model, x = build("mlp")
    frozen = inference.freeze(model, x)
    for call, error, message in [
        (lambda: inference.freeze(F.relu, x), TypeError, "model must be a Link"),
        (lambda: inference.freeze(L.Classifier(model), x), ValueError, "pass model.predictor"),
        (lambda: minilow.summary(L.Classifier(model), x), ValueError, "pass model.predictor"),
        (lambda: inference.freeze(model, x.tolist()), TypeError, "example must be an array"),
        (lambda: inference.freeze(model, x[:0]), ValueError, "one sample or more"),
        (lambda: inference.freeze(model, x[0]), ValueError, "any batch size"),
        (lambda: inference.freeze(Sequential(lambda x: {"y": x}), x), TypeError, "must return a Variable"),
        (lambda: frozen(x[0]), ValueError, r"shape \(batch, 45\), got \(45,\)"),
        (lambda: frozen(x.astype(np.float64)), TypeError, "must be float32"),
        (lambda: frozen(Variable(x)), TypeError, "NumPy array"),
        (lambda: frozen(x, x), TypeError, "takes 1 arrays, got 2"),
    ]:
        with pytest.raises(error, match=message):
            call()
