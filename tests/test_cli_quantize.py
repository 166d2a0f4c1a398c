"""`minilow quantize`."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import minilow
import minilow.functions as F
import minilow.links as L
from minilow import Sequential, cli, inference
from minilow.compression import quantizing

pytest.importorskip("onnx")

PICTURES = np.random.default_rng(0).integers(256, size=(12, 6, 6, 3), dtype=np.uint8)
X = np.float32(PICTURES.transpose(0, 3, 1, 2) / 127.5 - 1)


def network():
    convolutions = L.Convolution2D(3, 8, 3), F.relu, L.Convolution2D(8, 8, 3), F.relu
    return Sequential(*convolutions, lambda x: F.mean(x, axis=(2, 3)), L.Linear(8, 3))


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    inference.export_onnx(network(), X, "m.onnx", classes=["a", "b", "c"])
    np.save("x.npy", X)
    Path("pictures/deeper").mkdir(parents=True)
    for number, picture in enumerate(PICTURES):
        Image.fromarray(picture).save(f"pictures/{'deeper/' * (number > 7)}{number:02}.png")

    def run(line):
        cli.main(line.split())
        printed = capsys.readouterr().out
        return json.loads(printed) if "--json" in line else printed

    return run


def test_it_compares_on_the_samples_that_it_kept_aside(command, monkeypatch):
    given = []

    def watched(model, batches, *arguments, **options):
        given.extend(batches)
        return quantizing.quantize(model, given, *arguments, **options)

    monkeypatch.setattr(minilow, "quantize", watched)
    found = command("quantize m.onnx x.npy new/q.npz --weight-bits 2 --samples 5 --json")
    aside = X[[not (given[0][0] == x).all(axis=(1, 2, 3)).any() for x in X]]
    assert (found["calibrated_on"], found["compared_on"], len(aside)) == (5, 7, 7)
    exact, y = inference.import_onnx("m.onnx")(aside), inference.load("new/q.npz")(aside)
    exact, y = (scores - scores.mean(axis=1, keepdims=True) for scores in (exact, y))
    assert found["agreement"] == np.mean(exact.argmax(axis=1) == y.argmax(axis=1))
    assert found["snr"] == pytest.approx(10 * np.log10((exact**2).sum() / ((y - exact) ** 2).sum()), abs=0.01)
    assert found["bytes"] == os.path.getsize("new/q.npz")
    assert [row["weight_bits"] for row in found["weakest"]] == [2, 8, 8]


def test_pictures_give_the_same_model_and_it_keeps_pixels_and_classes(command):
    printed = command("quantize m.onnx pictures a.npz --pixels -1 1")
    command("quantize m.onnx x.npy b.npz")
    a, b = inference.load("a.npz"), inference.load("b.npz")
    np.testing.assert_allclose(a(X), b(X), atol=0.01)
    assert (a.pixels, a.classes) == ((-1, 1), ["a", "b", "c"])
    assert "on 9 samples" in printed and "on 3 others" in printed and "the same label: " in printed
    assert f"a.npz: {os.path.getsize('a.npz'):,} bytes" in printed and "Convolution2D" in printed


def test_pictures_with_their_channels_last_and_of_any_size(command):
    model = Sequential(lambda x: x.transpose(0, 3, 1, 2), network())
    inference.export_onnx(model, X.transpose(0, 2, 3, 1), "last.onnx", dynamic=(1, 2))
    Image.fromarray(PICTURES[0]).resize((9, 7)).save("pictures/wide.png")
    command("quantize last.onnx pictures q.npz --pixels 0,0,-1 1")
    (row,) = command("run q.npz pictures/01.png --json")
    x = np.float32(PICTURES[1:2] / 255 * [1, 1, 2] - [0, 0, 1])
    np.testing.assert_allclose(row["outputs"][0], model(x).array[0], atol=0.02)


def test_several_inputs_and_an_output_that_is_no_label(command):
    model = Sequential(lambda a, b: a + b, L.Convolution2D(3, 2, 3), L.Convolution2D(2, 2, 3))
    inference.export_onnx(model, (X, X), "two.onnx")
    name = next(minilow.import_model("two.onnx").children()).name
    found = command(f"quantize two.onnx x.npy x.npy q.npz --exclude {name} --json")
    assert found["agreement"] is None and found["snr"] > 30
    assert [(row["weight_bits"], row["snr_alone"] == "Infinity") for row in found["weakest"]] == [
        (8, False),
        (32, True),
    ]


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("m.npz x.npy q.npz", "MODEL must be an .onnx"),
        ("m.onnx x.npy m.onnx", "OUT must be a file that ends in .npz"),
        ("m.onnx x.npy link.npz", "would overwrite the input x.npy"),
        ("m.onnx x.npy x.npy/q.npz", "x.npy"),
        ("m.onnx none q.npz", "none"),
        ("m.onnx empty q.npz", "found no image in empty"),
        ("m.onnx m.onnx q.npz", "must be a folder of images, or an .npy file"),
        ("m.onnx pictures q.npz", "give --pixels"),
        ("m.onnx broken q.npz --pixels 0 1", "05.png is damaged"),
        ("m.onnx one.npy q.npz", "2 samples or more"),
        ("m.onnx short.npy q.npz", r"must have shape \(3, 6, 6\)"),
        ("m.onnx nan.npy q.npz", "nan.npy holds NaN"),
        ("m.onnx x.npy x.npy q.npz", "one name for each of the inputs"),
        ("m.onnx x.npy q.npz --weight-bits 1", "--weight-bits"),
        ("m.onnx x.npy q.npz --samples 0", "--samples"),
        ("m.onnx x.npy q.npz --exclude fc", "exclude must hold link paths"),
    ],
)
def test_an_error_is_one_line_and_writes_nothing(command, line, words):
    os.symlink("x.npy", "link.npz")
    os.mkdir("empty")
    shutil.copytree("pictures", "broken")
    Path("broken/05.png").write_text("no picture")
    for name, x in {"one": X[0], "short": X[..., :5], "nan": X * np.nan}.items():
        np.save(name, x)
    with pytest.raises(SystemExit, match=f"^error: .*{words}.*$"):
        command(f"quantize {line}")
    assert not os.path.exists("q.npz") and (np.load("x.npy") == X).all()
