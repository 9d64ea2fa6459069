"""All rows of a dataset, in chunks that each go through one program."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from minidl.data import ragged, selection
from minidl.data.checks import Bad
from minidl.data.pipeline import Pipeline
from minidl.data.ragged import Arrays
from minidl.data.storage.column import Column
from minidl.errors import DataError
from minidl.graph.shapes import Shape, capacities


@dataclass(frozen=True)
class Chunk:
    """Good rows as a program for rows of `shapes` is fed them.

    `places` are their indices among all the good rows of the dataset.
    """

    arrays: Arrays
    shapes: dict[str, Shape]
    places: np.ndarray
    numbers: np.ndarray
    column: Column

    @property
    def rows(self) -> int:
        return len(self.numbers)

    def where(self, index: int) -> str:
        """One of these rows, as a message names it."""
        return self.column.where(self.numbers[index])


def in_chunks(data: Pipeline, runner_for: Any, seed: int, exact: bool) -> Iterator[Chunk]:
    """See `Dataset.chunks`."""
    shapes, done, is_empty = data.shapes, 0, True
    column, varies = data.columns[next(iter(shapes))], ragged.varies(shapes)
    for prepared, numbers in data.in_order(seed, full=False):
        arrays, places = data.encoded(prepared, numbers), done + np.arange(len(numbers))
        if varies:
            groups = _by_size(data, prepared, numbers, runner_for, exact)
        else:
            height = runner_for(shapes).chunk_rows
            groups = ((slice(start, start + height), shapes) for start in range(0, len(numbers), height))
        for these, room in groups:
            piece = ragged.padded({top: values[these] for top, values in arrays.items()}, room)
            yield Chunk(piece, room, places[these], numbers[these], column)
            is_empty = False
        done += len(numbers)
    if is_empty and data.shard[1] == 1:
        raise DataError(
            f"All {len(data):,} rows of {data.name} are bad: each has a missing or infinite value, or a size that the "
            "net cannot take."
        )


def _by_size(
    data: Pipeline, arrays: Arrays, numbers: np.ndarray, runner_for: Any, exact: bool
) -> Iterator[tuple[Any, dict[str, Shape]]]:
    """An index of the rows of each chunk, and the shapes at which they run."""
    feeds, sizes = ragged.size_feeds(arrays, data.prepared_shapes), data.sizes(arrays)
    order = ragged.longest_first(arrays, data.prepared_shapes)
    table, groups = np.stack(list(feeds.values()), axis=1)[order], defaultdict(list)
    for index, key in zip(order, (table if exact else ragged.room_for(table, data.shapes)).tolist(), strict=True):
        groups[tuple(key)].append(index)
    for key, members in groups.items():
        these, new = np.array(members), dict(zip(feeds, key, strict=True))
        room = ragged.with_capacities(data.shapes, lambda size: new[ragged.name_of(size)])  # noqa: B023
        room = {top: capacities(shape) for top, shape in room.items()} if exact else room
        try:
            runner = runner_for(room)
            bad = data.unfit({top: each[these] for top, each in sizes.items()}, numbers[these], runner.conditions)
        except DataError as error:
            place = data.where(next(iter(sizes)), numbers)(these[0])
            bad = Bad(np.ones(len(these), bool), f"{place}: {str(error).rstrip('.')}")
        if bad and not data.skip_bad_rows:
            raise bad.error()
        if len(these := these[~bad.mask] if bad else these):
            yield from ((piece, room) for piece in selection.pieces(these, runner.chunk_rows))
