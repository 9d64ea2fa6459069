"""The order of the training rows: a pure function of seed, row count and row size.

It is part of the snapshot format, since a resumed run must meet the batches that an unbroken one would.
Training sees one endless sequence of rows, epoch after epoch; batch i is its i-th run of `batch_size`.
An epoch is cut into windows that fit in memory. The rows are split into 64 strata of neighbouring blocks, and a
window takes one block of each stratum, at random. So it is read in 64 long pieces, and yet holds a fair share
of every part of a file that is sorted by class. Within a window, the rows come in random order.
"""

from collections.abc import Iterable

import numpy as np

from minidl.data import selection
from minidl.graph.hashing import key_of, mix
from minidl.graph.shapes import ceil_div

STRATA = 64
WINDOW_VALUES = 2**25
WINDOW_ROWS = 2**20
HELD_VALUES = WINDOW_VALUES * 5 // 4  # only very large rows make a larger window: those are read when they are due


def shuffled(key: int, shape: tuple[int, int]) -> np.ndarray:
    """A permutation in each row. The hash is one-to-one, so there is no tie for a sorting method to break."""
    numbers = np.arange(shape[0] * shape[1], dtype=np.uint32).reshape(shape)
    return np.argsort(mix(mix(numbers ^ np.uint32(key)) + np.uint32(key)), axis=1)


class Sampler:
    """Windows are numbered from 0 on through all epochs; a position counts the rows that training has seen."""

    def __init__(self, rows: int, row_values: int, seed: int, shuffle: bool) -> None:
        self.rows, self.seed, self.shuffle = rows, int(seed), shuffle
        needed = max(ceil_div(rows * row_values, WINDOW_VALUES), ceil_div(rows, WINDOW_ROWS))
        self.windows_per_epoch = max(1, min(needed, rows // STRATA))
        blocks = self.windows_per_epoch * STRATA
        self.block_rows = ceil_div(rows, blocks)
        self.window_rows = min(rows, self.block_rows * STRATA)
        self.fits_in_memory = self.window_rows * row_values <= HELD_VALUES
        self.edges = np.arange(blocks + 1) * (rows // blocks) + np.arange(blocks + 1) * (rows % blocks) // blocks
        self._latest: tuple[int, np.ndarray] | None = None

    def arranged(self, selected: selection.Rows) -> selection.Rows:
        """The selected rows in the order in which they are cut into blocks."""
        return selection.ascending(selected) if self.shuffle and self.windows_per_epoch > 1 else selected

    def locate(self, position: int) -> tuple[int, int]:
        """The window that holds `position`, and the position at which that window starts."""
        epoch, offset = divmod(position, self.rows)
        sizes = np.diff(self.edges)[self._blocks(epoch)].sum(axis=1)
        starts = np.cumsum(sizes) - sizes
        within = int(np.searchsorted(starts, offset, side="right")) - 1
        return epoch * self.windows_per_epoch + within, epoch * self.rows + int(starts[within])

    def blocks(self, window: int) -> list[int]:
        """The blocks of a window, ascending."""
        if self.windows_per_epoch == 1:
            return list(range(STRATA))
        epoch, within = divmod(window, self.windows_per_epoch)
        return self._blocks(epoch)[within].tolist()

    def members(self, blocks: Iterable[int]) -> np.ndarray:
        """The rows of these blocks."""
        return np.concatenate([np.arange(self.edges[block], self.edges[block + 1]) for block in blocks])

    def order(self, window: int, size: int) -> np.ndarray:
        """The order in which a window's `size` members are used."""
        return shuffled(key_of(self.seed, "rows", window), (1, size))[0] if self.shuffle else np.arange(size)

    def _blocks(self, epoch: int) -> np.ndarray:
        """The blocks of each window in an epoch, as (windows, strata)."""
        windows = self.windows_per_epoch
        if not self.shuffle:
            return np.arange(windows * STRATA).reshape(windows, STRATA)
        if (latest := self._latest) is None or latest[0] != epoch:  # read once: two threads come here
            within_stratum = shuffled(key_of(self.seed, "blocks", epoch), (STRATA, windows))
            self._latest = latest = epoch, within_stratum.T + np.arange(STRATA) * windows
        return latest[1]
