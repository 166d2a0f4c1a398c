"""Files from before an operation or a default changed keep their results, or have an upgrade step.

The fixture was written by `python -m tests.test_stored_results` under commit 2cb7a08. Writing it again with
later code would pin nothing.
"""

import io
import warnings
from pathlib import Path

import numpy as np
import pytest

import minilow
import minilow.functions as F
import minilow.links as L
from minilow import Precision, Sequential, inference, serializers
from tests.inference.models import evaluate, normal, reloaded, saved

FIXTURE = Path(__file__).parent / "fixtures" / "changed_operations_v1_v2.npz"
IMAGES, WIDER, ROWS = normal(2, 3, 5, 5), normal(2, 3, 8, 7), normal(4, 6)
STRIP = normal(2, 1, 2, 68)


def overhanging(x):
    return F.max_pooling_2d(x, 2, pad=1)


def binary_cnn(pooling):
    return Sequential(L.Convolution2D(3, 4, 1), pooling, L.BatchNormalization(4), L.BinaryLinear(None, 3))


# The layers, the example, the dynamic axes, and the input whose result is kept.
FROZEN = {
    "max": (lambda: Sequential(overhanging), IMAGES, (), IMAGES),
    "max, any size": (lambda: Sequential(overhanging), IMAGES, (2, 3), WIDER),
    "max, wide stride": (lambda: Sequential(lambda x: F.max_pooling_2d(x, 1, 3)), IMAGES, (), IMAGES),
    "max, wide padding": (lambda: Sequential(lambda x: F.max_pooling_2d(x, 2, 1, 2)), IMAGES, (), IMAGES),
    "max, then signs": (lambda: binary_cnn(overhanging), IMAGES, (), IMAGES),
    "average": (
        lambda: Sequential(lambda x: F.average_pooling_2d(x, 2, pad=1, cover_all=True)),
        IMAGES,
        (),
        IMAGES,
    ),
    "nearest": (lambda: Sequential(lambda x: F.resize_images(x, (2, 56), mode="nearest")), STRIP, (), STRIP),
}
PRECISIONS = {
    "float": None,
    "int8": Precision.integer(),
    "bitnet": Precision.bitnet(),
    "xnor": Precision.xnor(),
}


def mlp(precision):
    return Sequential(L.Linear(6, 5, precision=precision), F.tanh, L.Linear(5, 3, precision=precision))


def stored(name):
    with np.load(FIXTURE) as fixture:
        return io.BytesIO(fixture[f"{name}/file"]), fixture[f"{name}/output"]


@pytest.mark.parametrize("name", FROZEN)
def test_a_frozen_model_gives_what_it_gave(name, family):
    file, expected = stored(name)
    frozen, x = inference.load(file), FROZEN[name][3]
    for model in (frozen, reloaded(frozen)):
        np.testing.assert_array_equal(model(x), expected, strict=True)


@pytest.mark.parametrize("name", FROZEN)
def test_its_onnx_export_gives_the_same(name, tmp_path):
    runtime = pytest.importorskip("onnxruntime")
    file, expected = stored(name)
    inference.export_onnx(inference.load(file), None, tmp_path / "model.onnx")
    (y,) = runtime.InferenceSession(tmp_path / "model.onnx").run(None, {"input": FROZEN[name][3]})
    np.testing.assert_allclose(y.clip(-1e38), expected.clip(-1e38), atol=1e-6, strict=True)


@pytest.mark.parametrize("name", PRECISIONS)
def test_weights_without_formats_load_at_their_own_precision(name):
    file, expected = stored(name)
    serializers.load_npz(file, model := mlp(PRECISIONS[name]))
    np.testing.assert_allclose(evaluate(model, ROWS), expected, atol=1e-6)


def test_float_weights_without_formats_load_into_learned_steps():
    file, expected = stored("float")
    serializers.load_npz(file, model := mlp(Precision.integer()))
    minilow.calibrate(model, [ROWS])
    np.testing.assert_allclose(evaluate(model, ROWS), expected, atol=0.05)


def test_weights_that_read_an_empty_window_load_once_it_is_padded_back():
    def upgraded(x):
        return F.pad(overhanging(x), ((0, 0), (0, 0), (0, 1), (0, 1)), "constant", constant_values=-np.inf)

    file, expected = stored("empty window")
    serializers.load_npz(file, model := binary_cnn(upgraded))
    np.testing.assert_array_equal(evaluate(model, IMAGES), expected)
    np.testing.assert_array_equal(inference.freeze(model, IMAGES)(IMAGES), expected)


def write_fixture():
    arrays = {}

    def keep(name, content, output):
        arrays[f"{name}/file"], arrays[f"{name}/output"] = np.frombuffer(content, np.uint8), output

    for name, (make, example, dynamic, x) in FROZEN.items():
        evaluate(model := make(), example)
        frozen = inference.freeze(model, example, dynamic)
        keep(name, saved(frozen), frozen(x))
    models = {name: (mlp(precision), ROWS) for name, precision in PRECISIONS.items()}
    for model, x in models.values():
        model(x)
    for name, (model, x) in (models | {"empty window": (binary_cnn(overhanging), IMAGES)}).items():
        output = evaluate(model, x)
        serializers.save_npz(file := io.BytesIO(), model)
        keep(name, file.getvalue(), output)
    np.savez_compressed(FIXTURE, **arrays)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    minilow.random.seed(0)
    write_fixture()
