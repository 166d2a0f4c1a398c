"""Batch norm shares its passes with what follows it, and nobody can tell: not by a bit, a read or a hook."""

import contextlib
import copy

import numpy as np
import pytest

import minilow
import minilow.functions as F
import minilow.links as L
import minilow.quantizers as Q
from minilow import Precision, Variable
from minilow.kernels.ops.fused_norm import MaskedGradient, Normalized

CHANNELS = 20  # no multiple of a vector
SHAPE = (5, CHANNELS, 19, 21)
INT8 = Precision.integer(gradient_bits=8)
PRECISIONS = {
    "int8": INT8,
    "float gradients": Precision.integer(4, 4),
    "zero point": Precision(Q.LearnedInteger(6, signed=False, asymmetric=True), Q.Integer(8)),
    "signed": Precision(Q.LearnedInteger(3, signed=True), Q.Sign()),
    "rounded gradients": Precision(Q.LearnedInteger(8), Q.Integer(8), grad_input=Q.Float("e5m2")),
    "binary": Precision.binary(gradient_bits=8),
    "linear surrogate": Precision(Q.Sign("linear"), Q.XNOR()),
    "floats": None,
}


def relu2(x):
    return F.clipped_relu(x, 1.3)


# How a block goes on from the norm's output h, given its input x and two layers.
WIRINGS = {
    "layer": lambda h, x, a, b: a(h),
    "relu": lambda h, x, a, b: a(F.relu(h)),
    "clipped relu": lambda h, x, a, b: a(relu2(h)),
    "two activations": lambda h, x, a, b: a(F.relu(relu2(h))),
    "depthwise": lambda h, x, a, b: b(relu2(h)),
    "two readers": lambda h, x, a, b: a(r := F.relu(h)) + b(r),
    "both sides of the activation": lambda h, x, a, b: a(F.relu(h)) + b(h),
    "shortcut": lambda h, x, a, b: a(h + x),
    "shortcut first": lambda h, x, a, b: a(x + relu2(h)),
    "shortcut around the layer": lambda h, x, a, b: h + a(h),
    "twice itself": lambda h, x, a, b: a(h + h),
    "broadcast": lambda h, x, a, b: a(h + x[:1]),
    "pooling": lambda h, x, a, b: F.max_pooling_2d(F.relu(h), 2),
}


class Block(minilow.Chain):
    def __init__(self, precision, wiring):
        super().__init__()
        self.wiring = wiring
        self.first = L.Convolution2D(CHANNELS, CHANNELS, 1, precision=precision)
        self.norm = L.BatchNormalization(CHANNELS)
        self.a = L.Convolution2D(CHANNELS, CHANNELS, 1, precision=precision)
        self.b = L.DepthwiseConvolution2D(CHANNELS, 1, 3, pad=1, precision=precision)
        self.norm.gamma.array[...] = np.linspace(-1, 2, CHANNELS)
        self.norm.beta.array[...] = np.linspace(0.5, -0.5, CHANNELS)

    def forward(self, x):
        return self.wiring(self.norm(self.first(x)), x, self.a, self.b)


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def unfused():
    """Hooks see arrays, so nothing is deferred while there is one."""
    return minilow.FunctionHook()


def results(model, context=contextlib.nullcontext, x=None):
    """Return the output and all the gradients and statistics of a copy's next step."""
    model, x = copy.deepcopy(model), Variable(normal(*SHAPE) if x is None else x)
    minilow.random.seed(1)
    with context():
        y = model(x)
        y.grad = normal(*y.shape)
        y.backward()
    gradients = [param.grad for param in model.params() if param.grad is not None]
    return [
        y.array,
        x.grad,
        *gradients,
        *(norm.avg_var for norm in model.links() if hasattr(norm, "avg_var")),
    ]


def assert_same(got, expected):
    for a, b in zip(got, expected, strict=True):
        np.testing.assert_array_equal(a, b)


def started(model, x=None):
    model(0.7 * normal(*SHAPE) if x is None else x)  # so that later batches pass the ends of the steps
    return model


@pytest.mark.filterwarnings("ignore:.*no input is negative")
@pytest.mark.parametrize("wiring", WIRINGS)
@pytest.mark.parametrize("precision", PRECISIONS)
def test_fusing_changes_no_bit(precision, wiring):
    model = started(Block(PRECISIONS[precision], WIRINGS[wiring]))
    assert_same(results(model), results(model, unfused))


@pytest.mark.parametrize("precision", ["int8", "binary"])
def test_dense_layers_fuse_too(precision):
    layers = (L.Linear(70, 70, precision=PRECISIONS[precision]) for _ in range(2))
    x = normal(500, 70)
    model = started(minilow.Sequential(next(layers), L.BatchNormalization(70), next(layers)), x)
    assert_same(results(model, x=x), results(model, unfused, x))


@pytest.mark.parametrize(("precision", "wiring"), [("int8", "clipped relu"), ("binary", "layer")])
def test_neither_the_floats_nor_their_gradient_are_computed(monkeypatch, precision, wiring):
    model = started(started(Block(PRECISIONS[precision], WIRINGS[wiring])))
    expected = results(model, unfused)
    monkeypatch.delattr(Normalized, "compute")
    monkeypatch.delattr(MaskedGradient, "compute")
    assert_same(results(model), expected)


def test_a_nan_spreads_as_it_would_unfused():
    model = started(Block(INT8, WIRINGS["relu"]))
    model.norm.beta.array[3] = np.nan
    got = results(model)
    assert np.isnan(got[0]).all()
    assert_same(got, results(model, unfused))


def test_a_guessed_sign_is_still_corrected():
    model = Block(INT8, WIRINGS["layer"])
    model.norm.beta.array[...] = 50
    assert started(model).a.precision.input.signed is False
    model.norm.beta.array[...] = 0
    assert started(model).a.precision.input.signed is True


def chain(model):
    h = model.first(normal(*SHAPE))
    u = model.norm(h)
    r = F.relu(u)
    return h, u, r, F.sum(model.a(r) ** 2)


def test_every_variable_between_has_its_values_and_gradient():
    model = started(Block(Precision.integer(), WIRINGS["relu"]))
    found = []
    for context in (contextlib.nullcontext, unfused):
        with context():
            *between, loss = chain(copy.deepcopy(model))
            asked = minilow.grad([loss], between[2:])[0].array
            loss.backward(retain_grad=True)
        assert all(type(v) is Variable and v.shape == SHAPE and v.dtype == np.float32 for v in between)
        found.append([asked, copy.deepcopy(between[1]).array, *(v.grad for v in between)])
        found[-1] += [v.array for v in between]
    assert_same(*found)


def test_an_unchained_variable_gets_its_gradient():
    model, found = started(Block(Precision.integer(), WIRINGS["relu"])), []
    for context in (contextlib.nullcontext, unfused):
        with context():
            *_, r, loss = chain(model)
            r.unchain()
            loss.backward()
        found.append([r.grad])
    assert_same(*found)


def test_a_hook_that_comes_after_forward_sees_arrays():
    class Collect(minilow.FunctionHook):
        def backward_preprocess(self, function, inputs, gradients):
            seen[function.label] = type(gradients[0])

    seen = {}
    loss = chain(started(Block(INT8, WIRINGS["relu"])))[3]
    with Collect():
        loss.backward()
    assert {"BatchNormalization", "ReLU", "Convolution2D"} < set(seen)
    assert set(seen.values()) == {np.ndarray}


@pytest.mark.parametrize("read_before", [False, True])
def test_later_writes_do_not_reach_the_output(read_before):
    model = Block(None, None)
    with unfused():
        expected = chain(model)[2].array
    h = model.first(normal(*SHAPE))
    earlier = h.array if read_before else None
    u = model.norm(h)
    r = F.relu(u)
    (earlier if read_before else h.array)[...] = 7
    model.norm.beta.array[...] = 7
    u.array[...] = 7
    assert (h.array == 7).all()
    np.testing.assert_array_equal(r.array, expected)
    assert (F.relu(u).array == 7).all()


def test_a_quantiser_that_overrides_a_method_sees_the_values():
    class Watching(Q.LearnedInteger):
        def prepare_parameters(self, x):
            seen.append(type(x))
            super().prepare_parameters(x)

    seen = []
    model = started(Block(Precision(Watching(8), Q.Integer(8)), WIRINGS["relu"]))
    seen.clear()
    results(model)
    assert seen == [np.ndarray] * 2
