"""What the text of a table's cell means: a number with either decimal mark, a missing value, or a word."""

import re
import unicodedata
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from minidl.errors import DataError

MISSING = ("", "?", "NA", "<NA>", "N/A", "NaN", "nan", "-nan", "NULL", "inf", "-inf", "Infinity", "-Infinity")
_MISSING = re.compile(f"(?i:{'|'.join(map(re.escape, MISSING))})|#(N/A|NV|[A-Z/0]+[!?])")  # or a failed formula
_SPACES = " \u00a0\u202f'’"  # between thousands
_OTHER = {".": ",", ",": "."}
_NUMBER = {
    mark: re.compile(
        rf"[-+−]?(?=\{mark}?\d)(\d*|[1-9]\d?\d?([{other}{_SPACES}]\d{{3}})+)(\{mark}\d*)?([eE][-+]?\d{{1,4}})?",
    )
    for mark, other in _OTHER.items()
}
_TO_PLAIN = {
    mark: str.maketrans({mark: ".", "−": "-", **dict.fromkeys(other + _SPACES)}) for mark, other in _OTHER.items()
}


def is_number(cell: str) -> bool:
    return any(pattern.fullmatch(cell.strip()) for pattern in _NUMBER.values())


def is_missing(cell: str) -> bool:
    return bool(_MISSING.fullmatch(cell.strip()))


def tidy(cell: str) -> str:
    return unicodedata.normalize("NFC", cell).strip()


def folded(text: str) -> str:
    return unicodedata.normalize("NFKC", text).casefold().strip().rstrip(".")


def shown_mark(cells: Iterable[str]) -> str | None:
    """The decimal mark of the first number that can have only one."""
    marked = (cell.strip() for cell in cells if "." in cell or "," in cell)
    fitting = ([mark for mark, pattern in _NUMBER.items() if pattern.fullmatch(cell)] for cell in marked)
    return next((marks[0] for marks in fitting if len(marks) == 1), None)


class Numbers:
    """Reads the cells that pandas leaves as text. The first that shows the decimal mark settles it for the table."""

    def __init__(self, mark: str | None, delimiter: str = ",") -> None:
        self.mark, self._delimiter, self._is_given = mark, delimiter, mark is not None

    def plain(self, cell: str) -> str:
        """A number as Python writes it."""
        return cell.translate(_TO_PLAIN[self.mark or "."])

    def parse(self, cells: Sequence[str], where: Callable[[int], str], fix: Callable[[int], str]) -> np.ndarray:
        """Float64, with NaN for a missing value. For a message, `where` and `fix` take the index of a cell."""
        mark = self.mark = self.mark or shown_mark(cells) or self._likely_mark(cells, where)
        values, pattern = np.full(len(cells), np.nan), _NUMBER[mark or "."]
        doubts_commas = (
            mark == "." and self._delimiter == ";" and not self._is_given
        )  # 1,234 is seldom a thousand there
        for index, cell in enumerate(map(str.strip, cells)):
            if pattern.fullmatch(cell) and not (doubts_commas and "," in cell and "." not in cell):
                values[index] = float(self.plain(cell))
            elif is_number(cell):
                raise DataError(f"{where(index)}, but the table's decimal mark is {mark!r}. Fix it, or give --decimal.")
            elif not is_missing(cell):
                raise DataError(f"{where(index)}, which is not a number. {fix(index)}")
        return values

    def _likely_mark(self, cells: Sequence[str], where: Callable[[int], str]) -> str | None:
        unclear = [k for k, cell in enumerate(cells) if ("." in cell or "," in cell) and is_number(cell)]  # as 1,234
        # A point could group thousands only in a spreadsheet's export, where small numbers have none.
        hundreds = self._delimiter == "\t" and any(re.fullmatch(r"-?\d\d\d", cell) for cell in cells)
        for index in unclear:
            if self._delimiter == ";" or hundreds or "," in cells[index]:
                raise DataError(
                    f"{where(index)}, which could have a decimal mark or a thousands mark. "
                    "Say which is the decimal mark: --decimal . or --decimal ,"
                )
        return "." if unclear else None
