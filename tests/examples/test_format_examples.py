"""The character models, the integer CNN and the comparison of formats, on tiny data."""

import importlib
import json
import re

import numpy as np
import pytest

import minilow
from minilow import inference
from minilow.training import extensions

TEXT = "Où est le café ?\nÀ côté du théâtre.\n"


@pytest.fixture
def read(example, tmp_path):
    def read(data, *encoding):
        (tmp_path / "text").write_bytes(data)
        return importlib.import_module("char_lstm_bfp").read_text(tmp_path / "text", *encoding)[0]

    return read


@pytest.mark.parametrize(
    "options", [("--precision", "fp32"), (), ("--scheme", "per_sample", "--mant-bits", 5)]
)
def test_the_character_model_learns_a_repeated_text(example, tmp_path, options):
    (tmp_path / "text").write_text(TEXT * 60, "utf-16")
    sizes = "--unit", 32, "--steps", 10, "--batchsize", 4, "--sample", 40
    printed = example("char_lstm_bfp", "--text", "text", *sizes, *options)
    scores = [float(score) for score in re.findall(r"perplexity (\S+)", printed)]
    assert len(scores) == 3 and scores[-1] < 1.5
    assert len(printed.partition("sample:\n")[2]) == 41


@pytest.mark.parametrize("options", [("--precision", "fp32"), ("--frozen", "model.npz")])
def test_the_transformer_learns_a_repeated_text(example, tmp_path, options):
    (tmp_path / "text").write_text(TEXT * 20, "utf-8")
    sizes = "--width", 32, "--depth", 1, "--context", 12, "--iterations", 120, "--rate", 0.01, "--sample", 40
    printed = example("bitnet_lm", "--text", "text", *sizes, *options)
    scores = [float(score) for score in re.findall(r"perplexity (\S+)", printed)]
    assert len(scores) == 3 and scores[-1] < 1.5
    assert len(printed.partition("sample:\n")[2]) == 41
    if "--frozen" in options:
        decoder = inference.Decoder(inference.load("model.npz"))
        assert decoder.context == 12
        assert decoder.frozen(np.zeros((2, 9), np.int32)).shape == (2, 9, len(set(TEXT)))
        assert inference.load("model.npz").classes == sorted(set(TEXT))


def test_the_transformer_refuses_a_text_shorter_than_its_context(example, tmp_path):
    (tmp_path / "text").write_text(TEXT, "utf-8")
    with pytest.raises(SystemExit, match="--context must be less than the 32 characters"):
        example("bitnet_lm", "--text", "text")


def test_the_default_text_ships_with_python(example):
    printed = example("char_lstm_bfp", "--unit", 2, "--epoch", 1, "--batchsize", 512, "--sample", 1)
    assert "pydoc_data" in printed and "perplexity" in printed


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "latin-1"]
)
def test_text_is_read_as_people_save_it(read, encoding, newline):
    assert read(TEXT.replace("\n", newline).encode(encoding)) == TEXT


def test_unusual_and_bad_text(read, example, tmp_path):
    assert read("“naïve” – 5 €".encode("cp1252")) == "“naïve” – 5 €"
    assert read(b"\x81\xe9 x") == "\x81é x"
    assert read("cafe\u0301".encode()) == "café"
    assert read("привет".encode("koi8-r"), "koi8-r") == "привет"
    for data, *encoding in [
        (TEXT.encode() + b"\xff",),
        (b"\x89PNG" + bytes(99),),
        (b"a stray\0 NUL",),
        (b"text", "no-such-code"),
    ]:
        with pytest.raises(ValueError, match="--encoding"):
            read(data, *encoding)
    (tmp_path / "empty").touch()
    for name, message in [("empty", "at least 20 characters"), ("absent", "No such file")]:
        with pytest.raises(SystemExit, match=message):
            example("char_lstm_bfp", "--text", name)


def test_a_float_cnn_goes_to_integers(example, tmp_path):
    sizes = "--width", 4, "--epoch", 1, "--tune", 1
    scores = dict(re.findall(r"^(.+?) +test accuracy (\S+)", example("quantize_cnn", *sizes), re.MULTILINE))
    assert list(scores) == [
        "float32",
        "int8, calibrated",
        "int4, calibrated",
        "int4, fine-tuned",
        "int4, frozen",
    ]
    floats, int8, _, tuned, frozen = map(float, scores.values())
    assert (
        floats > 0.7 and abs(int8 - floats) < 0.02 and tuned > floats - 0.02 and abs(frozen - tuned) < 0.005
    )
    printed = example(
        "quantize_cnn", *sizes, "--weights", "result/float.npz", "--bits", 8, "--gradient-bits", 8
    )
    assert f"test accuracy {scores['float32']}" in printed and "SNR (dB)" in printed
    assert (tmp_path / "result/int4.npz").stat().st_size < (tmp_path / "result/int8.npz").stat().st_size
    frozen = inference.load("result/int4.npz")
    assert (frozen.pixels, frozen.classes) == ((-1, 1), list("0123456789"))


def test_weights_of_another_precision_go_to_integers(example):
    network = importlib.import_module("quantize_cnn").cnn(2)
    minilow.set_precision(network, minilow.Precision.integer(2, 2))
    network(np.random.default_rng(0).standard_normal((4, 1, 28, 28), np.float32))
    minilow.serializers.save_npz("int2.npz", network)
    printed = example("quantize_cnn", "--width", 2, "--tune", 1, "--weights", "int2.npz")
    assert "int4, frozen" in printed


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("bitnet_lm", "--frozen result/model.npz --text result/model.npz"),
        ("quantize_cnn", "--weights result/int4.npz"),
        ("binarize_in_stages", "--float-model result/weights.npz"),
        ("mnist_bnn", "--resume result/model.npz"),
        ("mnist_bnn", "--data result/model.npz"),
    ],
)
def test_no_example_overwrites_its_input(example, tmp_path, name, options):
    path = tmp_path / options.split()[-1]
    path.parent.mkdir()
    path.write_text(TEXT * 20, "utf-8")
    with pytest.raises(SystemExit, match=f"would overwrite the input result/{path.name}"):
        example(name, *options.split())
    assert path.read_text("utf-8") == TEXT * 20


def test_the_formats_are_compared(example, tmp_path):
    formats = "float32", "fp8-hybrid", "mx-e2m3", "bfp-7"
    example("mnist_formats", "--epoch", 1, "--unit", 64, "--batchsize", 64, "--formats", *formats)
    results = json.loads((tmp_path / "result/formats.json").read_text())
    assert [result["bits"] for result in results] == [32, 8, 6, 8]
    assert min(result["accuracy"] for result in results) > 0.7
    assert (tmp_path / "result/formats.png").exists() == extensions.PlotReport.available()
