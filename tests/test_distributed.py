import contextlib
import importlib.util
import json
import os
import shutil
import signal
import subprocess
import sys
import time

import numpy as np
import pytest

import minilow
from minilow import distributed, links, optimizers, serializers
from minilow.functions import dropout
from minilow.iterators import SerialIterator
from minilow.training import extensions
from tests.support import training_runs as runs

MPIEXEC = shutil.which("mpiexec", path=os.path.dirname(sys.executable)) or shutil.which("mpiexec")


@contextlib.contextmanager
def started(ranks, command, **variables):
    if MPIEXEC is None or importlib.util.find_spec("mpi4py") is None:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)("mpi4py or mpiexec is missing")
    environment = {**runs.CHILD["env"], "MPIEXEC_TIMEOUT": "120", **variables}
    options = {**runs.CHILD, "env": environment, "stdin": subprocess.DEVNULL}
    pipes = dict.fromkeys(("stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen([MPIEXEC, "-n", str(ranks), *command], **pipes, **options) as job:
        try:
            yield job
        finally:
            job.kill()


def mpiexec(ranks, command):
    with started(ranks, command) as job:
        printed = job.communicate(timeout=100)
    return subprocess.CompletedProcess(command, job.returncode, *printed)


def world():
    from mpi4py import MPI

    return MPI.COMM_WORLD


def keep(folder, results):
    with open(f"{folder}/result{world().rank}", "w") as file:
        json.dump(results, file)


def results_of(folder, ranks, command):
    job = mpiexec(ranks, command)
    assert job.returncode == 0, job.stderr
    return [json.loads((folder / f"result{rank}").read_text()) for rank in range(ranks)], job.stdout


class Counting:
    """A communicator that counts its all-reduces."""

    calls = 0

    def __getattr__(self, name):
        return getattr(world(), name)

    def Allreduce(self, *args):
        self.calls += 1
        world().Allreduce(*args)


def two_ranks(folder):
    rank, results = world().rank, {}
    plain = runs.build(f"{folder}/out{rank}", "momentum", mpi=True, stateful=False, size=24, batch=3)
    plain.extend(extensions.PrintReport(["epoch"]))
    plain.extend(extensions.snapshot())
    results["plain"] = runs.finished(plain)

    # A loop of one's own, in which only rank 1 uses `rare`, and an optimiser hook draws random numbers.
    link = minilow.Link()
    link.w, link.rare = minilow.Parameter(float(rank), (64,)), minilow.Parameter(0.0, (1,))
    optimizer = distributed.DataParallel(optimizers.SGD(1).setup(link), comm := Counting())
    optimizer.add_hook(lambda _: link.w.grad.__iadd__(minilow.random.generator().random(64)))
    optimizer.loss_scaling(scale=4)
    results["masks"] = []
    for _ in range(2):
        results["masks"].append(dropout(np.ones(64, np.float32)).array.tolist())
        optimizer.update(lambda: link.rare[0] if rank else link.w[0])
    results["loop"] = [link.w.array.tolist(), link.rare.item(), comm.calls]

    share = distributed.scatter_dataset(None if rank else list(range(5)))
    report_mean = lambda x: minilow.report({"x": x.mean()})  # noqa: E731
    mean = extensions.Evaluator(SerialIterator(share, 2, repeat=False), link, eval_func=report_mean)()
    results["share"] = [share[:], mean["x"]]
    results["layers"] = real_layers(np.random.default_rng(rank))
    keep(folder, results)


def real_layers(rng):
    """Train lazy, batch-normalised and data-initialised layers on this rank's data; return their values."""
    minilow.random.seed(world().rank)
    xnor = links.Linear(None, 2, precision=minilow.Precision.xnor())
    layers = links.BinaryLinear(None, 8), links.BatchNormalization(axis=0), links.BGEMMLinear(8, 8), xnor
    layers += (links.Linear(None, 2, precision=minilow.Precision.integer(4, 4)),)
    model = links.Classifier(minilow.Sequential(*layers))
    optimizer = optimizers.Bop(others=distributed.DataParallel(optimizers.Adam())).setup(model)
    for step in range(4):
        xnor.quantize_input = step >= 2
        optimizer.update(model, rng.normal(size=(6, 5)).astype(np.float32), rng.integers(2, size=6))
    return {key: value.tolist() for key, value in serializers.collect(model.serialize).items()}


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pair")
    return folder, *results_of(folder, 2, runs.command("two_ranks", str(folder)))


def test_two_ranks_match_one_process_at_twice_the_batch(pair, tmp_path):
    first, second = (results["plain"] for results in pair[1])
    single = runs.finished(runs.build(tmp_path, "momentum", stateful=False, size=24, batch=6))
    assert first["weights"] == second["weights"] and first["log"] == second["log"]
    for key, value in single["weights"].items():
        np.testing.assert_allclose(first["weights"][key], value, atol=1e-5)
    assert first["log"] == [pytest.approx(entry, abs=1e-5) for entry in single["log"]]


def test_only_rank_0_writes_and_prints(pair):
    folder, _, printed = pair
    assert (folder / "out0/log").exists() and not (folder / "out1").exists() and printed.count("epoch") == 1
    with pytest.raises(ValueError, match="saved by 2 process"):
        serializers.load_npz(folder / "out0/snapshot_iter_4", runs.build(folder, "momentum"))


def test_noise_differs_between_ranks_but_not_in_the_optimiser(pair):
    first, second = pair[1]
    assert len(set(map(tuple, first["masks"] + second["masks"]))) == 4
    assert first["loop"] == second["loop"] and first["loop"][1:] == [-1, 2]


def test_real_layers_agree(pair):
    first, second = (results["layers"] for results in pair[1])
    assert first == second and any(first["predictor/1/avg_mean"])


def test_shares_are_sent_and_cover_the_data_set(pair):
    assert [results["share"] for results in pair[1]] == [[[0, 2, 4], 2], [[1, 3], 2]]


def uneven(folder):
    results = {}
    for name in runs.OPTIMIZERS:
        out, seed = f"{folder}/{name}", world().rank
        straight = runs.finished(runs.build_full(out, name, (2, "epoch"), seed=seed, mpi=True, batch=3))
        again = runs.build_full(f"{out}/again", name, (2, "epoch"), seed=7, mpi=True, batch=3)
        results[name] = [straight, runs.finished(again, f"{out}/snapshot_iter_2")]
    keep(folder, results)


def test_uneven_ranks_with_state_stay_equal_and_resume_exactly(tmp_path):
    ranks, _ = results_of(tmp_path, 3, runs.command("uneven", str(tmp_path)))
    for name in runs.OPTIMIZERS:
        for results in ranks:
            straight, resumed = results[name]
            assert straight == resumed, name
            assert straight["weights"] == ranks[0][name][0]["weights"], name
    single = runs.build(tmp_path)
    serializers.load_npz(tmp_path / "adam/snapshot_iter_6", runs.model_of(single), "updater/model:main")
    logged = ranks[0]["adam"][0]["log"][-1]["validation/main/loss"]
    assert single.get_extension("validation")()["validation/main/loss"] == pytest.approx(logged, rel=1e-6)


def halves(folder):
    def build():
        link = minilow.Link()
        link.W = minilow.Parameter(np.full(1, 0.75, np.float16))
        optimizer = distributed.DataParallel(optimizers.SGD(1e-4)).setup(link)
        optimizer.loss_scaling(scale=8)
        return optimizer

    def descend(optimizer):
        for _ in range(50):
            optimizer.update(lambda: optimizer.target.W * (2 * world().rank))
        return optimizer.target.W.item()

    first, second, path = build(), build(), f"{folder}/optimizer{world().rank}"
    descend(first)
    serializers.save_npz(path, first)
    serializers.load_npz(path, second)
    second.target.copyparams(first.target)
    keep(folder, [descend(first), descend(second)])


def test_float16_steps_add_up_and_resume_on_every_rank(tmp_path):
    results, _ = results_of(tmp_path, 2, runs.command("halves", str(tmp_path)))
    assert results == [[float(np.float16(0.74))] * 2] * 2


def troubled(folder, fault):
    def act(trainer):
        if fault == "raise":
            raise ZeroDivisionError("on purpose")
        sys.exit(0) if fault == "exit" else signal.raise_signal(signal.SIGINT)

    signal.signal(signal.SIGINT, signal.default_int_handler)
    trainer = runs.build(folder, mpi=True)
    if world().rank == 1:
        trainer.extend(act, trigger=(2, "iteration"))
    trainer.run()


@pytest.mark.parametrize(
    "fault, words", [("raise", "on purpose"), ("exit", "rank 1 is exiting"), ("interrupt", "snapshot_iter_2")]
)
def test_trouble_on_one_rank_ends_the_job(tmp_path, fault, words):
    job = mpiexec(2, runs.command("troubled", str(tmp_path), fault))
    assert job.returncode != 0 and words in job.stderr
    assert (tmp_path / "snapshot_iter_2").exists() == (fault == "interrupt")


def terminated(folder, who):
    def act(trainer):
        if trainer.updater.iteration == 2 and who == "one rank":
            os.kill(os.getpid(), signal.SIGTERM)
        elif trainer.updater.iteration == 2:
            print("ready", flush=True)
            time.sleep(90 if who == "stuck" else 0)
        time.sleep(0.01)

    trainer = runs.build(folder, stop=(3000, "iteration"), mpi=True)
    if world().rank == 1:
        trainer.extend(act)
    trainer.run()


@pytest.mark.parametrize("who", ["one rank", "launcher", "stuck"])
def test_sigterm_leaves_a_snapshot_unless_a_rank_is_stuck(tmp_path, who):
    patience = "0.5" if who == "stuck" else "60"
    with started(2, runs.command("terminated", str(tmp_path), who), MINILOW_STOP_TIMEOUT=patience) as job:
        if who != "one rank":
            assert job.stdout.readline() == "ready\n"
            job.terminate()
        errors = job.communicate(timeout=60)[1]
    snapshots = list(tmp_path.glob("snapshot_iter_*"))
    if who == "stuck":
        assert job.returncode != 0 and "did not all stop within 0.5 s" in errors and not snapshots
    else:
        assert job.returncode == 143 and f"--resume {snapshots[0]}" in errors and "Traceback" not in errors


def in_pieces(folder):
    """With the limits lowered, small messages take the way of those above 2 GiB."""
    from mpi4py.util import pkl5

    distributed._MOST_PER_MESSAGE = pkl5._bigmpi.blocksize = 64
    sizes, split = [], type(pkl5._bigmpi).__call__
    type(pkl5._bigmpi).__call__ = lambda self, buffer: sizes.append(len(buffer)) or split(self, buffer)
    rank, results = world().rank, {}
    share = distributed.scatter_dataset(None if rank else ["a" * 999, "b" * 999])
    results["scatter"] = share[0] == "ab"[rank] * 999 and max(sizes) > 999
    results["gather"] = (
        share.process_group.gather("", "c" * 1999 * rank) == ["", "c" * 1999] and max(sizes) > 1999
    )
    link = minilow.Link()
    link.w = minilow.Parameter(float(rank), (999,))
    optimizer = distributed.DataParallel(optimizers.SGD(1)).setup(link)
    link.w.grad = np.full(999, 4 * rank, np.float32)
    optimizer.update()
    results["broadcast and all-reduce"] = set(link.w.array.tolist()) == {-2} and max(sizes) > 3995
    keep(folder, results)


def test_every_collective_can_go_in_pieces(tmp_path):
    for results in results_of(tmp_path, 2, runs.command("in_pieces", str(tmp_path)))[0]:
        assert results == dict.fromkeys(["scatter", "gather", "broadcast and all-reduce"], True)


def without_a_folder(folder):
    with pytest.raises(OSError, match="cannot write"):
        runs.build(os.devnull, mpi=True).run()
    keep(folder, "refused")


def test_every_rank_hears_of_a_bad_folder(tmp_path):
    assert results_of(tmp_path, 2, runs.command("without_a_folder", str(tmp_path)))[0] == ["refused"] * 2


def test_missing_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "mpi4py.MPI", None)
    with pytest.raises(ImportError, match="'mpi' extra"):
        distributed.DataParallel(optimizers.SGD())
