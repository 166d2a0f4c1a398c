"""The MNIST examples, run as a user runs them, on small data."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import minilow
from tests.support.devices import missing

ROOT = Path(__file__).parents[2]


@pytest.fixture
def python(tmp_path):
    def run(*arguments, launcher=(), ok=True):
        variables = {"MINILOW_DATA": str(tmp_path / "no-data"), "PYTHONPATH": str(ROOT)}
        command = [*launcher, sys.executable, "-Werror::UserWarning", *map(str, arguments)]
        result = subprocess.run(
            command, cwd=tmp_path, env=os.environ | variables, capture_output=True, text=True
        )
        assert (result.returncode == 0) == ok, result.stderr
        return result

    return run


@pytest.fixture(scope="module")
def few_digits(tmp_path_factory):
    """A folder with 128 training and 32 test images."""
    folder, arrays = tmp_path_factory.mktemp("digits"), {}
    for name, examples, count in zip(
        ("train", "test"), minilow.datasets.get_mnist_sample(ndim=2, scale=255), (128, 32)
    ):
        images, labels = minilow.iterators.concat_examples(examples[:: len(examples) // count][:count])
        arrays |= {f"x_{name}": np.rint(images).astype(np.uint8), f"y_{name}": labels.astype(np.uint8)}
    np.savez(folder / "mnist.npz", **arrays)
    return folder


def accuracy(result):
    return float(re.fullmatch(r"test accuracy: ([01]\.\d{4})", result.stdout.splitlines()[-1])[1])


def test_the_tutorial_trains_on_the_shipped_digits_and_resumes(python, tmp_path):
    command = ROOT / "examples/mnist_bnn.py", "--epoch", 4, "--unit", 256, "--batchsize", 100
    first = python(*command)
    assert accuracy(first) > 0.88
    assert first.stdout.count("shipped") == 1
    assert "\r" not in first.stdout + first.stderr
    assert len(json.loads((tmp_path / "result/log").read_text())) == 4
    assert {"loss.png", "accuracy.png", "model.npz"} <= set(os.listdir(tmp_path / "result"))
    frozen = minilow.inference.load(tmp_path / "result/model.npz")
    assert (frozen.pixels, frozen.classes) == ((-1, 1), list("0123456789"))

    assert accuracy(python(*command, "--out", "again", "--resume", "result/snapshot_iter_80")) == accuracy(
        first
    )
    x = np.random.default_rng(0).uniform(-1, 1, (20, 784)).astype(np.float32)
    np.testing.assert_array_equal(
        *(minilow.inference.load(tmp_path / out / "model.npz")(x) for out in ("result", "again"))
    )


@pytest.mark.parametrize("bits", [8, 32])
def test_the_tutorial_resumes_a_snapshot_of_the_release(python, tmp_path, bits):
    snapshot = ROOT / "tests/fixtures/tutorial_snapshot_v1.npz"  # after the first of two epochs
    options = "--epoch", 2, "--unit", 2, "--batchsize", 500, "--gradient-bits", bits, "--resume", snapshot
    python(ROOT / "examples/mnist_bnn.py", *options)
    first, second = json.loads((tmp_path / "result/log").read_text())
    assert (first["iteration"], second["iteration"]) == (8, 16)
    assert second["main/loss"] < first["main/loss"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(("--data", "nowhere"), "nowhere"), (("--resume", "nothing"), "nothing"), (("--gpu", 99), "GPU|driver")],
)
def test_the_tutorial_explains_a_bad_argument_in_one_line(python, arguments, message):
    error = python(ROOT / "examples/mnist_bnn.py", "--unit", 8, *arguments, ok=False).stderr
    assert re.fullmatch(f"error: .*({message}).*\n", error)


def test_the_tutorial_under_mpi(python):
    mpiexec = Path(sys.executable).with_name("mpiexec")
    if not mpiexec.exists():
        missing("mpiexec")
    result = python(
        ROOT / "examples/mnist_bnn.py",
        "--mpi",
        "--batchsize",
        50,
        "--epoch",
        2,
        "--unit",
        128,
        launcher=(mpiexec, "-n", "2"),
    )
    assert accuracy(result) > 0.8
    assert result.stdout.count("test accuracy") == result.stdout.count("shipped") == 1


@pytest.mark.parametrize(
    "arguments",
    [
        ("mnist_bnn.py", "--model", "cnn"),
        ("binary_attention.py", "--width", 16, "--depth", 1),
        ("binarize_in_stages.py", "--weights", "dorefa"),
    ],
    ids=lambda arguments: arguments[0],
)
def test_other_models_train(python, few_digits, arguments):
    result = python(ROOT / "examples" / arguments[0], *arguments[1:], "--data", few_digits, "--epoch", 1)
    assert "128 training and 32 test images" in result.stdout
    assert 0 <= accuracy(result) <= 1
    assert "nan" not in result.stdout


def test_the_table_of_layers(python, few_digits, tmp_path):
    names = "BinaryLinear, Bop", "ElasticLinear, slow sw"
    result = python(
        ROOT / "examples/binary_layers.py", "--data", few_digits, "--epoch", 1, "--unit", 16, "--only", *names
    )
    assert re.findall(r"\| (.*) \| [\d.]+% \|", result.stdout) == list(names)
    assert (tmp_path / "result/BinaryLinear_Bop/flip_ratio.png").exists()


def test_python_dash_m(python):
    lines = dict(line.split(maxsplit=1) for line in python("-m", "minilow").stdout.splitlines())
    assert lines["minilow"] == minilow.__version__
    assert lines["kernels"].startswith(minilow.kernels.info()["isa"])
    assert {"threads", "GPU"} <= set(lines)
