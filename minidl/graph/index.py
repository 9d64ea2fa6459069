"""Affine indices, and nests of loops over them. Strides and offsets are thus known while code is generated."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import prod

from minidl.graph.shapes import Shape, with_rows


@dataclass(frozen=True, slots=True)
class Index:
    """`constant + sum(factor * variable)`. A variable is the name of a loop, or of a value in generated code."""

    constant: int = 0
    terms: tuple[tuple[str, int], ...] = ()

    @staticmethod
    def of(value: "Index | int | str") -> "Index":
        if isinstance(value, str):
            return Index(0, ((value, 1),))
        return value if isinstance(value, Index) else Index(value)

    def __add__(self, other: "Index | int") -> "Index":
        if isinstance(other, int):
            return Index(self.constant + other, self.terms)
        if not (self.terms and other.terms):
            return Index(self.constant + other.constant, self.terms or other.terms)
        factors = dict(self.terms)
        for name, factor in other.terms:
            factors[name] = factors.get(name, 0) + factor
        return Index(self.constant + other.constant, tuple(sorted(term for term in factors.items() if term[1])))

    def __sub__(self, other: "Index | int") -> "Index":
        return self + other * -1

    def __mul__(self, by: int) -> "Index":
        return (
            self
            if by == 1
            else Index(self.constant * by, tuple((name, factor * by) for name, factor in self.terms if by))
        )

    def factor(self, variable: str) -> int:
        return dict(self.terms).get(variable, 0)

    def without(self, variable: str) -> "Index":
        return Index(self.constant, tuple(term for term in self.terms if term[0] != variable))

    def at(self, values: Mapping[str, "Index"]) -> "Index":
        """With the variables in `values` replaced."""
        replacements = ((values.get(name) or Index.of(name)) * factor for name, factor in self.terms)
        return sum(replacements, Index(self.constant))

    def span(self, sizes: Mapping[str, int]) -> tuple[int, int]:
        """The least and greatest value when each variable runs from 0 to below its size."""
        reaches = [factor * (sizes[name] - 1) for name, factor in self.terms]
        return self.constant + sum(min(0, each) for each in reaches), self.constant + sum(max(0, e) for e in reaches)

    def steps_by(self, step: int) -> bool:
        return all(factor % step == 0 for _, factor in self.terms)


ZERO = Index()
Position = tuple[Index, ...]


def replaced(position: Position, axis: int, index: Index) -> Position:
    return (*position[:axis], index, *position[axis + 1 :])


def substituted(position: Position, values: Mapping[str, Index]) -> Position:
    return tuple(index.at(values) for index in position)


def variables_in(position: Position) -> set[str]:
    return {variable for index in position for variable, _ in index.terms}


def offset(position: Sequence[Index], shape: Shape) -> Index:
    """The element's number in C order."""
    return sum((index * prod(shape[axis + 1 :]) for axis, index in enumerate(position)), ZERO)


@dataclass(frozen=True)
class Nest:
    """`result[out] += a[a] * b[b]`, for each value of each loop. A term with a position outside its array is left out.

    `loops` has each variable with its size, outermost first. The loop over rows, if any, is "r", of size `ROWS`.
    """

    loops: tuple[tuple[str, int], ...]
    a: Position
    b: Position
    out: Position

    @property
    def sizes(self) -> dict[str, int]:
        return dict(self.loops)

    @property
    def summed(self) -> dict[str, int]:
        kept = variables_in(self.out)
        return {name: size for name, size in self.loops if name not in kept}

    def multiply_adds(self, rows: int) -> int:
        return prod(with_rows(tuple(self.sizes.values()), rows))

    def at(self, values: Mapping[str, Index], sizes: Mapping[str, int]) -> "Nest":
        """With the variables in `values` replaced by indices over the loops in `sizes`."""
        return Nest(tuple(sizes.items()), *(substituted(each, values) for each in (self.a, self.b, self.out)))
