"""Runs a net over large rows a few tiles at a time."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from itertools import groupby, islice, product
from math import prod
from typing import Any, NamedTuple

import numpy as np

from minidl.arguments import is_number, is_whole, require
from minidl.data import Chunk, Dataset, ragged
from minidl.data.extras.patches import cut_axes
from minidl.data.ragged import Arrays, Shapes
from minidl.data.storage.parts import TEXT
from minidl.errors import ConfigError, DataError, ShapeError, TooShort
from minidl.graph import ROWS, Shape
from minidl.graph.primitives import Map, View
from minidl.graph.shapes import capacities, describe
from minidl.net.parameters import Weights
from minidl.net.phases import Phase
from minidl.net.plans import Plan, Plans, with_sizes
from minidl.net.runner import Draw
from minidl.net.tiling.blending import Blend, Box, Follower, Index, tile_starts, tile_weights

OVERLAP = 0.5
GROUP_VALUES = 2**18  # small rows of one size are tiled together, up to so many values
PROBE_TILES = 64  # an axis is lengthened by so many tiles, to see how the results grow

Followers = dict[str, dict[int, Follower]]  # by result and tiled axis


@dataclass(frozen=True)
class Tiling:
    """The size and overlap of the tiles along each tiled axis, and those `axes` in a row of each top that is cut."""

    sizes: Shape
    overlaps: tuple[float, ...]
    axes: dict[str, tuple[int, ...]]

    @classmethod
    def of(cls, tile: Any, overlap: Any, phase: Phase, shapes: Shapes) -> "Tiling | None":
        """From what the caller gave, for rows of these shapes. Blobs from inside a net are not cut to its patch."""
        if phase.patch and shapes.keys() <= phase.shapes.keys():
            shapes = {top: shape for top, shape in shapes.items() if top in phase.patched_tops}
            tile = False if not shapes else phase.patch if tile is None else tile
        if tile is None or tile is False:
            _overlaps(overlap, np.size(overlap))
            return None
        rank = len(phase.patch) if phase.patch else max(1, max(map(len, shapes.values())) - 1)
        sizes = _per_axis(tile, rank)
        expected = "a size for each spatial axis, such as (64, 64, 64); or False for whole rows"
        require(None, "tile", tile, sizes and all(map(is_whole, sizes)), expected)
        sizes = tuple(map(int, sizes))
        if not (axes := cut_axes(shapes, sizes, phase.channels_last)):
            given = " and ".join(f"{top!r} is {describe((ROWS, *shape))}" for top, shape in shapes.items())
            raise ShapeError(f"Tiles of {sizes} need rows with {len(sizes)} spatial axes, and {given}.")
        return cls(sizes, _overlaps(overlap, len(sizes)), axes)

    def space(self, shapes: Shapes) -> Shape:
        """The sizes of the tiled axes."""
        top, axes = next(iter(self.axes.items()))
        return tuple(capacities(shapes[top])[axis] for axis in axes)

    def cuts(self, shapes: Shapes) -> bool:
        return any(n > tile for n, tile in zip(self.space(shapes), self.sizes, strict=True))

    def spread(self, top: str, values: Sequence[Any], others: Sequence[Any]) -> tuple[Any, ...]:
        """For each axis of a row: one of `values` if it is tiled, and else its own in `others`."""
        tiled = dict(zip(self.axes.get(top, ()), values, strict=False))
        return tuple(tiled.get(*each) for each in enumerate(others))


def _per_axis(given: Any, rank: int) -> tuple[Any, ...]:
    return tuple(given) if isinstance(given, list | tuple) or np.ndim(given) == 1 else (given,) * rank


def _overlaps(overlap: Any, rank: int) -> tuple[float, ...]:
    shares = _per_axis(overlap, rank)
    valid = len(shares) == rank > 0 and all(is_number(each) and 0 <= each < 1 for each in shares)
    require(None, "overlap", overlap, valid, "a share of the tile from 0 to below 1, or one for each of its axes")
    return shares


def _refuse_indices(plan: Plan, phase: Phase) -> None:
    """Where one tile says class 0 and the next says class 2, the blend would be class 1."""
    argmax = {layer.name for layer in phase.layers if type(layer).__name__ in ("Argmax", "CaffeArgMax")}
    for name, y in plan.step.outputs.items():
        while isinstance(y.primitive, View) or y.primitive == Map("to_float"):
            y = y.inputs[0]
        if y.origin.layer in argmax or y.dtype == "int32":
            raise ConfigError(
                f"{name!r} holds indices or other whole numbers, so its tiles cannot be blended. Give the scores "
                "before them as top, to predict or classify; or tile=False for whole rows."
            )


def whole_rows(dataset: Dataset, seed: int) -> Iterator[Chunk]:
    """As `Dataset.chunks`, with no padding. Plain numbers keep their stored type, so an array is not copied."""
    dataset, done = dataset.current().changed(borrows=True), 0
    coded = {*dataset.labels, *dataset.tokens, *dataset.offsets}
    coding = dataset.only(top for top in dataset.shapes if top in coded or dataset.columns[top].dtype == TEXT)
    column = dataset.columns[next(iter(dataset.shapes))]
    height = 1 if ragged.varies(dataset.shapes) else max(1, GROUP_VALUES // dataset.row_values)
    for arrays, numbers in dataset.in_order(seed, full=False):
        arrays = {top: arrays[top] for top in dataset.shapes} | coding.encoded(arrays, numbers)
        for start in range(0, len(numbers), height):
            these = numbers[start : start + height]
            rows = {
                top: x["row"][start][None] if x.dtype == ragged.RAGGED else x[start : start + height]
                for top, x in arrays.items()
            }
            shapes = {top: x.shape[1:] for top, x in rows.items()}
            yield Chunk(rows, shapes, done + np.arange(len(these)), these, column)
            done += len(these)
        del arrays, rows  # before the next large row is read
    if not done and dataset.shard[1] == 1:
        raise DataError(f"All {len(dataset):,} rows of {dataset.name} are bad: each has a missing or infinite value.")


class Tile(NamedTuple):
    """One tile of some rows: its box in a row of each input and of a result, and its `share` in the blend there."""

    rows: Chunk
    boxes: dict[str, Box]
    result: Box
    share: np.ndarray


class Tiles:
    """One call's way through the tiles of rows up to the shapes `largest`. `plan` is that of a whole tile.

    `probe` gives the shape of a row of each result for inputs of any shapes, or None if the net cannot take those.
    """

    def __init__(
        self,
        plans: Plans[Plan],
        probe: Callable[[Shapes], Shapes | None],
        tiling: Tiling,
        largest: Shapes,
        weights: Weights,
        draw: Draw | None = None,
        allow_nan: bool = False,
    ) -> None:
        self._allow_nan = allow_nan
        self._plans, self._probe, self._tiling, self._weights, self._draw = plans, probe, tiling, weights, draw
        self._largest = {top: capacities(shape) for top, shape in largest.items()}
        self._tile = self._sizes_at(tiling.space(largest), [0] * len(tiling.sizes))
        self.tile_shapes = self._shapes(self._largest, self._tile)
        try:
            self.plan, sizes = plans.for_equal_rows(self.tile_shapes, 1)
        except ShapeError as error:
            raise type(error)(f"The net cannot take tiles of {self._tile}. {error}") from None
        _refuse_indices(self.plan, plans.phase)
        self.followers = self._followers(self.plan.result_shapes(sizes))
        self.spatial: set[Any] = set()  # the keys from `finish` whose sizes follow the input's

    def result_shapes(self, shapes: Shapes | None = None) -> dict[str, Shape]:
        """For rows of these shapes, by default the largest."""
        shapes = {top: (shapes or self._largest)[top] for top in self._largest}
        return {name: blend.shape for name, blend in self._blends(shapes)[1].items()}

    def each(self, rows: Chunk, name: str) -> Iterator[Tile]:
        """The tiles that `run` blends into the result `name`."""
        shapes = {top: rows.shapes[top] for top in self._largest}
        (starts, blends), space = self._blends(shapes), self._tiling.space(shapes)
        axes = {each.axis: (k, each.rate) for k, each in self.followers[name].items()}
        total, placed = np.zeros([n if axis in axes else 1 for axis, n in enumerate(blends[name].shape)], "f4"), []
        for corner in product(*starts):
            plan, symbols = self._plans.for_equal_rows(self._shapes(shapes, self._sizes_at(space, corner)), 1)
            size = tuple(n if axis in axes else 1 for axis, n in enumerate(plan.result_shapes(symbols)[name]))
            at = {axis: int(corner[k] * rate) for axis, (k, rate) in axes.items()}
            box = tuple(slice(at[axis], at[axis] + n) if axis in at else slice(None) for axis, n in enumerate(size))
            total[box] += tile_weights(size).reshape(size)
            placed.append((corner, box, size))
        for corner, box, size in placed:
            boxes = {top: self._box(top, corner) for top in shapes}
            types = {top: np.int32 if top in self.plan.graph.tokens else np.float32 for top in shapes}
            cut = {top: rows.arrays[top][:, *boxes[top]].astype(types[top], "C") for top in shapes}
            fed = replace(rows, arrays=cut, shapes={top: x.shape[1:] for top, x in cut.items()})
            yield Tile(fed, boxes, box, tile_weights(size).reshape(size) / total[box])

    def run(self, rows: Chunk, finish: Callable[[str, np.ndarray], Mapping[Any, np.ndarray]]) -> dict[Any, np.ndarray]:
        """The whole of what `finish` makes of each blended result, which it gets a part at a time."""
        shapes, results = {top: rows.shapes[top] for top in self._largest}, {}
        try:
            starts, blends = self._blends(shapes)
            for index, outputs in self._outputs(rows, shapes, starts):
                for name, blend in blends.items():
                    if (complete := blend.add(index, outputs[name])) is None:
                        continue
                    box, blended = complete
                    for key, part in finish(name, blended).items():
                        dropped = blended.ndim - part.ndim  # the axis of the scores, in classes
                        if key not in results:
                            results[key] = np.empty((rows.rows, *blend.shape[dropped:]), part.dtype)
                            self.spatial |= {key} if self.followers[name] else set()
                        results[key][:, *box[1 + dropped :]] = part
        except TooShort as error:
            raise TooShort(f"{rows.where(0)} does not fit. {error}") from None
        except ShapeError as error:
            raise DataError(f"{rows.where(0)}: {error}") from None
        return results

    def _sizes_at(self, space: Shape, corner: Sequence[int]) -> Shape:
        return tuple(min(tile, n - at) for tile, n, at in zip(self._tiling.sizes, space, corner, strict=True))

    def _box(self, top: str, corner: Sequence[int]) -> Box:
        box = [slice(at, at + n) for at, n in zip(corner, self._tiling.sizes, strict=True)]
        return self._tiling.spread(top, box, [slice(None)] * len(self._largest[top]))

    def _shapes(self, shapes: Shapes, sizes: Shape) -> dict[str, Shape]:
        return {top: self._tiling.spread(top, sizes, shape) for top, shape in shapes.items()}

    def _blends(self, shapes: Shapes) -> tuple[list[list[int]], dict[str, Blend]]:
        """For rows of these shapes: where the tiles start along each axis, and a blend for each result."""
        space = self._tiling.space(shapes)

        def results_at(corner: Sequence[int]) -> dict[str, Shape]:
            plan, sizes = self._plans.for_equal_rows(self._shapes(shapes, self._sizes_at(space, corner)), 1)
            return plan.result_shapes(sizes)

        first, starts = results_at([0] * len(space)), []
        for k, (n, tile, overlap) in enumerate(zip(space, self._tiling.sizes, self._tiling.overlaps, strict=True)):
            grown = [(first[name][each[k].axis], each[k].rate) for name, each in self.followers.items() if k in each]
            starts.append(tile_starts(n, min(n, tile), overlap, grown))
        last = results_at([each[-1] for each in starts])
        return starts, {name: Blend(starts, self.followers[name], last[name]) for name in last}

    def _outputs(self, rows: Chunk, shapes: Shapes, starts: list[list[int]]) -> Iterator[tuple[Index, Arrays]]:
        """Each tile's results, for all the rows. Tiles of one size go through the net in batches."""
        space, count = self._tiling.space(shapes), rows.rows
        tiles = zip(product(*map(range, map(len, starts))), product(*starts), strict=True)
        for sizes, alike in groupby(tiles, lambda tile: self._sizes_at(space, tile[1])):
            cut = self._shapes(shapes, sizes)
            plan, symbols = self._plans.for_equal_rows(cut, count * prod(map(len, starts)))
            while batch := list(islice(alike, max(1, plan.block_rows // count))):
                total, feeds = count * len(batch), {}
                for top, shape in cut.items():
                    feeds[top] = np.empty((total, *shape), np.int32 if top in plan.graph.tokens else np.float32)
                    for room, (_, corner) in zip(feeds[top].reshape(-1, count, *shape), batch, strict=True):
                        room[...] = rows.arrays[top][:, *self._box(top, corner)]
                fed = with_sizes(replace(rows, arrays=feeds, numbers=np.tile(rows.numbers, len(batch))), symbols)
                ((_, outputs),) = plan.by_size(
                    plan.run(fed.arrays, total, self._weights, False, self._draw), fed.arrays
                )
                if not self._allow_nan:
                    plan.refuse_nan(outputs, fed, slice(None), self._weights)
                for at, (index, _) in enumerate(batch):
                    yield index, {name: y[at * count : (at + 1) * count] for name, y in outputs.items()}

    def _followers(self, results: Shapes) -> Followers:
        """Which axis of each result follows each tiled axis. It is found by wiring the net for a longer input."""
        found: Followers = {name: {} for name in results}
        for k, tile in enumerate(self._tile):
            more = PROBE_TILES * tile
            longer = self._probe(self._shapes(self._largest, (*self._tile[:k], tile + more, *self._tile[k + 1 :])))
            for name, shape in results.items():
                if longer is not None:
                    rates = {axis: Fraction(longer[name][axis] - n, more) for axis, n in enumerate(shape)}
                elif (axis := len(shape) - len(self._tile) + k) > 0 or shape == self._tile:  # the net fits one size
                    rates = {axis: Fraction(shape[axis], tile) * (shape[axis] > 1)}
                else:
                    rates = {}
                for axis, rate in ((axis, rate) for axis, rate in rates.items() if rate > 0):
                    simple = Fraction(round(rate)) if rate >= 1 else Fraction(1, round(1 / rate))
                    is_taken = k in found[name] or any(axis == each.axis for each in found[name].values())
                    if is_taken or abs(rate - simple) * more > 1 or (axis == 0 and shape[0] != tile):
                        raise self._unfit(name, shape)
                    if simple * tile < 1 and tile < self._tiling.space(self._largest)[k]:
                        raise ShapeError(f"Tiles of {self._tile} are smaller than the net's stride of {1 / simple}.")
                    found[name][k] = Follower(axis, simple)
        for name, shape in results.items():
            if not found[name] and prod(shape[1:]) > 1:
                raise self._unfit(name, shape)
        return found

    def _unfit(self, name: str, shape: Shape) -> ShapeError:
        return ShapeError(
            f"Tiles of {self._tile} give {name!r} as {describe((ROWS, *shape))}, whose positions do not follow those "
            "of the input at a whole stride or factor, so they cannot be put together. Take out what fixes or flattens "
            "the size, such as a Crop or Resize to a `size`; or give tile=False for whole rows."
        )
