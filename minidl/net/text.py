"""Plain-text tables, in which a user's names cannot act on the terminal."""

from collections.abc import Sequence


def printable(text: str) -> str:
    return text if text.isprintable() else repr(text)


def table(rows: Sequence[Sequence[str]], alignments: str, indent: int = 0) -> str:
    """`alignments` has `<` or `>` for each column."""
    rows = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = (
        "  ".join(f"{cell:{alignment}{width}}" for cell, alignment, width in zip(row, alignments, widths, strict=True))
        for row in rows
    )
    return "\n".join(" " * indent + line.rstrip() for line in lines)
