"""Layers that cut or extend the spatial axes."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from minidl.errors import ShapeError, TooShort
from minidl.graph import ROWS, Blob, Shape, ops
from minidl.graph.shapes import describe
from minidl.graph.sizes import capacity
from minidl.layers.base import Layer
from minidl.layers.fields import Margins, Number, Sizes
from minidl.layers.scope import Scope
from minidl.layers.spatial import alike, framed, last_axes, padded, per_axis, per_row, require_top_each


@dataclass(frozen=True, kw_only=True)
class Crop(Layer):
    """Cuts the last axes to `size`: at a random place for each row in training, and otherwise in the centre.

    With `mirror=True`, training also flips half of the rows along the last axis. Several bottoms, such as an image
    and its mask, are cut alike, each to its own top. `like` names a blob whose spatial size is taken instead of
    `size`. That cut is always central, unless `offset` gives its corner, which holds for `size` too. With `like`, a
    tuple for `offset` also says how many of the last axes are cut.
    """

    size: Sizes | None = None
    like: str | None = None
    offset: Margins | None = None
    mirror: bool = False

    keeps_values = True
    blob_arguments = ("like",)

    def check(self) -> None:
        self.require("size", (self.size is None) != (self.like is None), "given, or else `like`, but not both")

    def forward(self, scope: Scope, x: Blob, *masks: Blob) -> list[Blob]:
        require_top_each(self, x, *masks)
        first = -len(self.offset) if isinstance(self.offset, tuple) else 2
        size = scope.consulted[0][first:] if self.size is None else last_axes(x, "size", self.size)
        whole = x.shape[x.ndim - len(size) :]
        offset = per_axis(self.offset or 0, len(size))
        fits = ROWS not in size and 0 < len(size) == len(offset) < x.ndim
        spare = [n - k - at for n, k, at in zip(whole, size, offset, strict=False)]
        if not fits or min(map(capacity, spare)) < 0:
            raise (TooShort if fits else ShapeError)(
                f"the size {describe(size)}{f' at {self.offset}' if self.offset else ''} does not fit in the last axes "
                f"of {describe(x.shape)}. If its channels come last, put md.Channels(axis=-1) first."
            )
        for each in spare:
            scope.require_size(each, "it is too short", least=0)
        if scope.training:  # otherwise a mask may be absent, and then its shape is stale
            masks = tuple(alike(scope, mask, x, len(size)) for mask in masks)

        if scope.training and self.like is None and self.offset is None:
            starts = [ops.floor(scope.uniform((ROWS,)) * (n - k + 1)) for n, k in zip(whole, size, strict=True)]
            tops = [_cut_each_row(y, starts, size) for y in (x, *masks)]
        else:
            tops = [_cut(y, None if self.offset is None else offset, size) for y in (x, *masks)]
        if scope.training and self.mirror:
            flipped = scope.uniform((ROWS,)) < 0.5
            tops = [ops.where(per_row(flipped, y), ops.flip(y, -1), y) for y in tops]
        return tops


def _cut(x: Blob, offset: Shape | None, size: Shape) -> Blob:
    corner = offset or [(n - k) // 2 for n, k in zip(x.shape[-len(size) :], size, strict=True)]
    return ops.crop(x, [*[0] * (x.ndim - len(size)), *corner], x.shape[: -len(size)] + size)


def _cut_each_row(x: Blob, starts: list[Blob], size: Shape) -> Blob:
    for axis, (start, length) in enumerate(zip(starts, size, strict=True), start=x.ndim - len(size)):
        if length != x.shape[axis]:
            x = ops.gather(x, per_row(start, x) + np.arange(length).reshape(-1, *[1] * (x.ndim - axis - 1)), axis)
    return x


@dataclass(frozen=True, kw_only=True)
class Pad(Layer):
    """Extends the last axes by `pad` at the start, and by `pad_after` (by default the same) at the end.

    The new values are `value` (`mode="constant"`), the nearest one (`"edge"`) or the mirror image (`"reflect"`), as
    in `numpy.pad`.
    """

    pad: Margins
    pad_after: Margins | None = None
    mode: Literal["constant", "edge", "reflect"] = "constant"
    value: Number = 0.0

    def forward(self, scope: Scope, x: Blob) -> Blob:
        before = last_axes(x, "pad", self.pad)
        after = before if self.pad_after is None else per_axis(self.pad_after, len(before))
        if len(after) != len(before):
            raise ShapeError(f"pad_after={after} needs {len(before)} numbers, like pad={before}.")
        kept = x.ndim - len(before)
        if self.mode == "constant":
            shape = (*x.shape[:kept], *map(sum, zip(before, x.shape[kept:], after, strict=True)))
            return framed(x, (0,) * kept + before, shape, self.value)
        for axis, sides in enumerate(zip(before, after, strict=True), start=kept):
            x = padded(scope, x, axis, *sides, self.mode)
        return x
