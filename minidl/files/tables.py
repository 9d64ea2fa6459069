"""Opens a table in any of its formats."""

import re
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import h5py

from minidl.data.storage import kinds
from minidl.data.storage.opening import opened, reading
from minidl.data.tables.encoding import Input
from minidl.errors import DataError
from minidl.files import frames, sheets
from minidl.files.delimited import read_text
from minidl.files.table import Inputs, Options, Table
from minidl.text import shown

TABLE_SUFFIXES = {".csv", ".tsv", ".tab", ".arff", ".ts", *sheets.EXCEL_SUFFIXES, *sheets.PARQUET_SUFFIXES}
TABLE_SUFFIXES |= {".xls", ".ods"}  # to say which forms are read instead


def is_table(path: Path) -> bool:
    """By its name, since a text file may also be a list of HDF5 files."""
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    return suffix in TABLE_SUFFIXES and not h5py.is_hdf5(path)


def open_table(path: Path, stream: Any, stack: ExitStack, options: Options, inputs: Inputs | None = None) -> Table:
    """`stream` has the file's bytes. The table can be read until `stack` closes."""
    origin, kind = shown(path), kinds.kind_of(path) if path.is_file() else None  # a pipe can be read only once
    if kind == kinds.HDF5:
        stack.callback((hdf5 := ExitStack()).close)  # an error in writing must not be blamed on this file
        with reading(origin):
            table = frames.read_table(hdf5.enter_context(opened(path)), origin, options.key)
    elif kind == kinds.PARQUET:
        table = sheets.read_parquet(path, origin, stack)
    elif kind and path.suffix.lower() in sheets.EXCEL_SUFFIXES:
        table = sheets.read_excel(path, origin, options, inputs)
    else:
        _refuse_other(kind, stream, origin)
        table = read_text(stream, origin, options, inputs)
    return _named_as(table, inputs) if inputs and inputs.names else table


def names_by_place(width: int) -> list[str]:
    """Those by which a net remembers the columns of a table with no header."""
    return [f"column {k + 1} of {width}" for k in range(width)]


def _named_as(table: Table, inputs: Inputs) -> Table:
    """For a net whose table had no header, a table has the same columns, with or without the labels."""
    if not (found := re.fullmatch(r"column \d+ of (\d{1,8})", Input.named(inputs.names[0], ()).column)):
        return table
    width, has = int(found[1]), len(table.names)
    if has not in (width, width - len(inputs.labels)):
        raise DataError(
            f"{table.origin} has {has:,} columns. The net's table had {width:,} and no header, so this one needs the "
            "same in the same order, with or without the labels."
        )
    return replace(table, names=[name for name in names_by_place(width) if has == width or name not in inputs.labels])


def _refuse_other(kind: str | None, stream: Any, origin: str) -> None:
    """A table may begin as another kind of file does, with a column named PAR1, say. But it is text."""
    is_binary = kind == kinds.ZIP or re.search(rb"[\0-\x08\x0e-\x1a]", stream.peek(2**12))
    if kind == kinds.GIT_LFS or (is_binary and kind not in (None, kinds.TABLE, kinds.GZIP)):
        fix = "Fetch the data with `git lfs pull`" if kind == kinds.GIT_LFS else "Save its values in one of those forms"
        kind = "a zip archive with no NumPy arrays" if kind == kinds.ZIP else kind
        formats = "CSV, TSV, .xlsx, Parquet, .arff, .ts, .npy, .npz and IDX"
        raise DataError(f"{origin} is {kind}. pack reads {formats}. {fix}.")
