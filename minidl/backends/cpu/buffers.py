"""Reading and writing a stored blob from generated code."""

import itertools
from collections.abc import Mapping
from functools import reduce
from typing import NamedTuple

from minidl.backends.cpu.code import Code, Loop, Vector, Words
from minidl.backends.cpu.layout import Layout
from minidl.backends.cpu.processor import CACHE_LINE
from minidl.graph.index import ZERO, Index, Position


class Site(NamedTuple):
    """One vector's worth of a blob: `width` lanes from `position`, in which the variable "lane" appears.

    Only lanes where each index in `guards` lies from 0 to below its size may be read. With `spare`, the lanes
    past `width` are past the end of their axis.
    """

    position: Position
    width: int = 1
    guards: tuple[tuple[Index, int], ...] = ()
    spare: bool = True

    def at(self, position: Position, *guards: tuple[Index, int]) -> "Site":
        return Site(position, self.width, self.guards + guards, self.spare)


def inside(code: Code, site: Site) -> str:
    """The mask of the lanes that pass the site's guards."""
    mask = code.first_lanes(code.lanes)
    for index, size in site.guards:
        if index.factor("lane"):
            mask = code.both(mask, code.by_lane(index).operate("icmp ult", size).name)
        else:
            mask = code.both(mask, code.splat("i1", code.test(index, "ult", size)))
    return mask


class Buffer:
    """Vectors may be read past the end of what they need, unless the memory is the caller's (`exact`)."""

    def __init__(self, code: Code, base: str, layout: Layout, exact: bool) -> None:
        self.code = code
        self._base = base
        self._exact = exact
        self.layout = layout
        self._origin = Index(layout.origin)

    def shifted(self, offset: Index) -> "Buffer":
        return Buffer(self.code, self.code.pointer(self._base, offset), self.layout, self._exact)

    def holding(self, corner: Mapping[int, Index]) -> "Buffer":
        """For a buffer that holds only a box of its blob, from `corner` on."""
        box = self.shifted(ZERO)
        box._origin -= sum((self._along(axis, index) for axis, index in corner.items()), ZERO)
        return box

    def locate(self, position: Position) -> tuple[Index, Words | None]:
        """The offset of a position, and more to add in each lane if the lanes may cross from panel to panel."""
        code, layout = self.code, self.layout
        offset, by_lane = self._origin, None
        for axis, index in enumerate(position):
            if not (layout.panel and axis == layout.order[-1]):
                offset += self._along(axis, index)
                continue
            first, step = index.without("lane"), index.factor("lane")
            if step == 0 or (step == 1 and first.steps_by(code.lanes) and first.constant % code.lanes == 0):
                offset += index + code.divide(first, layout.panel)[0] * (layout.strides[None] - layout.panel)
            else:
                by_lane = self._offsets(axis, code.by_lane(index))
        return offset, by_lane

    def _along(self, axis: int, index: Index) -> Index:
        """Along an axis of tiles, the variables that do not count whole tiles must stay within one."""
        offset = index * self.layout.strides[axis]
        if self.layout.tile and self.layout.tile[0] == axis:
            length = self.layout.tile[1]
            whole = tuple((name, factor // length) for name, factor in index.terms if factor % length == 0)
            offset += Index(index.constant // length, whole) * CACHE_LINE
        return offset

    def _offsets(self, axis: int, indices: Words) -> Words:
        layout = self.layout
        if layout.panel and axis == layout.order[-1]:
            return indices + indices.operate("udiv", layout.panel) * (layout.strides[None] - layout.panel)
        return indices * layout.strides[axis]

    def load_along(self, site: Site, axis: int, indices: Words) -> Vector:
        """From `site`, each lane goes its own way along `axis`."""
        offset, by_lane = self.locate(site.position)
        further = self._offsets(axis, indices)
        return self._load_at(offset, site, further + by_lane if by_lane else further)

    def load_merged(self, runs: list[tuple[list[int], Index]], site: Site) -> Vector:
        """Each index counts in C order over a run of axes."""
        code, layout = self.code, self.layout
        offset, by_lane = self._origin, []
        for axes, index in runs:
            packed = all(layout.strides[a] == layout.strides[b] * layout.shape[b] for a, b in itertools.pairwise(axes))
            if packed and not layout.panel:
                offset += index * layout.strides[axes[-1]]
            elif index.factor("lane") or layout.panel:
                lanes = code.by_lane(index)
                for axis in reversed(axes):
                    by_lane.append(self._offsets(axis, lanes.operate("urem", layout.shape[axis])))
                    lanes = lanes.operate("udiv", layout.shape[axis])
            else:
                for axis in reversed(axes):
                    index, remainder = code.divide(index, layout.shape[axis])
                    offset += remainder * layout.strides[axis]
        return self._load_at(offset, site, reduce(Words.__add__, by_lane) if by_lane else None)

    def load(self, site: Site, shift: Index = ZERO, reuse: bool = True) -> Vector:
        """Lanes that are not in use, or fail a guard, hold garbage."""
        offset, by_lane = self.locate(site.position)
        return self._load_at(offset + shift, site, by_lane, reuse)

    def load_or(self, site: Site, padding: float) -> Vector:
        """With `padding` in the lanes that fail a guard."""
        return self.code.select(inside(self.code, site), self.load(site), padding)

    def _load_at(self, offset: Index, site: Site, by_lane: Words | None = None, reuse: bool = True) -> Vector:
        code, step = self.code, offset.factor("lane")
        pointer = code.pointer(self._base, offset.without("lane"))
        guards_lanes = any(index.factor("lane") for index, _ in site.guards)
        overruns = self._exact and site.width < code.lanes if step == 1 else step and site.guards
        if by_lane or guards_lanes or overruns:
            mask = code.both(code.first_lanes(site.width), inside(code, site))
            intrinsic, address = self._address(pointer, step, by_lane, "load", "gather")
            arguments = address, ("i32", 4), (code.truths, mask), (code.floats, "zeroinitializer")
            return Vector(code, code.call(code.floats, intrinsic, *arguments, reuse=reuse))
        for index, size in site.guards:
            pointer = code.value(f"select i1 {code.test(index, 'ult', size)}, ptr {pointer}, ptr {self._base}")
        if step == 1:
            return Vector(code, code.value(f"load {code.floats}, ptr {pointer}, align 4", reuse))
        if step == 0:
            return Vector(code, code.splat("float", code.value(f"load float, ptr {pointer}", reuse)))
        vector = "zeroinitializer"  # single loads beat the gather instruction
        for lane in range(site.width):
            one = code.value(f"load float, ptr {code.pointer(pointer, Index(lane * step))}", reuse)
            vector = code.value(f"insertelement {code.floats} {vector}, float {one}, i32 {lane}")
        return Vector(code, vector)

    def store(self, site: Site, value: Vector) -> None:
        code = self.code
        offset, by_lane = self.locate(site.position)
        step, pointer = offset.factor("lane"), code.pointer(self._base, offset.without("lane"))
        has_room = site.spare and self.layout.align > 1 and site.position[self.layout.order[-1]].factor("lane")
        if not by_lane and step == 1 and (site.width == code.lanes or has_room):
            code.do(f"store {code.floats} {value.name}, ptr {pointer}, align 4")
        elif not by_lane and site.width == 1:
            code.do(f"store float {code.value(f'extractelement {code.floats} {value.name}, i32 0')}, ptr {pointer}")
        else:
            intrinsic, address = self._address(pointer, step, by_lane, "store", "scatter")
            mask = code.truths, code.first_lanes(site.width)
            code.call("void", intrinsic, (code.floats, value.name), address, ("i32", 4), mask)

    def prefetch(self, site: Site) -> None:
        pointer = self.code.pointer(self._base, self.locate(site.position)[0].without("lane"))
        self.code.call("void", "prefetch.p0", ("ptr", pointer), ("i32", 0), ("i32", 3), ("i32", 1))

    def clear_border(self) -> None:
        code, layout = self.code, self.layout
        for depth, axis in enumerate(layout.order):
            before, after = layout.margins(axis)
            for start, length in (0, before), (before + layout.shape[axis], after):
                if not length:
                    continue
                outer = layout.order[:depth]
                for blocks in code.nest([Loop(str(each), layout.shape[each]) for each in outer]):
                    corner = ((blocks[str(each)][0] + layout.margins(each)[0]) * layout.strides[each] for each in outer)
                    pointer = code.pointer(self._base, sum(corner, Index(start * layout.strides[axis])))
                    size = 4 * length * layout.strides[axis]
                    code.call("void", "memset.p0.i64", ("ptr", pointer), ("i8", 0), ("i64", size), ("i1", 0))

    def _address(
        self, pointer: str, step: int, by_lane: Words | None, adjacent: str, apart: str
    ) -> tuple[str, tuple[str, str]]:
        """The masked intrinsic for lanes `step` apart, and its address argument."""
        code, lanes = self.code, self.code.lanes
        if step == 1 and not by_lane:
            return f"masked.{adjacent}.v{lanes}f32.p0", ("ptr", pointer)
        offsets = code.literal("i64", [lane * step for lane in range(lanes)])
        kind = f"<{lanes} x ptr>"
        pointers = code.value(f"getelementptr float, ptr {pointer}, <{lanes} x i64> {offsets}")
        if by_lane:
            pointers = code.value(f"getelementptr float, {kind} {pointers}, {code.words} {by_lane.name}")
        return f"masked.{apart}.v{lanes}f32.v{lanes}p0", (kind, pointers)
