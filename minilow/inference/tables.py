"""What the printed tables of a model's layers share."""

from collections.abc import Container, Sequence
from typing import Any

from minilow import links
from minilow.inference.tracing import Call
from minilow.link import Link


def print_table(rows: Sequence[Sequence[Any]], numbers: Container[int]) -> None:
    """Print strings and integers in columns. Those whose places are in `numbers` are set flush right."""
    cells = [[f"{x:,}" if isinstance(x, int) else x for x in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells)]
    for row in cells:
        padded = (x.rjust(n) if i in numbers else x.ljust(n) for i, (x, n) in enumerate(zip(row, widths)))
        print("  ".join(padded).rstrip())


def kind_of(call: Call, link: Link | None) -> str:
    """Name a built-in link by its class. In one of the user's own, a parameter may serve any operation."""
    return type(link).__name__ if type(link).__name__ in links.__all__ else call.function.label
