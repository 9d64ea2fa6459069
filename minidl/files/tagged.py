"""Weka's ARFF and sktime's .ts, whose headers are lines of @tags. Their rows are rewritten as lines of CSV."""

import itertools
import re
from collections.abc import Callable, Iterator
from typing import Any

from minidl.errors import DataError
from minidl.files.cells import is_number, tidy
from minidl.files.layout import joined
from minidl.text import brief

Lines = Iterator[tuple[int, str]]
Contents = tuple[list[str], Lines, dict[str, Any]]  # the columns' names, the rows, and other arguments of `Table`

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

    shape, rows = _series(((number, *split(line)) for number, line in lines if not is_comment(line)), origin)
    words = not all(map(is_number, tags.get("classlabel", [])[1:]))
    facts = {"shape": shape, "label": "last" if labelled else (), "text_labels": words}
    return [""] * (shape[0] * shape[1] + labelled), rows, facts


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
        return names, rows, {"usual_label": len(names) - 1}
    if series or len(names) > 1:
        raise DataError(f"{origin} has other attributes beside its series and their class. Save it as .ts.")
    split = ((number, cells(number, line)) for number, line in data)
    shape, rows = _series(((number, row[0].split(":"), row[1:]) for number, row in split), origin)
    return [""] * (shape[0] * shape[1] + len(names)), rows, {"shape": shape, "label": "last" if names else ()}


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


def _series(rows: Iterator[tuple[int, list[str], list[str]]], origin: str) -> tuple[tuple[int, int], Lines]:
    """From each row's channels and labels: the channels and length that all must have, and the rows as CSV."""
    first = next(rows, None)
    if first is None or not first[1]:
        raise DataError(f"{origin} holds a header, but no series.")
    shape = len(first[1]), first[1][0].count(",") + 1

    def as_line(number: int, channels: list[str], labels: list[str]) -> tuple[int, str]:
        if (lengths := [channel.count(",") + 1 for channel in channels]) != [shape[1]] * shape[0]:
            raise DataError(
                f"{origin}, line {number} has series of the lengths {brief(lengths)}, but the file begins with "
                f"{shape[0]} of length {shape[1]}. All need one length: pad, cut or resample them."
            )
        return number, ",".join(channels) + (f",{joined(labels)}" if labels else "")

    return shape, itertools.starmap(as_line, itertools.chain([first], rows))


def _unescaped(text: str) -> str:
    return re.sub(r"\\(.)", r"\1", text)
