"""Layers, neurons and fillers with Caffe's meaning, where minidl's own have another or there are none."""

import copy
import math
from dataclasses import dataclass
from typing import Literal

import numpy as np

from minidl.errors import ShapeError
from minidl.graph import ROWS, Blob, Shape, Window, ops
from minidl.graph.primitives import describe
from minidl.layers import BatchNorm, GlobalPooling, Layer, Neuron, Pooling, Scope, SoftmaxLoss
from minidl.layers.initializers import Draws, Initializer
from minidl.layers.neurons import sigmoid
from minidl.layers.scores import row_sum
from minidl.layers.spatial import per_axis
from minidl.layers.weighted import Weighted


@dataclass(frozen=True, kw_only=True)
class CaffePooling(Pooling):
    """A window may be larger than the input. Caffe keeps an empty last window unless there is padding; we refuse it."""

    def window(self, size: Shape, dilation: int | Shape = 1, round_up: bool = False) -> Window:
        assert not isinstance(self.pad, str)
        kernel, stride, dilation = self.geometry(len(size), dilation)
        pad, outs = per_axis(self.pad, len(size)), []
        for n, k, s, p in zip(size, kernel, stride, pad, strict=True):
            out = (math.ceil if round_up else math.floor)((n + 2 * p - k) / s) + 1
            if out < 1:
                raise ShapeError(f"the kernel {kernel} does not fit in the size {size}. Give the net a larger input.")
            if (out - 1) * s >= n + p and not any(pad):
                raise ShapeError(
                    f"with the kernel {kernel} and the stride {stride}, Caffe's last window in the size {size} is "
                    "empty, and gives no usable value. Use `round_mode: FLOOR`, or another input size."
                )
            outs.append(out - ((out - 1) * s >= n + p))
        return Window(size, tuple(outs), kernel, stride, pad, dilation)


@dataclass(frozen=True, kw_only=True)
class CaffeGlobalPooling(GlobalPooling):
    """The spatial axes stay, with size 1."""

    def forward(self, scope: Scope, x: Blob) -> Blob:
        return ops.reshape(super().forward(scope, x), x.shape[:2] + (1,) * (x.ndim - 2))


@dataclass(frozen=True, kw_only=True)
class CaffeBatchNorm(BatchNorm):
    """`mean` and `variance` are averages whose weights add up to `factor`, so their start values leave no trace."""

    def forward(self, scope: Scope, x: Blob) -> Blob:
        factor = scope.state("factor", [1], 0.0, key=self.param_key)
        if not scope.training or self.use_global_stats:
            return super().forward(scope, x)
        kept = factor * self.momentum
        scope.update(factor, kept + 1)
        now = copy.copy(self)
        now.settle("momentum", kept / (kept + 1))
        return BatchNorm.forward(now, scope, x)


@dataclass(frozen=True, kw_only=True)
class CaffeScale(Weighted):
    """Scale, or with `multiply=False` Bias: by a second bottom or else a parameter, whose axes begin at `axis`."""

    multiply: bool = True
    axis: int = 1
    n_axes: int = 1

    def forward(self, scope: Scope, x: Blob, other: Blob | None = None) -> Blob:
        stop = x.ndim if self.n_axes < 0 else self.axis + self.n_axes
        shape = x.shape[self.axis : stop] if other is None else other.shape
        learns = other is None or (self.multiply and self.bias)
        if shape != x.shape[self.axis : stop if other is None else self.axis + len(shape)]:
            raise ShapeError(f"{describe(shape)} does not match {describe(x.shape)} from axis {self.axis} on.")
        if learns and (ROWS in shape or (other is None and stop > x.ndim)):
            raise ShapeError("`axis` and `num_axes` must name axes within a row, since a batch may have any size.")

        def aligned(values: Blob) -> Blob:
            return ops.reshape(values, (1,) * self.axis + shape + (1,) * (x.ndim - self.axis - len(shape)))

        if self.multiply:
            x = x * aligned(self.weight(scope, shape or (1,), name="scale") if other is None else other)
            return x + aligned(self.offset(scope, shape or (1,))) if self.bias else x
        return x + aligned(self.offset(scope, shape or (1,)) if other is None else other)


@dataclass(frozen=True, kw_only=True)
class CaffePReLU(Weighted):
    """A leaky ReLU that learns its `slope`, to which the `weight_…` arguments apply."""

    shared: bool = False

    def forward(self, scope: Scope, x: Blob) -> Blob:
        slope = self.weight(scope, (1,) if self.shared else x.shape[1:2], name="slope")
        return ops.where(x > 0, x, x * ops.per_channel(slope, x))


@dataclass(frozen=True, kw_only=True)
class CaffeReshape(Layer):
    """Gives the axes from `axis` up to `stop` the `shape`, in which 0 keeps a size and -1 takes what is left."""

    shape: Shape
    axis: int
    stop: int

    fixes_channels = True
    keeps_values = True

    def forward(self, scope: Scope, x: Blob) -> Blob:
        if 0 in self.shape[x.ndim - self.axis :]:
            raise ShapeError(f"a 0 in {self.shape} keeps an axis that {describe(x.shape)} does not have.")
        sizes = [size or x.shape[self.axis + index] for index, size in enumerate(self.shape)]
        left = max(1, math.prod(x.shape[self.axis : self.stop]) // abs(math.prod(sizes)))
        return ops.reshape(x, (*x.shape[: self.axis], *(left if n < 0 else n for n in sizes), *x.shape[self.stop :]))


@dataclass(frozen=True, kw_only=True)
class CaffeCrop(Layer):
    """Cuts the last axes of the first bottom to the size of the second, at `offset`."""

    offset: Shape

    def forward(self, scope: Scope, x: Blob, like: Blob) -> Blob:
        kept = x.ndim - len(self.offset)
        size = like.shape[kept:]
        if like.ndim != x.ndim or np.greater(np.add(size, self.offset), x.shape[kept:]).any():
            raise ShapeError(f"the size {size} at the offset {self.offset} does not fit in {describe(x.shape)}.")
        return ops.crop(x, (0,) * kept + self.offset, x.shape[:kept] + size)


@dataclass(frozen=True, kw_only=True)
class CaffeMVN(Layer):
    """Subtracts the mean over the axes from `axis` on, and with `variance` divides by the deviation plus `eps`."""

    axis: int
    variance: bool
    eps: float

    def forward(self, scope: Scope, x: Blob) -> Blob:
        axes = range(self.axis, x.ndim)
        x = x - ops.mean(x, axes, keepdims=True)
        return x / (ops.sqrt(ops.mean(x * x, axes, keepdims=True)) + self.eps) if self.variance else x


@dataclass(frozen=True, kw_only=True)
class CaffeArgMax(Layer):
    """The positions of the `top_k` largest values along `axis`, or with `values` those values. The last tie wins.

    With no `axis` it looks at whole rows, and gives `(rows, 1, top_k)`, or with `values` both: `(rows, 2, top_k)`.
    """

    axis: int | None
    top_k: int
    values: bool

    def forward(self, scope: Scope, x: Blob) -> Blob:
        axis, rank = self.axis or 2, max(3, x.ndim)
        if self.axis is None:
            x = ops.reshape(x, (ROWS, 1, math.prod(x.shape[1:]), *[1] * (rank - 3)))
        if not 0 < self.top_k <= x.shape[axis]:
            raise ShapeError(f"top_k must be from 1 to {x.shape[axis]}, not {self.top_k}.")
        index, largest, places = ops.positions(x, axis), [], []
        for _ in range(self.top_k):
            largest.append(ops.max(x, axis, keepdims=True))
            places.append(ops.max(ops.equal(x, largest[-1]) * index, axis, keepdims=True))
            x = ops.where(ops.equal(index, places[-1]), float(np.finfo(np.float32).min), x)
        wanted = [places] if not self.values else [places, largest] if self.axis is None else [largest]
        return ops.stop_gradient(ops.concatenate([ops.concatenate(each, axis) for each in wanted], 1))


@dataclass(frozen=True, kw_only=True)
class CaffeSoftmaxLoss(SoftmaxLoss):
    """The sum is divided by the number of `"rows"`, or of `"positions"` in all rows, ignored ones included."""

    over: Literal["rows", "positions"]

    def forward(self, scope: Scope, scores: Blob, label: Blob) -> Blob:  # type: ignore[override]
        losses, _ = super().forward(scope, scores, label)
        return row_sum(losses) if self.over == "rows" else losses


@dataclass(frozen=True, kw_only=True)
class MeanImage(Layer):
    """Subtracts the `mean` of the training rows, measured once: what a Caffe mean file holds."""

    def forward(self, scope: Scope, x: Blob) -> Blob:
        return x - scope.measure("mean", "mean", x, keep=range(1, x.ndim))


@dataclass(frozen=True)
class CaffeExp(Neuron):
    """`exp(scale * x + shift)`."""

    scale: float
    shift: float

    def forward(self, scope: Scope, x: Blob) -> Blob:
        return ops.exp(x * self.scale + self.shift)


@dataclass(frozen=True)
class CaffeLog(Neuron):
    """`factor * log(scale * x + shift)`."""

    scale: float
    shift: float
    factor: float

    def forward(self, scope: Scope, x: Blob) -> Blob:
        return ops.log(x * self.scale + self.shift) * self.factor


@dataclass(frozen=True)
class CaffeClip(Neuron):
    """`x`, kept between `low` and `high`."""

    low: float
    high: float

    def forward(self, scope: Scope, x: Blob) -> Blob:
        return ops.where(x < self.low, self.low, ops.where(x > self.high, self.high, x))


@dataclass(frozen=True)
class CaffeSwish(Neuron):
    """`x * sigmoid(beta * x)`."""

    beta: float

    def forward(self, scope: Scope, x: Blob) -> Blob:
        return x * sigmoid(x * self.beta)


@dataclass(frozen=True)
class CaffeThreshold(Neuron):
    """1 where `x` is above `threshold`, else 0."""

    threshold: float

    def forward(self, scope: Scope, x: Blob) -> Blob:
        return x > self.threshold


@dataclass(frozen=True)
class Bilinear(Initializer):
    """The kernel with which a deconvolution interpolates linearly."""

    def values(self, shape: Shape, draws: Draws) -> np.ndarray:
        lines = [1 - abs(np.arange(size) - (size - 1) / 2) / math.ceil(size / 2) for size in shape[2:]]
        return np.ones(shape) * math.prod(np.ix_(*lines))


@dataclass(frozen=True)
class PositiveUnitBall(Initializer):
    """Uniform, then scaled so that each slice along the first axis adds up to 1."""

    def values(self, shape: Shape, draws: Draws) -> np.ndarray:
        values = draws.uniform(shape)
        return values / values.sum(tuple(range(1, len(shape))), keepdims=True)
