"""Random changes to each training row. Outside training these layers give their bottoms as they are."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import combinations
from math import pi, prod, radians
from typing import Annotated, Any

import numpy as np

from minidl.arguments import Checked
from minidl.errors import ShapeError
from minidl.graph import ROWS, Blob, Shape, ops
from minidl.graph.shapes import capacities, describe
from minidl.layers.base import Layer
from minidl.layers.fields import Fraction, Integers, NonNegative, Rule
from minidl.layers.scope import Scope
from minidl.layers.spatial import alike, cells, per_axis, per_row, require_top_each


def _require_limits(owner: Checked, argument: str, below: float = np.inf) -> None:
    owner.require_numbers(argument)
    limits = np.asarray(getattr(owner, argument))
    valid = limits.ndim < 2 and 0 <= limits.min() <= limits.max() < below
    bounds = "of at least 0" + f" and below {below}" * (below < np.inf)
    owner.require(argument, valid, f"a number {bounds}, or one for each axis. It is drawn with either sign")
    owner.settle(argument, tuple(limits.tolist()) if limits.ndim else float(limits))


Limits = Annotated[float | tuple[float, ...], Rule(_require_limits)]
Shares = Annotated[float | tuple[float, ...], Rule(_require_limits, below=1)]


@dataclass(frozen=True, kw_only=True)
class Augmentation(Layer):
    """A layer that changes each row at random in training, and does nothing outside it."""

    def spatial_size(self, scope: Scope, x: Blob) -> Shape:
        channels = scope.channel_axis(x)
        if x.ndim < 2 or channels not in (1, None):
            raise ShapeError(
                f"it needs (rows, channels, *spatial), not {describe(x.shape)}. If the channels come last, put "
                "md.Channels(axis=-1) before it."
            )
        return x.shape[2 if channels and x.ndim > 2 else 1 :]


def _within(scope: Scope, limit: float, like: Blob) -> Any:
    """For each row, a number from -`limit` to `limit`."""
    return limit and per_row((2 * scope.uniform((ROWS,)) - 1) * limit, like)


@dataclass(frozen=True, kw_only=True)
class RandomMove(Augmentation):
    """An augmentation that moves the positions of all its bottoms alike."""

    def forward(self, scope: Scope, x: Blob, *masks: Blob) -> Sequence[Blob]:
        require_top_each(self, x, *masks)
        if not scope.training:
            return [x, *masks]
        size = self.spatial_size(scope, x)
        return self.moved(scope, size, x, *(alike(scope, mask, x, len(size)) for mask in masks))

    def moved(self, scope: Scope, size: Shape, x: Blob, *masks: Blob) -> Sequence[Blob]:
        raise NotImplementedError


@dataclass(frozen=True, kw_only=True)
class RandomFlip(RandomMove):
    """In training, mirrors half of the rows along each of `axes`, by default all the spatial ones.

    Axes count as in the first bottom: -1 is left to right, and in `(rows, channels, height, width)` so is 3.
    Several bottoms, such as an image and its mask, are flipped alike, each to its own top.
    """

    axes: Integers | None = None

    keeps_values = True

    def moved(self, scope: Scope, size: Shape, x: Blob, *masks: Blob) -> Sequence[Blob]:
        spatial = range(-len(size), 0)
        axes = spatial if self.axes is None else [a - x.ndim * (a >= 0) for a in per_axis(self.axes, 1)]
        if not axes or not set(axes) <= set(spatial):
            raise ShapeError(
                f"axes={self.axes} must be among the spatial axes of {describe(x.shape)}, which are "
                f"{tuple(x.ndim + axis for axis in spatial)}, or from the end {tuple(spatial)}."
            )
        tops = [x, *masks]
        for axis in sorted(set(axes)):
            flipped = scope.uniform((ROWS,)) < 0.5
            tops = [ops.where(per_row(flipped, y), ops.flip(y, axis), y) for y in tops]
        return tops


@dataclass(frozen=True, kw_only=True)
class RandomAffine(RandomMove):
    """In training, zooms and turns each row about its centre, and shifts it. Each amount is drawn evenly.

    The zoom is from `1 - scale` to `1 + scale`, the angle up to `rotate` degrees either way, and the shift up to the
    share `shift` of the size along each axis. A tuple has a limit for each spatial axis, and with one for `scale` the
    axes zoom apart. A volume turns about each of its axes, so `rotate=(30, 0, 0)` stays within its slices.

    The first bottom is interpolated linearly. The others are masks: they move alike, each to its own top, and take
    the nearest value. What comes from beyond the edge repeats the edge, so a mask gains no value.
    """

    rotate: Limits = 0.0
    scale: Shares = 0.0
    shift: Shares = 0.0

    def passes_on(self, bottom: int) -> bool:
        return bottom > 0

    def moved(self, scope: Scope, size: Shape, x: Blob, *masks: Blob) -> Sequence[Blob]:
        if not any(np.any(limits) for limits in (self.rotate, self.scale, self.shift)):
            return [x, *masks]
        sources = self.sources(scope, size, x)
        return [_interpolated(x, sources), *(_nearest(mask, sources) for mask in masks)]

    def sources(self, scope: Scope, size: Shape, x: Blob) -> list[Blob]:
        """For each spatial axis, where in the bottom each position of the top lies: `(rows, *size)`."""
        rank = len(size)
        grid, planes = ops.full((ROWS, *size), 0), list(combinations(range(rank), 2))[::-1]
        if np.any(self.rotate) and not planes:
            raise ShapeError(
                f"{describe(x.shape)} has one spatial axis, and cannot be turned. Leave out rotate; or, if these are "
                "images of one channel, put md.Channels(axis=None) before it."
            )

        def drawn(argument: str, count: int) -> list[Any]:
            limits = getattr(self, argument)
            if len(per_axis(limits, count)) != count:
                several = f" or {count}" * (count > 1)
                raise ShapeError(f"for {describe(x.shape)}, {argument}={limits} must be one number{several}.")
            return [_within(scope, limit, grid) for limit in per_axis(limits, count)]

        # Undo the shift, the turns and the zoom.
        lengths, zooms = [cells(grid, axis) for axis in range(1, grid.ndim)], drawn("scale", rank)
        zooms = zooms if isinstance(self.scale, tuple) else zooms[:1] * rank
        at = [
            ops.positions(grid, axis) - ((n - 1) / 2 + n * shift)
            for axis, (n, shift) in enumerate(zip(lengths, drawn("shift", rank), strict=True), 1)
        ]
        for (a, b), degrees in zip(planes, drawn("rotate", len(planes)), strict=True):
            if isinstance(degrees, Blob):
                cos, sin = ops.cos(degrees * radians(1)), ops.cos(degrees * radians(1) - pi / 2)
                at[a], at[b] = cos * at[a] - sin * at[b], sin * at[a] + cos * at[b]
        return [
            ops.minimum(ops.relu(place * (1 / (1 + zoom)) + (n - 1) / 2), n - 1)
            for place, zoom, n in zip(at, zooms, lengths, strict=True)
        ]


def _picked(x: Blob, places: Sequence[Blob]) -> Blob:
    """`x` at whole `places`, one blob for each of its last axes."""
    rank, room = len(places), capacities(x.shape[-len(places) :])
    others = x.shape[:-rank]
    # With its padding, a row of any size has fixed strides.
    flat = ops.reshape(ops.crop(x, [0] * x.ndim, others + room), (*others, *[1] * (rank - 1), prod(room)))
    offset = reduce(Blob.__add__, (ops.to_int(at) * prod(room[axis + 1 :]) for axis, at in enumerate(places)))
    return ops.gather(flat, _beside(offset, x), -1)


def _beside(values: Blob, x: Blob) -> Blob:
    """`(rows, *spatial)`, shaped to broadcast against `x`."""
    return values[(slice(None), *[None] * (x.ndim - values.ndim))]


def _nearest(x: Blob, places: Sequence[Blob]) -> Blob:
    return _picked(x, [at + 0.5 for at in places])


def _interpolated(x: Blob, places: Sequence[Blob], axis: int = 0) -> Blob:
    if axis == len(places):
        return _picked(x, places)
    low = ops.floor(places[axis])
    fraction = places[axis] - low
    ends = (low, low + (fraction > 0))  # so the second never passes the edge
    a, b = (_interpolated(x, [*places[:axis], end, *places[axis + 1 :]], axis + 1) for end in ends)
    return a + (b - a) * _beside(fraction, x)


@dataclass(frozen=True, kw_only=True)
class RandomIntensity(Augmentation):
    """In training, multiplies each row by `1 - scale` to `1 + scale`, and adds up to `shift` either way.

    Each value also gets normal noise with the deviation `noise`. `shift` and `noise` are in the units of the bottom,
    so the layer usually follows `Standardize`.
    """

    scale: Fraction = 0.0
    shift: NonNegative = 0.0
    noise: NonNegative = 0.0

    def forward(self, scope: Scope, x: Blob) -> Blob:
        if not scope.training:
            return x
        x = x * (1 + _within(scope, self.scale, x)) + _within(scope, self.shift, x)
        return x + scope.normal(x.shape) * self.noise if self.noise else x


@dataclass(frozen=True, kw_only=True)
class RandomErase(Augmentation):
    """In training, zeroes all channels in one box of each row, at a random place inside it.

    The box has the row's proportions and covers the `share` of its positions.
    """

    share: Fraction

    def forward(self, scope: Scope, x: Blob) -> Blob:
        if not (scope.training and self.share):
            return x
        rank = len(self.spatial_size(scope, x))
        side = self.share ** (1 / rank)

        def in_box(axis: int) -> Blob:
            length = cells(x, axis)
            start = per_row(scope.uniform((ROWS,)), x) * (length * (1 - side) + 1) - 1  # each whole place as likely
            return (ops.positions(x, axis) > start) * (ops.positions(x, axis) <= start + length * side)

        return ops.where(reduce(Blob.__mul__, map(in_box, range(-rank, 0))), 0, x)
