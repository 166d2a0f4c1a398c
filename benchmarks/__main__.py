"""Time minilow against its peers, at one thread and at all threads: python -m benchmarks [GROUP ...]"""

import argparse
import importlib
import statistics
import time
from pathlib import Path

import threadpoolctl
import torch

from benchmarks import machine, memory, page
from benchmarks.common import let_threads_sleep, measure, ratio
from benchmarks.page import GROUPS
from minilow import kernels

DOCS = Path(__file__).parents[1] / "docs"
THREADS = sorted({1, kernels.info()["threads"]})
PACE = {"twins": (5, 0.04), "networks": (7, 0.5)}  # rounds and burst, where the usual ones do not suit
BLAS = threadpoolctl.ThreadpoolController().select(user_api="blas")


def use_threads(count):
    kernels.set_num_threads(count)
    torch.set_num_threads(count)
    BLAS.limit(limits=count)


def speed_rows(group):
    """Yield the rows of each workload. The thread counts take turns too."""
    sources = [importlib.import_module(f"benchmarks.{group}").workloads() for _ in THREADS]
    while True:
        versions = []
        for count, source in zip(THREADS, sources):
            use_threads(count)
            versions.append(next(source, None))
        if (first := versions[0]) is None:
            return
        calls = [call for each in versions for call in (each.ours, *each.peers.values())]
        width = len(calls) // len(THREADS)

        def prepare(index, width=width):
            let_threads_sleep()
            use_threads(THREADS[index // width])

        times = measure(calls, *PACE.get(group, ()), prepare=prepare)
        ratios = {
            peer: [ratio(theirs, ours) for theirs, ours in zip(times[index::width], times[::width])]
            for index, peer in enumerate(first.peers, 1)
        }
        seconds = [statistics.median(t) for t in times[::width]]
        yield from page.speed_rows(first.name, seconds, ratio(times[0], times[-width]), ratios)


def table(group):
    if group == "memory":
        use_threads(THREADS[-1])
        yield from page.header("", "measured")
        yield from (page.row(*cells) for cells in memory.rows())
    else:
        yield from page.speed_header(THREADS)
        yield from speed_rows(group)


def write(tables):
    path = DOCS / "benchmarks.md"
    text = page.rewritten(path.read_text(encoding="utf-8"), machine.kind(), tables, not machine.is_forced())
    path.write_text(text, encoding="utf-8")
    page.chart(text, DOCS / "benchmarks.png")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "groups", nargs="*", metavar="GROUP", help=f"any of {', '.join(GROUPS)}; default: all"
    )
    parser.add_argument(
        "--write", action="store_true", help="rewrite those tables of docs/benchmarks.md for this kind of CPU"
    )
    args = parser.parse_args()
    if unknown := set(args.groups) - set(GROUPS):
        parser.error(f"GROUP must be one of {', '.join(GROUPS)}; got {', '.join(unknown)}")

    stamp = machine.stamp(THREADS[-1])
    print(machine.kind(), stamp, sep="\n")
    for group in args.groups or GROUPS:
        print(f"\n{GROUPS[group]}\n")
        lines, start = [], time.perf_counter()
        for line in table(group):
            lines.append(line)
            print(line, flush=True)
        print(f"\n(took {time.perf_counter() - start:.0f} s)")
        if args.write:
            write({GROUPS[group]: page.Table(stamp, lines)})


if __name__ == "__main__":
    main()
