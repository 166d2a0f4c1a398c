"""Schedules and the triggers that follow a value, straight and resumed.

The fixture was written by `python -m tests.training.test_schedules`.
"""

import shutil
import signal
import tempfile

import numpy as np
import pytest

import minilow
from minilow import serializers
from minilow.training import extensions as E
from minilow.training import triggers
from tests.support import training_runs as runs
from tests.test_distributed import keep, results_of, world

FIXTURE = runs.ROOT / "tests/fixtures/schedules_v1.npz"
NAN = float("nan")
# Each gives the rates of iterations 1 to 8, from a script's 0.1.
SCHEDULES = {
    "linear": (lambda: [E.LinearShift("lr", (0.4, 0.1), (2, 5))], [4, 4, 4, 3, 2, 1, 1, 1]),
    "jump": (lambda: [E.LinearShift("lr", (0.4, 0.1), (2, 2))], [4, 4, 4, 1, 1, 1, 1, 1]),
    "multistep": (lambda: [E.MultistepShift("lr", 0.5, (2, 5), 0.4)], [4, 4, 2, 2, 2, 1, 1, 1]),
    "one step a call": (lambda: [E.MultistepShift("lr", 2, [0, 2.5, 3], None)], [1, 2, 2, 4, 8, 8, 8, 8]),
    "warm-up": (lambda: [E.WarmupShift("lr", None, 3, 0.4)], [1, 2, 3, 4, 4, 4, 4, 4]),
    "warm-up, then steps": (
        lambda: [E.MultistepShift("lr", 0.5, [5], 0.4), E.WarmupShift("lr", 0, 2, 0.4)],
        [0, 2, 4, 4, 4, 2, 2, 2],
    ),
    "cosine, with warm-up added first": (
        lambda: [E.WarmupShift("lr", 0, 2, 0.1), E.CosineShift("lr")],
        [0, 0.5, 1, *(1 + np.cos(np.pi * np.arange(3, 8) / 8)) / 2],
    ),
    "warm cosine": (
        lambda: [E.CosineShift("lr", init=0.4, warmup=4)],
        [1, 2, 3, 4, 4, 2 + 2**0.5, 2, 2 - 2**0.5],
    ),
    "all warm-up": (lambda: [E.CosineShift("lr", init=0.8, warmup=8)], [1, 2, 3, 4, 5, 6, 7, 8]),
}


def scheduled(out, name):
    trainer = runs.build(out, "sgd", stop=(2, "epoch"), size=20)
    for shift in SCHEDULES[name][0]():
        trainer.extend(shift)
    trainer.extend(E.observe_lr(), trigger=(1, "iteration"))
    trainer.extend(E.LogReport(["lr"], (1, "iteration"), log_name=None), "rates")
    trainer.extend(E.snapshot(), trigger=(1, "iteration"))
    return trainer


@pytest.mark.parametrize("name", SCHEDULES)
def test_a_schedule_gives_its_rates_and_resumes(tmp_path, name):
    expected = runs.finished(trainer := scheduled(tmp_path, name))
    rates = [10 * entry["lr"] for entry in trainer.get_extension("rates").log]
    assert rates == pytest.approx(SCHEDULES[name][1])
    for n in (1, 3, 6):
        assert runs.finished(scheduled(tmp_path / "again", name), tmp_path / f"snapshot_iter_{n}") == expected


def test_observe_lr_reports_after_each_epoch(tmp_path):
    trainer = runs.build(tmp_path, stop=(1, "epoch"))
    trainer.extend(E.observe_lr(observation_key="rate"))
    assert runs.finished(trainer)["log"][0]["rate"] == trainer.updater.get_optimizer("main").alpha_t


def scored(out, scores, trigger=None, stop=None, mpi=False):
    """Report one score an iteration, and keep the best model. That is added last, which is the hard order."""
    trainer = runs.build(out, "sgd", stop=stop or (len(scores), "iteration"), mpi=mpi)
    trainer.extend(lambda t: minilow.report({"score": scores[t.updater.iteration - 1]}), priority=300)
    trainer.extend(E.snapshot(), trigger=(1, "iteration"))
    if trigger is not None:
        name = "best_{.updater.iteration}"
        trainer.extend(E.snapshot(target=runs.model_of(trainer), filename=name), trigger=trigger)
    return trainer


def kept(folder):
    return sorted(int(path.name[5:]) for path in folder.glob("best_*"))


@pytest.mark.parametrize("kind, sign", [(triggers.MaxValueTrigger, 1), (triggers.MinValueTrigger, -1)])
def test_the_best_mean_is_kept_wherever_the_run_resumes(tmp_path, kind, sign):
    scores = [sign * x for x in (NAN, 9, 1, 3, 6, 2, 3, 3, 0, 8, 9, NAN, 5, 4)]  # means: NaN 2 4 3 4 NaN 4.5
    scored(tmp_path, scores, trigger := kind("score", (2, "iteration"))).run()
    assert kept(tmp_path) == [4, 6, 14] and trigger.best == sign * 4.5
    for n, expected in ((2, [4, 6, 14]), (5, [6, 14]), (6, [14]), (7, [14])):
        resumed = scored(tmp_path / str(n), scores, kind("score", (2, "iteration")))
        runs.finished(resumed, tmp_path / f"snapshot_iter_{n}")
        assert kept(tmp_path / str(n)) == expected


def test_the_best_model_is_written_before_a_snapshot_that_counts_on_it(tmp_path):
    trainer = runs.build(tmp_path, stop=(1, "epoch"))
    trainer.extend(E.snapshot(lambda path, _: 1 / 0))
    trainer.extend(E.snapshot(filename="best_5"), trigger=triggers.MinValueTrigger("main/loss"))
    with pytest.raises(ZeroDivisionError):
        trainer.run(False)
    assert kept(tmp_path) == [5]


def test_an_interruption_does_not_replace_the_best_snapshot(tmp_path):
    trainer = runs.build(tmp_path)
    trainer.extend(E.snapshot(filename="best"), trigger=triggers.MinValueTrigger("main/loss"))
    trainer.extend(lambda _: signal.raise_signal(signal.SIGTERM), trigger=(7, "iteration"))
    with pytest.raises(SystemExit):
        trainer.run()
    assert [np.load(tmp_path / name)["updater/iteration"] for name in ("best", "snapshot_iter_7")] == [5, 7]


def test_a_trigger_inside_a_function_remembers_its_best(tmp_path):
    def hiding(out):
        best = triggers.MaxValueTrigger("score", (1, "iteration"))
        return scored(out, [1, 9, 2, 3, 10], lambda trainer: best(trainer))

    hiding(tmp_path).run()
    runs.finished(hiding(tmp_path / "again"), tmp_path / "snapshot_iter_2")
    assert kept(tmp_path) == [1, 2, 5] and kept(tmp_path / "again") == [5]
    # Older snapshots lack its state.
    serializers.save_npz(tmp_path / "old", scored(tmp_path, [1], lambda trainer: False))
    serializers.load_npz(tmp_path / "old", hiding(tmp_path))


def test_the_name_must_tell_which_way_is_better():
    for name in ("f1", "main/acc", "accuracy_loss", "loss_net/f1"):
        with pytest.raises(ValueError, match=f"mode must be 'max' or 'min'.*{name}"):
            triggers.EarlyStoppingTrigger(monitor=name)
    for name in ("main/loss", "word_error_rate", "val/Perplexity"):
        assert not triggers.EarlyStoppingTrigger(monitor=name)._maximize


def early(mode="min", **options):
    return triggers.EarlyStoppingTrigger(
        (1, "iteration"), "score", mode=mode, max_trigger=(8, "iteration"), **options
    )


@pytest.mark.parametrize(
    "scores, options, last",
    [
        ([5, 4, 4, 6, 3, 3, 3, 3], {"patience": 2}, 4),
        ([5, 4, 4, 6, 3, 3, 3, 3], {"patients": 2, "mode": "max"}, 3),
        ([5, 4, 4, 6, 3, 3, 3, 2], {}, 8),
        ([5, 4, NAN, NAN, NAN, 1], {}, 5),
        ([NAN] * 8, {}, 3),
        ([5, 4], {"patience": 0}, 1),
    ],
)
def test_early_stopping_ends_alike_wherever_the_run_resumes(tmp_path, scores, options, last):
    (trainer := scored(tmp_path, scores, stop=early(**options))).run()
    assert trainer.updater.iteration == last
    for n in {1, max(last - 1, 1), last}:
        resumed = scored(tmp_path / "again", scores, stop=early(**options))
        runs.finished(resumed, tmp_path / f"snapshot_iter_{n}")
        assert resumed.updater.iteration == last and runs.weights(resumed) == runs.weights(trainer)


def test_early_stopping_inside_a_function_and_aloud(tmp_path, capsys):
    trigger = early(patience=1, verbose=True)
    (trainer := scored(tmp_path, [3, 2, 2, 1], stop=lambda t: trigger(t))).run()
    assert trainer.updater.iteration == 3 and capsys.readouterr().out == "Epoch 0: early stopping\n"
    for n in (1, 2, 3):
        trigger = early(patience=1)
        resumed = scored(tmp_path / "again", [3, 2, 2, 1], stop=lambda t, held=trigger: held(t))
        runs.finished(resumed, tmp_path / f"snapshot_iter_{n}")
        assert resumed.updater.iteration == 3


def test_an_accuracy_is_maximised_and_the_cosine_spans_max_trigger(tmp_path):
    stop = triggers.EarlyStoppingTrigger(monitor="main/accuracy", max_trigger=(3, "epoch"))
    expected = runs.finished(runs.build_full(tmp_path))
    assert runs.finished(runs.build_full(tmp_path, stop=stop)) == expected
    assert stop.best == max(entry["main/accuracy"] for entry in expected["log"])


def test_a_value_that_is_never_reported(tmp_path):
    with pytest.raises(KeyError, match="'scroe' was not reported.*'score'"):
        scored(tmp_path, [1] * 5, triggers.MaxValueTrigger("scroe")).run(False)
    trainer = runs.build(tmp_path, stop=early(patience=1))
    with pytest.warns(UserWarning, match="'score' was not reported"):
        trainer.run()
    assert trainer.updater.iteration == 8


def two_ranks(folder):
    scores = [[1, 9, 0, 8, 2, 0, 0, 0], [5, 1, 8, 4, 9, 0, 0, 0]][world().rank]  # means: 3 5 4 6 5.5 0
    ends = []
    for resume in (None, f"{folder}/snapshot_iter_3"):
        best, stop = triggers.MaxValueTrigger("score", (1, "iteration")), early(patience=2, mode="max")
        runs.finished(trainer := scored(folder, scores, best, stop, mpi=True), resume)
        ends.append([trainer.updater.iteration, best.best, runs.weights(trainer)])
    keep(folder, ends)


def test_ranks_that_see_different_values_decide_alike(tmp_path):
    (first, second), _ = results_of(tmp_path, 2, runs.command("two_ranks", str(tmp_path)))
    assert first == second and first[0] == first[1] and first[0][:2] == [6, 6]
    assert kept(tmp_path) == [1, 2, 4]


@pytest.mark.parametrize(
    "call, words",
    [
        (lambda: E.LinearShift("lr", 0.1, (0, 1)), "value_range"),
        (lambda: E.LinearShift("lr", (1, 0), (5, 1)), "time_range"),
        (lambda: E.MultistepShift("lr", 0.1, 30, None), "step_value"),
        (lambda: E.MultistepShift("lr", NAN, [30], None), "gamma"),
        (lambda: E.WarmupShift("lr", 0, -1, 0.1), "warmup_iter"),
        (lambda: E.WarmupShift("lr", 0, 5, None), "init"),
        (lambda: E.CosineShift("lr", warmup=0.1), "warmup"),
        (lambda: triggers.MaxValueTrigger((1, "epoch")), "key"),
        (lambda: triggers.MinValueTrigger("main/loss", 5), "trigger"),
        (lambda: triggers.EarlyStoppingTrigger(mode="highest"), "mode"),
        (lambda: triggers.EarlyStoppingTrigger(patience=-1), "patience"),
        (lambda: triggers.EarlyStoppingTrigger(patience=1, patients=1), "patience"),
        (lambda: triggers.EarlyStoppingTrigger(max_trigger=10), "max_trigger"),
    ],
)
def test_bad_input(call, words):
    with pytest.raises((TypeError, ValueError), match=words):
        call()


def with_everything(out):
    trainer = runs.build(out, "rmsprop", stop=triggers.EarlyStoppingTrigger(max_trigger=(3, "epoch")))
    trainer.extend(E.MultistepShift("lr", 0.5, [9], None))
    trainer.extend(E.WarmupShift("lr", 0.001, 3, 0.01))
    trainer.extend(E.LinearShift("alpha", (0.9, 0.99), (0, 12)))
    trainer.extend(E.snapshot(filename="best"), trigger=triggers.MinValueTrigger("main/loss"))
    trainer.extend(E.snapshot(), trigger=(7, "iteration"))
    return trainer


def test_training_goes_on_from_the_version_1_fixture(tmp_path):
    resumed = runs.finished(with_everything(tmp_path), FIXTURE)
    for key, value in runs.finished(with_everything(tmp_path))["weights"].items():
        np.testing.assert_allclose(resumed["weights"][key], value, atol=1e-5)


@pytest.mark.parametrize(
    "key, value",
    [
        ("stop_trigger/best", "NaN"),
        ("stop_trigger/count", -1),
        ("extensions/WarmupShift/state", '{"init": 0.001, "calls": 7, "value": -1}'),
        ("extensions/WarmupShift/state", '{"init": 0.001, "calls": 7, "value": "x"}'),
        ("updater/optimizer:main/predictor/V/ms", -np.ones((8, 2))),
    ],
)
def test_unusable_state_is_refused(tmp_path, key, value):
    np.savez(tmp_path / "bad.npz", **{**np.load(FIXTURE), key: value})
    with pytest.raises(ValueError, match="unusable"):
        serializers.load_npz(tmp_path / "bad.npz", with_everything(tmp_path))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        with_everything(folder).run()
        shutil.copy(f"{folder}/snapshot_iter_7", FIXTURE)
