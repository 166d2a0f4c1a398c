"""An optimiser of one's own gets bounds, hooks, loss scaling, saving, devices and the wrappers."""

import io

import numpy as np
import pytest

import minilow
import minilow.functions as F
import minilow.links as L
from minilow import cuda, optimizers, serializers
from minilow.optimizer_hooks import WeightDecay
from tests.support.training_runs import Lion, LionRule

X = np.random.default_rng(0).standard_normal((6, 5), np.float32)


class FactoredRule(minilow.UpdateRule):
    """Its state is a number and an array of another shape, and it replaces the parameter's array."""

    def init_state(self, param):
        self.state["rows"], self.state["total"] = param.xp.zeros(param.shape[:1], param.dtype), 0

    def update_core(self, param):
        assert isinstance(self.state["total"], (int, float))
        self.state["rows"] += abs(param.grad).reshape(len(param), -1).sum(axis=1)
        self.state["total"] += 0.5
        step = (param.grad.T / (1 + self.state["rows"])).T / self.state["total"]
        param.array = param.array - self.hyperparam.rates[0] * step


class Factored(minilow.GradientMethod):
    def __init__(self):
        super().__init__()
        self.hyperparam.rates, self.updates = (0.1, -1), 0

    def create_update_rule(self):
        return FactoredRule(self.hyperparam)

    def update(self, *args):
        self.updates += 1
        super().update(*args)

    def serialize(self, serializer):
        super().serialize(serializer)
        self.updates = serializer("updates", self.updates)


OPTIMIZERS = {
    "lion": Lion,
    "factored": Factored,
    "in Bop": lambda: optimizers.Bop(gamma=0.5, others=Factored()),
    "in BFP": lambda: optimizers.BFPOptimizer(Factored(), 7, 15),
}


def fresh(make, device=-1):
    return make().setup(minilow.Sequential(L.BinaryLinear(4), L.Linear(2)).to_device(device))


def train(optimizer, steps):
    model = optimizer.target
    for _ in range(steps):
        optimizer.update(lambda: F.sum(F.tanh(model(cuda.to_device(model.device, X)))))
    return np.concatenate([cuda.to_cpu(param.array).ravel() for param in model.params()])


def test_the_built_in_optimisers_have_the_public_base():
    assert all(issubclass(getattr(optimizers, name), minilow.GradientMethod) for name in optimizers.__all__)


def test_the_formula_hyperparameters_bounds_and_hooks():
    link = minilow.Link()
    link.W = minilow.Parameter(np.float32([0.9, 0.5, -0.5]))
    link.W.bounds = (-1, 1)
    optimizer = Lion().setup(link)
    optimizer.lr = 0.25
    optimizer.add_hook(WeightDecay(1))
    link.W.grad = np.float32([-2, 0, 0])
    optimizer.update()
    assert isinstance(link.W.update_rule, LionRule) and link.W.array.tolist() == [1, 0.25, -0.25]
    link.W.update_rule.hyperparam.lr = 0.5
    link.W.grad = np.float32([1, 1, 1])
    link.W.update_rule.update(link.W)
    assert link.W.array.tolist() == [0.5, -0.25, -0.75] and (optimizer.t, link.W.update_rule.t) == (1, 2)


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_it_resumes_bit_for_bit_into_a_model_that_never_ran(name, device):
    train(first := fresh(OPTIMIZERS[name], device), 3)
    files = [io.BytesIO(), io.BytesIO()]
    for file, saved in zip(files, (first.target, first)):
        serializers.save_npz(file, saved)
    expected, second = train(first, 3), fresh(OPTIMIZERS[name], device)
    serializers.load_npz(files[1], second)
    serializers.load_npz(files[0], second.target)
    np.testing.assert_array_equal(train(second, 3), expected)
    assert name == "lion" or second.updates == 6


def test_a_loss_scale_changes_nothing():
    results = []
    for scale in (1, 1024):
        minilow.random.seed(0)
        (optimizer := fresh(Factored)).loss_scaling(scale=scale)
        results.append(train(optimizer, 3))
    np.testing.assert_array_equal(*results)


def test_another_optimisers_state_is_refused():
    train(adam := fresh(optimizers.Adam), 1)
    serializers.save_npz(file := io.BytesIO(), adam)
    with pytest.raises(ValueError, match="unexpected: 0/W/v"):
        serializers.load_npz(file, fresh(Lion))


@pytest.mark.parametrize(
    ("members", "error", "message"),
    [
        ({}, NotImplementedError, "must define create_update_rule"),
        ({"create_update_rule": lambda self: LionRule}, TypeError, "must return an UpdateRule"),
        (
            {"create_update_rule": lambda self: minilow.UpdateRule()},
            NotImplementedError,
            "define update_core",
        ),
        ({"__init__": lambda self: None}, AttributeError, r"must call super\(\).__init__"),
    ],
)
def test_what_a_subclass_lacks_is_named(members, error, message):
    with pytest.raises(error, match=message):
        train(fresh(type("Mine", (minilow.GradientMethod,), members)), 1)


def method_for(rule):
    return type("Method", (minilow.GradientMethod,), {"create_update_rule": lambda _: rule()})()


def test_state_that_depends_on_the_kind_of_parameter_is_resumed():
    class BinaryMomentum(minilow.UpdateRule):
        def init_state(self, param):
            if param.is_binary_weight and param.bounds:
                self.state["m"] = np.zeros_like(param.array)

        def update_core(self, param):
            m = self.state.get("m", np.zeros_like(param.array))
            m += param.grad
            param.array -= 0.01 * m

    first, second = (fresh(lambda: method_for(BinaryMomentum)) for _ in range(2))
    train(first, 2)
    for saved, loaded in ((first.target, second.target), (first, second)):
        serializers.save_npz(file := io.BytesIO(), saved)
        serializers.load_npz(io.BytesIO(file.getvalue()), loaded)
    np.testing.assert_array_equal(train(second, 2), train(first, 2))


def test_a_rule_assigned_to_a_parameter_is_the_one_that_runs():
    layer = L.Linear(5, 2)
    optimizer, before = optimizers.SGD(1).setup(layer), layer.W.array.copy()
    rule = layer.W.update_rule = optimizers.SGD(0).create_update_rule()
    train(optimizer, 2)
    assert layer.W.update_rule is rule and rule.t == 2 and layer.b.array.all()
    np.testing.assert_array_equal(layer.W.array, before)


def test_an_override_of_update_is_not_passed_over_in_silence():
    with pytest.warns(UserWarning, match="never calls Own.update: override update_core"):
        fresh(lambda: method_for(type("Own", (minilow.UpdateRule,), {"update": lambda *_: None})))


def test_a_rule_on_its_own_divides_the_loss_scale_out():
    param = minilow.Parameter(np.ones(2, np.float32))
    F.sum(param).backward(loss_scale=128)
    optimizers.SGD(0.5).create_update_rule().update(param)
    assert param.array.tolist() == [0.5, 0.5]
