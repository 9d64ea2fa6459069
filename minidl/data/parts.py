"""A part is one array of rows, wherever it lives: in memory, in a map, or in a dataset of a file."""

import math
import mmap
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import IO, Any

import numpy as np

from minidl.errors import DataError

RESIDENT_BYTES = 2**28  # a column up to this size may stay in memory whole
TEXT = np.dtype(object)

Read = Callable[[int, np.ndarray], None]  # fills an array with the rows from a given one on


class Part(ABC):
    """`stored_shape` is the shape in storage; `shape` has the rows first, which `reverse` may be needed for."""

    chunks: tuple[int, ...] | None = None  # the stored shape of what must be decompressed as one
    origin: object = None  # equal for two parts that draw on the same data
    origin_row = 0  # the row of that data at which this part starts

    def __init__(self, name: str, stored_shape: tuple[int, ...] | None, dtype: np.dtype, reverse: bool) -> None:
        if not stored_shape:
            raise DataError(f"{name} holds a single value or none, where an array with one entry per row is needed.")
        if dtype.kind not in "biufSUTO":
            fields = f" Store each of its fields {dtype.names} as an array of its own." if dtype.names else ""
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

    def version(self) -> object:
        """A value that changes when the part does, or None if there is no telling: then no copy may be kept."""
        return None

    def unwritten(self) -> list[range]:
        """Rows that have room in the storage but were never written."""
        return []

    def copy_from(self, array: Any, start: int, out: np.ndarray) -> None:
        """Read from anything that can be sliced like the stored array."""
        rows = slice(start, start + len(out))
        values = np.asarray(array[..., rows]).T if self.reverse else np.asarray(array[rows])
        assign(out, values.reshape(out.shape))


class ArrayPart(Part):
    """A NumPy array, a memory map, or anything else with `shape`, `dtype` and slices."""

    def __init__(self, name: str, array: Any) -> None:
        super().__init__(name, array.shape and tuple(array.shape), array.dtype, reverse=False)
        self.array = array
        self.origin = id(array)
        if isinstance(array, np.ndarray) and array.strides[0] > 0:  # slices of one array lie on one grid of addresses
            self.origin_row, offset = divmod(array.ctypes.data, array.strides[0])
            self.origin = (offset, array.strides[0])

    def in_memory(self) -> np.ndarray | None:
        if not isinstance(self.array, np.ndarray) or self._large_map() is not None:
            return None
        return np.asarray(self.array.T if self.reverse else self.array)

    @contextmanager
    def reader(self) -> Iterator[Read]:
        mapping = self._large_map()

        def read(start: int, out: np.ndarray) -> None:
            self.copy_from(self.array, start, out)
            if mapping is not None and hasattr(mmap, "MADV_DONTNEED"):
                mapping.madvise(mmap.MADV_DONTNEED)  # or each page read would stay in this process's memory

        yield read

    def _large_map(self) -> mmap.mmap | None:
        """The file mapping under the array, unless it is copy-on-write: dropping its pages would lose changes."""
        owner = self.array
        while owner is not None:
            if isinstance(owner, np.memmap) and isinstance(owner.base, mmap.mmap):
                return owner.base if owner.mode != "c" and owner.nbytes > RESIDENT_BYTES else None
            owner = getattr(owner, "base", None)
        return None


def assign(out: np.ndarray, values: np.ndarray) -> None:
    """Copy and cast. What is too large for float32 becomes infinite, and so makes a bad row."""
    if out.dtype == TEXT:
        out.flat[:] = [each.decode(errors="replace") if isinstance(each, bytes) else str(each) for each in values.flat]
    elif values.dtype.itemsize > out.dtype.itemsize:
        with np.errstate(over="ignore", invalid="ignore"):
            out[...] = values
    else:
        out[...] = values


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
    return max(1, values // math.prod(row_shape))
