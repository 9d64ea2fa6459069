"""Datasets in HDF5 files as parts."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from minidl.data import ragged
from minidl.data.storage import foreign
from minidl.data.storage.hdf5_rows import GroupOfRows, VariableLength, holds_rows, read_box
from minidl.data.storage.holes import source_files, unwritten_rows, unwritten_within
from minidl.data.storage.layouts import PAGE_BYTES, Chunked, Contiguous, layout_of
from minidl.data.storage.netcdf import Coding, coding_of
from minidl.data.storage.opening import load_filters, opened, reading
from minidl.data.storage.parts import Box, Part, Read, assign, extent, whole
from minidl.data.storage.stamps import changed_error, same_file, stamps, unchanged
from minidl.data.tables.names import as_names
from minidl.errors import DataError, did_you_mean
from minidl.text import brief, shown

COMPOUND = h5py.h5t.COMPOUND
MOST_LISTED = 20
SCANNED_ROWS = 2**20


def open_parts(path: Path, datasets: Mapping[str, str], reverse: bool, sizes: Mapping[str, str]) -> dict[str, Part]:
    """A checked part for each top, given the paths in the file of its dataset and of any sizes of its rows."""
    before = stamps([path])
    with opened(path) as file:
        parts = {top: FilePart(path, file, inner, reverse, sizes.get(top)) for top, inner in datasets.items()}
    if any(part.identity and part.stamps[:1] != before for part in parts.values()):
        raise changed_error(shown(path))
    return dict(parts)


class DatasetPart(Part):
    """An h5py dataset or a group of rows that the user keeps open; or with `fields`, a field of a compound dataset."""

    holes: tuple[list[range], list[range]]
    _rows: GroupOfRows | VariableLength | None = None

    def __init__(self, name: str, dataset: h5py.Dataset, fields: Sequence[str] = (), reverse: bool = False) -> None:
        has_attributes = bool(h5py.h5a.get_num_attrs(dataset.id))  # most have none, and shards may be many
        if has_attributes and (objection := foreign.objection(dataset)):
            raise DataError(f"{name} {objection}.")
        self.dataset, self.origin = dataset, dataset.id
        if has_attributes and isinstance(packed := dataset.attrs.get("packed"), str):
            self.packed = packed
        if holds_rows(dataset):
            is_group = isinstance(dataset, h5py.Group)
            self._rows = rows = GroupOfRows(name, dataset, reverse) if is_group else VariableLength(name, dataset)
            super().__init__(name, (len(rows.sizes), *rows.sizes.max(axis=0, initial=0).tolist()), rows.dtype)
            self.sizes, self.members, self.codings = rows.sizes, rows.members, rows.codings
            self.files, self.holes = list(dict.fromkeys(rows.files)), ([], [])
            return
        self.fields, item = fields, _element(name, dataset.id.get_type(), fields)[0]
        super().__init__(name, dataset.shape and dataset.shape + item.shape, item.base, reverse)
        self.files = list(dict.fromkeys(source_files(name, dataset)))
        self.holes = unwritten_rows(dataset)
        if dataset.chunks is not None:  # they count only if it is costly to read less than a chunk
            split_rows = any(chunk < size for chunk, size in zip(dataset.chunks[1:], dataset.shape[1:], strict=True))
            self.chunks = dataset.chunks + item.shape if load_filters(name, dataset) or split_rows else None
        if not dataset.chunks and self.dtype.kind in "iuf" and dataset.id.get_type() == h5py.h5t.py_create(self.dtype):
            self.fill = dataset.fillvalue
        names: Any = foreign.column_names(dataset) if has_attributes and not fields else None
        if np.ndim(names) == 1 and self.shape[1:] and len(names) in (self.shape[1], math.prod(self.shape[1:])):
            self.names = as_names(names)
        coding = coding_of(dataset, self.dtype) if has_attributes and not fields else None
        self.codings = [coding] if coding and not self._is_unused_fill(dataset, coding) else []

    @property
    def unwritten(self) -> list[range]:  # type: ignore[override]
        return self.holes[self.reverse]

    def cut(self, given: Part) -> None:
        super().cut(given)
        if self.unwritten and self.dataset.chunks and len(self.shape) == self.dataset.ndim:
            self.holes = (unwritten_within(self.dataset, self.unwritten, self.sizes, self.reverse),) * 2

    @contextmanager
    def reader(self) -> Iterator[Read]:
        yield self._reader_of(still_open(self.name, self.dataset))

    def _reader_of(self, source: Any, layout: Contiguous | Chunked | None = None) -> Read:
        """`source` is the dataset or group; or, for what has a layout, the plain file."""
        if rows := self._rows:
            return lambda start, out, box=(): assign(out, ragged.of(rows.read(source, start, len(out), box)))
        if layout:
            fill = partial(layout.read, source)
        else:
            fill = partial(read_box, source.id, *_element(self.name, source.id.get_type(), self.fields))

        def read(start: int, out: np.ndarray, box: Box = ()) -> None:
            region = (slice(start, start + len(out)), *(box or whole(self.shape[1:])))
            out = out.reshape(extent(region))
            with reading(f"{self.name}, rows {start} to {start + len(out) - 1},"):
                fill(*(region[::-1], out.T) if self.reverse else (region, out))

        return read

    def _is_unused_fill(self, dataset: h5py.Dataset, coding: Coding) -> bool:
        """Every netCDF variable has a fill value. One integer for each row stays an integer, unless one is missing."""
        rows = self.shape[0]
        if self.dtype.kind not in "iu" or math.prod(self.shape) != rows:
            return False
        if (coding.stored, coding.scale, coding.offset) != (self.dtype, 1, 0):
            return False
        read = self._reader_of(dataset)
        for start in range(0, rows, SCANNED_ROWS):
            read(start, values := np.empty(min(SCANNED_ROWS, rows - start), self.dtype))
            if np.isin(values, coding.fills).any():
                return False
        return True


class FilePart(DatasetPart):
    """A dataset in a file that is opened for each read. One with a layout is read without HDF5."""

    def __init__(self, path: Path, file: h5py.File, inner: str, reverse: bool, sizes: str | None = None) -> None:
        dataset, fields = _find(file, path, inner)
        kind = "group" if isinstance(dataset, h5py.Group) else "dataset"
        super().__init__(f"{shown(path)}, {kind} {inner!r}", dataset, fields, reverse)
        if sizes is not None and (not self._rows or sizes in file):  # other files of the net may be padded
            if not file.get(sizes.partition("/")[0] or sizes):
                raise DataError(f"{shown(path)} has no dataset {sizes!r}, where sizes= looks for those of {inner!r}.")
            self.cut(given := FilePart(path, file, sizes, reverse))
            self.files = [*self.files, *given.files]
        self.path, self.inner, self.dataset, self._sizes_at = path, inner, None, sizes
        self._transposes = reverse and bool(self._rows)
        self.files = list(dict.fromkeys([path, *self.files]))
        self.stamps = stamps(self.files)
        self.origin = ((status := path.stat()).st_dev, status.st_ino, dataset.name, *fields)
        if file.mode == "r" and not file.swmr_mode:  # or a writer is at work, and the disk may be behind
            self.identity = (*self.stamps, inner)
        self.layout = None
        if self.identity and len(self.files) == 1 and not fields:
            self.layout = None if self._rows else layout_of(dataset.id)
            layouts = self._rows.layouts if self._rows else [self.layout]
            self.is_direct = all(layouts)
            self.is_compressed = self.is_direct and any(isinstance(each, Chunked) and each.deflated for each in layouts)

    def current(self) -> Part:
        """A file may be corrected or moved into place again, but must keep its shape."""
        if unchanged(self.stamps, self.files):
            return self
        if lost := next((shown(path) for path in self.files if not path.exists()), None):
            raise DataError(f"{self.name} was there when the net was built, but is not now: {lost} is missing.")
        with opened(self.path) as file:
            part = FilePart(self.path, file, self.inner, self.reverse or self._transposes, self._sizes_at)
        if not self.identity and part.shape[0] >= self.shape[0] and part.shape[1:] == self.shape[1:]:
            part.stored_shape = self.stored_shape  # its writer has appended rows
            part.sizes = None if part.sizes is None else part.sizes[: self.shape[0]]
        elif part.shape != self.shape or part.holes != self.holes:
            raise DataError(
                f"{self.name} has changed since the net was built: its shape was {self.shape} and is {part.shape}, "
                "or other rows of it are written. Build the net again."
            )
        return part

    @contextmanager
    def reader(self) -> Iterator[Read]:
        with self._opened() as source:
            yield self._reader_of(source, self.layout)

    def read_apart(self, rows: np.ndarray, out: np.ndarray) -> bool:
        size = math.prod(self.shape[1:]) * self.dtype.itemsize
        if not isinstance(self.layout, Contiguous) or self.reverse or 2 * size < PAGE_BYTES:
            return False
        with self._opened() as file:
            self.layout.read_spans(file, (self.layout.offset + rows * size).tolist(), out)
        return True

    @contextmanager
    def _opened(self) -> Iterator[Any]:
        self.refuse_change()
        try:
            if self.is_direct:
                with reading(self.name), self.path.open("rb", buffering=0) as plain:
                    yield plain
            else:
                with opened(self.path) as file:
                    dataset = _find(file, self.path, self.inner)[0]
                    if not self._rows:
                        load_filters(self.name, dataset)  # this may be another process than the one that built the part
                    yield dataset
        finally:
            self.refuse_change()

    def refuse_change(self) -> None:
        """A file that was open for writing from the start need only stay the same file."""
        if not (unchanged(self.stamps, self.files) if self.identity else same_file(self.stamps[0], self.path)):
            raise changed_error(self.name)


def still_open(name: str, dataset: h5py.Dataset) -> h5py.Dataset:
    if not dataset:
        raise DataError(f"{name} is in an HDF5 file that has been closed. Keep it open, or use md.HDF5Data.")
    return dataset


def _element(name: str, stored: h5py.h5t.TypeID, fields: Sequence[str]) -> tuple[np.dtype, h5py.h5t.TypeID]:
    """The type in which to read an element or a field of it: NumPy's, with a shape for an array, and HDF5's."""
    h5t, kind = h5py.h5t, stored.get_class()
    if kind == COMPOUND:
        members = [stored.get_member_name(index) for index in range(stored.get_nmembers())]
        names = [member.decode(errors="replace") for member in members]
        if fields and fields[0] in names:
            index = names.index(fields[0])
            dtype, inner = _element(name, stored.get_member_type(index), fields[1:])
            record = h5t.create(COMPOUND, inner.get_size())
            record.insert(members[index], 0, inner)
            return dtype, record
        if names in (["r", "i"], ["real", "imag"]):
            raise DataError(f"{name} holds complex numbers, where real ones are needed. Its fields are {names}.")
        raise DataError(
            f"{name} is a table with the fields {brief(names)}. Name one after the dataset, as in "
            f'datasets={{"data": "path/{names[0][:40]}"}}; or join several with `minidl pack`.'
        )
    if fields:
        raise DataError(f"{name} is not a table, so it has no field {brief(fields[0])}.")
    if kind == h5t.ARRAY:
        dtype, inner = _element(name, stored.get_super(), ())
        return np.dtype((dtype, stored.get_array_dims())), h5t.array_create(inner, stored.get_array_dims())
    if kind == h5t.BITFIELD:  # PyTables' bools, which HDF5 does not convert to integers
        return stored.dtype, stored
    if kind in (h5t.REFERENCE, h5t.VLEN):
        raise DataError(f"{name} holds references to other objects, or lists within a table. Save the rows themselves.")
    if kind == h5t.INTEGER and stored.get_size() not in (1, 2, 4, 8):  # such as 24-bit samples
        dtype = np.dtype(f"{'i' if stored.get_sign() else 'u'}{4 if stored.get_size() < 4 else 8}")
    else:
        dtype = stored.dtype
    return dtype, h5t.py_create(dtype)


def _find(file: h5py.File, path: Path, inner: str) -> tuple[h5py.Dataset, list[str]]:
    """The dataset, and the fields that the path names after it."""
    steps = inner.split("/")
    for count in range(len(steps), 0, -1):
        found = file.get("/".join(steps[:count]) or "/")
        if isinstance(found, h5py.Dataset) and (count == len(steps) or found.id.get_type().get_class() == COMPOUND):
            return found, steps[count:]
    if holds_rows(found := file.get(inner)):
        return found, []
    if found and (objection := foreign.objection(found)):
        raise DataError(f"{shown(path)}, group {inner!r} {objection}.")
    shapes: dict[str, Any] = {}

    def note(name: str, item: object) -> bool | None:
        # MATLAB keeps its own data under #refs#, and PyTables its indexes under _i_table.
        if isinstance(item, h5py.Dataset) and not any(step.startswith(("#", "_i_")) for step in str(name).split("/")):
            shapes[str(name)] = item.shape
        return len(shapes) > 50 * MOST_LISTED or None

    file.visititems(note)
    held = [f"{name!r} {shape}" for name, shape in itertools.islice(shapes.items(), MOST_LISTED)]
    hint = did_you_mean(inner.lstrip("/"), shapes)
    state = "a group, not a dataset, at" if found else "a broken link at" if inner in file else "no dataset"
    raise DataError(
        f"{shown(path)} has {state} {inner!r}. It holds {', '.join(held) or 'no datasets'}"
        f"{', …' if len(shapes) > MOST_LISTED else ''}. {hint + ' ' if hint.startswith('Did') else ''}"
        f'{foreign.advice(file)}To read a top from a dataset of another name, give datasets={{"top": "path/in/file"}}.'
    )
