"""What the first lines of a table say about it: the delimiter, the header, and where the rows begin."""

import csv
import itertools
import re
import statistics
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass

from minidl.errors import ConfigError, DataError, did_you_mean
from minidl.tools.numbers import is_missing, is_number

DELIMITERS = "\t;|, "  # a later one can turn up inside the cells of a table that uses an earlier one
LABEL_NAMES = ("label", "labels", "class", "target")

Record = tuple[int, list[str]]  # the number of its line, and its cells


@dataclass(frozen=True)
class Layout:
    """`rows` are the first rows of data. Without a header, `names` are all empty."""

    origin: str
    delimiter: str
    names: list[str]
    rows: list[Record]
    passed: list[int]  # the lines above the rows that are neither blank nor the header

    def column(self, wanted: str | int) -> int:
        """The index of the column with this name or number, or of the "first" or "last"."""
        places = {"first": 0, "last": len(self.names) - 1} | {str(k + 1): k for k in range(len(self.names))}
        named = [k for k, name in enumerate(self.names) if name and name == tidy(str(wanted))]
        named = named or [k for k, name in enumerate(self.names) if name and folded(name) == folded(str(wanted))]
        if len(named) > 1:
            raise DataError(f"{self.origin} has {len(named)} columns named {wanted!r}. Give the number of one.")
        if named or str(wanted) in places:
            return named[0] if named else places[str(wanted)]
        hint = did_you_mean(wanted, filter(None, self.names)) if any(self.names) else "It has no header."
        raise ConfigError(
            f"{self.origin} has no column {wanted!r}. {hint} Columns are also first, last, and 1 to {len(self.names)}."
        )

    def title(self, column: int) -> str:
        return f"column {self.names[column][:60]!r}" if self.names[column] else f"column {column + 1}"

    def cells(self, column: int) -> list[str]:
        """Those of the first rows that hold something."""
        return [cells[column] for _, cells in self.rows if column < len(cells) and not is_missing(cells[column])]


def tidy(cell: str) -> str:
    return unicodedata.normalize("NFC", cell).replace("\0", "").strip()


def folded(text: str) -> str:
    return unicodedata.normalize("NFKC", text).casefold().strip().rstrip(".")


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


def find_layout(
    head: list[str], origin: str, skip: int, delimiter: str | None, header: bool | None, named: Sequence[str | int]
) -> Layout:
    """`head` has the first lines after the `skip` that are passed over. `named` are columns that the user gave."""
    if head and (declared := re.fullmatch(r'"?sep=(.)"?\W*', head[0].rstrip("\r\n"))):  # for Excel
        head, skip, delimiter = head[1:], skip + 1, delimiter or declared[1]
    delimiter = delimiter or _delimiter(head, origin)
    rows = list(records(head, delimiter, origin, skip))
    if not rows:
        raise DataError(f"{origin} holds no rows.")
    known = {folded(str(each)) for each in (*LABEL_NAMES, *named) if not is_number(str(each))} - {"first", "last"}
    filled = [_filled(cells) for _, cells in rows]
    numeric = [k for k, (_, cells) in enumerate(rows) if any(map(is_number, cells))]
    usual = max(statistics.multimode(filled[k] for k in numeric or range(len(rows))))
    full = next((k for k in numeric if filled[k] >= usual), None)  # a row of data, or a header with numbers in it

    # The header is the fullest row of words above that one. An index column may lack its name.
    wordy = [k for k in range(len(rows) if full is None else full) if _is_wordy(rows[k][1]) and filled[k] >= usual - 1]
    wordy = [k for k in wordy if len(rows[k][1]) >= usual and (filled[k] > 1 or usual <= 2)]
    top = max(wordy, key=lambda k: (_names_any(rows[k][1], known), filled[k]), default=None)
    if header is False:
        top = None
    elif top is None or full is None:
        top = _header_of_numbers(rows[: None if full is None else full + 200], full, known, header, origin)
    elif _names_any(rows[full][1], known) and not _names_any(rows[top][1], known) and _stands_out(rows[full:]):
        top = full

    if top is None:
        above = (
            _is_comment(cells) or (usual > 2 and filled[k] == 1 and _is_wordy(cells))
            for k, (_, cells) in enumerate(rows)
        )
        first = next((k for k, is_title in enumerate(above) if k == full or not is_title), len(rows))
        if header is None and full and (filled[first] < usual - 1 or len(rows[first][1]) < usual):
            raise DataError(
                f"{origin}, line {rows[first][0]} is shorter than the rows from line {rows[full][0]} on, so it cannot "
                f"be their header. If it is a title, give --skip {rows[full][0] - 1}. If the rows are single numbers "
                "with decimal commas, give --delimiter ';'."
            )
    else:  # rows of words under the header, such as units, belong to it
        below = (k for k in range(top + 1, len(rows)) if full is None or k >= full or not _is_wordy(rows[k][1]))
        first = next(below, len(rows))
    if first == len(rows):
        raise DataError(f"{origin} holds a header, but no rows.")
    names = [] if top is None else [tidy(cell.removeprefix("# ")) for cell in rows[top][1]]
    width = max(_width(names), max(statistics.multimode(_width(cells) for _, cells in rows[first:])))
    passed = [line for k, (line, _) in enumerate(rows[:first]) if k != top]
    return Layout(origin, delimiter, [*names, *[""] * width][:width], rows[first:], passed)


def _delimiter(head: list[str], origin: str) -> str:
    """The first that splits most of the later lines, which titles are not among, into cells with numbers."""
    for each in DELIMITERS:
        with suppress(DataError):  # under the wrong one, a whole line is too long for a cell
            rows = [cells for _, cells in records(head, each, origin)]
            later = rows[len(rows) // 2 :]
            if 2 * sum(len(cells) > 1 and any(map(is_number, cells)) for cells in later) >= max(1, len(later)):
                return each
    return next((each for each in DELIMITERS[:-1] if head and each in head[0]), ",")


def _header_of_numbers(
    rows: list[Record], full: int | None, known: set[str], header: bool | None, origin: str
) -> int | None:
    """Columns are also named by wavelength, time or number. Only a known name or the user can tell those from data."""
    first = full or 0
    (line, cells), below = rows[first], rows[first + 1 :]
    if header or (_names_any(cells, known) and _stands_out(rows[first:])):
        return first
    if full is None and len(cells) > 1:
        raise DataError(f"{origin} holds no rows with numbers. If its cells are not being split, give --delimiter.")
    if full is None or (below and _rises(cells) and not any(_rises(others) for _, others in below)):
        raise DataError(
            f"{origin}, line {line} could be a header or a row: it begins {[cell[:20] for cell in cells[:4]]}. "
            "Give --header or --no-header."
        )
    return None


def _rises(cells: list[str]) -> bool:
    numbers = [float(cell) for cell in (each.replace(",", ".") for each in cells) if re.fullmatch(r"\d+\.?\d*", cell)]
    rising = all(a < b for a, b in itertools.pairwise(numbers))
    return cells == ["0", "1"] or (len(numbers) >= max(3, len(cells) - 2) and rising)


def _stands_out(rows: list[Record]) -> bool:
    """Whether the words of the first row are not also values of the rows below it."""
    words = {cell for cell in rows[0][1] if not is_number(cell) and not is_missing(cell)}
    return all(words.isdisjoint(cells) for _, cells in rows[1:])


def _names_any(cells: list[str], known: set[str]) -> bool:
    return any(folded(cell) in known for cell in cells)


def _is_wordy(cells: list[str]) -> bool:
    return not any(is_number(cell) or (cell.strip() and cell != "Na" and is_missing(cell)) for cell in cells)


def _is_comment(cells: list[str]) -> bool:
    return cells[0].startswith("#") and not is_missing(cells[0])


def _filled(cells: list[str]) -> int:
    return sum(1 for cell in cells if cell.strip())


def _width(cells: list[str]) -> int:
    return max((k + 1 for k, cell in enumerate(cells) if cell.strip()), default=0)
