"""A table's labels, in a type under which those that differ stay different."""

import re
import statistics
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from decimal import Decimal
from typing import IO

import numpy as np

from minidl.data.labels import MOST_VALUES
from minidl.data.tables.cells import folded, is_missing, is_number, tidy
from minidl.data.tables.encoding import bare_number
from minidl.data.tables.features import FEW
from minidl.errors import DataError
from minidl.files.columns import Roles
from minidl.files.spill import Spill
from minidl.files.table import Options, Table
from minidl.text import brief

_UNDECODED = re.compile(r"\\x([89a-f][0-9a-f])")


def undecoded(word: str) -> str | None:
    """The rest of a sentence about a cell, if it has bytes that are not UTF-8."""
    if not _UNDECODED.search(word):
        return None
    western = _UNDECODED.sub(lambda byte: bytes.fromhex(byte[1]).decode("cp1252", "replace"), word)
    return (
        "has a word that is not UTF-8. Name the file's encoding: with --encoding cp1252 (Western Windows), "
        f"it reads {brief(western)}."
    )


class Labels:
    """Gives each spelling a code. Whether they are whole numbers, fractions or text is known only at the end."""

    def __init__(self, table: Table, roles: Roles, options: Options, scratch: Callable[[], IO[bytes]]) -> None:
        self._table, self._columns, self._options = table, roles.labels, options
        self._verbatim = options.text_labels or table.text_labels
        is_numeric = bare_number if roles.names else is_number  # only a `Feed` reads $5
        self.is_text = len(roles.labels) == 1 and (self._verbatim or table.holds_words(roles.labels[0], is_numeric))
        self._numbers, self._coded = Spill(scratch()), Spill(scratch())
        self._are_whole, self._largest = True, 0.0
        self._codes: dict[str, int] = {}
        self._counts = Counter[int]()
        self._ends: list[tuple[int, int]] = []  # the places and codes of the first and last rows

    @property
    def rows(self) -> int:
        return self._numbers.rows

    def tidied(self, cells: np.ndarray) -> np.ndarray:
        """Text as it is stored, which is empty for a missing label."""
        if len(self._codes) > MOST_VALUES:  # these are quantities, and their text is not needed
            return cells
        names = {cell: "" if is_missing(cell) and not self._verbatim else tidy(cell) for cell in set(cells.flat)}
        return np.array([*map(names.get, cells.flat)], object).reshape(cells.shape)

    def add(self, numbers: np.ndarray, names: np.ndarray, places: np.ndarray) -> None:
        self._numbers.add_numbers(numbers)
        self._are_whole = self._are_whole and bool((numbers == numbers.round()).all())
        self._largest = np.fmax.reduce(np.abs(numbers), None, initial=self._largest)
        if len(self._codes) > MOST_VALUES:
            return
        spellings = names.ravel().tolist()
        for name in (each for each in dict.fromkeys(spellings) if each not in self._codes):
            if self.is_text and (problem := self._problem(name)):
                raise DataError(f"{self._table.at(places[spellings.index(name)], self._columns[0])} {problem}")
            self._codes[name] = len(self._codes)
        codes = [*map(self._codes.__getitem__, spellings)]
        self._counts.update(codes)
        if codes:
            self._ends = [*(self._ends[:1] or [(places[0], codes[0])]), (places[-1], codes[-1])]
        self._coded.add(np.array(codes, np.int32))

    def stored(self, notes: list[str]) -> tuple[np.dtype, Iterator[np.ndarray]]:
        """The type of the dataset, and its rows."""
        fractions = np.dtype(np.float64 if self._numbers.needs_float64().any() else np.float32)
        is_exact = self._largest < 2**53
        if len(self._codes) > MOST_VALUES or (is_exact and not self.is_text and not self._repeat()):
            return np.dtype(np.int64) if self._are_whole and is_exact else fractions, self._numbers.blocks()
        by_code = self._by_code(fractions, notes)
        return by_code.dtype, (by_code[codes] for codes in self._coded.blocks())

    def _problem(self, name: str) -> str | None:
        if self._options.encoding is None and (problem := undecoded(name)):
            return problem
        if "\n" in name and len(re.findall(r"[,;|\t]", name)) >= max(1, len(self._table.names) - 1):
            return f"holds {brief(name)}, which takes in the lines below. Close the quote."
        if len(self._codes) >= MOST_VALUES:
            return f"has a new label after {MOST_VALUES:,} others. Those are no classes: give another --label."
        return None

    def _by_code(self, fractions: np.dtype, notes: list[str]) -> np.ndarray:
        """The label of each code. `fractions` is the type for numbers that are not all whole."""
        text = np.array([*self._codes], "T")
        if self.is_text:
            notes += self._odd_classes()
            return text
        exact = [Decimal(self._table.numbers.plain(name) or "nan") for name in self._codes]
        values = np.array([float(each) for each in exact])
        if all(each == each.to_integral_value() for each in exact):
            for dtype in (np.int64, np.uint64):
                with suppress(OverflowError):
                    values = np.array([int(each) for each in exact], dtype)
                    break
        elif len(set(values.astype(fractions).tolist())) == len(set(values.tolist())):
            values = values.astype(fractions)
        if len(self._columns) > 1 or self._options.text_labels is False or not self._repeat():
            return values
        first: dict[float, tuple[str, object]] = {}
        for name, number, value in zip(self._codes, exact, values.tolist(), strict=True):
            # 1 and 1.0 are one label, but 7 and 007, 1.1 and 1.10, or 100 and 1E2, are two.
            digits = number if number == number.to_integral_value() else number.as_tuple()
            spelling = digits, re.findall(r"^0+(?=\d)|^\d+[eE][1-9]\d*$", name)
            other, its_spelling = first.setdefault(value, (name, spelling))
            if its_spelling != spelling:
                notes.append(
                    f"Kept the labels as text, since {brief(other)} and {brief(name)} would be one number. "
                    "If they are quantities, give --no-text-labels."
                )
                return text
        return values

    def _repeat(self) -> bool:
        return len(self._codes) <= max(FEW, self._counts.total() / 2)

    def _odd_classes(self) -> Iterator[str]:
        names, spellings = list(self._codes), dict[str, str]()
        alike = [(other, name) for name in names if (other := spellings.setdefault(folded(name), name)) != name]
        yield from (f"The labels {brief(a)} and {brief(b)} look alike, and stay two classes." for a, b in alike[:5])
        for place, code in self._ends:
            if names[code] and self._counts[code] == 1 < statistics.median_high(self._counts.values()):
                yield (
                    f"Only {self._table.unit} {place} has the label {brief(names[code])}. "
                    "If it is a header or a total, delete it."
                )
