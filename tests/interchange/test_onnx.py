"""Exported models, run by ONNX Runtime."""

import numpy as np
import pytest

import minilow
import minilow.functions as F
import minilow.links as L
import minilow.quantizers as Q
from minilow import Precision, Sequential, inference
from tests.inference import models
from tests.inference.models import Lambda, build, evaluate, normal, on_purpose

pytestmark = on_purpose
onnx = pytest.importorskip("onnx")
onnxruntime = pytest.importorskip("onnxruntime")


@pytest.fixture
def export(tmp_path):
    def run(model, example, format="onnx"):
        inference.export_onnx(model, example, path := tmp_path / "model.onnx", format=format)
        onnx.checker.check_model(path, full_check=True)
        assert {node.domain for node in onnx.load(path).graph.node} == {""}
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
        return lambda **inputs: session.run(None, inputs)

    return run


@pytest.mark.parametrize("name", models.FOLDED | models.OTHERS | models.INTEGERS)
def test_results_agree_at_any_batch_size(name, export):
    model, x = build(name)
    run = export(model, x[:1])
    for batch in (x, x[:1]):
        expected = evaluate(model, batch)
        for a, b in zip(
            run(input=batch), expected if isinstance(expected, tuple) else [expected], strict=True
        ):
            np.testing.assert_allclose(a, b, rtol=1e-4, atol=1e-4, strict=True)


@pytest.mark.parametrize(
    "quantizer", [Q.Sign(), Q.Sign(zero=-1), Q.Sign(zero=0), Q.Step(), Q.Step(zero=1)], ids=repr
)
def test_the_value_at_zero(quantizer, export):
    x = np.array([[-1], [-0.0], [0], [1]], np.float32)
    expected = [quantizer._low, quantizer.zero, quantizer.zero, 1]
    for model in (Sequential(quantizer), L.Linear(1, 1, True, 1, precision=Precision(quantizer, Q.Sign()))):
        assert export(model, x)(input=x)[0].ravel().tolist() == expected


def test_a_scaled_sum_of_zero_keeps_its_sign(export):
    layer, x = L.Convolution2D(None, 40, 3, nobias=True, precision=Precision.xnor()), normal(4, 20, 6, 6)
    model = models.trained(Sequential(layer, lambda y: F.concat([Q.Sign()(y), y])), x)
    expected = evaluate(model, x)
    assert (expected[:, 40:] == 0).any()
    np.testing.assert_array_equal(export(model, x)(input=x)[0][:, :40], expected[:, :40])


@pytest.mark.parametrize("overflow", ["saturate", "wrap"])
@pytest.mark.parametrize("rounding", ["rne", "rnaz", "rntz", "rtz", "up", "down", "stochastic"])
def test_every_rounding_of_fixed_point(rounding, overflow, export):
    model = Sequential(Q.Fixed(4, 1, signed=rounding != "up", rounding=rounding, overflow=overflow))
    x = np.append(np.arange(-90, 90) / 8, [0.24999999, -1e9, 3e30]).astype(np.float32)[None]
    np.testing.assert_array_equal(export(model, x)(input=x)[0], evaluate(model, x))


@pytest.mark.parametrize("scaling", ["tensor", "channel", "token"])
def test_steps_that_follow_the_data(scaling, export):
    model, x = Sequential(Q.Integer(5, scaling)), normal(3, 4, 5)
    x[1] = 0
    np.testing.assert_array_equal(export(model, x)(input=x)[0], evaluate(model, x))


@pytest.mark.parametrize("layer", [L.Linear, lambda *sizes, **options: L.Convolution2D(*sizes, 3, **options)])
def test_sums_beyond_float32_wrap_exactly(layer, export):
    precision = models.narrow(Q.Fixed(8, 6, signed=False), Q.Fixed(8, 7), 16)
    model = layer(None, 4, nobias=True, initialW=minilow.initializers.Normal(0.1), precision=precision)
    model(x := 3 + normal(2, 300, 3, 3))
    model.W.array += 0.8
    np.testing.assert_array_equal(export(model, x)(input=x)[0], evaluate(model, x))


@pytest.mark.parametrize("input", [Q.Sign(), Q.Fixed(2, 0), Q.Integer(2, "token")], ids=repr)
def test_an_integer_sum_of_zero_is_zero(input, export):
    model, x = L.Linear(60, 50, True, precision=Precision(input, Q.Ternary())), normal(20, 60)
    expected = evaluate(model, x)
    assert (expected == 0).any()
    np.testing.assert_array_equal(export(model, x)(input=x)[0], expected)


def test_a_frozen_model_with_several_inputs_and_fp8_weights(export):
    out = L.Linear(12, 2, precision=Precision(weight=Q.Float("e4m3")))
    model = Lambda(lambda m, ids, x: m.out(m.embed(ids) * x), embed=L.EmbedID(9, 4, ignore_label=-1), out=out)
    ids, x = np.array([[0, 8, -1], [3, 3, 1]], np.int32), normal(2, 3, 4)
    run = export(models.reloaded(inference.freeze(model, (ids, x))), None)
    np.testing.assert_allclose(run(input0=ids, input1=x)[0], evaluate(model, ids, x), atol=1e-5)


def test_what_onnx_lacks_is_named(tmp_path):
    for arguments, message in [
        (build("lstm"), "Recurrence in .* its activations are BFP"),
        (build("bfp"), "Convolution2D in /2 to ONNX: its activations are BFP"),
        (build("saturating"), "Convolution2D in /0 to ONNX: its accumulator saturates"),
        ((Sequential(F.relu), normal(1, 2, dtype=np.float64)), "only float32"),
        ((Sequential(models.pool(2, return_indices=True)), normal(1, 1, 4, 4)), "MaxPooling2D"),
    ]:
        with pytest.raises(ValueError, match=message):
            inference.export_onnx(*arguments, tmp_path / "model.onnx")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("cover_all", [False, True])
def test_the_batch_as_an_axis_of_an_image(cover_all, export):
    def pool(x):
        return F.max_pooling_2d(x, 3, 2, 1, cover_all=cover_all)

    model, x = Sequential(lambda x: x[None, None], L.Convolution2D(1, 2, 3, 2, 1), pool), normal(9, 6)
    run = export(model, x)
    for count in range(1, 10):
        np.testing.assert_allclose(
            run(input=x[:count])[0], evaluate(model, x[:count]), atol=1e-5, strict=True
        )


@pytest.mark.parametrize("format", ["onnx", "qdq"])
@pytest.mark.parametrize(("rounds_first", "expected"), [(False, [2, 2, 6, 6]), (True, [0, 4, 4, 8])])
def test_a_zero_point_keeps_its_place_in_the_rounding(format, rounds_first, expected, export):
    quantizer = Q.LearnedInteger(8, signed=False, asymmetric=True, rounds_first=rounds_first)
    quantizer.start(True, np.array([2.0]), np.array([51]))
    x = np.array([[1], [3], [5], [7]], np.float32)
    for model in (
        Sequential(quantizer),
        L.Linear(1, 1, True, 1, precision=Precision(quantizer, Q.Fixed(4, 0))),
    ):
        assert evaluate(model, x).ravel().tolist() == expected
        assert export(model, x, format)(input=x)[0].ravel().tolist() == expected


def on_integers(x):
    x = F.identity(x)
    other, mask = x[:, ::-1], np.arange(4) % 2 == 0
    results = abs(x), x + other, x * other, F.maximum(x, other), F.minimum(x, other), F.where(mask, x, other)
    results += x.max(1), x.min(1), x.argmax(1), x < other, F.pad(x, (0, 1), "constant", constant_values=1)
    if x.dtype == bool:
        return *results, x.sum(1, bool), x.mean(1, bool)
    small = x[:, 1::2]
    return *results, -x, x - other, small**3, small.sum(1, x.dtype), small.mean(1, x.dtype)


@pytest.mark.parametrize(
    "dtype", ["bool", "int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64"]
)
def test_arithmetic_on_masks_and_integers(dtype, export):
    low, high = (0, 1) if dtype == "bool" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    x = np.array([[high, 0, low, 120], [high // 2 + 1, 101, high - 1, 100]], dtype)
    model = Sequential(on_integers)
    for y, expected in zip(export(model, x)(input=x), evaluate(model, x), strict=True):
        np.testing.assert_array_equal(y, expected, strict=True)


@pytest.mark.parametrize("length", [8, 19])
def test_mx_integers_are_rounded_exactly(length, export):
    model, x = Sequential(Q.MX("int8", 8)), normal(3, 40, length)
    x[0, 0] = 0
    x[1, :, 0] = 2.0 ** np.arange(-20, 20)
    x[2, :, 0] = np.nextafter(x[1, :, 0], np.float32(0))
    x[1:, :, 1:] *= x[1:, :, :1] / 8
    np.testing.assert_array_equal(export(model, x)(input=x)[0], evaluate(model, x))


@pytest.mark.parametrize(("format", "group"), [("onnx", None), ("onnx", 32), ("qdq", None)])
def test_a_quantised_head(format, group, export):
    x = normal(3, 5, 40)
    layers = Sequential(lambda x: x.reshape(-1, 40), L.Linear(40, 90))
    model = minilow.quantize(layers, [x], group=group)
    np.testing.assert_allclose(export(model, x, format)(input=x)[0], evaluate(model, x), atol=1e-5)
