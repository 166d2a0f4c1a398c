"""A mistake that still runs gets one warning, at the user's line, with the layer and the cure."""

import re
import warnings

import numpy as np
import pytest

import minilow
import minilow.functions as F
import minilow.links as L
import minilow.quantizers as Q
from minilow import Precision, Sequential, inference, optimizers
from tests.inference.models import evaluate, normal

X, IMAGES = normal(8, 6), normal(2, 3, 5, 5)


def thrice(model, x):
    for _ in range(3):
        model(x)


def binarised(*layers):
    minilow.set_precision(model := Sequential(*layers), Precision.binary())
    return model


def switched_on_later():
    layer = L.BinaryLinear(6, 2)
    layer.quantize_input = False
    for _ in range(3):
        thrice(layer, abs(X))
    layer.quantize_input = True
    thrice(layer, abs(X))


def after_a_dummy_batch():
    (layer := L.BinaryLinear(2))(np.zeros_like(X))
    thrice(layer, abs(X))


def assign(owner, name, value):
    for _ in range(3):
        setattr(owner, name, value)


def frozen_under(quantizer, x=X):
    inference.freeze(Sequential(L.Linear(6, 2, precision=Precision(input=quantizer))), x)


MISTAKES = {
    "relu": (
        lambda: thrice(binarised(L.Linear(9), F.relu, L.Linear(2)), X),
        "Linear /1: no input is neg.*ReLU",
    ),
    "pixels": (lambda: thrice(L.BinaryLinear(6, 2), abs(X)), "BinaryLinear /: .*binarize_input=False"),
    "convolution": (lambda: thrice(Sequential(binarised(L.Convolution2D(4, 3))), abs(IMAGES)), "2D /0/0: no"),
    "recurrent": (lambda: thrice(L.RNN(6, 2, precision=Precision.binary()), abs(X)[None]), "RNN /: no input"),
    "switched on later": (switched_on_later, "no input is negative"),
    "after a dummy batch": (after_a_dummy_batch, "no input is negative"),
    "rate": (
        lambda: assign(optimizers.Adam(), "learning_rate", 0.1),
        "Adam has no setting learning_rate.*alpha",
    ),
    "misspelt rate": (lambda: assign(optimizers.Adam(), "learnig_rate", 0.1), "no setting learnig_rate"),
    "misspelt decay": (lambda: assign(optimizers.AdamW(), "weigth_decay", 0.1), "no setting weigth_decay"),
    "own optimiser": (lambda: assign(Counting().setup(L.Linear(2, 2)), "alpah", 0.1), "did you mean alpha"),
    "wrapped": (lambda: assign(optimizers.Bop(), "treshold", 0.1), "did you mean threshold"),
    "rule": (
        lambda: assign(optimizers.SGD().setup(L.Linear(2, 2)).target.W.update_rule, "lr", 1),
        "hyperparam.lr",
    ),
    "switch": (lambda: assign(L.Linear(2), "quantise_weights", False), "did you mean quantize_weight"),
    "argument": (lambda: assign(L.BinaryLinear(2), "binarize_input", False), "are .*quantize_input"),
    "momentum": (lambda: assign(L.BatchNormalization(), "momentum", 0.5), "its settings are .*decay"),
    "no precision": (lambda: assign(Sequential(), "precision", Precision()), "Sequential has no setting"),
    "float64": (lambda: thrice(Sequential(L.BinaryLinear(2)), X.astype(float)), "/0: .*float64.*astype"),
    "float64, scaled": (lambda: thrice(L.BiRealLinear(6, 2), X.astype(float)), "float64"),
    "float64 example": (lambda: frozen_under(Q.Sign(), X.astype(float)), "Linear in /0 has float32.*astype"),
    "shared scale": (lambda: frozen_under(Q.Integer(8)), "depends on the rest of its batch: in Linear in /0"),
    "shared exponent": (lambda: frozen_under(Q.BFP(4, "tile")), "batch.*BFP"),
    "shared mean": (lambda: inference.freeze(*(lambda m: (m, m(X).array))(L.ElasticLinear(6, 6))), "batch"),
}


@pytest.mark.parametrize("name", MISTAKES)
def test_one_warning_at_the_users_line(name):
    run, message = MISTAKES[name]
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        run()
    assert [(each.category, each.filename) for each in caught] == [(UserWarning, __file__)]
    assert re.search(message, str(caught[0].message))


class Counting(optimizers.Adam):
    def __init__(self):
        super().__init__()
        self.steps = 0


@pytest.mark.filterwarnings("error")
def test_a_correct_program_is_warned_of_nothing():
    thrice(L.BinaryLinear(6, 2, binarize_input=False), abs(X))
    thrice(L.Linear(6, 2, precision=Precision(Q.Step(), Q.Sign())), np.maximum(X, 0))
    thrice(L.BinaryLinear(2, 2), abs(X[:1, :2]))
    thrice(L.Linear(6, 2), X.astype(float))
    thrice(L.BatchNormalization(), IMAGES[:1])
    evaluate(L.BatchNormalization(6), X[:1])
    minilow.Link().add_persistent("momentum", 0.5)
    assign(Counting(), "steps", 3)
    for name in ("base_lr", "initial_alpha", "best_loss"):
        assign(optimizers.Adam(), name, 0.1)
    for name in ("note", "old_precision"):
        assign(L.Linear(2), name, None)
    inference.freeze(L.BinaryLinear(6, 2), X)
    minilow.summary(L.Linear(6, 2, precision=Precision(Q.Integer(8))), X)
    for quantizer in (Q.Integer(8, "channel"), Q.BFP(4), Q.MX("e2m1"), Q.Float("e4m3"), Q.XNOR(), Q.Sign()):
        frozen_under(quantizer)


def test_the_checks_stop_after_the_first_batches(emulated):
    layer, zeros = L.BinaryLinear(6, 2).to_gpu(), emulated.xp.zeros((8, 6), np.float32)
    for _ in range(4):
        layer(zeros)
    with emulated.no_sync():
        assert layer(zeros).shape == (8, 2)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("make", [Q.Sign, L.ActivationBinarizer, lambda: None])
def test_assigning_a_quantizer_works(make):
    layer = L.Linear(6, 2, precision=Precision(Q.Step(), Q.XNOR()))
    twin = L.Linear(6, 2, initialW=layer.W.array, precision=Precision(make(), Q.Sign()))
    layer.input_quantizer, layer.weight_quantizer = (quantizer := make()), Q.Sign()
    assert layer.precision.input is layer.input_quantizer is quantizer and layer.W.bounds == (-1, 1)
    np.testing.assert_array_equal(layer(X).array, twin(X).array)
    assert dict(layer.namedparams()).keys() == dict(twin.namedparams()).keys()
    rnn = L.RNN(6, 2, 2)
    rnn.input_quantizer = make()
    assert [type(cell.precision.input) for cell in rnn.cells] == [type(quantizer)] * 2
    assert rnn(X[None])[0].shape == (1, 8, 2)
    with pytest.raises(TypeError, match="input must be a quantiser"):
        layer.input_quantizer = "sign"
