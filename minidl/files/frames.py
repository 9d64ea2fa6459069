"""Tables in HDF5 files: compound datasets, and what `DataFrame.to_hdf` writes. Nothing is unpickled."""

import functools
import itertools
import math
import pickletools
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import h5py
import numpy as np

from minidl.data.opening import reading
from minidl.errors import ConfigError, DataError, did_you_mean
from minidl.files import table
from minidl.files.cells import Numbers, tidy
from minidl.files.table import Block, Table
from minidl.text import brief

HEAD_ROWS = 200
PICKLED = (
    "pickled Python objects, which minidl does not unpickle, since that can run code. "
    'Save the frame with to_hdf(…, format="table") or to_csv'
)
_TIMES = "dates or times. Save them as numbers"


@dataclass(frozen=True)
class _Group:
    """Columns that are stored together. `read` takes the first row and the end."""

    names: list[str]
    read: Callable[[int, int], np.ndarray]
    unreadable: str | None = None


def contents(file: h5py.File) -> tuple[list[str], list[str]]:
    """The paths of the datasets and fields that hold values, and those of the tables.

    What MATLAB, PyTables, pandas and AnnData keep for themselves is left out.
    """
    links, values, tables = list[str](), list[str](), list[str]()
    file.visit_links(links.append)
    hidden = ("#", "uns/", "uns.") if "obs" in file and "var" in file else ("#",)
    frame = "/"  # the group of the DataFrame that is being visited
    for name in (each for each in links if not each.startswith(hidden) and "/_i_" not in f"/{each}"):
        item, in_frame = file.get(name), name.startswith(frame)
        if isinstance(item, h5py.Group):
            if "pandas_type" in item.attrs and not in_frame:
                frame = f"{name}/"
                tables.append(name)
        elif in_frame and not re.fullmatch(r"table|(block\d+_)?values", name.removeprefix(frame)):
            continue
        elif fields := _fields(item):
            values += [f"{name}/{field}" for field in fields if not (in_frame and field == "index")]
            tables += [] if in_frame else [name]
        elif not (in_frame and "PSEUDOATOM" in item.attrs):  # pickled
            values.append(name)
    return values, tables


def _fields(item: Any) -> tuple[str, ...] | None:
    """Only a compound type is asked for its dtype, since h5py has none for some others."""
    is_compound = isinstance(item, h5py.Dataset) and item.id.get_type().get_class() == h5py.h5t.COMPOUND
    return item.dtype.names if is_compound else None


def read_table(file: h5py.File, origin: str, key: str | None) -> Table:
    _, keys = contents(file)
    if not keys:
        raise DataError(f"{origin} is not a table but HDF5, which needs no packing.")
    if key is None and len(keys) > 1:
        raise DataError(
            f"{origin} holds {len(keys)} tables: {brief(keys)}. Pick one with --key, or pick datasets and fields, as "
            "in --dataset data=X --dataset label=obs/kind."
        )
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
        out, wanted = np.full((stop - start, len(columns)), "" if dtype is object else 0, dtype), np.array(columns, int)
        for index in np.unique(group_of[wanted]):
            if not groups[index].unreadable:
                with reading(origin):
                    values = groups[index].read(start, stop).reshape(stop - start, -1)
                if values.dtype == object and dtype is float:
                    return cells(start, stop, columns, object)
                values = values.view(np.uint8) if values.dtype == bool else values
                chosen = values[:, place_of[wanted[its := group_of[wanted] == index]]]
                out[:, its] = chosen.astype(str) if dtype is object and chosen.dtype != object else chosen
        return out

    def blocks(as_numbers: list[int], as_text: list[int]) -> Iterator[Block]:
        for start, stop in itertools.pairwise([*range(0, count, height), count]):
            text = cells(start, stop, as_text, object)
            yield Block(np.arange(start, stop), cells(start, stop, as_numbers, float), text)

    height = max(1, table.BLOCK_CELLS // len(names))
    head = cells(0, min(count, height, HEAD_ROWS), list(range(len(names))), object).tolist()
    unreadable = {k: problem for k, index in enumerate(group_of) if (problem := groups[index].unreadable)}
    return Table(origin, list(map(tidy, names)), head, blocks, Numbers("."), "row", unreadable=unreadable)


def _compound(dataset: h5py.Dataset, origin: str) -> tuple[list[str], int, list[_Group]]:
    if dataset.ndim != 1:
        raise DataError(f"{origin} has the shape {dataset.shape}, so it is no table. Pick its fields with --dataset.")
    records, groups = _reader(dataset), []
    for field in dataset.dtype.names:
        dtype = dataset.dtype[field]
        names = [f"{field} {k}" for k in range(math.prod(dtype.shape))] if dtype.shape else [field]
        is_plain = dtype.base.kind in "biuf" or h5py.check_string_dtype(dtype.base)
        problem = None if is_plain else "neither real numbers nor text. Save it as such"
        groups.append(_Group(names, functools.partial(_field, records, field, "utf-8", None), problem))
    return [name for group in groups for name in group.names], len(dataset), groups


def _frame(group: h5py.Group, origin: str) -> tuple[list[str], int, list[_Group]]:
    kind, encoding = _text(group, "pandas_type"), _text(group, "encoding") or "utf-8"
    if kind == "frame" and "axis0" in group:
        groups, count = [], 0
        for k in range(int(group.attrs["nblocks"])):
            values, names = group[f"block{k}_values"], _decoded(group[f"block{k}_items"][()], encoding)
            is_time = _text(values, "value_type").startswith(("datetime", "timedelta"))
            problem = PICKLED if values.dtype == object else _TIMES if is_time else None
            groups.append(_Group(list(map(str, names)), _reader(values), problem))
            count = max(count, 0 if "shape" in values.attrs else len(values))  # an empty one is stored as one value
        return list(map(str, _decoded(group["axis0"][()], encoding))), count, groups
    if kind != "frame_table":
        raise DataError(f"{origin} is a Series, or has several levels of columns. Save a plain DataFrame.")

    dataset, groups = group["table"], []
    records = _reader(dataset)
    for field in _pickled_names(group, "values_cols"):
        absent = _text(dataset, f"{field}_nan_rep") or _text(group, "nan_rep") or "nan"
        read: Any = functools.partial(_field, records, field, encoding, absent)
        if _text(dataset, f"{field}_meta") == "category":
            stored = group.get(f"meta/{field}/meta/table")
            classes = [] if stored is None else _decoded(_reader(stored)(0, len(stored))["values"], encoding).tolist()
            read = functools.partial(
                _categories, read, np.array([*map(str, classes), ""], object)
            )  # -1 is a missing value
        is_time = _text(dataset, f"{field}_dtype").startswith(("datetime", "timedelta"))
        groups.append(_Group(_pickled_names(dataset, f"{field}_kind"), read, _TIMES if is_time else None))
    levels = _pickled_names(group, "levels")  # those of an index are stored as columns
    names = [name for name in _pickled_names(group, "non_index_axes")[1:] if name not in levels]
    return names, len(dataset), [each for each in groups if not {*each.names} <= {*levels}]


def _reader(dataset: h5py.Dataset) -> Callable[[int, int], np.ndarray]:
    """Keeps the last rows, for the other fields."""

    @functools.lru_cache(1)
    def read(start: int, stop: int) -> np.ndarray:
        stored = dataset.id.get_type()
        if "CLASS" not in dataset.attrs or dataset.dtype.hasobject or stored.get_size() != dataset.dtype.itemsize:
            return dataset[start:stop]
        # HDF5 cannot convert the bit fields in which PyTables keeps booleans, so the bytes are taken as they are.
        out, space = np.empty((stop - start, *dataset.shape[1:]), dataset.dtype), dataset.id.get_space()
        space.select_hyperslab((start,) + (0,) * (dataset.ndim - 1), out.shape)
        dataset.id.read(h5py.h5s.create_simple(out.shape), space, out, stored)
        return out

    return read


def _field(records: Any, field: str, encoding: str, absent: str | None, start: int, stop: int) -> np.ndarray:
    values = _decoded(records(start, stop)[field], encoding)
    return np.where(values == absent, "", values) if values.dtype == object else values


def _categories(codes: Any, classes: np.ndarray, start: int, stop: int) -> np.ndarray:
    return classes[codes(start, stop)]


def _decoded(values: np.ndarray, encoding: str) -> np.ndarray:
    if values.dtype.kind not in "SO":
        return values
    return np.strings.decode(values.astype(bytes), encoding, "backslashreplace").astype(object)


def _text(item: Any, name: str) -> str:
    value = item.attrs.get(name)
    return value.decode(errors="replace") if isinstance(value, bytes) and value != b"N." else ""  # a pickled None


def _pickled_names(item: Any, name: str) -> list[str]:
    """The strings and numbers in a pickled list, from a listing of its opcodes, which runs none of them."""
    value = item.attrs.get(name)
    opcodes = pickletools.genops(bytes(value)) if isinstance(value, bytes) else ()
    return [str(each) for code, each, _ in opcodes if code.name in ("UNICODE", "STRING", "INT", "LONG", "FLOAT")]
