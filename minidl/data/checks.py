"""Rows that cannot be used: those with NaN or infinity, and those that were never written."""

from collections.abc import Mapping

import numpy as np

from minidl.data import selection
from minidl.data.column import READ_VALUES, Arrays, Column
from minidl.data.parts import rows_within
from minidl.errors import DataError


def bad_rows(columns: Mapping[str, Column], raw: Arrays) -> np.ndarray | None:
    """A mask of the rows that hold NaN or infinity, or None if there is none."""
    masks = [
        ~finite.reshape(len(finite), -1).all(axis=1)
        for top, values in raw.items()
        if not columns[top].is_finite and not (finite := np.isfinite(values)).all()
    ]
    return np.any(masks, axis=0) if masks else None


def first_fault(columns: Mapping[str, Column], raw: Arrays, numbers: np.ndarray, bad: np.ndarray) -> str:
    """Where the first bad row is stored, and what is wrong with it. `numbers` are the rows' places in the source."""
    index = int(bad.argmax())
    rows = {top: values[index] for top, values in raw.items() if values.dtype.kind == "f"}
    top = next(top for top, row in rows.items() if not np.isfinite(row).all())
    place = tuple(np.argwhere(~np.isfinite(rows[top]))[0].tolist())
    found = "NaN" if np.isnan(rows[top][place]) else "infinity (or a value too large for float32)"
    return f"{columns[top].where(numbers[index])} holds {found}" + (f" at index {place}" if place else "")


def bad_row_error(fault: str) -> DataError:
    return DataError(
        f"{fault}. Mend the row or leave it out with rows=. In training and testing, but not in predicting, "
        'a data layer with on_bad_row="skip" passes over such rows.'
    )


def refuse_unwritten(column: Column, rows: selection.Rows) -> None:
    """Raise if any of the ascending `rows` was never written."""
    for part, start in zip(column.parts, column.starts.tolist(), strict=False):
        for gap in part.unwritten():
            if not len(selection.between(rows, start + gap.start, start + gap.stop)):
                continue
            example = ""
            if start + gap.stop == len(column) and gap.start:
                example = f", such as rows=slice(0, {_end_of_data(column, start + gap.start)})"
            raise DataError(
                f"{part.name}: rows {gap.start} to {gap.stop - 1} were never written, or not in full, and HDF5 would "
                f"make up zeros for them. Write them, or leave them out with rows={example}."
            )


def _end_of_data(column: Column, stop: int) -> int:
    """The last chunk that was written may be only partly filled, so pass back over rows of zeros."""
    if column.size == 1:  # a label of 0 is no sign of anything
        return stop
    rows = np.arange(max(0, stop - rows_within(READ_VALUES, column.shape)), stop)
    filled = rows[column.take(rows).reshape(len(rows), -1).any(axis=1)]
    return int(filled[-1]) + 1 if len(filled) else stop
