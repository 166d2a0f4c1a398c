import gc
import multiprocessing
import os
import resource
import signal
import subprocess
import sys
import time

import numpy as np
import pytest

import minilow
from minilow import optimizers
from minilow.core.reporter import report
from minilow.iterators import SerialIterator
from minilow.training import Trainer, extensions, updaters
from tests.support import training_runs as runs

LONG = (150, "iteration")


def victim(out, mid_snapshot):
    trainer = runs.build_full(out, stop=LONG, n_retains=2, autoload=True)
    trainer.extend(lambda trainer: print(flush=True), priority=-200)
    # The parent's kill must find it alive, however slowly that comes.
    trainer.extend(lambda trainer: time.sleep(60), trigger=(140, "iteration"), priority=-300)
    if mid_snapshot:
        write, calls = np.lib.format.write_array, iter(range(10**9))

        def write_or_die(*args, **kwargs):
            if next(calls) == 100:
                os.kill(os.getpid(), signal.SIGKILL)
            write(*args, **kwargs)

        np.lib.format.write_array = write_or_die
    trainer.run()


def test_kills_at_any_moment_lose_nothing(tmp_path):
    out = tmp_path / "killed"
    for delay in [*np.random.default_rng(0).uniform(0, 0.03, 3), None]:
        command = runs.command("victim", str(out), int(delay is None))
        with subprocess.Popen(command, stdout=subprocess.PIPE, **runs.CHILD) as child:
            assert child.stdout.readline() == "\n"
            if delay is not None:
                time.sleep(delay)
                child.kill()
            assert child.wait() == -signal.SIGKILL
    assert list(out.glob(".*.tmp"))
    resumed = runs.build_full(out, stop=LONG, seed=5, autoload=True)
    assert runs.finished(resumed) == runs.finished(runs.build_full(tmp_path / "straight", stop=LONG))
    assert not list(out.glob(".*"))


def interrupted(out):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    trainer = runs.build(out)
    optimizer = trainer.updater.get_optimizer("main")
    optimizer.add_hook(lambda optimizer: optimizer.t == 6 and signal.raise_signal(signal.SIGINT))
    trainer.run()


def test_ctrl_c_finishes_the_iteration_and_says_how_to_resume(tmp_path):
    child = subprocess.run(runs.command("interrupted", str(tmp_path)), capture_output=True, **runs.CHILD)
    path = tmp_path / "snapshot_iter_7"
    assert child.returncode == 130 and f"--resume {path}" in child.stderr and "Traceback" not in child.stderr
    assert runs.finished(runs.build(tmp_path, seed=3), path) == runs.finished(runs.build(tmp_path))


@pytest.mark.parametrize("presses, files", [(1, ["snapshot_iter_1"]), (2, [])])
def test_ctrl_c_can_be_caught_and_a_second_one_is_immediate(tmp_path, presses, files):
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    trainer = runs.build(tmp_path)
    trainer.extend(lambda trainer: [signal.raise_signal(signal.SIGINT) for _ in range(presses)])
    with pytest.raises(KeyboardInterrupt):
        trainer.run()
    assert signal.signal(signal.SIGINT, previous) is signal.default_int_handler
    assert os.listdir(tmp_path) == files


def terminated(out):
    def wait(trainer):
        print(flush=True)
        sys.stdin.readline()

    trainer = runs.build(out)
    trainer.extend(wait, trigger=(7, "iteration"))
    trainer.run()


def test_sigterm_leaves_a_snapshot(tmp_path):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(runs.command("terminated", str(tmp_path)), **pipes, **runs.CHILD) as child:
        assert child.stdout.readline() == "\n"
        child.terminate()
        errors = child.communicate("\n", timeout=100)[1]
    path = tmp_path / "snapshot_iter_7"
    assert child.returncode == 143 and f"--resume {path}" in errors and "Traceback" not in errors
    assert runs.finished(runs.build(tmp_path, seed=3), path) == runs.finished(runs.build(tmp_path))


@pytest.mark.parametrize("first", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.parametrize("stop", [1, 5])
def test_sigterm_may_follow_a_signal_or_come_in_the_last_iteration(tmp_path, first, stop):
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    trainer = runs.build(tmp_path, stop=(stop, "iteration"))
    trainer.extend(lambda trainer: [signal.raise_signal(number) for number in (first, signal.SIGTERM)])
    with pytest.raises(SystemExit) as caught:
        trainer.run()
    signal.signal(signal.SIGINT, previous)
    assert caught.value.code == 143 and not isinstance(caught.value, KeyboardInterrupt)
    assert os.listdir(tmp_path) == ["snapshot_iter_1"] and signal.getsignal(signal.SIGTERM) is signal.SIG_DFL


def test_a_programs_own_sigterm_handler_stays(tmp_path):
    seen, trainer = [], runs.build(tmp_path, stop=(2, "iteration"))
    trainer.extend(lambda trainer: signal.raise_signal(signal.SIGTERM))
    previous = signal.signal(signal.SIGTERM, lambda *_: seen.append(trainer.updater.iteration))
    try:
        trainer.run()
    finally:
        signal.signal(signal.SIGTERM, previous)
    assert seen == [1, 2]


def forking(out):
    def stop_a_worker(trainer):
        worker = multiprocessing.get_context("fork").Process(target=time.sleep, args=(20,))
        worker.start()
        worker.terminate()
        worker.join()
        assert worker.exitcode == -signal.SIGTERM

    trainer = runs.build(out)
    trainer.extend(stop_a_worker)
    trainer.run()


def test_sigterm_still_ends_a_forked_worker(tmp_path):
    subprocess.run(runs.command("forking", str(tmp_path)), check=True, timeout=100, **runs.CHILD)


def test_the_folder_is_made_before_the_first_iteration(tmp_path):
    trainer, seen = runs.build(tmp_path / "a/b", stop=(1, "iteration")), []
    trainer.extend(lambda trainer: seen.append(os.listdir(trainer.out)), call_before_training=True)
    trainer.run()
    assert seen[0] == []
    (tmp_path / "file").touch()
    trainer = runs.build(tmp_path / "file")
    with pytest.raises(OSError, match=r"cannot write .*file: a file is in the way"):
        trainer.run()
    assert trainer.updater.iteration == 0


def in_a_read_only_folder(folder, out, logs):
    trainer = runs.build(out)
    trainer = trainer if logs else Trainer(trainer.updater, (1, "iteration"), out)
    os.chdir(folder)
    if os.geteuid() == 0:  # root may write anywhere
        os.seteuid(65534)
    try:
        trainer.run()
    except OSError as error:
        print(error, file=sys.stderr)
    return trainer.updater.iteration


@pytest.mark.parametrize("out, logs, iterations", [(".", 0, 0), ("result", 1, 0), ("result", 0, 1)])
def test_a_read_only_folder_stops_at_once_a_run_that_wants_one(tmp_path, out, logs, iterations):
    tmp_path.chmod(0o555)
    command = runs.command("in_a_read_only_folder", str(tmp_path), out, logs)
    child = subprocess.run(command, capture_output=True, **runs.CHILD)
    tmp_path.chmod(0o755)
    assert f"cannot write {out}: the folder is read-only" in child.stderr and int(child.stdout) == iterations


def hindered(out, fault):
    def hinder(trainer):
        if fault == "full":
            resource.setrlimit(resource.RLIMIT_FSIZE, (2000, 2000))
            return
        os.chmod(out, 0o555)
        if os.geteuid() == 0:  # root may write anywhere
            os.seteuid(65534)

    trainer = runs.build_full(out, n_retains=1)
    trainer.extend(hinder, trigger=(3, "iteration"))
    try:
        trainer.run()
    except OSError as error:
        sys.exit(str(error))


@pytest.mark.parametrize("fault, words", [("full", "size limit"), ("read-only", "read-only")])
def test_a_failed_write_is_explained_and_harms_nothing(tmp_path, fault, words):
    child = subprocess.run(runs.command("hindered", str(tmp_path), fault), capture_output=True, **runs.CHILD)
    tmp_path.chmod(0o755)
    assert f"cannot write {tmp_path}/snapshot_iter_3" in child.stderr and words in child.stderr
    assert os.listdir(tmp_path) == ["snapshot_iter_2"]
    resumed = runs.finished(runs.build_full(tmp_path), tmp_path / "snapshot_iter_2")
    assert resumed == runs.finished(runs.build_full(tmp_path))


def test_memory_is_flat_over_ten_thousand_steps(tmp_path):
    class Model(minilow.Link):
        def forward(self, x):
            loss = self.w * x
            report({"loss": loss}, self)
            return loss

    model = Model()
    model.w = minilow.Parameter(0.0, (1,))
    updater = updaters.StandardUpdater(
        SerialIterator(np.ones(100, np.float32), 1), optimizers.Adam().setup(model)
    )
    trainer = Trainer(updater, (10_000, "iteration"), tmp_path)
    trainer.extend(extensions.LogReport(trigger=(5000, "iteration")))
    trainer.extend(extensions.CosineShift("alpha"))
    blocks = []
    trainer.extend(lambda trainer: blocks.append(sys.getallocatedblocks()), trigger=(2000, "iteration"))
    gc.disable()
    try:
        trainer.run()
    finally:
        gc.enable()
    assert blocks[-1] - blocks[0] < 1000  # one object kept per step would be 8000
