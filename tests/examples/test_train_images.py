"""The image trainer, on a few small pictures."""

import importlib
import json
import re
import shutil
import sys

import numpy as np
import pytest
from PIL import Image
from safetensors.numpy import save_file

from minilow import datasets, inference, models, serializers
from minilow.serializers import state_dicts
from tests.datasets import test_cifar
from tests.support.training_runs import ROOT
from tests.test_distributed import mpiexec

MLP = "--model", "mlp", "--width", 1 / 32
STEP = "hidden/0/weight_quantizer/rho"
COLOURS = {"blue": (40, 40, 200), "grün": (40, 200, 40), "red": (200, 40, 40)}


@pytest.fixture(scope="module")
def pictures(tmp_path_factory):
    """The options for a folder with eight training and two test pictures of each colour."""
    root, rng = tmp_path_factory.mktemp("pictures"), np.random.default_rng(0)
    for split, count in (("train", 8), ("val", 2)):
        for name, colour in COLOURS.items():
            (folder := root / split / name).mkdir(parents=True)
            for i in range(count):
                Image.fromarray(np.uint8(rng.integers(-40, 40, (7, 9, 3)) + colour)).save(folder / f"{i}.png")
    return "--dataset", "folder", "--batchsize", 8, "--data", root


@pytest.fixture
def train(example):
    return lambda *options: example("train_images", *options)


def accuracy(printed):
    return float(re.fullmatch(r"test accuracy: ([01]\.\d{4})", printed.splitlines()[-1])[1])


def arrays(path):
    return dict(np.load(path))


def predict(monkeypatch, capsys, *arguments):
    monkeypatch.setattr(sys, "argv", ["predict", *map(str, arguments)])
    with pytest.raises(SystemExit) as stop:
        importlib.import_module("predict").main()
    return stop.value.code or [line.rpartition(": ")[2] for line in capsys.readouterr().out.splitlines()]


def test_it_learns_the_shipped_digits_and_resumes_bit_for_bit(train):
    options = "--model", "mlp", "--width", 1 / 8, "--epoch", 2, "--batchsize", 100, "--lr", 0.01, "--shift", 1
    options += "--warmup", 50, "--label-smoothing", 0.1, "--weight-decay", 0.01
    printed = train(*options)
    assert accuracy(printed) > 0.7 and "shipped" in printed
    assert accuracy(train(*options, "--out", "again", "--resume", "result/snapshot_iter_40")) == accuracy(
        printed
    )
    for name in ("model.npz", "best.npz"):
        np.testing.assert_equal(arrays(f"again/{name}"), arrays(f"result/{name}"))


def test_a_folder_ends_on_a_model_that_names_its_pictures(train, pictures, monkeypatch, capsys, tmp_path):
    assert accuracy(train(*pictures, "--model", "resnet", "--epoch", 10)) == 1
    paths = [pictures[-1] / "val" / name / "0.png" for name in COLOURS]
    assert predict(monkeypatch, capsys, "result/model.npz", *paths) == [*COLOURS]
    assert inference.load("result/model.npz").pixels == (-1, 1)
    assert predict(monkeypatch, capsys, "result/model.npz", *paths, "--classes", "result/classes.txt") == [
        *COLOURS
    ]
    (tmp_path / "few.txt").write_text("cat\n")
    assert "each of 3 scores" in predict(
        monkeypatch, capsys, "result/model.npz", *paths, "--classes", "few.txt"
    )


@pytest.mark.parametrize(
    "options",
    [
        (),
        ("--model", "bireal", "--gradient-bits", 32),
        *((*MLP, "--precision", name) for name in ("ternary", "int4", "int8", "float", "fp8", "bfp8")),
    ],
    ids=str,
)
def test_models_and_precisions(train, pictures, options):
    printed = train(*pictures[:-1], pictures[-1] / "train", "--size", 6, "--epoch", 1, *options)
    assert "21 training and 3 test images of (3, 6, 6)" in printed and "nan" not in printed
    assert inference.load("result/model.npz")(np.ones((2, 3, 6, 6), np.float32)).shape == (2, 3)


def test_cifar_100(train, tmp_path):
    test_cifar.write(tmp_path, test_cifar.files(100))
    assert "10 training and 2 test" in train("--dataset", "cifar100", "--data", ".", *MLP, "--batchsize", 5)
    assert inference.load("result/model.npz")(np.ones((1, 3, 32, 32), np.float32)).shape == (1, 100)


def test_stopping_early_keeps_the_best_model_even_when_resumed_elsewhere(train, pictures, tmp_path):
    options = *pictures, *MLP, "--precision", "float", "--epoch", 50, "--patience", 2
    options += "--flip", "--shift", 1, "--keep-best"
    printed = train(*options)
    scores = [
        entry["validation/main/accuracy"] for entry in json.loads((tmp_path / "result/log").read_text())
    ]
    assert "early stopping" in printed and np.argmax(scores) == len(scores) - 3
    snapshot = f"result/snapshot_iter_{3 * (len(scores) - 1)}"
    train(*options, "--out", "again", "--resume", snapshot)
    np.testing.assert_equal(arrays("again/model.npz"), arrays("result/model.npz"))
    train(*options[:-1], "--out", "last", "--resume", snapshot)
    assert (tmp_path / "last/model.npz").read_bytes() != (tmp_path / "result/model.npz").read_bytes()


def test_starting_from_pytorchs_weights_and_then_from_that_run(train, pictures):
    source = models.ResNet(20, 7)
    saved = serializers.collect(source.serialize)
    save_file({place.name: saved[place.path] for place in state_dicts.places(source, {})}, "a.safetensors")
    options = *pictures, "--model", "resnet", "--epoch", 1, "--lr", 0
    assert "a new one is trained" in train(*options, "--checkpoint", "a.safetensors")
    options += "--precision", "int8", "--seed", 1, "--out", "int8"
    assert "a new one" not in train(*options, "--checkpoint", "result/best.npz")
    np.testing.assert_equal(arrays("int8/best.npz")["layer3/2/conv2/W"], saved["layer3/2/conv2/W"])
    np.testing.assert_equal(arrays("int8/best.npz")["fc/W"], arrays("result/best.npz")["fc/W"])


@pytest.mark.parametrize("precision", ["int8", "int4", "binary", "ternary", "fp8", "float"])
def test_a_checkpoints_steps_serve_only_its_own_formats(train, pictures, precision):
    train(*pictures, *MLP, "--epoch", 2, "--precision", "int8", "--out", "first")
    options = *pictures, *MLP, "--epoch", 1, "--lr", 0, "--seed", 1, "--precision", precision
    printed = train(*options, "--checkpoint", "first/best.npz")
    first, second = arrays("first/best.npz"), arrays("result/best.npz")
    assert ("start afresh" in printed) == (precision != "int8") and "a new one" not in printed
    np.testing.assert_equal(second["fc/0/W"], first["fc/0/W"])
    if precision in ("int8", "int4"):
        assert (second[STEP] == first[STEP]).all() == (precision == "int8")


def test_a_new_head_keeps_the_other_layers_steps(train, pictures):
    shutil.copytree(pictures[-1], "two", ignore=shutil.ignore_patterns("red"))
    options = *MLP, "--epoch", 1, "--precision", "int8"
    train(*pictures, *options, "--out", "first")
    printed = train(*pictures[:-1], "two", *options, "--lr", 0, "--checkpoint", "first/best.npz")
    assert "a new one" in printed and "afresh" not in printed
    np.testing.assert_equal(arrays("result/best.npz")[STEP], arrays("first/best.npz")[STEP])


def test_steps_of_unknown_formats_start_afresh(train, pictures):
    train(*pictures, *MLP, "--epoch", 1, "--precision", "int8", "--out", "first")
    saved = arrays("first/best.npz") | {"__minilow_version__": 1}
    del saved["__minilow_formats__"]
    np.savez("old.npz", **saved)
    printed = train(
        *pictures, *MLP, "--epoch", 1, "--lr", 0, "--precision", "int4", "--checkpoint", "old.npz"
    )
    assert "start afresh" in printed and (arrays("result/best.npz")[STEP] != saved[STEP]).any()


def test_a_grey_run_from_pytorchs_weights_goes_on(train, tmp_path, monkeypatch):
    digits = datasets.get_mnist_sample(ndim=3)[1]
    few = [(x[:, ::4, ::4], t) for x, t in digits[:8]]
    monkeypatch.setattr(datasets, "get_mnist_sample", lambda ndim: (few, few))
    saved = serializers.collect((source := models.ResNet(20, 10)).serialize)
    save_file({place.name: saved[place.path] for place in state_dicts.places(source, {})}, "a.safetensors")
    options = "--model", "resnet", "--epoch", 1, "--checkpoint"
    train(*options, "a.safetensors")
    train(*options, "result/best.npz", "--out", "again")
    assert arrays("again/best.npz")["conv1/W"].shape == (16, 3, 3, 3)
    for name in ("model.npz", "snapshot_iter_1"):
        with pytest.raises(SystemExit, match="frozen model, or a snapshot"):
            train(*options, f"result/{name}", "--out", "again")


@pytest.mark.parametrize(
    "folders, classes, tested",
    [
        ("car/2019 train/2019 train/2020", ["car", "train"], 1),
        ("Train/a Train/b Test/a Test/b", ["a", "b"], 6),
        ("train/a train/b valid/a labels", ["a", "b"], 3),
        ("train/a train/b test", ["a", "b"], 1),
    ],
)
def test_layouts_of_folders(train, tmp_path, folders, classes, tested):
    for folder in (tmp_path / "data" / name for name in folders.split()):
        folder.mkdir(parents=True)
        for i in range(3):
            Image.new("RGB", (4, 4), 50 * i).save(folder / f"{i}.png")
    assert f"and {tested} test" in train(*MLP, "--dataset", "folder", "--data", "data", "--epoch", 1)
    assert (tmp_path / "result/classes.txt").read_text().split() == classes


def test_an_empty_test_class_moves_no_label(train, pictures, tmp_path):
    shutil.copytree(pictures[-1], "data")
    for path in (tmp_path / "data/val/blue").iterdir():
        path.unlink()
    assert accuracy(train(*pictures[:-1], "data", *MLP, "--precision", "float", "--epoch", 20)) == 1


def test_the_checkpoint_is_never_overwritten(train, pictures, tmp_path):
    train(*pictures, *MLP, "--epoch", 1)
    before = (tmp_path / "result/best.npz").read_bytes()
    with pytest.raises(SystemExit, match="would overwrite the input result/best.npz"):
        train(*pictures, *MLP, "--checkpoint", "result/best.npz")
    assert (tmp_path / "result/best.npz").read_bytes() == before


def test_another_runs_results_move_aside(train, pictures, tmp_path):
    options = *pictures, *MLP, "--epoch", 2
    train(*options, "--out", "other")
    shutil.copytree("other", "result")
    for number, more in enumerate([("--seed", 1), ("--resume", "other/snapshot_iter_3")], 1):
        names = "best.npz", "model.npz", "classes.txt", "log"
        before = [(tmp_path / "result" / name).read_bytes() for name in names]
        train(*options, *more)
        assert [(tmp_path / f"result/earlier_runs/{number}" / name).read_bytes() for name in names] == before


def test_on_a_gpu(train, pictures, gpu):
    options = (
        *pictures,
        "--model",
        "mobilenet",
        "--width",
        0.03,
        "--precision",
        "float",
        "--epoch",
        1,
        "--lr",
        0,
    )
    options += "--batchsize", 24, "--size", 2
    train(*options, "--out", "cpu")
    train(*options, "--gpu", 0)
    x = np.ones((1, 3, 2, 2), np.float32)
    np.testing.assert_allclose(
        *(inference.load(f"{out}/model.npz")(x) for out in ("result", "cpu")), atol=1e-2
    )


def test_under_mpi(pictures, tmp_path):
    options = (
        *pictures,
        *MLP,
        "--mpi",
        "--epoch",
        20,
        "--lr",
        0.03,
        "--flip",
        "--keep-best",
        "--out",
        tmp_path,
    )
    job = mpiexec(
        2, ["env", f"PYTHONPATH={ROOT}", sys.executable, "examples/train_images.py", *map(str, options)]
    )
    assert job.returncode == 0, job.stderr
    assert accuracy(job.stdout) == 1 and job.stdout.count("data:") == job.stdout.count("test accuracy") == 1


@pytest.mark.parametrize(
    "options, words",
    [
        (("--dataset", "folder"), "needs --data"),
        (("--dataset", "cifar10"), "--download"),
        (("--data", "nowhere"), "nowhere"),
        (("--size", 8), "--size"),
        (("--lr", -1), "--lr"),
        (("--width", 0.5), "--width"),
        (("--model", "resnet", "--precision", "binary"), "bireal and react"),
        (("--model", "bireal", "--precision", "int8"), "resnet or react"),
        (("--precision", "float", "--gradient-bits", 8), "--gradient-bits"),
        (("--checkpoint", "nothing.safetensors"), "nothing"),
        ((*MLP, "--resume", "nothing"), "nothing"),
    ],
)
def test_a_bad_option_is_explained_in_one_line(train, options, words):
    with pytest.raises(SystemExit, match=f"^error: .*{words}.*$"):
        train(*options)
