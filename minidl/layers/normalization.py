"""Layers that keep values at a useful scale."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod
from typing import Literal

from minidl.errors import ConfigError, ShapeError
from minidl.graph import Blob, Window, ops
from minidl.graph.shapes import describe
from minidl.layers.base import Layer
from minidl.layers.fields import Count, Fraction, NonNegative, Positive
from minidl.layers.neurons import WithNeuron
from minidl.layers.pooling import channel_lines, from_channel_lines
from minidl.layers.scope import Scope
from minidl.layers.spatial import MAX_RANK, need_axes

_SLOWEST_RATE = 5e-4  # of a moving average: a slower one may lose its step in rounding far from its goal


@dataclass(frozen=True, kw_only=True)
class Normalization(WithNeuron):
    """A normalisation that, with `affine`, learns a `scale` and a `bias` for each channel. Neither decays.

    Layers with the same `param_key` share them.
    """

    eps: Positive = 1e-5
    affine: bool = True
    param_key: str | None = None

    def scale_and_bias(self, scope: Scope, shape: tuple[int, ...]) -> list[Blob]:
        """Shaped to broadcast as `shape` does; nothing without `affine`."""
        starts = {"scale": 1.0, "bias": 0.0} if self.affine else {}
        learnt = (scope.parameter(name, [prod(shape)], start, key=self.param_key) for name, start in starts.items())
        return [ops.reshape(each, shape) for each in learnt]


@dataclass(frozen=True, kw_only=True)
class BatchNorm(Normalization):
    """Standardizes each channel: in training over the batch, and otherwise by the running `mean` and `variance`.

    Those start at 0 and 1 and are moving averages that keep the fraction `momentum`; the variance is unbiased. With
    `debias=True`, as in Caffe, they are divided by their total weight `factor`, so the start leaves no trace. When the
    layer is frozen, or has `use_global_stats=True`, it trains with them too and leaves them as they are.
    """

    momentum: Fraction = 0.9
    use_global_stats: bool = False
    debias: bool = False

    def forward(self, scope: Scope, x: Blob) -> Blob:
        channel = scope.channel_axis(x)
        shape = tuple(size if axis == channel else 1 for axis, size in enumerate(x.shape))
        affine = self.scale_and_bias(scope, shape)
        weight = scope.state("factor", [1], 0.0, key=self.param_key) if self.debias else None
        starts = {"mean": 0.0, "variance": 1.0}
        running = [scope.state(name, [prod(shape)], start, key=self.param_key) for name, start in starts.items()]
        from_batch = scope.training and not (scope.is_frozen("mean") or self.use_global_stats)
        y = batch_norm(
            scope,
            x,
            channel,
            affine,
            running,
            eps=self.eps,
            momentum=self.momentum,
            from_batch=from_batch,
            weight=weight,
        )
        return self.activate(scope, y)


def batch_norm(
    scope: Scope,
    x: Blob,
    channel: int | None,
    affine: Sequence[Blob],
    running: Sequence[Blob],
    *,
    eps: float,
    momentum: Blob | float,
    from_batch: bool,
    weight: Blob | None = None,
) -> Blob:
    """`affine` has the scale and bias, shaped to broadcast, and `running` the states of the mean and variance.

    Either may be empty. `weight` is the state by which the running figures are debiased.
    """
    shape = tuple(size if axis == channel else 1 for axis, size in enumerate(x.shape))
    axes = [axis for axis in range(x.ndim) if axis != channel]
    if from_batch and scope.registry.batch_size == 1 and shape[1:] == x.shape[1:]:
        raise ConfigError("a batch of one value for each channel has no variance. Raise batch_size, or use LayerNorm.")
    if from_batch:
        mean, variance = _batch_moments(x, axes)
        count, rate = ops.count(x, axes), ops.constant(1 - momentum)
        if weight is not None:
            scope.update(weight, weight * momentum + 1)
            rate = 1 / (weight * momentum + 1)
        unbiased = variance * (count / ops.maximum(count - 1, 1))
        for state, new in zip(running, (mean, unbiased), strict=False):
            scope.update(state, _moved(state, ops.reshape(new, state.shape), rate))
    else:
        mean, variance = (ops.reshape(state, shape) for state in running)
    inverse = 1 / ops.sqrt(variance + eps)
    factor = inverse * affine[0] if affine else inverse
    y = (x - mean) * factor + affine[1] if affine else (x - mean) * factor

    def rule(g: Blob) -> list[Blob]:
        total = ops.sum(g, axes, keepdims=True)
        along = ops.sum(g * (x - mean), axes, keepdims=True) * inverse
        back = (g - total / count - (x - mean) * (along * inverse / count)) * factor
        return [back, along, total] if affine else [back]

    return ops.with_gradient(y, [x, *affine], rule) if from_batch else y


def _moved(average: Blob, new: Blob, rate: Blob) -> Blob:
    """A moving average. Where its step is lost in rounding it takes `new`, or it would stop short of a constant."""
    moved = average * (1 - rate) + new * rate
    return ops.where((abs(new - moved) >= abs(new - average)) * (rate > _SLOWEST_RATE), new, moved)


def _batch_moments(x: Blob, axes: list[int]) -> tuple[Blob, Blob]:
    """Each row's own moments are combined, so that only small blobs are summed over rows."""
    row_mean, row_variance = x, ops.constant(0)
    if any(x.shape[axis] != 1 for axis in axes[1:]):
        first = first_along(x, axes[1:])
        row_mean = first + ops.mean(x - first, axes[1:], keepdims=True)
        row_variance = ops.mean((x - row_mean) ** 2, axes[1:], keepdims=True)

    def over_rows(values: Blob) -> Blob:
        if isinstance(count := ops.count(x, axes[1:]), Blob):  # a row counts by its positions
            return ops.sum(values * count, 0, keepdims=True) / ops.sum(count)
        return ops.mean(values, 0, keepdims=True)

    rough = over_rows(row_mean)  # stands in for the first row, which no operation can pick
    mean = rough + over_rows(row_mean - rough)
    return mean, over_rows((row_mean - mean) ** 2 + row_variance)


def first_along(x: Blob, axes: Sequence[int]) -> Blob:
    """The first value along `axes`. Subtracting it before a mean keeps a large offset out of the float32 sum."""
    shape = [1 if axis in axes else size for axis, size in enumerate(x.shape)]
    return ops.stop_gradient(ops.crop(x, [0] * x.ndim, shape))


def centred(x: Blob, axes: Sequence[int]) -> Blob:
    """`x` minus its mean over `axes` within each row: exactly 0 where it is constant."""
    shifted = x - first_along(x, axes)
    return shifted - ops.mean(shifted, axes, keepdims=True)


def standardized(x: Blob, axes: Sequence[int], eps: float) -> Blob:
    """With mean 0 and variance 1 over `axes` within each row."""
    deviations = centred(x, axes)
    inverse = 1 / ops.sqrt(ops.mean(deviations**2, axes, keepdims=True) + eps)

    def rule(g: Blob) -> list[Blob]:
        along = ops.mean(g * deviations, axes, keepdims=True) * inverse**2
        return [(g - ops.mean(g, axes, keepdims=True) - deviations * along) * inverse]

    return ops.with_gradient(deviations * inverse, [x], rule)


@dataclass(frozen=True, kw_only=True)
class LayerNorm(Normalization):
    """Standardizes each row by itself: over `"all"` its values, or over the `"channels"` at each position."""

    over: Literal["all", "channels"] = "all"

    def forward(self, scope: Scope, x: Blob) -> Blob:
        need_axes(x, 2)
        y = standardized(x, range(1, x.ndim if self.over == "all" else 2), self.eps)
        affine = self.scale_and_bias(scope, (1, x.shape[1], *[1] * (x.ndim - 2)))
        return self.activate(scope, y * affine[0] + affine[1] if affine else y)


@dataclass(frozen=True, kw_only=True)
class LRN(Layer):
    """Local response normalisation: `x / (k + alpha * mean(x²)) ** beta`.

    The mean is over `size` neighbours `"across"` the channels, or `"within"` a channel over `size` positions along
    each spatial axis. Neighbours beyond the edge count as 0.
    """

    size: Count = 5
    alpha: NonNegative = 1.0
    beta: NonNegative = 0.75
    k: Positive = 1.0
    mode: Literal["across", "within"] = "across"

    def check(self) -> None:
        self.require("size", self.size % 2, "odd")

    def forward(self, scope: Scope, x: Blob) -> Blob:
        squares = channel_lines(x * x) if self.mode == "across" else x * x
        size, rank = squares.shape[2:], squares.ndim - 2
        if not 1 <= rank <= MAX_RANK:
            raise ShapeError(f'mode="within" needs 1 to 3 spatial axes, not {describe(x.shape)}.')
        ones = (1,) * rank
        total = ops.sum_pool(squares, Window(size, size, (self.size,) * rank, ones, (self.size // 2,) * rank, ones))
        if self.mode == "across":
            total = from_channel_lines(total, like=x)
        return x * (self.k + total * (self.alpha / self.size**rank)) ** -self.beta
