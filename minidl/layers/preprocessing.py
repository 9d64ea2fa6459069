"""Layers that prepare raw data. They are saved with the net, so `predict` takes rows as the files held them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from minidl.arguments import is_number
from minidl.errors import ShapeError
from minidl.graph import ROWS, Blob, Shape, ops
from minidl.graph.shapes import describe
from minidl.graph.sizes import Size
from minidl.layers.base import Layer
from minidl.layers.data import DataLayer
from minidl.layers.scope import Scope
from minidl.layers.scores import Score
from minidl.layers.structure import Permute, Reshape


@dataclass(frozen=True, kw_only=True)
class Rescale(Layer):
    """`x * scale + shift`. Each is a number, or an array that broadcasts against one row as in NumPy."""

    scale: float | np.ndarray = 1.0
    shift: float | np.ndarray = 0.0

    def check(self) -> None:
        self.require_numbers("scale", "shift")

    def forward(self, scope: Scope, x: Blob) -> Blob:
        for argument in ("scale", "shift"):
            _check_fit(argument, np.shape(getattr(self, argument)), x.shape)
        y = x if np.all(self.scale == 1) else x * self.scale
        return y + self.shift if np.any(self.shift) else y


def _check_fit(argument: str, given: Shape, shape: Shape) -> None:
    if len(given) > len(shape) or any(a not in (1, b) for a, b in zip(given[::-1], shape[::-1], strict=False)):
        by_channel = given + (1,) * (len(shape) - 2)
        fix = f" For one value a channel, give it the shape {by_channel}." if given == shape[1:2] else ""
        raise ShapeError(f"`{argument}` has the shape {given}, which does not broadcast to {describe(shape)}.{fix}")


@dataclass(frozen=True, kw_only=True)
class Standardize(Layer):
    """`(x - mean) / deviation` for each channel, both measured once on the training rows.

    The channel axis is the one that the next convolution reads, or with no convolution axis 1: a table's columns.
    A constant channel gets deviation 1. The rows are read when the figures are first needed, and not at all if
    they have been loaded or assigned by then. If it alone reads a top whose values vary too little for float32, such
    as Unix times, the mean is kept as float64, and subtracted before the values are rounded.
    """

    def forward(self, scope: Scope, x: Blob) -> Blob:
        keep = _channel_axes(scope, x)
        return (x - scope.measure("mean", "mean", x, keep)) * (1 / scope.measure("deviation", "deviation", x, keep))


def _channel_axes(scope: Scope, x: Blob) -> tuple[int, ...]:
    """None at all where a row is one channel, as a row that has only a length is."""
    axis = scope.channel_axis(x)
    return () if axis is None or (x.ndim == 2 and isinstance(x.shape[1], Size)) else (axis,)


@dataclass(frozen=True, kw_only=True)
class FillMissing(Layer):
    """Lets NaN into a top of the data, and puts `value` in its place: a number, or the mean of its channel.

    Channels are as in `Standardize`, and the mean is of the training values that are there, or 0 if none are.
    `indicator=True` appends a channel for each, which is 1 where the value was missing and 0 elsewhere.
    """

    value: float | str = "mean"
    indicator: bool = False

    def check(self) -> None:
        self.require("value", is_number(self.value) or str(self.value) == "mean", '"mean" or a finite number')

    def forward(self, scope: Scope, x: Blob) -> Blob:
        keep = _channel_axes(scope, x)
        if self.indicator and not keep:
            x = ops.rearrange(x, [0, None, *range(1, x.ndim)])
        present = ops.equal(x, x)
        value = scope.measure("mean", "mean", x, keep) if isinstance(self.value, str) else self.value
        filled = ops.where(present, x, value)
        return ops.concatenate([filled, 1 - present], keep[0] if keep else 1) if self.indicator else filled


def tops_with_missing(layers: Sequence[Layer], predicting: bool = False) -> set[str]:
    """The tops of the data that may hold NaN: all that read them fill it in, leave it out, or hand it on to such."""
    takes: dict[str, bool] = {}  # for each blob that is read
    for layer in reversed(layers):
        for index, bottom in enumerate(layer.bottoms):
            is_target = isinstance(layer, Score) and index == len(layer.bottoms) - 1 > 0
            hands_on = layer.passes_on(index) or type(layer) in (Standardize, Rescale)
            verdict = takes.get(layer.tops[min(index, len(layer.tops) - 1)]) if hands_on else False
            if not (predicting and is_target) and verdict is not None:
                verdict |= isinstance(layer, FillMissing) or (is_target and getattr(layer, "skip_missing", False))
                verdict |= index in getattr(layer, "fills_missing", ())  # as an imported model may
                takes[bottom] = takes.get(bottom, True) and verdict
    return {top for layer in layers if isinstance(layer, DataLayer) for top in layer.tops if takes.get(top)}


@dataclass(frozen=True, kw_only=True)
class Channels(Layer):
    """Says where raw data has its channels, and moves them to axis 1: `axis` is 1, -1, or None for one channel."""

    axis: Literal[1, -1] | None

    keeps_values = True

    def forward(self, scope: Scope, x: Blob) -> Blob:
        if self.axis is None:
            return ops.reshape(x, (ROWS, 1, *x.shape[1:]))
        if x.ndim < 2:
            raise ShapeError(f"{describe(x.shape)} has no axis for channels. Write axis=None to add one.")
        return x if self.axis == 1 else ops.rearrange(x, [0, x.ndim - 1, *range(1, x.ndim - 1)])


def tops_with_channels_last(layers: Sequence[Layer]) -> set[str]:
    """The blobs that reach a `Channels(axis=-1)`, and so have their spatial axes before their last."""
    found: set[str] = set()
    for layer in reversed(layers):
        keeps_axes = not (layer.fixes_channels or isinstance(layer, Permute | Reshape))
        if (isinstance(layer, Channels) and layer.axis == -1) or (keeps_axes and found.intersection(layer.tops[:1])):
            found.update(layer.bottoms[:1])
    return found
