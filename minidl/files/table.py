"""A table, whatever file it is in, and the options for reading one."""

import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import numpy as np

from minidl.arguments import Checked
from minidl.data.tables.cells import Numbers, folded, is_missing, is_number, tidy
from minidl.errors import ConfigError, DataError, did_you_mean
from minidl.text import brief

BLOCK_CELLS = 2**17
LABEL_NAMES = ("label", "labels", "class", "target")

Columns = str | int | Sequence[str | int]


@dataclass(frozen=True, kw_only=True)
class Options(Checked):
    """See `md.pack`."""

    label: Columns | None = None
    drop: Columns = ()
    keep: Columns = ()
    header: bool | None = None
    skip: int = 0
    delimiter: str | None = None
    decimal: str | None = None
    encoding: str | None = None
    key: str | None = None
    text_labels: bool | None = None
    padded: bool | None = None
    on_bad_row: Literal["raise", "skip", "keep"] = "raise"

    def __post_init__(self) -> None:
        self.require("delimiter", self.delimiter is None or re.fullmatch(r'[^"\r\n]', self.delimiter), "one character")
        self.require_one_of("decimal", None, ".", ",")
        self.require_whole("skip", least=0)
        self.require_one_of("on_bad_row", "raise", "skip", "keep")

    def given(self) -> list[str]:
        defaults = vars(Options())
        return [name for name, value in vars(self).items() if value != defaults[name] and value is not False]

    def __str__(self) -> str:
        return "pack"


@dataclass(frozen=True)
class Inputs:
    """What a net takes from a table: rows of `shape`, from the columns with these `names` if it has any."""

    shape: tuple[int, ...]
    names: Sequence[str]
    labelled: bool
    labels: Sequence[str] = ()  # the names of their columns, if the net has any
    classes: Collection[str] | None = ()  # those that are words, which may be such as NA; None if any word is one
    carried: Sequence[str] = ()  # columns to copy as text, into their `kept_datasets`


def kept_datasets(columns: Sequence[str]) -> dict[str, str]:
    """A column's own name may be no path in HDF5."""
    return {column: f"keep/{k}" for k, column in enumerate(dict.fromkeys(columns))}


class Block(NamedTuple):
    places: np.ndarray  # the number of each line or row
    numbers: np.ndarray  # or objects, if some are not plain numbers
    text: np.ndarray
    series: Sequence[np.ndarray] = ()  # each row's `(channels, time)`, which the first column stands for


@dataclass(frozen=True)
class Table:
    """Columns count from 0. Without a header, their `names` are all empty.

    `blocks(as_numbers, as_text)` gives all rows once, with the cells of those columns.
    """

    origin: str
    names: list[str]
    head: Sequence[Sequence[str]]  # the first rows
    blocks: Callable[[list[int], list[int]], Iterator[Block]]
    numbers: Numbers
    unit: str = "line"
    label: Columns | None = None  # as the format declares it
    text_labels: bool = False  # likewise
    usual_label: int | None = None  # by the format's custom
    unreadable: Mapping[int, str] = field(default_factory=dict)  # what such a column holds
    notes: Sequence[str] = ()

    def column(self, wanted: str | int) -> int:
        """The column with this name or number from 1, or the "first" or "last"."""
        places = {"first": 0, "last": len(self.names) - 1} | {str(k + 1): k for k in range(len(self.names))}
        named = [k for k, name in enumerate(self.names) if name and name == tidy(str(wanted))]
        named = named or [k for k, name in enumerate(self.unique_names()) if name == wanted]
        named = named or [k for k, name in enumerate(self.names) if name and folded(name) == folded(str(wanted))]
        if len(named) > 1:
            raise DataError(f"{self.origin} has {len(named)} columns named {brief(wanted)}. Give the number of one.")
        if named or str(wanted) in places:
            return named[0] if named else places[str(wanted)]
        hint = self.hint(wanted, self.names) if any(self.names) else "It has no header."
        raise ConfigError(
            f"{self.origin} has no column {brief(wanted)}. {hint} "
            f"Columns are also first, last, and 1 to {len(self.names)}."
        )

    def hint(self, wanted: str | int, names: Iterable[str]) -> str:
        """For a column that is not found."""
        is_undecoded = any("\\x" in name for name in self.names)
        return did_you_mean(wanted, filter(None, names)) + " If the file is not UTF-8, give --encoding." * is_undecoded

    def unique_names(self) -> list[str]:
        """The names that `pandas.read_csv` gives, so that a DataFrame of the same file matches."""
        copies: dict[str, int] = {}
        for k, name in enumerate(self.names):
            unique = name or f"Unnamed: {k}"
            while unique in copies:
                copies[unique] += 1
                unique = f"{unique}.{copies[unique]}"
            copies[unique] = 0
        return list(copies)

    def cells(self, column: int) -> list[str]:
        """Those of the first rows that hold something."""
        return [row[column].strip() for row in self.head if not is_missing(row[column])]

    def is_padded(self, options: Options) -> bool:
        """Whether missing values at a row's end are padding. Unless told, only in a table like the UCR archive's."""
        if options.padded is not None or self.usual_label != 0:
            return bool(options.padded)
        count = 1 if options.on_bad_row == "raise" else 2  # one might be the gap that the user speaks of
        return any([cell.strip().lower() for cell in row[-count:]] == ["nan"] * count for row in self.head)

    def holds_words(self, column: int, is_numeric: Callable[[str], object] = is_number) -> bool:
        """Where numbers are the majority, a word among them is a mistake to report."""
        cells = self.cells(column)
        return 2 * sum(bool(is_numeric(cell)) for cell in cells) < len(cells)

    def title(self, column: int) -> str:
        return f"column {brief(self.names[column])}" if self.names[column] else f"column {column + 1}"

    def at(self, place: int, column: int) -> str:
        return f"{self.origin}, {self.unit} {place}, {self.title(column)}"
