"""A part is one array of rows, wherever it lives: in memory, in a map, or in a dataset of a file."""

import math
import mmap
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from minidl.data import ragged
from minidl.data.ragged import RAGGED
from minidl.data.storage.netcdf import Coding
from minidl.data.storage.stamps import changed_error, same_file, stamps, unchanged
from minidl.data.tables.names import Names
from minidl.errors import DataError

RESIDENT_BYTES = 2**28  # a column up to this size may stay in memory whole
TEXT = np.dtype(object)  # strings, and None where one is missing

Box = tuple[slice, ...]  # a start and a stop for each axis


class Read(Protocol):
    def __call__(self, start: int, out: np.ndarray, box: Box = (), /) -> None:
        """Fill `out` with the rows from `start` on; or with just that `box` of the one row."""


class Part(ABC):
    """`stored_shape` is the shape in storage; `shape` has the rows first, which `reverse` may be needed for.

    With `sizes`, each row has its own shape, and `shape` has room for all. Unless they are stored `padded`, such rows
    are read into a `RAGGED` array, or into an ordinary one if they are equal.
    """

    chunks: tuple[int, ...] | None = None  # the stored shape of what must be decompressed as one
    unwritten: Sequence[range] = ()  # rows that have room in the storage, but no values
    fill: Any = 0  # what storage that was set aside holds until it is written
    names: Names | None = None
    packed: str | None = None  # how `pack` read the files that these rows come from
    codings: Sequence[Coding | None] = ()  # one for all rows, or one for each if they are stored at their own sizes
    sizes: np.ndarray | None = None
    padded, cut_axis = False, 0
    members: Sequence[str] | None = None  # the name of each row, in a group
    files: Sequence[Path] = ()
    identity: object = None  # stands for the values while they stay the same; None if they may change unnoticed
    origin: object = None  # equal for two parts that draw on the same data
    is_direct = False  # whether it is read without HDF5, so that several cores are quicker than one
    is_compressed = False
    is_thread_safe = True  # as another library's array need not be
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

    @property
    def row_values(self) -> int:
        """How many values are read for a row, on average."""
        if self.sizes is None or self.padded:
            return math.prod(self.shape[1:])
        return math.ceil(self.sizes.prod(axis=1).sum() / max(1, len(self.sizes)))

    def where(self, row: int) -> str:
        return f"{self.name}, row {row}" + (f" ({self.members[row]!r})" if self.members else "")

    def cut(self, given: "Part") -> None:
        """Take the rows to be padded. `given` has their true sizes along one axis, or along each of the last few."""
        (rows, *full), cause = self.shape, f"{given.name} should hold the sizes of the rows of {self.name}"
        count = 1 if math.prod(given.shape) == rows else given.shape[-1]
        if given.dtype.kind not in "iuf" or given.shape not in [(rows,), (1, rows), (rows, count)] or count > len(full):
            raise DataError(
                f"{cause}, whose shape is {self.shape}: a number for each row, or one for each of its last few axes. "
                f"It holds {given.dtype} of shape {given.shape}."
            )
        assign(values := np.empty(given.shape), given.read(0, given.shape[0]))
        values = values.reshape(rows, count)
        if self.sizes is not None and (free := ragged.differing_axes(self.sizes)):
            if any(np.array_equal(values, each) for each in (self.sizes[:, -count:], self.sizes[:, free])):
                return
            raise DataError(f"{self.name} has rows of its own sizes, not those of {given.name}. Leave out sizes=.")
        axes = list(range(len(full) - count, len(full)))
        if count == 1 and (longest := values.max(initial=0)) != full[-1]:  # the channels may come last
            exact = [axis for axis, size in enumerate(full) if size == longest]
            if exact and longest < full[-1] and longest > 1:
                raise DataError(
                    f"{cause}, whose shape is {self.shape}, and they would fit axis {exact[-1] + 1} as well as the "
                    f"last. Give each row's whole shape, as an array of shape {(rows, len(full))}."
                )
            axes = [axis for axis, size in enumerate(full) if size >= longest][-1:] or axes
        limits = [full[axis] for axis in axes]
        if (wrong := ~((values >= 0) & (values <= limits) & (values == np.floor(values)))).any():
            row, axis = np.argwhere(wrong)[0]
            raise DataError(f"{cause}: whole numbers up to {limits[axis]}. For row {row} it has {values[row, axis]:g}.")
        self.sizes, self.padded, self.cut_axis = np.tile(full, (rows, 1)), True, axes[-1]
        self.sizes[:, axes] = values

    @abstractmethod
    def reader(self) -> AbstractContextManager[Read]:
        """Open the part. Nothing stays open between reads, so a part can be forked and there can be any number."""

    def empty(self, rows: int) -> np.ndarray:
        """Room for rows as they are stored."""
        if self.sizes is not None and not self.padded:
            return np.empty(rows, RAGGED)
        return np.empty((rows, *self.shape[1:]), self.dtype if self.dtype.kind in "biuf" else TEXT)

    def read(self, start: int, stop: int) -> np.ndarray:
        with self.reader() as read:
            read(start, values := self.empty(stop - start))
        return values

    def read_apart(self, rows: np.ndarray, out: np.ndarray) -> bool:
        """Read these rows and none between them, if that is cheap. Says whether it did."""
        return False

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
        self.array, self.origin, self.is_thread_safe = array, id(array), isinstance(array, np.ndarray)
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

    def _read(self, start: int, out: np.ndarray, box: Box = ()) -> None:
        rows = slice(start, start + len(out))
        values = (
            unmasked(self.array[..., *box[::-1], rows]).T
            if self.reverse
            else unmasked(self.array[(rows, *box) if box else rows])
        )
        assign(out, values.reshape(out.shape))


class ListPart(ArrayPart):
    """Arrays that are each a row."""

    def __init__(self, name: str, rows: Sequence[np.ndarray]) -> None:
        self.array, self.sizes = ragged.of(rows), sizes_table([row.shape for row in rows], name)
        dtype = common_type({row.dtype: f"{name}, row {number}" for number, row in reversed(list(enumerate(rows)))})
        Part.__init__(self, name, (len(rows), *self.sizes.max(axis=0).tolist()), dtype)

    def _read(self, start: int, out: np.ndarray, box: Box = ()) -> None:
        assign(out, self.array["row"][start][box][None] if box else self.array[start : start + len(out)])


class MapPart(ArrayPart):
    """A view of the memory map `whole`. Only a read-only one tells of changes: the user may write to any other."""

    def __init__(self, name: str, array: np.ndarray, whole: np.memmap) -> None:
        super().__init__(name, array)
        self.whole = whole
        self.files = [Path(whole.filename)] if whole.filename else []
        self.stamps = stamps(self.files if whole.mode == "r" else [])
        if any(self.stamps):
            start = array.ctypes.data - whole.ctypes.data + whole.offset
            self.identity = (*self.stamps, start, array.strides, array.dtype.str)

    def __reduce__(self) -> tuple[Any, ...]:
        return ArrayPart, (self.name, np.asarray(self.array)), self._settings()  # pickling copies the rows

    def current(self) -> Part:
        if not self._is_rewritten():
            return self
        part = MapPart(self.name, self.array, self.whole)
        vars(part).update(self._settings())
        return part

    def _settings(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("reverse", "sizes", "padded", "cut_axis")}

    def refuse_change(self) -> None:
        if self._is_rewritten():
            raise changed_error(self.name)

    def in_memory(self) -> np.ndarray | None:
        return None if self.identity or self._drops_pages() else super().in_memory()

    def _read(self, start: int, out: np.ndarray, box: Box = ()) -> None:
        self.refuse_change()  # first, since reading past the end of a shortened file kills the process
        super()._read(start, out, box)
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


def sizes_table(shapes: Sequence[tuple[int, ...]], name: str, hint: str = "") -> np.ndarray:
    if other := next((number for number, shape in enumerate(shapes) if len(shape) != len(shapes[0])), None):
        raise DataError(
            f"{name}: row 0 has the shape {shapes[0]}, and row {other} has {shapes[other]}. Rows may differ in size, "
            f"but all need the same number of axes.{hint}"
        )
    return np.array(shapes, np.int64).reshape(len(shapes), len(shapes[0]) if shapes else 1)


def common_type(places: Mapping[np.dtype, str]) -> np.dtype:
    """For rows of these types. Each comes with a row that has it, for a message."""
    if all(dtype.kind in "SUTO" for dtype in places):
        return TEXT if places else np.dtype(np.float32)
    for dtype, place in places.items():
        if dtype.kind not in "biuf":
            raise DataError(f"{place} holds {'text' if dtype.kind in 'SUTO' else dtype}, where numbers are needed.")
    return np.result_type(*places)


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
    if values.dtype == RAGGED != out.dtype:
        for index, row in enumerate(values["row"]):
            assign(out[index : index + 1], row.reshape(1, *out.shape[1:]))
    elif out.dtype == TEXT:
        out.flat[:] = [each if type(each) is str else _as_text(each) for each in values.flat]
    elif values.dtype.itemsize > out.dtype.itemsize:
        with np.errstate(over="ignore", invalid="ignore"):
            out[...] = values
    else:
        out[...] = values


def cast(values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    if values.dtype == dtype != TEXT:
        return values
    assign(out := np.empty(values.shape, dtype), values)
    return out


def _as_text(value: object) -> str | None:
    return value.decode(errors="replace") if isinstance(value, bytes) else None if is_missing(value) else str(value)


def whole(shape: Sequence[int]) -> Box:
    return tuple(slice(0, size) for size in shape)


def extent(box: Box) -> tuple[int, ...]:
    return tuple(each.stop - each.start for each in box)


def rows_within(values: int, row_values: int) -> int:
    """How many rows hold about `values` values; at least one."""
    return max(1, values // max(1, row_values))
