"""Weights load only where they mean what they meant: at their precision, and with their ties."""

import copy
import io
import json
from pathlib import Path

import numpy as np
import pytest

import minilow
import minilow.functions as F
import minilow.links as L
import minilow.quantizers as Q
from minilow import Chain, Precision, Sequential
from minilow.serializers import collect, load_npz, load_state_dict, save_npz
from tests.inference.models import evaluate, normal

FIXTURE = Path(__file__).parents[1] / "fixtures" / "weights_with_formats_v1.npz"
X = normal(16, 6)


class Halves(Q.Quantizer):
    bits = 3

    def quantize(self, x):
        return (2 * x).round().clip(-4, 3) / 2


PRECISIONS = {
    "float": None,
    "8, 8": Precision.integer(8, 8),
    "4, 4": Precision.integer(4, 4),
    "4, 8": Precision.integer(4, 8),
    "powers of two": Precision(Q.LearnedInteger(8, power_of_two=True), Precision.integer().weight),
    "bitnet": Precision.bitnet(),
    "ternary": Precision(Q.Integer(8, "token"), Q.Ternary()),
    "binary": Precision.binary(),
    "binary weights": Precision(weight=Q.Sign()),
    "xnor": Precision.xnor(),
    "dorefa": Precision.dorefa(),
    "fixed": Precision(Q.Fixed(8, 4), Q.Fixed(8, 6)),
    "other point": Precision(Q.Fixed(8, 4), Q.Fixed(8, 5)),
    "narrow sums": Precision(Q.Fixed(8, 4), Q.Fixed(8, 6), accumulate=Q.Accumulator(12)),
    "e4m3": Precision.fp8("e4m3"),
    "hybrid": Precision.fp8("hybrid"),
    "bfp": Precision.bfp(7),
    "own": Precision(weight=Halves()),
}


def mlp(precision):
    return Sequential(L.Linear(6, 5, precision=precision), F.tanh, L.Linear(5, 3, precision=precision))


def started(model):
    model(X)
    return model


def saved(model):
    save_npz(file := io.BytesIO(), model)
    return file


def state(model):
    return copy.deepcopy(collect(model.serialize))


def holding(quantizer):
    model = Chain(layer=L.Linear(6, 6))
    model.rounding = quantizer
    return model


def without_quantizers(name):
    return "quantizer" in name


@pytest.mark.parametrize("name", PRECISIONS)
def test_weights_load_at_their_own_precision_and_floats_at_any(name):
    source = started(mlp(PRECISIONS[name]))
    for other, precision in PRECISIONS.items():
        before = state(model := mlp(precision))
        if name in (other, "float"):
            load_npz(saved(source), model)
        else:
            with pytest.raises(ValueError, match="of another precision: 0/.*saved as.*ignore_names.*strict"):
                load_npz(saved(source), model)
            np.testing.assert_equal(state(model), before)
            load_npz(saved(source), model, ignore_names=without_quantizers)
        np.testing.assert_array_equal(model[2].W.array, source[2].W.array)
        if name == other:
            np.testing.assert_array_equal(evaluate(model, X), evaluate(source, X))


@pytest.mark.parametrize("way", [{"strict": False}, {"ignore_names": without_quantizers}])
def test_without_the_quantisers_no_step_of_another_width_is_left(way):
    source, model = started(mlp(Precision.integer(8, 8))), started(mlp(Precision.integer(4, 4)))
    load_npz(saved(source), model, **way)
    with pytest.raises(RuntimeError, match="no step yet"):
        evaluate(model, X)
    minilow.set_precision(source, Precision.integer(4, 4))
    for each in (source, model):
        minilow.calibrate(each, [X])
    np.testing.assert_array_equal(evaluate(model, X), evaluate(source, X))


def test_what_evaluation_does_not_see_may_differ():
    class Soft(Q.Sign):
        def gradient(self, x, g):
            return g

    for ours, theirs in (
        (Precision.binary(gradient_bits=8), Precision(Soft(), Q.Sign("identity"), accumulate="ordered")),
        (Precision.bfp(5), Precision.bfp(5, rounding="rne")),
    ):
        load_npz(saved(source := mlp(theirs)), model := mlp(ours))
        np.testing.assert_allclose(evaluate(model, X), evaluate(source, X), atol=1e-6)


@pytest.mark.parametrize(
    "make",
    [
        lambda bits: Q.LearnedInteger(bits),
        lambda bits: Sequential(L.Linear(6, 6), Q.LearnedInteger(bits)),
        lambda bits: Sequential(L.Linear(6, 6), Q.Integer(bits)),
        lambda bits: holding(Q.Integer(bits)),
        lambda bits: L.RNN(6, 2, precision=Precision.integer(8, bits)),
        lambda bits: L.Convolution2D(1, 2, 3, precision=Precision(weight=Q.Integer(bits))),
        lambda bits: Sequential(
            L.Linear(6, 6, precision=Precision.binary() if bits < 8 else None), L.BinaryLinear(6, 2)
        ),
    ],
)
def test_every_kind_of_layer_is_compared_also_under_a_path(make):
    file = saved(Chain(part=make(8), other=L.BinaryLinear(2, 2)))
    load_npz(file, make(8), path="part")
    with pytest.raises(ValueError, match="of another precision: part"):
        load_npz(file, make(4), path="part")


def test_an_ignored_head_may_have_another_precision():
    source, model = mlp(Precision.binary()), mlp(Precision.binary())
    model[2] = L.Linear(5, 7)
    load_npz(saved(source), model, ignore_names=["1/W", "1/b"])
    np.testing.assert_array_equal(model[0].W.array, source[0].W.array)


def test_the_file_also_loads_into_a_dict_of_its_arrays():
    source = mlp(Precision.binary())
    arrays = {name: np.zeros_like(x) for name, x in state(source).items()}
    load_npz(saved(source), arrays)
    np.testing.assert_equal(arrays, state(source))


@pytest.mark.parametrize("load", ["npz", "state dict"])
def test_steps_that_were_set_for_other_weights_start_again(load):
    source, model = mlp(None), started(mlp(Precision.integer()))
    source[0].W.array *= 20
    if load == "npz":
        load_npz(saved(source), model)
    else:
        names = {
            f"{i}.{theirs}": (i, ours) for i in (0, 2) for ours, theirs in (("W", "weight"), ("b", "bias"))
        }
        load_state_dict({name: getattr(source[i], ours).array for name, (i, ours) in names.items()}, model)
    np.testing.assert_allclose(model(X).array, source(X).array, atol=0.3)


@pytest.mark.parametrize("way", [{"strict": False}, {"ignore_names": without_quantizers}])
@pytest.mark.parametrize("precision", [None, Precision.integer()])
def test_steps_start_again_however_they_are_passed_over(precision, way):
    source, model = mlp(precision), started(mlp(Precision.integer()))
    source[0].W.array *= 20
    load_npz(saved(started(source)), model, **way)
    np.testing.assert_allclose(model(X).array, source(X).array, atol=0.3)


def test_a_layer_that_a_load_leaves_alone_keeps_its_steps():
    model = started(mlp(Precision.integer()))
    before = state(model[2])
    load_npz(saved(Sequential(L.Linear(6, 5))), model, strict=False)
    load_npz(saved(started(mlp(Precision.integer()))), model, ignore_names=lambda name: name[0] == "1")
    np.testing.assert_equal(state(model[2]), before)


def test_only_the_quantisers_of_a_precision_may_be_missing():
    with pytest.raises(ValueError, match="missing: 1/threshold"):
        load_npz(saved(Sequential(L.Linear(6, 4))), Sequential(L.Linear(6, 4), L.RSign(4)))
    for quantizer in (L.RSign(4), Q.Integer(8)):
        model = Sequential(L.Linear(6, 4, precision=Precision.integer()), F.dropout, quantizer)
        load_npz(saved(Sequential(L.Linear(6, 4), quantizer)), model)


@pytest.mark.parametrize("kind", [Q.LearnedInteger, Q.Integer])
def test_the_advice_for_a_quantiser_between_layers_works(kind):
    source, model = (started(Sequential(L.Linear(6, 6), kind(bits))) for bits in (8, 4))
    with pytest.raises(ValueError, match="of another precision") as error:
        load_npz(saved(source), model)
    advice = str(error.value).partition("ignore_names=")[2].partition(", or with")[0]
    load_npz(saved(source), model, ignore_names=eval(advice))
    np.testing.assert_array_equal(model[0].W.array, source[0].W.array)


def test_copyparams_takes_no_steps_of_another_width():
    with pytest.raises(ValueError, match="quantisers of the same formats"):
        mlp(Precision.integer(4, 4)).copyparams(started(mlp(Precision.integer(8, 8))))


def test_the_stored_formats_stay_readable():
    formats = json.loads(str(np.load(FIXTURE)["__minilow_formats__"]))
    assert formats["bitnet/0/weight_quantizer"] == "Ternary(method=absmean)"
    for name, precision in PRECISIONS.items():
        load_npz(FIXTURE, mlp(precision), path=name)
    with pytest.raises(ValueError, match="of another precision"):
        load_npz(FIXTURE, mlp(None), path="bitnet")


def tied(kind):
    a, b = (L.Linear(None if kind == "lazy" else 2, 2, nobias=True) for _ in range(2))
    if kind == "link":
        return Chain(a=a, b=a)
    b.W = minilow.Parameter(a.W.array) if kind == "array" else a.W
    return Chain(a=a, b=b)


@pytest.mark.parametrize("kind", ["parameter", "lazy", "link", "array"])
@pytest.mark.parametrize("names", [("a/W", "b/W"), ("a.weight", "b.weight")])
def test_a_tied_weight_takes_one_value(kind, names):
    def load(arrays, **options):
        arrays = dict(zip(names, arrays))
        return (
            load_npz(saved(arrays), model, **options)
            if "/" in names[0]
            else load_state_dict(arrays, model, **options)
        )

    before, W = state(model := tied(kind)), np.float32([[1, 2], [3, np.nan]])
    with pytest.raises(ValueError, match=f"tied here, but different in the file: {names[0]} and {names[1]}"):
        load([W, 2 * W])
    np.testing.assert_equal(state(model), before)
    load([W, W.copy()])
    np.testing.assert_array_equal(model.a.W.array, W)
    load([W, 2 * W], ignore_names=names[0])
    np.testing.assert_array_equal(model.a.W.array, 2 * W)


def test_a_shared_norm_takes_one_set_of_statistics():
    source, norm = Chain(a=L.BatchNormalization(6), b=L.BatchNormalization(6)), L.BatchNormalization(6)
    source.b(X)
    with pytest.raises(ValueError, match="a/avg_mean and b/avg_mean"):
        load_npz(saved(source), Chain(a=norm, b=norm))


if __name__ == "__main__":
    save_npz(FIXTURE, Chain(**{name: started(mlp(precision)) for name, precision in PRECISIONS.items()}))
