"""The table of layers."""

import re

import numpy as np

import minilow
import minilow.links as L
import minilow.quantizers as Q
from minilow import Precision, Sequential
from tests.inference import models
from tests.inference.models import normal


def printed(capsys, model, x):
    minilow.summary(model, x)
    return [re.split(r"\s{2,}", line.strip()) for line in capsys.readouterr().out.splitlines()]


def test_rows_and_totals(capsys):
    model = Sequential(
        *(L.Convolution2D(2, 8, 3, groups=2), models.pool(2), L.BatchNormalization(8)),
        *(
            L.BinaryLinear(32, 40, binarize_input=False),
            L.BinaryLinear(40, 8),
            L.Linear(8, 4, precision=Precision(*[Q.Float((2, 1))] * 2)),
        ),
    )
    lines = printed(capsys, model, normal(5, 2, 6, 6))
    table, floats = "sum table", "fma" if minilow.kernels.info()["isa"].startswith("avx") else "blas"
    assert lines[1:8] == [
        ["/0", "Convolution2D", "2x6x6", "8x4x4", "32", "32", "0", "1,152", "320", "depthwise"],
        ["MaxPooling2D", "8x4x4", "8x2x2", "32", "0"],
        ["/1", "BatchNormalization", "8x2x2", "8x2x2", "32", "128"],
        ["/2", "BinaryLinear", "32", "40", "32", "1", "0", "1,280", "160", table],
        ["/3", "BinaryLinear", "40", "8", "1", "1", "320", "0", "40", "popcount"],
        ["/4", "Linear", "8", "4", "4", "4", "0", "32", "32", floats],
        ["total", "320", "2,464", "680"],
    ]
    assert minilow.kernels.info()["isa"] in lines[8][0]


def test_integer_products_have_a_column_and_name_their_accumulator(capsys):
    narrow = Precision(Q.Fixed(4, 2), Q.Fixed(4, 2), accumulate=Q.Accumulator(9, "saturate"))
    model = Sequential(
        L.Linear(20, 16, True, precision=Precision(Q.Fixed(8, 7), Q.Sign())),
        L.Linear(16, 8, True, precision=narrow),
        L.Linear(8, 4, True, precision=Precision(Q.Sign(), Q.Sign(), accumulate=Q.Accumulator(16))),
        L.Linear(4, 2, True, precision=Precision(weight=Q.Ternary())),
    )
    lines = printed(capsys, model, normal(5, 20))
    assert [line[4:] for line in lines[:4]] == [
        ["input bits", "weight bits", "binary MACs", "integer MACs", "float MACs", "bytes", "kernel"],
        ["8", "1", "0", "320", "0", "40", "int8"],
        ["4", "4", "0", "128", "0", "64", "int8 in order, 9-bit saturate"],
        ["1", "1", "32", "0", "0", "4", "popcount, 16-bit wrap"],
    ]
    assert lines[5] == ["total", "32", "448", "8", "110"]


def test_a_shared_layer_is_stored_once_and_a_switched_off_one_is_float(capsys):
    layer = L.BinaryLinear(8, 8)
    assert printed(capsys, Sequential(layer, layer), normal(1, 8))[3] == ["total", "128", "0", "8"]
    layer.quantize_weight = False
    assert printed(capsys, layer, normal(1, 8))[1][4:9] == ["1", "32", "0", "64", "256"]


def test_a_model_that_has_never_run_stays_so(capsys):
    model = Sequential(L.Linear(6), L.BatchNormalization(), L.ElasticLinear(None, 3))
    state = minilow.random.get_state()
    lines = printed(capsys, model, normal(2, 4))
    assert lines[3][:7] == ["/2", "ElasticLinear", "6", "3", "1", "1", "18"]
    assert model[0].W.array is None and model[1].avg_mean is None and not model[2].initialized
    assert np.array_equal(minilow.random.get_state(), state)


def test_a_recurrent_layer(capsys):
    lines = printed(capsys, L.BFPLSTM(3, 5, batch_first=True), normal(2, 7, 3))
    assert lines[1][:4] == ["/cells/0", "Recurrence", "7x3", "7x5"]
    assert lines[1][4:9] == ["8", "8", "0", f"{7 * 20 * (3 + 5):,}", f"{20 * (3 + 5) + 2 * 20 * 4}"]


def test_it_says_why_a_model_cannot_be_frozen(capsys):
    lines = printed(capsys, Sequential(L.Linear(4, 2), lambda x: x / len(x)), normal(2, 4))
    assert lines[-1][0].startswith("no frozen file: cannot freeze Divide")
