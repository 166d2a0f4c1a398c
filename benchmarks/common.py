"""The method of every benchmark: check that results agree, alternate with the peer, and take medians."""

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np


@dataclass
class Workload:
    """One piece of work, ready to run, for minilow and for each peer by name."""

    name: str
    ours: Callable[[], object]
    peers: dict[str, Callable[[], object]]


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, dtype=np.float32)


def sign(x):
    return np.where(x >= 0, np.float32(1), np.float32(-1))


def check(got, expected, tolerance=1e-4):
    """Stop unless two results agree, to within a share of the largest element."""
    expected = np.asarray(expected)
    np.testing.assert_allclose(got, expected, rtol=0, atol=tolerance * abs(expected).max())


def measure(calls, rounds=7, burst=0.08, prepare=None):
    """Return the seconds of each callable in each round, as an array (calls, rounds).

    They take turns, in bursts of about `burst` seconds whose median counts. `prepare(index)` runs before
    each.
    """
    times = [[] for _ in calls]
    for _ in range(rounds):
        for index, call in enumerate(calls):
            if prepare:
                prepare(index)
            call()  # warms the caches and wakes the threads
            samples, deadline = [], time.perf_counter() + burst
            while not samples or time.perf_counter() < deadline:
                start = time.perf_counter()
                call()
                samples.append(time.perf_counter() - start)
            times[index].append(statistics.median(samples))
    return np.array(times)


def ratio(numerator, denominator):
    """Return the median of the rounds' ratios, which a machine's slow spells disturb least."""
    return float(np.median(numerator / denominator))


def let_threads_sleep():
    """Wait until the threads that the last library left spinning have stopped, but at most 0.3 s."""
    for _ in range(25):
        used = time.process_time()
        time.sleep(0.012)  # more than a tick of the clock that counts other threads' time
        if time.process_time() - used < 0.002:
            return


def fastest(calls):
    """Return the quickest of a peer's ways to do one thing."""
    times = measure(calls, rounds=3, burst=0.03, prepare=lambda index: let_threads_sleep())
    return calls[np.median(times, axis=1).argmin()]
