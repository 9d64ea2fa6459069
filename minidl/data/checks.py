"""Rows that cannot be used: those with NaN, infinity or missing text, and those that were never written."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from minidl.data import ragged, selection
from minidl.data.ragged import RAGGED, Arrays
from minidl.data.storage.column import READ_VALUES, Column
from minidl.data.storage.netcdf import is_numeral
from minidl.data.storage.parts import TEXT, rows_within
from minidl.errors import DataError
from minidl.text import brief

FEWEST_BLANK_ROWS = 16
LEAST_BLANK_SHARE = 0.1
LET_NAN_IN = (
    " To work with gaps, put md.FillMissing first on an input, or give skip_missing=True to all that read a target."
    " If NaN is padding, give sizes=."
)
COMPARED = (
    " The transform compares the NaN, as in x > 0, which would make a number of it. To fill it in, do that first, with "
    "np.nan_to_num or np.isnan."
)


@dataclass(frozen=True)
class Bad:
    """A mask of the bad rows among some, and what is wrong with the first."""

    mask: np.ndarray
    fault: str
    advice: str = ""

    def error(self) -> DataError:
        return DataError(
            f"{self.fault}. Correct the row or leave it out with rows=. In training and testing, but not in "
            'predicting, a data layer with on_bad_row="skip" passes over such rows.' + self.advice
        )


def missing(values: np.ndarray, nan_is_fine: bool = False) -> np.ndarray:
    """A mask of NaN, of what is infinite as float32, and of missing text."""
    if values.dtype == TEXT:
        return np.equal(values, np.array(None))
    if values.dtype.kind != "f":
        return np.zeros(values.shape, bool)
    if values.dtype == np.float64:
        largest = np.finfo(np.float32).max
        return (
            (values > largest) | (values < -largest) if nan_is_fine else ~((values <= largest) & (values >= -largest))
        )
    if nan_is_fine:
        return np.isinf(values)
    return np.logical_not(finite := np.isfinite(values), out=finite)


def bad_rows(arrays: Arrays, with_nan: Collection[str]) -> np.ndarray | None:
    """A mask of the rows that have a missing value or none at all, if there are any. Tops `with_nan` may hold NaN."""
    masks = [ragged.rows_with(values, partial(missing, nan_is_fine=top in with_nan)) for top, values in arrays.items()]
    masks += [np.array([not row.size for row in each["row"]]) for each in arrays.values() if each.dtype == RAGGED]
    masks = [mask for mask in masks if mask.any()]
    return np.any(masks, axis=0) if masks else None


def first_fault(arrays: Arrays, mask: np.ndarray, with_nan: Collection[str]) -> str:
    """The top that makes the first of these rows bad."""
    row = slice(index := int(mask.argmax()), index + 1)
    return next(top for top, values in arrays.items() if bad_rows({top: values[row]}, with_nan) is not None)


def described(
    columns: Mapping[str, Column],
    raw: Arrays,
    numbers: np.ndarray,
    mask: np.ndarray,
    with_nan: Collection[str],
    boxes: Collection[str],
) -> Bad:
    """`numbers` are the places in the source of the rows `raw`, of which those in `mask` are bad.

    Of the tops in `boxes`, they are only a part of each row.
    """
    index, top = int(mask.argmax()), first_fault(raw, mask, with_nan)
    column = columns[top]
    row = raw[top]["row"][index][None] if raw[top].dtype == RAGGED else raw[top][index : index + 1]
    if not row.size:
        return Bad(mask, f"{column.where(numbers[index])} is empty")
    place = tuple(np.argwhere(missing(row, top in with_nan))[0].tolist())
    if row.dtype == TEXT:
        found = "a missing value"
    elif np.isnan(row[place]):
        found = "NaN (or a fill value, which is missing unless decode=False)" if column.is_decoded else "NaN"
    else:
        found = "infinity (or a value too large for float32)"
    at = f" at index {place[1:]}" if place[1:] and top not in boxes else ""
    named = f", in the column {brief(column.names[place[1]])}" if column.names and len(place) == 2 else ""
    return Bad(mask, f"{column.where(numbers[index])} holds {found}{at}{named}", found.startswith("NaN") * LET_NAN_IN)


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
                f"{part.name}: rows {end - start} to {stop - start - 1} are zero in every top, or the fill value, as "
                f"rows that were never written are. Leave them out with rows={example}; or, if they are meant, say so: "
                "rows=slice(None)."
            )


def _is_written(fill: Any, values: np.ndarray) -> np.ndarray:
    return values.astype(bool) if fill == 0 else values != values.dtype.type(fill)


def _end_of_data(columns: list[Column], rows: range) -> int:
    """Where the zeros at the end of these rows begin. Nearly always the last row settles it."""
    stop, count = rows.stop, 1
    while stop > rows.start:
        numbers = np.arange(max(rows.start, stop - count), stop)
        filled = np.zeros(len(numbers), bool)
        for column in columns:
            is_written, axes = partial(_is_written, column.part_at(rows.start).fill), range(len(column.shape))
            if not filled[-1] and column.is_large:
                filled |= [any(is_written(slab).any() for slab in column.slabs(row, axes)) for row in numbers.tolist()]
            elif not filled[-1]:
                filled |= ragged.rows_with(column.take(numbers), is_written)
        if filled.any():
            return int(numbers[filled][-1]) + 1
        stop, count = int(numbers[0]), min(16 * count, *(rows_within(READ_VALUES, each.size) for each in columns))
    return stop
