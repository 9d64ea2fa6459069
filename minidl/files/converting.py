"""A table's rows as arrays of data and labels. Their number and types show only at the end, so they wait on disk."""

from collections.abc import Callable, Iterator
from typing import IO, Any

import numpy as np

from minidl.data.labels import MOST_VALUES
from minidl.errors import DataError
from minidl.files.arrays import Array
from minidl.files.cells import is_missing, is_number
from minidl.files.columns import choose_columns
from minidl.files.labels import Labels
from minidl.files.table import Inputs, Options, Table
from minidl.text import brief

TOLERANCE = 1e-4  # the part of a column's range by which float32 may move a value


def table_arrays(
    table: Table,
    options: Options,
    inputs: Inputs | None,
    scratch: Callable[[], IO[bytes]],
    advance: Callable[[], None],
    notes: list[str],
) -> dict[str, Array]:
    """Adds to `notes` what was inferred or left out."""
    roles = choose_columns(table, options, inputs)
    labels, ids = Labels(table, roles.labels, options), _Ids(roles.ids)
    notes += [*table.notes, *roles.notes]
    data, targets, codes = _Spill(scratch()), _Spill(scratch()), _Spill(scratch())
    columns, whole, largest, bad_count, first_bad = roles.data + roles.labels, True, 0.0, 0, None
    is_numeric = ~np.isin(columns, roles.ids + roles.labels * labels.is_text)
    as_numbers, as_text = np.compress(is_numeric, columns).tolist(), roles.labels + roles.ids + roles.empty
    for places, numbers, text in table.blocks(as_numbers, as_text):
        values = np.zeros((len(places), len(columns)))  # a word counts as 0, and what is missing as NaN
        values[:, is_numeric] = _parsed(table, places, numbers, as_numbers, roles.labels)
        names, id_cells, empty_cells = np.split(text, np.cumsum([len(roles.labels), len(roles.ids)]), axis=1)
        for row, k in np.argwhere(empty_cells != ""):
            if empty_cells[row, k].strip():
                at = f"{table.at(places[row], roles.empty[k])} holds {brief(empty_cells[row, k])}"
                raise DataError(f"{at}, but is empty in the first rows. Give --drop {roles.empty[k] + 1}.")
        for k, cells in zip(roles.ids, id_cells.T, strict=True):
            values[:, columns.index(k)] = ids.add(k, cells)
        values[~(np.abs(values) <= np.finfo(np.float32).max)] = np.nan
        if not labels.are_too_many:
            names = np.where(np.isnan(values[:, len(roles.data) :]), "", labels.names(names))
            values[:, len(roles.data) :][names == ""] = np.nan
        missing = np.isnan(values) & ~np.isin(columns, ids.left_out())
        if (bad := missing.any(axis=1)).any():
            row, k = np.argwhere(missing)[0]
            if options.on_bad_row == "raise":
                raise _missing(table.at(places[row], columns[k]), labels.is_text and k >= len(roles.data))
            bad_count, first_bad = bad_count + bad.sum(), places[row] if first_bad is None else first_bad
            if options.on_bad_row == "skip":
                values, names, places = values[~bad], names[~bad], places[~bad]
        x, y = np.split(values, [len(roles.data)], axis=1)
        data.add_numbers(x)
        targets.add_numbers(y)
        whole, largest = whole and bool((y == y.round()).all()), np.fmax.reduce(np.abs(y), None, initial=largest)
        if not labels.are_too_many:
            codes.add(labels.encode(names, places))
        advance()
    if bad_count:
        verb = "Left out" if options.on_bad_row == "skip" else "Kept"
        notes.append(f"{verb} the rows with missing values: {bad_count:,}, from {table.unit} {first_bad} on.")
    notes += [f"Left out {table.title(k)}, an ID. To keep it, give --keep {k + 1}." for k in ids.left_out()]

    def array(chosen: list[int], shape: tuple[int, ...], dtype: Any, blocks: Iterator[np.ndarray]) -> Array:
        names = table.unique_names() if any(table.names) and shape else None
        return Array(table.origin, (data.rows, *shape), np.dtype(dtype), blocks, names and [names[k] for k in chosen])

    arrays = {}
    if kept := [index for index, k in enumerate(roles.data) if k not in ids.left_out()]:
        shape = table.shape if table.shape and np.prod(table.shape) == len(kept) else (len(kept),)
        blocks = data.blocks() if len(kept) == len(roles.data) else (x[:, kept] for x in data.blocks())
        arrays["data"] = array([roles.data[index] for index in kept], shape, data.dtype(kept), blocks)
        if arrays["data"].dtype != np.float32:
            coarse = roles.data[next(index for index in kept if data.dtype([index]) != np.float32)]
            notes.append(f"The data are float64, since float32 would blur {table.title(coarse)}. Use md.Standardize.")
    if roles.labels:
        shape, fractions = (len(roles.labels),) * (len(roles.labels) > 1), targets.dtype(slice(None))
        if labels.are_quantities(largest):
            arrays["label"] = array(
                roles.labels, shape, np.int64 if whole and largest < 2**53 else fractions, targets.blocks()
            )
        else:
            by_code = labels.values(fractions, notes)
            arrays["label"] = array(roles.labels, shape, by_code.dtype, (by_code[each] for each in codes.blocks()))
    return arrays


def _parsed(table: Table, places: np.ndarray, values: np.ndarray, columns: list[int], labels: list[int]) -> np.ndarray:
    if values.dtype != object:
        return values
    cells = [str(cell) for cell in values.flat]

    def where(index: int) -> str:
        return f"{table.at(places[index // len(columns)], columns[index % len(columns)])} holds {brief(cells[index])}"

    def fix(index: int) -> str:
        k = columns[index % len(columns)]
        if not any(table.names) and table.label is None and table.head[0][k] == cells[index]:
            return f"If the line is a header, give --header. To leave out the column, give --drop {k + 1}."
        option = "--text-labels" if k in labels else f"--drop {k + 1}"
        return f"Fix it, delete the {table.unit}, or give {option}."

    return table.numbers.parse(cells, where, fix).reshape(values.shape)


def _missing(at: str, is_word: bool) -> DataError:
    fix = "--text-labels if a word such as NA is a class" if is_word else "--on-bad-row keep to store NaN"
    problem = "the label is missing" if is_word else "the value is missing, or beyond float32"
    return DataError(f"{at}: {problem}. Fix it, or give --on-bad-row skip to leave out such rows, or {fix}.")


class _Ids:
    """Columns that begin as IDs do. One of numbers is data after all if a value repeats or is not whole."""

    def __init__(self, columns: list[int]) -> None:
        self.distinct = {k: set[str]() for k in columns}  # each with its first values only, to bound the memory
        self._words = set[int]()

    def add(self, column: int, cells: np.ndarray) -> np.ndarray:
        """Gives the cells as numbers."""
        import pandas

        numbers = pandas.to_numeric(cells, errors="coerce").astype(float)
        if not all(is_number(cell) or is_missing(cell) for cell in cells[np.isnan(numbers)]):
            self._words.add(column)
        if (seen := self.distinct.get(column)) is not None:
            given = cells[~np.isnan(numbers)].tolist()
            if len({*given} - seen) < len(given) or (numbers % 1 > 0).any():
                del self.distinct[column]
            seen.update(given[: MOST_VALUES - len(seen)])
        return numbers

    def left_out(self) -> list[int]:
        return sorted(self.distinct.keys() | self._words)


class _Spill:
    """Blocks of rows in a scratch file."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file, self._count, self.rows = file, 0, 0
        self._least = self._most = self._error = np.array(np.nan)  # of each column

    def add(self, block: np.ndarray) -> None:
        np.lib.format.write_array(self._file, block)
        self._count, self.rows = self._count + 1, self.rows + len(block)

    def add_numbers(self, block: np.ndarray) -> None:
        """As float32, unless the rows so far suggest that a column needs more."""
        rounded = block.astype(np.float32)
        self._least = np.fmin(self._least, np.fmin.reduce(block, initial=np.nan))
        self._most = np.fmax(self._most, np.fmax.reduce(block, initial=np.nan))
        self._error = np.fmax(self._error, np.fmax.reduce(np.abs(block - rounded), initial=0))
        self.add(block if self._is_blurred().any() else rounded)

    def _is_blurred(self) -> np.ndarray:
        return (self._error >= 1) | (self._error > TOLERANCE * (self._most - self._least))

    def dtype(self, columns: Any) -> np.dtype:
        """The type that these columns need. A constant one has nothing to lose."""
        return np.dtype(np.float64 if (self._is_blurred() & (self._most > self._least))[columns].any() else np.float32)

    def blocks(self) -> Iterator[np.ndarray]:
        self._file.seek(0)
        for _ in range(self._count):
            yield np.load(self._file)
