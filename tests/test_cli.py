"""The `minilow` command."""

import json
import os
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import minilow
import minilow.functions as F
import minilow.links as L
from minilow import cli, inference
from tests.inference.models import normal, trained
from tests.support.exported_c import STRICT, tool
from tests.support.training_runs import ROOT

X = normal(3, 1, 6, 6)


@pytest.fixture(scope="module")
def frozen():
    layers = (
        L.BinaryConvolution2D(1, 4, 3, binarize_input=False),
        L.BatchNormalization(4),
        L.BinaryLinear(64, 3),
    )
    return inference.freeze(trained(minilow.Sequential(*layers, F.tanh), X), X, pixels=(-1, 1))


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


GREYS = np.arange(256, dtype=np.uint8).reshape(16, 16)


def save_echo(dtype, channels=1, **metadata):
    """Save a model that returns its pixels, and a picture with every grey."""
    model = minilow.Sequential(lambda x: F.cast(x, np.float32).reshape(len(x), -1))
    inference.freeze(model, np.ones((1, channels, 16, 16), dtype), **metadata).save("echo.npz")
    Image.fromarray(GREYS).save("greys.png")


def echoed(command, model, options=""):
    return np.array(command(f"run {model} greys.png --json {options}")[0]["outputs"][0])


@pytest.mark.parametrize("dtype", [np.uint8, np.int8, np.uint16, np.int16, np.int32, np.int64])
def test_an_integer_model_that_says_nothing_takes_its_types_range(command, dtype):
    save_echo(dtype)
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    expected = np.linspace(float(low), float(high), 256)
    np.testing.assert_allclose(echoed(command, "echo.npz"), expected, rtol=0, atol=2e-7 * high)


def test_a_float_model_that_says_nothing_needs_pixels(command):
    pytest.importorskip("onnx")
    save_echo(np.float32)
    command("convert echo.npz echo.onnx")
    for model in ("echo.npz", "echo.onnx"):
        for line in (f"run {model} greys.png", f"convert {model} echo.c --vectors greys.png"):
            with pytest.raises(SystemExit, match="does not say what range.*--pixels BLACK WHITE"):
                command(line)
        np.testing.assert_allclose(echoed(command, model, "--pixels 255 0"), 255 - GREYS.ravel(), atol=1e-4)


def test_every_form_of_a_model_takes_the_same_pixels(command):
    pytest.importorskip("onnx")
    save_echo(np.float32, 3)
    Path("names").write_text("".join(f"ä{i}\n" for i in range(768)), "utf-8")
    command("convert echo.npz a.onnx --pixels -2,-1,0 3 --classes names")
    for line in ("a.onnx b.npz", "b.npz c.qonnx", "c.qonnx d.onnx", "d.onnx e.npz", "e.npz f.npz"):
        command(f"convert {line}")
    for model in ("a.onnx", "b.npz", "c.qonnx", "d.onnx", "f.npz"):
        np.testing.assert_allclose(
            echoed(command, model), np.linspace([-2, -1, 0], 3, 256).T.ravel(), atol=1e-6
        )
        assert command(f"run {model} greys.png").startswith("greys.png: ä255 (3)")
    assert "pixels: -2,-1,0 (black) to 3 (white)\nclasses: ä0, ä1, " in command("inspect f.npz")
    found = command("inspect c.qonnx --json")
    assert (found["pixels"], len(found["classes"])) == ([[-2, -1, 0], 3], 768)
    assert echoed(command, "f.npz", "--pixels 0 1").max() == 1


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"])
def test_classes_in_another_encoding(command, encoding):
    Path("names").write_text("a\nb\nc" if "utf" in encoding else "a\nb\né", encoding)
    with pytest.raises(SystemExit, match="^error: names is not UTF-8 text: save it as UTF-8"):
        command("run m.npz x.npy --classes names")


def test_too_few_classes(command):
    Path("names").write_text("a\nb\n")
    with pytest.raises(SystemExit, match="^error: names must have one line .* each of 3 scores, got 2"):
        command("run m.npz x.npy --classes names")


def test_a_model_of_another_kind_is_told_what_to_do(command):
    Path("keras.h5").write_bytes(b"\x89HDF\r\n\x1a\n" + bytes(100))
    Path("pickle.pth").write_bytes(b"\x80\x02}q\x00.")
    with zipfile.ZipFile("torch.pt", "w") as archive:
        archive.writestr("archive/data.pkl", b"\x80\x02}q\x00.")
    for name in ("keras.h5", "pickle.pth", "torch.pt"):
        with pytest.raises(SystemExit, match=f"^error: cannot load {name} .* another kind of file.* to ONNX"):
            command(f"inspect {name}")
    minilow.serializers.save_npz("weights.npz", L.Linear(2, 2))
    with pytest.raises(SystemExit, match="weights.npz .*load_npz.*inference.freeze"):
        command("run weights.npz x.npy")


def test_nan_is_an_error_and_infinities_are_valid_json(command):
    inference.freeze(minilow.Sequential(lambda x: 2 * x), np.ones((1, 3), np.float32)).save("twice.npz")
    np.save("inf.npy", [1, np.inf, -np.inf])
    assert command("run twice.npz inf.npy --json")[0]["outputs"] == [[2, "Infinity", "-Infinity"]]
    np.save("nan.npy", [[1, 2, 3], [1, np.nan, 3]])
    for options in ("", "--json", "--out y.npy"):
        with pytest.raises(SystemExit, match="nan.npy: the output for sample 1 holds NaN"):
            command(f"run twice.npz nan.npy {options}")
    assert not Path("y.npy").exists()


def contents():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


@pytest.mark.parametrize("link", [os.link, os.symlink])
@pytest.mark.parametrize("source", ["m.npz", "x.npy", "names"])
@pytest.mark.parametrize(
    ("line", "output"),
    [
        ("run m.npz x.npy --out y.npy", "y.npy"),
        *(
            ("convert m.npz net.c --vectors x.npy --readmemh", name)
            for name in ("net.c", "net.h", "net_test.c", "net_mem/model_input.mem")
        ),
    ],
)
def test_no_input_is_overwritten_through_a_link(command, line, output, source, link):
    Path("names").write_text("a\nb\nc\n")
    Path("net_mem").mkdir()
    link(os.path.abspath(source), output)
    before = contents()
    with pytest.raises(SystemExit, match=f"writing {output} would overwrite the input {source}"):
        command(f"{line} --classes names")
    assert contents() == before


@pytest.mark.parametrize(
    "line",
    [
        "run m.npz x.npy --out m.npz",
        "run m.npz x.npy --out nowhere/../x.npy",
        "run m.onnx x.npy --out data",
        "convert m.onnx data --format npz",
        "convert m.onnx m.onnx",
        "convert m.npz names --format onnx --classes names",
    ],
)
def test_no_input_is_overwritten_by_name(command, line):
    onnx = pytest.importorskip("onnx")
    Path("names").write_text("a\nb\nc\n")
    command("convert m.npz m.onnx")
    onnx.save(onnx.load("m.onnx"), "m.onnx", save_as_external_data=True, location="data", size_threshold=0)
    before = contents()
    with pytest.raises(SystemExit, match="would overwrite the input"):
        command(line)
    assert contents() == before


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


def passes_its_vectors(folder, name):
    tool("cc", *STRICT, f"{name}.c", f"{name}_test.c", "-lm", cwd=folder)
    return "samples are right" in tool(str(folder / "a.out"))


def test_convert_takes_an_int8_tflite_file_to_c(command, tmp_path):
    from tests.interchange import test_tflite  # which skips this test if LiteRT is missing

    content, x = test_tflite.network().quantize()
    Path("net.tflite").write_bytes(content)
    np.save("bytes.npy", x)
    command("convert net.tflite net.c --vectors bytes.npy")
    assert "net_run(const int8_t *input, int8_t *output)" in Path("net.h").read_text()
    assert passes_its_vectors(tmp_path, "net")


@pytest.mark.parametrize(("option", "stores_floats"), [("", True), ("--integer-only", False)])
def test_quantize_leaves_c_no_floats_to_store_if_asked(command, option, stores_floats, tmp_path):
    from tests.interchange import test_import_model  # likewise for ONNX

    test_import_model.resnet(test_import_model.File(tmp_path / "net.onnx"))
    np.save("images.npy", normal(12, 3, 8, 8))
    assert command(f"quantize net.onnx images.npy net.npz {option} --json")["snr"] > 15
    command("convert net.npz net.c --vectors images.npy")
    assert ("arena.floats" in Path("net.c").read_text()) == stores_floats
    assert passes_its_vectors(tmp_path, "net")


def test_convert_for_finn(command):
    onnx = pytest.importorskip("onnx")
    with pytest.raises(SystemExit, match="in /0 to FINN: it multiplies floats"):
        command("convert m.npz m.onnx --format finn")
    inference.freeze(minilow.Sequential(L.BinaryLinear(36, 3)), X).save("bits.npz")
    command("convert bits.npz m.onnx --format finn")
    assert "XnorPopcountMatMul" in [node.op_type for node in onnx.load("m.onnx").graph.node]


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("inspect none.npz", "none.npz"),
        ("inspect x.npy", "cannot load"),
        ("run m.npz vast.npy", "the values in vast.npy must fit float32"),
        ("run m.npz x.npy --pixels 1 1", "pixels must differ"),
        ("run m.npz x.npy --pixels 0,0,0 1", "each of 1 channels"),
        ("convert m.npz n.npz --pixels 0 nan", "pixels must be finite"),
        ("run m.npz m.npz", "m.npz is damaged"),
        ("run m.npz short.npy", "short.npy: x must have shape"),
        ("run m.npz bytes.npy", "must hold float32, got uint8"),
        ("run m.npz pickled.npy", "no .npy file of numbers"),
        ("bench m.npz --batch 0", "--batch"),
        ("convert m.npz m.tflite", "OUT must end in"),
        ("convert m.npz ./m.npz", "would overwrite the input m.npz"),
        ("convert m.npz 1.c", "C identifier"),
    ],
)
def test_an_error_is_one_line(command, line, words):
    np.save("short.npy", X[..., :5])
    np.save("bytes.npy", np.zeros(X.shape, np.uint8))
    np.save("vast.npy", np.full(X.shape, 1e300))
    np.save("pickled.npy", np.array([{}]))
    with pytest.raises(SystemExit, match=f"^error: .*{words}.*$"):
        command(line)


def test_a_wrong_option_is_one_line_too(command, capsys):
    with pytest.raises(SystemExit, match="2"):
        command("run m.npz")
    assert capsys.readouterr().err.count("\n") == 1
