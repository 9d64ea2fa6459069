"""CSV and TSV files as arrays of data and labels. What cannot be told from the file is asked for, never guessed."""

import codecs
import io
import itertools
import operator
import re
import statistics
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import IO, Any, Literal

import numpy as np

from minidl.arguments import listed
from minidl.data.labels import MOST_VALUES
from minidl.errors import ConfigError, DataError
from minidl.files.arrays import Array, reading, stored
from minidl.files.layout import LABEL_NAMES, Layout, Record, find_layout, folded, records, tidy
from minidl.files.numbers import Numbers, is_missing, is_number

BLOCK_CELLS = 2**17
HEAD_LINES = 200
HEAD_CHARACTERS = 2**18  # but at least a tenth of those lines
LONGEST_LINE = 2**25

Columns = str | int | Sequence[str | int]


@dataclass(frozen=True)
class Options:
    """See `md.pack`."""

    label: Columns | None = None
    drop: Columns = ()
    header: bool | None = None
    skip: int = 0
    delimiter: str | None = None
    decimal: str | None = None
    encoding: str | None = None
    text_labels: bool = False
    on_bad_row: Literal["raise", "skip", "keep"] = "raise"

    def __post_init__(self) -> None:
        for name, holds, expected in [
            ("delimiter", self.delimiter is None or re.fullmatch(r'[^"\r\n]', self.delimiter), "one character"),
            ("decimal", self.decimal in (None, ".", ","), '"." or ","'),
            ("skip", isinstance(self.skip, int) and self.skip >= 0, "a number of lines"),
            ("on_bad_row", self.on_bad_row in ("raise", "skip", "keep"), '"raise", "skip" or "keep"'),
        ]:
            if not holds:
                raise ConfigError(f"{name}={getattr(self, name)!r} must be {expected}.")


class UnknownLabel(DataError):
    """A table that does not show which of its columns holds the labels."""


class Table:
    """Reads the first lines at once, and the rest in `arrays`. `notes` says what was inferred or left out."""

    def __init__(self, stream: Any, origin: str, options: Options) -> None:
        self._origin, self._options = origin, options
        self._text = _decoded(stream, options.encoding)  # it closes the stream when it is dropped
        lines = itertools.islice(_lines(self._text, origin), options.skip, None)
        head, size = [], 0
        for line in lines:
            head.append(line)
            size += len(line)
            if len(head) >= (HEAD_LINES if size < HEAD_CHARACTERS else HEAD_LINES // 10):
                break
        label, drop = listed(options.label), listed(options.drop)
        self._layout = layout = find_layout(
            head, origin, options.skip, options.delimiter, options.header, [*label, *drop]
        )
        above = layout.rows[0][0] - 1
        rest = itertools.chain(head[above - options.skip :], lines)
        self._rows = records(rest, layout.delimiter, origin, above)
        self._numbers = Numbers(options.decimal, layout.delimiter)
        self._classes: dict[str, int] = {}
        self.notes = [f"Passed over the lines above the rows: {str(layout.passed)[1:-1]}."] if layout.passed else []

        dropped, self._labels = set(map(layout.column, drop)), list(map(layout.column, label))
        columns = [k for k in range(len(layout.names)) if k not in dropped and k not in self._labels]
        self._blank = [k for k in columns if not layout.names[k] and not "".join(_column(layout.rows, k)).strip()]
        columns = [k for k in columns if k not in self._blank]
        if 0 in columns and any(layout.names) and not layout.names[0] and len(columns) > 1 and _is_index(layout):
            self.notes.append("Left out column 1, which has no name and only tells the rows apart.")
            columns.remove(0)
        if options.label is None and (len(columns) > 1 or any(layout.names[k] == "label" for k in columns)):
            self._labels = [_label_column(layout, columns)]
            if layout.names[self._labels[0]] != "label":
                self.notes.append(f"Took {layout.title(self._labels[0])} for the labels. To choose, give --label.")
        self._data = [k for k in columns if k not in self._labels]
        self.notes += [
            f"The data include {layout.title(k)}. If it only tells the rows apart, give --drop {k + 1}."
            for k in self._data
            if folded(layout.names[k]) in ("id", "index", "unnamed: 0")
        ]
        if not self._data and not self._labels:
            raise ConfigError(f"No column of {origin} is left to pack.")
        self._is_text = len(self._labels) == 1 and (options.text_labels or self._holds_text(self._labels[0]))

    def arrays(self, scratch: Callable[[], IO[bytes]], advance: Callable[[], None]) -> dict[str, Array]:
        """The row count and the labels' type are known only at the end, so the values wait in scratch files."""
        data, labels, count, whole = scratch(), scratch(), 0, True
        bad_lines: list[int] = []  # only the first
        bad_count, counts, ends = 0, Counter[float](), dict[int, float]()  # the classes of the first and last line
        while rows := list(itertools.islice(self._rows, max(1, BLOCK_CELLS // len(self._layout.names)))):
            x, y, bad = self._parsed(rows)
            if bad.any():
                bad_lines, bad_count = bad_lines or [rows[bad.argmax()][0]], bad_count + int(bad.sum())
            if self._is_text:
                counts.update(y[:, 0].tolist())
                ends = {**dict([*ends.items(), (rows[0][0], y[0, 0])][:1]), rows[-1][0]: y[-1, 0]}
            if self._options.on_bad_row == "skip":
                x, y = x[~bad], y[~bad]
            data.write(x.tobytes())
            labels.write(y.tobytes())
            count, whole = count + len(x), whole and bool(((y == y.round()) & (np.abs(y) < 2**53)).all())
            advance()
        if bad_count:
            verb = "Left out" if self._options.on_bad_row == "skip" else "Kept"
            self.notes.append(f"{verb} the rows with missing values: {bad_count:,}, from line {bad_lines[0]} on.")
        self._note_odd_classes(counts, ends)
        data.seek(0)
        labels.seek(0)

        found = {"data": stored(data, self._origin, (count, len(self._data)), np.dtype(np.float32))}
        y_shape = (count,) if len(self._labels) == 1 else (count, len(self._labels))
        label, classes = stored(labels, self._origin, y_shape, np.dtype(float)), np.array([*self._classes], "T")
        if self._is_text:
            found["label"] = replace(label, dtype=classes.dtype, blocks=(classes[y.astype(int)] for y in label.blocks))
        else:
            found["label"] = replace(label, dtype=np.dtype(np.int64 if whole else np.float32))
        return {name: array for name, array in found.items() if 0 not in array.shape[1:]}

    def _parsed(self, rows: list[Record]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The data, the labels (text as its index in `_classes`), and a mask of the bad rows."""
        width, columns = len(self._layout.names), self._data + ([] if self._is_text else self._labels)
        for line, cells in rows:
            if len(cells) != width and (len(cells) < width or "".join(cells[width:]).strip()):
                raise DataError(
                    f"{self._origin}, line {line} has {len(cells)} cells, but the table has {width} columns, split at "
                    f"{self._layout.delimiter!r}. It begins {[cell[:20] for cell in cells[:3]]}. Mend or delete it."
                )
        for k, (line, cells) in itertools.product(self._blank, rows):
            if cells[k].strip():
                raise DataError(f"{self._at(line, k, cells)}, but is empty in the first rows. Give --drop {k + 1}.")

        def where(index: int) -> str:
            line, cells = rows[index // len(columns)]
            return self._at(line, columns[index % len(columns)], cells)

        def fix(index: int) -> str:
            line, k = rows[index // len(columns)][0], columns[index % len(columns)]
            if line == self._layout.rows[0][0] and not any(self._layout.names):
                return f"If the line is a header, give --header. To leave out the column, give --drop {k + 1}."
            return "Mend it, delete the line, or give " + (
                "--text-labels." if k in self._labels else f"--drop {k + 1}."
            )

        picked = map(operator.itemgetter(*columns), (cells for _, cells in rows)) if columns else iter(())
        flat = list(itertools.chain.from_iterable(picked) if len(columns) > 1 else picked)
        values = self._numbers.parse(flat, where, fix).reshape(len(rows), len(columns))
        unfit = ~(np.abs(values) <= np.finfo(np.float32).max)
        if unfit.any() and self._options.on_bad_row == "raise":
            raise DataError(
                f"{where(int(unfit.argmax()))}: the value is missing, or beyond float32. Mend it, or give "
                "--on-bad-row skip to leave out such rows, or --on-bad-row keep to store NaN."
            )
        values[unfit] = np.nan
        x, y = np.split(values, [len(self._data)], axis=1)
        if self._is_text:
            y = np.array([[self._class(line, cells)] for line, cells in rows], float)
        return x.astype(np.float32), y, unfit.any(axis=1) | np.isnan(y).any(axis=1)

    def _class(self, line: int, cells: list[str]) -> float:
        k = self._labels[0]
        if (name := tidy(cells[k])) in self._classes:
            return self._classes[name]
        at, as_text = self._at(line, k, cells), self._options.text_labels
        if not name or (is_missing(name) and not as_text):
            if self._options.on_bad_row == "skip":
                return np.nan
            fix = ", or --text-labels if that is a class" if name else ""
            raise DataError(f"{at}: the label is missing. Give --on-bad-row skip to leave out such rows{fix}.")
        if any("\udc80" <= each <= "\udcff" for each in name):
            western = name.encode(errors="surrogateescape").decode("cp1252", "replace")[:60]
            raise DataError(
                f"{self._origin}, line {line} has a label that is not {self._options.encoding or 'UTF-8'}. Name the "
                f"file's encoding: with --encoding cp1252 (Western Windows), it reads {western!r}."
            )
        if "\n" in name and name.count(self._layout.delimiter) >= max(1, len(cells) - 1):
            raise DataError(f"{at}, which takes in the lines below. Close the quote.")
        if len(self._classes) >= MOST_VALUES:
            raise DataError(f"{at}, after {MOST_VALUES:,} other labels. Those are no classes: give another --label.")
        return self._classes.setdefault(name, len(self._classes))

    def _holds_text(self, column: int) -> bool:
        """Where numbers are the majority, a word among them is a mistake to report, not a class."""
        cells = self._layout.cells(column)
        return 2 * sum(map(is_number, cells)) < len(cells)

    def _note_odd_classes(self, counts: Counter[float], ends: dict[int, float]) -> None:
        names, spellings = list(self._classes), dict[str, str]()
        alike = [(other, name) for name in names if (other := spellings.setdefault(folded(name), name)) != name]
        self.notes += [f"The labels {a!r} and {b!r} look alike, and stay two classes." for a, b in alike[:5]]
        self.notes += [
            f"Only line {line} has the label {names[int(index)]!r}. If it is a header or a total, delete it."
            for line, index in ends.items()
            if index == index and counts[index] == 1 and statistics.median_high(counts.values()) > 1
        ]

    def _at(self, line: int, column: int, cells: list[str]) -> str:
        return f"{self._origin}, line {line}, {self._layout.title(column)} holds {cells[column][:60]!r}"


def _decoded(stream: Any, encoding: str | None) -> IO[str]:
    """Bytes that do not decode are kept as they are: they matter only if they are in a label."""
    marked = stream.peek(2).startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        return io.TextIOWrapper(stream, encoding or ("utf-16" if marked else "utf-8"), "surrogateescape")
    except LookupError:
        raise ConfigError(f"{encoding!r} is not an encoding. Try utf-8, cp1252 or utf-16.") from None


def _lines(text: IO[str], origin: str) -> Iterator[str]:
    with reading(origin):
        line = text.readline(LONGEST_LINE).removeprefix("\ufeff")
        if line.startswith(("\udc89HDF", "MATLAB 7.3")):
            raise DataError(f"{origin} is not a table but HDF5, which needs no packing.")
        if "\0" in line.rstrip("\0\n") or "\0\0" in line or line.startswith("MATLAB "):
            raise DataError(
                f"{origin} is not a table of text, an .npy, an .npz or an IDX file. "
                "For UTF-16 without a byte-order mark, give --encoding utf-16-le."
            )
        while line:
            if len(line) == LONGEST_LINE:
                raise DataError(f"{origin} has a line of over {LONGEST_LINE:,} characters. Save such rows as .npy.")
            yield line
            line = text.readline(LONGEST_LINE)


def _label_column(layout: Layout, columns: list[int]) -> int:
    def is_classes(k: int, fits: Callable[[str], object]) -> bool:
        cells = layout.cells(k)
        return all(map(fits, cells)) and 0 < len(set(cells)) <= max(5, 0.9 * len(cells))

    def is_word(cell: str) -> bool:  # not a date, nor a number with a unit
        return not is_number(cell) and not cell.strip()[:1].isdigit()

    def is_whole(cell: str) -> object:
        return re.fullmatch(r"[-+]?\d+([.,]0*)?(e\+0+)?|[-+]?\d\.\d0*e\+01", cell.strip())

    named = [k for k in columns if folded(layout.names[k]) in LABEL_NAMES]
    found = named or [k for k in columns if is_classes(k, is_word)]
    if not found and not any(layout.names) and layout.delimiter in "\t ":  # as in the UCR archive
        found = [k for k in columns if is_classes(k, is_whole)]
        found = found if found == [0] else []
    if len(found) == 1:
        return found[0]
    titles = ", ".join(layout.title(k) for k in found[:5] or [columns[0], columns[-1]])
    raise UnknownLabel(
        f"{layout.origin} does not show which of its {len(columns):,} columns holds the labels ({titles}, or another). "
        "Give --label with its name, its number, first or last; or --no-label."
    )


def _is_index(layout: Layout) -> bool:
    cells = layout.cells(0)
    return len(set(cells)) == len(cells) and all(cell.strip().isdigit() or not is_number(cell) for cell in cells)


def _column(rows: list[Record], column: int) -> Iterator[str]:
    return (cells[column] for _, cells in rows if column < len(cells))
