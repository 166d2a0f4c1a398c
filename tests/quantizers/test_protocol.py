"""Subclasses of quantisers: an override is honoured everywhere, and costs only the shortcuts that it must."""

import copy

import numpy as np
import pytest

import minilow
import minilow.functions as F
import minilow.links as L
import minilow.quantizers as Q
from minilow import Precision, Sequential, Variable, inference, kernels
from tests.inference.models import evaluate, normal, on_purpose, ops, saved
from tests.support.release import QUANTIZERS

pytestmark = on_purpose
every_built_in = pytest.mark.parametrize("quantizer", QUANTIZERS, ids=repr)
USES = {
    "alone": lambda q, x: q(x),
    "input": lambda q, x: F.linear(x, normal(44, 48), precision=Precision(q, Q.Sign())),
    "weight": lambda q, x: F.linear(normal(5, 48), x, precision=Precision(Q.Sign(), q)),
    "matmul": lambda q, x: F.matmul(normal(5, 12), x, precision=Precision(Q.Sign(), q)),
    "convolution": lambda q, x: F.convolution_2d(
        x.reshape(2, 18, 4, 4), normal(3, 18, 3, 3), pad=1, precision=Precision(q, Q.Sign())
    ),
    "recurrent": lambda q, x: L.RNN(48, 5, precision=Precision(q, Q.Sign()))(x.reshape(3, 4, 48))[0],
}
every_use = pytest.mark.parametrize("use", USES)


class Tripled:
    def gradient(self, x, g):
        return 3 * super().gradient(x, g)


class Doubled:
    def quantize(self, x):
        return 2 * super().quantize(x)


def mixed(mixin, quantizer):
    """Return a copy of the quantiser whose class also derives from `mixin`, and defines nothing itself."""
    twin = copy.deepcopy(quantizer)
    twin.__class__ = type("Mixed", (mixin, type(quantizer)), {})
    return twin


def run(use, quantizer):
    minilow.random.seed(0)
    x = Variable(normal(12, 48))
    y = USES[use](copy.deepcopy(quantizer), x)
    y.grad = normal(*y.shape)
    y.backward()
    return y.array, x.grad


@every_use
@every_built_in
def test_overriding_the_gradient_changes_the_gradient_alone(quantizer, use):
    (y, gx), (expected, plain) = run(use, mixed(Tripled, quantizer)), run(use, quantizer)
    np.testing.assert_array_equal(y, expected)
    if use == "recurrent":  # the factor also applies at each step back in time
        assert not np.allclose(gx, plain)
    else:
        np.testing.assert_allclose(gx, 3 * plain, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("use", [use for use in USES if use != "recurrent"])
@every_built_in
def test_a_mixins_quantize_is_honoured(quantizer, use):
    doubled = mixed(Doubled, quantizer)
    np.testing.assert_allclose(run(use, doubled)[0], 2 * run(use, quantizer)[0], rtol=1e-5, atol=1e-4)
    assert doubled.encode(normal(3, 4)) is None


@pytest.mark.parametrize("quantizer", [Q.Sign(), Q.BFP(3), Q.XNOR()], ids=repr)
@every_use
def test_a_method_set_on_an_instance_is_honoured(quantizer, use):
    class Plain(Q.Quantizer):
        def quantize(self, x):
            return np.tanh(x)

        def gradient(self, x, g):
            return g * x

    changed = copy.copy(quantizer)
    changed.quantize, changed.gradient = Plain().quantize, Plain().gradient
    for got, expected in zip(run(use, changed), run(use, Plain())):
        np.testing.assert_array_equal(got, expected)


def test_subclassing_changes_no_class():
    class Custom(Q.Sign):
        def quantize(self, x):
            return x

    assert [name for name in vars(Custom) if not name.startswith("__")] == ["quantize"]


@every_built_in
def test_overriding_the_gradient_keeps_the_kernels_and_the_frozen_file(quantizer, capsys):
    results = []
    for q in (quantizer, mixed(Tripled, quantizer)):
        minilow.random.seed(0)
        model = Sequential(L.Linear(48, 48, precision=Precision(q, q)), copy.deepcopy(q))
        model(x := normal(3, 48))
        minilow.summary(model, x)
        results.append(
            (capsys.readouterr().out.splitlines()[1].split()[-1], saved(inference.freeze(model, x)))
        )
    assert results[0] == results[1]


def test_a_sign_with_a_trained_surrogate_freezes_to_plain_bits():
    class Warm(Q.Sign, minilow.Link):
        def __init__(self):
            super().__init__()
            self.heat = minilow.Parameter(2.0, ())

        def gradient(self, x, g):
            return g * self.heat.array

        def parameter_gradients(self, x, g):
            return ((g * x).sum(),)

    layer, x = L.Linear(4, 3, precision=Precision(Warm(), Warm())), normal(2, 4)
    F.sum(layer(x)).backward()
    assert all(param.grad is not None for param in layer.params())
    assert ops(frozen := inference.freeze(layer, x)) == ["Pack", "BitLinear"]
    np.testing.assert_array_equal(frozen(x), evaluate(layer, x))


@every_built_in
def test_a_forward_pass_of_ones_own_is_not_frozen_as_the_parents(quantizer):
    model = Sequential(mixed(Doubled, quantizer))
    model(x := normal(2, 4))
    with pytest.raises(ValueError, match="Mixed, has a forward pass of its own"):
        inference.freeze(model, x)


@every_use
def test_attributes_with_everyday_names_mean_nothing_to_the_protocol(use):
    sign = Q.Sign()
    for name in (
        "enabled",
        "axis",
        "channel_axis",
        "levels",
        "settings",
        "backward",
        "prepare",
        "parameters",
    ):
        setattr(sign, name, 0)
    for got, expected in zip(run(use, sign), run(use, Q.Sign())):
        np.testing.assert_array_equal(got, expected)


class Scaled(Q.Quantizer, minilow.Link):
    """One trained scale for each channel, shaped and started from the data; it uses the whole protocol."""

    bits, granularity, channels_at = 1, "element", -1

    def __init__(self):
        self.scale, self.passes = minilow.Parameter(1.0), []

    def prepare_parameters(self, x):
        if self.scale.array is None:
            self.scale.initialize(x.shape[-1:])

    def quantize(self, x):
        return np.where(x >= 0, self.scale.array, -self.scale.array)

    def quantize_with_backward(self, x, axis):
        self.passes.append(axis)
        signs = np.where(x >= 0, np.float32(1), -1)
        return self.quantize(x), lambda g: (g, (g * signs).reshape(-1, x.shape[-1]).sum(axis=0))


def test_a_quantizer_of_ones_own_can_use_what_the_built_in_ones_do():
    layer = L.Convolution2D(3, 2, 1, nobias=True, initialW=1, precision=Precision(Scaled()))
    x = Variable(normal(2, 3, 4, 5))
    F.sum(layer(x)).backward()
    quantizer = layer.input_quantizer
    assert quantizer.passes == [3] and (x.grad == 2).all()
    np.testing.assert_array_equal(quantizer.scale.grad, 2 * np.sign(x.array).sum(axis=(0, 2, 3)))
    quantizer.is_identity = True
    np.testing.assert_allclose(layer(x).array[:, 0], x.array.sum(axis=1), atol=1e-6)


def test_a_shortcut_defined_beside_an_override_is_used():
    class Half(Q.Sign):
        def quantize(self, x):
            return super().quantize(x) / 2

        def encode(self, x):
            return super().encode(x).scaled(0.5)

    assert isinstance(Half().encode(normal(2, 3)), kernels.BitMatrix)
    np.testing.assert_array_equal(run("input", Half())[0], run("input", Q.Sign())[0] / 2)


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_one_bit_dorefa_activations_run_on_bits(dtype, device, capsys):
    quantizer, half = Q.DoReFaActivation(1), dtype(0.5)
    x = np.array([[-1, -0.0, half, np.nextafter(half, dtype(1)), 1, 7], [np.nan, 0, 0, 0, 0, 0]], dtype)
    layer = L.Linear(6, 6, True, 2 * np.eye(6, dtype="f") - 1, precision=Precision(quantizer, Q.Step()))
    expected = np.array([[0, 0, 0, 1, 1, 1], [np.nan] * 6], dtype)
    frozen = inference.freeze(layer, x[:1])
    assert ops(frozen)[:2] == ["Pack", "BitLinear"]
    np.testing.assert_array_equal(frozen(x), expected)
    y = layer.to_device(device)(minilow.cuda.to_device(device, x))
    np.testing.assert_array_equal(minilow.cuda.to_cpu(y.array), expected)
    minilow.summary(layer, x[:1])
    assert "popcount" in capsys.readouterr().out


@every_use
def test_a_siblings_encode_does_not_hide_an_override(use):
    class Packed(Q.Sign):
        def encode(self, x):
            return kernels.pack(x)

    twice = mixed(Doubled, Q.Sign())
    both = type("Both", (Packed, type("Twice", (Q.Sign,), {"quantize": lambda _, x: twice.quantize(x)})), {})
    np.testing.assert_allclose(run(use, both())[0], run(use, twice)[0], atol=1e-4)


@every_use
def test_a_method_called_is_identity_is_no_switch(use):
    class Asks(Q.Sign):
        def is_identity(self):
            return False

    np.testing.assert_array_equal(run(use, Asks())[0], run(use, Q.Sign())[0])


@every_use
def test_a_binarizers_subclass_may_add_a_parameter(use):
    extended = L.ActivationBinarizer()
    extended.alpha = minilow.Parameter(1.0, (1,))
    for got, expected in zip(run(use, extended), run(use, L.ActivationBinarizer())):
        np.testing.assert_array_equal(got, expected)
