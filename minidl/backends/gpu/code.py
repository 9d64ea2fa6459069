"""Pieces of CUDA source: indices that know their range, and the statements of one function."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from math import prod

from minidl.graph import ROWS, Shape
from minidl.graph.primitives import row_size


@dataclass(frozen=True)
class Index:
    """A sum of multiples of C variables. It lies from `low` to `high`, so most bounds need no test at run time."""

    terms: tuple[tuple[str, int], ...] = ()
    constant: int = 0
    low: int = 0
    high: int = 0

    @classmethod
    def named(cls, name: str, size: int) -> "Index":
        """A variable from 0 to `size` - 1. One over the rows is never tested, so it needs no range."""
        return cls() if size == 1 else cls(((name, 1),), high=max(size - 1, 0))

    def __add__(self, other: "Index | int") -> "Index":
        if not isinstance(other, Index):
            other = Index((), other, other, other)
        terms, constant = self.terms + other.terms, self.constant + other.constant
        return Index(terms, constant, self.low + other.low, self.high + other.high)

    def __mul__(self, factor: int) -> "Index":
        terms = tuple((name, each * factor) for name, each in self.terms)
        return Index(terms, self.constant * factor, *sorted((self.low * factor, self.high * factor)))

    def __str__(self) -> str:
        parts = [name if factor == 1 else f"{name} * {factor}" for name, factor in self.terms]
        return f"({' + '.join([*parts, str(self.constant)] if self.constant or not parts else parts)})"


Position = tuple[Index, ...]


def offset(position: Sequence[Index], shape: Shape) -> Index:
    """Where `position` lies in C order."""
    return sum((index * prod(shape[axis + 1 :]) for axis, index in enumerate(position)), Index())


def bounds(position: Sequence[Index], shape: Shape) -> list[str]:
    """The tests that `position` is inside `shape`, without those that cannot fail."""
    axes = zip(position, shape, strict=True)
    return [f"(U){index} < {size}" for index, size in axes if size != ROWS and (index.low < 0 or index.high >= size)]


def all_of(tests: Iterable[str]) -> str:
    return " & ".join(f"({test})" for test in tests) or "true"  # && would branch


def size_code(shape: Shape) -> str:
    return f"(I)rows * {row_size(shape)}" if ROWS in shape else str(row_size(shape))


class Scope:
    """The body of a lambda. Each value is computed once."""

    def __init__(self, numbers: Iterator[int] | None = None) -> None:
        self.numbers = numbers or itertools.count()
        self.names: dict[tuple[str, str], str] = {}

    def let(self, kind: str, expression: str) -> str:
        if (kind, expression) not in self.names:
            self.names[kind, expression] = f"v{next(self.numbers)}"
        return self.names[kind, expression]

    def digit(self, number: Index | str, unit: int, size: int, is_first: bool = False) -> Index:
        """How many `unit`s there are in a `number` that is not negative, modulo `size`."""
        if size == 1:
            return Index()
        expression = f"(U){number}" + (f" / {unit}" if unit != 1 else "") + ("" if is_first else f" % {size}")
        return Index.named(self.let("I", expression), size)

    def position(self, number: Index | str, shape: Shape) -> Position:
        """The inverse of `offset`."""
        return tuple(
            self.digit(number, prod(shape[axis + 1 :]), size, is_first=set(shape[:axis]) <= {1})
            for axis, size in enumerate(shape)
        )

    def clamped(self, position: Sequence[Index], shape: Shape) -> tuple[Position, str]:
        """A position that is safe to read, and the test that it is the one asked for."""
        safe = tuple(
            Index.named(self.let("I", f"{test[0]} ? {index} : 0"), size)
            if (test := bounds([index], (size,)))
            else index
            for index, size in zip(position, shape, strict=True)
        )
        return safe, all_of(bounds(position, shape))

    def function(self, parameters: str, result: str) -> str:
        lines = [f"const {kind} {name} = {expression};" for (kind, expression), name in self.names.items()]
        return "\n        ".join([f"[&]({parameters}) {{", *lines, f"return {result};"]) + "\n    }"
