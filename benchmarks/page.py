"""The figures of docs/benchmarks.md: a section for each kind of machine, with a table for each group."""

import re
from typing import NamedTuple

MARKER = "<!-- written by make bench -->"
GROUPS = {
    "products": "Products",
    "steps": "Training steps",
    "networks": "Published networks",
    "transformer": "Transformer",
    "operations": "Operations",
    "recurrent": "Recurrent layers",
    "frozen": "Frozen inference",
    "runtime": "Frozen published networks",
    "qdq": "QDQ exports in ONNX Runtime",
    "imported": "Imported networks",
    "pretrained": "Pretrained models, quantised",
    "language": "Language models",
    "twins": "Binary layers against their float twins",
    "memory": "Memory and growth",
}
UNCHARTED = (GROUPS["twins"], GROUPS["memory"])


class Table(NamedTuple):
    """`stamp` says what was timed. On the page, it holds for the following tables too."""

    stamp: str
    lines: list[str]


def row(*cells):
    return f"| {' | '.join(cells)} |"


def header(*cells):
    return [row(*cells), row(*["---"] * len(cells))]


def speed_header(threads):
    counts = " / ".join(map(str, threads))
    return header("workload", f"ms at {counts} threads", "gain from threads", "peer", "times as fast")


def speed_rows(name, seconds, gain, ratios):
    """Yield a workload's rows. `ratios` has, for each peer, one for each thread count.

    Of several peers the fastest on one thread comes first, and the least ratio at each count is bold.
    """
    ours = [name, " / ".join(f"{1e3 * s:.3g}" for s in seconds), f"{gain:.2f}"]
    least = [min(column) if len(ratios) > 1 else None for column in zip(*ratios.values())]
    for peer in sorted(ratios, key=ratios.get):
        cells = (f"**{r:.2f}**" if r == low else f"{r:.2f}" for r, low in zip(ratios[peer], least))
        yield row(*ours, peer, " / ".join(cells))
        ours = [""] * 3


def read(text):
    """Return the page's tables as {kind of machine: {group's title: Table}}."""
    kinds = {}
    for section in re.split(r"^### ", text.split(MARKER)[1], flags=re.MULTILINE)[1:]:
        kind, *lines = filter(None, section.splitlines())
        tables, stamp, title = kinds.setdefault(kind, {}), "", None
        for line in lines:
            if line.startswith("#### "):
                title = line.removeprefix("#### ")
            elif line.startswith("|"):
                tables.setdefault(title, Table(stamp, [])).lines.append(line)
            else:
                stamp = line
    return kinds


def rewritten(text, kind, tables, leading=True):
    """Return the page with these tables of one kind of machine replaced or added, and all else as it was.

    A new kind comes first if it is `leading`, and else last.
    """
    kinds = read(text)
    if kind not in kinds:
        kinds = {kind: {}} | kinds if leading else kinds | {kind: {}}
    both = kinds[kind] | tables
    kinds[kind] = {title: both[title] for title in GROUPS.values() if title in both} | both
    paragraphs = []
    for name, section in kinds.items():
        paragraphs.append(f"### {name}")
        previous = None
        for title, (stamp, lines) in section.items():
            paragraphs += [stamp] * (stamp != previous) + [f"#### {title}", "\n".join(lines)]
            previous = stamp
    before, _, after = text.split(MARKER)
    return "\n\n".join([before + MARKER, *paragraphs, MARKER + after])


def against_fastest(tables):
    """Return {workload: {thread count: (ratio to the fastest peer, that peer)}} for the charted tables."""
    found = {}
    for title, (_, lines) in tables.items():
        if title in UNCHARTED:
            continue
        threads = re.findall(r"\d+", lines[0])
        for line in lines[2:]:
            name, _, _, peer, ratios = (cell.strip() for cell in line.split("|")[1:-1])
            if name:
                least = found[name] = {}
            for count, ratio in zip(threads, map(float, re.findall(r"[\d.]+", ratios))):
                least[count] = min(least.get(count, (ratio, peer)), (ratio, peer))
    return found


def chart(text, path):
    """Draw the page's first kind of machine."""
    from matplotlib.figure import Figure

    kind, tables = next(iter(read(text).items()))
    rows = against_fastest(tables)
    figure = Figure(figsize=(10, 0.36 * len(rows) + 1.4), layout="constrained")
    axes = figure.subplots()
    for index, count in enumerate(dict.fromkeys(count for each in rows.values() for count in each)):
        timed = {y + 0.4 * index - 0.2: each[count] for y, each in enumerate(rows.values()) if count in each}
        bars = axes.barh(list(timed), [ratio for ratio, _ in timed.values()], 0.4, label=f"{count} thread(s)")
        axes.bar_label(
            bars, [f"{ratio:.1f}× {peer}" for ratio, peer in timed.values()], fontsize=7, padding=2
        )
    axes.set_yticks(range(len(rows)), [name.replace("`", "") for name in rows], fontsize=8)
    axes.set(title=kind.replace("`", ""), xlabel="times as fast as the fastest peer")
    axes.set(xlim=(0, 1.2 * axes.get_xlim()[1]), ylim=(len(rows) - 0.3, -0.7))
    axes.axvline(1, color="black", linewidth=0.8)
    axes.legend(loc="upper right")
    figure.savefig(path, dpi=100)
