"""Compressed chunks that are too tall to be read in shuffled blocks are unpacked once, to a temporary file."""

import math
import shutil
import tempfile
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from minidl.data.storage.layouts import Contiguous
from minidl.data.storage.parts import TEXT, Box, Part, Read, extent, rows_within, whole
from minidl.errors import DataError
from minidl.text import say

BAND_VALUES = 2**22


class Scratch:
    """A file without a name, so that not even a killed process leaves it behind."""

    def __init__(self) -> None:
        self.file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self.file.close)


class UnpackedPart(Part):
    """A copy of `source` at the end of `scratch`."""

    is_direct = True

    def __init__(self, source: Part, scratch: Scratch, dtype: np.dtype, most_rows: int) -> None:
        super().__init__(source.name, source.shape, dtype)
        self.scratch, self.layout = scratch, Contiguous(scratch.file.tell(), source.shape, dtype)
        rows, row_shape = source.shape[0], source.shape[1:]
        height = source.chunk_rows * max(1, rows_within(BAND_VALUES, source.row_values) // source.chunk_rows)
        band = np.empty((min(height, most_rows, rows), *row_shape), dtype)
        with source.reader() as read:
            for start in range(0, rows, len(band)):
                read(start, band[: rows - start])
                scratch.file.write(band[: rows - start].data)
        scratch.file.flush()

    @contextmanager
    def reader(self) -> Iterator[Read]:
        def read(start: int, out: np.ndarray, box: Box = ()) -> None:
            region = (slice(start, start + len(out)), *(box or whole(self.shape[1:])))
            self.layout.read(self.scratch.file, region, out.reshape(extent(region)))

        yield read


def unpack(parts: Sequence[Part], tallest: int, dtype: np.dtype, most_rows: int) -> list[Part]:
    """`parts`, with a copy in place of each one whose chunks are more than `tallest` rows high."""
    tall = {part for part in parts if part.chunk_rows > tallest and part.shape[0] > 2 * tallest and dtype != TEXT}
    if not tall:
        return list(parts)
    first = next(part for part in parts if part in tall)
    needed, folder = sum(math.prod(part.shape) for part in tall) * dtype.itemsize, tempfile.gettempdir()
    others = f" (and {len(tall) - 1} more)" if len(tall) > 1 else ""
    cause = f"{first.name}{others} is stored in chunks {first.chunk_rows:,} rows high, too tall to read in pieces"
    fix = f"Set TMPDIR to a folder with room, or save the data in chunks of at most {tallest:,} rows."
    if needed > (free := shutil.disk_usage(folder).free):
        raise DataError(f"{cause}. Unpacking takes {needed / 1e6:,.0f} MB; {folder} has {free / 1e6:,.0f} MB. {fix}")
    say(
        f"{cause}. Unpacking {needed / 1e6:,.0f} MB to a temporary file in {folder}; "
        f"chunks of at most {tallest:,} rows would avoid this."
    )
    try:
        scratch = Scratch()
        return [UnpackedPart(part, scratch, dtype, most_rows) if part in tall else part for part in parts]
    except OSError as error:
        raise DataError(f"{cause}, and unpacking it in {folder} failed: {error}. {fix}") from error
