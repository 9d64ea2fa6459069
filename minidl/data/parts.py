"""A part is one array of rows, wherever it lives: in memory, in a map, or in a dataset of a file."""

import math
import mmap
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import IO, Any

import numpy as np

from minidl.data.netcdf import Coding
from minidl.data.stamps import changed_error, same_file, stamps, unchanged
from minidl.errors import DataError

RESIDENT_BYTES = 2**28  # a column up to this size may stay in memory whole
TEXT = np.dtype(object)  # strings, and None where one is missing

Read = Callable[[int, np.ndarray], None]  # fills an array with the rows from a given one on
Names = tuple[str, ...]  # a table's columns: one for each entry along axis 1, or for each value of a row


class Part(ABC):
    """`stored_shape` is the shape in storage; `shape` has the rows first, which `reverse` may be needed for."""

    chunks: tuple[int, ...] | None = None  # the stored shape of what must be decompressed as one
    unwritten: Sequence[range] = ()  # rows that have room in the storage, but no values
    names: Names | None = None
    coding: Coding | None = None
    files: Sequence[Path] = ()
    identity: object = None  # stands for the values while they stay the same; None if they may change unnoticed
    origin: object = None  # equal for two parts that draw on the same data
    origin_row = 0  # the row of that data at which this part starts

    def __init__(self, name: str, stored_shape: tuple[int, ...] | None, dtype: np.dtype, reverse: bool = False) -> None:
        if not stored_shape:
            raise DataError(f"{name} holds a single value or none, where an array with one entry per row is needed.")
        if dtype.kind not in "biufSUTO":
            fields = f" Give each of its fields {dtype.names} as an array of its own." if dtype.names else ""
            raise DataError(
                f"{name} has the type {dtype}, where real numbers (or text, for labels) are needed.{fields}"
            )
        self.name, self.stored_shape, self.dtype, self.reverse = name, stored_shape, dtype, reverse

    @property
    def shape(self) -> tuple[int, ...]:
        return self.stored_shape[::-1] if self.reverse else self.stored_shape

    @property
    def chunk_rows(self) -> int:
        """How many rows are decompressed to get at one."""
        return min(self.chunks[-1 if self.reverse else 0], self.shape[0]) if self.chunks else 1

    @abstractmethod
    def reader(self) -> AbstractContextManager[Read]:
        """Open the part. Nothing stays open between reads, so a part can be forked and there can be any number."""

    def in_memory(self) -> np.ndarray | None:
        """The rows, if they can be indexed directly."""
        return None

    def current(self) -> "Part":
        """This part, or a new one if its files have changed."""
        return self

    def refuse_change(self) -> None:  # noqa: B027
        """Raise if they have. Each read does."""


class ArrayPart(Part):
    """A NumPy array, or anything else with `shape`, `dtype` and slices."""

    def __init__(self, name: str, array: Any) -> None:
        super().__init__(name, array.shape and tuple(array.shape), array.dtype)
        self.array, self.origin = array, id(array)
        if isinstance(array, np.ndarray) and array.strides[0] > 0:  # slices of one array lie on one grid of addresses
            self.origin_row, offset = divmod(array.ctypes.data, array.strides[0])
            self.origin = (offset, array.strides[0])

    def in_memory(self) -> np.ndarray | None:
        if not isinstance(self.array, np.ndarray):
            return None
        return np.asarray(self.array.T if self.reverse else self.array)

    @contextmanager
    def reader(self) -> Iterator[Read]:
        yield self._read

    def _read(self, start: int, out: np.ndarray) -> None:
        rows = slice(start, start + len(out))
        values = unmasked(self.array[..., rows]).T if self.reverse else unmasked(self.array[rows])
        assign(out, values.reshape(out.shape))


class MapPart(ArrayPart):
    """A view of the memory map `whole`. Only a read-only one tells of changes: the user may write to any other."""

    def __init__(self, name: str, array: np.ndarray, whole: np.memmap, reverse: bool = False) -> None:
        super().__init__(name, array)
        self.whole, self.reverse = whole, reverse
        self.files = [Path(whole.filename)] if whole.filename else []
        self.stamps = stamps(self.files if whole.mode == "r" else [])
        if any(self.stamps):
            start = array.ctypes.data - whole.ctypes.data + whole.offset
            self.identity = (*self.stamps, start, array.strides, array.dtype.str)

    def __reduce__(self) -> tuple[Any, ...]:
        return ArrayPart, (self.name, np.asarray(self.array)), {"reverse": self.reverse}  # pickling copies the rows

    def current(self) -> Part:
        return MapPart(self.name, self.array, self.whole, self.reverse) if self._is_rewritten() else self

    def refuse_change(self) -> None:
        if self._is_rewritten():
            raise changed_error(self.name)

    def in_memory(self) -> np.ndarray | None:
        return None if self.identity or self._drops_pages() else super().in_memory()

    def _read(self, start: int, out: np.ndarray) -> None:
        self.refuse_change()  # first, since reading past the end of a shortened file kills the process
        super()._read(start, out)
        self.refuse_change()
        if self._drops_pages():
            self.whole.base.madvise(mmap.MADV_DONTNEED)  # type: ignore[union-attr]

    def _is_rewritten(self) -> bool:
        """A file that was deleted or replaced is not: the map holds on to the old one."""
        return (
            bool(self.identity) and same_file(self.stamps[0], self.files[0]) and not unchanged(self.stamps, self.files)
        )

    def _drops_pages(self) -> bool:
        """Each page read would stay in this process's memory. Those of a copy-on-write map must: they hold changes."""
        return self.whole.nbytes > RESIDENT_BYTES and self.whole.mode != "c" and hasattr(mmap, "MADV_DONTNEED")


class DerivedPart(Part):
    """The values of `source` after `coding`, and only the named entries `picked`."""

    def __init__(self, source: Part, coding: Coding | None, picked: list[int] | None) -> None:
        rows, *row = source.shape
        if picked is not None and len(picked) != len(source.names or ()):
            row = [len(picked), *row[1:]] if len(source.names or ()) == row[0] else [len(picked)]
        shape = (rows, *row)
        super().__init__(source.name, shape, coding.dtype if coding else source.dtype)
        self.source, self.coding, self.picked = source, coding, picked
        self.chunks = (source.chunk_rows,)

    @contextmanager
    def reader(self) -> Iterator[Read]:
        names, stored = self.source.names or (), self.source.dtype if self.source.dtype.kind in "biuf" else TEXT

        def read(start: int, out: np.ndarray) -> None:
            read_source(start, values := np.empty((len(out), *self.source.shape[1:]), stored))
            values = values if self.picked is None else values.reshape(len(out), len(names), -1)[:, self.picked]
            assign(out, (self.coding.decode(values) if self.coding else values).reshape(out.shape))

        with self.source.reader() as read_source:
            yield read


def array_part(name: str, array: Any) -> Part:
    """A `MapPart` if a memory map lies under the array."""
    owner = array
    while owner is not None:
        if isinstance(owner, np.memmap) and isinstance(owner.base, mmap.mmap):
            return MapPart(name, array, owner)
        owner = getattr(owner, "base", None)
    return ArrayPart(name, array)


def unmasked(values: Any) -> np.ndarray:
    """With missing values in place of masked ones, which would otherwise pass for data."""
    if not np.ma.is_masked(values):
        return np.asarray(values)
    return values.astype(np.result_type(values, np.float32) if values.dtype.kind in "biuf" else TEXT).filled(np.nan)


def is_missing(value: object) -> bool:
    """For an entry of an array of objects: None, NaN, or pandas' NA or NaT."""
    return value is None or type(value).__name__ == "NAType" or (not isinstance(value, np.ndarray) and value != value)


def assign(out: np.ndarray, values: np.ndarray) -> None:
    """Copy and cast. What is too large for float32 becomes infinite, and so makes a bad row."""
    if out.dtype == TEXT:
        out.flat[:] = [each if type(each) is str else _as_text(each) for each in values.flat]
    elif values.dtype.itemsize > out.dtype.itemsize:
        with np.errstate(over="ignore", invalid="ignore"):
            out[...] = values
    else:
        out[...] = values


def _as_text(value: object) -> str | None:
    return value.decode(errors="replace") if isinstance(value, bytes) else None if is_missing(value) else str(value)


def read_raw(part: Part, file: IO[bytes], offset: int, start: int, out: np.ndarray) -> None:
    """Fill `out` with the rows from `start` on, of a part stored in C order at `offset`, without the GIL."""
    stored = out if out.dtype == part.dtype else np.empty(out.shape, part.dtype)
    room = stored.reshape(-1).view(np.uint8).data
    offset += start * math.prod(part.shape[1:]) * part.dtype.itemsize
    while room:
        if not (count := os.preadv(file.fileno(), [room], offset)):  # by offset: forked processes share a position
            raise DataError(f"{part.name} ends before row {start + len(out) - 1}: the file has been cut short.")
        room, offset = room[count:], offset + count
    if stored is not out:
        assign(out, stored)


def rows_within(values: int, row_shape: tuple[int, ...]) -> int:
    """How many rows hold about `values` values; at least one."""
    return max(1, values // max(1, math.prod(row_shape)))
