import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from minilow import Variable, config, links, no_backprop_mode, using_config


def test_modes_nest_and_are_restored_after_an_error():
    with pytest.raises(KeyError), using_config("train", False):
        with using_config("train", True):
            assert config.train
        assert not config.train
        raise KeyError
    assert config.train


def test_no_backprop_mode():
    x = Variable(np.ones(1))
    with no_backprop_mode():
        assert (x * x).creator is None
    assert (x * x).creator is not None


def test_each_thread_has_its_own_modes():
    seen = []

    def other():
        seen.append((config.train, config.enable_backprop))
        config.use_cudnn = "never"

    with using_config("train", False), no_backprop_mode():
        thread = threading.Thread(target=other)
        thread.start()
        thread.join()
    assert seen == [(True, True)] and config.use_cudnn == "auto"


@pytest.mark.parametrize(("name", "value"), [("trian", False), ("train", "no"), ("use_cudnn", "sometimes")])
def test_unknown_names_and_values_are_refused(name, value):
    with pytest.raises(ValueError, match="must be one of"), using_config(name, value):
        pass


def in_a_thread(function):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


def test_the_main_threads_assignment_is_every_threads_default(monkeypatch):
    norm, x = links.BatchNormalization(2), np.float32([[1, 2], [3, 5]])
    with ThreadPoolExecutor(1) as pool, monkeypatch.context() as patch:
        assert pool.submit(lambda: config.train).result()  # so the thread is older than the change
        patch.setattr(config, "train", False)
        pool.submit(norm, x).result()
        with using_config("train", True):
            assert not in_a_thread(lambda: config.train)
    assert not norm.avg_mean.any() and config.train and in_a_thread(lambda: config.train)


def test_any_other_assignment_holds_for_its_own_thread():
    assert in_a_thread(lambda: setattr(config, "train", False) or config.train) is False
    with using_config("train", True):
        config.train = False
        assert in_a_thread(lambda: config.train)
    assert config.train
