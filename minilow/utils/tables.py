"""Printing a table."""

from collections.abc import Container, Sequence


def print_table(rows: Sequence[Sequence[str | int]], numbers: Container[int]) -> None:
    """Print strings and integers in columns. Those whose places are in `numbers` are set flush right."""
    cells = [[f"{x:,}" if isinstance(x, int) else x for x in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells)]
    for row in cells:
        padded = (x.rjust(n) if i in numbers else x.ljust(n) for i, (x, n) in enumerate(zip(row, widths)))
        print("  ".join(padded).rstrip())
