"""Tables in HDF5 files: compound datasets, and what `DataFrame.to_hdf` writes. Nothing is unpickled."""

import itertools
import math
import pickletools
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import h5py
import numpy as np

from minidl.data.storage.hdf5 import DatasetPart
from minidl.data.tables.cells import Numbers, tidy
from minidl.errors import ConfigError, DataError, did_you_mean
from minidl.files import table
from minidl.files.table import Block, Table
from minidl.text import brief, shown

HEAD_ROWS = 200
MOST_DATASETS = 20
_PICKLED = (
    "pickled Python objects, which minidl does not unpickle, since that can run code. "
    'Save the frame with to_hdf(…, format="table") or to_csv'
)
_PICK = "name datasets and fields, as in --dataset data=X --dataset label=obs/kind"
_NO_VARIABLE = "netCDF dimension but not a netCDF variable"
_OTHER = "neither real numbers nor text. Save it as one of those"


@dataclass(frozen=True)
class _Group:
    """Columns that are stored together, in a dataset or a field of one."""

    names: list[str]
    part: DatasetPart | str  # or what they hold, if it cannot be read
    absent: str = ""  # the text that stands for a missing value
    categories: list[str] | None = None  # if it holds their codes

    def read(self, start: int, stop: int) -> np.ndarray:
        assert isinstance(self.part, DatasetPart)
        values = self.part.read(start, stop).reshape(stop - start, -1)
        if self.categories is not None:
            return np.array([*self.categories, ""], object)[values]  # -1 is a missing value
        return np.where(values == self.absent, "", values) if values.dtype == object else values


def contents(file: h5py.File) -> tuple[list[str], list[str]]:
    """The paths of the datasets and fields that hold values, and those of the tables.

    What MATLAB, netCDF, PyTables, pandas and AnnData keep for themselves is left out, and so are pickled columns.
    """
    links, values, tables = list[str](), list[str](), list[str]()
    file.visit_links(links.append)
    hidden = ("#", "uns/", "uns.") if "obs" in file and "var" in file else ("#",)
    frame = "/"  # the group of the DataFrame that is being visited
    rows = "/"  # likewise, a group that holds a dataset for each row
    for name in (each for each in links if not each.startswith((*hidden, rows)) and "/_i_" not in f"/{each}"):
        item, in_frame = file.get(name), name.startswith(frame)
        if isinstance(item, h5py.Group):
            if "pandas_type" in item.attrs and not in_frame:
                frame = f"{name}/"
                tables.append(name)
            elif not in_frame and _looks_like_rows(item):
                rows = f"{name}/"
                values.append(name)
        elif in_frame and not re.fullmatch(r"table|(block\d+_)?values", name.removeprefix(frame)):
            continue
        elif fields := fields_of(item):
            values += [f"{name}/{field}" for field in fields if not (in_frame and field == "index")]
            tables += [] if in_frame else [name]
        elif item is None or not ((in_frame and "PSEUDOATOM" in item.attrs) or _NO_VARIABLE in _text(item, "NAME")):
            values.append(name)
    return values, tables


def _looks_like_rows(group: h5py.Group) -> bool:
    """Whether its members are datasets of one rank, and are either numbered or too many to be anything else."""
    if len(group) < 2 or (len(group) <= MOST_DATASETS and len({re.sub(r"\d+", "", name) for name in group}) > 1):
        return False
    some = [group.get(name) for name in itertools.islice(group, 2 * MOST_DATASETS)]
    return all(isinstance(each, h5py.Dataset) and not fields_of(each) and each.ndim == some[0].ndim for each in some)


def fields_of(item: Any) -> tuple[str, ...] | None:
    """Only a compound type is asked for its dtype, since h5py has none for some others."""
    is_compound = isinstance(item, h5py.Dataset) and item.id.get_type().get_class() == h5py.h5t.COMPOUND
    return item.dtype.names if is_compound else None


def read_table(file: h5py.File, origin: str, key: str | None) -> Table:
    _, keys = contents(file)
    if not keys:
        raise DataError(f"{origin} holds no table. HDF5Data reads its datasets with no packing. To copy some, {_PICK}.")
    if key is None and len(keys) > 1:
        raise DataError(f"{origin} holds {len(keys)} tables: {brief(keys)}. Pick one with --key, or {_PICK}.")
    if (key := (key or keys[0]).strip("/")) not in keys:
        raise ConfigError(f"{origin} has no table {brief(key)}. {did_you_mean(key, keys)}")
    origin, item = f"{origin}, table {brief(key)}", file[key]
    names, count, groups = (_compound if isinstance(item, h5py.Dataset) else _frame)(item, origin)
    stored = {name: (index, k) for index, group in enumerate(groups) for k, name in enumerate(group.names)}
    if not names or sorted(stored) != sorted(names):
        raise DataError(f"{origin} has column names that are not distinct plain text or numbers. Rename its columns.")
    group_of, place_of = np.array([stored[name] for name in names]).T
    if not count:
        raise DataError(f"{origin} holds no rows.")

    def cells(start: int, stop: int, columns: list[int], dtype: type) -> np.ndarray:
        """As floats if that is asked and they are all numbers, and else as text."""
        out: np.ndarray = np.full((stop - start, len(columns)), "" if dtype is object else 0, dtype)
        wanted = np.array(columns, int)
        for index in np.unique(group_of[wanted]):
            if not isinstance(groups[index].part, str):
                values = groups[index].read(start, stop)
                if values.dtype == object and dtype is float:
                    return cells(start, stop, columns, object)
                values = values.view(np.uint8) if values.dtype == bool else values
                chosen = values[:, place_of[wanted[its := group_of[wanted] == index]]]
                out[:, its] = np.where(chosen == chosen, chosen.astype(str), "") if dtype is object else chosen
        return out

    def blocks(as_numbers: list[int], as_text: list[int]) -> Iterator[Block]:
        for start, stop in itertools.pairwise([*range(0, count, height), count]):
            text = cells(start, stop, as_text, object)
            yield Block(np.arange(start, stop), cells(start, stop, as_numbers, float), text)

    height = max(1, table.BLOCK_CELLS // len(names))
    head = cells(0, min(count, height, HEAD_ROWS), list(range(len(names))), object).tolist()
    unreadable = {k: part for k, index in enumerate(group_of) if isinstance(part := groups[index].part, str)}
    return Table(origin, list(map(tidy, names)), head, blocks, Numbers("."), "row", unreadable=unreadable)


def categories(file: h5py.File, key: str) -> list[str] | None:
    """Those of the item, if it is a categorical column of AnnData."""
    return _strings(file[key]["categories"]) if f"{key}/codes" in file and f"{key}/categories" in file else None


def _compound(dataset: h5py.Dataset, origin: str) -> tuple[list[str], int, list[_Group]]:
    if dataset.ndim != 1:
        raise DataError(f"{origin} has the shape {dataset.shape}, so it is no table. Pick its fields with --dataset.")
    groups = []
    for field in dataset.dtype.names:
        dtype = dataset.dtype[field]
        names = [f"{field} {k}" for k in range(math.prod(dtype.shape))] if dtype.shape else [field]
        is_plain = dtype.base.kind in "biuf" or h5py.check_string_dtype(dtype.base)
        groups.append(_Group(names, DatasetPart(origin, dataset, [field]) if is_plain else _OTHER))
    return [name for group in groups for name in group.names], len(dataset), groups


def _frame(group: h5py.Group, origin: str) -> tuple[list[str], int, list[_Group]]:
    kind, groups = _text(group, "pandas_type"), []
    if kind == "frame" and "axis0" in group:
        count = 0
        for k in range(int(group.attrs["nblocks"])):
            values = group[f"block{k}_values"]
            problem = _PICKLED if values.dtype == object else _times(values, "value_type")
            groups.append(_Group(_strings(group[f"block{k}_items"]), problem or DatasetPart(origin, values)))
            count = max(count, 0 if "shape" in values.attrs else len(values))  # an empty one is stored as one value
        return _strings(group["axis0"]), count, groups
    if kind != "frame_table":
        raise DataError(f"{origin} is a Series, or has several levels of columns. Save a plain DataFrame.")

    dataset, levels = group["table"], _pickled_names(group, "levels")  # those of an index are stored as columns
    for field in (each for each in _pickled_names(group, "values_cols") if each not in levels):
        absent = _text(dataset, f"{field}_nan_rep") or _text(group, "nan_rep") or "nan"
        stored = group.get(f"meta/{field}/meta/table")
        part = _times(dataset, f"{field}_dtype") or DatasetPart(origin, dataset, [field])
        classes = (
            ([] if stored is None else _strings(stored, "values"))
            if _text(dataset, f"{field}_meta") == "category"
            else None
        )
        groups.append(_Group(_pickled_names(dataset, f"{field}_kind"), part, absent, classes))
    return [name for name in _pickled_names(group, "non_index_axes")[1:] if name not in levels], len(dataset), groups


def _strings(dataset: h5py.Dataset, *fields: str) -> list[str]:
    part = DatasetPart(f"{shown(dataset.file.filename)}, dataset {brief(dataset.name)}", dataset, fields)
    return list(map(str, part.read(0, len(dataset))))


def _times(item: Any, attribute: str) -> str | None:
    return (
        "dates or times. Save them as numbers" if _text(item, attribute).startswith(("datetime", "timedelta")) else None
    )


def _text(item: Any, name: str) -> str:
    value = item.attrs.get(name)
    return value.decode(errors="replace") if isinstance(value, bytes) and value != b"N." else ""  # a pickled None


def _pickled_names(item: Any, name: str) -> list[str]:
    """The strings and numbers in a pickled list, from a listing of its opcodes, which runs none of them."""
    value = item.attrs.get(name)
    opcodes = pickletools.genops(bytes(value)) if isinstance(value, bytes) else ()
    return [str(each) for code, each, _ in opcodes if code.name in ("UNICODE", "STRING", "INT", "LONG", "FLOAT")]
