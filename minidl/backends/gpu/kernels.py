"""Turns each fused kernel of the graph into launches of CUDA kernels."""

import hashlib
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from importlib.resources import files
from math import prod
from typing import NamedTuple

import numpy as np

from minidl.backends.gpu import tiling
from minidl.backends.gpu.code import C_TYPES, Scope, index_code, size_code
from minidl.backends.gpu.products import Product
from minidl.backends.gpu.tiling import THREADS
from minidl.backends.gpu.values import Values
from minidl.graph import Blob, primitives as p
from minidl.graph.access import Covering, output_nests, under_tap
from minidl.graph.fusion import Kernel
from minidl.graph.index import Index, Nest, Position, offset, replaced
from minidl.graph.shapes import ROWS, Shape, ceil_div, size_of, with_rows

WIDE_FROM = 2**30  # values in a buffer from which indices have 64 bits, with room for a tile's overhang
_SMALL_PRODUCT = 2**20  # multiplications
_ALONE_UP_TO = 32  # terms that one thread adds in a straight line

Home = Callable[[Hashable], Hashable]
"""Gives the buffer that a blob is in."""


@dataclass(frozen=True)
class Partial:
    """The buffer in which the blocks that share the terms of `blob` leave their results."""

    blob: Blob
    splits: int


class Launch(NamedTuple):
    """A CUDA kernel that takes a pointer to each of `buffers`, the number of rows, and `step`.

    In a scan, `step` is added to the scan's counter. A sibling writes other elements of the same buffers as the launch
    before it, and need not wait for that one.
    """

    name: str
    source: str
    buffers: tuple[Hashable, ...]
    writes: frozenset[Hashable]
    grid: Callable[[int], tuple[int, int]]  # from the number of rows
    threads: int
    shared_bytes: int
    step: int = 0
    is_sibling: bool = False


def module_source(launches: Iterable[Launch]) -> str:
    templates = files(__package__).joinpath("kernels.cuh").read_text(encoding="utf-8")
    return "\n".join([templates, *dict.fromkeys(launch.source for launch in launches)])


def launches(kernel: Kernel, rows: int, home: Home) -> list[Launch]:
    """What computes `kernel` for up to `rows` rows."""
    primitive, printer = kernel.results[0].primitive, _Printer(kernel, rows, home)
    if not isinstance(primitive, p.Contraction):
        first = printer.anchor()
    elif len(nests := output_nests(primitive)) == 1:
        first = printer.product(nests[0], is_whole=True)
    else:
        phases = [_Printer(kernel, rows, home).product(nest, is_whole=False) for nest in nests]
        return [phases[0], *(each._replace(is_sibling=True) for each in phases[1:])]
    return [first, _Printer(kernel, rows, home).total(printer.partial)] if printer.partial else [first]


def advance(scan: p.Scan, steps: int) -> Launch:
    """Adds `steps` to the scan's counter, or resets it if that is 0."""
    name, body = "advance_time", "(int* counter, int rows, int step) { *counter = step ? *counter + step : 0; }\n"
    return Launch(name, _declared(name, 1) + body, (scan,), frozenset([scan]), lambda rows: (1, 1), 1, 0, steps)


def _declared(name: str, threads: int) -> str:
    return f'extern "C" __global__ void __launch_bounds__({threads}, 1) {name}'


class _Printer:
    """Prints one CUDA kernel."""

    def __init__(self, kernel: Kernel, rows: int, home: Home) -> None:
        self.kernel, self.rows, self.home = kernel, rows, home
        self.first = kernel.results[0]
        self.shape = kernel.shape  # of the elements that this launch computes
        self.element: Callable[[Scope], str] = lambda scope: "at"  # where its element `at` lies in the results
        self.partial: Partial | None = None
        self.pointers: dict[Hashable, tuple[str, str]] = {}  # names and types
        self.writes: list[Hashable] = []
        self.largest = max(size_of(blob.shape, rows) for blob in [*kernel.reads, *kernel.results])

    def pointer(self, what: Hashable) -> str:
        """`what` is a blob, a `Partial`, or the clock or a scan's counter."""
        blob = what.blob if isinstance(what, Partial) else what
        kind = C_TYPES[blob.dtype] if isinstance(blob, Blob) else "int"
        return self.pointers.setdefault(self.home(what), (f"p{len(self.pointers)}", kind))[0]

    def values(self) -> Values:
        return Values(set(self.kernel.reads), self.pointer)

    def anchor(self) -> Launch:
        scope = self.values()
        if isinstance(self.first.primitive, p.ScatterAdd):
            return self.scatter_add(scope, self.first.primitive.axis)
        position = scope.element(self.shape)
        match self.first.primitive, self.first.inputs:
            case p.Reduce(_, axes), [x]:
                terms, source = _reduced(scope, x.shape, axes)
                last = max((axis for axis, size in enumerate(x.shape) if size != 1), default=0)
                return self.reduce(scope, scope.value(x, source), terms, along=last in axes)
            case p.Pool(mode, window), [x]:
                tap = under_tap(window, position, scope.position("r", window.kernel))
                term = scope.padded(x, tap, 0 if mode == "sum" else -np.inf)
                return self.reduce(scope, term, window.kernel, along=window.stride[-1] >= 8 or window.out[-1] == 1)
            case p.Unpool(window), [y, *argmax]:
                covering = Covering(window, position, scope.divide)
                out, taps = covering.nth(scope.position("r", covering.counts))
                term = scope.padded(y, out, 0)
                for each in argmax:
                    number = index_code(offset(taps, window.kernel))
                    term = f"{scope.padded(each, out, -1)} == (float){number} ? {term} : 0.0f"
                return self.reduce(scope, term, covering.counts)
        return self.reduce(scope, scope.value(self.first, position), ())

    def total(self, partial: Partial) -> Launch:
        term = f"{self.pointer(partial)}[r * ({size_code(self.shape)}) + at]"
        return self.reduce(Scope(), term, (partial.splits,), along=size_of(self.shape, self.rows) == 1, may_split=False)

    def reduce(self, scope: Scope, term: str, terms: Shape, along: bool = False, may_split: bool = True) -> Launch:
        """A kernel whose anchor is the sum or maximum of `term`, for each `r` that numbers a position in `terms`."""
        if 0 in terms:
            scope, term, terms = Scope(), "0.0f", ()
        shape, size, count = self.shape, size_of(self.shape, self.rows), size_of(terms, self.rows)
        self.largest = max(self.largest, count * size if may_split and count > _ALONE_UP_TO else 0, count)
        mode = getattr(self.first.primitive, "mode", "sum").title() + C_TYPES[self.first.dtype].title()
        start, function = f"I, {mode}, {THREADS}", scope.function("I at, I r", term)
        if count <= _ALONE_UP_TO and ROWS not in terms and not (along and count > 16):
            per = self.at_once(4) if count <= 8 and size >= tiling.SM_COUNT * 4096 else 1
            call = f"elementwise<{start}, {per}, {count}>({size_code(shape)}, {function}, {self.epilogue(1)})"
            return self.launch(call, lambda rows: (ceil_div(size_of(shape, rows), THREADS * per), 1), THREADS, 0)
        lanes, splits = tiling.reduction(size, count, along)
        splits = splits if may_split else 1
        arguments = f"{size_code(shape)}, {size_code(terms)}, {function}, {self.epilogue(splits)}"
        call = f"reduce<{start}, {lanes}, {int(along)}, {splits}>({arguments})"
        return self.launch(
            call, lambda rows: (ceil_div(size_of(shape, rows) * lanes, THREADS), splits), THREADS, THREADS
        )

    def product(self, nest: Nest, is_whole: bool) -> Launch:
        """Unless `nest` gives the whole result, its sums are not split."""
        product = Product(self.first, nest)
        pointers = [self.pointer(each.blob) for each in product.operands]
        batch, m, n, k = (tuple(loops.values()) for loops in (product.batch, product.m, product.n, product.k))
        sizes = size_batch, size_m, size_n = tuple(size_of(each, self.rows) for each in (batch, m, n))
        tiles = None
        if not product.is_thin and min(size_m, size_n) > 1:
            tiles = tiling.tiling(size_batch, size_m, size_n, with_rows(k, self.rows), may_split=is_whole)
        # A classifier's last inner product is over sooner than the second launch that its tiles would need.
        if not tiles or (tiles.splits > 1 and prod(sizes) * size_of(k, self.rows) <= _SMALL_PRODUCT):
            if not is_whole:
                self.shape, self.element = tuple(product.kept.values()), product.element
            scope, along = Scope(), product.runs_along_k(int(size_m < size_n))
            return self.reduce(scope, product.term(scope, pointers), k, along, may_split=is_whole)
        depth = prod(tiles.box)
        a = f"Side<{tiles.across}, {tiles.own_m}, {depth}, {int(product.runs_along_k(0))}>"
        b = f"Side<{tiles.down}, {tiles.own_n}, {depth}, {int(product.runs_along_k(1))}>"
        per = min(tiles.own_m * tiles.own_n, self.at_once(8))
        finders = [product.finder(side, pointer, tiles.box) for side, pointer in enumerate(pointers)]
        arguments = [size_code(m), size_code(n), product.slabs_code(tiles.box), *finders, product.locator()]
        call = f"gemm<I, {a}, {b}, {depth}, {tiles.stages}, {tiles.splits}, {per}>"
        return self.launch(
            f"{call}({', '.join(arguments)}, {self.epilogue(tiles.splits)})",
            lambda rows: (tiles.tiles(*(size_of(each, rows) for each in (batch, m, n))), tiles.splits),
            tiling.GEMM_THREADS,
            tiles.shared_floats,
        )

    def scatter_add(self, scope: Values, axis: int) -> Launch:
        """A line of the result runs along `axis`. Its terms run along that and the result's axes of size 1."""
        values, index = self.first.inputs
        summed = [each for each, size in enumerate(self.shape) if each == axis or size == 1]
        lines, length = p.Reduce("sum", (axis,)).result(self.shape), self.shape[axis]
        terms, source = _reduced(scope, values.shape, summed)
        term = scope.function("I at, I r", f"Scattered{{{scope.value(index, source)}, {scope.value(values, source)}}}")
        owners, splits = tiling.scattering(size_of(lines, self.rows), size_of(terms, self.rows), length)

        scope = self.values()
        place = offset(replaced(scope.position("at", lines), axis, Index.of("to")), self.shape)
        self.writes = [self.home(self.first)]
        target = self.split_target(splits) if splits > 1 else self.pointer(self.first)
        locate = scope.function("I at, I to", f"{target} + {index_code(place)}")
        arguments = f"{size_code(lines)}, {size_code(terms)}, {length}, {term}, {locate}"
        call = f"scatter_add<I, {THREADS}, {owners}, {splits}>({arguments})"
        return self.launch(call, lambda rows: (ceil_div(size_of(lines, rows) * owners, THREADS), splits), THREADS, 0)

    def at_once(self, most: int) -> int:
        """How many elements a thread has the registers to work on together."""
        return most if len(self.kernel.reads) + len(self.kernel.writes) <= 12 else 1

    def split_target(self, splits: int) -> str:
        """Where this block leaves its part of a sum that is split."""
        self.partial = Partial(self.first, splits)
        self.largest = max(self.largest, splits * size_of(self.shape, self.rows))
        self.writes = [self.partial]
        return f"({self.pointer(self.partial)} + (I)blockIdx.y * ({size_code(self.shape)}))"

    def epilogue(self, splits: int) -> str:
        """The lambda that computes the kernel's results from its first one, and gives a lambda that stores them."""
        scope = self.values()
        if splits > 1:
            stores = [f"{self.split_target(splits)}[at] = first;"]
        else:
            element = self.element(scope)
            position = scope.element(self.kernel.shape, element)
            scope.known[self.first, position] = "first"
            value = {blob: scope.value(blob, position) for blob in self.kernel.results}
            self.writes, stores = [self.home(blob) for blob in self.kernel.writes], []
            for blob in self.kernel.writes:
                at = element
                if isinstance(blob.primitive, p.Stack):
                    at = f"{element} * {blob.shape[-1]} + {index_code(scope.time(blob.primitive.scan))}"
                stores.append(f"{self.pointer(blob)}[{at}] = {value[blob]};")
        return scope.function(f"I at, {C_TYPES[self.first.dtype]} first", f"[=] {{ {' '.join(stores)} }}")

    def launch(self, call: str, grid: Callable[[int], tuple[int, int]], threads: int, shared_floats: int) -> Launch:
        index = "long long" if self.largest >= WIDE_FROM else "int"
        parameters = [
            f"{'' if buffer in self.writes else 'const '}{kind}* __restrict__ {name}"
            for buffer, (name, kind) in self.pointers.items()
        ]
        body = f"({', '.join(parameters)}, int rows, int step) {{\n"
        body += f"    using I = {index};\n    using U = unsigned {index};\n    {call};\n}}\n"
        name = f"{call.partition('<')[0]}_{hashlib.sha256(body.encode()).hexdigest()[:16]}"
        source = _declared(name, threads) + body
        return Launch(name, source, tuple(self.pointers), frozenset(self.writes), grid, threads, 4 * shared_floats)


def _reduced(scope: Scope, shape: Shape, axes: Iterable[int]) -> tuple[Shape, Position]:
    """The shape of the terms of a reduction over `axes`, and the position of term `r` of the element `at`."""
    kept = p.Reduce("sum", tuple(axes)).result(shape)
    terms = tuple(size if size != left else 1 for size, left in zip(shape, kept, strict=True))
    return terms, tuple(a + b for a, b in zip(scope.position("at", kept), scope.position("r", terms), strict=True))
