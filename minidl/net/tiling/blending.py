"""Where overlapping tiles lie, and how their results are blended: as in MONAI's sliding window, in Gaussian mode.

Each axis is cut into cells at the tiles' starts. Tiles come in C order, so each is the last to touch the cell at its
own corner, and only the cells in the overlaps are kept in the meantime.
"""

from collections.abc import Iterable, Mapping, Sequence
from fractions import Fraction
from functools import lru_cache, reduce
from itertools import product
from math import lcm
from typing import NamedTuple

import numpy as np

from minidl.graph import Shape
from minidl.graph.shapes import ceil_div

DEVIATION = 0.125  # of the Gaussian, as a share of the tile
LEAST_WEIGHT = 1e-3

Box = tuple[slice, ...]
Index = tuple[int, ...]  # of a tile, along each tiled axis


class Follower(NamedTuple):
    """An axis of a result's row that grows with an axis of the input, by `rate` positions for each."""

    axis: int
    rate: Fraction


def tile_starts(size: int, tile: int, overlap: float, results: Iterable[tuple[int, Fraction]]) -> list[int]:
    """`results` has the size and rate of each result that follows this axis.

    A start is a multiple of the net's stride, so the last tile may be a little shorter than the others.
    """
    covered, stride = tile, 1
    for n, rate in results:
        covered, stride = min(covered, int(n / rate)), lcm(stride, rate.denominator)
    step = max(1, int(covered * (1 - overlap)) // stride) * stride
    return [*range(0, size - tile, step), ceil_div(size - tile, stride) * stride]


class Blend:
    """One result of some rows. `last` is the shape of its row for the last tile.

    `followers` are by tiled axis. Along one that has none, the tiles are averaged.
    """

    def __init__(self, starts: Sequence[Sequence[int]], followers: Mapping[int, Follower], last: Shape) -> None:
        self._axes, self._ends = {k: each.axis for k, each in followers.items()}, [len(each) - 1 for each in starts]
        self._edges = {k: [int(start * rate) for start in starts[k]] for k, (_, rate) in followers.items()}
        shape = list(last)
        for k, edges in self._edges.items():
            shape[self._axes[k]] += edges[-1]
            edges.append(shape[self._axes[k]])
        self.shape = tuple(shape)
        self._cells: dict[Index, tuple[np.ndarray, np.ndarray]] = {}  # weighted sums, and the sums of the weights

    def add(self, index: Index, y: np.ndarray) -> tuple[Box, np.ndarray] | None:
        """Take in a tile's rows, which it overwrites. It gives the part of the result that is now complete, if any."""
        weights = tile_weights(tuple(n if axis in self._axes.values() else 1 for axis, n in enumerate(y.shape[1:])))
        y *= weights
        for parts in product(*(self._overlaps(k, at, y.shape[1:]) for k, at in enumerate(index))):
            cell, ours, theirs = zip(*parts, strict=True)
            if cell not in self._cells:
                sizes = {self._axes[k] + 1: edges[cell[k] + 1] - edges[cell[k]] for k, edges in self._edges.items()}
                sums, total = (np.zeros([sizes.get(*n) for n in enumerate(x.shape)], y.dtype) for x in (y, weights))
                self._cells[cell] = sums, total
            (sums, total), source, target = self._cells[cell], self._box(ours), self._box(theirs)
            sums[target] += y[source]
            total[target] += weights[source]
        if index not in self._cells:
            return None
        sums, total = self._cells.pop(index)
        sums /= total
        return self._box({k: slice(*edges[index[k] : index[k] + 2]) for k, edges in self._edges.items()}), sums

    def _overlaps(self, k: int, at: int, shape: Shape) -> Iterable[tuple[int, slice | None, slice | None]]:
        """Along one axis: each cell that a tile touches, with the part of the tile and of the cell."""
        if k not in self._edges:
            yield self._ends[k], None, None
            return
        edges, size = self._edges[k], shape[self._axes[k]]
        for cell in range(at, self._ends[k] + 1):
            start, stop = edges[cell] - edges[at], min(size, edges[cell + 1] - edges[at])
            if start >= size:
                return
            yield cell, slice(start, stop), slice(stop - start)

    def _box(self, parts: Sequence[slice] | Mapping[int, slice]) -> Box:
        box = [slice(None)] * (1 + len(self.shape))
        for k, axis in self._axes.items():
            box[axis + 1] = parts[k]
        return tuple(box)


@lru_cache(maxsize=8)
def tile_weights(shape: Shape) -> np.ndarray:
    """With an axis for the rows. A net sees less of the surroundings near a tile's edge, so that counts less."""
    bells = (np.exp(-0.5 * ((np.arange(n) - (n - 1) / 2) / (DEVIATION * n)) ** 2).astype(np.float32) for n in shape)
    return np.maximum(reduce(np.multiply.outer, bells, np.ones(1, np.float32)), np.float32(LEAST_WEIGHT))
