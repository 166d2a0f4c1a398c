"""A tiny training run, with every kind of state that a snapshot or another rank has to know about."""

import json
import os
import sys
from pathlib import Path

import numpy as np

import minilow
from minilow import distributed, optimizers, serializers
from minilow.functions import dropout, tanh
from minilow.iterators import SerialIterator
from minilow.links import Classifier
from minilow.training import Trainer, extensions, updaters

ROOT = Path(__file__).parents[2]
CHILD = {"cwd": ROOT, "text": True, "env": {**os.environ, "OMP_NUM_THREADS": "1"}}


def _scaled():
    optimizer = optimizers.Adam(0.01)
    optimizer.loss_scaling(interval=2)
    return optimizer


class LionRule(minilow.UpdateRule):
    def init_state(self, param):
        self.state["m"] = param.xp.zeros_like(param.array)

    def update_core(self, param):
        m = self.state["m"]
        param.array -= self.hyperparam.lr * param.xp.sign(0.9 * m + 0.1 * param.grad)
        m += 0.01 * (param.grad - m)


class Lion(minilow.GradientMethod):
    """An optimiser as a user would write it."""

    def __init__(self):
        super().__init__()
        self.hyperparam.lr = 0.01

    def create_update_rule(self):
        return LionRule(self.hyperparam)


OPTIMIZERS = {
    "lion": Lion,
    "sgd": lambda: optimizers.SGD(0.1),
    "momentum": lambda: optimizers.MomentumSGD(0.1),
    "rmsprop": lambda: optimizers.RMSprop(0.01),
    "adam": lambda: optimizers.Adam(0.01),
    "adamw": lambda: optimizers.AdamW(0.01, weight_decay_rate=0.01),
    "bop": lambda: optimizers.Bop(gamma=0.1),
    "scaled": _scaled,
}


def _normal(array):
    array[...] = minilow.random.generator().normal(size=array.shape) / 2


class Net(minilow.Link):
    """Lazily shaped; if `stateful`, also with dropout, a running mean and a data-initialised scale."""

    def __init__(self, stateful=True):
        self.stateful = stateful
        self.W = minilow.Parameter(_normal, (None, 8))
        self.V = minilow.Parameter(_normal, (8, 2))
        self.V.is_binary_weight = True
        self.scale = minilow.Parameter(1.0, ())
        self.add_persistent("ready", False)
        self.add_persistent("mean", None)

    def forward(self, x):
        if self.W.array is None:
            self.W.initialize((x.shape[1], 8))
            self.mean = np.zeros(x.shape[1], np.float32)
        if self.stateful and minilow.config.train:
            if not self.ready:
                self.scale.array[...], self.ready = abs(x).mean(), True
            self.mean += (x.mean(axis=0) - self.mean) / 4
        h = tanh((x if minilow.config.train else x - self.mean) @ self.W * self.scale)
        return (dropout(h, 0.25) if self.stateful else h) @ self.V


def points(count, seed):
    x = np.random.default_rng(seed).normal(size=(count, 4)).astype(np.float32)
    return list(zip(x, (x[:, 0] > 0).astype(np.int32)))


def build(out, optimizer="adam", stop=(3, "epoch"), *, seed=0, mpi=False, stateful=True, size=23, batch=5):
    minilow.random.seed(seed)
    model = Classifier(Net(stateful))
    optimizer, train, test = OPTIMIZERS[optimizer](), points(size, 0), points(11, 1)
    if mpi:
        optimizer = distributed.DataParallel(optimizer)
        train, test = distributed.scatter_dataset(train), distributed.scatter_dataset(test)
    updater = updaters.StandardUpdater(SerialIterator(train, batch, shuffle=stateful), optimizer.setup(model))
    trainer = Trainer(updater, stop, out)
    trainer.extend(extensions.Evaluator(SerialIterator(test, 4, repeat=False), model))
    trainer.extend(extensions.LogReport())
    return trainer


def build_full(out, *args, n_retains=-1, autoload=False, **options):
    trainer = build(out, *args, **options)
    rate = "alpha" if hasattr(trainer.updater.get_optimizer("main"), "eta") else "lr"
    trainer.extend(extensions.CosineShift(rate), trigger=(2, "iteration"))
    if rate == "alpha":
        trainer.extend(extensions.ExponentialShift("eta", 0.9), trigger=(1, "epoch"))
    trainer.extend(extensions.FlipRatio(None), trigger=(3, "iteration"))
    trainer.extend(extensions.snapshot(n_retains=n_retains, autoload=autoload), trigger=(1, "iteration"))
    return trainer


def model_of(trainer):
    return trainer.updater.get_optimizer("main").target


def weights(trainer):
    return {key: value.tolist() for key, value in serializers.collect(model_of(trainer).serialize).items()}


def outcome(trainer):
    """Everything that must not depend on whether the run was resumed."""
    log = [{**entry, "elapsed_time": 0} for entry in trainer.get_extension("LogReport").log]
    return {"weights": weights(trainer), "log": log, "random": minilow.random.get_state().tolist()}


def finished(trainer, resume=None):
    if resume is not None:
        serializers.load_npz(resume, trainer)
    trainer.run()
    return outcome(trainer)


def command(function, *args):
    """The command line that prints, as JSON, what a function of a test module returns in a new process."""
    path = sys._getframe(1).f_globals["__file__"]
    code = (
        f"import json, runpy; print(json.dumps(runpy.run_path({path!r})[{function!r}](*{json.dumps(args)})))"
    )
    return [sys.executable, "-c", code]
