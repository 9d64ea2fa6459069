"""Pieces of CUDA source: indices, sizes, and the statements of one function."""

import itertools
from collections.abc import Iterable, Mapping
from math import prod

from minidl.graph.access import Guard
from minidl.graph.index import ZERO, Index, Position
from minidl.graph.shapes import ROWS, Shape, row_size

C_TYPES = {"float32": "float", "int32": "int"}


def index_code(index: Index) -> str:
    parts = [name if factor == 1 else f"{name} * {factor}" for name, factor in index.terms]
    return f"({' + '.join([*parts, str(index.constant)] if index.constant or not parts else parts)})"


def size_code(shape: Shape) -> str:
    return f"(I)rows * {row_size(shape)}" if ROWS in shape else str(row_size(shape))


def guards_code(guards: Iterable[Guard]) -> str:
    tests = (f"((U){index_code(index)} < {'(U)rows' if size == ROWS else size})" for index, size in guards)
    return " & ".join(tests) or "true"  # && would branch


def may_fail(guard: Guard, sizes: Mapping[str, int]) -> bool:
    """A variable that is not in `sizes` may have any value."""
    index, size = guard
    if any(name not in sizes for name, _ in index.terms):
        return True
    low, high = index.span(sizes)
    return size != ROWS and (low < 0 or high >= size)


class Scope:
    """The body of a lambda, in which each value is computed once. `sizes` has the range of its index variables."""

    def __init__(self, outer: "Scope | None" = None) -> None:
        self.sizes: dict[str, int] = outer.sizes if outer else {}
        self._numbers: itertools.count[int] = outer._numbers if outer else itertools.count()
        self._names: dict[tuple[str, str], str] = {}

    def let(self, kind: str, expression: str) -> str:
        if (kind, expression) not in self._names:
            self._names[kind, expression] = f"v{next(self._numbers)}"
        return self._names[kind, expression]

    def index(self, expression: str, size: int) -> Index:
        """A variable that lies from 0 to below `size`."""
        if size == 1:
            return ZERO
        self.sizes[name := self.let("I", expression)] = size
        return Index.of(name)

    def divide(self, index: Index, by: int) -> tuple[Index, Index]:
        """The quotient and remainder of an index that is not negative."""
        if by == 1 or not index.terms:
            return Index(index.constant // by, index.terms), Index(index.constant % by)
        number, highest = index_code(index), index.span(self.sizes)[1]
        return self.index(f"(U){number} / {by}", highest // by + 1), self.index(f"(U){number} % {by}", by)

    def position(self, number: str, shape: Shape) -> Position:
        """That of the element with this `number` in C order."""
        digits = []
        for axis, size in enumerate(shape):
            unit, is_first = prod(shape[axis + 1 :]), set(shape[:axis]) <= {1}
            digits.append(self.index(f"(U){number}" + f" / {unit}" * (unit != 1) + f" % {size}" * (not is_first), size))
        return tuple(digits)

    def function(self, parameters: str, result: str) -> str:
        lines = [f"const {kind} {name} = {expression};" for (kind, expression), name in self._names.items()]
        return "\n        ".join([f"[&]({parameters}) {{", *lines, f"return {result};"]) + "\n    }"
