"""Where the masks hold something other than background, for the patches that are centred there."""

import math
from functools import lru_cache

import numpy as np

from minidl.data import selection
from minidl.data.labels import Labels
from minidl.data.storage.column import Column
from minidl.data.threads import in_parallel
from minidl.graph.hashing import mix

KEPT_POSITIONS = 2**23  # over all rows
MOST_PER_ROW, LEAST_PER_ROW = 4096, 16


class Foreground:
    """Each row's mask is read once, and an even sample of its foreground is kept: all of it, if it is small.

    The sample is a function of the mask and the row count alone. `axes` are the spatial ones. Of one-hot masks,
    the first channel is the background.
    """

    def __init__(self, column: Column, axes: tuple[int, ...], rows: selection.Rows, labels: Labels | None) -> None:
        self._column, self._axes, self._rows, self._labels = column, axes, rows, labels
        channels = math.prod(size for axis, size in enumerate(column.shape) if axis not in axes)
        self._one_hot = labels is not None and channels == labels.n_classes > 1
        self._found: dict[int, np.ndarray] = {}
        self._size = min(MOST_PER_ROW, max(LEAST_PER_ROW, KEPT_POSITIONS // len(rows)))
        self._ranks, self._slots = _reservoir(self._size, math.prod(column.shape))

    def of(self, row: int) -> np.ndarray:
        """Positions in the row, counted in C order over its spatial axes."""
        if row not in self._found:
            self._found[row] = self._search(row)
        return self._found[row]

    def read_files(self) -> None:
        """Search all masks now, so that training reads only boxes. In memory they are searched when first needed."""
        if len(self._found) < len(self._rows) and all(part.identity for part in self._column.stored):
            in_parallel(self.of, selection.spelled_out(self._rows).tolist(), most=8 * self._column.is_large)

    def _search(self, row: int) -> np.ndarray:
        kept, count, start = np.zeros(self._size, np.int64), 0, 0
        for slab in self._column.slabs(row, self._axes):
            found = np.flatnonzero(mask := self._mask(slab))
            these = slice(*np.searchsorted(self._ranks, [count, count + len(found)]))
            np.maximum.at(kept, self._slots[these], start + found[self._ranks[these] - count])  # the latest stays
            count, start = count + len(found), start + mask.size
        return kept[:count].copy()

    def _mask(self, values: np.ndarray) -> np.ndarray:
        others = [axis for axis in range(values.ndim) if axis not in self._axes]
        values = values.transpose(*others, *self._axes).reshape(-1, math.prod(values.shape[n] for n in self._axes))
        values, labels = (values[1:], None) if self._one_hot else (values, self._labels)
        classes = (labels and labels.classes) or [0]
        mask = values != (0 if 0 in classes else classes[0])
        if labels and labels.ignore is not None:
            mask &= values != labels.ignore
        if values.dtype.kind == "f":
            mask &= values == values
        return mask[0] if len(mask) == 1 else mask.any(axis=0)


@lru_cache(maxsize=4)
def _reservoir(size: int, most: int) -> tuple[np.ndarray, np.ndarray]:
    """The draws for a reservoir sample of up to `most` items: which of them it takes, and the slot for each.

    After the first `size`, one in rank / size is taken. Whole numbers keep that the same on every machine.
    """
    ranks, rank = list(range(size)), size << 20
    while rank >> 20 < most:
        ranks.append(rank >> 20)
        rank += rank // size
    draws = np.arange(len(ranks), dtype=np.uint32)
    return np.array(ranks), np.where(draws < size, draws, mix(draws) % size)
