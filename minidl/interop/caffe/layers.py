"""The layers, neurons and fillers of Caffe that minidl has no counterpart of."""

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np

from minidl.errors import ShapeError
from minidl.graph import ROWS, Blob, Shape, ops
from minidl.graph.sizes import capacity
from minidl.layers import Layer, Neuron, Scope, SoftmaxLoss
from minidl.layers.initializers import Draws, Initializer
from minidl.layers.neurons import safe_sqrt
from minidl.layers.normalization import centred
from minidl.layers.scores import row_sum


@dataclass(frozen=True, kw_only=True)
class CaffeMVN(Layer):
    """Subtracts the mean over the axes from `axis` on, and with `variance` divides by the deviation plus `eps`."""

    axis: int
    variance: bool
    eps: float

    def forward(self, scope: Scope, x: Blob) -> Blob:
        axes = range(self.axis, x.ndim)
        x = centred(x, axes)
        return x / (safe_sqrt(ops.mean(x * x, axes, keepdims=True)) + self.eps) if self.variance else x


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
        if not 0 < self.top_k <= capacity(x.shape[axis]):
            raise ShapeError(f"top_k must be from 1 to {x.shape[axis]}, not {self.top_k}.")
        scope.require_size(x.shape[axis], "it has fewer values than top_k", least=self.top_k)
        index, largest, places = ops.positions(x, axis), [], []
        for _ in range(self.top_k):
            largest.append(ops.max(x, axis, keepdims=True))
            places.append(ops.max(ops.equal(x, largest[-1]) * index, axis, keepdims=True))
            x = ops.where(ops.equal(index, places[-1]), float(np.finfo(np.float32).min), x)
        wanted = [places] if not self.values else [places, largest] if self.axis is None else [largest]
        result = ops.concatenate([ops.concatenate(each, axis) for each in wanted], 1)
        return ops.stop_gradient(ops.where(ops.equal(largest[0], largest[0]), result, largest[0]))  # NaN stays NaN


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
