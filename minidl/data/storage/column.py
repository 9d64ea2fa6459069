"""A column holds the rows of one top, from one part or from many laid end to end."""

import contextlib
import itertools
import math
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import CancelledError
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from minidl.data import ragged, selection
from minidl.data.ragged import RAGGED
from minidl.data.sampler import WINDOW_ROWS
from minidl.data.storage.derived import CutPart, decoded, picked
from minidl.data.storage.parts import RESIDENT_BYTES, TEXT, Box, Part, assign, cast, extent, rows_within, whole
from minidl.data.storage.scratch import unpack
from minidl.data.tables.names import Names, places
from minidl.data.threads import in_parallel
from minidl.errors import DataError

READ_VALUES = 2**22  # the most that one read takes, unless compressed chunks are taller
TALLEST_READ_VALUES = 2**26
GAP_VALUES = 2**14  # reading over a gap this small is cheaper than another read
TASK_VALUES = 2**18  # what one core reads at a time, where several share the work
LARGE_ROW = 2**20  # values, from which a pass over all rows takes each in slabs
SLAB_VALUES = 2**18
BAND_VALUES = 2**24  # of a row, inflated at once for its slabs
TEXT_BYTES = 64  # of a short string in Python


@dataclass(frozen=True)
class Conversion:
    """From stored values to a column's."""

    names: Names | None = None  # the named columns to take, in order; by default those of the first part with names
    decode: bool = False  # apply netCDF's scale and fill values
    kept_fill: Any = None  # a fill value that is a label
    blank_is_missing: bool = False  # for text
    wide: bool = False  # give float64 where float32 cannot hold the stored type


class Column:
    """Rows come out as `dtype`: float32 unless `wide`, but 64-bit integers for one per row, and objects for text.

    `compact_dtype` loses no more than that, and keeps small integers small. A column reads its files as they were
    when it was made, or raises; `current` gives one for the files as they are now.
    Rows that differ along some `free` axes come out `RAGGED`. Then `sizes` has the shape of each, `shape` has room for
    all, and `size` is the mean number of their values.
    """

    def __init__(self, stored: Sequence[Part], conversion: Conversion) -> None:
        self.stored, self.conversion = [part for part in stored if part.shape[0]] or list(stored[:1]), conversion
        self.names = conversion.names or next((part.names for part in self.stored if part.names), None)
        self.parts = [self._converted(part) for part in self.stored]
        first = self.parts[0]
        self.shape, self.free = first.shape[1:], tuple[int, ...]()
        self.sizes: np.ndarray | None = None
        if any(part.sizes is not None for part in self.stored):
            self._take_sizes()
        self.size = math.ceil(self.sizes.prod(axis=1).mean()) if self.sizes is not None else math.prod(self.shape)
        for part in self.parts:
            if part.shape[1:] != self.shape and not (self.free or self.size == math.prod(part.shape[1:]) == 1):
                raise DataError(f"{part.name} has rows of shape {part.shape[1:]}, but {first.name} has {self.shape}.")
            if (part.dtype.kind in "biuf") != (first.dtype.kind in "biuf"):
                raise DataError(f"{part.name} holds {part.dtype}, but {first.name} {first.dtype}: text and numbers.")
        if not self.size:
            raise DataError(f"{first.name} has the shape {first.shape}: its rows hold no values.")
        self.starts = np.cumsum([0] + [part.shape[0] for part in self.parts])
        types = {part.dtype for part in self.parts}
        self.dtype, self.compact_dtype = _dtypes(types, math.prod(self.shape), conversion.wide)
        self._slab_dtype = np.dtype(np.uint8) if self.compact_dtype.kind == "b" else self.compact_dtype
        if self.free:
            self.compact_dtype = self.dtype
        self.is_whole = all(dtype.kind in "biu" for dtype in types)  # so no value is missing
        self.exceeds_float32 = self.dtype != TEXT and not all(np.can_cast(dtype, np.float32) for dtype in types)
        self.is_decoded = conversion.decode and any(any(part.codings) for part in self.stored)
        self._copy: np.ndarray | None = None

    def _converted(self, part: Part) -> Part:
        stored = set(part.codings) if self.conversion.decode else set()
        codings = {each: each.keeping(self.conversion.kept_fill) for each in stored if each}
        if any(None in (each.scale, each.offset) for each in codings):
            raise DataError(
                f"{part.name} has a scale_factor or add_offset that is not one number. To read the stored values as "
                "they are, give the data layer decode=False."
            )
        wanted, count = places(part.names, self.names, part.name), len(part.names or ())
        part = decoded(part, [each and codings[each] for each in part.codings]) if codings else part
        return picked(part, count, wanted) if wanted else part

    def _take_sizes(self) -> None:
        tables, first = [], self.parts[0]
        for stored, part in zip(self.stored, self.parts, strict=True):
            if len(part.shape) != len(first.shape):
                raise DataError(f"{part.name} has rows of shape {part.shape[1:]}, but {first.name} has {self.shape}.")
            full = np.tile(np.array(part.shape[1:], np.int64), (part.shape[0], 1))
            tables.append(full if stored.sizes is None else np.minimum(stored.sizes, full))  # names may pick channels
        sizes = np.concatenate(tables)
        self.free = ragged.differing_axes(sizes) or tuple(part.cut_axis for part in self.stored if part.padded)[:1]
        if self.free and len(sizes):
            self.shape, self.sizes = tuple(sizes.max(axis=0).tolist()), sizes
            self.parts = [
                CutPart(part, table) if stored.padded or stored.sizes is None else part
                for stored, part, table in zip(self.stored, self.parts, tables, strict=True)
            ]

    def __len__(self) -> int:
        return int(self.starts[-1])

    def __reduce__(self) -> tuple[Any, ...]:
        return Column, (self.stored, self.conversion)  # without the copies in memory and in scratch space

    def converted(self, **changes: Any) -> "Column":
        conversion = replace(self.conversion, **changes)
        return self if conversion == self.conversion else Column(self.stored, conversion)

    def widened(self) -> "Column":
        return self.converted(wide=True) if self.exceeds_float32 and self.dtype == np.float32 else self

    def current(self) -> "Column":
        stored = [part.current() for part in self.stored]
        return self if stored == self.stored else Column(stored, replace(self.conversion, names=self.names))

    def part_at(self, row: int) -> Part:
        return self.stored[np.searchsorted(self.starts, row, side="right") - 1]

    def where(self, row: int) -> str:
        """A row as a message names it: file, dataset, and row within that file."""
        index = np.searchsorted(self.starts, row, side="right") - 1
        return self.stored[index].where(row - self.starts[index])

    def extents(self) -> Iterator[tuple[Part, int, int]]:
        """Each stored part, with the rows at which it starts and stops."""
        return zip(self.stored, self.starts[:-1].tolist(), self.starts[1:].tolist(), strict=True)

    @property
    def outline(self) -> list[int | None]:
        return [None if axis in self.free else size for axis, size in enumerate(self.shape)]

    @property
    def chunk_rows(self) -> int:
        return 1 if self._copy is not None else max(part.chunk_rows for part in self.parts)

    @property
    def is_compressed(self) -> bool:
        """Whether reading it is work for all cores."""
        return self._copy is None and any(part.is_compressed for part in self.parts)

    @property
    def is_large(self) -> bool:
        return math.prod(self.shape) > LARGE_ROW

    def sizes_of(self, rows: np.ndarray) -> np.ndarray:
        return np.tile(np.array(self.shape, np.int64), (len(rows), 1)) if self.sizes is None else self.sizes[rows]

    def in_memory(self) -> np.ndarray | None:
        """All rows, if they can be indexed directly."""
        return self.parts[0].in_memory() if self._copy is None and len(self.parts) == 1 else self._copy

    def keep(self, limit: int = RESIDENT_BYTES) -> None:
        """Hold the files' rows in memory, if they take at most `limit` bytes."""
        needed = len(self) * self.size * (TEXT_BYTES if self.dtype == TEXT else self.compact_dtype.itemsize)
        if self._copy is None and needed <= limit and all(part.identity and not part.unwritten for part in self.stored):
            copy = self.empty(len(self), compact=True)
            with contextlib.suppress(DataError):  # a damaged chunk raises when it is due, if ever
                for rows in selection.pieces(range(len(self)), WINDOW_ROWS):
                    self.take(rows, copy[rows[0] : rows[-1] + 1])
                self._copy = copy

    def unpack(self, tallest: int) -> None:
        """Move the parts whose compressed chunks are over `tallest` rows high to scratch space."""
        if self.in_memory() is None:
            inner = [part.source if isinstance(part, CutPart) else part for part in self.parts]
            copies = unpack(inner, tallest, self.compact_dtype, rows_within(TALLEST_READ_VALUES, math.prod(self.shape)))
            pairs = zip(copies, self.parts, strict=True)
            self.parts = [CutPart(new, old.true_sizes) if isinstance(old, CutPart) else new for new, old in pairs]

    def empty(self, rows: int, compact: bool = False) -> np.ndarray:
        if self.free:
            return np.empty(rows, RAGGED)
        return np.empty((rows, *self.shape), self.compact_dtype if compact else self.dtype)

    def take(self, rows: np.ndarray, out: np.ndarray | None = None, stop: threading.Event | None = None) -> np.ndarray:
        """The given rows, in any order. Setting `stop` cancels a long read."""
        out = self.empty(len(rows)) if out is None else out
        if (array := self.in_memory()) is not None:
            gather(array, rows, out)
        elif (rows[1:] > rows[:-1]).all():
            self._read_ascending(rows, out, stop)
        else:
            distinct, inverse = np.unique(rows, return_inverse=True)
            return gather(self.take(distinct, self.empty(len(distinct), compact=True), stop), inverse, out)
        if self.free:
            out[...] = ragged.of(cast(row, self.dtype) for row in out["row"])
        return self._finished(out)

    def _read_ascending(self, rows: np.ndarray, out: np.ndarray, stop: threading.Event | None) -> None:
        bounds, tasks = np.searchsorted(rows, self.starts).tolist(), []
        for index in np.flatnonzero(np.diff(bounds)).tolist():
            part, these = self.parts[index], slice(bounds[index], bounds[index + 1])
            local, target = rows[these] - self.starts[index], out[these]
            pieces = _pieces(local, part.chunk_rows, self.size) if part.is_direct else [slice(None)]
            tasks += [(index, local[each], target[each]) for each in pieces]
        most = len(rows) * self.size // (TASK_VALUES if self.is_compressed else 4 * TASK_VALUES)
        in_parallel(lambda task: self._read(stop, *task), tasks, most * all(part.is_direct for part in self.parts))

    def view(self, rows: selection.Rows) -> np.ndarray:
        """As `take`, but only to look at: neighbours in memory are not copied."""
        array = self.in_memory()
        if isinstance(rows, range) and rows.step == 1 and array is not None and array.dtype == self.dtype != TEXT:
            return array[rows.start : rows.stop]
        return self.take(selection.spelled_out(rows))

    def take_boxes(self, rows: np.ndarray, boxes: Sequence[Box], out: Any) -> None:
        """Fill each array in `out` with a box of a row."""
        if (array := self.in_memory()) is not None:
            stored = ragged.rows_of(array)
            for row, box, room in zip(rows.tolist(), boxes, out, strict=True):
                assign(room, stored[row][box])
        else:
            owners = np.searchsorted(self.starts, rows, side="right") - 1
            for index in np.unique(owners).tolist():
                with self.parts[index].reader() as read:
                    for each in np.flatnonzero(owners == index).tolist():
                        read(int(rows[each] - self.starts[index]), out[each][None], boxes[each])
        for room in out if self.conversion.blank_is_missing else ():
            self._finished(room)

    def slabs(self, row: int, axes: Sequence[int]) -> Iterator[np.ndarray]:
        """A row in pieces of bounded size, whole along all but `axes`, and in C order along those.

        Small integers stay small. An empty row has no pieces.
        """
        shape = self.sizes_of(rows := np.array([row]))[0].tolist()
        is_plain = self.in_memory() is not None or (self.part_at(row).is_direct and not self.is_compressed)
        most = SLAB_VALUES if is_plain else BAND_VALUES
        for band in _slabs(shape, axes, most) if all(shape) else ():
            self.take_boxes(rows, [band], [values := np.empty(extent(band), self._slab_dtype)])
            yield from (values[box] for box in _slabs(values.shape, axes, SLAB_VALUES))

    def _read(self, stop: threading.Event | None, index: int, rows: np.ndarray, out: np.ndarray) -> None:
        """Ascending rows of one part."""
        part = self.parts[index]
        if stop is not None and stop.is_set():
            raise CancelledError
        if 4 * np.count_nonzero(np.diff(rows) > 1) >= len(rows) and part.read_apart(rows, out):
            return
        with part.reader() as read:
            for run in _runs(rows, part.chunk_rows, self.stored[index].row_values):
                if stop is not None and stop.is_set():
                    raise CancelledError
                first, count = int(rows[run.start]), int(rows[run.stop - 1] - rows[run.start]) + 1
                if count == run.stop - run.start:
                    read(first, out[run])
                else:
                    span = self.empty(count, compact=True)
                    read(first, span)
                    out[run] = span[rows[run] - first]

    def _finished(self, values: np.ndarray) -> np.ndarray:
        if self.conversion.blank_is_missing:
            for each in values["row"] if values.dtype == RAGGED else [values]:
                each[each == ""] = None
        return values


def _pieces(rows: np.ndarray, chunk_rows: int, row_values: int) -> list[slice]:
    """Cut ascending rows into tasks, of which no two share a chunk."""
    firsts = rows[:: rows_within(TASK_VALUES, row_values)] // chunk_rows * chunk_rows
    cuts = np.unique(np.searchsorted(rows, firsts)).tolist()
    return list(itertools.starmap(slice, itertools.pairwise([*cuts, len(rows)])))


def _slabs(shape: Sequence[int], axes: Sequence[int], most: int) -> Iterator[Box]:
    """Boxes of about `most` values. Their heights are powers of two, as those of chunks tend to be."""
    ranges, size = [[each] for each in whole(shape)], math.prod(shape)
    for axis in axes:
        if size > most:
            height = 1 << rows_within(most, size // shape[axis]).bit_length() - 1
            ranges[axis] = [slice(at, min(at + height, shape[axis])) for at in range(0, shape[axis], height)]
            size = size // shape[axis] * height
    return itertools.product(*ranges)


def _runs(rows: np.ndarray, chunk_rows: int, row_values: int) -> Iterator[slice]:
    """Cut ascending rows into runs that are each best read at once."""
    span = chunk_rows * max(1, rows_within(READ_VALUES, row_values) // chunk_rows)
    span = min(span, rows_within(TALLEST_READ_VALUES, row_values))
    first, last = int(rows[0]), int(rows[-1])
    if last - first + 1 == len(rows):  # no gaps, which spares some passes over the rows
        cuts = np.arange(span - first % span, len(rows), span)
    else:
        gap = max(chunk_rows, rows_within(GAP_VALUES, row_values))
        cuts = np.flatnonzero((np.diff(rows) > gap) | (np.diff(rows // span) > 0)) + 1
    return itertools.starmap(slice, itertools.pairwise([0, *cuts.tolist(), len(rows)]))


def gather(array: np.ndarray, rows: np.ndarray, out: np.ndarray) -> np.ndarray:
    """`out[:] = array[rows]`, by NumPy calls that release the GIL."""
    if array.dtype == out.dtype and not array.dtype.hasobject and array.flags.c_contiguous and array.flags.aligned:
        array.take(rows, axis=0, out=out, mode="clip")  # the default mode works through a second buffer
    else:
        assign(out, array[rows])  # `take` would first copy the whole of a strided array
    return out


def _dtypes(stored: set[np.dtype], row_values: int, wide: bool) -> tuple[np.dtype, np.dtype]:
    if any(dtype.kind not in "biuf" for dtype in stored):
        return TEXT, TEXT
    common = np.result_type(*stored).newbyteorder("=")
    if row_values == 1 and all(dtype.kind != "f" for dtype in stored):
        whole = np.dtype(np.int64 if np.can_cast(common, np.int64) or any(d.kind == "i" for d in stored) else np.uint64)
        return whole, whole if common.kind == "f" else common  # NumPy joins int64 and uint64 in float64
    real = np.dtype(np.float64 if wide else np.float32)
    return real, common if common.kind != "f" and common.itemsize < real.itemsize else real
