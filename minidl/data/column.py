"""A column holds the rows of one top, from one part or from many laid end to end."""

import contextlib
import itertools
import math
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import CancelledError

import numpy as np

from minidl.data.parts import RESIDENT_BYTES, TEXT, Part, assign, rows_within
from minidl.data.scratch import unpack
from minidl.errors import DataError

READ_VALUES = 2**22  # the most that one read takes, unless compressed chunks are taller
TALLEST_READ_VALUES = 2**26
GAP_VALUES = 2**14  # reading over a gap this small is cheaper than another read

Arrays = dict[str, np.ndarray]  # rows by top


class Column:
    """Rows come out as `dtype`: float32, but int64 for one whole number per row and objects for text.

    `compact_dtype` loses no more than that, and keeps small integers small.
    """

    def __init__(self, parts: Sequence[Part]) -> None:
        self.parts = [part for part in parts if part.shape[0]] or list(parts[:1])
        first = self.parts[0]
        self.shape = first.shape[1:]
        self.size = math.prod(self.shape)
        for part in self.parts:
            if part.shape[1:] != self.shape and not self.size == math.prod(part.shape[1:]) == 1:
                raise DataError(f"{part.name} has rows of shape {part.shape[1:]}, but {first.name} has {self.shape}.")
            if (part.dtype.kind in "biuf") != (first.dtype.kind in "biuf"):
                raise DataError(f"{part.name} holds {part.dtype}, but {first.name} {first.dtype}: text and numbers.")
        if not self.size:
            raise DataError(f"{first.name} has the shape {first.shape}: its rows hold no values.")
        self.starts = np.cumsum([0] + [part.shape[0] for part in self.parts])
        self.dtype, self.compact_dtype = _dtypes({part.dtype for part in self.parts}, self.size)
        self.is_finite = all(part.dtype.kind != "f" for part in self.parts)
        self._copy: tuple[object, np.ndarray] | None = None

    def __len__(self) -> int:
        return int(self.starts[-1])

    def __getstate__(self) -> dict[str, object]:
        return self.__dict__ | {"_copy": None}

    def where(self, row: int) -> str:
        """A row as a message names it: file, dataset, and row within that file."""
        index = np.searchsorted(self.starts, row, side="right") - 1
        return f"{self.parts[index].name}, row {row - self.starts[index]}"

    @property
    def chunk_rows(self) -> int:
        return 1 if self._copy is not None else max(part.chunk_rows for part in self.parts)

    def in_memory(self) -> np.ndarray | None:
        """All rows, if they can be indexed directly."""
        if self._copy is not None:
            return self._copy[1]
        return self.parts[0].in_memory() if len(self.parts) == 1 else None

    def refresh(self) -> None:
        """Forget a copy of files that have changed since it was made."""
        if self._copy is not None and self._copy[0] != [part.version() for part in self.parts]:
            self._copy = None

    def keep(self, limit: int = RESIDENT_BYTES) -> None:
        """Hold the files' rows in memory, if they take at most `limit` bytes."""
        self.refresh()
        if self._copy is None and len(self) * self.size * self.compact_dtype.itemsize <= limit:
            versions = [part.version() for part in self.parts]
            if None not in versions and not any(part.unwritten() for part in self.parts):
                with contextlib.suppress(DataError):  # a damaged stretch raises when it is due, if ever
                    self._copy = versions, self.take(np.arange(len(self)), self.empty(len(self), compact=True))

    def unpack(self, tallest: int) -> None:
        """Move the parts whose compressed chunks are over `tallest` rows high to scratch space."""
        if self.in_memory() is None:
            self.parts = unpack(self.parts, tallest, self.compact_dtype, rows_within(TALLEST_READ_VALUES, self.shape))

    def empty(self, rows: int, compact: bool = False) -> np.ndarray:
        return np.empty((rows, *self.shape), self.compact_dtype if compact else self.dtype)

    def take(self, rows: np.ndarray, out: np.ndarray | None = None, stop: threading.Event | None = None) -> np.ndarray:
        """The given rows, in any order. Setting `stop` cancels a long read."""
        out = self.empty(len(rows)) if out is None else out
        if (array := self.in_memory()) is not None:
            return gather(array, rows, out)
        ascending = bool((rows[1:] > rows[:-1]).all())
        order = np.arange(len(rows)) if ascending else np.argsort(rows)
        rows = rows if ascending else rows[order]
        bounds = np.searchsorted(rows, self.starts)
        for index in np.flatnonzero(np.diff(bounds)):
            part, these = self.parts[index], slice(bounds[index], bounds[index + 1])
            local, places = rows[these] - self.starts[index], order[these]
            with part.reader() as read:
                for run in self._runs(local, part.chunk_rows):
                    if stop is not None and stop.is_set():
                        raise CancelledError
                    first, count = int(local[run.start]), int(local[run.stop - 1] - local[run.start]) + 1
                    if ascending and count == run.stop - run.start:
                        read(first, out[places[run.start] :][:count])
                    else:
                        stretch = self.empty(count, compact=True)
                        read(first, stretch)
                        out[places[run]] = stretch[local[run] - first]
        return out

    def _runs(self, rows: np.ndarray, chunk_rows: int) -> Iterator[slice]:
        """Cut ascending rows into stretches that are each best read at once."""
        span = chunk_rows * max(1, rows_within(READ_VALUES, self.shape) // chunk_rows)
        span = min(span, rows_within(TALLEST_READ_VALUES, self.shape))
        gap = max(chunk_rows, rows_within(GAP_VALUES, self.shape))
        cuts = np.flatnonzero((np.diff(rows) > gap) | (np.diff(rows // span) > 0)) + 1
        return itertools.starmap(slice, itertools.pairwise([0, *cuts.tolist(), len(rows)]))


def gather(array: np.ndarray, rows: np.ndarray, out: np.ndarray) -> np.ndarray:
    """`out[:] = array[rows]`, by NumPy calls that release the GIL."""
    if array.dtype == out.dtype != TEXT and array.flags.c_contiguous and array.flags.aligned:
        array.take(rows, axis=0, out=out, mode="clip")  # the default mode works through a second buffer
    else:
        assign(out, array[rows])  # `take` would first copy the whole of a strided array
    return out


def _dtypes(stored: set[np.dtype], row_values: int) -> tuple[np.dtype, np.dtype]:
    if any(dtype.kind not in "biuf" for dtype in stored):
        return TEXT, TEXT
    common, float32 = np.result_type(*stored).newbyteorder("="), np.dtype(np.float32)
    if common.kind == "f":
        return float32, float32
    if row_values == 1 and np.can_cast(common, np.int64):
        return np.dtype(np.int64), common
    return float32, common if common.itemsize < 4 else float32
