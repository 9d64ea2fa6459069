"""Which rows of a packed source train a net, and which test it."""

import re
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from minidl.data import from_hdf5, ragged
from minidl.data.storage.column import Column
from minidl.data.storage.files import find_files
from minidl.data.storage.opening import opened
from minidl.data.tables import splitting
from minidl.data.tables.encoding import Input, read_words
from minidl.data.tables.features import INDIVIDUAL, INDIVIDUALS
from minidl.errors import ConfigError, DataError
from minidl.files import arrays
from minidl.files.folders import is_packed_folder
from minidl.files.table import Options
from minidl.files.tables import is_table, open_table
from minidl.text import brief

SHARE = 0.2
_IN_PATH = rf"(?i)(?<![a-z])(?:{INDIVIDUALS}|sub)[ _-]?\d+"  # patient07, sub-07


class Rows(NamedTuple):
    train: np.ndarray
    test: np.ndarray
    groups: np.ndarray  # a code for each test row. Without groups, only copies share one.
    notes: list[str]


def divided(
    data: Column, rows: np.ndarray, strata: np.ndarray | None, groups: np.ndarray | None, share: float, seed: int
) -> Rows:
    """`strata` has a code for each of `rows`, and `groups` for all. No test row is a copy of a training row."""
    copies = splitting.copies(row for block in arrays.column_blocks(data) for row in ragged.rows_of(block))[rows]
    units = np.unique(copies if groups is None else groups[rows], return_inverse=True)[1]
    held = splitting.held_out(share, len(rows), strata, units, seed) if share else np.zeros(len(rows), bool)
    tested, notes = held & ~np.isin(copies, copies[~held]), []
    if groups is None and (count := len(rows) - units.max() - 1):
        notes.append(f"Rows that are copies of others stay on the same side of the split: {count:,}.")
    if count := (held & ~tested).sum():
        notes.append(f"Held-out rows that are copies of training rows are not scored: {count:,}.")
    return Rows(rows[~held], rows[tested], units[tested], notes)


def read_groups(source: Any, group: str | None, notes: list[str]) -> np.ndarray | None:
    """A code for each row of an HDF5 source, from a dataset, or from a pattern in the paths of a packed folder.

    With no `group`, a patient or the like that repeats is taken, since the score would else be too good.
    """
    with opened(find_files(source)[0]) as file:
        names = [*file]
    has_paths = is_packed_folder(source)
    if group is not None:
        return _codes(source, "file", group) if has_paths and group not in names else _codes(source, group)
    found = [("file", _IN_PATH)] if has_paths else [(name, None) for name in names if INDIVIDUAL.fullmatch(name)]
    for name, pattern in found:
        with suppress(DataError):
            if 1 < (count := (codes := _codes(source, name, pattern)).max() + 1) < len(codes):
                what = f"the {count:,} individuals in the files' paths" if pattern else f"dataset {brief(name)}"
                notes.append(f"Took {what} for the groups, since they repeat. To choose, give --group.")
                return codes
    return None


def individual_in(
    path: Path, options: Mapping[str, Any], used: Mapping[str, Sequence[str]], notes: list[str]
) -> str | None:
    """A table's column of patients or the like, unless it is among the columns that a net has `used`."""
    if not (path.is_file() and is_table(path)):
        return None
    with ExitStack() as stack, suppress(DataError):  # packing reports what is wrong with the file
        names = open_table(path, arrays.opened(path, stack)[0], stack, Options(**options)).names
        taken = {Input.named(name, names).column for each in used.values() for name in each}
        for name in (name for name in names if INDIVIDUAL.fullmatch(name) and name not in taken):
            notes.append(f"Took column {brief(name)} for the groups. To choose, give --group.")
            return name
    return None


def _codes(source: Any, dataset: str, pattern: str | None = None) -> np.ndarray:
    """The codes of a dataset's values; or of what `pattern` finds in each, as in the names of files."""
    column = from_hdf5(source, ["group"], {"group": dataset}).columns["group"].widened()
    if column.size != 1:
        raise DataError(f"{column.parts[0].name} has rows of the shape {column.shape}, and a group is one value.")
    cells = np.concatenate([*arrays.column_blocks(column)]).ravel()
    if pattern is not None:
        try:
            matches = [re.search(pattern, name) for name in cells]
        except re.error as error:
            raise ConfigError(
                f"For a folder, --group is a regular expression, and {brief(pattern)} is not: {error}."
            ) from None
        if None in matches:
            raise DataError(
                f"For a folder, --group finds each file's group in its path, as 'patient\\d+' would. {brief(pattern)} "
                f"finds nothing in {brief(cells[matches.index(None)])}."
            )
        cells = np.array([match[match.lastindex or 0] for match in matches if match], object)
    if (codes := read_words(cells)[0]).min() < 0:
        raise DataError(f"Row {codes.argmin()}, counted from 0, has no group. Fill it in, or delete the row.")
    return codes
