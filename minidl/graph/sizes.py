"""Sizes that differ from row to row.

Such an axis has a `Size` in its shape: a formula in the true sizes of the data, with a fixed capacity. Arithmetic on it
gives another formula, so code that works out shapes needs no change. Code that needs one number for all rows raises
`VariableSizeError`, and so can never compute with the capacity by mistake.
"""

import sys
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property, reduce
from numbers import Integral
from typing import Any, NamedTuple, NoReturn

import numpy as np

from minidl.errors import ShapeError


class VariableSizeError(ShapeError):
    """What works for one size, and not for rows of different sizes."""


class Symbol(NamedTuple):
    """The int32 feed `name` has this size for each row. It lies from 1 to `capacity`."""

    name: str
    capacity: int


class Quotient(NamedTuple):
    """Rounded down."""

    dividend: "Size"
    divisor: int


class Positive(NamedTuple):
    """The greater of `of` and 0."""

    of: "Size"


Atom = Symbol | Quotient | Positive


@dataclass(frozen=True)
class Size:
    """A polynomial: each term is a product of atoms, with its factor. Equal formulas mostly have equal terms."""

    terms: tuple[tuple[tuple[Atom, ...], int], ...]
    __array_ufunc__ = None  # so that NumPy's integers come to the reflected operators

    def evaluate(self, value_of: Callable[[Symbol], Any], positive: Callable[[Any], Any] | None = None) -> Any:
        """In any integers with `+`, `*` and `//`, such as arrays or blobs."""

        def atom(each: Atom) -> Any:
            if isinstance(each, Symbol):
                return value_of(each)
            inner = each[0].evaluate(value_of, positive)
            if isinstance(each, Quotient):
                return inner // each.divisor
            return positive(inner) if positive else np.maximum(inner, 0)

        def term(atoms: tuple[Atom, ...], factor: int) -> Any:
            return reduce(lambda a, b: a * b, [*map(atom, atoms), *[factor] * (factor != 1 or not atoms)])

        return reduce(lambda a, b: a + b, (term(*each) for each in self.terms))

    @cached_property
    def capacity(self) -> int:
        return int(self.evaluate(lambda symbol: symbol.capacity))

    @cached_property
    def symbols(self) -> frozenset[Symbol]:
        atoms = (atom for atoms, _ in self.terms for atom in atoms)
        return frozenset().union(*({atom} if isinstance(atom, Symbol) else atom[0].symbols for atom in atoms))

    @cached_property
    def bounds(self) -> tuple[int, int]:
        """No row's value lies outside these."""

        def of_atom(atom: Atom) -> list[int]:
            if isinstance(atom, Symbol):
                return [1, atom.capacity]
            return [end // atom.divisor if isinstance(atom, Quotient) else max(end, 0) for end in atom[0].bounds]

        products = [
            reduce(lambda ends, atom: [a * b for a in ends for b in of_atom(atom)], atoms, [factor])
            for atoms, factor in self.terms
        ]
        low, high = sum(map(min, products)), sum(map(max, products))
        # That is loose where terms cancel, as in n // 2 * 2 - n. So also try the dividend less a remainder.
        for atoms, factor in self.terms:
            if len(atoms) == 1 and isinstance(quotient := atoms[0], Quotient) and len(self.terms) > 1:
                dividend, divisor = quotient
                scaled = (self - Size(((atoms, factor),))) * divisor + dividend * factor
                least, most = scaled.bounds if isinstance(scaled, Size) else (scaled, scaled)
                least, most = least - max(factor, 0) * (divisor - 1), most - min(factor, 0) * (divisor - 1)
                return max(low, -(-least // divisor)), min(high, most // divisor)
        return low, high

    def __add__(self, other: Any) -> Any:
        return _polynomial([*self.terms, *_terms(other)]) if _is_size(other) else self._beside(other)

    def __mul__(self, other: Any) -> Any:
        if not _is_size(other):
            return self._beside(other)
        return _polynomial((ours + theirs, a * b) for ours, a in self.terms for theirs, b in _terms(other))

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Any:
        return self * -1

    def __sub__(self, other: Any) -> Any:
        return self + -other if _is_size(other) else self._beside(other)

    def __rsub__(self, other: Any) -> Any:
        return -self + other if _is_size(other) else self._beside(other)

    def __floordiv__(self, divisor: Any) -> Any:
        if isinstance(divisor, Size) or not _is_size(divisor) or divisor < 1:
            return self._beside(divisor)
        divisor = int(divisor)
        if all(factor < 0 for atoms, factor in self.terms if atoms):
            return -((divisor - 1 - self) // divisor)
        whole = _polynomial((atoms, n // divisor) for atoms, n in self.terms if n % divisor == 0 or not atoms)
        if not isinstance(rest := self - whole * divisor, Size):
            return whole
        match [term for term in rest.terms if term[0]]:
            case [((Quotient(inner, first),), 1)]:
                return whole + (inner + dict(rest.terms).get((), 0) * first) // (first * divisor)
        return whole + Size((((Quotient(rest, divisor),), 1),))

    def __mod__(self, divisor: Any) -> Any:
        return self - self // divisor * divisor

    def __eq__(self, other: object) -> bool:
        """minidl's own shape rules compare formulas. Anyone else asks about the rows, which may not all agree."""
        if isinstance(other, Size) and self.terms == other.terms:
            return True
        if _is_size(other) and not sys._getframe(1).f_globals.get("__name__", "").startswith("minidl."):
            return not self - other
        return False

    def __lt__(self, other: Any) -> bool:
        if not _is_size(other):
            return self._beside(other)
        low, high = difference.bounds if isinstance(difference := self - other, Size) else (difference, difference)
        return high < 0 if high < 0 or low >= 0 else self._refuse()

    def __ge__(self, other: Any) -> bool:
        return not self < other if _is_size(other) else self._beside(other)

    def __le__(self, other: Any) -> bool:
        return self < other + 1 if _is_size(other) else self._beside(other)

    def __gt__(self, other: Any) -> bool:
        return self >= other + 1 if _is_size(other) else self._beside(other)

    def __bool__(self) -> bool:
        return self > 0 or self < 0

    def _beside(self, other: Any) -> Any:
        """A blob takes each row's own size."""
        return NotImplemented if hasattr(other, "primitive") else self._refuse()

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise VariableSizeError("it needs the size of an axis as one number, and that size differs from row to row.")

    __index__ = __int__ = __float__ = __array__ = __pow__ = __rpow__ = __rtruediv__ = __rfloordiv__ = _refuse
    __truediv__ = _beside

    def __str__(self) -> str:
        return f"≤{self.capacity}"


def _is_size(value: Any) -> bool:
    return isinstance(value, Size | Integral)


def _terms(size: "Size | int") -> tuple[tuple[tuple[Atom, ...], int], ...]:
    return size.terms if isinstance(size, Size) else (((), int(size)),)


def _polynomial(terms: Iterable[tuple[tuple[Atom, ...], int]]) -> Any:
    """A plain integer if no atom is left."""
    factors: Counter[tuple[Atom, ...]] = Counter()
    for atoms, factor in terms:
        factors[tuple(sorted(atoms, key=repr))] += factor
    kept = sorted((term for term in factors.items() if term[1]), key=repr)
    return Size(tuple(kept)) if any(atoms for atoms, _ in kept) else factors[()]


def varying(name: str, capacity: int) -> Any:
    """The size that the feed `name` gives for each row. It stands wherever an integer stands in a shape."""
    return Size((((Symbol(name, int(capacity)),), 1),))


def capacity(size: Any) -> int:
    return size.capacity if isinstance(size, Size) else size


def greater(a: Any, b: Any) -> Any:
    """`max` for sizes."""
    if not isinstance(difference := a - b, Size):
        return max(difference, 0) + b
    low, high = difference.bounds
    return a if low >= 0 else b if high <= 0 else b + Size((((Positive(difference),), 1),))


def lesser(a: Any, b: Any) -> Any:
    """`min` for sizes."""
    return a + b - greater(a, b)


def sizes_in(shape: Iterable[Any]) -> Iterator[tuple[int, Size]]:
    """The axes that vary, each with its size."""
    return ((axis, size) for axis, size in enumerate(shape) if isinstance(size, Size))


class Condition(NamedTuple):
    """What `layer` needs of each row: that `size` lies from `least` to `most`. `why` says what is wrong if not."""

    size: Size
    least: float
    most: float
    layer: str
    why: str

    def fails(self, sizes: Mapping[str, np.ndarray]) -> np.ndarray:
        """For each row, given the feeds of the symbols."""
        value = self.size.evaluate(lambda symbol: np.asarray(sizes[symbol.name], np.int64))
        return (value < self.least) | (value > self.most)


class Extent(int):
    """What a backend sees of a `Size`: the capacity, with a hint at where each row ends.

    A row needs only the first `ceil(sizes[row] / per) * times` positions, where `sizes` is an int32 blob. A kernel may
    leave out the terms of a sum beyond them. It may write 0 to its results there, and to a mask that mask's fill.
    """

    sizes: Any
    per: int
    times: int

    def __new__(cls, value: int, sizes: Any, per: int = 1, times: int = 1) -> "Extent":
        extent = super().__new__(cls, value)
        extent.sizes, extent.per, extent.times = sizes, per, times
        return extent


def in_tiles(size: int, per: int, times: int = 1, value: int | None = None) -> int:
    """`ceil(size / per) * times`, or a `value` that is no greater, with the hint of `size` if it has one."""
    value = (size + per - 1) // per * times if value is None else value
    return Extent(value, size.sizes, per, times) if isinstance(size, Extent) else value
