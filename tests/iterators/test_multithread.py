import copy
import gc
import io
import threading

import numpy as np
import pytest

import minilow
from minilow import distributed, random, serializers
from minilow.datasets import Compose, RandomCrop, RandomFlip, TransformDataset
from minilow.functions import dropout
from minilow.iterators import MultithreadIterator, SerialIterator
from minilow.training import Trainer, extensions, updaters
from tests.support import training_runs as runs
from tests.test_distributed import keep, results_of


def noisy(x):
    return x + random.generator().random()


def saved(iterator):
    serializers.save_npz(file := io.BytesIO(), iterator)
    return io.BytesIO(file.getvalue())


def workers():
    return {thread for thread in threading.enumerate() if thread.name.startswith("minilow-iterator")}


@pytest.mark.parametrize("batch_size", [1, 3, 4, 12, 29])
@pytest.mark.parametrize("repeat", [True, False])
def test_batches_epochs_and_other_draws_are_those_of_a_serial_iterator(batch_size, repeat):
    def history(kind, **options):
        random.seed(1)
        it = kind(range(12), batch_size, repeat, **options)
        return [
            (batch, it.epoch_detail, it.previous_epoch_detail, it.is_new_epoch, random.next_key())
            for _, batch in zip(range(30), it)
        ]

    assert history(MultithreadIterator, n_threads=3) == history(SerialIterator)


def test_an_order_sampler_is_not_asked_early_and_the_batch_size_may_change():
    asked = []
    it = MultithreadIterator("abcdef", 1, True, None, 4, lambda order, _: asked.append(1) or order[::-1])
    assert next(it) == ["f"]
    it.batch_size = 4
    assert (next(it), len(asked)) == (list("edcb"), 1) and (next(it), len(asked)) == (list("aabc"), 2)
    assert list(MultithreadIterator([], 2, repeat=False)) == []


def test_no_two_examples_passes_or_iterators_share_their_noise():
    first, second = (MultithreadIterator(TransformDataset([0] * 6, noisy), 2, shuffle=False) for _ in "ab")
    values = [x for it in (first, second) for _ in range(7) for x in next(it)]
    first.reset()
    assert len({*values, *next(first)}) == 30


def build(out, n_threads, seed=0, mpi=False):
    random.seed(seed)
    images = np.random.default_rng(0).random((23, 1, 4, 4), np.float32)
    data = [(image, np.int32(image.mean() > 0.5)) for image in images]
    linear = minilow.links.BinaryLinear(None, 2, gradient_bits=4)
    model = minilow.links.Classifier(minilow.Sequential(lambda x: dropout(x - 0.5), linear))
    optimizer = minilow.optimizers.Adam(0.01)
    if mpi:
        optimizer, data = distributed.DataParallel(optimizer), distributed.scatter_dataset(data)
    data = TransformDataset(data, Compose(RandomFlip(), lambda example: (noisy(example[0]), example[1])))
    train, test = (
        MultithreadIterator(data, 5, repeat, repeat, n_threads, batch_transform=RandomCrop(4, 1))
        for repeat in (True, False)
    )
    trainer = Trainer(updaters.StandardUpdater(train, optimizer.setup(model)), (3, "epoch"), out)
    trainer.extend(extensions.Evaluator(test, model))
    trainer.extend(extensions.LogReport())
    trainer.extend(extensions.snapshot(), trigger=(1, "iteration"))
    return trainer


def test_training_is_the_same_with_any_threads_and_from_any_snapshot(tmp_path):
    before, expected = workers(), runs.finished(build(tmp_path, 1))
    assert (
        runs.finished(build(tmp_path / "other", 5))
        == expected
        != runs.finished(build(tmp_path / "other", 1, 1))
    )
    for iteration in (1, 4, 5, 9, 13):
        trainer = build(tmp_path / "other", 1 + iteration % 3, seed=9)
        assert runs.finished(trainer, tmp_path / f"snapshot_iter_{iteration}") == expected
    assert workers() <= before


def two_ranks(folder):
    whole = runs.finished(build(folder, 1, mpi=True))
    resumed = runs.finished(build(f"{folder}/other", 3, 9, mpi=True), f"{folder}/snapshot_iter_4")
    random.seed(0)
    noise = next(MultithreadIterator(TransformDataset(distributed.scatter_dataset([0] * 4), noisy), 2))
    keep(folder, [whole, resumed, noise])


def test_unequal_shares_resume_and_ranks_draw_different_noise(tmp_path):
    first, second = results_of(tmp_path, 2, runs.command("two_ranks", str(tmp_path)))[0]
    assert first[0] == first[1] and second[0] == second[1]
    assert first[0]["weights"] == second[0]["weights"] and len({*first[2], *second[2]}) == 4


def test_loading_finalising_and_copying_in_mid_epoch():
    it = MultithreadIterator(TransformDataset(range(20), noisy), 2, n_threads=3)
    next(it)
    file, twin = saved(it), copy.deepcopy(it)
    expected = [next(it) for _ in range(4)]
    assert [twin.finalize() or next(twin) for _ in range(4)] == expected
    twin.reset()
    next(twin)
    serializers.load_npz(file, twin)
    assert [next(twin) for _ in range(4)] == expected


def test_a_serial_iterators_file_loads():
    serial, it = SerialIterator(range(9), 2), MultithreadIterator(range(9), 2)
    next(serial)
    serializers.load_npz(saved(serial), it)
    assert next(it) == next(serial)


@pytest.mark.parametrize(("order", "expected"), [(np.arange(5)[::-1], [2, 1]), (None, [2, 3])])
def test_chainers_file_loads(order, expected):
    entries = {"current_position": 2, "epoch": 0, "is_new_epoch": False, "previous_epoch_detail": 0.0}
    np.savez_compressed(file := io.BytesIO(), _order=order, **entries)
    serializers.load_npz(
        io.BytesIO(file.getvalue()), it := MultithreadIterator(range(5), 2, True, order is not None)
    )
    assert next(it) == expected


def test_an_error_comes_with_its_own_batch():
    it = MultithreadIterator(TransformDataset([1, 2, 0, 4], lambda x: 4 // x), 1, shuffle=False, n_threads=3)
    assert (next(it), next(it)) == ([4], [2])
    with pytest.raises(ZeroDivisionError):
        next(it)
    assert next(it) == [1]


def test_threads_work_side_by_side_and_no_further_ahead_than_their_number():
    loaded, together = [], threading.Barrier(3, timeout=20)

    def load(i):
        loaded.append(i)
        if i:
            together.wait()  # passes only while all three later batches are being loaded

    with MultithreadIterator(TransformDataset(range(99), load), 1, shuffle=False, n_threads=3) as it:
        next(it)
        assert [future.result() for future in it._ahead.values()] == [[None]] * 3
    assert sorted(loaded) == [0, 1, 2, 3]


def test_the_threads_of_a_dropped_iterator_end():
    before, it = workers(), MultithreadIterator(range(99), 1, n_threads=2)
    next(it)
    started = workers() - before
    del it
    gc.collect()
    assert started and not any(thread.join(20) or thread.is_alive() for thread in started)


@pytest.mark.parametrize("n_threads", [0, 1.5, None])
def test_bad_thread_counts(n_threads):
    with pytest.raises((TypeError, ValueError), match="n_threads must"):
        MultithreadIterator(range(3), 1, n_threads=n_threads)
