"""Shapes whose first axis may be any number of rows."""

from collections.abc import Sequence
from math import prod

from minidl.errors import ShapeError
from minidl.graph.sizes import Size, VariableSizeError, capacity

Shape = tuple[int, ...]
"""An axis whose size differs from row to row has a `Size` in place of the integer."""

ROWS = -1
"""The size of axis 0 in a blob with one entry for each row of the batch, however many there are."""


def describe(shape: Shape) -> str:
    """A shape as users read it: `(rows, 20, 24)`."""
    sizes = ["rows" if size == ROWS and not axis else str(size) for axis, size in enumerate(shape)]
    return f"({', '.join(sizes)}{',' * (len(sizes) == 1)})"


def capacities(shape: Shape) -> Shape:
    return tuple(map(capacity, shape))


def row_size(shape: Shape) -> int:
    """The number of values in one row, or in all if there are no rows."""
    return abs(prod(capacities(shape)))


def size_of(shape: Shape, rows: int) -> int:
    """The number of values in a batch of `rows` rows."""
    return row_size(shape) * (rows if ROWS in shape else 1)


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def with_rows(shape: Shape, rows: int) -> Shape:
    """The shape of a batch of `rows` rows."""
    return tuple(rows if size == ROWS else capacity(size) for size in shape)


def broadcast_shape(shapes: Sequence[Shape]) -> Shape:
    result = []
    for axis in zip(*filter(None, shapes), strict=True):
        # Among equal sizes, one that is more than a plain integer has a hint for the backend.
        size = max(axis, key=lambda each: (each != 1, type(each) is not int))
        if any(each not in (size, 1) for each in axis):
            error = VariableSizeError if any(isinstance(each, Size) for each in axis) else ShapeError
            raise error(f"the shapes {' and '.join(map(describe, shapes))} do not fit element by element.")
        result.append(size)
    return tuple(result)
