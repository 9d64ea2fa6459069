"""Kernels that sweep over their result a few vectors at a time: all but the products and scatters."""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping

from minidl.backends.cpu import pooling
from minidl.backends.cpu.buffers import Site
from minidl.backends.cpu.code import LANE, Accumulator, Blocks, Code, Loop, Vector
from minidl.backends.cpu.elements import Elements
from minidl.backends.cpu.formats import Layouts
from minidl.backends.cpu.functions import FUNCTIONS, constant
from minidl.backends.cpu.indexing import gather
from minidl.backends.cpu.primitives import Total, Transform
from minidl.backends.cpu.processor import Processor
from minidl.backends.cpu.transforms import transform_tile
from minidl.graph import ROWS, Blob, primitives as p
from minidl.graph.fusion import Kernel
from minidl.graph.index import ZERO, Index, replaced
from minidl.graph.sizes import Extent

_MODES = {"sum": ("add", 0.0), "max": ("maximum", -math.inf)}
_ENOUGH_PARTS = 64
_TERMS_IN_A_TOTAL = 1024  # added one by one, a million equal terms would be off by 1%


class Sweep:
    """Loops over the result in the order in which it, or a reduction's input, lies in memory.

    `box` has the first tile and the number of tiles along those axes of a transform that are not swept whole.
    """

    def __init__(
        self, kernel: Kernel, layouts: Layouts, processor: Processor, rows: int, box: Mapping[int, tuple[Index, int]]
    ) -> None:
        self._anchor = kernel.anchor
        primitive = kernel.results[0].primitive
        self._partial = self._anchor in layouts.partial
        self._reduced = primitive.axes if isinstance(primitive, p.Reduce) else ()
        guide = kernel.results[0].inputs[0] if self._reduced else kernel.results[0]
        shape = guide.shape if self._reduced else kernel.shape
        self._rank = len(shape)

        steps = _steps(primitive)
        trim = {along.axis: along.trim for along in primitive.axes} if isinstance(primitive, Transform) else {}
        self._trim = [trim.get(axis, 0) for axis in range(len(shape))]
        order = (axis for axis in layouts.format(guide).order if axis < len(shape))
        axes = [axis for axis in order if shape[axis] != 1 or self._trim[axis]]
        self._lane_axis = next((axis for axis in reversed(axes) if shape[axis] > 1 and axis not in steps), None)
        self._read_axis = None  # if it differs from the lane axis, tiles are read along it and transposed in registers
        if self._lane_axis is not None:
            along = _contiguous_axis(guide, kernel, layouts) if self._anchor is None else None
            if (
                along is not None
                and along != self._lane_axis
                and min(shape[along], shape[self._lane_axis]) >= processor.lanes // 2
            ):
                self._read_axis, steps[along] = along, processor.lanes
            axes.sort(key=lambda axis: axis == self._lane_axis)
            # Sums gain from several vectors at once, since each must wait for its last addition.
            several = 4 if isinstance(primitive, p.Reduce | Total) and self._lane_axis not in self._reduced else 1
            steps[self._lane_axis] = several * processor.lanes

        loops = {axis: Loop(str(axis), shape[axis] + trim.get(axis, 0), steps.get(axis, 1)) for axis in axes}
        for axis, (first, count) in box.items():
            loops[axis] = Loop(str(axis), count * steps[axis], steps[axis], first * steps[axis])
        self._shape, self._overhanging = shape, {axis for axis in box if (shape[axis] + self._trim[axis]) % steps[axis]}
        self._inner = [loop for axis, loop in loops.items() if axis in self._reduced]
        outer = [loop for axis, loop in loops.items() if axis not in self._reduced and loop.size != ROWS]
        self._split, self.parts = 0, 1
        while self._split < len(outer) - (len(outer) > 1) and self.parts < _ENOUGH_PARTS:
            self.parts *= outer[self._split].blocks
            self._split += 1
        self._outer = outer
        self._has_rows = kernel.results[0].has_rows
        self._many_rows = rows > _TERMS_IN_A_TOTAL and any(loop.size == ROWS for loop in self._inner)
        self.rows_at_a_time = 1
        if self._partial:  # each row's sum is added on its own, so that calls do not change the order
            self._inner, self._many_rows = [loop for loop in self._inner if loop.size != ROWS], False

    def describe(self) -> object:
        return self._outer, self._inner, self._split, self._lane_axis, self._read_axis, self._partial, self._many_rows

    def write(self, elements: Elements) -> None:
        code = elements.code
        for row in code.nest([Loop("0", ROWS)] if self._has_rows else []):
            for blocks in code.nest(self._outer, self._split):
                sites = list(self._sites(code, row | blocks))
                corner = [(row | blocks).get(str(axis), (ZERO, 1))[0] - trim for axis, trim in enumerate(self._trim)]
                starts = zip(corner, elements.kernel.shape, strict=True) if self._has_rows else []
                with elements.unless_padding(corner[0] if row else ZERO, starts, list(map(self._trimmed, sites))):
                    for site, value in self._anchor_values(elements, sites):
                        elements.finish(site, value)

    def _trimmed(self, site: Site) -> Site:
        """A transform's first tile may start before the result does, and a band's last may end after it."""
        position = tuple(index - trim for index, trim in zip(site.position, self._trim, strict=True))
        doubtful = (axis for axis, index in enumerate(position) if index.constant < 0 or axis in self._overhanging)
        return site.at(position, *((position[axis], self._shape[axis]) for axis in doubtful))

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
        if self._read_axis is not None:
            yield from zip(sites, self._transposed(elements, sites), strict=False)
            return
        if self._anchor is None:
            yield from ((site, None) for site in sites)
            return
        x = self._anchor.inputs[0]
        inputs = [elements.buffers[each] for each in self._anchor.inputs if each in elements.buffers]
        match self._anchor.primitive:
            case p.Reduce(mode):
                values = self._reduce(elements, mode, sites)
            case Total() as total:
                values = _total(elements, x, total, sites)
            case p.Pool(mode, window):
                values = [pooling.pool(inputs[0], mode, window, site) for site in sites]
            case p.Unpool(window):
                values = [pooling.unpool(inputs, window, site) for site in sites]
            case p.Gather(axis):
                values = [gather(elements, self._anchor, axis, site) for site in sites]
            case p.AllReduce():
                values = [inputs[0].load(site) for site in sites]
            case Transform() as transform:
                for site, value in transform_tile(inputs, x.shape, transform, sites):
                    with elements.if_inside(self._trimmed(site)) as unguarded:
                        yield unguarded, value
                return
        yield from zip(sites, values, strict=True)

    def _transposed(self, elements: Elements, sites: list[Site]) -> list[Vector]:
        """The first result at a tile's sites."""
        assert self._lane_axis is not None and self._read_axis is not None
        code, corner = elements.code, sites[0].position
        start, across = (
            corner[self._lane_axis] - LANE,
            replaced(corner, self._read_axis, corner[self._read_axis] + LANE),
        )
        lines = [Site(replaced(across, self._lane_axis, start + at), len(sites)) for at in range(sites[0].width)]
        vectors = [elements.value(elements.kernel.results[0], line, {}) for line in lines]
        vectors += [code.number(0)] * (code.lanes - len(vectors))
        for half in (1 << level for level in range(code.lanes.bit_length() - 1)):
            low = [code.lanes + lane - half if lane & half else lane for lane in range(code.lanes)]
            for at in (at for at in range(code.lanes) if not at & half):
                a, b = vectors[at], vectors[at + half]
                vectors[at], vectors[at + half] = a.shuffle(b, low), a.shuffle(b, [lane + half for lane in low])
        return vectors

    def _reduce(self, elements: Elements, mode: str, sites: list[Site]) -> list[Vector]:
        code, result = elements.code, elements.kernel.results[0]
        join, neutral = _monoid(code, mode, result)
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
                row, extent = blocks.get("0", (sites[0].position[0], 1))[0], result.inputs[0].shape[int(axis)]
                end = (
                    elements.row_end(extent, row) if isinstance(extent, Extent) and result.inputs[0].has_rows else None
                )
                with code.when(code.test(start + at, "slt", end) if end else None):
                    for total, value in zip(totals, over(inner, blocks | {axis: (start + at, length)}), strict=True):
                        total.set(join(total.get(), value))
            return [total.get() for total in totals]

        values = over(self._inner, {})
        if across_lanes:
            for level in range(code.lanes.bit_length() - 1):
                partners = [lane ^ (1 << level) for lane in range(code.lanes)]
                values = [join(value, value.shuffle(value, partners)) for value in values]
        if self._partial:
            fresh = code.splat("i1", code.test(code.earlier, "eq", 0))
            earlier = (code.select(fresh, neutral, elements.buffers[result].load(site)) for site in sites)
            values = list(map(join, earlier, values))
        return values


def _monoid(code: Code, mode: str, blob: Blob) -> tuple[Callable[[Vector, Vector], Vector], Vector]:
    """How a reduction joins two values, and the value that changes nothing."""
    function, neutral = _MODES[mode]
    return FUNCTIONS[blob.dtype][function], constant(code, neutral, blob.dtype)


def _contiguous_axis(blob: Blob, kernel: Kernel, layouts: Layouts) -> int | None:
    """If the blob only copies what the kernel reads, its axis along which that lies in memory."""
    if blob in kernel.reads:
        return next((axis for axis in reversed(layouts.of(blob).order) if blob.shape[axis] > 1), None)
    match blob.primitive:
        case p.Map("copy") | p.Slice():
            return _contiguous_axis(blob.inputs[0], kernel, layouts)
        case p.Rearrange(_, axes):
            axis = _contiguous_axis(blob.inputs[0], kernel, layouts)
            return axes.index(axis) if axis is not None and axis in axes else None
    return None


def _steps(anchor: p.Primitive) -> dict[int, int]:
    """The axes that go a block at a time, so that an element's place in its block is a constant. Lanes avoid them."""
    match anchor:
        case Transform(axes):
            return {along.axis: len(along.matrix) for along in axes}
        case p.Unpool(window):
            unrolled = math.prod(window.stride) <= 16
            return {2 + axis: step if unrolled else 1 for axis, step in enumerate(window.stride) if step > 1}
    return {}


def _total(elements: Elements, partial: Blob, total: Total, sites: list[Site]) -> list[Vector]:
    code, buffer = elements.code, elements.buffers[partial]
    join, neutral = _monoid(code, total.mode, partial)
    sums = [Accumulator(code, neutral) for _ in sites]
    with code.loop(code.divide(code.rows + (total.group - 1), total.group)[0] * total.parts) as copy:
        for each, site in zip(sums, sites, strict=True):
            each.set(join(each.get(), buffer.load(site, copy * buffer.layout.size)))
    return [each.get() for each in sums]
