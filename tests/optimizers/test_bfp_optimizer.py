"""The wide-mantissa optimiser, and resuming under stochastic rounding."""

import json
import subprocess

import numpy as np
import pytest

import minilow
import minilow.links as L
from minilow import Link, Parameter, Precision, optimizers, serializers, training
from minilow.iterators import SerialIterator
from minilow.optimizers import BFPOptimizer
from tests.support import training_runs as runs


def holding(values, dtype=np.float32):
    model = Link()
    model.p = Parameter(np.array(values, dtype))
    return model


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_small_updates_add_up_in_the_wide_copy(dtype):
    model, seen = holding([0.75, 0.25], dtype), []
    optimizer = BFPOptimizer(optimizers.SGD(2**-6), 3, 12, rounding="rne").setup(model)
    for _ in range(6):
        model.p.grad = np.array([0, 1], dtype)
        optimizer.update()
        seen.append(model.p.array[1])
    assert seen == [0.25] * 4 + [0.125] * 2 and model.p.dtype == dtype
    assert model.p.update_rule.state["wide"].tolist() == [0.75, 0.25 - 6 / 64]


def test_a_parameter_with_no_gradient_is_left_alone_and_bounds_hold():
    model = holding([0.3, 0.1])
    model.q = Parameter(np.float32([0.3]))
    model.p.bounds, model.p.grad = (-0.7, 0.7), np.float32([-9, 0])
    BFPOptimizer(optimizers.SGD(1), 2, 8, rounding="rne").setup(model).update()
    assert model.p.array.tolist() == [np.float32(0.7), 0] and model.q.array == np.float32(0.3)


def test_it_rounds_at_random_even_in_evaluation_mode():
    model = holding(np.full(4000, 0.6))
    model.p.zerograd()
    with minilow.using_config("train", False):
        BFPOptimizer(optimizers.Adam(), 2, 20).setup(model).update()
    assert set(model.p.array) == {0.5, 0.75} and abs(model.p.array.mean() - 0.6) < 0.01


@pytest.mark.parametrize(
    "arguments, message",
    [
        ((0, 8), "mant_bits"),
        ((8, 7), "wide_bits"),
        ((7, 99), "wide_bits"),
        ((7, 8, -1), "tile"),
        ((7, 8, 4, "up"), "rounding"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(ValueError, match=message):
        BFPOptimizer(optimizers.SGD(), *arguments)


class Tagger(minilow.Chain):
    def __init__(self):
        self.rnn = L.BFPLSTM(2, 6, 2, batch_first=True, dropout=0.25, mant_bits=4, tile=3)
        self.hidden = L.Linear(None, 4, precision=Precision.fp8("hybrid"))
        self.output = L.BinaryLinear(4, 2)

    def forward(self, x):
        return self.output(self.hidden(self.rnn(x.reshape(-1, 2, 2))[0]))


def build(name, wrapped, steps, seed):
    minilow.random.seed(seed)
    inner = runs.OPTIMIZERS[name]()
    optimizer = (BFPOptimizer(inner, 5, 10, 4) if wrapped else inner).setup(L.Classifier(Tagger()))
    updater = training.updaters.StandardUpdater(SerialIterator(runs.points(23, 0), 5), optimizer)
    return training.Trainer(updater, (steps, "iteration"))


SETUPS = [(name, wrapped) for name in runs.OPTIMIZERS for wrapped in (False, True)]


def resumed(folder):
    outcomes = []
    for index, setup in enumerate(SETUPS):
        serializers.load_npz(f"{folder}/{index}.npz", trainer := build(*setup, 10, seed=1))
        trainer.out = folder
        trainer.run()
        outcomes.append(runs.weights(trainer))
    return outcomes


def test_resuming_in_a_new_process_gives_the_same_bits(tmp_path):
    expected = []
    for index, setup in enumerate(SETUPS):
        for steps in (5, 10):
            trainer = build(*setup, steps, seed=0)
            trainer.out = str(tmp_path)
            trainer.run()
            if steps == 5:
                serializers.save_npz(tmp_path / f"{index}.npz", trainer)
                halfway = runs.weights(trainer)
        expected.append(runs.weights(trainer))
        assert expected[-1] != halfway
    child = subprocess.run(runs.command("resumed", str(tmp_path)), capture_output=True, **runs.CHILD)
    assert child.returncode == 0, child.stderr
    assert json.loads(child.stdout) == expected
