"""Rows that an HDF5 dataset claims but does not have. HDF5 reads them as zeros, without a word."""

import math
import os
from collections import Counter
from collections.abc import Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from minidl.data import ragged, selection
from minidl.data.storage.column import READ_VALUES, Column
from minidl.data.storage.opening import opened
from minidl.data.storage.parts import rows_within
from minidl.errors import DataError
from minidl.graph.shapes import ceil_div
from minidl.text import shown

DEEPEST_NESTING = 8
FEWEST_BLANK_ROWS = 16
LEAST_BLANK_SHARE = 0.1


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


def unwritten_rows(dataset: h5py.Dataset) -> tuple[list[range], list[range]]:
    """The ranges with no storage behind them: along the first axis, and along the last."""
    if not dataset.size:
        return [], []
    if dataset.is_virtual:
        if dataset.maxshape != dataset.shape:  # it takes its extent from the sources that exist
            return [], []
        boxes = [box for source in dataset.virtual_sources() if (box := source.vspace.get_select_bounds())]
        first, last = ([range(low[axis], high[axis] + 1) for low, high in boxes] for axis in (0, -1))
        return _gaps(first, dataset.shape[0]), _gaps(last, dataset.shape[-1])
    if dataset.chunks is None:
        if dataset.id.get_storage_size() or dataset.external:
            return [], []
        return [range(dataset.shape[0])], [range(dataset.shape[-1])]
    grid = [ceil_div(size, chunk) for size, chunk in zip(dataset.shape, dataset.chunks, strict=True)]
    if dataset.id.get_num_chunks() >= math.prod(grid):
        return [], []
    corners: list[tuple[int, ...]] = []
    dataset.id.chunk_iter(lambda chunk: corners.append(chunk.chunk_offset))
    return _missing_bands(dataset, corners, grid, 0), _missing_bands(dataset, corners, grid, -1)


def unwritten_within(dataset: h5py.Dataset, holes: list[range], sizes: Any, reverse: bool) -> list[range]:
    """Of the rows in `holes`, those that lack a chunk within their `sizes`. Padding need not be written."""
    order = -1 if reverse else 1
    chunks = np.array(dataset.chunks)
    written = np.zeros(-(-np.array(dataset.shape) // chunks), bool)
    dataset.id.chunk_iter(lambda chunk: written.__setitem__(tuple(chunk.chunk_offset // chunks), True))
    written, (height, *rest) = written.T if reverse else written, chunks[::order]
    lacking = (
        row for hole in holes for row in hole if not written[row // height, *map(slice, -(-sizes[row] // rest))].all()
    )
    return _gaps(_gaps([range(row, row + 1) for row in lacking], len(sizes)), len(sizes))  # which joins neighbours


def _missing_bands(dataset: h5py.Dataset, corners: list[tuple[int, ...]], grid: list[int], axis: int) -> list[range]:
    """A fill value that the writer chose marks a dataset as sparse on purpose: then only its end must be written."""
    size, height = dataset.shape[axis], dataset.chunks[axis]
    chunks_in_band = Counter(corner[axis] for corner in corners)
    if dataset.id.get_create_plist().fill_value_defined() == h5py.h5d.FILL_VALUE_USER_DEFINED:
        return _gaps([range(max(chunks_in_band, default=-height) + height)], size)
    whole = math.prod(grid) // grid[axis]
    return _gaps([range(start, start + height) for start, count in chunks_in_band.items() if count == whole], size)


def _gaps(covered: Iterable[range], size: int) -> list[range]:
    gaps, reached = [], 0
    for span in [*sorted(covered, key=lambda each: each.start), range(size, size)]:
        if span.start > reached:
            gaps.append(range(reached, span.start))
        reached = max(reached, span.stop)
    return gaps


def source_files(name: str, dataset: h5py.Dataset, depth: int = 0) -> list[Path]:
    """The files that a dataset draws on, its own first, after checking that each has what it should."""
    files = [Path(os.fsdecode(h5py.h5f.get_name(dataset.id))).absolute()]
    if not dataset.is_virtual:
        return files + _external_files(name, dataset) if dataset.external else files
    if depth > DEEPEST_NESTING:
        raise DataError(f"{name} is a virtual dataset whose sources lead in a circle, or over {DEEPEST_NESTING} deep.")
    for file_name, inner in dict.fromkeys((each.file_name, each.dset_name) for each in dataset.virtual_sources()):
        if "%b" in file_name + inner:  # a pattern: the dataset ends where its matches do
            continue
        cause = f"{name} is a virtual dataset, and its source {inner!r} in {shown(file_name)}"
        path = _locate(file_name.replace("%%", "%"), files[0])
        if path is None:
            raise DataError(f"{cause} is missing: there is no such file. Put it back, beside the virtual dataset's.")
        with opened(path) as file:
            if not isinstance(source := file.get(inner.replace("%%", "%")), h5py.Dataset):
                raise DataError(f"{cause} is missing: the file has no such dataset.")
            if holes := unwritten_rows(source)[0]:
                raise DataError(f"{cause} has rows that were never written, from row {holes[0].start}.")
            files += source_files(name, source, depth + 1)
    return files


def _external_files(name: str, dataset: h5py.Dataset) -> list[Path]:
    """External storage is raw bytes in other files, one after the other."""
    files, left = list[Path](), (dataset.size or 0) * dataset.id.get_type().get_size()
    for file_name, offset, room in dataset.external:
        if needed := min(room, left):
            path = Path(os.fsdecode(dataset.id.get_access_plist().get_efile_prefix()), file_name).absolute()
            cause = f"{name} keeps its values in {shown(path)}"
            if not path.is_file():
                raise DataError(
                    f"{cause}, which is missing. If it is elsewhere, set HDF5_EXTFILE_PREFIX to its folder."
                )
            if (size := path.stat().st_size) < offset + needed:
                raise DataError(f"{cause}, which is cut short: it has {size:,} of {offset + needed:,} bytes.")
            files, left = [*files, path], left - needed
    return files


def _locate(file_name: str, parent: Path) -> Path | None:
    """Search where HDF5 does: an absolute path as it is, then the prefixes, the parent's folder, the working one."""
    if file_name == ".":
        return parent
    given = Path(file_name)
    prefixes = os.environ.get("HDF5_VDS_PREFIX", "").replace("${ORIGIN}", str(parent.parent)).split(os.pathsep)
    folders = [*map(Path, filter(None, prefixes)), parent.parent, Path.cwd(), parent.resolve().parent]
    candidates = [Path(folder, given.name if given.root else given) for folder in folders]
    return next(filter(Path.is_file, [given, *candidates] if given.root else candidates), None)
