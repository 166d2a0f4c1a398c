"""A file with a wrong value under a valid checksum loads and trains, or is refused with nothing changed."""

import copy
import json
import warnings

import numpy as np
import pytest

import minilow
import minilow.functions as F
import minilow.links as L
from minilow import optimizers as O
from minilow.iterators import SerialIterator
from minilow.serializers import collect, load_npz, save_npz
from minilow.training import Trainer, extensions, updaters
from tests.support import training_runs as runs

OPTIMIZERS = {
    "scaled": runs.OPTIMIZERS["scaled"],
    "wrapped": lambda: O.BFPOptimizer(O.Bop(gamma=0.1), 5, 10),
}
NUMBERS = [-1, -(2**62), 0, 3, 10**6, 2**62, 0.5, 1e300, np.inf, np.nan]
JSON = [None, "x", [], {}, [1], [[1, 0]], {"a": 1}, True, 10**400, *NUMBERS]


def build(out, kind, seed, steps=4):
    minilow.random.seed(seed)
    layers = L.BinaryLinear(None, 4, binarize_input=False), L.BatchNormalization(), F.dropout, L.Linear(4, 2)
    model = L.Classifier(minilow.Sequential(*layers))
    model.half = minilow.Parameter(np.ones(2, np.float16))
    updater = updaters.StandardUpdater(SerialIterator(runs.points(12, 0), 4), OPTIMIZERS[kind]().setup(model))
    trainer = Trainer(updater, (steps, "iteration"), out)
    trainer.extend(extensions.Evaluator(SerialIterator(runs.points(4, 1), 4, repeat=False), model))
    trainer.extend(extensions.LogReport(filename="log_{epoch}"))
    trainer.extend(extensions.CosineShift("alpha"))
    trainer.extend(extensions.ExponentialShift("eta", 1.01))
    trainer.extend(extensions.FlipRatio(None))
    return trainer


def state(trainer):
    entries = copy.deepcopy(collect(trainer.serialize))
    return {**entries, "elapsed_time": round(trainer.elapsed_time, 6), "random": minilow.random.get_state()}


def pick(rng, options):
    return options[rng.integers(len(options))]


def mutated_json(rng, value):
    if not isinstance(value, (list, dict)) or not value or rng.random() < 0.2:
        return pick(rng, JSON)
    key = pick(rng, list(value) if isinstance(value, dict) else range(len(value)))
    if rng.random() < 0.2:
        del value[key]
    else:
        value[key] = mutated_json(rng, value[key])
    return value


def mutated(rng, array):
    if array.dtype.kind == "U" and rng.random() < 0.85:
        text = json.dumps(mutated_json(rng, json.loads(array.item())))
        return np.array(text[:-1] if rng.random() < 0.1 else text)
    if array.dtype.kind != "U" and rng.random() < 0.7:
        number = np.array(pick(rng, NUMBERS))
        changed = array.astype(number.dtype if array.dtype.kind != "u" else array.dtype)
        with np.errstate(all="ignore"):
            changed.flat[rng.integers(array.size)] = number.astype(changed.dtype)
        return changed
    return pick(
        rng, [None, np.array("x"), array[None], array.ravel()[1:], np.zeros_like(array), array != array]
    )


def is_refused(path, trainer, target):
    """Load; check that a refusal names the file and changes nothing."""
    before = state(trainer)
    try:
        load_npz(path, target)
    except ValueError as error:
        assert str(path) in str(error)
        np.testing.assert_equal(state(trainer), before)
        return True
    return False


def snapshot_of(out, kind):
    (trainer := build(out, kind, 0)).run()
    return trainer, copy.deepcopy(collect(trainer.serialize))


def train_a_little(trainer):
    start = trainer.updater.iteration
    trainer.stop_trigger = (start + 3, "iteration")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", RuntimeWarning)  # an infinite weight is a value like any other
        trainer.run()
    assert trainer.updater.iteration == start + 3


@pytest.mark.parametrize("part", ["snapshot", "weights"])
@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_a_mutated_file_trains_or_changes_nothing(tmp_path, kind, part):
    source, entries = snapshot_of(tmp_path, kind)
    entries = entries if part == "snapshot" else collect(runs.model_of(source).serialize)
    rng, path, outcomes = np.random.default_rng(0), tmp_path / "mutated.npz", set()
    for key, array in entries.items():
        array = np.zeros(2) if array is None else array
        for _ in range(12 if array.dtype.kind == "U" else 3):
            save_npz(path, {**entries, key: mutated(rng, array)}, compression=False)
            trainer = build(tmp_path, kind, 1)
            if rng.random() < 0.5:  # otherwise its shapes are still lazy
                trainer.updater.update()
            refused = is_refused(path, trainer, trainer if part == "snapshot" else runs.model_of(trainer))
            outcomes.add(refused)
            train_a_little(trainer)
    assert outcomes == {False, True}


@pytest.mark.parametrize(
    "key, value",
    [
        ("extensions/LogReport/log", "[{"),
        ("extensions/LogReport/log", "[1]"),
        ("extensions/LogReport/sums", '{"main/loss": [1, 0]}'),
        ("extensions/ExponentialShift/state", '{"init": 1, "calls": 1000000}'),
        ("extensions/CosineShift/state", '{"init": -1, "epoch": 0, "iteration": 0}'),
        ("extensions/FlipRatio/sizes", '{"main/predictor/0/flip_ratio": 15}'),
        ("updater/iteration", -1),
        ("updater/iteration", 2**62),
        ("updater/iterator:main/current_position", 12),
        ("updater/iterator:main/current_position", -4),
        ("updater/iterator:main/order", np.arange(1, 13)),
        ("updater/optimizer:main/predictor/0/W/t", -1),
        ("updater/optimizer:main/predictor/0/W/m", np.zeros((4, 5))),
        ("updater/optimizer:main/predictor/0/W/v", -np.ones((4, 4))),
        ("updater/optimizer:main/loss_scaling/scale", 0.0),
        ("updater/model:main/predictor/1/N", -1),
        ("updater/model:main/predictor/1/avg_var", -np.ones(4)),
        ("updater/model:main/predictor/2/W", np.full((2, 4), 1e300)),
        ("updater/random_state", np.uint64([0, 0, 0, 0, 0, 1])),
        ("processes", 2),
        ("elapsed_time", np.nan),
    ],
)
def test_what_is_refused(tmp_path, key, value):
    save_npz(path := tmp_path / "bad.npz", {**snapshot_of(tmp_path, "scaled")[1], key: value})
    trainer = build(tmp_path, "scaled", 1)
    assert is_refused(path, trainer, trainer)
    assert runs.finished(trainer) == runs.finished(build(tmp_path, "scaled", 1))


@pytest.mark.parametrize("error, raised", [(KeyError, ValueError), (KeyboardInterrupt, KeyboardInterrupt)])
def test_a_failure_in_a_users_serialize_is_undone(tmp_path, device, error, raised):
    class Picky(L.Linear):
        def serialize(self, serializer):
            super().serialize(serializer)
            if self.b.array[0] == 7:
                raise error

    save_npz(tmp_path / "a", minilow.Chain(a=L.Linear(2, 1), b=L.Linear(2, 1, initial_bias=7)))
    model = minilow.Chain(a=L.Linear(2, 1), b=Picky(None, 1)).to_device(device)
    before = copy.deepcopy(collect(model.serialize))
    with pytest.raises(raised):
        load_npz(tmp_path / "a", model)
    np.testing.assert_equal(collect(model.serialize), before)
