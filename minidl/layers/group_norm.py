"""Normalisations within a row, over groups of channels."""

from dataclasses import dataclass

from minidl.errors import ShapeError
from minidl.graph import ROWS, Blob, ops
from minidl.layers.fields import Count
from minidl.layers.normalization import Normalization, centred, first_along
from minidl.layers.scope import Scope
from minidl.layers.spatial import need_axes


def group_norm(x: Blob, groups: int, eps: float, scale: Blob | None = None, bias: Blob | None = None) -> Blob:
    """`(rows, channels, *spatial)` standardized over each group of channels. `scale` and `bias` are `(channels,)`.

    Each channel is summed first, so that only small blobs are regrouped.
    """
    spatial, per_channel = range(2, x.ndim), (ROWS, x.shape[1], *[1] * (x.ndim - 2))

    def grouped(values: Blob) -> Blob:
        return ops.reshape(values, (ROWS, groups, x.shape[1] // groups))

    def group_mean(values: Blob) -> Blob:
        return ops.reshape(ops.broadcast(ops.mean(grouped(values), 2, True), grouped(values).shape), per_channel)

    # As in `centred`, the first value keeps a large offset out of the sums.
    first = first_along(x, spatial)
    shift = ops.mean(x - first, spatial, keepdims=True)
    apart = ops.reshape(centred(grouped(first), [2]), per_channel) + shift
    deviations = x - first + (apart - group_mean(apart) - shift)
    inverse = 1 / ops.sqrt(group_mean(ops.mean(deviations**2, spatial, keepdims=True)) + eps)
    affine = [ops.full((), usual) if v is None else ops.per_channel(v, x) for v, usual in [(scale, 1), (bias, 0)]]

    def rule(g: Blob) -> list[Blob]:
        total, along = ops.sum(g, spatial, keepdims=True), ops.sum(g * deviations, spatial, keepdims=True) * inverse
        offset, slope = (group_mean(each * affine[0]) * inverse / ops.count(x, spatial) for each in (total, along))
        return [g * (inverse * affine[0]) - offset - deviations * (slope * inverse), along, total]

    return ops.with_gradient(deviations * (inverse * affine[0]) + affine[1], [x, *affine], rule)


@dataclass(frozen=True, kw_only=True)
class GroupNorm(Normalization):
    """Standardizes each row over each of `n_group` groups of neighbouring channels, with all their positions."""

    n_group: Count

    def forward(self, scope: Scope, x: Blob) -> Blob:
        need_axes(x, 2)
        if x.shape[1] % self.n_group:
            raise ShapeError(f"n_group={self.n_group} does not divide its {x.shape[1]} channels.")
        return self.activate(scope, group_norm(x, self.n_group, self.eps, *self.scale_and_bias(scope, x.shape[1:2])))


@dataclass(frozen=True, kw_only=True)
class InstanceNorm(Normalization):
    """Standardizes each channel of each row over its positions."""

    def forward(self, scope: Scope, x: Blob) -> Blob:
        need_axes(x, 3)
        return self.activate(scope, group_norm(x, x.shape[1], self.eps, *self.scale_and_bias(scope, x.shape[1:2])))
