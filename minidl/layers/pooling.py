"""Pooling over space, over all of it, and across channels; and its opposite."""

from dataclasses import dataclass
from math import prod
from typing import Literal

import numpy as np

from minidl.errors import ShapeError
from minidl.graph import ROWS, Blob, Window, ops
from minidl.graph.shapes import describe
from minidl.layers.base import Layer
from minidl.layers.fields import Sizes
from minidl.layers.scope import Scope
from minidl.layers.spatial import MAX_RANK, Rounding, Sliding, cells, last_axes, need_axes, places, resized


@dataclass(frozen=True, kw_only=True)
class Pooling(Sliding):
    """The maximum or mean of each window. `stride` defaults to `kernel`; in Mocha and Caffe it defaults to 1.

    `rounding="ceil"` keeps a last window that hangs over the end, but no window is ever empty. So the kernel may be
    larger than the input, up to twice its size. A mean counts the padding, and not that overhang. `"caffe"` is as
    `"ceil"` with no limit on the kernel, and refuses the sizes at which Caffe makes an empty window.
    """

    stride: Sizes | None = None
    mode: Literal["max", "mean"] = "max"
    rounding: Rounding = "ceil"

    def check(self) -> None:
        super().check()
        valid = isinstance(self.pad, str) or np.less(self.pad, self.kernel).all()
        self.require("pad", valid, f"less than kernel={self.kernel}, or some windows would be empty")

    def forward(self, scope: Scope, x: Blob) -> Blob:
        x, window = self.window(scope, x, rounding=self.rounding, fill=-np.inf if self.mode == "max" else 0)
        if self.mode == "max":
            return ops.max_pool(x, window)
        y, counts = ops.sum_pool(x, window), []
        for axis, (n, k, s, p) in enumerate(zip(window.size, window.kernel, window.stride, window.pad, strict=True), 2):
            may_hang_over = not isinstance(self.pad, str) and self.rounding != "floor" and s > 1
            if may_hang_over and (n + 2 * p - k) % s != 0:
                beyond = places(y, axis) * s + k - (n + 2 * p)
                k = k - beyond * (beyond > 0)
            counts.append(k)
        return y * (1 / prod(counts))


@dataclass(frozen=True, kw_only=True)
class ChannelPooling(Pooling):
    """As `Pooling`, across the channels at each position. `kernel`, `stride` and `pad` are single numbers."""

    def check(self) -> None:
        super().check()
        self.require("kernel", self.rank in (None, 1), "one number, as must stride and pad")

    def forward(self, scope: Scope, x: Blob) -> Blob:
        return from_channel_lines(super().forward(scope, channel_lines(x)), like=x)


def channel_lines(x: Blob) -> Blob:
    """`(rows, positions, channels)`, so that pooling in one dimension runs across the channels."""
    need_axes(x, 2)
    return ops.rearrange(ops.reshape(x, (ROWS, x.shape[1], prod(x.shape[2:]))), [0, 2, 1])


def from_channel_lines(lines: Blob, like: Blob) -> Blob:
    return ops.reshape(ops.rearrange(lines, [0, 2, 1]), (ROWS, lines.shape[2], *like.shape[2:]))


@dataclass(frozen=True, kw_only=True)
class GlobalPooling(Layer):
    """The mean or maximum over all spatial axes: `(rows, channels)`. With `keepdims` they stay, with size 1."""

    mode: Literal["mean", "max"] = "mean"
    keepdims: bool = False

    fixes_channels = True

    def forward(self, scope: Scope, x: Blob) -> Blob:
        need_axes(x, 3)
        return (ops.mean if self.mode == "mean" else ops.max)(x, range(2, x.ndim), self.keepdims)


@dataclass(frozen=True, kw_only=True)
class Upsample(Layer):
    """Each spatial axis, `factor` times as long.

    `mode="nearest"` repeats values. `"linear"` interpolates between the centres of the cells, as PyTorch does with
    `align_corners=False`.
    """

    factor: Sizes = 2
    mode: Literal["nearest", "linear"] = "nearest"

    def forward(self, scope: Scope, x: Blob) -> Blob:
        need_axes(x, 3)
        rank = x.ndim - 2
        factor, ones = last_axes(x, "factor", self.factor), (1,) * rank
        if len(factor) != rank or rank > MAX_RANK:
            raise ShapeError(f"factor={self.factor} does not fit the {rank} spatial axes of {describe(x.shape)}.")
        if self.mode == "linear":
            for axis, f in enumerate(factor, start=2):
                x = _interpolated(x, axis, f) if f > 1 else x
            return x
        size = tuple(n * f for n, f in zip(x.shape[2:], factor, strict=True))
        return ops.spread(x, Window(size, x.shape[2:], factor, factor, (0,) * rank, ones))


def _interpolated(x: Blob, axis: int, factor: int) -> Blob:
    """Each value spreads as a triangle. The outer halves of the end cells get only one, which is scaled to be flat."""
    channels, ones, pad = x.shape[1], (1,) * (x.ndim - 2), factor // 2
    taps = factor + 2 * pad
    kernel, stride = (resized(ones, axis - 2, each) for each in (taps, factor))
    size, pads = resized(x.shape[2:], axis - 2, x.shape[axis] * factor), resized((0,) * len(ones), axis - 2, pad)
    triangle = 1 - abs(np.arange(taps) - (taps - 1) / 2).reshape(kernel) / factor
    weight = ops.constant(np.broadcast_to(triangle, (channels, 1, *kernel)))
    y = ops.deconvolve(x, weight, Window(size, x.shape[2:], kernel, stride, pads, ones), channels)
    position = places(y, axis)
    missing = [(factor - 1) / 2 - from_end for from_end in (position, cells(y, axis) - 1 - position)]
    return y * (1 / (1 - sum(each * (each > 0) for each in missing) / factor))
