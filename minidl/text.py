"""Users' names and paths in messages and tables, where they cannot act on the terminal."""

import os
import reprlib
import sys
from collections.abc import Sequence
from typing import Any

_BRIEF = reprlib.Repr()
_BRIEF.maxlevel, _BRIEF.maxlist, _BRIEF.maxtuple, _BRIEF.maxstring, _BRIEF.maxother = 3, 12, 12, 160, 160


def printable(text: str) -> str:
    return text if text.isprintable() else repr(text)


def escaped(text: str) -> str:
    """As `printable`, but without quotes, for text that is more than a name."""
    return "".join(each if each.isprintable() else repr(each)[1:-1] for each in text)


def shortened(text: str, most: int) -> str:
    return text if len(text) <= most else f"{text[: most // 2 - 1]}…{text[-(most // 2) :]}"


def brief(value: object) -> str:
    """`repr` for a message: one line of at most 200 characters, however large the value."""
    return shortened(escaped(" ".join(line.strip() for line in _BRIEF.repr(value).split("\n"))), 200)


def shown(path: Any) -> str:
    return printable(shortened(os.fspath(path), 400)) or "''"


def say(message: str) -> None:
    print("\n".join(map(escaped, message.split("\n"))), file=sys.stderr, flush=True)


def table(rows: Sequence[Sequence[str]], alignments: str, indent: int = 0) -> str:
    """`alignments` has `<` or `>` for each column."""
    rows = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = (
        "  ".join(f"{cell:{alignment}{width}}" for cell, alignment, width in zip(row, alignments, widths, strict=True))
        for row in rows
    )
    return "\n".join(" " * indent + line.rstrip() for line in lines)
