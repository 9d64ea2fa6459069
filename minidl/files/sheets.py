"""Tables in Excel workbooks and Parquet files."""

import io
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from minidl.data.storage import kinds
from minidl.data.tables.cells import Numbers, tidy
from minidl.errors import ConfigError, DataError, did_you_mean, import_extra
from minidl.files import table
from minidl.files.delimited import HEAD_LINES, read_text
from minidl.files.layout import joined
from minidl.files.table import Block, Inputs, Options, Table
from minidl.text import brief

EXCEL_SUFFIXES, PARQUET_SUFFIXES = (".xlsx", ".xlsm"), (".parquet", ".pq")
_NO_VALUE = re.compile(rb'<c r="(\w+)"(?: s="\d+")?><f>[^<]*</f><v ?(?:/>|></v>)')  # as openpyxl writes a formula
_MERGE = re.compile(rb'<(?:\w+:)?mergeCell ref="([A-Z]+\d+:[A-Z]+\d+)"')


def read_excel(path: Path, origin: str, options: Options, inputs: Inputs | None) -> Table:
    """A sheet is read as the CSV file that it would be saved as, so titles and units are found in the same way."""
    import pandas

    import_extra("openpyxl", "excel")
    with _reading(origin, "a workbook"), pandas.ExcelFile(path, "openpyxl") as file:
        book = pandas.read_excel(file, None, header=None, dtype=object, na_filter=False)
        sheets = {name: sheet for name, sheet in book.items() if sheet.size}
        # pandas gives neither merges nor formulas, and openpyxl only by loading every cell as an object.
        xml = {name: file.book[name]._get_source().read() for name in sheets}
    if not sheets:
        raise DataError(f"{origin} holds no rows.")
    name = options.key or max(sheets, key=lambda each: sheets[each].size)
    if name not in sheets:
        raise ConfigError(f"{origin} has no sheet {brief(name)} with rows. {did_you_mean(name, sheets)}")
    alike = [each for each, sheet in sheets.items() if sheet.shape[1] == sheets[name].shape[1]]
    if options.key is None and len(alike) > 1:
        raise DataError(f"{origin} has tables in the sheets {brief(alike)}. Pick one with --key.")

    def text(cell: Any) -> str:
        return (
            str(cell).replace(".", options.decimal or ".") if isinstance(cell, float) else " ".join(str(cell).split())
        )

    lines = "\n".join(joined(map(text, row)) for row in _unmerged(sheets[name], xml[name]))
    stream, as_saved = io.BufferedReader(io.BytesIO(lines.encode())), replace(options, delimiter=",", encoding=None)
    found = read_text(stream, origin, as_saved, inputs)
    notes = [f"Read the sheet {brief(name)}, the largest. To choose, give --key."] * (
        len(sheets) > 1 and not options.key
    )
    if cell := _NO_VALUE.search(xml[name]):
        notes.append(
            f"Formulas such as that in {cell[1].decode()} have no value yet. Open the file in Excel and save it."
        )
    return replace(found, unit="row", notes=[*notes, *found.notes])


def _unmerged(frame: Any, xml: bytes) -> np.ndarray:
    """A cell that is merged down a column, as a patient's over the visits, is stored only in its first row."""
    from openpyxl.utils import range_boundaries

    cells = frame.to_numpy(object, copy=True)
    for left, top, right, bottom in (range_boundaries(each.decode()) for each in _MERGE.findall(xml)):
        for row in cells[top:bottom] if left == right <= cells.shape[1] else ():
            if not all(isinstance(cell, str) for cell in row):  # or it is a header's second line
                row[left - 1] = cells[top - 1, left - 1]
    return cells


def read_parquet(path: Path, origin: str, stack: ExitStack) -> Table:
    parquet, types = import_extra("pyarrow.parquet", "parquet"), import_extra("pyarrow.types", "parquet")
    with _reading(origin, kinds.PARQUET):
        file = stack.enter_context(parquet.ParquetFile(path))
    fields = [each for each in file.schema_arrow if not re.fullmatch(r"__index_level_\d+__", each.name)]  # pandas' own
    if not fields or not file.metadata.num_rows:
        raise DataError(f"{origin} holds no rows.")
    are_plain = [types.is_integer(each.type) or types.is_floating(each.type) for each in fields]
    are_plain = [plain or types.is_boolean(each.type) for plain, each in zip(are_plain, fields, strict=True)]

    def batches(rows: int) -> Iterator[Any]:
        with _reading(origin, kinds.PARQUET):
            yield from file.iter_batches(rows, columns=[each.name for each in fields])

    def cells(batch: Any, columns: list[int], as_numbers: bool = False) -> np.ndarray:
        as_numbers = as_numbers and all(are_plain[k] for k in columns)
        out = np.empty((len(batch), len(columns)), float if as_numbers else object)
        for index, column in enumerate(map(batch.column, columns)):
            if as_numbers:
                out[:, index] = column.to_numpy(zero_copy_only=False)
            else:
                out[:, index] = ["" if each is None or each != each else str(each) for each in column.to_pylist()]
        return out

    def blocks(as_numbers: list[int], as_text: list[int]) -> Iterator[Block]:
        start = 0
        for batch in batches(max(1, table.BLOCK_CELLS // len(fields))):
            yield Block(
                np.arange(start, start := start + len(batch)), cells(batch, as_numbers, True), cells(batch, as_text)
            )

    head = cells(next(batches(HEAD_LINES)), [*range(len(fields))]).tolist()
    nested = {
        k: "lists. Save each value in a column of its own" for k, f in enumerate(fields) if types.is_nested(f.type)
    }
    return Table(origin, [tidy(each.name) for each in fields], head, blocks, Numbers("."), "row", unreadable=nested)


@contextmanager
def _reading(origin: str, kind: str) -> Iterator[None]:
    try:
        yield
    except MemoryError:
        raise
    except Exception as error:  # the libraries raise whatever a damaged file leads to
        raise DataError(f"{origin} is {kind}, but cannot be read: {brief(str(error))}.") from error
