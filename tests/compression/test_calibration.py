"""`calibrate` and `error_report`."""

import io
import itertools
import math
import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import minilow
from minilow import Precision, Sequential, calibrate, cuda, error_report, serializers
from minilow import functions as F
from minilow import links as L
from minilow import quantizers as Q
from minilow.iterators import SerialIterator

F32 = np.float32
OF_STEPS = ("rho", "exponent", "zero_point", "has_step", "initialized", "unsigned")


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(F32)


def mlp(precision):
    minilow.random.seed(0)
    layers = L.Linear(9, 16), L.BatchNormalization(16), F.relu, F.dropout, L.Linear(16, 3)
    minilow.set_precision(model := Sequential(*layers), precision)
    return model


def evaluate(model, *x):
    with minilow.using_config("train", False):
        return model(*x).array


def state(model):
    return {key: value.tolist() for key, value in serializers.collect(model.serialize).items()}


def decibels(y, exact):
    return 10 * math.log10((exact**2).sum() / ((y - exact) ** 2).sum())


def test_max_holds_all_that_the_float_model_sees():
    model, floats, x = mlp(Precision.integer()), mlp(None), normal(60, 9)
    calibrate(model, (x[i : i + 7] for i in range(0, 60, 7)), "max")
    hidden = evaluate(Sequential(*floats[:4]), x)
    assert model[0].input_quantizer.step == pytest.approx(abs(x).max() / 127)
    assert model[4].input_quantizer.step == pytest.approx(hidden.max() / 255)
    assert_allclose(model[4].weight_quantizer.step, abs(model[4].W.array).max(axis=1) / 127, rtol=1e-6)
    assert decibels(evaluate(model, x), evaluate(floats, x)) > 35


def test_the_methods_on_long_tails():
    x, steps = normal(100_000) ** 3, {}
    for method in ("mse", "max", "percentile"):
        calibrate(quantizer := Q.LearnedInteger(4), np.split(x, 50), method)
        steps[method] = quantizer.step
    assert 7 * steps["percentile"] == pytest.approx(np.percentile(abs(x), 99.99), rel=2e-3)
    trials = (steps["mse"], *np.linspace(0.05, 1, 100, dtype=F32) * steps["max"])
    errors = [((s * np.rint(x / s).clip(-8, 7) - x) ** 2).sum() for s in trials]
    assert errors[0] < 1.002 * min(errors) and steps["mse"] < steps["percentile"] < steps["max"]


def test_zero_points_and_powers_of_two():
    model = Sequential(
        Q.LearnedInteger(4, signed=False, asymmetric=True), Q.LearnedInteger(4, power_of_two=True)
    )
    calibrate(model, [F32([-1, 0.3]), F32([4])], "max")
    assert (model[0].step, model[0].zero_point.tolist(), model[1].step) == (F32(1 / 3), [3], 1)


def test_the_result_depends_on_the_data_alone():
    first, second, x = mlp(Precision.integer(4, 4)), mlp(Precision.integer(4, 4)), normal(64, 9)
    calibrate(first, [x])
    calibrate(second, [100 * abs(x)])
    calibrate(second, SerialIterator(x, 5, repeat=False))
    for ours, theirs in zip(first.links(), second.links()):
        if isinstance(ours, Q.LearnedInteger):
            assert_allclose(ours.step, theirs.step, rtol=0.02)
            assert ours.span == theirs.span


def test_nothing_else_changes():
    model, x = mlp(Precision.integer()), normal(8, 9)
    F.sum(model(x)).backward()
    before, random_state = state(model), minilow.random.get_state()
    gradients = [(param, param.grad) for param in model.params()]
    calibrate(model, [3 * x])
    changed = {key.rpartition("/")[2] for key, value in state(model).items() if value != before[key]}
    assert "rho" in changed and changed <= set(OF_STEPS) and minilow.config.train
    assert all(p is q and p.grad is g for p, (q, g) in zip(model.params(), gradients))
    assert_array_equal(minilow.random.get_state(), random_state)


class Mixed(minilow.Chain):
    def __init__(self):
        learned = Precision(Q.LearnedInteger(8), Q.LearnedInteger(8, "channel"), Q.LearnedInteger(8))
        self.rnn, self.out = L.RNN(None, 6, 2, "gru", precision=learned), L.Linear(None, 3, precision=learned)
        self.alone, self.unused = Q.LearnedInteger(8), Q.LearnedInteger(8)

    def forward(self, x, offset):
        return self.out(self.alone(self.rnn(x)[0][-1] + offset))


def test_every_kind_of_step_is_set_in_a_lazy_model(capsys):
    model, batch = Mixed(), (normal(5, 4, 7), normal(4, 6))
    calibrate(model, [batch])
    quantizers = [link for link in model.links() if isinstance(link, Q.LearnedInteger)]
    assert len(quantizers) == 17 and [q for q in quantizers if q.step is None] == [model.unused]
    rows = error_report(model, batch)
    assert [row["layer"] for row in rows] == [
        "/rnn/cells/0",
        "/rnn/cells/1",
        "/alone",
        "/out",
        "/out/output_quantizer",
    ]
    assert all(25 < row["snr"] < 60 and 25 < row["snr_alone"] < 60 for row in rows)
    assert rows[0]["snr"] == rows[0]["snr_alone"] and rows[0]["input_clipped"] < 0.05


def test_a_layer_behind_a_closure_is_reached():
    layer, x = L.Linear(9, 3, precision=Precision.integer()), normal(8, 9)
    calibrate(Sequential(lambda x: layer(x)), [x], "max")
    assert layer.input_quantizer.step == pytest.approx(abs(x).max() / 127)
    assert "quantize" not in vars(layer.input_quantizer)


def test_an_accumulator_outside_any_layer_is_set_aside_too():
    class Scores(minilow.Link):
        def __init__(self, accumulate):
            self.a, self.b, self.accumulate = Q.LearnedInteger(4), Q.LearnedInteger(4), accumulate

        def forward(self, x):
            return F.matmul(
                x, x, transb=True, precision=Precision(self.a, self.b, accumulate=self.accumulate)
            )

    narrow, wide = Scores(Q.Accumulator(8)), Scores("fast")
    for model in (narrow, wide):
        calibrate(model, [normal(4, 9)])
    assert narrow.a.step > 0 and state(narrow) == state(wide)


def failing():
    yield normal(4, 9)
    raise OSError("the disk is gone")


@pytest.mark.parametrize(
    "batches, error, message",
    [
        (lambda x: [], ValueError, "at least one batch"),
        (lambda x: x, TypeError, r"such as \[x\]"),
        (lambda x: [x, "x"], TypeError, "a batch must be"),
        (lambda x: [(x, np.arange(4))], TypeError, "no labels"),
        (lambda x: [x, x[:, :4]], ValueError, "shape"),
        (lambda x: [x, x + np.inf], ValueError, "/0/input_quantizer must be finite"),
        (lambda x: failing(), OSError, "disk"),
        (lambda x: SerialIterator(x, 2), ValueError, "repeat=False"),
        (lambda x: itertools.cycle([x]), ValueError, "for ever"),
        (lambda x: itertools.repeat(x), ValueError, "for ever"),
    ],
)
def test_a_failure_changes_nothing(batches, error, message):
    model = mlp(Precision.integer())
    calibrate(model, itertools.repeat(5 * normal(4, 9), 2))
    before = state(model)
    with pytest.raises(error, match=message):
        calibrate(model, batches(normal(4, 9)))
    assert state(model) == before


def test_bad_models_and_methods():
    x = normal(4, 9)
    with pytest.raises(ValueError, match="set_precision"):
        calibrate(mlp(None), [x])
    with pytest.raises(ValueError, match="method must be"):
        calibrate(mlp(Precision.integer()), [x], "entropy")
    with pytest.raises(ValueError, match="must be weights"):
        calibrate(Q.LearnedInteger(4, "channel"), [x, 2 * x])
    with pytest.raises(TypeError, match="model must be a Link"):
        calibrate(F.relu, [x])


def test_memory_does_not_grow_with_the_batches():
    peaks = []
    for count in (10, 100):
        tracemalloc.start()
        calibrate(Q.LearnedInteger(8), (normal(30_000, seed=i % 10) for i in range(count)), "max")
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.2 * peaks[0]


def test_on_the_gpu(gpu):
    here, there, x = mlp(Precision.integer(4, 4)), mlp(Precision.integer(4, 4)).to_gpu(), normal(32, 9)
    calibrate(here, [x[:16], x[16:]], "max")
    calibrate(there, [x[:16], cuda.to_gpu(x[16:])], "max")
    assert_allclose(there[4].input_quantizer.step.get(), here[4].input_quantizer.step, rtol=1e-5)
    for ours, theirs in zip(error_report(there, x), error_report(here, x), strict=True):
        assert ours == pytest.approx(theirs, abs=0.01)


def test_the_report_has_the_figures_of_their_definitions(capsys):
    model, floats, x = mlp(Precision.integer(8, 4)), mlp(None), normal(50, 9)
    calibrate(model, [x])
    before = state(model)
    first, last = error_report(model, x)
    hidden, exact = evaluate(Sequential(*floats[:4]), x), evaluate(floats, x)
    codes = np.rint(x / model[0].input_quantizer.step)
    assert first["input_clipped"] == ((codes < -8) | (codes > 7)).mean() > 0
    assert last["snr"] == pytest.approx(decibels(evaluate(model, x), exact), abs=1e-3)
    assert last["snr_alone"] == pytest.approx(decibels(evaluate(model[4], hidden), exact), abs=1e-3)
    lines = capsys.readouterr().out.splitlines()
    assert len(lines) == 3 and lines[2].split()[:5] == ["/2", "Linear", "4", "8", f"{last['snr']:.1f}"]
    assert state(model) == before


def test_the_report_covers_quantisers_outside_links_and_layers_in_floats():
    model = Sequential(L.Linear(4, 4, initialW=np.eye(4, dtype=F32)), Q.Fixed(4, 2), L.BinaryLinear(4, 2))
    plain, fixed, binary = error_report(model, F32([[0.25, 0.5, 1.75, 3.75]]))
    assert (plain["snr"], plain["input_bits"], plain["input_clipped"]) == (math.inf, 32, None)
    assert (fixed["kind"], fixed["input_clipped"], fixed["weight_bits"]) == ("Fixed", 0.25, None)
    assert fixed["snr"] == pytest.approx(10 * math.log10(17.4375 / 4))
    assert binary["weight_bits"] == 1 and math.isfinite(binary["snr"])


def test_the_report_needs_steps():
    with pytest.raises(RuntimeError, match="calibrate"):
        error_report(mlp(Precision.integer()), normal(4, 9))


@pytest.mark.parametrize("options", [{}, {"asymmetric": True}, {"power_of_two": True}, {"signed": False}])
def test_a_layer_that_saw_only_zeros_freezes_and_starts_in_training(options):
    model = Sequential(L.Linear(4, 4, initialW=np.eye(4)), F.relu, L.Linear(4, 2, initialW=1))
    minilow.set_precision(model, Precision(Q.LearnedInteger(8, **options), Precision.integer().weight))
    model[0].input_quantizer, x = Q.LearnedInteger(8), abs(normal(20, 4))
    minilow.calibrate(model, [-x])
    minilow.serializers.save_npz(file := io.BytesIO(), model)
    minilow.serializers.load_npz(file, model)
    frozen = minilow.inference.freeze(model, -x)
    for inputs in (-x, x):
        np.testing.assert_array_equal(frozen(inputs), evaluate(model, inputs))
    np.testing.assert_allclose(frozen(x)[:, 0], x.sum(axis=1), atol=0.1)
    model(x / 10)
    assert model[2].input_quantizer.step < x.max() / 10 / 100
