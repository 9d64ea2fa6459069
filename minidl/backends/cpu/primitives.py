"""The primitives that only this backend has. Lowering rewrites contractions and sums over rows into them."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from minidl.graph import Shape, Window, primitives as p
from minidl.graph.index import Nest


@dataclass(frozen=True)
class Product(p.Primitive):
    """`(a, b)`: each nest fills its own part of the result. Only `a` may be read out of bounds.

    The loop "n" runs across the lanes of the result. `b` lies in memory along it, or, with `dot`, `a` and `b` both lie
    along the one summed loop.
    """

    shape: Shape
    nests: tuple[Nest, ...]
    dot: bool = False

    def result(self, *shapes: Shape) -> Shape:
        return self.shape

    def multiply_adds(self, rows: int) -> int:
        return sum(nest.multiply_adds(rows) for nest in self.nests)


class Along(NamedTuple):
    """A small matrix applied to one tile after another along `axis`, with zeros outside the input:

    result[q * len(matrix) + j - trim] = sum over i of matrix[j][i] * x[q * step + i - pad]
    """

    axis: int
    size: int
    matrix: tuple[tuple[float, ...], ...]
    step: int
    pad: int = 0
    trim: int = 0


@dataclass(frozen=True)
class Transform(p.Primitive):
    """With `direct`, the result is a convolution by that window, whose input and weight are two more inputs."""

    axes: tuple[Along, ...]
    direct: Window | None = None

    def result(self, *shapes: Shape) -> Shape:
        sizes = {along.axis: along.size for along in self.axes}
        return tuple(sizes.get(axis, size) for axis, size in enumerate(shapes[0]))


@dataclass(frozen=True)
class Total(p.Primitive):
    """Finishes a reduction over rows. Joins in order the input's `copies`: `parts` for each `group` of rows."""

    mode: Literal["sum", "max"]
    group: int
    copies: int
    parts: int = 1
