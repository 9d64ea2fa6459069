"""Weka's ARFF and sktime's .ts, whose headers are lines of @tags. Plain rows are rewritten as lines of CSV."""

import itertools
import re
from collections.abc import Callable, Iterator

import numpy as np

from minidl.data.tables.cells import Numbers, is_number, tidy
from minidl.errors import DataError
from minidl.files import table
from minidl.files.layout import joined
from minidl.files.table import Block, Table
from minidl.text import brief

Lines = Iterator[tuple[int, str]]
Contents = Table | tuple[list[str], Lines]  # or the columns' names and the rows
Series = Iterator[tuple[int, list[str], list[str]]]  # for each line its number, its channels and any label

HEAD_ROWS = 20
_TS_TAGS = "problemname|timestamps|missing|univariate|dimensions?|equallength|serieslength|classlabel|targetlabel"
_QUOTED = r"""'((?:[^'\\]|\\.)*)'|"((?:[^"\\]|\\.)*)\""""


def is_comment(line: str) -> bool:
    return line.lstrip()[:1] in ("", "#", "%")


def reader_for(line: str) -> Callable[[Lines, str], Contents] | None:
    """By the first line that is no comment."""
    if re.match(r"\s*@(relation|attribute)\s", line, re.IGNORECASE):
        return _read_arff
    return _read_ts if re.match(rf"\s*@({_TS_TAGS})\s", line, re.IGNORECASE) else None


def _read_ts(lines: Lines, origin: str) -> Contents:
    tags = {tag: value.split() for tag, value in _tags(lines, origin)}
    is_set = {tag for tag, words in tags.items() if words and words[0].lower() == "true"}
    if "timestamps" in is_set:
        raise DataError(f"{origin} has a time stamp for each value. Resample the series, and save them without.")
    labelled = bool(is_set & {"classlabel", "targetlabel"})

    def split(line: str) -> tuple[list[str], list[str]]:
        parts = line.split(":")
        return (parts[:-1], parts[-1:]) if labelled else (parts, [])

    words = not all(map(is_number, tags.get("classlabel", [])[1:]))
    return _series(((n, *split(line)) for n, line in lines if not is_comment(line)), origin, labelled, words)


def _read_arff(lines: Lines, origin: str) -> Contents:
    names: list[str] = []
    series = None  # the place of a relational attribute, which holds a series for each channel
    for tag, value in _tags(lines, origin):
        if tag == "attribute" and (found := re.match(rf"(?:{_QUOTED}|([^\s{{]+))\s*(.*)", value)):
            series = len(names) if found[4].lower().startswith("relational") else series
            names.append(tidy(_unescaped(found[1] or found[2] or found[3] or "")))
        elif tag == "end" and series is not None:
            del names[series:]

    def cells(number: int, line: str) -> list[str]:
        if line.startswith("{"):
            raise DataError(f"{origin}, line {number} is in ARFF's sparse form. Save it with every value.")
        if series is not None:
            line = line.replace("\\n", ":")
        found = re.finditer(rf"(?:^|,)\s*(?:{_QUOTED}|([^,%]*))", line)
        return [_unescaped(each[1] or each[2] or each[3] or "") for each in found]

    data = ((number, line) for number, line in lines if line and not line.startswith("%"))
    if series is None:
        rows: Lines = ((n, joined(cells(n, line)) if re.search("['\"{%]", line) else line) for n, line in data)
        return names, rows
    if series or len(names) > 1:
        raise DataError(f"{origin} has other attributes beside its series and their class. Save it as .ts.")
    split = ((number, cells(number, line)) for number, line in data)
    return _series(((number, row[0].split(":"), row[1:]) for number, row in split), origin, bool(names), False)


def _tags(lines: Lines, origin: str) -> Iterator[tuple[str, str]]:
    """Takes the lines down to @data."""
    for number, line in lines:
        if is_comment(line):
            continue
        if not (found := re.match(r"@(\w+)\s*(.*)", line)):
            raise DataError(f"{origin}, line {number} holds {brief(line)}, before @data. Only @tags can stand there.")
        if found[1].lower() == "data":
            return
        yield found[1].lower(), found[2]


def _series(rows: Series, origin: str, labelled: bool, words: bool) -> Table:
    """A table with a column that stands for the series, and one of any labels."""
    head, numbers = list(itertools.islice(rows, HEAD_ROWS)), Numbers(".")
    if not head or not head[0][1]:
        raise DataError(f"{origin} holds a header, but no series.")

    def values(number: int, channels: list[str], labels: list[str]) -> np.ndarray:
        lengths, place = [channel.count(",") + 1 for channel in channels], f"{origin}, line {number}"
        if lengths != lengths[:1] * len(head[0][1]) or len(labels) != labelled or not lengths:
            raise DataError(
                f"{place} has series of the lengths {brief(lengths)} and {len(labels)} labels. Each row needs "
                f"{len(head[0][1])} of one length{', and a label' * labelled}: cut or resample them."
            )
        cells = ",".join(channels).split(",")
        try:
            return np.array(cells, float).reshape(len(channels), -1)
        except ValueError:
            parsed = numbers.parse(cells, lambda k: f"{place} holds {brief(cells[k])}", lambda k: "Fix or delete it.")
            return parsed.reshape(len(channels), -1)

    def blocks(as_numbers: list[int], as_text: list[int]) -> Iterator[Block]:
        rest = itertools.chain(head, rows)
        while block := _some(rest):
            series = [values(*row) for row in block]
            cells = np.array([["0", *labels] for *_, labels in block], object)
            yield Block(np.array([row[0] for row in block]), cells[:, as_numbers], cells[:, as_text], series)

    first = [["0", *labels, ""][: 1 + labelled] for *_, labels in head]
    return Table(
        origin, [""] * (1 + labelled), first, blocks, numbers, label="last" if labelled else (), text_labels=words
    )


def _some(rows: Series) -> list[tuple[int, list[str], list[str]]]:
    block, room = [], 8 * table.BLOCK_CELLS
    while room > 0 and (row := next(rows, None)):
        block.append(row)
        room -= sum(map(len, row[1])) + 8
    return block


def _unescaped(text: str) -> str:
    return re.sub(r"\\(.)", r"\1", text)
