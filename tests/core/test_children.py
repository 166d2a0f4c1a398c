"""A link that a model holds, but not as a child, would be neither trained nor saved."""

import collections
import functools
import io
import pickle
import types

import numpy as np
import pytest

import minilow
import minilow.functions as F
import minilow.links as L
from minilow import Chain, Sequential, optimizers, serializers
from minilow.utils.references import held_by
from tests.inference.models import evaluate, normal
from tests.support import training_runs as runs

X = normal(4, 6)
GLOBAL = None
linear = None  # a global with the name of one of F's functions


class Holder(Chain):
    def __init__(self, held, use):
        super().__init__(head=L.Linear(6, 6))
        self.held, self.use = held, use

    def forward(self, x):
        return self.use(self.held, self.head(x))


class Wrapper:
    def __init__(self, link):
        self.link = link

    def __call__(self, x):
        return self.link(x)


class Plain:
    def __init__(self, held):
        self.held = held


def in_a_global(link):
    globals()["GLOBAL"] = link
    return Sequential(L.Linear(6, 6), lambda x: sum(GLOBAL(x) for _ in range(2)))


def first(held, x):
    return next(iter(held))(x)


CONTAINERS = {
    "list": lambda link: Holder([link], first),
    "tuple": lambda link: Holder((link,), first),
    "set": lambda link: Holder({link}, first),
    "deque": lambda link: Holder(collections.deque([link]), first),
    "nested": lambda link: Sequential(Holder({"a": [link]}, lambda held, x: held["a"][0](x))),
    "namespace": lambda link: Holder(types.SimpleNamespace(a=link), lambda held, x: held.a(x)),
    "slice": lambda link: Holder(Sequential(link)[:1], first),
    "parameters": lambda link: Holder([link.W], lambda held, x: F.linear(x, held[0])),
}
LAYERS = {
    "closure": lambda link: Sequential(L.Linear(6, 6), lambda x: link(x)),
    "global": in_a_global,
    "default": lambda link: Sequential(L.Linear(6, 6), lambda x, inner=link: inner(x)),
    "partial": lambda link: Sequential(L.Linear(6, 6), functools.partial(F.linear, W=link.W)),
    "method": lambda link: Sequential(L.Linear(6, 6), link.forward),
    "object": lambda link: Sequential(L.Linear(6, 6), Wrapper(link)),
}
ALL = CONTAINERS | LAYERS | {"attribute": lambda link: Holder(None, lambda _, x: link(x))}
ALL["plain object"] = lambda link: Holder([Plain(link)], lambda held, x: held[0].held(x))
ALL["called and read"] = lambda link: Sequential(L.Linear(6, 6), lambda x: link(x) / link.out_size)
refused = functools.partial(pytest.raises, ValueError, match="neither trained nor saved. Make it a child")


def train(model):
    optimizer = optimizers.SGD().setup(model)
    optimizer.update(lambda: F.sum(model(X)))


@pytest.mark.parametrize("name", ALL)
def test_training_is_refused_before_anything_moves(name):
    model = ALL[name](L.Linear(6, 6))
    before = [param.array.copy() for param in model.params()]
    with refused():
        train(model)
    np.testing.assert_equal([param.array for param in model.params()], before)


@pytest.mark.parametrize("name", CONTAINERS | LAYERS)
def test_saving_loading_and_setting_a_precision_are_refused(name):
    model = ALL[name](L.Linear(None, 6))
    serializers.save_npz(file := io.BytesIO(), serializers.collect(model.serialize))
    with refused():
        serializers.save_npz(io.BytesIO(), model)
    with refused():
        serializers.load_npz(file, model)
    with refused():
        minilow.set_precision(model, minilow.Precision.binary())


@pytest.mark.parametrize("name", CONTAINERS)
def test_a_loop_without_an_optimiser_is_refused_but_evaluation_runs(name):
    model = ALL[name](L.Linear(6, 6))
    assert evaluate(model, X).shape == X.shape
    with refused():
        model(X)


def test_a_model_of_lambdas_alone_and_a_list_that_is_filled_late():
    link = L.Linear(6, 6)
    with refused():
        optimizers.SGD().setup(Sequential(lambda x: link(x)))
    optimizer = optimizers.SGD().setup(model := Holder([], first))
    model.held.append(link)
    with refused():
        optimizer.update(lambda: F.sum(model(X)))


@pytest.mark.parametrize("exempt", [L.Linear.disable_update, lambda link: optimizers.SGD().setup(link)])
@pytest.mark.parametrize("name", ALL)
def test_a_teacher_or_a_link_with_its_own_optimiser_is_exempt(name, exempt):
    _optimizer = exempt(link := L.Linear(6, 6))
    train(model := ALL[name](link))
    serializers.save_npz(io.BytesIO(), model)
    assert link.W.grad is not None and link.W not in set(model.params())


@pytest.mark.parametrize("name", ALL)
def test_a_link_that_is_a_child_elsewhere_in_the_model_is_trained(name):
    link = L.Linear(6, 6)
    model, before = Sequential(ALL[name](link), link), link.W.array.copy()
    train(model)
    assert (link.W.array != before).any()


class Block(Chain):
    def __init__(self):
        self.ratio, self.other = 0.1, L.Linear(6, 6)
        self.layers = Sequential(L.Linear(6, 6), lambda x: F.dropout(x, self.ratio))

    def forward(self, x):
        return self.layers(self.other(x))


def test_a_lambda_may_read_the_settings_of_a_link_above_it_or_of_its_original():
    block = Block()
    train(repeated := block.repeat(2))
    optimizers.SGD().setup(block.layers).update(lambda: F.sum(block(X)))
    assert repeated[1].other.W.update_rule.t == block.layers[0].W.update_rule.t == 1


@pytest.mark.parametrize("name", ["closure", "list", "attribute"])
def test_an_optimiser_that_was_dropped_exempts_nothing(name):
    optimizer = optimizers.SGD().setup(link := L.Linear(6, 6))
    optimizer.update(lambda: F.sum(link(X)))
    cycle = [optimizer]
    cycle.append(cycle)
    del optimizer, cycle
    with refused():
        train(ALL[name](link))


class Reusing(Chain):
    def __init__(self, make_function):
        self.inner = L.Linear(6, 6)
        self.layers = Sequential(make_function(self), L.Linear(6, 6))

    def forward(self, x):
        return self.layers(x)


@pytest.mark.parametrize(
    "make", [lambda self: lambda x: self.inner(x), lambda self: lambda x, inner=self.inner: inner(x)]
)
def test_the_optimiser_of_the_original_does_not_train_a_copy(make):
    optimizer = optimizers.SGD().setup(model := Reusing(make))
    optimizer.update(lambda: F.sum(model(X)))
    with refused():
        train(model.copy("init"))


def test_a_copy_of_a_trained_model_may_read_its_settings():
    train(model := Reusing(lambda self: lambda x: x * self.xp.float32(2)))
    train(model.copy("init"))
    train(block := Block())
    train(block.copy("init"))


def test_a_lambda_may_read_the_settings_of_any_object_or_link():
    other = L.Linear(6, 6)
    script = types.SimpleNamespace(other=other, options=types.SimpleNamespace(ratio=0.1, spare=other))
    layers = lambda x: F.dropout(x, script.options.ratio), lambda x: x / other.out_size
    train(model := Sequential(L.Linear(6, 6), *layers))
    serializers.save_npz(io.BytesIO(), model)


def test_a_global_link_is_not_mistaken_for_an_attribute_of_its_name(monkeypatch):
    monkeypatch.setitem(globals(), "linear", L.Linear(6, 6))
    train(Sequential(L.Linear(6, 6), lambda x: F.linear(x, X)))
    with refused():
        train(Sequential(L.Linear(6, 6), lambda x: F.relu(linear(x))))


@pytest.mark.parametrize("make", [optimizers.Adam, optimizers.Bop])
def test_a_step_does_not_walk_the_links(make, monkeypatch):
    layers = L.BinaryLinear(6, 6), L.Linear(6, 6, precision=minilow.Precision.integer())
    model = L.Classifier(Sequential(*layers))
    optimizer = make().setup(model)
    optimizer.add_hook(minilow.optimizer_hooks.GradientClipping(1))
    step = functools.partial(optimizer.update, model, X, np.zeros(4, np.int32))
    step()
    step()
    monkeypatch.setattr(minilow.Link, "_members", None)
    step()
    model.cleargrads()


def test_the_lists_of_a_model_follow_its_changes_and_stay_out_of_its_copies():
    model = Chain(body=Sequential(first := L.Linear(6, 6)))
    assert [path for path, _ in model.namedparams()] == ["/body/0/W", "/body/0/b"]
    first.b = None
    model.body.append(second := L.Linear(6, 6, nobias=True))
    assert list(model.links()) == [model, model.body, first, second]
    twin = pickle.loads(pickle.dumps(model))
    assert set(twin.params()) == {twin.body[0].W, twin.body[1].W}
    del model.body
    assert not list(model.params())


def test_a_held_trainer_or_optimiser_is_no_layer(tmp_path):
    trainer = runs.build(tmp_path)
    train(Holder(Plain([trainer, trainer.updater.get_optimizer("main"), np]), lambda _, x: x))
    assert held_by(Plain(trainer), (minilow.Link,), through_functions=True) == []


def test_a_model_is_checked_again_only_when_it_changes(monkeypatch):
    link, model = L.Linear(6, 6), L.Classifier(Sequential(L.Linear(6, 6)))
    step = functools.partial(optimizers.SGD().setup(model).update, model, X, np.zeros(4, np.int32))
    step()
    with monkeypatch.context() as patch:
        patch.setattr("minilow.optimizers.optimizer.check_children", None)
        step()
    model.predictor.append(lambda x: link(x))
    with refused():
        step()


def test_a_loss_may_use_a_link_that_gets_no_gradient():
    teacher = L.Linear(6, 6)
    model = L.Classifier(L.Linear(6, 6), lambda y, t: F.softmax_cross_entropy(y, F.softmax(teacher(X))))
    optimizers.SGD().setup(model).update(model, X, np.zeros(4, np.int32))
    assert teacher.W.grad is None and model.predictor.W.update_rule.t == 1
