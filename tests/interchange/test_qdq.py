"""Quantise-dequantise files: what ONNX Runtime fuses, and how near its results are to the frozen model's."""

import collections

import numpy as np
import pytest

import minilow
import minilow.functions as F
import minilow.links as L
import minilow.quantizers as Q
from minilow import Precision, Sequential, cli, inference
from minilow.inference.graph.affine import FoldedWeights
from minilow.inference.graph.byte_formats import as_bytes
from minilow.interchange.onnx.int8_weights import in_int8
from minilow.quantizers.stored import format_of
from tests.inference import models
from tests.inference.models import Lambda, conv, dense, evaluate, norm, normal

onnx = pytest.importorskip("onnx")
onnxruntime = pytest.importorskip("onnxruntime")
INT8, FLOATS = Precision.integer(), Precision()
ON_FLOATS = {"Conv", "FusedConv", "Gemm", "MatMul", "BatchNormalization", "Add", "Relu", "DequantizeLinear"}
BYTES = as_bytes(format_of(Q.Fixed(8, 0, signed=False)))


@pytest.fixture
def export(tmp_path):
    """Return the file's results on x, and the operators that are left once ONNX Runtime has fused them."""

    def run(model, example, x):
        inference.export_onnx(model, example, path := tmp_path / "model.onnx", format="qdq")
        onnx.checker.check_model(path, full_check=True)
        assert {node.domain for node in onnx.load(path).graph.node} == {""}
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = 1, 3
        options.optimized_model_filepath = str(tmp_path / "fused.onnx")
        session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
        fused = onnx.load(tmp_path / "fused.onnx").graph.node
        return session.run(None, {"input": x})[0], collections.Counter(node.op_type for node in fused)

    return run


def error(y, expected):
    return np.linalg.norm(y - expected) / np.linalg.norm(expected)


def calibrated(model, x):
    """Its norms have scales of both signs, and of zero."""
    minilow.calibrate(models.trained(model, x), [x])
    return model


def block(precision, activation=F.relu):
    body = Sequential(conv(8, precision, pad=1), norm(), F.relu, conv(8, precision, pad=1), norm())
    return Lambda(lambda m, x: activation(x + m.body(x)), body=body)


def resnet(precision):
    stem = conv(8, precision, pad=1), norm(), F.relu, models.pool(2)
    return Sequential(
        *stem, block(precision), block(precision), lambda x: F.mean(x, (2, 3)), dense(5, precision)
    )


def mobilenet(precision):
    def relu6(x):
        return F.clipped_relu(x, 6.0)

    wide = (
        conv(16, precision, 1),
        norm(),
        relu6,
        conv(16, precision, stride=2, pad=1, groups=16),
        norm(),
        relu6,
    )
    narrow = conv(8, precision, 1), norm(), block(precision, F.identity)
    return Sequential(*wide, *narrow, lambda x: F.average_pooling_2d(x, 3, 2, 1), dense(5, precision))


@pytest.mark.parametrize(
    ("network", "weight_bits"), [(resnet, 8), (resnet, 4), (mobilenet, 8), (models.branches, 8)]
)
def test_a_network_runs_on_integers_from_end_to_end(network, weight_bits, export):
    x = normal(16, 3, 12, 12)
    frozen = inference.freeze(calibrated(network(Precision.integer(weight_bits)), x), x)
    for example in (None, 0 * x[:1], x):
        y, operators = export(frozen, example, x)
        assert not ON_FLOATS & operators.keys() and operators["QuantizeLinear"] == 1
        assert error(y, frozen(x)) < 0.03


@pytest.mark.parametrize(
    "name", ["int8", "zero points", "packed", "bitnet", "integer lines", "integer decoder"]
)
def test_other_formats_agree_and_import_again(name, export, tmp_path):
    model, x = models.build(name)
    y, _ = export(model, x, x)
    assert error(y, evaluate(model, x)) < 0.05
    assert error(inference.import_onnx(tmp_path / "model.onnx")(x), y) < 0.01


@pytest.mark.parametrize("input", [Q.Integer(8, "token"), Q.LearnedInteger(8)], ids=repr)
def test_a_transformer_multiplies_integers_at_any_length(input, export):
    model = minilow.models.Transformer(20, 16, 1, 2, precision=Precision(input, Q.Integer(7, "channel")))
    model(ids := np.arange(36, dtype=np.int32).reshape(4, 9) % 20)
    y, operators = export(inference.freeze(model, ids, dynamic=(1,)), None, ids[:, :5])
    assert operators["MatMulIntegerToFloat"] == 7
    assert error(y, evaluate(model, ids[:, :5])) < 0.01


def test_dense_layers_are_fused_whatever_follows_them(export):
    signed = Precision(Q.LearnedInteger(8, signed=True), Q.Integer(7, "channel"))
    layers = dense(9, signed), F.relu, dense(9, signed), F.tanh, dense(4, signed), F.relu
    model = calibrated(Sequential(*layers), x := normal(8, 12))
    y, operators = export(model, x, x)
    assert operators["QGemm"] == 3 and error(y, evaluate(model, x)) < 0.01


def test_a_float_layer_is_not_rounded_by_the_runtime(export):
    x = normal(8, 4, 9, 9)
    model = calibrated(Sequential(conv(8, INT8), conv(8, FLOATS), F.relu, conv(8, INT8), dense(4, INT8)), x)
    y, operators = export(model, x, x)
    assert operators["QLinearConv"] == 2 and error(y, evaluate(model, x)) < 0.03


def test_two_roundings_in_a_row_keep_their_steps(export):
    model = Sequential(
        Q.Fixed(8, 4), L.Linear(9, 4, initial_bias=3, precision=Precision(Q.Fixed(8, 1), Q.Fixed(6, 5)))
    )
    x = 4 * normal(8, 9)
    np.testing.assert_array_equal(export(model, x, x)[0], evaluate(model, x))


def test_the_last_convolution_is_not_rounded(export):
    x = normal(8, 4, 9, 9)
    model = calibrated(Sequential(conv(8, INT8), F.relu), x)
    assert error(export(model, x, x)[0], evaluate(model, x)) < 1e-3


def test_a_range_that_no_step_tells_needs_real_inputs(export):
    x = normal(8, 4, 9, 9)
    model = calibrated(Sequential(conv(8, INT8), F.silu, dense(4, INT8)), x)
    with pytest.warns(UserWarning, match="run /0 on floats.*real inputs"):
        blind, operators = export(model, 0 * x, x)
    assert not operators["QLinearConv"]
    informed, operators = export(model, x[:1], x)
    assert operators["QLinearConv"] == 1
    assert max(error(y, evaluate(model, x)) for y in (blind, informed)) < 0.04


def test_the_example_widens_a_range_for_terms_that_cancel(export):
    links = {name: conv(4, INT8, 1) for name in "ab"}
    model = Lambda(lambda m, x: m.out((m.a(x) + 20) + (m.b(x) - 20.5)), **links, out=dense(4, INT8))
    model = calibrated(model, x := normal(8, 4, 5, 5))
    assert error(export(model, x, x)[0], evaluate(model, x)) < 0.1


@pytest.mark.parametrize("shape", [(6, 10), (6, 3, 3, 3)])
def test_no_pair_of_products_saturates_on_a_white_image(shape):
    W = np.random.default_rng(0).integers(60, 128, shape) * np.array([1, -1] * 3).reshape(
        -1, *[1] * (len(shape) - 1)
    )
    new = in_int8(FoldedWeights(W, np.ones(6), np.zeros(6)), BYTES, top_share=1)
    rows = np.moveaxis(new.W.astype(int), 1, -1).reshape(6, -1)
    assert abs(np.add.reduceat(255 * rows, range(0, rows.shape[1], 2), axis=1)).max() < 2**15
    np.testing.assert_allclose(rows.sum(1) * new.scale, W.reshape(6, -1).sum(1), atol=1)


def test_seven_bit_weights_keep_their_integers():
    W = np.array([[-64, -64, 63, 63]] * 2)
    new = in_int8(FoldedWeights(W, np.array([0.5, -0.25]), np.array([3.0, 3.0])), BYTES, top_share=1)
    assert new.W.tolist() == [[-64, -64, 63, 63], [64, 64, -63, -63]]
    assert (new.scale.tolist(), new.bias.tolist()) == ([0.5, 0.25], [6, 12])


def test_a_vanishing_scale_keeps_its_bias():
    weights = FoldedWeights(np.full((3, 4), -128), np.array([0, 1e-20, -1]), np.array([5.0, -5, 0]))
    new = in_int8(weights, BYTES, top_share=0)
    np.testing.assert_allclose(new.bias * new.scale, weights.bias, rtol=1e-6)
    np.testing.assert_allclose(new.W * new.scale[:, None], [[0] * 4, [0] * 4, [128] * 4], atol=1e-5)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("pixels", "BitLinear in /2 to QDQ: it is a binary layer"),
        ("tokens", "Convolution2D in /0 to QDQ: its input must round"),
        ("wide levels", "Linear in /0 to QDQ: its input must round"),
        ("block weights", "Linear in /0 to QDQ: its weights must be"),
        ("wrapping", "Convolution2D in /0 to QDQ: it must have no accumulator"),
    ],
)
def test_what_has_no_such_form_is_named(name, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        inference.export_onnx(*models.build(name), tmp_path / "model.onnx", format="qdq")
    assert not list(tmp_path.iterdir())


def test_the_command_line_writes_it(tmp_path):
    inference.freeze(*models.build("int8")).save(source := tmp_path / "model.npz")
    cli.main(["convert", str(source), str(out := tmp_path / "model.onnx"), "--format", "qdq"])
    assert {"Conv", "QuantizeLinear"} <= {node.op_type for node in onnx.load(out).graph.node}


def test_a_language_model_runs_on_integers_up_to_its_head(export):
    model = minilow.models.Transformer(90, 64, 1, 2, context=8)
    ids = np.random.default_rng(0).integers(90, size=(16, 8), dtype=np.int32)
    small = minilow.quantize(model, [ids])
    y, operators = export(small, ids, ids)
    assert operators["MatMulIntegerToFloat"] == sum(isinstance(x, L.Linear) for x in small.blocks.links())
    assert error(y, evaluate(small, ids)) < 0.03
