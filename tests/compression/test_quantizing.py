"""`minilow.quantize`. Errors are always measured on other data than those that it was given."""

import sys
import tracemalloc

import numpy as np
import pytest

import minilow
import minilow.functions as F
import minilow.links as L
import minilow.quantizers as Q
from minilow import Precision, Sequential, cuda, inference, iterators, models, optimizers, serializers
from minilow.compression import moments, weights
from minilow.functions import convolution
from minilow.inference.tracing.stand_in import named_state


def correlated(count, *shape, seed=0):
    """Samples that lie near six directions and have a mean, as a network's features do."""
    directions = np.random.default_rng(99).standard_normal((6, *shape))
    rng = np.random.default_rng(seed)
    x = np.tensordot(rng.standard_normal((count, 6)), directions, 1) / 2
    return np.float32(x + 0.1 * rng.standard_normal(x.shape) + 0.5)


def evaluate(model, *inputs):
    with minilow.using_config("train", False), minilow.no_backprop_mode():
        return cuda.to_cpu(model(*cuda.to_device(model.device, inputs)).array)


def decibels(y, other):
    return 10 * np.log10(np.square(y - y.mean(axis=0)).sum() / np.square(other - y).sum())


def snr(model, copy, *inputs):
    return decibels(evaluate(model, *inputs), evaluate(copy, *inputs))


def calibrated(model, batches, bits):
    """The same widths as `quantize` gives a Sequential, with plain rounding."""
    copy = model.copy("copy")
    minilow.set_precision(copy, Precision.integer(bits))
    copy[0].precision = copy[-1].precision = Precision.integer()
    minilow.calibrate(copy, batches)
    return copy


def widths(layer):
    return layer.precision and (layer.precision.weight.bits, layer.precision.input.bits)


def mlp(width=32, depth=2):
    hidden = [part for _ in range(depth) for part in (L.Linear(width, width), F.relu)]
    return Sequential(L.Linear(16, width), F.relu, *hidden, L.Linear(width, 5))


def cnn():
    model = Sequential(
        L.Convolution2D(2, 8, 3, pad=1), F.relu,
        L.Convolution2D(8, 16, 3, 2, 1, nobias=True), L.BatchNormalization(16), F.relu,
        L.Convolution2D(16, 16, 3, pad=1, nobias=True), L.BatchNormalization(16), F.relu,
        L.Linear(16 * 9, 5),
    )  # fmt: skip
    for _ in range(40):
        model(IMAGES)  # for the running statistics
    return model


def state_of(model):
    return {
        path: np.array(cuda.to_cpu(x) if cuda.is_array(x) else x) for path, x in named_state(model).items()
    }


X, OTHER = correlated(256, 16), correlated(256, 16, seed=1)
IMAGES, OTHER_IMAGES = correlated(64, 2, 6, 6), correlated(64, 2, 6, 6, seed=1)


def test_it_returns_a_copy_and_changes_nothing_else(capsys):
    model, images = cnn(), IMAGES.copy()
    before, random = state_of(model), minilow.random.get_state()
    copy = minilow.quantize(model, [images], 4, 5)
    np.testing.assert_equal((state_of(model), minilow.random.get_state(), images), (before, random, IMAGES))
    assert [widths(model[i]) for i in (0, 2, 5, 8)] == [None] * 4
    assert [widths(copy[i]) for i in (0, 2, 5, 8)] == [(8, 8), (4, 5), (4, 5), (8, 8)]
    assert {path for path in state_of(copy) if "quantizer" not in path} == set(before)
    assert model.name is None and copy.name is None
    assert capsys.readouterr() == ("", "")  # the bar is for a terminal


def test_a_terminal_gets_a_progress_bar(capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    minilow.quantize(Sequential(L.Linear(16, 4)), [X, X])
    assert "quantize: " in (shown := capsys.readouterr().err) and "0/7" in shown


def test_the_outer_layers_are_those_that_run_first_and_last():
    class Backwards(minilow.Chain):
        def __init__(self):
            self.a, self.b, self.c, self.d, self.unused = (L.Linear(16, 16) for _ in range(5))

        def forward(self, x):
            return self.b(self.a(self.d(self.c(x))))

    model = Backwards()
    copy = minilow.quantize(model, [X], 3, 4)
    assert list(map(widths, copy.children())) == [(3, 4), (8, 8), (8, 8), (3, 4), None]
    copy = minilow.quantize(model, [X], 12, 4, exclude=["/c"])
    assert list(map(widths, copy.children())) == [(12, 4), (12, 8), None, (12, 4), None]
    np.testing.assert_array_equal(copy.c.W.array, model.c.W.array)


LAYERS = {
    "dense": (lambda: L.Linear(8, 8), ()),
    "dense without a bias": (lambda: L.Linear(8, 8, nobias=True), ()),
    "convolution": (lambda: L.Convolution2D(8, 8, 3, 2, 1), (5, 5)),
    "grouped": (lambda: L.Convolution2D(8, 8, 3, pad=2, dilate=2, groups=2), (5, 5)),
    "depthwise": (lambda: L.DepthwiseConvolution2D(8, 2, 3), (3, 3)),
    "transposed": (lambda: L.Deconvolution2D(8, 6, 3, 2, 1, groups=2), (3, 3)),
    "1-D": (lambda: L.Convolution1D(8, 8, 3, pad=1), (6,)),
}


@pytest.mark.parametrize("kind", LAYERS)
def test_each_kind_of_layer_beats_plain_rounding(kind, device):
    make, size = LAYERS[kind]
    first = L.Linear(16, 8 * int(np.prod(size)))
    model = Sequential(first, lambda x: x.reshape(-1, 8, *size), make(), L.Linear(None, 64))
    model(X)
    plain = snr(model, calibrated(model, [X], 3), OTHER)
    copy = minilow.quantize(model.to_device(device), np.split(X, 2), 3)
    assert copy.device == device and {cuda.device_of(p.array) for p in copy.params()} == {device}
    assert snr(model, copy, OTHER) > plain + 1


@pytest.mark.parametrize(
    "function",
    [
        convolution.Convolution2D(None, (2, 1), (1, 2), True, (1, 2), 2, -1),
        convolution.TransposedConvolution2D(None, (2, 3), (1, 0), (8, 15), (1, 2), 2),
    ],
    ids=["plain", "transposed"],
)
def test_moments_are_those_of_the_windows(function):
    x, W = correlated(3, 4, 4, 5), correlated(6, 2, 3, 2, seed=1)
    y = function.apply(x, W).array.transpose(1, 0, 2, 3).reshape(2, 3, -1)
    found = moments.Moments(2, 12, 1)
    found.add(function, x, W, False)
    found.finish()
    filters = W.reshape(2, 3, 12)
    np.testing.assert_allclose((filters @ found.sums[..., None])[..., 0], y.sum(axis=2), rtol=1e-4)
    squares = filters @ found.products[0] @ filters.swapaxes(1, 2)
    np.testing.assert_allclose(squares, y @ y.swapaxes(1, 2), rtol=1e-3)


def test_long_filters_and_several_passes(monkeypatch):
    model = mlp(50)
    whole = snr(model, minilow.quantize(model, [X], 3), OTHER)
    monkeypatch.setattr(moments, "_WIDEST", 20)
    monkeypatch.setattr(weights, "_PASS_BYTES", 1)
    in_parts = snr(model, minilow.quantize(model, iter([X]), 3), OTHER)
    assert snr(model, calibrated(model, [X], 3), OTHER) + 2 < in_parts < whole + 1


@pytest.mark.parametrize("count", [1, 4])
def test_channels_get_back_their_mean_and_variance(count):
    model = cnn()
    copy = minilow.quantize(model, np.split(IMAGES, count), 4, 3)
    y, own = (evaluate(Sequential(*each[:7]), IMAGES) for each in (model, copy))
    np.testing.assert_allclose(own.mean((0, 2, 3)), y.mean((0, 2, 3)), atol=0.01)
    np.testing.assert_allclose(own.std((0, 2, 3)), y.std((0, 2, 3)), rtol=0.02)


def test_a_norm_is_not_corrected_if_it_has_another_use():
    class Twice(minilow.Chain):
        def __init__(self):
            self.a, self.b = L.Linear(16, 16, nobias=True), L.Linear(16, 16, nobias=True)
            self.norm = L.BatchNormalization(16)

        def forward(self, x):
            return self.norm(self.b(self.norm(self.a(x))))

    assert not minilow.quantize(Twice(), [X]).norm.avg_mean.any()


@pytest.mark.parametrize("samples", [1, 4, 32])
def test_little_data_do_no_harm(samples):
    """The inputs are independent, so whatever the data seem to say is chance."""
    model = Sequential(L.Linear(64, 64, initialW=np.eye(64)), L.Linear(64, 64), L.Linear(64, 64))
    x, other = np.random.default_rng(0).uniform(-1, 1, (2, 256, 64)).astype(np.float32)
    plain = calibrated(model, [x[:samples]], 4)
    assert snr(model, minilow.quantize(model, [x[:samples]], 4), other) > snr(model, plain, other) - 0.5


def test_dead_channels_keep_their_weights():
    model = Sequential(L.Linear(16, 16, initialW=np.eye(16)), L.Linear(16, 16), L.Linear(16, 16))
    model[1].W.array[3] = 0
    x = X.copy()
    x[:, :4] = 0
    copy = minilow.quantize(model, [x], 5)
    assert not copy[1].W.array[3].any()
    assert decibels(model[1].W.array[:, :4], copy[1].W.array[:, :4]) > 15
    assert np.isfinite(evaluate(minilow.quantize(model, [0 * X], 4), OTHER)).all()


def test_tied_weights_stay_tied_and_a_layer_may_run_twice():
    model = mlp(depth=2)
    model[4].W = model[2].W
    again = L.Linear(32, 32)
    model = Sequential(*model[:6], again, F.relu, again, model[6])
    copy = minilow.quantize(model, [X], 3)
    assert copy[2].W is copy[4].W and copy[2].weight_quantizer is copy[4].weight_quantizer
    assert copy[6] is copy[8]
    assert snr(model, copy, OTHER) > snr(model, calibrated(model, [X], 3), OTHER) + 3


def test_a_weight_that_something_else_reads_keeps_its_values():
    class Autoencoder(minilow.Chain):
        def __init__(self):
            self.encoder = L.Linear(16, 8)

        def forward(self, x):
            return F.linear(self.encoder(x), self.encoder.W.T)

    tied = mlp()
    tied[4].W = tied[2].W
    for model, path, exclude in [(Autoencoder(), "/encoder/W", ()), (tied, "/1/W", ["/2"])]:
        copy = minilow.quantize(model, [X], exclude=exclude)
        np.testing.assert_array_equal(named_state(copy)[path], named_state(model)[path])
        assert snr(model, copy, OTHER) > 25


@pytest.mark.parametrize(("words", "expected"), [(12, Q.Integer(8, "token")), (20, Q.MX("int8", 32))])
def test_tokens_get_their_own_steps_and_more_under_a_head(words, expected):
    model = models.Transformer(words, 16, 2, 2, context=8)
    model.head.W = model.embed.W
    ids, other = np.random.default_rng(0).integers(words, size=(2, 16, 8), dtype=np.int32)
    copy = minilow.quantize(model, [ids, ids[:3, :5]])
    layers = [link for link in copy.links() if isinstance(link, L.Linear)]
    assert {repr(layer.precision.input) for layer in layers} == {repr(expected)}
    assert copy.head.W is copy.embed.W and (copy.embed.W.array == model.embed.W.array).all()
    assert snr(model, copy, other) > 30


def test_a_vast_channel_does_not_drown_the_other_inputs_of_a_head():
    x = np.float32(np.random.default_rng(0).standard_normal((2, 8, 8, 512)))
    x[..., 0] += 200
    model = Sequential(lambda x: x.reshape(-1, 512), L.Linear(512, 600))
    assert snr(model, minilow.quantize(model, [x[0]]), x[1]) > 15  # one step for a token gives 10


def test_tokens_may_be_the_rows_of_a_matrix():
    model = Sequential(
        lambda x: x.reshape(-1, 4), L.Linear(4, 4), lambda x: x.reshape(-1, 16), L.Linear(16, 2)
    )
    copy = minilow.quantize(model, [X])
    assert [copy[i].precision.input.scaling for i in (1, 3)] == ["token", "tensor"]


def test_recurrent_layers_are_calibrated():
    model = Sequential(L.RNN(4, 8, 3, batch_first=True), lambda y, state: y[:, -1], L.Linear(8, 3))
    x, other = X.reshape(-1, 4, 4), OTHER.reshape(-1, 4, 4)
    copy = minilow.quantize(model, [x], 6)
    assert list(map(widths, copy[0].cells)) == [(8, 8), (6, 8), (6, 8)]
    plain = model.copy("copy")
    minilow.set_precision(plain, Precision.integer(6))
    minilow.calibrate(plain, [x])
    np.testing.assert_array_equal(copy[0].cells[1].Wh.array, model[0].cells[1].Wh.array)
    assert snr(model, copy, other) > snr(model, plain, other)
    np.testing.assert_allclose(inference.freeze(copy, x)(other), evaluate(copy, other), atol=1e-5)


def test_quantisers_stay_unless_they_are_wider():
    model = mlp()
    model[4].precision = Precision(weight=Q.Ternary())
    eight = minilow.quantize(model, [X])
    four = minilow.quantize(eight, [X], 4)
    assert [widths(four[i]) for i in (0, 2, 4, 6)] == [(8, 8), (4, 8), (2, 8), (8, 8)]
    np.testing.assert_array_equal(four[4].W.array, model[4].W.array)
    assert four[2].input_quantizer.step == eight[2].input_quantizer.step
    assert snr(model, four, OTHER) > 15


def test_a_wider_weight_quantiser_hands_on_its_values(device):
    model = mlp()
    model[2].precision = Precision(weight=Q.DoReFa(8))  # whose values are far from W
    assert snr(model, minilow.quantize(model.to_device(device), [X], 6), OTHER) > 25


def test_a_layer_that_the_rounding_routes_no_data_to_is_rounded_to_nearest():
    class Routed(minilow.Chain):
        def __init__(self):
            self.gate, self.expert = L.Linear(4, 4, initialW=np.eye(4)), L.Linear(4, 4)

        def forward(self, x):
            h = self.gate(x, 2)
            return self.expert(h, 2) if h.array[0, 0, 0] else h

    model = Routed()
    copy = minilow.quantize(model, [np.float32([[[1e-4, 1, 1, 1]]])])
    np.testing.assert_allclose(copy.expert.W.array, model.expert.W.array, atol=0.01)


def test_a_narrower_input_still_cuts_off_what_the_wider_one_did():
    model = Sequential(L.Linear(16, 16), L.Linear(16, 16), L.Linear(16, 5))
    model[1].input_quantizer = Q.Fixed(8, 5, signed=False)
    assert minilow.quantize(model, [X], 8, 4)[1].input_quantizer.span == (0, 15)


def test_batches_come_as_calibrate_takes_them():
    model, t = mlp(), np.zeros(len(X), np.int32)
    expected = evaluate(minilow.quantize(model, np.split(X, 2), 4), OTHER)
    pairs = iterators.SerialIterator(list(zip(X, t)), 128, repeat=False, shuffle=False)

    def refilled():
        buffer = np.empty_like(X[:128])
        for part in np.split(X, 2):
            buffer[...] = part
            yield minilow.Variable(buffer)
        yield X[:0]

    classifier = minilow.quantize(L.Classifier(model), pairs, 4)
    for copy in (classifier.predictor, minilow.quantize(model, refilled(), 4)):
        np.testing.assert_array_equal(evaluate(copy, OTHER), expected)


def test_a_branch_that_only_a_later_batch_takes():
    class Branches(minilow.Chain):
        def __init__(self):
            self.few, self.many = L.Linear(16, 4), L.Linear(16, 4)

        def forward(self, x):
            return self.few(x) if len(x) < 100 else self.many(x)

    assert list(map(widths, minilow.quantize(Branches(), [X, X[:50]]).children())) == [(8, 8)] * 2


def test_memory_does_not_grow_with_the_batches():
    model = Sequential(L.Linear(16, 16))

    def peak(count):
        tracemalloc.start()
        minilow.quantize(model, (correlated(4096, 16, seed=seed) for seed in range(count)))
        try:
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(30) < 1.2 * peak(3)


def test_a_deeper_model_needs_no_more_passes(monkeypatch):
    monkeypatch.setattr(weights, "_PASS_BYTES", 1)

    def passes(depth):
        calls = []
        minilow.quantize(Sequential(lambda x: calls.append(0) or x, *mlp(16, depth)), [X])
        return len(calls)

    assert passes(20) <= passes(4) + 1


def test_the_start_survives_saving_freezing_and_the_first_updates(tmp_path):
    model = cnn()
    copy = minilow.quantize(model, [IMAGES], 3)
    y = evaluate(copy, OTHER_IMAGES)
    serializers.save_npz(tmp_path / "q.npz", copy)
    loaded = minilow.quantize(cnn(), [IMAGES[:1]], 3)
    serializers.load_npz(tmp_path / "q.npz", loaded)
    np.testing.assert_array_equal(evaluate(loaded, OTHER_IMAGES), y)
    np.testing.assert_allclose(inference.freeze(copy, IMAGES)(OTHER_IMAGES), y, atol=1e-5)

    def integers():
        return np.rint(copy[5].W.array / copy[5].weight_quantizer.step[:, None, None, None])

    before, start = integers(), snr(model, copy, OTHER_IMAGES)
    optimizer = optimizers.Adam(1e-4).setup(copy)
    for _ in range(10):
        optimizer.update(lambda: F.mean_squared_error(copy(IMAGES), evaluate(model, IMAGES)))
    np.testing.assert_array_equal(integers(), before)
    assert snr(model, copy, OTHER_IMAGES) > start - 0.5


def test_the_error_report_sees_the_weights_given_the_original():
    model = mlp()
    copy = minilow.quantize(model, [X], 2)
    blind, rows = minilow.error_report(copy, OTHER), minilow.error_report(copy, OTHER, model)
    assert rows[1]["snr_alone"] < 25 < 35 < min(rows[0]["snr_alone"], blind[1]["snr_alone"])
    y = evaluate(model, OTHER)
    noise = np.square(evaluate(copy, OTHER) - y).sum()
    assert rows[-1]["snr"] == pytest.approx(10 * np.log10(np.square(y).sum() / noise), abs=0.01)


def with_value(x, value):
    x = x.copy()
    x[1, 1] = value
    return x


@pytest.mark.parametrize(
    ("batches", "options", "error", "message"),
    [
        ([X, with_value(X, np.nan)], {}, ValueError, "NaN, but batch 1"),
        ([with_value(X, np.inf)], {}, ValueError, "reach /0/input_quantizer must be finite"),
        ([with_value(X, 1e30)], {}, ValueError, "reach /0 must be finite"),
        ([], {}, ValueError, "at least one batch"),
        ([X[:0]], {}, ValueError, "at least one sample"),
        (X, {}, TypeError, r"such as \[x\]"),
        ([(X, X[:, 0])], {}, TypeError, "no labels"),
        (iterators.SerialIterator(X, 2), {}, ValueError, "come to an end"),
        ([X], {"weight_bits": 1}, ValueError, "weight_bits"),
        ([X], {"exclude": ["/fc"]}, ValueError, "exclude must hold link paths"),
        ([X], {"exclude": ["/"]}, ValueError, "reach none"),
    ],
)
def test_bad_arguments(batches, options, error, message):
    with pytest.raises(error, match=message):
        minilow.quantize(mlp(), batches, **options)


def test_bad_models():
    class Closure(minilow.Chain):
        def __init__(self):
            self.layer = L.Linear(16, 4)
            self.run = lambda x: self.layer(x)

        def forward(self, x):
            return self.run(x)

    diverged = mlp()
    diverged[2].W.array[0, 0] = np.nan
    for model, message in [
        (diverged, "W of /1 must be finite"),
        (Sequential(L.Linear(None, 3)), "/0 has no W yet"),
        (Closure(), "use a method instead"),
    ]:
        with pytest.raises(ValueError, match=message):
            minilow.quantize(model, [X])
