"""A table's rows as arrays of data and labels."""

from collections.abc import Callable, Iterator, Sequence
from typing import IO

import numpy as np

from minidl.data import ragged
from minidl.data.checks import missing
from minidl.data.labels import MOST_VALUES
from minidl.data.tables.cells import is_missing
from minidl.errors import DataError
from minidl.files.arrays import Array
from minidl.files.columns import Roles, choose_columns
from minidl.files.inputs import Feed
from minidl.files.labels import Labels
from minidl.files.spill import Spill
from minidl.files.table import Block, Inputs, Options, Table
from minidl.text import brief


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
    data, labels = Spill(scratch()), Labels(table, roles, options, scratch)
    ids = {k: set[str]() for k in roles.ids}  # those that still are, with their values
    notes += [*table.notes, *roles.notes]
    columns, bad_count, first_bad = roles.data + roles.labels, 0, None
    as_numbers = roles.data if labels.is_text else columns
    is_padded, shapes = table.is_padded(options) and not ids, list[np.ndarray]()
    feed = inputs and Feed(table, roles, options, inputs, scratch)
    for block in (feed or table).blocks(as_numbers, roles.labels + roles.ids + roles.empty):
        values, names = _values(table, block, roles, as_numbers, labels, ids)
        places, absent = block.places, np.isnan(values) & ~np.isin(columns, [*ids])
        rows = values[:, : len(roles.data)]
        if roles.data and (is_padded or block.series):
            rows = ragged.of(map(_unpadded, block.series or rows) if is_padded else block.series)
            gaps = ragged.rows_with(rows, missing)
            absent[:, : len(roles.data)] = gaps[:, None] & (absent[:, : len(roles.data)] | bool(block.series))
        if (bad := absent.any(axis=1)).any():
            row, k = np.argwhere(absent)[0]
            if options.on_bad_row == "raise":
                at = f"{table.origin}, line {places[row]}" if block.series else table.at(places[row], columns[k])
                raise _missing(at, labels.is_text and k >= len(roles.data))
            bad_count, first_bad = bad_count + bad.sum(), places[row] if first_bad is None else first_bad
            if options.on_bad_row == "skip":
                values, rows, names, places = values[~bad], rows[~bad], names[~bad], places[~bad]
        if rows.dtype != ragged.RAGGED:
            data.add_numbers(rows)
        elif len(rows):
            shapes.append(ragged.sizes_of(rows))
            positions = np.concatenate([np.atleast_2d(row).T for row in rows["row"]])
            data.add_numbers(np.where(missing(positions), np.nan, positions))
        labels.add(values[:, len(roles.data) :], names, places)
        advance()
    if bad_count:
        verb = "Left out" if options.on_bad_row == "skip" else "Kept"
        notes.append(f"{verb} the rows with missing values: {bad_count:,}, from {table.unit} {first_bad} on.")
    notes += [f"Left out {table.title(k)}, an ID. To keep it, give --keep {k + 1}." for k in ids]

    def titles(chosen: list[int]) -> Sequence[str] | None:
        return np.array(table.unique_names(), object)[chosen].tolist() if any(table.names) and not inputs else None

    arrays, count = feed.arrays(notes) if feed else {}, labels.rows
    if not count:
        raise DataError(f"{table.origin} has no rows to pack, since all lack a value or the label.")
    if shapes:
        sizes = np.concatenate(shapes)
        dtype = np.dtype(np.float64 if data.needs_float64().any() else np.float32)
        shortest, longest = sizes[:, -1].min(), sizes[:, -1].max()
        shape, varies = (count, *sizes.max(axis=0).tolist()), shortest < longest
        arrays["data"] = Array(
            table.origin, shape, dtype, _series(data, shapes, varies), roles.names, sizes if varies else None
        )
        if is_padded and not inputs:
            notes.append(
                f"Took missing values at a row's end for padding, so the rows are {shortest:,} to {longest:,} long. "
                "If they are gaps, give --no-padded."
            )
    elif (kept := ~np.isin(roles.data, [*ids])).any():
        chosen = np.compress(kept, roles.data).tolist()
        blurred = np.compress(kept & data.needs_float64(), roles.data)
        blocks = data.blocks() if kept.all() else (x[:, kept] for x in data.blocks())
        dtype = np.dtype(np.float64 if blurred.size else np.float32)
        arrays["data"] = Array(table.origin, (count, len(chosen)), dtype, blocks, roles.names or titles(chosen))
        if blurred.size and not inputs:
            notes.append(f"The data are float64, as float32 would blur {table.title(blurred[0])}. Use md.Standardize.")
    if roles.labels:
        named = inputs.labels if inputs and len(inputs.labels) == len(roles.labels) else ()
        several = roles.labels if len(roles.labels) > 1 or named else []  # only a row with an axis has names
        shape = (count, len(several)) if several else (count,)
        arrays["label"] = Array(table.origin, shape, *labels.stored(notes), named or titles(several))
    return arrays


def _unpadded(row: np.ndarray) -> np.ndarray:
    """A row with nothing in it stays as it is, and is bad."""
    present = np.flatnonzero(~np.isnan(np.atleast_2d(row)).all(axis=0))
    return row[..., : present[-1] + 1] if len(present) else row


def _series(data: Spill, shapes: Sequence[np.ndarray], varies: bool) -> Iterator[np.ndarray]:
    for positions, sizes in zip(data.blocks(), shapes, strict=True):
        pieces = np.split(positions, np.cumsum(sizes[:-1, -1]))
        rows = [piece.T.reshape(size) for piece, size in zip(pieces, sizes, strict=True)]
        yield ragged.of(rows) if varies else np.stack(rows)


def _values(
    table: Table, block: Block, roles: Roles, as_numbers: list[int], labels: Labels, ids: dict[int, set[str]]
) -> tuple[np.ndarray, np.ndarray]:
    """The data and labels side by side, with 0 for a word and NaN for what is missing; and the labels as text."""
    names, id_cells, empty_cells = np.split(block.text, np.cumsum([len(roles.labels), len(roles.ids)]), axis=1)
    for row, k in np.argwhere(empty_cells != ""):
        if not is_missing(empty_cells[row, k]):
            at = f"{table.at(block.places[row], roles.empty[k])} holds {brief(empty_cells[row, k])}"
            raise DataError(f"{at}, but is empty in the first rows. Give --drop {roles.empty[k] + 1}.")
    values = np.zeros((len(block.places), len(roles.data + roles.labels)))
    values[:, : len(as_numbers)] = _parsed(table, block.places, block.numbers, as_numbers, roles.labels)
    values[~(np.abs(values) <= np.finfo(np.float32).max)] = np.nan
    for k, cells in zip(roles.ids, id_cells.T, strict=True):
        if k in ids:
            _check_id(ids, k, cells, values[:, roles.data.index(k)])
    targets = values[:, len(roles.data) :]
    names = np.where(np.isnan(targets), "", labels.tidied(names))
    targets[names == ""] = np.nan
    return values, names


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
    fix += "" if is_word else ", or --padded if it pads the end of a shorter row"
    problem = "the label is missing" if is_word else "the value is missing, or beyond float32"
    return DataError(f"{at}: {problem}. Fix it, or give --on-bad-row skip to leave out such rows, or {fix}.")


def _check_id(ids: dict[int, set[str]], column: int, cells: np.ndarray, numbers: np.ndarray) -> None:
    """A column is data after all if a value repeats or is not whole. `ids` keeps only its first values."""
    given = cells[~np.isnan(numbers)].tolist()
    if len({*given} - ids[column]) < len(given) or (numbers % 1 > 0).any():
        del ids[column]
    else:
        ids[column].update(given[: MOST_VALUES - len(ids[column])])
