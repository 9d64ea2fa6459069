"""Reading rows that lie one after another in a file, without the GIL and without HDF5's one lock."""

import math
import os
from typing import IO

import numpy as np

from minidl.data.parts import Part, assign
from minidl.errors import DataError


def read_raw(part: Part, file: IO[bytes], offset: int, start: int, out: np.ndarray) -> None:
    """Fill `out` with the rows from `start` on, of a part stored in C order at `offset`."""
    stored = out if out.dtype == part.dtype else np.empty(out.shape, part.dtype)
    room = stored.reshape(-1).view(np.uint8).data
    offset += start * math.prod(part.shape[1:]) * part.dtype.itemsize
    while room:
        if not (count := os.preadv(file.fileno(), [room], offset)):  # by offset: forked processes share a position
            raise DataError(f"{part.name} ends before row {start + len(out) - 1}: the file has been cut short.")
        room, offset = room[count:], offset + count
    if stored is not out:
        assign(out, stored)
