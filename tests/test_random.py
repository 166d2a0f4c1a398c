import os
import subprocess
import sys

import numpy as np
import pytest

from minilow import random
from tests.support.training_runs import CHILD


def draws():
    return random.next_key(), random.generator().random(dtype=np.float32), random.next_key()


def test_a_seed_fixes_the_stream():
    streams = []
    for seed in (1, 2, 1):
        random.seed(seed)
        streams.append(draws())
    assert streams[0] == streams[2] != streams[1]


def test_the_state_round_trips_with_half_a_word_pending():
    draws()
    state = random.get_state()
    expected = draws()
    random.seed(99)
    random.set_state(state)
    assert draws() == expected


def test_numpys_global_generator_is_left_alone():
    before = np.random.get_state()
    random.seed(3)
    draws()
    np.testing.assert_equal(np.random.get_state(), before)


@pytest.mark.parametrize("seed", [-1, 1.5, None])
def test_bad_seeds(seed):
    with pytest.raises((TypeError, ValueError), match="n must"):
        random.seed(seed)


FORKING = """
import multiprocessing, sys
import minilow
from tests.support.training_runs import CHILD

def weight(_):
    return minilow.links.Linear(1, 1).W.item()

if sys.argv[1] == "seeded":
    minilow.random.seed(0)
with multiprocessing.get_context("fork").Pool(1, maxtasksperchild=1) as pool:
    print(len({*pool.map(weight, range(3), 1), weight(0)}))
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.parametrize("parent, different", [("unseeded", 4), ("seeded", 1)])
def test_forked_workers_draw_their_own_numbers_unless_a_seed_was_set(parent, different):
    child = subprocess.run([sys.executable, "-c", FORKING, parent], capture_output=True, check=True, **CHILD)
    assert int(child.stdout) == different
