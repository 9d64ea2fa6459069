"""Arrays in .npy, .npz and IDX files, read a block of rows at a time."""

import gzip
import math
import os
import struct
import zipfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np

from minidl.data.selection import pieces
from minidl.data.storage.column import READ_VALUES, Column
from minidl.data.storage.parts import rows_within
from minidl.errors import DataError
from minidl.text import brief, shown

BLOCK_BYTES = 2**23
_IDX_TYPES = {8: "u1", 9: "i1", 11: ">i2", 12: ">i4", 13: ">f4", 14: ">f8"}
_DAMAGE = (EOFError, struct.error, zlib.error, gzip.BadGzipFile, zipfile.BadZipFile)


@dataclass(frozen=True)
class Array:
    """`blocks` gives all rows once, in order. `origin` is for messages."""

    origin: str
    shape: tuple[int, ...]
    dtype: np.dtype
    blocks: Iterator[np.ndarray]
    columns: Sequence[str] | None = None  # a name for each value of a row
    sizes: np.ndarray | None = None  # each row's, if they differ along the last axis. Then the blocks are `RAGGED`.

    @property
    def size(self) -> int:
        return math.prod(self.shape) if self.sizes is None else int(self.sizes.prod(axis=1).sum())


@contextmanager
def reading(origin: str) -> Iterator[None]:
    try:
        yield
    except _DAMAGE as error:
        raise DataError(f"{origin} cannot be read: it is cut short or damaged ({error}).") from error
    except (OSError, ValueError, RuntimeError) as error:  # the last two for a form of .npy or zip that is not read
        reason = getattr(error, "strerror", None) or brief(str(error))
        raise DataError(f"{origin} cannot be read: {reason}.") from error


def opened(path: Path, stack: ExitStack) -> tuple[Any, Callable[[], float]]:
    """The file's bytes, through gzip if need be, and a function that gives the share read so far."""
    with reading(shown(path)):
        raw = stack.enter_context(path.open("rb"))
        size = os.fstat(raw.fileno()).st_size
        stream = stack.enter_context(gzip.open(raw)) if raw.peek(2).startswith(b"\x1f\x8b") else raw  # noqa: SIM115
    return stream, lambda: raw.tell() / size if size and not raw.closed else 1


def arrays_in(stream: Any, origin: str, scratch: Callable[[], AbstractContextManager]) -> dict[str, Array] | None:
    """The arrays of an .npz by key, or one array under the key "". None if the file is of another format."""
    with reading(origin):
        start = stream.peek(8)
        if start.startswith(b"\x93NUMPY"):
            return {"": _npy(stream, origin, scratch)}
        if len(start) > 3 and start[:2] == b"\0\0" and start[2] in _IDX_TYPES and start[3]:
            shape = struct.unpack(f">4x{start[3]}I", stream.read(4 + 4 * start[3]))
            dtype = np.dtype(_IDX_TYPES[start[2]])
            return {"": Array(origin, shape, dtype, _blocks(stream, origin, shape, dtype))}
        if not start.startswith(b"PK\x03\x04"):
            return None
        archive = zipfile.ZipFile(stream)
        keys = [name.removesuffix(".npy") for name in archive.namelist() if name.endswith(".npy")]
        return {key: _npy(archive.open(f"{key}.npy"), f"{origin}, array {key!r}", scratch) for key in keys} or None


def column_blocks(column: Column) -> Iterator[np.ndarray]:
    """The rows of a dataset in HDF5 files, cut where its compressed chunks end unless those are very tall."""
    height, chunk = rows_within(READ_VALUES, column.size), column.chunk_rows
    height = height if chunk > 16 * height else math.ceil(height / chunk) * chunk
    return map(column.take, pieces(range(len(column)), height))


def _npy(stream: IO[bytes], origin: str, scratch: Callable[[], AbstractContextManager]) -> Array:
    old = np.lib.format.read_magic(stream) == (1, 0)
    shape, fortran, dtype = (np.lib.format.read_array_header_1_0 if old else np.lib.format.read_array_header_2_0)(
        stream
    )
    if not fortran:
        return Array(origin, shape, dtype, _blocks(stream, origin, shape, dtype))

    def turned() -> Iterator[np.ndarray]:
        """Each row is spread over the whole file, so it is read from a mapped copy."""
        with scratch() as copy:
            copy.writelines(_blocks(stream, origin, (math.prod(shape),), dtype))
            copy.flush()
            whole, height = np.memmap(copy, dtype, "r", shape=shape, order="F"), _height(shape, dtype)
            yield from (whole[start : start + height] for start in range(0, shape[0], height))

    return Array(origin, shape, dtype, turned())


def _height(shape: tuple[int, ...], dtype: np.dtype) -> int:
    return max(1, BLOCK_BYTES // (math.prod(shape[1:]) * max(dtype.itemsize, 4)))


def _blocks(stream: IO[bytes], origin: str, shape: tuple[int, ...], dtype: np.dtype) -> Iterator[np.ndarray]:
    height, row_bytes = _height(shape, dtype), math.prod(shape[1:]) * dtype.itemsize
    with reading(origin):
        for start in range(0, shape[0], height):
            size = min(height, shape[0] - start) * row_bytes
            if len(content := stream.read(size)) < size:
                raise EOFError(f"it ends in row {start + len(content) // row_bytes:,} of {shape[0]:,}")
            yield np.frombuffer(content, dtype).reshape(-1, *shape[1:])
        if stream.read(1):  # reaching the end also has gzip and zip check their sums
            raise DataError(f"{origin} goes on after the {shape} values of its header. Save one array to each file.")
