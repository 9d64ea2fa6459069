"""The primitives that only this backend has. Lowering rewrites convolutions and sums over rows into them."""

from dataclasses import dataclass
from math import prod
from typing import Literal

from minidl.backends.cpu.index import Position
from minidl.graph import primitives as p


@dataclass(frozen=True)
class Nest:
    """`result[out] = sum of a[a] * b[b]`, over the variables that `out` does not use. Outside itself, `a` is 0.

    The variable "n" runs across the lanes of the result, and "r" over rows. `sizes` lists outer loops first.
    """

    sizes: tuple[tuple[str, int], ...]
    out: Position
    a: Position
    b: Position

    def uses(self, position: Position) -> set[str]:
        return {variable for index in position for variable, _ in index.terms}


@dataclass(frozen=True)
class Product(p.Primitive):
    """`(a, b)`: each nest fills its own share of the result.

    `b` lies in memory along "n", or, with `dot`, `a` and `b` both lie along the summed variable "k".
    """

    shape: p.Shape
    nests: tuple[Nest, ...]
    dot: bool = False

    def result(self, *shapes: p.Shape) -> p.Shape:
        return self.shape

    @property
    def multiplications(self) -> int:
        """For one row."""
        return sum(abs(prod(size for _, size in nest.sizes)) for nest in self.nests)


@dataclass(frozen=True)
class Transform(p.Primitive):
    """A small matrix applied to one tile after another along `axis`, with zeros outside the input:

        result[q * len(matrix) + j - trim] = sum over i of matrix[j][i] * x[q * step + i - pad]

    A second input only makes it wait for that blob.
    """

    axis: int
    size: int
    matrix: tuple[tuple[float, ...], ...]
    step: int
    pad: int = 0
    trim: int = 0

    def result(self, *shapes: p.Shape) -> p.Shape:
        return (*shapes[0][: self.axis], self.size, *shapes[0][self.axis + 1 :])


@dataclass(frozen=True)
class Total(p.Primitive):
    """Finishes a reduction over rows. Joins in order the input's copies, one for each block of rows."""

    mode: Literal["sum", "max"]

    def result(self, *shapes: p.Shape) -> p.Shape:
        return shapes[0]
