"""One frozen model, and one ONNX file, for inputs of any size."""

import io

import numpy as np
import pytest

import minilow
import minilow.functions as F
import minilow.links as L
from minilow import Sequential, inference
from minilow.inference.graph.nodes import leaves
from tests.inference import models
from tests.inference.models import DYNAMIC, Lambda, evaluate, frozen_at_any_size, normal, on_purpose, saved
from tests.inference.test_freeze import assert_same
from tests.support import release
from tests.support.families import using

pytestmark = on_purpose
FIXTURE = release.FIXTURES / "frozen_v2.npz"
IN_FIXTURE = ("pyramid", "masked", "streaming lstm")
SIZES = (1, 1), (2, 5), (3, 4), (1, 11), (7, 8)  # a batch, and a length


@pytest.mark.parametrize("name", DYNAMIC)
def test_any_size_gives_evaluations_bits(name):
    frozen, model, inputs = frozen_at_any_size(name)
    for size in SIZES:
        assert_same(frozen(*inputs(*size)), evaluate(model, *inputs(*size)))
    assert all(len(y) == 0 for y in leaves(frozen(*(x[:0] for x in inputs(1, 7)))))
    with using("reference"):
        frozen, model, inputs = frozen_at_any_size(name)
        assert_same(frozen(*inputs(2, 7)), evaluate(model, *inputs(2, 7)))


@pytest.mark.parametrize("name", DYNAMIC)
def test_onnx_takes_any_size(name, tmp_path):
    onnx, onnxruntime = pytest.importorskip("onnx"), pytest.importorskip("onnxruntime")
    frozen, _, inputs = frozen_at_any_size(name)
    inference.export_onnx(frozen, None, path := tmp_path / "model.onnx")
    onnx.checker.check_model(path, full_check=True)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(path, options)
    for batch in (inputs(*size) for size in SIZES):
        results = session.run(None, {x.name: array for x, array in zip(session.get_inputs(), batch)})
        for got, expected in zip(results, leaves(frozen(*batch)), strict=True):
            np.testing.assert_allclose(got, expected, rtol=1e-4, atol=1e-4, strict=True)


def test_onnx_names_the_axes_and_what_cannot_follow_them(tmp_path):
    onnx, path = pytest.importorskip("onnx"), tmp_path / "model.onnx"
    inference.export_onnx(L.Convolution2D(3, 4, 3), normal(1, 3, 5, 5), path, dynamic=(3,))
    x, y = (
        end[0].type.tensor_type.shape.dim
        for end in (onnx.load(path).graph.input, onnx.load(path).graph.output)
    )
    assert [n.dim_param or n.dim_value for n in (*x, *y[:3])] == ["batch", 3, 5, "input_axis3", "batch", 4, 3]
    halves = Sequential(lambda x: F.max_pooling_2d(x, (1, x.shape[3])))
    with pytest.raises(ValueError, match="MaxPooling2D to ONNX: its settings follow a dynamic axis"):
        inference.export_onnx(halves, normal(1, 3, 5, 5), path, dynamic=(3,))
    with pytest.raises(ValueError, match=r"dynamic must be \(\) for a frozen model"):
        inference.export_onnx(inference.freeze(halves, normal(1, 3, 5, 5)), None, path, dynamic=(3,))


def test_a_wrong_size_names_its_axis():
    frozen = inference.freeze(L.Convolution2D(3, 4, 3), normal(1, 3, 5, 5), dynamic=(3,))
    assert frozen.input_shapes == ((3, 5, None),) and "(batch, 3, 5, any)" in repr(frozen)
    with pytest.raises(ValueError, match="axis 2 is not dynamic, and must have length 5"):
        frozen(normal(1, 3, 6, 9))
    for length in (0, 2):
        with pytest.raises(ValueError, match=f"length {length} on axis 3: node . .Convolution2D"):
            frozen(normal(1, 3, 5, length))
    frozen, _, inputs = frozen_at_any_size("cache")
    with pytest.raises(ValueError, match=r"frozen for x1.shape\[3\] \+ x0.shape\[1\] <= 14"):
        frozen(inputs(1, 1)[0], *inputs(1, 14)[1:])


def test_an_example_may_fill_the_context():
    model = models.language_model()
    frozen = inference.freeze(model, models.tokens(1, 14), dynamic=(1,))
    assert_same(frozen(*models.tokens(2, 3)), evaluate(model, *models.tokens(2, 3)))
    with pytest.raises(ValueError, match=r"\(1, 15\).* frozen for x.shape\[1\] <= 14.*transformer.py"):
        frozen(*models.tokens(1, 15))


def test_a_model_may_take_only_multiples_of_its_stride():
    model = Sequential(lambda x: x + F.unpooling_2d(F.max_pooling_2d(x, 16), 16, cover_all=False))
    frozen = inference.freeze(model, normal(1, 1, 16, 16), dynamic=(2, 3))
    assert_same(frozen(x := normal(1, 1, 32, 64)), evaluate(model, x))
    with pytest.raises(ValueError, match="length 20 on axis 2"):
        frozen(normal(1, 1, 20, 16))


def _halved(x):
    return F.max_pooling_2d(x, 2)


def _u_net(x, depth=4):
    return x + F.resize_images(_u_net(_halved(x), depth - 1), x.shape[2:]) if depth else x


def _back_to_size(x):
    return F.deconvolution_2d(_halved(x), np.ones((2, 2, 3, 3), np.float32), None, 2, 1, x.shape[2:])


@pytest.mark.parametrize("side", [32, 64, 224])
@pytest.mark.parametrize(
    "layers",
    [
        [*[_halved] * 5, lambda x: F.average_pooling_2d(x, x.shape[2:])],
        [lambda x: F.average_pooling_2d(x, 16), lambda x: x.reshape(len(x), 2, -1)],
        [_u_net],
        [_back_to_size],
    ],
)
def test_strides_do_not_hide_which_axis_a_length_follows(layers, side):
    frozen = inference.freeze(model := Sequential(*layers), normal(1, 2, side, side), dynamic=(2, 3))
    for x in (normal(1, 2, 224, 320), normal(2, 2, 301, 100)):
        assert_same(frozen(x), evaluate(model, x))


@pytest.mark.parametrize("length", [17, 36, 200, 16000])
def test_a_strided_line_takes_any_length(length):
    layers = (L.Convolution1D(2, 2, 3, 2, 1, precision=minilow.Precision.binary()) for _ in range(3))
    frozen = inference.freeze(model := Sequential(*layers), normal(1, 2, length), dynamic=(2,))
    assert_same(frozen(x := normal(3, 2, 801)), evaluate(model, x))


@pytest.mark.parametrize("tokens", [1, 2, 3])
def test_tokens_are_not_taken_for_the_batch(tokens):
    model = Sequential(lambda x: x.reshape(len(x), x.shape[1], 2, 4))
    assert inference.freeze(model, normal(2, tokens, 8), dynamic=(1,))(normal(1, 9, 8)).shape == (1, 9, 2, 4)


@pytest.mark.parametrize("precision", [None, "binary", "bitnet", "integer"])
def test_a_value_may_be_empty_for_a_short_input(precision):
    layer = L.Linear(3, 3, precision=precision and getattr(minilow.Precision, precision)())
    model = Lambda(lambda m, x: F.concat([x[:, :1], m.layer(x[:, 1:], n_batch_axes=2)], 1), layer=layer)
    model(example := normal(2, 5, 3))
    frozen = inference.freeze(model, example, dynamic=(1,))
    for x in (normal(2, 0, 3), normal(2, 1, 3), normal(1, 1, 3)):
        assert_same(frozen(x), evaluate(model, x))


@pytest.mark.parametrize("name", ["streaming lstm", "both ways", "integer rnn", "binary rnn"])
def test_an_empty_piece_keeps_the_state(name):
    frozen, model, inputs = frozen_at_any_size(name)
    x, lengths, *states = inputs(2, 5)
    piece = x[:, :0], 0 * lengths, *states
    assert_same(frozen(*piece), evaluate(model, *piece))


def test_an_idle_stream():
    rnn = L.RNN(3, 4, batch_first=True, precision=minilow.Precision.integer())
    model = Lambda(lambda m, x, lengths: m.rnn(x, None, lengths)[0], rnn=rnn)
    model(x := normal(2, 5, 3), lengths := np.array([5, 2]))
    assert_same(inference.freeze(model, (x, lengths))(x, 0 * lengths), evaluate(model, x, 0 * lengths))


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (L.Linear(12, 2), "takes no other lengths on the dynamic axes"),
        (Sequential(lambda x: x / x.shape[1] ** 0.5), "Divide.* slice an array"),
        (Sequential(lambda x: x * np.tril(np.ones(x.shape[1:], np.float32))), "Multiply.* slice an array"),
        (Sequential(lambda x: sum(x[:, i] for i in range(x.shape[1]))), "control flow changes"),
        (Sequential(lambda x: x[:, : int(x.shape[1]) ** 2 // 9]), "in a way that is no length"),
        (Sequential(lambda x: x if int(x.shape[1]) < 100 else -x), "control flow differs"),
        (Sequential(lambda x: x if x.shape[1] == 4 else -x), "no other lengths.*test_dynamic.py"),
    ],
)
def test_what_cannot_follow_an_axis_is_named(model, message):
    with pytest.raises(ValueError, match=message):
        inference.freeze(model, normal(2, 4, 3), dynamic=(1,))


@pytest.mark.parametrize(
    ("dynamic", "error"),
    [
        (1, TypeError),
        ((1.5,), TypeError),
        ((0,), ValueError),
        ((3,), ValueError),
        (((1,), (1,)), ValueError),
        ((1, (2,)), ValueError),
    ],
)
def test_bad_axes(dynamic, error):
    with pytest.raises(error, match="dynamic"):
        inference.freeze(Sequential(F.relu), normal(2, 4, 3), dynamic)


def test_a_recurrent_layer_streams():
    frozen, _, inputs = frozen_at_any_size("streaming lstm")
    x, _, *states = inputs(2, 9)
    whole, parts = frozen(x, np.array([9, 6]), *states), []
    for start, lengths in ((0, [4, 4]), (4, [4, 2]), (8, [1, 0])):
        y, *states = frozen(x[:, start : start + 4], np.array(lengths), *states)
        parts.append(y)
    for got, expected in zip((np.concatenate(parts, 1), *states), whole):
        np.testing.assert_allclose(got, expected, atol=1e-6)
    with pytest.raises(ValueError, match="lengths must be 2 numbers from 0 to 9"):
        frozen(x, np.array([10, 1]), *states)


def test_lengths_that_hide_no_padding_in_the_example():
    model = Lambda(lambda m, x, lengths: m.rnn(x, lengths=lengths)[0], rnn=L.RNN(4, 5, batch_first=True))
    frozen = inference.freeze(model, (x := normal(2, 6, 4), np.array([6, 6])))
    assert_same(frozen(x, np.array([3, 0])), evaluate(model, x, np.array([3, 0])))


def test_a_transformer_goes_on_from_its_keys_and_values():
    frozen, model, _ = frozen_at_any_size("cache")
    (ids,), scores = models.tokens(2, 14), []
    cache = [np.zeros((2, 2, 3, 0, 4), np.float32)] * 2
    for part in np.split(ids, range(5, 14), 1):
        y, *cache = frozen(part, *cache)
        scores.append(y)
    np.testing.assert_allclose(np.concatenate(scores, 1), evaluate(model, ids), atol=1e-5)
    with pytest.raises(ValueError, match="keys and values must both have shape"):
        model(ids, cache[0])


def test_every_model_is_written_as_one_version():
    model, x = Sequential(F.relu), normal(1, 3)
    files = (np.load(io.BytesIO(saved(inference.freeze(model, x, axes)))) for axes in ((), (1,)))
    assert [file["minilow_frozen"] for file in files] == [4, 4]


@pytest.mark.parametrize("name", IN_FIXTURE)
def test_a_version_2_file_gives_what_it_gave(name):
    stored = np.load(FIXTURE)
    frozen = inference.load(io.BytesIO(stored[name]))
    outputs = frozen(*(stored[f"{name} input{i}"] for i in range(len(frozen.input_shapes))))
    for i, y in enumerate(leaves(outputs)):
        np.testing.assert_allclose(y, stored[f"{name} output{i}"], atol=1e-5, strict=True)


if __name__ == "__main__":
    minilow.random.seed(0)
    arrays = {}
    for name in IN_FIXTURE:
        frozen, model, inputs = frozen_at_any_size(name)
        arrays[name], batch = np.frombuffer(saved(frozen), np.uint8), inputs(2, 3)
        arrays |= {f"{name} input{i}": x for i, x in enumerate(batch)}
        arrays |= {f"{name} output{i}": y for i, y in enumerate(leaves(evaluate(model, *batch)))}
    np.savez_compressed(FIXTURE, **arrays)
