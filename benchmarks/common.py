"""The method of every benchmark: check that results agree, alternate with the peer, and take medians."""

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np


@dataclass
class Workload:
    """One piece of work, ready to run, for minilow and for each peer.

    `peers` maps a name to (its callable, the least ratio of its time to minilow's that is aimed for, or None).
    """

    name: str
    ours: Callable[[], object]
    peers: dict[str, tuple[Callable[[], object], float | None]] = field(default_factory=dict)


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, dtype=np.float32)


def sign(x):
    return np.where(x >= 0, np.float32(1), np.float32(-1))


def check(got, expected, tolerance=1e-4):
    """Stop unless two results agree, to within a share of the largest element."""
    expected = np.asarray(expected)
    np.testing.assert_allclose(got, expected, rtol=0, atol=tolerance * abs(expected).max())


def measure(calls, rounds=7, burst=0.15, prepare=None):
    """Return the median seconds of each callable. They take turns, in bursts of about `burst` seconds.

    `prepare(index)` runs before each burst.
    """
    times = [[] for _ in calls]
    for _ in range(rounds):
        for index, (call, samples) in enumerate(zip(calls, times)):
            if prepare:
                prepare(index)
            call()  # warms the caches and wakes the threads
            deadline = time.perf_counter() + burst
            while True:
                start = time.perf_counter()
                call()
                samples.append((end := time.perf_counter()) - start)
                if end > deadline:
                    break
    return [statistics.median(samples) for samples in times]
