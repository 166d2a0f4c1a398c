"""A run keeps what other runs left in its folder, and a long log costs no more than its length."""

import json
import os
import shutil
import tempfile
from pathlib import Path

import pytest

from minilow import serializers
from minilow.training import extensions
from minilow.training.extensions import log
from tests.support import training_runs as runs

FIXTURE = Path(__file__).parents[1] / "fixtures" / "snapshot_with_run_v1.npz"


def run(out, iterations, resume=None, **options):
    runs.finished(runs.build_full(out, stop=(iterations, "iteration"), n_retains=2, **options), resume)


def contents(folder):
    return {
        str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*_*") if path.is_file()
    }


def numbers(folder):
    return sorted(int(path.name.rpartition("_")[2]) for path in folder.glob("snapshot_iter_*"))


def test_a_fresh_run_deletes_only_its_own_snapshots_even_when_it_is_resumed(tmp_path):
    run(tmp_path, 12)
    earlier = contents(tmp_path)
    run(tmp_path, 4)
    assert numbers(tmp_path) == [3, 4, 11, 12]
    run(tmp_path, 7, resume=tmp_path / "snapshot_iter_4")
    assert numbers(tmp_path) == [6, 7, 11, 12]
    run(tmp_path, 10, autoload=True)
    assert numbers(tmp_path) == [9, 10, 11, 12] and earlier.items() <= contents(tmp_path).items()
    assert [path.name for path in tmp_path.glob("earlier_runs/*/*")] == ["log"]


def test_runs_that_resume_one_snapshot_spare_each_others_files(tmp_path):
    run(tmp_path / "a", 2)
    run(tmp_path / "b", 9, resume=tmp_path / "a/snapshot_iter_2")
    first = contents(tmp_path / "b")
    run(tmp_path / "b", 4, resume=tmp_path / "a/snapshot_iter_2")
    assert numbers(tmp_path / "b") == [3, 4, 8, 9]
    run(tmp_path / "b", 9, resume=tmp_path / "a/snapshot_iter_2")
    assert set(first.values()) <= set(contents(tmp_path / "b").values())


def test_what_came_after_the_resumed_snapshot_is_kept(tmp_path):
    run(tmp_path, 4)
    later = (tmp_path / "snapshot_iter_4").read_bytes()
    run(tmp_path, 7, resume=tmp_path / "snapshot_iter_3")
    assert numbers(tmp_path) == [6, 7] and (tmp_path / "earlier_runs/1/snapshot_iter_4").read_bytes() == later


def test_resuming_leaves_no_model_behind_and_remembers_few_runs(tmp_path, monkeypatch):
    monkeypatch.setattr("minilow.training.run._ANCESTORS", 2)
    for iterations in (4, 8, 12, 16):
        trainer = runs.build_full(tmp_path, stop=(iterations, "iteration"), n_retains=2, autoload=True)
        model = extensions.snapshot(
            None, "m_{.updater.iteration}", target=runs.model_of(trainer), n_retains=2
        )
        trainer.extend(model, trigger=(1, "iteration"))
        trainer.run()
    assert sorted(os.listdir(tmp_path)) == ["log", "m_15", "m_16", "snapshot_iter_15", "snapshot_iter_16"]
    assert len(json.loads(str(serializers.collect(trainer.serialize)["run"]))["ancestors"]) == 2


@pytest.mark.parametrize("name", ["log", "plot.svg"])
def test_another_runs_log_or_plot_moves_aside(tmp_path, name):
    (tmp_path / name).write_text("earlier")
    trainer = runs.build(tmp_path, stop=(2, "epoch"))
    if name != "log":
        pytest.importorskip("matplotlib")
        trainer.extend(extensions.PlotReport("main/loss", filename=name))
    trainer.run()
    assert [path.read_text() for path in tmp_path.glob("earlier_runs/*/*")] == ["earlier"]


@pytest.mark.parametrize("iterations", [4, 7])
def test_a_snapshot_whose_name_is_needed_moves_aside(tmp_path, iterations):
    run(tmp_path, 4)
    first = contents(tmp_path)
    for _ in range(2):
        run(tmp_path, iterations)
    assert {f"earlier_runs/1/{name}": content for name, content in first.items()}.items() <= contents(
        tmp_path
    ).items()
    assert numbers(tmp_path) == [iterations - 1, iterations] and len(contents(tmp_path)) == 6


def test_a_run_that_is_resumed_elsewhere_spares_the_files_of_its_names(tmp_path):
    run(tmp_path / "a", 4), run(tmp_path / "b", 4)
    run(tmp_path / "b", 8, resume=tmp_path / "a/snapshot_iter_4")
    assert numbers(tmp_path / "b") == [3, 4, 7, 8]


def test_snapshots_of_a_model_belong_to_their_run_too(tmp_path):
    def with_models(iterations, resume=None):
        trainer = runs.build(tmp_path, stop=(iterations, "iteration"))
        for name in ("model_{.updater.iteration}", "best_model"):
            saving = extensions.snapshot(filename=name, target=runs.model_of(trainer), n_retains=1)
            trainer.extend(saving, trigger=(1, "iteration"))
        trainer.extend(extensions.snapshot(filename="trainer"), trigger=(1, "iteration"))
        runs.finished(trainer, resume)

    with_models(9)
    earlier = contents(tmp_path)
    with_models(2)
    with_models(5, resume=tmp_path / "trainer")
    assert sorted(os.listdir(tmp_path)) == [
        "best_model",
        "earlier_runs",
        "log",
        "model_5",
        "model_9",
        "trainer",
    ]
    assert os.listdir(tmp_path / "earlier_runs") == ["1"]
    assert (tmp_path / "earlier_runs/1/best_model").read_bytes() == earlier["best_model"]


def test_a_stored_snapshot_still_names_its_run(tmp_path):
    shutil.copy(FIXTURE, tmp_path / "snapshot_iter_2")
    run(tmp_path, 5, resume=tmp_path / "snapshot_iter_2")
    assert numbers(tmp_path) == [4, 5]


def logging(out, iterations):
    trainer = runs.build(out, stop=(iterations, "iteration"), size=10_000)
    trainer.extend(extensions.LogReport(trigger=(1, "iteration"), filename="long"))
    return trainer


def test_ten_times_the_entries_take_no_more_than_ten_times_the_work(tmp_path, monkeypatch):
    encoded = []

    def finite(value):
        encoded.append(value)
        return value

    # The clock counts work, so that a slow machine changes nothing.
    monkeypatch.setattr(log, "_finite", finite)
    monkeypatch.setattr(
        log, "time", type("Clock", (), {"monotonic": lambda: len(encoded) + 100 * trainer.updater.iteration})
    )
    work = []
    for count in (100, 1000):
        encoded.clear()
        (trainer := logging(tmp_path, count)).run()
        work.append(len(encoded))
        assert [entry["iteration"] for entry in json.loads((tmp_path / "long").read_text())] == [
            *range(1, count + 1)
        ]
    assert work[1] <= 10 * work[0]


def test_a_run_that_fails_leaves_its_whole_log(tmp_path, monkeypatch):
    monkeypatch.setattr(log, "_PAUSE", 1e9)
    trainer = logging(tmp_path, 200)
    trainer.extend(lambda trainer: 1 / 0, trigger=(150, "iteration"), priority=0)
    with pytest.raises(ZeroDivisionError):
        trainer.run(show_loop_exception_msg=False)
    assert len(json.loads((tmp_path / "long").read_text())) == 150


if __name__ == "__main__":
    trainer = runs.build_full(tempfile.mkdtemp(), stop=(2, "iteration"))
    trainer.run()
    serializers.save_npz(FIXTURE, trainer)
