"""Time minilow against its peers, at one thread and at all threads: python -m benchmarks [GROUP ...]"""

import argparse
import importlib
import platform
import re
import statistics
import time
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

import threadpoolctl
import torch

from benchmarks import memory
from benchmarks.common import measure, ratio
from minilow import kernels

DOCS = Path(__file__).parents[1] / "docs"
GROUPS = {
    "products": "Products",
    "steps": "Training steps",
    "operations": "Operations",
    "recurrent": "Recurrent layers",
    "frozen": "Frozen inference",
    "twins": "Binary layers against their float twins",
    "memory": "Memory and growth: the CNN training step, and one large image",
}
THREADS = sorted({1, kernels.info()["threads"]})


class Result(NamedTuple):
    name: str
    seconds: list[float]  # minilow's, at each of THREADS
    gain: float  # from the fewest threads to the most
    peer: str
    ratios: list[float]
    target: float | None


def use_threads(count):
    kernels.set_num_threads(count)
    torch.set_num_threads(count)
    threadpoolctl.threadpool_limits(count, user_api="blas")


def results(group):
    """Yield a Result for each workload and peer. The thread counts take turns too."""
    sources = [importlib.import_module(f"benchmarks.{group}").workloads() for _ in THREADS]
    while True:
        versions = []
        for count, source in zip(THREADS, sources):
            use_threads(count)
            versions.append(next(source, None))
        if (first := versions[0]) is None:
            return
        calls = [
            call for each in versions for call in (each.ours, *(peer for peer, _ in each.peers.values()))
        ]
        width = len(calls) // len(THREADS)

        def prepare(index, width=width):
            time.sleep(0.12)  # lets the threads that the last library left spinning fall asleep
            use_threads(THREADS[index // width])

        times = measure(calls, *((5, 0.05) if group == "twins" else ()), prepare=prepare)
        for index, (peer, (_, target)) in enumerate(first.peers.items(), 1):
            ratios = [ratio(theirs, ours) for theirs, ours in zip(times[index::width], times[::width])]
            seconds, gain = [statistics.median(t) for t in times[::width]], ratio(times[0], times[-width])
            yield Result(first.name, seconds, gain, peer, ratios, target)


def row(*cells):
    return f"| {' | '.join(cells)} |"


def table(group, collected):
    """Yield the lines of a group's table, and add its results to `collected`."""
    if group == "memory":
        use_threads(THREADS[-1])
        yield from (row("", "measured", "target"), row(*["---"] * 3))
        yield from (row(*cells) for cells in memory.rows())
        return
    counts = " / ".join(map(str, THREADS))
    yield row("workload", f"ms at {counts} threads", "gain from threads", "peer", "times as fast", "target")
    yield row(*["---"] * 6)
    previous = None
    for result in results(group):
        name, seconds, gain, peer, ratios, target = result
        ours = [name, " / ".join(f"{1e3 * s:.3g}" for s in seconds), f"{gain:.2f}"]
        marked = (f"{r:.2f}" + (" (short)" if target and r < target else "") for r in ratios)
        yield row(*(ours if name != previous else [""] * 3), peer, " / ".join(marked), f"{target or ''}")
        previous = name
        collected.append(result)


def machine():
    cpuinfo = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else None
    peers = ", ".join(
        f"{name} {version(name)}" for name in ("numpy", "torch", "brevitas", "numkong", "onnxruntime")
    )
    cpu = model[1] if model else platform.processor() or platform.machine()
    hardware = f"{cpu}, {THREADS[-1]} cores, `{kernels.info()['isa']}` kernels"
    return f"{hardware}; Python {platform.python_version()}, {peers}."


def chart(collected, path):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 0.3 * len(collected) + 1.2), layout="constrained")
    axes = figure.subplots()
    for index, count in enumerate(THREADS):
        places = [y + 0.4 * index - 0.2 for y in range(len(collected))]
        bars = axes.barh(places, [r.ratios[index] for r in collected], 0.4, label=f"{count} thread(s)")
        axes.bar_label(bars, fmt="%.1f", fontsize=6, padding=2)
    axes.set_yticks(
        range(len(collected)), [f"{r.name.replace('`', '')} vs {r.peer}" for r in collected], fontsize=8
    )
    axes.set(xlabel="times as fast as the peer", ylim=(len(collected) - 0.3, -0.7))
    axes.axvline(1, color="black", linewidth=0.8)
    axes.legend(loc="upper right", bbox_to_anchor=(1, 0.9))
    figure.savefig(path, dpi=100)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "groups", nargs="*", metavar="GROUP", help=f"any of {', '.join(GROUPS)}; default: all"
    )
    parser.add_argument(
        "--write", action="store_true", help="run all, and rewrite docs/benchmarks.md's figures"
    )
    args = parser.parse_args()
    if unknown := set(args.groups) - set(GROUPS):
        parser.error(f"GROUP must be one of {', '.join(GROUPS)}; got {', '.join(unknown)}")
    if args.write and args.groups:
        parser.error("--write runs every group, so it takes no GROUP")

    lines, charted = [machine()], []
    print(lines[0])
    for group in args.groups or GROUPS:
        lines.append(f"\n### {GROUPS[group]}\n")
        print(lines[-1])
        for line in table(group, [] if group == "twins" else charted):
            lines.append(line)
            print(line, flush=True)
    if args.write:
        page, marker = DOCS / "benchmarks.md", "<!-- written by make bench -->"
        before, _, after = page.read_text(encoding="utf-8").split(marker)
        page.write_text("\n".join([before + marker, *lines, marker + after]), encoding="utf-8")
        chart(charted, DOCS / "benchmarks.png")


if __name__ == "__main__":
    main()
