"""Rows that cannot be used: those with NaN, infinity or missing text, and those that were never written."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from minidl.data import selection
from minidl.data.column import READ_VALUES, Arrays, Column
from minidl.data.netcdf import is_numeral
from minidl.data.parts import TEXT, rows_within
from minidl.errors import DataError
from minidl.text import brief

FEWEST_BLANK_ROWS = 16
LEAST_BLANK_SHARE = 0.1


@dataclass(frozen=True)
class Bad:
    """A mask of the bad rows among some, and what is wrong with the first."""

    mask: np.ndarray
    fault: str

    def error(self) -> DataError:
        return DataError(
            f"{self.fault}. Correct the row or leave it out with rows=. In training and testing, but not in "
            'predicting, a data layer with on_bad_row="skip" passes over such rows.'
        )


def missing(values: np.ndarray) -> np.ndarray:
    """A mask of NaN, of what is infinite as float32, and of missing text."""
    return ~_present(values)


def _present(values: np.ndarray) -> np.ndarray:
    if values.dtype == TEXT:
        return np.not_equal(values, np.array(None))
    return abs(values) <= np.finfo(np.float32).max if values.dtype == np.float64 else np.isfinite(values)


def bad_rows(arrays: Arrays) -> np.ndarray | None:
    """A mask of the rows that have a missing value, or None if there is none."""
    masks = [
        ~present.reshape(len(present), -1).all(axis=1)
        for values in arrays.values()
        if values.dtype.kind in "fO" and not (present := _present(values)).all()
    ]
    return np.any(masks, axis=0) if masks else None


def described(columns: Mapping[str, Column], raw: Arrays, numbers: np.ndarray, mask: np.ndarray) -> Bad:
    """`numbers` are the places in the source of the rows `raw`, of which those in `mask` have a missing value."""
    index = int(mask.argmax())
    top = next(top for top, values in raw.items() if missing(values[index : index + 1]).any())
    column, row = columns[top], raw[top][index : index + 1]
    place = tuple(np.argwhere(missing(row))[0].tolist())
    if row.dtype == TEXT:
        found = "a missing value"
    elif np.isnan(row[place]):
        found = "NaN (or a fill value, which decode=True reads as missing)" if column.is_decoded else "NaN"
    else:
        found = "infinity (or a value too large for float32)"
    at = f" at index {place[1:]}" if place[1:] else ""
    named = f", in the column {brief(column.names[place[1]])}" if column.names and len(place) == 2 else ""
    return Bad(mask, f"{column.where(numbers[index])} holds {found}{at}{named}")


def text_error(column: Column, row: np.ndarray, place: str) -> DataError:
    """One column of words makes text of a whole table, so look for that one."""
    index = next((index for index, text in enumerate(row) if not is_numeral(text)), 0)
    named = (
        f" in the column {brief(column.names[index])}" if len(column.names or ()) == len(row) and column.names else ""
    )
    return DataError(f"{place} holds the text {brief(row[index])}{named}. Only class labels can be text.")


def refuse_unwritten(column: Column, rows: selection.Rows) -> None:
    """Raise if any of `rows` has no storage behind it."""
    gaps = [(part, start, gap) for part, start, _ in column.extents() for gap in part.unwritten]
    rows = selection.ascending(rows) if gaps else rows
    for part, start, gap in gaps:
        if not len(selection.between(rows, start + gap.start, start + gap.stop)):
            continue
        example = ""
        if start + gap.stop == len(column) and gap.start:
            # The last chunk may be only partly filled; but a label of 0 is no sign of that.
            written = range(start, start + gap.start)
            end = _end_of_data([column], written) if column.size > 1 else start
            example = f", such as rows=slice(0, {end if end > start else written.stop})"
        raise DataError(
            f"{part.name}: rows {gap.start} to {gap.stop - 1} were never written, or not in full, and HDF5 would "
            f"make up zeros for them. Write them, or leave them out with rows={example}."
        )


def refuse_blank_ends(columns: Mapping[str, Column]) -> None:
    """Storage that is set aside at once reads as zeros where its writer never got to, and nothing else tells."""
    stored = [column.converted(decode=False) if column.is_decoded else column for column in columns.values()]
    for part, start, stop in stored[0].extents():
        least = max(FEWEST_BLANK_ROWS, math.ceil((stop - start) * LEAST_BLANK_SHARE))
        if part.files and stop - start >= least and stop - (end := _end_of_data(stored, range(start, stop))) >= least:
            example = f", such as rows=slice(0, {end})" if stop == len(stored[0]) and end else ""
            raise DataError(
                f"{part.name}: rows {end - start} to {stop - start - 1} are zero in every top, as rows that were never "
                f"written are. Leave them out with rows={example}; or, if they are meant, say so: rows=slice(None)."
            )


def _end_of_data(columns: list[Column], rows: range) -> int:
    """Where the zeros at the end of these rows begin. Nearly always the last row settles it."""
    stop, count = rows.stop, 1
    while stop > rows.start:
        numbers = np.arange(max(rows.start, stop - count), stop)
        filled = np.zeros(len(numbers), bool)
        for column in columns:
            if not filled[-1]:
                filled |= column.take(numbers).reshape(len(numbers), -1).astype(bool).any(axis=1)
        if filled.any():
            return int(numbers[filled][-1]) + 1
        stop, count = int(numbers[0]), min(16 * count, *(rows_within(READ_VALUES, each.shape) for each in columns))
    return stop
