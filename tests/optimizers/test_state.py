"""Optimiser state survives float16, loaded or edited weights, and quantisers that are switched."""

import io

import numpy as np
import pytest

import minilow
import minilow.functions as F
import minilow.links as L
import minilow.quantizers as Q
from minilow import Precision, cuda
from minilow import optimizers as O
from minilow.serializers import collect, load_npz, save_npz


class OwnRule(minilow.UpdateRule):
    def init_state(self, param):
        self.state["v"] = param.xp.zeros_like(param.array)

    def update_core(self, param):
        self.state["v"][...] = self.hyperparam.lr * param.grad
        param.array = param.array - self.state["v"]


class Own(minilow.GradientMethod):
    def __init__(self, lr):
        super().__init__(lr=lr)

    def create_update_rule(self):
        return OwnRule(self.hyperparam)


def scaled(optimizer):
    optimizer.loss_scaling(scale=64)
    return optimizer


KINDS = {
    "sgd": O.SGD,
    "momentum": lambda rate: O.MomentumSGD(rate, 0),
    "adam": O.Adam,
    "own": Own,
    "scaled": lambda rate: scaled(Own(rate)),
    "bop": lambda rate: O.Bop(others=O.Adam(rate)),
    "bfp": lambda rate: O.BFPOptimizer(O.SGD(rate), 10, 22, rounding="rne"),
    "bop around bfp": lambda rate: O.Bop(others=O.BFPOptimizer(Own(rate), 10, 22, rounding="rne")),
}


def holder(dtype):
    model = minilow.Chain(binary=L.BinaryLinear(1, 1))
    model.W = minilow.Parameter(np.full(2, 0.75, dtype))
    return model


def descend(optimizer, steps=1):
    for _ in range(steps):
        optimizer.update(lambda: F.sum(optimizer.target.W))
    return cuda.to_cpu(optimizer.target.W.array).tolist()


def saved(obj):
    save_npz(file := io.BytesIO(), obj)
    return file


def stop(optimizer):
    setattr(optimizer, "alpha" if hasattr(optimizer, "alpha") else "lr", 0)


@pytest.mark.parametrize("kind", KINDS)
def test_small_float16_steps_add_up(kind):
    optimizer = KINDS[kind](1e-4).setup(model := holder(np.float16))
    array = model.W.array
    np.testing.assert_allclose(descend(optimizer, 1000), 0.65, atol=1e-3)
    assert model.W.array is array and model.W.grad.dtype == np.float16


def test_a_rule_alone_keeps_and_saves_the_copy():
    first, second = holder(np.float16).W, holder(np.float16).W
    rules = [O.SGD(1e-4).create_update_rule() for _ in range(2)]
    first.grad = second.grad = np.ones(2, np.float16)
    for _ in range(2):
        rules[0].update(first)
    load_npz(saved(rules[0]), rules[1])
    rules[1].update(second)
    assert (first.array == 0.75).all() and (second.array < 0.75).all()


@pytest.mark.parametrize("optimiser_first", [False, True])
@pytest.mark.parametrize("kind", KINDS)
def test_the_copy_is_saved(kind, optimiser_first, device):
    first = KINDS[kind](1e-4).setup(holder(np.float16).to_device(device))
    second = KINDS[kind](1e-4).setup(holder(np.float16).to_device(device))
    descend(first, 7)
    descend(second, 1)
    for source, target in [(first.target, second.target), (first, second)][:: -1 if optimiser_first else 1]:
        load_npz(saved(source), target)
    assert [descend(first) for _ in range(6)] == [descend(second) for _ in range(6)]
    np.testing.assert_equal(collect(first.serialize), collect(second.serialize))


CHANGES = {
    "load": lambda model, source: load_npz(saved(source), model),
    "copyparams": lambda model, source: model.copyparams(source),
    "edit": lambda model, source: model.W.array.fill(0.75),
    "assign": lambda model, source: setattr(model.W, "array", source.W.array),
}


@pytest.mark.parametrize("rate", [0.5, 2.0**-10])
@pytest.mark.parametrize("dtype", [np.float16, np.float32])
@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("kind", KINDS)
def test_new_weights_replace_every_copy(kind, change, dtype, rate):
    optimizer = KINDS[kind](rate).setup(model := holder(dtype))
    assert descend(optimizer) != [0.75, 0.75]
    CHANGES[change](model, holder(dtype))
    load_npz(saved(optimizer), optimizer)
    stop(optimizer)
    assert descend(optimizer) == [0.75, 0.75]


def test_a_released_wide_copy_gives_way_to_other_weights():
    optimizer = O.BFPOptimizer(O.SGD(0.5), 7, 15).setup(model := holder(np.float32))
    descend(optimizer)
    old = {key: value for key, value in collect(optimizer.serialize).items() if "narrow" not in key}
    load_npz(saved(old), optimizer)
    model.W.array[0] = 0.75
    stop(optimizer)
    assert descend(optimizer) == [0.75, 0.25]


@pytest.mark.parametrize("kind", KINDS)
def test_a_pruning_hook_leaves_the_other_elements_their_copy(kind):
    optimizer = KINDS[kind](1e-4).setup(holder(np.float16))
    optimizer.add_hook(lambda o: o.target.W.array[:1].fill(0), timing="post")
    np.testing.assert_allclose(descend(optimizer, 100), [0, 0.74], atol=1e-3)


class OwnSign(Q.Quantizer):
    bits = 1

    def quantize(self, x):
        return cuda.get_array_module(x).where(x > 0, 1, -1)


WEIGHTS = np.float32([[0.3, -0.02, 0, 0.6], [0.01, 0.9, -0.0, 0.7]])
BINARIZERS = [Q.XNOR(), Q.DoReFa(), Q.Sign(), Q.Sign(zero=-1), Q.Step(), Q.DoReFaActivation(1), OwnSign()]


@pytest.mark.parametrize("kind", [*BINARIZERS, L.BGEMMLinear, L.ElasticLinear], ids=repr)
def test_under_bop_a_zero_gradient_changes_no_output(kind, device):
    layer = kind(4, 2) if isinstance(kind, type) else L.Linear(4, 2, precision=Precision(weight=kind))
    layer.W.array[...] = WEIGHTS
    x = cuda.to_device(device, np.float32([[1, -2, 4, 8], [-3, 5, -7, 1]]))
    before = cuda.to_cpu(layer.to_device(device)(x).array)
    O.Bop().setup(layer).update()
    np.testing.assert_array_equal(cuda.to_cpu(layer(x).array), before)
    assert (abs(cuda.to_cpu(layer.W.array)) == 1).all() == (kind not in BINARIZERS[:2])


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_bop_flips_a_scaled_weight_and_keeps_the_scale(dtype):
    layer = L.Linear(4, 2, nobias=True, precision=Precision(weight=Q.XNOR()))
    layer.W.array = WEIGHTS.astype(dtype)
    before = layer.W.grad = Q.XNOR().quantize(layer.W.array)
    O.Bop(0, 1).setup(layer).update()
    np.testing.assert_allclose(Q.XNOR().quantize(layer.W.array), -before, rtol=1e-6)


def switched(optimizer, schedule):
    layer = optimizer.target[0]
    for on in schedule:
        if on is not None:
            layer.quantize_weight = bool(on)
        layer.W.grad = np.float32([[1, -1]])
        optimizer.update()
    return layer.W.array.tolist()


def pair():
    return minilow.Sequential(L.BinaryLinear(2, 1, initialW=np.float32([[0.3, -0.02]])), L.BinaryLinear(1, 1))


def test_others_trains_a_weight_while_it_is_not_binarised():
    optimizer = O.Bop(threshold=1, others=O.Adam(0.01)).setup(pair())
    np.testing.assert_allclose(switched(optimizer, [0]), [[0.29, -0.01]], rtol=1e-5)
    assert switched(optimizer, [1] * 20) == [[1, -1]]
    np.testing.assert_allclose(switched(optimizer, [0, 0]), [[0.98, -0.98]], rtol=1e-5)


def test_a_recurrent_layer_is_switched_too():
    rnn = L.RNN(2, 2, precision=Precision(weight=Q.Sign()))
    rnn.quantize_weight = False
    before = collect(rnn.copy("copy").serialize)
    O.Bop().setup(rnn).update()
    np.testing.assert_equal(collect(rnn.serialize), before)


@pytest.mark.parametrize("used", [[], [0], [1]])
@pytest.mark.parametrize("cut", range(7))
@pytest.mark.parametrize("wrap", [lambda o: o, lambda o: O.BFPOptimizer(o, 6, 12)])
def test_switching_resumes_bit_for_bit(wrap, cut, used):
    schedule = [0, 0, 1, 1, 0, 0, 1, 0]
    first, second = (wrap(O.Bop(0.6, 0.5, O.Adam(0.01))).setup(pair()) for _ in range(2))
    switched(second, used)
    switched(first, schedule[:cut])
    first.target[0].quantize_weight = bool(schedule[cut])  # switched, with no step since
    files = saved(first), saved(first.target)
    expected = switched(first, schedule[cut:]), collect(first.serialize)
    load_npz(files[0], second)
    load_npz(files[1], second.target)
    np.testing.assert_equal(
        (switched(second, [None, *schedule[cut + 1 :]]), collect(second.serialize)), expected
    )


def test_a_state_outlives_the_precision_that_it_was_saved_under():
    first, second = (O.Bop(others=O.Adam(0.01)).setup(pair()) for _ in range(2))
    switched(first, [1])
    for optimizer in (first, second):
        optimizer.target[0].precision = None
    load_npz(saved(first), second)
    second.target.copyparams(first.target)
    assert switched(first, [1, 1]) == switched(second, [1, 1])


def test_freezing_is_one_flag():
    model = holder(np.float32)
    model.disable_update()
    optimizer = O.SGD(0.25).setup(model)
    assert not model.W.update_rule.enabled and not model.update_enabled and descend(optimizer)[0] == 0.75
    model.W.update_rule.enabled = True
    assert model.W.update_enabled and model.update_enabled and descend(optimizer)[0] == 0.5
    model.W.update_rule.enabled = False
    assert not model.W.update_enabled and descend(optimizer)[0] == 0.5
    model.enable_update()
    assert model.W.update_rule.enabled and descend(optimizer)[0] == 0.25


def test_freezing_with_two_optimisers_and_in_a_copy():
    model = holder(np.float32)
    first = O.SGD(0.25).setup(model)
    model.W.update_rule.enabled = False
    second = O.SGD(0.25).setup(model)
    assert [descend(second)[0], descend(first)[0]] == [0.5, 0.5]
    model.disable_update()
    twin = model.copy()
    assert descend(second)[0] == 0.5 and not twin.update_enabled
    twin.update_enabled = True
    assert twin.W.update_enabled and not model.update_enabled
