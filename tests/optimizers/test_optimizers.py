import copy
import io

import numpy as np
import pytest

import minilow
import minilow.functions as F
import minilow.links as L
from minilow import optimizers as O
from minilow import serializers
from minilow.optimizer_hooks import GradientClipping, WeightDecay

PLAIN = [O.SGD, O.MomentumSGD, O.RMSprop, O.Adam, O.AdamW]
DTYPES = [np.float16, np.float32, np.float64]


def holder(values, dtype=np.float32, binary=False):
    link = minilow.Link()
    link.W = minilow.Parameter(np.array(values, dtype))
    link.W.is_binary_weight = binary
    return link


def step(optimizer, gradient):
    W = optimizer.target.W
    W.grad = np.array(gradient, W.dtype)
    optimizer.update()
    return W.array


def total(x):
    return x.reshape(1, -1) @ np.ones((x.size, 1), x.dtype)


@pytest.mark.parametrize("dtype, tol", [(np.float16, 5e-3), (np.float32, 1e-6), (np.float64, 1e-13)])
@pytest.mark.parametrize("kind", PLAIN)
def test_formulas(kind, dtype, tol):
    rng = np.random.default_rng(0)
    options = {"alpha": 0.1, "eps": 0.01, "eta": 0.5, "weight_decay_rate": 0.1}
    optimizer = kind(**options) if issubclass(kind, O.Adam) else kind(lr=0.1)
    link = holder(rng.normal(size=(3, 5)), dtype)
    link.W.array = link.W.array.T
    optimizer.setup(link)
    p, m, v = link.W.array.astype(float), 0, 0
    for t in range(1, 6):
        g = rng.normal(size=p.shape).astype(dtype).astype(float)
        if kind is O.SGD:
            p = p - 0.1 * g
        elif kind is O.MomentumSGD:
            v = 0.9 * v - 0.1 * g
            p = p + v
        elif kind is O.RMSprop:
            v = 0.99 * v + 0.01 * g * g
            p = p - 0.1 * g / (v**0.5 + 1e-8)
        else:
            m, v = 0.9 * m + 0.1 * g, 0.999 * v + 0.001 * g * g
            p = p - 0.5 * (0.1 * (1 - 0.999**t) ** 0.5 / (1 - 0.9**t) * m / (v**0.5 + 0.01) + 0.1 * p)
        np.testing.assert_allclose(step(optimizer, g), p, atol=tol)
    assert link.W.dtype == dtype and optimizer.t == link.W.update_rule.t == 5


def test_rmsprop_with_eps_inside_the_root():
    optimizer = O.RMSprop(lr=1, alpha=0.75, eps=5).setup(holder([0, 0]))
    optimizer.eps_inside_sqrt = True
    np.testing.assert_allclose(step(optimizer, [4, 0]), [-4 / 3, 0], rtol=1e-6)
    for options in ({"alpha": 1.5}, {"eps": -1}, {"eps_inside_sqrt": "yes"}):
        with pytest.raises(ValueError, match=next(iter(options))):
            O.RMSprop(**options)


@pytest.mark.parametrize("kind", PLAIN)
def test_bounds_and_zero_dimensions(kind):
    link = holder([0.9, -0.9, 0.0])
    link.W.bounds = (-1, 1)
    link.s = minilow.Parameter(np.array(1, np.float32))
    link.s.grad = np.array(1, np.float32)
    assert step(kind(1.0).setup(link), [-5, 5, 0]).tolist() == [1, -1, 0]
    assert link.s.item() == pytest.approx(-9 if kind is O.RMSprop else 0, abs=1e-5)


def test_float16_adam_survives_zero_and_tiny_gradients():
    link = holder([0, 0], np.float16)
    np.testing.assert_allclose(step(O.Adam().setup(link), [0, 1e-4]), [0, -1e-3], rtol=1e-2)
    assert link.W.update_rule.state["v"].dtype == np.float32


def test_late_parameters_have_their_own_step_count():
    link = holder([0.0])
    link.lazy = minilow.Parameter(0.0)
    optimizer = O.Adam().setup(link)
    step(optimizer, [1])
    link.lazy.initialize((1,))
    link.added = minilow.Parameter(np.zeros(1, np.float32))
    optimizer.update(lambda: link.lazy + link.added)
    np.testing.assert_allclose([link.lazy.item(), link.added.item()], -1e-3, rtol=1e-5)
    assert (link.W.update_rule.t, link.lazy.update_rule.t) == (2, 1)


def test_disabled_parameters_stay():
    link = holder([1.0])
    optimizer = O.SGD(1).setup(link)
    link.W.update_rule.enabled = False
    assert step(optimizer, [1]) == 1
    link.W.update_rule.enabled = True
    link.disable_update()
    assert step(optimizer, [1]) == 1
    link.enable_update()
    assert step(optimizer, [1]) == 0


def test_hyperparameters():
    link = holder([0.0])
    optimizer = O.SGD().setup(link)
    optimizer.lr = 2
    assert optimizer.hyperparam.lr == 2 and step(optimizer, [1]) == -2
    link.W.update_rule.hyperparam.lr = 1
    assert optimizer.lr == 2 and step(optimizer, [1]) == -3
    twin = copy.deepcopy(optimizer)
    assert step(twin, [1]) == -4 and link.W.array == -3


def test_two_optimisers_on_one_parameter_keep_their_own_state():
    link = holder([0.0])
    first, second = O.MomentumSGD(1, 0.5).setup(link), O.SGD(10).setup(link)
    assert [step(optimizer, [1]).item() for optimizer in (first, second, first)] == [-1, -11, -12.5]


@pytest.mark.parametrize(
    "call, error, words",
    [
        (lambda: O.SGD().setup(minilow.Link()), ValueError, "has none"),
        (lambda: O.SGD().setup([]), TypeError, "Link"),
        (lambda: O.SGD().update(), RuntimeError, "setup"),
        (lambda: O.SGD(-1), ValueError, "lr"),
        (lambda: O.Adam(beta2=1), ValueError, "beta2"),
        (lambda: O.Adam(amsgrad=True), ValueError, "amsgrad"),
        (lambda: setattr(O.Adam(), "lr", 1), AttributeError, "alpha"),
        (lambda: setattr(O.Bop(), "lr", 1), AttributeError, "alpha"),
        (lambda: setattr(O.Adam(), "alpha", float("nan")), ValueError, "alpha"),
        (lambda: O.SGD().setup(holder([1])).update(lambda: 1.0), TypeError, "Variable"),
        (lambda: O.SGD().loss_scaling(scale=0), ValueError, "scale"),
        (lambda: O.SGD().remove_hook("x"), KeyError, "no hook"),
        (lambda: O.Bop().setup(holder([1])), ValueError, "binary"),
        (lambda: O.Bop(others=O.Adam), TypeError, "others"),
        (lambda: GradientClipping(0), ValueError, "threshold"),
    ],
)
def test_bad_input(call, error, words):
    with pytest.raises(error, match=words):
        call()


def test_hooks():
    link = holder([2.0])
    optimizer = O.SGD(1).setup(link)
    seen = []
    optimizer.add_hook(WeightDecay(0.5))
    optimizer.add_hook(lambda o: seen.append(o.target.W.item()), "after", timing="post")
    with pytest.raises(KeyError, match="already"):
        optimizer.add_hook(WeightDecay(0.1))
    optimizer.update()  # no gradient counts as zeros
    optimizer.remove_hook("WeightDecay")
    step(optimizer, [0])
    link.W.update_rule.add_hook(WeightDecay(1))
    step(optimizer, [0])
    assert seen == [1, 1, 0]


@pytest.mark.parametrize(
    "dtype, size, expected",
    [
        (np.float32, 1, 0.2),
        (np.float32, 0.1, 0.1),
        (np.float32, 0, 0),
        (np.float32, 1e30, 0.2),
        (np.float16, 1e4, 0.2),
    ],
)
def test_gradient_clipping(dtype, size, expected):
    optimizer = O.SGD(1).setup(holder([0, 0], dtype))
    optimizer.add_hook(GradientClipping(1))
    np.testing.assert_allclose(
        step(optimizer, [3 * size, 4 * size]), [-3 * expected, -4 * expected], rtol=1e-3
    )


@pytest.mark.parametrize("manual", [False, True])
@pytest.mark.parametrize("kind", PLAIN)
def test_a_static_scale_changes_nothing_in_float32(kind, manual):
    results = []
    for scale in (None, 1024):
        link = holder([1, -2])
        optimizer = kind().setup(link)
        optimizer.add_hook(WeightDecay(0.1))
        optimizer.add_hook(GradientClipping(3))
        if scale and not manual:
            optimizer.loss_scaling(scale=scale)
        for _ in range(3):
            if manual:
                link.cleargrads()
                total(link.W**2).backward(loss_scale=scale)
                optimizer.update()
            else:
                optimizer.update(lambda W: total(W**2), link.W)
        results.append(link.W.array)
    np.testing.assert_array_equal(*results)


def test_scaling_rescues_a_float16_gradient():
    link = holder([0], np.float16)
    optimizer = O.SGD(1e4).setup(link)
    optimizer.loss_scaling(scale=2**14)
    array = link.W.array
    optimizer.update(lambda: link.W * 1e-4 * 1e-4)
    assert link.W.array is array and link.W.grad.dtype == np.float16
    np.testing.assert_allclose(array, [-1e-4], rtol=1e-2)


def test_dynamic_scaling_skips_overflows_and_is_saved():
    def make():
        optimizer = O.Adam().setup(holder([0], np.float16))
        optimizer.loss_scaling(interval=3)
        return optimizer

    def run(optimizer, steps):
        for _ in range(steps):
            optimizer.update(lambda: optimizer.target.W * 10000)
            yield optimizer.loss_scale, optimizer.target.W.update_rule.t

    first, second = make(), make()
    assert list(run(first, 5)) == [(2, 1), (4, 2), (8, 3), (4, 3), (4, 4)]
    file = io.BytesIO()
    serializers.save_npz(file, first)
    serializers.load_npz(file, second)
    assert list(run(first, 3)) == list(run(second, 3)) == [(4, 5), (8, 6), (4, 6)]
    assert np.isfinite(first.target.W.array).all()


@pytest.mark.parametrize("dtype", DTYPES)
def test_bop_flips(dtype):
    optimizer = O.Bop(threshold=0.5, gamma=1).setup(holder([1, -1, 1, -1], dtype, binary=True))
    assert step(optimizer, [1, 1, -1, -1]).tolist() == [-1, -1, 1, 1]
    assert step(optimizer, [0, 0, 0, 0]).tolist() == [-1, -1, 1, 1]
    assert step(optimizer, [-0.5, -0.5, 0.5, 0.5]).tolist() == [-1, -1, 1, 1]


def test_bop_makes_signs_and_averages():
    optimizer = O.Bop(threshold=0.6, gamma=0.5).setup(holder([0.01, -0.02, -0.0], binary=True))
    assert step(optimizer, [1, 1, 0]).tolist() == [1, -1, 1]
    assert step(optimizer, [1, 1, 0]).tolist() == [-1, -1, 1]


def test_a_wrapper_and_its_inner_optimiser_are_one():
    link = holder([1], binary=True)
    link.b = minilow.Parameter(np.ones(1, np.float32))
    inner = O.SGD(1)
    inner.add_hook(WeightDecay(0.5))
    optimizer = O.Bop(others=inner).setup(link)
    optimizer.lr = 0.5
    optimizer.update()
    optimizer.new_epoch()
    assert (link.b.item(), inner.lr, inner.t, inner.epoch, optimizer.gamma) == (0.75, 0.5, 1, 1, 1e-4)


def test_bop_does_not_hide_a_nan():
    link = holder([np.nan, 0.5, 0.5], binary=True)
    link.W.grad = np.float32([0, np.nan, 0])
    O.Bop().setup(link).update()
    np.testing.assert_array_equal(link.W.array, [np.nan, np.nan, 1])


@pytest.mark.parametrize("freeze", ["disable_update", "rule", "requires_grad"])
def test_a_frozen_layer_neither_moves_nor_counts_in_the_clipping(freeze):
    model = minilow.Sequential(L.Linear(1, 1, True, 1e-3), L.Linear(1, 1, True, 1e3))
    optimizer = O.SGD(1).setup(model)
    optimizer.add_hook(GradientClipping(1))
    optimizer.add_hook(WeightDecay(1e-7))
    if freeze == "disable_update":
        model[0].disable_update()
    elif freeze == "rule":
        model[0].W.update_rule.enabled = False
    else:
        model[0].W.requires_grad = False
    optimizer.update(lambda: F.sum(model(np.float32([[5000]]))))
    assert model[0].W.item() == np.float32(1e-3) and model[1].W.item() == pytest.approx(999, abs=1e-3)


def test_a_loss_without_a_graph_is_refused():
    layer, x = L.Linear(1, 1), np.ones((1, 1), np.float32)
    optimizer, kept = O.SGD(1).setup(layer), F.sum(layer(x))
    with minilow.no_backprop_mode():
        with pytest.raises(RuntimeError, match="no graph.*no_backprop_mode"):
            optimizer.update(lambda: F.sum(layer(x)))
        with pytest.raises(RuntimeError, match="no graph.*no_backprop_mode"):
            F.sum(layer(x)).backward()
        assert optimizer.t == 0
        optimizer.update(lambda: kept)
    assert layer.b.item() == -1


def _replace_quantizer(model):
    model.first.input_quantizer = minilow.quantizers.Sign()


@pytest.mark.parametrize(
    "change",
    [
        lambda model: setattr(model.first, "b", None),
        lambda model: setattr(model.first, "b", minilow.Parameter(np.ones(2, np.float32))),
        lambda model: setattr(model.first, "precision", None),
        lambda model: setattr(model, "rest", None),
        lambda model: delattr(model, "rest"),
        lambda model: model.rest.append(minilow.links.Linear(2, 2)),
        lambda model: model.rest.__delitem__(0),
        _replace_quantizer,
    ],
)
def test_an_update_treats_the_parameters_that_the_model_has_now(change):
    learned = minilow.Precision(minilow.quantizers.LearnedInteger(4))
    model = minilow.Chain(first=minilow.links.Linear(2, 2, precision=learned))
    model.rest = minilow.Sequential(minilow.links.Linear(2, 2))
    optimizer, treated = minilow.optimizers.SGD().setup(model), []

    def note(rule, param):
        treated.append(id(param))

    note.call_for_each_param = True
    optimizer.add_hook(note)
    for step in range(3):
        if step == 2:
            change(model)
        treated.clear()
        optimizer.update(lambda: model.first(np.eye(2, dtype=np.float32)).sum())
        assert treated == [id(param) for param in model.params()]
