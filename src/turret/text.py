"""Text for people to read: tables, and users' names made safe to print."""

from collections.abc import Sequence


def printable(value: object) -> str:
    """`value` as one line, with any control character spelled out so that no terminal obeys it."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in str(value))


def table(rows: Sequence[Sequence[object]], align: str) -> str:
    """Format rows as aligned text. `align` has a "<" or a ">" for each column."""
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join(
        "  ".join(f"{cell:{side}{width}}" for cell, side, width in zip(row, align, widths, strict=True)).rstrip()
        for row in cells
    )
