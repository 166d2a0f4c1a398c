import io
import json
import os
import subprocess
import sys
import threading

import numpy as np
import pytest

import minilow
from minilow import optimizers, serializers
from minilow.core.reporter import report
from minilow.iterators import SerialIterator, concat_examples
from minilow.training import Trainer, extensions, updaters
from tests.support import training_runs as runs


def firings(trainer, trigger, value=lambda trainer: trainer.updater.iteration):
    seen = []
    trainer.extend(lambda trainer: seen.append(value(trainer)), trigger=trigger, priority=0)
    return seen


def test_it_learns_and_logs(tmp_path):
    trainer = runs.build(tmp_path / "new" / "out", stop=(20, "epoch"), stateful=False)
    trainer.run()
    log = json.loads((tmp_path / "new/out/log").read_text())
    assert [entry["epoch"] for entry in log] == list(range(1, 21))
    assert log[-1]["main/loss"] < log[0]["main/loss"] / 2 and log[-1]["validation/main/accuracy"] > 0.8
    assert trainer.updater.get_optimizer("main").epoch == 20
    with pytest.raises(RuntimeError, match="only once"):
        trainer.run()


def test_triggers(tmp_path):
    trainer = runs.build(tmp_path, stop=(10, "iteration"), size=20, batch=2)
    triggers = [(0.3, "epoch"), (0.1, "epoch"), (4, "iteration"), lambda t: t.updater.iteration == 7]
    seen = [firings(trainer, trigger) for trigger in triggers]
    trainer.run()
    assert seen == [[3, 6, 9], list(range(1, 11)), [4, 8], [7]]


def test_a_log_that_is_not_called_at_every_iteration_misses_no_epoch(tmp_path):
    trainer = runs.build(tmp_path, stop=(12, "iteration"))
    trainer.extend(log := extensions.LogReport(log_name=None), trigger=(3, "iteration"))
    trainer.run()
    assert log.name == "LogReport_1" and [entry["iteration"] for entry in log.log] == [6, 12]


def test_hooks_of_an_extension_and_failure(tmp_path, capsys):
    calls = []

    class Extension:
        def initialize(self, trainer):
            calls.append("initialize")

        def __call__(self, trainer):
            calls.append(trainer.updater.iteration)
            1 / (2 - trainer.updater.iteration)

        def finalize(self):
            calls.append("finalize")

    trainer = runs.build(tmp_path)
    trainer.extend(Extension(), call_before_training=True)
    with pytest.raises(ZeroDivisionError):
        trainer.run()
    assert calls == ["initialize", 0, 1, 2, "finalize"] and "iteration 2" in capsys.readouterr().err


def test_converter_loss_func_and_another_thread(tmp_path):
    link = minilow.Link()
    link.w = minilow.Parameter(0.0, (1,))
    updater = updaters.StandardUpdater(
        SerialIterator([np.float32(2)], 1),
        optimizers.SGD(1).setup(link),
        lambda batch, device: {"x": concat_examples(batch, device)},
        device=-1,
        loss_func=lambda x: link.w * x,
        loss_scale=8,
    )
    thread = threading.Thread(target=Trainer(updater, (3, "epoch"), tmp_path / "unused").run)
    thread.start()
    thread.join()
    assert link.w.item() == -6 and not os.listdir(tmp_path / "unused")


@pytest.mark.parametrize(
    "call, words",
    [
        (lambda t: Trainer(t.updater, 10), "stop_trigger"),
        (lambda t: Trainer(t.updater, (1, "epochs")), "unit"),
        (lambda t: t.extend(print, trigger=(0, "epoch")), "positive"),
        (lambda t: t.extend(extensions.LogReport), "extension"),
        (lambda t: t.get_extension("x"), "no extension"),
        (lambda t: updaters.StandardUpdater([1], optimizers.SGD()), "iterator"),
        (lambda t: extensions.Evaluator(SerialIterator([1], 1), minilow.Link()), "repeat=False"),
        (lambda t: extensions.snapshot(n_retains=0), "n_retains"),
        (lambda t: extensions.snapshot(writer=print), "not supported"),
    ],
)
def test_bad_input(tmp_path, call, words):
    with pytest.raises((TypeError, ValueError), match=words):
        call(runs.build(tmp_path))


def test_evaluator_is_exact_and_changes_nothing(tmp_path):
    trainer = runs.build(tmp_path, stop=(1, "epoch"))
    before = runs.finished(trainer)
    model, data = runs.model_of(trainer), runs.points(11, 1)
    result = extensions.Evaluator(SerialIterator(data, 4, repeat=False, shuffle=False), model)()
    trainer.get_extension("validation")()
    assert runs.outcome(trainer) == before and minilow.config.train
    with minilow.using_config("train", False):
        assert result["main/loss"] == pytest.approx(model(*concat_examples(data)).item(), rel=1e-6)


def test_log_means_and_nan(tmp_path):
    def values(trainer):
        n = trainer.updater.iteration
        report(
            {
                "n": n,
                "big": np.array(6e4, np.float16),
                "bad": np.inf if n % 2 else -np.inf,
                "image": np.ones(3),
            }
        )

    trainer = runs.build(tmp_path, stop=(1, "epoch"))
    trainer.extend(values, priority=300)
    trainer.extend(extensions.PrintReport(["epoch", "bad", "absent", "n"], out=(out := io.StringIO())))
    trainer.extend(extensions.ProgressBar(update_interval=1, out=out))
    trainer.run()
    [entry] = json.loads((tmp_path / "log").read_text(), parse_constant=pytest.fail)
    assert (entry["n"], entry["big"], entry["bad"], "image" in entry) == (3, 6e4, None, False)
    rows = [line.split() for line in out.getvalue().split("\n")]
    assert rows == [["epoch", "bad", "absent", "n"], ["1", "nan", "3"], []]


def test_bar_and_table_share_a_terminal(tmp_path):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    trainer = runs.build(tmp_path)
    trainer.extend(extensions.ProgressBar(update_interval=1, out=(out := Terminal())))
    trainer.extend(extensions.PrintReport(["epoch"], out=out))
    trainer.run()
    visible = [line.rpartition("\r")[2].strip() for line in out.getvalue().split("\n")]
    assert "0%|" in out.getvalue() and visible == ["epoch", "1", "2", "3", ""]


def test_plots(tmp_path):
    curves = []
    trainer = runs.build(tmp_path, "bop", stop=(1, "epoch"))
    keep = lambda figure, axes, means: curves.extend(line.get_ydata()[0] for line in axes.lines)  # noqa: E731
    trainer.extend(
        extensions.PlotReport(["main/loss", "absent"], "epoch", postprocess=keep, file_name="a.png")
    )
    trainer.extend(extensions.FlipRatio())
    trainer.run()
    assert curves == [trainer.get_extension("LogReport").log[0]["main/loss"]]
    assert all((tmp_path / name).read_bytes().startswith(b"\x89PNG") for name in ("a.png", "flip_ratio.png"))


def test_missing_plot_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    with pytest.raises(ImportError, match="'plot' extra"):
        extensions.PlotReport("main/loss")


def test_flip_ratio(tmp_path):
    trainer = runs.build(tmp_path, "bop")
    V = runs.model_of(trainer).predictor.V
    first = V.array >= 0
    trainer.extend(extensions.FlipRatio(None))
    signs = firings(trainer, None, lambda trainer: V.array >= 0)
    ratios = firings(trainer, None, lambda trainer: trainer.observation["main/predictor/flip_ratio"])
    trainer.run()
    assert ratios == [(a != b).mean() for a, b in zip([first, *signs], signs)] and any(ratios)


@pytest.mark.parametrize(
    "shift, expected",
    [
        (lambda: extensions.ExponentialShift("lr", 0.5, target=0.02), [0.05, 0.025, 0.02, 0.02]),
        (lambda: extensions.ExponentialShift("lr", 1e100, init=1e-101, target=0.5), [0.1, 0.5, 0.5, 0.5]),
        (lambda: extensions.CosineShift("lr"), [0.0853553, 0.05, 0.0146447, 0]),
    ],
)
def test_schedules(tmp_path, shift, expected):
    trainer = runs.build(tmp_path, "sgd", stop=(1, "epoch"), size=20)
    trainer.extend(shift())
    rates = firings(trainer, None, lambda trainer: trainer.updater.get_optimizer("main").lr)
    trainer.run()
    assert rates == pytest.approx(expected, abs=1e-7)


def resume_all(folder):
    return {
        name: [
            runs.finished(
                runs.build_full(f"{folder}/again", name, seed=9), f"{folder}/{name}/snapshot_iter_{n}"
            )
            for n in (4, 5, 14)
        ]
        for name in runs.OPTIMIZERS
    }


def test_resuming_in_a_new_process_is_bit_for_bit(tmp_path):
    straight = {name: runs.finished(runs.build_full(tmp_path / name, name)) for name in runs.OPTIMIZERS}
    resumed = json.loads(subprocess.check_output(runs.command("resume_all", str(tmp_path)), **runs.CHILD))
    for name, expected in straight.items():
        assert resumed[name] == [expected] * 3, name


def test_resuming_a_finished_run_and_extending_it(tmp_path):
    short = runs.build(tmp_path / "a", stop=(1, "epoch"))
    short.extend(extensions.snapshot())
    expected, path = runs.finished(short), tmp_path / "a/snapshot_iter_5"
    assert runs.finished(runs.build(tmp_path / "b", stop=(1, "epoch")), path) == expected
    assert (tmp_path / "b/log").read_text() == (tmp_path / "a/log").read_text()
    assert runs.finished(runs.build(tmp_path / "c"), path) == runs.finished(runs.build(tmp_path / "d"))


def test_a_snapshot_that_does_not_fit_changes_nothing(tmp_path):
    runs.build_full(tmp_path, stop=(4, "iteration")).run()
    other = runs.build_full(tmp_path, size=24, seed=1)
    before = io.BytesIO(), io.BytesIO()
    serializers.save_npz(before[0], other)
    with pytest.raises(ValueError, match="iterator:main/order"):
        serializers.load_npz(tmp_path / "snapshot_iter_4", other)
    serializers.save_npz(before[1], other)
    assert before[0].getvalue() == before[1].getvalue()


def test_version_1_snapshot_fixture(tmp_path):
    trainer = runs.build_full(tmp_path)
    result = runs.finished(trainer, runs.ROOT / "tests/fixtures/snapshot_v1.npz")
    assert [entry["iteration"] for entry in result["log"]] == [5, 10, 14]
    assert runs.model_of(trainer).predictor.W.update_rule.t == 14


def test_n_retains_and_savefun(tmp_path):
    (tmp_path / "snapshot_iter_1.keep").touch()
    trainer = runs.build_full(tmp_path, n_retains=2)
    name = "model_{.updater.epoch}"
    trainer.extend(
        extensions.snapshot(serializers.save_npz, name, target=runs.model_of(trainer), n_retains=1)
    )
    trainer.run()
    expected = {"log", "model_3", "snapshot_iter_1.keep", "snapshot_iter_13", "snapshot_iter_14"}
    assert set(os.listdir(tmp_path)) == expected
    assert "predictor/W" in np.load(tmp_path / "model_3")
