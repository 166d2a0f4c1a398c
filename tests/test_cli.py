"""The `minilow` command."""

import json
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

import minilow
import minilow.functions as F
import minilow.links as L
from minilow import cli, inference
from tests.inference.models import normal, trained
from tests.support.training_runs import ROOT

X = normal(3, 1, 6, 6)


@pytest.fixture(scope="module")
def frozen():
    layers = (
        L.BinaryConvolution2D(1, 4, 3, binarize_input=False),
        L.BatchNormalization(4),
        L.BinaryLinear(64, 3),
    )
    return inference.freeze(trained(minilow.Sequential(*layers, F.tanh), X), X)


@pytest.fixture
def command(frozen, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    frozen.save("m.npz")
    np.save("x.npy", X)

    def run(line):
        cli.main(line.split())
        printed = capsys.readouterr().out
        return json.loads(printed) if "--json" in line else printed

    return run


def test_info(command):
    plain = subprocess.run([sys.executable, "-m", "minilow"], capture_output=True, text=True, cwd=ROOT).stdout
    assert plain.splitlines()[:3] == command("info").splitlines()[:3] and minilow.__version__ in plain
    assert command("info --json")["kernels"] == minilow.kernels.info()["isa"]


def test_inspect(command):
    found = command("inspect m.npz --json")
    assert found["inputs"] == [{"dtype": "float32", "shape": [1, 6, 6]}]
    assert [step["bytes"] for step in found["steps"] if step["operation"] == "BitLinear"] == [3 * 64 // 8]
    assert "BitConvolution" in command("inspect m.npz") and "output: float32 3" in command("inspect m.npz")


def test_run_takes_batches_samples_and_images(command, frozen, tmp_path):
    np.save("one.npy", X[1].astype(np.float64))
    Image.fromarray(picture := np.uint8(40 * abs(X[0, 0]))).save("a.png")
    rows = command("run m.npz x.npy one.npy a.png --json --out y.npy")
    expected = frozen(np.float32([*X, X[1], picture[None] / 127.5 - 1]))
    assert [row["label"] for row in rows] == expected.argmax(axis=1).tolist()
    np.testing.assert_array_equal([np.load("y.npy"), [row["outputs"][0] for row in rows]], [expected] * 2)
    (tmp_path / "names").write_bytes(b"\xef\xbb\xbfa\r\nb\r\nc\r\n\r\n")
    assert command("run m.npz one.npy --classes names").startswith(
        f"one.npy: {'abc'[expected[1].argmax()]} ("
    )


def test_bench(command):
    found = command("bench m.npz --seconds 0 --batch 2 --json")
    assert found["seconds"] > 0 and {"/0", "/2"} <= {row["layer"] for row in found["layers"]}
    assert "latency:" in command("bench m.npz --seconds 0")


def test_convert(command, frozen, tmp_path):
    pytest.importorskip("onnx")
    for line in (
        "m.npz m.qonnx",
        "m.qonnx back.npz",
        "back.npz m.onnx",
        "m.npz c/net.c --vectors x.npy --readmemh",
    ):
        command(f"convert {line}")
    command("run m.onnx x.npy --out y.npy")
    np.testing.assert_allclose(np.load("y.npy"), frozen(X), atol=1e-6)
    assert {path.name for path in (tmp_path / "c").iterdir()} == {"net.c", "net.h", "net_test.c", "net_mem"}


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("inspect none.npz", "none.npz"),
        ("inspect x.npy", "cannot load"),
        ("run m.npz m.npz", "m.npz is damaged"),
        ("run m.npz short.npy", "short.npy: x must have shape"),
        ("run m.npz bytes.npy", "must hold float32, got uint8"),
        ("run m.npz pickled.npy", "no .npy file of numbers"),
        ("bench m.npz --batch 0", "--batch"),
        ("convert m.npz m.tflite", "OUT must end in"),
        ("convert m.npz ./m.npz", "the model itself"),
        ("convert m.npz 1.c", "C identifier"),
    ],
)
def test_an_error_is_one_line(command, line, words):
    np.save("short.npy", X[..., :5])
    np.save("bytes.npy", np.zeros(X.shape, np.uint8))
    np.save("pickled.npy", np.array([{}]))
    with pytest.raises(SystemExit, match=f"^error: .*{words}.*$"):
        command(line)


def test_a_wrong_option_is_one_line_too(command, capsys):
    with pytest.raises(SystemExit, match="2"):
        command("run m.npz")
    assert capsys.readouterr().err.count("\n") == 1
