"""The learned step: its formula, its start, its training and its state."""

import io

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import minilow
from minilow import Precision, Variable, cuda, optimizer_hooks, optimizers, serializers
from minilow import functions as F
from minilow import links as L
from minilow import quantizers as Q

F32 = np.float32


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(F32)


def evaluate(model, x):
    with minilow.using_config("train", False):
        return model(x).array


def squared_error(x, step, zero, low, high):
    return ((step * (np.rint(x / step + zero).clip(low, high) - zero) - x) ** 2).sum(axis=-1)


@pytest.mark.parametrize("scaling", ["tensor", "channel"])
@pytest.mark.parametrize("options", [{}, {"narrow": True}, {"asymmetric": True}, {"power_of_two": True}])
@pytest.mark.parametrize("order", "CF")
def test_values_and_gradients_follow_the_formula(scaling, options, order):
    quantizer, g = Q.LearnedInteger(3, scaling, **options), normal(4, 5, 300, seed=1)
    y = quantizer(x := Variable(np.asarray(normal(4, 5, 300) + 1, order=order)))
    y.grad = g.copy()
    y.backward()
    s, (low, high) = quantizer.step.reshape(-1, 1, 1), (-3 if "narrow" in options else -4, 3)
    z = quantizer.zero_point.reshape(-1, 1, 1).astype(F32) if "asymmetric" in options else 0
    v = x.array / s + z
    n, inside = np.rint(v).clip(low, high), (low <= v) & (v <= high)
    assert (
        quantizer.span == (low, high) and 0.5 < inside.mean() < 1 and np.any(z) == ("asymmetric" in options)
    )
    assert (np.frexp(s)[0] == 0.5).all() == ("power_of_two" in options)
    assert_array_equal(y.array, s * (n - z))
    assert_array_equal(x.grad, g * inside)
    assert_array_equal(y.grad, g)
    of_log_step = (g * s * np.where(inside, n - v, n - z)).reshape(len(s), -1).sum(axis=1)
    assert_allclose(quantizer.rho.grad, of_log_step, rtol=1e-4, atol=1e-4)


def test_ties_ends_and_nan():
    quantizer = Q.LearnedInteger(3, signed=False)
    quantizer.step = 0.5
    y = quantizer(x := Variable(F32([0, 0.25, 0.75, 3.5, 3.6, -0.1, np.inf, np.nan])))
    y.grad = np.ones(8, F32)
    y.backward()
    assert_array_equal(y.array, [0, 0, 1, 3.5, 3.5, 0, 3.5, np.nan])
    assert x.grad.tolist() == [1, 1, 1, 1, 0, 0, 0, 0] and np.isnan(quantizer.rho.grad)


def test_a_layer_gives_the_gradients_of_the_quantisers_alone():
    layer, x = L.Convolution2D(3, 4, 3, precision=Precision.integer(3, 4)), Variable(normal(2, 3, 6, 5))
    found = []
    for run in (
        layer,
        lambda x: F.convolution_2d(layer.input_quantizer(x), layer.weight_quantizer(layer.W), layer.b),
    ):
        y = run(x)
        found.append([y, *minilow.grad([y], [x, *layer.params()], [normal(*y.shape, seed=1)])])
    for ours, theirs in zip(*found):
        assert_allclose(ours.array, theirs.array, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("bits", [2, 4, 8])
@pytest.mark.parametrize(
    "shape, scaling", [((1, 999), "tensor"), ((1, 30_000), "tensor"), ((9, 50), "channel")]
)
def test_it_starts_near_the_least_squared_error(bits, shape, scaling):
    quantizer, x = Q.LearnedInteger(bits, scaling), 1e-3 * normal(*shape) ** 3
    error = ((quantizer(x).array - x) ** 2).sum()
    widest = abs(x).max(axis=1, keepdims=True) / quantizer.span[1]
    trials = [squared_error(x, widest * F32(k), 0, *quantizer.span) for k in np.linspace(0.01, 1, 200)]
    assert error <= 1.03 * np.min(trials, axis=0).sum()


def test_an_asymmetric_start_is_near_the_best_pair():
    x = np.maximum(normal(3000), -0.4) ** 3 - 0.5
    quantizer = Q.LearnedInteger(4, signed=False, asymmetric=True)
    error, steps = ((quantizer(x).array - x) ** 2).sum(), np.geomspace(0.05, 4, 200)[:, None]
    assert error <= 1.05 * min(squared_error(x, steps, zero, 0, 15).min() for zero in range(16))
    assert quantizer(0 * x).array.tolist() == [0] * 3000


@pytest.mark.parametrize("x, span", [(abs(normal(9)), (0, 15)), (normal(9), (-8, 7))])
def test_the_first_usable_batch_decides_once(x, span):
    quantizer = Q.LearnedInteger(4)
    for unusable in (0 * x, x[:0], F32([1, np.nan]), F32([1, np.inf])):
        quantizer(unusable)
        assert (quantizer.step, quantizer.signed, quantizer.initialized) == (None, None, False)
    quantizer(x)
    step = float(quantizer.step)
    quantizer(100 * x)
    assert (quantizer.step, quantizer.span, quantizer.signed) == (step, span, span[0] < 0)


def test_a_batch_that_tells_nothing_of_the_step_is_passed_over():
    quantizer = Q.LearnedInteger(4, signed=False)
    assert not quantizer(F32([-1, -2])).array.any()
    with pytest.raises(TypeError, match="x must be float"):
        quantizer(np.arange(3))
    assert quantizer.step is None
    assert quantizer(F32([-1e9, 30])).array.tolist() == [0, 30]


def test_a_channel_of_zeros_can_grow_like_the_others():
    quantizer = Q.LearnedInteger(8, "channel")
    quantizer(normal(3, 9) * F32([[1], [0], [1]]))
    assert quantizer.step[1] == pytest.approx(quantizer.step.max(), rel=0.1)


def test_a_step_that_is_set_is_exact_and_stays():
    quantizer, steps = Q.LearnedInteger(4, "channel"), np.exp(20 * normal(500))
    quantizer.step = steps
    quantizer(abs(normal(500, 3)))
    assert_array_equal(quantizer.step, steps)
    assert quantizer.signed is False
    quantizer = Q.LearnedInteger(4, "channel", asymmetric=True)
    quantizer.step = 0.25
    assert evaluate(quantizer, F32([[-1], [0.3]])).tolist() == [[-1], [0.25]]
    assert quantizer(F32([[-3], [3]])).array.tolist() == [[-3], [3]]
    assert quantizer.step.tolist() == [0.25, 0.25]


@pytest.mark.parametrize("value", [0, -1, np.nan, np.inf, [1, 2], [], "1", None])
def test_bad_steps_are_refused(value):
    quantizer = Q.LearnedInteger(4)
    with pytest.raises((ValueError, TypeError), match="^step must"):
        quantizer.step = value
    assert quantizer.step is None


def test_channels_must_be_a_weight_s():
    quantizer, layer = Q.LearnedInteger(4, "channel"), L.Linear(3, 2, precision=Precision.integer())
    quantizer(normal(3, 4))
    with pytest.raises(ValueError, match=r"x must have shape \(3, ...\)"):
        quantizer(normal(4, 3))
    with pytest.raises(ValueError, match="the input must have scaling='tensor'"):
        layer.precision = Precision(input=quantizer)
    assert layer.input_quantizer is layer.precision.input and layer.weight_quantizer.bits == 8


def test_evaluation_starts_weights_and_refuses_inputs(capsys):
    model, x = minilow.Sequential(L.Linear(None, 4, precision=Precision.integer())), normal(5, 9)
    minilow.summary(model, x)
    assert "Linear" in capsys.readouterr().out
    with pytest.raises(RuntimeError, match="calibrate"):
        evaluate(model, x)
    assert model[0].input_quantizer.step is None
    model[0].quantize_input = False
    assert_allclose(evaluate(model, x), x @ model[0].W.array.T, atol=0.03)


@pytest.mark.parametrize("bits", [2, 4, 8])
@pytest.mark.parametrize(
    "make", [lambda: optimizers.Adam(1e-2), lambda: optimizers.SGD(0.5)], ids=["Adam", "SGD"]
)
def test_training_mends_a_step_that_clips(bits, make):
    quantizer, x = Q.LearnedInteger(bits), normal(500)
    least, optimizer = ((quantizer(x).array - x) ** 2).mean(), make().setup(quantizer)
    quantizer.step = quantizer.step / 4
    for _ in range(300):
        optimizer.update(lambda: F.mean_squared_error(quantizer(x), x))
    assert ((quantizer(x).array - x) ** 2).mean() < 1.2 * least + 0.01


def test_weight_decay_and_wild_updates_leave_a_usable_step():
    quantizer, x = Q.LearnedInteger(8), 1e-3 * normal(500)
    optimizer = optimizers.Adam(1e-2).setup(quantizer)
    optimizer.add_hook(optimizer_hooks.WeightDecay(0.1))
    quantizer(x)
    start = quantizer.step
    for _ in range(200):
        optimizer.update(lambda: F.mean_squared_error(quantizer(x), x))
    assert 0.7 < quantizer.step / start < 1.42
    for quantizer.rho.array[0] in (-1e6, 1e6):
        assert 0 < quantizer.step < np.inf and np.isfinite(quantizer(x).array).all()


class Net(minilow.Chain):
    def __init__(self):
        precision = Precision(
            Q.LearnedInteger(4, asymmetric=True),
            Q.LearnedInteger(4, "channel", asymmetric=True, power_of_two=True),
            Q.LearnedInteger(6),
        )
        self.rnn = L.RNN(None, 6, 1, "lstm", precision=precision)
        self.out = L.Linear(None, 3, precision=Precision.integer(4, 4, gradient_bits=8))

    def forward(self, x):
        return self.out(F.relu(self.rnn(x)[0][-1]))


def train(optimizer, steps):
    for _ in range(steps):
        optimizer.update(lambda: F.softmax_cross_entropy(optimizer.target(normal(4, 3, 5)), np.arange(3)))


def reloaded(source, target):
    serializers.save_npz(file := io.BytesIO(), source)
    serializers.load_npz(io.BytesIO(file.getvalue()), target)
    return target


def test_training_resumes_in_a_fresh_lazy_model():
    first = optimizers.Adam(1e-2).setup(reloaded(Net(), Net()))
    train(first, 3)
    second = optimizers.Adam(1e-2).setup(reloaded(first.target, Net()))
    reloaded(first, second)
    for optimizer in (first, second):
        minilow.random.seed(0)
        train(optimizer, 3)
    ours, theirs = (serializers.collect(optimizer.target.serialize) for optimizer in (first, second))
    assert (
        sum(name.endswith("rho") for name in ours) == 8 and second.target.out.input_quantizer.signed is False
    )
    for name, value in ours.items():
        assert_array_equal(theirs[name], value, err_msg=name)
        assert not name.endswith("initialized") or value


def test_copies_keep_or_forget_the_start():
    quantizer = Q.LearnedInteger(4, "channel", asymmetric=True)
    quantizer(abs(normal(3, 9)))
    fresh = quantizer.copy("init")
    assert (fresh.step, fresh.signed) == (None, None)
    fresh.copyparams(quantizer)
    for twin in (fresh, quantizer.copy("copy"), quantizer.copy("share")):
        assert_array_equal(twin(normal(3, 9)).array, quantizer(normal(3, 9)).array)


@pytest.mark.parametrize("power_of_two", [False, True])
def test_both_devices_give_the_same_bits(gpu, power_of_two):
    here, x = Q.LearnedInteger(8, "channel", asymmetric=True, power_of_two=power_of_two), normal(200, 30)
    there = here.copy("copy").to_gpu()
    for quantizer, array in ((here, x), (there, cuda.to_gpu(x))):
        quantizer(array)
        quantizer.rho.array += quantizer.xp.asarray(normal(200))
    assert_array_equal(there.step.get(), here.step)
    assert_array_equal(there(cuda.to_gpu(x)).array.get(), here(x).array)


def test_a_file_cannot_overrule_a_sign_that_was_given():
    saved, target = Q.LearnedInteger(4), Q.LearnedInteger(4, signed=True)
    saved(abs(normal(9)))
    with pytest.raises(ValueError, match="must have signed=True, got False"):
        reloaded(saved, target)
    assert target.span == (-8, 7) and target.step is None
    assert reloaded(saved, Q.LearnedInteger(4, signed=False)).step == saved.step


@pytest.mark.parametrize("slot", ["grad_output", "grad_input", "grad_weight", "grad_sums"])
def test_a_layer_refuses_a_step_that_it_would_not_train_or_save(slot):
    with pytest.raises(ValueError, match=f"{slot} cannot learn a step"):
        L.Linear(3, 2, precision=Precision(**{slot: Q.LearnedInteger(8)}))


def test_a_recurrent_layer_starts_from_all_the_time_steps():
    minilow.random.seed(0)
    layer, alone, x = L.RNN(4, 8, precision=Precision.integer()), Q.LearnedInteger(8), normal(10, 3, 4)
    x[0] = 0.1, 0, 0, 0  # a token that opens every sequence
    y, _ = layer(x)
    alone(x)
    (cell,) = layer.cells
    assert cell.input_quantizer.signed and cell.input_quantizer.step == alone.step
    assert_allclose(127 * cell.hidden_input_quantizer.step, abs(y.array).max(), rtol=0.1)


@pytest.mark.parametrize("calibrated", [False, True])
def test_weights_that_start_from_zero_can_grow(calibrated):
    layer, x, W = L.Linear(5, 4, initialW=0, precision=Precision.integer()), normal(64, 5), normal(4, 5) / 5
    if calibrated:
        minilow.calibrate(layer, [x])
        assert not minilow.inference.freeze(layer, x)(x).any()
    optimizer = optimizers.Adam(1e-2).setup(layer)
    for _ in range(100):
        optimizer.update(lambda: F.mean_squared_error(layer(x), x @ W.T))
    assert_allclose(layer.W.array, W, atol=0.02)


def test_a_layer_given_one_step_for_its_channels_can_resume():
    first, second = (L.Linear(None, 4, precision=Precision.integer()) for _ in range(2))
    first.weight_quantizer.step = second.weight_quantizer.step = 0.01
    y = first(x := normal(3, 5))
    assert_array_equal(evaluate(reloaded(first, second), x), y.array)


@pytest.mark.parametrize("asymmetric", [False, True])
@pytest.mark.parametrize("start", ["call", "calibrate", "load"])
def test_a_guessed_sign_follows_the_training_data(start, asymmetric):
    def make():
        precision = Precision(Q.LearnedInteger(8, asymmetric=asymmetric))
        return L.Linear(8, 8, nobias=True, initialW=np.eye(8), precision=precision)

    layer, x = make(), normal(50, 8)
    if start == "calibrate":
        minilow.calibrate(layer, [np.ones_like(x)])
    else:
        layer(np.ones_like(x))
    if start == "load":
        minilow.serializers.save_npz(file := io.BytesIO(), layer)
        minilow.serializers.load_npz(file, layer := make())
    with minilow.using_config("train", False):
        assert layer(x).array.min() == 0 and layer.input_quantizer.signed is False
    np.testing.assert_allclose(layer(x).array, x, atol=0.1)
    layer(abs(x))
    assert layer.input_quantizer.signed is True


def test_a_sign_that_was_given_stays_and_so_does_one_that_cuts_nothing_off():
    given, guessed, x = Q.LearnedInteger(4, signed=False), Q.LearnedInteger(4), abs(normal(50))
    given(x), given(-x), guessed(x)
    guessed(x - 0.4 * guessed.step - x.min()), guessed(F32([-1, np.nan])), guessed(F32([-np.inf]))
    assert (given.signed, guessed.signed) == (False, False)


@pytest.mark.parametrize("hold", [lambda q: setattr(q, "step", 0.5), lambda q: q.disable_update()])
def test_a_step_that_was_assigned_or_is_held_outlasts_the_sign(hold):
    (quantizer := Q.LearnedInteger(4))(F32([7.5, 0.5]))
    hold(quantizer)
    step = quantizer.step
    assert quantizer(F32([-100])).item() == -8 * step and quantizer.step == step


def test_the_sign_may_change_between_two_uses_in_one_graph():
    quantizer, x = Q.LearnedInteger(8), Variable(normal(20))
    (F.sum(quantizer(abs(x))) + F.sum(quantizer(x))).backward()
    assert quantizer.signed and np.median(abs(x.grad - 1 - np.sign(x.array))) == 0


def test_a_recurrent_layers_sign_follows_a_late_time_step():
    rnn, x = L.RNN(4, 3, precision=Precision.integer()), abs(normal(5, 2, 4))
    rnn(x)
    x[-1] *= -1
    F.sum(rnn(x)[0]).backward()
    assert rnn.cells[0].input_quantizer.signed is True


def test_on_a_gpu_the_sign_follows_within_32_calls_and_waits_once(gpu):
    quantizer, x = Q.LearnedInteger(8).to_gpu(), gpu.xp.asarray(normal(50))
    quantizer(abs(x))
    with gpu.no_sync():
        for _ in range(30):
            quantizer(x)
    np.testing.assert_allclose(minilow.cuda.to_cpu(quantizer(x).array), normal(50), atol=0.1)


@pytest.mark.parametrize(("scaling", "count"), [("tensor", 1), ("channel", 3)])
def test_a_direct_write_changes_the_step_at_once(scaling, count):
    quantizer, x = Q.LearnedInteger(8, scaling), np.full((3, 2), 3, np.float32)
    quantizer.step = np.ones(count)
    assert_array_equal(quantizer(x).array, x)
    quantizer.step[...] = 7  # which is a copy
    assert_array_equal(quantizer(x).array, x)
    quantizer.exponent[...] = 2
    assert_array_equal(quantizer(x).array, x + 1)
    quantizer.rho.array[...] = np.log(1.25)
    assert_array_equal(quantizer(x).array, x + 2)


def test_one_step_has_the_bits_that_it_has_among_several():
    rhos = F32([*(3 * normal(300)), -np.inf, -1e3, 1e3, np.inf, np.nan])
    one, several = Q.LearnedInteger(8), Q.LearnedInteger(8, "channel")
    for start in (2.0**-126, 0.01, 2.0**127):
        one.step, several.step = start, np.full(len(rhos), start)
        several.rho.array[...] = rhos
        for rho, expected in zip(rhos, several.step):
            one.rho.array[...] = rho
            assert_array_equal(one.step, expected)
