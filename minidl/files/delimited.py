"""Tables of text: CSV and its kin, ARFF and sktime's .ts. pandas cuts the lines and parses the numbers."""

import codecs
import functools
import io
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from minidl.data.tables.cells import MISSING, Numbers, shown_mark
from minidl.data.tables.encoding import Input
from minidl.errors import ConfigError, DataError
from minidl.files import table, tagged
from minidl.files.arrays import reading
from minidl.files.layout import find_layout, joined, records
from minidl.files.table import Block, Inputs, Options, Table
from minidl.text import brief

HEAD_LINES = 200
HEAD_CHARACTERS = 2**18  # but at least a tenth of those lines
LONGEST_LINE = 2**25
MOST_COMMENTS = 10_000

Lines = Iterator[tuple[int, str]]  # each with its number


def read_text(stream: Any, origin: str, options: Options, inputs: Inputs | None) -> Table:
    lines: Lines = itertools.islice(_lines(stream, origin, options.encoding), options.skip, None)
    start = []
    for number, line in itertools.islice(lines, MOST_COMMENTS):
        start.append((number, line))
        if not tagged.is_comment(line):
            break
    lines = itertools.chain(start, lines)
    if start and (reader := tagged.reader_for(start[-1][1])):
        if isinstance(contents := reader(((number, line.strip()) for number, line in lines), origin), Table):
            return contents
        names, lines = contents
        return _table(lines, origin, names, ",", Numbers("."), usual_label=len(names) - 1)

    head = _head(lines)
    expected = [Input.named(name, ()).column for name in inputs.names] if inputs else []
    layout = find_layout([line for _, line in head], origin, options, expected)
    lines = itertools.chain(head[layout.first_line - 1 - options.skip :], lines)
    if layout.delimiter == " ":
        lines = ((number, " ".join(line.split())) for number, line in lines)
    notes = [f"Passed over the lines above the rows: {str(layout.passed)[1:-1]}."] if layout.passed else []
    usual_label = 0 if layout.delimiter in "\t " and not any(layout.names) else None  # as in the UCR archive
    numbers = Numbers(options.decimal, layout.delimiter)
    return _table(lines, origin, layout.names, layout.delimiter, numbers, notes=notes, usual_label=usual_label)


def _table(lines: Lines, origin: str, names: list[str], delimiter: str, numbers: Numbers, **facts: Any) -> Table:
    rows = _rows(lines, origin, delimiter, len(names))
    if not (head := _head(rows)):
        raise DataError(f"{origin} holds a header, but no rows.")
    cells = [cells for _, cells in records((text for _, text in head), delimiter, origin, head[0][0] - 1)]

    def blocks(as_numbers: list[int], as_text: list[int]) -> Iterator[Block]:
        numbers.mark = numbers.mark or shown_mark(row[k] for row in cells for k in as_numbers)
        rest = itertools.chain(head, rows)
        while block := list(itertools.islice(rest, max(1, table.BLOCK_CELLS // len(names)))):
            places, texts = zip(*block, strict=True)
            try:
                values = _numbers(texts, delimiter, len(names), as_numbers, numbers.mark)
                yield Block(np.array(places), values, _text(texts, delimiter, len(names), as_text))
            except ValueError:
                raise DataError(f"{origin}: a quote is left open in lines {places[0]} to {places[-1]}.") from None

    return Table(origin, names, cells, blocks, numbers, **facts)


def _numbers(rows: Sequence[str], delimiter: str, width: int, columns: list[int], mark: str | None) -> np.ndarray:
    """pandas takes long to start each column, so all cells are read as one, with the delimiter as its line end."""
    if not columns:
        return np.empty((len(rows), 0))
    wanted, order = np.unique(columns, return_inverse=True)
    others = np.flatnonzero(np.tile(~np.isin(range(width), wanted), len(rows))).tolist()
    # Until a number has shown the decimal mark, those that have one are left as text.
    options = {"sep": "\0", "names": [0], "skiprows": others, "decimal": mark or "\1", "na_values": MISSING}
    cells = _read_csv(rows, delimiter, "lineterminator", options)[0]
    return cells.to_numpy(float if cells.dtype.kind in "iuf" else object).reshape(len(rows), len(wanted))[:, order]


def _text(rows: Sequence[str], delimiter: str, width: int, columns: list[int]) -> np.ndarray:
    if not columns:
        return np.empty((len(rows), 0), object)
    options = {"names": range(width), "usecols": {*columns}, "dtype": object, "na_filter": False}
    cells = _read_csv(rows, delimiter, "sep", options)[columns]
    return cells.to_numpy(copy=True).reshape(len(rows), len(columns))


def _read_csv(rows: Sequence[str], delimiter: str, role: str, options: dict[str, Any]) -> Any:
    """`role` is the argument of `read_csv` that the delimiter is."""
    import pandas

    end = "\n" if role == "sep" else delimiter
    text, cut_at = end.join(rows) + end, delimiter if delimiter.isascii() else "\x1f"  # pandas cuts at one byte
    return pandas.read_csv(
        io.BytesIO(text.replace(delimiter, cut_at).encode()),
        header=None,
        skipinitialspace=delimiter != " ",
        skip_blank_lines=False,
        keep_default_na=False,
        low_memory=False,
        **options | {role: cut_at},
    )


def _lines(stream: Any, origin: str, encoding: str | None) -> Lines:
    """Unless the encoding is given, bytes that do not decode are escaped: they matter only in a label."""
    marked = stream.peek(2).startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = io.TextIOWrapper(
            stream, encoding or ("utf-16" if marked else "utf-8"), "strict" if encoding else "backslashreplace"
        )
    except LookupError:
        raise ConfigError(f"{brief(encoding)} is not an encoding. Try utf-8, cp1252 or utf-16.") from None
    with text, reading(origin):
        try:
            for number, line in enumerate(iter(functools.partial(text.readline, LONGEST_LINE), ""), start=1):
                if len(line) == LONGEST_LINE:
                    raise DataError(f"{origin} has a line of over {LONGEST_LINE:,} characters. Save such rows as .npy.")
                if "\0" in line and (number == 1 or "\0" in (line := line.rstrip("\0\n"))):  # or it is padding
                    raise DataError(
                        f"{origin} is not text, since line {number} has a zero byte. pack reads tables, .npy, .npz and "
                        "IDX. For UTF-16 without a byte-order mark, give --encoding utf-16-le."
                    )
                yield number, line.removeprefix("\ufeff")
        except UnicodeError as error:
            raise DataError(f"{origin} is not {text.encoding}: {brief(str(error))}. Give another --encoding.") from None


def _head(lines: Lines) -> list[tuple[int, str]]:
    head, size = [], 0
    for number, line in lines:
        head.append((number, line))
        size += len(line)
        if len(head) >= (HEAD_LINES if size < HEAD_CHARACTERS else HEAD_LINES // 10):
            break
    return head


def _rows(lines: Lines, origin: str, delimiter: str, width: int) -> Lines:
    """Each row that is not blank, with just `width` cells. pandas would fill a short row and cut a long one."""
    blank = f'{delimiter} \t\n\u00a0"'

    def following() -> Iterator[str]:
        yield from (line for _, line in lines)
        raise DataError(f"{origin}, line {number} opens a quote that takes in the lines below. Close the quote.")

    for number, line in lines:
        if not line.strip(blank).strip() and line.count('"') % 2 == 0:
            continue
        if line.count(delimiter) != width - 1 or ('"' in line and (line.count('"') % 2 or ' "' in line)):
            _, cells = next(records(itertools.chain([line], following()), delimiter, origin, number - 1))
            if len(cells) < width or "".join(cells[width:]).strip():
                raise DataError(
                    f"{origin}, line {number} has {len(cells)} cells, but the table has {width} columns, split at "
                    f"{delimiter!r}. It begins {[cell[:20] for cell in cells[:3]]}. Fix or delete it."
                )
            line = joined(cells[:width], delimiter)
        yield number, line.removesuffix("\n")
