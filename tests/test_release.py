"""Frozen models and training states of version 1 keep opening, with the same results."""

import io
import json

import numpy as np
import pytest

import minilow
from minilow import inference, serializers
from minilow.inference.graph.nodes import leaves
from tests.support import release

FROZEN, STATES = dict(np.load(release.FROZEN)), dict(np.load(release.STATES))
MODELS = [key.removesuffix("/file") for key in FROZEN if key.endswith("/file")]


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


def resumed(name):
    model = release.stateful_model()
    optimizer = release.OPTIMIZERS[name]().setup(model)
    serializers.load_npz(io.BytesIO(STATES[f"{name}/model"]), model)
    serializers.load_npz(io.BytesIO(STATES[f"{name}/optimizer"]), optimizer)
    return model, optimizer


@pytest.mark.parametrize("name", release.OPTIMIZERS)
def test_training_goes_on_from_a_saved_model_and_optimiser(name):
    model, optimizer = resumed(name)
    with minilow.using_config("train", False):
        np.testing.assert_allclose(release.predict(model), STATES[f"{name}/prediction"], atol=1e-5)
    release.train(optimizer, 3)
    # Their writer lost small float16 steps, and let Bop flip a weight that was not binarised: see below.
    corrected = {"/half/W", "/half/b", *(["/xnor/W"] if "Bop" in name else [])}
    params = dict(model.namedparams(include_uninit=False))
    ends = np.cumsum([param.size for param in params.values()])
    for (path, param), expected in zip(params.items(), np.split(STATES[f"{name}/weights"], ends[:-1])):
        if path not in corrected:
            np.testing.assert_array_equal(param.array.ravel(), expected, path)


@pytest.mark.parametrize("name", release.OPTIMIZERS)
def test_saved_float16_weights_go_on_as_float32_ones_would(name):
    results = []
    for dtype in (np.float16, np.float32):
        model, optimizer = resumed(name)
        for param in model.half.params():
            param.array = param.array.astype(dtype)
        release.train(optimizer, 3)
        results.append([param.array.astype(np.float16).tolist() for param in model.half.params()])
    assert results[0] == results[1]


@pytest.mark.parametrize("name", [name for name in release.OPTIMIZERS if "Bop" in name])
def test_a_saved_bop_hands_a_switched_off_weight_to_a_fresh_others(name):
    model, optimizer = resumed(name)
    W = model.xnor.W
    plain = minilow.Link()
    plain.W = minilow.Parameter(W.update_rule.state.get("wide", W.array).copy())
    others = release.OPTIMIZERS["MomentumSGD"]() if "momentum" in name else minilow.optimizers.Adam()
    others.setup(plain).t = optimizer.t
    release.train(optimizer, 3)
    release.train(others, 3)
    if "BFP" in name:  # three roundings to 9 bits, with at most one bit before the point
        np.testing.assert_allclose(W.update_rule.state["wide"], plain.W.array, rtol=0, atol=4 * 2.0**-8)
    else:
        np.testing.assert_array_equal(W.array, plain.W.array)
    assert "average" not in W.update_rule.state and W.update_rule.t == 3
