"""Layers that prepare raw data. They are saved with the net, so `predict` takes rows as the files held them."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from minidl.errors import ShapeError
from minidl.graph import ROWS, Blob, Shape, ops
from minidl.graph.shapes import describe
from minidl.layers.base import Layer
from minidl.layers.scope import Scope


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
        axis = scope.channel_axis(x)
        keep = () if axis is None else (axis,)
        return (x - scope.measure("mean", "mean", x, keep)) * (1 / scope.measure("deviation", "deviation", x, keep))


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
