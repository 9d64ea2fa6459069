"""A table's columns as a net's inputs.

The name of an input says how it is made: `age`, `isna(age)`, `sex == "F"` or `days(visit)`. A net remembers the names
of its columns anyway, so it needs nothing more to take a raw table.
"""

import json
import re
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from decimal import Decimal
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from minidl.data.tables.cells import MISSING, Numbers, folded, is_missing, is_number, tidy
from minidl.data.tables.names import as_names, places
from minidl.errors import DataError
from minidl.text import brief

_NO_WORD = {*MISSING, "None", "null", "n/a", "#N/A", "NaT"}  # with what pandas takes for missing, so both agree
_NO_NUMBER = re.compile(r"(?i)[-–—.]*|n\.?[ad]\.?|none|missing|unknown")
# Excel saves these in the user's language.
_TRUE = ("true", "wahr", "vrai", "verdadero", "verdadeiro", "vero", "waar", "sant", "prawda", "истина")
_FALSE = ("false", "falsch", "faux", "falso", "onwaar", "falskt", "fałsz", "ложь")
_SYMBOLS = re.compile(r"([-+−]?)[$€£¥]?\s?(.*?)\s?([%$€£¥]?)")
_MADE = re.compile(r'(isna|days)\((.*)\)|(.*?) == ("(?:[^"\\]|\\.)*")', re.DOTALL)


class Input(NamedTuple):
    column: str
    kind: str = "number"  # or "isna", "days" or "word"
    word: str = ""

    @classmethod
    def named(cls, name: str, columns: Collection[str]) -> "Input":
        """A name that is among a table's `columns` stands for that column, whatever it looks like."""
        if name not in columns and (made := _MADE.fullmatch(name)):
            with suppress(ValueError):
                return cls(made[2], made[1]) if made[1] else cls(made[3], "word", json.loads(made[4]))
        return cls(name)

    @property
    def name(self) -> str:
        if self.kind == "word":
            return f"{self.column} == {json.dumps(self.word, ensure_ascii=False)}"
        return self.column if self.kind == "number" else f"{self.kind}({self.column})"


class Cells:
    """Reads the columns of a DataFrame. Its index, and the name of that, say where a cell is."""

    def __init__(self, frame: Any, owner: str = "the table", numbers: Numbers | None = None) -> None:
        self.frame, self.owner, self.parser = frame, owner, numbers or Numbers(".")
        self.names = as_names(frame.columns)
        self._places = {name: k for k, name in enumerate(self.names)}

    def series(self, column: str) -> Any:
        return self.frame.iloc[:, self._places[column]]

    def __getitem__(self, column: str) -> np.ndarray:
        series = self.series(column)
        return series.to_numpy(None if series.dtype.kind in "biuf" and isinstance(series.dtype, np.dtype) else object)

    def holds(self, row: int, column: str) -> str:
        place = f"{self.frame.index.name or 'row'} {brief(self.frame.index[row : row + 1].tolist()[0])}"
        return f"{self.owner}, {place}, column {brief(column)} holds {brief(self[column][row])}"

    def mixed(self, column: str) -> tuple[np.ndarray, np.ndarray]:
        """The numbers, and which cells hold a word instead."""
        return read_numbers(self[column], self.parser, lambda row: self.holds(row, column))

    def numbers(self, column: str, fix: str = "") -> np.ndarray:
        values, are_words = self.mixed(column)
        if are_words.any():
            found = self.holds(int(are_words.argmax()), column)
            raise DataError(f"{found}, which is not a number. Fix it or empty the cell{fix}.")
        return values

    def days(self, column: str) -> np.ndarray:
        """Since 1970. Only ISO dates are read, since 01/02/2024 is two different days."""
        import pandas

        codes, words = read_words(self[column])
        dates = pandas.to_datetime(words, format="ISO8601", errors="coerce", utc=True)
        if dates.hasnans:
            found = self.holds(int((codes == dates.isna().argmax()).argmax()), column)
            raise DataError(f"{found}, which is not a date of the form 2024-01-31. Save the dates in that form.")
        return np.append((dates - pandas.Timestamp(0, tz="UTC").as_unit("s")).total_seconds() / 86400, np.nan)[codes]


def encode(frame: Any, names: Sequence[str], owner: str = "the table") -> Any:
    """A DataFrame with the inputs of these names, from the columns of `frame`."""
    import pandas

    return pandas.DataFrame(encoded(Cells(frame, owner), names), columns=list(names), copy=False)


def needs_encoding(frame: Any, names: Sequence[str]) -> bool:
    """Whether the inputs are anything but columns of plain numbers in this DataFrame. One column may be labels."""
    kinds = dict(zip(as_names(frame.columns), (each.kind for each in frame.dtypes), strict=True))
    inputs = (Input.named(name, kinds) for name in names)
    return any(kind != "number" or (len(names) > 1 and kinds.get(name, "f") not in "biuf") for name, kind, _ in inputs)


def encoded(cells: Cells, names: Sequence[str], unseen: Counter[tuple[str, str]] | None = None) -> np.ndarray:
    """Float64, with NaN for a missing number. `unseen` counts, by column and word, the cells that have no input."""
    columns, vocabularies = {*cells.names}, dict[str, dict[str, int]]()
    inputs = [Input.named(name, columns) for name in names]
    needed = tuple(dict.fromkeys(each.column for each in inputs))
    if places(cells.names, needed, cells.owner) is None and not columns.issuperset(needed):
        raise DataError(f"{cells.owner} needs the columns {brief(list(needed))}, and has {brief(list(cells.names))}.")
    values = np.zeros((len(inputs), len(cells.frame))).T
    for k, (column, kind, word) in enumerate(inputs):
        if kind == "word":
            vocabularies.setdefault(column, {})[word_key(word)] = k
        else:
            found = cells.days(column) if kind == "days" else cells.numbers(column)
            values[:, k] = np.isnan(found) if kind == "isna" else found
    for column, vocabulary in vocabularies.items():
        codes, words = read_words(cells[column])
        hot = np.array([*(vocabulary.get(word_key(word), -1) for word in words), -1])[codes]
        values[hot >= 0, hot[hot >= 0]] = 1
        if unseen is not None:
            unseen.update((column, words[code]) for code in codes[(hot < 0) & (codes >= 0)])
    return values


def read_numbers(cells: np.ndarray, parser: Numbers, holds: Callable[[int], str]) -> tuple[np.ndarray, np.ndarray]:
    """Float64 with NaN where there is no number, and a mask of the words. `holds` describes a cell by its index."""
    if cells.dtype.kind in "biuf":
        values, are_words = cells.astype(float), np.zeros(len(cells), bool)
    else:
        codes, distinct = _factorized(cells)
        values, are_words = np.full(len(distinct) + 1, np.nan), np.zeros(len(distinct) + 1, bool)
        written: dict[int, tuple[str, int]] = {}
        for code, cell in enumerate(distinct):
            if isinstance(cell, Real | Decimal | np.bool_):
                values[code] = cell
            elif (text := str(cell).strip()).lower() in _TRUE + _FALSE:
                values[code] = text.lower() in _TRUE
            elif number := bare_number(text):
                written[code] = number
            else:
                are_words[code] = not (is_missing(text) or _NO_NUMBER.fullmatch(text))
        order, texts = list(written), [text for text, _ in written.values()]
        parsed = parser.parse(texts, lambda k: holds(int((codes == order[k]).argmax())), lambda k: "")
        values[order] = parsed / [divisor for _, divisor in written.values()]
        values, are_words = values[codes], are_words[codes]
    values[~(np.abs(values) <= np.finfo(np.float32).max)] = np.nan
    return values, are_words


def bare_number(text: str) -> tuple[str, int] | None:
    """Without a sign of currency or per cent, and what to divide it by: a spreadsheet stores 5% as 0.05."""
    if is_number(text):
        return text, 1
    found = _SYMBOLS.fullmatch(text)
    return (found[1] + found[2], 100 if found[3] == "%" else 1) if found and is_number(found[1] + found[2]) else None


def read_words(cells: np.ndarray) -> tuple[np.ndarray, list[str]]:
    """A code for each cell, or -1 if it is missing; and the word of each code, as it was first spelled."""
    codes, distinct = _factorized(cells)
    words, by_key, merged = list[str](), dict[str, int](), np.full(len(distinct) + 1, -1)
    for code, cell in enumerate(distinct):
        if (word := " ".join(tidy(str(cell)).split())) not in _NO_WORD:
            merged[code] = by_key.setdefault(word_key(word), len(words))
            words += [word] * (len(by_key) > len(words))
    return merged[codes], words


def word_key(word: str) -> str:
    """The same for all ways to save a word: in either case, and a number as 7, 007 or 7.0."""
    if number := re.fullmatch(r"(-?)0*(\d+)(?:[.,](\d*?)0*)?", word):
        return f"{number[1]}{number[2]}.{number[3] or ''}"
    is_genotype = re.fullmatch(r"(?i)(([a-z])\2)+", word)  # Aa is not aa
    return word if is_genotype else folded(word)


def _factorized(cells: np.ndarray) -> tuple[np.ndarray, list[Any]]:
    import pandas

    try:
        codes, distinct = pandas.factorize(cells)
    except TypeError:
        raise DataError("A table's cells must be numbers or words, and some hold lists or arrays.") from None
    return codes, distinct.tolist()
