"""The example of quantising a published network, with a small one's random weights in its place."""

import json
import re

import pytest
from safetensors.numpy import save_file

from minilow import cli, models
from minilow.inference.tracing.stand_in import named_state
from tests.examples.test_train_images import COLOURS, pictures  # noqa: F401

NAMES = {"W": "weight", "b": "bias", "gamma": "weight", "beta": "bias"}
NAMES |= {"avg_mean": "running_mean", "avg_var": "running_var"}


def test_a_folder_ends_on_a_4_bit_model_that_names_its_pictures(example, pictures, capsys):  # noqa: F811
    folder, weights = pictures[-1] / "train", {}
    for path, array in named_state(models.ResNet(20, 7)).items():
        *layer, name = path[1:].split("/")
        if name in NAMES:
            weights[".".join([*layer, NAMES[name]])] = array
    save_file(weights, "weights.safetensors")
    options = "--weights", "weights.safetensors", "--depth", 20, "--size", 8, "--batchsize", 10
    printed = example("quantize_resnet", folder, *options, "--epoch", 14)
    assert re.findall(r"test accuracy (\S+)", printed) == ["1.0000"] * 3

    cli.main(["run", "result/model.npz", *(f"{folder}/{name}/0.png" for name in COLOURS), "--json"])
    assert [row["label"] for row in json.loads(capsys.readouterr().out)] == list(COLOURS)
    cli.main(["inspect", "result/model.npz", "--json"])
    bits = [step["weight bits"] for step in json.loads(capsys.readouterr().out)["steps"]]
    assert list(filter(None, bits)) == [8, *[4] * 20, 8]

    with pytest.raises(SystemExit, match="would overwrite the input"):
        example("quantize_resnet", folder, "--weights", "result/model.npz")
