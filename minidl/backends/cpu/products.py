"""The register-tiled kernel behind every contraction.

A tile of the result, a few positions by a few vectors, stays in registers while the sum runs. Each step loads
vectors of `b` and multiplies them by single values of `a`, read where they lie: nothing is unfolded or packed.
"""

import itertools
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack
from functools import cache
from math import prod
from typing import NamedTuple

from minidl.backends.cpu.buffers import Site
from minidl.backends.cpu.code import LANE, Accumulator, Blocks, Code, Loop, Vector
from minidl.backends.cpu.elements import Elements
from minidl.backends.cpu.primitives import Product
from minidl.backends.cpu.processor import CACHE_LINE, PRIVATE_CACHE, Processor
from minidl.graph import ROWS, Blob, Shape, primitives as p
from minidl.graph.index import ZERO, Index, Nest, substituted, variables_in
from minidl.graph.shapes import ceil_div
from minidl.graph.sizes import Extent

Values = dict[str, Index]

_DOT_COLUMNS = 4
_SEGMENTS_IN_A_TOTAL = 16  # if there are more, each starts from 0, or its terms would be lost in rounding


class Tiling:
    """How one nest is cut into tiles, for calls that usually have `rows` rows. The loops in `box` run only that far."""

    def __init__(
        self, nest: Nest, a: Shape, dot: bool, processor: Processor, rows: int, may_pause: bool, box: Blocks
    ) -> None:
        self.nest = nest
        in_result, in_b = variables_in(nest.out), variables_in(nest.b)
        sizes = nest.sizes | {name: length for name, (_, length) in box.items()}
        starts = defaultdict(Index, {name: start for name, (start, _) in box.items()})
        usual = {name: rows if size == ROWS else size for name, size in sizes.items()}
        names = [name for name, size in sizes.items() if (size != 1 or name in box) and name != "n"]
        self.summed = [Loop(name, sizes[name], 1, starts[name]) for name in names if name not in in_result]
        batched = [Loop(name, sizes[name]) for name in names if name in in_result and name in in_b]
        self.by_row = [loop for loop in batched if loop.size == ROWS]  # each row has a `b` of its own
        batched = [loop for loop in batched if loop.size != ROWS]
        free = [name for name in names if name in in_result and name not in in_b]

        width = processor.lanes if dot else processor.panel(sizes["n"])
        vectors = _DOT_COLUMNS if dot else width // processor.lanes
        # Beside the totals, registers hold all the values of one input and one of the other.
        most = (processor.registers - 1) // (vectors + 1) if dot else min((processor.registers - 1) // vectors - 1, 16)
        varies = any(isinstance(size, Extent) for size in nest.sizes.values())  # then a tile stays within one row
        lengths = tuple(1 if varies and name == "r" else usual[name] for name in free)
        steps = dict(
            zip(
                free,
                _best_tile(lengths, tuple(_edge(nest, a, name) for name in free), vectors, most),
                strict=True,
            )
        )
        tiled = sorted(
            (Loop(name, sizes[name], steps[name], starts[name]) for name in free), key=lambda loop: loop.size == ROWS
        )
        leading = tiled[:1] if tiled and tiled[0].size != ROWS else []
        rest = sorted(tiled[len(leading) :], key=lambda loop: loop.size != ROWS)
        of_b = [*batched, Loop("n", sizes["n"], width)]
        # If all of `b` stays in the cache, one pass over `a` is enough. Otherwise each piece of `b` has its own pass.
        b_size = prod(usual[name] for name in in_b if not (self.by_row and name == "r"))
        self.loops = [*leading, *of_b, *rest] if b_size <= PRIVATE_CACHE // 4 else [*of_b, *leading, *rest]
        self.split = len(self.loops) - len(rest)
        self.parts = prod(loop.blocks for loop in self.loops[: self.split])

        # A long sum goes in segments, so that the piece of `b` which every tile reads stays in the cache.
        # Narrow tiles get no longer ones, since rounding errors grow with a segment.
        self.segment: Loop | None = None
        self.panel = panel = prod(usual[loop.variable] for loop in self.summed) * max(width, CACHE_LINE)
        first = next((loop for loop in self.summed if loop.size > 1), None)
        if may_pause and first and not dot and panel > PRIVATE_CACHE // 2:
            self.segment = first._replace(step=ceil_div(first.size, ceil_div(panel, PRIVATE_CACHE // 4)))


class _Edge(NamedTuple):
    """Tap `t` of position `o` reads at `o + t - pad`, and is skipped if that is outside `size` for a whole tile."""

    taps: int
    pad: int
    size: int

    def share(self, positions: int, length: int) -> float:
        """Of the taps that tiles of this length still visit."""
        tiles = [(start, min(length, positions - start)) for start in range(0, positions, length)]
        ranges = ((max(0, self.pad - at - n + 1), min(self.taps, self.size + self.pad - at), n) for at, n in tiles)
        return sum(max(1, end - first) * n for first, end, n in ranges) / (self.taps * positions)


def _edge(nest: Nest, shape: Shape, position: str) -> _Edge | None:
    """None where the edges are too small a part of the axis to matter."""
    for index, size in zip(nest.a, shape, strict=True):
        taps = [nest.sizes[name] for name in nest.summed if index.factor(name) == 1]
        if index.factor(position) == 1 and len(taps) == 1 and nest.sizes[position] < 8 * taps[0]:
            return _Edge(taps[0], -index.constant, int(size))
    return None


@cache
def _best_tile(sizes: tuple[int, ...], edges: tuple[_Edge | None, ...], vectors: int, most: int) -> tuple[int, ...]:
    """The tile's length along each loop, by a rough count of cycles. Timing would make results vary."""

    def cycles(lengths: tuple[int, ...]) -> float:
        blocks = [
            [(length, size // length), *[(size % length, 1)] * (size % length > 0)]
            for length, size in zip(lengths, sizes, strict=True)
        ]
        total, shapes = 0.0, list(itertools.product(*blocks))
        for shape in shapes:
            positions = prod(length for length, _ in shape)
            each = max(positions * vectors / 2, (positions + vectors) / 2, 4) + 0.1 * positions + 0.4 * vectors
            total += each * prod(count for _, count in shape)
        total *= prod(edge.share(*each) for edge, *each in zip(edges, sizes, lengths, strict=True) if edge)
        # Each shape of tile is more code to compile. Among equals, length along the last loop reads fewer cache lines.
        return total * (1 + 0.005 * len(shapes) + 0.002 / (lengths or [1])[-1])

    options: list[tuple[int, ...]] = [()]
    for size in sizes:
        options = [(*some, length) for some in options for length in range(1, min(size, most // prod(some)) + 1)]
    return min(options, key=cycles)


class Products:
    """With `partial`, the result is added to what its buffer holds. With `in_place`, a variable is overwritten."""

    def __init__(
        self, anchor: Blob, processor: Processor, rows: int, partial: bool, in_place: bool, box: Blocks
    ) -> None:
        assert isinstance(anchor.primitive, Product)
        self._anchor, self._dot = anchor, anchor.primitive.dot
        self._rows, self._partial, self._in_bands = rows, partial, bool(box)
        nests = anchor.primitive.nests
        self._tilings = [
            Tiling(nest, anchor.inputs[0].shape, self._dot, processor, 1 if partial else rows, not in_place, box)
            for nest in nests
        ]
        # Segments come before rows in a sum's order. So that calls do not change it, they are those of single rows.
        self.rows_at_a_time = max(1, min(PRIVATE_CACHE // 2 // (each.panel or 1) for each in self._tilings))
        self.parts = max(tiling.parts for tiling in self._tilings)

    def describe(self) -> object:
        tilings = [(tiling.loops, tiling.segment) for tiling in self._tilings]
        return (
            tilings,
            self._partial and self.rows_at_a_time,
            [self._rows % loop.step for each in self._tilings for loop in each.loops if loop.size == ROWS],
        )

    def write(self, elements: Elements) -> None:
        code = elements.code
        for tiling in self._tilings:
            for row in code.nest(tiling.by_row):
                with code.loop(tiling.segment.blocks if tiling.segment else 1) as segment:
                    for blocks in code.nest(tiling.loops, tiling.split, self._rows):
                        self._block(elements, tiling, row | blocks, segment)

    def _block(self, elements: Elements, tiling: Tiling, blocks: Blocks, segment: Index) -> None:
        nest, lanes, (start, width) = tiling.nest, elements.code.lanes, blocks["n"]
        columns = [(start + LANE + at, min(lanes, width - at)) for at in range(0, width, lanes)]
        cells = [(values | {"n": n}, count) for values in _positions(nest, blocks) for n, count in columns]
        ungrouped = nest.sizes.get("g", 1) == 1
        sites = [Site(substituted(nest.out, values), count, spare=ungrouped) for values, count in cells]
        starts = [(at, nest.sizes[name]) for name, (at, _) in blocks.items() if self._anchor.has_rows]
        with elements.unless_padding(cells[0][0].get("r", ZERO), starts, sites):
            if self._dot:
                self._dot_tile(elements, tiling, blocks, sites)
            else:
                self._tile(elements, tiling, blocks, segment, cells, sites)

    def _tile(
        self,
        elements: Elements,
        tiling: Tiling,
        blocks: Blocks,
        segment: Index,
        cells: list[tuple[Values, int]],
        sites: list[Site],
    ) -> None:
        code, nest = elements.code, tiling.nest
        a, b = (elements.buffers[x] for x in self._anchor.inputs)
        totals = [Accumulator(code, 0) for _ in cells]

        so_far = elements.buffers[elements.kernel.writes[0]]  # holds the unfinished sums between segments
        unfinished = [elements.stored_at(elements.kernel.writes[0], site) for site in sites]
        last = tiling.segment.blocks - 1 if tiling.segment else 0

        def resume(adding: bool) -> None:
            with code.when(code.test(segment + code.earlier, "sgt", 0)):
                for total, site in zip(totals, unfinished, strict=True):
                    earlier = so_far.load(site, reuse=False)
                    total.set(total.get() + earlier if adding else earlier)

        apart = last >= _SEGMENTS_IN_A_TOTAL or (self._partial and self._in_bands)
        if (self._partial or tiling.segment) and not apart:
            resume(adding=False)
        for blob in elements.kernel.reads:
            if isinstance(blob.primitive, p.Variable) and blob.shape == self._anchor.shape:
                for site in sites:
                    elements.buffers[blob].prefetch(site)

        with ExitStack() as loops:
            summed: Values = {}
            for loop in tiling.summed:
                first, end = self._range(code, tiling, loop, blocks, segment)
                if isinstance(size := nest.sizes[loop.variable], Extent) and "r" in nest.sizes:
                    end = code.least(end, elements.row_end(size, (cells[0][0] | summed)["r"]))
                summed[loop.variable] = loops.enter_context(code.loop(end, first))
            for total, (values, count) in zip(totals, cells, strict=True):
                vector, factor = (
                    x.load(Site(substituted(at, values | summed), count)) for x, at in [(b, nest.b), (a, nest.a)]
                )
                total.set(factor.multiply_add(vector, total.get()))
        if apart:
            resume(adding=True)

        pauses = tiling.segment and elements.kernel.results != [self._anchor]
        with code.when(code.test(segment, "eq", last) if pauses else None):
            for total, site in zip(totals, sites, strict=True):
                elements.finish(site, total.get())
        if pauses:
            with code.when(code.test(segment, "ne", last)):
                for total, site in zip(totals, unfinished, strict=True):
                    so_far.store(site, total.get())

    def _range(
        self, code: Code, tiling: Tiling, loop: Loop, blocks: Blocks, segment: Index
    ) -> tuple[Index | int, Index | int]:
        """Where a summed loop starts and ends for this tile. It skips steps that would read only padding."""
        if loop.size == ROWS:
            return 0, code.rows
        first: Index | int = 0
        end: Index | int = loop.size
        if tiling.segment and tiling.segment.variable == loop.variable:
            first, end = segment * tiling.segment.step, code.least((segment + 1) * tiling.segment.step, end)
        first, end = loop.start + first, loop.start + end
        sizes, corner = tiling.nest.sizes, next(_positions(tiling.nest, blocks))
        for index, size in zip(tiling.nest.a, self._anchor.inputs[0].shape, strict=True):
            if index.factor(loop.variable) != 1 or not loop.size:
                continue
            rest = index.without(loop.variable)
            reach = rest.span({name: blocks.get(name, (ZERO, 1))[1] for name in sizes})[1] - rest.constant
            low, high = rest.span(sizes)
            if low + reach < 0:
                first = code.greatest(first, (rest.at(corner) + reach) * -1)
            if high - reach + sizes[loop.variable] > size:
                end = code.least(end, rest.at(corner) * -1 + size)
        return first, end

    def _dot_tile(self, elements: Elements, tiling: Tiling, blocks: Blocks, sites: list[Site]) -> None:
        """Here the lanes run along the sum. A vector of results comes from folding one total for each lane."""
        code, nest = elements.code, tiling.nest
        a, b = (elements.buffers[x] for x in self._anchor.inputs)
        (start, width), (terms,) = blocks["n"], tiling.summed
        positions = list(_positions(nest, blocks))
        folded: list[list[Vector]] = [[] for _ in positions]
        for first in range(0, width, _DOT_COLUMNS):
            columns = [start + column for column in range(first, min(first + _DOT_COLUMNS, width))]
            totals = [[Accumulator(code, 0) for _ in columns] for _ in positions]
            for block in code.nest([terms._replace(step=code.lanes)]):
                k, count = block[terms.variable]
                for n, column in zip(columns, zip(*totals, strict=True), strict=True):
                    for values, total in zip(positions, column, strict=True):
                        vector, factor = (
                            code.select(
                                code.first_lanes(count),
                                x.load(Site(substituted(at, values | {"n": n, terms.variable: k + LANE}), count)),
                                0,
                            )
                            for x, at in [(b, nest.b), (a, nest.a)]
                        )
                        total.set(factor.multiply_add(vector, total.get()))
            for row, vectors in zip(totals, folded, strict=True):
                vectors.append(_fold([total.get() for total in row], 1, _DOT_COLUMNS))
        for site, vectors in zip(sites, folded, strict=True):
            elements.finish(site, _fold(vectors, _DOT_COLUMNS, code.lanes))


def _fold(vectors: list[Vector], period: int, final: int) -> Vector:
    """Each vector holds `period` sums, each spread over the lanes that are `period` apart. Merge them in pairs."""
    code = vectors[0].code
    while period < final:
        own = [lane + code.lanes * bool(lane & period) for lane in range(code.lanes)]
        pairs = itertools.zip_longest(vectors[::2], vectors[1::2], fillvalue=code.number(0))
        vectors = [x.shuffle(y, own) + x.shuffle(y, [lane ^ period for lane in own]) for x, y in pairs]
        period *= 2
    return vectors[0]


def _positions(nest: Nest, blocks: Blocks) -> Iterator[Values]:
    """The value of each variable at each position of a tile. Those with no loop here are 0."""
    zeros = {name: ZERO for name, _ in nest.loops}
    choices = {name: [start + at for at in range(length)] for name, (start, length) in blocks.items() if name != "n"}
    return (zeros | dict(zip(choices, choice, strict=True)) for choice in itertools.product(*choices.values()))
