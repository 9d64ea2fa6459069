"""Turns each fused kernel of the graph into one or two CUDA kernels."""

import hashlib
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from importlib.resources import files
from math import prod
from typing import NamedTuple

import numpy as np

from minidl.backends.gpu import tiling
from minidl.backends.gpu.code import Scope, all_of, bounds, offset, size_code
from minidl.backends.gpu.products import Product, reaching, taps_reaching
from minidl.backends.gpu.tiling import THREADS
from minidl.backends.gpu.values import Values
from minidl.graph import ROWS, Blob, Shape, primitives as p
from minidl.graph.fusion import Kernel
from minidl.graph.primitives import ceil_div, size_of

# Only the matrix product fuses multiply and add. A value that two kernels compute then has the same bits in both,
# which the gradient of a maximum relies on.
OPTIONS = ("--std=c++17", "--fmad=false")
WIDE_FROM = 2**30  # values in a buffer from which indices have 64 bits, with room for a tile's overhang
_SLIGHT_UP_TO = 2**20  # multiplications
_ALONE_UP_TO = 32  # terms that one thread adds in a straight line


@dataclass(frozen=True)
class Partial:
    """The buffer in which the blocks that share the terms of `blob` leave their results."""

    blob: Blob
    splits: int


class Launch(NamedTuple):
    """A CUDA kernel that takes a pointer to each of `buffers`, and then the number of rows."""

    name: str
    source: str
    buffers: tuple[Hashable, ...]
    writes: frozenset[Hashable]
    grid: Callable[[int], tuple[int, int]]  # from the number of rows
    threads: int
    shared_bytes: int


def module_source(launches: Iterable[Launch]) -> str:
    templates = files(__package__).joinpath("kernels.cuh").read_text(encoding="utf-8")
    return "\n".join([templates, *dict.fromkeys(launch.source for launch in launches)])


def launches(kernel: Kernel, rows: int, home: Callable[[Hashable], Hashable]) -> list[Launch]:
    """What computes `kernel` for up to `rows` rows. `home` gives the buffer that a blob is in."""
    first = _Printer(kernel, rows, home)
    launch = first.anchor()
    return [launch, _Printer(kernel, rows, home).total(first.partial)] if first.partial else [launch]


class _Printer:
    """Prints one CUDA kernel."""

    def __init__(self, kernel: Kernel, rows: int, home: Callable[[Hashable], Hashable]) -> None:
        self.kernel, self.rows, self.home = kernel, rows, home
        self.size = size_of(kernel.shape, rows)
        self.mode = getattr(kernel.results[0].primitive, "mode", "sum")
        self.partial: Partial | None = None
        self.pointers: dict[Hashable, str] = {}
        self.writes: list[Hashable] = []
        self.largest = max(size_of(blob.shape, rows) for blob in [*kernel.reads, *kernel.results])

    def pointer(self, what: Hashable) -> str:
        return self.pointers.setdefault(self.home(what), f"p{len(self.pointers)}")

    def values(self) -> Values:
        return Values(set(self.kernel.reads), self.pointer)

    def anchor(self) -> Launch:
        blob, scope = self.kernel.results[0], self.values()
        if isinstance(blob.primitive, p.Convolution):
            return self.product(blob, Product.of(blob.primitive))
        position = scope.element(blob.shape)
        match blob.primitive, blob.inputs:
            case p.Reduce(_, axes), [x]:
                terms = tuple(size if axis in axes else 1 for axis, size in enumerate(x.shape))
                kept = scope.position("at", p.Reduce("sum", axes).result(x.shape))
                term = scope.value(x, [a + b for a, b in zip(kept, scope.position("r", terms), strict=True)])
                last = max((axis for axis, size in enumerate(x.shape) if size != 1), default=0)
                return self.fold(scope, term, terms, along=last in axes)
            case p.Pool(mode, window), [x]:
                term = scope.tap(x, window, position, "r", 0 if mode == "sum" else -np.inf)
                return self.fold(scope, term, window.kernel, along=window.stride[-1] >= 8 or window.out[-1] == 1)
            case p.Unpool(window), [y, *winner]:
                spatial = list(zip(position[2:], window.size, window.stride, strict=True))
                coarse = [scope.digit(i, stride, ceil_div(size, stride), is_first=True) for i, size, stride in spatial]
                phase = [scope.digit(i, 1, stride) for i, _, stride in spatial]
                out, tap = reaching(scope, window, coarse, phase, scope.position("r", taps_reaching(window)))
                source, inside = scope.clamped(position[:2] + out, y.shape)
                tests = [inside, *bounds(tap, window.kernel)]
                tests += [f"{scope.value(each, source)} == (float){offset(tap, window.kernel)}" for each in winner]
                return self.fold(scope, f"{all_of(tests)} ? {scope.value(y, source)} : 0.0f", taps_reaching(window))
        return self.fold(scope, scope.value(blob, position), ())

    def total(self, partial: Partial) -> Launch:
        term = f"{self.pointer(partial)}[r * ({size_code(self.kernel.shape)}) + at]"
        return self.fold(Scope(), term, (partial.splits,), along=self.size == 1, may_split=False)

    def fold(self, scope: Scope, term: str, terms: Shape, along: bool = False, may_split: bool = True) -> Launch:
        """A kernel whose anchor is the sum or maximum of `term`, for each `r` that numbers a position in `terms`."""
        shape, count = self.kernel.shape, size_of(terms, self.rows)
        self.largest = max(self.largest, count * self.size if may_split and count > _ALONE_UP_TO else 0, count)
        start, function = f"I, {self.mode.title()}, {THREADS}", scope.function("I at, I r", term)
        if count <= _ALONE_UP_TO and ROWS not in terms and not (along and count > 16):
            per = self.at_once(4) if count <= 8 and self.size >= tiling.PROCESSORS * 4096 else 1
            call = f"each<{start}, {per}, {count}>({size_code(shape)}, {function}, {self.ending(1)})"
            return self.launch(call, lambda rows: (ceil_div(size_of(shape, rows), THREADS * per), 1), THREADS, 0)
        lanes, splits = tiling.folding(self.size, count, along)
        splits = splits if may_split else 1
        arguments = f"{size_code(shape)}, {size_code(terms)}, {function}, {self.ending(splits)}"
        call = f"fold<{start}, {lanes}, {int(along)}, {splits}>({arguments})"
        return self.launch(
            call, lambda rows: (ceil_div(size_of(shape, rows) * lanes, THREADS), splits), THREADS, THREADS
        )

    def product(self, blob: Blob, product: Product) -> Launch:
        pointers = [self.pointer(blob.inputs[operand]) for operand in product.operands]
        batch, m, n, k = (tuple(axes.values()) for axes in (product.batch, product.m, product.n, product.k))
        size_m, size_n = size_of(m, self.rows), size_of(n, self.rows)
        tiles = tiling.tiling(prod(batch), size_m, size_n, p.with_rows(tuple(k), self.rows))
        # A tile has nothing to reuse in a depthwise convolution or for one row, and a classifier's last inner product
        # is over sooner than the second launch that its tiles would need.
        is_slight = not product.primitive.window.rank and self.size * size_of(k, self.rows) <= _SLIGHT_UP_TO
        if min(size_m, size_n) == 1 or (is_slight and tiles.splits > 1):
            scope = Scope()
            return self.fold(scope, product.term(scope, pointers), k, product.runs_along_k(int(size_m == 1)))
        depth = prod(tiles.box)
        a = f"Side<{tiles.across}, {tiles.own_m}, {depth}, {int(product.runs_along_k(0))}>"
        b = f"Side<{tiles.down}, {tiles.own_n}, {depth}, {int(product.runs_along_k(1))}>"
        per = min(tiles.own_m * tiles.own_n, self.at_once(8))
        finders = [product.finder(side, pointer, tiles.box) for side, pointer in enumerate(pointers)]
        arguments = [size_code(m), size_code(n), product.steps_code(tiles.box), *finders, product.locator()]
        call = f"gemm<I, {a}, {b}, {depth}, {tiles.stages}, {tiles.splits}, {per}>"
        return self.launch(
            f"{call}({', '.join(arguments)}, {self.ending(tiles.splits)})",
            lambda rows: (tiles.tiles(prod(batch), size_of(m, rows), size_of(n, rows)), tiles.splits),
            tiling.GEMM_THREADS,
            tiles.shared_floats,
        )

    def at_once(self, most: int) -> int:
        """How many elements a thread has the registers to work on together."""
        return most if len(self.kernel.reads) + len(self.kernel.writes) <= 12 else 1

    def ending(self, splits: int) -> str:
        """The lambda that computes the kernel's results from its first one, and where they go."""
        scope, shape = self.values(), self.kernel.shape
        if splits > 1:
            self.partial = Partial(self.kernel.results[0], splits)
            self.largest = max(self.largest, splits * self.size)
            self.writes = [self.partial]
            results, targets = ["first"], [f"{self.pointer(self.partial)} + (I)blockIdx.y * ({size_code(shape)})"]
        else:
            position = scope.element(shape)
            scope.known[self.kernel.results[0], position] = "first"
            value = {blob: scope.value(blob, position) for blob in self.kernel.results}
            self.writes = [self.home(blob) for blob in self.kernel.writes]
            results, targets = [value[x] for x in self.kernel.writes], [self.pointer(x) for x in self.kernel.writes]
        compute = scope.function("I at, float first", f"Values<{len(results)}>{{{{{', '.join(results)}}}}}")
        return f"{compute}, Targets<{len(targets)}>{{{{{', '.join(targets)}}}}}"

    def launch(self, call: str, grid: Callable[[int], tuple[int, int]], threads: int, shared_floats: int) -> Launch:
        index = "long long" if self.largest >= WIDE_FROM else "int"
        parameters = [
            f"{'float' if buffer in self.writes else 'const float'}* __restrict__ {name}"
            for buffer, name in self.pointers.items()
        ]
        body = f"({', '.join(parameters)}, int rows) {{\n    using I = {index};\n    using U = unsigned {index};\n"
        body += f"    {call};\n}}\n"
        name = f"{call.partition('<')[0]}_{hashlib.sha256(body.encode()).hexdigest()[:16]}"
        source = f'extern "C" __global__ void __launch_bounds__({threads}, 1) {name}{body}'
        return Launch(name, source, tuple(self.pointers), frozenset(self.writes), grid, threads, 4 * shared_floats)
