"""Shapes whose first axis may be any number of rows."""

from collections.abc import Sequence
from math import prod

from minidl.errors import ShapeError

Shape = tuple[int, ...]

ROWS = -1
"""The size of axis 0 in a blob with one entry for each row of the batch, however many there are."""


def describe(shape: Shape) -> str:
    """A shape as users read it: `(rows, 20, 24)`."""
    return str(tuple(shape)).replace(f"({ROWS},", "(rows,")


def row_size(shape: Shape) -> int:
    """The number of values in one row, or in all if there are no rows."""
    return abs(prod(shape))


def size_of(shape: Shape, rows: int) -> int:
    """The number of values in a batch of `rows` rows."""
    return row_size(shape) * (rows if ROWS in shape else 1)


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def with_rows(shape: Shape, rows: int) -> Shape:
    """The shape of a batch of `rows` rows."""
    return tuple(rows if size == ROWS else size for size in shape)


def broadcast_shape(shapes: Sequence[Shape]) -> Shape:
    sizes = [set(axis) - {1} for axis in zip(*filter(None, shapes), strict=True)]
    if any(len(axis) > 1 for axis in sizes):
        raise ShapeError(f"the shapes {' and '.join(map(describe, shapes))} do not fit element by element.")
    return tuple(axis.pop() if axis else 1 for axis in sizes)
