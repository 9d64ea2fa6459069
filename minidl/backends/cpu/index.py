"""Indices as sums of multiples of variables, so that strides and offsets are known while code is generated."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass


@dataclass(frozen=True)
class Index:
    """`constant + sum(factor * variable)`. A variable is a loop's name, a register's name, or "lane"."""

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
        factors = Counter(dict(self.terms))
        factors.update(dict(other.terms))
        return Index(self.constant + other.constant, tuple(sorted(term for term in factors.items() if term[1])))

    def __sub__(self, other: "Index | int") -> "Index":
        return self + other * -1

    def __mul__(self, by: int) -> "Index":
        return Index(self.constant * by, tuple((name, factor * by) for name, factor in self.terms if by))

    def factor(self, variable: str) -> int:
        return dict(self.terms).get(variable, 0)

    def without(self, variable: str) -> "Index":
        return Index(self.constant, tuple(term for term in self.terms if term[0] != variable))

    def at(self, values: Mapping[str, "Index"]) -> "Index":
        """With each variable replaced by its value."""
        return sum((values[name] * factor for name, factor in self.terms), Index(self.constant))

    def span(self, sizes: Mapping[str, int]) -> tuple[int, int]:
        """The least and greatest value when each variable runs from 0 to below its size."""
        reaches = [factor * (sizes[name] - 1) for name, factor in self.terms]
        return self.constant + sum(min(0, each) for each in reaches), self.constant + sum(max(0, e) for e in reaches)

    def steps_by(self, step: int) -> bool:
        return all(factor % step == 0 for _, factor in self.terms)


ZERO = Index()
LANE = Index.of("lane")
Position = tuple[Index, ...]


def replaced(position: Position, axis: int, index: Index) -> Position:
    return (*position[:axis], index, *position[axis + 1 :])
