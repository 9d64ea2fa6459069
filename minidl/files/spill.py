"""A table's row count and types show only at its end, so its rows wait in a scratch file."""

from collections.abc import Iterator
from typing import IO

import numpy as np

TOLERANCE = 1e-4  # the part of a column's range by which float32 may move a value


class Spill:
    def __init__(self, file: IO[bytes]) -> None:
        self._file, self._count, self.rows = file, 0, 0
        self._least = self._most = self._error = np.array(np.nan)  # of each column

    def add(self, block: np.ndarray) -> None:
        np.lib.format.write_array(self._file, block)
        self._count, self.rows = self._count + 1, self.rows + len(block)

    def add_numbers(self, block: np.ndarray) -> None:
        """As float32, unless the rows so far suggest that a column needs more."""
        rounded = block.astype(np.float32)
        self._least = np.fmin(self._least, np.fmin.reduce(block, initial=np.nan))
        self._most = np.fmax(self._most, np.fmax.reduce(block, initial=np.nan))
        self._error = np.fmax(self._error, np.fmax.reduce(np.abs(block - rounded), initial=0))
        self.add(block if self._is_blurred().any() else rounded)

    def _is_blurred(self) -> np.ndarray:
        return (self._error >= 1) | (self._error > TOLERANCE * (self._most - self._least))

    def needs_float64(self) -> np.ndarray:
        """For each column. A constant one has nothing to lose."""
        return self._is_blurred() & (self._most > self._least)

    def blocks(self) -> Iterator[np.ndarray]:
        self._file.seek(0)
        for _ in range(self._count):
            yield np.load(self._file)
