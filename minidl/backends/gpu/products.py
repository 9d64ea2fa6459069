"""Any contraction, as a batch of matrix products whose axes are groups of its loops."""

import itertools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from minidl.backends.gpu.code import Scope, guards_code, index_code, may_fail
from minidl.graph import Blob
from minidl.graph.access import Guard
from minidl.graph.index import ZERO, Index, Nest, offset, variables_in
from minidl.graph.shapes import ROWS, Shape, ceil_div

Loops = dict[str, int]
"""Sizes by name, outermost first."""

_SECTOR = 8  # floats that the device reads from memory at once


class Operand(NamedTuple):
    """The element at `offset` in `blob`, or 0 unless the `guards` hold."""

    blob: Blob
    offset: Index
    guards: list[Guard]

    def at(self, values: Mapping[str, Index]) -> "Operand":
        return Operand(self.blob, self.offset.at(values), [(index.at(values), size) for index, size in self.guards])


class Product:
    """For each `batch`, `result[m, n]` is the sum over `k` of `a[m, k] * b[n, k]`. `nest` is one of `output_nests`."""

    def __init__(self, blob: Blob, nest: Nest) -> None:
        sizes = {name: size for name, size in nest.loops if size != 1}
        nest = nest.at({name: ZERO for name in nest.sizes if name not in sizes}, sizes)
        self.out, self.operands = offset(nest.out, blob.shape), []
        for x, position in zip(blob.inputs, [nest.a, nest.b], strict=True):
            guards = [guard for guard in zip(position, x.shape, strict=True) if may_fail(guard, sizes)]
            self.operands.append(Operand(x, offset(position, x.shape), guards))

        kept = _by_stride({name: size for name, size in sizes.items() if name not in nest.summed}, self.out)
        in_a, in_b = variables_in(nest.a), variables_in(nest.b)
        # Stores run along m, so it should have the result's innermost loop.
        if next((name in in_b for name in reversed(kept) if (name in in_a) != (name in in_b)), False):
            in_a, in_b, self.operands = in_b, in_a, self.operands[::-1]
        self.kept = self._merged(kept)
        self.batch = {name: size for name, size in self.kept.items() if name in in_a and name in in_b}
        self.m = {name: size for name, size in self.kept.items() if name not in in_b}
        self.n = {name: size for name, size in self.kept.items() if name in in_b and name not in in_a}
        self.k = self._merged(_by_stride(nest.summed, *(each.offset for each in self.operands))) or {"k": 1}

    def _merged(self, loops: Loops) -> Loops:
        """Neighbours that act as one longer loop become that loop, which needs fewer divisions and fills tiles."""
        merged = dict(loops)
        indices = [self.out, *(index for x in self.operands for index in (x.offset, *(each for each, _ in x.guards)))]
        for outer, inner in itertools.pairwise(loops):
            if loops[outer] != ROWS and all(x.factor(outer) == x.factor(inner) * loops[inner] for x in indices):
                merged[inner] *= merged.pop(outer)
                self.out, self.operands = self.out.without(outer), [x.at({outer: ZERO}) for x in self.operands]
        return merged

    def runs_along_k(self, side: int) -> bool:
        """Whether a (side 0) or b (side 1) is read from fewer memory sectors along `k` than across it."""

        def sectors(loops: Loops) -> float:
            strides = [abs(self.operands[side].offset.factor(name)) for name in loops]
            ranges = [range(_SECTOR if size == ROWS else min(size, _SECTOR)) for size in loops.values()]
            first = list(itertools.islice(itertools.product(*ranges), _SECTOR))
            return len({sum(map(int.__mul__, strides, each)) // _SECTOR for each in first}) / max(len(first), 1)

        return sectors(self.k) < sectors(self.kept if self.is_thin else (self.m, self.n)[side])

    @property
    def is_thin(self) -> bool:
        """Whether a tile would have nothing to reuse, as in a depthwise convolution."""
        return not (self.m and self.n) or 0 in self.k.values()

    def term(self, scope: Scope, pointers: Sequence[str]) -> str:
        """Term `r` of the element `at`, for a product without tiles."""
        values = _digits(scope, "at", self.kept) | _digits(scope, "r", self.k)
        loads = [
            scope.let("float", f"{guards_code(x.guards)} ? {pointer}[{index_code(x.offset)}] : 0.0f")
            for x, pointer in zip((each.at(values) for each in self.operands), pointers, strict=True)
        ]
        return " * ".join(loads)

    def element(self, scope: Scope) -> str:
        """Where the element `at` of this nest lies in the whole result."""
        return index_code(self.out.at(_digits(scope, "at", self.kept)))

    def finder(self, side: int, pointer: str, box: Shape) -> str:
        """The lambda that finds an element of a or b. Each slab of the sum covers a `box` of the loops in `k`.

        So `k` means the same taps in every slab, and most of an address and of its bounds is worked out once.
        """
        scope, sizes = Scope(), list(self.k.values())
        values = _digits(scope, "batch", self.batch) | _digits(scope, "column", (self.m, self.n)[side])
        counts = tuple(size if size == ROWS else ceil_div(size, b) for size, b in zip(sizes, box, strict=True))
        summed = [
            a * b + c for a, b, c in zip(scope.position("slab", counts), box, scope.position("k", box), strict=True)
        ]
        past_the_end = [(index, size) for index, size, b in zip(summed, sizes, box, strict=True) if size % b]
        x = self.operands[side].at(values | dict(zip(self.k, summed, strict=True)))
        element = f"Element{{{pointer} + {index_code(x.offset)}, (bool)({guards_code(past_the_end + x.guards)})}}"
        return scope.function("I batch, I column, I slab, int k", element)

    def slabs_code(self, box: Shape) -> str:
        axes = zip(self.k.values(), box, strict=True)
        return " * ".join(f"(((I)rows + {b - 1}) / {b})" if n == ROWS else str(ceil_div(n, b)) for n, b in axes)

    def locator(self) -> str:
        """The lambda that finds an element of the result."""
        scope = Scope()
        values = _digits(scope, "batch", self.batch) | _digits(scope, "m", self.m) | _digits(scope, "n", self.n)
        return scope.function("I batch, I m, I n", f"(I){index_code(self.out.at(values))}")


def _by_stride(loops: Loops, *offsets: Index) -> Loops:
    """Rows first, and then from the longest stride to the shortest, in the first offset that has the loop."""

    def key(name: str) -> tuple[bool, int]:
        return loops[name] != ROWS, -next((abs(each.factor(name)) for each in offsets if each.factor(name)), 0)

    return {name: loops[name] for name in sorted(loops, key=key)}


def _digits(scope: Scope, number: str, loops: Loops) -> dict[str, Index]:
    return dict(zip(loops, scope.position(number, tuple(loops.values())), strict=True))
