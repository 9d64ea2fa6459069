"""The numbers in a table's cells, with either decimal mark."""

import re
from collections.abc import Callable, Sequence

import numpy as np

from minidl.errors import DataError

_MISSING = {"", "?", "na", "n/a", "nan", "-nan", "null", "inf", "-inf", "infinity", "-infinity"}
_ERROR_VALUE = re.compile(r"#(N/A|NV|[A-Z/0]+[!?])")  # as spreadsheets show a failed formula
_SPACES = " \u00a0\u202f'’"  # between thousands
_OTHER = {".": ",", ",": "."}
_STYLES = {
    mark: re.compile(
        rf"[-+−]?(?=\{mark}?\d)(\d*|[1-9]\d?\d?([{other}{_SPACES}]\d{{3}})+)(\{mark}\d*)?([eE][-+]?\d+)?",
    )
    for mark, other in _OTHER.items()
}
_TO_PLAIN = {
    mark: str.maketrans({mark: ".", "−": "-", **dict.fromkeys(other + _SPACES)}) for mark, other in _OTHER.items()
}


def is_number(cell: str) -> bool:
    return any(style.fullmatch(cell.strip()) for style in _STYLES.values())


def is_missing(cell: str) -> bool:
    return cell.strip().lower() in _MISSING or bool(_ERROR_VALUE.fullmatch(cell.strip()))


class Numbers:
    """Reads one table's cells. Unless it is given, the first cell that shows the decimal mark settles it."""

    def __init__(self, mark: str | None, delimiter: str) -> None:
        self.mark, self._delimiter, self._is_given = mark, delimiter, mark is not None

    def parse(self, cells: Sequence[str], where: Callable[[int], str], fix: Callable[[int], str]) -> np.ndarray:
        """Float64, with NaN for a missing value. For a message, `where` and `fix` take the index of a cell."""
        text = "\0".join(cells)
        mark = self.mark or self._settle(cells, text, where)
        if "_" not in text and _OTHER[mark] not in text:  # `float` would take 1_2 for 12
            plain = cells if mark == "." else text.replace(",", ".").split("\0")
            try:
                return np.array(plain, float).reshape(len(cells))
            except ValueError:
                pass
        values = np.full(len(cells), np.nan)
        doubted = mark == "." and self._delimiter == ";" and not self._is_given  # 1,234 there is seldom a thousand
        for index, cell in enumerate(map(str.strip, cells)):
            if _STYLES[mark].fullmatch(cell) and not (doubted and "," in cell and "." not in cell):
                values[index] = float(cell.translate(_TO_PLAIN[mark]))
            elif is_number(cell):
                raise DataError(
                    f"{where(index)}, but the table's decimal mark is {mark!r}. Mend it, or give --decimal."
                )
            elif not is_missing(cell):
                raise DataError(f"{where(index)}, which is not a number. {fix(index)}")
        return values

    def _settle(self, cells: Sequence[str], text: str, where: Callable[[int], str]) -> str:
        unclear = []  # such as 1,234
        for index, cell in enumerate(cells if "." in text or "," in text else ()):
            if "." in cell or "," in cell:
                fitting = [mark for mark, style in _STYLES.items() if style.fullmatch(cell.strip())]
                if len(fitting) == 1:
                    self.mark = fitting[0]
                    return self.mark
                unclear += [index] * len(fitting)
        # A point could group thousands only in a spreadsheet's export, where small numbers have none.
        grouped = self._delimiter == ";" or (self._delimiter == "\t" and re.search(r"(^|\0)-?\d\d\d(\0|$)", text))
        for index in unclear:
            if grouped or "," in cells[index]:
                raise DataError(
                    f"{where(index)}, which could have a decimal mark or a thousands mark. "
                    "Say which is the decimal mark: --decimal . or --decimal ,"
                )
        return "."
