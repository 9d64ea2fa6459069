"""How work is cut into blocks. Sizes alone decide, never timing or the device, so that results repeat exactly."""

import itertools
from functools import lru_cache
from math import isqrt, prod
from typing import NamedTuple

from minidl.graph.shapes import Shape, ceil_div

SM_COUNT = 132  # the streaming multiprocessors of an H100
THREADS = 256
GEMM_THREADS, SKEW = 128, 4  # as in kernels.cuh
SHARED_FLOATS = 48 * 1024 // 4  # what every device gives a block without being asked
DEEPEST = 32
_ELEMENTS_FOR_AN_INDEX = 3000  # that the device writes and reads back while one thread gets through an index


def reduction(size: int, count: int, along: bool) -> tuple[int, int]:
    """How many threads, in each of how many blocks, share the `count` terms of each of `size` elements.

    With `along`, an element's terms lie side by side in memory.
    """
    lanes = 1
    most = THREADS if along else THREADS // min(8, 1 << int(size - 1).bit_length())  # 8 floats fill a memory sector
    while lanes < most and count > 8 * lanes and (size * lanes < SM_COUNT * 1024 or (along and lanes < 32)):
        lanes *= 2
    blocks, each = ceil_div(size * lanes, THREADS), count // lanes
    # A second launch costs about as much as 32 terms. Very long sums are split for accuracy too.
    wanted = max(min(4 * SM_COUNT // blocks, each // 16) if each > 32 else 1, each // 4096, 1)
    return lanes, min(wanted, 4096)


def scattering(lines: int, count: int, length: int) -> tuple[int, int]:
    """How many threads divide a line's `length` destinations, and into how many pieces its `count` terms are split.

    A thread reads all the indices of its piece, one after another, and each piece has a copy of the result. So there
    are as many pieces as make those two take equally long, or more if the terms outnumber the copies' elements.
    """
    balanced = isqrt(_ELEMENTS_FOR_AN_INDEX * count // (lines * length))
    splits = max(1, min(max(balanced, count // length), count // 256, 4096))
    wanted = max(1, min(length, SM_COUNT * 1024 // (lines * splits), 256))
    return 1 << wanted.bit_length() - 1, splits


class Tiling(NamedTuple):
    """A block is `across` threads along m by the rest along n, and each thread has `own_m` by `own_n` sums."""

    across: int
    own_m: int
    own_n: int
    box: Shape
    splits: int

    @property
    def down(self) -> int:
        return GEMM_THREADS // self.across

    @property
    def width_m(self) -> int:
        return self.across * self.own_m

    @property
    def width_n(self) -> int:
        return self.down * self.own_n

    @property
    def stage_floats(self) -> int:
        return prod(self.box) * (self.width_m + self.width_n + 2 * SKEW)

    @property
    def stages(self) -> int:
        return min(4, SHARED_FLOATS // self.stage_floats)

    @property
    def shared_floats(self) -> int:
        return max(self.stages * self.stage_floats, self.width_n * (self.width_m + SKEW))

    def tiles(self, batch: int, m: int, n: int) -> int:
        return batch * ceil_div(m, self.width_m) * ceil_div(n, self.width_n)


def tilings(box: Shape) -> list[Tiling]:
    """All that fit in shared memory, unsplit."""
    shapes = itertools.product((8, 16, 32), (2, 4, 8), (1, 2, 4, 8))
    return [tiling for shape in shapes if (tiling := Tiling(*shape, box, 1)).stages >= 2]


@lru_cache(maxsize=1024)
def tiling(batch: int, m: int, n: int, k: Shape, may_split: bool) -> Tiling:
    """The tiling with the fewest estimated cycles on the busiest SM."""
    box = _box(k)
    slabs, depth = prod(map(ceil_div, k, box)), prod(box)

    def cycles(each: Tiling) -> float:
        sums, loads = each.own_m * each.own_n, depth * (each.width_m + each.width_n) / GEMM_THREADS
        slab = depth * (sums + 1.5 * (each.own_m + each.own_n)) + 6 * loads + 40
        block = ceil_div(slabs, each.splits) * slab + 20 * sums + 300
        # The half block stands for the stalls that an SM with few blocks cannot hide.
        busiest = ceil_div(each.tiles(batch, m, n) * each.splits, SM_COUNT) + 0.5
        second_launch = 4000 + each.splits * batch * m * n / 300 if each.splits > 1 else 0
        return busiest * block + second_launch

    def splits(each: Tiling) -> list[int]:
        filling = {1, *(waves * SM_COUNT // each.tiles(batch, m, n) for waves in (1, 2, 3, 4, 6) if may_split)}
        return sorted({ceil_div(slabs, ceil_div(slabs, count)) for count in filling if count})

    return min((each._replace(splits=count) for each in tilings(box) for count in splits(each)), key=cycles)


def _box(k: Shape) -> Shape:
    """The part of the summed axes that one slab covers: the last ones whole, and a piece of the one before."""
    boxes = [
        (*[1] * axis, piece, *k[axis + 1 :])
        for axis, size in enumerate(k)
        for piece in range(1, min(size, DEEPEST // prod(k[axis + 1 :])) + 1)
    ]

    def cost(box: Shape) -> float:
        depth = prod(box)  # deep tiles leave room for fewer stages, and loads along the depth come in eights
        return prod(map(ceil_div, k, box)) * (depth + 2 + -depth % 8 / 8) * (1.15 if depth > 20 else 1)

    return min(boxes, key=cost)
