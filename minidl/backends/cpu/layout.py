"""How each stored blob lies in memory."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from minidl.backends.cpu.processor import CACHE_LINE
from minidl.graph import ROWS, Shape
from minidl.graph.shapes import ceil_div

Border = tuple[tuple[int, int], ...]


class MemoryFormat(NamedTuple):
    """The axes from slowest to fastest. The fastest may be `padded` to whole vectors, and cut into panels."""

    order: tuple[int, ...]
    padded: bool = False
    panel: int = 0


def c_order(rank: int) -> MemoryFormat:
    return MemoryFormat(tuple(range(rank)))


def channels_last(rank: int) -> MemoryFormat:
    return MemoryFormat((0, *range(2, rank), 1), padded=True)


@dataclass(frozen=True)
class Layout:
    """A memory format made concrete. Each panel holds a row's other axes, for `panel` indices of the fastest.

    The spare lanes of a padded axis hold garbage. A `border` before and after each axis holds zeros, and whoever
    writes the blob writes them. A partial sum has several `copies`, one after another.

    A `tile` is an axis and a length. Each such run is followed by a spare cache line, since a product would otherwise
    find all its terms in the same few sets of the cache.
    """

    shape: Shape
    order: tuple[int, ...]
    align: int = 1
    panel: int = 0
    border: Border = ()
    copies: int = 1
    tile: tuple[int, int] | None = None

    def margins(self, axis: int) -> tuple[int, int]:
        return self.border[axis] if self.border else (0, 0)

    def extent(self, axis: int) -> int:
        size = abs(self.shape[axis]) + sum(self.margins(axis))
        return size if axis != self.order[-1] else self.panel or ceil_div(size, self.align) * self.align

    @cached_property
    def strides(self) -> dict[int | None, int]:
        """By axis; under None, from one panel to the next."""
        strides: dict[int | None, int] = {}
        stride = 1
        for axis in reversed(self.order):
            if self.shape[axis] != ROWS:
                strides[axis] = stride
                stride *= self.extent(axis)
                if self.tile and self.tile[0] == axis:
                    stride += self.shape[axis] // self.tile[1] * CACHE_LINE
        strides[None] = stride
        if ROWS in self.shape:
            # Without the extra line, all rows would compete for the same few sets of the cache.
            size = stride * self._panels
            strides[0] = size + CACHE_LINE * (
                self.align > 1 and size % (4 * CACHE_LINE) == 0 and size >= 8 * CACHE_LINE
            )
        return strides

    @property
    def size(self) -> int:
        """Of one row, or of one copy."""
        return self.strides[0] if ROWS in self.shape else self.strides[None] * self._panels

    @property
    def _panels(self) -> int:
        return ceil_div(self.shape[self.order[-1]], self.panel) if self.panel else 1

    @property
    def origin(self) -> int:
        return sum(self.margins(axis)[0] * self.strides[axis] for axis in self.order)

    def pieces(self, memory: np.ndarray, values: np.ndarray) -> list[tuple[np.ndarray, np.ndarray]]:
        """Matching views of a blob without rows in `memory` and of `values` in the public layout."""
        strides = [self.strides[axis] * memory.itemsize for axis in range(values.ndim)]
        cuts = [values]
        if self.panel:
            axis = self.order[-1]
            cuts = np.split(values, range(self.panel, self.shape[axis], self.panel), axis)
        starts = (self.origin + number * self.strides[None] for number in range(len(cuts)))
        return [
            (np.ndarray(cut.shape, memory.dtype, memory, start * memory.itemsize, strides), cut)
            for start, cut in zip(starts, cuts, strict=True)
        ]
