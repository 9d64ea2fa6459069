"""Rows of different sizes. Each stays an array of its own until a batch is padded, so that work follows real sizes.

An array of the type `RAGGED` holds one such row in each entry, and is indexed like any other array of rows.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from minidl.errors import DataError
from minidl.graph.shapes import ROWS, Shape, capacities, describe
from minidl.graph.sizes import Size, sizes_in, varying

RAGGED = np.dtype([("row", object)])

Arrays = dict[str, np.ndarray]  # rows by top
Shapes = Mapping[str, Shape]  # of a row, by top. Each `Size` in them is a plain symbol.


def of(rows: Iterable[np.ndarray]) -> np.ndarray:
    entries = np.fromiter(rows, object)
    values = np.empty(len(entries), RAGGED)
    values["row"] = entries
    return values


def rows_of(values: np.ndarray) -> np.ndarray:
    """For indexing and loops, whether or not the rows differ in size."""
    return values["row"] if values.dtype == RAGGED else values


def sizes_of(values: np.ndarray) -> np.ndarray:
    """The shape of each row, as `(rows, rank)`."""
    if values.dtype == RAGGED:
        return np.array([row.shape for row in values["row"]], np.int64)
    return np.broadcast_to(np.array(values.shape[1:], np.int64), (len(values), values.ndim - 1))


def flat(values: np.ndarray) -> np.ndarray:
    """An ordinary array with all the values."""
    if values.dtype != RAGGED:
        return values
    return np.concatenate(values["row"].tolist() or [np.zeros(0, np.float32)], axis=None)


def copied(values: np.ndarray) -> np.ndarray:
    return of(row.copy() for row in values["row"]) if values.dtype == RAGGED else values.copy()


def rows_with(values: np.ndarray, test: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
    """A mask of the rows in which any value passes the `test`."""
    if not (found := test(flat(values))).any():
        return np.zeros(len(values), bool)
    if values.dtype != RAGGED:
        return np.asarray(found.reshape(len(values), -1).any(axis=1))
    ends = np.cumsum(sizes_of(values).prod(axis=1))
    return np.diff(np.searchsorted(np.flatnonzero(found), ends), prepend=0) > 0


def differing_axes(sizes: np.ndarray) -> tuple[int, ...]:
    return tuple(np.flatnonzero((sizes != sizes[:1]).any(axis=0)).tolist())


def shapes_of(sizes: Mapping[str, np.ndarray], free: Mapping[str, Sequence[int]]) -> dict[str, Shape]:
    """Given each row's sizes, with a symbol on each `free` axis. Tops with equal sizes in all rows share symbols."""
    known: list[tuple[Size, np.ndarray]] = []
    shapes = {}
    for top, table in sizes.items():
        shape, unused = table.max(axis=0).tolist(), list(known)
        for axis in free[top]:
            equal = (index for index, (_, other) in enumerate(unused) if np.array_equal(other, table[:, axis]))
            if (index := next(equal, None)) is None:
                shape[axis] = varying(symbol_name(top, axis), max(1, shape[axis]))
                known.append((shape[axis], table[:, axis]))
            else:
                shape[axis] = unused.pop(index)[0]
        shapes[top] = tuple(shape)
    return shapes


def varies(shapes: Shapes) -> bool:
    return any(isinstance(size, Size) for shape in shapes.values() for size in shape)


def free_axes(shape: Shape) -> tuple[int, ...]:
    return tuple(axis for axis, _ in sizes_in(shape))


def symbol_name(top: str, axis: int) -> str:
    return f"{top}:size{axis + 1}"


def name_of(size: Size) -> str:
    """That of a symbol's feed."""
    return next(iter(size.symbols)).name


def resized(shapes: Shapes, new: Callable[[Size], Any]) -> dict[str, Shape]:
    return {top: tuple(new(n) if isinstance(n, Size) else n for n in shape) for top, shape in shapes.items()}


def with_capacities(shapes: Shapes, capacity_of: Callable[[Size], Any]) -> dict[str, Shape]:
    return resized(shapes, lambda size: varying(name_of(size), capacity_of(size)))


def outline(shape: Shape) -> list[int | None]:
    """With None for each size that varies."""
    return [None if isinstance(size, Size) else size for size in shape]


def room_for(sizes: Any, shapes: Shapes) -> np.ndarray:
    """The next of a few capacities. They lie closer with more free axes, where the padding multiplies."""
    rank = max(len(free_axes(shape)) for shape in shapes.values())
    steps = 4 ** np.arange(3, 17) if rank == 1 else 2 ** np.arange(4, 33)
    steps = np.union1d(steps, 3 * steps[1:]) if rank > 2 else steps
    return steps[np.searchsorted(steps, sizes)]


def roomy(shapes: Shapes) -> dict[str, Shape]:
    """With each capacity rounded up, so that a few programs serve all sizes."""
    return with_capacities(shapes, lambda size: room_for(size.capacity, shapes))


def size_feeds(arrays: Mapping[str, np.ndarray], shapes: Shapes) -> Arrays:
    """Each row's value of each symbol in `shapes`."""
    feeds: Arrays = {}
    for top, shape in shapes.items():
        sizes = sizes_of(arrays[top]).astype(np.int32) if free_axes(shape) else np.zeros(0)
        for axis, size in sizes_in(shape):
            if not np.array_equal(feeds.setdefault(name_of(size), sizes[:, axis].copy()), sizes[:, axis]):
                raise DataError(
                    f"{top!r} and {name_of(size).rpartition(':')[0]!r} had equal sizes in each row when the net was "
                    "built, and now differ in one. A transform must change both alike."
                )
    return feeds


def longest_first(arrays: Arrays, shapes: Shapes) -> np.ndarray:
    """An order of the rows in which neighbours end at about the same place, where kernels can stop."""
    top = next(top for top, shape in shapes.items() if free_axes(shape))
    return np.argsort(-sizes_of(arrays[top]).prod(axis=1), kind="stable")


def fit(arrays: Arrays, shapes: Shapes) -> bool:
    return all((sizes_of(arrays[top]) <= capacities(shape)).all() for top, shape in shapes.items() if free_axes(shape))


def padded(arrays: Mapping[str, np.ndarray], shapes: Shapes) -> Arrays:
    """What a program is fed: the rows at their capacities, and the sizes."""
    feeds = size_feeds(arrays, shapes)
    for top, shape in shapes.items():
        rows, full = rows_of(arrays[top]), capacities(shape)
        if not free_axes(shape):
            feeds[top] = np.stack(rows.tolist()) if arrays[top].dtype == RAGGED else rows
            continue
        sizes = sizes_of(arrays[top])
        if (wrong := np.where([isinstance(n, Size) for n in shape], sizes > full, sizes != full).any(axis=1)).any():
            raise DataError(
                f"{top!r} now has a row of shape {rows[wrong.argmax()].shape}, and the net was built for "
                f"{describe((ROWS, *shape))}. Let the transform crop it; or, if the data has changed, build the net "
                "again."
            )
        room = feeds[top] = np.zeros((len(rows), *full), rows[0].dtype)
        for index, row in enumerate(rows):
            room[index][*map(slice, row.shape)] = row
    return feeds


def cut(values: np.ndarray, shape: Shape, feeds: Mapping[str, np.ndarray]) -> list[np.ndarray]:
    """A copy of each row's real part, given the row `shape` of the blob and the size feeds."""
    sizes = np.empty((len(values), len(shape)), np.int64)
    for axis, n in enumerate(shape):
        sizes[:, axis] = n.evaluate(lambda symbol: feeds[symbol.name].astype(np.int64)) if isinstance(n, Size) else n
    return [row[*map(slice, size)].copy() for row, size in zip(values, sizes.tolist(), strict=True)]


def stacked(values: np.ndarray, free: Sequence[int]) -> np.ndarray:
    """An ordinary array with a row for each position along the `free` axes, which are left with length 1."""
    if values.dtype != RAGGED:
        return values
    first = values["row"][0]
    order = [*free, *(axis for axis in range(first.ndim) if axis not in free)]
    shape = [1 if axis in free else size for axis, size in enumerate(first.shape)]
    return np.concatenate([row.transpose(order).reshape(-1, *shape) for row in values["row"]])


def unstacked(positions: np.ndarray, free: Sequence[int], sizes: np.ndarray) -> np.ndarray:
    """The opposite of `stacked`. `sizes` has each row's along the `free` axes."""
    fixed = [axis for axis in range(positions.ndim - 1) if axis not in free]
    shape, order = [positions.shape[1 + axis] for axis in fixed], np.argsort([*free, *fixed]).tolist()
    pieces = np.split(positions, np.cumsum(sizes.prod(axis=1))[:-1])
    return of(piece.reshape(*size, *shape).transpose(order) for piece, size in zip(pieces, sizes.tolist(), strict=True))
