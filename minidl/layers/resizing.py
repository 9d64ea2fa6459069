"""Layers that stretch or shrink the spatial axes."""

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from minidl.errors import ShapeError
from minidl.graph import ROWS, Blob, Shape, ops
from minidl.graph.shapes import describe
from minidl.layers.base import Layer
from minidl.layers.fields import Sizes
from minidl.layers.scope import Scope
from minidl.layers.spatial import cells, last_axes, places, require_top_each, resized


@dataclass(frozen=True, kw_only=True)
class Resize(Layer):
    """Brings the last axes to `size`, or the spatial axes to those of the blob named `like`. Rows may have any size.

    `mode="linear"` interpolates between the centres of the cells, as PyTorch does with `align_corners=False` and no
    antialiasing. `"nearest"` takes the cell that each new centre lies in, which is PyTorch's `"nearest-exact"`.
    Bottoms after the first are masks: each goes to its own top, and always takes the nearest value.
    """

    size: Sizes | None = None
    like: str | None = None
    mode: Literal["linear", "nearest"] = "linear"

    blob_arguments = ("like",)

    def check(self) -> None:
        self.require("size", (self.size is None) != (self.like is None), "given, or else `like`, but not both")

    def passes_on(self, bottom: int) -> bool:
        return bottom > 0 or self.mode == "nearest"

    def forward(self, scope: Scope, x: Blob, *masks: Blob) -> list[Blob]:
        require_top_each(self, x, *masks)
        size = _spatial(scope, x) if self.size is None else last_axes(x, "size", self.size)
        tops = []
        for index, y in enumerate((x, *masks)):
            if not 0 < len(size) < y.ndim:
                raise ShapeError(f"the spatial size {describe(size)} does not fit the axes of {describe(y.shape)}.")
            for axis, length in enumerate(size, y.ndim - len(size)):
                y = _stretched(y, axis, length, nearest=self.passes_on(index))
            tops.append(y)
        return tops


def _spatial(scope: Scope, x: Blob) -> Shape:
    """The spatial size of the blob `like`, which may have no axis of channels, as a mask or a raw image."""
    (like,), rank = scope.consulted, max(1, x.ndim - (2 if scope.channel_axis(x) else 1))
    if len(like) - rank not in (1, 2):
        raise ShapeError(f"`like` is {describe(like)}, which does not fit the {rank} spatial axes of its bottom.")
    return like[-rank:]


def _stretched(x: Blob, axis: int, length: int, nearest: bool) -> Blob:
    if x.shape[axis] == length:
        return x
    grid = ops.full(resized((ROWS, *[1] * (x.ndim - 1)), axis, length), 0)
    at, old, new = places(grid, axis), cells(x, axis), cells(grid, axis)
    if isinstance(old, Blob) or isinstance(new, Blob):
        at = ops.to_int(at)
        low, rest = _divided(at, old, new)
    else:
        low, rest = np.divmod(at * old, new)
    # The centre of a new cell lies at `low + rest / (2 * new)`, in old cells. Whole numbers keep ties exact.
    rest = 2 * rest + old
    if nearest:
        return ops.gather(x, low + rest // (2 * new), axis)
    low, fraction = low + (rest - new) // (2 * new), (rest - new) % (2 * new) / (2 * new)
    a, b = (ops.gather(x, _clipped(each, old - 1), axis) for each in (low, low + 1))
    return a + (b - a) * fraction


def _divided(at: Blob, old: Any, new: Any) -> tuple[Blob, Blob]:
    """`divmod(at * old, new)`, though the product may pass int32: it wraps around, and a small rest is still right."""
    guess = ops.to_int(ops.to_float(at) * old / new)
    return guess, at * old - guess * new


def _clipped(index: Any, last: Any) -> Any:
    return ops.minimum(ops.relu(index), last) if isinstance(index, Blob) else index.clip(0, last)
