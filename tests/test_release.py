"""Programs written for release 0.1.0 keep working, and the files that it wrote keep opening."""

import io
import json

import numpy as np
import pytest

import minilow
from minilow import inference, serializers
from minilow.inference.graph import leaves
from tests.support import release

FROZEN, STATES = dict(np.load(release.FROZEN)), dict(np.load(release.STATES))
MODELS = [key.removesuffix("/file") for key in FROZEN if key.endswith("/file")]
INTERFACE = json.loads(release.INTERFACE.read_text(encoding="utf-8"))


def steps_of(name):
    return json.loads(np.load(io.BytesIO(FROZEN[f"{name}/file"]))["graph"].tobytes())["steps"]


def numbered(stem):
    return [array for key, array in FROZEN.items() if key.startswith(stem)]


def test_the_frozen_files_name_every_operation_and_quantiser_of_version_1():
    steps = [step for name in MODELS for step in steps_of(name)]
    assert len({step["op"] for step in steps}) == 59
    stored = {step["settings"]["quantizer"]["name"] for step in steps if step["op"] == "Quantize"}
    assert len(stored) == 11 and stored == {type(quantizer).__name__ for quantizer in release.QUANTIZERS}


@pytest.mark.parametrize("name", MODELS)
def test_a_frozen_model_gives_what_it_gave(name, family):
    frozen = inference.load(io.BytesIO(FROZEN[f"{name}/file"]))
    for y, expected in zip(
        leaves(frozen(*numbered(f"{name}/input"))), numbered(f"{name}/output"), strict=True
    ):
        release.assert_rounds_to(y, expected)


@pytest.mark.parametrize("name", release.OPTIMIZERS)
def test_training_goes_on_from_a_saved_model_and_optimiser(name):
    model = release.stateful_model()
    optimizer = release.OPTIMIZERS[name]().setup(model)
    serializers.load_npz(io.BytesIO(STATES[f"{name}/model"]), model)
    serializers.load_npz(io.BytesIO(STATES[f"{name}/optimizer"]), optimizer)
    with minilow.using_config("train", False):
        np.testing.assert_allclose(release.predict(model), STATES[f"{name}/prediction"], atol=1e-5)
    np.testing.assert_array_equal(release.train(optimizer, 3), STATES[f"{name}/weights"])


def takes_the_same_calls(now, then):
    """Released parameters keep their places, names and defaults, and any new one is optional."""
    positional = [parameter for parameter in then if parameter[1].startswith("POSITIONAL")]
    optional = all(p[2] is not None or p[1].startswith("VAR") for p in now if p not in then)
    return now[: len(positional)] == positional and all(p in now for p in then) and optional


def test_every_released_path_name_and_signature_is_there():
    changed = []
    for path, then in INTERFACE.items():
        value = release.look_up(path)
        if then is not None and not takes_the_same_calls(release.signature(value), then):
            changed.append(path)
    assert changed == []
