"""`minilow.quantize(integer_only=True)`."""

import copy
import threading

import numpy as np
import pytest

import minilow
import minilow.functions as F
import minilow.links as L
import minilow.quantizers as Q
from minilow import inference, models, optimizers, serializers
from tests.compression.test_quantizing import correlated, evaluate, snr
from tests.support.random_graphs import RandomGraph

X = correlated(48, 3, 8, 8)


class Joins(minilow.FunctionHook):
    """Notes how many values the inputs of additions, averages and concatenations have, at most."""

    def __init__(self):
        self.levels = []

    def forward_preprocess(self, function, in_data):
        if function.label in ("Add", "Mean", "AveragePooling2D", "Concat"):
            self.levels.append(max(len(np.unique(x)) for x in in_data))


def levels(model, x):
    with Joins() as joins:
        model(x)
    return joins.levels


class Branches(minilow.Chain):
    def __init__(self):
        first, branch = L.Convolution2D(3, 8, 3, pad=1), L.Convolution2D(8, 8, 3, pad=1)
        super().__init__(first=first, branch=branch, norm=L.BatchNormalization(8))
        self.side, self.last = L.Convolution2D(8, 4, 1), L.Linear(12, 5)

    def forward(self, x):
        h = F.relu(self.first(x))
        h = F.relu(h + self.norm(self.branch(F.dropout(h, 0.1))))
        h = F.concat([h, F.relu(self.side(h))])
        return self.last(F.mean(F.average_pooling_2d(h, 2), (2, 3)))


def settled(model):
    for _ in range(30):
        model(X)
    return model


@pytest.fixture
def model():
    return settled(Branches())


@pytest.mark.parametrize("train", [False, True])
@pytest.mark.parametrize("bits", [3, 8])
def test_all_that_is_joined_has_few_bits_in_both_modes(bits, train, model):
    small = minilow.quantize(model, [X[:32]], input_bits=bits, integer_only=True)
    with minilow.using_config("train", train):
        assert len(found := levels(small, X)) == 4 and max(found) <= 2**bits
        assert min(levels(model, X)) > 256
    assert (small.first.input_quantizer.bits, small.last.input_quantizer.bits) == (8, bits)


def test_a_value_has_one_quantiser_for_all_its_readers(model):
    small = minilow.quantize(model, [X[:32]], integer_only=True)
    results = small.result_quantizers
    assert small.branch.input_quantizer is results.ReLU_0
    assert small.side.input_quantizer is results.ReLU_1 is results.ReLU_2
    assert type(small) is Branches
    assert snr(model, small, X[:32]) > snr(model, minilow.quantize(model, [X[:32]]), X[:32]) - 6 > 20


@pytest.mark.parametrize("seed", range(8))
def test_it_freezes_to_the_same_values(seed):
    model = RandomGraph(seed, rounds=False)
    x = model.x
    small = minilow.quantize(model, [x[:16]], integer_only=True)
    np.testing.assert_array_equal(inference.freeze(small, x[:2])(x), evaluate(small, x))


def test_it_fine_tunes_with_its_steps(model):
    small = minilow.quantize(model, [X], 4, 4, integer_only=True)
    quantizer = small.norm.result_quantizers.BatchNormalization_0
    step, classifier = quantizer.step, L.Classifier(small)
    optimizer, t = optimizers.Adam(1e-2).setup(classifier), np.int32(X.mean((1, 2, 3)) > 0.5)
    before = float(classifier(X, t).array)
    for _ in range(30):
        optimizer.update(classifier, X, t)
    assert float(classifier(X, t).array) < 0.7 * before and quantizer.step != step


def test_copies_and_files_have_their_own_steps(model, tmp_path):
    small = minilow.quantize(model, [X], integer_only=True)
    y = evaluate(small, X)
    serializers.save_npz(tmp_path / "small.npz", small)
    again = minilow.quantize(model, [X[:1]], integer_only=True)
    serializers.load_npz(tmp_path / "small.npz", again)
    with pytest.raises(ValueError, match="result_quantizers"):
        serializers.load_npz(tmp_path / "small.npz", minilow.quantize(model, [X[:1]]))
    twins = again, small.copy("copy"), copy.deepcopy(small)
    small.result_quantizers.ReLU_0.step = 1
    for twin in twins:
        np.testing.assert_array_equal(evaluate(twin, X), y)


def test_a_second_call_narrows_and_does_not_widen(model):
    small = minilow.quantize(model, [X], input_bits=6, integer_only=True)
    same = minilow.quantize(small, [X], integer_only=True)
    np.testing.assert_array_equal(evaluate(same, X), evaluate(small, X))
    assert max(levels(minilow.quantize(small, [X], input_bits=3, integer_only=True), X)) <= 8


def test_floats_again_means_no_rounding_at_all(model):
    small = minilow.quantize(model, [X], integer_only=True)
    minilow.set_precision(small, None)
    assert min(levels(small, X)) > 256


def test_excluded_links_keep_their_floats_and_a_part_runs_alone():
    resnet = settled(models.ResNet(20, 5))
    small = minilow.quantize(resnet, [X], integer_only=True, exclude=["/layer1"])
    h = np.abs(correlated(8, 16, 8, 8))
    assert min(levels(small.layer1, h)) > 256 >= max(levels(small.layer2, h))
    assert len(minilow.error_report(small, X, original=resnet)) >= 20


def test_an_inner_curve_gets_8_bits_and_the_last_one_none():
    layers = L.Linear(None, 8), L.Linear(8, 8), L.Linear(8, 2)
    model = minilow.Sequential(layers[0], F.silu, layers[1], F.relu, layers[2], F.sigmoid)
    model(X)
    small = minilow.quantize(model, [X], input_bits=4, integer_only=True)
    assert [hasattr(small[i], "result_quantizers") for i in (0, 2, 4)] == [True, False, False]
    assert small[0].result_quantizers.Linear_0.bits == 8


@pytest.mark.parametrize("quantizer", [Q.MinMax(), Q.Integer(6, "token")], ids=repr)
def test_a_step_that_follows_the_data_becomes_a_fixed_one(quantizer):
    x = X - X.mean()
    model = minilow.Sequential(L.Linear(None, 4, precision=minilow.Precision(quantizer, None)))
    model(x)
    small = minilow.quantize(model, [x], integer_only=True)
    assert small[0].input_quantizer.has_step and small[0].input_quantizer.bits == quantizer.bits
    assert snr(model, small, x) > 20


def test_tokens_get_a_fixed_step():
    class Tokens(L.Linear):
        def forward(self, x):
            return super().forward(x, n_batch_axes=2)

    x = correlated(8, 6, 16)
    small = minilow.quantize(Tokens(16, 4), [x], integer_only=True)
    assert small.input_quantizer.has_step


def test_an_error_or_another_thread_leaves_other_calls_alone(model):
    small = minilow.quantize(model, [X], input_bits=2, integer_only=True)
    with pytest.raises(ValueError):
        small(X[:, :2])
    results = [F.relu(X).array]

    class Meanwhile(minilow.FunctionHook):
        def forward_preprocess(self, function, in_data):
            thread = threading.Thread(target=lambda: results.append(F.relu(X).array))
            thread.start()
            thread.join()

    with Meanwhile():
        small(X)
    assert all(np.array_equal(y, np.maximum(X, 0)) for y in results)


def test_a_model_without_forward_is_refused():
    class Old(minilow.Chain):
        def __call__(self, x):
            return F.mean(F.relu(self.conv(x)), (2, 3))

    with pytest.raises(ValueError, match="defines forward"):
        minilow.quantize(Old(conv=L.Convolution2D(3, 4, 1)), [X], integer_only=True)
