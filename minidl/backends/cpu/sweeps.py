"""Kernels that sweep over their result a few vectors at a time: all but the products."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence

from minidl.backends.cpu import pooling
from minidl.backends.cpu.buffers import Site, inside
from minidl.backends.cpu.code import Accumulator, Blocks, Code, Loop, Vector
from minidl.backends.cpu.elements import Elements, broadcast
from minidl.backends.cpu.functions import maximum
from minidl.backends.cpu.index import LANE, ZERO, Index, replaced
from minidl.backends.cpu.primitives import Total, Transform
from minidl.backends.cpu.processor import Processor
from minidl.backends.cpu.styles import Layouts
from minidl.graph import ROWS, Blob, primitives as p
from minidl.graph.fusion import Kernel

_MODES: dict[str, tuple[Callable[[Vector, Vector], Vector], float]] = {
    "sum": (Vector.__add__, 0.0),
    "max": (maximum, -math.inf),
}
_ENOUGH_PARTS = 64
_TERMS_IN_A_TOTAL = 1024  # added one by one, a million equal terms would be off by 1%


class Sweep:
    """Loops over the result in the order in which it, or a reduction's input, lies in memory."""

    def __init__(self, kernel: Kernel, layouts: Layouts, processor: Processor, rows: int) -> None:
        self._anchor = kernel.anchor
        primitive = kernel.results[0].primitive
        self._partial = self._anchor in layouts.partial
        self._reduced = primitive.axes if isinstance(primitive, p.Reduce) else ()
        guide = kernel.results[0].inputs[0] if self._reduced else kernel.results[0]
        style, shape = layouts.style(guide), guide.shape
        self._rank = len(shape)

        steps = _steps(primitive)
        trim = {primitive.axis: primitive.trim} if isinstance(primitive, Transform) else {}
        axes = [axis for axis in style.order if shape[axis] != 1 or trim.get(axis)]
        self._lane_axis = next((axis for axis in reversed(axes) if shape[axis] > 1 and axis not in steps), None)
        if self._lane_axis is not None:
            axes.sort(key=lambda axis: axis == self._lane_axis)
            # Sums gain from several vectors at once, since each must wait for its last addition.
            several = 4 if isinstance(primitive, p.Reduce | Total) and self._lane_axis not in self._reduced else 1
            steps[self._lane_axis] = several * processor.lanes

        loops = {axis: Loop(str(axis), shape[axis] + trim.get(axis, 0), steps.get(axis, 1)) for axis in axes}
        self._inner = [loop for axis, loop in loops.items() if axis in self._reduced]
        outer = [loop for axis, loop in loops.items() if axis not in self._reduced and loop.size != ROWS]
        self._split, self.parts = 0, 1
        while self._split < len(outer) - (len(outer) > 1) and self.parts < _ENOUGH_PARTS:
            self.parts *= outer[self._split].blocks
            self._split += 1
        self._outer = outer
        self._has_rows = kernel.results[0].has_rows
        self._many_rows = rows > _TERMS_IN_A_TOTAL and any(loop.size == ROWS for loop in self._inner)

    def describe(self) -> object:
        return self._outer, self._inner, self._split, self._lane_axis, self._partial, self._many_rows

    def write(self, elements: Elements) -> None:
        code = elements.code
        for row in code.nest([Loop("0", ROWS)] if self._has_rows else []):
            for blocks in code.nest(self._outer, self._split):
                sites = list(self._sites(code, row | blocks))
                for site, value in self._anchor_values(elements, sites):
                    elements.finish(site, value)

    def _sites(self, code: Code, blocks: Blocks, corner: Site | None = None) -> Iterator[Site]:
        """Each vector in a block. Axes without a loop stay as in `corner`."""
        corner = corner or Site((ZERO,) * self._rank)
        choices = []
        for axis, index in enumerate(corner.position):
            start, length = blocks.get(str(axis), (index, 1))
            if axis == self._lane_axis and str(axis) in blocks:
                choices.append(
                    [(start + LANE + at, min(code.lanes, length - at)) for at in range(0, length, code.lanes)]
                )
            else:
                choices.append([(start + at, corner.width) for at in range(length)])
        for choice in itertools.product(*choices):
            yield Site(tuple(index for index, _ in choice), max((count for _, count in choice), default=1))

    def _anchor_values(self, elements: Elements, sites: list[Site]) -> Iterator[tuple[Site, Vector | None]]:
        if self._anchor is None:
            yield from ((site, None) for site in sites)
            return
        code, x = elements.code, self._anchor.inputs[0]
        values: Sequence[Vector]
        match self._anchor.primitive:
            case p.Reduce(mode):
                values = self._reduce(elements, mode, sites)
            case Total(mode):
                values = _total(elements, x, mode, sites)
            case p.Pool(mode, window):
                values = [pooling.pool(elements.buffers[x], mode, window, site) for site in sites]
            case p.Unpool(window):
                values = [
                    pooling.unpool([elements.buffers[each] for each in self._anchor.inputs], window, site)
                    for site in sites
                ]
            case p.Gather(axis):
                values = [_gather(elements, self._anchor, axis, site) for site in sites]
            case p.Share():
                values = [elements.buffers[x].load(site) for site in sites]
            case Transform(axis, trim=trim) as transform:
                values = [_transform(elements, x, transform, site) for site in sites]
                for site, value in zip(sites, values, strict=True):
                    index = site.position[axis] - trim
                    with code.when(code.test(index, "sge", 0) if index.constant < 0 else None):
                        yield site.at(replaced(site.position, axis, index)), value
                return
        yield from zip(sites, values, strict=True)

    def _reduce(self, elements: Elements, mode: str, sites: list[Site]) -> list[Vector]:
        code, (join, neutral), result = elements.code, _MODES[mode], elements.kernel.results[0]
        across_lanes = self._lane_axis in self._reduced

        def over(loops: list[Loop], blocks: Blocks) -> list[Vector]:
            """Each loop, and each piece of a long one, has totals of its own, which keeps rounding errors small."""
            if not loops:
                terms = [next(self._sites(code, blocks, site)) for site in sites]
                values = [elements.value(result.inputs[0], term, {}) for term in terms]
                return [code.select(code.first_lanes(terms[0].width), values[0], neutral)] if across_lanes else values
            totals = [Accumulator(code, neutral) for _ in sites]
            axis, step = loops[0].variable, loops[0].step
            start, size = blocks.get(axis, (ZERO, loops[0].size))
            if size == ROWS and self._many_rows:
                step = _TERMS_IN_A_TOTAL
            while size > step * _TERMS_IN_A_TOTAL:
                step *= _TERMS_IN_A_TOTAL
            for block in code.nest([Loop(axis, size, step)]):
                (at, length), inner = block[axis], loops[1:] if step == loops[0].step else loops
                for total, value in zip(totals, over(inner, blocks | {axis: (start + at, length)}), strict=True):
                    total.set(join(total.get(), value))
            return [total.get() for total in totals]

        values = over(self._inner, {})
        if across_lanes:
            for level in range(code.lanes.bit_length() - 1):
                partners = [lane ^ (1 << level) for lane in range(code.lanes)]
                values = [join(value, value.shuffle(value, partners)) for value in values]
        if self._partial:
            fresh = code.splat("i1", code.test(Index.of("%fresh"), "ne", 0))
            earlier = (code.select(fresh, neutral, elements.buffers[result].load(site)) for site in sites)
            values = list(map(join, earlier, values))
        return values


def _steps(anchor: p.Primitive) -> dict[int, int]:
    """The axes that go a block at a time, so that an element's place in its block is a constant. Lanes avoid them."""
    match anchor:
        case Transform(axis, matrix=matrix):
            return {axis: len(matrix)}
        case p.Unpool(window):
            unrolled = math.prod(window.stride) <= 16
            return {2 + axis: step if unrolled else 1 for axis, step in enumerate(window.stride) if step > 1}
    return {}


def _total(elements: Elements, partial: Blob, mode: str, sites: list[Site]) -> list[Vector]:
    code, (join, neutral), buffer = elements.code, _MODES[mode], elements.buffers[partial]
    totals = [Accumulator(code, neutral) for _ in sites]
    with code.loop(buffer.layout.copies) as copy:
        for total, site in zip(totals, sites, strict=True):
            total.set(join(total.get(), buffer.load(site, copy * buffer.layout.size)))
    return [total.get() for total in totals]


def _gather(elements: Elements, result: Blob, axis: int, site: Site) -> Vector:
    code, (x, index) = elements.code, result.inputs
    wanted, buffer = elements.buffers[index].load(broadcast(site, index, result)), elements.buffers[x]
    found = code.both(wanted.compare("oge", 0), wanted.compare("olt", x.shape[axis]))
    start = site.at(replaced(broadcast(site, x, result).position, axis, ZERO))
    return code.select(found, buffer.load_along(start, axis, code.select(found, wanted, 0).words("fptosi")), 0)


def _transform(elements: Elements, x: Blob, transform: Transform, site: Site) -> Vector:
    code, axis, size = elements.code, transform.axis, x.shape[transform.axis]
    tile, row = code.divide(site.position[axis], len(transform.matrix))
    last_tile = (transform.size + transform.trim - 1) // len(transform.matrix)
    terms = []
    for column, factor in enumerate(transform.matrix[row.constant]):
        first = column - transform.pad
        index = tile * transform.step + first
        always_inside = first >= 0 and first + last_tile * transform.step < size
        source = site.at(replaced(site.position, axis, index), *([] if always_inside else [(index, size)]))
        if factor:
            terms.append((column, factor, code.select(inside(code, source), elements.buffers[x].load(source), 0)))
    return _weighted_sum(code, terms)


def _weighted_sum(code: Code, terms: list[tuple[int, float, Vector]]) -> Vector:
    """Winograd's points come in pairs ±p. Grouped like this, the rows of a matrix share half of their work."""
    halves: tuple[list[tuple[float, Vector]], ...] = [], []
    while terms:
        (column, factor, value), *terms = terms
        if column % 2 and terms and terms[0][0] == column + 1 and abs(terms[0][1]) == abs(factor):
            (_, other_factor, other), *terms = terms
            value = value + other if other_factor == factor else value - other
        halves[column % 2].append((factor, value))

    result = None
    for half in filter(None, halves):
        scale, total = half[-1]
        for factor, value in half[:-1]:
            total = value.multiply_add(factor / scale, total)
        result = total * scale if result is None else total.multiply_add(scale, result)
    return result or code.number(0)
