"""The two ways in which HDF5 holds rows of different sizes: a variable-length dataset, and a group of datasets."""

import re
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from minidl.data import foreign
from minidl.data.holes import source_files, unwritten_rows
from minidl.data.netcdf import Coding, coding_of
from minidl.data.opening import load_filters
from minidl.data.parts import common_type, sizes_table
from minidl.errors import DataError

SCANNED_VALUES = 2**22


def holds_rows(item: Any) -> bool:
    if isinstance(item, h5py.Group):
        return len(item) > 0 and "pandas_type" not in item.attrs and not foreign.objection(item)
    return isinstance(item, h5py.Dataset) and bool(item.shape) and item.id.get_type().get_class() == h5py.h5t.VLEN


class VariableLength:
    """The lengths make a row's last axis: a dataset of shape `(rows, channels)` gives rows of `(channels, length)`."""

    members = None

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

    def read(self, dataset: h5py.Dataset, start: int, count: int) -> list[np.ndarray]:
        load_filters(self.name, dataset)
        rows = []
        for number, entry in enumerate(dataset[start : start + count], start):
            if dataset.ndim > 1:
                if len(lengths := {len(each) for each in entry.flat}) > 1:
                    raise DataError(f"{self.name}, row {number} has channels of different lengths: {sorted(lengths)}.")
                entry = np.stack(list(entry.flat)).reshape(*entry.shape, *entry.flat[0].shape)
            rows.append(entry if self.dtype.isnative else entry.view(self.dtype))  # h5py leaves the bytes as stored
        return rows


class GroupOfRows:
    """One dataset for each row, in the natural order of their names: `rec2` comes before `rec10`."""

    def __init__(self, name: str, group: h5py.Group, reverse: bool) -> None:
        self.name, self.reverse = name, reverse
        self.members: list[str] = []
        self.files: list[Path] = [Path(group.file.filename).absolute()]
        self.codings: list[Coding | None] = []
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
        hint = " In a group, each dataset counts as a row. To read just one of them, name it in datasets=."
        self.sizes, self.dtype = sizes_table(shapes, name, hint), common_type(types)

    def read(self, group: h5py.Group, start: int, count: int) -> list[np.ndarray]:
        rows = []
        for member in self.members[start : start + count]:
            item = h5py.h5d.open(group.id, member.encode())
            if member in self._filtered:
                load_filters(self.name, h5py.Dataset(item))
            item.read(h5py.h5s.ALL, h5py.h5s.ALL, row := np.empty(item.shape, item.dtype))
            rows.append(row.T if self.reverse else row)
        return rows


def _natural(name: str) -> tuple[list[Any], str]:
    return [int(each) if index % 2 else each for index, each in enumerate(re.split(r"([0-9]{1,100})", name))], name
