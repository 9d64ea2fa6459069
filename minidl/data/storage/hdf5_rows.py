"""The two ways in which HDF5 holds rows of different sizes: a variable-length dataset, and a group of datasets."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from minidl.data.storage import foreign
from minidl.data.storage.holes import source_files, unwritten_rows
from minidl.data.storage.layouts import Layout, layout_of
from minidl.data.storage.netcdf import Coding, coding_of
from minidl.data.storage.opening import load_filters
from minidl.data.storage.parts import Box, assign, common_type, extent, sizes_table, whole
from minidl.errors import DataError

SCANNED_VALUES = 2**22


def holds_rows(item: Any) -> bool:
    if isinstance(item, h5py.Group):
        return len(item) > 0 and "pandas_type" not in item.attrs and not foreign.objection(item)
    return isinstance(item, h5py.Dataset) and bool(item.shape) and item.id.get_type().get_class() == h5py.h5t.VLEN


def read_box(item: h5py.h5d.DatasetID, dtype: np.dtype, memory_type: Any, box: Box, out: np.ndarray) -> None:
    """By h5py's low level, since its slices fail on some types. An element may be an array, which is read whole."""
    outer, inner = box[: item.rank], box[item.rank :]
    is_plain = out.dtype == dtype and dtype.kind != "O" and out.flags.c_contiguous
    stored = out if is_plain else np.empty(extent(outer), dtype)
    space = item.get_space()
    space.select_hyperslab(tuple(each.start for each in outer), extent(outer))
    item.read(h5py.h5s.create_simple(extent(outer)), space, stored, memory_type)
    if stored is not out:
        assign(out, stored[whole(extent(outer)) + inner])


class VariableLength:
    """The lengths make a row's last axis: a dataset of shape `(rows, channels)` gives rows of `(channels, length)`."""

    members = None
    layouts: Sequence[Layout | None] = [None]

    def __init__(self, name: str, dataset: h5py.Dataset) -> None:
        self.name, self.dtype = name, np.dtype(h5py.check_vlen_dtype(dataset.dtype)).base
        self.files = source_files(name, dataset)
        self.codings = [coding_of(dataset, self.dtype)] * len(dataset)
        shapes: list[tuple[int, ...]] = []
        count = 1
        while len(shapes) < len(dataset):  # HDF5 tells a length only along with the values
            rows = self.read(dataset, len(shapes), count)
            shapes += [row.shape for row in rows]
            count = max(1, min(4 * count, count * SCANNED_VALUES // (1 + sum(row.size for row in rows))))
        self.sizes = sizes_table(shapes, name)

    def read(self, dataset: h5py.Dataset, start: int, count: int, box: Box = ()) -> list[np.ndarray]:
        load_filters(self.name, dataset)
        rows = []
        for number, entry in enumerate(dataset[start : start + count], start):
            if dataset.ndim > 1:
                if len(lengths := {len(each) for each in entry.flat}) > 1:
                    raise DataError(f"{self.name}, row {number} has channels of different lengths: {sorted(lengths)}.")
                entry = np.stack(list(entry.flat)).reshape(*entry.shape, *entry.flat[0].shape)
            rows.append(entry if self.dtype.isnative else entry.view(self.dtype))  # h5py leaves the bytes as stored
        return [row[box] for row in rows]


class GroupOfRows:
    """One dataset for each row, in the natural order of their names: `rec2` comes before `rec10`."""

    def __init__(self, name: str, group: h5py.Group, reverse: bool) -> None:
        self.name, self.reverse = name, reverse
        self.members: list[str] = []
        self.files: list[Path] = [Path(group.file.filename).absolute()]
        self.codings: list[Coding | None] = []
        self.layouts: list[Layout | None] = []
        self._filtered: set[str] = set()
        shapes, types = [], dict[np.dtype, str]()
        for member in sorted(group, key=_natural):
            place = f"{name}, dataset {member!r}"
            item = h5py.h5o.open(group.id, member.encode())
            if not isinstance(item, h5py.h5d.DatasetID):
                raise DataError(
                    f"{name} is a group, so each of its members counts as a row, but {member!r} is no dataset. Name "
                    'a dataset, or a group that holds nothing else, as in datasets={"data": "path/in/file"}.'
                )
            coding = None
            if item.get_offset() is None or h5py.h5a.get_num_attrs(item) or item.fileno != group.id.fileno:
                dataset = h5py.Dataset(item)  # too slow for every plain one
                if dataset.is_scale:  # a dimension of netCDF
                    continue
                if objection := foreign.objection(dataset) or (any(unwritten_rows(dataset)) and "was never written"):
                    raise DataError(f"{place} {objection}.")
                self.files += source_files(place, dataset)
                self._filtered |= {member} if load_filters(place, dataset) else set()
                coding = coding_of(dataset, dataset.dtype)
            types.setdefault(item.dtype, place)
            shapes.append((item.shape or ())[:: -1 if reverse else 1])
            self.members.append(member)
            self.codings.append(coding)
            self.layouts.append(layout_of(item))
        hint = " In a group, each dataset counts as a row. To read just one of them, name it in datasets=."
        self.sizes, self.dtype = sizes_table(shapes, name, hint), common_type(types)

    def read(self, source: Any, start: int, count: int, box: Box = ()) -> list[np.ndarray]:
        """`source` is the group; or, if all its members have layouts, the plain file."""
        rows = []
        for number, member in enumerate(self.members[start : start + count], start):
            region = (box or whole(self.sizes[number].tolist()))[:: -1 if self.reverse else 1]
            if not isinstance(source, h5py.Group) and (layout := self.layouts[number]):
                layout.read(source, region, row := np.empty(extent(region), layout.dtype))
            else:
                item = h5py.h5d.open(source.id, member.encode())
                if member in self._filtered:
                    load_filters(self.name, h5py.Dataset(item))
                row = np.empty(extent(region), item.dtype)
                if box:
                    read_box(item, item.dtype, None, region, row)
                else:
                    item.read(h5py.h5s.ALL, h5py.h5s.ALL, row)
            rows.append(row.T if self.reverse else row)
        return rows


def _natural(name: str) -> tuple[list[Any], str]:
    return [int(each) if index % 2 else each for index, each in enumerate(re.split(r"([0-9]{1,100})", name))], name
