"""A new kind of operand is one class, its kernels and its rows in the table."""

import numpy as np
import pytest

import minilow
import minilow.functions as F
import minilow.links as L
import minilow.quantizers as Q
from minilow import Precision, Variable, inference, kernels
from minilow.kernels.matmul import table
from minilow.kernels.operand import Operand, Plan
from tests.inference.models import evaluate, normal, reloaded
from tests.support.families import using


class Bytes(Operand):
    kind = "bytes"

    def __init__(self, codes):
        self.codes = codes

    shape = property(lambda self: self.codes.shape)
    like = property(lambda self: np.empty(0, np.float32))

    def unpack(self):
        return self.codes.astype(np.float32)

    def map_rows(self, change):
        return Bytes(change(self.codes))


class Whole(Q.Quantizer):
    bits = 8

    def quantize(self, x):
        return np.rint(4 * x)


class Encoded(Whole):
    def encode(self, x):
        return Bytes(self.quantize(x).astype(np.int8))


def integer_product(a, b, engine, bias):
    def run(a, out=None):
        return (a.codes.astype(np.int32) @ b.codes.swapaxes(1, 2)).astype(np.float32) + bias

    return Plan("int8", run)


LAYERS = {
    "dense": lambda precision: L.Linear(None, 50, precision=precision),
    "convolution": lambda precision: L.Convolution2D(None, 8, 2, pad=1, groups=2, precision=precision),
    "matmul": lambda precision: lambda x: F.matmul(x, x, transb=True, precision=precision),
    "recurrent": lambda precision: lambda x: L.RNN(3, 5, precision=precision)(x[0])[0],
}


@pytest.mark.parametrize("other", [None, Q.Sign(), "same"], ids=str)
@pytest.mark.parametrize("layer", LAYERS)
def test_a_kind_with_no_rows_is_multiplied_as_floats(layer, other):
    results = []
    for quantizer in (Whole(), Encoded()):
        partner = quantizer if other == "same" else other
        for precision in (Precision(quantizer, partner), Precision(partner, quantizer)):
            minilow.random.seed(0)
            x = Variable(normal(2, 4, 3, 3))
            F.sum((y := LAYERS[layer](precision)(x)) * y).backward()
            results += [y.array, x.grad]
    for got, expected in zip(results[4:], results):
        np.testing.assert_allclose(got, expected, rtol=0, atol=1e-5 * abs(expected).max())


def test_a_row_gives_it_a_kernel(monkeypatch, capsys):
    rows = {("product", "bytes", "bytes"): [table.Candidate(integer_product)]}
    monkeypatch.setattr(table, "KERNELS", table.Table(table.KERNELS.rows | rows))
    layer, x = L.Linear(7, 3, initialW=normal(3, 7), precision=Precision(Encoded(), Encoded())), normal(2, 7)
    np.testing.assert_array_equal(layer(x).array, np.rint(4 * x) @ np.rint(4 * layer.W.array).T)
    minilow.summary(layer, x)
    assert capsys.readouterr().out.splitlines()[1].endswith("int8")


def test_frozen_records_take_their_kernels_from_the_same_table(monkeypatch):
    model, x = minilow.Sequential(L.BinaryConvolution2D(3, 4, 3), L.BinaryLinear(None, 2)), normal(2, 3, 5, 5)
    asked, plan = [], table.look_up
    monkeypatch.setattr(
        table,
        "look_up",
        lambda rows, job, a, b, *rest: asked.append((job, a.kind, b.kind)) or plan(rows, job, a, b, *rest),
    )
    expected, trained = evaluate(model, x), list(asked)
    frozen = reloaded(inference.freeze(model, x))  # which has not run yet, so has no plans
    asked.clear()
    with using("reference"):  # which makes no native plans
        np.testing.assert_array_equal(frozen(x), expected)
    assert asked == trained == [("convolution", "bits", "bits"), ("product", "bits", "bits")]
    assert isinstance(kernels.pack(x), Operand)


def test_a_kernel_is_chosen_once_for_each_type_of_operands(monkeypatch):
    asked = []

    def suits(a, b, engine):
        asked.append(a.shape)
        return True

    rows = {("product", "bytes", "bytes"): [table.Candidate(integer_product, suits)]}
    monkeypatch.setattr(table, "KERNELS", table.Table(rows))
    layer = L.Linear(7, 3, precision=Precision(Encoded(), Encoded()))
    for count in (2, 2, 5, 2, 5):
        layer(normal(count, 7))
    minilow.clear_cache()
    layer(normal(2, 7))
    assert asked == [(1, 2, 7), (1, 5, 7), (1, 2, 7)]
