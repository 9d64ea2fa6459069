"""Datasets in HDF5 files as parts."""

import importlib
import itertools
import math
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from minidl.data.files import what_it_is
from minidl.data.holes import unwritten_rows, virtual_files
from minidl.data.parts import ArrayPart, Part, Read, read_raw
from minidl.errors import DataError, did_you_mean
from minidl.text import shown

HDF5_ERRORS = (OSError, RuntimeError, KeyError, ValueError, TypeError)  # h5py maps the library's faults to all of these
MOST_LISTED = 20


def open_parts(path: Path, datasets: Mapping[str, str], reverse: bool) -> dict[str, Part]:
    """A checked part for each top, given the path of its dataset in the file."""
    with opened(path) as file:
        return {top: FilePart(path, file, inner, reverse) for top, inner in datasets.items()}


class FilePart(Part):
    """A dataset in a file that is opened for each read. A plain one is read without HDF5, by its offset."""

    def __init__(self, path: Path, file: h5py.File, inner: str, reverse: bool) -> None:
        self.path, self.inner = path, inner
        dataset = _find(file, path, inner)
        super().__init__(f"{shown(path)}, dataset {inner!r}", dataset.shape, dataset.dtype, reverse)
        self._inspect(file, dataset)

    def _inspect(self, file: h5py.File, dataset: h5py.Dataset) -> None:
        self.dtype, self.chunks = dataset.dtype, _check_storage(self.name, dataset)
        home = Path(dataset.file.filename)  # another file, if the dataset is behind an external link
        self.files = list(dict.fromkeys([self.path, home, *virtual_files(self.name, dataset)]))
        self.being_written = file.mode != "r"  # by this process, so the disk may be behind
        self.inspected = self._stamps()
        self.origin = (*self.inspected[0][:2], dataset.name)
        self.holes = unwritten_rows(dataset)
        plain = home == self.path and not self.being_written and not self.holes[0] and dataset.dtype.kind in "iuf"
        plain = plain and dataset.id.get_type() == h5py.h5t.py_create(dataset.dtype)
        self.offset = dataset.id.get_offset() if plain else None

    def _stamps(self) -> list[tuple[int, ...]]:
        try:
            return [(s.st_dev, s.st_ino, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for s in map(os.stat, self.files)]
        except OSError as error:
            raise DataError(f"{self.name} was there when the net was built, but is not now: {error}") from error

    def version(self) -> object:
        return None if self.being_written else self._stamps()

    def unwritten(self) -> list[range]:
        return self.holes[self.reverse]

    @contextmanager
    def reader(self) -> Iterator[Read]:
        if self._stamps() != self.inspected:
            self._inspect_again()
        if (offset := self.offset) is not None and (not self.reverse or math.prod(self.shape[1:]) == 1):
            with _reading(self.name), self.path.open("rb", buffering=0) as plain:
                yield lambda start, out: read_raw(self, plain, offset, start, out)
            return
        with opened(self.path) as file:
            dataset = _find(file, self.path, self.inner)
            _load_filters(self.name, dataset)  # this may be another process than the one that built the part
            yield lambda start, out: _read(self, dataset, start, out)

    def _inspect_again(self) -> None:
        """A file may be mended or moved into place again, but must keep its shape."""
        with opened(self.path) as file:
            dataset = _find(file, self.path, self.inner)
            if dataset.shape != self.stored_shape or unwritten_rows(dataset) != self.holes:
                raise DataError(
                    f"{self.name} has changed since the net was built: its shape was {self.stored_shape} and is "
                    f"{dataset.shape}, or other rows of it are written. Build the net again."
                )
            self._inspect(file, dataset)


class OpenDatasetPart(ArrayPart):
    """An h5py dataset that the user has opened, and keeps open."""

    def __init__(self, name: str, dataset: h5py.Dataset) -> None:
        if not dataset:
            raise DataError(f"{name} is in an HDF5 file that has been closed. Keep it open, or use md.HDF5Data.")
        super().__init__(f"{shown(dataset.file.filename)}, dataset {dataset.name!r}", dataset)
        self.chunks, self.origin = _check_storage(self.name, dataset), dataset.id
        virtual_files(self.name, dataset)
        self.holes = unwritten_rows(dataset)

    def unwritten(self) -> list[range]:
        return self.holes[self.reverse]

    @contextmanager
    def reader(self) -> Iterator[Read]:
        if not self.array:
            raise DataError(f"{self.name} cannot be read: the file has been closed. Keep it open, or use md.HDF5Data.")
        yield lambda start, out: _read(self, self.array, start, out)


def _read(part: Part, dataset: h5py.Dataset, start: int, out: np.ndarray) -> None:
    with _reading(f"{part.name}, rows {start} to {start + len(out) - 1},"):
        if out.dtype == part.dtype and out.dtype.kind != "O" and not part.reverse:
            dataset.read_direct(out.reshape(len(out), *part.shape[1:]), np.s_[start : start + len(out)])
        else:
            part.copy_from(dataset, start, out)


@contextmanager
def _reading(what: str) -> Iterator[None]:
    try:
        yield
    except HDF5_ERRORS as error:
        raise DataError(f"{what} cannot be read, so the file may be truncated or damaged: {error}") from error


@contextmanager
def opened(path: Path) -> Iterator[h5py.File]:
    """The file, to read from. Whatever goes wrong with it inside the block becomes a `DataError`."""
    with _reading(shown(path)):
        try:
            file = h5py.File(path, "r")
        except BlockingIOError as error:
            raise DataError(f"{shown(path)} is locked: another process has it open for writing. Close it.") from error
        except (FileNotFoundError, PermissionError) as error:
            raise DataError(f"{shown(path)} cannot be opened: {os.strerror(error.errno or 0)}.") from error
        except OSError as error:
            if h5py.is_hdf5(path):
                raise
            raise DataError(f"{shown(path)} is {what_it_is(path) or 'not an HDF5 file'}.") from error
        with file:
            yield file


def _find(file: h5py.File, path: Path, inner: str) -> h5py.Dataset:
    found = file.get(inner)
    if isinstance(found, h5py.Dataset):
        return found
    shapes: dict[str, Any] = {}

    def note(name: str, item: object) -> bool | None:
        if isinstance(item, h5py.Dataset) and not str(name).startswith("#"):  # MATLAB keeps its own under #refs#
            shapes[str(name)] = item.shape
        return len(shapes) > 50 * MOST_LISTED or None

    file.visititems(note)
    held = [f"{name!r} {shape}" for name, shape in itertools.islice(shapes.items(), MOST_LISTED)]
    hint = did_you_mean(inner.lstrip("/"), shapes)
    state = "a group, not a dataset, at" if found else "a broken link at" if inner in file else "no dataset"
    raise DataError(
        f"{shown(path)} has {state} {inner!r}. It holds {', '.join(held) or 'no datasets'}"
        f"{', …' if len(shapes) > MOST_LISTED else ''}. {hint + ' ' if hint.startswith('Did') else ''}"
        'To read a top from a dataset of another name, give datasets={"top": "path/in/file"}.'
    )


def _check_storage(name: str, dataset: h5py.Dataset) -> tuple[int, ...] | None:
    """Refuse what cannot be read. Gives the chunks' shape, if it is costly to read less than a chunk."""
    if dataset.dtype.kind == "O" and not h5py.check_string_dtype(dataset.dtype):
        raise DataError(f"{name} holds references (a MATLAB cell array) or rows of varying length. Save one array.")
    if dataset.chunks is None:
        return None
    split_rows = any(chunk < size for chunk, size in zip(dataset.chunks[1:], dataset.shape[1:], strict=True))
    return dataset.chunks if _load_filters(name, dataset) or split_rows else None


def _load_filters(name: str, dataset: h5py.Dataset) -> bool:
    """Make the dataset's filters available, and say whether it has any."""
    creation = dataset.id.get_create_plist()
    filters = [creation.get_filter(index) for index in range(creation.get_nfilters())]
    for code, _, _, title in filters:
        if h5py.h5z.filter_avail(code):
            continue
        cause = f"{name} is compressed with the filter {code} ({title.decode(errors='replace')[:40]!r})"
        try:
            importlib.import_module("hdf5plugin")  # importing it registers its filters
        except ImportError:
            raise DataError(f'{cause}, which needs hdf5plugin: pip install "minidl[filters]"') from None
        if not h5py.h5z.filter_avail(code):
            raise DataError(f"{cause}, which neither HDF5 nor hdf5plugin has. Set HDF5_PLUGIN_PATH to its plugin.")
    return bool(filters)
