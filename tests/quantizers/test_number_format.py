"""The format that a quantiser declares is true of its values."""

import copy

import numpy as np
import pytest

import minilow
import minilow.links as L
import minilow.quantizers as Q
from minilow import inference
from minilow.kernels.number_format import FLOAT32
from minilow.kernels.ops import rounding
from minilow.quantizers import stored
from minilow.quantizers.activation import ActivationBinarizer
from minilow.quantizers.base import BUILT_IN
from minilow.quantizers.shifted_sign import RSign
from tests.inference.models import reloaded

X = np.float32(np.random.default_rng(0).integers(-40, 40, (4, 6)) / 16)  # with ties and zeros
QUANTIZERS = [
    *(Q.Sign(), Q.Sign(zero=-1), Q.Sign(zero=0), Q.Step(), ActivationBinarizer(), RSign(), Q.XNOR()),
    *(Q.DoReFa(), Q.DoReFa(3), Q.DoReFaActivation(1), Q.DoReFaActivation(3), Q.Ternary()),
    *(Q.Integer(4), Q.Integer(4, "channel"), Q.Integer(4, "token"), Q.Fixed(4, 3, rounding="stochastic")),
    *(Q.Fixed(4, 3, rounding="down", overflow="wrap"), Q.LearnedInteger(3, "channel", asymmetric=True)),
    *(Q.BFP(3, "tile", 2), Q.Float("e4m3"), Q.Float("e5m2", scaling="channel"), Q.MX("e2m1", 2)),
    Q.MinMax(),
]


def test_every_built_in_is_among_the_cases():
    assert {*map(type, QUANTIZERS), Q.GroupedInteger} == set(BUILT_IN.values())


def test_a_grouped_quantizers_format_gives_its_values():
    quantizer = Q.GroupedInteger(4)
    levels = quantizer(X).array / quantizer.step
    format = stored.format_of(quantizer)
    assert (format.bits, format.block) == (4, (1, 32))
    assert np.isin(levels, range(format.low, format.high + 1)).all()


@pytest.mark.parametrize("quantizer", QUANTIZERS, ids=repr)
def test_the_format_gives_the_values(quantizer):
    quantizer = copy.deepcopy(quantizer)
    quantizer(X)  # which starts what it learns
    with minilow.using_config("train", False):
        y = quantizer(X).array
    format = stored.format_of(quantizer)
    assert format.bits == quantizer.bits
    assert {format} == {stored.format_of(stored.rebuild(stored.describe(quantizer)))}
    if format.threshold is not None:
        assert np.array_equal(y, np.where(format.least_high() <= X, format.high, format.low) * format.step)
    elif format.is_fixed:
        steps, zeros = np.float32(format.steps or [1]), np.int32(format.zeros) if format.zeros else None
        assert np.array_equal(y, rounding.to_values(X, format.levels, steps, zeros) / format.gain)
    elif format.is_absmax:
        step = abs(X).max(None if format.block == "tensor" else 1, keepdims=True) / format.high
        assert np.array_equal(y, np.rint(X / step) * step)


def test_a_forward_pass_of_ones_own_voids_the_format():
    class Halves(Q.Fixed):
        def quantize(self, x):
            return np.rint(2 * x) / 2

    class Soft(Q.Fixed):
        def gradient(self, x, g):
            return g

    patched = Q.Fixed(4, 2)
    patched.quantize = np.rint
    assert [stored.format_of(q) for q in (Halves(4, 2), patched, Q.Quantizer(), None)] == [FLOAT32] * 4
    assert stored.format_of(Soft(4, 2)) == stored.format_of(Q.Fixed(4, 2))


@pytest.mark.parametrize("name", ["Sign", "Mine"])
def test_a_quantizer_of_ones_own_takes_no_name_in_files(name):
    with pytest.raises(TypeError, match="cannot take the name"):
        type("Mine", (Q.Quantizer,), {"__module__": __name__}, name=name)


@pytest.mark.parametrize(("rounds_first", "expected"), [(False, [2, 2, 6, -2]), (True, [0, 4, 4, 0])])
def test_the_zero_points_place_reaches_the_kernels_and_the_file(rounds_first, expected):
    quantizer = Q.LearnedInteger(8, signed=False, asymmetric=True, rounds_first=rounds_first)
    quantizer.start(True, np.float32([2]), np.int32([127]))
    identity = {
        "initialW": np.eye(4, dtype=np.float32),
        "precision": minilow.Precision(quantizer, Q.Fixed(2, 0)),
    }
    x = np.float32([[1, 3, 5, -1]])
    for layer in (quantizer, L.Linear(4, 4, **identity)):
        assert layer(x).array.tolist() == [expected]
        assert reloaded(inference.freeze(minilow.Sequential(layer), x))(x).tolist() == [expected]
