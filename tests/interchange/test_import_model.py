"""An imported model is a Link like any other."""

import copy
import io

import numpy as np
import pytest

import minilow
import minilow.functions as F
import minilow.links as L
import minilow.quantizers as Q
from minilow import Precision, cuda, inference, serializers
from tests.inference.models import evaluate, normal, ops, saved
from tests.interchange import test_onnx_import
from tests.interchange.test_onnx_import import File, by_runtime, length, quantized_and_back
from tests.support import release

g = test_onnx_import.g
FIXTURE = release.FIXTURES / "frozen_imported_v4.npz"
RNG = np.random.default_rng(0)
IMAGES = RNG.standard_normal((8, 3, 8, 8), np.float32)
IDS = RNG.integers(0, 11, (4, 6))


def weights(g, **shapes):
    """Return the names of random initializers, such as 'fc.weight' for `fc_weight`."""
    rng = np.random.default_rng(len(g.constants))
    arrays = {
        name.replace("_", "."): rng.standard_normal(shape, np.float32) / 3 for name, shape in shapes.items()
    }
    return [g.constant(abs(x) + 0.5 if "var" in name else x, name) for name, x in arrays.items()]


def resnet(g):
    h = g("Conv", "x", *weights(g, stem_weight=(8, 3, 3, 3)), pads=[1] * 4, name="conv")
    h = g(
        "Relu", g("BatchNormalization", h, *weights(g, norm_weight=8, norm_bias=8, mean=8, var=8), name="bn")
    )
    block = g("Conv", h, *weights(g, block_weight=(8, 8, 3, 3), block_bias=8), pads=[1] * 4, name="inner")
    h = g(
        "MaxPool", g("Relu", g("Add", h, block, name="add")), kernel_shape=[2, 2], strides=[2, 2], name="max"
    )
    h = g(
        "Flatten",
        g(
            "GlobalAveragePool",
            g("Concat", h, g("Sigmoid", h, name="gate"), axis=1, name="join"),
            name="mean",
        ),
    )
    return g.save(
        g("Gemm", h, *weights(g, fc_weight=(5, 16), fc_bias=5), transB=1, name="last"), ["n", 3, 8, 8]
    )


def transformer(g):
    def dense(x, name):
        W, b = weights(g, **{f"{name}Matrix": (8, 8), f"{name}_bias": 8})
        return g("Add", b, g("MatMul", x, W))

    def heads(x, name, *perm):
        return g("Transpose", g("Reshape", dense(x, name), [0, 0, 2, 4]), perm=perm)

    table, gamma, beta, token = weights(g, embed_weight=(11, 8), norm_weight=8, norm_bias=8, token=(1, 1, 8))
    h = g("Add", g("Gather", table, "x"), token)
    centred = g("Sub", h, g("ReduceMean", h, axes=[-1]))
    deviation = g("Sqrt", g("Add", g("ReduceMean", g("Pow", centred, 2.0), axes=[2]), 1e-5))
    h = g("Add", g("Mul", g("Cast", g("Div", centred, deviation), to=1), gamma), beta)
    scores = g("Div", g("MatMul", heads(h, "q", 0, 2, 1, 3), heads(h, "k", 0, 2, 3, 1)), 3.0)
    square = g("Concat", length(g, "x", 1), length(g, "x", 1), axis=0)
    causal = g("Trilu", g("Expand", np.array(True), square), upper=0)
    padding = g("Unsqueeze", g("Where", g("Equal", "x", 0), -5.0, 0.0), [1, 2])
    scores = g("Add", g("Where", causal, scores, -3e38), padding)
    h = g("MatMul", g("Softmax", scores, axis=3), heads(h, "v", 0, 2, 1, 3))
    h = dense(g("Reshape", g("Transpose", h, perm=[0, 2, 1, 3]), [0, 0, 8]), "out")
    h = g("Mul", g("Mul", h, g("Add", g("Erf", g("Div", h, 2**0.5)), 1.0)), 0.5)
    return g.save(g("MatMul", h, g("Transpose", table), name="/head/MatMul"), ["n", "t"], 17, dtype="i8")


def kinds(model):
    return {name[1:]: type(link) for name, link in model.namedlinks(skipself=True) if name.count("/") == 1}


def fit(model, x, labels, rate=0.01):
    """Return the losses before and after some steps."""
    optimizer = minilow.optimizers.Adam(rate).setup(model)

    def loss():
        return F.softmax_cross_entropy(model(x), labels)

    before = loss().item()
    for _ in range(20):
        optimizer.update(loss)
    return before, loss().item()


def test_a_network_becomes_named_links_that_give_its_results_in_either_mode(g):
    model = minilow.import_model(path := resnet(g))
    assert kinds(model) == {
        "stem": L.Convolution2D,
        "norm": L.BatchNormalization,
        "block": L.Convolution2D,
        "fc": L.Linear,
    }
    assert [name for name, _ in model.norm.namedparams()] == ["/beta", "/gamma"]
    mean = model.norm.avg_mean.copy()
    for y in (model(IMAGES).array, evaluate(model, IMAGES), model.freeze()(IMAGES)):
        np.testing.assert_allclose(y, by_runtime(path, IMAGES), 1e-4, 1e-5)
    assert (model.norm.avg_mean == mean).all()
    model.update_statistics = True
    model(IMAGES)
    assert (model.norm.avg_mean != mean).all()


def test_a_new_head_trains_and_is_saved(g, tmp_path):
    def with_new_head():
        model = minilow.import_model(g.path)
        model.fc = L.Linear(2)
        return model

    resnet(g)
    model, other = with_new_head(), with_new_head()
    before, after = fit(model, IMAGES, np.arange(8) % 2)
    assert after < before and all(param.grad is not None for param in model.params())
    serializers.save_npz(tmp_path / "weights.npz", model)
    serializers.load_npz(tmp_path / "weights.npz", other)
    for twin in (other, model.copy("copy"), copy.deepcopy(model)):
        np.testing.assert_array_equal(twin.freeze()(IMAGES), evaluate(model, IMAGES))


@pytest.mark.parametrize("form", ["QDQ", "QOperator"])
def test_a_new_head_is_not_clamped_to_the_old_ones_range(form, g):
    original = minilow.import_model(quantized(resnet(g), form))
    before, model = original(IMAGES).array, original.copy()
    model.fc = L.Linear(16, 2, initialW=0, initial_bias=np.float32([1000.5, -1000.5]))
    for y in (model(IMAGES).array, model.freeze()(IMAGES)):
        assert y.tolist() == [[1000.5, -1000.5]] * 8
    F.sum(model(IMAGES)).backward()
    assert model.fc.b.grad.tolist() == [8, 8] and all(param.grad is not None for param in model.params())
    np.testing.assert_array_equal(original(IMAGES).array, before)

    names = set(kinds(original))
    original.stem = original.stem.copy()  # which is no head
    assert set(kinds(original)) == names


def test_any_link_can_be_a_head_on_tokens(g):
    model = minilow.import_model(transformer(g))
    model.head_MatMul = minilow.Sequential(L.Linear(8, 5), F.relu, L.Linear(5, 3))
    y = evaluate(model, IDS)
    assert y.shape == (4, 6, 3)
    np.testing.assert_allclose(inference.freeze(model, IDS[:2, :5], dynamic=(1,))(IDS), y, 1e-4, 1e-5)


def test_a_head_under_another_name_is_warned_of(g):
    model = minilow.import_model(resnet(g))
    with pytest.warns(UserWarning, match="no layer classifier.* block, fc"):
        model.classifier = L.Linear(16, 2)


def test_lengths_that_the_file_does_not_state_are_warned_of(g):
    model = minilow.import_model(resnet(g))
    with pytest.warns(UserWarning, match=r"\(8, 3, 4, 16\), but the file states \(None, 3, 8, 8\)"):
        model(IMAGES.reshape(8, 3, 4, 16))


@pytest.mark.parametrize("op", ["MatMul", "Einsum"])
def test_a_matrix_that_is_no_layers_is_trained(op, g):
    settings = {"equation": "ij,bjk->bik"} if op == "Einsum" else {}
    model = minilow.import_model(g.save(g(op, *weights(g, mixer=(5, 6)), "x", **settings), ["n", 6, 4]))
    F.sum(model(normal(2, 6, 4))).backward()
    assert model.mixer.grad.all()


def test_spelt_out_layers_are_recognised_and_tied_weights_stay_tied(g):
    model = minilow.import_model(path := transformer(g))
    dense = dict.fromkeys(("q", "k", "v", "out", "head_MatMul"), L.Linear)
    assert kinds(model) == dense | {"embed": L.EmbedID, "norm": L.LayerNormalization}
    assert model.head_MatMul.W is model.embed.W and model.q.b.shape == (8,)
    assert isinstance(model.token, minilow.Parameter)
    frozen = inference.freeze(model, IDS, dynamic=(1,))
    assert {"Attention", "GELU"} <= set(ops(frozen)) and not {"Softmax", "Mean", "Exp"} & set(ops(frozen))
    for ids in (IDS, IDS[:1, :1], np.tile(IDS, 20)):
        np.testing.assert_allclose(frozen(ids), by_runtime(path, ids), 1e-4, 1e-5)


def test_weights_that_are_read_both_ways_round_stay_tied(g):
    (W,) = weights(g, encoder_weight=(3, 8))
    path = g.save(g("MatMul", g("Tanh", g("Gemm", "x", W, transB=1)), W), ["n", 8])
    model, x = minilow.import_model(path), normal(2, 8)
    assert model.count_params() == 24
    np.testing.assert_allclose(model.freeze()(x), by_runtime(path, x), 1e-5)


@pytest.mark.parametrize(("make", "x"), [(resnet, IMAGES), (transformer, IDS)])
def test_it_takes_a_precision(make, x, g, capsys):
    model = minilow.import_model(make(g))
    expected = evaluate(model, x)
    minilow.set_precision(model, Precision.integer())
    minilow.calibrate(model, [x])
    frozen = model.freeze()
    assert 0 < abs(frozen(x) - expected).max() < 0.05 * abs(expected).max()
    assert {y.dtype.name for key, y in frozen.trace(x).items() if key.endswith("sums")} == {"int64"}
    minilow.summary(model, x)
    assert "/norm " in capsys.readouterr().out


@pytest.mark.parametrize(("make", "x"), [(resnet, IMAGES), (transformer, IDS)])
def test_it_trains_alike_on_a_gpu(make, x, g, gpu):
    model = minilow.import_model(make(g))
    other = model.copy("copy").to_gpu()
    for each, batch in (model, x), (other, cuda.to_gpu(x)):
        F.sum(each(batch) ** 2).backward()
    for param, twin in zip(model.params(), other.params(), strict=True):
        np.testing.assert_allclose(cuda.to_cpu(twin.grad), param.grad, 1e-3, 1e-3)


def quantized(path, form):
    from onnxruntime import quantization

    class Reader(quantization.CalibrationDataReader):
        batches = iter([{"x": IMAGES}])

        def get_next(self):
            return next(self.batches, None)

    if form == "dynamic":
        quantization.quantize_dynamic(path, path, weight_type=quantization.QuantType.QUInt8)
    else:  # without VNNI, ONNX Runtime's products of 8-bit weights saturate
        settings = {"quant_format": quantization.QuantFormat[form], "per_channel": True, "reduce_range": True}
        quantization.quantize_static(
            path, path, Reader(), activation_type=quantization.QuantType.QUInt8, **settings
        )
    return path


@pytest.mark.parametrize("form", ["QDQ", "QOperator", "dynamic"])
def test_onnx_runtimes_quantisers_become_precisions(form, g):
    model = minilow.import_model(path := quantized(resnet(g), form))
    layers = [link for link in model.links() if isinstance(link, (L.Linear, L.Convolution2D))]
    kind = Q.MinMax if form == "dynamic" else Q.LearnedInteger
    assert [(type(link.precision.input), type(link.precision.weight)) for link in layers] == [
        (kind, Q.LearnedInteger)
    ] * 3
    expected = by_runtime(path, IMAGES, in_rows=False)
    for y in (model(IMAGES).array, inference.import_onnx(path)(IMAGES)):
        assert np.median(abs(y - expected)) < 1e-5 and abs(y - expected).max() < 0.02 * abs(expected).max()
    before, after = fit(model, IMAGES, np.arange(8) % 5, 0.003)
    assert after < before and all(link.W.grad.any() for link in layers)


@pytest.mark.parametrize(("step", "top"), [(0.01, np.inf), (6 / 255, 6)])
def test_an_activation_that_a_quantiser_stands_for_outlasts_it(step, top, g):
    h = quantized_and_back(g, g("Mul", "x", 5.0), step, np.int8(-128))
    model = minilow.import_model(
        g.save(g("MatMul", h, g.constant(np.eye(9, dtype="f4"), "fc.weight")), ["n", 9])
    )
    assert model.fc.input_quantizer.step == np.float32(step)
    minilow.set_precision(model, None)
    np.testing.assert_allclose(model(x := normal(4, 9)).array, (5 * x).clip(0, top), 1e-6)


def test_the_gradient_passes_through_moved_integers(g):
    codes = g("QuantizeLinear", g("MatMul", "x", *weights(g, fc_weight=(4, 4))), 0.1, np.uint8(99))
    left, _ = g("Split", g("Tile", codes, [1, 2]), axis=1, num_outputs=2, outputs=2)
    model = minilow.import_model(path := g.save(g("DequantizeLinear", left, 0.1, np.uint8(99)), ["n", 4]))
    F.sum(y := model(x := normal(3, 4))).backward()
    np.testing.assert_array_equal(y.array, by_runtime(path, x))
    np.testing.assert_allclose(model.fc.W.grad, np.tile(x.sum(0), (4, 1)), 1e-5)


def test_a_stored_import_keeps_its_results():
    stored = np.load(FIXTURE)
    frozen = inference.load(io.BytesIO(stored["model"]))
    assert {"Take", "Range"} <= set(ops(frozen))
    np.testing.assert_allclose(frozen(stored["x"]), stored["y"], 1e-6)


if __name__ == "__main__":
    g = File(FIXTURE.with_suffix(".onnx"))
    h = g("GatherElements", quantized_and_back(g, "x", 2.0, np.uint8(127)), g("Cast", "x", to=7), axis=1)
    codes, scale, zero = g("DynamicQuantizeLinear", h, outputs=3)
    sums = g("Cast", g("MatMulInteger", codes, np.uint8(np.arange(12).reshape(6, 2)), zero), to=1)
    path, x = g.save(g("Mul", sums, g("Mul", scale, 0.5)), ["n", 6]), np.float32(RNG.integers(-6, 6, (3, 6)))
    file = np.frombuffer(saved(inference.import_onnx(path)), np.uint8)
    np.savez_compressed(FIXTURE, model=file, x=x, y=by_runtime(path, x, in_rows=False))
    path.unlink()
