import json
import pickle
import subprocess
import sys

import numpy as np
import pytest

from minilow import random
from minilow.datasets import TransformDataset, split_dataset_random
from tests.support.training_runs import CHILD


def test_a_transform_is_applied_under_every_kind_of_index():
    dataset = pickle.loads(pickle.dumps(TransformDataset("abcde", str.upper)))
    assert (len(dataset), dataset[-1], dataset[np.int64(1)], dataset[1::2]) == (5, "E", "B", ["B", "D"])
    assert dataset[[4, 0]] == dataset[np.array([4, 0])] == ["E", "A"] and list(dataset) == list("ABCDE")


def test_a_seed_gives_chainers_split():
    first, second = split_dataset_random(range(10), 3, seed=0)
    assert (list(first), second[:], second[-1]) == ([2, 8, 4], [9, 1, 6, 7, 3, 0, 5], 5)
    assert [len(part) for size in (0, 10) for part in split_dataset_random(range(10), size)] == [0, 10, 10, 0]


def test_without_a_seed_the_split_follows_the_generator():
    first, second = (split_dataset_random(range(50), 9)[0][:] for _ in range(2))
    random.seed(0)
    assert split_dataset_random(range(50), 9)[0][:] == first != second


@pytest.mark.parametrize(
    ("call", "name"),
    [
        (lambda: split_dataset_random("abc", 4), "first_size"),
        (lambda: split_dataset_random("abc", 0.8), "first_size"),
        (lambda: split_dataset_random("abc", 1, -1), "seed"),
        (lambda: split_dataset_random(iter("abc"), 1), "dataset"),
        (lambda: TransformDataset(str.upper, "abc"), "dataset"),
        (lambda: TransformDataset("abc", None), "transform"),
    ],
)
def test_bad_input(call, name):
    with pytest.raises((TypeError, ValueError), match=f"{name} must"):
        call()


def test_an_unseeded_program_holds_out_the_same_examples_in_every_run():
    code = "import minilow; print([minilow.datasets.split_dataset_random(range(50), 9)[0][:] for _ in 'ab'])"
    first, again = (subprocess.check_output([sys.executable, "-c", code], **CHILD) for _ in range(2))
    one, other = json.loads(first)
    assert first == again and one != other
