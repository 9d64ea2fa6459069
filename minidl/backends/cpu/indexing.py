"""Gather and scatter-add: kernels whose addresses depend on the data."""

from minidl.backends.cpu.buffers import Site
from minidl.backends.cpu.code import Blocks, Loop, Vector
from minidl.backends.cpu.elements import Elements
from minidl.backends.cpu.formats import Layouts
from minidl.backends.cpu.processor import Processor
from minidl.graph import ROWS, Blob, primitives as p
from minidl.graph.access import broadcast
from minidl.graph.index import ZERO, Index, replaced, variables_in
from minidl.graph.shapes import ceil_div

_MOST_RANGES = 8  # each range of destinations reads all the indices


def gather(elements: Elements, result: Blob, axis: int, site: Site) -> Vector:
    code, (x, index) = elements.code, result.inputs
    at_index, start = broadcast(site.position, index.shape), broadcast(site.position, x.shape)
    wanted, buffer = elements.buffers[index].load(site.at(at_index)), elements.buffers[x]
    if "lane" not in variables_in(at_index):
        picked = wanted.first_integer()
        return buffer.load_or(site.at(replaced(start, axis, picked), (picked, x.shape[axis])), 0)
    found = wanted.words("bitcast").operate("icmp ult", x.shape[axis]).name
    safe = code.select(found, wanted, 0).words("bitcast")
    return code.select(found, buffer.load_along(site.at(replaced(start, axis, ZERO)), axis, safe), 0)


class Scatter:
    """Each part owns some of the result, and adds its values in order. So the bits never depend on the threads."""

    def __init__(self, result: Blob, layouts: Layouts, processor: Processor) -> None:
        assert isinstance(result.primitive, p.ScatterAdd)
        self._result, self._axis, (values, index) = result, result.primitive.axis, result.inputs
        loops = {axis: Loop(str(axis), values.shape[axis]) for axis in layouts.of(values).order}
        kept = [axis for axis in loops if axis != self._axis and result.shape[axis] != 1]
        # One index serves a whole vector along an axis on which the indices repeat.
        lanes = [axis for axis in kept if index.shape[axis] == 1 and result.shape[axis] != ROWS][-1:]
        self._lanes = [loops[axis]._replace(step=processor.lanes) for axis in lanes]
        self._summed = [loop for axis, loop in loops.items() if axis not in kept]
        outer = [loops[axis] for axis in kept if axis not in lanes and result.shape[axis] != ROWS]
        size = result.shape[self._axis]
        ranges = 1 if outer or result.has_rows else _MOST_RANGES
        self._outer = [*outer, Loop("range", size, ceil_div(size, ranges))]
        self.parts = self._outer[0].blocks

    def describe(self) -> object:
        return self._outer, self._summed, self._lanes

    def write(self, elements: Elements) -> None:
        code, (values, index) = elements.code, (elements.buffers[x] for x in self._result.inputs)
        target = elements.buffers[self._result]
        for row in code.nest([Loop("0", ROWS)] if self._result.has_rows else []):
            for part in code.nest(self._outer, parts=1):
                first, count = part["range"]
                with code.loop(first + count, first) as place:
                    for lanes in code.nest(self._lanes):
                        target.store(self._in_result(self._site(row | part | lanes), place), code.number(0))
                for term in code.nest(self._summed):
                    position = broadcast(self._site(row | part | term).position, index.layout.shape)
                    place = index.load(Site(position)).first_integer()
                    with code.when(code.test(place - first, "ult", count)):
                        for lanes in code.nest(self._lanes):
                            site = self._site(row | part | term | lanes)
                            total = target.load(self._in_result(site, place), reuse=False) + values.load(site)
                            target.store(self._in_result(site, place), total)

    def _site(self, blocks: Blocks) -> Site:
        position, width = [blocks.get(str(axis), (ZERO, 1))[0] for axis in range(self._result.ndim)], 1
        for loop in self._lanes:
            if loop.variable in blocks:
                position[int(loop.variable)] += Index.of("lane")
                width = blocks[loop.variable][1]
        return Site(tuple(position), width)

    def _in_result(self, site: Site, place: Index) -> Site:
        return site.at(replaced(broadcast(site.position, self._result.shape), self._axis, place))
