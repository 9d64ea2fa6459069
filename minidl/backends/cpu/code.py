"""A writer of kernels: nests of loops, and arithmetic on the processor's vectors."""

import struct
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from math import prod
from typing import NamedTuple

import numpy as np

from minidl.backends.cpu.ir import Function
from minidl.backends.cpu.processor import Processor
from minidl.graph.index import ZERO, Index
from minidl.graph.shapes import ceil_div

LANE = Index.of("lane")

ARGUMENTS = ("buffers", "row", "rows", "first_part", "end_part", "first_row", "iteration")
"""A kernel works on `rows` rows from `row` on, and on some of the parts of each. `buffers` is a table of pointers,
which point at that row already. The last two are those of `Program.run`.
"""


class Loop(NamedTuple):
    """`variable` takes `size` values in blocks of `step`, the last maybe shorter. A size below 0 means rows."""

    variable: str
    size: int
    step: int = 1
    start: Index = ZERO

    @property
    def blocks(self) -> int:
        return ceil_div(self.size, self.step)


Blocks = dict[str, tuple[Index, int]]
"""For each loop's variable, where the present block starts and how long it is."""


class Code(Function):
    """One kernel, as it is being written. `rows`, `parts` and `first_row` say what the code at hand works on."""

    def __init__(self, processor: Processor, buffers: int) -> None:
        super().__init__()
        self.processor = processor
        self.lanes = processor.lanes
        self.floats, self.words, self.truths = (f"<{self.lanes} x {kind}>" for kind in ("float", "i32", "i1"))
        self.buffers = [self.at(self.load(Index.of("%buffers") + 8 * number)) for number in range(buffers)]
        self._all_lanes = self.first_lanes(self.lanes)
        self.rows, self.first_row = Index.of("%rows"), Index.of("%row") + Index.of("%first_row")
        self.parts: tuple[Index, Index] | None = Index.of("%first_part"), Index.of("%end_part")  # None for all
        self.earlier = ZERO  # above 0 if a partial sum's buffer holds terms already

    def module(self, name: str) -> str:
        width = f'"min-legal-vector-width"="{32 * self.lanes}" "prefer-vector-width"="{32 * self.lanes}"'
        return "\n".join([*sorted(self.declared), self.definition(name, ARGUMENTS, width)])

    def pointer(self, base: str, offset: Index) -> str:
        """The constant is added last, so that nearby accesses share a register."""
        for part in Index(0, offset.terms), Index(offset.constant):
            if part != ZERO:
                base = self.value(f"getelementptr float, ptr {base}, i64 {self.integer(part)}")
        return base

    # Loops

    def nest(self, loops: Sequence[Loop], parts: int = 0, usual_rows: int = 0) -> Iterator[Blocks]:
        """Loops within loops. The body is written once for each mix of block lengths, which are thus constants.

        The blocks of the first `parts` loops are numbered as the kernel's parts, and only those asked for run.
        """
        if not (parts and self.parts):
            yield from self._nest(loops, {}, usual_rows)
            return
        end = self.least(self.parts[1], prod(loop.blocks for loop in loops[:parts]))
        with self.loop(end, self.parts[0]) as part:
            numbers = {}
            for loop in reversed(loops[:parts]):
                part, remainder = self.divide(part, loop.blocks)
                numbers[loop.variable] = Index.of(self.integer(remainder)) if remainder.terms else remainder
            yield from self._nest(loops, numbers, usual_rows)

    def _nest(self, loops: Sequence[Loop], numbers: dict[str, Index], usual_rows: int) -> Iterator[Blocks]:
        if not loops:
            yield {}
            return
        loop = loops[0]
        for at, length in self._row_blocks(loop.step, usual_rows) if loop.size < 0 else self._blocks(loop, numbers):
            for inner in self._nest(loops[1:], numbers, usual_rows):
                yield {loop.variable: (loop.start + at, length), **inner}

    def _blocks(self, loop: Loop, numbers: dict[str, Index]) -> Iterator[tuple[Index, int]]:
        whole, rest = divmod(loop.size, loop.step)
        number = numbers.get(loop.variable)
        if whole and number is not None:
            with self.when(self.test(number, "slt", whole) if rest else None):
                yield number * loop.step, loop.step
        elif whole:
            with self.loop(whole) as block:
                yield block * loop.step, loop.step
        if rest:
            with self.when(self.test(number, "eq", whole) if whole and number is not None else None):
                yield Index(whole * loop.step), rest

    def _row_blocks(self, step: int, usual_rows: int) -> Iterator[tuple[Index, int]]:
        done = ZERO
        for length in sorted({step, usual_rows % step or 1, 1}, reverse=True):
            count, _ = self.divide(self.rows - done, length)
            with self.loop(count) as block:
                yield done + block * length, length
            done += count * length

    # Vectors

    def splat(self, kind: str, scalar: str) -> str:
        vector = f"<{self.lanes} x {kind}>"
        one = self.value(f"insertelement {vector} poison, {kind} {scalar}, i32 0")
        return self.value(f"shufflevector {vector} {one}, {vector} poison, {self.words} zeroinitializer")

    def literal(self, kind: str, values: Sequence[object]) -> str:
        return "<" + ", ".join(f"{kind} {value}" for value in values) + ">"

    def number(self, value: "Vector | float") -> "Vector":
        if isinstance(value, Vector):
            return value
        with np.errstate(over="ignore"):
            bits = struct.pack(">d", np.float32(value)).hex()
        return Vector(self, f"splat (float 0x{bits})")

    def by_lane(self, index: Index) -> "Words":
        """The low 32 bits of `index` in each lane."""
        first = self.splat("i32", self.value(f"trunc i64 {self.integer(index.without('lane'))} to i32"))
        steps = self.literal("i32", [lane * index.factor("lane") for lane in range(self.lanes)])
        return Words(self, first) + Words(self, steps)

    def first_lanes(self, count: int) -> str:
        return self.literal("i1", [int(lane < count) for lane in range(self.lanes)])

    def both(self, a: str, b: str) -> str:
        if self._all_lanes in (a, b):
            return b if a == self._all_lanes else a
        return self.value(f"and {self.truths} {a}, {b}")

    def any(self, mask: str, width: int) -> str:
        """Whether the mask holds in any of the first `width` lanes."""
        bits = self.value(f"bitcast {self.truths} {self.both(mask, self.first_lanes(width))} to i{self.lanes}")
        return self.value(f"icmp ne i{self.lanes} {bits}, 0")

    def select(self, mask: str, a: "Vector | float", b: "Vector | float") -> "Vector":
        if mask == self._all_lanes:
            return self.number(a)
        choices = ", ".join(f"{self.floats} {self.number(each).name}" for each in (a, b))
        return Vector(self, self.value(f"select {self.truths} {mask}, {choices}"))


@dataclass(frozen=True)
class Vector:
    """float32, or the bits of an int32, in every lane.

    Only `multiply_add` may fuse, so a value has the same bits wherever it is computed.
    """

    code: Code
    name: str

    def _with(self, operation: str, other: "Vector | float") -> "Vector":
        code = self.code
        return Vector(code, code.value(f"{operation} {code.floats} {self.name}, {code.number(other).name}"))

    def __add__(self, other: "Vector | float") -> "Vector":
        return self._with("fadd", other)

    def __sub__(self, other: "Vector | float") -> "Vector":
        return self._with("fsub", other)

    def __mul__(self, other: "Vector | float") -> "Vector":
        return self._with("fmul", other)

    def __truediv__(self, other: "Vector | float") -> "Vector":
        return self._with("fdiv", other)

    def compare(self, relation: str, other: "Vector | float") -> str:
        """A mask. Relations that start with o are false for NaN, and those with u true."""
        return self._with(f"fcmp {relation}", other).name

    def apply(self, intrinsic: str, *others: "Vector | float") -> "Vector":
        code = self.code
        arguments = [(code.floats, code.number(each).name) for each in (self, *others)]
        return Vector(code, code.call(code.floats, f"{intrinsic}.v{code.lanes}f32", *arguments))

    def multiply_add(self, factor: "Vector | float", addend: "Vector | float") -> "Vector":
        return self.apply("fmuladd", factor, addend)

    def shuffle(self, other: "Vector", lanes: Sequence[int]) -> "Vector":
        """Lanes picked from this vector followed by `other`."""
        code = self.code
        sources = f"{code.floats} {self.name}, {code.floats} {other.name}"
        return Vector(code, code.value(f"shufflevector {sources}, {code.words} {code.literal('i32', lanes)}"))

    def first_integer(self) -> Index:
        """The int32 in lane 0."""
        first = self.code.value(f"extractelement {self.code.words} {self.words('bitcast').name}, i32 0")
        return Index.of(self.code.value(f"sext i32 {first} to i64"))

    def words(self, conversion: str) -> "Words":
        return Words(self.code, self.code.value(f"{conversion} {self.code.floats} {self.name} to {self.code.words}"))


@dataclass(frozen=True)
class Words:
    """32-bit integers in every lane, which wrap around."""

    code: Code
    name: str

    def operate(self, operation: str, other: "Words | int") -> "Words":
        operand = other.name if isinstance(other, Words) else f"splat (i32 {(other + 2**31) % 2**32 - 2**31})"
        return Words(self.code, self.code.value(f"{operation} {self.code.words} {self.name}, {operand}"))

    def __add__(self, other: "Words | int") -> "Words":
        return self.operate("add", other)

    def __mul__(self, other: "Words | int") -> "Words":
        return self.operate("mul", other)

    def __xor__(self, other: "Words | int") -> "Words":
        return self.operate("xor", other)

    def __rshift__(self, other: int) -> "Words":
        return self.operate("lshr", other)

    def floats(self, conversion: str) -> Vector:
        return Vector(self.code, self.code.value(f"{conversion} {self.code.words} {self.name} to {self.code.floats}"))


class Accumulator:
    """A vector that changes as a loop runs."""

    def __init__(self, code: Code, start: Vector | float) -> None:
        self._code = code
        self._slot = code.slot(code.floats)
        self.set(start)

    def get(self) -> Vector:
        return Vector(self._code, self._code.value(f"load {self._code.floats}, ptr {self._slot}", reuse=False))

    def set(self, value: Vector | float) -> None:
        self._code.do(f"store {self._code.floats} {self._code.number(value).name}, ptr {self._slot}")
