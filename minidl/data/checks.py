"""Rows that cannot be used: those with NaN, infinity or missing text, and those that are empty."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import partial

import numpy as np

from minidl.data import ragged
from minidl.data.ragged import RAGGED, Arrays
from minidl.data.storage.column import Column
from minidl.data.storage.netcdf import is_numeral
from minidl.data.storage.parts import TEXT
from minidl.errors import DataError
from minidl.text import brief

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
