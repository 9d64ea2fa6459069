"""What the first lines of a table say about it: the delimiter, the header, and where the rows begin."""

import csv
import itertools
import math
import re
import statistics
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass

from minidl.arguments import listed
from minidl.data.tables.cells import folded, is_missing, is_number, tidy
from minidl.errors import DataError
from minidl.files.table import LABEL_NAMES, Options

DELIMITERS = "\t;|, "  # a later one can turn up inside the cells of a table that uses an earlier one
MANY_ROWS = 20

Record = tuple[int, list[str]]  # the number of its line, and its cells


@dataclass(frozen=True)
class Layout:
    delimiter: str
    names: list[str]  # all empty without a header
    first_line: int  # of the rows
    passed: list[int]  # the lines above the rows that are neither blank nor the header


def records(lines: Iterable[str], delimiter: str, origin: str, start: int = 0) -> Iterator[Record]:
    """The rows that are not blank, for lines that are numbered from `start + 1`."""
    lines = (" ".join(line.split()) for line in lines) if delimiter == " " else lines
    reader, line = csv.reader(lines, delimiter=delimiter, skipinitialspace=True), start + 1
    try:
        for cells in reader:
            if any(map(str.strip, cells)):
                yield line, cells
            line = start + reader.line_num + 1
    except csv.Error as error:
        raise DataError(f"{origin}, line {line}: {error}. A quote may be left open there.") from None


def joined(cells: Iterable[str], delimiter: str = ",") -> str:
    """A line that `records` cuts into these cells."""
    return delimiter.join('"' + cell.replace('"', '""') + '"' for cell in cells)


def find_layout(head: list[str], origin: str, options: Options, expected: Sequence[str]) -> Layout:
    """`head` has the first lines after those that are skipped. A row with all the `expected` names is the header."""
    skip, delimiter, header = options.skip, options.delimiter, options.header
    if head and (declared := re.fullmatch(r'"?sep=(.)"?\W*', head[0].rstrip("\r\n"))):  # for Excel
        head, skip, delimiter = head[1:], skip + 1, delimiter or declared[1]
    delimiter = delimiter or _delimiter(head, origin)
    rows = list(records(head, delimiter, origin, skip))
    if not rows:
        raise DataError(f"{origin} holds no rows.")
    named = map(str, (*LABEL_NAMES, *listed(options.label), *listed(options.drop), *listed(options.keep)))
    known = {folded(each) for each in named if not is_number(each)} - {"first", "last"}
    header = True if expected and any({*expected} <= {*map(tidy, cells)} for _, cells in rows) else header
    numeric = [k for k, (_, cells) in enumerate(rows) if any(map(is_number, cells))]
    usual = max(statistics.multimode(_filled(rows[k][1]) for k in numeric or range(len(rows))))
    # The first row of data, or a header with numbers in it. The first column, as an index, may lack its name.
    full = next((k for k in numeric if _filled(["index", *rows[k][1][1:]]) >= usual), len(rows))
    top = None if header is False else _header(rows, full, usual, known, header, origin)

    if top is None:
        first = next((k for k, (_, cells) in enumerate(rows[:full]) if not _is_title(cells, usual)), full)
        line, cells = rows[min(first, len(rows) - 1)]
        if header is None and first < full < len(rows) and (_filled(cells) < usual - 1 or len(cells) < usual):
            raise DataError(
                f"{origin}, line {line} has fewer cells than the rows from line {rows[full][0]} on. If it is a title, "
                f"give --skip {rows[full][0] - 1}. If it is a header, name each column in it. If the rows have "
                "decimal commas, they need another delimiter; for a single column, give --delimiter ';'."
            )
    else:
        first = next((k for k in range(top + 1, len(rows)) if k >= full or not _is_units(rows[k:])), len(rows))
    if first == len(rows):
        raise DataError(f"{origin} holds a header, but no rows.")
    names = [] if top is None else [tidy(cell.removeprefix("# ")) for cell in rows[top][1]]
    width = max(_width(names), max(statistics.multimode(_width(cells) for _, cells in rows[first:])))
    passed = [line for k, (line, _) in enumerate(rows[:first]) if k != top]
    return Layout(delimiter, [*names, *[""] * width][:width], rows[first][0], passed)


def _delimiter(head: list[str], origin: str) -> str:
    """The first that splits most of the later lines, which titles are not among, into cells with numbers."""
    for each in DELIMITERS:
        with suppress(DataError):  # under the wrong one, a whole line is too long for a cell
            rows = [cells for _, cells in records(head, each, origin)]
            later = rows[len(rows) // 2 :]
            if 2 * sum(len(cells) > 1 and any(map(is_number, cells)) for cells in later) >= max(1, len(later)):
                return each
    return next((each for each in DELIMITERS[:-1] if head and each in head[len(head) // 2]), ",")


def _header(
    rows: list[Record], full: int, usual: int, known: set[str], is_there: bool | None, origin: str
) -> int | None:
    """Of the rows down to `full`, the one with a `known` name in it, or else the fullest row of words."""
    least = max(1, usual - 1)
    wide = [k for k, (_, cells) in enumerate(rows[: full + 1]) if len(cells) >= usual and _filled(cells) >= least]
    for k in wide:
        if any(folded(cell) in known for cell in rows[k][1]) and _stands_out(rows[k:]):
            return k
    wordy = [k for k in wide if _is_wordy(rows[k][1]) and (is_there or _stands_out(rows[k:]))]
    if wordy and (full < len(rows) or is_there):
        return max(wordy, key=lambda k: _filled(rows[k][1]))
    if full == len(rows) and usual > 1:  # a table of words, whose header has none that turn up below it
        if len(wide) > MANY_ROWS:
            words = {*enumerate(rows[wide[0]][1])}
            return wide[0] if all(words.isdisjoint(enumerate(cells)) for _, cells in rows[wide[0] + 1 :]) else None
        raise DataError(f"{origin} holds no rows with numbers. If its cells are not being split, give --delimiter.")
    first = full % len(rows)
    if is_there:
        return first
    # Columns are also named by wavelength, time or number. Only the user can tell those from data.
    (line, cells), below = rows[first], rows[first + 1 :]
    if full == len(rows) or (below and _order(cells) > max(_order(each) for _, each in below)):
        raise DataError(
            f"{origin}, line {line} could be a header or a row: it begins {[cell[:20] for cell in cells[:4]]}. "
            "Give --header or --no-header."
        )
    return None


def _order(cells: list[str]) -> int:
    """2 if the row's numbers are evenly spaced, 1 if they only rise or only fall, and else 0."""
    plain = (cell.strip().replace(",", ".") for cell in cells)
    numbers = [float(cell) for cell in plain if re.fullmatch(r"-?\d+\.?\d*([eE][-+]?\d+)?", cell)]
    if len(numbers) < max(3, len(cells) - 2):
        return 2 * ([cell for cell in cells if cell] == ["0", "1"])
    steps = [b - a for a, b in itertools.pairwise(numbers)]
    if steps[0] and math.isclose(min(steps), max(steps), rel_tol=1e-3):
        return 2
    return int(min(steps) > 0 or (max(steps) < 0 and len(steps) > 4))


def _stands_out(rows: list[Record]) -> bool:
    """Whether no word of the first row is also a value in its column, on the rows with numbers."""
    words = {(k, cell) for k, cell in enumerate(rows[0][1]) if not is_number(cell) and not is_missing(cell)}
    return all(words.isdisjoint(enumerate(cells)) or _is_wordy(cells) for _, cells in rows[1:])


def _is_units(rows: list[Record]) -> bool:
    """Whether the first row has words over the numbers, and none over the labels."""
    below = next((cells for _, cells in rows if not _is_wordy(cells)), None)
    pairs = zip(rows[0][1], below or (), strict=False)
    return bool(below) and _is_wordy(rows[0][1]) and all(is_number(b) or not a[:1].isalnum() for a, b in pairs)


def _is_wordy(cells: list[str]) -> bool:
    return not any(is_number(cell) or (cell.strip() and cell != "Na" and is_missing(cell)) for cell in cells)


def _is_title(cells: list[str], usual: int) -> bool:
    is_comment = cells[0].startswith("#") and not is_missing(cells[0])
    return is_comment or (usual > 2 and _filled(cells) == 1 and bool(cells[0]) and _is_wordy(cells))


def _filled(cells: list[str]) -> int:
    return sum(1 for cell in cells if cell.strip())


def _width(cells: list[str]) -> int:
    return max((k + 1 for k, cell in enumerate(cells) if cell.strip()), default=0)
