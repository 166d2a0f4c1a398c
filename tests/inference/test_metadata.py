"""A frozen model's pixels and classes, in every form that the model takes."""

import copy
import pickle
from pathlib import Path

import numpy as np
import pytest

import minilow
import minilow.functions as F
import minilow.links as L
from minilow import Sequential, inference
from tests.inference.models import normal, reloaded, saved, trained
from tests.inference.test_file import closed, load, opened
from tests.interchange.test_c_export import STRICT, tool

FIXTURE = Path(__file__).parents[1] / "fixtures" / "frozen_v3.npz"
X = normal(2, 3, 4, 4)
PIXELS = ((-2.1, -2.0, -1.8), 2.5)
CLASSES = ["grün", 'a "cat" */ \\ ??/', "猫\n1"]


def network():
    return Sequential(L.Convolution2D(3, 2, 3), F.relu, L.Linear(8, 3))


@pytest.fixture(scope="module")
def frozen():
    return inference.freeze(network(), X, pixels=PIXELS, classes=CLASSES)


@pytest.mark.parametrize(
    "again", [reloaded, copy.copy, copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))]
)
def test_they_stay_with_the_model(frozen, again):
    assert (again(frozen).pixels, again(frozen).classes) == (PIXELS, CLASSES)
    plain = again(inference.freeze(network(), X))
    assert (plain.pixels, plain.classes) == (None, None)


def test_they_may_come_from_numpy_and_be_replaced(frozen):
    changed = frozen.with_metadata(pixels=np.float32([[1, 1, 1], [0, 0, 0]]))
    assert (changed.pixels, changed.classes) == (((1, 1, 1), (0, 0, 0)), CLASSES)
    changed = reloaded(frozen.with_metadata(classes=np.array(["a", "b", "c"])))
    assert (changed.pixels, changed.classes) == (PIXELS, ["a", "b", "c"])
    assert (frozen.pixels, frozen.classes) == (PIXELS, CLASSES)


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"pixels": 255}, TypeError, r"\(black, white\)"),
        ({"pixels": (0, 1, 2)}, ValueError, r"\(black, white\)"),
        ({"pixels": ("0", "1")}, TypeError, "must be a number"),
        ({"pixels": (0, np.inf)}, ValueError, "finite"),
        ({"pixels": ((0, np.nan, 0), 1)}, ValueError, "finite"),
        ({"pixels": (0, 1e39)}, ValueError, "fit the input's float32"),
        ({"pixels": (0, 10**400)}, ValueError, "fit a float"),
        ({"pixels": (1, 1)}, ValueError, "must differ"),
        ({"pixels": ((0, 1, 0), 1)}, ValueError, "must differ"),
        ({"pixels": ((0, 0), 1)}, ValueError, "each of 3 channels"),
        ({"classes": "abc"}, TypeError, "list of names"),
        ({"classes": {"a", "b", "c"}}, TypeError, "list of names"),
        ({"classes": range(3)}, TypeError, "must be a string"),
        ({"classes": ["a", "b"]}, ValueError, "each of 3 scores, got 2"),
        ({"classes": []}, ValueError, "each of 3 scores, got 0"),
    ],
)
def test_bad_ones_are_refused(options, error, words):
    with pytest.raises(error, match=words):
        inference.freeze(network(), X, **options)


def test_pixels_must_fit_an_integer_input():
    model, x = Sequential(lambda x: F.cast(x, np.float32), network()), np.int8(20 * X)
    assert inference.freeze(model, x, pixels=(-128, 127)).pixels == (-128, 127)
    with pytest.raises(ValueError, match="fit the input's int8, from -128 to 127"):
        inference.freeze(model, x, pixels=(0, 255))


def test_classes_may_name_the_channels_of_a_segmentation():
    assert inference.freeze(L.Convolution2D(3, 2, 1), X, (2, 3), classes=["road", "sky"]).classes


@pytest.mark.parametrize(
    "damage", [{"pixels": [0, 0]}, {"pixels": [0, None]}, {"pixels": 1}, {"classes": [1, 2, 3]}]
)
def test_they_are_checked_on_loading(frozen, damage):
    graph, arrays = opened(saved(frozen))
    with pytest.raises(ValueError, match=f"cannot load .*{next(iter(damage))}"):
        load(closed(graph | damage, arrays))


@pytest.mark.parametrize("format", ["onnx", "qonnx"])
def test_they_go_to_onnx_and_back(frozen, format, tmp_path):
    pytest.importorskip("onnx")
    inference.export_onnx(frozen, None, tmp_path / "kept", format=format)
    inference.export_onnx(network(), X, tmp_path / "given", format=format, pixels=PIXELS, classes=CLASSES)
    for name in ("kept", "given"):
        imported = inference.import_onnx(tmp_path / name)
        assert (imported.pixels, imported.classes) == (PIXELS, CLASSES)


@pytest.mark.parametrize("text", ["cat", "[1, 2, 3]", '["a"]'])
def test_they_are_checked_on_import(frozen, text, tmp_path):
    onnx = pytest.importorskip("onnx")
    inference.export_onnx(frozen, None, path := tmp_path / "model.onnx")
    model = onnx.load(path)
    onnx.helper.set_model_props(model, {"minilow.classes": text})
    onnx.save(model, path)
    with pytest.raises(ValueError, match="cannot import .*metadata_props"):
        inference.import_onnx(path)


SHOW = r"""
#include <stdio.h>
#include "model.h"
int main(void) {
    const float black[MODEL_CHANNELS] = MODEL_BLACK, white[MODEL_CHANNELS] = MODEL_WHITE;
    const char *const names[MODEL_CLASS_COUNT] = MODEL_CLASSES;
    for (int i = 0; i < 3; i++) printf("%g %g %s|", black[i], white[i], names[i]);
    return 0;
}
"""


def test_a_c_program_reads_them_from_the_header(tmp_path):
    inference.export_c(network(), X, tmp_path, pixels=PIXELS, classes=CLASSES)
    (tmp_path / "show.c").write_text(SHOW)
    tool("cc", *STRICT, "show.c", "-o", "show", cwd=tmp_path)
    expected = "".join(f"{black:g} 2.5 {name}|" for black, name in zip(PIXELS[0], CLASSES))
    assert tool(str(tmp_path / "show")) == expected


def test_a_version_3_file_gives_what_it_gave():
    stored = inference.load(FIXTURE)
    x = (np.arange(2 * 75, dtype=np.float32) * 37 % 19 - 9).reshape(2, 3, 5, 5) / 8
    assert (stored.pixels, stored.classes, stored.input_shapes) == (PIXELS, CLASSES, ((3, None, None),))
    expected = [[0.624355, 0.687444, -0.606814], [0.359716, 0.454461, -0.379632]]
    np.testing.assert_allclose(stored(x), expected, rtol=1e-5, atol=1e-5)


if __name__ == "__main__":
    minilow.random.seed(0)
    layers = L.BinaryConvolution2D(3, 4, 3), L.BatchNormalization(4), lambda h: F.mean(h, axis=(2, 3))
    model = trained(Sequential(*layers, L.Linear(4, 3)), X)
    inference.freeze(model, X, (2, 3), pixels=PIXELS, classes=CLASSES).save(FIXTURE)
